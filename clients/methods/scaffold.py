"""SCAFFOLD (Karimireddy et al. 2020): every local step is corrected by the server's control c less the clinic's own."""

import numpy as np

from aggregators.errors import PayloadError
from clients.learners.base import PLAIN_STEPS
from clients.methods.base import BuiltIn
from clients.methods.local import Local


def corrected(local: Local) -> None:
    server, own = local.state.get("controls", (np.zeros_like(local.start),) * 2)
    correction = server - own
    update = local.train(gradient=lambda weights: correction)
    # Option II of the paper: the clinic's control becomes the mean gradient along its path.
    change = -update / (local.step_size * local.steps) - server
    reply = local.send(update, control_delta=change)
    if np.shape(reply.get("control", 0)) != local.start.shape:
        raise PayloadError("is missing, or does not have this model's tensors and shapes", "control")
    # The server's control holds only the changes that it took.
    local.state["controls"] = reply["control"], own + change if reply.accepted else own


SCAFFOLD = BuiltIn(
    "scaffold",
    client=corrected,
    supplies=("control_delta",),
    needs=PLAIN_STEPS,
    refusal="it needs control_delta, which SCAFFOLD reads from how far plain gradient steps have moved a clinic, and "
    "which is wrong for a scikit-learn model or under a module's own local_optimizer",
)
