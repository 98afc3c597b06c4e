"""Our network with one hidden layer, and the plain gradient steps that train any torch module."""

from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import Field, model_validator

from aggregators import unpack
from aggregators.errors import PayloadError
from aggregators.kernels.devices import Array, TorchDevice, cuda_available
from aggregators.payloads.envelope import Bounded, Reals
from aggregators.payloads.fields import NonNegative, Options, Positive, PositiveCount, Real
from clients.learners.base import TORCH, Job, Predictor
from clients.learners.descent import DescentLearner, DescentSettings, Steps, Term
from clients.learners.dialect import Parameters
from clients.learners.networks.modules import one_logit_a_row, seeded, trained_on_the_gpu
from clients.messages import checked
from clients.tasks.cohort import Cohort
from clients.tasks.task import Task

_MAX_GRADIENT_NORM = 5.0


class Network(Predictor):
    """One hidden layer of ReLU units. Predicting needs no torch."""

    kind = "network"
    hidden_weights: Reals
    hidden_bias: Reals
    output_weights: Reals
    output_bias: Bounded

    @model_validator(mode="after")
    def _layers_fit(self) -> Self:
        units = self.hidden_bias.size
        if {self.hidden_weights.shape[:-1], self.hidden_bias.shape, self.output_weights.shape} != {(units,)}:
            raise ValueError("the layers' shapes do not fit one another")
        return self

    def require_fit(self, task: Task) -> None:
        if self.hidden_weights.shape[1] != len(task.column_names):
            raise PayloadError(f"hidden_weights: must have {len(task.column_names)} columns")

    def log_odds(self, cohort: Cohort) -> Array:
        hidden = np.maximum(cohort.design() @ self.hidden_weights.T + self.hidden_bias, 0)
        scores: Array = hidden @ self.output_weights + self.output_bias
        return scores


class PlainStepSettings(DescentSettings):
    steps: Steps = Field(30, description="local steps a round, at every clinic")
    lr: Positive = Field(0.1, description="the first round's local step size")
    l2: NonNegative = Field(3.0, description="the penalty l2/2 |W|^2 on the loss summed over all clinics")


class NetworkSettings(PlainStepSettings):
    hidden: Annotated[PositiveCount, Field(le=4096)] = Field(64, description="units in the hidden layer")
    dropout: Annotated[Real, Field(ge=0, lt=1)] = Field(0.2, description="of the hidden units, in training")


class NetworkLearner(DescentLearner):
    """A torch network with one hidden layer, averaged."""

    name = "mlp"
    default_aggregator = "fedavg"
    settings_kind: ClassVar[type[Options]] = NetworkSettings
    families = ("delta", "state_dict", "parameters", "vector")
    abilities: ClassVar[tuple[str, ...]] = (*DescentLearner.abilities, TORCH)
    tuned_as = "mlp"

    def __init__(self, cohort: Cohort, job: Job) -> None:
        with seeded(job.seed) as torch:
            self.module = self.build(torch.nn, job, cohort.task)
        self.trained_on = "cuda" if job.device != "cpu" and cuda_available() else "cpu"
        super().__init__(cohort, job)

    def build(self, nn: Any, job: Job, task: Task) -> Any:
        units = job.settings.hidden
        module = nn.Sequential(
            nn.Linear(len(task.column_names), units),
            nn.ReLU(),
            nn.Dropout(job.settings.dropout),
            nn.Linear(units, 1),
        )
        nn.init.constant_(module[3].bias, task.first_guess)
        return module

    def initial(self) -> Parameters:
        return dict(unpack(self.module.state_dict()))

    @property
    def trainable(self) -> list[str]:
        return [name for name, parameter in self.module.named_parameters() if parameter.requires_grad]

    def _load(self, torch: Any, module: Any, model: Parameters) -> Any:
        module.load_state_dict({name: torch.tensor(values) for name, values in model.items()})
        return module

    def arguments(self, rows: Any) -> tuple[Any, ...]:
        """For the module, from a tensor of rows of `features`."""
        return (rows,)

    def batch_loss(self, torch: Any, module: Any, batch: Array) -> Any:
        scores = one_logit_a_row(module(*self.arguments(self.on_device(torch, self.features[batch]))), len(batch))
        outcomes = self.outcomes.take(batch)
        return self.target.batch_loss(torch, scores, outcomes, lambda values: self.on_device(torch, values).float())

    def on_device(self, torch: Any, values: Array) -> Any:
        return torch.as_tensor(values, device=self.trained_on)

    def added(self, term: Term | None, start: Parameters, parameters: dict[str, Any]) -> Parameters:
        """What `term` adds to the gradient at the module's current `parameters`."""
        return term(start | {name: one.numpy(force=True) for name, one in parameters.items()}) if term else {}

    def descend(self, start: Parameters, batches: Array, term: Term | None) -> Parameters:
        def train(torch: Any, module: Any) -> None:
            self.take_steps(torch, self._load(torch, module, start).train(), start, batches, term)

        seed = int(self.random.integers(2**62))
        if self.trained_on == "cuda":
            try:
                self.module = trained_on_the_gpu(self.module, seed, train)
                return self.initial()
            except Exception as error:  # a mistake in a team's code is raised again on the CPU
                self.fallback_note = TorchDevice("cuda").fallback_note(error, "the rest of a clinic's training")
                self.trained_on = "cpu"
                self.notes.append(self.fallback_note)
        with seeded(seed) as torch:
            train(torch, self.module)
            return self.initial()

    def take_steps(self, torch: Any, module: Any, start: Parameters, batches: Array, term: Term | None) -> None:
        """Trains `module`, which is on the device and holds `start`."""
        decay = float(self.decay())
        # A plain step on FedProx's term overshoots if mu is large. Dividing by 1 + pull, below, never does.
        lr, pull = self.step_size, self.step_size * self.job.settings.prox_mu
        trained = {name: one for name, one in module.named_parameters() if one.requires_grad}
        for batch in batches:
            loss = self.batch_loss(torch, module, batch)
            gradients = torch.autograd.grad(loss, [*trained.values()], materialize_grads=True)
            added = self.added(term, start, trained)
            with torch.no_grad():
                # Reading a number from a GPU waits for all its work, so they are read together.
                norm = sum(torch.stack([gradient.square().sum() for gradient in gradients]).tolist()) ** 0.5
                step = lr / max(norm / _MAX_GRADIENT_NORM, 1)
                for (name, parameter), gradient in zip(trained.items(), gradients, strict=True):
                    if parameter.ndim > 1:  # biases and normalization scales are not penalized
                        parameter.mul_(1 - lr * decay)
                    parameter.sub_(gradient, alpha=step)
                    if pull or added:
                        shift = pull * start[name] - lr * added.get(name, 0)
                        parameter.add_(self.on_device(torch, shift)).div_(1 + pull)

    def predictor_of(self, model: Parameters) -> Predictor:
        hidden_weights, hidden_bias, output_weights, output_bias = model.values()
        hidden = {"hidden_weights": hidden_weights, "hidden_bias": hidden_bias}
        return checked(Network, hidden | {"output_weights": output_weights[0], "output_bias": output_bias[0]})
