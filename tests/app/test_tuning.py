"""Tuning on folds of the training rows: its figures, its refusals, its words and its command."""

import json
import shlex
import sys
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import brier_score_loss, roc_auc_score

import aggregators
import us130_app
from clients import InputError, Number, RunError, Task
from clients.targets.binary import Binary
from clients.tasks.cohort import Cohort
from us130_app.data.folds import deal_folds
from us130_app.report.tuning import Trial, edges, troubles, which_is_best
from us130_app.report.tuning_plot import draw
from us130_app.simulation.workers import Workers

TASK = Task([Number("a", centre=0, unit=1), Number("b", centre=0, unit=1)], "sick", patient="patient", site="site")
TASK_FILE = 'us130 new-task --data "my rows.csv" --outcome sick --patient patient --features a,b --out "my task.toml"'
TEAM = """
import aggregators

def picky(updates, weights, context):
    if context.options["low"] == 2:
        raise ZeroDivisionError("two")
    return context.options["low"] * weights @ updates

PICKY = aggregators.DenseAggregator(rule=picky, rule_options={"low": 1.0})
"""


def patients(rows=500):
    """The outcome follows the difference of two columns that are much alike, which a penalty hides."""
    random = np.random.default_rng(0)
    a, noise = random.normal(size=(2, rows))
    sick = random.random(rows) < 1 / (1 + np.exp(0.5 - 2 * noise - 0.5 * a))
    patient = np.arange(rows) * 2 // 3 + 1
    site = np.where(patient % 7 < 4, "north", np.where(patient % 7 < 6, "east", "west"))
    return pd.DataFrame({"patient": patient, "site": site, "a": a, "b": a + 0.3 * noise, "sick": sick.astype(int)})


@pytest.fixture(scope="module")
def small():
    return us130_app.partition(us130_app.load(patients(), task=TASK))


@pytest.fixture(scope="module")
def tuning(small):
    return us130_app.tune(small, "logistic-exact", grid={"l2": np.array([1000, -1, 0.1, 0.2])}, folds=3, seed=4)


@pytest.fixture
def no_training(monkeypatch):
    monkeypatch.setattr("us130_app.simulation.tuning.federate", lambda *given: pytest.fail("it trained"))


@pytest.fixture
def files(us130, monkeypatch):
    """A table and its task file, with spaces in their names. Gives the flags that name them."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    patients().to_csv("my rows.csv", index=False)
    assert us130(*shlex.split(TASK_FILE)[1:])[0] == 0
    return ["--data", "my rows.csv", "--task", "my task.toml"]


def test_the_figures_are_scikit_learns_out_of_fold(small, tuning):
    rows = Cohort.joined(list(small.readable.values()))
    folds, design = np.concatenate(list(deal_folds(small.readable, 3, 4).values())), rows.design().astype(float)
    table = tuning.table().set_index("l2")
    for l2 in (1000, 0.1, 0.2):
        risks = np.empty(len(rows))
        for inside in (folds == fold for fold in range(3)):
            fitted = LogisticRegression(C=1 / l2, tol=1e-10).fit(design[~inside], rows.labels[~inside])
            risks[inside] = fitted.predict_proba(design[inside])[:, 1]
        assert table.auroc[l2] == pytest.approx(roc_auc_score(rows.labels, risks), abs=1e-4)
        assert table.brier[l2] == pytest.approx(brier_score_loss(rows.labels, risks), abs=1e-6)
    assert tuning.best == {"l2": table.auroc.idxmax()}
    assert table.difference.dropna().tolist() == pytest.approx((table.auroc - table.auroc.max()).dropna().tolist())


def test_it_tells_ties_from_worse_settings_and_a_bad_value_costs_nothing(tuning):
    table = tuning.table()
    assert table.verdict[:2].tolist() == ["worse", "failed"]
    assert sorted(table.verdict[2:]) == ["best", "tie"]
    assert table.low[0] < table.difference[0] < table.high[0] < 0
    assert table.note[1] == "option l2: must be greater than or equal to 0"
    for shown in (repr(tuning), tuning._repr_html_()):
        assert "but ties with 1 setting" in shown
        assert "The best of 3 settings looks better than it is" in shown
        assert "l2=-1.0 failed: option l2" in shown


def test_the_test_rows_are_never_touched(small, tuning):
    blind = replace(small, test=None, test_homes=None)
    again = us130_app.tune(blind, "logistic-exact", grid={"l2": [1000, 0.1]}, folds=3, seed=4)
    assert again.table().auroc.tolist() == tuning.table().auroc[[0, 2]].tolist()


def test_the_table_does_not_change_with_the_test_rows_outcomes(us130, files, tmp_path):
    def table_after(flipped):
        rows = patients()
        rows.assign(sick=rows.sick ^ flipped(rows.patient)).to_csv("my rows.csv", index=False)
        flags = ["--partition", "label-skew", "--clinics", 2, "--folds", 2, "--rounds", 1, "--out", "out"]
        assert us130("tune", *files, "--option", "client.l2=1,300", *flags)[0] == 0
        return (tmp_path / "out/tuning.csv").read_bytes()

    before = table_after(lambda patient: patient < 0)
    assert table_after(lambda patient: patient % 5 == 0) == before
    assert table_after(lambda patient: patient == 1) != before


def test_the_printed_command_trains_the_best_with_the_same_clinics(us130, files, tmp_path, no_plots):
    flags = ["--clinics", 3, "--partition", "size-skew", "--seed", 7, "--secure", "--patience", 2, "--folds", 2]
    grid = ["--aggregator", "fedavgm", "--option", "momentum=0.25", "--rounds", "1,3"]
    code, output, errors = us130("tune", *files, *flags, *grid, "--out", "tuned")
    assert code == 0
    assert "Trying 2 settings on 2 folds of the training rows: 4 runs." in output
    assert "2 of 4, about" in errors
    best = pd.read_csv("tuned/tuning.csv").set_index("verdict").loc["best"]
    (command,) = (line for line in output.splitlines() if line.startswith("us130 run"))
    assert us130(*shlex.split(command)[1:], "--no-baselines", "--out", "best")[0] == 0
    settings, metrics = (json.loads((tmp_path / f"best/{name}.json").read_text()) for name in ("settings", "metrics"))
    asked = {"aggregator": "fedavgm", "rounds": best["rounds"], "seed": 7, "secure": True, "patience": 2}
    assert {name: settings[name] for name in asked} == asked
    assert settings["options"]["momentum"] == 0.25
    assert [metrics["data"][name] for name in ("source", "clinics", "partition")] == ["my rows.csv", 3, "size-skew"]


def test_the_arguments_carry_the_rounds_and_the_fixed_options_to_simulate(small):
    tuning = us130_app.tune(small, grid={"rounds": range(1, 3)}, options={"client.lr": 0.05}, folds=2, seed=3)
    assert tuning.best == {"client.lr": 0.05}
    plan = us130_app.simulate(small, **tuning.arguments, baselines=False).plan
    assert (plan.rounds, plan.seed, plan.options["client.lr"]) == (2, 3, 0.05)
    assert "rounds=2 is the highest value listed" in repr(tuning)


def test_a_teams_option_is_tuned_and_its_exception_costs_one_setting(us130, files, tmp_path):
    (tmp_path / "picky_team.py").write_text(TEAM)
    flags = ["--aggregator", "picky_team:PICKY", "--rounds", 1, "--folds", 2, "--clinics", 2, "--out", "out"]
    code, output, _ = us130("tune", *files, *flags, "--option", "low=-1,2", "--option", "low=1,=1+1")
    table = pd.read_csv("out/tuning.csv")
    assert code == 0
    assert table["option low"].tolist() == ["-1", "2", "1", "'=1+1"]
    assert table.verdict.tolist() == ["worse", "failed", "best", "failed"]
    assert "ZeroDivisionError: two (picky_team.py, line 6)" in table.note[1]
    assert "--aggregator picky_team:PICKY" in output


def test_each_rule_gets_only_its_own_options_and_one_without_a_quorum_fails_alone(small):
    grid = {"rule": ["median", "trimmed_mean"], "trim": [1, 2]}
    table = us130_app.tune(small, "logistic", "fedavgm", grid=grid, rounds=1, folds=2).table()
    assert table.trim.astype(str).tolist() == ["nan", "1", "2"]
    assert table.auroc.notna().tolist() == [True, True, False]
    assert "needs at least 5 clinics" in table.note[2]


def test_a_clinic_of_one_patient_is_named_where_a_fold_takes_it():
    rows = patients()
    clinics = us130_app.partition(us130_app.load(rows.assign(site=rows.site.mask(rows.patient == 1, "x")), task=TASK))
    table = us130_app.tune(clinics, grid={"client.l2": [1, 9]}, rounds=1, folds=2).table()
    assert table.auroc.notna().all()
    assert set(table.note) == {"x dropped out: all its patients are in that fold"}


def test_if_every_setting_fails_in_training_there_is_no_best(small):
    def broken(updates, weights):
        raise KeyError("oops")

    with pytest.raises(RunError, match="every setting failed.*KeyError: 'oops'"):
        us130_app.tune(small, "logistic", broken, grid={"rounds": [1, 2]}, folds=2)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"grid": {"client.l2": [-1, 1, 2], "client.typo": [1, 2]}}, "client.typo: logistic has no such option"),
        ({"grid": {"l2": [1, 2]}}, "for the clinics' own, write client.l2"),
        ({"grid": {"client.l2": range(10**12)}}, "limit of 1,000 runs"),
        ({"grid": {"client.l2": range(26), "rounds": range(1, 11)}}, "make 1,040 runs, and the limit is 1,000"),
        ({"grid": {"client.l2": [3, 3.0]}}, "nothing to choose from"),
        ({"grid": {"client.l2": []}}, "has no values"),
        ({"grid": [1, 2]}, "grid: give a dict"),
        ({"grid": {"rounds": [1, 2]}, "rounds": 3}, "rounds: is in the grid and is also fixed"),
        ({"grid": {}, "rounds": [1, 2]}, "list them in the grid"),
        ({"grid": {"rounds": [1, 2]}, "epsilon": 1.0}, "another run on the same patients"),
        ({"grid": {"rounds": [1, 2]}, "folds": 1}, "folds: give a whole number"),
        ({"grid": {"rounds": [1, 2]}, "aggregator": "bulyan"}, "needs at least 7 clinics"),
        ({"grid": {"lr": [1, 2]}, "aggregator": aggregators.create("fedadam", lr=1)}, "the aggregator has fixed it"),
    ],
)
def test_what_cannot_work_is_refused_before_training(small, no_training, given, message):
    with pytest.raises(InputError, match=message):
        us130_app.tune(small, **given)


def test_too_few_rows_give_no_winner(no_training):
    clinics = us130_app.partition(us130_app.load(patients(90), task=TASK))
    with pytest.raises(InputError, match="too few to tell settings apart"):
        us130_app.tune(clinics, grid={"rounds": [1, 2]})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--option", "client.l2=3,"], "lacks a value"),
        (["--option", "client.l2"], "lacks a value"),
        (["--rounds", "few,many"], "rounds: must be a whole number"),
        (["--rounds", "1,2", "--epsilon", 1], "cannot promise an epsilon"),
        (["--rounds", "1,2", "--out", "."], "tuning.csv is not from this command"),
    ],
)
def test_the_command_refuses_before_it_reads_the_data(us130, tmp_path, flags, message):
    (tmp_path / "tuning.csv").write_text("l2,auroc\n")
    code, _, errors = us130("tune", "--data", "nowhere.csv", *flags)
    assert code == 2
    assert message in errors


def test_saving_replaces_its_own_files_and_spares_a_teams_plot(tuning, tmp_path):
    for _ in range(2):
        assert list(pd.read_csv(tuning.save(tmp_path)).columns[:2]) == ["l2", "auroc"]
    assert "l2=1000.0" in "".join(ElementTree.parse(tmp_path / "tuning.svg").getroot().itertext())
    tuning.plot().savefig(tmp_path / "tuning.svg")
    with pytest.raises(InputError, match="tuning.svg is not from this command"):
        tuning.save(tmp_path)


def trials(values, aurocs):
    return [
        Trial({"x": x}, Binary.terms, figures={"auroc": auroc}) if auroc else Trial({"x": x}, Binary.terms, "no")
        for x, auroc in zip(values, aurocs, strict=True)
    ]


@pytest.mark.parametrize(
    ("values", "aurocs", "edge"),
    [
        ([30, 3, 10], [0.7, 0.6, 0.65], "highest"),
        ([30, 3, 10], [0.6, 0.7, 0.65], "lowest"),
        ([30, 3, 10], [0.6, 0.65, 0.7], None),
        ([0, 3], [0.7, 0.6], None),
        ([1, 2], [0.7, 0.7], None),
        ([1, 2, 3], [0.6, 0.7, None], None),
        ([False, True], [0.6, 0.7], None),
    ],
)
def test_an_edge_is_named_only_where_going_on_may_help(values, aurocs, edge):
    found = edges(trials(values, aurocs), {"x": values})
    assert [sentence.split()[3] for sentence in found] == ([edge] if edge else [])


def test_no_winner_is_claimed_without_a_rival_or_a_difference():
    assert which_is_best(trials([1, 2], [None, 0.7]), ["x"]).startswith("Only x=2 finished")
    assert which_is_best(trials([1, 2], [0.7, 0.7]), ["x"]).startswith("Every setting that finished has the same")


def test_settings_that_fail_alike_share_a_sentence():
    assert troubles(trials([1, 2, 3, 4], [None, 0.7, None, None]), ["x"]) == ["x=1 and 2 other settings failed: no"]


def test_a_plot_of_many_settings_shows_the_best():
    (axes,) = draw(trials(range(30), np.linspace(0.5, 0.8, 30)), ["x"], "").axes
    assert [label.get_text() for label in axes.get_yticklabels()] == [f"x={x}" for x in range(29, 5, -1)]
    assert "the best 24 of 30" in axes.get_xlabel()


def test_many_runs_on_a_small_table_share_the_cores(monkeypatch):
    monkeypatch.setattr("us130_app.simulation.workers.cores", lambda: 2)
    assert [Workers.for_table(900, 20, runs=runs)._unstarted for runs in (8, 80)] == [0, 1]
