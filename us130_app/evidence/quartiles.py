"""Quartiles from histograms that can be added up. Their bins follow from the task alone, never from any rows."""

from functools import lru_cache

import numpy as np

from aggregators.kernels.devices import Array
from clients.tasks.features import Number

_SHARES = np.array([0.25, 0.5, 0.75])
_TOLERABLE_RANK_ERROR = 0.1
#: A first quartile, a median and a third quartile; or None if they are hidden.
Quartiles = list[float] | None


@lru_cache(1024)
def grid(feature: Number, coarse: bool = False) -> Array:
    """The round values that stand for the bins: close together at the centre, and further apart away from it.

    A histogram with noise needs `coarse` ones, since each bin brings noise of its own.

    >>> ages = grid(Number("age", centre=55, unit=10), coarse=True)
    >>> ages[(ages > 30) & (ages < 50)].tolist()
    [35.0, 40.0, 44.0, 46.0, 48.0]
    """
    gap, reach, digits = (1 / 8, 3.5, np.array([1, 2, 5, 10])) if coarse else (1 / 256, 16, np.array([1, 10]))
    places = np.arange(-reach, reach + gap, gap)
    gaps = feature.unit * gap * np.cosh(places)
    tens = 10 ** np.floor(np.log10(gaps))
    steps = tens * digits[digits.searchsorted((gaps / tens).round(9))]
    points = np.round((feature.centre + feature.unit * np.sinh(places)) / steps) * steps
    points = np.unique([float(f"{point:.14g}") + 0.0 for point in points.tolist()])
    low, high = feature.limits or (0 if feature.log else -np.inf, np.inf)
    # The first and the last bin take all that lies beyond, so one is kept outside each limit.
    return points[max(points.searchsorted(low, "right") - 2, 0) : points.searchsorted(high) + 2]


def bins_of(values: Array, points: Array) -> Array:
    return np.searchsorted((points[1:] + points[:-1]) / 2, values)


def quartiles(counts: Array, points: Array) -> Quartiles:
    """As pandas gives them for values that lie on the points. None if one lies beyond the points.

    >>> quartiles(np.array([0, 1, 1, 2, 0]), np.array([0, 10, 20, 30, 40]))
    [17.5, 25.0, 30.0]
    """
    ranks = _SHARES * (counts.sum() - 1)
    below, above = (counts.cumsum().searchsorted(rank, "right") for rank in (np.floor(ranks), np.ceil(ranks)))
    if below.min() == 0 or above.max() >= len(points) - 1:
        return None
    return [float(f"{value:.14g}") for value in points[below] + ranks % 1 * (points[above] - points[below])]


def rank_error(bins: int, total: float, deviation: float) -> float:
    """The standard error of the share of patients below a noisy median. That of a quartile is a little smaller."""
    return float(deviation * np.sqrt(bins) / 2 / max(total, 1e-9))


def noisy_quartiles(counts: Array, points: Array, total: float, deviation: float) -> Quartiles:
    """`deviation` is of the noise in each count, and `total` is a better estimate than their sum.

    None if the noise would drown them, or one lies beyond the points.
    """
    if rank_error(len(counts), total, deviation) > _TOLERABLE_RANK_ERROR:
        return None
    cumulative = (counts + (total - counts.sum()) / len(counts)).cumsum()
    bins = (cumulative < total * _SHARES[:, None]).sum(axis=1)
    return None if bins.min() == 0 or bins.max() >= len(points) - 1 else points[bins].tolist()
