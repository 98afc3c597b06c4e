"""Strict scalar types, and the base class of every set of options."""

import math
import re
from typing import Annotated, Any, TypeVar

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from aggregators.errors import PayloadError, printable

Model = TypeVar("Model", bound=BaseModel)
_NUMBERS = int | float | np.integer | np.floating


def real(value: Any) -> float:
    if type(value) is float and math.isfinite(value):  # by far the commonest case
        return value
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if isinstance(value, bool) or not isinstance(value, _NUMBERS):
        is_tensor = hasattr(value, "ndim") or (isinstance(value, dict) and "shape" in value)  # as it is, or packed
        raise ValueError("must be a number; send a tensor's .item()" if is_tensor else "must be a number")
    if (isinstance(value, int) and value.bit_length() > 1000) or not math.isfinite(value):
        raise ValueError("must be finite")
    return float(value)


def whole(value: Any) -> int:
    """The controller may re-encode numbers, so 150.0 counts as 150."""
    number = real(value)
    if not number.is_integer() or abs(number) > 2**53:
        raise ValueError("must be a whole number below 2**53")
    return int(number)


Real = Annotated[float, BeforeValidator(real)]
Whole = Annotated[int, BeforeValidator(whole)]
Count = Annotated[Whole, Field(ge=0)]
PositiveCount = Annotated[Whole, Field(ge=1)]
Fraction = Annotated[Real, Field(ge=0, le=1)]
# Bounded, so that no agreed option can overflow a round.
Positive = Annotated[Real, Field(ge=1e-30, le=1e12)]
NonNegative = Annotated[Real, Field(ge=0, le=1e12)]


class Options(BaseModel):
    """Settings of one part of a round: a pydantic model whose fields are options of the aggregator.

    List a subclass in an aggregator's `option_kinds`, and read it as `this.settings[MyOptions]`.
    Every field needs a default.

    >>> class Shrinking(Options):
    ...     factor: float = 0.5
    >>> Shrinking(factor=0.1)
    Shrinking(factor=0.1)
    """

    model_config = ConfigDict(frozen=True, extra="forbid", populate_by_name=True, allow_inf_nan=False)


def validated(schema: type[Model], raw: Any, context: Any = None, within: str = "") -> Model:
    """Validate `raw`, and turn pydantic's first complaint into one line that holds no data."""
    try:
        return schema.model_validate(raw, context=context)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        where = ".".join(printable(step, 60) for step in (within, *first["loc"]) if step != "")
        cause = re.sub("^Input should", "must", first["msg"].removeprefix("Value error, "))
        if first["type"] == "missing":
            cause = "is missing; add it"
        raise PayloadError(cause, where) from None
