"""A team's own torch module."""

from functools import cached_property
from typing import Any, ClassVar

from aggregators import unpack
from aggregators.dense.buffers import is_buffer
from aggregators.errors import printable
from aggregators.kernels.devices import Array
from aggregators.payloads.fields import Options
from aggregators.payloads.limits import Limits
from aggregators.pipeline.contract import Contract
from clients.errors import InputError
from clients.learners.base import Job, Predictor
from clients.learners.dialect import Parameters
from clients.learners.networks.architecture import architecture_terms
from clients.learners.networks.modules import (
    Inputs,
    averageable,
    copied,
    load_state,
    one_logit_a_row,
    seeded,
    trial_output,
    working_copy,
)
from clients.learners.networks.network import NetworkLearner, PlainStepSettings
from clients.learners.trial import TRIAL_ROWS
from clients.tasks.cohort import Cohort
from clients.tasks.task import Task

_RESHAPING = ("Squeeze", "Unsqueeze", "View", "Select", "Slice")
#: The server knows buffers by their usual names, such as running_var. The others are sent with this in front, so
#: that one pattern tells it of them all. No entry can have such a name already, since `buffers` is a module's method.
_BUFFERS = "buffers."


class OwnNetwork(Predictor):
    """A team's module. Only its tensors are saved, so the team gives the code again to open it."""

    kind = "own-network"
    module: Any
    #: Makes the factory give the same module again, with any random constants that are not in its `state_dict`.
    seed: int = 0

    @property
    def size(self) -> int:
        return sum(parameter.numel() for parameter in self.module.parameters())

    def log_odds(self, cohort: Cohort) -> Array:
        with seeded(0) as torch, torch.no_grad():
            output = Inputs.of(self.module, cohort.task).call(torch, self.module.eval(), cohort)
            scores: Array = one_logit_a_row(output, len(cohort)).double().numpy()
        return scores


def _buffer_names(module: Any) -> list[str]:
    parameters = dict(module.named_parameters(remove_duplicate=False))
    return [name for name, values in averageable(module).items() if values.dtype.kind == "f" and name not in parameters]


class OwnNetworkLearner(NetworkLearner):
    """A team's own torch module, from rows to one logit each, trained by the same steps as our network.

    Entries of its `state_dict` that cannot be averaged, such as a mask of -inf or a dict from
    `get_extra_state`, are not sent. Each clinic keeps its own.
    """

    name = "own-network"
    settings_kind: ClassVar[type[Options]] = PlainStepSettings

    def __init__(self, cohort: Cohort, job: Job) -> None:
        self.inputs = Inputs.of(job.template, cohort.task)
        super().__init__(cohort, job)
        if unsent := [name for name in self.module.state_dict() if name not in self._sent]:
            self.notes.append(
                f"the module's {printable(', '.join(unsent), 200)} cannot be averaged (not numbers, not finite, or "
                "huge), so each clinic keeps its own; that is right for constants, but keep what is learned "
                "in parameters or finite buffers"
            )

    @classmethod
    def validate_template(cls, template: Any, task: Task) -> None:
        with seeded(0) as torch:
            module = working_copy(torch, template, task)
            entries = averageable(module)
            output = trial_output(torch, module, task)
        one_logit_a_row(output, TRIAL_ROWS)
        trained = [name for name, parameter in module.named_parameters() if parameter.requires_grad]
        if not trained:
            raise InputError("the module has nothing to train; give it a parameter with requires_grad=True")
        if unsendable := [name for name in trained if name not in entries]:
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
    def terms(cls, template: Any, task: Task) -> dict[str, str]:
        with seeded(0) as torch:
            module = working_copy(torch, template, task)
            return architecture_terms(module, trial_output(torch, module, task))

    @classmethod
    def wishes(cls, contract: Contract, rounds: int, seed: int, template: Any, task: Task) -> dict[str, Any]:
        if "buffers" not in contract.options:
            return {}
        return {"buffers": "" if all(map(is_buffer, cls.buffer_names(template, task))) else f"{_BUFFERS}*"}

    @classmethod
    def buffer_names(cls, template: Any, task: Task) -> list[str]:
        """The float tensors that a clinic sends for the module `template`, and that are not parameters.

        They are measured, not learned, so a server optimizer must average them and never step them.

        >>> import torch
        >>> from clients import US130
        >>> OwnNetworkLearner.buffer_names(torch.nn.BatchNorm1d(4), US130)
        ['running_mean', 'running_var']
        """
        with seeded(0) as torch:
            return _buffer_names(working_copy(torch, template, task))

    def build(self, nn: Any, job: Job, task: Task) -> Any:
        import torch

        return working_copy(torch, job.template, task)

    def matrix(self) -> Array:
        return self.inputs.matrix(self.cohort)

    def arguments(self, rows: Any) -> tuple[Any, ...]:
        return self.inputs.arguments(rows)

    def plain_name(self, name: str) -> str:
        return name.removeprefix(_BUFFERS)

    @cached_property
    def _sent(self) -> dict[str, str]:
        """By entry of the `state_dict`, the name that it is sent under.

        They are chosen once, before training. A tensor that diverges later is still sent, and refused with that cause.
        """
        unusual = {name for name in _buffer_names(self.module) if not is_buffer(name)}
        return {name: _BUFFERS + name if name in unusual else name for name in averageable(self.module)}

    def initial(self) -> Parameters:
        state = self.module.state_dict()
        return dict(unpack({sent: state[name] for name, sent in self._sent.items()}))

    def _load(self, torch: Any, module: Any, model: Parameters) -> Any:
        return load_state(torch, module, {name: model[sent] for name, sent in self._sent.items()})

    def predictor_of(self, model: Parameters) -> Predictor:
        with seeded(0) as torch:
            return OwnNetwork(module=self._load(torch, copied(torch, self.module), model), seed=self.job.seed)
