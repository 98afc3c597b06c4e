"""Rules on the distances between clients. Each needs one pass for a Gram matrix, and one to combine."""

import numpy as np

from aggregators.kernels.columns import Columns
from aggregators.kernels.compiled import passes
from aggregators.kernels.devices import Array, to_host
from aggregators.kernels.mean import shares

#: Every stretch of the columns gives a matrix of its own, and all are kept until they are added up.
_MAX_PARTIAL_BYTES = 4 << 20
#: numpy hands `x @ x.T` to a special BLAS routine, which is slow for so few rows. So up to this many clients, the
#: first row is multiplied apart, and numpy takes its general routine for the rest.
_FEW_CLIENTS = 10


def gram_about(columns: Columns, centre: Array | None) -> Array:
    """All inner products of the updates less `centre`, in float64. None stands for the origin."""
    if passes.covers(columns, passes.MAX_GRAM):
        products, scratch = passes.gram_about, 2 << 20
    else:
        products, scratch = _products, columns.block_bytes("float64", _block_width(columns))
    partial = columns.in_threads(
        lambda span, stretch: products(stretch, None if centre is None else centre[span]),
        scratch,
        most=max(_MAX_PARTIAL_BYTES // (8 * columns.clients**2), 2),
    )
    # The matrix is symmetric, so the stretches need only give its lower triangle.
    lower = np.tril(sum(partial[1:], partial[0]))
    whole: Array = lower + np.tril(lower, -1).T
    return whole


def _block_width(columns: Columns) -> int:
    return min(8192, 2**19 // columns.clients)


def _products(columns: Columns, centre: Array | None) -> Array:
    device = columns.device
    total = device.put(np.zeros((columns.clients, columns.clients)))
    for span, block in columns.blocks("float64", _block_width(columns)):
        if centre is not None:
            block -= device.put(centre[span], "float64")
        if device.is_host and len(block) <= _FEW_CLIENTS:
            total[1:] += block[1:] @ block.T
            total[0, 0] += block[0] @ block[0]
        else:
            total += block @ block.T
    return to_host(total)


def squared_distances(gram: Array) -> Array:
    norms = np.diag(gram)
    distances: Array = np.maximum(norms[:, None] + norms - 2 * gram, 0)
    return distances


def gram_matrix(columns: Columns) -> Array:
    """The inner products of all pairs of updates, in float64, from which their distances follow.

    If the updates are much longer than their differences, rounding drowns the distances. The products are then
    taken again with the most central client as the origin. The mean would not do: one distant client moves it.
    """
    gram = gram_about(columns.trusted(), None)
    columns.screen(float(np.trace(gram)))
    spread = np.median(squared_distances(gram), axis=1)
    medoid = int(spread.argmin())
    if spread[medoid] < 1e-8 * gram[medoid, medoid]:
        return gram_about(columns.trusted(), columns.of_clients(np.array([medoid])).matrix()[0])
    return gram


def squared_norms(columns: Columns) -> Array:
    """The squared length of each update, in float64."""
    norms = passes.squared_norms if passes.covers(columns) else _squared_norms
    partial = columns.in_threads(lambda _, stretch: norms(stretch), columns.block_bytes("float64"))
    return sum(partial[1:], partial[0])


def _squared_norms(columns: Columns) -> Array:
    total = columns.device.put(np.zeros(columns.clients))
    for _, block in columns.blocks("float64"):
        total += columns.device.xp.linalg.vecdot(block, block)
    return to_host(total)


def krum_scores(gram: Array, f: int) -> Array:
    """Each client's summed squared distance to its n - f - 2 nearest others, and at least to the nearest.

    >>> updates = np.array([[0], [1], [2], [4], [100]])
    >>> krum_scores(updates @ updates.T, f=1).tolist()
    [5, 2, 5, 13, 18820]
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
    # In the last picks a score is the distance to one neighbour, so the closest two clients tie. Neither rounding
    # nor an id, which an attacker chooses, may break that tie. So the matrix is made exactly symmetric, and
    # the tie goes to the lower score among all clients.
    gram = (gram + gram.T) / 2
    among_all = krum_scores(gram, f)
    left, picked = list(range(len(gram))), []
    for _ in range(count):
        scores = krum_scores(gram[np.ix_(left, left)], f)
        picked.append(left.pop(np.lexsort((among_all[left], scores))[0]))
    return np.array(picked)


def weiszfeld(gram: Array, weights: Array, tolerance: float, max_iterations: int) -> tuple[Array, bool]:
    """The geometric median z, which minimises sum_k w_k |z - x_k|, and whether the search converged.

    Every estimate is a weighted mean of the updates x_k. So each step needs only their Gram matrix, and z is
    returned as the weights of that mean.
    """
    norms = np.diag(gram)
    spread = np.sqrt(np.median(squared_distances(gram), axis=1))
    medoid = int(spread.argmin())
    # Each step divides by the distances, and very small ones are only rounding noise. So none counts as below this.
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
    """What scales each update to a length of at most `max_norm`, or of the median norm if that is None.

    >>> clipping_factors(np.array([1.0, 2.0, 8.0]), None).tolist()
    [1.0, 1.0, 0.25]
    """
    bound = np.median(norms) if max_norm is None else max_norm
    factors: Array = np.divide(bound, norms, out=np.ones_like(norms), where=norms > bound)
    return factors
