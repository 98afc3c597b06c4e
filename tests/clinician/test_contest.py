import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tomli_w
from scipy.special import expit
from sklearn.metrics import average_precision_score, brier_score_loss, roc_auc_score

from clients import Model, Number, Task
from clients.learners.linear.averaged import Linear
from clients.messages import checked
from clients.model.model import Calibration
from clients.tasks.task_file import task_content
from us130_app import load, partition, simulate
from us130_app.contest.ranking import standings

STORED = Path(__file__).parents[1] / "release/stored"
TASK = Task([Number("a"), Number("b")], "ill", patient="patient")
TEAM = """
from pathlib import Path
from clients import Number, Task
Path("ran").touch()
TASK = Task([Number("a"), Number("b")], "ill", patient="patient").adding(Number("c"), derive=lambda rows: {})
"""


def rows_of(count=600):
    random = np.random.default_rng(0)
    a, b = random.normal(size=(2, count)).round(3)
    ill = (random.random(count) < expit(a + b)).astype(int)
    return pd.DataFrame({"row_id": range(count), "patient": np.arange(count) // 2, "a": a, "b": b, "ill": ill})


def entry(folder, weights, task=TASK, metrics=None):
    calibration = checked(Calibration, {"slope": 1.0, "intercept": 0.0, "threshold": 0.5})
    Model("logistic", checked(Linear, {"weights": weights, "bias": 0.0}), calibration, task=task).save(folder)
    if metrics:
        Path(folder, "metrics.json").write_text(json.dumps(metrics))
    return folder


def team(folder, derived):
    Path(folder).mkdir()
    Path(folder, "team.py").write_text("from team_parts import TASK")
    Path(folder, "team_parts.py").write_text(code := TEAM.format(derived))
    exec(code, names := {})
    Path("ran").unlink()
    return entry(folder, [1, 1, 0.5], names["TASK"])


@pytest.fixture
def score(us130):
    rows_of().to_csv("test.csv", index=False)

    def run(*arguments):
        code, output, errors = us130("score", *arguments, "--test-data", "test.csv", "--out", "board")
        assert code == 0, errors
        page = Path("board/leaderboard.html").read_text(encoding="utf-8")
        return pd.read_csv("board/leaderboard.csv", index_col="run"), page, output

    return run


def test_the_figures_are_scikit_learns_and_ties_share_a_rank(score):
    private = {"cost": {"exchanges": 44, "bytes": 2_500_000}, "privacy": {"secure": True, "epsilon": 1, "delta": 1e-6}}
    weights = {"poor": [1, -0.5], "good": [1, 1], "near": [1, 1.02], "twin": [2, 2]}
    board, page, output = score(*(entry(n, w, metrics=private if n == "near" else None) for n, w in weights.items()))
    rows = rows_of()
    for name in weights:
        risks = Model.load(name).probabilities(rows)
        expected = [figure(rows["ill"], risks) for figure in (roc_auc_score, average_precision_score, brier_score_loss)]
        assert board.loc[name, ["auroc", "auprc", "brier"]].tolist() == pytest.approx(expected)
    assert board["rank"].to_dict() == {"good": 1, "near": 1, "twin": 1, "poor": 4}
    assert board["auroc"].is_monotonic_decreasing
    assert board.loc["near", ["tied_with", "exchanges", "epsilon"]].tolist() == ["good; twin", 44, 1]
    for shown in (page, output):
        assert (shown.count("1 (tie)"), "share first place" in shown) == (3, True)
        assert "secure sums; epsilon 1, delta 1e-06" in shown


def test_ranks_count_the_entries_above_though_ties_do_not_chain(score):
    weights = {name: [1, weight] for name, weight in zip("abcdef", (1, 1.5, 1.8, 2.2, 3, -1), strict=True)}
    Path("empty").mkdir()
    board, page, output = score(*(entry(name, own) for name, own in weights.items()), "empty")
    ranked = board.drop("empty").fillna({"behind": ""})
    assert any(rank != 1 + len(behind.split()) for rank, behind in zip(ranked["rank"], ranked["behind"], strict=True))
    for name, rank in ranked["rank"].items():
        assert rank == 1 + (ranked["rank"] < rank).sum()
        assert not set(ranked["behind"][name].split("; ")) & set(ranked.index[ranked["rank"] >= rank])
    assert all("Not scored, and so not ranked: empty." in shown for shown in (page.partition("<table>")[0], output))


def test_the_paired_interval_is_delongs_and_copies_of_a_patients_row_do_not_narrow_it():
    rows = rows_of(1000)
    labels, scores = (
        rows["ill"].to_numpy(),
        {"x": (rows["a"] + rows["b"]).to_numpy(), "y": (2 * rows["a"] + rows["b"]).to_numpy()},
    )
    first, second = ((one[labels == 1, None] > one[labels == 0]).astype(float) for one in scores.values())
    error = np.sqrt(sum((first - second).mean(axis=axis).var() / first.shape[1 - axis] for axis in (0, 1)))
    for copies in (1, 3):
        at = np.repeat(np.arange(1000), copies)
        table = pd.DataFrame({"x": 0, "y": labels[at], "id": at})
        rows = load(table, task=Task([Number("x")], "y", patient="id")).cohort
        value, low, high = standings({n: expit(s[at]) for n, s in scores.items()}, rows)["x"].differences["y"]
        assert (value - low, high - value) == pytest.approx((1.96 * error,) * 2, rel=0.15)


def test_damaged_entries_are_listed_and_cost_the_others_nothing(score, us130):
    sound = [entry("good", [1, 1]), entry("poor", [1, 0], metrics={"cost": {"bytes": "many"}})]
    alone = score(*sound)[0]
    for name, text in {"cut": Path("good/model.json").read_text()[:99], "list": "[]", "deep": "[" * 10**5}.items():
        Path(name).mkdir()
        Path(name, "model.json").write_text(text)
    other = entry("other", [1, 1], replace(TASK, positive=[0]))
    wider = entry("wider", [1, 1, 1], TASK.adding(Number("z")))
    board, page, output = score("cut", other, "list", "deep", "absent", wider, *sound)
    pd.testing.assert_frame_equal(board[:2], alone, check_dtype=False)
    assert "metrics.json is damaged" in board["note"]["poor"]
    causes = {"cut": "damaged", "list": "damaged", "deep": "damaged", "absent": "No such", "wider": "no column z"}
    for name, cause in (causes | {"other": "the outcome here is"}).items():
        assert (np.isnan(board["auroc"][name]), cause in board["note"][name]) == (True, True)
        assert (f"<b>{name}</b>:" in page, f"Not scored: {name}:" in output) == (True, True)
    code, _, errors = us130("score", "cut", "--test-data", "test.csv", "--out", "board")
    assert (code, "no entry can be scored" in errors, len(pd.read_csv("board/leaderboard.csv"))) == (2, True, 8)

    Path("task.toml").write_text(tomli_w.dumps(task_content(replace(TASK, positive=[0]))))
    assert list(score(other, *sound, "--task", "task.toml")[0]["auroc"].dropna().index) == ["other"]


def test_only_named_code_runs_and_a_feature_that_sees_other_rows_is_marked(score):
    runs = [
        entry("plain", [1, 0]),
        team("ash", "rows['a'] * 2"),
        team("birch", "rows.groupby('patient')['b'].transform('max')"),
    ]
    board = score(*runs)[0]
    assert not Path("ran").exists()
    assert board["note"][["ash", "birch"]].str.contains("needs the code that derives c").all()
    Path("broken.py").write_text("raise SystemExit(3)")
    flags = [
        "--task",
        "ash/team.py:TASK",
        "--task",
        "birch/team.py:TASK",
        "--module",
        "broken:Net",
        "--task",
        "no:TASK",
    ]
    board, page, output = score(*runs, *flags)
    assert board["auroc"].notna().all()
    assert board["possible_leak"].dropna().to_dict() == {"birch": "c"}
    assert ("Can see the future: c" in page, output.count("Not used:")) == (True, 2)


def test_a_private_run_shows_its_privacy_and_its_report_has_no_exact_cohort(score, no_plots):
    clinics = partition(load(rows_of(), task=TASK), 3, "round-robin")
    result = simulate(clinics, rounds=2, secure=True, epsilon=8, baselines=False)
    assert "The cohort" not in result.save("private").read_text(encoding="utf-8")
    line = score("private")[0].loc["private"]
    shared = f"up to {result.metrics['privacy']['shared_patients']['epsilon']:g} for patients at several clinics"
    assert line["privacy"] == f"secure sums; epsilon 8, delta 1e-06 (patient); {shared}"
    assert line["bytes"] == result.metrics["cost"]["bytes"]


def test_a_teams_network_is_scored_once_it_is_named(score):
    Path("nets.py").write_text(code := "import torch\ndef net(n_inputs):\n    return torch.nn.Linear(n_inputs, 1)")
    exec(code, names := {})
    simulate(partition(load(rows_of(), task=TASK), 2), names["net"], rounds=1, baselines=False).model.save("own")
    assert "--module" in score("own", entry("plain", [1, 0]))[0]["note"]["own"]
    expected = roc_auc_score(rows_of()["ill"], Model.load("own", module=names["net"]).probabilities(rows_of()))
    assert score("own", "plain", "--module", "nets:net")[0]["auroc"]["own"] == pytest.approx(expected)


def test_names_stay_text_and_equal_ones_are_told_apart(score):
    hostile = entry(
        "=1+<img src=x>", [1, 1], metrics={"aggregator": "@<script>", "privacy": {"epsilon": 1, "unit": "<i>"}}
    )
    board, page, _ = score(hostile, entry("a/run", [1, 0]), entry("b/run", [0, 1]), "b/run")
    assert set(board.index) == {"'=1+<img src=x>", "a/run", "b/run"}
    assert board["aggregator"].iloc[0] == "'@<script>"
    assert [tag for tag in ("<img", "<script", "<i>") if tag in page] == []


def test_a_run_of_the_release_is_scored_without_deaths(score):
    shutil.copyfile(STORED / "tool/test_data/synthetic.csv", "test.csv")
    board, page, _ = score(STORED / "run")
    rows = pd.read_csv("test.csv").merge(pd.read_csv(STORED / "predictions.csv"))
    rows = rows[~rows["discharge_disposition_id"].isin([11, 13])]
    assert board["auroc"]["run"] == pytest.approx(roc_auc_score(rows["readmitted"] == "<30", rows["probability"]))
    assert board.loc["run", ["exchanges", "privacy", "tested_on"]].tolist() == [14, "not stated", "synthetic data"]
    assert "The data is synthetic" in page


def test_too_few_rows_and_someones_own_file_are_refused(us130):
    rows_of(60).to_csv("few.csv", index=False)
    command = ["score", entry("run", [1, 1]), "--test-data", "few.csv", "--out", "."]
    assert "too few rows" in us130(*command)[2]
    Path("leaderboard.csv").write_text("mine")
    assert "is not from this command" in us130(*command)[2]
    assert Path("leaderboard.csv").read_text() == "mine"


@pytest.mark.parametrize("kind", ["plain ids", "ids that end in 0", "a split column", "no ids"])
def test_the_holdout_has_whole_patients_and_leaves_the_teams_some_to_test_on(us130, kind):
    rows, task = rows_of(), replace(TASK, patient=None) if kind == "no ids" else TASK
    if kind == "ids that end in 0":
        rows["patient"] *= 10
    if kind == "a split column":
        rows["part"], task = np.where(rows["row_id"] % 10 == 3, "test", "train"), replace(TASK, split="part")
    rows.to_csv("rows.csv", index=False)
    Path("task.toml").write_text(tomli_w.dumps(task_content(task)))
    for seed, scheme in enumerate(["round-robin", "size-skew"]):
        flags = ["--partition", scheme, "--seed", seed, "--out", scheme, "--holdout", f"{seed}.csv"]
        assert us130("split", "--data", "rows.csv", "--task", "task.toml", *flags)[0] == 0
    held, dealt = pd.read_csv("0.csv"), pd.concat(map(pd.read_csv, Path("round-robin").iterdir()))
    pd.testing.assert_frame_equal(pd.concat([held, dealt]).sort_values("row_id", ignore_index=True), rows)
    assert Path("0.csv").read_bytes() == Path("1.csv").read_bytes()
    assert 0.14 < len(held) / len(rows) < 0.26
    assert kind == "no ids" or set(held["patient"]).isdisjoint(dealt["patient"])
    assert "part" not in dealt or set(dealt["part"]) == {"train"}
    assert len(partition(load("size-skew", task=task)).test) > 50


def test_a_split_that_fails_leaves_no_holdout_and_overwrites_none(us130, monkeypatch):
    rows_of().to_csv("rows.csv", index=False)
    Path("task.toml").write_text(tomli_w.dumps(task_content(TASK)))
    command = ["split", "--data", "rows.csv", "--task", "task.toml", "--out", "teams", "--holdout"]
    for holdout, cause in {"rows.csv": "exists already", "teams/t.csv": "lies in --out", "t.xlsx": "as CSV"}.items():
        assert cause in us130(*command, holdout)[2]

    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("us130_app.data.export.replace_files", full)
    assert us130(*command, "test.csv")[0] == 2
    assert sorted(file.name for file in Path().iterdir()) == ["rows.csv", "task.toml"]
