"""Properties of every registered aggregator: a new one is covered without asking."""

import copy
from functools import cache

import numpy as np
import pytest
import torch
from helpers import DEEP, Registry, result_of, through_the_wire
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

import aggregators
from aggregators import AggregationError, DenseAggregator
from aggregators.testing import check_aggregator
from aggregators.testing.mutations import json_values, mutated
from aggregators.testing.scenarios import honest_runs, payloads_for, writer_for

NAMES = aggregators.names()


@cache
def honest(name):
    return next(honest_runs(lambda: aggregators.create(name)))


@pytest.mark.parametrize("name", NAMES)
def test_no_bad_payload_spoils_a_round(name):
    assert check_aggregator(lambda: aggregators.create(name), examples=2000 if DEEP else 100).passed


@pytest.mark.parametrize("name", NAMES)
@given(data=st.data())
def test_whatever_everyone_sends_only_an_aggregation_error_is_raised(name, data):
    payload = honest(name)[1][0][0]
    payloads = data.draw(st.lists(json_values | mutated(payload), max_size=3))
    try:
        status = through_the_wire(aggregators.create(name).aggregate(copy.deepcopy(payloads), 3))["status"]
    except AggregationError:
        status = "failed"
    assert through_the_wire(Registry()[name].aggregate(payloads, 3, None))["status"] == status


def has_state(name):
    aggregator = aggregators.create(name)
    aggregator.aggregate(honest(name)[1][0], 8)
    return aggregator._memory is not None


@pytest.mark.parametrize("name", [name for name in NAMES if has_state(name)])
def test_state_is_as_if_refused_input_had_never_come(name):
    write = writer_for(honest(name)[0], aggregators.create(name))

    class Run(RuleBasedStateMachine):
        """One aggregator suffers every mishap; its twin sees only what was accepted."""

        def __init__(self):
            super().__init__()
            self.tested, self.twin = aggregators.create(name), aggregators.create(name)
            self.replies, self.history = [], []

        def refuses(self, payloads):
            with pytest.raises(AggregationError):
                self.tested.aggregate(payloads, len(payloads))

        @rule(dropped=st.sets(st.integers(1, 7), max_size=3), replay=st.booleans(), data=st.data())
        def a_round_with_drop_outs_and_intruders(self, dropped, replay, data):
            self.play(dropped, replay, lambda payloads: data.draw(st.permutations(payloads)))

        def play(self, dropped, replay, shuffle):
            *clean, last = [p for place, p in enumerate(payloads_for(write, self.replies)) if place not in dropped]
            intruders = [last | {"n_samples": -1}, clean[0]] + (self.history[-1][:1] if replay and self.history else [])
            expected = self.twin.aggregate(copy.deepcopy(clean), len(clean))
            assert result_of(self.tested.aggregate(shuffle(clean + intruders), 9)) == result_of(expected)
            self.replies.append(expected)
            self.history.append(clean)

        @rule(restart=st.booleans())
        def a_failed_round(self, restart):
            self.refuses([p | {"n_samples": np.nan} for p in payloads_for(write, [] if restart else self.replies)])

        @precondition(lambda self: len(self.history) > 1)
        @rule(data=st.data())
        def a_replayed_round(self, data):
            self.refuses(data.draw(st.sampled_from(self.history[1:])))

        @precondition(lambda self: len(self.history) > 2)
        @rule(by_reset=st.booleans())
        def a_restart(self, by_reset):
            self.twin, self.replies, self.history = aggregators.create(name), [], []
            if by_reset:
                self.tested.reset()
            self.play(set(), False, list)

    run_state_machine_as_test(Run, settings=settings(max_examples=200 if DEEP else 8, stateful_step_count=20))


class NaiveMean:
    def aggregate(self, data, n_clients, meta=None):
        total = sum(payload["n_samples"] for payload in data)
        return {"vector": sum(payload["n_samples"] / total * np.array(payload["vector"]) for payload in data).tolist()}


def test_the_check_fails_a_naive_weighted_mean_and_shows_a_payload():
    with pytest.raises(
        AssertionError, match=r"(?s)FAIL.*smallest failing payload: \{.*nan.*smallest failing payload: None"
    ):
        check_aggregator(NaiveMean, examples=30)


def flawed(flaw):
    class Flawed(DenseAggregator):
        families, calls = ("vector",), 0

        def aggregate(self, data, n_clients=None, meta=None):
            reply = super().aggregate(data, n_clients, meta)
            self.calls += 1
            flaw(self, data, reply)
            return reply

    return Flawed


@pytest.mark.parametrize(
    ("flaw", "finding"),
    [
        (lambda self, data, reply: reply.update(first=str(data[0])), "order of arrival changes nothing"),
        (lambda self, data, reply: reply.update(count=len(data)), "differs from one without it"),
        (lambda self, data, reply: reply.update(calls=self.calls), "a second run differs"),
        (lambda self, data, reply: reply.update(loss=np.float32(1)), "cannot be sent"),
        (lambda self, data, reply: data.reverse(), "changed its inputs"),
        (
            lambda self, data, reply: reply.update(kept=vars(self).setdefault("kept", [1])),
            "copy what is kept",
        ),
    ],
)
def test_the_check_finds_each_kind_of_flaw(flaw, finding):
    lines = str(check_aggregator(flawed(flaw), examples=10, raise_on_failure=False)).splitlines()
    assert any(line.startswith("FAIL") and finding in line for line in lines)


def test_the_check_takes_a_teams_own_payloads_and_refuses_what_it_cannot_run():
    assert check_aggregator(
        DenseAggregator, [{"n_samples": 2, "vector": [v]} for v in range(4)], examples=10
    ).kinds == ["your own"]
    for factory in (object, 5, lambda: aggregators.create("krum", f=50)):
        with pytest.raises(AggregationError, match="factory|honest payloads|give an instance"):
            check_aggregator(factory)


def test_the_check_numbers_a_teams_payloads_and_refuses_those_that_cannot_be_sent():
    payloads = [{"n_samples": 2, "delta": [v], "base_state": [0]} for v in range(4)]
    assert check_aggregator(aggregators.FedAdamDeltaAggregator, payloads, examples=10).passed
    with pytest.raises(AggregationError, match="aggregators.pack"):
        check_aggregator(DenseAggregator, [{"n_samples": 2, "vector": torch.ones(2)}])


@pytest.mark.parametrize("hides", [True, False])
def test_without_a_report_the_check_tells_hiding_a_nan_from_leaving_it_out(hides):
    class Draft:
        def aggregate(self, data, n_clients, meta=None):
            rows = [row for p in data if isinstance(p, dict) and np.shape(row := p.get("vector")) == (3,)]
            rows = np.nan_to_num(rows) if hides else [row for row in rows if np.isfinite(row).all()]
            return {"vector": np.sort(rows, axis=0).mean(axis=0), "n_clients": n_clients}

    payloads = [{"n_samples": 2, "vector": [v, 2.0, 3.0]} for v in (1.0, 2.0, 4.0)]
    verdict = check_aggregator(Draft, payloads, examples=1, raise_on_failure=False)
    assert ("a NaN changed the result" in str(verdict)) == hides
    assert ("ok    a NaN in any field" in str(verdict)) != hides
