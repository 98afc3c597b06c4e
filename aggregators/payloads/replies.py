"""The last check of a result, and its conversion to what the SDK can send."""

import math
from dataclasses import is_dataclass
from typing import Any

import numpy as np

from aggregators.errors import AggregationError
from aggregators.payloads.codec import Tensor, encode, is_array, value_range


def _is_small(tensor: Tensor) -> bool:
    """A quick proof of finiteness: one dot product, where the exact check takes two passes."""
    return tensor.dtype in ("float32", "float64") and bool(np.vdot(tensor.values, tensor.values) < 1e38)


def require_finite(value: Any, what: str) -> None:
    """Raise unless every number in a result or a state is finite."""
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            require_finite(item, what)
        return
    if is_dataclass(value) and not isinstance(value, Tensor):
        require_finite(vars(value), what)
        return
    if isinstance(value, Tensor):
        finite = _is_small(value) or value.within(*value_range(value.dtype))
    elif is_array(value):
        finite = 0 in value.shape or (math.isfinite(value.min()) and math.isfinite(value.max()))
    else:
        finite = not isinstance(value, float | np.floating) or math.isfinite(value)
    if not finite:
        raise AggregationError(f"the {what} is not finite; check the rule, or lower the learning rate")


def plain(value: Any) -> Any:
    """A fresh structure of JSON values. A `Tensor` takes its own form; a bare array becomes lists."""
    if isinstance(value, Tensor):
        return encode(value)
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
