"""A torch network: our MLP, or a team's own module."""

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import Field, model_validator

from aggregators import unpack
from aggregators.errors import printable
from aggregators.payloads.envelope import Bounded, Reals
from aggregators.payloads.fields import NonNegative, Options, Positive, PositiveCount, Real
from aggregators.rules.devices import Array
from clients.activations import PROBE_ROWS, oui
from clients.errors import InputError
from clients.families.base import Job, Predictor, checked
from clients.families.descent import DescentLearner, DescentSettings, Parameters
from clients.tables.cohort import Cohort
from clients.tables.vocabulary import COLUMN_NAMES

_TORCH = threading.Lock()
_MAX_GRADIENT_NORM = 5.0


@contextmanager
def _seeded(seed: int) -> Iterator[Any]:
    """torch's random numbers and thread count are global, and simulated clinics share one process."""
    with _TORCH:
        import torch

        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(seed)
                yield torch
        finally:
            torch.set_num_threads(threads)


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
        shapes = (self.hidden_weights.shape, self.hidden_bias.shape, self.output_weights.shape)
        if shapes != ((units, len(COLUMN_NAMES)), (units,), (units,)):
            raise ValueError("the layers' shapes do not fit one another or the encoding")
        return self

    def _scores(self, cohort: Cohort) -> Array:
        hidden = np.maximum(cohort.design() @ self.hidden_weights.T + self.hidden_bias, 0)
        scores: Array = hidden @ self.output_weights + self.output_bias
        return scores


class OwnNetwork(Predictor):
    """A team's module. It is code, so it cannot be saved without pickle: save `module.state_dict()`."""

    kind = "own-network"
    module: Any

    def _scores(self, cohort: Cohort) -> Array:
        with _seeded(0) as torch, torch.no_grad():
            scores: Array = _logits(self.module.eval(), torch.from_numpy(cohort.design())).double().numpy()
        return scores


def _logits(module: Any, features: Any) -> Any:
    output = module(features)
    if output.shape == (len(features), 2):
        return output[:, 1] - output[:, 0]
    if output.numel() != len(features):
        raise InputError("the module must return one logit a row (or two, one a class)")
    return output.reshape(-1)


class OwnNetworkSettings(DescentSettings):
    lr: Positive = Field(1.0, description="the first round's local step size")
    l2: NonNegative = Field(40.0, description="the penalty l2/2 |W|^2 on the loss summed over all clinics")


class NetworkSettings(OwnNetworkSettings):
    hidden: Annotated[PositiveCount, Field(le=4096)] = Field(64, description="units in the hidden layer")
    dropout: Annotated[Real, Field(ge=0, lt=1)] = Field(0.2, description="of the hidden units, in training")


class NetworkLearner(DescentLearner):
    """A torch network with one hidden layer, averaged."""

    name = "mlp"
    default_aggregator = "fedavg"
    settings_kind: ClassVar[type[Options]] = NetworkSettings
    families = ("delta", "state_dict", "parameters", "vector")
    adaptive_lr = 0.01

    def __init__(self, cohort: Cohort, job: Job) -> None:
        with _seeded(job.seed) as torch:
            self.module = self.build(torch.nn, job)
        super().__init__(cohort, job)
        self.probe = self.features[job.random().permutation(len(cohort))[:PROBE_ROWS]]

    def build(self, nn: Any, job: Job) -> Any:
        units = job.settings.hidden
        module = nn.Sequential(
            nn.Linear(len(COLUMN_NAMES), units),
            nn.ReLU(),
            nn.Dropout(job.settings.dropout),
            nn.Linear(units, 1),
        )
        nn.init.constant_(module[3].bias, -2.0)
        return module

    def initial(self) -> Parameters:
        return dict(unpack(self.module.state_dict()))

    @property
    def trainable(self) -> list[str]:
        return [name for name, parameter in self.module.named_parameters() if parameter.requires_grad]

    def _load(self, torch: Any, module: Any) -> Any:
        module.load_state_dict({name: torch.tensor(values) for name, values in self.model.items()})
        return module

    def descend(self, rows: Array, lr: float, correction: Parameters) -> Parameters:
        decay = float(self.decay())
        pull = lr * self.job.settings.prox_mu  # applied implicitly, which is stable for any mu
        with _seeded(int(self.random.integers(2**62))) as torch:
            named = dict(self._load(torch, self.module).train().named_parameters())
            parameters = [named[name] for name in self.trainable]
            drifts = [torch.tensor(pull * self.model[name] - lr * correction.get(name, 0)) for name in self.trainable]
            for batch in rows:
                logits = _logits(self.module, torch.from_numpy(self.features[batch]))
                labels = torch.from_numpy(self.cohort.labels[batch]).float()
                loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, labels)
                gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
                with torch.no_grad():
                    norm = sum(float(gradient.square().sum()) for gradient in gradients) ** 0.5
                    step = lr / max(norm / _MAX_GRADIENT_NORM, 1)
                    for parameter, gradient, drift in zip(parameters, gradients, drifts, strict=True):
                        parameter.mul_(1 - lr * decay * (parameter.ndim > 1)).sub_(gradient, alpha=step)
                        parameter.add_(drift).div_(1 + pull)
            return self.initial()

    def oui(self) -> float:
        with _seeded(0):
            return oui(self.module, np.resize(self.probe, (PROBE_ROWS, len(COLUMN_NAMES))))

    def predictor(self) -> Predictor:
        hidden_weights, hidden_bias, output_weights, output_bias = self.model.values()
        hidden = {"hidden_weights": hidden_weights, "hidden_bias": hidden_bias}
        return checked(Network, hidden | {"output_weights": output_weights[0], "output_bias": output_bias[0]})


class OwnNetworkLearner(NetworkLearner):
    """A team's own torch module, from the design matrix to one logit a row."""

    name = "own-network"
    settings_kind = OwnNetworkSettings

    @classmethod
    def vet(cls, template: Any) -> None:
        with _seeded(0) as torch:
            try:
                output = copy.deepcopy(template).cpu().float().eval()(torch.zeros(3, len(COLUMN_NAMES)))
            except RuntimeError as error:
                raise InputError(
                    f"the module cannot take rows of {len(COLUMN_NAMES)} columns ({printable(error)}); "
                    "start it with len(clients.COLUMN_NAMES) inputs"
                ) from None
        last = getattr(output, "grad_fn", None)
        while last is not None and last.name().startswith(("Squeeze", "Unsqueeze", "View", "Select", "Slice")):
            last = last.next_functions[0][0]
        if last is not None and last.name().startswith(("Sigmoid", "Softmax")):
            raise InputError("the module returns probabilities, but must return logits; remove its sigmoid or softmax")

    def build(self, nn: Any, job: Job) -> Any:
        return copy.deepcopy(job.template).cpu().float()

    def predictor(self) -> Predictor:
        with _seeded(0) as torch:
            return OwnNetwork(module=self._load(torch, copy.deepcopy(self.module)))
