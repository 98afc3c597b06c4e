"""Sums in which no patient counts for more than a bound, however many rows the patient has."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from aggregators.kernels.devices import Array

_PAIRS_AT_ONCE = 4096


@dataclass(frozen=True)
class Clipped:
    """A flat float64 total. Adding or removing one patient moves it by at most `bound`, in Euclidean norm."""

    total: Array
    bound: float


class Patients:
    """Which rows are one patient's.

    >>> patients = Patients(np.array([7, 7, 8]))
    >>> patients.clipped_sum(np.array([[3.0], [3.0], [1.0]]), bound=3).total
    array([4.])
    """

    def __init__(self, ids: Array) -> None:
        distinct, self.of_row, self.rows = np.unique(ids, return_inverse=True, return_counts=True)
        self.count = len(distinct)

    def __len__(self) -> int:
        return self.count

    def sums(self, vectors: Any) -> Any:
        """A sparse row for each patient, from a dense or sparse one for each of the cohort's rows."""
        rows = len(self.of_row)
        adding = sparse.csr_array((np.ones(rows), (self.of_row, np.arange(rows))), (self.count, rows))
        return adding @ sparse.csr_array(vectors, dtype=np.float64)

    def clipped_sum(self, vectors: Any, bound: float) -> Clipped:
        """Adds up each patient's rows of `vectors`, shortens that sum to `bound`, and adds up the patients."""
        sums = self.sums(vectors)
        factors = shortening(sums.multiply(sums).sum(axis=1), bound)
        counted = np.flatnonzero(factors)
        return Clipped(factors[counted] @ sums[counted], bound)

    def histogram(self, bins: Array, size: int, bound: float) -> Clipped:
        """How many rows fall in each of `size` bins."""
        rows = len(bins)
        return self.clipped_sum(sparse.csr_array((np.ones(rows), (np.arange(rows), bins)), (rows, size)), bound)

    @cached_property
    def places(self) -> Array:
        """For each row, how many earlier rows its patient has."""
        order, places = np.argsort(self.of_row, kind="stable"), np.zeros(len(self.of_row), int)
        places[order] = np.arange(len(order)) - np.repeat(self.rows.cumsum() - self.rows, self.rows)
        return places

    @cached_property
    def _pairs(self) -> tuple[Array, Array]:
        """Each row with itself, and then with each earlier row of its patient."""
        order = np.argsort(self.of_row, kind="stable")
        earlier = self.places[order]
        later = np.repeat(np.arange(len(order)), earlier)
        back = np.arange(len(later)) - np.repeat(earlier.cumsum() - earlier, earlier) + 1
        itself = np.arange(len(order))
        return np.append(itself, order[later]), np.append(itself, order[later - back])

    def products(self, vectors: Any, centre: Array | None = None) -> Array:
        """The inner products of the pairs of one patient's rows, for `row_factors`. `centre` is subtracted first."""

        def rows(places: Array) -> Array:
            dense = vectors[places].toarray() if sparse.issparse(vectors) else vectors[places]
            return np.asarray(dense if centre is None else dense - centre)

        first, second = self._pairs
        if vectors.ndim == 1:
            return np.asarray(vectors[first] * vectors[second])
        parts = [slice(start, start + _PAIRS_AT_ONCE) for start in range(0, len(first), _PAIRS_AT_ONCE)]
        return np.concatenate([np.zeros(0), *(np.einsum("ij,ij->i", rows(first[p]), rows(second[p])) for p in parts)])

    def row_factors(self, layers: Iterable[tuple[Array, Array]], bound: float) -> Array:
        """For each row, the factor that shortens its patient's summed gradient to `bound`.

        A layer's gradient is the sum over rows of an outer product, error times input. Its squared norm is the sum
        over pairs of rows of the errors' product times the inputs', so no patient's gradient is ever written out.

        Args:
            layers: For each layer, the `products` of its errors and those of its inputs.
            bound: The longest that a patient's gradient may be.
        """
        terms = np.sum([errors * inputs for errors, inputs in layers], axis=0)
        rows = len(self.of_row)
        terms[rows:] *= 2
        # The terms may nearly cancel. This margin is far above their rounding error, so no norm comes out too small.
        terms[:rows] *= 1 + 1e-9
        squares = np.bincount(self.of_row[self._pairs[0]], terms, self.count)
        return np.asarray(shortening(squares, bound)[self.of_row])


def shortening(squared_norms: Array, bound: float) -> Array:
    """The factors that shorten vectors to `bound`. A vector that is not finite gets 0."""
    return np.where(np.isfinite(squared_norms), bound / np.sqrt(np.fmax(squared_norms, bound**2)), 0.0)
