"""A coordinator may subtract one total from another. Whoever leaves, or is said to, that must show it little."""

import json
import warnings
from itertools import product

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from hypothesis import given, settings
from hypothesis import strategies as st

import us130_app
from aggregators.coordinator import masking
from aggregators.payloads.masked import MASKED
from clients.errors import InputError, RunError
from us130_app import run_local

pytestmark = pytest.mark.timeout(120)

TWELVE = [f"c{place:02}" for place in range(12)]


def quietly(function, clinics):
    with warnings.catch_warnings(action="ignore"):
        return run_local(function, dict.fromkeys(clinics), secure=True)


@pytest.fixture
def totals(monkeypatch):
    """The clinics behind each total that the coordinator has worked out."""
    found, add = [], masking._total

    def adding(name, group, *more):
        found.append(frozenset(group))
        return add(name, group, *more)

    monkeypatch.setattr(masking, "_total", adding)
    return found


def smallest_difference(totals):
    """The fewest clinics behind any sum or difference of the totals."""
    clinics = sorted(set().union(*totals))
    members = np.array([[name in total for name in clinics] for total in set(totals)], int)
    covered = np.count_nonzero(np.array(list(product((-1, 0, 1), repeat=len(members)))) @ members, axis=1)
    return covered[covered > 0].min()


@given(
    count=st.integers(12, 14),
    later=st.lists(st.sampled_from(["mean", "median"]), min_size=2, max_size=3),
    leaving=st.dictionaries(st.sampled_from(TWELVE), st.integers(0, 2), min_size=1, max_size=2),
)
@settings(max_examples=settings.default.max_examples // 4)
def test_once_there_are_groups_no_difference_covers_under_three_clinics(totals, count, later, leaving):
    def work(session, _):
        for number, name in enumerate(["median", *later]):
            if leaving.get(session.client_id) == number:
                raise ValueError
            session.send(name, {"n_samples": 1, "vector": [1.0]})

    totals.clear()
    assert len(quietly(work, [f"c{place:02}" for place in range(count)])) == count - len(leaving)
    assert smallest_difference(totals) >= 3


def test_groups_that_begin_after_a_departure_are_dealt_from_those_who_stayed(totals):
    def work(session, _):
        if session.client_id == "c04":
            raise ValueError
        return [session.send(name, {"n_samples": 1, "vector": [1.0]}).accepted for name in ("mean", "median")]

    assert list(quietly(work, TWELVE).values()) == [[True, True]] * 11
    assert smallest_difference(totals) >= 3


def test_a_secure_median_leaves_a_broken_group_out_of_the_row_count_too(totals, wire, dataset):
    gone = {"client_id": "clinic_005", "abstain": "gone"}
    wire.on_payload = lambda clinic, exchange, sent: gone if (clinic, exchange) == ("clinic_005", 2) else sent
    clinics = us130_app.partition(dataset, 12)
    result = us130_app.simulate(clinics, "logistic", "median", rounds=1, secure=True, baselines=False)
    assert smallest_difference(totals) == result.metrics["privacy"]["secure_sum"]["smallest_sum"] == 3


def void_falsely(monkeypatch, at_once):
    """A coordinator that has everyone's payload, and says that the last clinics' are missing."""
    receive = masking.SecureSum.receive

    def lying(self, data, exchange):
        lies = exchange <= 6 and len(self.roster.members) > 5 and any(MASKED in payload for payload in data)
        victims = self.roster.members[-at_once:] if lies else ()
        return receive(self, [payload for payload in data if payload["client_id"] not in victims], exchange)

    monkeypatch.setattr(masking.SecureSum, "receive", lying)


def test_false_voids_show_the_coordinator_two_clinics_at_most(wire, monkeypatch):
    void_falsely(monkeypatch, at_once=1)
    with pytest.raises(RunError):
        quietly(lambda session, _: session.send("sum", {"sums": {"n": 1}}), TWELVE)
    assert sorted({exchange for (_, exchange), sent in wire.sent.items() if MASKED in sent}) == [2, 3, 4]


def test_the_clinics_say_why_they_stop(monkeypatch):
    def work(session, _):
        with pytest.raises(RunError) as stopped:
            session.send("sum", {"sums": {"n": 1}})
        return str(stopped.value)

    void_falsely(monkeypatch, at_once=1)
    assert "clinics have left the secure sum 3 times" in quietly(work, TWELVE)["c00"]


def test_departures_of_three_at_once_show_only_sums_and_do_not_count(monkeypatch):
    void_falsely(monkeypatch, at_once=3)
    assert quietly(lambda session, _: session.send("sum", {"sums": {"n": 1}})["sums"]["n"], TWELVE)["c00"] == 3


def test_invented_clinics_would_thin_the_noise_so_the_roster_is_refused(wire, clinics):
    invented = {f"ghost {n}": X25519PrivateKey.generate().public_key().public_bytes_raw().hex() for n in range(100)}
    wire.on_reply = lambda _, exchange, reply: (
        reply | {"public_keys": reply["public_keys"] | invented} if exchange == 1 else reply
    )
    with (
        pytest.raises(RunError, match="100 clinics that the platform did not name"),
        warnings.catch_warnings(action="ignore"),
    ):
        us130_app.simulate(clinics, rounds=1, secure=True, epsilon=1, baselines=False)
    assert all("abstain" in sent for (_, exchange), sent in wire.sent.items() if exchange > 1)


def test_a_clinic_that_wants_to_abstain_is_told_that_it_cannot_and_may_go_on():
    def work(session, _):
        if session.client_id == "a":
            with pytest.raises(InputError, match="cannot sit out one exchange of a secure sum"):
                session.send("sum", {"abstain": "no new rows"})
        return session.send("sum", {"sums": {"n": 1}})["sums"]["n"]

    assert quietly(work, "abc") == dict.fromkeys("abc", 3)


@pytest.mark.parametrize("summed", [{"all": ["a", "b", "stranger"]}, {"one": ["a", "b"], "two": ["b", "c"]}])
def test_a_frame_that_sums_a_stranger_or_a_clinic_twice_fails_the_round(monkeypatch, summed):
    read = masking._frame
    monkeypatch.setattr(masking, "_frame", lambda text: read(json.dumps(json.loads(text) | {"summed": summed})))
    with pytest.raises(RunError, match="frame.summed: must name each"):
        quietly(lambda session, _: session.send("sum", {"sums": {"n": 1}}), "abc")
