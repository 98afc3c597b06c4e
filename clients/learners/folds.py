"""Cross-validation folds, for scoring a clinic's rows with models that have not seen them."""

import numpy as np

from aggregators.kernels.devices import Array
from clients.tasks.cohort import Cohort

_FOLDS = 5


def held_out_folds(cohort: Cohort, random: np.random.Generator) -> list[Array]:
    """One mask of held-out rows for each fold, or none if the clinic has a single patient.

    A patient's encounters resemble each other, so they are held out together.
    """
    patients, patient_of_row = np.unique(cohort.patients, return_inverse=True)
    if len(patients) < 2:
        return []
    fold_of_row = random.permutation(len(patients))[patient_of_row] % _FOLDS
    return [fold_of_row == fold for fold in np.unique(fold_of_row)]
