"""The built-in task: readmission within 30 days, on US-130."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from aggregators.kernels.devices import Array
from clients.errors import InputError
from clients.tables.cells import is_yes, plain_value
from clients.tables.header import Header
from clients.tables.notes import Note
from clients.tables.table import Column, Table
from clients.tasks.features import Feature, Rate
from clients.tasks.task import OptionTable, Task, Words
from clients.tasks.task_file import BUILT_IN
from clients.us130.cells import age_decade, label
from clients.us130.columns import ALIASES, DISCHARGE, ENCOUNTER, LABEL, OFTEN_EMPTY, OPTIONAL, PATIENT, UNUSED
from clients.us130.defaults import AGGREGATOR_OPTIONS, LEARNER_SETTINGS, PRIVATE_SCALES
from clients.us130.descriptions import admission_source_code, admission_type_code, discharge_code
from clients.us130.features import Coded
from clients.us130.synthetic import synthetic_table
from clients.us130.vocabulary import FEATURES, died

CREDIT = (
    "Diabetes 130-US Hospitals for Years 1999-2008, by Clore, Cios, DeShazo and Strack (2014); "
    "UCI Machine Learning Repository, DOI 10.24432/C5230J, CC BY 4.0."
)
#: With readmissions after 30 days, the rate is 46%.
_HIGHEST_LIKELY_RATE = 0.3
#: The first levels of age are its decades; the one after them is for an age that is not recorded.
_DECADES = 10
#: UCI's table has codes and brackets in these columns, where the platform's export has words and years.
_CODES: dict[str, Callable[[str], str]] = {
    "admission_type_id": admission_type_code,
    "admission_source_id": admission_source_code,
    DISCHARGE: discharge_code,
    "age": age_decade,
}


class Readmission(Task):
    """US-130, and every task that `without` and `adding` make of it."""

    @property
    def words(self) -> Words:
        return Words("a readmission within 30 days", "readmission", "encounter", "readmitted", CREDIT)

    @property
    def usual_rate(self) -> float:
        return 1 / 9

    def is_weak(self, feature: Feature) -> bool:
        """The counts and the discharge carry most of the signal; the other columns are many, and weak."""
        return isinstance(feature, Coded) and feature.column != DISCHARGE

    def private_scale(self, feature: Feature) -> float:
        return PRIVATE_SCALES.get(feature.column, super().private_scale(feature))

    def tuned_settings(self, model: str) -> dict[str, Any]:
        return LEARNER_SETTINGS.get(model, {})

    def tuned_options(self) -> OptionTable:
        return AGGREGATOR_OPTIONS

    def names_of(self, column: str) -> tuple[str, ...]:
        return (column, *(ALIASES | UNUSED).get(column, ()))

    def as_code(self, column: str, cell: str) -> str:
        return _CODES.get(column, str)(cell)

    def other_columns(self) -> list[str]:
        return [*UNUSED, *self.ignore]

    @cached_property
    def header(self) -> Header:
        return replace(
            super().header,
            needed=5,
            wanted="US-130's columns (race, gender, age, ...)",
            fix="use UCI's table or the platform's export, or describe another table with `us130 new-task`",
        )

    def may_lack(self, column: str) -> bool:
        return column in OPTIONAL

    def often_empty(self, column: str) -> bool:
        return column in OFTEN_EMPTY

    def doubt(self, feature: Feature, recorded: Array) -> str | None:
        return feature.doubt(recorded) if isinstance(feature, Coded) and feature.doubt else None

    def labels(self, table: Table, column: Column, notes: list[Note]) -> Array:
        timed = any(plain_value(value) in ("<30", ">30") for value in column.values)
        for code, value in enumerate(column.values):
            if timed and is_yes(value) and not table.private:
                raise table.complaint(column, code, "is ambiguous beside <30 and >30; use one way of writing labels")
        labels = table.parse(column, label, np.int8)
        known = labels[labels >= 0]
        if not timed and len(known) >= 100 and known.mean() > _HIGHEST_LIKELY_RATE:
            doubt = (
                f"over {_HIGHEST_LIKELY_RATE:.0%} count as readmitted within 30 days, against 11% in US-130; "
                "check that yes or 1 does not include later readmissions"
            )
            notes.append(Note(doubt, table.name))
        return labels

    def excluded(self, table: Table) -> dict[str, Array]:
        column = self.find(table, DISCHARGE)
        if column is None:
            raise InputError(
                f"{table.name}: has no column {DISCHARGE}, which tells deaths apart even where it is no feature; "
                "add it, with empty cells if you do not have it"
            )
        return {"death or hospice": table.parse(column, died, bool)}

    def base_table(self, rows: int, seed: int) -> pd.DataFrame:
        return synthetic_table(rows, seed)

    def ordering(self, values_of: Callable[[str], Array], partition: str) -> Array:
        if partition == "specialty":
            return values_of("medical_specialty")
        decades = values_of("age")
        return np.where(decades < _DECADES, decades, np.nan)

    def case_mix(self, values_of: Callable[[str], Array]) -> dict[str, float]:
        """The mean age is of the rows that have one, each at the middle of its decade."""
        decades = values_of("age")
        known = decades[decades < _DECADES]
        return {"mean age": round(float(10 * known.mean() + 5)) if len(known) else np.nan}


#: Readmission within 30 days, from 31 features of UCI's "Diabetes 130-US Hospitals".
US130: Task = Readmission(FEATURES, LABEL, patient=PATIENT, row_id=ENCOUNTER, groups=("gender", "race", "age"))
BUILT_IN["us130"] = US130
#: The names of the built-in task's design columns.
COLUMN_NAMES = US130.column_names
_RATED = ("diag_1", "diag_2", "diag_3", "medical_specialty", DISCHARGE, "payer_code")
_PAIRS = (
    ("diag_1", "diag_2"),
    ("diag_1", "diag_3"),
    ("diag_2", "diag_3"),
    ("diag_1", DISCHARGE),
    ("diag_1", "medical_specialty"),
    ("medical_specialty", DISCHARGE),
    ("payer_code", DISCHARGE),
)
#: The same, with the rates of the diagnoses, the specialty, the discharge and the payer, and of some pairs of them.
US130_RATES: Task = US130.adding(*map(Rate, _RATED), *(Rate(*pair) for pair in _PAIRS))
