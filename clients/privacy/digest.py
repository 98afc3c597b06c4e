"""The digest of a reply, by which the clinics of a secure sum find out whether all were given the same."""

import hashlib
import json
import secrets
from collections.abc import Mapping
from typing import Any

import numpy as np

#: Characters. A longer text is hashed a piece of this length at a time.
_LONG = 1 << 18


def reply_digest(reply: Any) -> str:
    """The SHA-256 of its JSON: the same for the coordinator's own copy as for one that has crossed the wire.

    Writing a large model's base64 as JSON takes several times as long as hashing it, and changes none of it.
    So such a text is left out of the JSON, and hashed where its mark stands.
    """
    mark, long_texts = secrets.token_hex(16), []

    def canonical(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key if isinstance(key, str) else json.dumps(key): canonical(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [canonical(item) for item in value]
        if isinstance(value, np.ndarray):
            return hashlib.sha256(np.add(value, 0.0, dtype="<f8").tobytes()).hexdigest()
        # A bare quote or backslash could make one reply's text pass for another's structure.
        if isinstance(value, str) and len(value) > _LONG and value.isascii() and not any(c in value for c in '"\\'):
            long_texts.append(value)
            return f"{mark}{len(long_texts) - 1}{mark}"
        return value + 0.0 if isinstance(value, int | float) else value  # the wire may turn 150.0 into 150

    hashed = hashlib.sha256()
    for place, part in enumerate(json.dumps(canonical(reply), sort_keys=True).split(mark)):
        text = long_texts[int(part)] if place % 2 else part
        for start in range(0, len(text), _LONG):
            hashed.update(text[start : start + _LONG].encode())
    return hashed.hexdigest()
