"""Comparing validated payloads by content, reading no more of them than it takes."""

from collections.abc import Iterator
from itertools import islice, zip_longest
from typing import Any

import numpy as np
from pydantic import BaseModel

from aggregators.payloads.codec import Tensor


def _pieces(value: Any, forms: bool, without: str | None = None) -> Iterator[bytes]:
    """The value as a stream of bytes. It is made piece by piece, so a comparison stops at the first difference."""
    if type(value) in (str, int, float):
        yield repr(value).encode()
    elif isinstance(value, dict):
        yield b"dict %d" % len(value)
        for name in sorted(value):
            yield repr(name).encode()
            yield from _pieces(value[name], forms)
    elif isinstance(value, list | tuple):
        yield b"list %d" % len(value)
        for item in value:
            yield from _pieces(item, forms)
    elif isinstance(value, Tensor):
        yield from _pieces(value.values, forms)
        yield (value.dtype + value.form if forms else value.dtype).encode()
    elif isinstance(value, np.ndarray):
        yield f"array {value.shape}".encode()
        flat = value.reshape(-1)
        start, step = 0, 16  # two models nearly always differ in their first numbers
        while start < flat.size:
            yield flat[start : start + step].tobytes()
            start, step = start + step, min(step * 16, 1 << 18)
    elif isinstance(value, BaseModel):
        for name, item in vars(value).items():
            if item is not None and name in value.model_fields and name != without:
                yield name.encode()
                yield from _pieces(item, forms)
    else:
        yield repr(value).encode()


def beginning(payload: BaseModel, forms: bool = False, without: str | None = None) -> list[bytes]:
    """A sort key that agrees with `compare` wherever two keys differ. An id or a row count nearly always does."""
    return list(islice(_pieces(payload, forms, without), 4))


def compare(first: BaseModel, second: BaseModel, forms: bool = False, without: str | None = None) -> int:
    """-1, 0 or 1, for sorting payloads. The order means nothing, but only equal content gives 0.

    Args:
        first, second: Validated payloads.
        forms: Also tell apart equal tensors that travel in different forms, such as a list and an array.
        without: A field to ignore.
    """
    for mine, theirs in zip_longest(_pieces(first, forms, without), _pieces(second, forms, without), fillvalue=b""):
        if mine != theirs:
            return -1 if mine < theirs else 1
    return 0
