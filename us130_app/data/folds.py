"""Dealing patients into the folds of a cross-validation."""

from collections.abc import Mapping
from numbers import Integral
from typing import NamedTuple

import numpy as np
import pandas as pd

from aggregators.kernels.devices import Array
from clients.errors import InputError
from clients.tasks.cohort import Cohort

#: Each fold is a whole training run, and more than ten add next to nothing.
MAX_FOLDS = 20


class Split(NamedTuple):
    """The rows that one run trains on, and those that its model then scores."""

    clinics: Mapping[str, Cohort | InputError]
    test: Cohort
    #: For each row of `test`, its clinic; empty text if unknown.
    homes: Array
    #: Which fold is scored, counted from 0. None if all training rows train.
    fold: int | None = None

    @property
    def readable(self) -> dict[str, Cohort]:
        return {name: part for name, part in self.clinics.items() if isinstance(part, Cohort)}


def check_folds(folds: int) -> None:
    if not isinstance(folds, Integral) or not 2 <= folds <= MAX_FOLDS:
        raise InputError(f"folds: give a whole number from 2 to {MAX_FOLDS}, such as 5")


def deal_folds(clinics: Mapping[str, Cohort], folds: int, seed: int) -> dict[str, Array]:
    """For each clinic, each row's fold, counted from 0.

    A patient is in one fold, even with rows at several clinics. A fold that has more than its share of a clinic's
    events leaves the model of the other folds too few, which biases AUROC down. So each clinic's patients with and
    without events are dealt out in turn, like cards.

    Args:
        clinics: The rows of each clinic.
        folds: How many, from 2 to `MAX_FOLDS`.
        seed: The same seed gives the same folds.

    >>> from us130_app import load, partition
    >>> dealt = deal_folds(partition(load("synthetic", rows=500), 2).readable, 3, seed=0)
    >>> sorted(set(dealt["clinic_002"].tolist()))
    [0, 1, 2]
    """
    check_folds(folds)
    # Patients are numbered as they appear, so the folds do not depend on what their ids are.
    patient, ids = pd.factorize(np.concatenate([rows.patients for rows in clinics.values()]))
    if len(ids) < folds:
        raise InputError(f"{len(ids)} training patients are too few for {folds} folds; use fewer folds, or more data")
    stratum = np.concatenate(
        [2 * place + ~rows.task.target.is_high(rows.outcomes) for place, rows in enumerate(clinics.values())]
    )
    first_stratum = pd.Series(stratum).groupby(patient).min().to_numpy()
    random = np.random.default_rng(seed)
    # A sum of one random number for each stratum is equal for patients who have as many rows in each.
    pattern = np.bincount(patient, random.integers(2**30, size=2 * len(clinics))[stratum])
    order = np.lexsort((random.permutation(len(ids)), pattern, first_stratum))
    fold = np.empty(len(ids), int)
    fold[order] = np.arange(len(ids)) % folds
    ends = np.cumsum([len(rows) for rows in clinics.values()])
    return dict(zip(clinics, np.split(fold[patient], ends[:-1]), strict=True))


def fold_splits(whole: Split, folds: int, seed: int) -> list[Split]:
    """One for each fold of the training rows. A clinic that has no patient outside a fold abstains from its run."""
    clinics = whole.readable
    dealt = deal_folds(clinics, folds, seed)

    def split(fold: int) -> Split:
        inside = {name: dealt[name] == fold for name in clinics}
        training = {
            name: InputError("all its patients are in that fold") if inside[name].all() else rows.take(~inside[name])
            for name, rows in clinics.items()
        }
        scored = Cohort.joined([rows.take(inside[name]) for name, rows in clinics.items()])
        homes = np.repeat(np.array(list(clinics), object), [own.sum() for own in inside.values()])
        return Split({**whole.clinics, **training}, scored.at(homes), homes, fold)

    return [split(fold) for fold in range(folds)]
