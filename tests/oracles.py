"""Rules written straight from their papers, on a whole float64 matrix with one row a client."""

import numpy as np
from scipy import optimize, stats
from scipy.spatial.distance import cdist


def krum_scores(rows, f):
    return np.sort(cdist(rows, rows, "sqeuclidean"))[:, 1:][:, : max(len(rows) - f - 2, 1)].sum(axis=1)


def bulyan(rows, f=1):
    left, picked = rows[krum_scores(rows, f).argsort()], []  # so that a tie goes to the best score among all
    while len(picked) < len(rows) - 2 * f:
        best = krum_scores(left, f).argmin()
        picked.append(left[best])
        left = np.delete(left, best, axis=0)
    picked = np.sort(picked, axis=0)
    nearest = np.abs(picked - np.median(picked, axis=0)).argsort(axis=0, kind="stable")[: len(rows) - 4 * f]
    return np.take_along_axis(picked, nearest, axis=0).mean(axis=0)


def centered_clipping(rows, centre=0, radius=None, iterations=3, sizes=None):
    for _ in range(iterations):
        norms = np.linalg.norm(rows - centre, axis=1, keepdims=True)
        factors = np.minimum(1, (radius or np.median(norms)) / norms)
        centre = centre + np.average((rows - centre) * factors, axis=0, weights=sizes)
    return centre


def nearest_neighbour_mixing(rows, f):
    return np.array([rows[np.sort(nearest[: len(rows) - f])].mean(axis=0) for nearest in cdist(rows, rows).argsort()])


def qfedavg(rows, sizes, losses, q, lipschitz):
    """In the paper's terms: each client's estimate of the gradient, and of the curvature."""
    gradients = -lipschitz * rows
    curvatures = q * losses ** (q - 1) * (gradients**2).sum(axis=1) + lipschitz * losses**q
    return -(sizes * losses**q) @ gradients / (sizes @ curvatures)


def krum_order(rows, f):
    return krum_scores(rows, f).argsort()


def geometric_median(rows, weights=1.0):
    def objective(point):
        distances = np.linalg.norm(rows - point, axis=1)
        return np.sum(weights * distances), (weights / distances) @ (point - rows)

    return optimize.minimize(
        objective, rows.mean(axis=0), jac=True, method="L-BFGS-B", options={"ftol": 0, "gtol": 1e-10}
    ).x


def clipped(rows, bound=None):
    norms = np.linalg.norm(rows, axis=1, keepdims=True)
    return (rows * np.minimum(1, (bound or np.median(norms)) / norms)).mean(axis=0)


ORACLES = {
    "mean": lambda rows, sizes: np.average(rows, axis=0, weights=sizes),
    "median": lambda rows, sizes: np.median(rows, axis=0),
    "trimmed_mean": lambda rows, sizes: stats.trim_mean(rows, 1.001 / len(rows)),
    "krum": lambda rows, sizes: rows[krum_order(rows, 1)[0]],
    "multi_krum": lambda rows, sizes: rows[krum_order(rows, 1)[:-1]].mean(axis=0),
    "geometric_median": lambda rows, sizes: geometric_median(rows),
    "clipped_mean": lambda rows, sizes: clipped(rows),
    "bulyan": lambda rows, sizes: bulyan(rows),
    "centered_clipping": lambda rows, sizes: centered_clipping(rows),
}
