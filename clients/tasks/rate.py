"""A feature that stands for a column with many codes, by the outcome rate of each code."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import Any, NoReturn

import numpy as np

from aggregators.kernels.devices import Array
from aggregators.sums.rates import CELLS
from clients.errors import InputError
from clients.tables.cells import plain_value
from clients.tables.numbers import spelling
from clients.tables.table import Column, Table
from clients.tasks.feature_parts import as_texts, checked_column, set_fields
from clients.tasks.number import Number

_MADE_UP_CODES = 40


@dataclass(frozen=True)
class LearnedRate(Number):
    """A `Rate` as models see it: how far the log-odds of a row's code lie above the overall ones."""

    #: Most rates lie close to the overall one, and trees cut a number only an eighth of a unit apart.
    unit: float = 0.25

    @property
    def names(self) -> list[str]:
        return [f"{self.title} (per {self.unit:g} in log-odds)"]


@dataclass(frozen=True, init=False)
class Rate:
    """The outcome rate of each code in a column, such as a diagnosis. The run learns it, and the model keeps it.

    A training row gets its code's rate among other patients, so its own outcome is never in its features. A code of
    under 20 patients gets the overall rate. The column may be another feature's too.

    Args:
        *columns: The column with the codes. With several, each combination of their values is a code.
        title: Its name in reports and for `without`. By default, "rate of" and the columns.
        missing: Codes that stand for "not recorded", besides an empty cell, NA and the like. They share one rate.

    >>> from clients import US130
    >>> US130.adding(Rate("diag_1"), Rate("diag_1", "diag_2")).column_names[-2:]
    ['rate of diag_1 (per 0.25 in log-odds)', 'rate of diag_1 and diag_2 (per 0.25 in log-odds)']
    """

    columns: tuple[str, ...]
    title: str
    missing: tuple[str, ...]

    centre, unit, not_recorded = LearnedRate.centre, LearnedRate.unit, np.nan

    def __init__(self, *columns: str, title: str = "", missing: Sequence[str | float] = ()) -> None:
        if not columns or not all(isinstance(column, str) for column in columns):
            raise InputError('a rate needs the names of its columns, as in Rate("diag_1") or Rate("diag_1", "diag_2")')
        columns = tuple(dict.fromkeys(checked_column(column, "a rate's column") for column in columns))
        title = checked_column(title or f"rate of {' and '.join(columns)}", "a rate's title")
        set_fields(self, columns=columns, title=title, missing=as_texts(missing, f"feature {title}: missing"))

    @property
    def column(self) -> str:
        """What the task knows it by. Its columns' names will not do, since other features may have them."""
        return self.title

    @cached_property
    def learned(self) -> LearnedRate:
        return LearnedRate(self.title)

    @property
    def names(self) -> list[str]:
        """Of its columns in the design matrix."""
        return self.learned.names

    @property
    def bins(self) -> int:
        return self.learned.bins

    def cells(self, table: Table, columns: Sequence[Column], as_code: Callable[[str, str], str]) -> Array:
        """Each row's cell, and NaN where no code is recorded. `as_code` is the task's."""
        missing = set(map(spelling, self.missing))

        def code(column: str, text: str) -> str:
            spelled = spelling(as_code(column, text)) if plain_value(text) else ""
            return "" if spelled in missing else spelled

        codes = [table.parse(one, partial(code, name), object) for name, one in zip(self.columns, columns, strict=True)]
        joined = reduce(lambda first, second: first + " " + second, codes)  # a spelling has no spaces
        return table.parse(Column.of(self.title, joined), _cell, np.float32)

    def _unlearned(self, *_: Array) -> NoReturn:
        raise InputError(
            f"feature {self.title}: has no values until a run learns them; score these rows with a trained model's "
            "predict, or use a task without it"
        )

    fill = times = binned = groups = _unlearned

    def made_up(self, rows: int, random: np.random.Generator) -> tuple[Array, Array]:
        """Made-up cells for one of its columns, and how far each lies from what is typical."""
        drawn = random.integers(_MADE_UP_CODES, size=rows)
        return np.array([f"C{code}" for code in drawn], object), random.normal(size=_MADE_UP_CODES)[drawn]

    def settings(self) -> dict[str, Any]:
        """Its arguments, as a task file holds them. There, the title heads its section."""
        return {"rate_of": list(self.columns), "missing": list(self.missing)}


def _cell(code: str) -> float:
    """Saved models depend on this hash. It leaves cell 0 to the rows without a code."""
    if not code.strip():
        return np.nan
    return 1 + int.from_bytes(hashlib.sha256(code.encode(errors="replace")).digest()[:8]) % (CELLS - 1)
