"""Encoded encounters, and the two views of them that models use."""

from dataclasses import dataclass, replace

import numpy as np

from aggregators.kernels.devices import Array
from clients.us130.vocabulary import COLUMN_NAMES, FEATURES, Category, Number

SYNTHETIC = "synthetic-"
_PLACES = {feature.column: place for place, feature in enumerate(FEATURES)}
#: Bin 0 of an ordered feature is for missing values.
BINS = np.array([f.bins + 1 if isinstance(f, Number) else len(f.levels) for f in FEATURES])
CATEGORICAL = np.array([isinstance(f, Category) and not f.ordered for f in FEATURES])
_AGE_GROUPS = ["under 50"] * 5 + ["50-69"] * 2 + ["70-79"] + ["80 and over"] * 2 + ["not recorded"]


@dataclass(frozen=True, eq=False, repr=False)
class Cohort:
    #: One column a feature: a number (NaN if missing), or the index of a category's level.
    values: Array
    #: 1 for a readmission within 30 days.
    labels: Array
    patients: Array
    encounters: Array

    def __len__(self) -> int:
        return len(self.values)

    def __repr__(self) -> str:
        return f"Cohort({len(self):,} encounters of {len(np.unique(self.patients)):,} patients)"

    @classmethod
    def joined(cls, cohorts: "list[Cohort]") -> "Cohort":
        return cls(*(np.concatenate(parts) for parts in zip(*(vars(c).values() for c in cohorts), strict=True)))

    @classmethod
    def empty(cls) -> "Cohort":
        return cls(
            np.zeros((0, len(FEATURES)), np.float32),
            np.zeros(0, np.int8),
            np.zeros(0, int),
            np.zeros(0, object),
        )

    @property
    def synthetic(self) -> bool:
        """Made-up encounters carry the mark in their ids, so it survives being saved and split."""
        return any(encounter.startswith(SYNTHETIC) for encounter in self.encounters)

    def take(self, rows: Array | slice) -> "Cohort":
        return Cohort(*(array[rows] for array in vars(self).values()))

    def with_values(self, values: Array) -> "Cohort":
        return replace(self, values=values)

    def feature(self, column: str) -> Array:
        return self.values[:, _PLACES[column]]

    def design(self) -> Array:
        """The float32 matrix of scaled numbers and 0/1 levels; its columns are `COLUMN_NAMES`."""
        matrix = np.zeros((len(self), len(COLUMN_NAMES)), np.float32)
        start = 0
        for feature, values in zip(FEATURES, self.values.T, strict=True):
            if isinstance(feature, Number):
                scaled = (
                    (values - feature.centre) / feature.unit if feature.unit else np.log2(1.0 + values.astype(float))
                )
                matrix[:, start] = np.where(np.isnan(scaled), 0, scaled)
                start += 1
            else:
                rows = np.flatnonzero(values != feature.reference)
                levels = values[rows].astype(np.intp)
                matrix[rows, start + levels - (levels > feature.reference)] = 1
                start += len(feature.levels) - 1
        return matrix

    def binned(self) -> Array:
        """One row a feature, of bins below `BINS`."""
        bins = self.values.T.copy()
        for feature, values in zip(FEATURES, bins, strict=True):
            if isinstance(feature, Number):
                values[:] = np.nan_to_num(np.minimum(values // feature.step + 1, feature.bins))
            elif feature.ordered:
                values[:] = (values + 1) % len(feature.levels)
        return bins.astype(np.uint8)

    def groups(self) -> dict[str, Array]:
        """The rows of each sex, race and age group that occurs."""
        found: dict[str, Array] = {}
        for column in ("gender", "race", "age"):
            feature = FEATURES[_PLACES[column]]
            assert isinstance(feature, Category)
            levels = _AGE_GROUPS if column == "age" else feature.levels
            names = np.array(levels)[self.feature(column).astype(int)]
            found |= {f"{feature.title}: {level}": names == level for level in dict.fromkeys(levels)}
        return {name: rows for name, rows in found.items() if rows.any()}


def held_out(patients: Array, share: float) -> Array:
    """About `share` of the patients, by a hash of their ids, which are far from random themselves."""
    mixed = (patients.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
    chosen: Array = (mixed >> np.uint64(11)) < share * 2**53
    return chosen
