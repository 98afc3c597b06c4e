"""Encoded rows, and the two views of them that models use."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from aggregators.errors import printable
from aggregators.kernels.devices import Array
from clients.errors import InputError
from clients.targets.base import Outcomes
from clients.tasks.features import Feature
from clients.tasks.made_up import SYNTHETIC
from clients.tasks.task import Task

_BY_ROW = ("values", "auxiliary", "labels", "patients", "encounters", "sites", "tested")
#: The same, but each may be None.
_OPTIONAL = ("times", "homes")


@dataclass(frozen=True, eq=False, repr=False)
class Cohort:
    """Rows, encoded under a task. `us130_app.load(...).cohort` and a federation's `.test` are cohorts.

    >>> import us130_app
    >>> from clients import Number, Task
    >>> task = Task([Number("age", centre=55, unit=10)], "disease")
    >>> cohort = us130_app.load("synthetic", rows=100, task=task).cohort
    >>> cohort.design().shape, cohort.labels.shape
    ((100, 1), (100,))
    """

    task: Task
    #: One column for each of `task.features`: a number (NaN if missing), or an index into a category's `levels`.
    #: A `Rate` has the cell of its code, until a run puts the code's log-odds in its place.
    values: Array
    #: The same for `task.auxiliary`, which no model sees.
    auxiliary: Array
    #: 1 for yes or an event, 0 for no, and -1 if unknown. A continuous outcome or a count is the number, or NaN.
    labels: Array
    patients: Array
    #: Each row's id, as text.
    encounters: Array
    #: Each row's site; empty text if the table names none.
    sites: Array
    #: 1 for a row that the task's `split` column gives to testing, 0 to training, and -1 if it says neither.
    tested: Array
    #: The derived features that were found to depend on other rows.
    leaks: tuple[str, ...] = ()
    #: The task's `time` or `exposure`, if it has one.
    times: Array | None = None
    #: Each row's clinic, where rows of several may be together. None if all count as one clinic's.
    homes: Array | None = None

    def __len__(self) -> int:
        return len(self.values)

    def __repr__(self) -> str:
        return f"Cohort({len(self):,} {self.task.words.row}s of {self.patient_count:,} patients)"

    @property
    def patient_count(self) -> int:
        return len(np.unique(self.patients))

    @classmethod
    def joined(cls, cohorts: "list[Cohort]") -> "Cohort":
        names = [name for name in cohorts[0]._arrays if all(name in cohort._arrays for cohort in cohorts)]
        arrays = {name: np.concatenate([getattr(cohort, name) for cohort in cohorts]) for name in names}
        leaks = dict.fromkeys(leak for cohort in cohorts for leak in cohort.leaks)
        return cls(cohorts[0].task, leaks=tuple(leaks), **arrays)

    @classmethod
    def empty(cls, task: Task) -> "Cohort":
        values, auxiliary = (np.zeros((0, len(part)), task.dtype) for part in (task.features, task.auxiliary))
        marks, texts = np.zeros(0, np.int8), np.zeros(0, object)
        times = np.zeros(0) if task.time or task.exposure else None
        return cls(task, values, auxiliary, marks, np.zeros(0, int), texts, texts, marks, times=times)

    @property
    def _arrays(self) -> dict[str, Array]:
        return {name: array for name in (*_BY_ROW, *_OPTIONAL) if (array := getattr(self, name)) is not None}

    @property
    def outcomes(self) -> Outcomes:
        """What `task.target` needs of these rows."""
        return Outcomes(self.labels, self.times, self.homes)

    def at(self, homes: str | Array) -> "Cohort":
        """The same rows, marked as one clinic's, or each as its own clinic's."""
        return replace(self, homes=np.full(len(self), homes, object))

    @property
    def synthetic(self) -> bool:
        """Made-up rows carry the mark in their ids, so it survives being saved and split."""
        return any(encounter.startswith(SYNTHETIC) for encounter in self.encounters)

    def take(self, rows: Array | slice) -> "Cohort":
        return Cohort(self.task, leaks=self.leaks, **{name: array[rows] for name, array in self._arrays.items()})

    def with_values(self, values: Array) -> "Cohort":
        return replace(self, values=values)

    def _find(self, column: str) -> tuple[Feature, Array]:
        # A feature that was dropped and then defined anew is among both. Groups keep to its first definition.
        for features, values in ((self.task.auxiliary, self.auxiliary), (self.task.features, self.values)):
            for place, feature in enumerate(features):
                if feature.column == column:
                    return feature, values[:, place]
        raise InputError(f"the task has no feature '{printable(column, 60)}'")

    def feature(self, column: str) -> Array:
        """One feature's values, as in `values`."""
        return self._find(column)[1]

    def design(self) -> Array:
        """The float32 matrix of scaled numbers and 0/1 levels; its columns are `task.column_names`."""
        matrix = np.zeros((len(self), len(self.task.column_names)), np.float32)
        for feature, values, columns in self._by_feature():
            feature.fill(matrix[:, columns], values)
        return matrix

    def design_times(self, weights: Array) -> Array:
        """`design() @ weights`, without building that matrix, which is mostly zeros."""
        total = np.zeros(len(self))
        for feature, values, columns in self._by_feature():
            total += feature.times(weights[columns], values)
        return total

    def _by_feature(self) -> Iterator[tuple[Feature, Array, slice]]:
        """Each feature, its values, and its columns of the design matrix."""
        start = 0
        for feature, values in zip(self.task.features, self.values.T.copy(), strict=True):
            end = start + len(feature.names)
            yield feature, values, slice(start, end)
            start = end

    def binned(self) -> Array:
        """One row a feature, of bins below `task.bins`."""
        columns = zip(self.task.features, self.values.T, strict=True)
        return np.stack([feature.binned(values).astype(np.uint8) for feature, values in columns])

    def groups(self, occurring: bool = True, columns: Sequence[str] | None = None) -> dict[str, Array]:
        """The rows of each of the task's groups; by default, of those that occur, and for all its `columns`."""
        found = {
            f"{feature.title}: {name}": rows
            for feature, values in map(self._find, columns or self.task.groups)
            for name, rows in feature.groups(values).items()
        }
        return {name: rows for name, rows in found.items() if rows.any() or not occurring}


def lots(patients: Array) -> Array:
    """A number from 0 to under 1 for each patient, by a hash of their ids, which are far from random themselves."""
    mixed = (patients.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
    drawn: Array = (mixed >> np.uint64(11)) / 2**53
    return drawn


def held_out(patients: Array, share: float) -> Array:
    """About `share` of the patients. No patient's side depends on another patient."""
    return lots(patients) < share
