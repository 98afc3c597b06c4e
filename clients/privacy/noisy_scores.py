"""Calibration and AUROC from coarse histograms with noise. Each holds the negatives' bins, then the positives'."""

import numpy as np
from scipy.special import expit

from aggregators.kernels import scores
from aggregators.kernels.devices import Array

CALIBRATION_BOUND, EVALUATION_BOUND = 3.0, 1.0
_MAX_SLOPE = 3.0
_EVALUATION_BINS = 12
#: An AUROC that the noise alone moves by more than about this is not worth publishing.
_MAX_AUROC_ERROR = 0.03


def cells(values: Array, labels: Array, edges: Array) -> Array:
    """Each row's place in a histogram. The outermost bins take all that lies beyond them."""
    return np.asarray(np.searchsorted(edges[1:-1], values, side="right") + (len(edges) - 1) * (labels == 1))


def calibration_edges(first_guess: float, patients: float, deviation: float) -> Array:
    """Every bin gets the same noise, so few patients need wide bins. A first guess of 0 means an unknown rate."""
    width = 0.25 if patients > 200 * deviation else 0.5 if patients > 50 * deviation else 1.0
    reach = 4 if first_guess else 6
    return np.arange(first_guess - reach, first_guess + reach + width / 2, width)


def denoised(histogram: Array, deviation: float) -> Array:
    """Negatives and positives, without the bins that may hold nothing but noise."""
    counts = histogram.reshape(2, -1)
    return np.asarray(np.maximum(counts, 0) * (counts.sum(axis=0) > 3 * np.sqrt(2) * deviation))


def fit_calibration(counts: Array, edges: Array) -> dict[str, float]:
    """Platt scaling and the threshold of best F1. Clipping shifts the scores a long way, so they need both."""
    if not counts.any():
        return {"slope": 1.0, "intercept": 0.0, "threshold": 0.5}
    negatives, positives = (np.diff(np.interp(scores.EDGES, edges, np.append(0, row.cumsum()))) for row in counts)
    slope, intercept = scores.platt(positives, negatives, _MAX_SLOPE)
    threshold = expit(slope * scores.best_cut(positives, negatives) + intercept) if positives.any() else 0.5
    return {"slope": slope, "intercept": intercept, "threshold": float(threshold)}


def evaluation_edges(counts: Array, edges: Array) -> Array:
    """Bins of about equal size, going by calibration's histogram."""
    below = np.append(0, counts.sum(axis=0).cumsum())
    return np.asarray(np.interp(np.linspace(0, below[-1], _EVALUATION_BINS + 1), below, edges))


def noisy_auroc(histogram: Array, deviation: float) -> float | None:
    """None if the noise drowns it. A bin's noise moves it by about 0.3 times that noise over the outcome's count."""
    negatives, positives = histogram.reshape(2, -1)
    if min(negatives.sum(), positives.sum()) * _MAX_AUROC_ERROR <= max(0.3 * deviation * np.sqrt(len(positives)), 1):
        return None
    return round(float(np.clip(scores.auroc(positives, negatives), 0, 1)), 3)
