"""Running a task's `derive` functions on a table: what they are given, and what becomes of their results."""

import numpy as np
import pandas as pd

from aggregators.errors import printable
from aggregators.kernels.devices import Array
from clients.errors import InputError
from clients.tables import cells
from clients.tables.header import plain_name
from clients.tables.notes import Note
from clients.tables.table import Column, Table
from clients.tasks.features import Number, Rate
from clients.tasks.layout import Layout


def derive_inputs(table: Table, task: Layout) -> pd.DataFrame:
    """The rows as `derive` gets them: under the task's names, and without the outcome or the split."""
    hidden = {task.outcome, task.time, task.split}
    described = [*(one for one in task.features if one.column not in task.derived), *task.auxiliary]
    features = {one.column: one for one in described if not isinstance(one, Rate)}
    known = {plain_name(name) for column in task.columns_read for name in task.names_of(column)}
    columns = {name: task.find(table, name) for name in task.columns_read if name not in hidden}
    for name in task.other_columns():
        if not known & set(names := list(map(plain_name, task.names_of(name)))):
            columns[name] = task.find(table, name)
            known |= set(names)
    # A column that is ignored may have a name like a feature's, as BL..AA beside BL.AA, and is still another column.
    read = {column.header for name in task.columns_read if (column := task.find(table, name))}
    columns |= {one.header: one for one in table.columns if one.header in task.ignore and one.header not in read}
    columns |= {column.header: column for column in table.columns if plain_name(column.header) not in known}
    inputs = {}
    for name, column in columns.items():
        if column is None:
            if task.may_lack(name) and (name in features or name in task.feature_columns):
                inputs[name] = np.full(len(table), np.nan, object)
            continue
        feature = features.get(name)
        recorded = table.parse(column, feature.is_recorded if feature else cells.plain_value, bool)
        inputs[name] = np.where(recorded, table.parse(column, str.strip, object), np.nan)
        if isinstance(feature, Number):
            try:
                # Through their shortest text, so that 1.7 is not 1.7000000477, which a comparison would tell apart.
                distinct, places = np.unique(feature.read(table, column).values, return_inverse=True)
                inputs[name] = distinct.astype(str).astype(float)[places]
            except InputError:
                if feature in task.features:
                    raise
    return pd.DataFrame(inputs, index=range(len(table)))


def derive_columns(
    table: Table, task: Layout, sites: Array, unused: list[str], notes: list[Note]
) -> tuple[dict[str, Column], tuple[str, ...], list[str]]:
    """The derived columns as text, those among them that leak, and which of `unused` no function reads."""
    if not task.derivations:
        return {}, (), unused
    rows, columns, leaks = derive_inputs(table, task), {}, []
    patients = pd.factorize(rows[task.patient])[0] if task.patient in rows else np.arange(len(rows))
    # A clinic has only its own rows, so each site's are derived apart.
    clinics = list(pd.Series(sites).groupby(sites).indices.values())
    unused = [name for name in unused if name in rows]
    for derivation in task.derivations:
        try:
            parts = [derivation.of(rows.iloc[own]).set_axis(own) for own in clinics]
            leaks += [name for own in clinics for name in derivation.leaks(rows.iloc[own], patients[own])]
            extra = derivation.undeclared(rows.iloc[clinics[0]])
        except InputError as error:
            raise InputError(f"{table.name}: {error}") from error.__cause__
        if extra := [name for name in extra if name not in task.ignore]:
            names = printable(", ".join(extra))
            notes.append(Note(f"derive also returns {names}, which no feature takes; list it in adding(...)"))
        unused = derivation.unread(rows, unused)
        derived = pd.concat(parts).sort_index()
        rows = rows.assign(**derived)
        for name in derivation.columns:
            columns[name] = Column.of(name, derived[name].astype(object).map(_derived_cell))
            values = columns[name].values
            if len(values) == 1 and values[0] and len(rows) >= 100:
                notes.append(Note(f"the derived {name} is the same in every row; check its function", table.name))
    return columns, tuple(dict.fromkeys(leaks)), unused


def derive_by_patient(table: Table, task: Layout, patients: Array, notes: list[Note]) -> dict[str, Column]:
    """The derived columns as text, from functions that are shown one patient at a time, and so can look at no other.

    A function that fails on one patient must not stop the run, which would show. Its values then count as missing.
    """
    if not task.derivations:
        return {}
    rows, failures = derive_inputs(table, task), 0
    texts = {name: np.full(len(rows), "", object) for name in task.derived}
    for own in pd.Series(patients).groupby(patients).indices.values():
        theirs = rows.take(own).reset_index(drop=True)
        try:
            for derivation in task.derivations:
                for name, values in derivation.of(theirs).items():
                    theirs[name], texts[name][own] = values, [_derived_cell(value) for value in values.astype(object)]
        except Exception:  # a team's function may return anything
            failures += 1
    if failures:
        text = "patients' derived features count as not recorded, because derive failed on their rows alone"
        notes.append(Note.counting(failures, text, table.name))
    return {name: Column.of(name, column) for name, column in texts.items()}


def _derived_cell(value: object) -> str:
    """Floats get an exponent, so that 1.234 cannot pass for a thousand. An infinite one counts as missing."""
    if isinstance(value, float | np.floating):
        return f"{value:.9e}" if np.isfinite(value) else ""
    return "" if value is None or value is pd.NA or value is pd.NaT else str(value)
