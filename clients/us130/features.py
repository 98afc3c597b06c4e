"""US-130's two kinds of feature, which know how people and the platform spell its values."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from aggregators.kernels.devices import Array
from clients.tables.cells import plain_value
from clients.tables.table import Column, Table
from clients.tasks.feature_parts import Reading, set_fields
from clients.tasks.features import OTHER, Category, Number
from clients.us130.cells import count


def _fix(column: str) -> str:
    return f"check that it holds {column}, coded as in UCI's table"


@dataclass(frozen=True)
class Count(Number):
    _: KW_ONLY
    #: The largest value in UCI's table.
    most: int
    #: Trees see it in so many `steps` of `step`; the last takes all that is larger.
    steps: int
    step: int = 1

    @property
    def names(self) -> list[str]:
        return [f"{self.title} (per doubling of 1 + visits)"] if self.log else super().names

    def read(self, table: Table, column: Column) -> Reading:
        values, flaw = table.parse(column, count, np.float32), f"above {self.most}, the most in US-130"
        return Reading(values, values > self.most, flaw, f"values are {flaw}; they are kept", _fix(self.column))

    @property
    def bins(self) -> int:
        return self.steps + 1

    def binned(self, values: Array) -> Array:
        bins: Array = np.nan_to_num(np.minimum(values // self.step + 1, self.steps))
        return bins

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"reader": "US-130"}


@dataclass(frozen=True)
class Coded(Category):
    """Its `levels` are given as a dict from each level's name to its spellings, with spaces between them."""

    levels: Any
    _: KW_ONLY
    #: Valid values that are too rare for a level of their own.
    rare: str = ""
    #: What a cell comes down to, before it is looked up.
    key: Callable[[str], str] = plain_value
    reference_level: int = 0
    #: Given the recorded cells of a column, says why they may be misread though each is valid; else None.
    doubt: Callable[[Array], str | None] | None = None
    #: For each level, the group under which fairness is reported; by default, its own.
    group_names: list[str] = field(default_factory=list, hash=False)

    def __post_init__(self) -> None:
        spellings = {level: text.casefold().split() for level, text in (self.levels | {OTHER: self.rare}).items()}
        set_fields(self, levels=tuple(dict.fromkeys([*self.levels, self.empty, OTHER])), spellings=spellings)

    @cached_property
    def _codes(self) -> dict[str, int]:
        codes = {str(value): self.levels.index(level) for level, values in self.spellings.items() for value in values}
        return codes | {"": self.levels.index(self.empty)}

    def code(self, cell: str) -> int:
        return self._codes.get(self.key(cell), -1)

    @property
    def not_recorded(self) -> float:
        return self.code("")

    def is_recorded(self, cell: str) -> bool:
        return bool(plain_value(cell))

    @property
    def reference(self) -> int:
        return self.reference_level

    def read(self, table: Table, column: Column) -> Reading:
        return super().read(table, column)._replace(fix=_fix(self.column))

    def groups(self, values: Array) -> dict[str, Array]:
        levels = self.group_names or self.levels
        names = np.array(levels)[values.astype(int)]
        return {level: names == level for level in dict.fromkeys(levels)}

    def settings(self) -> dict[str, Any]:
        """Its levels are fixed by the encoder's version."""
        return {"title": self.title, "reader": "US-130"}
