"""An aggregator that needs state, and has lost it, fails the round and says so."""

import numpy as np
import pytest
from helpers import Registry, result_of

import aggregators
from aggregators import AggregationError
from aggregators.testing.scenarios import honest_runs
from clients import newton_statistics


@pytest.mark.parametrize("numbered_by", ["payload", "communication id"])
@pytest.mark.parametrize("name", aggregators.names())
def test_after_a_restart_a_round_gives_the_same_result_or_fails(name, numbered_by):
    _, rounds = next(honest_runs(lambda: aggregators.create(name)))
    running, meta = aggregators.create(name), {"communication_id": f"x-round-{len(rounds)}"}
    expected = [running.aggregate(payloads, 8, meta) for payloads in rounds][-1]
    last = rounds[-1] if numbered_by == "payload" else [payload | {"round": None} for payload in rounds[-1]]
    try:
        found = result_of(aggregators.create(name).aggregate(last, 8, meta))
    except AggregationError as error:
        found = str(error)
    assert found == result_of(expected) or "state of the earlier rounds is lost" in found


FEATURES, LABELS = np.arange(8.0)[:, None], np.array([0, 1, 0, 0, 1, 0, 1, 1])


def test_a_run_that_newer_ones_displaced_fails_in_training_and_in_calibration():
    registered = Registry()

    def send(name, run, payload):
        return registered[name].aggregate([payload], 1, {"communication_id": f"run-{run:016}-2"})

    statistics = newton_statistics(FEATURES, LABELS, np.zeros(2))
    assert [send("logistic_newton", run, statistics | {"round": 1})["status"] for run in range(9)] == ["ok"] * 9
    assert send("logistic_newton", 8, statistics | {"round": 2})["status"] == "ok"
    assert "is lost" in send("logistic_newton", 0, statistics | {"round": 2})["error"]
    scores = next(honest_runs(lambda: aggregators.create("calibration")))[1][0][0]
    assert "is lost" in send("calibration", 1, scores)["error"]


def test_a_model_that_is_pinned_or_sent_again_does_not_hide_the_loss():
    late = {"n_samples": 1, "delta": [1.0], "round": 7}
    for aggregator, payload in (
        (aggregators.create("fedavg_delta", base_state=[0.0]), late),
        (aggregators.create("fedadam"), late | {"base_state": [0.0]}),
    ):
        with pytest.raises(AggregationError, match="round 7.* is lost"):
            aggregator.aggregate([payload], 1)


def test_payloads_that_bring_all_the_state_may_start_at_any_round():
    resumed = {"n_samples": 1, "delta": [1.0], "base_state": [5.0], "round": 7}
    reply = aggregators.create("fedavg_delta").aggregate([resumed], 1)
    assert (reply["state_dict"], "starts afresh" in reply["report"]["notes"][0]) == ([6.0], True)
    at_zero = [newton_statistics(FEATURES, LABELS, np.zeros(2))]
    first, later = (aggregators.create("logistic_newton").aggregate(at_zero, 1, {"round": n}) for n in (1, 3))
    assert later["coefficients"] == first["coefficients"]
