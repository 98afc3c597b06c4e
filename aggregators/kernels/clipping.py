"""Centered clipping (Karimireddy et al. 2021). It needs one pass for a Gram matrix, and one to combine."""

import numpy as np

from aggregators.kernels.columns import Columns
from aggregators.kernels.devices import Array, DeviceArray
from aggregators.kernels.geometry import clipping_factors
from aggregators.kernels.mean import weighted_sum


def centered_weights(gram: Array, weights: Array, radius: float | None, iterations: int) -> tuple[Array, Array]:
    """Repeat v += sum_k w_k (d_k - v) min(1, radius / |d_k - v|), from the centre that `gram` is about.

    The estimate v is always that centre plus sum_k c_k (d_k - centre), so each step needs only the Gram
    matrix. Returns c, and the last step's clip factors. Without a radius, each step clips at the median distance.

    >>> offsets = np.array([[1.0], [100.0]])
    >>> centered_weights(offsets @ offsets.T, np.array([0.5, 0.5]), 3, 1)[0].tolist()
    [0.5, 0.015]
    """
    mixture, factors = np.zeros(len(gram)), np.ones(len(gram))
    for _ in range(iterations):
        pull = gram @ mixture
        distances = np.sqrt(np.maximum(np.diag(gram) - 2 * pull + mixture @ pull, 0))
        factors = clipping_factors(distances, radius)
        mixture = max(1 - float(weights @ factors), 0) * mixture + weights * factors
    return mixture, factors


def moved_centre(columns: Columns, centre: Array, mixture: Array) -> DeviceArray:
    """The result, centre + sum_k c_k (d_k - centre), where `mixture` is the c of `centered_weights`."""
    values = weighted_sum(columns, mixture)
    values += float(1 - mixture.sum()) * columns.device.put(centre, columns.dtype)
    return values
