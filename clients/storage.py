"""Writing files so that a crash leaves the old one or the new one, and users' text stays text."""

import json
import os
import re
import secrets
from pathlib import Path
from typing import Any

import pandas as pd

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?[0-9.,]*")


def write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        with draft.open("w", encoding="utf-8", errors="replace", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    write_atomically(path, json.dumps(content, indent=1, allow_nan=False) + "\n")


def inert(cell: Any) -> Any:
    """A spreadsheet would run a cell that starts like a formula; an apostrophe makes it text."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell


def write_csv(path: Path, table: pd.DataFrame) -> None:
    safe = table.apply(lambda column: column.map(inert) if column.dtype == object else column)
    # CRLF, because only then is a cell that holds a lone carriage return quoted.
    write_atomically(path, safe.rename(columns=inert).to_csv(index=False, lineterminator="\r\n"))
