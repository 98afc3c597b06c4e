"""A clinic's rows in the boosted trees that grow at once: the node that each has reached, and the nodes' histograms.

A clinic may have only hundreds of rows, and then a call to numpy costs more than its arithmetic. So each step treats
all nodes of all trees together.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from aggregators.kernels.boosting import GRADIENT, HESSIAN, MAX_BINS, ROWS
from aggregators.kernels.devices import Array

#: Rows times trees times features. The temporary arrays of so many stay in the CPU's cache.
_BINS_AT_ONCE = 2**17

#: A node, its feature, and the bins that go left.
Cut = tuple[int, int, Sequence[int]]
#: The nodes whose histograms are wanted, and the features to sum over.
Request = tuple[Sequence[int], Sequence[int]]


class RowsInTrees:
    """All rows start at every tree's root, node 0. Node i's children are 2i + 1 and 2i + 2.

    Args:
        binned: The bins of all features, one row of the array for each row of the data.
        bins: How many bins each feature has.
        gradients, hessians: Each row's, as whole numbers in float64, whose sums are exact.
        trees: How many grow at once.

    >>> rows = RowsInTrees(np.uint8([[0], [1], [1]]), np.array([2]), np.array([5.0, -2.0, -1.0]), np.ones(3), trees=1)
    >>> rows.histograms([([0], [0])]).tolist()
    [[5, 1, 1], [-3, 2, 2]]
    >>> rows.split([[(0, 0, [1])]])
    >>> rows.histograms([([1], [0])]).tolist()
    [[0, 0, 0], [-3, 2, 2]]
    """

    def __init__(self, binned: Array, bins: Array, gradients: Array, hessians: Array, trees: int) -> None:
        self._binned, self._bins, self._gradients, self._hessians = binned, bins, gradients, hessians
        #: For each row and tree, node * trees + tree. That numbers all trees' nodes, so one table serves them all.
        self._places = np.tile(np.arange(trees, dtype=np.int32), (len(binned), 1))
        self._trees, self._nodes = trees, 1

    def _blocks(self, numbers_a_row: int, cells: int = 0) -> Iterator[slice]:
        """Each block's sums are written to all `cells`, so the many cells of deep trees call for longer blocks."""
        step = max(_BINS_AT_ONCE, 8 * cells) // numbers_a_row + 1
        return (slice(first, first + step) for first in range(0, len(self._binned), step))

    def split(self, cuts: Sequence[Sequence[Cut]]) -> None:
        """Move the rows of each tree's cut nodes to their children."""
        trees = self._trees
        flat = [(node * trees + tree, *rest) for tree, level in enumerate(cuts) for node, *rest in level]
        if not flat:
            return
        places, features, left_bins = zip(*flat, strict=True)
        # A cut's number picks its row of the tables. The last row is for the nodes that are not cut, and moves nothing.
        numbers = np.full(self._nodes * trees, len(flat))
        numbers[list(places)] = np.arange(len(flat))
        feature_of = np.array([*features, 0]).take(numbers)
        moves = np.zeros((len(flat) + 1, MAX_BINS), np.int32)
        moves[:-1] = (np.array(places)[:, None] // trees + 2) * trees
        moves.ravel()[[number * MAX_BINS + one for number, some in enumerate(left_bins) for one in some]] -= trees
        for rows in self._blocks(2 * trees):
            at, binned = self._places[rows].astype(np.intp), self._binned[rows]
            first = np.arange(0, binned.size, binned.shape[1])[:, None]
            self._places[rows] += moves.take((numbers * MAX_BINS).take(at) + binned.take(first + feature_of.take(at)))
        self._nodes = max(self._nodes, 2 * (max(places) // trees) + 3)

    def add_leaves(self, leaves: Sequence[Mapping[int, float]], scores: Array) -> None:
        """Add each tree's value for each row to `scores`, tree after tree, as a saved model does."""
        values = np.zeros(self._nodes * self._trees)
        for tree, by_node in enumerate(leaves):
            values[[node * self._trees + tree for node in by_node]] = list(by_node.values())
            scores += values.take(self._places[:, tree])

    def histograms(self, requests: Sequence[Request]) -> Array:
        """For each tree, requested node, feature and bin in turn: the summed gradients, Hessians and rows."""
        if self._nodes > 1 or len(requests) == 1:
            return self._summed(self._places, requests)
        # All roots have the same rows and gradients, so a feature that several trees use is summed once.
        features = [feature for nodes, some in requests if nodes for feature in some]
        used = sorted(set(features))
        shared = self._summed(self._places[:, :1], [([0], used)])
        bins, ends = self._bins[features], self._bins[used].cumsum()[np.searchsorted(used, features)]
        cells: Array = np.arange(bins.sum()) + np.repeat(ends - bins.cumsum(), bins)
        return shared[cells]

    def _summed(self, places: Array, requests: Sequence[Request]) -> Array:
        width = max(len(some) for _, some in requests)
        asked = [(node * self._trees + tree, some) for tree, (nodes, some) in enumerate(requests) for node in nodes]
        # A node with fewer features than others is padded with -1, whose sums fall beyond the last cell.
        features = np.array([[*some, *[-1] * (width - len(some))] for _, some in asked])
        bins = np.where(features < 0, 0, self._bins[features])
        cells = int(bins.sum())
        starts = np.where(features < 0, cells, bins.cumsum().reshape(bins.shape) - bins)
        numbers = np.full(self._nodes * self._trees, -1)
        numbers[[place for place, _ in asked]] = np.arange(len(asked))
        sums = np.zeros((3, cells + MAX_BINS))
        for rows in self._blocks(len(requests) * width, cells):
            number = numbers.take(places[rows]).ravel()
            wanted = np.flatnonzero(number >= 0)
            number, row = number.take(wanted), wanted // len(requests)
            sources = features.take(number, axis=0)
            sources += row[:, None] * len(self._bins)
            found = starts.take(number, axis=0)
            found += self._binned[rows].take(sources)
            for total, values in ((sums[GRADIENT], self._gradients), (sums[HESSIAN], self._hessians)):
                total += np.bincount(found.ravel(), values[rows].take(row).repeat(width), len(total))
            sums[ROWS] += np.bincount(found.ravel(), minlength=sums.shape[1])
        return sums[:, :cells].T.astype(np.int64, order="C")
