"""FedCRF's clustering step (Guo et al., arXiv 2604.17681), and the distances that we derive from it."""

import numpy as np

from aggregators.kernels.devices import Array

MIN_PATIENTS = 20
MAX_PROTOTYPES = 16
MIN_REPORTS = 3


def nearest(points: Array, centres: Array) -> tuple[Array, Array]:
    """Each point's closest centre, and its squared distance to it."""
    partial = np.vecdot(centres, centres) - 2 * points @ centres.T
    return partial.argmin(axis=1), np.maximum(partial.min(axis=1) + np.vecdot(points, points), 0)


def kmeans(points: Array, weights: Array, clusters: int, seed: int, iterations: int = 50) -> Array:
    """Weighted Lloyd iterations from a seeded k-means++ start; fewer centres if the points coincide."""
    random = np.random.default_rng(seed)
    centres, chances = points[:0], weights.astype(np.float64)
    while len(centres) < min(clusters, len(points)) and chances.sum() > 1e-9:
        centres = np.vstack([centres, points[random.choice(len(points), p=chances / chances.sum())]])
        chances = weights * nearest(points, centres)[1].astype(np.float64)
    for _ in range(iterations if len(centres) else 0):
        members = (nearest(points, centres)[0] == np.arange(len(centres))[:, None]) * weights
        members = members[members.any(axis=1)]
        previous, centres = (
            centres,
            (members / members.sum(axis=1, keepdims=True)).astype(points.dtype) @ points,
        )
        if np.array_equal(previous, centres):
            break
    return centres


def prototype_weights(clinic: Array, count: Array, mean: Array) -> Array:
    """Each prototype's weight in K-means: its count, unless it could take over the centres.

    The arguments have one row for each prototype.

    K-means gives far and heavy points centres of their own. So a clinic counts for at most ten times the median
    clinic's rows. And a prototype gets no weight if it lies over 100 times as far from the middle as the median
    clinic's farthest one.
    """
    own_rows = [clinic == name for name in np.unique(clinic)]
    weights = count.astype(np.float64)
    if len(own_rows) < MIN_REPORTS:
        return weights
    middle = np.median([mean[rows].mean(axis=0) for rows in own_rows], axis=0)
    distance = np.linalg.norm(mean - middle, axis=1)
    reach = np.median([distance[rows].max() for rows in own_rows])
    most = 10 * np.median([count[rows].sum() for rows in own_rows])
    for rows in own_rows:
        weights[rows] *= min(most / count[rows].sum(), 1)
    return np.where(distance <= 100 * reach, weights, 0)


def _typical_variance(variance: Array, count: Array) -> float:
    """The mean of the cells' variances, weighted by their counts.

    A liar picks its own count, and could pull that mean anywhere. So it is clipped to the variances' middle half.
    """
    ordered, trim = np.sort(variance), max((len(variance) - 1) // 4, 1)
    return max(float(np.clip(np.average(variance, weights=count), ordered[trim], ordered[-1 - trim])), 1e-12)


def distances(
    clinic: Array, cluster: Array, count: Array, mean: Array, rate: Array, variance: Array, clinics: int
) -> tuple[Array, Array, Array]:
    """Each clinic's feature distance and outcome distance, and whether it has a usable cell.

    A cell is one clinic's patients in one cluster, and the arrays have one row for each cell. Sampling noise
    alone would give a cell a distance of 1/count, so that much is taken off.
    """
    feature, outcome, usable = np.zeros((3, len(count)))
    for label in np.unique(cluster):
        cells = cluster == label
        if cells.sum() < MIN_REPORTS:
            continue
        typical_rate = np.clip(np.median(rate[cells]), 0.02, 0.98)
        spread = _typical_variance(variance[cells], count[cells])
        offset = mean[cells] - np.median(mean[cells], axis=0)
        feature[cells] = np.vecdot(offset, offset) / spread - 1 / count[cells]
        outcome[cells] = (rate[cells] - typical_rate) ** 2 / (typical_rate * (1 - typical_rate)) - 1 / count[cells]
        usable[cells] = count[cells]
    rows = np.bincount(clinic, usable, clinics)
    feature, outcome = (
        np.maximum(np.bincount(clinic, usable * excess, clinics) / np.maximum(rows, 1), 0)
        for excess in (feature, outcome)
    )
    return feature, outcome, rows > 0
