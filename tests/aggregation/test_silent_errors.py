"""Rounds that would end well and be wrong: each fails, sets a client aside, or has a note."""

import numpy as np
import pytest

import aggregators
from aggregators import AggregationError, Aggregator, DenseAggregator, Optimizer, Outcome, Weighting
from aggregators.kernels.boosting import SCALE

PAYLOADS = [{"n_samples": 1, "vector": [-1.0, 2.0]}, {"n_samples": 3, "vector": [-3.0, 4.0]}]
NOT_REAL = {"masked": lambda values: np.ma.masked_less(values, values.max()), "complex": lambda values: values * 1j}


def with_rule(spoil):
    return DenseAggregator(rule=lambda updates, weights: spoil(weights @ updates)), PAYLOADS


def with_weighting(spoil):
    class Own(Weighting):
        def weigh(self, weights, context):
            return spoil(weights)

    return DenseAggregator(weighting=Own()), PAYLOADS


def with_optimizer(spoil):
    class Own(Optimizer):
        def step(self, xp, update, moments, count):
            return spoil(update), ()

    return DenseAggregator(optimizer=Own()), [{"n_samples": 1, "delta": [1.0, 2.0], "base_state": [0.0, 0.0]}]


def with_aggregator(spoil):
    class Own(Aggregator):
        def combine(self, this):
            return Outcome({"vector": spoil(this.sizes)})

    return Own(), PAYLOADS


@pytest.mark.parametrize("kind", NOT_REAL)
@pytest.mark.parametrize("make", [with_rule, with_weighting, with_optimizer, with_aggregator])
def test_a_masked_or_complex_result_fails_the_round(make, kind):
    aggregator, payloads = make(NOT_REAL[kind])
    with pytest.raises(AggregationError, match=kind):
        aggregator.aggregate(payloads)


def test_a_masked_array_that_masks_nothing_is_an_array():
    aggregator, payloads = with_rule(np.ma.masked_invalid)
    assert aggregator.aggregate(payloads)["vector"] == [-2.5, 3.5]


def histogram(name, rows, gradient):
    half = [[round(sign * gradient * SCALE) * rows // 2, SCALE // 4 * rows // 2, rows // 2] for sign in (1, 0.5)]
    return {"client_id": name, "round": 2, "n_samples": rows, "histograms": [half]}


def test_a_client_of_boosting_cannot_grow_after_the_set_up():
    def second_round(*more):
        server = aggregators.create("boosting_histogram", max_depth=1)
        set_up = {"round": 1, "n_samples": 100, "bins": [2], "categorical": [0], "positives": 50}
        server.aggregate([set_up | {"client_id": name} for name in "abc"])
        return server.aggregate([histogram("a", 100, 0.1), histogram("b", 80, -0.2), *more])

    lied_to = second_round(histogram("c", 10**9, 0.9))
    assert lied_to["leaves"] == second_round()["leaves"]
    assert lied_to["report"]["clients"][2]["reason"].startswith("n_samples: is more than")


def notes(aggregator, field, names):
    tensors = {name: np.ones(2) for name in names}
    payload = {"n_samples": 1, field: tensors} | ({"base_state": tensors} if field == "delta" else {})
    return " ".join(aggregators.create(aggregator).aggregate([payload])["report"]["notes"])


@pytest.mark.parametrize(("aggregator", "field"), [("fedavg", "state_dict"), ("fedadam", "delta")])
@pytest.mark.parametrize("pair", [("q.lora_A.weight", "q.lora_B.weight"), ("lora_down.weight", "lora_up.weight")])
def test_the_two_factors_of_lora_are_named(aggregator, field, pair):
    assert f"{pair[0]} and {pair[1]} are combined apart" in notes(aggregator, field, [*pair, "head.weight"])
    assert notes(aggregator, field, [pair[1], "head.weight"]) == ""


@pytest.mark.parametrize("stem", ["fc.weight_", "fc.parametrizations.weight.0._"])
@pytest.mark.parametrize("others", [["bn.running_mean", "bn.weight"], ["head.weight"]])
def test_spectral_norms_vectors_are_named_if_they_are_stepped(stem, others):
    assert f"{stem}u, {stem}v" in notes("fedadam", "delta", [*others, f"{stem}u", f"{stem}v"])


def test_weight_norms_parameters_are_no_cause_for_a_note():
    assert notes("fedadam", "delta", ["fc.weight_g", "fc.weight_v", "bn.running_mean"]) == ""
