"""The client side of every dense aggregator, shared by the models that are trained by gradient descent."""

from abc import abstractmethod
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from aggregators import DenseAggregator, pack
from aggregators.dense.families import DensePayload
from aggregators.dense.optimizers import Adagrad, Adam, GradientStep, Scaffold
from aggregators.dense.weightings import Crowd, FedCRF, FedOUI
from aggregators.errors import PayloadError
from aggregators.kernels.devices import Array
from aggregators.payloads.codec import Decoder
from aggregators.payloads.fields import NonNegative, Options, PositiveCount
from aggregators.payloads.limits import Limits
from aggregators.pipeline.aggregator import Aggregator
from aggregators.sdk import AppAggregator
from clients.learners.base import Job, Learner, checked
from clients.mods import fedcrf
from clients.tables.cohort import Cohort
from clients.us130.vocabulary import COLUMN_NAMES

Parameters = dict[str, Array]
Steps = Annotated[PositiveCount, Field(le=100_000)]


class DescentSettings(Options):
    steps: Steps = Field(100, description="local steps a round, at every clinic")
    epochs: Annotated[NonNegative, Field(gt=0, le=1000)] = Field(1.0, description="passes that those steps make")
    prox_mu: NonNegative = Field(0.0, description="FedProx's pull towards the global model")


def uses(aggregator: AppAggregator, part: type) -> bool:
    kinds = (getattr(aggregator, name, None) for name in ("optimizer_kind", "weighting_kind"))
    return any(kind is not None and issubclass(kind, part) for kind in kinds)


def minus(first: Parameters, second: Parameters) -> Parameters:
    """Bool buffers have no difference, and travel as they are."""
    return {name: v if v.dtype == bool else np.asarray(v - second[name]) for name, v in first.items()}


def plus(first: Parameters, second: Parameters) -> Parameters:
    return {name: second[name] if v.dtype == bool else np.asarray(v + second.get(name, 0)) for name, v in first.items()}


class DescentLearner(Learner):
    """Sends its work in whichever family the aggregator takes: updates if it may, else whole models."""

    #: The families that it can speak, best first.
    families: ClassVar[tuple[str, ...]] = ("delta", "gradient", "state_dict", "parameters", "vector")
    #: The server's step size under FedAdam and FedYogi.
    adaptive_lr: ClassVar[float]
    #: The same under `gradient_step`.
    gradient_lr: ClassVar[float]

    def __init__(self, cohort: Cohort, job: Job) -> None:
        super().__init__(cohort, job)
        self.features, self.random = cohort.design(), job.random()
        self.family = self._family(job.aggregator) or ""
        self.model = self.initial()
        self.exchanges = 0
        self._server_control: Parameters = {}
        self._own_control: Parameters = {}
        self._control_change: Parameters = {}

    @abstractmethod
    def initial(self) -> Parameters:
        """The same at every clinic."""

    @abstractmethod
    def descend(self, rows: Array, lr: float, correction: Parameters) -> Parameters:
        """The local model, after a step from `self.model` for each row of batch indices in `rows`."""

    def gradient(self) -> Parameters:
        """Of the regularized mean loss at `self.model`."""
        raise NotImplementedError

    def oui(self) -> float:
        raise NotImplementedError

    @property
    def trainable(self) -> list[str]:
        return list(self.model)

    @classmethod
    def _family(cls, aggregator: AppAggregator) -> str | None:
        if isinstance(aggregator, Aggregator) and not isinstance(aggregator, DenseAggregator):
            return None
        taken = getattr(aggregator, "families", ("vector",))
        return next((family for family in cls.families if family in taken), None)

    @classmethod
    def misfit(cls, aggregator: AppAggregator) -> str | None:
        if uses(aggregator, FedOUI) and cls.oui is DescentLearner.oui:
            return "FedOUI reads a hidden layer's activations, and this model has no hidden layer"
        return None if cls._family(aggregator) else "it takes other payloads"

    @classmethod
    def rounds_for(cls, aggregator: AppAggregator) -> int:
        return 200 if uses(aggregator, GradientStep) else cls.default_rounds

    @classmethod
    def setup_exchanges(cls, aggregator: AppAggregator) -> int:
        return 2 if uses(aggregator, FedCRF) else 0

    @classmethod
    def options_for(cls, aggregator: AppAggregator, rounds: int, seed: int) -> dict[str, Any]:
        if uses(aggregator, Adagrad):
            return {"lr": cls.adaptive_lr * (1 if uses(aggregator, Adam) else 5), "beta1": 0.5, "tau": 1e-3}
        if uses(aggregator, GradientStep):
            return {"lr": cls.gradient_lr}
        return {"horizon": rounds} if uses(aggregator, Crowd) else {}

    def decay(self, factors: Array | float = 1.0) -> Any:
        """The penalty on the mean loss, held to where a step cannot overshoot zero."""
        settings = self.job.settings
        return np.minimum(settings.l2 * factors / max(self.job.total_rows, 1), 1 / settings.lr)

    @property
    def _round(self) -> int:
        """Training rounds completed; negative during set-up."""
        return self.exchanges - self.setup_exchanges(self.job.aggregator)

    @property
    def _server_steps(self) -> bool:
        return getattr(self.job.aggregator, "optimizer_kind", None) is not None

    def payload(self) -> dict[str, Any]:
        if self._round < 0:
            return fedcrf.setup_payload(self.features, self.cohort, self.centres, self.job.seed)
        everyone = np.arange(len(self.cohort))
        honest = self.gradient() if self.family == "gradient" else self._update(everyone)
        payload = {"oui": self.oui()} if uses(self.job.aggregator, FedOUI) else {}
        update = self.job.conduct.update(honest, self._update)
        fields = self._written(update if self.family in ("delta", "gradient") else plus(self.model, update))
        if self._server_steps and self._round == 0:
            fields["base_state"] = pack(self.model)
        if uses(self.job.aggregator, Scaffold):
            # Option II of the paper: c_k becomes the mean gradient along the local path.
            path = self._lr * self.job.settings.steps
            change = {name: -update[name] / path - self._server_control.get(name, 0) for name in self.trainable}
            self._control_change, fields["control_delta"] = change, pack(change)
        return payload | fields

    @property
    def _lr(self) -> float:
        """Falls to a tenth over the run, so that the last rounds average out the batches' noise."""
        return float(self.job.settings.lr * (1 - 0.9 * self._round / max(self.job.rounds - 1, 1)))

    def _update(self, rows: Array) -> Parameters:
        settings = self.job.settings
        batch = int(np.clip(len(rows) * settings.epochs // settings.steps, 16, 4096))
        passes = -(-settings.steps * batch // len(rows))
        order = np.concatenate([self.random.permutation(rows) for _ in range(passes)])
        batches = order[: settings.steps * batch].reshape(settings.steps, batch)
        correction = {name: c - self._own_control.get(name, 0) for name, c in self._server_control.items()}
        return minus(self.descend(batches, self._lr, correction), self.model)

    def _written(self, tensors: Parameters) -> dict[str, Any]:
        if self.family == "coef":
            coef = dict(zip(COLUMN_NAMES, tensors["weights"].tolist(), strict=True))
            return {"coef": coef, "intercept": float(tensors["bias"])}
        if self.family == "weights":
            return dict(pack(tensors))
        if self.family == "vector":
            return {"vector": np.concatenate([values.ravel() for values in tensors.values()], dtype=float)}
        return {self.family: pack(tensors)}

    def _read(self, reply: dict[str, Any], family: str, names: list[str]) -> Parameters:
        fields = {"coef": ["coef", "intercept"], "weights": ["weights", "bias"]}.get(family, [family])
        found = checked(DensePayload, {field: reply.get(field) for field in fields})
        found.screen(Decoder(Limits()))
        tensors = {key.name or key.field: tensor.values for key, tensor in found.tensors.items()}
        if found.coef and "intercept" in tensors:
            weights = np.array([found.coef[name] for name in COLUMN_NAMES if name in found.coef])
            tensors = {"weights": weights, "bias": tensors["intercept"]}
        sizes = [self.model[name].size for name in names]
        if "vector" in tensors and tensors["vector"].shape == (sum(sizes),):
            pieces = np.split(tensors["vector"], np.cumsum(sizes)[:-1])
            tensors = {name: piece.reshape(self.model[name].shape) for name, piece in zip(names, pieces, strict=True)}
        if {name: values.shape for name, values in tensors.items()} != {name: self.model[name].shape for name in names}:
            raise PayloadError(f"{family}: is missing, or does not have this model's tensors and shapes")
        return {name: tensors[name].astype(self.model[name].dtype) for name in names}

    def receive(self, reply: dict[str, Any], accepted: bool) -> None:
        if self._round == -2:
            self.centres = fedcrf.read_centres(reply)
        elif self._round >= 0:
            family = "state_dict" if self._server_steps else self.family
            tensors = self._read(reply, family, list(self.model))
            self.model = plus(self.model, tensors) if family == "delta" else tensors
            if uses(self.job.aggregator, Scaffold):
                self._server_control = self._read({"delta": reply.get("control")}, "delta", self.trainable)
                if accepted:  # the server's c holds only the changes that it took
                    self._own_control = plus(self._control_change, self._own_control)
        self.exchanges += 1
