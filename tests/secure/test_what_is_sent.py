"""Everything that reaches the coordinator of a simulated secure run."""

import hashlib
import hmac
import json

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from hypothesis import given
from hypothesis import strategies as st
from readable import readable, words

import us130_app
from aggregators.coordinator.coordinator import Coordinator
from aggregators.kernels import ring
from clients.privacy import masking
from clients.privacy.masking import Masking
from us130_app import run_local, simulate


@pytest.fixture
def received(monkeypatch):
    exchanges, aggregate = [], Coordinator.aggregate

    def listening(self, name, data, *more):
        exchanges.append(data)
        return aggregate(self, name, data, *more)

    monkeypatch.setattr(Coordinator, "aggregate", listening)
    return exchanges


@pytest.fixture(scope="module")
def three(dataset):
    return us130_app.partition(dataset, 3, "size-skew")


def counts(federation):
    return [len(cohort) for cohort in federation.clinics.values()]


@pytest.mark.parametrize(
    ("model", "aggregator"), [("logistic-exact", None), ("boosting", None), ("logistic", "scaffold")]
)
def test_no_clinics_statistic_or_count_arrives_and_no_mask_repeats(received, three, model, aggregator):
    simulate(three, model, aggregator, rounds=3, baselines=False, secure=True)
    assert sum(masking.MASKED in payloads[0] for payloads in received) >= 5
    assert readable(received, counts(three)) == set()


def test_the_same_look_finds_what_is_there_to_find(received, three, monkeypatch):
    def found(**settings):
        received.clear()
        simulate(three, "boosting", rounds=2, baselines=False, **settings)
        return readable(received, counts(three))

    assert found() == {"a count", "the clinics differ in what is not masked"}
    mask = masking._mask
    monkeypatch.setattr(masking, "_mask", lambda key, context: mask(key, "always the same"))
    assert found(secure=True) == {"a mask that repeats"}
    monkeypatch.setattr(masking, "_mask", lambda key, context: lambda count: np.zeros(count, np.uint64))
    assert "a sum of only some clinics" in found(secure=True)


def test_equal_payloads_get_new_masks_in_each_exchange_aggregator_redo_and_run(received):
    def work(session, leaves):
        for name in ("sum", "sum", "other"):
            session.send(name, {"sums": {"zeros": np.zeros(50, int)}})
            if leaves:
                return

    for _ in range(2):
        run_local(work, [False, False, False, True], {"other": masking.create("sum")}, secure=True)
    assert sum(masking.MASKED in payload for payloads in received for payload in payloads) == 2 * (4 + 3 * 3)
    assert readable(received, []) == set()


def test_the_masks_are_those_that_the_docs_describe():
    """Worked out again with the standard library's HMAC, for the lowest id, which adds both of its masks."""
    clinics, plan = {name: Masking(name, 1, {}) for name in "abc"}, {"secure_against": "1"}
    keys = {name: clinic.greeting({"plan": {}})["public_key"] for name, clinic in clinics.items()}
    clinics["a"].enrol(keys, plan, keys)
    sent = clinics["a"].masked("sum", {"sums": {"x": np.array([7, -1])}}, 1, exchange=2)
    session = hashlib.sha256(json.dumps([keys, plan], sort_keys=True).encode())
    context = hashlib.sha256(json.dumps([session.hexdigest(), 2, list("abc"), sent["frame"]]).encode()).hexdigest()
    left = words(sent).copy()
    for other in "bc":
        secret = clinics[other]._private_key.exchange(masking.public_key(keys["a"]))
        extracted = hmac.digest(session.digest(), secret, "sha256")
        pair_key = hmac.digest(extracted, json.dumps(["a", other]).encode() + b"\1", "sha256")
        cipher = Cipher(algorithms.AES(hmac.digest(pair_key, context.encode(), "sha256")), modes.CTR(bytes(16)))
        left -= np.frombuffer(cipher.encryptor().update(bytes(24)), "<u8")
    assert left.view(np.int64)[:2].tolist() == [7, -1]
    with pytest.raises(RuntimeError, match="never used twice"):
        clinics["a"].masked("sum", {"sums": {"x": np.array([8, -1])}}, 1, exchange=2)


@given(st.sampled_from([3, 4, 130, 10_000]), st.sampled_from(["whole", "single", "double"]), st.sampled_from([1, -1]))
def test_the_largest_numbers_that_clinics_may_send_cannot_overflow(clinics, precision, sign):
    largest = ring.largest(precision, clinics)
    values = sign * np.array([largest * (1 - 1e-12), 2.0**-21])
    values = values.astype(np.int64) if precision == "whole" else values
    one = ring.to_words(values, precision, clinics)
    total = np.append(one, np.uint64(ring.check_word(one))) * np.uint64(clinics)
    assert ring.is_intact(total)
    np.testing.assert_allclose(ring.from_words(total[:-1], precision, clinics), values * clinics, rtol=1e-14)
    with pytest.raises(OverflowError):
        ring.to_words(values * 2, precision, clinics)


def test_the_clinics_share_a_fingerprint_that_no_other_run_has():
    runs = [run_local(lambda session, _: session.fingerprint, [1, 2, 3], secure=s) for s in (True, True, False)]
    (first,), (second,), (plain,) = (set(results.values()) for results in runs)
    assert (len(first), first != second, plain) == (64, True, None)
