"""Hypothesis strategies for what a broken or hostile client may send."""

import copy
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from hypothesis import strategies as st

from aggregators.payloads.codec import is_packed
from aggregators.payloads.packing import pack, unpack

Path = tuple[Any, ...]

#: Values that have spoiled rounds in other frameworks, plainest first.
NASTY: list[Any] = [
    math.nan, math.inf, 1e308, -1, 0, None, "", "1", True, [], {}, 0.5, 1e12, -1e12, 1e-320, 2**63, 10**400,
    10**9, [[]], [1.0], [math.nan], [[1.0], [1.0, 2.0]], "\ud800", "x" * 5000, "__flnet_type__", "<b>=1+1\x1b[2J",
]  # fmt: skip
_FIELDS = ["client_id", "round", "n_samples", "options", "abstain", "base_state", "vector", "delta", "extra"]
_OPTIONS = [
    "device",
    "max_magnitude",
    "max_clients",
    "min_clients",
    "on_invalid",
    "rule",
    "trim",
    "f",
    "lr",
    "layout",
]

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | st.sampled_from(NASTY),
    lambda inner: (
        st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(_FIELDS) | st.text(max_size=5), inner, max_size=4)
    ),
    max_leaves=8,
)


def paths(value: Any, prefix: Path = ()) -> Iterator[Path]:
    """Every place in a payload; of a long list, only its ends."""
    keys: list[Any] = []
    if isinstance(value, dict):
        keys = list(value)
    elif isinstance(value, list) and value:
        keys = sorted({0, len(value) - 1})
    for key in keys:
        yield (*prefix, key)
        yield from paths(value[key], (*prefix, key))


def replaced(payload: Any, path: Path, value: Any = ...) -> Any:
    """A copy with another value at `path`; with none, without that field."""
    result = holder = copy.deepcopy(payload)
    for key in path[:-1]:
        holder = holder[key]
    if value is ...:
        del holder[path[-1]]
    else:
        holder[path[-1]] = copy.deepcopy(value)
    return result


def _value_at(payload: Any, path: Path) -> Any:
    for key in path:
        payload = payload[key]
    return payload


def with_nan(payload: Any, path: Path) -> Iterator[Any]:
    """Copies with a NaN in place of the value at `path`, and, if that is an array of floats, inside it."""
    yield replaced(payload, path, math.nan)
    value = _value_at(payload, path)
    array = unpack(value) if is_packed(value) else value
    if isinstance(array, np.ndarray) and array.dtype.kind == "f" and array.size:
        array = array.copy()
        array.flat[0] = math.nan
        yield replaced(payload, path, pack(array) if is_packed(value) else array)


def halved(value: Any) -> Any:
    """A copy with every float halved."""
    if isinstance(value, dict):
        return {key: halved(item) for key, item in value.items()}
    if isinstance(value, list):
        return [halved(item) for item in value]
    return value / 2 if isinstance(value, float | np.ndarray) and np.asarray(value).dtype.kind == "f" else value


def _near(value: Any) -> list[Any]:
    """Changes that keep the type, and so get past the first checks."""
    if isinstance(value, list):
        return [value[:-1], value + value[-1:], [value], value[::-1]]
    if isinstance(value, dict):
        return [value | {"extra": item} for item in list(value.values())[:1]] + [list(value.values())]
    if isinstance(value, str):
        return [value[:-1], value + "A", value[::-1], "/" * len(value), "float16", "int64"]
    return (
        [-value, value + 1, value * 1000, value / 1000, float(value), [value]]
        if isinstance(value, int | float)
        else [0]
    )


@st.composite
def mutated(draw: st.DrawFn, payload: dict[str, Any]) -> Any:
    """The payload with one field changed, removed or added."""
    path = draw(st.sampled_from(list(paths(payload))))
    current = _value_at(payload, path)
    how = draw(st.sampled_from(["nasty", "near", "any", "remove", "add", "option"]))
    if how == "add":
        return replaced(payload, (draw(st.sampled_from(_FIELDS)),), draw(json_values))
    if how == "option":
        return payload | {
            "options": {
                draw(st.sampled_from(_OPTIONS)): draw(st.sampled_from(["cuda", "fail", "median", 99]) | json_values)
            }
        }
    values = {
        "nasty": st.sampled_from(NASTY),
        "near": st.sampled_from(_near(current)),
        "any": json_values,
        "remove": st.just(...),
    }
    return replaced(payload, path, draw(values[how]))
