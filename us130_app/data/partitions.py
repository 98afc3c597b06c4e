"""Test rows, and simulated clinics. The data has no hospital id, so every partition is made up."""

from dataclasses import dataclass
from numbers import Integral
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import pandas as pd

from aggregators.errors import printable
from aggregators.kernels.devices import Array
from clients.errors import InputError
from clients.tables.cohort import Cohort, held_out
from us130_app.choices import PARTITIONS
from us130_app.data.dataset import Dataset

#: The largest clinic of `size-skew` over the smallest; the same for the readmissions of `label-skew`.
_SIZE_RANGE, _LABEL_RANGE = 14, 6
#: The first levels of age are its decades; the one after them is for an age that is not recorded.
_DECADES = 10


def clinic_name(index: int) -> str:
    return f"clinic_{index + 1:03}"


def _deal(order: Array, sizes: Array) -> Array:
    """For each item in `order`, its clinic: consecutive runs in proportion to `sizes`."""
    clinics = np.empty(len(order), int)
    clinics[order] = np.searchsorted(sizes.cumsum() / sizes.sum(), (np.arange(len(order)) + 0.5) / max(len(order), 1))
    return clinics


def assign(cohort: Cohort, clinics: int, scheme: str, seed: int) -> Array:
    """Each row's clinic. Only `round-robin` may send one patient to several."""
    if scheme not in PARTITIONS:
        raise InputError(f"there is no partition '{printable(scheme, 60)}'; choose from {', '.join(PARTITIONS)}")
    if not 1 <= clinics <= 10_000 or seed < 0:
        raise InputError("clinics must be from 1 to 10000, and seed at least 0")
    if scheme == "round-robin":
        return np.arange(len(cohort)) % clinics
    _, first_rows, patient = np.unique(cohort.patients, return_index=True, return_inverse=True)
    order, equal = np.random.default_rng(seed).permutation(len(first_rows)), np.ones(clinics)
    if scheme in ("age", "specialty"):
        trait = cohort.feature("age" if scheme == "age" else "medical_specialty")[first_rows]
        if scheme == "age" and (known := trait < _DECADES).any():
            # Patients of unknown age would sort as the oldest, so they are spread like the others.
            trait[~known] = np.random.default_rng(seed).choice(trait[known], (~known).sum())
        order = order[trait[order].argsort(kind="stable")]
    chosen = _deal(order, np.geomspace(_SIZE_RANGE, 1, clinics) if scheme == "size-skew" else equal)
    if scheme == "label-skew":
        readmitted = order[np.bincount(patient, cohort.labels > 0)[order] > 0]
        chosen[readmitted] = _deal(np.arange(len(readmitted)), np.geomspace(_LABEL_RANGE, 1, clinics))
    rows: Array = chosen[patient]
    return rows


def _mean_age(cohort: Cohort) -> float:
    """Of the rows that have an age, each at the middle of its decade; NaN if none has."""
    decades = cohort.feature("age")
    known = decades[decades < _DECADES]
    return round(float(10 * known.mean() + 5)) if len(known) else np.nan


def _test_rows(patients: Array) -> Array:
    """The reference split where the ids allow it, so that figures can be compared; it ignores the seed."""
    fifth: Array = patients % 5 == 0
    return fifth if 0.1 <= fifth.mean() <= 0.3 else held_out(patients, 0.2)


@dataclass(frozen=True, repr=False)
class Federation:
    """Clinics with their training rows, and the test rows that none of them has seen."""

    dataset: Dataset
    scheme: str
    clinics: dict[str, Cohort | InputError]
    test: Cohort
    #: For each test row, the clinic whose patients it resembles; empty text if unknown.
    test_homes: Array
    test_source: str
    test_notes: list[str]
    #: False if some rows have no patient id, so that a patient may be among both training and test rows.
    patients_apart: bool = True

    @property
    def readable(self) -> dict[str, Cohort]:
        return {name: part for name, part in self.clinics.items() if isinstance(part, Cohort)}

    def table(self) -> pd.DataFrame:
        """Each clinic's size and case mix."""
        lines = {
            name: {
                "rows": len(part),
                "patients": len(np.unique(part.patients)),
                "readmitted": round(float(part.labels.mean()), 3),
                "mean age": _mean_age(part),
            }
            for name, part in self.readable.items()
        }
        return pd.DataFrame.from_dict(lines, orient="index")

    def __repr__(self) -> str:
        return f"{self.table()}\n{len(self.test):,} test rows; source: {self.dataset.source}"

    def describe(self) -> dict[str, Any]:
        return self.dataset.describe() | {
            "partition": self.scheme,
            "clinics": len(self.readable),
            "train_rows": sum(map(len, self.readable.values())),
            "test_rows": len(self.test),
            "test_source": self.test_source,
            "patients_apart": self.patients_apart,
            "notes": self.dataset.notes + self.test_notes,
        }


def _separate_test_rows(test: Dataset, train: Cohort) -> tuple[Cohort, list[str]]:
    if test.unreadable:
        raise InputError(next(iter(test.unreadable.values())))
    rows, notes = test.cohort, list(test.notes)
    notes += [f"test data: {count} rows left out for {cause}" for cause, count in test.left_out.items()]
    shared = np.isin(rows.patients, train.patients)
    if shared.all():
        raise InputError(
            "every patient of the test data is in the training data too; give test rows of other patients, "
            "or ids of their own if each file numbers its patients from 1"
        )
    if shared.any():
        notes.append(f"test data: {shared.sum()} rows left out, because their patient ids are in the training data")
    return rows.take(~shared), notes


def partition(
    dataset: Dataset,
    clinics: int | None = None,
    scheme: str | None = None,
    *,
    seed: int = 0,
    test: Dataset | None = None,
) -> Federation:
    """Hold out a fifth of the patients (or use `test`), and deal the rest out to clinics.

    One table goes to 5 `iid` clinics by default. Several files stay the clinics that they are, unless
    `scheme` or another number of `clinics` is given.
    """
    if not isinstance(dataset, Dataset) or not isinstance(test, Dataset | None):
        raise InputError("partition takes loaded data; wrap the table or path in us130_app.load(...)")
    if not isinstance(clinics, Integral | None) or not isinstance(seed, Integral):
        raise InputError('clinics and seed must be whole numbers, as in partition(data, 5, "age", seed=1)')
    everything = dataset.cohort
    tested = _test_rows(everything.patients) if test is None else np.zeros(len(everything), bool)
    train = everything.take(~tested)
    test_rows, notes = (everything.take(tested), []) if test is None else _separate_test_rows(test, train)
    parts: dict[str, Cohort | InputError] = {}
    if len(dataset.files) > 1 and scheme is None and clinics in (None, len(dataset.files)):
        scheme, stems = "files", [PurePosixPath(file).stem[:200] for file in dataset.files]
        names = stems if len(set(stems)) == len(stems) else [f"{i + 1}-{stem}" for i, stem in enumerate(stems)]
        sizes = [len(part) if isinstance(part, Cohort) else 0 for part in dataset.files.values()]
        for name, part, end in zip(names, dataset.files.values(), np.cumsum(sizes), strict=True):
            parts[name] = part if isinstance(part, InputError) else part.take(~tested[end - len(part) : end])
        test_homes = np.repeat(names, sizes)[tested] if test is None else np.full(len(test_rows), "")
    else:
        scheme, clinics = scheme or "iid", 5 if clinics is None else clinics
        homes = assign(train, clinics, scheme, seed)
        parts = {clinic_name(index): train.take(homes == index) for index in range(clinics)}
        test_homes = np.array(list(parts))[assign(test_rows, clinics, scheme, seed)]
    for name, part in parts.items():
        if isinstance(part, Cohort) and not len(part):
            if scheme != "files":
                raise InputError(
                    f"{len(train)} training rows are too few for {clinics} clinics under {scheme}; use fewer clinics"
                )
            parts[name] = InputError(f"{name}: all its patients are among the test patients; give it more rows")
    if len(np.unique(test_rows.labels)) < 2 or not len(train):
        raise InputError(
            "the test rows need both outcomes, and some rows must be left to train; give more data, or --test-data"
        )
    apart = not dataset.without_patient_ids and not (test and test.without_patient_ids)
    test_source = "held out" if test is None else test.source
    return Federation(dataset, scheme, parts, test_rows, test_homes, test_source, notes, apart)
