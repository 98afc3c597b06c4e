"""Whatever goes wrong in a secure run, it ends with the right model for those who stayed, or with a clear error."""

import base64
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import us130_app
from aggregators.coordinator.runs import Runs
from aggregators.payloads.masked import MASKED
from clients import Session
from clients.errors import InputError, RunError
from clients.stage import Mods
from tests.helpers import plan_for
from us130_app import run_local
from us130_app.runtime.federate import Fault, federate

pytestmark = pytest.mark.timeout(120)

SIZES = dict(zip("abcde", (3, 40, 7, 500, 11), strict=True))
ROUNDS = 3
FEWER = settings(max_examples=settings.default.max_examples // 2)


def update(clinic, number):
    return np.random.default_rng([ord(clinic), number]).normal(size=4)


def train(session, _):
    """With a server optimizer, so that a void exchange that touched the state would show."""
    counted = []
    for number in range(ROUNDS):
        payload = {"n_samples": SIZES[session.client_id], "delta": update(session.client_id, number)}
        reply = session.send("fedavg_delta", payload | {"base_state": np.zeros(4)})
        counted.append(list(reply["receipt"]["weights"]))
    return reply["state_dict"], counted


def pooled(counted):
    return sum(
        np.average([update(name, number) for name in names], axis=0, weights=[SIZES[name] for name in names])
        for number, names in enumerate(counted)
    )


def run(function=train, clinics=SIZES, **more):
    """The results of those who finished, and why the others did not."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = run_local(function, clinics, secure=True, **more)
    return results, {str(warning.message).split()[0]: str(warning.message) for warning in caught}


def flipped(payload, bit=5):
    raw = bytearray(base64.b64decode(payload[MASKED]))
    raw[bit // 8 % len(raw)] ^= 1 << bit % 8
    return payload | {MASKED: base64.b64encode(raw).decode()}


#: Each takes a payload and its sender's previous one. The coordinator can tell whose fault these are.
NAMED = {
    "dropout": lambda payload, last: {"client_id": payload["client_id"], "abstain": "gone"},
    "cut short": lambda payload, last: payload | {MASKED: payload[MASKED][:-12]},
    "not base64": lambda payload, last: payload | {MASKED: "?" * len(payload[MASKED])},
    "replay": lambda payload, last: last,
    "in the clear": lambda payload, last: {"client_id": payload["client_id"], "n_samples": 5, "delta": [1.0] * 4},
    "other frame": lambda payload, last: payload | {"frame": payload["frame"] + " "},
    "unknown id": lambda payload, last: payload | {"client_id": "stranger"},
    "no dict": lambda payload, last: [1, 2],
}
ANONYMOUS = {
    "flipped bit": lambda payload, last: flipped(payload, sum(payload["client_id"].encode()) * 3),
    "old words": lambda payload, last: payload | {MASKED: last.get(MASKED, flipped(payload)[MASKED])},
}
FORGED_ID = {"another's id": lambda payload, last: payload | {"client_id": "e" if payload["client_id"] < "e" else "d"}}
ON_PAYLOADS = NAMED | ANONYMOUS | FORGED_ID
ROSTERS = {"grown": [*SIZES, "stranger"], "too small": ["a", "b"], "shrunk": ["a", "b", "c"], "same": list(SIZES)}
PLACES = st.tuples(st.sampled_from(list(SIZES)), st.integers(2, 2 + ROUNDS))


def spoil(wire, faults):
    wire.reset()

    def on_payload(clinic, exchange, payload):
        kind = faults.get((clinic, exchange))
        if kind in ON_PAYLOADS and MASKED in payload:
            return ON_PAYLOADS[kind](payload, wire.sent[clinic, exchange - 1])
        return payload

    def on_reply(clinic, exchange, reply):
        kind = faults.get((clinic, exchange))
        if kind in ROSTERS and reply["status"] in ("ok", "void"):
            return reply | {"status": "void", "receipt": {"roster": ROSTERS[kind]}}
        return reply

    wire.on_payload, wire.on_reply = on_payload, on_reply


def assert_right(results):
    for model, counted in results.values():
        np.testing.assert_allclose(model, pooled(counted), rtol=0, atol=1e-12)
        assert all(len(names) >= 3 for names in counted)


@given(faults=st.dictionaries(PLACES, st.sampled_from([*ON_PAYLOADS, *ROSTERS]), min_size=1, max_size=4))
def test_any_mix_of_faults_ends_in_the_right_model_or_a_clear_error(wire, faults):
    spoil(wire, faults)
    try:
        results, causes = run(exchanges=1 + ROUNDS + 2)
    except RunError as error:
        results, causes = {}, {"all": str(error)}
    assert_right(results)
    clear = ("left out of the secure sum", "roster", "at least 3 clinics", "in a row", "used up", "no majority")
    clear += ("is not for round", "no usable payload")
    assert all(any(phrase in cause for phrase in clear) for cause in causes.values()), causes
    assert all(MASKED in sent or "abstain" in sent for (_, exchange), sent in wire.sent.items() if exchange > 1)


@given(
    faults=st.dictionaries(st.sampled_from(list(SIZES)), st.integers(2, 1 + ROUNDS), min_size=1, max_size=2),
    kind=st.sampled_from(list(NAMED)),
)
@FEWER
def test_a_fault_that_has_a_sender_costs_only_that_sender(wire, faults, kind):
    spoil(wire, dict.fromkeys(faults.items(), kind))
    results, causes = run(exchanges=1 + ROUNDS + 2)
    assert (set(results), set(causes)) == (SIZES.keys() - faults.keys(), set(faults))
    assert_right(results)
    assert all(counted[-1] == sorted(results) for _, counted in results.values())


@given(place=st.tuples(st.sampled_from(list(SIZES)), st.integers(2, 1 + ROUNDS)), bit=st.integers(0, 11 * 64 - 1))
@FEWER
def test_one_flipped_bit_costs_an_exchange_and_no_clinic(wire, place, bit):
    wire.reset()
    wire.on_payload = lambda *sent: flipped(sent[2], bit) if sent[:2] == place else sent[2]
    results, causes = run()
    assert causes == {}
    assert_right(results)
    assert sum(MASKED in sent for sent in wire.sent.values()) == len(SIZES) * (ROUNDS + 1)


def test_two_unusable_sums_in_a_row_stop_the_run(wire):
    spoil(wire, {("b", 3): "flipped bit", ("c", 4): "flipped bit"})
    with pytest.raises(RunError, match="unusable twice in a row .the total fails its check word"):
        run()


def test_an_impossible_total_is_refused_by_the_aggregators_own_check(monkeypatch):
    from aggregators.sums.newton import LogisticNewtonAggregator as Newton

    honest = Newton.summands

    def lying(self, payload, settings, first):
        summands = honest(self, payload, settings, first)
        summands.arrays["hessian"] *= -100 if payload.client_id == "b" else 1
        return summands

    monkeypatch.setattr(Newton, "summands", lying)
    payload = {"n_samples": 4, "gradient": np.ones(2), "hessian": np.eye(2), "loss": 1.0}
    with pytest.raises(RunError, match="twice in a row .hessian: must be symmetric and positive"):
        run(lambda session, _: session.send("logistic_newton", payload))


@pytest.mark.parametrize(("value", "cause"), [(np.nan, "holds NaN"), (9e11, "scale it down")])
def test_a_number_that_does_not_fit_is_never_clipped_and_never_sent(wire, value, cause):
    def work(session, size):
        return session.send("mean", {"n_samples": size, "vector": np.array([value if size == 40 else 2.0])})["vector"]

    results, causes = run(work)
    assert {name: vector.tolist() for name, vector in results.items()} == {name: [2.0] for name in "acde"}
    assert cause in causes["b"]
    assert wire.sent["b", 2] == {"client_id": "b", "abstain": "its data or settings cannot be used"}


def test_a_clinic_that_was_given_another_model_is_not_summed(wire):
    wire.on_reply = lambda *got: got[2] | {"state_dict": [9.0] * 4} if got[:2] == ("c", 2) else got[2]
    results, causes = run()
    assert "after: is" in causes["c"]
    assert_right(results)


@pytest.mark.parametrize(
    "forge",
    [
        lambda keys: {},
        lambda keys: {name: keys[name] for name in "ac"},
        lambda keys: keys | {"c": "11" * 32},
        lambda keys: keys | {"b": keys["a"]},
        lambda keys: keys | {"b": "00" * 32},
    ],
    ids=["no keys", "two clinics", "own key swapped", "repeated key", "weak key"],
)
def test_a_clinic_sends_nothing_after_a_forged_handshake(wire, forge):
    wire.on_reply = lambda *got: (
        got[2] | {"public_keys": forge(got[2]["public_keys"])} if got[:2] == ("c", 1) else got[2]
    )
    results, causes = run()
    assert "refuses the coordinator's roster" in causes["c"]
    assert all("abstain" in sent for (clinic, exchange), sent in wire.sent.items() if clinic == "c" and exchange > 1)
    assert_right(results)


def test_the_coordinator_sets_weak_and_repeated_keys_aside(wire):
    keys = {"a": "00" * 32, "b": "11" * 32, "c": "11" * 32}
    wire.on_payload = lambda name, exchange, sent: sent | {"public_key": keys[name]} if name in keys else sent
    results, causes = run(lambda session, _: session.send("sum", {"sums": {"n": 1}})["sums"], dict.fromkeys("abcdef"))
    assert results == {name: {"n": 3} for name in "def"}
    assert "anyone knows" in causes["a"]
    assert all("another clinic's too" in causes[name] for name in "bc")


@pytest.mark.parametrize("secure_ones", ["c", "abde"])
def test_no_majority_makes_a_secure_clinic_send_in_the_clear(wire, monkeypatch, secure_ones):
    start = Session.__init__

    def mixed(self, app, **given):
        start(self, app, **given | {"secure": app.federated_client_id in secure_ones})

    monkeypatch.setattr(Session, "__init__", mixed)
    results, causes = run()
    assert (list(results), list(causes)) == (list("abde"), ["c"])
    assert_right(results)
    for (clinic, _), sent in wire.sent.items():
        assert clinic not in secure_ones or not {"delta", "n_samples"} & sent.keys()


def test_a_coordinator_that_has_lost_the_roster_says_so(wire, monkeypatch):
    find = Runs.__getitem__

    def forgetting(self, token):
        if ("a", 3) in wire.sent:
            self._by_token.clear()
        return find(self, token)

    monkeypatch.setattr(Runs, "__getitem__", forgetting)
    with pytest.raises(RunError, match="the run's roster is lost"):
        run()


def test_a_group_that_shrinks_is_left_out_and_never_regrouped(wire):
    def work(session, value):
        if value == 0:
            raise ValueError
        reply = session.send("median", {"vector": [float(value)]})
        return reply["vector"][0], reply.accepted

    results, _ = run(work, {f"c{value:02}": value for value in range(12)})
    # The groups were 0 4 8, 1 5 9, 2 6 10 and 3 7 11.
    assert results == {f"c{value:02}": (6.0, value not in (4, 8)) for value in range(1, 12)}
    assert wire.sent["c04", 3][MASKED] == wire.sent["c08", 3][MASKED] == ""


def test_scaffolds_control_loses_the_part_of_a_clinic_that_has_left():
    def work(session, size):
        for number in range(3):
            if size == 500 and number == 2:
                raise ValueError
            change = update(session.client_id, number)
            payload = {"n_samples": size, "delta": change, "control_delta": change, "base_state": np.zeros(4)}
            reply = session.send("scaffold", payload)
        return reply["control"]

    results, _ = run(work)
    controls = [sum(update(name, number) for number in range(3)) for name in results]
    assert list(results) == list("abce")
    np.testing.assert_allclose(results["a"], np.average(controls, axis=0, weights=[3, 40, 7, 11]), atol=1e-12)


def leaving(number):
    def mod(message, send):
        if next(rounds) == number:
            raise InputError("gone")
        return send(message)

    rounds = iter(range(1, 1000))
    return Fault(mods=Mods(training=[mod]))


def secure_run(cohorts, model, rounds, faults=None, **options):
    return federate(cohorts, plan_for(model, None, options, rounds=rounds, secure=True), faults)


def test_exact_regression_ends_at_the_pooled_fit_of_those_who_stayed(clinics):
    first, *stayers = clinics.clinics
    model = secure_run(clinics.clinics, "logistic-exact", 14, {first: leaving(3)}).model
    alone = federate({name: clinics.clinics[name] for name in stayers}, plan_for("logistic-exact", rounds=14))
    np.testing.assert_allclose(model.probabilities(clinics.test), alone.model.probabilities(clinics.test), atol=1e-7)


@pytest.mark.parametrize("width", [1, 3])
def test_boosting_ends_the_trees_in_progress_when_a_clinic_leaves(clinics, width):
    first = next(iter(clinics.clinics))
    whole, cut = (
        secure_run(clinics.clinics, "boosting", 11, faults, parallel_trees=width).model.predictor.trees
        for faults in ({}, {first: leaving(3)})
    )
    for begun, ended in zip(whole[:width], cut[:width], strict=True):
        assert ended.splits == [split for split in begun.splits if split.node < 3] != begun.splits
    assert len(cut) == 3 * width
    assert all(any(split.node >= 3 for split in tree.splits) for tree in cut[width:])


def test_void_exchanges_beyond_the_spare_ones_shorten_training(dataset):
    cohorts = us130_app.partition(dataset, 11).clinics
    # Only two departures may be of fewer clinics than a sum covers.
    faults = {name: leaving(number) for number, name in zip((1, 2, 3, 3, 3, 4, 4, 4), cohorts, strict=False)}
    result = secure_run(cohorts, "logistic", 10, faults, **{"client.steps": 2})
    assert set(result.failures) == set(faults)
    assert result.notes == [
        "training stopped after 6 of 10 rounds, because void exchanges took the others; allow more rounds"
    ]


def test_a_corrupt_group_is_set_aside_and_the_median_goes_on(wire):
    wire.on_payload = lambda name, exchange, sent: flipped(sent) if name == "c00" and MASKED in sent else sent

    def work(session, value):
        replies = [session.send("median", {"vector": [float(value)]}) for _ in range(2)]
        return replies[1]["vector"][0], replies[1].rejection

    results, _ = run(work, {f"c{value:02}": value for value in range(12)})
    assert results["c01"] == (6.0, None)
    assert results["c04"][1].startswith("group 1: the total fails its check word")


def test_on_invalid_fail_stops_at_garbage_but_not_at_a_dropout(wire):
    def strict(session, _):
        return session.send("sum", {"sums": {"n": 1}, "options": {"on_invalid": "fail"}})["sums"]["n"]

    spoil(wire, {("b", 2): "dropout"})
    assert run(strict)[0]["a"] == 4
    spoil(wire, {("b", 2): "cut short"})
    with pytest.raises(RunError, match="on_invalid is 'fail'"):
        run(strict)
