"""FedOUI at a clinic: its signal, for any torch model."""

from typing import Any

import numpy as np

from aggregators.kernels import fedoui
from clients.errors import InputError
from clients.learners.base import TORCH
from clients.learners.networks.modules import seeded
from clients.learners.networks.network import NetworkLearner
from clients.methods.base import BuiltIn

PROBE_ROWS = 32


def _layers(module: Any) -> set[Any]:
    """The innermost modules. A parametrization, such as `weight_norm`, is part of its layer and not one itself."""
    children = [child for name, child in module.named_children() if name != "parametrizations"]
    return {layer for child in children for layer in _layers(child)} if children else {module}


def oui(model: Any, probe: Any, layer: Any = None) -> float:
    """How balanced the last hidden layer's activations are on the probe rows: 1 is balanced, 0 saturated.

    Call it after local training. The model runs in eval mode, and is left as it was.

    Args:
        model: A torch module.
        probe: Training rows, the same 32 in every round.
        layer: The submodule whose output is read. By default it is the last linear or convolutional layer
            but one, or the normalization right after that.

    >>> import torch
    >>> network = torch.nn.Sequential(torch.nn.Linear(1, 4, bias=False), torch.nn.ReLU(), torch.nn.Linear(4, 1))
    >>> oui(network, torch.tensor([[-1.0], [1.0]]))
    1.0
    """
    import torch
    from torch import nn

    if not isinstance(model, nn.Module):
        raise InputError(f"OUI reads a torch model's hidden layer, and a {type(model).__name__} has none")
    if len(probe) < 2:
        raise InputError(f"OUI needs at least 2 probe rows; use {PROBE_ROWS}")
    calls: list[tuple[nn.Module, Any]] = []

    def record(module: nn.Module, _: Any, output: Any) -> None:
        calls.append((module, output.clone() if torch.is_tensor(output) else None))  # an in-place ReLU may follow

    layers = _layers(model)
    modes = {module: module.training for module in model.modules()}
    hooks = [module.register_forward_hook(record) for module in modes if module is layer or module in layers]
    like = next(model.parameters(), torch.zeros(0))
    rows = torch.as_tensor(probe, device=like.device)
    try:
        with torch.no_grad():
            model.eval()(rows.to(like.dtype) if rows.is_floating_point() else rows)
    finally:
        for hook in hooks:
            hook.remove()
        for module, training in modes.items():
            module.training = training
    if layer is None:
        weighted = [i for i, (module, _) in enumerate(calls) if isinstance(module, nn.Linear | nn.modules.conv._ConvNd)]
        if len(weighted) < 2:
            raise InputError("OUI reads a hidden layer's activations, and this model has no hidden layer; add one")
        place = weighted[-2]
        if "Norm" in type(calls[place + 1][0]).__name__:
            place += 1
    elif places := [i for i, (module, _) in enumerate(calls) if module is layer]:
        place = places[-1]
    else:
        raise InputError("layer: the model did not run it; give one of the model's own submodules")
    return fedoui.oui(calls[place][1].float().cpu().numpy())


def _after_local_training(learner: NetworkLearner) -> float:
    rows = np.resize(learner.job.random().permutation(len(learner.cohort))[:PROBE_ROWS], PROBE_ROWS)
    # `oui` calls a module with one matrix, and a team's module may take its numbers and categories apart.
    with seeded(0), learner.module.register_forward_pre_hook(lambda module, given: learner.arguments(given[0])):
        return oui(learner.module, learner.features[rows])


FEDOUI = BuiltIn(
    "fedoui",
    supplies=("oui",),
    signal=_after_local_training,
    needs=TORCH,
    refusal="the signal oui is read from a hidden layer's activations, and this model has no hidden layer",
)
