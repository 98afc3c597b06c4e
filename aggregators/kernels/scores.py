"""Calibration and evaluation from histograms of scores, by outcome."""

import numpy as np
from scipy.special import expit

from aggregators.kernels.devices import Array

BINS = 4096
#: Scores are on the scale of log-odds. Bins are finest near 0, and reach to +-27.
EDGES = np.sinh(np.linspace(-4, 4, BINS + 1))
CENTRES = (EDGES[1:] + EDGES[:-1]) / 2
MIN_SLOPE = 0.05


def histograms(scores: Array, labels: Array) -> tuple[Array, Array]:
    """The counts of positive and of negative rows in each bin."""
    bins = np.searchsorted(EDGES[1:-1], scores, side="right")
    return np.bincount(bins[labels == 1], minlength=BINS), np.bincount(bins[labels == 0], minlength=BINS)


def platt(positives: Array, negatives: Array, max_slope: float, min_slope: float = MIN_SLOPE) -> tuple[float, float]:
    """The slope and intercept of Platt scaling. The slope stays positive, so the ranking stays as it is."""
    from scipy.optimize import brentq  # slow to import, and rarely needed

    rows = positives + negatives
    # Platt's softened targets keep the fit finite, even with one class only.
    events = positives * (positives.sum() + 1) / (positives.sum() + 2) + negatives / (negatives.sum() + 2)

    def intercept(slope: float) -> float:
        reach = 30 * slope + 50
        return float(brentq(lambda b: rows @ expit(slope * CENTRES + b) - events.sum(), -reach, reach))

    def descent(slope: float) -> float:
        """How fast the loss falls as the slope grows, with the best intercept for each. It is 0 at the fit."""
        return float((events - rows * expit(slope * CENTRES + intercept(slope))) @ CENTRES)

    if descent(min_slope) <= 1e-9:
        slope = min_slope
    else:
        slope = max_slope if descent(max_slope) >= 0 else float(brentq(descent, min_slope, max_slope))
    return slope, intercept(slope)


def _from_the_top(counts: Array) -> Array:
    return counts[::-1].cumsum()[::-1]


def best_cut(positives: Array, negatives: Array) -> float:
    """The score from which flagging gives the highest F1."""
    caught = _from_the_top(positives)
    f1 = 2 * caught / np.maximum(caught + _from_the_top(negatives) + positives.sum(), 1e-12)
    # Cuts with equal F1 may differ in the last digits, by the order of a sum. Rounding makes them tie again,
    # and of those the highest cut wins, since it flags the fewest rows.
    return float(EDGES[BINS - 1 - f1.round(10)[::-1].argmax()])


def calibrate(
    positives: Array, negatives: Array, fit: bool = True, max_slope: float = 10.0, shift: bool = False
) -> tuple[float, float, float]:
    """The slope, the intercept and the threshold, under the options of the aggregator `calibration`."""
    slope, intercept = 1.0, 0.0
    if fit or shift:
        slope, intercept = platt(positives, negatives, max_slope) if fit else platt(positives, negatives, 1.0, 1.0)
    threshold = float(expit(slope * best_cut(positives, negatives) + intercept)) if positives.any() else 0.5
    return slope, intercept, threshold


def auroc(positives: Array, negatives: Array) -> float:
    """The chance that a positive row scores above a negative one. Rows that share a bin count as ties.

    >>> auroc(positives=np.array([0, 1, 1]), negatives=np.array([1, 1, 0]))
    0.875
    """
    return float(positives @ (negatives.cumsum() - negatives / 2) / (positives.sum() * negatives.sum()))


def auprc(positives: Array, negatives: Array) -> float:
    """Average precision. Within a bin, the outcomes are taken to be evenly mixed."""
    rows = positives + negatives
    caught = _from_the_top(positives) - np.maximum(positives - 1, 0) / 2
    flagged = _from_the_top(rows) - rows * np.maximum(positives - 1, 0) / (2 * np.maximum(positives, 1))
    return float(positives @ (caught / np.maximum(flagged, 1)) / positives.sum())
