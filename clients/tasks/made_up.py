"""Made-up rows for any task: test data without a real patient, and a probe of what `derive` computes."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from clients.errors import InputError
from clients.tables.table import frame_rows, read_table
from clients.tasks.definitions import digest
from clients.tasks.derivation import MissingColumn, same
from clients.tasks.derived_columns import derive_columns, derive_inputs
from clients.tasks.features import Feature, Number
from clients.tasks.layout import Layout

#: Made-up rows have ids that start with this.
SYNTHETIC = "synthetic-"
#: From a number of rows and a seed to made-up rows with the outcome, as `Task.base_table`.
BaseTable = Callable[[int, int], pd.DataFrame]
_SITES, PROBE_ROWS = 3, 200
_MOST_GUESSES = 100


def _describing(task: Layout) -> dict[str, Feature]:
    """For each of the features' columns, the feature that makes it up. A rate knows least of its columns."""
    features: dict[str, Feature] = {column: rate for rate in task.rates.values() for column in rate.columns}
    features |= {one.column: one for one in (*task.auxiliary, *task.features) if one not in task.rates.values()}
    return {column: features[column] for column in task.feature_columns}


def plain_table(task: Layout, rows: int, seed: int) -> pd.DataFrame:
    """Independent features, and an outcome that depends on all of them."""
    random = np.random.default_rng(seed)
    table: dict[str, Any] = {task.row_id: [f"{SYNTHETIC}{number}" for number in range(1, rows + 1)]}
    patients = random.integers(1, 2 * rows + 1, rows) if task.patient else np.arange(rows)
    if task.patient:
        table[task.patient] = patients
    if task.site:
        table[task.site] = [f"site {patient % _SITES + 1}" for patient in patients]
    if task.split:
        table[task.split] = np.where(patients % 5 == 0, "test", "train")
    own, risk = _describing(task), np.zeros(rows)
    for column, feature in own.items():
        table[column], deviations = feature.made_up(rows, random)
        risk += random.choice([-1.5, 1.5]) / len(own) ** 0.5 * deviations
    return pd.DataFrame(table | task.target.made_up(risk, random))


def _inputs(task: Layout, table: pd.DataFrame) -> pd.DataFrame:
    return derive_inputs(read_table(frame_rows(table), "the made-up table", task.header), task)


def made_up_table(task: Layout, base_table: BaseTable, rows: int, seed: int) -> pd.DataFrame:
    if not isinstance(rows, Integral) or not isinstance(seed, Integral) or rows < 1 or seed < 0:
        raise InputError("made_up: rows must be a whole number from 1, and seed one from 0")
    table, random = base_table(rows, seed), np.random.default_rng([seed, 1])
    for column, feature in (*_describing(task).items(), *((one.column, one) for one in task.auxiliary)):
        if column not in table:
            table[column] = feature.made_up(rows, random)[0]
    if not task.derivations:
        return table
    # A function does not declare what it reads, so each column that it misses is added, as whole numbers.
    for _ in range(_MOST_GUESSES):
        try:
            inputs = _inputs(task, table.head(PROBE_ROWS))
            for derivation in task.derivations:
                inputs = inputs.assign(**derivation.of(inputs))
            break
        except InputError as error:
            if not isinstance(error, MissingColumn) or error.column in table or not error.column.isidentifier():
                raise InputError(
                    f"on made-up rows, {error}. If it reads columns that are no features, describe them, "
                    'as in adding(..., reads=[Number("height", centre=170, unit=10)])'
                ) from error
            table[error.column] = Number(error.column, centre=50, unit=15).made_up(rows, random)[0].astype(int) + 1
    return table


@dataclass(frozen=True)
class Probe:
    """Made-up rows as `derive` gets them, and what it gives for them. Missing values are None, as in JSON."""

    inputs: dict[str, list[Any]]
    outputs: dict[str, list[Any]]

    @property
    def digest(self) -> str:
        rounded = {
            name: [f"{value:.4g}" if isinstance(value, float) else value for value in values]
            for name, values in self.outputs.items()
        }
        return digest(json.dumps(rounded))

    def mismatches(self, task: Layout) -> list[str]:
        """The features for which this task's functions give other values."""
        inputs = pd.DataFrame({name: _series(values) for name, values in self.inputs.items()}, range(PROBE_ROWS))
        try:
            found = _outputs(task, inputs)
        except InputError:
            return list(self.outputs)
        return [
            name
            for name, values in self.outputs.items()
            if name not in found or not same(_series(values), _series(found[name]))
        ]


def _series(values: list[Any]) -> pd.Series:
    numbers = any(isinstance(value, float) for value in values)
    return pd.Series([np.nan if value is None else value for value in values], dtype=float if numbers else object)


def _listed(values: pd.Series) -> list[Any]:
    if pd.api.types.is_numeric_dtype(values):
        return [value if np.isfinite(value) else None for value in values.astype(float).tolist()]
    return [None if pd.isna(value) else str(value) for value in values]


def _outputs(task: Layout, inputs: pd.DataFrame) -> dict[str, list[Any]]:
    outputs: dict[str, list[Any]] = {}
    for derivation in task.derivations:
        derived = derivation.of(inputs)
        inputs = inputs.assign(**derived)
        outputs |= {name: _listed(derived[name]) for name in derived}
    return outputs


def made_up_leaks(task: Layout, made_up: pd.DataFrame) -> tuple[str, ...]:
    """The derived features that depend on other rows even in a made-up table."""
    table = read_table(frame_rows(made_up), "the made-up table", task.header)
    return derive_columns(table, task, np.zeros(len(table)), [], [])[1]


def make_probe(task: Layout, base_table: BaseTable) -> Probe | None:
    """None if the functions cannot run on made-up rows, or are random. Then only the features' names are compared."""
    if any(derivation.function is None for derivation in task.derivations):
        return None
    try:
        inputs = _inputs(task, made_up_table(task, base_table, PROBE_ROWS, 0))
        outputs = _outputs(task, inputs)
    except InputError:
        return None
    # Most of the columns are of no use to the functions, and would only swell the model file.
    spare = set(inputs.columns)
    later = inputs
    for derivation in task.derivations:
        spare &= set(derivation.unread(later, list(inputs.columns)))
        later = later.assign(**derivation.of(later))
    probe = Probe({name: _listed(inputs[name]) for name in inputs if name not in spare}, outputs)
    return None if probe.mismatches(task) else probe
