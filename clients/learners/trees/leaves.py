"""Which leaf of a tree each row reaches."""

import numpy as np

from aggregators.kernels.devices import Array
from aggregators.payloads.trees import LEAF
from clients.learners.trees.ranks import Ranks

#: Sets cost more with each node, and walking only with each level. So a tree with more nodes than this is walked.
_MAX_NODES_FOR_SETS = 4096


class Leaves:
    """Rows that are made ready once, to be sent down many trees.

    >>> stump = {"left": [1, -1, -1], "right": [2, -1, -1], "feature": [0, -2, -2], "threshold": [0.5, -2, -2]}
    >>> stump = {name: np.array(values) for name, values in (stump | {"probability": [0.3, 0.1, 0.6]}).items()}
    >>> Leaves(np.array([[0], [1], [0]], np.float32)).probabilities(stump).tolist()
    [0.1, 0.6, 0.1]
    """

    def __init__(self, features: Array) -> None:
        self.features = features
        ranks = Ranks.of(features)
        self.sets = _Sets(ranks) if ranks else None

    def probabilities(self, tree: dict[str, Array]) -> Array:
        """The probability in the leaf that each row reaches."""
        if self.sets and len(tree["left"]) <= _MAX_NODES_FOR_SETS:
            return self.sets.probabilities(tree)
        return _walked(tree, self.features)


def _walked(tree: dict[str, Array], features: Array) -> Array:
    """All rows step down the tree together.

    A leaf is made its own child, so a row that has arrived stays there, and it is enough to take the finished
    rows out after every fourth step.
    """
    leaf = tree["left"] == LEAF
    own = np.arange(len(leaf))
    children = np.stack([np.where(leaf, own, tree["left"]), np.where(leaf, own, tree["right"])], axis=1).ravel()
    column, threshold = np.where(leaf, 0, tree["feature"]).astype(np.intp), tree["threshold"]
    flat, result = features.ravel(), np.empty(len(features))
    rows, nodes = np.arange(len(features)), np.zeros(len(features), np.intp)
    while len(rows):
        starts = rows * features.shape[1]
        for _ in range(4):
            nodes = children.take(2 * nodes + (flat.take(starts + column.take(nodes)) > threshold.take(nodes)))
        result[rows] = tree["probability"].take(nodes)
        going = np.flatnonzero(~leaf.take(nodes))
        rows, nodes = rows.take(going), nodes.take(going)
    return result


class _Sets:
    """A node's rows as a set, with one bit a row. A split is then an AND, which moves eight rows a byte."""

    def __init__(self, features: Ranks) -> None:
        self.rows = features.ranks.shape[1]
        # numpy orders complex numbers by their real part first. So one search finds a value within its column.
        self.cells = features.columns + 1j * features.values
        self.everyone = np.packbits(np.ones((1, self.rows), bool), axis=1)
        #: Column by column: for each of its values the rows that have at least that value, and then no rows.
        self.at_least = np.concatenate(
            [
                np.packbits(ranks >= np.arange(count + 1, dtype=np.uint16)[:, None], axis=1)
                for ranks, count in zip(features.ranks, np.diff(features.starts), strict=True)
            ]
        )

    def probabilities(self, tree: dict[str, Array]) -> Array:
        # Rows go right from the first value above the threshold. Each earlier column has one more set than cells.
        column = tree["feature"]
        goes_right = self.cells.searchsorted(column + 1j * tree["threshold"], side="right") + column
        is_leaf = tree["left"] == LEAF
        nodes, sets, leaves, leaf_sets = np.zeros(1, np.intp), self.everyone, [], []
        while len(nodes):
            arrived = is_leaf[nodes]
            leaves.append(nodes[arrived])
            leaf_sets.append(sets[arrived])
            nodes, sets = nodes[~arrived], sets[~arrived]
            right = sets & self.at_least[goes_right[nodes]]
            nodes = np.concatenate([tree["left"][nodes], tree["right"][nodes]])
            sets = np.concatenate([sets ^ right, right])
        found: Array = tree["probability"][np.concatenate(leaves)].take(self._places(np.concatenate(leaf_sets)))
        return found

    def _places(self, sets: Array) -> Array:
        """For each row, the place of the one set that holds it, worked out a binary digit at a time."""
        places, digit = np.zeros(self.rows, np.uint16), 1
        while len(sets) > 1:
            odd, sets = sets[1::2], sets[::2]
            places += np.unpackbits(np.bitwise_or.reduce(odd), count=self.rows) * np.uint16(digit)
            sets[: len(odd)] |= odd
            digit *= 2
        return places
