"""A feature that is one of a fixed list of values."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from aggregators.errors import printable
from aggregators.kernels.boosting import MAX_BINS
from aggregators.kernels.devices import Array
from clients.errors import InputError
from clients.tables.cells import plain_value, with_synonyms
from clients.tables.numbers import spelling
from clients.tables.table import Column, Table
from clients.tasks.feature_parts import MISSING, OTHER, Reading, as_texts, checked_column, checked_name, set_fields

#: Trees have a bin for each level, and for the two above.
MAX_LEVELS = MAX_BINS - 2


@dataclass(frozen=True)
class Category:
    """One of a fixed list of values. Each level but the first gets a column of 0 and 1 in the design matrix.

    The levels "not recorded" and "other" are added at the end, for empty cells and for values that are not listed.

    Args:
        column: Its name in the table, or the key under which `derive` returns it.
        levels: Its values. The first is the reference that odds ratios compare with.
        title: Its name in reports. By default, the column's.
        missing: Codes that stand for "not recorded", besides an empty cell, NA and the like.
        spellings: By level, the other ways in which the table writes it.
        ordered: Whether trees should keep the levels in their order.
        empty: The level of an empty cell. For a checkbox that is exported as its label or as nothing, it is "no".

    >>> smoker = Category("smoker", ["never", "current"], spellings={"never": [0], "current": [1, 2]})
    >>> smoker.levels
    ('never', 'current', 'not recorded', 'other')
    >>> smoker.names[0], smoker.code("2.0"), smoker.code("?")
    ('smoker: current (vs never)', 1, 2)
    """

    column: str
    levels: Sequence[Any]
    title: str = ""
    _: KW_ONLY
    missing: Sequence[str | float] = ()
    spellings: Mapping[str, Sequence[str | float]] = field(default_factory=dict, hash=False)
    ordered: bool = False
    empty: str = MISSING

    def __post_init__(self) -> None:
        column = checked_column(self.column, "a feature's column")
        levels = as_texts(self.levels, f"feature {column}: levels")
        added = tuple(name for name in (MISSING, OTHER) if spelling(name) not in map(spelling, levels))
        if isinstance(self.levels, str) or not 1 <= len(levels) <= MAX_LEVELS + 2 - len(added):
            raise InputError(f"feature {column}: levels must be a list of 1 to {MAX_LEVELS} values; join rare ones")
        spellings = {str(k): as_texts(v, f"feature {column}: spellings") for k, v in self.spellings.items()}
        if strangers := [level for level in spellings if level not in levels]:
            raise InputError(f"feature {column}: spellings names '{printable(strangers[0], 40)}'; add it to the levels")
        empty = as_texts([self.empty], f"feature {column}: empty")[0]
        if empty not in (*levels, MISSING):
            raise InputError(f"feature {column}: empty names '{printable(empty, 40)}'; add it to the levels")
        set_fields(
            self,
            column=column,
            title=checked_name(self.title or column, f"feature {column}: title"),
            levels=levels + added,
            missing=as_texts(self.missing, f"feature {column}: missing"),
            spellings=spellings,
            empty=empty,
        )
        self.code("")  # finds a value that is listed twice

    def _place(self, level: str) -> int:
        return [spelling(one) for one in self.levels].index(spelling(level))

    @cached_property
    def _codes(self) -> dict[str, int]:
        listed = [
            (str(value), code)
            for code, level in enumerate(self.levels)
            for value in (level, *self.spellings.get(level, ()))
        ]
        codes: dict[str, int] = {}
        for value, code in listed + [(str(value), self._place(MISSING)) for value in self.missing]:
            if codes.setdefault(spelling(value), code) != code:
                raise InputError(f"feature {self.column}: '{value}' has two meanings, whatever its case; keep one")
        own = {value: code for value, code in codes.items() if code not in (self._place(MISSING), self._place(OTHER))}
        return with_synonyms(own) | codes | {"": self._place(self.empty)}

    def code(self, cell: str) -> int:
        """The index of a cell's level; -1 if the value is not listed."""
        return self._codes.get(spelling(cell), -1 if plain_value(cell) else self._codes[""])

    def is_recorded(self, cell: str) -> bool:
        """None and - usually stand for a missing value, but not where they are listed as levels."""
        return bool(plain_value(cell)) or self.code(cell) not in (self.code(""), self.not_recorded)

    @property
    def reference(self) -> int:
        return 0

    @property
    def names(self) -> list[str]:
        """Of its columns in the design matrix."""
        reference = self.levels[self.reference]
        return [f"{self.title}: {level} (vs {reference})" for level in self.levels if level != reference]

    @property
    def not_recorded(self) -> float:
        return self._place(MISSING)

    def read(self, table: Table, column: Column) -> Reading:
        codes = table.parse(column, self.code, np.float32)
        fix = f"check that it holds {self.column}, or add its values to the feature's levels"
        values = np.where(codes < 0, self._place(OTHER), codes)
        return Reading(values, codes < 0, "unknown", f"unknown values count as '{OTHER}'", fix)

    def fill(self, block: Array, values: Array) -> None:
        """Writes its columns of the design matrix, which start as zeros."""
        rows = np.flatnonzero(values != self.reference)
        levels = values[rows].astype(np.intp)
        block[rows, levels - (levels > self.reference)] = 1

    def times(self, weights: Array, values: Array) -> Array:
        """Its columns of the design matrix, times their weights."""
        by_level = np.concatenate([weights[: self.reference], [0.0], weights[self.reference :]])
        return by_level.take(values.astype(np.intp))

    @property
    def bins(self) -> int:
        return len(self.levels)

    @property
    def _listed(self) -> list[str]:
        """The levels without the two that are added at the end."""
        levels = list(self.levels)
        for added in (OTHER, MISSING):
            if len(levels) > 1 and levels[-1] == added:
                levels.pop()
        return levels

    def binned(self, values: Array) -> Array:
        """The added levels have no place in an order, so there they come first, as a number's missing values do."""
        return (values + self.bins - len(self._listed)) % self.bins if self.ordered else values

    def groups(self, values: Array) -> dict[str, Array]:
        """The rows of each group, for the fairness figures."""
        return {level: values == code for code, level in enumerate(self.levels)}

    def made_up(self, rows: int, random: np.random.Generator) -> tuple[Array, Array]:
        """Made-up cells, and how far each lies from what is typical."""
        written = np.array([str([*self.spellings.get(level, ()), level][0]) for level in self._listed], object)
        drawn = random.integers(len(written), size=rows)
        return written[drawn], random.normal(size=len(written))[drawn]

    def settings(self) -> dict[str, Any]:
        """Its arguments, as a task file holds them."""
        # Only both added levels together can be left out: a list that ends in just one has the other in its midst.
        levels = self.levels[:-2] if self.levels[1:][-2:] == (MISSING, OTHER) else self.levels
        found: dict[str, Any] = {"title": self.title, "levels": list(levels), "missing": list(self.missing)}
        if self.ordered:
            found["ordered"] = True
        if self.empty != MISSING:
            found["empty"] = self.empty
        if self.spellings:
            found["spellings"] = {level: list(values) for level, values in self.spellings.items()}
        return found
