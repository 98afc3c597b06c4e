"""Folds keep a patient together, and are balanced by clinic and outcome."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from clients import InputError
from us130_app import load, partition
from us130_app.data.folds import deal_folds


@pytest.fixture(scope="module")
def data():
    return load("synthetic", rows=1500)


def dealt(clinics, folds=5, seed=0):
    fold = deal_folds(clinics, folds, seed)
    return pd.concat(
        pd.DataFrame({"clinic": name, "patient": rows.patients, "label": rows.labels, "fold": fold[name]})
        for name, rows in clinics.items()
    )


def test_a_patient_with_rows_at_several_clinics_is_in_one_fold(data):
    rows = dealt(partition(data, 3, "round-robin").readable)
    assert rows.groupby("patient").clinic.nunique().max() > 1
    assert rows.groupby("patient").fold.nunique().max() == 1
    assert set(rows.fold) == set(range(5))


def test_each_fold_has_its_share_of_each_clinics_events_and_other_rows(data):
    clinics = partition(data, 4, "size-skew").readable
    apart = {
        name: replace(rows, patients=np.arange(len(rows)) + 10_000 * place)
        for place, (name, rows) in enumerate(clinics.items())
    }
    counts = dealt(apart).groupby(["clinic", "label", "fold"]).size().unstack(fill_value=0)
    assert (counts.max(axis=1) - counts.min(axis=1)).max() == 1


def test_the_seed_decides_the_folds_and_the_ids_do_not(data):
    clinics = partition(data, 2).readable
    renamed = {name: replace(rows, patients=10**12 - rows.patients) for name, rows in clinics.items()}
    assert dealt(clinics).fold.tolist() == dealt(renamed).fold.tolist() != dealt(clinics, seed=1).fold.tolist()


@pytest.mark.parametrize("folds", [1, 0, -2, 2.5, "5", True, 21])
def test_a_bad_number_of_folds_is_refused(data, folds):
    with pytest.raises(InputError, match="whole number from 2 to 20"):
        deal_folds({"a": data.cohort}, folds, 0)


def test_more_folds_than_patients_are_refused(data):
    with pytest.raises(InputError, match="too few for 5 folds"):
        deal_folds({"a": data.cohort.take(slice(4))}, 5, 0)
