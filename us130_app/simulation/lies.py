"""Well-formed lies in the payloads of logistic-exact, boosting and forest. Each is a mod that passes every check."""

from dataclasses import dataclass

import numpy as np

from aggregators import pack, unpack
from clients.messages import Message, Reply, Send


@dataclass
class Scaling:
    """Multiplies a clinic's sums, from the step `start` on. A step is a round of Newton's, or a stage of trees."""

    rows: int = 1
    gradient: int = 1
    hessian: int = 1
    loss: int = 1
    start: int = 1
    _step: int = 1

    def __call__(self, message: Message, send: Send) -> Reply:
        gradient, hessian = (self.gradient, self.hessian) if self._step >= self.start else (1, 1)
        rows, lie = self.rows, {}
        if "histograms" in message or "bins" in message:
            # The coordinator bounds a bin's sums by its rows, so larger sums need more rows, from the set-up on.
            rows = max(rows, abs(self.gradient), self.hessian)
            factors = {"histograms": np.array([gradient, hessian, rows]), "positives": rows}
            factors |= {"observed": rows, "expected": rows}
            lie = {name: message[name] * factor for name, factor in factors.items() if name in message}
        elif "hessian" in message:
            factors = {"gradient": gradient, "hessian": hessian, "patient_products": hessian, "loss": self.loss}
            lie = {name: message[name] * factor for name, factor in factors.items() if name in message}
        elif "trees" in message and gradient < 0:
            lie = {
                "trees": [tree | {"probability": pack(1 - unpack(tree["probability"]))} for tree in message["trees"]]
            }
        reply = send(message | lie | {"n_samples": rows * message["n_samples"]})
        self._step += bool(reply.get("tree_done", True))
        return reply


def inflating(factor: int) -> Scaling:
    """As if each of its rows had come so many times."""
    return Scaling(factor, factor, factor, factor)


class FalseLoss:
    """A loss that rises in every round makes the coordinator halve its step again and again."""

    def __init__(self) -> None:
        self._rounds = 0

    def __call__(self, message: Message, send: Send) -> Reply:
        self._rounds += 1
        return send(message | {"loss": message["loss"] * self._rounds**3})
