"""One block of memory for all the large packed tensors of a round.

Decoding base64 is quick. What takes the time is fresh memory for the result, which the system hands over a page at
a time. So large tensors are decoded a piece at a time and copied into one block, and the next round takes the same
block again. The first round gains too where numpy gets huge pages for it, as on most Linux systems.
"""

import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import pybase64

from aggregators.kernels.devices import Array
from aggregators.payloads.limits import Limits

#: A smaller round gets recycled memory anyway, and is over before a thread has started.
MIN_ROUND_BYTES = 16 << 20
MIN_TENSOR_BYTES = 32 << 10
#: A piece stays in the processor's cache, and the next reuses its memory. Three bytes are four characters.
_PIECE_BYTES = 3 << 17
#: Every tensor starts at a multiple of this, which suits all types and vector instructions.
_ALIGNMENT = 64
#: The last block that nothing reads any more. A deque's operations are atomic, so no two rounds can take it.
_spare: deque[Array] = deque(maxlen=1)


def _room_for(length: int) -> int:
    return length + -length % _ALIGNMENT


def from_base64(text: str, length: int) -> bytes:
    """Raises `ValueError` unless the text is the base64 of exactly `length` bytes."""
    raw = pybase64.b64decode(text, validate=True)
    if len(raw) != length:
        raise ValueError("is base64 of another length")
    return raw


class Arena:
    """One payload's part of the block."""

    def __init__(self, memory: Array) -> None:
        self._free = memory

    def decode(self, text: str, length: int) -> Array | bytes:
        """As `from_base64`, for text that has the right number of characters."""
        if not MIN_TENSOR_BYTES <= length <= len(self._free):
            return from_base64(text, length)
        target, self._free = self._free[:length], self._free[_room_for(length) :]
        for start in range(0, length, _PIECE_BYTES):
            piece = target[start : start + _PIECE_BYTES]
            raw = from_base64(text[start // 3 * 4 : (start + _PIECE_BYTES) // 3 * 4], len(piece))
            piece[:] = np.frombuffer(raw, np.uint8)
        target.flags.writeable = False
        return target


def _bytes_wanted(payload: Any, limits: Limits) -> int:
    """For the large packed tensors that are a field, or lie directly in one.

    The payload is not validated yet. So this goes by the text that has arrived, never by a declared shape, and
    stops at the limits. A tensor that it misses is decoded all the same, into memory of its own.
    """
    if not isinstance(payload, dict):
        return 0
    candidates: list[Any] = []
    for value in islice(payload.values(), 64):
        candidates.append(value)
        if isinstance(value, dict):
            candidates += islice(value.values(), limits.max_tensors)
        elif isinstance(value, list | tuple) and value and isinstance(value[0], dict):
            candidates += value[: limits.max_tensors]
    texts = [one.get("data") for one in candidates if type(one) is dict]
    lengths = [len(text) // 4 * 3 for text in texts if isinstance(text, str)]
    return min(sum(_room_for(n) for n in lengths if n >= MIN_TENSOR_BYTES), _room_for(8 * limits.max_elements))


def _borrow(size: int) -> Array:
    """A block of at least this size. It becomes the spare one when the last array that looks into it is gone."""
    memory = np.empty(0, np.uint8)
    with suppress(IndexError):
        memory = _spare.pop()
    if not size <= len(memory) <= 2 * size:
        memory = np.empty(size, np.uint8)
    # A view of a view keeps only the first array alive, but a memoryview ends that chain. So every view keeps `block`.
    block = np.frombuffer(memory.data, np.uint8)
    weakref.finalize(block, _spare.append, memory)
    return block


def arenas_for(payloads: Sequence[Any], limits: Limits) -> list[Arena] | None:
    """One for each payload, or None if the round has too little packed data to gain from them."""
    sizes = [_bytes_wanted(payload, limits) for payload in payloads]
    if sum(sizes) < MIN_ROUND_BYTES:
        _spare.clear()  # a run's last rounds are small, so a finished run leaves no block behind
        return None
    block = _borrow(sum(sizes) + _ALIGNMENT)
    start = -block.ctypes.data % _ALIGNMENT
    return [Arena(part) for part in np.split(block[start:], np.cumsum(sizes))[:-1]]
