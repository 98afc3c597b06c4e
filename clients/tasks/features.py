"""The two kinds of feature. Each knows how its column is read, and how linear models and trees see it."""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from itertools import pairwise
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from aggregators.errors import printable
from aggregators.kernels.boosting import MAX_BINS
from aggregators.kernels.devices import Array
from clients.errors import InputError
from clients.tables.cells import NO, YES, plain_value
from clients.tables.header import letters
from clients.tables.numbers import MAX_NUMBER, is_bound, lone_number_reader, number_reader, spelling
from clients.tables.table import Column, Table

MISSING, OTHER = "not recorded", "other"
#: Trees have a bin for each level, and for the two above.
MAX_LEVELS = MAX_BINS - 2
#: A design column's name holds a title and two levels, and must fit in a payload.
MAX_NAME = 80
#: Where trees may cut a scaled number: an eighth of a unit apart at the centre, and wider out to 27 units.
_CUTS = np.sinh(np.arange(-32, 33) / 8).round(3)
#: A value so many units from the centre is more likely a wrong unit, or a code for "not recorded".
_FAR = 20
#: With its centre so many units from 0, float32 would round a number by about a thousandth of a unit.
_OFF_CENTRE = 2**14


class Reading(NamedTuple):
    """A feature's column, read."""

    values: Array
    #: The rows whose values the feature does not expect, what is wrong with them, and what becomes of them.
    odd: Array
    flaw: str
    fate: str
    #: What to do if most rows are odd, which is then refused. None if that too is only worth a note.
    fix: str | None
    #: What else is worth a note, each with the rows that it is about.
    remarks: Sequence[tuple[str, Array]] = ()


def checked_name(name: object, what: str) -> str:
    if not isinstance(name, str) or not name.strip() or len(name) > MAX_NAME or not name.isprintable():
        raise InputError(f"{what}: '{printable(name, 40)}' must be one line of text, of 1 to {MAX_NAME} characters")
    return unicodedata.normalize("NFC", name.strip())


def checked_column(name: object, what: str) -> str:
    column = checked_name(name, what)
    if not letters(column):
        raise InputError(f"{what}: '{column}' has no letter or digit; rename the column")
    return column


def as_texts(values: Any, what: str) -> tuple[str, ...]:
    """One value or several, each as a cell would hold it.

    >>> as_texts(0, "missing"), as_texts(["a", 2], "levels")
    (('0',), ('a', '2'))
    """
    if isinstance(values, set | frozenset | Mapping):
        raise InputError(f"{what}: give a list, so that every clinic has the same order")
    several = values if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    return tuple(checked_name(str(one) if isinstance(one, Real | np.bool_) else one, what) for one in several)


def with_synonyms(meanings: dict[str, int]) -> dict[str, int]:
    """A spreadsheet turns yes and no into TRUE and FALSE, or 1 and 0. Where those are all, every form is read."""
    yes, no = ({meanings[word] for word in words if word in meanings} for words in (YES, NO))
    if len(yes) != 1 or len(no) != 1 or not meanings.keys() <= YES | NO:
        return meanings
    return dict.fromkeys(YES, yes.pop()) | dict.fromkeys(NO, no.pop())


def set_fields(frozen: object, **values: Any) -> None:
    """For `__post_init__`, which puts a frozen dataclass's arguments into their usual form."""
    for name, value in values.items():
        object.__setattr__(frozen, name, value)


@dataclass(frozen=True)
class Number:
    """A measurement or a count. It enters the design matrix as (x - centre) / unit, and a missing one as 0.

    Args:
        column: Its name in the table, or the key under which `derive` returns it.
        title: Its name in reports. By default, the column's.
        centre: A typical value.
        unit: About its spread. Odds ratios are for one unit.
        log: Use log2(1 + x) in place of a centre and a unit, for counts with a long tail.
        missing: Codes that stand for "not recorded", besides an empty cell, NA and the like.
        group_cuts: Where its groups begin, if the task reports fairness by it. By default, at the centre.
        limits: The lowest and the highest value that can be true. One outside them counts as not recorded.

    >>> pressure = Number("sbp", "systolic pressure", centre=130, unit=20, missing=[0])
    >>> pressure.names
    ['systolic pressure (per 20)']
    >>> pressure.scaled(np.array([170.0, np.nan]))
    array([2., 0.])
    """

    column: str
    title: str = ""
    centre: float = 0
    unit: float = 1
    _: KW_ONLY
    log: bool = False
    missing: Sequence[str | float] = ()
    group_cuts: Sequence[float] = ()
    limits: Sequence[float] | None = None

    def __post_init__(self) -> None:
        column = checked_column(self.column, "a feature's column")
        lists = {"group_cuts": self.group_cuts, "limits": () if self.limits is None else self.limits}
        for name, values in ({"centre": [self.centre], "unit": [self.unit]} | lists).items():
            if not isinstance(values, Iterable) or not all(
                isinstance(value, Real) and abs(float(value)) <= MAX_NUMBER for value in values
            ):
                kind = "a list of numbers" if name in lists else "a number"
                raise InputError(f"feature {column}: {name} must be {kind}, at most {MAX_NUMBER:g} in size")
        if self.unit < 1 / MAX_NUMBER:
            raise InputError(f"feature {column}: unit must be above 0; give about the spread of its values")
        if self.log and (self.centre, self.unit) != (0, 1):
            raise InputError(f"feature {column}: log takes the place of centre and unit; leave those out")
        limits = None if self.limits is None else tuple(map(float, self.limits))
        if limits is not None and (len(limits) != 2 or limits[0] >= limits[1]):
            raise InputError(f"feature {column}: limits must be two numbers, the lower first, such as [0, 120]")
        set_fields(
            self,
            column=column,
            title=checked_name(self.title or column, f"feature {column}: title"),
            centre=float(self.centre),
            unit=float(self.unit),
            missing=as_texts(self.missing, f"feature {column}: missing"),
            group_cuts=tuple(sorted(set(map(float, self.group_cuts)))),
            limits=limits,
        )

    @property
    def names(self) -> list[str]:
        """Of its columns in the design matrix."""
        return [f"{self.title} (per doubling of 1 + it)" if self.log else f"{self.title} (per {self.unit:g})"]

    @property
    def not_recorded(self) -> float:
        return np.nan

    @property
    def dtype(self) -> type[np.floating[Any]]:
        """Values are centred after they are stored, and float32 cannot tell the date 20240101 from the next day."""
        return np.float64 if abs(self.centre) > _OFF_CENTRE * self.unit else np.float32

    def is_recorded(self, cell: str) -> bool:
        return bool(plain_value(cell))

    def read(self, table: Table, column: Column) -> Reading:
        codes = {spelling(str(code)) for code in self.missing}
        coded = {cell for cell in column.values if spelling(cell) in codes} if codes else set()
        if table.private:
            number = lone_number_reader(table.decimal, self.centre)
        else:
            others = (cell for cell in column.values if cell not in coded)
            number = number_reader(others, table.decimal, table.uses_points)
        low, high = self.limits or (-np.inf, np.inf)

        def meaning(cell: str) -> float:
            value = np.nan if cell in coded else number(cell)
            if self.log and low <= value < 0:
                raise ValueError("is negative, but the feature has `log`; correct it, or list it under `missing`")
            return value

        values = table.parse(column, meaning, np.float64)
        outside = (values < low) | (values > high)
        values = np.where(outside, np.nan, values).astype(self.dtype)
        bounds = table.parse(column, is_bound, bool) & ~np.isnan(values)
        remarks = [
            (f"values are outside the limits {low:.15g} to {high:.15g}, so they count as not recorded", outside),
            ("values have < or > before their number, and are read as that number", bounds),
        ]
        flaw = f"over {_FAR} units of {self.unit:g} from the centre {self.centre:g}"
        fate = f"values are {flaw}; they are kept, so check their unit, and the feature's centre, unit and missing"
        return Reading(values, (np.abs(self.scaled(values)) > _FAR) & (not self.log), flaw, fate, None, remarks)

    def scaled(self, values: Array) -> Array:
        values = values.astype(self.dtype, copy=False)  # beside a date, they are stored with more digits than they have
        scaled = np.log2(1.0 + values.astype(float)) if self.log else (values - self.centre) / self.unit
        return np.where(np.isnan(scaled), 0, scaled)

    def fill(self, block: Array, values: Array) -> None:
        """Writes its columns of the design matrix, which start as zeros."""
        block[:, 0] = self.scaled(values)

    def times(self, weights: Array, values: Array) -> Array:
        """Its columns of the design matrix, times their weights."""
        product: Array = self.scaled(values).astype(np.float32).astype(float) * weights[0]
        return product

    @property
    def bins(self) -> int:
        """How many bins trees see. Bin 0 is for missing values."""
        return len(_CUTS) + 2

    def binned(self, values: Array) -> Array:
        return np.where(np.isnan(values), 0, np.searchsorted(_CUTS, self.scaled(values), "right") + 1)

    def groups(self, values: Array) -> dict[str, Array]:
        """The rows of each group, for the fairness figures."""
        cuts, values = self.group_cuts or [1 if self.log else self.centre], values.astype(self.dtype, copy=False)
        found = {f"under {cuts[0]:g}": values < cuts[0]}
        found |= {f"{low:g} to under {high:g}": (values >= low) & (values < high) for low, high in pairwise(cuts)}
        return found | {f"{cuts[-1]:g} and over": values >= cuts[-1], MISSING: np.isnan(values)}

    def made_up(self, rows: int, random: np.random.Generator) -> tuple[Array, Array]:
        """Made-up cells, and how far each lies from what is typical."""
        drawn = random.normal(size=rows)
        if self.log:
            return self._within(random.poisson(np.exp(drawn))), drawn
        values = self.centre + self.unit * drawn
        decimals = max(1 - int(np.floor(np.log10(self.unit))), 0)
        # A centre of 0 or more suggests a quantity that cannot be negative.
        return self._within((np.abs(values) if self.centre >= 0 else values).round(decimals)), drawn

    def _within(self, values: Array) -> Array:
        return values.clip(self.limits[0], self.limits[1]) if self.limits else values

    def settings(self) -> dict[str, Any]:
        """Its arguments, as a task file holds them."""
        found: dict[str, Any] = {"title": self.title}
        found |= {"log": True} if self.log else {"centre": _short(self.centre), "unit": _short(self.unit)}
        found["missing"] = list(self.missing)
        if self.group_cuts:
            found["group_cuts"] = [_short(cut) for cut in self.group_cuts]
        if self.limits:
            found["limits"] = [_short(limit) for limit in self.limits]
        return found


def _short(number: float) -> float:
    return int(number) if float(number).is_integer() else number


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


Feature: TypeAlias = Number | Category
