"""Finding and reading the encounters that a command was pointed at."""

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from aggregators.errors import printable
from clients.errors import InputError
from clients.tables.cohort import Cohort
from clients.tables.encoder import Encoded, for_training
from clients.tables.files import Rows, sources
from clients.tables.notes import Note
from clients.tables.table import Table, frame_rows, read_table
from us130_app.data import uci
from us130_app.data.synthetic import synthetic_table

Data: TypeAlias = str | Path | pd.DataFrame | None


class Tables(NamedTuple):
    source: str
    readers: dict[str, Callable[[], Table]]
    notes: list[Note]


def find_rows(data: Data, rows: int | None = None) -> tuple[str, dict[str, Callable[[], Rows]], list[Note]]:
    """The name of the source; by table, a function that gives its rows of text; and notes on what was passed over."""
    if isinstance(data, pd.DataFrame):
        return "DataFrame", {"DataFrame": partial(frame_rows, data)}, []
    if not isinstance(data, str | Path | None):
        raise InputError('data: give a path, a DataFrame, "uci" or "synthetic"')
    if data is None and (given := os.environ.get("US130_DATA")):
        data = given
        if given not in ("uci", "synthetic") and not Path(given).exists():
            raise InputError(f"US130_DATA is {printable(given)}, which does not exist; correct or unset it")
    data = data or ("uci" if uci.cached() else "synthetic")
    if data == "synthetic":
        return data, {data: lambda: frame_rows(synthetic_table(rows or 20_000))}, []
    found, notes = sources(uci.fetch() if data == "uci" else Path(data))
    return printable(data, 1000), {source.name: source.rows for source in found}, notes


def tables(data: Data, rows: int | None = None) -> Tables:
    def reader(name: str, produce: Callable[[], Rows]) -> Callable[[], Table]:
        return lambda: read_table(produce(), name)

    source, producers, notes = find_rows(data, rows)
    return Tables(source, {name: reader(name, produce) for name, produce in producers.items()}, notes)


@dataclass(frozen=True, repr=False)
class Dataset:
    source: str
    #: By file: its usable rows, or why it cannot be read.
    files: dict[str, Cohort | InputError]
    left_out: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)
    #: The files in which each row stands for a patient of its own.
    without_patient_ids: list[str] = field(default_factory=list)

    @property
    def cohort(self) -> Cohort:
        """All usable rows."""
        return Cohort.joined([part for part in self.files.values() if isinstance(part, Cohort)])

    @property
    def synthetic(self) -> bool:
        return any(part.synthetic for part in self.files.values() if isinstance(part, Cohort))

    @property
    def unreadable(self) -> dict[str, str]:
        return {name: str(part) for name, part in self.files.items() if isinstance(part, InputError)}

    def __repr__(self) -> str:
        return f"Dataset({self.source}: {self.cohort!r})"

    def describe(self) -> dict[str, Any]:
        return {
            "source": self.source,
            "synthetic": self.synthetic,
            "rows_left_out": dict(self.left_out),
            "unreadable": [{"file": name, "cause": cause} for name, cause in self.unreadable.items()],
            "notes": list(self.notes),
        }


def _repeats(name: str, encoded: Encoded, first_seen: dict[int, str]) -> list[str]:
    """Refuses a file that is mostly a copy of earlier ones. Ids may be a clinic's own, so the values must match too."""
    cohort = encoded.cohort
    rows = pd.DataFrame(cohort.values).assign(encounter=cohort.encounters if encoded.has_encounter_ids else "")
    keys = np.unique(pd.util.hash_pandas_object(rows, index=False)).tolist()
    earlier = [first_seen[key] for key in keys if key in first_seen]
    if 2 * len(earlier) > len(keys):
        raise InputError(f"{name}: repeats the encounters of {earlier[0]}; keep each clinic's rows in one file")
    first_seen.update(dict.fromkeys(keys, name))
    if not earlier:
        return []
    return [f"{name}: {len(earlier)} rows are in another file too, such as {earlier[0]}; they are kept"]


def load(data: Data = None, *, rows: int | None = None) -> Dataset:
    """Read a file, a folder with one file a clinic, a DataFrame, "uci" (downloaded once) or "synthetic".

    With None: the path in US130_DATA, else an earlier download, else the synthetic cohort.
    `rows` is the size of the synthetic cohort, and caps the rows taken from each real file.
    """
    if rows is not None and rows < 1:
        raise InputError("rows: must be at least 1")
    source, readers, notes = tables(data, rows)
    dataset = Dataset(source, {}, notes=[str(note) for note in notes])
    first_seen: dict[int, str] = {}
    for name, read in readers.items():
        try:
            encoded = for_training(read())
            if len(readers) > 1:
                dataset.notes.extend(_repeats(name, encoded, first_seen))
        except InputError as error:
            if len(readers) == 1:
                raise
            dataset.files[name] = InputError(str(error))  # without the traceback, which holds the table
            continue
        dataset.files[name] = encoded.cohort.take(slice(rows))
        dataset.left_out.update(encoded.left_out)
        dataset.notes.extend(map(str, encoded.notes))
        if not encoded.has_patient_ids:
            dataset.without_patient_ids.append(name)
    if len(dataset.unreadable) == len(readers):
        raise InputError(f"no file in {source} can be read. The first: {next(iter(dataset.unreadable.values()))}")
    return dataset
