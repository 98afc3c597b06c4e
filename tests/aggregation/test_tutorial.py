"""Payloads in the tutorial's shapes, with results worked out by hand."""

from types import SimpleNamespace

import numpy as np
import pytest
from helpers import column, result_of, through_the_wire

import aggregators

# isort: split
from pyfedappwrap.engine.federated import AppAggregator, FLNetMessageMetaDTO

METAS = {
    "absent": (None, 1, None),
    "old": (SimpleNamespace(communication_id="run", epoch=2, round=3, aggregator="old", extras={}), 3, "run"),
    "real": (
        FLNetMessageMetaDTO(communicationId="x-round-4", fromClientId="a", toAggregator="real"),
        4,
        "x-round-4",
    ),
}
STATS = {"g_left": -1.0, "h_left": 1.5, "g_right": 1.0, "h_right": 1.5}
CASES = {
    "LinearCoefficientAggregator": (
        [{"coef": {"age": 1.0, "rare": 8.0}, "intercept": -2.0}, {"coef": {"age": 3.0}, "intercept": 2.0}],
        {"coef": {"age": 2.5, "rare": 2.0}, "intercept": 1.0},
    ),
    "LinearSVMAggregator": (
        [{"weights": [0, 4], "bias": 1}, {"weights": [4, 0], "bias": 5}],
        {"weights": [3.0, 1.0], "bias": 4.0},
    ),
    "StateDictFedAvgAggregator": (
        [{"state_dict": {"w": [[0, 4]], "b": 1}}, {"state_dict": {"w": [[4, 0]], "b": 5}}],
        {"state_dict": {"w": [[3.0, 1.0]], "b": 4.0}},
    ),
    "FedAdamDeltaAggregator": (
        [{"delta": {"w": [5.0]}, "base_state": {"w": [2.0]}}, {"delta": {"w": [1.0]}}],
        {"state_dict": {"w": [pytest.approx(2 + 0.01 * 0.2 / (0.2 + 1e-8), abs=1e-12)]}},
    ),
    "MedianVectorAggregator": ([{"vector": [v, -v]} for v in (1, 2, 6, 100)], {"vector": [4.0, -4.0]}),
    "TrimmedMeanVectorAggregator": ([{"vector": [v]} for v in (1, 2, 3, 7, 100)], {"vector": [4.0]}),
    "BoostingSplitAggregator": (
        [{"candidates": {"age:1": STATS | {"g_left": 0.0}, "age:2": STATS}}] * 2,
        {"best_split": "age:2", "gain": 1.0, "stats": {name: 2 * value for name, value in STATS.items()}},
    ),
}


@pytest.mark.parametrize("meta", METAS)
@pytest.mark.parametrize("kind", CASES)
def test_the_tutorials_payloads_give_its_results(kind, meta):
    payloads, expected = CASES[kind]
    if "Vector" not in kind and "Split" not in kind:
        payloads = [payload | {"n_samples": n} for payload, n in zip(payloads, (100, 300), strict=True)]
    meta, number, communication_id = METAS[meta]
    aggregator = getattr(aggregators, kind)()
    reply = through_the_wire(aggregator.aggregate(payloads, len(payloads), meta))
    assert isinstance(aggregator, AppAggregator)
    assert {name: reply[name] for name in expected} == expected
    assert (reply["status"], reply["round"], reply["communication_id"]) == ("ok", number, communication_id)


def test_constructors_take_the_tutorials_positional_arguments():
    adam = aggregators.FedAdamDeltaAggregator(0.1, 0.9, 0.99, 1e-3)
    reply = adam.aggregate([{"n_samples": 1, "delta": {"w": 1}, "base_state": {"w": 0}}], 1)
    assert reply["state_dict"]["w"] == pytest.approx(0.0990099, abs=1e-7)
    trimmed = aggregators.TrimmedMeanVectorAggregator(2).aggregate([{"vector": [v]} for v in (0, 1, 5, 90, 99)], 5)
    assert trimmed["vector"] == [5.0]


def good(seed):
    return {
        "n_samples": 10 + seed,
        "state_dict": {"w": np.random.default_rng(seed).normal(size=(2, 3)).astype("f4")},
    }


def bad(tensor=None, **fields):
    return {"n_samples": 5, "state_dict": {"w": np.ones((2, 3), "f4") if tensor is None else tensor}} | fields


FAULTS = {
    "nan": (bad(np.full((2, 3), np.nan, "f4")), "state_dict['w']"),
    "infinity": (bad([[0, 0, np.inf]] * 2), "state_dict['w']"),
    "huge": (bad([[0, 0, 1.1e12]] * 2), "max_magnitude"),
    "broadcastable": (bad(np.ones(3, "f4")), "shape (3,)"),
    "transposed": (bad(np.ones((3, 2), "f4")), "shape (3, 2)"),
    "ragged": (bad([[1, 2, 3], [1]]), "rectangular"),
    "text": (bad([["1", "2", "3"]] * 2), "numbers only"),
    "null": (bad([[1, None, 3]] * 2), "numbers only"),
    "a bool among numbers": (bad([[1.0, True, 3.0]] * 2), "numbers only"),
    "integers": (bad(np.ones((2, 3), int)), "integer"),
    "complex": (bad(np.ones((2, 3), complex)), "plain array"),
    "objects": (bad(np.ones((2, 3), object)), "plain array"),
    "masked": (bad(np.ma.masked_invalid(np.full((2, 3), np.nan))), "plain array"),
    "extra tensor": (bad(state_dict={"w": np.ones((2, 3)), "x": [1.0]}), "state_dict['x']"),
    "renamed tensor": (bad(state_dict={"module.w": np.ones((2, 3))}), "module.w"),
    "no tensors": (bad(state_dict={}), "state_dict"),
    "no model": ({"n_samples": 5}, "state_dict: is missing"),
    "no count": (bad(n_samples=None), "n_samples"),
    **{f"count {n!r}": (bad(n_samples=n), "n_samples") for n in (0, -5, 1.5, "5", True, 10**10, np.nan)},
    "not a dict": ([1, 2], "dict"),
    "none": (None, "dict"),
    "another round": (bad(round=7), "round"),
    "own options": (bad(options={"max_weight": 0.1}), "options.max_weight"),
    "unknown option": (bad(options={"speed": 1}), "options.speed"),
    "bad id": (bad(client_id="a\nb"), "client_id"),
    "abstains": ({"abstain": "no data"}, "abstained: no data"),
}


@pytest.mark.parametrize("position", [0, 5])
@pytest.mark.parametrize("fault", FAULTS)
def test_one_bad_client_among_six_costs_only_itself(fault, position, device):
    payload, reason = FAULTS[fault]
    honest = [good(seed) for seed in range(5)]
    aggregator = aggregators.create("fedavg", device=device)
    reply = aggregator.aggregate([*honest[:position], payload, *honest[position:]], 6)
    assert result_of(reply) == result_of(aggregator.aggregate(honest, 5))
    assert column(reply, "accepted") == [place != position for place in range(6)]
    assert reason in column(reply, "reason")[position]
    assert column(reply, "weight")[position] == 0
