"""Extremely randomized trees, grown from tallies of cells.

The method is that of scikit-learn's `ExtraTreesClassifier` with the entropy criterion. At each node, scikit-learn
reads every row of every column that it tries. But a design matrix is mostly zeros, and most splits send only a few
rows one way. So we tally only the cells that are above their column's lowest value, and only for the smaller child:
its sibling's tallies are the parent's less its own.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import xlogy

from aggregators.kernels.devices import Array
from aggregators.payloads.trees import LEAF
from clients.learners.trees.ranks import Ranks

#: A *tally* holds three counts in one whole number, so that one sum adds up all three: the distinct rows, how often
#: they were drawn, and how often those with the outcome were drawn. Each count has this many bits.
_BITS = 16
MAX_DRAWS = 2**_BITS - 1
_NO_FEATURE = -2


def _counts(tallies: Array) -> tuple[Array, Array, Array]:
    """Rows, draws and events."""
    return tallies & MAX_DRAWS, (tallies >> _BITS) & MAX_DRAWS, tallies >> 2 * _BITS


@dataclass(frozen=True)
class Grown:
    tree: dict[str, Array]
    #: The rows that the tree has seen.
    bag: Array
    smallest_leaf: int


class ExtraTrees:
    """Grows trees on one clinic's rows, a whole level of a tree at a time.

    Args:
        features: The rows.
        labels: 0 or 1 for each.
        min_leaf_rows: The fewest distinct rows in a leaf.
        max_depth: The most splits between the root and a leaf.
        share: The part of the columns that each node tries.

    >>> ranks = Ranks.of(np.array([[0], [0], [1], [1]], np.float32))
    >>> grower = ExtraTrees(ranks, np.array([0, 1, 1, 1]), min_leaf_rows=1, max_depth=3, share=1)
    >>> grower.grow(np.array([0, 1, 1, 1, 2]), np.random.default_rng(0)).tree["probability"].tolist()
    [0.8, 0.75, 1.0]
    """

    def __init__(self, features: Ranks, labels: Array, min_leaf_rows: int, max_depth: int, share: float) -> None:
        self.features, self.labels = features, labels.astype(np.int64)
        self.min_leaf_rows, self.max_depth = min_leaf_rows, max_depth
        self.tried = max(int(share * len(features.ranks)), 1)
        self.columns = features.columns
        self.last_cells = features.starts[1:][self.columns] - 1
        self.positions = self._positions()
        self.row_starts, self.row_cells = self._cells_by_row()
        self.x_log_x = xlogy(whole := np.arange(MAX_DRAWS + 1), whole)

    def _positions(self) -> Array:
        """All cells on one rising line, where a column's cells are spaced as their values are."""
        values = self.features.values
        lowest, highest = values[self.features.starts[self.columns]], values[self.last_cells]
        positions: Array = 2 * self.columns + (values - lowest) / np.where(highest > lowest, highest - lowest, 1)
        return positions

    def _cells_by_row(self) -> tuple[Array, Array]:
        """The cells of each row that are above their column's lowest, in one list; and where each row's begin."""
        ranks = self.features.ranks.T.copy()
        rows, columns = np.nonzero(ranks)
        cells = self.features.starts[columns] + ranks[rows, columns]
        return np.append(0, np.bincount(rows, minlength=len(ranks)).cumsum()), cells.astype(np.int16)

    def _above(self, rows: Array, tallies: Array, nodes: Array, count: int) -> Array:
        """For each of `count` nodes and each cell, the tally of the node's rows that are above the cell's value."""
        starts, width = self.row_starts.take(rows), len(self.columns)
        lengths = self.row_starts.take(rows + 1) - starts
        entries = np.repeat(starts - lengths.cumsum() + lengths, lengths)
        entries += np.arange(len(entries))
        places = np.repeat(nodes * width, lengths)
        places += self.row_cells.take(entries)
        # A tally has 48 bits, so bincount's float64 holds it exactly.
        at = np.bincount(places, np.repeat(tallies.astype(float), lengths), count * width)
        up_to = at.astype(np.int64).reshape(count, width).cumsum(axis=1)
        above: Array = up_to.take(self.last_cells, axis=1) - up_to
        return above

    def _purity(self, tallies: Array) -> Array:
        """Minus the entropy, times the draws."""
        _, draws, events = _counts(tallies)
        purity: Array = self.x_log_x.take(events) + self.x_log_x.take(draws - events) - self.x_log_x.take(draws)
        return purity

    def _best_cuts(self, totals: Array, above: Array, random: np.random.Generator) -> Array:
        """For each node, the cell above which rows go right; -1 if none of the cuts that it tries is allowed."""
        firsts = self.features.starts[:-1]
        # A node's lowest value in a column has all its rows at or above it, and its highest has none above it.
        lowest = firsts + np.add.reduceat(above == totals[:, None], firsts, axis=1, dtype=np.int16)
        highest = firsts + np.add.reduceat(above > 0, firsts, axis=1, dtype=np.int16)
        varies, order = lowest < highest, random.random(lowest.shape)
        # A node tries its columns in a random order. If all of its share are constant, it goes on to one that varies.
        last = np.partition(order, self.tried - 1, axis=1)[:, self.tried - 1]
        last = np.maximum(last, np.where(varies, order, 1).min(axis=1))
        nodes, columns = np.nonzero(varies & (order <= last[:, None]))
        cuts, highest = lowest[nodes, columns], highest[nodes, columns]

        choice = np.flatnonzero(highest - cuts > 1)
        low, high = cuts[choice], highest[choice]
        drawn = random.uniform(self.positions[low], self.positions[high])
        cuts[choice] = (self.positions.searchsorted(drawn, side="right") - 1).clip(low, high - 1)

        right = above[nodes, cuts]
        left = totals[nodes] - right
        allowed = np.minimum(left & MAX_DRAWS, right & MAX_DRAWS) >= self.min_leaf_rows
        gains = np.full(order.shape, -np.inf)
        gains[nodes, columns] = np.where(allowed, self._purity(left) + self._purity(right), -np.inf)
        by_column = np.full(order.shape, -1)
        by_column[nodes, columns] = np.where(allowed, cuts, -1)
        # Of equal gains, the column that was tried first wins.
        best = np.where(gains == gains.max(axis=1, keepdims=True), order, 1).argmin(axis=1)
        found: Array = by_column[np.arange(len(totals)), best]
        return found

    def _may_split(self, totals: Array) -> Array:
        rows, draws, events = _counts(totals)
        may: Array = (rows >= 2 * self.min_leaf_rows) & (events > 0) & (events < draws)
        return may

    def grow(self, draws: Array, random: np.random.Generator) -> Grown:
        """One tree on the rows `draws`, of which there are at most `MAX_DRAWS`. A row may be drawn several times."""
        bag, times = np.unique(draws, return_counts=True)
        rows, tallies = bag, 1 + (times << _BITS) + (times * self.labels[bag] << 2 * _BITS)
        # Nodes are numbered within their level, and the children of the i-th split are 2i and 2i + 1.
        nodes, totals = np.zeros(len(rows), np.intp), tallies.sum(keepdims=True)
        above, ranks = self._above(rows, tallies, nodes, 1), self.features.ranks
        all_totals, all_cuts = [], []
        for depth in range(self.max_depth + 1):
            cuts = np.full(len(totals), -1)
            if depth < self.max_depth and (may := self._may_split(totals)).any():
                cuts[may] = self._best_cuts(totals[may], above[may], random)
            all_totals.append(totals)
            all_cuts.append(cuts)
            if not (splits := cuts >= 0).any():
                break
            going = np.flatnonzero(splits.take(nodes))
            rows, tallies, parents = (
                rows.take(going),
                tallies.take(going),
                (splits.cumsum() - 1).take(nodes.take(going)),
            )
            cuts, totals, above = cuts[splits], totals[splits], above[splits]
            columns, each = self.columns[cuts], np.arange(len(cuts))
            cut_ranks = (cuts - self.features.starts[columns]).astype(np.uint8)
            goes_right = ranks.take((columns * ranks.shape[1]).take(parents) + rows) > cut_ranks.take(parents)
            nodes, right = 2 * parents + goes_right, above[each, cuts]
            right_is_smaller = 2 * (right & MAX_DRAWS) < (totals & MAX_DRAWS)
            totals = np.column_stack([totals - right, right]).ravel()

            few = np.flatnonzero(goes_right == right_is_smaller.take(parents))
            smaller = self._above(rows.take(few), tallies.take(few), parents.take(few), len(cuts))
            children = np.empty((len(totals), above.shape[1]), np.int64)
            children[2 * each + right_is_smaller], children[2 * each + ~right_is_smaller] = smaller, above - smaller
            above = children
        totals = np.concatenate(all_totals)
        tree = self._tree(totals, np.concatenate(all_cuts), random)
        return Grown(tree, bag.astype(np.int32), int((totals & MAX_DRAWS).min()))

    def _tree(self, totals: Array, cuts: Array, random: np.random.Generator) -> dict[str, Array]:
        """The arrays of a `Tree`, from all nodes in the order of their levels."""
        splits, (_, draws, events) = cuts >= 0, _counts(totals)
        left = 2 * splits.cumsum() - 1
        # A threshold is drawn evenly from the node's range. So, given its cut, it is even between two adjacent values.
        low, high = self.features.values[cuts[splits]], self.features.values[cuts[splits] + 1]
        thresholds = np.full(len(cuts), float(_NO_FEATURE))
        thresholds[splits] = np.minimum(random.uniform(low, high), np.nextafter(high, low))
        return {
            "left": np.where(splits, left, LEAF).astype(np.int32),
            "right": np.where(splits, left + 1, LEAF).astype(np.int32),
            "feature": np.where(splits, self.columns[cuts], _NO_FEATURE).astype(np.int32),
            "threshold": thresholds,
            "probability": events / draws,
        }
