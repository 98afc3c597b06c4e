"""An aggregator's options, spread over its parts."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, cast

from pydantic import Field

from aggregators.errors import OptionError, PayloadError, printable
from aggregators.kernels.devices import Array
from aggregators.kernels.mean import capped
from aggregators.payloads.fields import Options, PositiveCount, Real, validated

Part = TypeVar("Part", bound=Options)


class Quorum(NamedTuple):
    """How many clients a method needs, and what helps besides adding clients."""

    clients: int = 1
    fix: str = "fix the payloads"


class RoundOptions(Options):
    on_invalid: Literal["skip", "fail"] = Field(default="skip", description="set a bad payload aside, or fail")
    min_clients: PositiveCount = Field(default=1, description="the quorum")


class Cap(Options):
    max_weight: Annotated[Real, Field(gt=0, le=1)] = Field(
        default=1.0, description="the largest weight that goes into the rule"
    )

    def apply(self, weights: Array) -> tuple[Array, list[str]]:
        """The weights under the cap, and a note if it changed them."""
        if weights.max() <= self.max_weight:
            return weights, []
        if self.max_weight * len(weights) < 1:
            note = f"max_weight={self.max_weight:g} is too low for {len(weights)} clients, so all count equally"
        else:
            note = f"max_weight={self.max_weight:g} capped a client; the others share the excess"
        return capped(weights, self.max_weight), [note]


@dataclass(frozen=True)
class Settings:
    """The options in force. `settings[kind]` gives the part that is an instance of `kind`."""

    parts: tuple[Options, ...]
    #: Every option by name, defaults included.
    values: dict[str, Any]

    def __getitem__(self, kind: type[Part]) -> Part:
        for part in self.parts:
            if kind in type(part).__mro__:  # pydantic's isinstance is slow, and a round asks for every payload
                return cast(Part, part)
        raise KeyError(f"{kind.__name__} is not among the aggregator's option_kinds; add it")


def build_settings(kinds: Iterable[type[Options]], options: Mapping[str, Any]) -> Settings:
    """Give each part the options that are its fields. An option that no part has is an error."""
    parts = []
    values: dict[str, Any] = {}
    for kind in kinds:
        names = [field.alias or name for name, field in kind.model_fields.items()]
        if shared := [name for name in names if name in values]:
            raise OptionError(shared[0], "two parts of this aggregator have an option of that name; rename yours")
        try:
            part = validated(kind, {name: options[name] for name in names if name in options})
        except PayloadError as error:
            raise OptionError(error.field, error.cause) from None
        parts.append(part)
        values |= part.model_dump(by_alias=True)
    if unknown := sorted(options.keys() - values.keys()):
        raise OptionError(printable(unknown[0], 60), f"is not an option here; choose from {', '.join(values)}")
    return Settings(tuple(parts), values)
