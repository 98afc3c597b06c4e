"""The sums over a clinic's rows that one step of Newton's method needs."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from aggregators.kernels.devices import Array
from clients.messages import Message
from clients.targets.base import Outcomes, Target

#: Taking so many at a time bounds the memory, and the rounding error of a long sum.
_PATIENTS_AT_ONCE = 4096
#: Most columns are rare levels of a category, and so mostly zeros. Under this share of other values, it is quicker to
#: skip the zeros than to multiply them.
_SPARSE = 0.1


class _Block(NamedTuple):
    """Some patients' rows, patient after patient."""

    #: The column of ones, and the other columns that are not sparse.
    dense: Array
    sparse: csr_array
    outcomes: Outcomes
    #: Where each patient's rows start, and where the last one's end.
    starts: Array

    def products(self, weights: Array, starts: Array) -> Array:
        """The sum of u u', where each u is the weighted sum of the rows from one of the `starts` to the next."""
        adding = csr_array((weights, np.arange(len(weights)), starts))
        dense, sparse = adding @ self.dense, adding @ self.sparse
        across = sparse.T @ dense
        return np.block([[dense.T @ dense, across.T], [across, (sparse.T @ sparse).toarray()]])


class NewtonSums:
    """Lays the rows out once, so that each round is quick. The arguments are as for `newton_statistics`."""

    def __init__(self, features: Array, target: Target, outcomes: Outcomes, patients: Array | None) -> None:
        features, labels = np.asarray(features), np.asarray(outcomes.labels, np.float64)
        self._target, outcomes = target, Outcomes(labels, outcomes.times)
        self._rows, self._by_patient = len(labels), patients is not None
        patient = np.arange(len(labels))
        if patients is not None:
            patient = pd.factorize(np.asarray(patients), use_na_sentinel=False)[0]
        order, starts = patient.argsort(kind="stable"), np.append(0, np.bincount(patient).cumsum())
        is_sparse = np.count_nonzero(features, axis=0) < _SPARSE * len(labels)
        #: The places of the coefficients, in the order of a block's columns.
        self._columns = np.append(False, is_sparse).argsort(kind="stable")
        self._blocks = []
        for first, last in pairwise([*range(0, len(starts) - 1, _PATIENTS_AT_ONCE), len(starts) - 1]):
            own = order[starts[first] : starts[last]]
            rows = features[own].astype(np.float32 if features.dtype == np.float32 else np.float64, copy=False)
            dense = np.insert(rows.compress(~is_sparse, axis=1), 0, 1, axis=1)
            sparse = csr_array(rows.compress(is_sparse, axis=1), dtype=np.float64)
            self._blocks.append(_Block(dense, sparse, outcomes.take(own), starts[first : last + 1] - starts[first]))

    def at(self, coefficients: Array, cautious: bool = False) -> Message:
        """With `patient_products` if the patients are known: the sum of u u', where u is one patient's gradient."""
        weights, size = np.asarray(coefficients, np.float64)[self._columns], len(self._columns)
        gradient, hessian, products, loss = np.zeros(size), np.zeros((size, size)), np.zeros((size, size)), 0.0
        target = self._target
        curvatures = target.cautious_curvatures if cautious else target.curvatures
        for block in self._blocks:
            width = block.dense.shape[1]
            scores = block.dense @ weights[:width] + block.sparse @ weights[width:]
            residuals = -target.slopes(scores, block.outcomes)
            gradient += np.append(residuals @ block.dense, block.sparse.T @ residuals)
            loss += float(target.losses(scores, block.outcomes).sum())
            hessian += block.products(np.sqrt(curvatures(scores, block.outcomes)), np.arange(len(scores) + 1))
            if self._by_patient:
                products += block.products(residuals, block.starts)
        back = self._columns.argsort()
        sums = {"gradient": gradient[back], "hessian": hessian[np.ix_(back, back)], "loss": loss}
        clustered = {"patient_products": products[np.ix_(back, back)]} if self._by_patient else {}
        return {"n_samples": self._rows, **sums, **clustered}
