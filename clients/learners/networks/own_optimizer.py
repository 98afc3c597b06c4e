"""A team's torch module that chooses its local optimizer, by a method `local_optimizer()`."""

from functools import partial
from typing import Any

from pydantic import Field

from aggregators.errors import located
from aggregators.kernels.devices import Array
from clients.errors import InputError
from clients.learners.base import LOCAL_STEPS, TORCH, UPDATES
from clients.learners.descent import DescentSettings, Steps, Term
from clients.learners.dialect import Parameters
from clients.learners.networks.modules import seeded, working_copy
from clients.learners.networks.own import OwnNetworkLearner
from clients.tasks.agreement import shortened
from clients.tasks.task import Task

#: These choose how torch computes a step, and not which step.
_IMPLEMENTATION = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")


class OwnOptimizerSettings(DescentSettings):
    """The step size and the penalty are the optimizer's own, so `lr` and `l2` are no options."""

    steps: Steps = Field(30, description="local steps a round, at every clinic")


def _optimizer(torch: Any, module: Any) -> Any:
    fix = "let it return a new optimizer, such as torch.optim.AdamW(self.parameters(), lr=0.001)"
    try:
        optimizer = module.local_optimizer()
    except Exception as error:  # a team's code may raise anything
        raise InputError(f"the module's local_optimizer() raised {located(error)}; {fix}") from error
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(f"the module's local_optimizer() returns a {type(optimizer).__name__}; {fix}")
    own = set(map(id, module.parameters()))
    if not all(id(parameter) in own for group in optimizer.param_groups for parameter in group["params"]):
        raise InputError(f"the module's local_optimizer() steps tensors that are not this module's parameters; {fix}")
    return optimizer


class OwnOptimizerLearner(OwnNetworkLearner):
    """The optimizer is made anew each round: its moments belong to a local model that the round has replaced."""

    name = "own-network"
    settings_kind = OwnOptimizerSettings
    abilities = (UPDATES, LOCAL_STEPS, TORCH)
    refused_settings = {
        "lr": "the module's local_optimizer() sets the step size; change its lr there",
        "l2": "the module's local_optimizer() sets the penalty; give it a weight_decay there",
    }

    @classmethod
    def validate_template(cls, template: Any, task: Task) -> None:
        super().validate_template(template, task)
        with seeded(0) as torch:
            module = working_copy(torch, template, task)
            if _optimizer(torch, module) is _optimizer(torch, module):
                raise InputError("the module's local_optimizer() returns the same optimizer twice; make it in the call")

    @classmethod
    def terms(cls, template: Any, task: Task) -> dict[str, str]:
        with seeded(0) as torch:
            optimizer = _optimizer(torch, working_copy(torch, template, task))
        groups = [
            ", ".join(f"{name}={value}" for name, value in group.items() if value and name not in _IMPLEMENTATION)
            for group in optimizer.param_groups
        ]
        described = shortened(f"{type(optimizer).__name__}({'; '.join(groups)})")
        return super().terms(template, task) | {"the local optimizer": described}

    @property
    def step_size(self) -> float:
        """That of the optimizer's first group of parameters."""
        with seeded(0) as torch:
            return float(_optimizer(torch, self.module).param_groups[0]["lr"] * self.slowdown)

    def take_steps(self, torch: Any, module: Any, start: Parameters, batches: Array, term: Term | None) -> None:
        mu, optimizer = self.job.settings.prox_mu, _optimizer(torch, module)
        for group in optimizer.param_groups:
            group["lr"] = group["lr"] * self.slowdown
        trained = {name: one for name, one in module.named_parameters() if one.requires_grad}
        starts = [(one, one.detach().clone()) for one in trained.values() if mu]

        def objective(batch: Array) -> Any:
            # FedProx's term is part of the loss, so that any optimizer minimizes the objective of the paper.
            module.zero_grad()
            loss = self.batch_loss(torch, module, batch) + mu / 2 * sum((one - at).square().sum() for one, at in starts)
            added = self.added(term, start, trained)
            # The gradient of a parameter times a constant is that constant.
            pushes = (
                (one * self.on_device(torch, added[name])).sum() for name, one in trained.items() if name in added
            )
            (loss + sum(pushes)).backward()
            return loss

        for batch in batches:
            optimizer.step(partial(objective, batch))
