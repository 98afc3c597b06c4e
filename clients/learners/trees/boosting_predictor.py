"""A boosted model: its trees, as they are broadcast and saved, and how they score rows."""

from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from aggregators.errors import PayloadError
from aggregators.kernels.boosting import MAX_BINS
from aggregators.kernels.devices import Array
from aggregators.payloads.envelope import Bounded, Schema
from aggregators.payloads.fields import Count
from clients.learners.base import Predictor
from clients.tasks.cohort import Cohort
from clients.tasks.task import Task

_MAX_NODES = 2**11
Node = Annotated[Count, Field(lt=_MAX_NODES - 1)]


class Split(Schema):
    """Node i sends a row to node 2i + 1 if the feature's bin is in `left_bins`, else to 2i + 2."""

    node: Annotated[Count, Field(lt=_MAX_NODES // 2 - 1)]
    feature: Count
    left_bins: Annotated[list[Annotated[Count, Field(lt=MAX_BINS)]], Field(max_length=MAX_BINS)]


class Leaf(Schema):
    node: Node
    value: Bounded


class Level(Schema):
    """Splits and leaves. One exchange settles those of one level of a tree."""

    splits: Annotated[list[Split], Field(max_length=_MAX_NODES)]
    leaves: Annotated[list[Leaf], Field(max_length=_MAX_NODES)]

    def require_features(self, count: int) -> None:
        if any(split.feature >= count for split in self.splits):
            raise PayloadError(f"splits: a feature must be below {count}")

    def route(self, binned: Array, members: dict[int, Array]) -> None:
        """Move the rows of each split node to its children. `members` holds the row numbers of each node."""
        for split in self.splits:
            goes_left = np.zeros(MAX_BINS, bool)
            goes_left[split.left_bins] = True
            rows = members.pop(split.node)
            left = goes_left.take(binned[split.feature].take(rows))
            members[2 * split.node + 1], members[2 * split.node + 2] = (
                rows.compress(left),
                rows.compress(~left),
            )


class BoostedTree(Level):
    """The splits and leaves of all levels of one tree."""

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        # The nodes that are not split so far. Each split replaces one of them by its two children.
        ends = {0}
        for split in self.splits:
            if split.node not in ends:
                raise ValueError("splits: each must follow its parent's, once")
            ends ^= {split.node, 2 * split.node + 1, 2 * split.node + 2}
        if sorted(leaf.node for leaf in self.leaves) != sorted(ends):
            raise ValueError("leaves: every branch must end in exactly one")
        return self

    def add_to(self, scores: Array, members: dict[int, Array]) -> None:
        for leaf in self.leaves:
            scores[members[leaf.node]] += leaf.value


class Boosted(Predictor):
    kind = "boosted"
    base_score: Bounded
    trees: list[BoostedTree]

    def require_fit(self, task: Task) -> None:
        for tree in self.trees:
            tree.require_features(len(task.features))

    def binned_scores(self, binned: Array) -> Array:
        scores = np.full(binned.shape[1], self.base_score)
        for tree in self.trees:
            members = {0: np.arange(len(scores))}
            tree.route(binned, members)
            tree.add_to(scores, members)
        return scores

    def log_odds(self, cohort: Cohort) -> Array:
        return self.binned_scores(cohort.binned())
