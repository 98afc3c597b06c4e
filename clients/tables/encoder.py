"""From a table of text to a cohort. Whatever is left out or guessed at is said in the notes."""

from dataclasses import dataclass

import numpy as np

from aggregators.rules.devices import Array
from clients.errors import InputError
from clients.tables import cells
from clients.tables.cohort import Cohort
from clients.tables.columns import DISCHARGE, ENCOUNTER, LABEL, PATIENT
from clients.tables.table import Column, Table
from clients.tables.vocabulary import DEATH_OR_HOSPICE, FEATURES, OTHER, Category, Number

#: Fewer odd values than this cannot show that a column is mapped wrongly.
_MIN_ODD = 10
#: With readmissions after 30 days, the rate is 46%.
_HIGHEST_LIKELY_RATE = 0.3
#: These are empty for most encounters, so a file may well have no value in them.
_OFTEN_EMPTY = ("max_glu_serum", "A1Cresult")


@dataclass(frozen=True)
class Encoded:
    cohort: Cohort
    #: How many rows were left out, by cause.
    left_out: dict[str, int]
    notes: list[str]


def _columns(table: Table, also: list[str]) -> dict[str, Column]:
    found = {name: table.find(name) for name in [*also, *(feature.column for feature in FEATURES)]}
    if missing := [name for name, column in found.items() if column is None]:
        raise InputError(f"{table.name}: has no column {', '.join(missing)}; add it, or rename yours to match")
    return {name: column for name, column in found.items() if column is not None}


def _feature(table: Table, column: Column, feature: Number | Category, notes: list[str]) -> Array:
    recorded = table.parse(column, lambda cell: bool(cells.plain_value(cell)), bool)
    if not recorded.any() and len(table) >= _MIN_ODD and feature.column not in _OFTEN_EMPTY:
        notes.append(f"{table.name}: column {feature.column} is empty, so it counts as not recorded")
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
        notes.append(f"{table.name}: {odd.sum()} {fate} ({where})")
    if feature.column == "age" and recorded.sum() >= _MIN_ODD and values[recorded].max() <= 1:
        notes.append(f"{table.name}: every age is under 20; check that the column holds years, not numbered brackets")
    return values


def _features(table: Table, columns: dict[str, Column], notes: list[str]) -> Array:
    return np.stack([_feature(table, columns[f.column], f, notes) for f in FEATURES], axis=1, dtype=np.float32)


def _died(table: Table) -> Array:
    return table.parse(_columns(table, [])[DISCHARGE], lambda cell: cells.plain_value(cell) in DEATH_OR_HOSPICE, bool)


def _labels(table: Table, column: Column, notes: list[str]) -> Array:
    timed = any(cells.plain_value(value) in ("<30", ">30") for value in column.values)
    for code, value in enumerate(column.values):
        if timed and cells.is_yes(value):
            raise table.complaint(column, code, "is ambiguous beside <30 and >30; use one way of writing labels")
    labels = table.parse(column, cells.label, np.int8)
    known = labels[labels >= 0]
    if not timed and len(known) >= 100 and known.mean() > _HIGHEST_LIKELY_RATE:
        notes.append(
            f"{table.name}: over {_HIGHEST_LIKELY_RATE:.0%} count as readmitted within 30 days, against 11% in US-130; "
            "check that yes or 1 does not include later readmissions"
        )
    return labels


def every_row(table: Table) -> Encoded:
    """With labels and patients, each -1 where it is missing."""
    columns, notes = _columns(table, [PATIENT, LABEL]), list(table.notes)
    labels = _labels(table, columns[LABEL], notes)
    patients = table.parse(columns[PATIENT], cells.patient_key, np.int64)
    ids = table.find(ENCOUNTER)
    encounters = table.parse(ids, cells.identifier, object) if ids else np.full(len(table), "", object)
    return Encoded(Cohort(_features(table, columns, notes), labels, patients, encounters), {}, notes)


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
        notes.append(f"{table.name}: {repeats} rows repeat an {ENCOUNTER}; they are kept")
    return Encoded(cohort.take(kept), left_out, notes)


def for_prediction(table: Table) -> Encoded:
    """Every row, in order. Labels and patient ids are not needed, and not read."""
    columns, notes = _columns(table, [ENCOUNTER]), list(table.notes)
    unknown = np.full(len(table), -1, np.int8)
    encounters = table.parse(columns[ENCOUNTER], cells.identifier, object)
    if died := _died(table).sum():
        notes.append(f"{table.name}: {died} rows end in death or hospice; their probabilities mean nothing")
    return Encoded(Cohort(_features(table, columns, notes), unknown, unknown, encounters), {}, notes)
