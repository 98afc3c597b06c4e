"""The sample's columns, each joined over all its files, with what their cells hold."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from aggregators.errors import printable
from aggregators.kernels.devices import Array
from clients.errors import InputError
from clients.tables.cells import plain_value
from clients.tables.header import Header, exact_name, is_unnamed, plain_name
from clients.tables.numbers import decimal_marks, is_bound, is_number, number_reader, spelling
from clients.tables.table import Table, read_table
from us130_app.data.dataset import Data, find_rows


def _is_exact_number(cell: str) -> bool:
    return is_number(cell) and not is_bound(cell)


@dataclass(frozen=True)
class SampleColumn:
    name: str
    #: For each row, an index into `cells`.
    codes: Array
    #: The distinct cells.
    cells: list[str]
    #: The files that do not have it. Their rows are empty.
    lacking: list[str]
    decimal: str | None

    @cached_property
    def words(self) -> list[str]:
        """The words of its name, in lower case: patient and id, for PatientID."""
        return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", self.name).casefold())

    @cached_property
    def answers(self) -> list[str]:
        """What each distinct cell says, under the first of its spellings. Empty if it says nothing."""
        keys = [spelling(cell) for cell in self.cells]
        recorded = {key for key, cell in zip(keys, self.cells, strict=True) if plain_value(cell)}
        # Beside Mild and Severe, None is an answer. Beside numbers or a No, it is a program's word for an empty cell.
        if not any(_is_exact_number(key) or key in ("no", "n", "false", "none") for key in recorded):
            recorded.add("none")
        # Likewise, a dash is an answer only beside a plus.
        if any(re.fullmatch(r"\++|[1-4]\+", key) for key in recorded):
            recorded.add("-")
        first: dict[str, str] = {}
        return [
            first.setdefault(key, key if re.fullmatch(r"-?[0-9.]*", key) else " ".join(cell.split()))
            if key in recorded
            else ""
            for key, cell in zip(keys, self.cells, strict=True)
        ]

    @cached_property
    def counts(self) -> Counter[str]:
        """How many rows give each answer."""
        counts: Counter[str] = Counter()
        for answer, rows in zip(self.answers, np.bincount(self.codes).tolist(), strict=True):
            counts[answer] += rows
        del counts[""]
        return counts

    @cached_property
    def levels(self) -> Array:
        """Each row's answer as an index, and NaN for none."""
        places = {answer: place for place, answer in enumerate(self.counts)}
        levels: Array = np.array([places.get(answer, np.nan) for answer in self.answers], float)[self.codes]
        return levels

    @cached_property
    def _read(self) -> tuple[Array, dict[str, str]]:
        read, numbers, texts = number_reader(self.cells, self.decimal), np.full(len(self.cells), np.nan), {}
        for place, (cell, answer) in enumerate(zip(self.cells, self.answers, strict=True)):
            if answer and not is_number(cell):
                texts[answer] = "is not a number"
            elif answer:
                try:
                    numbers[place] = read(cell)
                except ValueError as cause:
                    texts[answer] = str(cause)
        return numbers[self.codes], texts

    @property
    def numbers(self) -> Array:
        """Each row's number, and NaN for none."""
        return self._read[0]

    @property
    def texts(self) -> dict[str, str]:
        """The answers that cannot be read as numbers, each with the cause."""
        return self._read[1]

    @cached_property
    def is_numeric(self) -> bool:
        """Whether most of its answers are written as numbers. Bounds alone, as in Normal, >7 and >8, are levels."""
        words = sum(self.counts[text] for text in self.texts if not is_number(text))
        return 2 * words <= self.counts.total() and any(map(_is_exact_number, self.counts))

    @cached_property
    def spelled(self) -> dict[str, int]:
        """`counts`, without case and spaces."""
        return {spelling(answer): rows for answer, rows in self.counts.items()}

    def first_row(self, answer: str) -> int:
        return int((self.codes == self.answers.index(answer)).argmax())


class Sample:
    """One table, or a folder of them."""

    def __init__(self, data: Data, outcome: str) -> None:
        wanted = f"the outcome's column, {printable(outcome, 80)}"
        header = Header(
            frozenset([outcome]), 1, wanted, "check --outcome", keeps_all=True, min_width=2, reads_dashes=True
        )
        _, producers, _ = find_rows(data, header)
        self.tables = [read_table(produce(), name, header) for name, produce in producers.items()]

    @cached_property
    def titles(self) -> list[str]:
        """Of all columns. One that a later file only spells differently is listed once."""
        titles: list[str] = []
        for table in self.tables:
            earlier = set(map(plain_name, titles))
            titles += dict.fromkeys(exact_name(title) for title in table.titles if plain_name(title) not in earlier)
        return titles

    @cached_property
    def decimal(self) -> str | None:
        """The decimal mark, if the columns of numbers agree on one, or else if commas separate the cells."""
        marks = {mark for table in self.tables for mark in _marks(table)}
        if not marks and all(table.comma_separated for table in self.tables):
            return "."
        return marks.pop() if len(marks) == 1 else None

    def title(self, name: str, flag: str) -> str:
        """The header of the column that the user named after `flag`."""
        alike = [title for title in self.titles if plain_name(title) == plain_name(name) and not is_unnamed(title)]
        if exact_name(name) in alike:
            return exact_name(name)
        if len(alike) != 1:
            choices = printable(", ".join(alike or self.titles), 1000)
            raise InputError(f"{flag}: the table has no column '{printable(name, 80)}'; choose from {choices}")
        return alike[0]

    def column(self, title: str) -> SampleColumn:
        found = [(table, table.find(title)) for table in self.tables]
        parts = [column.cells() if column else np.full(len(table), "", object) for table, column in found]
        codes, cells = pd.factorize(np.concatenate(parts))
        lacking = [table.name for table, column in found if column is None]
        return SampleColumn(title, codes, list(cells), lacking, self.decimal)

    def place(self, row: int) -> str:
        """Where a row of the joined columns lies, as a spreadsheet would number it."""
        for table in self.tables:
            if row < len(table):
                break
            row -= len(table)
        number = f"row {table.numbers[row]}"
        return f"{number} of {printable(table.name, 80)}" if len(self.tables) > 1 else number


def _marks(table: Table) -> set[str]:
    """Only columns of numbers count, since a code such as V45.81 has its point in any country."""
    recorded = ([cell for cell in column.values if plain_value(cell)] for column in table.columns)
    return decimal_marks(cell for cells in recorded if all(map(is_number, cells)) for cell in cells)
