"""A torch network: our MLP, or a team's own module."""

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import Field, model_validator

from aggregators import unpack
from aggregators.dense.buffers import is_buffer
from aggregators.errors import PayloadError, printable
from aggregators.kernels.devices import Array
from aggregators.payloads.envelope import Bounded, Reals
from aggregators.payloads.fields import NonNegative, Options, Positive, PositiveCount, Real
from aggregators.payloads.limits import Limits
from aggregators.pipeline.contract import Contract
from clients.errors import InputError
from clients.learners.base import Job, Predictor
from clients.learners.descent import DescentLearner, DescentSettings, Steps
from clients.learners.dialect import Parameters
from clients.messages import checked
from clients.mods.fedoui import PROBE_ROWS, oui
from clients.tables.cohort import Cohort
from clients.tables.task import Task

_TORCH = threading.Lock()
_MAX_GRADIENT_NORM = 5.0
_TRIAL_ROWS = 3
_RESHAPING = ("Squeeze", "Unsqueeze", "View", "Select", "Slice")


@contextmanager
def _seeded(seed: int) -> Iterator[Any]:
    """Gives torch, seeded and on one thread.

    Its random numbers and thread count are global, and simulated clinics share one process. So the
    clinics take turns, and each puts both back as it found them.
    """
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
        if {self.hidden_weights.shape[:-1], self.hidden_bias.shape, self.output_weights.shape} != {(units,)}:
            raise ValueError("the layers' shapes do not fit one another")
        return self

    def require_fit(self, task: Task) -> None:
        if self.hidden_weights.shape[1] != len(task.column_names):
            raise PayloadError(f"hidden_weights: must have {len(task.column_names)} columns")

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
    return _one_logit_a_row(module(features), len(features))


def _one_logit_a_row(output: Any, rows: int) -> Any:
    if not hasattr(output, "numel"):
        raise InputError(f"the module returns a {type(output).__name__}; return one tensor, with one logit a row")
    if output.shape == (rows, 2):
        return output[:, 1] - output[:, 0]
    if output.numel() != rows:
        raise InputError("the module must return one logit a row (or two, one a class)")
    return output.reshape(-1)


class OwnNetworkSettings(DescentSettings):
    steps: Steps = Field(30, description="local steps a round, at every clinic")
    lr: Positive = Field(0.1, description="the first round's local step size")
    l2: NonNegative = Field(3.0, description="the penalty l2/2 |W|^2 on the loss summed over all clinics")


class NetworkSettings(OwnNetworkSettings):
    hidden: Annotated[PositiveCount, Field(le=4096)] = Field(64, description="units in the hidden layer")
    dropout: Annotated[Real, Field(ge=0, lt=1)] = Field(0.2, description="of the hidden units, in training")


class NetworkLearner(DescentLearner):
    """A torch network with one hidden layer, averaged."""

    name = "mlp"
    default_aggregator = "fedavg"
    settings_kind: ClassVar[type[Options]] = NetworkSettings
    families = ("delta", "state_dict", "parameters", "vector")
    signals = ("loss", "oui")
    tuned_as = "mlp"

    def __init__(self, cohort: Cohort, job: Job) -> None:
        with _seeded(job.seed) as torch:
            self.module = self.build(torch.nn, job, cohort.task)
        super().__init__(cohort, job)
        self.probe = self.features[job.random().permutation(len(cohort))[:PROBE_ROWS]]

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

    def _load(self, torch: Any, module: Any) -> Any:
        # Not strict, because a team's module may have entries that are never sent.
        module.load_state_dict({name: torch.tensor(values) for name, values in self.model.items()}, strict=False)
        return module

    def descend(self, rows: Array, lr: float, correction: Parameters) -> Parameters:
        decay = float(self.decay())
        # A plain step on FedProx's term overshoots if mu is large. Dividing by 1 + pull, below, never does.
        pull = lr * self.job.settings.prox_mu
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
                        if parameter.ndim > 1:  # biases and normalization scales are not penalized
                            parameter.mul_(1 - lr * decay)
                        parameter.sub_(gradient, alpha=step)
                        parameter.add_(drift).div_(1 + pull)
            return self.initial()

    def oui(self) -> float:
        with _seeded(0):
            return oui(self.module, np.resize(self.probe, (PROBE_ROWS, self.features.shape[1])))

    def predictor(self) -> Predictor:
        hidden_weights, hidden_bias, output_weights, output_bias = self.model.values()
        hidden = {"hidden_weights": hidden_weights, "hidden_bias": hidden_bias}
        return checked(Network, hidden | {"output_weights": output_weights[0], "output_bias": output_bias[0]})


def _copied(torch: Any, module: Any) -> Any:
    """A deep copy.

    The old `weight_norm`, `spectral_norm` and pruning keep a computed weight on the layer, which torch
    refuses to copy. They compute it again in every forward pass, so the copy only needs its values.
    """
    computed = {
        id(value): value.detach().clone()
        for layer in module.modules()
        for value in vars(layer).values()
        if torch.is_tensor(value) and not value.is_leaf
    }
    try:
        return copy.deepcopy(module, computed)
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"each clinic needs a copy of the module, but copy.deepcopy fails ({printable(error)}); "
            "keep no open file, lock or undetached result in its attributes"
        ) from error


def _trial_output(torch: Any, module: Any, task: Task) -> Any:
    width = len(task.column_names)
    try:
        return module.eval()(torch.zeros(_TRIAL_ROWS, width))
    except Exception as error:  # a team's forward() may raise anything
        raise InputError(
            f"the module cannot take rows of {width} columns ({type(error).__name__}: {printable(error)}); "
            "its forward() gets one float32 matrix, with len(task.column_names) columns"
        ) from error


def _working_copy(torch: Any, template: Any, task: Task) -> Any:
    module = _copied(torch, template).cpu().float()
    if any(map(torch.nn.parameter.is_lazy, [*module.parameters(), *module.buffers()])):
        _trial_output(torch, module, task)  # a lazy layer makes its weights when it first sees rows
    return module


def _sendable(module: Any) -> Parameters:
    """The entries of the `state_dict` that an aggregator takes: real numbers, finite and not huge."""
    entries = {}
    for name, value in module.state_dict().items():
        with suppress(PayloadError):
            values = unpack({name: value})[name]
            if (np.abs(values.astype(float)) <= Limits().max_magnitude).all():
                entries[name] = values
    return entries


class OwnNetworkLearner(NetworkLearner):
    """A team's own torch module, from the design matrix to one logit a row.

    Entries of its `state_dict` that cannot be averaged, such as a mask of -inf or a dict from
    `get_extra_state`, are not sent. Each clinic keeps its own.
    """

    name = "own-network"
    settings_kind = OwnNetworkSettings

    def __init__(self, cohort: Cohort, job: Job) -> None:
        super().__init__(cohort, job)
        if unsent := [name for name in self.module.state_dict() if name not in self._sent]:
            self.notes.append(
                f"the module's {printable(', '.join(unsent), 200)} cannot be averaged (not numbers, not finite, or "
                "huge), so each clinic keeps its own; that is right for constants, but keep what is learned "
                "in parameters or finite buffers"
            )

    @classmethod
    def validate_template(cls, template: Any, task: Task) -> None:
        with _seeded(0) as torch:
            module = _working_copy(torch, template, task)
            sendable = _sendable(module)
            output = _trial_output(torch, module, task)
        _one_logit_a_row(output, _TRIAL_ROWS)
        trained = [name for name, parameter in module.named_parameters() if parameter.requires_grad]
        if not trained:
            raise InputError("the module has nothing to train; give it a parameter with requires_grad=True")
        if unsendable := [name for name in trained if name not in sendable]:
            raise InputError(
                f"the module's parameter {printable(unsendable[0])} must start as finite real numbers, up to "
                f"{Limits().max_magnitude:g}; initialize it again, or use register_buffer for a constant such as a mask"
            )
        # Autograd records the operations behind the output. Look past those that only reshape it.
        last = output.grad_fn
        while last is not None and last.name().startswith(_RESHAPING):
            last = last.next_functions[0][0]
        if last is not None and last.name().startswith(("Sigmoid", "Softmax")):
            raise InputError("the module returns probabilities, but must return logits; remove its sigmoid or softmax")

    @classmethod
    def wishes(cls, contract: Contract, rounds: int, seed: int, template: Any, task: Task) -> dict[str, Any]:
        wishes = super().wishes(contract, rounds, seed, template, task)
        if "buffers" in contract.options:  # the server knows only the usual names, such as running_var
            wishes["buffers"] = ",".join(name for name in cls.buffer_names(template, task) if not is_buffer(name))
        return wishes

    @classmethod
    def buffer_names(cls, template: Any, task: Task) -> list[str]:
        """The float tensors that a clinic sends for the module `template`, and that are not parameters.

        They are measured, not learned, so a server optimizer must average them and never step them.

        >>> import torch
        >>> from clients import US130
        >>> OwnNetworkLearner.buffer_names(torch.nn.BatchNorm1d(4), US130)
        ['running_mean', 'running_var']
        """
        with _seeded(0) as torch:
            module = _working_copy(torch, template, task)
        parameters = dict(module.named_parameters(remove_duplicate=False))
        return [
            name for name, values in _sendable(module).items() if values.dtype.kind == "f" and name not in parameters
        ]

    def build(self, nn: Any, job: Job, task: Task) -> Any:
        import torch

        return _working_copy(torch, job.template, task)

    @cached_property
    def _sent(self) -> list[str]:
        """Chosen once, before training. A tensor that diverges later is still sent, and refused with that cause."""
        return list(_sendable(self.module))

    def initial(self) -> Parameters:
        state = self.module.state_dict()
        return dict(unpack({name: state[name] for name in self._sent}))

    def predictor(self) -> Predictor:
        with _seeded(0) as torch:
            return OwnNetwork(module=self._load(torch, _copied(torch, self.module)))
