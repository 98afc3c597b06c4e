"""Test rows, and clinics: those that a site column or a folder's files name, or made-up ones."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from aggregators.errors import printable
from aggregators.kernels.devices import Array
from clients.errors import InputError
from clients.tasks.cohort import Cohort, held_out
from clients.tasks.feature_parts import set_fields
from us130_app.data.dataset import Dataset, Origin, are_distinctive
from us130_app.data.dealing import SITES, assign, assign_by_lot, homes_of_test_rows
from us130_app.data.folds import Split, check_folds, fold_splits

_MAX_SITES, _FEW_ROWS, _NAMED = 1000, 10, 5
#: The source of test rows that we chose, and not the user.
HELD_OUT = "held out"


def clinic_name(index: int) -> str:
    return f"clinic_{index + 1:03}"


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


def _test_rows(cohort: Cohort, folds: int | None) -> tuple[Array, str]:
    """The rows that the table marks; else the reference split where the ids allow it, so that figures can be compared.

    Neither depends on the seed. Folds take the place of the reference split.
    """
    if (cohort.tested == 1).any():
        return cohort.tested == 1, f"column {cohort.task.split}"
    if folds:
        return np.zeros(len(cohort), bool), "none"
    fifth = reference_rows(cohort.patients)
    return held_out(cohort.patients, 0.2) if fifth is None else fifth, HELD_OUT


class _Request(NamedTuple):
    """What `partition` was asked for."""

    clinics: int | None
    scheme: str | None
    seed: int
    test: Dataset | None
    folds: int | None


class Judged(NamedTuple):
    """The rows that a run is judged on."""

    rows: Cohort
    #: For each row, its clinic; empty text if unknown.
    homes: Array
    #: For each row, its fold; 0 if there are none.
    fold: Array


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
    #: How many folds the training rows are dealt into, if any, and the seed that deals them.
    folds: int | None = None
    seed: int = 0
    #: What `partition` was asked for, and the clinics that it gave. A copy that `dataclasses.replace` makes has none.
    made: tuple[_Request, dict[str, Cohort | InputError]] | None = field(default=None, init=False)

    @cached_property
    def _made_privately(self) -> "Federation":
        assert self.made
        assert self.dataset.origin
        return _partition_privately(self.dataset.origin, self.made[0])

    def made_privately(self) -> "Federation | None":
        """The same request, met so that no patient's fate depends on another. None if this was changed by hand."""
        return self._made_privately if self.made and self.dataset.origin and self.made[1] == self.clinics else None

    @property
    def readable(self) -> dict[str, Cohort]:
        return {name: part for name, part in self.clinics.items() if isinstance(part, Cohort)}

    @property
    def _whole(self) -> Split:
        return Split(self.clinics, self.test.at(self.test_homes), self.test_homes)

    @cached_property
    def splits(self) -> list[Split]:
        """One for each fold, and last the one that trains on all training rows and scores the test rows."""
        return [*(fold_splits(self._whole, self.folds, self.seed) if self.folds else ()), self._whole]

    @cached_property
    def judged(self) -> Judged:
        """The test rows; or, if there are folds, the training rows, one fold after another."""
        splits = self.splits[: self.folds]
        fold = np.repeat(np.arange(len(splits)), [len(split.test) for split in splits])
        rows, homes = Cohort.joined([split.test for split in splits]), np.concatenate([split.homes for split in splits])
        return Judged(rows, homes, fold)

    def table(self) -> pd.DataFrame:
        """Each clinic's size and case mix."""
        lines = {
            name: {
                "rows": len(part),
                "patients": len(np.unique(part.patients)),
                part.task.words.rate: round(float(part.labels.mean()), 3),
                **part.task.case_mix(part.feature),
            }
            for name, part in self.readable.items()
        }
        return pd.DataFrame.from_dict(lines, orient="index")

    def __repr__(self) -> str:
        folds = f"{self.folds} folds and " if self.folds else ""
        return f"{self.table()}\n{folds}{len(self.test):,} test rows; source: {self.dataset.source}"

    def describe(self) -> dict[str, Any]:
        return self.dataset.describe() | {
            "partition": self.scheme,
            "real_clinics": self.scheme == SITES and not self.dataset.synthetic,
            "site_column": self.dataset.task.site if self.scheme == SITES else None,
            "clinics": len(self.readable),
            "train_rows": sum(map(len, self.readable.values())),
            "test_rows": len(self.test),
            "test_source": self.test_source,
            "folds": self.folds,
            "patients_apart": self.patients_apart,
            "notes": self.dataset.notes + self.test_notes,
        }


def _rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count} rows"


def _tiny_sites(sites: list[str]) -> str:
    names = ", ".join(printable(site, 60) for site in sites[:_NAMED])
    more = f" and {len(sites) - _NAMED} more" if len(sites) > _NAMED else ""
    return (
        f"sites with under {_FEW_ROWS} rows: {names}{more}; each counts as a clinic of its own, "
        "so correct any that is only another site's name misspelt"
    )


def _separate_test_rows(test: Dataset, train: Cohort, said: list[str]) -> tuple[Array, list[str]]:
    if test.unreadable:
        raise InputError(next(iter(test.unreadable.values())))
    if test.task.fingerprint != train.task.fingerprint:
        raise InputError("the test data was read under another task; give load() the same task= for both")
    rows, notes = test.cohort, [note for note in test.notes if note not in said]
    notes += [f"test data: {_rows(count)} left out for {cause}" for cause, count in test.left_out.items()]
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
        notes.append(f"test data: {_rows(shared.sum())} left out, because {why}")
    return ~shared, notes


def partition(
    dataset: Dataset,
    clinics: int | None = None,
    scheme: str | None = None,
    *,
    seed: int = 0,
    test: Dataset | None = None,
    folds: int | None = None,
) -> Federation:
    """Hold out a fifth of the patients (or use `test` or `folds`), and deal the rest out to clinics.

    One table goes to 5 `iid` clinics by default. The sites of a task's site column, or else several files, stay the
    clinics that they are, unless `scheme` or another number of `clinics` is given.

    Args:
        dataset: What `load` gives. If its task has a `split` column, that chooses the test rows.
        clinics: How many to simulate.
        scheme: How patients are dealt out. `us130 list` describes each partition.
        seed: The same seed gives the same clinics. The test rows do not depend on it.
        test: Rows to test on, loaded under the same task. All of `dataset` then trains.
        folds: Hold out no fifth, but deal the training patients into so many folds. A run then scores each patient
            with the models of the other folds, and its own model is trained on all of them.

    >>> from us130_app import load
    >>> list(partition(load("synthetic", rows=500), 2, "age").readable)
    ['clinic_001', 'clinic_002']
    """
    if not isinstance(dataset, Dataset) or not isinstance(test, Dataset | None):
        raise InputError("partition takes loaded data; wrap the table or path in us130_app.load(...)")
    if not isinstance(clinics, Integral | None) or not isinstance(seed, Integral):
        raise InputError('clinics and seed must be whole numbers, as in partition(data, 5, "age", seed=1)')
    if folds is not None:
        check_folds(folds)
    request, everything = _Request(clinics, scheme, seed, test, folds), dataset.cohort
    sites = [] if (everything.sites == "").any() else sites_to_keep(everything, clinics, scheme)
    federation = _federation(dataset, request, sites, _test_rows(everything, folds), assign)
    target = dataset.task.target
    if folds and not target.varies(federation.judged.rows.outcomes):
        raise InputError(f"the training rows need {target.terms.variety}; give more data")
    target.require_reach(everything.outcomes)
    set_fields(federation, made=(request, dict(federation.clinics)))
    return federation


def _partition_privately(origin: Origin, request: _Request) -> Federation:
    """Where `partition` looks at the rows to choose how to split them, this looks at the header."""
    dataset, task = origin.read_privately, origin.task
    sites = sites_to_keep(dataset.cohort, request.clinics, request.scheme) if origin.has_column(task.site) else []
    if sites:
        readable = {name: part for name, part in dataset.files.items() if isinstance(part, Cohort)}
        unplaced = Counter({"no site": int((dataset.cohort.sites == "").sum())})
        placed = {name: part.take(part.sites != "") for name, part in readable.items()}
        dataset = replace(dataset, files=dataset.files | placed, left_out=dataset.left_out + unplaced)
    elif origin.has_column(task.site) and request.clinics is None and request.scheme is None:
        raise InputError(f"column {task.site} names no site; fill it in, or choose a partition, such as iid")
    rows = dataset.cohort
    if origin.has_column(task.split):
        tested, source, fix = rows.tested == 1, f"column {task.split}", f"mark some rows as test in {task.split}"
    else:
        tested, source = (rows.patients % 5 == 0) | (rows.tested == 1), HELD_OUT
        fix = "number the patients 1, 2, 3 and so on, since those whose id divides by 5 are held out"
    if request.test is None and (tested.all() or not tested.any()):
        raise InputError(f"{'every' if tested.any() else 'no'} row would be a test row; {fix}, or give --test-data")
    return _federation(dataset, request, sites, (tested, source), assign_by_lot)


def _federation(
    dataset: Dataset,
    request: _Request,
    sites: list[str],
    split: tuple[Array, str],
    deal: Callable[[Cohort, int, str, int], Array],
) -> Federation:
    """`sites` are to be the clinics, if there are any. `split` has the test rows, unless the request brings its own."""
    (clinics, scheme, seed, test, folds), everything = request, dataset.cohort
    tested, test_source = split if test is None else (np.zeros(len(everything), bool), test.source)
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
        column = everything.task.site
        notes.append(f"column {column} is empty in {_rows(unplaced.sum())}, so the clinics are not its sites")
    if sites:
        scheme, test_homes = SITES, test_rows.sites
        parts = {site: train.take(train.sites == site) for site in sites}
        if tiny := [site for site in sites if (everything.sites == site).sum() < _FEW_ROWS]:
            notes.append(_tiny_sites(tiny))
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
        homes = deal(train, clinics, scheme, seed)
        parts = {clinic_name(index): train.take(homes == index) for index in range(clinics)}
        test_homes = np.full(len(test_rows), "")
        if len(train) and len(test_rows):
            test_homes = np.array(list(parts))[homes_of_test_rows(train, homes, test_rows, clinics, scheme, seed)]
    for name, part in parts.items():
        if isinstance(part, Cohort) and not len(part):
            if scheme not in ("files", SITES):
                raise InputError(
                    f"{len(train)} training rows are too few for {clinics} clinics under {scheme}; use fewer clinics"
                )
            parts[name] = InputError(f"{name}: all its patients are among the test patients; give it more rows")
    only_folds, target = folds and not len(offered), dataset.task.target
    if not len(train) or not (only_folds or target.varies(test_rows.outcomes)):
        raise InputError(
            f"the test rows need {target.terms.variety}, and some rows must be left to train; "
            "give more data, or --test-data"
        )
    apart = not dataset.without_patient_ids and not (test and test.without_patient_ids)
    return Federation(
        dataset, scheme, parts, test_rows, test_homes, test_source, notes, apart, folds and int(folds), seed
    )
