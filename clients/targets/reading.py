"""Reading the numbers of an outcome: a measurement, a count, an exposure or a time."""

from collections.abc import Callable, Sequence

import numpy as np

from aggregators.kernels.devices import Array
from clients.tables.cells import plain_value
from clients.tables.notes import Note
from clients.tables.numbers import is_bound, is_number, spelling
from clients.tables.table import Column, Table


def read_numbers(
    table: Table,
    column: Column,
    notes: list[Note],
    missing: Sequence[str] = (),
    flaw: Callable[[float], str | None] = lambda value: None,
) -> Array:
    """Each row's number, and NaN for none. A number with a `flaw` gets the table refused, with its row."""
    codes = set(map(spelling, missing))
    recorded = {cell for cell in column.values if plain_value(cell) and spelling(cell) not in codes}
    number = table.number_reader(recorded)

    def meaning(cell: str) -> float:
        if cell not in recorded:
            return np.nan
        if not is_number(cell):
            raise ValueError("is not a number; correct it, or empty the cell")
        if cause := flaw(value := number(cell)):
            raise ValueError(cause)
        return value

    values = table.parse(column, meaning, np.float64)
    note_rows(table, column, table.parse(column, is_bound, bool), "values have < or >, which is ignored", notes)
    return values


def read_times(table: Table, column: Column, notes: list[Note]) -> Array:
    cause = "is not above 0, as a time or an exposure must be; correct it, or write a small one such as 0.5"
    return read_numbers(table, column, notes, flaw=lambda value: None if value > 0 else cause)


def note_rows(table: Table, column: Column, rows: Array, text: str, notes: list[Note]) -> None:
    if rows.any():
        notes.append(Note.counting(int(rows.sum()), text, table.name, column.header, int(table.numbers[rows.argmax()])))
