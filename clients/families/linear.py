"""Logistic regression and a linear SVM, trained by local gradient steps and averaged."""

import threading
from abc import abstractmethod
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from pydantic import Field, model_validator
from scipy.special import expit

from aggregators.parts.optimizers import Scaffold
from aggregators.payloads.envelope import Bounded, Reals
from aggregators.payloads.fields import NonNegative, Options, Positive
from aggregators.rules.devices import Array
from aggregators.sdk import AppAggregator
from clients.errors import InputError
from clients.families.base import Predictor, checked
from clients.families.descent import DescentLearner, DescentSettings, Parameters, Steps, minus, uses
from clients.tables.cohort import Cohort
from clients.tables.columns import DISCHARGE
from clients.tables.vocabulary import COLUMN_NAMES, FEATURES, Category

#: The counts and the discharge carry most of the signal; the other columns are many, and weak.
_WEAK = np.array([isinstance(f, Category) and f.column != DISCHARGE for f in FEATURES for _ in f.names])
_WEAK_HELP = "how much harder the penalty is on all but the counts and the discharge"
#: About one encounter in nine is readmitted. Fixed, so that a clinic with one class has the same loss.
_POSITIVE_WEIGHT, _NEGATIVE_WEIGHT = 4.5, 0.5625
#: Simulated clinics are threads, and would trade Python's lock at each of these tiny numpy calls.
_ONE_AT_A_TIME = threading.Lock()


class Linear(Predictor):
    kind = "linear"
    weights: Reals
    bias: Bounded

    @model_validator(mode="after")
    def _fits_the_encoding(self) -> Self:
        if self.weights.shape != (len(COLUMN_NAMES),):
            raise ValueError(f"weights: must be {len(COLUMN_NAMES)} numbers")
        return self

    def _scores(self, cohort: Cohort) -> Array:
        scores: Array = cohort.design() @ self.weights + self.bias
        return scores


class LogisticSettings(DescentSettings):
    steps: Steps = Field(60, description="local steps a round, at every clinic")
    lr: Positive = Field(1.2, description="the first round's local step size")
    l2: NonNegative = Field(10.0, description="the penalty l2/2 |w|^2 on the loss summed over all clinics")
    weak_factor: NonNegative = Field(20.0, description=_WEAK_HELP)


class SVMSettings(DescentSettings):
    lr: Positive = Field(0.06, description="the first round's local step size")
    l2: NonNegative = Field(800.0, description="the penalty l2/2 |w|^2 on the loss summed over all clinics")
    weak_factor: NonNegative = Field(1.0, description=_WEAK_HELP)


class LinearLearner(DescentLearner):
    families: ClassVar[tuple[str, ...]] = ("delta", "gradient", "coef", "weights", "state_dict", "parameters", "vector")
    initial_bias = 0.0

    @staticmethod
    @abstractmethod
    def slopes(scores: Array, labels: Array) -> Array:
        """The derivative of each row's loss by its score."""

    def initial(self) -> Parameters:
        return {"weights": np.zeros(len(COLUMN_NAMES)), "bias": np.array(self.initial_bias)}

    @cached_property
    def _decay(self) -> Any:
        return self.decay(np.where(_WEAK, self.job.settings.weak_factor, 1))

    def _gradient(self, weights: Array, bias: float, rows: Array | slice) -> tuple[Array, float]:
        features = self.features[rows]
        slopes = self.slopes(features @ weights.astype(np.float32) + bias, self.cohort.labels[rows])
        return slopes.astype(np.float32) @ features / len(slopes) + self._decay * weights, float(slopes.mean())

    def gradient(self) -> Parameters:
        weights, bias = self._gradient(self.model["weights"], float(self.model["bias"]), slice(None))
        return {"weights": weights, "bias": np.array(bias)}

    def descend(self, rows: Array, lr: float, correction: Parameters) -> Parameters:
        weights, bias = start, start_bias = self.model["weights"], float(self.model["bias"])
        shift, bias_shift = correction.get("weights", 0.0), float(correction.get("bias", 0.0))
        pull = lr * self.job.settings.prox_mu  # applied implicitly, which is stable for any mu
        with _ONE_AT_A_TIME:
            for batch in rows:
                gradient, bias_gradient = self._gradient(weights, bias, batch)
                weights = (weights - lr * (gradient + shift) + pull * start) / (1 + pull)
                bias = (bias - lr * (bias_gradient + bias_shift) + pull * start_bias) / (1 + pull)
        return {"weights": weights, "bias": np.array(bias)}

    def predictor(self) -> Linear:
        return checked(Linear, self.model)


class LogisticLearner(LinearLearner):
    """Logistic regression, averaged."""

    name = "logistic"
    default_aggregator = "linear"
    settings_kind: ClassVar[type[Options]] = LogisticSettings
    initial_bias = -2.0
    adaptive_lr, gradient_lr = 0.03, 2.0

    @staticmethod
    def slopes(scores: Array, labels: Array) -> Array:
        slopes: Array = expit(scores) - labels
        return slopes


class SVMLearner(LinearLearner):
    """A linear SVM with the squared hinge loss and balanced classes, averaged."""

    name = "svm"
    default_aggregator = "linear_svm"
    settings_kind = SVMSettings
    #: The squared hinge's score is about half the log-odds.
    calibration = {"max_slope": 2.5}
    adaptive_lr, gradient_lr = 0.01, 0.15

    @staticmethod
    def slopes(scores: Array, labels: Array) -> Array:
        shortfall = np.maximum(1 - np.where(labels, scores, -scores), 0)
        slopes: Array = shortfall * np.where(labels, -2 * _POSITIVE_WEIGHT, 2 * _NEGATIVE_WEIGHT)
        return slopes


class OwnLinearLearner(LogisticLearner):
    """A team's own scikit-learn linear classifier, fitted afresh or warm-started each round."""

    name = "own-linear"
    families = tuple(family for family in LinearLearner.families if family != "gradient")
    settings_kind = Options
    calibration = {"max_slope": 10.0}
    default_rounds = 1

    @classmethod
    def misfit(cls, aggregator: AppAggregator) -> str | None:
        return "it needs our own local steps" if uses(aggregator, Scaffold) else super().misfit(aggregator)

    def _update(self, rows: Array) -> Parameters:
        from sklearn.base import clone

        estimator: Any = clone(self.job.template)
        if estimator.get_params().get("random_state", 0) is None:
            estimator.set_params(random_state=int(self.random.integers(2**31)))
        if getattr(estimator, "warm_start", False):
            estimator.coef_, estimator.intercept_ = (
                self.model["weights"][None].copy(),
                self.model["bias"][None].copy(),
            )
        estimator.fit(self.features[rows].astype(np.float64), self.cohort.labels[rows])
        if not hasattr(estimator, "coef_"):
            raise InputError(
                f"{type(estimator).__name__} has no coef_; give a linear model, a forest or a torch module"
            )
        local = {"weights": np.ravel(estimator.coef_), "bias": np.reshape(estimator.intercept_, ())}
        return minus(local, self.model)
