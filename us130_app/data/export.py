"""The commands that write tables: one file a clinic, and predictions."""

from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from aggregators.errors import printable
from clients.errors import InputError
from clients.model.model import Model
from clients.storage import csv_line, replace_files, restore, write_atomically, write_csv
from clients.tables.files import filled_width
from clients.tables.notes import Note
from clients.tables.table import read_table, whole_rows
from clients.tasks.derivation import leak_warning
from clients.tasks.encoder import advice, every_row, for_prediction
from clients.tasks.task import Task
from clients.us130.task import US130
from us130_app.data.dataset import Data, find_rows, tables
from us130_app.data.dealing import SITES, assign
from us130_app.data.holdout import holdout_rows, require_free
from us130_app.data.partitions import clinic_name, sites_to_keep


def _require_no_clinics(out: Path) -> list[str]:
    """Returns the files that a split may replace, which are none."""
    if out.is_dir() and any(out.glob("clinic_*.csv")):
        raise InputError(f"{printable(out)} already holds clinic files; remove them, or choose another --out")
    return []


class Written(NamedTuple):
    source: str
    scheme: str
    sizes: list[int]
    notes: list[str]


def write_clinics(
    data: Data,
    clinics: int | None,
    scheme: str | None,
    seed: int,
    out: Path,
    task: Task = US130,
    holdout: Path | None = None,
) -> Written:
    """Deal out all rows of one table, with their cells as they are. A site column decides, unless told otherwise.

    With `holdout`, the test patients go to that file, and to no clinic.
    """
    if holdout:
        require_free(holdout, out)
    source, producers, _ = find_rows(data, task.header, task)
    if len(producers) > 1:
        raise InputError(f"{source} holds {len(producers)} tables; give the one to split")
    restore(out)
    _require_no_clinics(out)
    ((name, produce),) = producers.items()
    table = read_table(produce(), name, task.header)
    encoded = every_row(table, task)
    notes = [str(note) for note in (*encoded.notes, *advice([encoded]))]
    held = holdout_rows(encoded.cohort) if holdout else np.zeros(len(table), bool)
    dealt = encoded.cohort.take(~held)
    if sites := sites_to_keep(dealt, clinics, scheme):
        if (unplaced := dealt.sites == "").any():
            row = table.numbers[~held][unplaced.argmax()]
            raise InputError(f"{name}, row {row}: has no {task.site}, so it belongs to no clinic; fill it in")
        clinics, scheme, homes = len(sites), SITES, pd.Index(sites).get_indexer(dealt.sites)
        notes += [f"{clinic_name(index)}.csv is {site}." for index, site in enumerate(sites)]
    else:
        clinics, scheme = clinics or 5, scheme or "iid"
        homes = assign(dealt, clinics, scheme, seed)
    sizes: list[int] = np.bincount(homes, minlength=clinics).tolist()
    if not all(sizes):
        raise InputError(f"{len(dealt)} rows are too few for {clinics} clinics under {scheme}; use fewer clinics")
    rows = whole_rows(produce(), name, task.header)
    header = next(rows)
    width = filled_width(header)
    lines: list[list[str]] = [[] for _ in sizes]
    held_lines, next_homes = list[str](), iter(homes)
    for is_held, row in zip(held, rows, strict=True):
        (held_lines if is_held else lines[next(next_homes)]).append(csv_line(row))
        width = max(width, len(row))
    first_line = csv_line(header[:width])
    texts = {f"{clinic_name(index)}.csv": first_line + "".join(own) for index, own in enumerate(lines)}
    with ExitStack() as undo:
        if holdout:
            write_atomically(holdout, first_line + "".join(held_lines))
            undo.callback(holdout.unlink)
            patients = len(np.unique(encoded.cohort.patients[held]))
            notes.append(f"Held out {held.sum():,} rows of {patients:,} patients in {holdout}; keep it from the teams.")
        replace_files(out, texts, lambda: _require_no_clinics(out))
        undo.pop_all()
    return Written(source, scheme, sizes, notes)


def write_predictions(model: Model, data: str, out: Path, explain: bool = False) -> tuple[pd.DataFrame, list[str]]:
    if out.suffix.lower() in (".xlsx", ".xls", ".json", ".parquet", ".zip", ".gz"):
        raise InputError(f"{printable(out)}: predictions are written as CSV; give --out a name that ends in .csv")
    inputs = Path(data).iterdir() if Path(data).is_dir() else [Path(data)]
    if out.resolve().exists() and any(file.exists() and out.resolve().samefile(file) for file in inputs):
        raise InputError("--out is a file of --data; choose another, or the data would be lost")
    _, readers, notes = tables(data, model.task)
    encoded = {name: for_prediction(read(), model.task) for name, read in readers.items()}
    predict = model.explain if explain else model.predict
    parts = [
        predict(part.cohort).assign(**{"file": name} if len(readers) > 1 else {}) for name, part in encoded.items()
    ]
    predictions = pd.concat(parts, ignore_index=True)
    write_csv(out, predictions)
    notes += [note for part in encoded.values() for note in part.notes]
    if leaks := dict.fromkeys([*model.leaks, *(leak for part in encoded.values() for leak in part.cohort.leaks)]):
        notes.append(Note(leak_warning(list(leaks))))
    return predictions, [str(note) for note in notes]
