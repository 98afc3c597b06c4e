"""Finding and reading the rows that a command was pointed at."""

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from aggregators.errors import printable
from clients.errors import InputError
from clients.tables.cells import patient_key
from clients.tables.files import Rows, sources
from clients.tables.header import Header
from clients.tables.notes import Note
from clients.tables.table import Table, frame_rows, read_table
from clients.tasks.cohort import Cohort
from clients.tasks.encoder import Encoded, advice, for_training
from clients.tasks.feature_parts import set_fields
from clients.tasks.task import Task
from clients.tasks.task_file import as_task
from clients.us130.task import US130, Readmission
from us130_app.data import uci

Data: TypeAlias = str | Path | pd.DataFrame | None


class Tables(NamedTuple):
    source: str
    readers: dict[str, Callable[[], Table]]
    notes: list[Note]


def _default_source(task: Task) -> str:
    if not isinstance(task, Readmission):
        raise InputError('this task needs its table; give its path as --data, or "synthetic" for made-up rows')
    if given := os.environ.get("US130_DATA"):
        if given not in ("uci", "synthetic") and not Path(given).exists():
            raise InputError(f"US130_DATA is {printable(given)}, which does not exist; correct or unset it")
        return given
    return "uci" if uci.cached() else "synthetic"


def _shown(data: str | Path) -> str:
    """Reports are passed on, and a whole path would tell of its user and their folders."""
    return printable(Path(data).name or Path(data).resolve().name or data, 200)


def find_rows(
    data: Data, header: Header, task: Task = US130, rows: int | None = None
) -> tuple[str, dict[str, Callable[[], Rows]], list[Note]]:
    """The name of the source; by table, a function that gives its rows of text; and notes on what was passed over."""
    if isinstance(data, pd.DataFrame):
        return "DataFrame", {"DataFrame": partial(frame_rows, data)}, []
    if not isinstance(data, str | Path | None):
        raise InputError('data: give a path, a DataFrame, "uci" or "synthetic"')
    data = data or _default_source(task)
    if data == "synthetic":
        return data, {data: lambda: frame_rows(task.made_up(rows or 20_000))}, []
    found, notes = sources(uci.fetch() if data == "uci" else Path(data), header)
    return _shown(data), {source.name: source.rows for source in found}, notes


def tables(data: Data, task: Task, rows: int | None = None) -> Tables:
    def reader(name: str, produce: Callable[[], Rows]) -> Callable[[], Table]:
        return lambda: read_table(produce(), name, task.header)

    source, producers, notes = find_rows(data, task.header, task, rows)
    return Tables(source, {name: reader(name, produce) for name, produce in producers.items()}, notes)


@dataclass(frozen=True)
class Origin:
    """The tables as text. A run under `epsilon` encodes them anew, and `load` cannot know whether one will follow."""

    source: str
    task: Task
    #: By file: its table, or why it is none.
    tables: dict[str, Table | InputError]
    notes: list[Note]

    def has_column(self, name: str | None) -> bool:
        """Whether every table's header has it."""
        return all(self.task.find(table, name) for table in self.tables.values() if isinstance(table, Table))

    @cached_property
    def read_privately(self) -> "Dataset":
        """The rows as `for_training(private=True)` reads them."""
        return _encoded(self, None, private=True)


@dataclass(frozen=True, repr=False)
class Dataset:
    source: str
    task: Task
    #: By file: its usable rows, or why it cannot be read.
    files: dict[str, Cohort | InputError]
    left_out: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)
    #: The files in which each row stands for a patient of its own.
    without_patient_ids: list[str] = field(default_factory=list)
    #: The files of which `load(rows=)` took only the first rows.
    cut_short: list[str] = field(default_factory=list)
    #: What `load` read. A copy that `dataclasses.replace` makes has none, since its rows may be others.
    origin: "Origin | None" = field(default=None, init=False)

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
            "task": self.task.describe(),
            "synthetic": self.synthetic,
            "rows_left_out": dict(self.left_out),
            "unreadable": [{"file": name, "cause": cause} for name, cause in self.unreadable.items()],
            "notes": list(self.notes),
        }


def are_distinctive(cohort: Cohort) -> bool:
    """Whether two rows with equal features are probably one row. With a few coarse features, they are not."""
    evident = len(cohort) >= 100 or len(cohort.task.features) >= 20
    return evident and bool(pd.DataFrame(cohort.values).duplicated().mean() < 0.005)


def _repeats(name: str, encoded: Encoded, first_seen: dict[int, str]) -> list[str]:
    """Refuses a file that is mostly a copy of earlier ones. Ids may be a clinic's own, so the values must match too."""
    cohort = encoded.cohort
    rows = pd.DataFrame(cohort.values).assign(encounter=cohort.encounters if encoded.has_encounter_ids else "")
    if not are_distinctive(cohort):  # with a few coarse features, different patients have equal rows
        rows = rows.assign(patient=cohort.patients)
    keys = np.unique(pd.util.hash_pandas_object(rows, index=False)).tolist()
    earlier = [first_seen[key] for key in keys if key in first_seen]
    if 2 * len(earlier) > len(keys):
        raise InputError(
            f"{name}: repeats the {cohort.task.words.row}s of {earlier[0]}; keep each clinic's rows in one file"
        )
    first_seen.update(dict.fromkeys(keys, name))
    if not earlier:
        return []
    return [f"{name}: {len(earlier)} rows are in another file too, such as {earlier[0]}; they are kept"]


def load(data: Data = None, *, rows: int | None = None, task: Task | str | Path | None = None) -> Dataset:
    """Reads a table under a task.

    Args:
        data: A file, a folder with one file a clinic, a DataFrame, "uci" (downloaded once) or "synthetic". For US-130,
            the default is the path in US130_DATA, else an earlier download, else the synthetic cohort.
        rows: The size of the synthetic cohort, and a cap on the rows taken from each real file. A run under
            `epsilon` refuses a cap that cuts a file short.
        task: A `Task`, or the path of a task file. By default, `clients.US130`.

    >>> load("synthetic", rows=100, task=US130.without("race")).cohort.values.shape[1]
    30
    """
    task = as_task(task)
    if rows is not None and rows < 1:
        raise InputError("rows: must be at least 1")
    source, readers, notes = tables(data, task, rows)
    origin = Origin(source, task, {}, notes)
    for name, read in readers.items():
        try:
            origin.tables[name] = read()
        except InputError as error:
            if len(readers) == 1:
                raise
            origin.tables[name] = InputError(str(error))  # without the traceback, which holds the file's bytes
    dataset = _encoded(origin, rows, private=False)
    set_fields(dataset, origin=origin)
    return dataset


def _encoded(origin: Origin, rows: int | None, private: bool) -> Dataset:
    source, several = origin.source, len(origin.tables) > 1
    dataset = Dataset(source, origin.task, {}, notes=[str(note) for note in origin.notes])
    first_seen: dict[int, str] = {}
    read_files: dict[str, Encoded] = {}
    for name, table in origin.tables.items():
        if isinstance(table, InputError):
            dataset.files[name] = table
            continue
        try:
            encoded = for_training(table, origin.task, private)
            if several:
                dataset.notes.extend(_repeats(name, encoded, first_seen))
        except InputError as error:
            if not several:
                raise
            dataset.files[name] = InputError(str(error))
            continue
        cohort = encoded.cohort.take(slice(rows))
        if private and several and not encoded.has_patient_ids:
            # Its keys come from the rows' content, and equal rows of two files are two patients.
            cohort = replace(cohort, patients=cohort.patients ^ patient_key(f"file {name}"))
        dataset.files[name], read_files[name] = cohort, encoded
        dataset.left_out.update(encoded.left_out)
        dataset.notes.extend(map(str, encoded.notes))
        if not encoded.has_patient_ids:
            dataset.without_patient_ids.append(name)
        if len(cohort) < len(encoded.cohort):
            dataset.cut_short.append(name)
    if not read_files:
        raise InputError(f"no file in {source} can be read. The first: {next(iter(dataset.unreadable.values()))}")
    dataset.notes.extend(map(str, advice(read_files.values())))
    # A leak that shows in one clinic's rows is a fault of the model that all of them train.
    leaks = tuple(dict.fromkeys(leak for encoded in read_files.values() for leak in encoded.cohort.leaks))
    dataset.files.update(
        {name: replace(part, leaks=leaks) for name, part in dataset.files.items() if isinstance(part, Cohort)}
    )
    return dataset
