"""Dealing patients out to made-up clinics."""

import numpy as np
import pandas as pd

from aggregators.errors import printable
from aggregators.kernels.devices import Array
from clients.errors import InputError
from clients.tables.cells import patient_key
from clients.tasks.cohort import Cohort, lots
from us130_app.choices import PARTITIONS
from us130_app.data.dataset import load

#: The largest clinic of `size-skew` over the smallest; the same for the events of `label-skew`.
_SIZE_RANGE, _LABEL_RANGE = 14, 6
#: The partition in which a site column makes the clinics.
SITES = "site"
_MADE_UP_ROWS = 1000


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
        if (ordering := cohort.task.ordering(cohort.feature, scheme)) is None:
            raise InputError(f"the partition {scheme} needs a feature named {scheme}; choose another, such as iid")
        trait = ordering[first_rows]
        if (known := ~np.isnan(trait)).any():
            # Patients of unknown age would sort as the oldest, so they are spread like the others.
            trait[~known] = np.random.default_rng(seed).choice(trait[known], (~known).sum())
        order = order[trait[order].argsort(kind="stable")]
    chosen = _deal(order, np.geomspace(_SIZE_RANGE, 1, clinics) if scheme == "size-skew" else equal)
    if scheme == "label-skew":
        with_event = order[np.bincount(patient, cohort.task.target.is_high(cohort.outcomes))[order] > 0]
        chosen[with_event] = _deal(np.arange(len(with_event)), np.geomspace(_LABEL_RANGE, 1, clinics))
    rows: Array = chosen[patient]
    return rows


def homes_of_test_rows(train: Cohort, homes: Array, test: Cohort, clinics: int, scheme: str, seed: int) -> Array:
    """Each test row's clinic, given each training row's.

    Most partitions deal by chance, and deal the test patients likewise. Under `age` and `specialty` the training rows
    have fixed who goes where, so a test patient goes to the clinic of a random training patient of the same kind.
    """
    if scheme not in ("age", "specialty"):
        return assign(test, clinics, scheme, seed)
    trained, tested = (np.asarray(rows.task.ordering(rows.feature, scheme)) for rows in (train, test))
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


def assign_by_lot(cohort: Cohort, clinics: int, scheme: str, seed: int) -> Array:
    """As `assign`, but no patient's clinic depends on another patient. So the clinics' sizes are left to chance."""
    keys, first_rows, patient = np.unique(cohort.patients, return_index=True, return_inverse=True)
    drawn = lots(keys ^ patient_key(f"seed {seed}"))
    if scheme in ("age", "specialty"):
        # The ranks are among made-up patients, since the real ones' would move with each patient who is added.
        made_up = load("synthetic", rows=_MADE_UP_ROWS, task=cohort.task).cohort
        peers, traits = (np.asarray(rows.task.ordering(rows.feature, scheme)) for rows in (made_up, cohort))
        peers, trait = np.sort(peers[~np.isnan(peers)]), traits[first_rows]
        start, end = (peers.searchsorted(trait, side) for side in ("left", "right"))
        drawn = np.where(np.isnan(trait), drawn, (start + drawn * (end - start)) / max(len(peers), 1))

    def clinic_by(sizes: Array) -> Array:
        return np.searchsorted(sizes.cumsum()[:-1] / sizes.sum(), drawn, "right")

    chosen = clinic_by(np.geomspace(_SIZE_RANGE if scheme == "size-skew" else 1, 1, clinics))
    if scheme == "label-skew":
        has_event = np.bincount(patient, cohort.task.target.is_high(cohort.outcomes), len(keys)) > 0
        chosen = np.where(has_event, clinic_by(np.geomspace(_LABEL_RANGE, 1, clinics)), chosen)
    turns = pd.Series(patient).groupby(patient).cumcount().to_numpy() if scheme == "round-robin" else 0
    rows: Array = (chosen[patient] + turns) % clinics
    return rows
