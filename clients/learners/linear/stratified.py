"""Newton's sums when each clinic has an intercept, or a baseline hazard, of its own.

A clinic fits its own part by itself and takes it out. What is left concerns the shared coefficients alone, and still
adds up over the clinics.
"""

import numpy as np
import pandas as pd

from aggregators.kernels.devices import Array
from clients.messages import Message
from clients.tasks.cohort import Cohort


class StratifiedSums:
    """A clinic is one stratum. The pooled baseline has all clinics' rows, and so several."""

    def __init__(self, cohort: Cohort) -> None:
        self._target, self._rows, self._size = cohort.task.target, len(cohort), len(cohort.task.column_names)
        strata = (cohort.take(rows) for rows in cohort.outcomes.strata())
        self._strata = [(rows.design(), rows.outcomes, pd.factorize(rows.patients)[0]) for rows in strata]

    def at(self, coefficients: Array, cautious: bool = False) -> Message:
        """As `NewtonSums.at`, but without a place for an intercept."""
        gradient, hessian, products = np.zeros(self._size), *np.zeros((2, self._size, self._size))
        loss, intercepts = 0.0, 0
        for design, outcomes, patients in self._strata:
            # A column that is constant at this clinic must give exact zeros, or its rounding would pass for data.
            shifted = design.astype(float) - design[0]
            if profile := self._target.profile(shifted, shifted @ coefficients, outcomes, cautious):
                by_patient = np.zeros((patients.max() + 1, self._size))
                np.add.at(by_patient, patients, profile.residuals)
                gradient += by_patient.sum(axis=0)
                hessian += profile.hessian
                products += by_patient.T @ by_patient
                loss, intercepts = loss + profile.loss, intercepts + 1
        sums = {"gradient": gradient, "hessian": hessian, "loss": loss, "patient_products": products}
        return {"n_samples": self._rows, **sums, "own_intercepts": intercepts}
