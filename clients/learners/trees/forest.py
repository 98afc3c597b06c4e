"""Random forests: each clinic grows its own trees, and the federation joins them."""

from functools import cached_property
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import Field, StrictBool, model_validator
from scipy.special import logit

from aggregators import pack
from aggregators.errors import PayloadError
from aggregators.kernels.cores import cores
from aggregators.kernels.devices import Array
from aggregators.payloads.envelope import Reals, Schema
from aggregators.payloads.fields import Count, Fraction, Options, PositiveCount
from aggregators.payloads.trees import Tree
from clients.errors import InputError
from clients.learners.base import Job, Learner, Predictor
from clients.learners.trees.extra_trees import ExtraTrees, Grown
from clients.learners.trees.leaves import Leaves
from clients.learners.trees.ranks import Ranks
from clients.messages import Message, Reply, checked
from clients.tasks.cohort import Cohort
from clients.tasks.task import Task

_TREES_IN_ALL = 200
_PRIVATE_LEAF_ROWS = 20
#: Larger samples cost much more time, and gain under 0.001 of AUROC on US-130.
_MAX_ROWS_A_TREE = 30_000
#: The part of the columns that each node tries.
_COLUMNS_TRIED = 0.3
#: A bound on the pooled baseline's time, which would otherwise grow with the number of clinics.
_MAX_POOLED_TREES = 500


def export_forest(forest: Any) -> dict[str, Any]:
    """A fitted scikit-learn forest, or one tree, as the `trees` and `n_features` of a `forest_union` payload.

    Args:
        forest: A fitted RandomForest, ExtraTrees or DecisionTree classifier, with the labels 0 and 1.

    >>> from sklearn.ensemble import RandomForestClassifier
    >>> payload = export_forest(RandomForestClassifier(3).fit([[0], [1]], [0, 1]))
    >>> len(payload["trees"]), payload["n_features"]
    (3, 1)
    """
    trees = getattr(forest, "estimators_", [forest])
    if (
        not hasattr(forest, "classes_")
        or hasattr(forest, "estimator_weights_")
        or not all(hasattr(t, "tree_") for t in trees)
    ):
        raise InputError(
            "export_forest takes a fitted RandomForest, ExtraTrees or DecisionTree classifier; fit it first"
        )
    if hasattr(forest, "estimators_features_") or np.ndim(forest.classes_[0]) or len(forest.classes_) > 2:
        raise InputError("export_forest takes a forest on all features with one binary label; fit it on 0 and 1")
    classes = list(forest.classes_)
    if len(classes) == 1 and classes[0] not in (0, 1):
        raise InputError("export_forest cannot tell which outcome the forest's only class is; label it 0 or 1")

    def export(tree: Any) -> Any:
        counts = tree.value[:, 0]
        probability = (
            counts[:, -1] / counts.sum(axis=1) if len(classes) == 2 else np.full(len(counts), float(classes[0]))
        )
        return pack(
            {
                "left": tree.children_left.astype(np.int32),
                "right": tree.children_right.astype(np.int32),
                "feature": tree.feature.astype(np.int32),
                "threshold": tree.threshold,
                "probability": probability,
            }
        )

    if not all(np.isfinite(tree.tree_.threshold).all() for tree in trees):
        raise InputError("export_forest cannot export splits on missing values; impute them before fitting")
    return {"trees": [export(tree.tree_) for tree in trees], "n_features": int(forest.n_features_in_)}


class Member(Schema):
    tree: Tree
    weight: Fraction

    @cached_property
    def arrays(self) -> dict[str, Array]:
        return self.tree.arrays()


class Forest(Predictor):
    kind = "forest"
    forest: Annotated[list[Member], Field(min_length=1)]
    n_features: PositiveCount

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if max(member.tree.features_used for member in self.forest) > self.n_features:
            raise ValueError("forest: a feature must be below n_features")
        if abs(sum(member.weight for member in self.forest) - 1) > 1e-6:
            raise ValueError("forest: the weights must add up to 1")
        return self

    def require_fit(self, task: Task) -> None:
        if self.n_features != len(task.column_names):
            raise PayloadError(f"n_features: must be {len(task.column_names)}")

    def probabilities(self, features: Array) -> Array:
        features = np.ascontiguousarray(features, np.float32)  # as scikit-learn compares them
        if features.shape[1:] != (self.n_features,) or not np.isfinite(features).all():
            raise InputError(f"the forest needs {self.n_features} finite features a row; encode them as in training")
        total, leaves = np.zeros(len(features)), Leaves(features)
        for member in self.forest:
            total += member.weight * leaves.probabilities(member.arrays)
        return total

    def log_odds(self, cohort: Cohort) -> Array:
        return clipped_logit(self.probabilities(cohort.design()))


def clipped_logit(probabilities: Array) -> Array:
    scores: Array = logit(probabilities.clip(1e-6, 1 - 1e-6))
    return scores


def predict_forest(reply: dict[str, Any], features: Array) -> Array:
    """Each row's probability under the forest in a `forest_union` reply.

    Args:
        reply: The reply, in any form.
        features: One row a case, with the columns that the trees were grown on.

    >>> import aggregators
    >>> from sklearn.tree import DecisionTreeClassifier
    >>> payload = export_forest(DecisionTreeClassifier().fit([[0], [1]], [0, 1])) | {"n_samples": 2}
    >>> predict_forest(aggregators.create("forest_union").aggregate([payload]), np.array([[0.2], [0.9]]))
    array([0., 1.])
    """
    return checked(Forest, reply).probabilities(features)


def grove_fit(risks: Array, labels: Array) -> Message:
    """The gradient and the Hessian of a clinic's loss by the weight of each grove, which has a line of `risks`."""
    risks = risks - risks.mean(axis=1, keepdims=True)
    # Near the event rate r, a change in risk is one in log-odds times r(1 - r).
    rate = (labels.sum() + 1) / (len(labels) + 2)
    variance = rate * (1 - rate)
    fit = {"grove_gradient": risks @ labels / variance, "grove_hessian": risks @ risks.T / variance}
    return fit | {"information": len(labels) * variance}


class _Groves(Schema):
    """Under screening: how many of the forest's trees each clinic has grown, in their order."""

    groves: list[PositiveCount] | None = None


class _Reweighing(Schema):
    tree_weights: Reals


class ForestSettings(Options):
    trees: Annotated[PositiveCount, Field(le=2000)] | None = Field(
        None, description="at each clinic; 200 in all if unset"
    )
    min_leaf_rows: Annotated[Count, Field(ge=1)] = Field(_PRIVATE_LEAF_ROWS, description="the fewest rows in a leaf")
    max_depth: Annotated[PositiveCount, Field(le=128)] = Field(24, description="levels of a tree")
    random_splits: StrictBool = Field(False, description="draw thresholds at random, which suits large clinics")


class ForestLearner(Learner):
    """A random forest: the union of every clinic's trees."""

    name = "forest"
    needs_classes = True
    unpacks_replies = True
    default_aggregator = "forest_union"
    families = extras = ("trees",)
    settings_kind: ClassVar[type[Options]] = ForestSettings
    #: Calibration gets scores from trees that have not seen the rows, so it may safely sharpen them.
    calibration = {"max_slope": 5.0}
    default_rounds = max_rounds = 1

    def __init__(self, cohort: Cohort, job: Job) -> None:
        super().__init__(cohort, job)
        self.features = cohort.design()
        #: The scikit-learn forest, if it grew the trees.
        self.fitted: Any = None
        self.grown: list[Grown] = []
        #: Under screening, between the trees' exchange and the verdicts': how many trees each clinic has grown.
        self._groves: list[int] | None = None
        self._out_of_bag: Array | None = None

    def tree_count(self, at_each_clinic: int) -> int:
        """The federation joins all clinics' trees, so a fair pooled forest has as many."""
        return max(min(at_each_clinic * (self.job.baseline_of or 1), _MAX_POOLED_TREES), at_each_clinic)

    @property
    def _trees(self) -> int:
        asked = self.job.settings.trees
        return self.tree_count(asked) if asked else max(_TREES_IN_ALL // self.job.clinics, 4)

    @property
    def _rows_a_tree(self) -> int:
        return min(len(self.cohort), _MAX_ROWS_A_TREE)

    def estimator(self) -> Any:
        from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier

        settings = self.job.settings
        # At a small clinic, most random thresholds would leave too few rows for a leaf.
        kind = ExtraTreesClassifier if settings.random_splits else RandomForestClassifier
        return kind(
            self._trees,
            min_samples_leaf=settings.min_leaf_rows,
            max_depth=settings.max_depth,
            max_features=_COLUMNS_TRIED,
            criterion="entropy",
            bootstrap=True,
            max_samples=self._rows_a_tree,
            n_jobs=cores() if self.job.clinics == 1 else 1,
        )

    def grow_with_scikit_learn(self) -> tuple[dict[str, Any], int]:
        """The payload's trees, and the fewest rows in any leaf."""
        forest = self.estimator()
        forest.set_params(random_state=int(self.job.random().integers(2**31)))
        self.fitted = forest.fit(self.features, self.cohort.labels)
        trees = getattr(self.fitted, "estimators_", [self.fitted])
        return export_forest(self.fitted), min(tree.tree_.n_node_samples.min() for tree in trees)

    def grow(self) -> tuple[dict[str, Any], int]:
        """The payload's trees and the fewest rows in any leaf, from the quickest grower that may be used.

        On levels and counts, `ExtraTrees` is about 3 times as fast as scikit-learn. Its trees are alike in
        distribution, but not seed by seed, and a seed must give the same saved model in every release.
        So only baselines use it. They are never saved, and they have most of the trees.
        """
        settings, random = self.job.settings, self.job.random()
        if not (self.job.baseline_of and settings.random_splits) or (ranks := Ranks.of(self.features)) is None:
            return self.grow_with_scikit_learn()
        grower = ExtraTrees(ranks, self.cohort.labels, settings.min_leaf_rows, settings.max_depth, _COLUMNS_TRIED)
        self.grown = [
            grower.grow(random.integers(len(self.cohort), size=self._rows_a_tree), random) for _ in range(self._trees)
        ]
        trees = {"trees": [pack(one.tree) for one in self.grown], "n_features": self.features.shape[1]}
        return trees, min(one.smallest_leaf for one in self.grown)

    def payload(self) -> Message:
        if self._groves:
            self._out_of_bag, risks = self._score(self._groves)
            return grove_fit(risks, self.cohort.labels) | {"n_features": self.union.n_features}
        self.own, smallest_leaf = self.grow()
        if smallest_leaf < _PRIVATE_LEAF_ROWS:
            self.notes = [
                f"leaves of under {_PRIVATE_LEAF_ROWS} rows show those patients' outcomes to every clinic; "
                "raise client.min_leaf_rows, or your own forest's min_samples_leaf"
            ]
        # Every clinic sees the trees' exact weights, and could work out this clinic's size. So round the size.
        return self.own | {"n_samples": int(float(f"{len(self.cohort):.2g}"))}

    def receive(self, reply: Reply) -> None:
        if self._groves:
            self._reweigh(checked(_Reweighing, reply).tree_weights)
            return
        self.union = checked(Forest, reply)
        self.union.require_fit(self.cohort.task)
        self._out_of_bag = None
        if self.job.contract.setup:
            self._groves = checked(_Groves, reply).groves
            if sum(self._groves or ()) != len(self.union.forest):
                raise PayloadError("groves: must count the forest's trees by clinic")

    def _reweigh(self, weights: Array) -> None:
        members = self.union.forest
        if weights.shape != (len(members),) or weights.min() < 0 or abs(weights.sum() - 1) > 1e-6:
            raise PayloadError("tree_weights: must be one for each tree, and add up to 1")
        if weights.tolist() != [member.weight for member in members]:
            weighed = zip(members, weights.tolist(), strict=True)
            kept = [member.model_copy(update={"weight": weight}) for member, weight in weighed if weight]
            self.union, self._out_of_bag = self.union.model_copy(update={"forest": kept}), None

    def predictor(self) -> Forest:
        return self.union

    def _own_trees(self) -> dict[bytes, int]:
        """Each own tree's index, by its fingerprint. The union does not say which clinic grew a tree."""
        return {fingerprint(checked(Tree, tree).arrays()): index for index, tree in enumerate(self.own["trees"])}

    def training_scores(self) -> Array:
        """Out of bag: each row is scored by the trees that have not seen it, or by all if there is none."""
        return self._score([])[0] if self._out_of_bag is None else self._out_of_bag

    def _bags(self) -> list[Array]:
        """The rows that each own tree has seen. A team's single tree does not list them."""
        return [one.bag for one in self.grown] or getattr(self.fitted, "estimators_samples_", [])

    def _score(self, groves: list[int]) -> tuple[Array, Array]:
        """The scores out of bag, and each grove's mean risk for each row. Both take the one pass over the trees."""
        risks, grove_of = np.zeros((len(groves), len(self.cohort))), np.repeat(np.arange(len(groves)), groves)
        bags, own, leaves = self._bags(), self._own_trees(), Leaves(self.features)
        unseen_sum, unseen_weight, whole_forest = np.zeros((3, len(self.cohort)))
        for place, member in enumerate(self.union.forest):
            weights = np.full(len(self.cohort), member.weight)
            if (index := own.get(fingerprint(member.arrays))) is not None and bags:
                weights[bags[index]] = 0
            probabilities = leaves.probabilities(member.arrays)
            unseen_sum += weights * probabilities
            unseen_weight += weights
            whole_forest += member.weight * probabilities
            if groves:
                risks[grove_of[place]] += probabilities / groves[grove_of[place]]
        return clipped_logit(np.divide(unseen_sum, unseen_weight, out=whole_forest, where=unseen_weight > 0)), risks


def fingerprint(tree: dict[str, Array]) -> bytes:
    return tree["probability"].tobytes()
