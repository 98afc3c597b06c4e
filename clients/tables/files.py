"""From a path to rows of text: CSV in any common dialect and encoding, .xlsx, a zip or a folder."""

import codecs
import csv
import io
import lzma
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice, product
from pathlib import Path, PurePosixPath
from typing import Any

import charset_normalizer

from aggregators.errors import printable
from clients.errors import InputError
from clients.storage import restore
from clients.tables.header import Header
from clients.tables.notes import Note
from clients.tables.numbers import unmistakable

#: Each row with its number in the file, as a spreadsheet would show it.
Rows = Iterator[tuple[int, list[str]]]

MAX_FILE_BYTES = 2 << 30
MAX_FILES = 10_000
#: Tables pack to between a fifth and a twentieth of their size. An archive that unpacks to little is always read.
MAX_EXPANSION, _SMALL_BYTES = 200, 64 << 20
#: Rows times columns, because a sheet stores no empty cells, and so its size does not bound its extent.
MAX_SHEET_CELLS = 100_000_000
HEADER_SEARCH_ROWS = 100
ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be", "cp1252"]
#: How far to the right of its header a sheet is read.
_SHEET_MARGIN = 20
_SUFFIXES = (".csv", ".tsv", ".xlsx")
_NOT_WORTH_A_NOTE = ("readme", "license", "thumbs", "desktop")
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, NotImplementedError, lzma.LZMAError)


class CommaSeparated(list[str]):
    """The header row of a file with commas between its cells. Where decimals have commas, files have semicolons."""


@dataclass(frozen=True)
class Source:
    """One table's file, not yet read."""

    name: str
    read: Callable[[], bytes]
    header: Header

    def rows(self) -> Rows:
        try:
            data = self.read()
        except (OSError, *_ZIP_ERRORS) as error:
            raise InputError(f"{self.name}: cannot be read ({printable(error)}); save it again") from None
        if data.startswith(b"\xd0\xcf\x11\xe0"):
            raise InputError(f"{self.name}: is an old or encrypted Excel file; save it as .xlsx or CSV")
        rows_of = _sheet_rows if data.startswith(b"PK\x03\x04") else _text_rows
        yield from rows_of(data, self.name, self.header)


def filled_width(row: list[str]) -> int:
    """The length of a row without the empty cells at its end."""
    return next((len(row) - back for back, cell in enumerate(reversed(row)) if cell.strip()), 0)


def _is_clutter(path: PurePosixPath) -> bool:
    hidden = any(part.startswith((".", "__MACOSX", "~$")) for part in path.parts)
    return hidden or path.stem.lower() == "ids_mapping"


def _is_table(source: Source, suffix: str) -> bool:
    """Excel saves tab-separated tables as .txt, but so are people's notes: its header decides."""
    if suffix.lower() != ".txt":
        return suffix.lower() in _SUFFIXES
    try:
        return any(source.header.is_in(row) for _, row in islice(source.rows(), HEADER_SEARCH_ROWS))
    except InputError:
        return False


def _check_size(name: str, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(f"{name}: holds more than {MAX_FILE_BYTES >> 30} GB; split it into smaller files")


def _check_expansion(name: str, packed: int, members: Iterable[zipfile.ZipInfo]) -> None:
    if sum(member.file_size for member in members) > max(MAX_EXPANSION * packed, _SMALL_BYTES):
        raise InputError(
            f"{name}: unpacks to over {MAX_EXPANSION} times its size, which is the limit; give its tables as plain CSV"
        )


def _read_file(path: Path) -> bytes:
    _check_size(printable(path.name), path.stat().st_size)
    return path.read_bytes()


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    _check_size(printable(member.filename), member.file_size)
    with archive.open(member) as file:
        return file.read(member.file_size)  # without a size, a member that understates its own is unpacked whole


def _contents(path: Path) -> dict[str, Callable[[], bytes]] | None:
    """What a folder or a zip holds, by name; None for any other file."""
    if path.is_dir():
        restore(path)
        return {file.name: partial(_read_file, file) for file in path.iterdir()}
    if not zipfile.is_zipfile(path):
        return None
    archive = zipfile.ZipFile(io.BytesIO(_read_file(path)))
    members = {member.filename: member for member in archive.infolist() if not member.is_dir()}
    if "[Content_Types].xml" in members:
        return None
    tables = (member for name, member in members.items() if name.lower().endswith((*_SUFFIXES, ".txt")))
    _check_expansion(printable(path.name), path.stat().st_size, tables)
    return {name: partial(_read_member, archive, member) for name, member in members.items()}


def sources(path: Path, header: Header) -> tuple[list[Source], list[Note]]:
    """The tables at a path, and a note of what else is there. A folder or a zip may hold one table a clinic."""
    if not path.exists():
        raise InputError(f"{printable(path)}: does not exist; check the path")
    try:
        contents = _contents(path)
    except (OSError, *_ZIP_ERRORS) as error:
        raise InputError(f"{printable(path)}: cannot be read ({printable(error)}); save it again") from None
    if contents is None:
        return [Source(printable(path.name), partial(_read_file, path), header)], []
    found: list[Source] = []
    others: list[str] = []
    for name in sorted(contents):
        file, source = PurePosixPath(name), Source(printable(name), contents[name], header)
        if _is_clutter(file):
            continue
        if _is_table(source, file.suffix):
            found.append(source)
        elif file.stem.lower() not in _NOT_WORTH_A_NOTE:
            others.append(source.name)
    if not found:
        raise InputError(f"{printable(path)}: holds no .csv, .tsv or .xlsx file; put the tables directly in it")
    if len(found) > MAX_FILES:
        raise InputError(f"{printable(path)}: holds {len(found):,} tables, and the limit is {MAX_FILES:,}; join some")
    if not others:
        return found, []
    passed_over = printable(", ".join(others), 500)
    return found, [Note(f"not read: {passed_over}; save any clinic's table among them as CSV or .xlsx")]


def _text(data: bytes, encoding: str) -> io.TextIOWrapper:
    return io.TextIOWrapper(io.BytesIO(data), encoding, errors="replace", newline="")


def _dialect(data: bytes, header: Header) -> tuple[str, str]:
    """The encoding and the delimiter under which the header has the most columns that we know."""

    def known_columns(dialect: tuple[str, str]) -> int:
        encoding, delimiter = dialect
        lines = islice(_text(data, encoding), HEADER_SEARCH_ROWS)
        return max((header.known_columns(line[:10_000].split(delimiter)) for line in lines), default=0)

    # An encoding must fit all bytes, but it is ranked by the start alone, since cells may hold any jumble of letters.
    matches = charset_normalizer.from_bytes(
        data, steps=1, chunk_size=256, threshold=1, cp_isolation=ENCODINGS, preemptive_behaviour=False
    )
    # Windows-1252 also stands for the other code pages, which differ from it only in letters beyond ASCII.
    encodings = dict.fromkeys([*(match.encoding for match in matches), "cp1252"])
    return max(product(encodings, ",;\t|"), key=known_columns)


def _text_rows(data: bytes, name: str, header: Header) -> Rows:
    data = data.removeprefix(codecs.BOM_UTF8)
    encoding, delimiter = _dialect(data, header)
    text = _text(data, encoding)
    number = 0
    try:
        for number, row in enumerate(csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True), 1):
            yield number, CommaSeparated(row) if delimiter == "," and number <= HEADER_SEARCH_ROWS else row
    except csv.Error as error:
        raise InputError(f"{name}, row {number + 1}: is not valid CSV ({error}); check its quotes") from None


def _texts(row: Iterable[object]) -> list[str]:
    return ["" if cell is None else unmistakable(cell) for cell in row]


def _rows_under(sheet: Any, header: list[str], name: str) -> Rows:
    """A sheet's rows, as wide as its header but for padding, or wider where a value stands beyond it."""
    reach = filled_width(header) + _SHEET_MARGIN
    width = min(len(header), reach)
    for number, cells in enumerate(sheet.iter_rows(max_col=reach, values_only=True), 1):
        if number * reach > MAX_SHEET_CELLS:
            raise InputError(
                f"{name}: its sheet spans over {MAX_SHEET_CELLS:,} cells, which is the limit; save it as CSV"
            )
        row = [] if cells.count(None) == reach else _texts(cells)
        yield number, row[: width + filled_width(row[width:])]


def _sheet_rows(data: bytes, name: str, wanted: Header) -> Rows:
    import openpyxl

    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            _check_size(name, sum(member.file_size for member in archive.infolist()))
            _check_expansion(name, len(data), archive.infolist())
        with warnings.catch_warnings(action="ignore"):  # about styles, which we do not read
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
        sheets = []
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # some programs declare a wrong size
            if header := next(filter(wanted.is_in, map(_texts, islice(sheet.values, HEADER_SEARCH_ROWS))), None):
                sheets.append((sheet, header))
        if len(sheets) > 1:
            raise InputError(f"{name}: has {len(sheets)} sheets with {wanted.wanted}; keep one in each file")
        for sheet, header in sheets:
            yield from _rows_under(sheet, header, name)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # openpyxl passes on whatever its parsers raise
        raise InputError(f"{name}: is a damaged .xlsx or zip file ({printable(error, 80)}); save it again") from None
