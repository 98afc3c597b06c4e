"""A table of text, with each column's distinct values stored once."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from operator import itemgetter

import numpy as np
import pandas as pd

from aggregators.errors import printable
from aggregators.kernels.devices import Array
from clients.errors import InputError
from clients.tables.cells import plain_value
from clients.tables.files import HEADER_SEARCH_ROWS, Rows, filled_width
from clients.tables.header import Header, plain_name
from clients.tables.notes import Note

#: As many as a spreadsheet can hold.
MAX_COLUMNS = 16_384
_CHUNK_ROWS = 5000


@dataclass(frozen=True)
class Column:
    header: str
    #: For each row, an index into `values`.
    codes: Array
    values: list[str]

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

    def __len__(self) -> int:
        return len(self.numbers)

    def find(self, name: str, *aliases: str) -> Column | None:
        """The first column of these names that holds a value: the platform's export has empty namesakes."""
        named = [
            [column for column in self.columns if plain_name(column.header) == plain_name(alias)]
            for alias in (name, *aliases)
        ]
        for group in named:
            filled = [column for column in group if any(map(plain_value, column.values))]
            if any(not np.array_equal(column.cells(), filled[0].cells()) for column in filled[1:]):
                raise InputError(f"{self.name}: has two different columns named {name}; remove one")
            if filled:
                return filled[0]
        return next((group[0] for group in named if group), None)

    def complaint(self, column: Column, code: int, cause: object) -> InputError:
        """An error that points at the first cell with this value."""
        number = self.numbers[(column.codes == code).argmax()]
        cell = printable(column.values[code].strip(), 40)
        return InputError(f"{self.name}, row {number}, column {printable(column.header)}: '{cell}' {cause}")

    def parse(self, column: Column, meaning: Callable[[str], object], dtype: type) -> Array:
        """The meaning of each row's cell, worked out once for each distinct value."""
        meanings = []
        for code, value in enumerate(column.values):
            try:
                meanings.append(meaning(value))
            except ValueError as cause:
                raise self.complaint(column, code, cause) from None
        parsed: Array = np.array(meanings, dtype)[column.codes]
        return parsed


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
    titles = header[:needed]
    for number, row in rows:
        if not any(cell.strip().strip("-?") for cell in filter(None, row)):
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
    return Table(name, [title.strip() for title in filter(None, header)], columns, np.concatenate(numbers), notes)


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
    yield 1, [str(name) for name in frame.columns]
    records: Iterator[tuple[object, ...]] = frame.itertuples(index=False, name=None)
    for number, record in enumerate(records, 2):
        yield number, [str(cell) for cell in record]
