"""Which rows are one patient's. A patient's key also decides whether the patient is held out."""

import numpy as np
import pandas as pd

from aggregators.kernels.devices import Array
from clients.tables.cells import patient_key, site_key
from clients.tables.notes import Note
from clients.tables.table import Column, Table
from clients.tasks.cohort import Cohort
from clients.tasks.task import Task

#: Above every key that an id can give, and a multiple of 5, so that adding it keeps a patient in the reference split.
_KEYS = 10**18


def named_patients(table: Table, task: Task, ids: Column) -> Array:
    """Each row's patient by the column `ids`; -1 if it names none."""
    if not table.private:
        return table.parse(ids, patient_key, np.int64)
    # The platform's export has two columns of ids. Each row of a private table takes the first that it has filled,
    # and number 7 of one column is another patient than number 7 of the other.
    patients = np.full(len(table), -1)
    for rank, column in enumerate(filter(None, map(table.find, task.names_of(task.patient or "")))):
        keys = table.parse(column, patient_key, np.int64)
        patients = np.where((patients < 0) & (keys >= 0), keys + rank * _KEYS, patients)
    return patients


def _keys(rows: pd.DataFrame) -> Array:
    keys: Array = (pd.util.hash_pandas_object(rows, index=False).to_numpy() >> np.uint64(1)).astype(np.int64)
    return keys


def _keys_by_content(rows: pd.DataFrame) -> Array:
    """Equal rows are told apart by counting them. One more of them then adds a key, and takes none away."""
    hashes = pd.util.hash_pandas_object(rows, index=False)
    return _keys(pd.DataFrame({"hash": hashes, "copy": hashes.groupby(hashes).cumcount()}))


def own_patients(table: Table, cohort: Cohort, notes: list[Note]) -> Array:
    """A key for each row, as a patient of its own. Row numbers would make one patient of every file's first row."""
    if cohort.task.patient is not None:
        warning = (
            f"has no {cohort.task.patient}, so each row counts as a patient of its own; a patient may be on both sides "
            "of the split into training and test rows, which can flatter the figures"
        )
        notes.append(Note(warning, table.name))
        # A hash of the row's values differs between files, and still finds a row that was copied from the training
        # data into the test data.
        return _keys_by_content(pd.DataFrame(cohort.values))
    if table.private:
        # A row's place in the file depends on the rows above it, so only the row's own content may count.
        content = np.column_stack([cohort.values, cohort.auxiliary, cohort.labels, cohort.tested])
        return _keys_by_content(pd.DataFrame(content).assign(site=[site_key(site) for site in cohort.sites]))
    # From the file's outcomes, and not its features: tasks that differ in features then hold out the same rows.
    outcomes = np.full(len(cohort), patient_key(f"#{cohort.labels.tobytes().hex()}"))
    # A training row's key decides its clinic and its folds, in which the outcomes of marked test rows must have no say.
    trains = cohort.tested != 1
    outcomes[trains] = patient_key(f"#{cohort.labels[trains].tobytes().hex()}")
    return _keys(pd.DataFrame({"row": range(len(cohort)), "file": outcomes}))
