"""A report says only what was computed, and says what could not be."""

import html
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from clients import Category, Number, Task
from clients.errors import InputError
from us130_app import compare, load, partition, simulate
from us130_app.evidence.analysis import Scored
from us130_app.report.answer import answer
from us130_app.report.verdicts import ends

FEATURES = [Number("x"), Number("age", title="at entry: age", centre=50, unit=10)]
FEATURES += [Category("sex", ["m", "f"], title="at entry: sex")]
TASK = Task(FEATURES, "ill", site="site", split="part", groups=["age", "sex"])


@pytest.fixture(scope="module")
def table():
    """Like four real hospitals' table: few women, one clinic with test rows enough, and one where all are ill."""
    random, site = np.random.default_rng(0), np.repeat(["large", "small", "all ill"], [800, 120, 60])
    x, count = random.normal(size=len(site)).round(2), len(site)
    columns = {
        "age": random.integers(20, 80, count),
        "sex": random.choice(["m", "f"], count, p=[0.85, 0.15]),
        "ill": ((random.random(count) < expit(1.5 * x)) | (site == "all ill")).astype(int),
        "part": np.where(np.arange(count) % 3 == 0, "test", "train"),
    }
    return pd.DataFrame({"site": site, "x": x, **columns})


@pytest.fixture(scope="module")
def hospitals(table):
    return partition(load(table, task=TASK))


@pytest.fixture(scope="module")
def result(hospitals):
    return simulate(hospitals, "logistic-exact")


def text_of(result, folder):
    page = result.save(folder).read_text(encoding="utf-8").partition("<body>")[2]
    return " ".join(html.unescape(re.sub("<[^>]*>", "", page)).split())


def test_fairness_names_only_the_features_whose_groups_were_compared(result, tmp_path, no_plots):
    card = answer([result.findings])["Fairer?"]
    assert "between groups of at entry: age is" in card
    assert card.endswith("The test rows are too few to compare by at entry: sex.")
    assert "averaged over at entry: age." in text_of(result, tmp_path)
    test, risks = result.federation.test, result.scored.probabilities
    flagged, young = risks >= np.sort(risks)[len(risks) * 4 // 5], test.feature("age") < 50
    recalls = [flagged[(test.labels == 1) & rows].mean() for rows in (young, ~young)]
    assert result.findings["compared"]["federated"]["recall_gap"] == pytest.approx(np.ptp(recalls))


def test_one_clinic_is_not_called_the_average_and_a_constant_model_is_named(result):
    cards = answer([result.findings])
    assert "large, the only clinic with test patients enough, has AUROC" in cards["Better?"]
    assert "average" not in cards["Better?"]
    assert "the worst is that of all ill, which gives every row the same risk" in cards["More stable?"]


def test_what_a_model_catches_among_equal_risks_does_not_depend_on_the_order_of_the_rows(result):
    constant = replace(result, scored=Scored(np.full(len(result.federation.test), 0.3), 0.5))
    figures = constant.findings["compared"]["federated"]
    assert (figures["caught_top_10"], figures["recall_gap"]) == pytest.approx((0.1, 0), abs=0.002)


def test_a_run_without_baselines_speaks_of_none(hospitals, tmp_path, no_plots):
    result = simulate(hospitals, rounds=1, attack="noise", baselines=False)
    assert not re.search(r"[Pp]ooled model\b|were trained without|Local models", text_of(result, tmp_path))
    assert answer([result.findings])["Fairer?"] == "This cannot be told: there are no local models to compare with."


def test_rows_without_patient_ids_are_not_counted_as_patients(result, tmp_path, no_plots):
    assert "counted at each clinic" not in text_of(result, tmp_path)


def test_a_plot_is_drawn_or_refused_with_its_one_cause(table):
    rows = table[:540]

    def silent(updates, weights):
        return np.median(updates, axis=0)

    result = simulate(partition(load(rows, task=TASK), 3, "iid"), "logistic", silent, rounds=1, baselines=False)
    assert len(result.federation.test) == 180
    assert result.plot("decision").axes[0].has_data()
    causes = {"weights": "context.explain", "gain": "no local models", "calibration": "200 test rows"}
    for kind, cause in causes.items():
        with pytest.raises(InputError) as refused:
            result.plot(kind)
        assert [one for one in causes.values() if one in str(refused.value)] == [cause]


@pytest.mark.filterwarnings("ignore:warning. too few patients")
def test_a_private_run_says_so_at_the_top_with_its_warning(hospitals, tmp_path, no_plots):
    page = simulate(hospitals, rounds=1, epsilon=1, baselines=False).save(tmp_path).read_text(encoding="utf-8")
    top = page.partition('<dl class="answer">')[0]
    assert "differential privacy" in top
    assert "too few patients for epsilon 1" in top
    assert ('href="#privacy"' in top, 'id="privacy"' in page) == (True, True)


def test_a_feature_that_gives_the_outcome_away_is_warned_of_whatever_the_task(table, result, tmp_path, no_plots):
    rows = table.assign(days=np.where(table["ill"], 3 + table.index % 9, np.nan))
    told = simulate(partition(load(rows, task=TASK.adding(Number("days")))), rounds=1, baselines=False)
    warning = "POSSIBLE LEAK: days is filled only"
    assert warning in repr(told)
    assert warning in text_of(told, tmp_path).partition("Better?")[0]
    assert warning in told.methods()
    assert warning in repr(compare(told.federation, rounds=1, baselines=False))
    assert "LEAK" not in repr(result)


def test_an_interval_that_misses_zero_is_not_rounded_to_it():
    assert ends({"value": 0.01, "low": 0.0004, "high": 0.02}, "+.3f") == "+0.0004 to +0.0200"
    assert ends({"value": -0.01, "low": -0.02, "high": -0.00004}, "+.1%") == "-2.000% to -0.004%"
    assert ends({"value": 0.0, "low": -1e-12, "high": 0.02}, "+.3f") == "+0.000 to +0.020"
