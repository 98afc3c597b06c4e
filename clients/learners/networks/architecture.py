"""A team's torch module in words, so that the handshake can tell clinics that theirs differ, and how."""

import re
from collections import Counter
from typing import Any

import numpy as np

from clients.learners.networks.modules import averageable
from clients.tasks.agreement import shortened
from clients.tasks.definitions import digest

#: Autograd's names for the usual activations. Its names for other operations differ from processor to processor.
_ACTIVATION = re.compile(r"(Relu|LeakyRelu|Elu|Gelu|Silu|Mish|Softplus|Tanh|Sigmoid|Hardtanh|Hardswish)Backward")
_SIGNS_A_TENSOR = 32


def shape_text(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape)) or "one number"


def _layer(layer: Any) -> str:
    kind = type(layer).__name__
    return f"{kind}({layer.p:g})" if "Dropout" in kind and hasattr(layer, "p") else kind


def _activations(output: Any) -> str:
    """Read from the operations behind an output, since `forward` may call them as functions and not as layers."""
    seen, waiting = set(), [output.grad_fn]
    while waiting:
        if (operation := waiting.pop()) is not None and operation not in seen:
            seen.add(operation)
            waiting += [before for before, _ in operation.next_functions]
    counts = Counter(found[1] for operation in seen if (found := _ACTIVATION.match(operation.name())))
    return ", ".join(f"{count} {name}" for name, count in sorted(counts.items())) or "none"


def architecture_terms(module: Any, output: Any) -> dict[str, str]:
    """`output` is what the module gave for some rows, with gradients on."""
    tensors = [f"{name} {shape_text(values.shape)}" for name, values in averageable(module).items()]
    layers = [_layer(layer) for layer in module.modules() if layer is not module]
    # Clinics send how far they have moved, so they must all start at the same place. Processors round random
    # numbers differently, so only signs are compared.
    signs = [np.sign(one.detach().numpy().flat[:_SIGNS_A_TENSOR]).tolist() for one in module.parameters()]
    return {
        "the network's list of tensors": shortened(", ".join(tensors)),
        "the network's list of layers": shortened(", ".join(layers) or "empty"),
        "the network's count of activations": _activations(output),
        "the digest of the network's first weights, which follow the seed only if a factory makes them,": digest(
            str(signs)
        ),
    }
