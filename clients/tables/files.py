"""From a path to rows of text: CSV in any common dialect and encoding, .xlsx and others, a zip or a folder."""

import bz2
import csv
import gzip
import io
import lzma
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path, PurePosixPath
from typing import Any

from aggregators.errors import printable
from clients.errors import InputError
from clients.storage import restore
from clients.tables.formats import READERS, UNREAD, read_frame, text_rows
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
_HEADER_SEARCH_BYTES = 2 << 20
_WIDE_ENCODINGS = ("utf_32_le", "utf_32_be", "utf_16_le", "utf_16_be")
_PACKED: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
#: How far to the right of its header a sheet is read.
_SHEET_MARGIN = 20
_SUFFIXES = (".csv", ".tsv", ".xlsx")
#: In a folder these count only if it has none of the above, since a table often lies beside the file that it came from.
_OTHER_SUFFIXES = (".dta", ".sas7bdat", ".xpt", ".csv.gz", ".tsv.gz")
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
        file = PurePosixPath(self.name.lower())
        suffix = PurePosixPath(file.stem).suffix if file.suffix in _PACKED else file.suffix
        if suffix in UNREAD:
            raise InputError(f"{self.name}: is {UNREAD[suffix]}, which is not read; save it as CSV")
        try:
            data = _unpacked(self.read(), file.suffix, self.name)
        except (OSError, *_ZIP_ERRORS) as error:
            raise InputError(f"{self.name}: cannot be read ({printable(error)}); save it again") from None
        if data.startswith(b"\xd0\xcf\x11\xe0"):
            raise InputError(f"{self.name}: is an old or encrypted Excel file; save it as .xlsx or CSV")
        if suffix in READERS:
            yield from enumerate(text_rows(read_frame(data, suffix, self.name)), 1)
        else:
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


def _most_unpacked(packed: int) -> int:
    return max(MAX_EXPANSION * packed, _SMALL_BYTES)


def _check_expansion(name: str, packed: int, sizes: Iterable[int]) -> None:
    if sum(sizes) > _most_unpacked(packed):
        raise InputError(
            f"{name}: unpacks to over {MAX_EXPANSION} times its size, which is the limit; give its tables as plain CSV"
        )


def _unpacked(data: bytes, suffix: str, name: str) -> bytes:
    if suffix not in _PACKED:
        return data
    with _PACKED[suffix](io.BytesIO(data)) as file:
        content: bytes = file.read(min(_most_unpacked(len(data)), MAX_FILE_BYTES) + 1)
    _check_size(name, len(content))
    _check_expansion(name, len(data), [len(content)])
    return content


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
    if path.suffix.lower() in UNREAD or not zipfile.is_zipfile(path):
        return None
    archive = zipfile.ZipFile(io.BytesIO(_read_file(path)))
    members = {member.filename: member for member in archive.infolist() if not member.is_dir()}
    if "[Content_Types].xml" in members:
        return None
    suffixes = (*_SUFFIXES, *_OTHER_SUFFIXES, ".txt")
    tables = (member.file_size for name, member in members.items() if name.lower().endswith(suffixes))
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
    others: list[Source] = []
    for name in sorted(contents):
        file, source = PurePosixPath(name), Source(printable(name), contents[name], header)
        if _is_clutter(file):
            continue
        if _is_table(source, file.suffix):
            found.append(source)
        elif file.stem.lower() not in _NOT_WORTH_A_NOTE:
            others.append(source)
    if not found:
        found = [source for source in others if source.name.lower().endswith(_OTHER_SUFFIXES)]
        others = [source for source in others if not source.name.lower().endswith(_OTHER_SUFFIXES)]
    if not found:
        raise InputError(f"{printable(path)}: holds no .csv, .tsv or .xlsx file; put the tables directly in it")
    if len(found) > MAX_FILES:
        raise InputError(f"{printable(path)}: holds {len(found):,} tables, and the limit is {MAX_FILES:,}; join some")
    if not others:
        return found, []
    passed_over = printable(", ".join(source.name for source in others), 500)
    return found, [Note(f"not read: {passed_over}; save any clinic's table among them as CSV or .xlsx")]


def _decoded(line: bytes) -> str:
    """Windows-1252 also stands for the other code pages, which differ from it only in letters beyond ASCII."""
    try:
        return line.decode()
    except UnicodeDecodeError:
        return line.decode("cp1252", "replace")


def _lines(data: bytes, wide: str | None) -> Iterator[str]:
    """Each line is decoded by itself. A guess from all bytes would let one patient's cell garble everyone else's."""
    lines: Iterator[str] = io.TextIOWrapper(io.BytesIO(data), wide or "latin_1", errors="replace", newline="")
    if not wide:
        lines = (line if line.isascii() else _decoded(line.encode("latin_1")) for line in lines)
    return (line.removeprefix("\ufeff") for line in lines)


def _dialect(data: bytes, header: Header) -> tuple[str | None, str]:
    """The wide encoding, if any, and the delimiter under which the header has the most columns that we know."""
    start = data[:_HEADER_SEARCH_BYTES]
    encodings = (*_WIDE_ENCODINGS, None) if b"\0" in start else (None,)
    heads = {wide: list(islice(_lines(start, wide), HEADER_SEARCH_ROWS)) for wide in encodings}
    known = {
        (wide, delimiter): max((header.known_columns(line.split(delimiter)) for line in lines), default=0)
        for wide, lines in heads.items()
        for delimiter in ",;\t|"
    }
    best = max(known, key=known.__getitem__)
    # R's write.table puts spaces between cells. So does any title, which is why they are tried last.
    if known[best] < header.needed and any(
        header.is_in(line.split()) and not set(line) & set(",;\t|") for line in heads[None]
    ):
        return None, " "
    return best


def _csv_rows(lines: Iterator[str], delimiter: str, name: str) -> Rows:
    number = 0
    try:
        for number, row in enumerate(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), 1):
            yield number, row
    except csv.Error as error:
        raise InputError(f"{name}, row {number + 1}: is not valid CSV ({error}); check its quotes") from None


def _have_row_names(rows: list[list[str]], width: int) -> bool:
    """R starts each row with a name of its own, and gives those names no cell in the header."""
    if not rows or any(len(row) != width + 1 for row in rows):
        return False
    return len({row[0] for row in rows}) == len(rows) and any(row[-1].strip() for row in rows)


def _text_rows(data: bytes, name: str, header: Header) -> Rows:
    wide, delimiter = _dialect(data, header)
    rows = _csv_rows(_lines(data, wide), delimiter, name)
    for number, titles in rows:
        if header.is_in(titles):
            break
        yield number, titles
    else:
        return
    ahead = list(islice(rows, HEADER_SEARCH_ROWS))
    # Unquoted decimal commas add a cell to each row too. R can be told from that by the quotes around its header.
    may_be_named = delimiter != "," or next(_lines(data, wide)).startswith('"')
    named = may_be_named and _have_row_names([row for _, row in ahead if row], len(titles))
    titles = ["", *titles] if named else titles
    yield number, CommaSeparated(titles) if delimiter == "," else titles
    for number, row in chain(ahead, rows):
        # In these files, a cell that is lacking may be anywhere in its row, and the later ones would move up.
        if (named or delimiter == " ") and 0 < len(row) < len(titles):
            raise InputError(
                f"{name}, row {number}: has {len(row)} cells, and the others have {len(titles)}; write NA where "
                "a value is missing, or save the table as CSV"
            )
        yield number, row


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
            _check_expansion(name, len(data), (member.file_size for member in archive.infolist()))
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
