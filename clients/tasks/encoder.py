"""From a table of text to a cohort. Whatever is left out or guessed at is said in the notes."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from aggregators.errors import printable
from aggregators.kernels.devices import Array
from clients.errors import InputError
from clients.tables import cells
from clients.tables.header import exact_name, is_unnamed, plain_name
from clients.tables.notes import Note
from clients.tables.table import Column, Table
from clients.targets.base import Outcomes
from clients.targets.reading import note_rows, read_times
from clients.tasks.cohort import Cohort
from clients.tasks.derivation import leak_warning
from clients.tasks.derived_columns import derive_by_patient, derive_columns, derive_inputs
from clients.tasks.features import Category, Number, Rate
from clients.tasks.patients import named_patients, own_patients
from clients.tasks.task import Task

#: Fewer odd values than this cannot show that a column is mapped wrongly.
_MIN_ODD = 10


@dataclass(frozen=True)
class Encoded:
    cohort: Cohort
    #: How many rows were left out, by cause.
    left_out: dict[str, int]
    #: On this file. `advice` has the rest.
    notes: list[Note]
    #: False if the rows were numbered, for want of ids.
    has_encounter_ids: bool
    #: False if each row stands for a patient of its own.
    has_patient_ids: bool
    #: The table's columns that the task neither reads nor knows of.
    unused: tuple[str, ...] = ()
    #: Which of the table's rows the cohort has; None for all.
    kept: Array | None = None


def advice(parts: Iterable[Encoded]) -> list[Note]:
    """What is said once, however many files were read."""
    parts, notes = list(parts), []
    if unused := dict.fromkeys(column for part in parts for column in part.unused):
        first = printable(next(iter(unused)), 80)
        notes.append(
            Note(
                f"not used: the columns {printable(', '.join(unused), 300)}. To use one, add it to the task: "
                f'TASK.adding(Number("{first}", centre=..., unit=...)) in Python, or [features."{first}"] in a task '
                "file, and pass the task as --task or task="
            )
        )
    if leaks := dict.fromkeys(leak for part in parts for leak in part.cohort.leaks):
        notes.append(Note(leak_warning(list(leaks))))
    return notes


def _ids(table: Table, task: Task, name: str | None) -> Column | None:
    """A column of ids, unless it is absent or has no value. In a private table, the header alone decides."""
    column = task.find(table, name)
    return column if column and (table.private or any(map(cells.plain_value, column.values))) else None


def _require(table: Table, task: Task, also: list[str]) -> None:
    needed = [*also, *(column for column in task.feature_columns if not task.may_lack(column))]
    if missing := [column for column in needed if task.find(table, column) is None]:
        fixes = ["add it, or rename yours to match"]
        for column in missing[:5]:
            if near := table.near(column):
                fixes.insert(-1, f"it has {printable(near, 80)}, which may be another measurement than {column}")
        if set(missing) - set(task.outcome_columns):
            fixes.append("to go on without a feature, add its column with empty cells, which count as not recorded")
        if set(missing) & set(task.outcome_columns):
            columns = " and ".join(task.outcome_columns)
            fixes.append(f"training needs the outcome in {columns}, and only `us130 predict` goes without")
        raise InputError(f"{table.name}: has no column {', '.join(missing)}; {'; '.join(fixes)}")


def _require_inputs(table: Table, task: Task) -> None:
    """In a private table a failing `derive` stops nothing, so what it needs is looked for in the header."""
    if task.probe and (lacking := task.probe.inputs.keys() - derive_inputs(table, task).columns):
        raise InputError(
            f"{table.name}: has no column {printable(', '.join(sorted(lacking)))}, which derive reads; add it"
        )


def _lacking(table: Table, column: str) -> Note:
    return Note(f"has no column {column}, so it counts as not recorded", table.name)


def _empty(table: Table, column: str) -> Note:
    return Note(f"column {column} is empty, so it counts as not recorded", table.name)


def _rate(table: Table, task: Task, derived: dict[str, Column], rate: Rate, notes: list[Note]) -> Array:
    columns = []
    for name in rate.columns:
        column = derived.get(name) or task.find(table, name)
        if column is None:
            notes.append(_lacking(table, name))
        elif not any(map(cells.plain_value, column.values)) and len(table) >= _MIN_ODD and not task.often_empty(name):
            notes.append(_empty(table, name))
        columns.append(column or Column(name, np.zeros(len(table), int), [""]))
    return rate.cells(table, columns, task.as_code)


def _feature(table: Table, task: Task, column: Column | None, feature: Number | Category, notes: list[Note]) -> Array:
    if column is None:
        notes.append(_lacking(table, feature.column))
        return np.full(len(table), feature.not_recorded, np.float32)
    recorded = table.parse(column, feature.is_recorded, bool)
    values, odd, flaw, fate, fix, remarks = feature.read(table, column)
    may_be_empty = task.often_empty(feature.column) or feature.settings().get("empty")
    if not recorded.any() and len(table) >= _MIN_ODD and not may_be_empty:
        notes.append(_empty(table, feature.column))
    if fix and not table.private and odd.sum() >= _MIN_ODD and 2 * odd.sum() > recorded.sum():
        cause = f"is {flaw}, as are {odd.sum()} of the column's {recorded.sum()} values; {fix}"
        raise table.complaint(column, column.codes[odd.argmax()], cause)
    # A derived number has no wrong unit or missing code, so a long tail is no cause for a note.
    is_tail = isinstance(feature, Number) and feature.column in task.derived and odd.mean() < 0.01
    for text, rows in [*remarks, (fate, odd & (not is_tail))]:
        if rows.any():
            first = int(table.numbers[rows.argmax()])
            notes.append(Note.counting(int(rows.sum()), text, table.name, feature.column, first))
    if doubt := task.doubt(feature, column.cells()[recorded]):
        notes.append(Note(f"column {feature.column} {doubt}", table.name))
    return values


def _auxiliary(table: Table, task: Task, column: Column | None, feature: Number | Category, notes: list[Note]) -> Array:
    """A feature is often dropped because its column is absent or unreadable, so that must not stop the run."""
    remarks: list[Note] = []
    try:
        values = _feature(table, task, column, feature, remarks)
    except InputError:
        if isinstance(feature, Number) and task.probe and feature.column in task.probe.inputs:
            raise  # `derive` needs it
        remarks = [Note(f"column {feature.column} cannot be read, so it counts as not recorded", table.name)]
        values = np.full(len(table), feature.not_recorded, np.float32)
    if feature.column in task.groups:
        notes += remarks
    return values


def sites_of(table: Table, task: Task) -> Array:
    column = _ids(table, task, task.site)
    if column is None:
        return np.full(len(table), "", object)
    first_spelling: dict[str, str] = {}

    def site(cell: str) -> str:
        name = " ".join(printable(cells.identifier(cell), 100).split())
        return first_spelling.setdefault(cells.site_key(name), name)

    return table.parse(column, site, object)


def _unused(table: Table, task: Task) -> list[str]:
    """The table's columns that the task neither reads nor knows of."""
    names = [name for column in (*task.columns_read, *task.other_columns()) for name in task.names_of(column)]
    titles, known = set(map(exact_name, table.titles)), set(map(exact_name, names))
    # A name that the table has exactly leaves any column with a like name unused.
    alike = {plain_name(name) for name in known - titles}
    spare = (title for title in table.titles if exact_name(title) not in known and plain_name(title) not in alike)
    return list(dict.fromkeys(title for title in spare if not is_unnamed(title)))


def _unlabelled(table: Table, task: Task, patients: Array | None = None) -> Encoded:
    """Only a private table needs its `patients`. Without them, each row is one."""
    table, notes = replace(table, decimal=task.decimal), list(table.notes)
    sites, unused, leaks = sites_of(table, task), _unused(table, task), tuple[str, ...]()
    if table.private:
        _require_inputs(table, task)
        derived = derive_by_patient(table, task, np.arange(len(table)) if patients is None else patients, notes)
    else:
        derived, leaks, unused = derive_columns(table, task, sites, unused, notes)
    values = np.zeros((len(table), len(task.features)), task.dtype)
    for place, feature in enumerate(task.features):
        if isinstance(feature, Rate):
            values[:, place] = _rate(table, task, derived, feature, notes)
        else:
            column = derived.get(feature.column) or task.find(table, feature.column)
            values[:, place] = _feature(table, task, column, feature, notes)
    notes = list(dict.fromkeys(notes))  # several features may read one column
    auxiliary = np.zeros((len(table), len(task.auxiliary)), task.dtype)
    for place, feature in enumerate(task.auxiliary):
        assert not isinstance(feature, Rate)
        column = task.find(table, feature.column) or derived.get(feature.column)
        auxiliary[:, place] = _auxiliary(table, task, column, feature, notes)
    if ids := _ids(table, task, task.row_id):
        encounters = table.parse(ids, cells.identifier, object)
    else:
        encounters = np.arange(1, len(table) + 1).astype(str).astype(object)
        if task.row_id != Task.row_id:
            notes.append(Note(f"has no {task.row_id}, so its rows are numbered from 1", table.name))
    unknown = np.full(len(table), -1, np.int8)
    cohort = Cohort(task, values, auxiliary, unknown, unknown, encounters, sites, unknown, leaks)
    return Encoded(cohort, {}, notes, bool(ids), False, tuple(unused))


def every_row(table: Table, task: Task) -> Encoded:
    """With labels and patients, each -1 where it is missing."""
    _require(table, task, task.outcome_columns)
    table, outcome, notes = replace(table, decimal=task.decimal), task.find(table, task.outcome), list[Note]()
    assert outcome is not None
    labels, times = task.labels(table, outcome, notes), None
    if timed := task.find(table, task.time or task.exposure):
        times = read_times(table, timed, notes)
        task.target.require_times(table, timed, Outcomes(labels, times))
    ids, split = _ids(table, task, task.patient), _ids(table, task, task.split)
    named = named_patients(table, task, ids) if ids else None
    encoded = _unlabelled(table, task, named)
    cohort, notes = encoded.cohort, encoded.notes + notes
    tested = table.parse(split, cells.is_test, np.int8) if split else cohort.tested
    cohort = replace(cohort, labels=labels, times=times, tested=tested)
    cohort = replace(cohort, patients=own_patients(table, cohort, notes) if named is None else named)
    return replace(encoded, cohort=cohort, notes=notes, has_patient_ids=bool(ids))


def for_training(table: Table, task: Task, private: bool = False) -> Encoded:
    """The rows that can be trained on or evaluated.

    With `private`, as under `epsilon`, what becomes of a patient's rows follows from them, the header and the task
    alone. A cell that cannot be read then counts as empty, and `derive` sees one patient at a time.
    """
    table = replace(table, private=private)
    whole = every_row(table, task)
    cohort, notes = whole.cohort, whole.notes
    kept, left_out = np.ones(len(table), bool), {}
    causes = task.excluded(table) | {"no label": task.target.unknown(cohort.labels)}
    if cohort.times is not None:
        causes[f"an empty {task.time or task.exposure}"] = np.isnan(cohort.times)
    causes["no patient id"] = cohort.patients < 0
    if not private and (cohort.sites != "").any():
        causes["no site"] = cohort.sites == ""
    if _ids(table, task, task.split):
        causes[f"an empty {task.split}"] = cohort.tested < 0
    for cause, rows in causes.items():
        if count := int((rows & kept).sum()):
            left_out[cause] = count
            kept &= ~rows
    if not kept.any():
        causes_text = ", ".join(f"{count} for {cause}" for cause, count in left_out.items())
        columns = " and ".join(filter(None, (*task.outcome_columns, task.patient)))
        raise InputError(f"{table.name}: every row was left out ({causes_text}); check {columns}")
    named = cohort.encounters[cohort.encounters != ""]
    if repeats := len(named) - len(set(named)):
        notes.append(Note.counting(repeats, f"rows repeat an earlier {task.row_id}; they are kept", table.name))
    return replace(whole, cohort=cohort.take(kept), left_out=left_out, kept=kept)


def _exposures(table: Table, task: Task, notes: list[Note]) -> Array | None:
    """A row without one gets its prediction for one unit of exposure."""
    if (column := task.find(table, task.exposure)) is None:
        notes.append(Note(f"has no column {task.exposure}, so each prediction is for one unit of it", table.name))
        return None
    times = read_times(replace(table, decimal=task.decimal), column, notes)
    note_rows(table, column, np.isnan(times), "rows have no exposure, so their prediction is for one unit", notes)
    return np.nan_to_num(times, nan=1.0)


def for_prediction(table: Table, task: Task) -> Encoded:
    """Every row, in order. Labels and patient ids are not needed, and not read."""
    _require(table, task, [])
    encoded = _unlabelled(table, task)
    for cause, rows in task.excluded(table).items():
        if count := int(rows.sum()):
            encoded.notes.append(
                Note.counting(count, f"rows end in {cause}; their probabilities mean nothing", table.name)
            )
    if task.exposure:
        return replace(encoded, cohort=replace(encoded.cohort, times=_exposures(table, task, encoded.notes)))
    return encoded
