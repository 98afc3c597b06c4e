"""Tensors in every form that a client may send, and back."""

import math
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import Any, Literal, TypeVar

import numpy as np
import pybase64

from aggregators.kernels.devices import Array
from aggregators.payloads.arena import Arena, from_base64
from aggregators.payloads.fields import whole
from aggregators.payloads.limits import Limits

T = TypeVar("T")
Form = Literal["list", "array", "packed"]
_FORMS: list[Form] = ["list", "array", "packed"]

#: Marks a packed tensor; its value is the version of the format.
PACKED = "__packed__"
_RESERVED_NAMES = (PACKED, "__flnet_type__")
#: The names that pandas gives to the result of `value_counts`.
_VALUE_COUNTS = ("count", "proportion")
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_WIRE_TYPES = {
    name: np.dtype("uint16" if name == "bfloat16" else name).newbyteorder("<")
    for name in ["float16", "bfloat16", "float32", "float64", "bool", *_INTEGERS]
}
_KINDS = {name: "float" if "float" in name else "integer" if "int" in name else name for name in _WIRE_TYPES}
_NAMES = {
    ordered: name
    for name, dtype in _WIRE_TYPES.items()
    for ordered in (dtype, dtype.newbyteorder())
    if name != "bfloat16"
}
_FLOAT_NAMES = {dtype: name for dtype, name in _NAMES.items() if _KINDS[name] == "float"}


@lru_cache(4096)
def _describe(dtype: str, shape: tuple[int, ...]) -> str:
    # The SDK sends an array as lists, which turns shape (0, 3) into (0,). The coordinator's own payload is
    # not sent and keeps its shape. The two must still agree, so all empty shapes are described alike.
    return f"{_KINDS[dtype]} of shape {(0,) if 0 in shape else shape}"


@dataclass(slots=True, eq=False)
class Tensor:
    """Numbers, with the type and form in which they travel. `values` may be the caller's, so never change it."""

    values: Array
    dtype: str
    form: Form
    #: Whether the values are already known to be finite in its type, so that no check need read them again.
    is_finite: bool = False

    @property
    def kind(self) -> str:
        return _KINDS[self.dtype]

    @property
    def layout(self) -> str:
        return _describe(self.dtype, self.values.shape)

    def within(self, low: float, high: float) -> bool:
        """Whether every value lies in the range; NaN does not."""
        values = self.values
        return values.size == 0 or (low <= values.min().item() and values.max().item() <= high)


class Unencoded:
    """A packed tensor's bytes in the place of their base64, in a payload that is read without crossing the wire."""

    #: Smaller tensors gain too little.
    FEWEST_BYTES = 256 << 10

    def __init__(self, flat: Array) -> None:
        self.raw = flat.data.toreadonly()


def commonest(values: Iterable[T], tie_break: Callable[[T], Any]) -> T:
    found = list(values)
    distinct = set(found)
    return found[0] if len(distinct) == 1 else max(distinct, key=lambda v: (found.count(v), tie_break(v)))


def commonest_form(tensors: Iterable[Tensor]) -> Form:
    return commonest((tensor.form for tensor in tensors), _FORMS.index)


def value_range(dtype: str) -> tuple[float, float]:
    if "float" in dtype:
        largest = 3.38e38 if dtype == "bfloat16" else float(np.finfo(dtype).max)
        return -largest, largest
    return (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def is_packed(value: Any) -> bool:
    return isinstance(value, dict) and PACKED in value


def is_array(value: Any) -> bool:
    torch = sys.modules.get("torch")  # whoever sends a torch tensor has imported torch
    return isinstance(value, np.ndarray) or (torch is not None and isinstance(value, torch.Tensor))


def is_series(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.Series)


def series_as_dict(series: Any) -> dict[Any, Any]:
    if not series.index.is_unique:
        raise ValueError("names one entry twice; give each its own name")
    return dict(series.to_dict())


class Decoder:
    """Reads the tensors of one payload. Each is counted against the limits before any memory is taken for it.

    Raises plain `ValueError`, to which the schema adds the name of the field.
    """

    def __init__(self, limits: Limits, arena: Arena | None = None) -> None:
        self.limits = limits
        self._from_base64 = arena.decode if arena else from_base64
        self._tensors = 0
        self._elements = 0

    def name(self, name: Any) -> str:
        longest = self.limits.max_name_length
        if not isinstance(name, str) or not 0 < len(name) <= longest or not name.isprintable():
            raise ValueError(f"names must be printable text of 1 to {longest} characters")
        if name in _RESERVED_NAMES:
            raise ValueError(f"the name {name} is reserved; choose another")
        return str(name)

    def named(self, mapping: Any, what: str) -> dict[str, Any]:
        if not isinstance(mapping, Mapping) or not mapping or is_packed(mapping):
            raise ValueError(f"must be a non-empty dict of names to {what}")
        if len(mapping) > self.limits.max_tensors:
            raise ValueError(f"has more than max_tensors={self.limits.max_tensors} entries; send fewer")
        # A large round has thousands of names. Checking them together is quicker, and one by one names the fault.
        if (
            set(map(type, mapping)) == {str}
            and max(map(len, mapping)) <= self.limits.max_name_length
            and all(map(str.isprintable, mapping))
            and not any(name in mapping for name in ("", *_RESERVED_NAMES))
        ):
            return dict(mapping)
        return {self.name(name): value for name, value in mapping.items()}

    def float_arrays(self, named: dict[str, Any]) -> dict[str, Tensor] | None:
        """What `tensor` would give for each, in half the time. None unless all are float arrays within the limits."""
        arrays, limits = named.values(), self.limits
        if set(map(type, arrays)) != {np.ndarray}:
            return None
        dtypes, sizes = [_FLOAT_NAMES.get(array.dtype, "") for array in arrays], [array.size for array in arrays]
        tensors, elements = self._tensors + len(sizes), self._elements + sum(sizes)
        if not (all(dtypes) and all(sizes)) or tensors > limits.max_tensors or elements > limits.max_elements:
            return None
        if max(array.ndim for array in arrays) > limits.max_nesting:
            return None
        self._tensors, self._elements = tensors, elements
        return {name: Tensor(array, dtype, "array") for name, array, dtype in zip(named, arrays, dtypes, strict=True)}

    def screen(self, tensor: Tensor) -> Tensor:
        bound = self.limits.max_magnitude
        if tensor.within(-bound, bound):
            return tensor
        advice = "check that training did not diverge"
        # Divergence gives NaN, or huge values of both signs. If all bad values are negative, a mask is likelier.
        if tensor.within(-math.inf, bound):
            advice = (
                "all such values are negative, as in a constant attention mask: leave a mask out of the payload "
                "(in torch, register_buffer(..., persistent=False)), or else check the training"
            )
        raise ValueError(f"holds NaN, infinity or a value beyond max_magnitude={bound:g}; {advice}")

    def tensor(self, value: Any, name: object = None) -> Tensor:
        """Decode a tensor without checking its values. That is left to `screen`, or to the rule that reads them."""
        if isinstance(value, np.ndarray):
            self._count_against_limits(value.shape)
            return _from_numpy(value)
        if is_packed(value):
            return self._from_packed(value)
        if is_series(value):
            if value.name in _VALUE_COUNTS:
                raise ValueError(
                    "is a result of value_counts(), whose order differs between clinics, and a Series is sent "
                    "without its labels; send counts.reindex(categories, fill_value=0).to_numpy()"
                )
            return self.tensor(value.to_numpy())
        if is_array(value):
            self._count_against_limits(tuple(value.shape))
            return _from_torch(value)
        return self._from_lists(value, isinstance(name, str) and name.endswith("num_batches_tracked"))

    def _count_against_limits(self, shape: tuple[int, ...]) -> None:
        limits = self.limits
        self._tensors += 1
        # An empty tensor of shape (10**9, 0) would still become 10**9 lists on the wire.
        self._elements += math.prod(shape) or math.prod(filter(None, shape))
        if len(shape) > limits.max_nesting:
            raise ValueError(f"has more than max_nesting={limits.max_nesting} dimensions; flatten it")
        if self._tensors > limits.max_tensors:
            raise ValueError(f"is past max_tensors={limits.max_tensors}; send fewer tensors")
        if self._elements > limits.max_elements:
            raise ValueError(f"is past max_elements={limits.max_elements}; send a smaller model")

    def _from_packed(self, packed: Mapping[str, Any]) -> Tensor:
        version, dtype, sizes, data = (packed.get(key) for key in (PACKED, "dtype", "shape", "data"))
        if type(version) not in (int, float) or version != 1:
            raise ValueError("is packed in an unknown format version; upgrade flnet-aggregators")
        if not isinstance(dtype, str) or dtype not in _WIRE_TYPES:
            raise ValueError(f"dtype must be one of {', '.join(_WIRE_TYPES)}")
        if not isinstance(sizes, list | tuple) or not isinstance(data, str | Unencoded):
            raise ValueError("needs a list as shape and base64 text as data; use aggregators.pack")
        shape = tuple(whole(size) for size in sizes[: self.limits.max_nesting + 1])
        if any(size < 0 for size in shape):
            raise ValueError("shape must not be negative; use aggregators.pack")
        self._count_against_limits(shape)
        wire = _WIRE_TYPES[dtype]
        length = math.prod(shape) * wire.itemsize
        try:
            raw: Any = data.raw if isinstance(data, Unencoded) else None
            if isinstance(data, str) and len(data) == (length + 2) // 3 * 4:
                raw = self._from_base64(data, length)
        except ValueError:
            raw = None
        if raw is None:
            raise ValueError("data is not the base64 of its declared shape and dtype; use aggregators.pack")
        values = np.frombuffer(raw, wire)
        if dtype == "bfloat16":
            values = (values.astype(np.uint32) << 16).view(np.float32)
        elif dtype == "bool":
            values = values.view(np.uint8) != 0
        return Tensor(values.reshape(shape), dtype, "packed")

    def _from_lists(self, value: Any, counter: bool) -> Tensor:
        shape: tuple[int, ...] = ()
        first = value
        while isinstance(first, list | tuple) and len(shape) <= self.limits.max_nesting:
            shape += (len(first),)
            first = first[0] if first else None
        self._count_against_limits(shape)
        level = [value]
        for size in shape:
            if not all(isinstance(row, list | tuple) and len(row) == size for row in level):
                raise ValueError("has rows of different lengths; send a rectangular tensor")
            level = list(chain.from_iterable(level))
        types = set(map(type, level))
        if types == {bool}:
            return Tensor(np.array(level).reshape(shape), "bool", "list")
        if bool in types or not all(issubclass(t, int | float | np.integer | np.floating) for t in types):
            raise ValueError("must hold numbers only: nested lists, an ndarray, a torch tensor or packed")
        try:
            values = np.array(level, dtype=np.float64).reshape(shape)
        except OverflowError:
            raise ValueError("holds a number too large for float64; rescale it") from None
        if not counter:
            return Tensor(values, "float64", "list")
        if not np.all((np.abs(values) <= 2**53) & (values == np.rint(values))):
            raise ValueError("must hold whole numbers")
        return Tensor(values.astype(np.int64), "int64", "list")


def _from_numpy(array: Array) -> Tensor:
    dtype = _NAMES.get(array.dtype)
    if dtype is not None and type(array) is np.ndarray:
        return Tensor(array, dtype, "array")
    if dtype is None or hasattr(array, "mask"):
        raise ValueError("must be a plain array of floats, integers or booleans")
    return Tensor(np.asarray(array), dtype, "array")


def _from_torch(tensor: Any) -> Tensor:
    try:
        tensor = tensor.detach().cpu()
        if str(tensor.dtype) == "torch.bfloat16":
            return Tensor(tensor.float().numpy(), "bfloat16", "array")
        return _from_numpy(tensor.numpy())
    except (TypeError, RuntimeError):
        raise ValueError("must be a dense torch tensor of floats, integers or booleans") from None


def encode(tensor: Tensor, for_the_wire: bool = True) -> Any:
    """The tensor as it travels. An array is returned as it is, so the caller must own it."""
    bfloat = tensor.dtype == "bfloat16"
    values = np.asarray(tensor.values, dtype="float32" if bfloat else tensor.dtype)
    if tensor.form != "packed":
        return values if tensor.form == "array" else values.tolist()
    flat = values.reshape(-1)
    if bfloat:  # bfloat16 is the upper half of a float32; round to the nearest, and a tie to the even one
        bits = flat.view(np.uint32)
        flat = np.where(np.isnan(flat), 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
    flat = np.ascontiguousarray(flat, _WIRE_TYPES[tensor.dtype])
    as_text = for_the_wire or flat.nbytes < Unencoded.FEWEST_BYTES
    data = pybase64.b64encode_as_string(flat.data) if as_text else Unencoded(flat)
    return {PACKED: 1, "dtype": tensor.dtype, "shape": list(values.shape), "data": data}
