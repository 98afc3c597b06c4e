"""Gradient-boosted trees, grown level by level from the clinics' histograms."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, StrictBool, model_validator
from scipy.special import expit

from aggregators.errors import PayloadError
from aggregators.kernels.boosting import MAX_BINS, ROWS, SCALE
from aggregators.kernels.devices import Array
from aggregators.payloads.envelope import Bounded, Schema
from aggregators.payloads.fields import Count
from aggregators.pipeline.contract import Contract
from clients.errors import InputError
from clients.learners.base import Job, Learner, Predictor
from clients.messages import Message, Reply, checked
from clients.tables.cohort import Cohort
from clients.tables.task import Task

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


class _Request(Schema):
    """The histograms that the coordinator wants next."""

    nodes: list[Node]
    features: list[Count]


class _Reply(Level):
    base_score: Bounded | None = None
    tree_done: StrictBool
    request: _Request


class _Privacy(Schema):
    min_bin_rows: Count = 0


class HistogramClient:
    """The client of `boosting_histogram`, for any binned features: one row of `binned` a feature."""

    def __init__(self, binned: Array, labels: Array, bins: Array, categorical: Array) -> None:
        self.binned, self.labels, self.bins, self.categorical = binned, labels, bins, categorical
        self.request: _Request | None = None
        self.base_score = 0.0
        self.trees: list[BoostedTree] = []

    def _start_tree(self) -> None:
        """Each row's gradient and Hessian, as whole multiples of 1/SCALE, which add up alike on any partition."""
        probabilities = expit(self.scores)
        self.gradients = np.rint((probabilities - self.labels) * SCALE)
        self.hessians = np.rint(probabilities * (1 - probabilities) * SCALE)
        self.members = {0: np.arange(len(self.labels))}
        self.splits: list[Split] = []
        self.leaves: list[Leaf] = []

    def _histogram(self, rows: Array, features: list[int]) -> Array:
        """For each bin of the `features`, end to end: the sum of the gradients, of the Hessians, and the rows."""
        sums = (self.gradients.take(rows), self.hessians.take(rows), None)
        parts = []
        for feature in features:
            bins = self.binned[feature].take(rows).astype(np.intp)
            parts.append([np.bincount(bins, weights, self.bins[feature]) for weights in sums])
        return np.concatenate(parts, axis=1).T.astype(np.int64)

    def payload(self, min_bin_rows: int = 0) -> dict[str, Any]:
        """First the set-up, and then the requested histograms. A bin under `min_bin_rows` rows is sent as empty."""
        if self.request is None:
            kinds = self.categorical.astype(int).tolist()
            return {"bins": self.bins.tolist(), "categorical": kinds, "positives": int(self.labels.sum())}
        histograms = np.stack(
            [self._histogram(self.members[node], self.request.features) for node in self.request.nodes]
        )
        histograms[histograms[..., ROWS] < min_bin_rows] = 0
        return {"histograms": histograms}

    def receive(self, raw: dict[str, Any]) -> None:
        """Grow the tree by the reply's level. Once the tree is done, add it to the scores and start the next."""
        reply = checked(_Reply, raw)
        reply.require_features(len(self.bins))
        if self.request is None:
            if reply.base_score is None:
                raise PayloadError("base_score: is missing")
            self.base_score, self.scores = reply.base_score, np.full(len(self.labels), reply.base_score)
            self._start_tree()
        if len({split.node for split in reply.splits} & self.members.keys()) < len(reply.splits):
            raise PayloadError("splits: must be of open nodes, once each")
        reply.route(self.binned, self.members)
        self.splits += reply.splits
        self.leaves += reply.leaves
        if reply.tree_done:
            self.trees.append(checked(BoostedTree, {"splits": self.splits, "leaves": self.leaves}))
            self.trees[-1].add_to(self.scores, self.members)
            self._start_tree()
        nodes_are_open = self.members.keys() >= set(reply.request.nodes)
        if not nodes_are_open or max(reply.request.features, default=0) >= len(self.bins):
            raise PayloadError("request: must name open nodes and known features")
        self.request = reply.request

    def model(self) -> Boosted:
        return Boosted.model_construct(base_score=self.base_score, trees=list(self.trees))


class BoostingLearner(Learner):
    """Gradient-boosted trees that equal the pooled ones."""

    name = "boosting"
    unpacks_replies = True
    default_aggregator = "boosting_histogram"
    families, extras = ("histograms",), ("bins",)
    #: The model equals the pooled one, and Platt scaling would change that. So only the threshold is chosen.
    calibration = {"fit": False}
    #: The handshake, the set-up and calibration take one exchange each, so the default run has 500.
    default_rounds, min_rounds = 497, 20

    def __init__(self, cohort: Cohort, job: Job) -> None:
        super().__init__(cohort, job)
        self.client = HistogramClient(cohort.binned(), cohort.labels, cohort.task.bins, cohort.task.categorical)
        self.min_bin_rows = job.contract.options.get("min_bin_rows", 0)

    @classmethod
    def wishes(cls, contract: Contract, rounds: int, seed: int, template: Any, task: Task) -> dict[str, Any]:
        return {"exchanges": rounds + 1, "seed": seed}

    @classmethod
    def check_options(cls, options: Mapping[str, Any], rounds: int) -> None:
        if options.get("exchanges", rounds + 1) != rounds + 1:
            raise InputError("option exchanges: must be the number of rounds plus one; set only one of the two")

    def payload(self) -> Message:
        return self.client.payload(self.min_bin_rows)

    def receive(self, reply: Reply) -> None:
        self.client.receive(reply)
        # The coordinator may have pinned a stricter value. Its first reply says so, before any histogram is sent.
        self.min_bin_rows = max(self.min_bin_rows, checked(_Privacy, reply.options).min_bin_rows)

    def predictor(self) -> Boosted:
        return self.client.model()

    def training_scores(self) -> Array:
        return self.client.scores
