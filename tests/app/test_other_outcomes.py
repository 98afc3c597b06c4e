"""Each kind of outcome through the commands and the tool. No word of theirs may be a yes-or-no outcome's."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import r2_score

from clients import Cohort, Model
from clients.tasks.cohort import held_out
from tests.app.platform_run import participant, runner_for
from tests.app.test_tool import Metrics
from tests.outcomes.rows import task_of
from us130_app import load, partition, simulate
from us130_app.runtime.sdk import system_settings
from us130_app.tool.app import ReadmissionTool
from us130_app.tool.serving import register_tool_aggregators

FLAGS = {
    "continuous": "--outcome weight",
    "count": "--outcome visits --exposure years",
    "survival": "--outcome died --time days",
}
#: By kind: its leading figure, its effect, the scale of its explanations, and the columns of its predictions.
NAMES = {
    "continuous": ("r2", "difference", "value", ["prediction"]),
    "count": ("deviance_explained", "rate_ratio", "log_rate", ["prediction"]),
    "survival": ("concordance", "hazard_ratio", "log_hazard", ["hazard_ratio", "risk"]),
}
_BINARY = re.compile(r"auroc|auprc|odds|readmi|recall|probabilit|flagg", re.IGNORECASE)


def binary_words(text):
    """A picture's bytes may spell anything, so a plot is searched apart, as text."""
    return set(_BINARY.findall(re.sub(r"base64,[\w+/=]+", "", text)))


@pytest.fixture
def command(us130, hospitals, kind):
    """Runs a command that must work, after `new-task`, and gives its output."""

    def run(line):
        code, output, errors = us130(*line.split())
        assert (code, binary_words(output)) == (0, set()), output + errors
        return output

    hospitals.to_csv("rows.csv", index=False)
    run(f"new-task --data rows.csv --kind {kind} {FLAGS[kind]} --site hospital --patient id --features age,sex,dose")
    return run


def assert_no_binary_words(folder, patterns=("*.html", "*.csv", "*.svg", "metrics.json", "report.json")):
    files = [file for pattern in patterns for file in folder.rglob(pattern)]
    assert files
    assert {file.name: words for file in files if (words := binary_words(file.read_text()))} == {}


@pytest.mark.parametrize("kind", FLAGS)
def test_from_a_table_to_predictions_and_a_leaderboard(command, kind, tmp_path, no_plots):
    lead, effect, scale, columns = NAMES[kind]
    command("split --task task.toml --data rows.csv --out clinics --holdout test.csv")
    model = "" if kind == "survival" else "--model exact"  # without one, the first that fits is taken
    said = command(f"run --task task.toml --data clinics {model} --folds 2 --out out/a")
    assert "Does joining help?" in said
    assert ("With the model adapted to each clinic, the mean gain is" in said) == (kind != "survival")
    command("run --task task.toml --data clinics --model boosting --rounds 6 --secure --no-baselines --out out/b")
    metrics = json.loads((tmp_path / "out/a/metrics.json").read_text())
    assert metrics["cross_validation"][lead] > {"survival": 0.6}.get(kind, 0.1)
    assert pd.read_csv("out/a/effects.csv").loc[0, effect] > {"continuous": 150}.get(kind, 1.1)

    command("predict --model out/a --data test.csv --explain --clinic b --out out/explained.csv")
    explained = pd.read_csv("out/explained.csv")
    assert explained.columns[1 : 1 + len(columns)].tolist() == columns
    added = explained[f"reference_{scale}"] + explained.filter(like="effect: ").sum(axis=1)
    np.testing.assert_allclose(explained[scale], added, rtol=1e-5, atol=1e-6)

    command("score out/a out/b --test-data test.csv --out out/board")
    board, test = pd.read_csv("out/board/leaderboard.csv").set_index("run"), load("test.csv", task="task.toml").cohort
    own = test.task.target.lead(Model.load("out/a").predictions(test), test.at(test.sites).outcomes)
    assert board.loc["a", lead] == pytest.approx(own)
    if kind == "continuous":
        assert own == pytest.approx(r2_score(test.labels, Model.load("out/a").predict(test)["prediction"]))
    command("describe --task task.toml --data rows.csv --out out/cohort")
    page = (tmp_path / "out/cohort/cohort.html").read_text()
    assert ('alt="Kaplan-Meier curves: By clinic"' in page and "img-src data:" in page) == (kind == "survival")
    assert_no_binary_words(tmp_path / "out")


@pytest.mark.parametrize("kind", FLAGS)
def test_compare_picks_the_models_that_fit_and_tune_ranks_by_the_leading_figure(command, kind, tmp_path, no_plots):
    lead = NAMES[kind][0]
    command("compare --task task.toml --data rows.csv --rounds 3 --clinics 2 --out out/compared")
    runs = pd.read_csv("out/compared/runs.csv")
    assert runs.model.tolist() == ["linear", "mlp", "exact", "boosting"][2 * (kind == "survival") :]
    assert runs[[lead, f"local_{lead}", f"pooled_{lead}"]].notna().all().all()
    command("tune --task task.toml --data rows.csv --model exact --option l2=1,1e6 --folds 2 --out out/tuned")
    tuned = pd.read_csv("out/tuned/tuning.csv").set_index("l2")
    assert tuned.verdict[tuned[lead].idxmax()] == "best"
    assert tuned.verdict[1e6] == "worse"
    assert_no_binary_words(tmp_path / "out")


@pytest.mark.parametrize("kind", FLAGS)
def test_the_plots_speak_of_the_outcome(hospitals, kind, tmp_path):
    result = simulate(partition(load(hospitals, task=task_of(kind), rows=1000), 2, "iid", folds=2), "exact")
    drawn = {file.stem for file in result.save_plots(tmp_path, "svg")}
    assert drawn - {"course"} == {"models", "gain", "adapted", "calibration", "drivers"}
    assert_no_binary_words(tmp_path)


def test_the_report_suggests_site_effects_where_a_feature_stands_in_for_a_hospital(hospitals):
    dataset = load(hospitals, task=task_of("continuous"))

    def advice(clinics, **options):
        notes = simulate(clinics, "exact", options=options, baselines=False).metrics["notes"]
        return [note.partition(":")[0] for note in notes if "site_effects=true" in note]

    assert advice(partition(dataset)) == ["dose (per 1) may stand in for a hospital"]
    assert advice(partition(dataset), site_effects=True) == advice(partition(dataset, 4, "iid")) == []


def test_a_number_that_is_often_missing_is_drafted_with_an_indicator(us130, hospitals):
    hospitals.assign(
        dose=hospitals.dose.where(hospitals.id % 5 > 0), age=hospitals.age.where(hospitals.id > 20)
    ).to_csv("a.csv")
    assert us130("new-task", "--data", "a.csv", "--outcome", "ill", "--features", "age,dose")[0] == 0
    assert [feature.indicator for feature in load("a.csv", task="task.toml").task.features] == [False, True]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--outcome weight", "add --kind continuous"),
        ("--outcome died --kind survival", "add --time"),
        ("--outcome died --time days", "add --kind survival"),
        ("--outcome sex --kind count", "needs different numbers"),
        ("--outcome dose --kind count", "row 2, column dose"),
        ("--outcome ill --kind ordinal", "choose from binary, continuous, count, survival"),
    ],
)
def test_new_task_says_how_to_name_the_outcome(us130, hospitals, flags, cause):
    hospitals.head(200).to_csv("rows.csv", index=False)
    code, _, errors = us130("new-task", "--data", "rows.csv", *flags.split())
    assert (code, cause in " ".join(errors.split())) == (2, True), errors


@pytest.mark.parametrize(
    ("kind", "secure"), [("continuous", False), ("count", True), ("survival", False), ("survival", True)]
)
def test_the_tool_trains_and_evaluates(command, hospitals, kind, secure, tmp_path, monkeypatch, no_plots):
    command("new-tool tool --task task.toml --model exact")
    task, files = load("rows.csv", task="task.toml").task, {name: tmp_path / f"{name}.csv" for name in "abc"}
    for name, file in files.items():
        hospitals[hospitals.hospital == name].to_csv(file, index=False)
    assert len(load("tool/test_data/synthetic.csv", task=task).cohort) > 100
    monkeypatch.chdir(tmp_path / "tool")
    monkeypatch.setattr(system_settings, "model_dir", str(tmp_path / "model"))
    settings, metrics = {"model": "exact", "federated_rounds": 16, "secure": secure}, Metrics(dict)
    runner = runner_for(
        [participant(name, tmp_path / "out", file, settings) for name, file in files.items()], ws_client=metrics
    )
    register_tool_aggregators(runner, {}, task=task)
    results = runner.run({name: ReadmissionTool(task=task) for name in files})
    assert [result.error for result in results.values()] == [None] * 3

    model, rows = (
        Model.load(tmp_path / "model"),
        Cohort.joined([load(file, task=task).cohort for file in files.values()]),
    )
    rows = rows.at(rows.sites).take(held_out(rows.patients, 0.2))
    report, lead = results["b"].result.report, task.target.terms.lead
    assert f"Across all clinics: {lead.title} {task.target.lead(model.predictions(rows), rows.outcomes):.4g}" in report
    assert metrics["a", f"val_{lead.name}"]
    assert binary_words(report) == set()
    assert_no_binary_words(tmp_path / "out", ["*.html", "coefficients.csv", "predictions.csv"])

    # A coordinator without rows makes the same model from the replies.
    shutil.rmtree(tmp_path / "model")
    last = results["a"].result
    assert runner._aggregators[last["aggregator"]].save_model(last) == "model.json"
    assert (tmp_path / "model/model.json").read_text() == model.to_json()
