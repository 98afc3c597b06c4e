"""The tool under `epsilon`. It uploads only what follows from the noisy totals, so it has no `Monitor`."""

import secrets
from typing import Any

import numpy as np
import pandas as pd

from aggregators.errors import printable
from clients.run.clinic import Trained
from clients.run.plan import Plan
from clients.tasks.cohort import Cohort, held_out
from clients.tasks.encoder import Encoded
from us130_app.report import privacy
from us130_app.report.answer import SYNTHETIC_NOTICE
from us130_app.report.page import render_private
from us130_app.tool.config import ToolOutput
from us130_app.tool.outputs import Place, coefficients_of, written

#: The SDK refuses a missing or empty output.
_NO_ROWS = "A run under epsilon uploads nothing about single rows. To score rows, run a prediction with the model."
_NO_IMPORTANCE = "A network's importances are measured on rows, so a run under epsilon uploads none."
_OUTSIDE = (
    "Each cell was read by itself, and one that could not be read counted as empty. To see how the file reads, run "
    "`us130 run --data FILE` in the clinic.",
    "The guarantee does not cover: the file's header and layout (its separator, quotes and row names), and a refusal "
    "for those or for having no usable row; whether a row's id marks the table as made up; how long the clinic took; "
    "and a task or settings that were chosen by looking at these patients. Rows count as one patient's only if they "
    "have one id.",
)
_DERIVE = "`derive` saw one patient at a time. The guarantee needs it to keep nothing from one call to the next."


def split(encoded: Encoded, plan: Plan, share: float) -> tuple[Cohort, Cohort]:
    """The training rows and the held-out ones. No patient's side depends on another patient."""
    cohort = encoded.cohort
    plan.privacy.require_patient_ids(cohort.task.patient, [] if encoded.has_patient_ids else ["this clinic's table"])
    if encoded.has_patient_ids:
        kept = held_out(cohort.patients, share)
    else:  # each row is a patient, and is drawn by itself
        kept = np.random.default_rng(secrets.randbits(128)).random(len(cohort)) < share
    return cohort.take(~kept), cohort.take(kept)


def after_training(place: Place, trained: Trained, plan: Plan) -> ToolOutput:
    """The four outputs. This function is given no row."""
    model, account = trained.model, privacy.account(plan, trained.record)
    auroc = trained.evaluation.overall.auroc if trained.evaluation else None
    lines = [
        f"{model.name} under epsilon: {len(trained.record.training)} rounds in {plan.exchanges} exchanges.",
        "There is no AUROC: too few patients were held out to show one through the noise, or its exchange was void."
        if auroc is None
        else f"Across all clinics: AUROC {auroc}, with noise, and with less weight on patients who have many rows.",
        "This clinic's own figures, its local model and the notes on its file are withheld, since they have no noise.",
        *_OUTSIDE,
        *([_DERIVE] if model.task.derivations else []),
        *trained.notes,
    ]
    if (lacking := plan.learner.default_rounds - plan.rounds) > 0:
        lines.append(f"{model.name} was tuned for federated_rounds {plan.exchanges + lacking}, at the same budget.")
    coefficients = coefficients_of(model, pd.DataFrame({"withheld": [_NO_IMPORTANCE]}))
    run: dict[str, Any] = {"model": model.name, "aggregator": plan.aggregator_name, "privacy": account}
    run |= {"attack": None, "task": model.task.describe(), "data": {"synthetic": model.synthetic}}
    page = render_private(run, [printable(line, 2000) for line in lines])
    lines += privacy.remarks(account, simulated=False)
    if model.synthetic:
        lines.append(SYNTHETIC_NOTICE)
    predictions = pd.DataFrame({"withheld": [_NO_ROWS]})
    return written(place, predictions, coefficients.assign(**model.mark), page, [*lines, "Not for clinical use."])
