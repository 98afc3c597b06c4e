"""Well-formed lies: a defence holds to the end of the run, and no reply fails our own clients' checks."""

import numpy as np
import pytest
from helpers import ROBUST, Registry, column, through_the_wire
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

import aggregators
from aggregators import pack, unpack
from aggregators.testing.mutations import paths, replaced
from aggregators.testing.scenarios import honest_runs
from clients.evaluation import score_histograms

RUN = {"communication_id": f"run-{'a' * 16}-2"}


def clinic(seed, shift=0.0, count=8000):
    random = np.random.default_rng(seed)
    scores = random.normal(-2.2, 0.6, count)
    return scores, (random.random(count) < expit(scores + shift)).astype(int)


def moved(share, positives_to, negatives_to):
    def lie(scores, labels):
        chosen = np.arange(len(scores)) < share * len(scores)
        return np.where(chosen, np.where(labels, positives_to, negatives_to), scores), labels

    return lie


LIES = {
    "2% to the wrong ends": moved(0.02, -30, 30),
    "0.1% to the wrong ends": moved(0.001, -30, 30),
    "all to the right ends": moved(1, 30, -30),
    "flipped": lambda scores, labels: (scores, 1 - labels),
    "no events": lambda scores, labels: (scores, 0 * labels),
    "shifted": lambda scores, labels: (scores + 1, labels),
    "nine rows": lambda scores, labels: (np.linspace(-3, -1.5, 9), np.arange(9) == 6),
}


def calibrated(rule, clinics, meta=RUN, between=lambda registered: None):
    """After a round in which the first clinics, the liars, were as central as can be."""
    registered, options = Registry(), {"trimmed_mean": {"trim": 2}, "krum": {"f": 2}, "multi_krum": {"f": 2}}
    updates = [{"client_id": i, "vector": [1 + 0.01 * i * (-1) ** i, 0.001 * i**2]} for i in range(len(clinics))]
    registered[rule].aggregate([update | {"options": options.get(rule, {})} for update in updates], 7, meta)
    between(registered)
    payloads = [
        score_histograms(scores, labels.astype(int)) | {"client_id": i, "n_samples": len(labels)}
        for i, (scores, labels) in enumerate(clinics)
    ]
    return registered["calibration"].aggregate(payloads, len(payloads), meta)


def assert_near(found, clean):
    scores = np.linspace(-3.5, -1, 6)
    risks = [expit(reply["slope"] * scores + reply["intercept"]) for reply in (found, clean)]
    assert found["slope"] == pytest.approx(clean["slope"], rel=0.25)
    assert risks[0] == pytest.approx(risks[1], abs=0.02)
    assert found["threshold"] == pytest.approx(clean["threshold"], abs=0.03)


HONEST = [clinic(seed) for seed in range(7)]


@pytest.mark.parametrize("lie", LIES)
@pytest.mark.parametrize("rule", ROBUST)
def test_two_liars_of_seven_bend_neither_calibration_nor_the_threshold(rule, lie):
    assert_near(calibrated(rule, [LIES[lie](*one) for one in HONEST[:2]] + HONEST[2:]), calibrated(rule, HONEST))


@given(st.floats(0, 1).map(lambda x: x**4), st.floats(-30, 30), st.floats(-30, 30), st.integers(1, 3))
def test_no_minority_spoils_the_probabilities_by_moving_rows_anywhere(share, positives_to, negatives_to, liars):
    lies = [moved(share, positives_to, negatives_to)(*one) for one in HONEST[:liars]]
    found, clean = calibrated("median", lies + HONEST[liars:]), calibrated("median", HONEST)
    scores, labels = clinic(99)
    briers = [np.mean((expit(one["slope"] * scores + one["intercept"]) - labels) ** 2) for one in (found, clean)]
    assert briers[0] == pytest.approx(briers[1], abs=0.002)
    if liars <= 2:
        assert found["slope"] == pytest.approx(clean["slope"], rel=0.25)


def test_the_defence_holds_without_a_runs_token_and_names_the_liar():
    reply = calibrated("median", [LIES["flipped"](*HONEST[0]), *HONEST[1:]], meta=None)
    assert_near(reply, calibrated("median", HONEST))
    assert reply["report"]["notes"] == [
        "left out of calibration, as far from the other clients: 0; that shows a difference, and not who is at fault"
    ]


@pytest.mark.parametrize("rule", ROBUST)
def test_clinics_that_honestly_differ_all_count(rule):
    unlike = [clinic(seed, shift) for seed, shift in enumerate(np.linspace(-0.9, 0.9, 7))]
    assert column(calibrated(rule, unlike), "weight") == [0.14] * 7


def test_averaging_predictions_in_between_does_not_end_the_defence():
    def average(registered):
        payloads = [{"client_id": i, "n_samples": 9, "predictions": [0.5]} for i in range(7)]
        assert registered["prediction_average"].aggregate(payloads, 7, RUN)["status"] == "ok"

    assert column(calibrated("median", [LIES["flipped"](*HONEST[0]), *HONEST[1:]], between=average), "weight")[0] == 0


def fedcrf_run(prototypes=None, cell=None):
    aggregator = aggregators.create("fedcrf", clusters=2)

    def send(fields):
        return aggregator.aggregate([{"client_id": i, "n_samples": 1000} | one for i, one in enumerate(fields)], 5)

    honest = [{"prototypes": [{"count": 200, "mean": [x + i / 50]} for x in (0, 5)]} for i in range(5)]
    centres = unpack(
        send([{"n_features": 1} | one for one in [*honest[:4], honest[4] | (prototypes or {})]])["centres"]
    )
    cells = [{"cluster": 0, "count": 500, "mean": [i / 10], "rate": 0.1, "variance": 4 + i / 10} for i in range(5)]
    cells[4] |= cell or {}
    send([{"n_features": 1, "cells": [one], "n_samples": max(one["count"], 1000)} for one in cells])
    return sorted(centres[:, 0]), column(send([{"vector": [0]}] * 5), "weight")


@pytest.mark.parametrize(
    "lie",
    [{"prototypes": [{"count": 20 + i, "mean": [1e12]} for i in range(11)]},
     {"prototypes": [{"count": 10**8, "mean": [x]} for x in (1, 1.2)], "n_samples": 10**9}],
)  # fmt: skip
def test_one_clinic_does_not_take_over_fedcrfs_centres(lie):
    assert fedcrf_run(prototypes=lie)[0] == pytest.approx([0.5, 5], abs=0.5)


@pytest.mark.parametrize("variance", [0, 1e12])
def test_one_clinics_variance_hardly_moves_the_others_weights(variance):
    assert fedcrf_run(cell={"count": 10**8, "variance": variance})[1] == pytest.approx(fedcrf_run()[1], abs=0.005)


def numbers(value):
    if isinstance(value, dict):
        return (
            numbers(unpack(value)) if "__packed__" in value else [n for item in value.values() for n in numbers(item)]
        )
    if isinstance(value, list | np.ndarray):
        return [
            n for item in (np.ravel(value).tolist() if isinstance(value, np.ndarray) else value) for n in numbers(item)
        ]
    return [value] if isinstance(value, int | float) else []


def at_the_limit(payload, sign):
    """With every number of its model, or of its statistics, as large as may be."""
    for path in paths(payload):
        value = payload
        for key in path:
            value = value[key]
        if isinstance(value, float) and path[0] not in ("base_state", "oui") and path[-1] != "rate":
            payload = replaced(payload, path, 1e12 if path[-1] in ("variance", "loss") else sign * 1e12)
    return payload | {"n_samples": 10**9}


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("name", [name for name in aggregators.names() if name not in ("boosting_split", "sum")])
def test_no_reply_is_past_the_limit_that_clients_hold_it_to(name, sign):
    aggregator = aggregators.create(name)
    for first, *others in next(honest_runs(lambda: aggregators.create(name)))[1]:
        reply = through_the_wire(aggregator.aggregate([at_the_limit(first, sign), *others], 8))
        assert max(map(abs, numbers(reply | {"report": None}))) <= 1e12


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_rounding_does_not_carry_a_mean_past_the_limit(dtype):
    for clients in range(2, 30):
        payloads = [{"n_samples": 3 + i, "vector": pack(np.full(2, 1e12, dtype))} for i in range(clients)]
        assert float(unpack(aggregators.create("mean").aggregate(payloads, clients)["vector"]).max()) <= 1e12


def test_a_counter_stops_at_the_limit():
    aggregator, name = aggregators.create("fedavg_delta"), "num_batches_tracked"
    payload = {"n_samples": 1, "delta": {name: 10**12}, "base_state": {name: 5}}
    assert [aggregator.aggregate([payload], 1)["state_dict"][name] for _ in range(2)] == [10**12] * 2
