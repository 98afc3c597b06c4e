"""What the models that are trained by gradient descent have in common."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from aggregators.errors import printable
from aggregators.kernels.devices import Array
from aggregators.payloads.fields import NonNegative, Options, PositiveCount
from aggregators.pipeline.contract import Contract
from clients.errors import InputError
from clients.learners.base import LOCAL_STEPS, PLAIN_STEPS, UPDATES, Job, Learner, Predictor
from clients.learners.dialect import Dialect, Parameters, minus
from clients.messages import Message, Mod, Reply
from clients.tasks.cohort import Cohort

MAX_STEPS = 100_000
Steps = Annotated[PositiveCount, Field(le=MAX_STEPS)]
#: Gives what to add to a step's gradient, from the model before the step. A tensor that it leaves out gets nothing.
Term = Callable[[Parameters], Parameters]


class DescentSettings(Options):
    steps: Steps = Field(100, description="local steps a round, at every clinic")
    epochs: Annotated[NonNegative, Field(gt=0, le=1000)] = Field(1.0, description="passes that those steps make")
    prox_mu: NonNegative = Field(0.0, description="FedProx's pull towards the global model")


class DescentLearner(Learner):
    """Works with every dense aggregator: it sends updates where it may, and else whole models."""

    families: ClassVar[tuple[str, ...]] = ("delta", "gradient", "state_dict", "parameters", "vector")
    unpacks_replies = True
    extras: ClassVar[tuple[str, ...]] = ("base_state",)
    abilities: ClassVar[tuple[str, ...]] = (UPDATES, LOCAL_STEPS, PLAIN_STEPS)

    def __init__(self, cohort: Cohort, job: Job) -> None:
        super().__init__(cohort, job)
        self.target, self.outcomes = cohort.task.target, replace(cohort.outcomes, homes=None)
        self.target.require_scale(self.outcomes)
        self.features, self.random = self.matrix(), job.random()
        #: The global model. Tensors that the clinics keep to themselves stay as they began.
        self.model = self.initial()
        #: Training rounds that are completed.
        self.rounds_done = 0
        #: This clinic's own values of those tensors: as of the last reply, and after its latest local training.
        self.personal = self._trained_personal = {name: self.model[name] for name in self._kept_local()}

    def _kept_local(self) -> list[str]:
        patterns, known = self.job.keep_local, {name: self.plain_name(name) for name in self.model}
        listed = printable(", ".join(known.values()), 600)
        for pattern in patterns:
            if not any(_matches(name, pattern) for name in known.values()):
                raise InputError(f"keep_local: no tensor matches '{printable(pattern, 80)}'; the model has {listed}")
        kept = [name for name in self.model if any(_matches(known[name], pattern) for pattern in patterns)]
        if all(name in kept for name in self.trainable):
            raise InputError(f"keep_local: leaves no parameter to share; choose fewer of {listed}")
        return kept

    def plain_name(self, name: str) -> str:
        """What a team calls the tensor that is sent under this name."""
        return name

    @property
    def shared(self) -> Parameters:
        """The part of the global model that clinics send."""
        return {name: values for name, values in self.model.items() if name not in self.personal}

    @property
    def dialect(self) -> Dialect:
        """A dialect refers to its learner, and a cycle would keep the rows in memory. So it is made on each use."""
        return Dialect(self.family_for(self.job.contract) or "", lambda: self.shared, self.cohort.task.column_names)

    def mods(self) -> list[Mod]:
        return [self.dialect]

    def matrix(self) -> Array:
        """The clinic's rows, as the model takes them."""
        return self.cohort.design()

    @abstractmethod
    def initial(self) -> Parameters:
        """The same at every clinic."""

    @abstractmethod
    def descend(self, start: Parameters, batches: Array, term: Term | None) -> Parameters:
        """The local model, after a step from `start` for each line of row numbers in `batches`."""

    @abstractmethod
    def predictor_of(self, model: Parameters) -> Predictor: ...

    def predictor(self) -> Predictor:
        return self.predictor_of(self.model)

    lasting_predictor = predictor

    def personal_predictor(self) -> Predictor | None:
        return self.predictor_of(self.model | self.personal) if self.personal else None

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
        settings, scale = self.job.settings, self.target.step_scale
        return np.minimum(scale * settings.l2 * factors / max(self.job.total_rows, 1), 1 / settings.lr)

    @property
    def slowdown(self) -> float:
        """The step size falls to a tenth over the run, so that the last rounds average out the batches' noise."""
        return 1 - 0.9 * self.rounds_done / max(self.job.rounds - 1, 1)

    @property
    def step_size(self) -> float:
        return float(self.job.settings.lr * self.slowdown)

    def update_on(self, rows: Array, steps: int | None = None, term: Term | None = None) -> Parameters:
        """How far a round of local training on these rows moves the shared tensors."""
        settings = self.job.settings
        steps, batch = steps or settings.steps, int(np.clip(len(rows) * settings.epochs // settings.steps, 16, 4096))
        passes = -(-steps * batch // len(rows))
        order = np.concatenate([self.random.permutation(rows) for _ in range(passes)])
        local = self.descend(self.model | self.personal, order[: steps * batch].reshape(steps, batch), term)
        self._trained_personal = {name: local.pop(name) for name in self.personal}
        return minus(local, self.model)

    def standstill(self) -> Parameters:
        """The update of a clinic that has not trained."""
        return minus(self.shared, self.model)

    @property
    def _server_steps(self) -> bool:
        return "base_state" in self.job.contract.fields

    def message(self, update: Parameters, field: str = "delta") -> Message:
        """A server optimizer keeps the model itself, so the first message brings it the starting weights."""
        return {field: update} | ({"base_state": self.shared} if self._server_steps and self.rounds_done == 0 else {})

    def payload(self) -> Message:
        if self.dialect.family == "gradient":
            return self.message(self.gradient(), "gradient")
        return self.message(self.update_on(np.arange(len(self.cohort))))

    def receive(self, reply: Reply) -> None:
        self.model = self.model | self.dialect.global_model(reply, self._server_steps)
        if all(np.isfinite(values).all() for values in self._trained_personal.values()):  # no aggregator checks these
            self.personal = self._trained_personal
        self.rounds_done += 1


def _matches(name: str, pattern: str) -> bool:
    """With a dot in front too, so that *.norm.* finds a layer called norm at the top of a module."""
    return fnmatchcase(name, pattern) or fnmatchcase(f".{name}", pattern)
