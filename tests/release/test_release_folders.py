"""What users stored with the release opens, and the same settings give what they gave then."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from release_support import COMPARE, RUN, STORED, assert_has_keys, assert_holds, read_json

import us130_app
from clients import Model

PREDICTIONS = pd.read_csv(STORED / "predictions.csv")
MODELS = read_json(STORED / "simulations.json")["models"]
FIGURES = ("federated", "pooled", "local_mean", "local")
#: Training in float32 differs in its last bits between machines, which can move a row to calibration's next bin.
TOLERANCES = {"logistic": 3e-4, "svm": 3e-4, "mlp": 3e-4, "forest": 3e-4, "logistic-exact": 1e-7, "boosting": 1e-6}


def assert_same_table(found, stored, tolerance):
    assert set(found.columns) >= set(stored.columns)
    columns = [column for column in stored.columns if column not in ("note", "trained_on")]
    pd.testing.assert_frame_equal(found[columns], stored[columns], rtol=tolerance, atol=tolerance, check_dtype=False)


@pytest.mark.parametrize("path", [STORED / "run", str(STORED / "run/model.json")], ids=["folder", "file"])
def test_the_stored_model_predicts_as_it_did(path, stored_data):
    model = Model.load(path)
    predictions = model.predict(stored_data.cohort)
    stored = PREDICTIONS[PREDICTIONS["encounter_id"].isin(predictions["encounter_id"])].reset_index(drop=True)
    assert len(stored) == 1481  # `load` leaves out deaths and hospice
    assert_same_table(predictions, stored, 1e-9)
    assert (model.name, model.synthetic) == ("logistic-exact", True)


def test_the_command_predicts_with_the_stored_model_as_it_did(command):
    shutil.copytree(STORED / "run", "run")
    command("predict --model run --data rows.csv --out predictions.csv")
    assert_same_table(pd.read_csv("predictions.csv"), PREDICTIONS, 1e-9)


@pytest.mark.parametrize("earlier", ["run", "compare"])
def test_a_run_replaces_a_stored_folder_and_keeps_other_files(earlier, command):
    out = shutil.copytree(STORED / earlier, Path("out"))
    (out / "mine.txt").write_text("keep")
    command("run --model svm --data rows.csv --clinics 2 --rounds 1 --no-baselines --out out")
    assert Model.load(out).name == read_json(out / "metrics.json")["model"] == "svm"
    assert not (out / "odds_ratios.csv").exists()
    assert (out / "mine.txt").read_text() == "keep"


def test_a_fresh_run_has_the_stored_files_keys_columns_and_figures(command):
    command(f"{RUN} --out fresh")
    fresh, stored = Path("fresh"), STORED / "run"
    assert {file.name for file in fresh.iterdir()} >= {file.name for file in stored.iterdir()}
    assert "<html" in (fresh / "report.html").read_text(encoding="utf-8")
    assert read_json(fresh / "model.json")["format_version"] >= 1
    for name in ("settings.json", "metrics.json"):
        assert_has_keys(read_json(fresh / name), read_json(stored / name), name)

    def assert_same(name, keys):
        content = read_json(stored / name)
        assert_holds(read_json(fresh / name), {key: content[key] for key in keys}, 1e-6, name)

    assert_same("settings.json", ["model", "aggregator", "attack", "options", "rounds", "seed"])
    assert_same("metrics.json", [*FIGURES, "model", "aggregator", "attack", "set_aside", "failed_clinics"])
    data = {"source": "rows.csv", "synthetic": True, "partition": "size-skew", "train_rows": 1178, "test_rows": 303}
    assert_holds(read_json(fresh / "metrics.json"), {"data": data, "cost": {"rounds": 6}}, 0)

    def training(folder):
        rounds = read_json(folder / "rounds.json")
        assert rounds.keys() >= {"format_version", "synthetic", "exchanges"}
        return [line for line in rounds["exchanges"] if line["aggregator"] == "logistic_newton"]

    for line, stored_line in zip(training(fresh), training(stored), strict=True):
        clients = [
            {key: client[key] for key in ("client_id", "accepted", "weight", "reason", "signals")}
            for client in stored_line["report"]["clients"]
        ]
        report = {"clients": clients, "options": stored_line["report"]["options"]}
        assert_holds(line, stored_line | {"report": report}, 1e-9)

    for name in ("odds_ratios.csv", "importance.csv"):
        found, expected = (pd.read_csv(folder / name).set_index("feature").sort_index() for folder in (fresh, stored))
        assert_same_table(found, expected, 1e-6)
    predictions = Model.load(fresh).predict(us130_app.load("rows.csv").cohort).set_index("encounter_id")
    expected = PREDICTIONS.set_index("encounter_id").loc[predictions.index]
    np.testing.assert_allclose(predictions["probability"], expected["probability"], atol=1e-7)


def test_a_fresh_comparison_has_the_stored_keys_and_figures(command):
    shutil.copytree(STORED / "compare", "out")
    command(f"{COMPARE} --out out")
    assert "<html" in Path("out/report.html").read_text(encoding="utf-8")
    fresh, stored = read_json(Path("out/report.json")), read_json(STORED / "compare/report.json")
    assert_has_keys(fresh, stored)
    run = stored["runs"][0]
    expected = {key: run[key] for key in ("model", "aggregator", "course", "weights", "seeds")}
    for version in ("federated", "pooled", "local_mean"):  # not the figures that jump with the threshold's bin
        expected[version] = {figure: run[version][figure] for figure in ("auroc", "brier", "log_loss")}
    assert_holds(fresh, {"failed_runs": [], "runs": [expected]}, 5e-4)


@pytest.mark.parametrize("spelled_out", [False, True], ids=["by default", "with its defaults spelled out"])
@pytest.mark.parametrize("model", MODELS)
def test_each_model_trains_to_the_stored_probabilities(model, spelled_out, three_clinics):
    stored = MODELS[model]
    given = {"aggregator": stored["aggregator"], "options": stored["options"]} if spelled_out else {}
    result = us130_app.simulate(three_clinics, model, rounds=stored["rounds"], seed=1, baselines=False, **given)
    assert result.metrics["aggregator"] == stored["aggregator"]
    probabilities = result.model.probabilities(three_clinics.test)
    np.testing.assert_allclose(probabilities[:20], stored["probabilities"], rtol=0, atol=TOLERANCES[model])


def run_in_tool(tool, *arguments):
    """In a process of its own, on the package that these tests import."""
    path = os.pathsep.join([str(Path(us130_app.__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"TEST_MODE": "true", "PYTHONPATH": path}
    ended = subprocess.run([sys.executable, "-m", *arguments], cwd=tool, env=environment, capture_output=True)
    assert ended.returncode == 0, (ended.stdout + ended.stderr).decode(errors="replace")


def test_the_stored_tool_trains_with_its_own_rule(stored_data):
    tool = shutil.copytree(STORED / "tool", Path("tool").absolute())
    shutil.copyfile(tool / ".env.example", tool / ".env")
    main = (tool / "main.py").read_text()
    settings = {"model": "svm", "aggregator": "my_rule", "aggregator_options": "client.steps=20", "federated_rounds": 6}
    (tool / "main.py").write_text(main.replace("TEST_SETTINGS = {}", f"TEST_SETTINGS = {settings}"))
    # The rule leaves a line for each call, to show that it was the one that ran.
    rule = (tool / "my_aggregator.py").read_text()
    trace = f"    with open({str(tool / 'calls')!r}, 'a') as calls:\n        print(len(updates), file=calls)\n"
    (tool / "my_aggregator.py").write_text(rule.replace("    return weights", f"{trace}    return weights"))

    run_in_tool(tool, "main")

    assert (tool / "calls").read_text().split().count("3") >= 3  # three clinics, and three of six exchanges train
    model, rows = Model.load(tool / "model"), stored_data.cohort
    assert (model.name, model.synthetic) == ("svm", True)
    assert np.corrcoef(model.probabilities(rows), rows.labels)[0, 1] > 0.1


def test_the_stored_tools_aggregator_passes_the_check():
    tool = shutil.copytree(STORED / "tool", Path("tool").absolute())
    run_in_tool(tool, "us130_app", "check", "my_aggregator:MyAggregator", "--examples", "1")
