"""`pack` and `unpack`: tensors, or whole messages that hold them, to their compact form and back."""

import copy
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from aggregators.errors import PayloadError, printable
from aggregators.payloads.codec import Decoder, Tensor, encode, is_array, is_packed, is_series, series_as_dict
from aggregators.payloads.limits import Limits

#: A dict with one of these is a whole payload or reply, and not a model's tensors by name.
_PLAIN_FIELDS = ("n_samples", "client_id", "round", "abstain", "status", "oui", "loss")
_NESTED_FIELDS = (
    "options", "report", "coef", "state_dict", "parameters", "delta", "gradient", "control_delta", "base_state", "sums",
)  # fmt: skip
#: These hold settings and text, and no tensors.
_LEFT_ALONE = ("options", "report", "receipt")
_MAX_DEPTH = 16

Convert = Callable[[Tensor], Any]


def _is_dict(value: Any) -> bool:
    return isinstance(value, Mapping) and not is_packed(value)


def is_numbers_by_name(fields: Mapping[Any, Any]) -> bool:
    """Whether the keys are all text and the values all finite floats, as a model's named coefficients are.

    This one look is far quicker than a visit to each entry, so callers skip their own walk if it holds.
    """
    values = fields.values()
    return set(map(type, values)) == {float} and set(map(type, fields)) == {str} and math.isfinite(sum(values))


def _is_tensor(value: Any) -> bool:
    return is_array(value) or is_packed(value) or is_series(value)


def _is_message(fields: Mapping[Any, Any]) -> bool:
    def is_nested(value: Any) -> bool:
        return _is_dict(value) or (isinstance(value, list | tuple) and any(map(_is_tensor, value[:1])))

    has_plain_field = any(np.isscalar(fields.get(name)) for name in _PLAIN_FIELDS)
    return has_plain_field or is_series(fields.get("coef")) or any(is_nested(fields.get(n)) for n in _NESTED_FIELDS)


class _Converter:
    def __init__(self, convert: Convert, keeps: Callable[[Any], bool] = lambda tensor: False) -> None:
        """`keeps` says which tensors of a message are left as they are."""
        self._convert, self._keeps = convert, keeps
        # A reply may join many payloads, as a forest does, so it may hold more tensors than one payload may.
        self._decoder = Decoder(Limits(max_tensors=10_000_000))

    def __call__(self, value: Any) -> Any:
        if not _is_dict(value):
            return self.tensor("tensor", value)
        if _is_message(value):
            return self.message(value)
        return {name: self.tensor(name, item) for name, item in value.items()}

    def message(self, fields: Mapping[Any, Any]) -> dict[Any, Any]:
        return {
            name: copy.deepcopy(item) if name in _LEFT_ALONE else self.field(name, item, 0)
            for name, item in fields.items()
        }

    def tensor(self, name: Any, value: Any) -> Any:
        try:
            return self._convert(self._decoder.tensor(value, name))
        except ValueError as error:
            raise PayloadError(f"{printable(name)}: {error}") from None

    def field(self, name: Any, value: Any, depth: int) -> Any:
        """Tensors are converted wherever they lie. Single numbers and text stay as they are."""
        if depth > _MAX_DEPTH:
            raise PayloadError(f"{printable(name)}: is nested more than {_MAX_DEPTH} deep; flatten it")
        if name == "coef" and is_series(value):
            value = series_as_dict(value)
        if _is_tensor(value):
            return value if self._keeps(value) else self.tensor(name, value)
        if _is_dict(value):
            if is_numbers_by_name(value) and depth < _MAX_DEPTH:
                return dict(value)
            return {key: self.field(key, item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            kinds = _kinds_in(value)
            if kinds and kinds <= {float, int} and not self._keeps(value):
                # Lists are read as float64, but indices and counts should come back as integers.
                converted = self.tensor(name, value)
                is_whole = kinds == {int} and isinstance(converted, np.ndarray)
                return converted.astype(np.int64) if is_whole else converted
            return [self.field(name, item, depth + 1) for item in value]
        return value.item() if isinstance(value, np.generic) else value


def _kinds_in(rows: Any) -> set[type]:
    """The types in the first innermost list."""
    for _ in range(_MAX_DEPTH):
        if rows and isinstance(rows[0], list | tuple):
            rows = rows[0]
    return set(map(type, rows))


def _packed(tensor: Tensor, for_the_wire: bool = True) -> Any:
    return encode(Tensor(tensor.values, tensor.dtype, "packed"), for_the_wire)


def _array(tensor: Tensor) -> Any:
    return np.array(tensor.values)


def pack(tensors: Any) -> Any:
    """Put tensors in a compact form that the SDK sends quickly, and that keeps their types and shapes.

    Args:
        tensors: An array or torch tensor, a dict of them by name, or a whole payload. In a payload,
            single numbers and text stay as they are.

    >>> pack(np.float32([1, -2]))
    {'__packed__': 1, 'dtype': 'float32', 'shape': [2], 'data': 'AACAPwAAAMA='}
    >>> pack({"n_samples": 10, "vector": np.ones(2)})["n_samples"]
    10
    """
    return _Converter(_packed, keeps=is_packed)(tensors)


def as_if_packed(payload: Any) -> Any:
    """For a payload that is masked before it leaves. It reads as a packed one does, but shares its large tensors."""
    return _Converter(partial(_packed, for_the_wire=False), keeps=is_packed)(payload)


def unpack(packed: Any) -> Any:
    """Undo `pack`, giving fresh numpy arrays. Lists and arrays are read too.

    Args:
        packed: A tensor, a dict of them by name, or a whole payload or reply.

    >>> unpack({"status": "ok", "vector": pack(np.ones(2))})
    {'status': 'ok', 'vector': array([1., 1.])}
    """
    return _Converter(_array)(packed)


def unpacked_tensors(payload: Any) -> Any:
    """A payload with arrays in place of its packed tensors, and everything else as it was sent."""
    return (
        _Converter(_array, keeps=lambda tensor: not is_packed(tensor)).message(payload)
        if _is_dict(payload)
        else payload
    )
