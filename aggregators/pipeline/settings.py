"""An aggregator's options, spread over its parts."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from pydantic import Field

from aggregators.errors import PayloadError, printable
from aggregators.payloads.fields import Options, PositiveCount, validated

Part = TypeVar("Part", bound=Options)


class RoundOptions(Options):
    on_invalid: Literal["skip", "fail"] = Field("skip", description="set a bad payload aside, or fail")
    min_clients: PositiveCount = Field(1, description="the quorum")


@dataclass(frozen=True)
class Settings:
    parts: tuple[Options, ...]
    #: Every option by name, defaults included.
    values: dict[str, Any]

    def __getitem__(self, kind: type[Part]) -> Part:
        return next(part for part in self.parts if isinstance(part, kind))


def build_settings(kinds: Iterable[type[Options]], options: Mapping[str, Any]) -> Settings:
    """Give each part the options that are its fields. An option that no part has is an error."""
    parts = []
    values: dict[str, Any] = {}
    for kind in kinds:
        names = [field.alias or name for name, field in kind.model_fields.items()]
        part = validated(kind, {name: options[name] for name in names if name in options}, within="options")
        parts.append(part)
        values |= part.model_dump(by_alias=True)
    if unknown := sorted(options.keys() - values.keys()):
        raise PayloadError(
            f"options.{printable(unknown[0], 60)}: is not an option here; choose from {', '.join(values)}"
        )
    return Settings(tuple(parts), values)
