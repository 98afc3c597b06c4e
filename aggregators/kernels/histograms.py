"""A clinic's rows in the boosted trees that grow at once: the node that each has reached, and the nodes' histograms.

A clinic may have only hundreds of rows, and then a call to numpy costs more than its arithmetic. So each step treats
all nodes of all trees together, by tables. A node's place in them is node * trees + tree, and their last entry
stands for all later places. Node 0 is the root, and node i's children are 2i + 1 and 2i + 2.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from aggregators.kernels.boosting import GRADIENT, HESSIAN, MAX_BINS, ROWS
from aggregators.kernels.devices import Array

#: Rows times trees times features. The temporary arrays of so many stay in the CPU's cache.
_BINS_AT_ONCE = 2**17


def _numbering(places: Sequence[int]) -> Array:
    """By place, its position among `places`, or -1."""
    numbers = np.full(max(places, default=0) + 2, -1)
    numbers[list(places)] = np.arange(len(places))
    return numbers


class Cuts:
    """One level's splits. `levels` lists for each tree: a node, its feature, and the bins that go left."""

    def __init__(self, levels: Sequence[Sequence[tuple[int, int, Sequence[int]]]]) -> None:
        trees = len(levels)
        cuts = [(tree, *cut) for tree, level in enumerate(levels) for cut in level]
        numbers = _numbering([node * trees + tree for tree, node, _, _ in cuts])
        #: A row of the table for each cut: by bin, how far a data row's place moves. The first is for no cut.
        self.moves = np.zeros((1 + len(cuts), MAX_BINS), np.int32)
        for moves, (_, node, _, left_bins) in zip(self.moves[1:], cuts, strict=True):
            moves[:] = (node + 2) * trees
            moves[list(left_bins)] = (node + 1) * trees
        #: By place: the feature that decides, and where its row of `moves` starts.
        self.features = np.array([0, *(feature for _, _, feature, _ in cuts)])[numbers + 1]
        self.starts = (numbers + 1) * MAX_BINS


class Cells:
    """The histograms that are wanted. `requests` has for each tree some nodes, and the features to sum over."""

    def __init__(self, requests: Sequence[tuple[Sequence[int], Sequence[int]]], bins: Array) -> None:
        trees = len(requests)
        asked = [(node * trees + tree, some) for tree, (nodes, some) in enumerate(requests) for node in nodes]
        #: For each cell that is wanted, the one that is summed for it.
        self.copies: Array | slice = slice(None)
        if len(asked) > 1 and all(place < trees for place, _ in asked):
            # All roots have the same rows and gradients, so a feature that several trees use is summed once.
            wanted = [feature for _, some in asked for feature in some]
            used = sorted(set(wanted))
            ends = bins[used].cumsum()[np.searchsorted(used, wanted)]
            self.copies = np.arange(bins[wanted].sum()) + np.repeat(ends - bins[wanted].cumsum(), bins[wanted])
            asked = [(asked[0][0], used)]
        self.numbers = _numbering([place for place, _ in asked])
        self.width = max(len(some) for _, some in asked)
        #: For each node, its features. One with fewer than others is padded with -1, whose sums fall beyond `count`.
        self.features = np.array([[*some, *[-1] * (self.width - len(some))] for _, some in asked])
        sizes = np.where(self.features < 0, 0, bins[self.features])
        self.count = int(sizes.sum())
        #: For each node and feature, the cell of bin 0.
        self.starts = np.where(self.features < 0, self.count, sizes.cumsum().reshape(sizes.shape) - sizes)
        #: The most cells that one row counts in.
        self.each_row = self.width * len({place % trees for place, _ in asked})


class RowsInTrees:
    """All rows start at every tree's root.

    Args:
        binned: The bins of all features, one row of the array for each row of the data.
        gradients, hessians: Each row's, as whole numbers in float64, whose sums are exact.
        trees: How many grow at once.

    >>> rows = RowsInTrees(np.uint8([[0], [1], [1]]), np.array([5.0, -2.0, -1.0]), np.ones(3), trees=1)
    >>> rows.histograms(Cells([([0], [0])], bins=np.array([2]))).tolist()
    [[5, 1, 1], [-3, 2, 2]]
    >>> rows.split(Cuts([[(0, 0, [1])]]))
    >>> rows.histograms(Cells([([1], [0])], bins=np.array([2]))).tolist()
    [[0, 0, 0], [-3, 2, 2]]
    """

    def __init__(self, binned: Array, gradients: Array, hessians: Array, trees: int) -> None:
        self._binned, self._gradients, self._hessians, self._trees = binned, gradients, hessians, trees
        #: For each row and tree, the place of the node that it has reached.
        self._places = np.tile(np.arange(trees, dtype=np.int32), (len(binned), 1))

    def _blocks(self, numbers_a_row: int, cells: int = 0) -> Iterator[slice]:
        """Each block's sums are written to all `cells`, so the many cells of deep trees call for longer blocks."""
        step = max(_BINS_AT_ONCE, 8 * cells) // numbers_a_row + 1
        return (slice(first, first + step) for first in range(0, len(self._binned), step))

    def split(self, cuts: Cuts) -> None:
        """Move the rows of the nodes that are cut to their children."""
        for rows in self._blocks(2 * self._trees):
            places, binned = self._places[rows].astype(np.intp), self._binned[rows]
            first = np.arange(0, binned.size, binned.shape[1])[:, None]
            bins = binned.take(first + cuts.features.take(places, mode="clip"))
            self._places[rows] += cuts.moves.take(cuts.starts.take(places, mode="clip") + bins)

    def add_leaves(self, leaves: Sequence[Mapping[int, float]], scores: Array) -> None:
        """Add each tree's value for each row to `scores`, tree after tree, as a saved model does."""
        values = np.zeros((max(map(max, leaves)) + 1) * self._trees)
        for tree, by_node in enumerate(leaves):
            values[[node * self._trees + tree for node in by_node]] = list(by_node.values())
            scores += values.take(self._places[:, tree])

    def histograms(self, cells: Cells) -> Array:
        """For each tree, node, feature and bin in turn: the summed gradients, Hessians and rows."""
        sums = np.zeros((3, cells.count + MAX_BINS))
        for rows in self._blocks(max(cells.each_row, self._trees), cells.count):
            number = cells.numbers.take(self._places[rows], mode="clip").ravel()
            wanted = np.flatnonzero(number >= 0)
            number, row = number.take(wanted), wanted // self._trees
            sources = cells.features.take(number, axis=0)
            sources += row[:, None] * self._binned.shape[1]
            found = cells.starts.take(number, axis=0)
            found += self._binned[rows].take(sources)
            for total, values in ((sums[GRADIENT], self._gradients), (sums[HESSIAN], self._hessians)):
                total += np.bincount(found.ravel(), values[rows].take(row).repeat(cells.width), len(total))
            sums[ROWS] += np.bincount(found.ravel(), minlength=sums.shape[1])
        return sums[:, : cells.count][:, cells.copies].T.astype(np.int64, order="C")
