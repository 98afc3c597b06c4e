"""A team's own scikit-learn forest or tree."""

from numbers import Integral
from typing import Any

import numpy as np

from aggregators.kernels.devices import Array
from aggregators.payloads.fields import Options
from clients.errors import InputError
from clients.learners.estimators import estimator_terms
from clients.learners.folds import held_out_folds
from clients.learners.trees.forest import ForestLearner, clipped_logit, fingerprint
from clients.learners.trees.leaves import Leaves
from clients.tasks.task import Task


class OwnForestLearner(ForestLearner):
    """A team's own scikit-learn forest."""

    name = "own-forest"
    settings_kind = Options

    @classmethod
    def validate_template(cls, template: Any, task: Task) -> None:
        if not hasattr(template, "predict_proba"):
            raise InputError(f"{type(template).__name__} is no classifier; use one such as RandomForestClassifier")

    @classmethod
    def terms(cls, template: Any, task: Task) -> dict[str, str]:
        return estimator_terms(template)

    def estimator(self) -> Any:
        from sklearn.base import clone

        forest = clone(self.job.template)
        if "n_estimators" in forest.get_params():
            forest.set_params(n_estimators=self.tree_count(forest.n_estimators))
        return forest

    def grow(self) -> tuple[dict[str, Any], int]:
        return self.grow_with_scikit_learn()

    def training_scores(self) -> Array:
        """Out of bag if every row is missing from some own tree's bag, and otherwise cross-validated.

        Leaving the own trees out would not do. A lone clinic has no others, and a large clinic's rows
        would be scored by the small clinics' poor trees, which count for little in the real forest.
        """
        if self._every_row_is_out_of_some_bag():
            return super().training_scores()
        own, cross_validated = self._own_trees(), self._cross_validated()
        total, leaves = np.zeros(len(self.cohort)), Leaves(self.features)
        for member in self.union.forest:
            is_own = fingerprint(member.arrays) in own
            total += member.weight * (cross_validated if is_own else leaves.probabilities(member.arrays))
        return clipped_logit(total)

    def _every_row_is_out_of_some_bag(self) -> bool:
        if not getattr(self.fitted, "bootstrap", False):
            return False
        in_every_bag = np.ones(len(self.cohort), bool)
        for bag in self.fitted.estimators_samples_:
            in_every_bag &= np.bincount(bag, minlength=len(self.cohort)) > 0
        return not in_every_bag.any()

    def _cross_validated(self) -> Array:
        """Each row's probability under a forest like this clinic's, grown without the row's patient."""
        labels, random = self.cohort.labels, self.job.random()
        probabilities = np.full(len(labels), labels.mean())
        for held_out in held_out_folds(self.cohort, random):
            forest = self.estimator().set_params(random_state=int(random.integers(2**31)))
            if isinstance(bag_size := getattr(forest, "max_samples", None), Integral):
                forest.set_params(max_samples=min(int(bag_size), int((~held_out).sum())))
            forest.fit(self.features[~held_out], labels[~held_out])
            probabilities[held_out] = forest.predict_proba(self.features[held_out]) @ (forest.classes_ == 1)
        return probabilities
