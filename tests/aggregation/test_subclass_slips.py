"""Slips in a team's own classes and rules: each works, or is refused with its cause and its fix."""

import numpy as np
import pandas as pd
import pytest
from helpers import Registry, column, through_the_wire, vectors
from numpy.typing import NDArray

import aggregators
from aggregators import (
    AggregationError,
    Aggregator,
    DenseAggregator,
    Optimizer,
    Options,
    Outcome,
    Payload,
    SumAggregator,
    pack,
)
from clients import RunError
from us130_app import run_local

COUNTS = [{"sums": {"cases": cases, "rows": 10}} for cases in (1, 2, 500)]
MODELS = vectors([[1.0, 2.0], [3.0, 4.0]])
UPDATES = [{"n_samples": 1, "delta": [1.0, 2.0], "base_state": [0.0, 0.0]}]


def own(base, **members):
    return type("Own", (base,), members)()


def stepping(result):
    return DenseAggregator(optimizer=own(Optimizer, step=lambda self, xp, update, moments, count: result(update)))


def replaces_its_state(updates, weights, context):
    context.state = weights @ updates
    return context.state


@pytest.mark.parametrize(
    ("make", "payloads", "message"),
    [
        (lambda: own(DenseAggregator, __init__=lambda self: None), MODELS, r"must call super\(\).__init__"),
        (lambda: own(SumAggregator, schema=dict), COUNTS, "schema: must be a subclass of Payload"),
        (lambda: own(SumAggregator, option_kinds=Options), COUNTS, "must be a tuple"),
        (lambda: own(SumAggregator, check=lambda _, sums, state: sums["cases"] <= 10), COUNTS, "raise ValueError"),
        (lambda: own(SumAggregator, finalize=lambda *_: 0.5), COUNTS, r"finalize \(test_\w+.py, line \d+\) must"),
        (lambda: own(SumAggregator, finalize=lambda *_: Outcome({}, np.ones(3))), COUNTS, "write state="),
        (lambda: own(Aggregator, combine=lambda *_: Outcome({}, np.ones(2))), MODELS, "write state="),
        (lambda: own(Aggregator, needs_state=True, combine=lambda *_: Outcome({})), MODELS, "sets needs_state"),
        (lambda: DenseAggregator(rule=lambda u, w, context: context.signals["loss"]), MODELS, r"signals=\['loss'\]"),
        (lambda: DenseAggregator(rule=lambda u, w, context: context.options["q"]), MODELS, r"rule_options=dict\(q="),
        (lambda: DenseAggregator(rule=replaces_its_state), MODELS, "keep context.state a dict"),
        (DenseAggregator, [pack(MODELS[0] | {"n_samples": np.array(3)})], r"must be a number; send a tensor's .item"),
        (lambda: stepping(lambda update: (update, None)), UPDATES, "tuple of its 0 moments"),
        (lambda: stepping(lambda update: (update[:1], ())), UPDATES, "has the update's shape"),
    ],
)
def test_a_slip_is_refused_with_its_fix(make, payloads, message):
    with pytest.raises(AggregationError, match=message):
        make().aggregate(payloads)


def test_a_constructor_that_skips_its_base_is_refused_at_registration():
    with pytest.raises(AggregationError, match=r"mine: Own.__init__ must call super"):
        Registry({"mine": own(DenseAggregator, __init__=lambda self: None)})


def test_an_assertion_in_check_costs_only_its_clinic():
    def check(self, sums, state):
        assert sums["cases"] <= sums["rows"]

    reply = own(SumAggregator, check=check).aggregate(COUNTS)
    assert (reply["sums"], column(reply, "accepted")) == ({"cases": 3, "rows": 20}, [True, True, False])


def test_a_parameter_named_context_keeps_a_default_of_the_teams_own():
    def scaled(updates, weights, context=2):
        return context * weights @ updates

    assert DenseAggregator(rule=scaled).aggregate(MODELS)["vector"] == [4, 6]


def test_a_lone_note_is_not_read_as_a_list_of_letters():
    reply = own(Aggregator, combine=lambda *_: Outcome({}, notes="careful")).aggregate(MODELS)
    assert reply["report"]["notes"] == ["careful"]


@pytest.mark.parametrize("annotation", [list[float], list[int], NDArray[np.float64]])
def test_a_field_of_numbers_takes_what_pack_makes_of_them(annotation):
    schema = type("Numbers", (Payload,), {"__annotations__": {"vector": annotation}})
    largest = own(Aggregator, schema=schema, combine=lambda _, this: Outcome({"top": max(this.payloads[0].vector)}))
    reply = largest.aggregate([through_the_wire(pack(payload)) for payload in vectors([[1, 7], [9, np.nan]])])
    assert (reply["top"], column(reply, "accepted")) == (7, [True, False])


def test_counts_in_the_order_of_their_frequency_are_not_added_up():
    with pytest.raises(AggregationError, match=r"value_counts.*reindex"):
        pack({"sums": {"sex": pd.Series(["f", "m", "m"]).value_counts()}})


@pytest.mark.parametrize("rule", ["centered_clipping", lambda updates, weights, context: context.state.get(0, [0])])
def test_a_model_that_is_sent_again_does_not_hide_that_a_rules_state_is_lost(rule):
    with pytest.raises(AggregationError, match="state of the earlier rounds is lost"):
        aggregators.create("fedavg_delta", rule=rule).aggregate([UPDATES[0] | {"round": 7}])


def test_numbers_as_names_reach_every_clinic_alike_and_cost_the_coordinator_nothing():
    totals = run_local(lambda session, cases: session.send("sum", {"sums": {1: cases}})["sums"], [1, 10, 100])
    assert list(totals.values()) == [{"1": 111}] * 3


def test_a_session_cannot_begin_twice():
    def train(session, data):
        with session:
            pass

    with pytest.raises(RunError, match="begun already"):
        run_local(train, [1, 2])
