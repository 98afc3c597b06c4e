"""Several runs against each other: their figures, their paired intervals, and the words on which is best."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import aggregators
from clients import Number, Task
from clients.errors import InputError
from us130_app import compare, load, partition, simulate
from us130_app.cli import comparing
from us130_app.cli.scenario import Scenario
from us130_app.evidence.bootstrap import interval_over_seeds
from us130_app.evidence.standings import standings

TASK = Task([Number(name) for name in "abc"], "ill", patient="id")
QUICK = {"rounds": 3, "baselines": False}


@pytest.fixture(scope="module")
def table():
    random = np.random.default_rng(0)
    rows = pd.DataFrame(random.normal(size=(1500, 3)).round(2), columns=list("abc"))
    return rows.assign(ill=(random.random(1500) < expit(rows["a"] + rows["b"] / 2)).astype(int), id=range(1500))


@pytest.fixture(scope="module")
def unequal(table):
    return partition(load(table, task=TASK), 3, "size-skew")


def blind(updates, weights):
    """Never learns the first two parameters, one of which is the strongest feature's."""
    return weights @ updates * (np.arange(updates.shape[1]) > 1)


@pytest.fixture(scope="module")
def comparison(unequal):
    return compare(unequal, "svm", {"FedAvg": "mean", "robust": "median", "blind": blind}, seeds=2, seed=4, **QUICK)


def test_each_line_is_the_run_that_simulate_makes_and_differences_are_against_the_first(comparison, unequal):
    table = comparison.table().set_index(["aggregator", "seed"])["auroc"]
    assert list(table.index) == [(name, seed) for name in ("FedAvg", "robust", "blind") for seed in (4, 5)]
    for name, aggregator in {"FedAvg": "mean", "blind": blind}.items():
        model = simulate(unequal, "svm", aggregator, seed=5, **QUICK).model
        assert table[name, 5] == pytest.approx(roc_auc_score(unequal.test.labels, model.probabilities(unequal.test)))
    differences = comparison.differences().set_index("aggregator")
    expected = table.unstack().mean(axis=1) - table["FedAvg"].mean()
    assert differences["difference"].to_dict() == pytest.approx(expected.drop("FedAvg").to_dict())
    assert differences["verdict"].to_dict() == {"robust": "no clear difference", "blind": "worse"}
    assert set(differences["against"]) == {"svm (FedAvg)"}


def test_the_answer_comes_first_and_the_folder_holds_every_run_and_seed(comparison, tmp_path, no_plots):
    means = comparison.table().groupby("aggregator")["auroc"].mean().sort_values(ascending=False)
    best, tie = means.index[:2]
    said = (
        f"{best} has the highest AUROC, {means[best]:.4f}, "
        f"but ties with {tie} ({means[best] - means[tie]:.4f} behind). "
        f"It is clearly ahead of blind, by {means[best] - means['blind']:.4f}."
    )
    assert repr(comparison).startswith(f"Which is best? {said}")
    page = comparison.save(tmp_path).read_text(encoding="utf-8")
    assert page.partition("<dd>")[2].startswith(said)
    assert ("flattered" in page, "keeps each clinic" in page) == (True, True)
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "runs.csv"), comparison.table())


def test_one_plot_lays_the_mean_courses_over_each_other(comparison):
    lines = comparison.plot("course").axes[0].lines
    means = comparison.table().groupby("aggregator", sort=False)["auroc"].mean()
    assert {line.get_label(): line.get_ydata()[-1] for line in lines} == pytest.approx(means.to_dict())
    with pytest.raises(InputError, match="choose from course, models, gain"):
        comparison.plot("roc")


def test_the_command_begins_with_the_best_and_deals_anew_under_each_seed(table, tmp_path, capsys, no_plots):
    table.to_csv(tmp_path / "rows.csv", index=False)
    scenario = Scenario(str(tmp_path / "rows.csv"), None, 2, None, TASK)
    comparing.compare(scenario, ["svm"], ["mean,median"], [], 2, None, [], False, tmp_path / "out", rounds=1)
    output = capsys.readouterr().out
    assert output.index("Which is best?") < output.index("local (mean)") < output.index("Better?")
    runs = pd.read_csv(tmp_path / "out/runs.csv").set_index(["model", "aggregator", "seed"])
    result = simulate(partition(load(table, task=TASK), 2, seed=1), "svm", "median", rounds=1, seed=1, baselines=False)
    assert runs["auroc"]["svm", "median", 1] == pytest.approx(result.metrics["federated"]["auroc"])
    assert not json.loads((tmp_path / "out/report.json").read_text())["runs"][0]["seeds_keep_clinics"]


def test_instances_of_one_class_are_told_apart_and_bad_arguments_are_refused(unequal):
    twins = [aggregators.create("trimmed_mean", trim=trim) for trim in (0, 1)]
    table = compare(unequal, "svm", twins, rounds=1, baselines=False).table()
    assert list(table["aggregator"]) == ["trimmed_mean", "trimmed_mean-2"]
    assert table["brier"].nunique() == 2
    for arguments, cause in (
        ({"seeds": 0}, "seeds: give how many"),
        ({"seeds": [1, 1]}, "seeds: give how many"),
        ({"models": []}, "at least one"),
        ({"aggregators": ["mean", 7]}, "aggregator: "),
        ({"aggregators": ["mean", "typo"]}, "typo"),
    ):
        with pytest.raises(InputError, match=cause):
            compare(unequal, **arguments)


def test_a_run_that_failed_under_a_seed_is_not_ranked_on_its_lucky_one(unequal):
    test = unequal.test
    good, poor = expit(test.feature("a")), expit(test.feature("c"))
    found = standings([{0: good}, {0: poor, 1: poor}, {0: good, 1: poor}], [None] * 3, test)
    assert [standing and standing["is_best"] for standing in found] == [None, False, True]


def test_with_one_seed_the_interval_is_delongs_and_a_patients_rows_count_once(unequal):
    test = unequal.test
    ill, scores = test.labels == 1, [test.feature("a") + weight * test.feature("b") for weight in (0.5, -0.5)]
    first, second = ((one[ill, None] > one[~ill]).astype(float) for one in scores)
    error = np.sqrt(sum((first - second).mean(axis=axis).var() / first.shape[1 - axis] for axis in (0, 1)))
    twice = test.joined([test, test])
    gap = standings([{0: np.tile(expit(one), 2)} for one in scores], [None] * 2, twice)[1]["versus_first"]
    assert gap["high"] - gap["low"] == pytest.approx(2 * 1.96 * error, rel=0.12)


def test_without_doubt_about_the_patients_the_interval_is_students():
    gaps = np.array([0.01, 0.025, -0.004, 0.02])
    found = interval_over_seeds(np.tile(gaps[:, None], 50))
    assert (found["low"], found["high"]) == pytest.approx(tuple(stats.ttest_1samp(gaps, 0).confidence_interval()))


@pytest.mark.parametrize(("seeds", "luck"), [(1, 0.0), (3, 0.3)])
def test_the_interval_covers_a_known_difference_whether_patients_or_seeds_vary(seeds, luck, unequal):
    """Scores are normal, so a model that parts the outcomes by d has the AUROC Phi(d / sqrt 2). A seed moves d."""
    random, test, covered = np.random.default_rng(0), unequal.test, []
    truth = stats.norm.cdf(1.3 / np.sqrt(2 + luck**2)) - stats.norm.cdf(1 / np.sqrt(2))
    for _ in range(60):
        shared, own = random.normal(size=(2, len(test)))
        first = dict.fromkeys(range(seeds), expit(shared + test.labels))
        noise = 0.98 * shared + np.sqrt(1 - 0.98**2) * own
        second = {seed: expit(noise + random.normal(1.3, luck) * test.labels) for seed in range(seeds)}
        gap = standings([first, second], [None] * 2, test)[1]["versus_first"]
        covered.append(gap["low"] <= truth <= gap["high"])
    assert np.mean(covered) >= 0.9
