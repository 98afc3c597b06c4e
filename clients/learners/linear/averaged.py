"""Linear models, such as logistic regression and a linear SVM, trained by local gradient steps and averaged."""

import threading
from abc import abstractmethod
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from aggregators.errors import PayloadError
from aggregators.kernels.devices import Array
from aggregators.payloads.envelope import Bounded, Reals
from aggregators.payloads.fields import NonNegative, Options, Positive
from clients.learners.base import Predictor
from clients.learners.descent import DescentLearner, DescentSettings, Steps, Term
from clients.learners.dialect import Parameters
from clients.messages import checked
from clients.targets.base import Outcomes
from clients.tasks.cohort import Cohort
from clients.tasks.task import Task

_WEAK_HELP = "how much harder the penalty is on the task's weak columns, which by default are its categories"
#: Simulated clinics are threads. Local steps are many tiny numpy calls, and switching threads at each
#: costs more than the call, so the clinics take turns.
_ONE_AT_A_TIME = threading.Lock()


class Linear(Predictor):
    kind = "linear"
    weights: Reals
    bias: Bounded

    def require_fit(self, task: Task) -> None:
        if self.weights.shape != (len(task.column_names),):
            raise PayloadError(f"weights: must be {len(task.column_names)} numbers")

    def column_weights(self) -> Array | None:
        # A team's subclass may score in another way, and its weights then do not explain its scores.
        return self.weights if type(self).log_odds is Linear.log_odds else None

    def log_odds(self, cohort: Cohort) -> Array:
        scores: Array = cohort.design_times(self.weights) + self.bias
        return scores


class LogisticSettings(DescentSettings):
    steps: Steps = Field(60, description="local steps a round, at every clinic")
    lr: Positive = Field(0.3, description="the first round's local step size")
    l2: NonNegative = Field(3.0, description="the penalty l2/2 |w|^2 on the loss summed over all clinics")
    weak_factor: NonNegative = Field(1.0, description=_WEAK_HELP)


class SVMSettings(DescentSettings):
    lr: Positive = Field(0.02, description="the first round's local step size")
    l2: NonNegative = Field(20.0, description="the penalty l2/2 |w|^2 on the loss summed over all clinics")
    weak_factor: NonNegative = Field(1.0, description=_WEAK_HELP)


class LinearLearner(DescentLearner):
    families: ClassVar[tuple[str, ...]] = ("delta", "gradient", "coef", "weights", "state_dict", "parameters", "vector")

    @property
    def initial_bias(self) -> float:
        return 0.0

    @abstractmethod
    def slopes(self, scores: Array, outcomes: Outcomes) -> Array:
        """The derivative of each row's loss by its score."""

    def initial(self) -> Parameters:
        return {"weights": np.zeros(len(self.cohort.task.column_names)), "bias": np.array(self.initial_bias)}

    @cached_property
    def _decay(self) -> Any:
        task = self.cohort.task
        weak = [task.is_weak(feature) for feature in task.features for _ in feature.names]
        return self.decay(np.where(weak, self.job.settings.weak_factor, 1))

    def _gradient(self, weights: Array, bias: float, rows: Array | slice) -> tuple[Array, float]:
        features = self.features[rows]
        slopes = self.slopes(features @ weights.astype(np.float32) + bias, self.outcomes.take(rows))
        count = len(slopes)
        return slopes.astype(np.float32) @ features / count + self._decay * weights, float(slopes.sum()) / count

    def gradient(self) -> Parameters:
        weights, bias = self._gradient(self.model["weights"], float(self.model["bias"]), slice(None))
        return {"weights": weights, "bias": np.array(bias)}

    def descend(self, start: Parameters, batches: Array, term: Term | None) -> Parameters:
        weights, bias = first, first_bias = start["weights"], float(start["bias"])
        # A plain step on FedProx's term overshoots if mu is large. Dividing by 1 + pull, below, never does.
        lr, pull = self.step_size, self.step_size * self.job.settings.prox_mu
        with _ONE_AT_A_TIME:
            for batch in batches:
                gradient, bias_gradient = self._gradient(weights, bias, batch)
                added = term({"weights": weights, "bias": np.array(bias)}) if term else {}
                weights = (weights - lr * (gradient + added.get("weights", 0.0)) + pull * first) / (1 + pull)
                bias = (bias - lr * (bias_gradient + float(added.get("bias", 0.0))) + pull * first_bias) / (1 + pull)
        return {"weights": weights, "bias": np.array(bias)}

    def predictor_of(self, model: Parameters) -> Linear:
        return checked(Linear, model)


class LogisticLearner(LinearLearner):
    """Logistic, linear or Poisson regression, averaged. Its general name is linear."""

    name = "logistic"
    default_aggregator = "linear"
    #: The SDK carries named numbers slowly, and this is the same mean of one packed array.
    baseline_aggregator = "linear_svm"
    settings_kind: ClassVar[type[Options]] = LogisticSettings

    @property
    def initial_bias(self) -> float:
        return self.cohort.task.first_guess

    def slopes(self, scores: Array, outcomes: Outcomes) -> Array:
        return self.target.bounded_slopes(scores, outcomes)


class SVMLearner(LinearLearner):
    """A linear SVM with the squared hinge loss and balanced classes, averaged."""

    name = "svm"
    default_aggregator = "linear_svm"
    settings_kind = SVMSettings
    needs_classes = True
    #: The squared hinge's score is about half the log-odds.
    calibration = {"max_slope": 2.5}

    def _shortfalls(self, scores: Array, labels: Array) -> tuple[Array, Array]:
        """How far each row is inside the margin, and its class's weight, which is negative for an event."""
        # The classes are balanced by the task's usual rate, and not by a clinic's own rows. So all clinics minimize
        # the same loss, even one that has a single class.
        rate = self.cohort.task.usual_rate
        return np.maximum(1 - np.where(labels, scores, -scores), 0), np.where(labels, -1 / rate, 1 / (1 - rate))

    def slopes(self, scores: Array, outcomes: Outcomes) -> Array:
        slopes: Array = np.multiply(*self._shortfalls(scores, outcomes.labels))
        return slopes

    def row_losses(self, scores: Array, rows: Cohort) -> Array:
        shortfalls, weights = self._shortfalls(scores, rows.labels)
        losses: Array = np.abs(weights) * shortfalls**2 / 2
        return losses
