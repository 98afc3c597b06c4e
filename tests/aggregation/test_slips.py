"""What teams send and return when they have not read the manual: it works, or the message has the fix."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import Registry, aggregate, column, through_the_wire, vectors

import aggregators
from aggregators import AggregationError, DenseAggregator, pack, unpack


@pytest.mark.parametrize("form", [np.array, torch.tensor, lambda row: pack(np.int8(row)), pd.Series])
@pytest.mark.parametrize("field", ["vector", "parameters", "delta"])
def test_a_lone_tensor_of_integers_is_averaged_as_a_list_is(field, form):
    reply = aggregate("mean", [{"n_samples": 1, field: form(row)} for row in ([1, 2, 3], [3, 4, 10])])
    assert unpack(reply[field]).tolist() == [2, 3, 6.5]


@pytest.mark.parametrize("name", ["fedavg", "median"])
def test_named_integer_weights_get_a_note_but_counters_and_constants_do_not(name):
    models = [{"q": np.int8(q), "steps": np.array(q[1]), "ids": np.arange(3)} for q in ([-100, 10], [100, 20], [0, 0])]
    (note,) = aggregate(name, [{"n_samples": 1, "state_dict": model} for model in models])["report"]["notes"]
    assert "not averaged: state_dict['q'];" in note


def test_a_whole_payload_is_packed_and_a_whole_reply_unpacked():
    first = {"n_samples": np.int64(10), "client_id": "a", "round": 1, "options": {"max_weight": 1}, "oui": 0.5}
    payloads = [first | {"vector": np.ones(2)}, {"n_samples": 30, "oui": 0.5, "vector": [5.0, 5.0]}]
    reply = through_the_wire(aggregate("fedoui", [through_the_wire(pack(payload)) for payload in payloads]))
    whole = unpack(reply)
    assert (whole["vector"].tolist(), whole["status"], whole["report"]) == ([4, 4], "ok", reply["report"])


def test_every_kind_of_honest_payload_and_reply_goes_through_pack_and_unpack():
    from aggregators.testing.scenarios import honest_runs

    for name in aggregators.names():
        plain, packed = aggregators.create(name), aggregators.create(name)
        for payloads in next(honest_runs(lambda name=name: aggregators.create(name)))[1][:2]:
            expected, found = plain.aggregate(payloads, 8), packed.aggregate([pack(p) for p in payloads], 8)
            np.testing.assert_equal(unpack(found), unpack(expected))


def test_a_series_is_taken_as_coef_and_an_array_is_pointed_to_weights():
    def payload(coef):
        return {"n_samples": 1, "coef": coef, "intercept": 0.0}

    series = pd.Series([1.0, 2.0], ["age", "stay"])
    assert aggregate("linear", [payload(series), through_the_wire(pack(payload(3 * series)))])["coef"] == {
        "age": 2,
        "stay": 4,
    }
    with pytest.raises(AggregationError, match="coef_ as weights, with the intercept as bias"):
        aggregate("linear", [payload(np.ones((1, 2)))])
    with pytest.raises(AggregationError, match="names one entry twice"):
        aggregate("linear", [payload(pd.concat([series, series]))])


def test_a_mask_of_minus_infinity_is_told_from_divergence():
    def send(value):
        return aggregate("fedavg", [{"n_samples": 1, "state_dict": {"mask": np.array([0, value])}}] * 2)

    with pytest.raises(AggregationError, match=r"state_dict\['mask'\].*mask.*persistent=False"):
        send(-np.inf)
    with pytest.raises(AggregationError, match="did not diverge"):
        send(np.nan)


@pytest.mark.parametrize(("odd", "usual"), [("module.", ""), ("", "_orig_mod.")])
def test_a_wrappers_prefix_is_named(odd, usual):
    payloads = [{"n_samples": 1, "state_dict": {p + "w": [1.0], p + "b": 1.0}} for p in (odd, usual, usual)]
    assert (
        f"prefix '{odd + usual}', which wrappers such as DataParallel"
        in column(aggregate("fedavg", payloads), "reason")[0]
    )


def adding(extra):
    class Adding(DenseAggregator):
        def aggregate(self, data, n_clients=None, meta=None):
            return super().aggregate(data, n_clients, meta) | {"extra": extra}

    return through_the_wire(Registry({"mine": Adding()})["mine"].aggregate(vectors([[1]]), 1, None))


def test_what_a_subclass_adds_to_its_reply_is_sent_or_fails_the_round():
    assert adding({"loss": np.float32(0.5), np.int64(1): [np.bool_(True)]})["extra"] == {"loss": 0.5, "1": [True]}
    assert adding(torch.ones(2))["extra"].tolist() == [1, 1]
    for extra, cause in (({1}, "a set"), (b"", "a bytes"), ([1.0, np.inf], "NaN or inf"), (np.array([np.nan]), "NaN")):
        assert f"mine['extra'] holds {cause}" in adding(extra)["error"]


def test_a_subclass_may_keep_a_label_of_its_own():
    class Labelled(DenseAggregator):
        def __init__(self):
            super().__init__()
            self.label = 5

    assert Labelled().aggregate(vectors([[1]]))["vector"] == [1]


def test_a_robust_rule_that_is_weighted_warns_of_a_client_with_half_the_weight():
    payloads = [{"n_samples": size, "vector": [size]} for size in (1, 2, 3, 10**9)]
    assert "set max_weight" in aggregate("geometric_median", payloads, weighted=True)["report"]["notes"][0]
    assert aggregate("geometric_median", payloads)["report"]["notes"] == []
