"""A feature that is a measurement or a count."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import pairwise
from numbers import Real
from typing import Any

import numpy as np

from aggregators.kernels.devices import Array
from clients.errors import InputError
from clients.tables.cells import plain_value
from clients.tables.numbers import MAX_NUMBER, is_bound, lone_number_reader, spelling
from clients.tables.table import Column, Table
from clients.tasks.feature_parts import MISSING, Reading, as_texts, checked_column, checked_name, set_fields

#: Where trees may cut a scaled number: an eighth of a unit apart at the centre, and wider out to 27 units.
_CUTS = np.sinh(np.arange(-32, 33) / 8).round(3)
#: A value so many units from the centre is more likely a wrong unit, or a code for "not recorded".
_FAR = 20
#: With its centre so many units from 0, float32 would round a number by about a thousandth of a unit.
_OFF_CENTRE = 2**14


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
        indicator: Add a column that is 1 where it is not recorded, so that those rows need not pass for typical ones.

    >>> pressure = Number("sbp", "systolic pressure", centre=130, unit=20, missing=[0])
    >>> pressure.names
    ['systolic pressure (per 20)']
    >>> pressure.scaled(np.array([170.0, np.nan])).tolist()
    [2.0, 0.0]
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
    indicator: bool = False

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
        name = f"{self.title} (per doubling of 1 + it)" if self.log else f"{self.title} (per {self.unit:g})"
        return [name, f"{self.title}: {MISSING} (vs recorded)"] if self.indicator else [name]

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
            number = table.number_reader(cell for cell in column.values if cell not in coded)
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
        if self.indicator:
            block[:, 1] = np.isnan(values)

    def times(self, weights: Array, values: Array) -> Array:
        """Its columns of the design matrix, times their weights."""
        product: Array = self.scaled(values).astype(np.float32).astype(float) * weights[0]
        return product + weights[1] * np.isnan(values) if self.indicator else product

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
        return found | ({"indicator": True} if self.indicator else {})


def _short(number: float) -> float:
    return int(number) if float(number).is_integer() else number
