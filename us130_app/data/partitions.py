"""Test rows, and clinics: those that a site column or a folder's files name, or made-up ones."""

from dataclasses import dataclass
from numbers import Integral
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import pandas as pd

from aggregators.errors import printable
from aggregators.kernels.devices import Array
from clients.errors import InputError
from clients.tasks.cohort import Cohort, held_out
from us130_app.choices import PARTITIONS
from us130_app.data.dataset import Dataset, are_distinctive

#: The largest clinic of `size-skew` over the smallest; the same for the events of `label-skew`.
_SIZE_RANGE, _LABEL_RANGE = 14, 6
#: The partition in which a site column makes the clinics.
SITES = "site"
_MAX_SITES, _FEW_ROWS = 1000, 10


def clinic_name(index: int) -> str:
    return f"clinic_{index + 1:03}"


def _deal(order: Array, sizes: Array) -> Array:
    """For each item in `order`, its clinic: consecutive runs in proportion to `sizes`."""
    clinics = np.empty(len(order), int)
    clinics[order] = np.searchsorted(sizes.cumsum() / sizes.sum(), (np.arange(len(order)) + 0.5) / max(len(order), 1))
    return clinics


def assign(cohort: Cohort, clinics: int, scheme: str, seed: int) -> Array:
    """Each row's clinic. Only `round-robin` may send one patient to several."""
    if scheme == SITES:
        raise InputError("the partition site needs a task with a site column, and takes no number of clinics")
    if scheme not in PARTITIONS:
        raise InputError(f"there is no partition '{printable(scheme, 60)}'; choose from {', '.join(PARTITIONS)}")
    if not 1 <= clinics <= 10_000 or seed < 0:
        raise InputError("clinics must be from 1 to 10000, and seed at least 0")
    if scheme == "round-robin":
        return np.arange(len(cohort)) % clinics
    _, first_rows, patient = np.unique(cohort.patients, return_index=True, return_inverse=True)
    order, equal = np.random.default_rng(seed).permutation(len(first_rows)), np.ones(clinics)
    if scheme in ("age", "specialty"):
        if (ordering := cohort.task.ordering(cohort, scheme)) is None:
            raise InputError(f"the partition {scheme} needs a feature named {scheme}; choose another, such as iid")
        trait = ordering[first_rows]
        if (known := ~np.isnan(trait)).any():
            # Patients of unknown age would sort as the oldest, so they are spread like the others.
            trait[~known] = np.random.default_rng(seed).choice(trait[known], (~known).sum())
        order = order[trait[order].argsort(kind="stable")]
    chosen = _deal(order, np.geomspace(_SIZE_RANGE, 1, clinics) if scheme == "size-skew" else equal)
    if scheme == "label-skew":
        with_event = order[np.bincount(patient, cohort.labels > 0)[order] > 0]
        chosen[with_event] = _deal(np.arange(len(with_event)), np.geomspace(_LABEL_RANGE, 1, clinics))
    rows: Array = chosen[patient]
    return rows


def _test_homes(train: Cohort, homes: Array, test: Cohort, clinics: int, scheme: str, seed: int) -> Array:
    """Each test row's clinic, given each training row's.

    Most partitions deal by chance, and deal the test patients likewise. Under `age` and `specialty` the training rows
    have fixed who goes where, so a test patient goes to the clinic of a random training patient of the same kind.
    """
    if scheme not in ("age", "specialty"):
        return assign(test, clinics, scheme, seed)
    trained, tested = (np.asarray(rows.task.ordering(rows, scheme)) for rows in (train, test))
    peers = np.unique(train.patients, return_index=True)[1]
    peers = peers[trained[peers].argsort(kind="stable")]
    _, first_rows, patient = np.unique(test.patients, return_index=True, return_inverse=True)
    known, trait = int((~np.isnan(trained[peers])).sum()), tested[first_rows]
    start, end = (trained[peers].searchsorted(trait, side) for side in ("left", "right"))
    # A patient without a peer joins the next known one, or anyone if the trait is unknown.
    start = np.where(np.isnan(trait), 0, np.minimum(start, max(known - 1, 0)))
    end = np.where(np.isnan(trait), len(peers), np.maximum(end, start + 1))
    rows: Array = homes[peers[np.random.default_rng(seed).integers(start, end)]][patient]
    return rows


def _file_names(dataset: Dataset) -> list[str]:
    """What the clinics of a folder are called."""
    stems = [PurePosixPath(file).stem[:200] for file in dataset.files]
    return stems if len(set(stems)) == len(stems) else [f"{i + 1}-{stem}" for i, stem in enumerate(stems)]


def _file_of_each_row(dataset: Dataset) -> Array:
    sizes = [len(part) if isinstance(part, Cohort) else 0 for part in dataset.files.values()]
    return np.repeat(np.array(_file_names(dataset), object), sizes)


def sites_to_keep(cohort: Cohort, clinics: int | None, scheme: str | None) -> list[str]:
    """The sites that the rows name, if those are to be the clinics."""
    sites = sorted(set(cohort.sites) - {""})
    if scheme not in (None, SITES) or clinics not in (None, len(sites)):
        sites = []
    if len(sites) > _MAX_SITES:
        raise InputError(
            f"column {cohort.task.site} names {len(sites):,} sites, and the limit is {_MAX_SITES}; "
            "check that it names hospitals, or join small ones"
        )
    return sites


def reference_rows(patients: Array) -> Array | None:
    """Those of the patients whose id divides by 5, if that is about a fifth."""
    fifth: Array = patients % 5 == 0
    return fifth if 0.1 <= fifth.mean() <= 0.3 else None


def _test_rows(cohort: Cohort) -> tuple[Array, str]:
    """The rows that the table marks; else the reference split where the ids allow it, so that figures can be compared.

    Neither depends on the seed.
    """
    if (cohort.tested == 1).any():
        return cohort.tested == 1, f"column {cohort.task.split}"
    fifth = reference_rows(cohort.patients)
    return held_out(cohort.patients, 0.2) if fifth is None else fifth, "held out"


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
                part.task.words.rate: round(float(part.labels.mean()), 3),
                **part.task.case_mix(part),
            }
            for name, part in self.readable.items()
        }
        return pd.DataFrame.from_dict(lines, orient="index")

    def __repr__(self) -> str:
        return f"{self.table()}\n{len(self.test):,} test rows; source: {self.dataset.source}"

    def describe(self) -> dict[str, Any]:
        return self.dataset.describe() | {
            "partition": self.scheme,
            "real_clinics": self.scheme == SITES and not self.dataset.synthetic,
            "site_column": self.dataset.task.site if self.scheme == SITES else None,
            "clinics": len(self.readable),
            "train_rows": sum(map(len, self.readable.values())),
            "test_rows": len(self.test),
            "test_source": self.test_source,
            "patients_apart": self.patients_apart,
            "notes": self.dataset.notes + self.test_notes,
        }


def _separate_test_rows(test: Dataset, train: Cohort, said: list[str]) -> tuple[Array, list[str]]:
    if test.unreadable:
        raise InputError(next(iter(test.unreadable.values())))
    if test.task.fingerprint != train.task.fingerprint:
        raise InputError("the test data was read under another task; give load() the same task= for both")
    rows, notes = test.cohort, [note for note in test.notes if note not in said]
    notes += [f"test data: {count} rows left out for {cause}" for cause, count in test.left_out.items()]
    return _without_training_patients(rows, train, notes)


def _row_hashes(cohort: Cohort) -> Array:
    hashes: Array = pd.util.hash_pandas_object(
        pd.DataFrame(cohort.values).assign(label=cohort.labels), index=False
    ).to_numpy()
    return hashes


def _without_training_patients(rows: Cohort, train: Cohort, notes: list[str]) -> tuple[Array, list[str]]:
    """Which of the test `rows` stay, and the notes."""
    shared, why = np.isin(rows.patients, train.patients), "their patient ids are in the training data"
    if train.task.patient is None and are_distinctive(train):
        shared, why = shared | np.isin(_row_hashes(rows), _row_hashes(train)), "the training data has the same rows"
    if shared.all():
        raise InputError(
            "every patient of the test data is in the training data too; give test rows of other patients, "
            "or ids of their own if each file numbers its patients from 1"
        )
    if shared.any():
        notes.append(f"test data: {shared.sum()} rows left out, because {why}")
    return ~shared, notes


def partition(
    dataset: Dataset,
    clinics: int | None = None,
    scheme: str | None = None,
    *,
    seed: int = 0,
    test: Dataset | None = None,
) -> Federation:
    """Hold out a fifth of the patients (or use `test`), and deal the rest out to clinics.

    One table goes to 5 `iid` clinics by default. The sites of a task's site column, or else several files, stay the
    clinics that they are, unless `scheme` or another number of `clinics` is given.

    Args:
        dataset: What `load` gives. If its task has a `split` column, that chooses the test rows.
        clinics: How many to simulate.
        scheme: How patients are dealt out. `us130 list` describes each partition.
        seed: The same seed gives the same clinics. The test rows do not depend on it.
        test: Rows to test on, loaded under the same task. All of `dataset` then trains.

    >>> from us130_app import load
    >>> list(partition(load("synthetic", rows=500), 2, "age").readable)
    ['clinic_001', 'clinic_002']
    """
    if not isinstance(dataset, Dataset) or not isinstance(test, Dataset | None):
        raise InputError("partition takes loaded data; wrap the table or path in us130_app.load(...)")
    if not isinstance(clinics, Integral | None) or not isinstance(seed, Integral):
        raise InputError('clinics and seed must be whole numbers, as in partition(data, 5, "age", seed=1)')
    everything = dataset.cohort
    tested, test_source = _test_rows(everything) if test is None else (np.zeros(len(everything), bool), test.source)
    train = everything.take(~tested)
    offered = everything.take(tested) if test is None else test.cohort
    if test is not None:
        kept, notes = _separate_test_rows(test, train, dataset.notes)
    elif everything.task.patient and (everything.tested == 1).any() and not tested.all():
        kept, notes = _without_training_patients(offered, train, [])
    else:
        kept, notes = np.ones(len(offered), bool), []
    test_rows = offered.take(kept)
    parts: dict[str, Cohort | InputError] = {}
    if (unplaced := everything.sites == "").any() and everything.task.site and scheme in (None, SITES):
        notes.append(f"{unplaced.sum()} rows have no column {everything.task.site}, so the clinics are not its sites")
    if not unplaced.any() and (sites := sites_to_keep(everything, clinics, scheme)):
        scheme, test_homes = SITES, test_rows.sites
        parts = {site: train.take(train.sites == site) for site in sites}
        if tiny := [site for site in sites if (everything.sites == site).sum() < _FEW_ROWS]:
            notes.append(f"sites with under {_FEW_ROWS} rows: {printable(', '.join(tiny))}; check their spelling")
    elif len(dataset.files) > 1 and scheme is None and clinics in (None, len(dataset.files)):
        scheme, names = "files", _file_names(dataset)
        files = _file_of_each_row(dataset)
        for name, part in zip(names, dataset.files.values(), strict=True):
            parts[name] = part if isinstance(part, InputError) else part.take(~tested[files == name])
        # A file of test rows belongs to the clinic whose file has the same name.
        test_files = files[tested] if test is None else _file_of_each_row(test)
        test_homes = np.where(np.isin(test_files, names), test_files, "")[kept]
    else:
        scheme, clinics = scheme or "iid", 5 if clinics is None else clinics
        homes = assign(train, clinics, scheme, seed)
        parts = {clinic_name(index): train.take(homes == index) for index in range(clinics)}
        test_homes = np.full(len(test_rows), "")
        if len(train):
            test_homes = np.array(list(parts))[_test_homes(train, homes, test_rows, clinics, scheme, seed)]
    for name, part in parts.items():
        if isinstance(part, Cohort) and not len(part):
            if scheme not in ("files", SITES):
                raise InputError(
                    f"{len(train)} training rows are too few for {clinics} clinics under {scheme}; use fewer clinics"
                )
            parts[name] = InputError(f"{name}: all its patients are among the test patients; give it more rows")
    if len(np.unique(test_rows.labels)) < 2 or not len(train):
        raise InputError(
            "the test rows need both outcomes, and some rows must be left to train; give more data, or --test-data"
        )
    apart = not dataset.without_patient_ids and not (test and test.without_patient_ids)
    return Federation(dataset, scheme, parts, test_rows, test_homes, test_source, notes, apart)
