"""The fields that any payload may carry, and the field types that schemas are built from."""

from collections.abc import Callable, Mapping
from functools import cache
from itertools import islice
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from aggregators.kernels.devices import Array
from aggregators.payloads.codec import Decoder, Tensor
from aggregators.payloads.fields import PositiveCount, real, whole

_MAX_OPTIONS = 64


def decoder_of(info: ValidationInfo) -> Decoder:
    assert isinstance(info.context, Decoder)
    return info.context


def client_id(value: Any, decoder: Decoder) -> str | int:
    if isinstance(value, str):
        return decoder.name(value)
    try:
        return whole(value)
    except ValueError:
        raise ValueError("must be text or a whole number") from None


def _samples(value: Any, info: ValidationInfo) -> int:
    most = decoder_of(info).limits.max_samples
    count = whole(value)
    if not 1 <= count <= most:
        raise ValueError(f"must be the number of training rows, from 1 to max_samples={most}")
    return count


def _bounded(value: Any, info: ValidationInfo) -> float:
    bound = decoder_of(info).limits.max_magnitude
    number = real(value)
    if abs(number) > bound:
        raise ValueError(f"is beyond max_magnitude={bound:g}; check that training did not diverge")
    return number


def _options(value: Any, info: ValidationInfo) -> dict[str, Any]:
    if not isinstance(value, Mapping) or len(value) > _MAX_OPTIONS:
        raise ValueError(f"must be a dict of at most {_MAX_OPTIONS} option names to values")
    if not all(item is None or np.isscalar(item) for item in value.values()):
        raise ValueError("values must be numbers, text, booleans or null")
    return {decoder_of(info).name(name): item for name, item in value.items()}


def _screened(value: Any, info: ValidationInfo) -> Tensor:
    decoder = decoder_of(info)
    return decoder.screen(decoder.tensor(value))


def _reals(value: Any, info: ValidationInfo) -> Array:
    tensor = _screened(value, info)
    if tensor.kind == "bool":
        raise ValueError("must hold numbers, not booleans")
    return np.asarray(tensor.values, dtype=np.float64)


def _wholes(value: Any, info: ValidationInfo) -> Array:
    tensor = decoder_of(info).tensor(value)
    values = tensor.values
    exact = tensor.kind == "integer" or (tensor.kind == "float" and np.array_equal(values, np.rint(values)))
    if not exact or not tensor.within(-(2**56), 2**56):
        raise ValueError("must hold whole numbers below 2**56")
    return np.asarray(values, dtype=np.int64)


def named(what: str, most: int | None = None) -> WrapValidator:
    """The check of a dict of names to `what`, with at most `most` entries.

    pydantic would validate every entry before it counts them, and list every error. So a long dict
    is counted first, and validated a few entries at a time, which stops at the first bad ones.
    """

    def validate(value: Any, handler: ValidatorFunctionWrapHandler, info: ValidationInfo) -> dict[str, Any]:
        if most is not None and isinstance(value, Mapping) and len(value) > most:
            raise ValueError(f"has more than {most} entries; send fewer")
        entries = iter(decoder_of(info).named(value, what).items())
        valid: dict[str, Any] = {}
        while some := dict(islice(entries, 64)):
            valid |= handler(some)
        return valid

    return WrapValidator(validate)


def _numbers(value: Any, info: ValidationInfo) -> Array:
    """A fresh array, which a team's code may keep or change. Integers and bools keep their kind."""
    tensor = _screened(value, info)
    return np.array(tensor.values, {"float": np.float64, "integer": np.int64, "bool": bool}[tensor.kind])


def _named_numbers(value: Any, info: ValidationInfo) -> dict[str, Array]:
    arrays = {}
    for name, item in decoder_of(info).named(value, "arrays").items():
        try:
            arrays[name] = _numbers(item, info)
        except ValueError as error:
            raise ValueError(f"{name!r} {error}") from None
    return arrays


#: How the fields of a team's payload are read, by their plain annotations.
_READERS: dict[Any, Callable[[Any, ValidationInfo], Any]] = {
    np.ndarray: _numbers,
    NDArray[np.float64]: _reals,
    dict[str, np.ndarray]: _named_numbers,
    # `pack` turns a list of numbers into a tensor, so a list must be read as one.
    list[float]: lambda value, info: _reals(value, info).tolist(),
    list[int]: lambda value, info: _wholes(value, info).tolist(),
    float: _bounded,
    int: lambda value, info: whole(_bounded(value, info)),
}


@cache
def _plain_fields(schema: type[BaseModel]) -> dict[str, Callable[[Any, ValidationInfo], Any]]:
    """The fields that are annotated with one of the types in `_READERS` alone, each with its reader."""
    return {
        name: _samples if name == "n_samples" else reader
        for name, field in schema.model_fields.items()
        for kind, reader in _READERS.items()
        if field.annotation in (kind, kind | None) and not any(hasattr(check, "func") for check in field.metadata)
    }


ClientId = Annotated[str | int, PlainValidator(lambda value, info: client_id(value, decoder_of(info)))]
Name = Annotated[str, PlainValidator(lambda value, info: decoder_of(info).name(value))]
Samples = Annotated[int, PlainValidator(_samples)]
Bounded = Annotated[float, PlainValidator(_bounded)]
Screened = Annotated[Tensor, PlainValidator(_screened)]
AnyValues = Annotated[Array, PlainValidator(lambda value, info: _screened(value, info).values)]
Reals = Annotated[Array, PlainValidator(_reals)]
Wholes = Annotated[Array, PlainValidator(_wholes)]

#: What payloads must agree on before they can be combined: a description of each named piece.
Layout = dict[Any, str]


class Schema(BaseModel):
    """Validated with a `Decoder` as its context."""

    model_config = ConfigDict(frozen=True, arbitrary_types_allowed=True)


class Payload(Schema):
    """What one client sends in a round: a pydantic model. A subclass adds the fields of its method.

    A field typed `np.ndarray` takes lists, arrays and packed tensors, and `dict[str, np.ndarray]` takes them by
    name. Their shapes must be the majority's. They, `float`, `int` and lists of those must be finite and within
    the limits. Declare `n_samples: int` to require it.

    >>> class Moments(Payload):
    ...     n_samples: int
    ...     means: np.ndarray
    >>> list(Moments.model_fields)
    ['client_id', 'round', 'n_samples', 'options', 'means']
    """

    model_config = ConfigDict(allow_inf_nan=False)

    client_id: ClientId | None = None
    round: PositiveCount | None = None
    n_samples: Samples | None = None
    options: Annotated[dict[str, Any], PlainValidator(_options)] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _read_plain_fields(cls, raw: Any, info: ValidationInfo) -> Any:
        read = {}
        for name, reader in _plain_fields(cls).items():
            try:
                if raw.get(name) is not None:
                    read[name] = reader(raw[name], info)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
        return {**raw, **read} if read else raw

    def layout(self) -> Layout:
        """What this payload must have in common with the majority: by default, the shapes of its arrays."""
        layout: Layout = {}
        for name in _plain_fields(type(self)):
            value = getattr(self, name)
            arrays = (
                {f"{name}[{key!r}]": item for key, item in value.items()} if isinstance(value, dict) else {name: value}
            )
            layout |= {key: f"of shape {item.shape}" for key, item in arrays.items() if isinstance(item, np.ndarray)}
        return layout

    def screen(self, decoder: Decoder) -> None:
        """Check the values that validation left for the combining pass to check."""
