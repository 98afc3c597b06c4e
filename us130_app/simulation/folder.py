"""The folder that a run or a comparison writes: where it is, and what it may replace."""

import os
import re
import time
from pathlib import Path

from aggregators.errors import printable
from clients.errors import InputError

#: Of the JSON files in it.
FOLDER_VERSION = 1
_VERSIONED = ("model.json", "settings.json", "metrics.json", "rounds.json", "report.json")
_OTHERS = ("importance.csv", "odds_ratios.csv", "report.html")


def _is_ours(file: Path) -> bool:
    with file.open("rb") as opened:
        return re.match(rb'\{\s*"format_version"', opened.read(100)) is not None


def require_writable(out: Path) -> None:
    existing = next(folder for folder in (out.absolute(), *out.absolute().parents) if folder.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"{printable(existing)} is not a folder that can be written; choose another --out")


def require_replaceable(out: Path) -> None:
    """An earlier run may be replaced, but not someone's own file of the same name."""
    present = [name for name in (*_VERSIONED, *_OTHERS) if (out / name).exists()]
    ours = [name for name in present if name in _VERSIONED and _is_ours(out / name)]
    if foreign := [name for name in present if name not in ours and (name in _VERSIONED or not ours)]:
        raise InputError(f"{printable(out / foreign[0])} is not from an earlier run; move it, or choose another folder")


def choose_folder(out: Path | None, name: str, data: str | None) -> Path:
    """Checked before training, so that no work is lost to a path that cannot be written."""
    if out is None:
        stamp = time.strftime("%Y%m%d-%H%M%S")
        names = (Path("runs") / f"{name}-{stamp}{f'-{n}' if n else ''}" for n in range(1000))
        out = next(folder for folder in names if not folder.exists())
    require_writable(out)
    if data and out.resolve() == Path(data).resolve():
        raise InputError("--out is the folder of --data, where its CSV files would pass for clinics; choose another")
    require_replaceable(out)
    return out
