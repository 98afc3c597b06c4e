"""Choosing the splits of a boosted tree from summed gradient statistics."""

from dataclasses import dataclass

import numpy as np

from aggregators.kernels.devices import Array

#: Gradients are summed as multiples of 1/SCALE: whole numbers add up the same on any partition.
SCALE = 2**24
#: The last axis of a histogram.
GRADIENT, HESSIAN, ROWS = range(3)
MIN_LEAF_ROWS = 20
MAX_BINS = 256
MAX_PARALLEL_TREES = 64
#: Pulls a rare category's gradient ratio towards 0 before the categories are ranked.
_CATEGORY_SMOOTHING = 10.0


def split_gain(g_left: Array, h_left: Array, g_right: Array, h_right: Array, penalty: float) -> Array:
    """How far a split lowers the loss: 1/2 [GL^2/(HL+l) + GR^2/(HR+l) - (GL+GR)^2/(HL+HR+l)], with the penalty l.

    >>> split_gain(g_left=-2, h_left=3, g_right=2, h_right=3, penalty=1)
    1.0
    """
    parent = (g_left + g_right) ** 2 / (h_left + h_right + penalty)
    gain: Array = 0.5 * (g_left**2 / (h_left + penalty) + g_right**2 / (h_right + penalty) - parent)
    return gain


def leaf_value(sums: Array, penalty: float) -> float:
    """What a leaf adds to the log-odds: -G/(H + l), but never more than 10 either way.

    >>> leaf_value(np.array([-2.0, 3.0, 50.0]), penalty=1)
    0.5
    """
    return float(np.clip(-sums[GRADIENT] / max(sums[HESSIAN] + penalty, 1e-6), -10, 10))


def is_possible(histograms: Array, bound: int = 1) -> bool:
    """Whether |g| <= bound and 0 <= h <= bound/4 for each row could give these sums. The log-loss has a bound of 1."""
    rows, hessian = histograms[..., ROWS] * float(SCALE * bound), histograms[..., HESSIAN]
    return bool(np.all((np.abs(histograms[..., GRADIENT]) <= rows) & (hessian >= 0) & (hessian <= rows / 4)))


def by_feature(histograms: Array, bins: Array) -> Array:
    """Histograms as they are sent, made ready for `best_split`.

    They come in fixed point, with all features' bins end to end: shape (nodes, all bins, 3). The result is in
    real units, and pads each feature with empty bins to the widest: shape (nodes, features, most bins, 3).
    """
    padded = np.zeros((len(histograms), len(bins), max(bins), 3))
    padded[:, np.arange(max(bins)) < bins[:, None]] = histograms / [SCALE, SCALE, 1]
    return padded


@dataclass(frozen=True)
class Split:
    feature: int
    left_bins: Array
    left: Array
    right: Array


def best_split(
    histogram: Array, categorical: Array, penalty: float, gamma: float, min_weight: float, min_rows: int
) -> Split | None:
    """The best cut of one node's (features, bins, 3) sums. Of equal gains, the lowest feature and bin win.

    Bin 0 of a numeric feature holds its missing values, which may go either way. Categories are cut
    in the order of their gradient ratio, and those with few rows go right.
    """
    features, width, _ = histogram.shape
    ratio = histogram[..., GRADIENT] / (histogram[..., HESSIAN] + _CATEGORY_SMOOTHING)
    # Each feature is tried in two orders of its bins, and each cut sends the first bins of an order to the left.
    # Categories go by rising and by falling ratio. Numbers keep their order, with the missing last and then first.
    ranked = np.where(histogram[:, None, :, ROWS] < min_rows, np.inf, np.stack([ratio, -ratio], axis=1))
    natural = np.stack([np.roll(np.arange(width), -1), np.arange(width)])
    order = np.where(categorical[:, None, None], np.argsort(ranked, axis=2, kind="stable"), natural)
    left = histogram[np.arange(features)[:, None, None], order].cumsum(axis=2)
    right = left[:, :, -1:] - left
    gain = split_gain(left[..., GRADIENT], left[..., HESSIAN], right[..., GRADIENT], right[..., HESSIAN], penalty)
    smaller = np.minimum(left, right)
    allowed = (smaller[..., ROWS] >= min_rows) & (smaller[..., HESSIAN] >= min_weight) & np.isfinite(gain)
    best = np.unravel_index(np.where(allowed, gain, -np.inf).argmax(), gain.shape)
    if not allowed[best] or gain[best] - gamma <= 1e-9:
        return None
    feature, direction, cut = best
    return Split(int(feature), np.sort(order[feature, direction, : cut + 1]), left[best], right[best])
