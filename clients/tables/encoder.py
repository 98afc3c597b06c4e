"""From a table of text to a cohort. Whatever is left out or guessed at is said in the notes."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from aggregators.kernels.devices import Array
from clients.errors import InputError
from clients.tables import cells
from clients.tables.cohort import Cohort
from clients.tables.notes import Note
from clients.tables.table import Column, Table
from clients.us130.columns import DISCHARGE, ENCOUNTER, LABEL, OFTEN_EMPTY, OPTIONAL, PATIENT
from clients.us130.vocabulary import FEATURES, OTHER, Category, Number, died

#: Fewer odd values than this cannot show that a column is mapped wrongly.
_MIN_ODD = 10
#: With readmissions after 30 days, the rate is 46%.
_HIGHEST_LIKELY_RATE = 0.3


@dataclass(frozen=True)
class Encoded:
    cohort: Cohort
    #: How many rows were left out, by cause.
    left_out: dict[str, int]
    notes: list[Note]
    #: False if the rows were numbered, for want of encounter ids.
    has_encounter_ids: bool
    #: False if each row stands for a patient of its own.
    has_patient_ids: bool


def _columns(table: Table, also: list[str]) -> dict[str, Column]:
    """The features' columns and those in `also`. An optional one that the table lacks is not among them."""
    found = {name: table.find(name) for name in [*also, *(feature.column for feature in FEATURES)]}
    if missing := [name for name, column in found.items() if column is None and name not in OPTIONAL]:
        fixes = ["add it, or rename yours to match"]
        if missing != [LABEL]:
            fixes.append("to go on without a feature, add its column with empty cells, which count as not recorded")
        if LABEL in missing:
            fixes.append(f"training needs the outcome in {LABEL}, and only `us130 predict` goes without")
        raise InputError(f"{table.name}: has no column {', '.join(missing)}; {'; '.join(fixes)}")
    return {name: column for name, column in found.items() if column is not None}


def _feature(table: Table, column: Column | None, feature: Number | Category, notes: list[Note]) -> Array:
    if column is None:
        notes.append(Note(f"has no column {feature.column}, so it counts as not recorded", table.name))
        return np.full(len(table), np.nan if isinstance(feature, Number) else feature.code(""), np.float32)
    recorded = table.parse(column, lambda cell: bool(cells.plain_value(cell)), bool)
    if not recorded.any() and len(table) >= _MIN_ODD and feature.column not in OFTEN_EMPTY:
        notes.append(Note(f"column {feature.column} is empty, so it counts as not recorded", table.name))
    if isinstance(feature, Number):
        values = table.parse(column, cells.count, np.float32)
        odd, flaw = values > feature.most, f"above {feature.most}, the most in US-130"
        fate = f"values are {flaw}; they are kept"
    else:
        codes = table.parse(column, feature.code, np.float32)
        odd, flaw, fate = codes < 0, "unknown", f"unknown values count as '{OTHER}'"
        values = np.where(odd, feature.levels.index(OTHER), codes)
    if odd.sum() >= _MIN_ODD and 2 * odd.sum() > recorded.sum():
        raise table.complaint(
            column,
            column.codes[odd.argmax()],
            f"is {flaw}, as are {odd.sum()} of the column's {recorded.sum()} values; "
            f"check that it holds {feature.column}, coded as in UCI's table",
        )
    if odd.any():
        where = f"column {feature.column}, first in row {table.numbers[odd.argmax()]}"
        notes.append(Note(f"{{count}} {fate} ({where})", table.name, int(odd.sum())))
    if isinstance(feature, Category) and feature.doubt and (doubt := feature.doubt(column.cells()[recorded])):
        notes.append(Note(f"column {feature.column} {doubt}", table.name))
    return values


def _features(table: Table, columns: dict[str, Column], notes: list[Note]) -> Array:
    return np.stack([_feature(table, columns.get(f.column), f, notes) for f in FEATURES], axis=1, dtype=np.float32)


def _died(table: Table) -> Array:
    return table.parse(_columns(table, [])[DISCHARGE], died, bool)


def _ids(table: Table, name: str) -> Column | None:
    """A column of ids, unless it is absent or has no value."""
    column = table.find(name)
    return column if column and any(map(cells.plain_value, column.values)) else None


def _encounters(table: Table, ids: Column | None, notes: list[Note]) -> Array:
    if ids:
        return table.parse(ids, cells.identifier, object)
    notes.append(Note(f"has no {ENCOUNTER}, so its rows are numbered from 1", table.name))
    return np.arange(1, len(table) + 1).astype(str).astype(object)


def _patients(table: Table, ids: Column | None, values: Array, notes: list[Note]) -> Array:
    if ids:
        return table.parse(ids, cells.patient_key, np.int64)
    warning = (
        f"has no {PATIENT}, so each row counts as a patient of its own; a patient may be on both sides of the split "
        "into training and test rows, which can flatter the figures"
    )
    notes.append(Note(warning, table.name))
    # Row numbers would make one patient of every file's first row. A hash of the row's values differs between
    # files, and still finds a row that was copied from the training data into the test data.
    hashes = pd.util.hash_pandas_object(pd.DataFrame(values), index=False)
    rows = pd.DataFrame({"hash": hashes, "copy": hashes.groupby(hashes).cumcount()})
    keys: Array = (pd.util.hash_pandas_object(rows, index=False).to_numpy() >> np.uint64(1)).astype(np.int64)
    return keys


def _labels(table: Table, column: Column, notes: list[Note]) -> Array:
    timed = any(cells.plain_value(value) in ("<30", ">30") for value in column.values)
    for code, value in enumerate(column.values):
        if timed and cells.is_yes(value):
            raise table.complaint(column, code, "is ambiguous beside <30 and >30; use one way of writing labels")
    labels = table.parse(column, cells.label, np.int8)
    known = labels[labels >= 0]
    if not timed and len(known) >= 100 and known.mean() > _HIGHEST_LIKELY_RATE:
        doubt = (
            f"over {_HIGHEST_LIKELY_RATE:.0%} count as readmitted within 30 days, against 11% in US-130; "
            "check that yes or 1 does not include later readmissions"
        )
        notes.append(Note(doubt, table.name))
    return labels


def every_row(table: Table) -> Encoded:
    """With labels and patients, each -1 where it is missing."""
    columns, notes = _columns(table, [LABEL]), list(table.notes)
    labels, values = _labels(table, columns[LABEL], notes), _features(table, columns, notes)
    encounter_ids, patient_ids = _ids(table, ENCOUNTER), _ids(table, PATIENT)
    encounters, patients = _encounters(table, encounter_ids, notes), _patients(table, patient_ids, values, notes)
    return Encoded(Cohort(values, labels, patients, encounters), {}, notes, bool(encounter_ids), bool(patient_ids))


def for_training(table: Table) -> Encoded:
    """The rows that can be trained on or evaluated."""
    whole = every_row(table)
    cohort, notes = whole.cohort, whole.notes
    kept, left_out = np.ones(len(table), bool), {}
    causes = {
        "death or hospice": _died(table),
        "no label": cohort.labels < 0,
        "no patient id": cohort.patients < 0,
    }
    for cause, rows in causes.items():
        if count := int((rows & kept).sum()):
            left_out[cause] = count
            kept &= ~rows
    if not kept.any():
        causes_text = ", ".join(f"{count} for {cause}" for cause, count in left_out.items())
        raise InputError(f"{table.name}: every row was left out ({causes_text}); check {LABEL} and {PATIENT}")
    named = cohort.encounters[cohort.encounters != ""]
    if repeats := len(named) - len(set(named)):
        notes.append(Note(f"{{count}} rows repeat an {ENCOUNTER}; they are kept", table.name, repeats))
    return replace(whole, cohort=cohort.take(kept), left_out=left_out)


def for_prediction(table: Table) -> Encoded:
    """Every row, in order. Labels and patient ids are not needed, and not read."""
    columns, notes = _columns(table, []), list(table.notes)
    unknown, ids = np.full(len(table), -1, np.int8), _ids(table, ENCOUNTER)
    encounters = _encounters(table, ids, notes)
    if deaths := int(_died(table).sum()):
        notes.append(Note("{count} rows end in death or hospice; their probabilities mean nothing", table.name, deaths))
    return Encoded(Cohort(_features(table, columns, notes), unknown, unknown, encounters), {}, notes, bool(ids), False)
