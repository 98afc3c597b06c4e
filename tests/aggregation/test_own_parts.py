"""A team's own rule, parts and aggregators, on the public types."""

import functools
import logging

import numpy as np
import pytest
from helpers import Registry, aggregate, column, result_of, through_the_wire, vectors

from aggregators import (
    AggregationError,
    Aggregator,
    DenseAggregator,
    Optimizer,
    Options,
    Outcome,
    Payload,
    Rule,
    SumAggregator,
    Weighting,
    pack,
)
from aggregators.testing import check_aggregator


def fair(updates, weights, context):
    weights = weights * context.signals["loss"] ** context.options["q"]
    weights /= weights.sum()
    context.explain(weights, "by size, times loss to the power q")
    context.state["velocity"] = 0.5 * context.state.get("velocity", 0) + weights @ updates
    return context.state["velocity"]


def make_fair(**more):
    return DenseAggregator(rule=fair, signals=("loss",), rule_options={"q": 1.0}, robust=False, **more)


def payloads(**fields):
    return [
        {"client_id": name, "n_samples": size, "vector": [value], "loss": loss} | fields
        for name, size, value, loss in (("b", 30, 10.0, 1.0), ("a", 10, 0.0, 3.0))
    ]


def test_a_rule_gets_its_signals_options_and_state_and_explains_its_weights():
    aggregator = make_fair()
    first, second = (aggregator.aggregate(payloads(options={"q": 2})) for _ in range(2))
    assert (first["vector"], second["vector"]) == ([2.5], [3.75])
    assert column(first, "weight") == [0.25, 0.75]
    assert column(first, "signals") == [{"size_share": 0.75, "loss": 1}, {"size_share": 0.25, "loss": 3}]
    assert (first["report"]["weighting"], first["report"]["options"]["q"]) == ("by size, times loss to the power q", 2)
    assert aggregator.aggregate(payloads(round=1))["vector"] == [5.0]
    assert make_fair(q=0).aggregate(payloads(options={"q": 2}))["vector"] == [7.5]


def test_the_context_is_in_the_order_of_the_rows():
    def rule(updates, weights, context):
        seen.append(
            (
                context.round,
                dict(
                    zip(
                        context.client_ids,
                        zip(updates[:, 0], context.signals["loss"], context.sizes, strict=True),
                        strict=True,
                    )
                ),
            )
        )
        return updates[0]

    seen = []
    DenseAggregator(rule=rule, signals="loss").aggregate(payloads(round=4))
    assert seen == [(4, {"a": (0, 3, 10), "b": (10, 1, 30)})]


@pytest.mark.parametrize("loss", [None, np.nan, -1, "1", [1.0], 1e13])
def test_a_payload_without_a_usable_signal_is_set_aside(loss):
    reply = make_fair().aggregate([*payloads(), {"n_samples": 1, "vector": [99], "loss": loss}])
    assert (reply["vector"], column(reply, "reason")[2].partition(":")[0]) == ([5.0], "loss")


def test_state_changes_only_if_the_round_succeeds_and_its_loss_fails_the_round():
    def counting(updates, weights, context):
        context.state.setdefault("seen", []).append(context.round)
        return len(context.state["seen"]) / updates[0]

    aggregator = DenseAggregator(rule=counting)
    aggregator.aggregate(vectors([[1]]))
    with pytest.raises(AggregationError, match="not finite"):
        aggregator.aggregate(vectors([[0]]))
    assert aggregator.aggregate(vectors([[np.nan], [1]]))["vector"] == [2]
    with pytest.raises(AggregationError, match="round 3.* is lost"):
        DenseAggregator(rule=counting).aggregate(vectors([[1]], round=3))


def test_a_rule_may_begin_to_use_its_state_late():
    def warming_up(updates, weights, context):
        return updates[0] if context.round < 3 else context.state.setdefault("first", updates[0])

    aggregator = DenseAggregator(rule=warming_up)
    assert [aggregator.aggregate(vectors([[n]], round=n))["vector"] for n in (1, 2, 3, 4)] == [[1], [2], [3], [3]]


@pytest.mark.parametrize(
    "rule",
    [
        lambda updates, weights, scale=2: scale * updates[0],
        functools.partial(lambda scale, updates, weights: scale * updates[0], 2),
        lambda *arguments: len(arguments) * arguments[0][0],
        lambda updates, weights, ctx: 2 * ctx.round * updates[0],
        lambda updates, weights, scale=2, *, context: scale * context.round * updates[0],
        lambda updates, weights, context=None: 2 * context.round * updates[0],
    ],
)
def test_only_a_parameter_that_asks_for_the_context_gets_it(rule):
    assert DenseAggregator(rule=rule).aggregate(vectors([[3]]))["vector"] == [6]


def test_rule_options_are_checked_like_ours_under_any_name():
    def rule(updates, weights, context):
        seen.update(context.options)
        return updates[0]

    seen, defaults = {}, {"k": 2, "name": "a", "robust": True, "lambda": None}
    DenseAggregator(rule=rule, rule_options=defaults).aggregate(vectors([[1]], options={"k": 3.0, "lambda": 0.5}))
    assert repr({name: seen[name] for name in defaults}) == repr(defaults | {"k": 3, "lambda": 0.5})
    with pytest.raises(AggregationError, match="options.q: must be a number"):
        make_fair(q="high")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rule": fair, "rule_options": {"max_weight": 1}}, "two parts"),
        ({"rule": fair, "rule_options": {"device": 1}}, "needs a name that no other option has"),
        ({"rule": fair, "rule_options": {"q": [1]}}, "as its default"),
        ({"rule": "median", "robust": False}, "describe a function"),
        ({"rule": fair, "signals": ("n_samples",)}, "names that no payload field has"),
        ({"rule": fair, "signals": (lambda rows, model: 1,)}, "a dict of such names to functions"),
        ({"weighting": Weighting}, "give instances"),
    ],
)
def test_slips_in_the_constructor_name_their_fix(arguments, message):
    with pytest.raises(AggregationError, match=message):
        DenseAggregator(**arguments)


class WrongWeights(Weighting):
    def weigh(self, weights, context):
        return weights[:1]


class NoMoments(Optimizer):
    def step(self, xp, update, moments, count):
        return update


class Returning(Aggregator):
    def __init__(self, result):
        super().__init__()
        self.result = result

    def combine(self, this):
        return self.result()


LINE = r"\(test_own_parts.py, line \d+\)"


@pytest.mark.parametrize(
    ("own", "cause"),
    [
        (lambda u, w: {}["oops"], f"raised KeyError: 'oops' {LINE}"),
        (lambda u, w: exit(3), f"raised SystemExit: 3 {LINE}"),
        (lambda u, w: None, f"{LINE} returned a NoneType"),
        (lambda u, w: {"vector": u[0]}, f"{LINE} returned a dict"),
        (lambda u, w: u, rf"{LINE} returned shape \(2, 1\)"),
        (lambda u, w: u[0] / 0, f"{LINE} is not finite"),
        (lambda u, w, c: c.explain([1], ""), f"one number for each of the 2 clients.*{LINE}"),
        (lambda u, w, c: c.explain([1, -1], ""), f"negative.*{LINE}"),
        (lambda u, w, c: c.signals["loss"], f"KeyError: .loss is not among the signals.* {LINE}"),
        (DenseAggregator(weighting=WrongWeights()), "WrongWeights must give one number for each"),
        (DenseAggregator(optimizer=NoMoments(), base_state=[0]), f"{LINE} must return the change and a tuple"),
        (Returning(lambda: {"x": 1}), "Returning.combine must return an Outcome"),
        (Returning(lambda: Outcome({"status": 1})), "the field status"),
        (Returning(lambda: Outcome({}, weights=[1])), "one number for each"),
        (Returning(lambda: Outcome({}, signals={"x": 1})), "one value for each client"),
        (Returning(lambda: Outcome({"x": {1}})), "holds a set"),
        (Returning(lambda: 1 / 0), f"ZeroDivisionError.*{LINE}"),
    ],
)
def test_a_fault_in_a_teams_code_fails_the_round_with_the_cause_and_the_line(own, cause, caplog):
    caplog.set_level(logging.CRITICAL)
    sent = [{"n_samples": 1, "delta": [value]} for value in (1, 2)]
    reply = through_the_wire(Registry({"mine": own})["mine"].aggregate(sent, 2, None))
    assert reply["status"] == "failed"
    with pytest.raises(AggregationError, match=cause):
        raise AggregationError(reply["error"])


class Shrunk(Rule):
    factor: float = 0.5
    signals = ("loss",)

    def combine(self, updates, weights, context):
        return self.factor * weights @ updates


class ByLoss(Weighting):
    signals = ("loss",)

    def weigh(self, weights, context):
        return context.signals["loss"]


class Heavy(Optimizer):
    moments = 1

    def step(self, xp, update, moments, count):
        return update + moments[0], (update,)


def test_subclasses_of_the_three_parts_work_together(device):
    aggregator = DenseAggregator(rule=Shrunk(factor=2), weighting=ByLoss(), optimizer=Heavy(), device=device)
    sent = [payload | {"vector": None, "delta": payload["vector"], "base_state": [0]} for payload in payloads()]
    assert [aggregator.aggregate(sent)["state_dict"] for _ in range(2)] == [[5.0], [15.0]]
    assert aggregator.contract({}).methods == ("Shrunk", "ByLoss", "Heavy")


class Counts(Payload):
    n_samples: int
    counts: np.ndarray
    more: dict[str, np.ndarray] | None = None
    scale: float = 1.0


class Fading(Options):
    keep: float = 0.5


class Running(Aggregator[Counts, np.ndarray]):
    schema, option_kinds, needs_state = Counts, (Fading,), True

    def combine(self, this):
        total = sum(payload.scale * payload.counts for payload in this.payloads)
        total = total + (0 if this.state is None else this.settings[Fading].keep * this.state)
        return Outcome({"total": total}, state=total)


COUNTS = [{"n_samples": n, "counts": [n, 1.0], "scale": 1.0} for n in (1, 2, 4)]


@pytest.mark.parametrize(
    "fault",
    [{"counts": [np.nan, 1]}, {"counts": [1]}, {"counts": "1"}, {"scale": 1e300}, {"scale": "2"}, {"n_samples": 0},
     {"n_samples": None}, {"more": {"x": [np.inf]}}],
    ids=str,
)  # fmt: skip
def test_a_teams_payload_is_checked_by_its_plain_annotations(fault):
    aggregator = Running(keep=0.25)
    first, second = aggregator.aggregate([*COUNTS, COUNTS[0] | fault]), aggregator.aggregate([pack(COUNTS[0])])
    assert (first["total"], second["total"]) == ([7, 3], [2.75, 1.75])
    assert column(first, "reason")[3].startswith(next(iter(fault)))


@pytest.mark.parametrize("form", [list, np.array, lambda row: pack(np.array(row))])
def test_sum_adds_named_arrays_exactly_and_answers_in_their_form(form):
    sent = [{"sums": {"rows": rows, "counts": form([10**12 - rows, rows])}} for rows in (1, 20, 300)]
    reply = aggregate("sum", [*sent, {"sums": {"rows": 1}}, {"sums": {"rows": 1, "counts": [1, 2, 3]}}])
    assert result_of(reply["sums"]) == result_of(
        {"rows": 321.0, "counts": form(np.array([3 * 10**12 - 321, 321], float if form is list else int).tolist())}
    )
    assert column(reply, "accepted") == [True] * 3 + [False] * 2


class Rate(SumAggregator):
    def check(self, sums, state):
        if not 0 <= sums["events"] <= sums["rows"]:
            raise ValueError("events must lie between 0 and rows")

    def finalize(self, total, state):
        rates = [*(state or ()), float(total["events"] / total["rows"])]
        return Outcome({"rates": rates}, state=rates)


RATES = [{"n_samples": rows, "sums": {"events": 2, "rows": rows}} for rows in (10, 30, 40)]


def test_a_sum_aggregator_checks_adds_and_finalizes():
    aggregator = Rate()
    aggregator.aggregate(RATES[:1])
    reply = aggregator.aggregate([*RATES, {"sums": {"events": 9, "rows": 1}}, {"sums": {"other": 1}}])
    assert (reply["rates"], column(reply, "weight")) == ([0.2, 0.075], [0.125, 0.375, 0.5, 0, 0])
    assert column(reply, "reason")[3] == "events must lie between 0 and rows"
    assert aggregator.contract({}).summable


@pytest.mark.parametrize(("own", "sent"), [(make_fair(), None), (Shrunk(), None), (Running, COUNTS), (Rate, RATES)])
def test_the_check_passes_signals_state_and_own_payloads(own, sent):
    assert check_aggregator(own, sent, examples=25).passed


def test_the_check_finds_state_that_is_kept_outside_the_context():
    class Leaky:
        total = 0

        def __call__(self, updates, weights):
            self.total = self.total + weights @ updates
            return self.total

    assert "a second run differs" in str(check_aggregator(Leaky(), examples=1, raise_on_failure=False))
