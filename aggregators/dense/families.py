"""The dense families: payloads that are a fixed set of tensors."""

from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import (
    BeforeValidator,
    Field,
    PlainValidator,
    SkipValidation,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from aggregators.errors import PayloadError
from aggregators.payloads.codec import Decoder, Tensor, is_array, is_packed, is_series, series_as_dict
from aggregators.payloads.envelope import Bounded, Layout, Payload, decoder_of, named
from aggregators.payloads.packing import is_numbers_by_name

FAMILIES = {
    "vector": ("vector",),
    "parameters": ("parameters",),
    "coef": ("coef", "intercept"),
    "weights": ("weights", "bias"),
    "state_dict": ("state_dict",),
    "delta": ("delta",),
    "gradient": ("gradient",),
}
_MODEL_FIELDS = [field for fields in FAMILIES.values() for field in fields if field != "coef"]

#: The tensors of one field: by name in a dict, by position in a list, or under None when alone.
Bundle = dict[Any, Tensor]


class Key(NamedTuple):
    field: str
    name: Any

    def __str__(self) -> str:
        return self.field if self.name is None else f"{self.field}[{self.name!r}]"


@lru_cache(2)
def _keys(field: str, names: tuple[Any, ...]) -> list[Key]:
    """Every payload of a run has the same keys, and making a named tuple is slow."""
    return [Key(field, name) for name in names]


def _read_all(items: Mapping[Any, Any], decoder: Decoder) -> Bundle:
    bundle = {}
    for name, value in items.items():
        try:
            tensor = bundle[name] = decoder.tensor(value, name)
            if tensor.kind == "integer":  # these bypass the combining pass
                decoder.screen(tensor)
        except ValueError as error:
            raise ValueError(str(error) if name is None else f"{name!r} {error}") from None
    return bundle


def _single(value: Any, info: ValidationInfo) -> Bundle:
    """A tensor that stands alone is the model and not a counter, so its integers are averaged as a list's are."""
    tensor = _read_all({None: value}, decoder_of(info))[None]
    if tensor.kind == "integer":
        tensor = Tensor(tensor.values.astype(np.float64), "float64", tensor.form)
    return {None: tensor}


def _by_name(coefficients: Any) -> Any:
    if is_series(coefficients):
        return series_as_dict(coefficients)
    if is_array(coefficients) or is_packed(coefficients) or isinstance(coefficients, list):
        raise ValueError(
            "must be a dict of names to numbers; send an array such as scikit-learn's coef_ as weights, "
            "with the intercept as bias, to linear_svm or mean"
        )
    return coefficients


def _named(value: Any, info: ValidationInfo) -> Bundle:
    decoder = decoder_of(info)
    items = decoder.named(value, "tensors")
    return decoder.float_arrays(items) or _read_all(items, decoder)


def _any_structure(value: Any, info: ValidationInfo) -> Bundle:
    if isinstance(value, Mapping) and not is_packed(value):
        return _named(value, info)
    if isinstance(value, list | tuple) and value and (is_array(value[0]) or is_packed(value[0])):
        if len(value) > decoder_of(info).limits.max_tensors:
            raise ValueError("has more than max_tensors entries; send fewer")
        return _read_all(dict(enumerate(value)), decoder_of(info))
    return _single(value, info)


def _screened_structure(value: Any, info: ValidationInfo) -> Bundle:
    return {name: decoder_of(info).screen(tensor) for name, tensor in _any_structure(value, info).items()}


def in_its_structure(bundle: Bundle) -> Any:
    """The structure that the bundle was read from."""
    if None in bundle:
        return bundle[None]
    return [bundle[index] for index in range(len(bundle))] if 0 in bundle else bundle


def _plain_numbers_at_once(value: Any, one_by_one: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
    """Good coefficients are checked together, which is many times quicker. Going one by one names a fault."""
    decoder = decoder_of(info)
    plain = type(value) is dict and len(value) <= decoder.limits.max_tensors and is_numbers_by_name(value)
    if plain and max(map(abs, value.values())) <= decoder.limits.max_magnitude:
        return decoder.named(value, "numbers")
    return one_by_one(value)


Single = Annotated[Bundle, PlainValidator(_single)]
AnyStructure = Annotated[Bundle, PlainValidator(_any_structure)]
ScreenedStructure = Annotated[Bundle, PlainValidator(_screened_structure)]
Coefficients = Annotated[
    dict[str, Bounded], named("numbers"), WrapValidator(_plain_numbers_at_once), BeforeValidator(_by_name)
]


class DensePayload(Payload):
    """Holds the fields of one family, and those that the aggregator's parts ask for."""

    signals: dict[str, float] = Field(default_factory=dict)
    vectors: SkipValidation[dict[str, Tensor]] = Field(default_factory=dict)
    vector: Single | None = None
    parameters: AnyStructure | None = None
    coef: Coefficients | None = None
    intercept: Single | None = None
    weights: Single | None = None
    bias: Single | None = None
    state_dict: Annotated[Bundle, PlainValidator(_named)] | None = None
    delta: AnyStructure | None = None
    gradient: AnyStructure | None = None
    control_delta: ScreenedStructure | None = None
    base_state: ScreenedStructure | None = None

    @cached_property
    def tensors(self) -> dict[Key, Tensor]:
        """The model's tensors, without the named coefficients."""
        tensors: dict[Key, Tensor] = {}
        for field in _MODEL_FIELDS:
            if bundle := getattr(self, field):
                tensors.update(zip(_keys(field, tuple(bundle)), bundle.values(), strict=True))
        return tensors

    def aligned(self, names: Sequence[str]) -> dict[Key, Tensor]:
        """The tensors, and the coefficients as one vector with 0 for a name that is absent."""
        if self.coef is None:
            return self.tensors
        values = np.array([self.coef.get(name, 0.0) for name in names])
        return {Key("coef", None): Tensor(values, "float64", "list")} | self.tensors

    def layout(self) -> Layout:
        return {key: tensor.layout for key, tensor in self.tensors.items()}

    def screen(self, decoder: Decoder) -> None:
        for key, tensor in self.tensors.items():
            try:
                decoder.screen(tensor)
            except ValueError as error:
                raise PayloadError(f"{key}: {error}") from None


def family_fields(raw: Mapping[Any, Any], families: Sequence[str]) -> tuple[str, ...]:
    """The fields of the one family, among those allowed, that this payload is written in."""
    begun = [FAMILIES[family] for family in families if family in raw]
    complete = [fields for fields in begun if all(field in raw for field in fields)]
    if len(complete) > 1:
        raise PayloadError(f"{complete[0][0]} and {complete[1][0]}: send one of them, not both")
    if not begun:
        wanted = " or ".join("+".join(FAMILIES[family]) for family in families)
        raise PayloadError(f"{wanted}: is missing; add it")
    return (complete or begun)[0]
