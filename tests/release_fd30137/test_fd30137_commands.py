"""The commands and flags that the release added, on the folders that it wrote."""

import os
import subprocess
import sys
from pathlib import Path

import fd30137_team as team
import numpy as np
import pandas as pd
import pytest
import yaml
from fd30137_support import COMPARE, HOSPITALS, NEW_TOOL, ON_THE_WARD, RUN, STORED, WARD
from release_support import assert_holds, read_json

import us130_app
from clients import Model

FIGURES = ("auroc", "brier")
#: Every key that the release documents for a task file, but for `extends` and `without`.
TASK_FILE = """
format_version = 1
patient = "mrn"
site = "hospital"
split = "part"
row_id = "stay"
groups = ["sex", "age"]
ignore = ["pressure", "visits", "stage", "pulse"]

[outcome]
column = "died"
title = "death in hospital"
positive = ["yes"]
negative = ["no"]

[features.age]
centre = 60
unit = 10
group_cuts = [50, 70]

[features.lactate]
title = "lactate in mmol/L"
centre = 2
unit = 1
missing = [-9]

[auxiliary.sex]
levels = ["female", "male"]
spellings = { female = ["F", 0], male = ["M", 1] }
"""


def assert_same_table(path, tolerance, stored=None, without=()):
    """The file has at least the stored one's columns. Those in `without` hold sentences or costs, which may change."""
    found, expected = pd.read_csv(path), pd.read_csv(STORED / (stored or path))
    assert set(found) >= set(expected)
    expected = expected.drop(columns=list(without))
    pd.testing.assert_frame_equal(found[expected.columns], expected, rtol=0, atol=tolerance, check_dtype=False)


def picked(content, keys):
    return {key: content[key] for key in keys}


def test_predict_explains_and_adapts_the_stored_run(succeeds):
    succeeds("predict --model run --data new.csv --out why.csv --explain")
    assert_same_table("why.csv", 1e-6, "explained.csv", without=["raises_risk", "lowers_risk"])
    succeeds("predict --model run --data new.csv --out east.csv --clinic east")
    assert_same_table("east.csv", 1e-6, "adapted.csv")


def test_a_run_of_the_stored_task_file_replaces_the_stored_run_with_the_same_figures(succeeds):
    Path("run/mine.txt").write_text("keep")
    succeeds(f"{RUN} --out run")
    assert {file.name for file in Path("run").iterdir()} >= {"mine.txt", *os.listdir(STORED / "run")}
    for name in ("metrics.json", "settings.json", "adapted.json", "rounds.json"):
        assert read_json(Path("run", name)).keys() >= read_json(STORED / "run" / name).keys()
    metrics = read_json(STORED / "run/metrics.json")
    expected = {version: picked(metrics[version], FIGURES) for version in ("federated", "pooled", "local_mean")}
    expected["data"] = picked(metrics["data"], ["real_clinics", "site_column", "clinics", "train_rows", "test_rows"])
    expected["by_clinic"] = {
        name: {
            version: picked(versions[version], [*FIGURES, "observed_expected"])
            for version in ("local", "federated", "adapted", "left_out")
        }
        for name, versions in metrics["by_clinic"].items()
    }
    assert_holds(read_json(Path("run/metrics.json")), expected, 1e-5)
    shifts = picked(read_json(STORED / "run/adapted.json"), ["intercept_shifts"])
    assert_holds(read_json(Path("run/adapted.json")), shifts, 1e-5)
    found, stored = (pd.read_csv(run / "odds_ratios.csv", index_col="feature") for run in (Path("run"), STORED / "run"))
    stored = stored[["odds_ratio", "standard_error", "clustered_standard_error"]].dropna()
    np.testing.assert_allclose(found.loc[stored.index, stored.columns], stored, atol=1e-5)


def test_a_comparison_replaces_the_stored_one_with_the_same_figures(succeeds):
    succeeds(f"{COMPARE} --out compare")
    fresh, stored = read_json(Path("compare/report.json")), read_json(STORED / "compare/report.json")
    assert fresh.keys() >= stored.keys()
    (run,) = stored["runs"]
    expected = picked(run, ["model", "aggregator", "course", "weights"])
    expected |= {version: picked(run[version], FIGURES) for version in ("federated", "pooled", "local_mean")}
    expected["seeds"] = [{"seed": 1}, {"seed": 2}]
    assert_holds(fresh, {"failed_runs": [], "runs": [expected]}, 5e-4)


def test_compare_takes_several_attacks_and_the_privacy_flags(succeeds):
    flags = "--attack none,label-flip --attackers 1 --secure --epsilon 8 --delta 1e-7"
    succeeds(f"compare {ON_THE_WARD} --models logistic --rounds 1 {flags} --out out")
    run = {"privacy": {"secure": True, "epsilon": 8, "delta": 1e-7}}
    runs = [run | {"attack": None}, run | {"attack": {"kind": "label-flip"}}]
    assert_holds(read_json(Path("out/report.json")), {"runs": runs}, 0)


def test_a_contest_with_a_teams_code_and_a_stored_entry(succeeds):
    succeeds(f"split {ON_THE_WARD} --out clinics --holdout secret/test.csv")
    rows, files = pd.read_csv(WARD), sorted(Path("clinics").glob("*.csv"))
    assert sorted(pd.read_csv("secret/test.csv")["stay"]) == rows.query("part == 'test'")["stay"].tolist()
    assert sorted(len(pd.read_csv(file)) for file in files) == [97, 142, 218]

    task, module = "--task fd30137_team:TASK", "--module fd30137_team:Descent"
    own = "--model fd30137_team:Descent --secure --option secure.colluders=1 --no-baselines"
    succeeds(f"run {task} {own} --data clinics --test-data secret/test.csv --out team")
    succeeds(f"predict --model team {task} {module} --data new.csv --out risks.csv")
    assert pd.read_csv("risks.csv")["stay"].tolist() == pd.read_csv("new.csv")["stay"].tolist()

    Path("rival.json").write_text(read_json(STORED / "models.json.gz")["own-network"]["file"], encoding="utf-8")
    succeeds(
        f"score team rival.json {task} {module} --module fd30137_team:Embedded --test-data secret/test.csv --out b"
    )
    board = pd.read_csv("b/leaderboard.csv", index_col="run")
    assert board["rank"].notna().tolist() == [True, True]
    assert board.loc["team", "secure"]
    auroc = read_json(Path("team/metrics.json"))["federated"]["auroc"]
    assert board.loc["team", "auroc"] == pytest.approx(auroc, abs=1e-4)


def test_score_replaces_the_stored_leaderboard_with_the_same_figures(succeeds):
    succeeds("score run --test-data ward.csv --out board")
    assert_same_table("board/leaderboard.csv", 1e-6, without=["auroc_low", "auroc_high", "privacy", "note"])


@pytest.mark.parametrize(("flags", "clinics"), [("", ["overall", *HOSPITALS]), ("--secure", ["overall"])])
def test_describe_replaces_the_stored_table(flags, clinics, succeeds):
    succeeds(f"describe {ON_THE_WARD} {flags} --out cohort")
    assert read_json(Path("cohort/cohort.json")).keys() >= read_json(STORED / "cohort/cohort.json").keys()
    found, stored = (
        pd.read_csv(folder / "cohort/cohort.csv", index_col=["feature", "level", "clinic"])
        for folder in (Path(), STORED)
    )
    assert set(found.index.get_level_values("clinic")) == set(clinics)
    lines = [(*line, clinic) for line in [("died", "yes"), ("age", "recorded")] for clinic in clinics]
    found, stored = found.loc[lines], stored.loc[lines]
    np.testing.assert_allclose(found[["rows", "count", "share"]], stored[["rows", "count", "share"]], atol=0.005)
    # The release gave exact means, which can give a patient away. They may be rounded.
    np.testing.assert_allclose(found[["mean", "sd"]], stored[["mean", "sd"]], atol=0.6)


def test_new_task_takes_every_flag_and_writes_a_task_that_loads(succeeds):
    roles = "--outcome died --positive no --site hospital --patient mrn --split part"
    succeeds(f"new-task --data ward.csv {roles} --features age,stage --out mine.toml")
    clinics = us130_app.partition(us130_app.load(WARD, task="mine.toml"))
    assert list(clinics.readable) == HOSPITALS
    assert clinics.test.values.shape[1] == 2
    assert clinics.test.labels.tolist() == (pd.read_csv(WARD).query("part == 'test'")["died"] == "no").tolist()


def test_a_task_file_may_have_every_documented_key():
    Path("mine.toml").write_text(TASK_FILE)
    clinics = us130_app.partition(us130_app.load(WARD, task="mine.toml"))
    model = us130_app.simulate(clinics, "logistic", rounds=1, baselines=False).model
    rows = pd.DataFrame({"stay": [7, 8, 9], "age": 70, "sex": "F", "lactate": [-9, None, 5]})
    coded, empty, high = model.predict(rows).set_index("stay")["probability"]
    assert coded == empty < high


def test_new_tool_ships_a_teams_code(succeeds):
    succeeds(f"new-tool fresh {NEW_TOOL}")
    stored = [file.relative_to(STORED / "tool") for file in (STORED / "tool").rglob("*")]
    assert [file for file in stored if not ("fresh" / file).exists()] == []
    assert Path("fresh/fd30137_team.py").read_text() == Path(team.__file__).read_text()
    fresh, stored = (
        {
            one["name"]: one["default"]
            for one in yaml.safe_load(Path(tool, "app.yml").read_text())["config"]["hyperparams"]
        }
        for tool in ("fresh", "tool")
    )
    assert fresh.keys() >= stored.keys()
    assert_holds(fresh, picked(stored, ["model", "aggregator", "aggregator_options"]), 0)


def test_the_stored_tool_trains_its_own_task_learner_and_rule():
    path = os.pathsep.join([str(Path(us130_app.__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"TEST_MODE": "true", "PYTHONPATH": path}
    ended = subprocess.run([sys.executable, "-m", "main"], cwd="tool", env=environment, capture_output=True)
    assert ended.returncode == 0, (ended.stdout + ended.stderr).decode(errors="replace")
    model = Model.load("tool/model", task=team.TASK, module=team.Descent)
    rows = us130_app.load("tool/test_data/synthetic.csv", task=team.TASK).cohort
    assert np.corrcoef(model.probabilities(rows), rows.labels)[0, 1] > 0.1
