"""Rules on the distances between clients. Each needs one pass for a Gram matrix, and one to combine."""

import threading
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

from aggregators.kernels.columns import Columns
from aggregators.kernels.devices import CPU, Array, to_host
from aggregators.kernels.mean import shares

#: Multiplications from which a second thread pays.
_WORTH_TWO_THREADS = 5e8
_blas = cache(ThreadpoolController)
_LIMITING_BLAS = threading.Lock()


def _products(columns: Columns, centre: int | None) -> Array:
    if columns.device is not CPU or columns.clients**2 * columns.width < _WORTH_TWO_THREADS:
        return _products_in_one_thread(columns, centre)
    # BLAS's own threads gain nothing on so flat a matrix; two of ours, each with half the columns, do.
    with _LIMITING_BLAS, _blas().limit(limits=1, user_api="blas"):
        front, back = columns.in_two_threads(lambda _, half: _products_in_one_thread(half, centre))
    total: Array = front + back
    return total


@np.errstate(all="ignore")  # bad values are caught afterwards
def _products_in_one_thread(columns: Columns, centre: int | None) -> Array:
    total = columns.device.put(np.zeros((columns.clients, columns.clients)))
    for _, block in columns.trusted().blocks("float64", min_width=min(8192, 2**19 // columns.clients)):
        centred = block if centre is None else block - block[centre]
        total += centred @ centred.T
    return to_host(total)


def squared_distances(gram: Array) -> Array:
    norms = np.diag(gram)
    distances: Array = np.maximum(norms[:, None] + norms - 2 * gram, 0)
    return distances


def gram_matrix(columns: Columns) -> Array:
    """All inner products, in float64, about an origin that keeps the majority's distances exact.

    The mean is no such origin: one distant client would move it, and drown the others' differences.
    """
    gram = _products(columns, None)
    columns.screen(float(np.trace(gram)))
    spread = np.median(squared_distances(gram), axis=1)
    medoid = int(spread.argmin())
    if spread[medoid] < 1e-8 * gram[medoid, medoid]:
        return _products(columns, medoid)
    return gram


def squared_norms(columns: Columns) -> Array:
    total = columns.device.put(np.zeros(columns.clients))
    for _, block in columns.blocks("float64"):
        total += columns.device.xp.linalg.vecdot(block, block)
    return to_host(total)


def krum_scores(gram: Array, f: int) -> Array:
    """Each client's summed squared distance to its n - f - 2 nearest others, and at least to the nearest.

    0, 1, 2, 4 and 100 with f = 1 score 5, 2, 5, 13 and 18820.
    """
    nearest = np.sort(squared_distances(gram), axis=1)[:, 1 : max(len(gram) - f - 1, 2)]
    scores: Array = nearest.sum(axis=1)
    return scores


def repeated_krum(gram: Array, f: int, count: int) -> Array:
    """The `count` clients that Krum picks one after another, each time among those that are left.

    >>> values = np.array([[7.0], [3], [1], [0], [100]])
    >>> repeated_krum(values @ values.T, 1, 3).tolist()
    [2, 3, 1]
    """
    # The last picks go by one neighbour, so the closest two tie. Rounding must not settle that, hence the
    # exact symmetry; nor must an id, which an attacker chooses. The score among all clients does.
    gram = (gram + gram.T) / 2
    among_all = krum_scores(gram, f)
    left, picked = list(range(len(gram))), []
    for _ in range(count):
        scores = krum_scores(gram[np.ix_(left, left)], f)
        picked.append(left.pop(np.lexsort((among_all[left], scores))[0]))
    return np.array(picked)


def weiszfeld(gram: Array, weights: Array, tolerance: float, max_iterations: int) -> tuple[Array, bool]:
    """The mixture of the clients that minimises sum_k w_k |z - x_k|, and whether it converged.

    The estimate is always a mixture, so each step needs only the Gram matrix.
    """
    norms = np.diag(gram)
    spread = np.sqrt(np.median(squared_distances(gram), axis=1))
    medoid = int(spread.argmin())
    # Distances below this are rounding noise of the Gram matrix.
    smoothing = max(3e-8 * np.sqrt(norms[medoid]), 1e-9 * spread[medoid], 1e-100)
    mixture = shares(weights / np.maximum(spread, max(spread[medoid], smoothing)))
    for _ in range(max_iterations):
        pull = gram @ mixture
        distances = np.sqrt(np.maximum(norms - 2 * pull + mixture @ pull, smoothing**2))
        previous, mixture = mixture, shares(weights / distances)
        change = mixture - previous
        moved = np.sqrt(max(change @ gram @ change, 0))
        if moved <= tolerance * max(distances.min(), 1e-3 * spread[medoid], smoothing):
            return mixture, True
    return mixture, False


def clipping_factors(norms: Array, max_norm: float | None) -> Array:
    """min(1, bound / norm), with the median norm as the default bound. 1, 2 and 8 give 1, 1 and 0.25."""
    bound = np.median(norms) if max_norm is None else max_norm
    factors: Array = np.divide(bound, norms, out=np.ones_like(norms), where=norms > bound)
    return factors
