"""The boosted trees that the coordinator is growing, and how summed histograms add a level to them."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from aggregators.kernels import boosting
from aggregators.kernels.boosting import ROWS
from aggregators.kernels.devices import Array
from aggregators.payloads.fields import Count, NonNegative, Options, PositiveCount, Real

Share = Annotated[Real, Field(gt=0, le=1)]
#: Trees that grow at once all correct the same errors, so together they overshoot if their shrinkage adds up to more.
MAX_STAGE_SHRINKAGE = 1.25


class BoostingOptions(Options):
    exchanges: Annotated[Count, Field(ge=2)] = Field(500, description="to fit the model into, set-up included")
    parallel_trees: Annotated[PositiveCount, Field(le=boosting.MAX_PARALLEL_TREES)] = Field(
        1, description="trees that grow at once; the model `boosting` usually asks for 8"
    )
    n_trees: PositiveCount | None = Field(None, description="stop early after so many trees")
    max_depth: Annotated[PositiveCount, Field(le=10)] = Field(4, description="levels of a tree")
    learning_rate: Share | None = Field(None, description="shrinkage; from the rows and exchanges if unset")
    penalty: NonNegative = Field(100.0, alias="lambda", description="the L2 penalty on leaf values")
    gamma: NonNegative = Field(0.0, description="the cost of a split")
    min_child_weight: NonNegative = Field(1.0, description="the least summed Hessian in a leaf")
    min_leaf_rows: Annotated[Count, Field(ge=boosting.MIN_LEAF_ROWS)] = Field(
        20, description="the fewest rows in a leaf"
    )
    colsample: Share = Field(0.4, description="the share of features that each tree may use")
    min_bin_rows: Count = Field(0, description="clients hold back bins with fewer rows")
    gradient_bound: Annotated[PositiveCount, Field(le=1024)] = Field(
        1, description="the most that a row's gradient may be, and 4 times its Hessian; 1 suits the log-loss"
    )
    seed: Count = Field(0, description="of the column sampling")

    def features_a_tree(self, features: int) -> int:
        return max(round(self.colsample * features), 1)

    def width(self, features: int) -> int:
        """How many trees grow at once. Two with the same features would be the same tree, so each has its own set."""
        chosen = self.features_a_tree(features)
        if chosen < features and self.parallel_trees <= features:  # there are enough sets, and counting them is slow
            return self.parallel_trees
        return min(self.parallel_trees, math.comb(features, chosen))

    def shrinkage(self, rows: float, width: int) -> float:
        """`learning_rate`, or else a default.

        The trees' summed shrinkage should grow slowly with the rows, so each of fewer trees takes a longer step.
        """
        trees = min(self.n_trees or np.inf, width * (self.exchanges - 1) / self.max_depth)
        longest = min(0.5, MAX_STAGE_SHRINKAGE / min(width, self.n_trees or width))
        return self.learning_rate or float(min(longest, 12 * (rows / 80_000) ** 0.3 / trees))


@dataclass(frozen=True)
class GrowingTree:
    """Node i's children are 2i + 1 and 2i + 2."""

    features: Array
    #: The nodes of this level, each with the value it takes if it is not split. A finished tree has none.
    open: dict[int, float]
    #: The nodes whose histograms the clients send. The others are a parent's less a sibling's.
    asked: list[int]
    #: For each pair of open siblings, their parent's place in the last level.
    parent_places: list[int] = field(default_factory=list)

    @property
    def subtracts(self) -> bool:
        return len(self.asked) < len(self.open)


@dataclass(frozen=True)
class Growth:
    """A run's state. The trees of a stage grow side by side from the same gradients, and end together."""

    bins: Array
    categorical: Array
    shrinkage: float = 0.0
    #: By client, the rows that it had when it first took part.
    rows: dict[str, float] = field(default_factory=dict)
    #: By client, the rows with the outcome that it had in the set-up.
    positives: dict[str, int] = field(default_factory=dict)
    #: If the model must start again without a dropped client: the others' rows with the outcome, and all their rows.
    restart: tuple[int, int] | None = None
    #: The trees of the earlier stages.
    finished: int = 0
    stage: tuple[GrowingTree, ...] = ()
    #: The last level's histograms. A client may drop out between levels, so they are kept by client, and not summed.
    parents: dict[str, dict[int, Array]] = field(default_factory=dict)
    #: Whether the parents' histograms are totals that hold a departed client's rows, so no tree can grow further.
    interrupted: bool = False

    @property
    def growing(self) -> dict[int, GrowingTree]:
        """The unfinished trees, by their places in the stage."""
        return {place: tree for place, tree in enumerate(self.stage) if tree.open}

    @property
    def subtracts(self) -> bool:
        return any(tree.subtracts for tree in self.stage)

    @cached_property
    def bins_a_node(self) -> list[int]:
        """For each unfinished tree, the bins of its features."""
        return [int(self.bins[tree.features].sum()) for tree in self.growing.values()]

    @property
    def cells(self) -> list[int]:
        """For each unfinished tree, the bins that a client sends: those of its features, for each node asked for."""
        return [len(tree.asked) * bins for tree, bins in zip(self.growing.values(), self.bins_a_node, strict=True)]

    @cached_property
    def starts(self) -> Array:
        """Where in a level each open node's features begin: shape (nodes, features)."""
        bins = self.bins[[tree.features for tree in self.growing.values() for _ in tree.open]]
        first: Array = bins.cumsum().reshape(bins.shape) - bins
        return first

    def at_next_stage(self, options: BoostingOptions) -> "Growth":
        features, finished = len(self.bins), self.finished + len(self.stage)
        width = options.width(features)
        if options.n_trees:
            width = min(width, options.n_trees - finished)
        random = np.random.default_rng([options.seed, finished])
        sets: dict[bytes, Array] = {}
        while len(sets) < width:
            chosen = np.sort(random.permutation(features)[: options.features_a_tree(features)])
            sets[chosen.tobytes()] = chosen
        roots = tuple(GrowingTree(chosen, {0: 0.0}, [0]) for chosen in sets.values())
        return replace(self, finished=finished, stage=roots, parents={}, interrupted=False)

    def level_of(self, client: str, histograms: Array) -> Array:
        """One client's histograms of all open nodes of all unfinished trees, end to end: shape (cells, 3)."""
        sent = histograms.reshape(-1, 3)
        if not self.subtracts:
            return sent.copy()
        nodes, start = [], 0
        for (place, tree), bins in zip(self.growing.items(), self.bins_a_node, strict=True):
            for node, parent in zip(tree.asked, tree.parent_places, strict=True):
                own, start = sent[start : start + bins], start + bins
                sibling = self.parents[client][place][parent] - own
                nodes += [own, sibling] if node % 2 else [sibling, own]  # the left one has the odd number
        return np.concatenate(nodes)

    def by_tree(self, level: Array) -> dict[int, Array]:
        """For each unfinished tree, its part of a level: shape (nodes, bins, 3)."""
        parts, start = {}, 0
        for (place, tree), bins in zip(self.growing.items(), self.bins_a_node, strict=True):
            end = start + len(tree.open) * bins
            parts[place], start = level[start:end].reshape(-1, bins, 3), end
        return parts

    def levels_of(self, client: str, histograms: Array) -> dict[int, Array]:
        return self.by_tree(self.level_of(client, histograms))

    def grown(
        self, tree: GrowingTree, level: Array, options: BoostingOptions, out_of_exchanges: bool
    ) -> tuple[GrowingTree, dict[str, Any]]:
        """Split each open node or make it a leaf. Returns the tree after that, and its new `splits` and `leaves`."""
        bins = self.bins[tree.features]
        histograms = boosting.by_feature(level, bins)
        splits, leaves, children, asked, parent_places = [], {}, {}, [], []
        for place, (node, value) in enumerate(tree.open.items()):
            split = boosting.best_split(
                histograms[place],
                self.categorical[tree.features],
                options.penalty,
                options.gamma,
                options.min_child_weight,
                options.min_leaf_rows,
            )
            if split is None or self.interrupted:
                sums = max(histograms[place].sum(axis=1), key=lambda sums: sums[ROWS])
                unsplit_root = node == 0 and sums[ROWS] >= options.min_leaf_rows
                leaves[node] = boosting.leaf_value(sums, options.penalty) if unsplit_root else value
                continue
            left_bins = split.left_bins[split.left_bins < bins[split.feature]]
            splits.append({"node": node, "feature": tree.features[split.feature], "left_bins": left_bins})
            left, right = 2 * node + 1, 2 * node + 2
            children[left] = boosting.leaf_value(split.left, options.penalty)
            children[right] = boosting.leaf_value(split.right, options.penalty)
            parent_places.append(place)
            # Subtraction needs whole histograms, so it is off while clients hold bins back.
            smaller = left if split.left[ROWS] <= split.right[ROWS] else right
            asked += [smaller] if options.min_bin_rows <= 1 else [left, right]
        depth = (min(tree.open) + 1).bit_length()
        if depth >= options.max_depth or out_of_exchanges:
            leaves, children, asked, parent_places = leaves | children, {}, [], []
        shrunk = [{"node": node, "value": self.shrinkage * value} for node, value in leaves.items()]
        return GrowingTree(tree.features, children, asked, parent_places), {"splits": splits, "leaves": shrunk}
