"""The models that can be trained under `epsilon`, by noisy gradient steps on all patients at once.

A learner here gives only clipped totals, and is given only noisy ones. Every clinic takes the same step from them.
"""

import math
from abc import abstractmethod
from functools import cached_property
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field
from scipy import sparse
from scipy.special import expit

from aggregators.kernels.devices import Array
from aggregators.payloads.fields import Options, Positive, PositiveCount, Real
from clients.errors import RunError
from clients.learners.base import Job, Learner
from clients.learners.linear.averaged import Linear, LogisticLearner
from clients.learners.networks.network import Network, NetworkLearner
from clients.messages import Message, Reply, checked
from clients.privacy.accountant import SET_UP_SHARE, TRAINING_SHARE
from clients.privacy.clipping import Clipped, Patients
from clients.tasks.cohort import Cohort

SET_UP_BOUND = 4.0
#: The work of clipping grows with the square of a patient's rows, so training takes only the first so many.
MAX_ROWS_A_PATIENT = 64
#: Training cuts off values beyond this, so that rounding errors stay far below a patient's bound.
_LARGEST_VALUE = 1000.0
_MOMENTUM = 0.9
Bound = Annotated[Real, Field(ge=0.01, le=100)]


class PrivateLogisticSettings(Options):
    clip: Bound = Field(1.0, description="the longest that one patient's gradient may be")
    lr: Positive = Field(2.0, description="the largest step size; much noise makes it smaller")


class PrivateNetworkSettings(Options):
    clip: Bound = Field(2.0, description="the longest that one patient's gradient may be")
    lr: Positive = Field(1.0, description="the largest step size; much noise makes it smaller")
    hidden: Annotated[PositiveCount, Field(le=256)] = Field(16, description="units in the hidden layer")


class PrivateLearner(Learner):
    default_aggregator = "sum"
    families = ("sums",)
    max_rounds = 1000
    #: The ordinary learner of the same model.
    without_noise: ClassVar[type[Learner]]
    #: The step size is this, over the square root of the noise that the whole training leaves in a mean gradient.
    caution: ClassVar[float]

    def __init__(self, cohort: Cohort, job: Job) -> None:
        super().__init__(cohort.take(Patients(cohort.patients).places < MAX_ROWS_A_PATIENT), job)
        task = cohort.task
        self.patients = Patients(self.cohort.patients)
        self.scales = np.array([task.private_scale(feature) for feature in task.features for _ in feature.names])
        #: The scaled design matrix, after a column of ones.
        design = sparse.csr_array(self.cohort.design(), dtype=np.float64) @ sparse.diags_array(self.scales)
        self.inputs = sparse.hstack([np.ones((len(self.cohort), 1)), design], format="csr")
        self.inputs.data = np.nan_to_num(self.inputs.data).clip(-_LARGEST_VALUE, _LARGEST_VALUE)
        #: From the noisy set-up: about how many patients all clinics have, and the mean of `inputs` but for the ones.
        self.total_patients, self.centre = 1.0, np.zeros(1 + len(self.scales))
        #: The deviation of the noise in a total with bound 1 that had the whole budget.
        self.unit_noise = 0.0
        self.step_size = 0.0
        #: The bins for the held-out rows' scores, which calibration chooses.
        self.evaluation_edges = np.zeros(0)
        self.parameters = self.initial()
        self._velocity = np.zeros_like(self.parameters)
        self._course = [self.parameters]

    def payload(self) -> Message:
        raise RunError("a private learner sends nothing without noise; train it with epsilon")

    def receive(self, reply: Reply) -> None:
        raise RunError("a private learner takes only noisy totals; train it with epsilon")

    @abstractmethod
    def initial(self) -> Array:
        """All parameters in one vector, the same at every clinic."""

    @abstractmethod
    def gradient(self) -> Clipped:
        """Of the log-loss at `parameters`, clipped for each patient."""

    def moments(self) -> Clipped:
        """The number of patients, and the sum of their mean rows. Only the rows are clipped, so the count is true."""
        shares = sparse.diags_array(1 / self.patients.rows[self.patients.of_row])
        rows = self.patients.clipped_sum(shares @ self.inputs[:, 1:], math.sqrt(SET_UP_BOUND**2 - 1))
        return Clipped(np.append(len(self.patients), rows.total), SET_UP_BOUND)

    def set_up(self, moments: Array, unit_noise: float) -> None:
        """Takes the noisy total of all clinics' `moments`."""
        self.unit_noise = unit_noise
        deviation = SET_UP_BOUND * unit_noise / math.sqrt(SET_UP_SHARE)
        training_noise = unit_noise / math.sqrt(TRAINING_SHARE)
        self.total_patients = max(float(moments[0]), 3 * deviation, 1.0)
        self.centre = np.where(np.abs(moments) > 3 * deviation, moments, 0) / self.total_patients
        self.centre[0] = 0
        self.step_size = min(self.job.settings.lr, self.caution / math.sqrt(training_noise / self.total_patients))

    def step(self, gradient: Array) -> None:
        """Takes the noisy total of all clinics' `gradient`, with Nesterov's momentum."""
        mean = gradient / self.total_patients
        self._velocity = _MOMENTUM * self._velocity + mean
        self.parameters = self.parameters - self.step_size * (mean + _MOMENTUM * self._velocity)
        self._course.append(self.parameters)

    @property
    def averaged(self) -> Array:
        """The mean over the last half of the steps, in which their noise partly cancels."""
        return np.asarray(np.mean(self._course[(len(self._course) + 1) // 2 :] or self._course, axis=0))

    @cached_property
    def _input_products(self) -> Array:
        return self.patients.products(self.inputs, self.centre)

    def _forward(self, weights: Array) -> Array:
        """The centred inputs times `weights`. They are never written out, since centring would make them dense."""
        return np.asarray(self.inputs @ weights - self.centre @ weights)

    def _backward(self, errors: Array) -> Array:
        """The sum over rows of the centred input times its `errors`."""
        return np.asarray(self.inputs.T @ errors - np.multiply.outer(self.centre, errors.sum(axis=0)))

    def _for_the_design(self, weights: Array) -> tuple[Array, Array]:
        """The weights and biases that do to the design matrix what `weights` do to the centred inputs."""
        return weights[1:].T * self.scales, weights[0] - self.centre @ weights


class PrivateLogisticLearner(PrivateLearner):
    name = "logistic"
    tuned_as = "private logistic"
    without_noise = LogisticLearner
    settings_kind = PrivateLogisticSettings
    default_rounds = 40
    caution = 0.016

    def initial(self) -> Array:
        return np.append(self.cohort.task.first_guess, np.zeros(len(self.scales)))

    def gradient(self) -> Clipped:
        bound, errors = self.job.settings.clip, expit(self._forward(self.parameters)) - self.cohort.labels
        factors = self.patients.row_factors([(self.patients.products(errors), self._input_products)], bound)
        return Clipped(self._backward(factors * errors), bound)

    def predictor(self) -> Linear:
        weights, bias = self._for_the_design(self.averaged)
        return checked(Linear, {"weights": weights, "bias": float(bias)})


class PrivateNetworkLearner(PrivateLearner):
    name = "mlp"
    tuned_as = "private mlp"
    without_noise = NetworkLearner
    settings_kind = PrivateNetworkSettings
    default_rounds = 60
    caution = 0.0045

    def initial(self) -> Array:
        """The first weights say nothing of any row, so they may follow the seed."""
        units, columns = self.job.settings.hidden, 1 + len(self.scales)
        hidden = np.random.default_rng(self.job.seed).uniform(-1, 1, (columns, units)) / math.sqrt(columns)
        output = np.resize([1.0, -1.0], units) / math.sqrt(units)
        return np.concatenate([hidden.ravel(), output, [self.cohort.task.first_guess]])

    def _layers(self, parameters: Array) -> tuple[Array, Array, float]:
        units = self.job.settings.hidden
        return parameters[: -units - 1].reshape(-1, units), parameters[-units - 1 : -1], float(parameters[-1])

    def gradient(self) -> Clipped:
        (hidden, output, bias), products = self._layers(self.parameters), self.patients.products
        active = np.maximum(self._forward(hidden), 0)
        errors = expit(active @ output + bias) - self.cohort.labels
        paths, error_products = (active > 0) * output, products(errors)
        layers = [(error_products * products(paths), self._input_products), (error_products, products(active) + 1)]
        errors *= self.patients.row_factors(layers, self.job.settings.clip)
        parts = [self._backward(errors[:, None] * paths).ravel(), errors @ active, [errors.sum()]]
        return Clipped(np.concatenate(parts), self.job.settings.clip)

    def predictor(self) -> Network:
        hidden, output, bias = self._layers(self.averaged)
        weights, biases = self._for_the_design(hidden)
        first = {"hidden_weights": weights, "hidden_bias": biases}
        return checked(Network, first | {"output_weights": output, "output_bias": bias})


_PRIVATE: list[type[PrivateLearner]] = [PrivateLogisticLearner, PrivateNetworkLearner]
#: By the ordinary learner.
PRIVATE_LEARNERS = {learner.without_noise: learner for learner in _PRIVATE}
