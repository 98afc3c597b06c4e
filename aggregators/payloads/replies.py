"""The last check of a result, and its conversion to what the SDK can send."""

import json
import math
from dataclasses import asdict, is_dataclass
from typing import Any

import numpy as np
from pydantic import BaseModel

from aggregators.errors import AggregationError, printable
from aggregators.kernels.devices import Array
from aggregators.payloads.codec import Tensor, Unencoded, encode, is_array, value_range
from aggregators.payloads.packing import is_numbers_by_name, unpack

_PLAIN_TYPES = {str, int, float, bool, type(None)}


def is_small(values: Array, bound: float = math.inf) -> bool:
    """True if all values are surely finite in float32, and within `bound`. False says nothing.

    No value exceeds the root of the sum of squares. That takes one pass, where a minimum and a maximum take two.
    """
    return bool(np.vdot(values, values) < min(bound / 2, 1e19) ** 2)


def require_real(values: Any, what: str) -> None:
    """numpy would drop a mask or an imaginary part in silence, and go on with numbers that nobody meant."""
    if np.ma.is_masked(values):
        raise AggregationError(f"{what} has masked values; give each a number, as with .filled(0)")
    if isinstance(values, complex) or "complex" in str(getattr(values, "dtype", "")):
        raise AggregationError(f"{what} is complex; look for the root or the power of a negative number, or take .real")


def require_finite(value: Any, what: str) -> None:
    """Raise unless every number in a result or a state is finite."""
    if isinstance(value, Tensor) and value.is_finite:
        return
    if type(value) is np.ndarray and value.dtype.kind in "biu":
        return
    if isinstance(value, dict) and is_numbers_by_name(value):
        return
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            require_finite(item, what)
        return
    if is_dataclass(value) and not isinstance(value, Tensor):
        require_finite(vars(value), what)
        return
    if not isinstance(value, Tensor) and type(value) not in _PLAIN_TYPES:
        require_real(value, f"the {what}")
    if isinstance(value, Tensor):
        finite = (value.dtype in ("float32", "float64") and is_small(value.values)) or value.within(
            *value_range(value.dtype)
        )
    elif is_array(value):
        finite = 0 in value.shape or (math.isfinite(value.min()) and math.isfinite(value.max()))
    else:
        finite = not isinstance(value, float | np.floating) or math.isfinite(value)
    if not finite:
        raise AggregationError(f"the {what} is not finite; look for a division by 0, or lower the learning rate")


def cut_off(values: Array, bound: float) -> bool:
    """Clip the values to +-`bound` in place, and return whether any was beyond it. NaN and infinity stay.

    Clients hold a reply to the same limit as a payload. A step from payloads just within the limit can end
    beyond it, and every client would then refuse the reply.
    """
    if is_small(values, bound) or not np.isfinite(values).all():
        return False
    # The nearest float32 or bfloat16 may lie above the bound, so narrower numbers stop just short of it.
    largest = bound if values.dtype == np.float64 else bound * (1 - 2**-7)
    beyond = bool(np.abs(values).max() > largest)
    np.clip(values, -largest, largest, out=values)
    return beyond


def sendable(value: Any, where: str) -> Any:
    """A message in the types that the SDK can send. Any other would hang the run, so it is an error here."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, (str, int, Unencoded)) or value is None or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, dict):
        if is_numbers_by_name(value):
            return dict(value)
        return {_sendable_key(key, where): sendable(item, f"{where}[{key!r}]") for key, item in value.items()}
    if isinstance(value, list | tuple):
        if set(map(type, value)) == {float} and math.isfinite(sum(value)):
            return value
        return [sendable(item, where) for item in value]
    if isinstance(value, BaseModel):
        return sendable(value.model_dump(), where)
    if is_dataclass(value) and not isinstance(value, type):
        return sendable(asdict(value), where)
    if is_array(value):
        array = value if isinstance(value, np.ndarray) else unpack(value)
        if array.dtype.kind not in "biuf":
            return sendable(array.tolist(), where)
        if np.isfinite(array).all():
            return array
    found = "NaN or infinity" if isinstance(value, float) or is_array(value) else f"a {type(value).__name__}"
    raise AggregationError(
        f"{printable(where)} holds {found}, which cannot be sent as JSON; use finite numbers, arrays and text"
    )


def _sendable_key(key: Any, where: str) -> Any:
    if isinstance(key, tuple):
        raise AggregationError(f"{printable(where)} has a tuple as a key, which cannot be sent as JSON; use text")
    # JSON turns every key into text, but what the coordinator sends to its own clinic is not turned into JSON.
    # That clinic would then have the key 0 where all others have "0".
    key = sendable(key, where)
    return key if isinstance(key, str) else json.dumps(key)


def plain(value: Any) -> Any:
    """A fresh structure of JSON values. A `Tensor` takes its own form; a bare array becomes lists."""
    if type(value) in _PLAIN_TYPES:
        return value
    if isinstance(value, Tensor):
        return encode(value)
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
