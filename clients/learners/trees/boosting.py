"""Gradient-boosted trees, grown level by level from the clinics' histograms."""

import math
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from aggregators.errors import PayloadError
from aggregators.kernels.boosting import ROWS, SCALE
from aggregators.kernels.devices import Array
from aggregators.kernels.histograms import RowsInTrees
from aggregators.kernels.threads import fork_safe_lock
from aggregators.payloads.envelope import Schema
from aggregators.payloads.fields import Count
from aggregators.pipeline.contract import Contract
from clients.errors import InputError
from clients.learners.base import Job, Learner
from clients.learners.trees.boosting_predictor import Boosted, BoostedTree
from clients.learners.trees.boosting_steps import Step, step_after
from clients.messages import Message, Reply, checked
from clients.targets.base import Outcomes, Target
from clients.tasks.cohort import Cohort
from clients.tasks.task import Task

#: The levels of a whole model: 112 trees of depth 4. A run grows as many trees at once as it takes to fit them in.
_LEVELS = 448
_USUAL_WIDTH = 8
_DEEP = 6
_FEWEST_FEATURES = 3
#: With the handshake, the set-up and calibration, these make 500 exchanges.
_ROUNDS_FOR_ONE_TREE = 497
#: Whoever sets one of these has planned the trees and their steps, and that plan takes them one at a time.
_OWN_SCHEDULE = ("rounds", "exchanges", "n_trees", "learning_rate")
#: numpy lets go of Python's lock in nearly every call. On so few rows, handing that to another simulated clinic takes
#: longer than the call. So such clinics take turns.
_FEW_ROWS, _TURN = 3000, fork_safe_lock()


class _Privacy(Schema):
    min_bin_rows: Count = 0


class HistogramClient:
    """The client of `boosting_histogram`, for any binned features: one row of `binned` a feature."""

    def __init__(self, binned: Array, outcomes: Outcomes, bins: Array, categorical: Array, target: Target) -> None:
        self.outcomes, self.bins, self.categorical, self.target = outcomes, bins, categorical, target
        self._binned = np.ascontiguousarray(binned.T)
        self._step: Step | None = None
        self.trees: list[BoostedTree] = []

    def payload(self, min_bin_rows: int = 0) -> dict[str, Any]:
        """First the set-up, and then the requested histograms. A bin under `min_bin_rows` rows is sent as empty."""
        if self._step is None:
            kinds = self.categorical.astype(int).tolist()
            return {"bins": self.bins.tolist(), "categorical": kinds, **self.target.start_sums(self.outcomes)}
        if self._step.cells is None:
            raise PayloadError("request: asks for no histograms, although the model is not done")
        histograms = self._rows.histograms(self._step.cells)
        if min_bin_rows > 1:
            histograms[histograms[:, ROWS] < min_bin_rows] = 0
        return {"histograms": histograms.reshape(self._step.shape)}

    def receive(self, raw: dict[str, Any]) -> None:
        """Grow each tree by its level in the reply. Once all are done, add them to the scores and start the next."""
        last = self._step
        if raw.get("restart") is True:  # screening has dropped a clinic that had a part in the base score
            last, self.trees = None, []
        step = self._step = step_after(last, raw, self.bins, self.target)
        if last is None:
            self.scores = np.full(len(self.outcomes), step.base_score)
        if step.cuts:
            self._rows.split(step.cuts)
        if step.finished:
            leaves = [{leaf.node: leaf.value for leaf in tree.leaves} for tree in step.finished]
            self._rows.add_leaves(leaves, self.scores)
            self.trees += step.finished
        if step.starts_stage:
            self._start_stage(len(step.stage))

    def _start_stage(self, width: int) -> None:
        """Each row's gradient and Hessian, as whole multiples of 1/SCALE, which add up alike on any partition."""
        gradients = np.rint(self.target.bounded_slopes(self.scores, self.outcomes) * SCALE)
        hessians = np.rint(self.target.bounded_curvatures(self.scores, self.outcomes) * SCALE)
        self._rows: RowsInTrees = RowsInTrees(self._binned, gradients, hessians, width)

    def model(self) -> Boosted:
        return Boosted.model_construct(base_score=self._step.base_score if self._step else 0.0, trees=list(self.trees))


def _width(contract: Contract) -> int:
    """A team's own aggregator of histograms may know nothing of several trees."""
    return int(contract.options.get("parallel_trees", 1))


class BoostingLearner(Learner):
    """Gradient-boosted trees that equal the pooled ones."""

    name = "boosting"
    unpacks_replies = True
    default_aggregator = "boosting_histogram"
    families, extras = ("histograms",), ("bins",)
    needs_row_losses = False
    #: The model equals the pooled one, and Platt scaling would change that. So only the threshold is chosen.
    calibration = {"fit": False}
    #: The tool's default of 24 exchanges leaves a secure run 17 rounds. That must be allowed, and 16 make whole trees.
    default_rounds, min_rounds = _LEVELS // _USUAL_WIDTH, 16

    def __init__(self, cohort: Cohort, job: Job) -> None:
        super().__init__(cohort, job)
        task = cohort.task
        task.target.require_scale(cohort.outcomes)
        self.client = HistogramClient(cohort.binned(), cohort.outcomes, task.bins, task.categorical, task.target)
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
        # A number says more than a yes or no does, which pays for deeper trees where there are features enough.
        has_features = contract.options["colsample"] * len(task.features) >= _DEEP
        if task.target.centre_and_unit and has_features and _width(contract) > 1 and not contract.options["n_trees"]:
            wishes["max_depth"] = _DEEP
        return wishes | ({"gradient_bound": bound} if (bound := task.target.gradient_bound) > 1 else {})

    @classmethod
    def check_options(cls, options: Mapping[str, Any], rounds: int) -> None:
        if options.get("exchanges", rounds + 1) != rounds + 1:
            raise InputError("option exchanges: must be the number of rounds plus one; set only one of the two")

    @classmethod
    def check_target(cls, options: Mapping[str, Any], target: Target) -> None:
        if options.get("gradient_bound", 1) != target.gradient_bound:
            raise InputError("option gradient_bound: follows from the task's kind of outcome; leave the option out")

    def _turn(self) -> AbstractContextManager[Any]:
        return _TURN if len(self.client.outcomes) < _FEW_ROWS else nullcontext()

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
