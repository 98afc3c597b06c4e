"""A team's own scikit-learn linear classifier."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from aggregators.kernels.devices import Array
from aggregators.payloads.fields import Options
from clients.errors import InputError
from clients.learners.base import UPDATES, Job
from clients.learners.descent import Term
from clients.learners.dialect import Parameters, minus, plus
from clients.learners.estimators import estimator_terms
from clients.learners.folds import held_out_folds
from clients.learners.linear.averaged import LinearLearner, LogisticLearner
from clients.messages import Reply
from clients.tasks.cohort import Cohort
from clients.tasks.task import Task


@dataclass(frozen=True)
class _LocalFit:
    """One round's fit of a team's estimator."""

    start: Parameters
    result: Parameters
    seed: int | None


def _why_it_starts_afresh(estimator: Any) -> str | None:
    parameters = estimator.get_params()
    if "warm_start" not in parameters:
        return "it has no warm_start"
    if parameters.get("solver") == "liblinear":
        return "the solver liblinear ignores warm_start"
    return None if parameters["warm_start"] else "warm_start is off"


def _distance(first: Parameters, second: Parameters) -> float:
    return float(np.linalg.norm(first["weights"] - second["weights"]))


class OwnLinearLearner(LogisticLearner):
    """A team's own scikit-learn linear classifier, fitted afresh or warm-started each round."""

    needs_classes = True
    name = "own-linear"
    families = tuple(family for family in LinearLearner.families if family != "gradient")
    #: scikit-learn takes the local steps itself.
    abilities = (UPDATES,)
    tuned_as = "logistic"
    settings_kind = Options
    #: A team's scores may be on any scale. Calibration gets cross-validated ones, so it may sharpen them.
    calibration = {"max_slope": 10.0}
    default_rounds = 1

    def __init__(self, cohort: Cohort, job: Job) -> None:
        super().__init__(cohort, job)
        #: By round: this clinic's fit, and its weight in the global model that followed.
        self._fits: dict[int, _LocalFit] = {}
        self._shares: dict[int, float] = {}

    @classmethod
    def terms(cls, template: Any, task: Task) -> dict[str, str]:
        return estimator_terms(template)

    def _fit(self, start: Parameters, rows: Array, seed: int | None) -> Parameters:
        from sklearn.base import clone

        estimator: Any = clone(self.job.template)
        if seed is not None:
            estimator.set_params(random_state=seed)
        if getattr(estimator, "warm_start", False):
            estimator.coef_, estimator.intercept_ = start["weights"][None].copy(), start["bias"][None].copy()
        estimator.fit(self.features[rows].astype(np.float64), self.cohort.labels[rows])
        if not hasattr(estimator, "coef_"):
            raise InputError(
                f"{type(estimator).__name__} has no coef_; give a linear model, a forest or a torch module"
            )
        return {"weights": np.ravel(estimator.coef_), "bias": np.reshape(estimator.intercept_, ())}

    def update_on(self, rows: Array, steps: int | None = None, term: Term | None = None) -> Parameters:
        unseeded = self.job.template.get_params().get("random_state", 0) is None
        seed = int(self.random.integers(2**31)) if unseeded else None
        local = self._fit(self.model, rows, seed)
        # A simulated attacker fits again on parts of its rows. The round's first fit is the one on all rows.
        if self.rounds_done not in self._fits:
            self._fits[self.rounds_done] = _LocalFit(self.model, local, seed)
            if len(self._fits) == 2:
                self._note_if_rounds_add_nothing(*self._fits.values())
        return minus(local, self.model)

    def _note_if_rounds_add_nothing(self, first: _LocalFit, second: _LocalFit) -> None:
        cause = _why_it_starts_afresh(self.job.template)
        if cause is None and _distance(second.result, first.result) < _distance(second.start, first.result) / 4:
            cause = "it starts there, but runs on until it is back at the clinic's own optimum"
        if cause:
            self.notes.append(
                f"{type(self.job.template).__name__} cannot continue from the global model ({cause}), so later "
                "rounds repeat the first one's local fit; use one round, or a model with warm_start=True and "
                "a small max_iter, such as LogisticRegression(warm_start=True, max_iter=5)"
            )

    def receive(self, reply: Reply) -> None:
        if self.rounds_done in self._fits:
            # Under a rule without weights, all clinics count equally.
            share = 1 / self.job.clinics if reply.weight is None else reply.weight
            self._shares[self.rounds_done] = share if reply.accepted else 0.0
        super().receive(reply)

    def training_scores(self) -> Array:
        """Cross-validated: each row's score under the global model, had this clinic fitted without its patient.

        A fit flatters its own rows, most of all at a small clinic on its own. Calibration on those
        scores would undo the penalty that the team chose.
        """
        scores = super().training_scores()
        if self._server_steps and "add_delta" not in self.job.contract.methods:
            # An adaptive optimizer's model is no average of fits, so this clinic's cannot be taken out of it.
            return scores
        for held_out in held_out_folds(self.cohort, self.job.random()):
            # scikit-learn refuses to fit if the fold leaves too few rows of a class. Those scores stay as they are.
            with suppress(ValueError):
                change = self._change_without(held_out)
                scores[held_out] += self.features[held_out] @ change["weights"] + change["bias"]
        return scores

    def _change_without(self, held_out: Array) -> Parameters:
        """How the global model would differ without these rows, if the other clinics' fits stayed the same."""
        exchanges = list(self._shares)
        if _why_it_starts_afresh(self.job.template):
            exchanges = exchanges[-1:]  # earlier rounds have left no trace
        change = {name: np.zeros_like(values) for name, values in self.model.items()}
        for exchange in exchanges:
            fit = self._fits[exchange]
            refitted = self._fit(plus(fit.start, change), np.flatnonzero(~held_out), fit.seed)
            change = {name: self._shares[exchange] * values for name, values in minus(refitted, fit.result).items()}
        return change
