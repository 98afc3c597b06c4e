"""A table of text, with each column's distinct values stored once."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from operator import itemgetter

import numpy as np
import pandas as pd

from aggregators.errors import printable
from aggregators.kernels.devices import Array
from clients.errors import InputError
from clients.tables.cells import plain_value
from clients.tables.files import HEADER_SEARCH_ROWS, CommaSeparated, Rows, filled_width
from clients.tables.formats import text_rows
from clients.tables.header import Header, exact_name, letters, plain_name
from clients.tables.notes import Note
from clients.tables.numbers import decimal_marks, is_number, number_reader

#: As many as a spreadsheet can hold.
MAX_COLUMNS = 16_384
_CHUNK_ROWS = 5000


@dataclass(frozen=True)
class Column:
    header: str
    #: For each row, an index into `values`.
    codes: Array
    values: list[str]

    @classmethod
    def of(cls, header: str, cells: Array | pd.Series) -> "Column":
        codes, values = pd.factorize(cells)
        return cls(header, codes, list(values))

    def cells(self) -> Array:
        cells: Array = np.array(self.values, dtype=object)[self.codes]
        return cells


@dataclass(frozen=True)
class Table:
    name: str
    #: The whole header.
    titles: list[str]
    #: Only those that the task needs, so that the others cost nothing.
    columns: list[Column]
    #: Each row's number in the file.
    numbers: Array
    notes: list[Note]
    comma_separated: bool = False
    #: The decimal mark that the task states, if any.
    decimal: str | None = None
    #: Under `epsilon`, no cell may decide how another row is read, nor get the whole table refused.
    private: bool = False

    def __len__(self) -> int:
        return len(self.numbers)

    @cached_property
    def _by_name(self) -> dict[str, list[Column]]:
        columns: dict[str, list[Column]] = {}
        for column in self.columns:
            columns.setdefault(plain_name(column.header), []).append(column)
        return columns

    @cached_property
    def _shown_marks(self) -> set[str]:
        recorded = ([value for value in column.values if plain_value(value)] for column in self.columns)
        return decimal_marks(value for values in recorded if all(map(is_number, values)) for value in values)

    def number_reader(self, cells: Iterable[str]) -> Callable[[str], float]:
        """Reads these cells of one column. What they leave open about 1,234, the task and the other columns decide."""
        return number_reader(cells, self.decimal, lambda: self._shown_marks, self.comma_separated)

    def _named(self, name: str, may_stand_in: Callable[[str], bool]) -> list[Column]:
        alike = self._by_name.get(plain_name(name), [])
        exact = [column for column in alike if exact_name(column.header) == exact_name(name)]
        return exact or [column for column in alike if may_stand_in(column.header)]

    def find(self, name: str, *aliases: str, may_stand_in: Callable[[str], bool] = bool) -> Column | None:
        """The first column of these names that holds a value: the platform's export has empty namesakes.

        An exact header wins. Without one, a header may differ in case, spacing and separators, if `may_stand_in`.
        """
        named = [self._named(alias, may_stand_in) for alias in (name, *aliases)]
        if self.private:
            if any(len({exact_name(column.header) for column in group}) > 1 for group in named):
                raise InputError(f"{self.name}: has two different columns named {name}; remove one")
            return _first_filled([column for group in named for column in group])
        for group in named:
            filled = [column for column in group if any(map(plain_value, column.values))]
            if any(not np.array_equal(column.cells(), filled[0].cells()) for column in filled[1:]):
                raise InputError(f"{self.name}: has two different columns named {name}; remove one")
            if filled:
                return filled[0]
        return next((group[0] for group in named if group), None)

    def near(self, name: str) -> str | None:
        """A header that differs from this name only in its case and punctuation, for a message to suggest."""
        return next((column.header for column in self.columns if letters(column.header) == letters(name)), None)

    def complaint(self, column: Column, code: int, cause: object) -> InputError:
        """An error that points at the first cell with this value."""
        number = self.numbers[(column.codes == code).argmax()]
        cell = printable(column.values[code].strip(), 40)
        return InputError(f"{self.name}, row {number}, column {printable(column.header)}: '{cell}' {cause}")

    def parse(self, column: Column, meaning: Callable[[str], object], dtype: type) -> Array:
        """The meaning of each row's cell, worked out once for each distinct value.

        A cell for which `meaning` raises `ValueError` gets the table refused. In a private one, it counts as empty.
        """
        meanings = []
        for code, value in enumerate(column.values):
            try:
                meanings.append(meaning(value))
            except ValueError as cause:
                if not self.private:
                    raise self.complaint(column, code, cause) from None
                meanings.append(meaning(""))
        parsed: Array = np.array(meanings, dtype)[column.codes]
        return parsed


def _first_filled(columns: list[Column]) -> Column | None:
    """One column, in which each row has its own first cell with a value among these."""
    if len(columns) < 2:
        return columns[0] if columns else None
    cells = columns[-1].cells()
    for column in reversed(columns[:-1]):
        filled = np.array([bool(plain_value(value)) for value in column.values])[column.codes]
        cells = np.where(filled, column.cells(), cells)
    return Column.of(columns[0].header, cells)


def _header(rows: Rows, name: str, wanted: Header) -> list[str]:
    for number, row in islice(rows, HEADER_SEARCH_ROWS):
        if (filled := len(row) - row.count("")) > MAX_COLUMNS:
            raise InputError(
                f"{name}, row {number}: has {filled:,} columns, and the limit is {MAX_COLUMNS:,}; "
                "keep only the columns that are needed, and check that the table is not turned on its side"
            )
        if wanted.is_in(row):
            return row
    raise InputError(f"{name}: has no header row with {wanted.wanted}; {wanted.fix}")


def _known_places(header: list[str], wanted: Header) -> list[int]:
    return [place for place, cell in enumerate(header) if cell and wanted.keeps(cell)]


def _records(rows: Rows, header: list[str], name: str, wanted: Header, skipped: Counter[str]) -> Rows:
    """The rows with data. Each reaches the last known column, and may stop short of the header's end."""
    width, needed = len(header), _known_places(header, wanted)[-1] + 1
    titles, filler = header[:needed], "?" if wanted.reads_dashes else "-?"
    for number, row in rows:
        if not any(cell.strip().strip(filler) for cell in filter(None, row)):
            skipped["empty"] += 1
        elif row[:needed] == titles:
            skipped["repeated header"] += 1
        elif len(row) < needed or any(cell.strip() for cell in row[width:]):
            raise InputError(
                f"{name}, row {number}: has {len(row)} cells, but the header has {width}; "
                "complete or remove the row, and quote any value that holds the separator"
            )
        else:
            yield number, row


def read_table(rows: Rows, name: str, wanted: Header) -> Table:
    try:
        return _read_table(rows, name, wanted)
    except MemoryError:
        raise InputError(f"{name}: does not fit in this computer's memory; split it into smaller files") from None


def _read_table(rows: Rows, name: str, wanted: Header) -> Table:
    header = _header(rows, name, wanted)
    places = _known_places(header, wanted)
    skipped: Counter[str] = Counter()
    cells_of = itemgetter(*places)
    records = ((number, cells_of(row)) for number, row in _records(rows, header, name, wanted, skipped))
    known: list[dict[str, int]] = [{} for _ in places]
    numbers, chunks = [], []
    while chunk := list(islice(records, _CHUNK_ROWS)):
        cells = np.array([row for _, row in chunk], dtype=object).reshape(len(chunk), -1)
        numbers.append(np.array([number for number, _ in chunk]))
        chunks.append(np.stack([_coded(column, seen) for column, seen in zip(cells.T, known, strict=True)]))
    if not chunks:
        raise InputError(f"{name}: has a header but no rows; export it again")
    codes = np.concatenate(chunks, axis=1)
    columns = [Column(header[at].strip(), row, list(seen)) for at, row, seen in zip(places, codes, known, strict=True)]
    notes = [Note(f"skipped {{count}} {kind} rows", name, count) for kind, count in skipped.items()]
    titles = [title.strip() for title in filter(None, header)]
    return Table(name, titles, columns, np.concatenate(numbers), notes, isinstance(header, CommaSeparated))


def whole_rows(rows: Rows, name: str, wanted: Header) -> Iterator[list[str]]:
    """The header, then the rows that `read_table` takes, with all their cells but any empty padding."""
    header = _header(rows, name, wanted)
    named = filled_width(header)
    yield [title.strip() for title in header]
    for _, row in _records(rows, header, name, wanted, Counter()):
        yield row[: max(named, filled_width(row))]


def _coded(cells: Array, seen: dict[str, int]) -> Array:
    codes, distinct = pd.factorize(cells)
    coded: Array = np.array([seen.setdefault(value, len(seen)) for value in distinct], np.int32)[codes]
    return coded


def frame_rows(frame: pd.DataFrame) -> Rows:
    """A DataFrame's rows, as a file would have given them. An index counts as columns if it has names."""
    if levels := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(levels)
    yield from enumerate(text_rows(frame), 1)
