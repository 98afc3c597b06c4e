"""Gradient-boosted trees, grown level by level from the clinics' histograms."""

import json
import math
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Annotated, Any

import numpy as np
from pydantic import Field, StrictBool
from scipy.special import expit

from aggregators.errors import PayloadError
from aggregators.kernels.boosting import MAX_PARALLEL_TREES, ROWS, SCALE
from aggregators.kernels.devices import Array
from aggregators.kernels.histograms import RowsInTrees
from aggregators.kernels.threads import fork_safe_lock
from aggregators.payloads.envelope import Bounded, Schema
from aggregators.payloads.fields import Count
from aggregators.payloads.replies import plain
from aggregators.pipeline.contract import Contract
from clients.errors import InputError
from clients.learners.base import Job, Learner
from clients.learners.trees.boosting_predictor import Boosted, BoostedTree, Leaf, Level, Node, Split
from clients.messages import Message, Reply, checked
from clients.tasks.cohort import Cohort
from clients.tasks.task import Task

#: The levels of a whole model: 112 trees of depth 4. A run grows as many trees at once as it takes to fit them in.
_LEVELS = 448
_USUAL_WIDTH = 8
_FEWEST_FEATURES = 3
#: With the handshake, the set-up and calibration, these make 500 exchanges.
_ROUNDS_FOR_ONE_TREE = 497
#: Whoever sets one of these has planned the trees and their steps, and that plan takes them one at a time.
_OWN_SCHEDULE = ("rounds", "exchanges", "n_trees", "learning_rate")
#: numpy lets go of Python's lock in nearly every call. On so few rows, handing that to another simulated clinic takes
#: longer than the call. So such clinics take turns.
_FEW_ROWS, _TURN = 3000, fork_safe_lock()


class _Request(Schema):
    """The histograms that the coordinator wants next for one tree."""

    nodes: list[Node]
    features: list[Count]


class _Progress(Schema):
    base_score: Bounded | None = None
    tree_done: StrictBool


class _OneTreeReply(_Progress, Level):
    request: _Request


class _Reply(_Progress):
    """For each tree of the stage, its new level. The requests are the next stage's if this one is done."""

    levels: Annotated[list[Level], Field(max_length=MAX_PARALLEL_TREES)]
    requests: Annotated[list[_Request], Field(max_length=MAX_PARALLEL_TREES)]


_REPLY_FIELDS = sorted({*_Reply.model_fields, *_OneTreeReply.model_fields})


class _Privacy(Schema):
    min_bin_rows: Count = 0


@lru_cache(4)
def _parsed(text: str) -> _Reply:
    """All clinics of a simulation get the same reply. So it is checked once, and they share its splits and leaves."""
    raw = json.loads(text)
    if "requests" in raw:
        return checked(_Reply, raw)
    reply = checked(_OneTreeReply, raw)
    return _Reply.model_construct(
        base_score=reply.base_score, tree_done=reply.tree_done, levels=[reply], requests=[reply.request]
    )


@dataclass
class _GrowingTree:
    #: The nodes that are not split.
    ends: set[int] = field(default_factory=lambda: {0})
    splits: list[Split] = field(default_factory=list)
    leaves: list[Leaf] = field(default_factory=list)

    def grow(self, level: Level, features: int) -> None:
        level.require_features(features)
        nodes = {split.node for split in level.splits}
        if len(nodes & self.ends) < len(level.splits):
            raise PayloadError("splits: must be of open nodes, once each")
        self.ends = self.ends - nodes | {2 * node + side for node in nodes for side in (1, 2)}
        self.splits += level.splits
        self.leaves += level.leaves

    def can_answer(self, request: _Request, features: int) -> bool:
        nodes, asked = set(request.nodes), set(request.features)
        once_each = len(nodes) == len(request.nodes) and len(asked) == len(request.features)
        return once_each and nodes <= self.ends and max(asked, default=0) < features


class HistogramClient:
    """The client of `boosting_histogram`, for any binned features: one row of `binned` a feature."""

    def __init__(self, binned: Array, labels: Array, bins: Array, categorical: Array) -> None:
        self.labels, self.bins, self.categorical = labels, bins, categorical
        self._binned = np.ascontiguousarray(binned.T)
        self.requests: list[_Request] | None = None
        self.stage: list[_GrowingTree] = []
        self.base_score = 0.0
        self.trees: list[BoostedTree] = []
        #: Whether the coordinator speaks the protocol of one tree at a time.
        self._one_tree = True

    def _start_stage(self, width: int) -> None:
        """Each row's gradient and Hessian, as whole multiples of 1/SCALE, which add up alike on any partition."""
        probabilities = expit(self.scores)
        gradients = np.rint((probabilities - self.labels) * SCALE)
        hessians = np.rint(probabilities * (1 - probabilities) * SCALE)
        self.stage = [_GrowingTree() for _ in range(width)]
        self._rows = RowsInTrees(self._binned, self.bins, gradients, hessians, width)

    def payload(self, min_bin_rows: int = 0) -> dict[str, Any]:
        """First the set-up, and then the requested histograms. A bin under `min_bin_rows` rows is sent as empty."""
        if self.requests is None:
            kinds = self.categorical.astype(int).tolist()
            return {"bins": self.bins.tolist(), "categorical": kinds, "positives": int(self.labels.sum())}
        if not any(request.nodes for request in self.requests):
            raise PayloadError("request: asks for no histograms, although the model is not done")
        histograms = self._rows.histograms([(request.nodes, request.features) for request in self.requests])
        if min_bin_rows > 1:
            histograms[histograms[:, ROWS] < min_bin_rows] = 0
        return {"histograms": histograms.reshape(len(self.requests[0].nodes), -1, 3) if self._one_tree else histograms}

    def receive(self, raw: dict[str, Any]) -> None:
        """Grow each tree by its level in the reply. Once all are done, add them to the scores and start the next."""
        if raw.get("restart") is True:  # screening has dropped a clinic that had a part in the base score
            self.requests, self.stage, self.trees = None, [], []
        self._one_tree = "requests" not in raw
        reply = _parsed(json.dumps({name: raw[name] for name in _REPLY_FIELDS if name in raw}, default=plain))
        levels = [] if self._one_tree and not self.stage else reply.levels
        if self.requests is None:
            if reply.base_score is None:
                raise PayloadError("base_score: is missing")
            self.base_score, self.scores = reply.base_score, np.full(len(self.labels), reply.base_score)
        if len(levels) != len(self.stage):
            raise PayloadError(f"levels: must have one entry for each of the {len(self.stage)} growing trees")
        if self.stage:
            self._grow(levels, reply.tree_done)
        if reply.tree_done or not self.stage:
            self._start_stage(len(reply.requests))
        if len(reply.requests) != len(self.stage) or not all(
            tree.can_answer(request, len(self.bins)) and (request.features or not request.nodes)
            for tree, request in zip(self.stage, reply.requests, strict=True)
        ):
            raise PayloadError("request: must name open nodes and known features, once each, for every growing tree")
        self.requests = reply.requests

    def _grow(self, levels: list[Level], done: bool) -> None:
        for tree, level in zip(self.stage, levels, strict=True):
            tree.grow(level, len(self.bins))
        self._rows.split([[(one.node, one.feature, one.left_bins) for one in level.splits] for level in levels])
        if done:
            whole = [checked(BoostedTree, {"splits": tree.splits, "leaves": tree.leaves}) for tree in self.stage]
            self._rows.add_leaves([{leaf.node: leaf.value for leaf in tree.leaves} for tree in whole], self.scores)
            self.trees += whole

    def model(self) -> Boosted:
        return Boosted.model_construct(base_score=self.base_score, trees=list(self.trees))


def _width(contract: Contract) -> int:
    """A team's own aggregator of histograms may know nothing of several trees."""
    return int(contract.options.get("parallel_trees", 1))


class BoostingLearner(Learner):
    """Gradient-boosted trees that equal the pooled ones."""

    name = "boosting"
    unpacks_replies = True
    default_aggregator = "boosting_histogram"
    families, extras = ("histograms",), ("bins",)
    #: The model equals the pooled one, and Platt scaling would change that. So only the threshold is chosen.
    calibration = {"fit": False}
    #: The tool's default of 24 exchanges leaves a secure run 17 rounds. That must be allowed, and 16 make whole trees.
    default_rounds, min_rounds = _LEVELS // _USUAL_WIDTH, 16

    def __init__(self, cohort: Cohort, job: Job) -> None:
        super().__init__(cohort, job)
        self.client = HistogramClient(cohort.binned(), cohort.labels, cohort.task.bins, cohort.task.categorical)
        options = job.contract.options
        self.min_bin_rows = options.get("min_bin_rows", 0)
        if options.get("parallel_trees") == 1 and not options.get("n_trees") and job.rounds < _LEVELS / 2:
            self.notes.append(
                f"boosting grew one tree at a time, so {job.rounds} rounds made a small model; "
                f"with the option parallel_trees={_USUAL_WIDTH}, they make up to {_USUAL_WIDTH} times the trees"
            )

    @classmethod
    def implied_options(cls, contract: Contract, chosen: Collection[str], rounds: int | None) -> dict[str, Any]:
        if "parallel_trees" not in contract.options or any(n in chosen for n in ("parallel_trees", *_OWN_SCHEDULE)):
            return {}
        if rounds:
            return {"parallel_trees": math.ceil(_LEVELS / rounds)}
        # Trees that share most of their features are nearly one tree, so little is won by growing them at once.
        return {"parallel_trees": _USUAL_WIDTH} if contract.options["colsample"] <= 0.5 else {}

    @classmethod
    def rounds_for(cls, contract: Contract) -> int:
        width, trees = _width(contract), contract.options.get("n_trees")
        if width == 1:
            return _ROUNDS_FOR_ONE_TREE
        if trees:
            return int(contract.options["max_depth"] * math.ceil(trees / width))
        return 4 * math.ceil(_LEVELS / 4 / width)

    @classmethod
    def wishes(cls, contract: Contract, rounds: int, seed: int, template: Any, task: Task) -> dict[str, Any]:
        wishes: dict[str, Any] = {"exchanges": rounds + 1, "seed": seed}
        # The usual share of a few features is one or two, with which a tree can find hardly any interaction.
        if _width(contract) > 1 and contract.options["colsample"] * len(task.features) < _FEWEST_FEATURES:
            wishes["colsample"] = min(_FEWEST_FEATURES / len(task.features), 1.0)
        return wishes

    @classmethod
    def check_options(cls, options: Mapping[str, Any], rounds: int) -> None:
        if options.get("exchanges", rounds + 1) != rounds + 1:
            raise InputError("option exchanges: must be the number of rounds plus one; set only one of the two")

    def _turn(self) -> AbstractContextManager[Any]:
        return _TURN if len(self.client.labels) < _FEW_ROWS else nullcontext()

    def payload(self) -> Message:
        with self._turn():
            return self.client.payload(self.min_bin_rows)

    def receive(self, reply: Reply) -> None:
        with self._turn():
            self.client.receive(reply)
        # The coordinator may have pinned a stricter value. Its first reply says so, before any histogram is sent.
        self.min_bin_rows = max(self.min_bin_rows, checked(_Privacy, reply.options).min_bin_rows)

    def predictor(self) -> Boosted:
        return self.client.model()

    def lasting_predictor(self) -> Boosted | None:
        return self.predictor() if self.client.trees else None

    def training_scores(self) -> Array:
        return self.client.scores
