"""The rules of a round: votes, repeats, rounds, limits and the report."""

import itertools
import logging
import subprocess
import sys

import numpy as np
import pytest
from helpers import Registry, aggregate, column, result_of, through_the_wire, vectors

import aggregators
from aggregators import AggregationError, DenseAggregator


def deltas(*values, **fields):
    return [{"n_samples": 1, "delta": {"w": [float(value)]}, **fields} for value in values]


START = {"base_state": {"w": [0.0]}, "round": 1}


def test_no_majority_fails_and_names_the_disagreement():
    with pytest.raises(AggregationError, match=r"no majority.*layout.*vector.*\(2,\)") as error:
        aggregate("mean", vectors([[1.0], [1.0], [1.0, 2.0], [1.0, 2.0]]))
    assert len(error.value.report["clients"]) == 4


def test_payloads_with_bad_values_have_no_vote():
    reply = aggregate("mean", vectors([[np.nan, 0.0]] * 3 + [[1.0], [3.0]]))
    assert reply["vector"] == [2.0]


def test_a_pinned_layout_beats_the_majority():
    assert aggregate("mean", vectors([[1.0], [1.0], [5.0, 6.0]]), layout={"vector": [0, 0]})["vector"] == [
        5.0,
        6.0,
    ]


def test_a_runs_layout_beats_a_later_majority():
    aggregator = aggregators.create("fedavg_delta")
    aggregator.aggregate(deltas(1, **START), 1)
    wrong = [{"n_samples": 1, "delta": {"w": [1.0, 1.0]}}] * 2
    assert aggregator.aggregate(wrong + deltas(2), 3)["state_dict"] == {"w": [3.0]}


def test_options_come_from_the_constructor_then_the_run_then_the_majority():
    pinned = aggregate("fedavg_delta", deltas(1, 1, options={"lr": 5}, **START), lr=2)
    assert pinned["state_dict"] == {"w": [2.0]}
    assert "lr" in column(pinned, "notes")[0][0]
    aggregator = aggregators.create("fedavg_delta")
    assert aggregator.aggregate(deltas(1, 1, options={"lr": 5}, **START) + deltas(9, **START), 3)["state_dict"] == {
        "w": [5.0]
    }
    assert aggregator.aggregate(deltas(1, 1, options={"lr": 100}), 2)["state_dict"] == {"w": [10.0]}
    assert aggregator.aggregate(deltas(1, 1, **START), 2)["state_dict"] == {"w": [1.0]}


@pytest.mark.parametrize(
    "option", ["device", "max_magnitude", "max_elements", "layout", "base_state", "optimizer", "file"]
)
@pytest.mark.parametrize("name", ["mean", "fedadam", "crowd"])
def test_even_a_majority_cannot_set_what_is_the_coordinators(name, option):
    payloads = deltas(1, 2, options={option: 10**13}, client_id="a", **START)[:1]
    with pytest.raises(AggregationError, match=f"options.{option}: (only the coordinator|is not an option)"):
        aggregate(name, payloads)


def test_a_payload_chooses_a_rule_by_name_only():
    assert aggregate("mean", vectors([[1], [2], [9]], options={"rule": "median"}))["vector"] == [2.0]
    with pytest.raises(AggregationError, match="options.rule: must be one of"):
        aggregate("mean", vectors([[1]], options={"rule": "os:system"}))


def test_linear_aligns_by_name_or_strictly():
    payloads = [
        {"n_samples": 1, "coef": coef, "intercept": 0} for coef in ({"a": 1, "b": 3}, {"b": 3, "a": 2}, {"a": 6})
    ]
    loose, strict = aggregate("linear", payloads), aggregate("linear", payloads, align="strict")
    assert loose["coef"] == pytest.approx({"a": 3, "b": 2})
    assert "lacks 1 coefficients, counted as 0: b" in column(loose, "notes")[2]
    assert strict["coef"] == {"a": 1.5, "b": 3}
    assert "coef['b']" in column(strict, "reason")[2]


def test_a_repeat_counts_once_and_a_conflict_not_at_all():
    a, b, other_b, c = (
        {"client_id": i, "n_samples": 1, "vector": [v]} for i, v in zip("abbc", (0, 50, 60, 4), strict=True)
    )
    reply = aggregate("mean", [a, b, a, other_b, c, a])
    assert reply["vector"] == [2.0]
    assert column(reply, "accepted") == [True, False, False, False, True, False]


def test_payloads_that_differ_late_are_not_taken_for_repeats():
    first, second = np.zeros((2, 300_000))
    second[-1] = 1
    reply = aggregate("mean", [*vectors([first, second], client_id="a"), *vectors([first], client_id="b")])
    assert column(reply, "accepted") == [False, False, True]


def test_one_id_cannot_buy_a_majority():
    flood = [{"client_id": "x", "n_samples": 1, "round": 9, "vector": [v, v]} for v in range(5)]
    assert aggregate("mean", flood + vectors([[1], [3]]))["vector"] == [2.0]


def test_a_replay_beside_the_fresh_payload_does_not_evict_its_sender():
    aggregator = aggregators.create("fedavg_delta")
    old = deltas(1, client_id="a", **START)
    aggregator.aggregate(old, 1)
    reply = aggregator.aggregate(old + deltas(2, client_id="a", round=2) + deltas(4, client_id="b", round=2), 3)
    assert reply["state_dict"] == {"w": [4.0]}


def test_a_replay_cannot_tie_the_vote_on_the_round_but_a_replaying_majority_is_refused():
    aggregator = aggregators.create("fedavg_delta")
    aggregator.aggregate(deltas(1, **START), 1)
    aggregator.aggregate(deltas(1), 1)
    with pytest.raises(AggregationError, match="round 2 is over"):
        aggregator.aggregate(deltas(50, 60, round=2) + deltas(1, round=3), 3)
    assert aggregator.aggregate(deltas(50, round=2) + deltas(1, round=3), 2)["state_dict"] == {"w": [3.0]}
    lone = deltas(50, round=3, client_id="a") + deltas(1, round=4, client_id="a")
    assert aggregator.aggregate(lone, 2)["state_dict"] == {"w": [4.0]}


@pytest.mark.parametrize("name", ["mean", "multi_krum", "geometric_median", "clipped_mean", "trimmed_mean"])
def test_anonymous_payloads_give_the_same_bits_in_any_order(name):
    payloads = vectors(np.random.default_rng(0).normal(size=(5, 40)).astype("f4"))
    assert len({result_of(aggregate(name, list(order))) for order in itertools.permutations(payloads)}) == 1


def test_rounds_count_up_refuse_the_past_and_restart_at_one():
    aggregator = aggregators.create("fedavg_delta")
    aggregator.aggregate(deltas(1, **START), 1)
    assert aggregator.aggregate(deltas(1), 1)["round"] == 2
    with pytest.raises(AggregationError, match="round 2 is over; send round 3"):
        aggregator.aggregate(deltas(50, round=2), 1)
    lone_restart = deltas(1, 1) + deltas(50, **START)
    assert aggregator.aggregate(lone_restart, 3)["state_dict"] == {"w": [3.0]}
    with pytest.raises(AggregationError, match="base_state"):
        aggregator.aggregate(deltas(1, round=1), 1)
    assert aggregator.aggregate(deltas(1, round=4), 1)["state_dict"] == {"w": [4.0]}
    aggregator.reset()
    with pytest.raises(AggregationError, match="base_state"):
        aggregator.aggregate(deltas(1), 1)


def test_an_aggregator_without_state_remembers_nothing():
    aggregator = aggregators.create("mean")
    aggregator.aggregate(vectors([[1.0]], round=5), 1)
    assert aggregator.aggregate(vectors([[1.0, 2.0]], round=2), 1)["vector"] == [1.0, 2.0]


def test_strict_mode_fails_on_a_bad_payload_but_not_on_an_abstention():
    assert aggregate("mean", [*vectors([[1]]), {"abstain": "ill"}], on_invalid="fail")["vector"] == [1.0]
    with pytest.raises(AggregationError, match="on_invalid.*NaN"):
        aggregate("mean", vectors([[1], [np.nan]]), on_invalid="fail")


def test_the_quorum_counts_accepted_payloads():
    with pytest.raises(AggregationError, match="at least 2 clients, but has 1.*NaN"):
        aggregate("mean", vectors([[1], [np.nan]]), min_clients=2)


@pytest.mark.parametrize("absent", [{"vector": [np.nan]}, {"abstain": "ill"}])
@pytest.mark.parametrize(
    ("name", "asked", "fitting", "usable"),
    [
        ("krum", {"f": 1}, {"f": 0}, 4),
        ("multi_krum", {"f": 2}, {"f": 1}, 6),
        ("trimmed_mean", {"trim": 2}, {"trim": 1}, 4),
    ],
)
def test_a_rule_is_relaxed_when_only_bad_clients_break_its_quorum(name, asked, fitting, usable, absent):
    honest = vectors([[1], [2], [4], [8], [16], [90]][:usable])
    reply = aggregate(name, [*honest, absent], **asked)
    assert reply["vector"] == aggregate(name, honest, **fitting)["vector"]
    assert f"only {usable} clients were usable" in reply["report"]["notes"][0]
    with pytest.raises(AggregationError, match="lower min_clients"):
        aggregate(name, [*honest, absent], min_clients=usable + 1, **asked)


def test_repeats_do_not_make_up_a_quorum_and_krum_needs_three_usable_clients():
    four = [{"client_id": i, "vector": [i]} for i in range(4)]
    with pytest.raises(AggregationError, match="at least 5 clients, but has 4"):
        aggregate("krum", [*four, four[0]])
    with pytest.raises(AggregationError, match="at least 3 clients, but has 2"):
        aggregate("krum", four[:2] + [{"abstain": "ill"}] * 3)


def test_max_weight_caps_a_share():
    payloads = [{"n_samples": n, "vector": [0.0]} for n in (80, 15, 5)]
    assert column(aggregate("mean", payloads, max_weight=0.6), "weight") == pytest.approx([0.6, 0.3, 0.1])
    assert column(aggregate("mean", payloads, max_weight=0.4), "weight") == pytest.approx([0.4, 0.4, 0.2])
    assert "too low" in aggregate("mean", payloads, max_weight=0.1)["report"]["notes"][0]


@pytest.mark.parametrize(
    ("limit", "payload"),
    [
        ({"max_tensors": 1}, {"state_dict": {"a": [1.0], "b": [1.0]}}),
        ({"max_tensors": 1}, {"weights": [1.0], "bias": 1.0}),
        ({"max_elements": 3}, {"state_dict": {"a": [1.0, 1.0], "b": np.ones(2)}}),
        ({"max_nesting": 1}, {"vector": [[1.0]]}),
        ({"max_samples": 9}, {"vector": [1.0]}),
        ({"max_magnitude": 5}, {"vector": [6.0]}),
        ({"max_magnitude": 5}, {"vector": np.array([6])}),
        ({"max_magnitude": 5}, {"coef": {"a": 6.0}, "intercept": 0.0}),
    ],
)
def test_limits_are_options(limit, payload):
    assert aggregate("mean", [payload | {"n_samples": 10}])["status"] == "ok"
    with pytest.raises(AggregationError, match=next(iter(limit))):
        aggregate("mean", [payload | {"n_samples": 10}], **limit)


def test_clients_and_names_are_limited():
    with pytest.raises(AggregationError, match="max_clients=1"):
        aggregate("mean", vectors([[1], [2]]), max_clients=1)
    with pytest.raises(AggregationError, match="1 to 3 characters"):
        aggregate("fedavg", [{"n_samples": 1, "state_dict": {"long": 1}}], max_name_length=3)


def test_values_at_the_limit_are_accepted():
    assert aggregate("mean", vectors([np.full(1000, 1e12)] * 2))["vector"][0] == 1e12


def test_the_report_mentions_unknown_fields_and_never_echoes_values():
    reply = aggregate(
        "mean",
        [*vectors([[1]], colour="SECRET"), *vectors([["SECRET"]]), {"n_samples": "SECRET", "vector": [1]}],
    )
    assert "colour" in column(reply, "notes")[0][0]
    assert "SECRET" not in str(reply)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("fedavgg", {}, "did you mean fedavg"),
        ("mean", {"trim": 1}, "not an option here"),
        ("krum", {"f": -1}, "options.f"),
        ("fedadam", {"beta1": 1}, "options.beta1"),
        ("mean", {"device": "tpu"}, "device"),
        ("crowd", {"rule": "median"}, "no use for the weights"),
        ("median", {"rule": "mean"}, "median is named for its own"),
        ("krum", {"rule": aggregators.MultiKrum()}, "krum is named for its own"),
        ("fedadam", {"optimizer": aggregators.Yogi()}, "fedadam is named for its own"),
        ("crowd", {"weighting": aggregators.FedOUI()}, "crowd is named for its own"),
    ],
)
def test_bad_options_are_refused_at_construction(name, options, message):
    with pytest.raises(AggregationError, match=message):
        aggregators.create(name, **options)


def test_a_teams_own_rule_inherits_validation_and_is_checked():
    largest = DenseAggregator(rule=lambda updates, weights: updates.max(axis=0))
    assert largest.aggregate(vectors([[1, 5], [3, 2], [np.inf, 0]]), 3)["vector"] == [3.0, 5.0]
    for broken, message in ((lambda u, w: u[0] / 0, "not finite"), (lambda u, w: u, "returned shape")):
        with pytest.raises(AggregationError, match=message):
            DenseAggregator(rule=broken).aggregate(vectors([[1, 5], [3, 2]]), 2)


def test_a_round_whose_result_is_not_finite_changes_no_state():
    aggregator = aggregators.create("fedavg_delta", rule=lambda updates, weights: 1 / updates[0])
    aggregator.aggregate(deltas(1, **START), 1)
    with pytest.raises(AggregationError, match="not finite"):
        aggregator.aggregate(deltas(0), 1)
    reply = aggregator.aggregate(deltas(1), 1)
    assert (reply["round"], reply["state_dict"]) == (2, {"w": [2.0]})


def test_register_all_broadcasts_failures_and_rounded_weights():
    registered = Registry()
    assert list(registered) == aggregators.names()
    failed = through_the_wire(registered["krum"].aggregate(vectors([[1], [2], [3]]), 3, None))
    assert failed["status"] == "failed"
    assert "at least 5 clients" in failed["error"]
    reply = registered["mean"].aggregate([{"n_samples": n, "vector": [n]} for n in (1, 2)], 2, None)
    assert column(reply, "weight") == [0.33, 0.67]
    assert "0.333" not in str(reply["report"])
    assert reply["vector"] == pytest.approx([5 / 3])


@pytest.mark.parametrize("outcome", [lambda: 1 / 0, lambda: None, lambda: {"x": {1}}, lambda: {"x": np.nan}])
def test_a_foreign_aggregator_cannot_hang_the_run(outcome, caplog):
    caplog.set_level(logging.CRITICAL)
    foreign = type("Foreign", (), {"aggregate": lambda self, data, n_clients, meta: outcome()})()
    assert through_the_wire(Registry({"mine": foreign})["mine"].aggregate([{}], 1, None))["status"] == "failed"


def test_interleaved_runs_keep_their_own_state():
    aggregator = Registry()["fedavg_delta"]

    def send(run, payloads):
        return aggregator.aggregate(payloads, 1, {"communication_id": f"run-{run * 16}-2"})["state_dict"]["w"]

    assert [send("a", deltas(1, **START)), send("b", deltas(10, **START))] == [[1.0], [10.0]]
    assert [send("a", deltas(1, round=2)), send("b", deltas(10, round=2))] == [[2.0], [20.0]]


def test_importing_and_linear_rounds_load_no_heavy_library_even_beside_a_foreign_env_file(tmp_path):
    (tmp_path / ".env").write_text("DATABASE_URL=x\nMODEL_DIR=kept\n")
    code = """
import sys, aggregators
aggregators.dense.placement.cuda_available = lambda: True
aggregators.create("linear", rule="median").aggregate([{"n_samples": 1, "coef": {"a": 1}, "intercept": 0}], 1)
aggregators.create("median").aggregate([{"n_samples": 1, "delta": {"weights": [[1, 2]], "bias": 0}}], 1)
from pyfedappwrap.engine.config.system_config import system_settings
print(system_settings.model_dir, *sorted({"torch", "sklearn", "pandas", "numba"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == "kept\n"


def test_an_invalid_payload_under_a_forged_id_does_not_evict_its_owner():
    reply = aggregate("mean", vectors([[1.0], [np.nan]], client_id="a") + vectors([[3.0]], client_id="b"))
    assert reply["vector"] == [2.0]


def test_a_state_that_would_overflow_is_not_committed():
    aggregator = aggregators.create("fedadam", max_magnitude=1e30)
    start = {"n_samples": 1, "delta": np.float32([1]), "base_state": np.float32([0])}
    aggregator.aggregate([start], 1)
    with pytest.raises(AggregationError, match="new state is not finite"):
        aggregator.aggregate([start | {"delta": np.float32([1e25])}], 1)
    assert aggregator.aggregate([start], 1)["round"] == 2


def test_a_payload_that_could_never_be_accepted_has_no_vote():
    assert aggregate("mean", [*vectors([[1]], round=2), {"vector": [9]}])["vector"] == [1.0]
    payloads = vectors([[1]]) + vectors([[9, 9]] * 2, options={"rule": "median"})
    assert aggregate("mean", payloads, layout={"vector": [0]})["vector"] == [1.0]


def test_the_copy_of_a_repeat_that_counts_does_not_depend_on_arrival():
    copies = vectors([[1.0], aggregators.pack(np.ones(1))], client_id="a")
    assert result_of(aggregate("mean", copies)) == result_of(aggregate("mean", copies[::-1]))


def test_a_flood_under_one_id_is_not_compared_pair_by_pair(monkeypatch):
    calls, compare = itertools.count(), aggregators.pipeline.voting.compare
    monkeypatch.setattr(
        aggregators.pipeline.voting, "compare", lambda *pair, **how: (next(calls), compare(*pair, **how))[1]
    )
    flood = vectors(np.random.default_rng(0).random((500, 1)), client_id="x")
    assert aggregate("mean", flood + vectors([[7]]))["vector"] == [7.0]
    assert next(calls) < 500 * 12


def test_a_plan_cannot_hide_a_term_behind_the_number_of_exchanges():
    plans = [{"model": "a", "federated_rounds": "junk"}, {"model": "a"}, {"model": "a"}]
    reply = aggregate("handshake", [{"plan": plan, "exchanges": 5, "nonce": "n"} for plan in plans])
    assert column(reply, "accepted") == [False, True, True]


@pytest.mark.parametrize(
    ("bad", "said"),
    [
        ({"a": 1.0, "b": float("nan")}, "finite"),
        ({"a": float("inf"), "b": -float("inf")}, "finite"),
        ({"a": 1e300, "b": -1e300}, "max_magnitude"),
        ({"a": 1.0, "b": True}, "must be a number"),
        ({"a": 1.0, "b\n": 1.0}, "name"),
        ({"a": 1.0, "__flnet_type__": 1.0}, "reserved"),
        ({"a": 1.0, 2: 1.0}, "name"),
    ],
)
def test_one_bad_coefficient_among_plain_floats_is_found(bad, said):
    payloads = [{"n_samples": 1, "coef": coef, "intercept": 0.0} for coef in (bad, *[{"a": 2.0, "b": 3.0}] * 2)]
    reply = aggregate("linear", payloads)
    assert reply["coef"] == {"a": 2.0, "b": 3.0}
    assert said in column(reply, "reason")[0]
