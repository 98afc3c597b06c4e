"""What the models that are trained by gradient descent have in common."""

from abc import abstractmethod
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from aggregators.kernels.devices import Array
from aggregators.payloads.fields import NonNegative, Options, PositiveCount
from aggregators.pipeline.contract import Contract
from clients.learners.base import Job, Learner
from clients.learners.dialect import Dialect, Parameters, minus
from clients.messages import Message, Reply
from clients.tasks.cohort import Cohort

Steps = Annotated[PositiveCount, Field(le=100_000)]


class DescentSettings(Options):
    steps: Steps = Field(100, description="local steps a round, at every clinic")
    epochs: Annotated[NonNegative, Field(gt=0, le=1000)] = Field(1.0, description="passes that those steps make")
    prox_mu: NonNegative = Field(0.0, description="FedProx's pull towards the global model")


class DescentLearner(Learner):
    """Works with every dense aggregator: it sends updates where it may, and else whole models."""

    families: ClassVar[tuple[str, ...]] = ("delta", "gradient", "state_dict", "parameters", "vector")
    unpacks_replies = True
    extras: ClassVar[tuple[str, ...]] = ("base_state", "control_delta", "prototypes", "cells")

    def __init__(self, cohort: Cohort, job: Job) -> None:
        super().__init__(cohort, job)
        self.features, self.random = self.matrix(), job.random()
        self.model = self.initial()
        #: Training rounds that are completed.
        self.rounds_done = 0
        #: Added to the gradient in every local step. SCAFFOLD's mod sets it.
        self.correction: Parameters = {}

    @property
    def dialect(self) -> Dialect:
        """A dialect refers to its learner, and a cycle would keep the rows in memory. So it is made on each use."""
        return Dialect(self.family_for(self.job.contract) or "", lambda: self.model, self.cohort.task.column_names)

    def matrix(self) -> Array:
        """The clinic's rows, as the model takes them."""
        return self.cohort.design()

    @abstractmethod
    def initial(self) -> Parameters:
        """The same at every clinic."""

    @abstractmethod
    def descend(self, rows: Array, lr: float, correction: Parameters) -> Parameters:
        """The local model, after a step from `self.model` for each row of batch indices in `rows`."""

    def gradient(self) -> Parameters:
        """Of the regularized mean loss at `self.model`."""
        raise NotImplementedError

    @property
    def trainable(self) -> list[str]:
        return list(self.model)

    @classmethod
    def rounds_for(cls, contract: Contract) -> int:
        """A round of gradients is a single step, where a round of updates is many."""
        return 200 if cls.family_for(contract) == "gradient" else cls.default_rounds

    def decay(self, factors: Array | float = 1.0) -> Any:
        """The penalty on the mean loss. It is capped at 1 / lr, or a step could carry a weight past zero."""
        settings = self.job.settings
        return np.minimum(settings.l2 * factors / max(self.job.total_rows, 1), 1 / settings.lr)

    @property
    def slowdown(self) -> float:
        """The step size falls to a tenth over the run, so that the last rounds average out the batches' noise."""
        return 1 - 0.9 * self.rounds_done / max(self.job.rounds - 1, 1)

    @property
    def step_size(self) -> float:
        return float(self.job.settings.lr * self.slowdown)

    def update_on(self, rows: Array) -> Parameters:
        """How far a round of local training on these rows moves the global model."""
        settings = self.job.settings
        batch = int(np.clip(len(rows) * settings.epochs // settings.steps, 16, 4096))
        passes = -(-settings.steps * batch // len(rows))
        order = np.concatenate([self.random.permutation(rows) for _ in range(passes)])
        batches = order[: settings.steps * batch].reshape(settings.steps, batch)
        return minus(self.descend(batches, self.step_size, self.correction), self.model)

    @property
    def _server_steps(self) -> bool:
        return "base_state" in self.job.contract.fields

    def payload(self) -> Message:
        if self.dialect.family == "gradient":
            message = {"gradient": self.gradient()}
        else:
            message = {"delta": self.update_on(np.arange(len(self.cohort)))}
        if self._server_steps and self.rounds_done == 0:
            message["base_state"] = self.model
        return message

    def receive(self, reply: Reply) -> None:
        self.model = self.dialect.global_model(reply, self._server_steps)
        self.rounds_done += 1
