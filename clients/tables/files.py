"""From a path to rows of text: CSV in any common dialect and encoding, .xlsx, a zip or a folder."""

import codecs
import csv
import io
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path, PurePosixPath

from aggregators.errors import printable
from clients.errors import InputError
from clients.tables.columns import KNOWN_NAMES, plain_name

#: Each row with its number in the file, as a spreadsheet would show it.
Rows = Iterator[tuple[int, list[str]]]

MAX_FILE_BYTES = 2 << 30
HEADER_SEARCH_ROWS = 100
_SUFFIXES = (".csv", ".tsv", ".xlsx")
_NOT_WORTH_A_NOTE = ("readme", "license", "thumbs", "desktop")
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, NotImplementedError)


@dataclass(frozen=True)
class Source:
    """One table's file, not yet read."""

    name: str
    read: Callable[[], bytes]

    def rows(self) -> Rows:
        try:
            data = self.read()
        except (OSError, *_ZIP_ERRORS) as error:
            raise InputError(f"{self.name}: cannot be read ({printable(error)}); save it again") from None
        if data.startswith(b"\xd0\xcf\x11\xe0"):
            raise InputError(f"{self.name}: is an old or encrypted Excel file; save it as .xlsx or CSV")
        return _sheet_rows(data, self.name) if data.startswith(b"PK\x03\x04") else _text_rows(data, self.name)


def _known_columns(cells: Iterable[str]) -> int:
    return sum(plain_name(cell) in KNOWN_NAMES for cell in cells)


def is_header(row: Iterable[str]) -> bool:
    return _known_columns(row) >= 5


def _is_clutter(path: PurePosixPath) -> bool:
    hidden = any(part.startswith((".", "__MACOSX", "~$")) for part in path.parts)
    return hidden or path.stem.lower() == "ids_mapping"


def _is_table(source: Source, suffix: str) -> bool:
    """Excel saves tab-separated tables as .txt, but so are people's notes: its header decides."""
    if suffix.lower() != ".txt":
        return suffix.lower() in _SUFFIXES
    try:
        return any(is_header(row) for _, row in islice(source.rows(), HEADER_SEARCH_ROWS))
    except InputError:
        return False


def _check_size(name: str, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(f"{name}: holds more than {MAX_FILE_BYTES >> 30} GB; split it into smaller files")


def _read_file(path: Path) -> bytes:
    _check_size(printable(path.name), path.stat().st_size)
    return path.read_bytes()


def _read_member(path: Path, member: zipfile.ZipInfo) -> bytes:
    _check_size(printable(member.filename), member.file_size)
    with zipfile.ZipFile(path) as archive:
        return archive.read(member)


def _contents(path: Path) -> dict[str, Callable[[], bytes]] | None:
    """What a folder or a zip holds, by name; None for any other file."""
    if path.is_dir():
        return {file.name: partial(_read_file, file) for file in path.iterdir()}
    if not zipfile.is_zipfile(path):
        return None
    with zipfile.ZipFile(path) as archive:
        members = {m.filename: partial(_read_member, path, m) for m in archive.infolist() if not m.is_dir()}
    return None if "[Content_Types].xml" in members else dict(members)


def sources(path: Path) -> tuple[list[Source], list[str]]:
    """The tables at a path, and a note of what else is there. A folder or a zip may hold one table a clinic."""
    if not path.exists():
        raise InputError(f"{printable(path)}: does not exist; check the path")
    try:
        contents = _contents(path)
    except (OSError, *_ZIP_ERRORS) as error:
        raise InputError(f"{printable(path)}: cannot be read ({printable(error)}); save it again") from None
    if contents is None:
        return [Source(printable(path.name), partial(_read_file, path))], []
    found: list[Source] = []
    others: list[str] = []
    for name in sorted(contents):
        file, source = PurePosixPath(name), Source(printable(name), contents[name])
        if _is_clutter(file):
            continue
        if _is_table(source, file.suffix):
            found.append(source)
        elif file.stem.lower() not in _NOT_WORTH_A_NOTE:
            others.append(source.name)
    if not found:
        raise InputError(f"{printable(path)}: holds no .csv, .tsv or .xlsx file; put the tables directly in it")
    passed_over = printable(", ".join(others), 500)
    return found, [f"not read: {passed_over}; save any clinic's table among them as CSV or .xlsx"] * bool(others)


def _encoding(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if data[:400].count(0) > len(data[:400]) // 3:
        return "utf-16-le" if data[0] else "utf-16-be"
    try:
        data.isascii() or data.decode("utf-8")
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8-sig"


def _text_rows(data: bytes, name: str) -> Rows:
    text = io.TextIOWrapper(io.BytesIO(data), _encoding(data), errors="replace", newline="")
    first_lines = [line[:10_000] for line in islice(text, HEADER_SEARCH_ROWS)] or [""]
    delimiter = max(",;\t|", key=lambda mark: max(_known_columns(line.split(mark)) for line in first_lines))
    text.seek(0)
    number = 0
    try:
        for number, row in enumerate(csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True), 1):
            yield number, row
    except csv.Error as error:
        raise InputError(f"{name}, row {number + 1}: is not valid CSV ({error}); check its quotes") from None


def _sheet_rows(data: bytes, name: str) -> Rows:
    import openpyxl

    def texts(rows: Iterable[tuple[object, ...]]) -> Iterator[list[str]]:
        return (["" if cell is None else str(cell) for cell in row] for row in rows)

    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            _check_size(name, sum(member.file_size for member in archive.infolist()))
        with warnings.catch_warnings(action="ignore"):  # about styles, which we do not read
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
        sheets = []
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # some programs declare a wrong size
            if any(is_header(row) for row in texts(islice(sheet.values, HEADER_SEARCH_ROWS))):
                sheets.append(sheet)
        if len(sheets) > 1:
            raise InputError(f"{name}: has {len(sheets)} sheets with US-130 columns; keep one in each file")
        for sheet in sheets:
            yield from enumerate(texts(sheet.values), 1)
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on whatever its parsers raise
        raise InputError(f"{name}: is a damaged .xlsx or zip file ({printable(error, 80)}); save it again") from None
