"""The folder that a run or a comparison writes: where it is, and what it may replace."""

import os
import re
import secrets
import time
from collections.abc import Collection
from pathlib import Path

from aggregators.errors import printable
from clients.errors import InputError
from clients.storage import replace_files, restore

#: Of the JSON files in it.
FOLDER_VERSION = 1
RUNS_FILE = "runs.csv"
_JSON = rb'\{\s*"format_version"'
#: How each file of a run or a comparison begins.
_OPENINGS = {
    "model.json": _JSON,
    "adapted.json": _JSON,
    "settings.json": _JSON,
    "metrics.json": _JSON,
    "rounds.json": _JSON,
    "report.json": _JSON,
    "importance.csv": rb"feature,importance",
    "odds_ratios.csv": rb"feature,.*odds_ratio",
    "effects.csv": rb"feature,\w+,ci_low,ci_high,coefficient,",
    RUNS_FILE: rb"model,aggregator,attack,seed,(\w+),[\w,]+,local_\1,",
    "report.html": rb"(?s)<!doctype html>.*<title>Is the global model better",
}
RUN_FILES = tuple(_OPENINGS)
#: Few runs write these, and earlier releases wrote neither. So someone's own file of such a name is in no other's way.
_OCCASIONAL = (RUNS_FILE, "effects.csv")


def _is_ours(file: Path) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as opened:
        return re.match(_OPENINGS[file.name], opened.read(1000)) is not None


def require_writable(out: Path) -> None:
    existing = next(folder for folder in (out.absolute(), *out.absolute().parents) if folder.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"{printable(existing)} is not a folder that can be written; choose another --out")


def earlier_run(out: Path, written: Collection[str] = ()) -> list[str]:
    """The files of an earlier run or comparison, which may be replaced. Refuses someone's own file of such a name.

    `written` has those of the `_OCCASIONAL` files that are about to be written.
    """
    present = [name for name in _OPENINGS if (out / name).exists()]
    ours = [name for name in present if _is_ours(out / name)]
    if not any(name.endswith(".json") for name in ours):
        ours = []  # a report or a table on its own is a copy that someone chose to keep
    if foreign := [name for name in present if name not in ours and (name in written or name not in _OCCASIONAL)]:
        raise InputError(f"{printable(out / foreign[0])} is not from an earlier run; move it, or choose another folder")
    # A model without a run's other files was saved on its own, and a comparison has none to put in its place.
    if not {"settings.json", "metrics.json", "rounds.json"} & set(ours):
        return [name for name in ours if name != "model.json"]
    return ours


def write_folder(out: Path, texts: dict[str, str]) -> None:
    """Puts these files, by name, in place of the earlier run or comparison: all of them, or none."""
    replace_files(out, texts, lambda: earlier_run(out, texts))


def choose_folder(out: Path | None, name: str, data: str | None, written: Collection[str] = ()) -> Path:
    """Checked before training, so that no work is lost to a path that cannot be written."""
    if out is None:
        # Two runs may start in the same second, and neither makes its folder until it ends.
        out = Path("runs") / f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    require_writable(out)
    if data and out.resolve() == Path(data).resolve():
        raise InputError("--out is the folder of --data, where its CSV files would pass for clinics; choose another")
    restore(out)
    earlier_run(out, written)
    return out
