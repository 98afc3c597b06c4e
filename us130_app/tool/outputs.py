"""The tutorial's four outputs. They leave the clinic, as does every file that lies beside them."""

import html
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from aggregators.errors import printable
from aggregators.sdk import secure_count
from clients.model.adapting import ADAPTED_FILE, adapted_text
from clients.model.model import MODEL_FILE, Model
from clients.run.clinic import Trained
from clients.storage import csv_text, replace_files
from clients.tasks.cohort import Cohort
from us130_app.evidence import analysis
from us130_app.evidence.analysis import Baselines, Scored
from us130_app.evidence.evidence import Evidence
from us130_app.evidence.findings import Drivers, History, Metrics, RunLog
from us130_app.report import privacy, screening
from us130_app.report.answer import SYNTHETIC_NOTICE, answer, giveaway_warnings
from us130_app.report.page import render, render_prediction
from us130_app.report.rows import across_clinics
from us130_app.report.who_gains import chance_warning
from us130_app.tool import withholding
from us130_app.tool.config import ToolOutput
from us130_app.tool.monitor import Monitor

Place = Callable[[str], Path]
_PERSONAL = (
    "The model adapted to this clinic has personal layers. It is not saved, because every file that a tool writes "
    "leaves the clinic. The published model has those layers as they were before training."
)


def coefficients_of(model: Model, otherwise: pd.DataFrame) -> pd.DataFrame:
    if estimated := model.effects_and_caveat():
        return estimated[0]
    if (weights := model.predictor.column_weights()) is None:
        return otherwise
    scale = model.task.target.reported_scale[1] * model.calibration.slope
    table = pd.DataFrame({"feature": model.task.column_names, "coefficient": scale * weights})
    return model.merges.noted(table, model.task) if model.merges else table


def with_coefficients(
    place: Place,
    model: Model,
    predictions: pd.DataFrame,
    drivers: Drivers,
    page: str,
    lines: list[str],
    kept: Mapping[str, str] | None = None,
) -> ToolOutput:
    """The four outputs. A model without coefficients has the importances of its `drivers` in their place."""
    table = coefficients_of(model, pd.DataFrame(drivers["importance"] or {"withheld": [withholding.FEW_ROWS]}))
    if model.synthetic:
        lines = [*lines, SYNTHETIC_NOTICE]
    return written(place, predictions, table.assign(**model.mark), page, [*lines, "Not for clinical use."], kept)


def written(
    place: Place,
    predictions: pd.DataFrame,
    coefficients: pd.DataFrame,
    page: str,
    lines: list[str],
    kept: Mapping[str, str] | None = None,
) -> ToolOutput:
    """`kept` holds further files by name. They lie beside the outputs, in the folder that the platform stores."""
    paths = [place(name) for name in ("predictions.csv", "coefficients.csv", "explanation.html")]
    texts = csv_text(predictions), csv_text(coefficients), page
    replace_files(
        paths[0].parent, {path.name: text for path, text in zip(paths, texts, strict=True)} | dict(kept or {})
    )
    report = "".join(f"{printable(line, 2000)}\n" for line in lines)
    return ToolOutput(predictions=paths[0], coefficients=paths[1], explanation=paths[2], report=report)


def without_results(place: Place, cause: str, trained: bool) -> ToolOutput:
    """For a clinic that failed in a run that gave a model. `trained` says that it failed only after training.

    The SDK refuses a missing or empty output, so all four carry the same notice.
    """
    title = "NO RESULTS: this clinic dropped out of the run."
    sequel = "The other clinics finished the global model. Mend the cause, and start a new run to include this clinic."
    if trained:
        title = "NO RESULTS: this clinic trained to the end, but could not write its outputs."
        sequel = "The global model is unharmed. Mend the cause, and predict with that model or start a new run."
    lines = [title, f"Cause: {printable(cause, 1900)}", sequel]
    notice = pd.DataFrame({"no_results": lines})
    return written(place, notice, notice, _notice_page(lines), lines)


def _notice_page(lines: list[str]) -> str:
    title, paragraphs = lines[0], "".join(f"<p>{html.escape(line)}</p>" for line in lines[1:])
    return f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title><h1>{title}</h1>{paragraphs}'


def evidence_of(trained: Trained, local: Model | None, monitor: Monitor) -> Evidence:
    """The global model and the clinic's own, on the rows that `monitor` has."""
    model, clinic, held_out = trained.model, monitor.client_id, monitor.held_out
    baselines = Baselines(None, {clinic: Scored.of(local, held_out)} if local else {}, {})
    homes = np.full(len(held_out), clinic)
    scored, personal = Scored.of(model, held_out), {clinic: trained.personal} if trained.personal else {}
    return Evidence(model, {clinic: monitor.train}, held_out, homes, scored, baselines, personal=personal)


def opening(trained: Trained, run: Metrics) -> list[str]:
    """The summary's first lines. They hold no figure of this clinic's own."""
    cost = run["cost"]
    lines = [
        f"{trained.model.name} with {run['aggregator']}: {cost['rounds']} rounds in {cost['exchanges']} exchanges."
    ]
    lines += screening.findings(run)
    if run["at_chance"]:
        lines.append(f"Warning: {chance_warning(run['at_chance'])}.")
    if overall := across_clinics(trained.evaluation, trained.model.task.target.terms):
        lines.append(overall)
    return lines


def adapted(trained: Trained, clinic: str, shift: float) -> tuple[str, dict[str, str]]:
    """The summary's line on the adapted model, and its files. MODEL_DIR is published, so they lie among the outputs."""
    if trained.personal:
        return _PERSONAL, {}
    text = trained.model.to_json()
    line = f"To predict with the model adapted to this clinic, set intercept_shift to {shift:z.2f}."
    return line, {MODEL_FILE: text, ADAPTED_FILE: adapted_text(text, {clinic: shift})}


def after_training(
    place: Place, trained: Trained, local: Model | None, monitor: Monitor, log: RunLog, history: History
) -> ToolOutput:
    """For a plain run. `log` and `history` hold what the clinic saw of it, and `monitor` has its rows."""
    model, clinic, held_out = trained.model, monitor.client_id, monitor.held_out
    evidence = evidence_of(trained, local, monitor)
    run = evidence.findings(evidence.metrics(log), history)
    answers = answer([run])
    rejected = sum(item["rounds"] for item in run["set_aside"])
    answers["More stable?"] = f"This clinic's payload was set aside in {rejected} of {run['cost']['rounds']} rounds."
    lines = [*opening(trained, run), *giveaway_warnings(run)]
    lines += [f"{question} {text}" for question, text in answers.items()] + run["notes"] + run["data"]["notes"]
    lines += privacy.remarks(run["privacy"], simulated=False)
    advice, kept = adapted(trained, clinic, evidence.shifts[clinic])
    column = f"adapted_{model.task.target.terms.prediction_column}"
    predictions = model.predict(held_out).assign(**{column: evidence.adapted(clinic).predictions(held_out)})
    page = render([run], answers=answers, federation=trained.evaluation)
    return with_coefficients(place, model, predictions, run, page, [*lines, advice], kept)


def without_predictions(place: Place, model: Model) -> ToolOutput:
    """For a prediction under a policy that lets no row be uploaded. This function is given no row."""
    lines = [
        "NO PREDICTIONS: the policy has upload_rows = false, and the platform would store each row's id and risk.",
        "The file was not read. To score it, run `us130 predict` with the model's file in the clinic.",
    ]
    notice = pd.DataFrame({"withheld": lines})
    return written(place, notice, coefficients_of(model, notice).assign(**model.mark), _notice_page(lines), lines)


def after_prediction(
    place: Place, model: Model, rows: Cohort, notes: list[str], shift: float, protection: str | None
) -> ToolOutput:
    """`model` is already adapted by `shift`. Under a `protection`, only the risks themselves describe single rows."""
    count = f"About {secure_count(len(rows)):,}" if secure_count(len(rows)) else "Under 100"
    scored = f"{count} {model.task.words.row}s were scored by {model.name}"
    target = model.task.target
    summary = f"{scored}; the threshold is {model.calibration.threshold:.1%}." if target.has_classes else f"{scored}."
    if shift:
        summary += f" The model is adapted to this clinic by an intercept shift of {shift:g}."
    drivers, synthetic = analysis.drivers(model, rows), model.synthetic or rows.synthetic
    if protection:
        held = f"each row's id and {target.terms.prediction}"
        summary += f" The output predictions holds {held}, which {protection} does not protect."
        drivers, notes = withholding.rounded(drivers, rows), withholding.notes(notes, protection, "predict")
    page = render_prediction(model.name, summary, drivers, synthetic, too_few_rows=not secure_count(len(rows)))
    return with_coefficients(place, model, model.predict(rows), drivers, page, [summary, *notes])
