"""FedOUI (Fernandez-Hernandez et al., arXiv 2605.11571): trust clients whose activations are typical."""

import numpy as np
from scipy.special import betainc

from aggregators.kernels.devices import Array

#: Keeps the least typical client's weight above zero.
SCORE_FLOOR = 1e-3


def oui(preactivations: Array) -> float:
    """How evenly a layer's units fire: 1 when each fires for half of the rows, 0 when each fires for all or none.

    >>> oui(np.array([[1.0, 1.0], [-1.0, 1.0]]))
    0.5
    """
    rows = len(preactivations)
    active = (preactivations.reshape(rows, -1) > 0).sum(axis=0)
    return float(np.mean(np.minimum(active, rows - active) / (rows // 2)))


def fit_beta(values: Array) -> tuple[float, float] | None:
    """A Beta distribution by the method of moments; None where none fits."""
    clipped = np.clip(values, 1e-3, 1 - 1e-3)
    mean, variance = float(clipped.mean()), float(clipped.var(ddof=1))
    if variance <= 1e-12 or (concentration := mean * (1 - mean) / variance - 1) <= 0:
        return None
    return mean * concentration, (1 - mean) * concentration


def typicality(values: Array, alpha: float, beta: float) -> Array:
    """2 min(F, 1 - F): 1 at the distribution's median, 0 far out in either tail."""
    below = betainc(alpha, beta, np.clip(values, 1e-4, 1 - 1e-4))
    scores: Array = 2 * np.minimum(below, 1 - below)
    return scores
