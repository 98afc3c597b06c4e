"""What each reply of `boosting_histogram` asks of a clinic, once it is checked against the trees so far.

None of that depends on a clinic's rows. So the clinics of a simulation work it out once, and share it.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Any

import numpy as np
from pydantic import Field, StrictBool

from aggregators.errors import PayloadError
from aggregators.kernels.boosting import MAX_PARALLEL_TREES
from aggregators.kernels.devices import Array
from aggregators.kernels.histograms import Cells, Cuts
from aggregators.payloads.envelope import Bounded, Schema
from aggregators.payloads.fields import Count
from aggregators.payloads.replies import plain
from clients.learners.trees.boosting_predictor import BoostedTree, Leaf, Level, Node, Split
from clients.messages import checked
from clients.targets.base import Target


class _Request(Schema):
    """The histograms that the coordinator wants next for one tree."""

    nodes: list[Node]
    features: list[Count]


class _Progress(Schema):
    base_score: Bounded | None = None
    start_ratio: Bounded | None = None
    tree_done: StrictBool


class _OneTreeReply(_Progress, Level):
    request: _Request


class _Reply(_Progress):
    """For each tree of the stage, its new level. The requests are the next stage's if this one is done."""

    levels: Annotated[list[Level], Field(max_length=MAX_PARALLEL_TREES)]
    requests: Annotated[list[_Request], Field(max_length=MAX_PARALLEL_TREES)]


_REPLY_FIELDS = sorted({*_Reply.model_fields, *_OneTreeReply.model_fields})


@dataclass(frozen=True)
class _GrowingTree:
    #: The nodes that are not split.
    ends: frozenset[int] = frozenset({0})
    splits: tuple[Split, ...] = ()
    leaves: tuple[Leaf, ...] = ()

    def grown(self, level: Level, features: int) -> "_GrowingTree":
        level.require_features(features)
        nodes = {split.node for split in level.splits}
        if len(nodes & self.ends) < len(level.splits):
            raise PayloadError("splits: must be of open nodes, once each")
        children = {2 * node + side for node in nodes for side in (1, 2)}
        return _GrowingTree(self.ends - nodes | children, (*self.splits, *level.splits), (*self.leaves, *level.leaves))

    def can_answer(self, request: _Request, features: int) -> bool:
        nodes, asked = set(request.nodes), set(request.features)
        once_each = len(nodes) == len(request.nodes) and len(asked) == len(request.features)
        return once_each and nodes <= self.ends and max(asked, default=0) < features and bool(asked or not nodes)


@dataclass(frozen=True, eq=False)
class Step:
    """In this order, a clinic applies the cuts, adds the finished trees, starts a stage, and sums the cells."""

    base_score: float
    cuts: Cuts | None
    finished: list[BoostedTree]
    starts_stage: bool
    #: None if no histograms are asked for.
    cells: Cells | None
    #: That of the histograms in a payload.
    shape: tuple[int, ...]
    #: The trees that grow after this step.
    stage: list[_GrowingTree]


def step_after(last: Step | None, reply: Mapping[str, Any], bins: Array, target: Target) -> Step:
    """`last` is None for the reply to the set-up."""
    text = json.dumps({name: reply[name] for name in _REPLY_FIELDS if name in reply}, default=plain)
    return _step_after(last, text, tuple(bins.tolist()), target)


@lru_cache(16)
def _step_after(last: Step | None, text: str, bins: tuple[int, ...], target: Target) -> Step:
    raw, stage = json.loads(text), last.stage if last else []
    reply: _Reply | _OneTreeReply
    if "requests" in raw:
        reply = checked(_Reply, raw)
        levels, requests, shape = reply.levels, reply.requests, [-1, 3]
    else:
        reply = checked(_OneTreeReply, raw)
        levels, requests, shape = [reply] if stage else [], [reply.request], [len(reply.request.nodes), -1, 3]
    start = reply.base_score if reply.start_ratio is None else target.intercept_for(reply.start_ratio)
    if (base_score := last.base_score if last else start) is None:
        raise PayloadError("base_score: is missing")
    if len(levels) != len(stage):
        raise PayloadError(f"levels: must have one entry for each of the {len(stage)} growing trees")
    stage, finished = [tree.grown(level, len(bins)) for tree, level in zip(stage, levels, strict=True)], []
    if starts_stage := reply.tree_done or not stage:
        finished = [checked(BoostedTree, {"splits": tree.splits, "leaves": tree.leaves}) for tree in stage]
        stage = [_GrowingTree()] * len(requests)
    if len(requests) != len(stage) or not all(
        tree.can_answer(request, len(bins)) for tree, request in zip(stage, requests, strict=True)
    ):
        raise PayloadError("request: must name open nodes and known features, once each, for every growing tree")
    cuts = [[(split.node, split.feature, split.left_bins) for split in level.splits] for level in levels]
    asked = [(request.nodes, request.features) for request in requests]
    cells = Cells(asked, np.array(bins)) if any(request.nodes for request in requests) else None
    return Step(base_score, Cuts(cuts) if any(cuts) else None, finished, starts_stage, cells, tuple(shape), stage)
