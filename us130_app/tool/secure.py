"""The tool's outputs under `secure`, or under a policy that lets no row be uploaded.

A plain run's report has curves and exact rates, which give back the clinic's counts and can single out a row. So
this one is made anew, from the few figures that are named here.
"""

import pandas as pd

from clients.model.model import Model
from clients.privacy.policy import Policy
from clients.run.clinic import Trained
from us130_app.evidence import analysis
from us130_app.evidence.findings import Metrics, RunLog, terms_of
from us130_app.report import privacy
from us130_app.report.rows import judged_on
from us130_app.report.sheets import render_sheet
from us130_app.report.verdicts import judge
from us130_app.tool import outputs, withholding
from us130_app.tool.config import ToolOutput
from us130_app.tool.monitor import Monitor
from us130_app.tool.withholding import DECIMALS

#: The SDK refuses a missing or empty output.
_NO_ROWS = "A secure run uploads nothing about single rows. To score rows, run a prediction with the model."
_POLICY = "The policy has upload_rows = false, so nothing about single rows is uploaded."


def _on_own_patients(run: Metrics, clinic: str) -> str:
    versions, style = run["by_clinic"][clinic], f".{DECIMALS}f"
    lead = terms_of(run).lead
    if not (own := versions["federated"]["intervals"][lead.name]):
        return f"This clinic's own figures are withheld, since it has too few test rows: {judged_on(run).enough}."
    text = f"On this clinic's held-out patients, the global model has {lead.title} {own['value']:{style}}"
    if not (gain := versions["federated"]["against_local"][lead.name]):
        return f"{text}. There is no local model to compare it with."
    # The report's own wording adds decimals to an end near zero, and those must not leave the clinic.
    value, low, high = (f"{end:+z{style}}" for end in (gain["value"], gain["low"], gain["high"]))
    return (
        f"{text}, and the local one {versions['local'][lead.name]:{style}}. "
        f"The verdict on the global model: {judge(gain)} ({value}, 95% interval {low} to {high})."
    )


def after_training(
    place: outputs.Place, trained: Trained, local: Model | None, monitor: Monitor, log: RunLog, policy: Policy
) -> ToolOutput:
    """`log` holds what the clinic saw of the run, and `monitor` has its rows."""
    model, clinic = trained.model, monitor.client_id
    secure = log["privacy"]["secure"]
    evidence = outputs.evidence_of(trained, local, monitor)
    run = evidence.metrics(log)
    drivers = withholding.rounded(analysis.drivers(model, monitor.held_out), monitor.held_out)
    advice, kept = "There is no model adapted to this clinic, since its shift would describe too few rows.", None
    if analysis.can_judge(monitor.train):
        advice, kept = outputs.adapted(trained, clinic, round(evidence.shifts[clinic], DECIMALS))
    lines = [
        *outputs.opening(trained, run),
        _on_own_patients(run, clinic),
        *filter(None, [drivers["leak"]]),
        *(f"This clinic was set aside in {one['rounds']} rounds: {one['reason']}" for one in run["set_aside"]),
        *run["notes"],
        *withholding.notes(run["data"]["notes"], "secure" if secure else withholding.NO_ROWS, "run"),
        advice,
    ]
    remarks = privacy.remarks(run["privacy"], simulated=False)
    page = render_sheet(
        "secure.html",
        secure=secure,
        remarks=remarks,
        lines=lines,
        federation=trained.evaluation,
        has_classes=model.task.target.has_classes,
        questions=privacy.sentences(run, drivers["task"], withholds=True),
        synthetic=model.synthetic,
        credit=drivers["task"]["credit"],
        notes=[],
    )
    predictions = pd.DataFrame({"withheld": [_NO_ROWS if policy.upload_rows else _POLICY]})
    return outputs.with_coefficients(place, model, predictions, drivers, page, lines + remarks, kept)
