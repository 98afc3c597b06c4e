"""What a curious coordinator can read from the total of `metrics` in a secure run."""

from collections import defaultdict

import numpy as np
import pytest
from helpers import aggregate
from scipy.special import expit, logit
from sklearn.metrics import confusion_matrix

from aggregators.kernels.scores import CENTRES
from aggregators.sums.metrics import MetricsAggregator
from clients.evaluation import metrics_payload
from clients.tasks.cohort import Cohort
from us130_app import run_local

THRESHOLD = 0.15


@pytest.fixture(scope="module")
def parts(clinics):
    return [clinics.test.take(rows) for rows in (slice(90), slice(90, 260), slice(260, 540))]


def secure_round(payloads, monkeypatch):
    """The total as the coordinator unmasks it, and the reply."""
    totals, from_total = [], MetricsAggregator.from_total
    monkeypatch.setattr(MetricsAggregator, "from_total", lambda *given: totals.append(given[1]) or from_total(*given))
    replies = run_local(lambda session, payload: session.send("metrics", payload), payloads, secure=True)
    return totals[0].arrays, replies["clinic_001"]


def linked_rows(total):
    """The attack. Where a count of all rows is 1, every group with a 1 in the same place holds that very row."""
    in_place = defaultdict(list)
    for (group, field), counts in total.items():
        if counts.dtype.kind == "i" and field not in ("true_positives", "false_positives"):
            for place in np.flatnonzero(counts == 1):
                in_place[field, place].append(group.partition(":")[0])
    return sum({"sex", "race", "age"} <= set(features) for features in in_place.values())


def payloads_of(parts, model, **form):
    return [metrics_payload(model.probabilities(part), part, THRESHOLD, **form) for part in parts]


def with_fine_bins(payloads):
    """Histograms for every group, and empty ones where a clinic lacks it."""
    names = {name for payload in payloads for name in payload["groups"]}
    empty = {field: 0 * value for field, value in payloads[0]["groups"]["all"].items()}
    return [payload | {"groups": dict.fromkeys(names, empty) | payload["groups"]} for payload in payloads]


def test_the_groups_of_a_row_cannot_be_linked(parts, model, monkeypatch):
    total, _ = secure_round(payloads_of(parts, model, every_group=True), monkeypatch)
    assert linked_rows(total) == 0
    assert {counts.shape for (group, _), counts in total.items() if group != "all"} == {()}


def test_fine_bins_can_be_linked_and_are_still_answered_as_in_the_clear(parts, model, monkeypatch):
    payloads = payloads_of(parts, model)
    total, reply = secure_round(with_fine_bins(payloads), monkeypatch)
    assert linked_rows(total) > 100
    plain = aggregate("metrics", payloads)
    assert (reply["overall"], reply["groups"]) == (plain["overall"], plain["groups"])


def test_the_sums_of_floats_follow_from_the_bins(parts, model):
    part = parts[-1]
    # Two sets of risks that fall into the same bins.
    centres = CENTRES[np.abs(logit(model.probabilities(part))[:, None] - CENTRES).argmin(axis=1)]
    one, other = (metrics_payload(expit(centres + nudge), part, THRESHOLD, every_group=True) for nudge in (0, 1e-4))
    for name in ("probability_sum", "squared_error"):
        assert one["groups"]["all"][name] == other["groups"]["all"][name]


def test_a_groups_rates_are_those_of_the_pooled_rows(clinics, model, monkeypatch):
    parts = [cohort.take(slice(size)) for cohort, size in zip(clinics.readable.values(), (200, 350, 500), strict=False)]
    _, reply = secure_round(payloads_of(parts, model, every_group=True), monkeypatch)
    everyone = Cohort.joined(parts)
    risks, men = model.probabilities(everyone), everyone.groups()["sex: male"]
    tn, fp, fn, tp = confusion_matrix(everyone.labels[men], risks[men] >= THRESHOLD).ravel()
    figures = reply["groups"]["sex: male"]
    assert [figures[name] for name in ("recall", "false_positive_rate", "precision", "event_rate")] == pytest.approx(
        [tp / (tp + fn), fp / (fp + tn), tp / (tp + fp), (tp + fn) / men.sum()], abs=1e-4
    )
    assert "auroc" not in figures
    assert reply["overall"]["brier"] == pytest.approx(np.mean((risks - everyone.labels) ** 2), abs=1e-4)


def test_a_group_may_come_as_histograms_from_one_clinic_and_as_a_table_from_another(clinics, model):
    parts = list(clinics.readable.values())[:2]
    fine, coarse = payloads_of(parts, model), payloads_of(parts, model, every_group=True)
    mixed = aggregate("metrics", [fine[0], coarse[1]])["groups"]["sex: male"]
    assert mixed == aggregate("metrics", coarse)["groups"]["sex: male"]
    assert not mixed["suppressed"]


@pytest.mark.parametrize(
    "table", [{"all": {"tp": 0, "fp": 0, "fn": 0, "tn": 1}}, {"men": {"tp": 91, "fp": 0, "fn": 0, "tn": 0}}]
)
def test_an_impossible_table_is_set_aside(table, parts, model):
    first, *others = payloads_of(parts, model, every_group=True)
    lines = aggregate("metrics", [first | {"confusion": table}, *others])["report"]["clients"]
    assert ["confusion: must hold" in line["reason"] for line in lines if not line["accepted"]] == [True]
