"""A program that uses all that the release documents of `aggregators`, with results worked out by hand."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from release_support import Engine, meta_for, registered

import aggregators
from aggregators import AggregationError, DenseAggregator, create, pack, unpack
from aggregators.testing import Verdict, check_aggregator

# isort: split
from pyfedappwrap.engine.federated import AppAggregator

TWO = [{"n_samples": 100, "vector": [0.0]}, {"n_samples": 300, "vector": [4.0]}]
BROKEN = {"n_samples": 9, "vector": "oops"}
FIVE = [{"vector": [value]} for value in (0.0, 1.0, 5.0, 90.0, 99.0)]


def accepted(reply):
    return [line["accepted"] for line in reply["report"]["clients"]]


def midhinge(updates, weights):
    return np.percentile(updates, [25, 75], axis=0).mean(axis=0)


class Midhinge(DenseAggregator):
    def __init__(self):
        super().__init__(rule=midhinge)


class Draft(AppAggregator):
    def aggregate(self, data, n_clients, meta=None):
        return {"vector": np.mean([payload["vector"] for payload in data], axis=0).tolist()}


def test_the_public_names():
    assert set(aggregators.__all__) >= {
        *("AggregationError", "DenseAggregator", "create", "names", "pack", "register_all", "unpack"),
        *("Adagrad", "Adam", "Yogi", "Crowd", "FedOUI"),
        *("ClippedMean", "GeometricMedian", "Krum", "Mean", "Median", "MultiKrum", "TrimmedMean"),
        *("BoostingSplitAggregator", "CrowdAggregator", "FedAdamDeltaAggregator", "FedCRFAggregator"),
        *("FedOUIAggregator", "ForestUnionAggregator", "LinearCoefficientAggregator", "LinearSVMAggregator"),
        *("MedianVectorAggregator", "StateDictFedAvgAggregator", "TrimmedMeanVectorAggregator"),
    }
    assert isinstance(create(name="mean"), AppAggregator)
    assert issubclass(AggregationError, ValueError)
    with pytest.raises(AggregationError):
        create("nonesuch")


@pytest.mark.parametrize(
    ("meta", "number", "communication_id"),
    [
        (None, 1, None),
        (SimpleNamespace(communication_id="run", epoch=2, round=3, aggregator="mean", extras={}), 3, "run"),
        (meta_for("mean", 4), 4, "frozen-round-4"),
    ],
    ids=["none", "the tutorial's", "the SDK's"],
)
def test_each_kind_of_meta(meta, number, communication_id):
    reply = create("mean").aggregate(data=[*TWO, BROKEN], n_clients=3, meta=meta)
    assert (reply["vector"], accepted(reply)) == ([3.0], [True, True, False])
    assert (reply["status"], reply["round"], reply["communication_id"]) == ("ok", number, communication_id)


def test_the_tutorials_positional_arguments():
    adam = aggregators.FedAdamDeltaAggregator(0.1, 0.5, 0.96, 0.05)
    reply = adam.aggregate([{"n_samples": 1, "delta": {"w": 1}, "base_state": {"w": 0}}], 1)
    assert reply["state_dict"]["w"] == pytest.approx(0.1 * 0.5 / (0.2 + 0.05))
    assert aggregators.TrimmedMeanVectorAggregator(2).aggregate(FIVE, 5)["vector"] == [5.0]
    candidates = {"age:2": {"g_left": -2.0, "h_left": 1.0, "g_right": 2.0, "h_right": 1.0}}
    for boosting in (aggregators.BoostingSplitAggregator(3.0), aggregators.BoostingSplitAggregator(lambda_=3.0)):
        assert boosting.aggregate([{"candidates": candidates}], 1)["gain"] == pytest.approx(1.0)


def test_parts_combine():
    models = [{"state_dict": {"w": [value]}} for value in (0.0, 1.0, 1.5, 3.0, 99.0)]
    krum = aggregators.StateDictFedAvgAggregator(rule=aggregators.Krum(f=1))
    assert krum.aggregate(models, 5)["state_dict"] == {"w": [1.0]}
    both = DenseAggregator(weighting=aggregators.Crowd(horizon=20), optimizer=aggregators.Yogi(lr=0.03))
    reply = both.aggregate([{"client_id": "a", "n_samples": 1, "delta": {"w": [2.0]}, "base_state": {"w": [1.0]}}], 1)
    assert reply["state_dict"]["w"] == pytest.approx([1.03])
    assert reply["report"]["options"]["horizon"] == 20


def test_an_own_rule_gets_the_valid_rows_and_their_weights():
    seen = []

    def rule(updates, weights):
        seen.append((updates.dtype, dict(zip(updates[:, 0], weights, strict=True))))
        return updates.max(axis=0)

    assert DenseAggregator(rule=rule).aggregate([*TWO, BROKEN], 3)["vector"] == [4.0]
    assert seen[-1] == (np.float64, {0.0: 0.25, 4.0: 0.75})


def test_the_constructor_pins_options_layout_base_state_and_limits():
    wishes = [payload | {"options": {"trim": 2}} for payload in FIVE]
    assert create("trimmed_mean").aggregate(wishes, 5)["vector"] == [5.0]
    assert create("trimmed_mean", trim=1).aggregate(wishes, 5)["vector"] == pytest.approx([32.0])
    longer = {"n_samples": 1, "vector": [1.0, 2.0]}
    assert create("mean", layout={"vector": [0, 0]}).aggregate([*TWO, longer], 3)["vector"] == [1.0, 2.0]
    server = create("fedavg_delta", base_state={"w": [1.0]}, device="auto")
    assert server.aggregate([{"n_samples": 1, "delta": {"w": [2.0]}}], 1)["state_dict"] == {"w": [3.0]}
    assert accepted(create("mean", max_samples=200).aggregate(TWO, 2)) == [True, False]
    assert accepted(create("mean", max_magnitude=3).aggregate(TWO, 2)) == [True, False]


@pytest.mark.parametrize("options", [{"on_invalid": "fail"}, {"min_clients": 3}, {"max_clients": 2}], ids=str)
def test_a_failed_round_raises_directly_and_is_a_reply_under_register_all(options):
    with pytest.raises(AggregationError):
        create("mean", **options).aggregate([*TWO, BROKEN], 3)
    reply = registered({"mean": create("mean", **options)})["mean"].aggregate([*TWO, BROKEN], 3, None)
    assert (reply["status"], reply["aggregator"]) == ("failed", "mean")
    assert reply["error"]
    assert "vector" not in reply


def test_repeats_count_once_and_the_majority_sets_the_round():
    a, b, c = ({"client_id": name, "n_samples": 1, "round": 2, "vector": [3.0 * i]} for i, name in enumerate("abc"))
    assert create("mean").aggregate([a, b, b], 3)["vector"] == [1.5]
    assert create("mean").aggregate([a, b, b | {"vector": [9.0]}], 3)["vector"] == [0.0]
    reply = create("mean").aggregate([a | {"unknown": 1}, b, c | {"round": 1}], 3)
    assert (reply["vector"], reply["round"], accepted(reply)) == ([1.5], 2, [True, True, False])


def test_rounds_count_up_until_a_reset():
    server, payload = create("fedavg_delta"), {"n_samples": 1, "delta": {"w": [1.0]}, "base_state": {"w": [0.0]}}
    replies = [server.aggregate([payload], 1) for _ in range(3)]
    assert [(reply["round"], *reply["state_dict"]["w"]) for reply in replies] == [(1, 1), (2, 2), (3, 3)]
    with pytest.raises(AggregationError):
        server.aggregate([payload | {"round": 2}], 1)
    server.reset()
    assert server.aggregate([payload], 1)["state_dict"] == {"w": [1.0]}


def test_pack_and_unpack():
    packed = {"__packed__": 1, "dtype": "float32", "shape": [2], "data": "AACAPwAAAMA="}
    assert pack({"w": np.float32([1, -2])}) == pack(tensors={"w": torch.tensor([1.0, -2.0])}) == {"w": packed}
    assert pack(np.float32([1, -2])) == packed
    for array in (unpack({"w": packed})["w"], unpack(packed=packed)):
        assert (array.tolist(), array.dtype) == ([1, -2], np.float32)


@pytest.mark.parametrize("tensor", [np.float32, torch.tensor], ids=["ndarray", "torch"])
def test_arrays_come_back_as_arrays_and_counters_take_the_maximum(tensor):
    payloads = [
        {"n_samples": rows, "state_dict": {"w": tensor([value]), "bn.num_batches_tracked": torch.tensor(steps)}}
        for rows, value, steps in [(100, 0.0, 7), (300, 4.0, 5)]
    ]
    model = create("fedavg").aggregate(payloads, 2)["state_dict"]
    assert (model["w"].tolist(), model["w"].dtype, model["bn.num_batches_tracked"]) == ([3.0], np.float32, 7)


def test_parameters_may_be_a_list_of_arrays():
    payloads = [{"n_samples": n, "parameters": [np.full((2, 2), v), np.full(3, v)]} for n, v in [(1, 0.0), (3, 4.0)]]
    parameters = create("mean").aggregate(payloads, 2)["parameters"]
    assert [array.tolist() for array in parameters] == [[[3.0, 3.0], [3.0, 3.0]], [3.0, 3.0, 3.0]]


def test_running_statistics_bypass_the_optimizer():
    payload = {"n_samples": 1, "delta": {"w": [2.0], "bn.running_mean": [2.0]}}
    base = {"w": [1.0], "bn.running_mean": [1.0], "frozen": [7.0]}
    model = create("fedadam").aggregate([payload | {"base_state": base}], 1)["state_dict"]
    assert model == {"w": pytest.approx([1.01]), "bn.running_mean": [3.0], "frozen": [7.0]}


def test_register_all_takes_own_aggregators():
    engine = Engine()
    aggregators.register_all(engine_or_runner=engine, extra={"midhinge": Midhinge(), "draft": Draft()})
    payloads = [payload | {"n_samples": 10} for payload in FIVE]
    for name, expected in [("midhinge", 45.5), ("draft", 39.0), ("median", 5.0)]:
        reply = engine[name].aggregate(payloads, 5, meta_for(name, 1))
        assert (reply["status"], reply["vector"]) == ("ok", [expected])


def test_a_drafts_exception_fails_the_round():
    class Raising:
        def aggregate(self, data, n_clients, meta=None):
            raise ZeroDivisionError

    assert registered({"draft": Raising()})["draft"].aggregate(TWO, 2, None)["status"] == "failed"


def test_check_aggregator_passes_a_rule_and_fails_a_draft():
    payloads = [payload | {"n_samples": 10} for payload in FIVE]
    verdict = check_aggregator(Midhinge, payloads, examples=2)
    assert isinstance(verdict, Verdict)
    assert verdict.passed
    verdict = check_aggregator(aggregators.LinearSVMAggregator, examples=1)
    assert verdict.passed
    assert "weights" in verdict.kinds
    verdict = check_aggregator(factory=Draft, payloads=payloads, examples=1, raise_on_failure=False)
    assert not verdict.passed
    assert any(verdict.findings.values())
    with pytest.raises(AssertionError):
        check_aggregator(Draft, payloads, examples=1)
