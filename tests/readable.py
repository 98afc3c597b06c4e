"""A curious coordinator's look at everything that a secure run has sent it."""

import base64
import json
from itertools import combinations

import numpy as np

from aggregators.payloads.masked import MASKED

#: These differ among the clinics, and none comes from their rows.
PERSONAL = {"client_id", "nonce", "public_key", "coordinator", MASKED}


def words(payload):
    return np.frombuffer(base64.b64decode(payload[MASKED]), "<u8")


def looks_random(values):
    """Unmasked counts and statistics are small. A random word is below 2**24 once in 2**39, below 2**56 once in 128."""
    sizes = np.abs(values.view(np.int64).astype(float))
    return not (sizes < 2**24).any() and (sizes < 2**56).sum() <= 8 + len(sizes) / 32


def readable(exchanges, counts, complete=True):
    """What can be read of any one clinic, in words. `exchanges` has each exchange's payloads.

    `counts` are the clinics' true counts. Without `complete`, each exchange lacks the coordinator's own payload.
    """
    found, earlier = set(), {}
    for payloads in exchanges:
        sent = [payload for payload in payloads if "abstain" not in payload]
        clear = {json.dumps({k: v for k, v in one.items() if k not in PERSONAL}, sort_keys=True) for one in sent}
        if len(clear) > 1:
            found.add("the clinics differ in what is not masked")
        for payload in payloads:
            numbers = []
            text = json.dumps(payload | {"frame": json.loads(payload.get("frame", "0"))})
            json.loads(text, parse_int=lambda digits, numbers=numbers: numbers.append(int(digits)))
            if set(numbers) & set(counts):
                found.add("a count")
        masked = {payload["client_id"]: words(payload) for payload in sent if MASKED in payload}
        for size in range(1, len(masked) + (not complete)):
            if not all(looks_random(sum(some[1:], some[0])) for some in combinations(masked.values(), size)):
                found.add("a sum of only some clinics")
        # A mask is a stream, so one that was used twice would cancel where the two payloads overlap.
        for clinic, now in masked.items():
            for before in earlier.setdefault(clinic, []):
                if not looks_random(now[: len(before)] - before[: len(now)]):
                    found.add("a mask that repeats")
            earlier[clinic].append(now)
    return found
