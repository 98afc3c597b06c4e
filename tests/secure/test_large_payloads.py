"""A large payload is masked, added up and hashed a block at a time. The wire must not show where blocks end."""

import base64
import hashlib
import hmac
import json

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from aggregators import pack
from aggregators.errors import PayloadError
from aggregators.kernels.ring import BLOCK
from aggregators.payloads.masked import MASKED, plus_words
from aggregators.payloads.packing import as_if_packed
from clients import InputError
from clients.privacy.digest import reply_digest
from clients.privacy.masking import Masking
from us130_app import run_local

VECTOR = np.random.default_rng(0).normal(size=2 * BLOCK + 1000).astype(np.float32)


def first_of_three():
    clinics = {name: Masking(name, 1, {}) for name in "abc"}
    keys = {name: clinic.greeting({"plan": {}})["public_key"] for name, clinic in clinics.items()}
    clinics["a"].enrol(keys, {"secure_against": "1"}, keys)
    return clinics["a"]


def split_mix(place):
    mixed = place * 0x9E3779B97F4A7C15 % 2**64
    mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB % 2**64
    return mixed ^ mixed >> 31 | 1


def test_the_words_are_those_of_one_pass_over_the_packed_payload():
    clinic, payload = first_of_three(), {"n_samples": 7, "state_dict": {"w": VECTOR.reshape(2, -1).T}}
    sent = clinic.masked("mean", as_if_packed(payload), 1, exchange=2)
    assert sent["frame"] == clinic.masked("mean", pack(payload), 1, exchange=3)["frame"]
    words = np.frombuffer(base64.b64decode(sent[MASKED]), "<u8").copy()
    for key in clinic._pair_keys.values():
        cipher = Cipher(algorithms.AES(hmac.digest(key, sent["context"].encode(), "sha256")), modes.CTR(bytes(16)))
        words -= np.frombuffer(cipher.encryptor().update(bytes(words.nbytes)), "<u8")
    expected = [7, *(round(7 * value * 2**32) for value in payload["state_dict"]["w"].ravel().tolist()), 7]
    assert words.view(np.int64)[:-1].tolist() == expected
    assert int(words[-1]) == sum(split_mix(place) * word for place, word in enumerate(expected, 1)) % 2**64


def test_a_value_that_only_the_rows_make_too_large_is_refused_in_the_last_block():
    payload = {"n_samples": 10**6, "vector": np.append(VECTOR, np.float32(400))}
    with pytest.raises(InputError, match="the most that a secure sum of 3 clinics takes"):
        first_of_three().masked("mean", as_if_packed(payload), 1, exchange=2)


@pytest.mark.parametrize("count", [BLOCK, 2 * BLOCK + 1, 2 * BLOCK + 2])
def test_words_are_added_across_blocks_and_a_flaw_in_any_is_found(count):
    words = np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64)
    text = base64.b64encode(words).decode()
    assert (plus_words(plus_words(None, text, count), text, count) == words + words).all()
    for place, flaw in ((BLOCK * 32 // 3 - 1, "="), (len(text) - 5, "é")):
        with pytest.raises(PayloadError, match=f"base64 of {count} words"):
            plus_words(None, text[:place] + flaw + text[place + 1 :], count)


@pytest.mark.parametrize("end", ["", '"', "\\", "é"])
def test_the_digest_is_that_of_the_replys_json(end):
    reply = {"z": "A" * 300_000 + end, "a": ["B" * 600_001, 2.0], "m": "short"}
    assert reply_digest(reply) == hashlib.sha256(json.dumps(reply, sort_keys=True).encode()).hexdigest()


def test_a_secure_mean_of_a_large_model_leaves_the_clinics_arrays_and_a_watchers_payloads_whole():
    def work(session, rows):
        mine = VECTOR * rows
        reply = session.send("fedavg", {"n_samples": rows, "state_dict": {"w": mine, "tiny": np.float16([rows])}})
        assert (mine == VECTOR * rows).all()
        return reply["state_dict"]

    seen = []
    for mean in run_local(work, [1, 2, 5], secure=True, on_payloads=seen.append).values():
        np.testing.assert_allclose(mean["w"], VECTOR * 30 / 8, rtol=1e-6, atol=1e-9)
        assert (mean["w"].dtype, mean["tiny"].dtype, mean["tiny"][0]) == (np.float32, np.float16, 3.75)
    assert [len(payload[MASKED]) > 8 * len(VECTOR) for payload in seen[1]] == [True] * 3
