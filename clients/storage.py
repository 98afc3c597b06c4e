"""Writing files so that a failure leaves the old ones or the new ones, and users' text stays text."""

import csv
import errno
import io
import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import pandas as pd

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
#: A number stays a number, and a grade such as ++ stays that grade. Neither can run anything.
_NUMBER = re.compile(r" *[+-]?[0-9.,]*(?:(?<=[0-9.,])[eE][+-]?[0-9]+)? *|-[iI]nf|\++|-+")
#: Both exist in a folder only while its files are replaced, or after the process that did so was killed.
_LOCK, _WORK = ".us130-lock", ".us130-saving"
#: Among the files that were moved aside, this one lists the new files that have begun to take their place.
_PLACED = ".placed.json"
_LOCK_SECONDS = 120


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """A failed write names no file, or a draft that the user never sees. This makes it name `path`."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


def _write(path: Path, text: str) -> None:
    with path.open("w", encoding="utf-8", errors="replace", newline="") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())


def write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    with naming(path):
        try:
            _write(draft, text)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    lock = filelock.FileLock(folder / _LOCK, timeout=_LOCK_SECONDS)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise OSError(errno.EBUSY, "another run is still writing there", str(folder)) from None
    try:
        yield
    finally:
        # Whoever waits on a removed lock file starts again with a new one. Windows refuses to remove an open file.
        with suppress(OSError):
            (folder / _LOCK).unlink()
        lock.release()


def _placed(file: Path) -> list[str]:
    """Without this list, new files cannot be told from old ones, and a guess might remove a file for good."""
    with suppress(ValueError, RecursionError):
        names = json.loads(file.read_bytes())
        if isinstance(names, list) and all(isinstance(name, str) and "\0" not in name for name in names):
            return names
    cause = f"is damaged, so an interrupted save cannot be undone; take back the files beside it, and remove {_WORK}"
    raise OSError(errno.EINVAL, cause, str(file))


def _undo(folder: Path) -> None:
    """Puts back the files of a replacement that did not finish. It may itself be cut short and repeated."""
    work = folder / _WORK
    old = work / "old"
    if old.is_dir() and not (work.is_symlink() or old.is_symlink()):
        if (old / _PLACED).exists():
            for name in _placed(old / _PLACED):
                (folder / Path(name).name).unlink(missing_ok=True)
            (old / _PLACED).unlink()
        for file in list(old.iterdir()):
            file.replace(folder / file.name)
    shutil.rmtree(work, ignore_errors=True)


def restore(folder: Path) -> None:
    """Before a folder is read: waits for a replacement that is under way, or undoes one that was killed."""
    if (folder / _WORK).exists() and os.access(folder, os.W_OK):
        with _locked(folder):
            _undo(folder)


def _swap(folder: Path, texts: Mapping[str, str], outdated: Iterable[str]) -> None:
    work = folder / _WORK
    new, old = work / "new", work / "old"
    with naming(folder):
        new.mkdir(parents=True)
        old.mkdir()
    for name, text in texts.items():
        with naming(folder / name):
            _write(new / name, text)
    with naming(folder):
        _write(work / _PLACED, json.dumps(list(texts)))
    # Every old file leaves before the first new one arrives, so that not even a kill can leave the two side by side.
    for name in dict.fromkeys([*outdated, *texts]):
        with naming(folder / name):
            if (folder / name).is_dir():
                raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
            if os.path.lexists(folder / name):
                (folder / name).replace(old / name)
    (work / _PLACED).replace(old / _PLACED)
    for name in texts:
        with naming(folder / name):
            (new / name).replace(folder / name)
    old.replace(work / "replaced")  # from here on there is nothing to undo


def replace_files(folder: Path, texts: Mapping[str, str], outdated: Callable[[], Iterable[str]] = tuple) -> None:
    """Writes several files as one: if anything fails, the folder keeps what it had. Other files are not touched.

    `texts` holds each file's text by its name. `outdated` names further files to remove. It is called once no
    other writer can change the folder, and may raise to refuse.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        _undo(folder)
        try:
            _swap(folder, texts, outdated())
        finally:
            _undo(folder)


def json_text(content: Any) -> str:
    return json.dumps(content, indent=1, allow_nan=False) + "\n"


def inert(cell: Any) -> Any:
    """A spreadsheet would run a cell that starts like a formula; an apostrophe makes it text."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell


def csv_text(table: pd.DataFrame) -> str:
    safe = table.apply(lambda column: column.map(inert) if column.dtype == object else column)
    # CRLF, because only then is a cell that holds a lone carriage return quoted.
    text: str = safe.rename(columns=inert).to_csv(index=False, lineterminator="\r\n")
    return text


def csv_line(cells: Iterable[str]) -> str:
    line = io.StringIO()
    csv.writer(line).writerow(map(inert, cells))
    return line.getvalue()


def write_csv(path: Path, table: pd.DataFrame) -> None:
    write_atomically(path, csv_text(table))
