"""The tutorial's four outputs. They leave the clinic, so every count in them is rounded."""

import html
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from aggregators.errors import printable
from aggregators.sdk import secure_count
from clients.learners.linear.averaged import Linear
from clients.learners.linear.exact import ExactLinear
from clients.model.adapting import ADAPTED_FILE, adapted_text
from clients.model.model import MODEL_FILE, Model
from clients.run.clinic import Trained
from clients.storage import csv_text, replace_files
from clients.tasks.cohort import Cohort
from us130_app.report import analysis, privacy
from us130_app.report.analysis import Baselines, Scored
from us130_app.report.answer import SYNTHETIC_NOTICE, answer
from us130_app.report.evidence import Evidence
from us130_app.report.findings import Drivers, History, RunLog
from us130_app.report.page import render, render_prediction
from us130_app.report.who_gains import chance_warning
from us130_app.tool.config import ToolOutput
from us130_app.tool.monitor import Monitor

Place = Callable[[str], Path]
#: The SDK refuses a missing or empty output.
_WITHHELD = "A secure run uploads nothing about single rows. To score rows, run a prediction with the model."


def _write(
    place: Place,
    model: Model,
    predictions: pd.DataFrame,
    drivers: Drivers,
    page: str,
    lines: list[str],
    kept: Mapping[str, str] | None = None,
) -> ToolOutput:
    predictor, table = model.predictor, pd.DataFrame(drivers["importance"])
    if isinstance(predictor, ExactLinear):
        table = predictor.odds_ratios(model.task)
    elif isinstance(predictor, Linear):
        table = pd.DataFrame(
            {"feature": model.task.column_names, "coefficient": model.calibration.slope * predictor.weights}
        )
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
    """`kept` holds further files by name. They are written beside the outputs, and not uploaded."""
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
    paragraphs = "".join(f"<p>{html.escape(line)}</p>" for line in lines[1:])
    page = f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title><h1>{title}</h1>{paragraphs}'
    notice = pd.DataFrame({"no_results": lines})
    return written(place, notice, notice, page, lines)


def after_training(
    place: Place, trained: Trained, local: Model | None, monitor: Monitor, log: RunLog, history: History
) -> ToolOutput:
    """`log` and `history` hold what the clinic saw of the run, and `monitor` has its rows."""
    model, clinic, held_out = trained.model, monitor.client_id, monitor.held_out
    baselines = Baselines(None, {clinic: Scored.of(local, held_out)} if local else {}, {})
    homes = np.full(len(held_out), clinic)
    evidence = Evidence(model, {clinic: monitor.train}, held_out, homes, Scored.of(model, held_out), baselines)
    run = evidence.findings(evidence.metrics(log), history)
    answers, rounds = answer([run]), run["cost"]["rounds"]
    rejected = sum(item["rounds"] for item in run["set_aside"])
    answers["More stable?"] = f"This clinic's payload was set aside in {rejected} of {rounds} rounds."
    lines = [f"{model.name} with {run['aggregator']}: {rounds} rounds in {run['cost']['exchanges']} exchanges."]
    if run["at_chance"]:
        lines.append(f"Warning: {chance_warning(run['at_chance'])}.")
    overall = trained.evaluation.overall if trained.evaluation else None
    if overall and not overall.suppressed:
        lines.append(f"Across all clinics: AUROC {overall.auroc}, AUPRC {overall.auprc}, Brier {overall.brier}.")
    lines += [f"{question} {text}" for question, text in answers.items()] + run["notes"] + run["data"]["notes"]
    shift = evidence.shifts[clinic]
    lines.append(f"To predict with the model adapted to this clinic, set intercept_shift to {shift:z.2f}.")
    if run["privacy"]["secure"]:
        predictions = pd.DataFrame({"withheld": [_WITHHELD]})
    else:
        predictions = model.predict(held_out).assign(adapted_probability=model.shifted(shift).probabilities(held_out))
    # MODEL_DIR is published, so the adapted model is kept in the output folder.
    model_text = model.to_json()
    kept = {MODEL_FILE: model_text, ADAPTED_FILE: adapted_text(model_text, evidence.shifts)}
    page = render([run], answers=answers, federation=trained.evaluation)
    return _write(place, model, predictions, run, page, lines + privacy.remarks(run["privacy"]), kept)


def after_prediction(place: Place, model: Model, rows: Cohort, notes: list[str], shift: float = 0) -> ToolOutput:
    """`shift` adapts the model to this clinic."""
    model = model.shifted(shift)
    count = f"About {secure_count(len(rows)):,}" if secure_count(len(rows)) else "Under 100"
    scored = f"{count} {model.task.words.row}s were scored by {model.name}"
    summary = f"{scored}; the threshold is {model.calibration.threshold:.1%}."
    if shift:
        summary += f" The model is adapted to this clinic by an intercept shift of {shift:g}."
    drivers, synthetic = analysis.drivers(model, rows), model.synthetic or rows.synthetic
    page = render_prediction(model.name, summary, drivers, synthetic, too_few_rows=not secure_count(len(rows)))
    return _write(place, model, model.predict(rows), drivers, page, [summary, *notes])
