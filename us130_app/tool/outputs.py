"""The tutorial's four outputs. They leave the clinic, so every count in them is rounded."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

from aggregators.errors import printable
from aggregators.sdk import secure_count
from clients.learners.exact import ExactLinear
from clients.learners.linear import Linear
from clients.model import Model
from clients.run.clinic import Trained
from clients.storage import csv_text, replace_files
from clients.tables.cohort import Cohort
from us130_app.report import analysis
from us130_app.report.analysis import Baselines, Scored
from us130_app.report.answer import SYNTHETIC_NOTICE, answer
from us130_app.report.page import render, render_prediction
from us130_app.tool.config import ToolOutput

Place = Callable[[str], Path]


def _write(
    place: Place, model: Model, rows: Cohort, drivers: dict[str, Any], page: str, lines: list[str]
) -> ToolOutput:
    predictor, table = model.predictor, pd.DataFrame(drivers["importance"])
    if isinstance(predictor, ExactLinear):
        table = predictor.odds_ratios(model.task)
    elif isinstance(predictor, Linear):
        table = pd.DataFrame(
            {"feature": model.task.column_names, "coefficient": model.calibration.slope * predictor.weights}
        )
    paths = [place(name) for name in ("predictions.csv", "coefficients.csv", "explanation.html")]
    texts = csv_text(model.predict(rows)), csv_text(table.assign(**model.mark)), page
    replace_files(paths[0].parent, {path.name: text for path, text in zip(paths, texts, strict=True)})
    text = [*lines, *[SYNTHETIC_NOTICE] * model.synthetic, "Not for clinical use."]
    report = "".join(f"{printable(line, 2000)}\n" for line in text)
    return ToolOutput(predictions=paths[0], coefficients=paths[1], explanation=paths[2], report=report)


def after_training(
    place: Place, trained: Trained, local: Model | None, held_out: Cohort, log: dict[str, Any]
) -> ToolOutput:
    """`log` holds what the clinic saw of the run, under the keys of a simulation's findings."""
    model, scored = trained.model, Scored.of(trained.model, held_out)
    baselines = Baselines(None, {"this clinic": Scored.of(local, held_out)} if local else {}, {})
    run = log | analysis.headline(scored, baselines, held_out.labels) | analysis.drivers(model, held_out)
    run |= analysis.analyse(scored, baselines, held_out, {}, held_out.encounters)
    answers, rounds = answer([run]), run["cost"]["rounds"]
    rejected = sum(item["rounds"] for item in run["set_aside"])
    answers["More stable?"] = f"This clinic's payload was set aside in {rejected} of {rounds} rounds."
    lines = [f"{model.name} with {run['aggregator']}: {rounds} rounds in {run['cost']['exchanges']} exchanges."]
    overall = trained.evaluation.overall if trained.evaluation else None
    if overall and not overall.suppressed:
        lines.append(f"Across all clinics: AUROC {overall.auroc}, AUPRC {overall.auprc}, Brier {overall.brier}.")
    lines += [f"{question} {text}" for question, text in answers.items()] + run["notes"] + run["data"]["notes"]
    return _write(place, model, held_out, run, render([run], answers=answers, federation=trained.evaluation), lines)


def after_prediction(place: Place, model: Model, rows: Cohort, notes: list[str]) -> ToolOutput:
    count = f"About {secure_count(len(rows)):,}" if secure_count(len(rows)) else "Under 100"
    scored = f"{count} {model.task.words.row}s were scored by {model.name}"
    summary = f"{scored}; the threshold is {model.calibration.threshold:.1%}."
    run = {
        "model": model.name,
        "aggregator": "global",
        "summary": summary,
        "too_few_rows": not secure_count(len(rows)),
        "data": {"synthetic": model.synthetic or rows.synthetic},
    }
    drivers = analysis.drivers(model, rows)
    return _write(place, model, rows, drivers, render_prediction(run | drivers), [summary, *notes])
