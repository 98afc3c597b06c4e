"""Fairness names the worst-served group, and seldom cries wolf."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from clients import Category, Number, Task
from us130_app import load, partition, simulate
from us130_app.evidence.fairness import fairness
from us130_app.report.answer import answer
from us130_app.report.worst_served import worst_served

WARDS = list("abcdef")
TASK = Task([Number("x")], "ill", auxiliary=[Category("ward", WARDS)], patient="patient", groups=["ward"])


@pytest.fixture(scope="module")
def table():
    """Unequal wards, and three rows a patient."""
    ward = np.repeat(WARDS, [150, 150, 300, 300, 600, 1500])
    x = np.random.default_rng(0).normal(size=len(ward))
    return pd.DataFrame({"patient": np.arange(len(ward)) // 3, "ward": ward, "x": x, "ill": np.arange(len(ward)) % 2})


@pytest.fixture(scope="module")
def rows(table):
    return load(table, task=TASK).cohort


def study(rows, random, shift=0.0):
    """True risks, and outcomes drawn from them. A patient's rows are all alike, which is the hardest case."""
    scores, luck = random.normal(-1, 1, len(rows))[rows.patients], random.random(len(rows))[rows.patients]
    return expit(scores), replace(rows, labels=(luck < expit(scores + shift)).astype(np.int8))


def test_a_fair_model_raises_few_false_alarms(rows):
    random = np.random.default_rng(0)
    found = [fairness(risks, risks > 0.3, drawn) for risks, drawn in (study(rows, random) for _ in range(2000))]
    assert np.mean([own["beyond_chance"] for own in found]) < 0.05
    quiet = next(own for own in found if not own["beyond_chance"])
    text = worst_served([{"fairness": quiet}], "event")
    assert quiet["worst"] in text
    assert "not beyond chance, which does not prove the model fair" in text


def test_a_group_whose_risks_are_too_low_is_named(rows):
    ward = rows.groups()["ward: e"]
    risks, drawn = study(rows, np.random.default_rng(0), 1.5 * ward)
    found = fairness(risks, risks > 0, drawn)
    assert (found["worst"], found["figure"], found["beyond_chance"]) == ("ward: e", "observed_expected", True)
    ratio = drawn.labels[ward].sum() / risks[ward].sum()
    assert f"beyond chance: it has {ratio:.2f} times the events" in worst_served([{"fairness": found}], "event")


def test_a_clear_shortfall_comes_before_a_small_groups_larger_one(rows):
    groups, turn = rows.groups(), rows.patients // 2 % 10
    flagged = turn < np.where(groups["ward: a"], 5, np.where(groups["ward: f"], 7, 9))
    found = fairness(np.full(len(rows), 0.5), flagged, rows)
    gaps = {name: own["recall"]["contrast"]["value"] for name, own in found["groups"].items()}
    assert min(gaps, key=gaps.get) == "ward: a"
    assert (found["worst"], found["beyond_chance"]) == ("ward: f", True)
    by_model = {"svm": found | {"worst": "ward: a", "beyond_chance": False}, "mlp": found}
    runs = [{"model": name, "aggregator": "mean", "attack": None, "fairness": own} for name, own in by_model.items()]
    expected = "'ward: f' in mlp, which is beyond chance; and 'ward: a' in svm, which is not beyond chance."
    assert expected in worst_served(runs, "event")


def test_a_run_names_the_ward_where_its_feature_misleads(table):
    slope = np.where(table["ward"] == "e", -1, 2)
    ill = np.random.default_rng(1).random(len(table)) < expit(slope * table["x"] - 1)
    clinics = partition(load(table.assign(ill=ill.astype(int)), task=TASK), 2, folds=2)
    result = simulate(clinics, "logistic-exact", baselines=False)
    for text in (answer([result.findings])["Who is served worst?"], repr(result)):
        assert "The worst-served group is 'ward: e', and that is beyond chance" in text
        assert "need not be a fault of the model" in text
