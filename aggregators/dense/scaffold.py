"""SCAFFOLD's server half (Karimireddy et al. 2020): the control c, from the clients' controls c_k.

Training comes to rest where c is zero, and there each c_k is that client's gradient. So c must combine
the c_k as the step combines the updates, or the run would converge to the optimum of other weights.
Weights may change from round to round, which is why the server keeps every client's control.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from pydantic import Field

from aggregators.dense.context import Context
from aggregators.dense.families import DensePayload, in_its_structure
from aggregators.dense.global_model import check_fit
from aggregators.dense.optimizers import AddDelta, SteppedRound
from aggregators.dense.stack import Stack, split
from aggregators.dense.weightings import require_room
from aggregators.errors import PayloadError
from aggregators.kernels.columns import Columns
from aggregators.kernels.devices import CPU, Array, to_host
from aggregators.kernels.mean import shares, weighted_sum
from aggregators.payloads.fields import PositiveCount
from aggregators.payloads.limits import Limits
from aggregators.payloads.replies import cut_off
from aggregators.pipeline.settings import Cap

#: A client counts as gone once it has been away this many times as long as is usual in the run.
_PATIENCE = 10

#: A client's id, or for a client without one, a number that the server gave it.
Sender = str | int


@dataclass(frozen=True)
class Control:
    #: The sum of the client's accepted control deltas, as one flat array.
    values: Array
    n_samples: float
    #: Its last weight before `max_weight`, in rows, so that weights of different rounds can be compared.
    weighted_rows: float
    rounds_absent: int = 0


@dataclass(frozen=True)
class Controls:
    by_sender: dict[Sender, Control] = field(default_factory=dict)

    def senders(self, ids: list[str | int | None], sizes: Array) -> list[Sender]:
        """Who sent each payload. Without ids, clients can be told apart by their sizes only."""
        found: list[Sender | None] = [None if name is None else str(name) for name in ids]
        unclaimed = [sender for sender in self.by_sender if isinstance(sender, int)]
        next_number = len(unclaimed)
        for place, size in enumerate(sizes):
            alike = (sender for sender in unclaimed if self.by_sender[sender].n_samples == size)
            if found[place] is None and (sender := next(alike, None)) is not None:
                found[place] = sender
                unclaimed.remove(sender)
        spare = iter([*unclaimed, *range(next_number, next_number + len(ids))])
        return [next(spare) if sender is None else sender for sender in found]

    def updated(self, senders: list[Sender], deltas: list[Array], sizes: Array, weights: Array) -> "Controls":
        """After a round in which `senders` sent these control deltas, and had these weights."""
        controls = {name: replace(old, rounds_absent=old.rounds_absent + 1) for name, old in self.by_sender.items()}
        for sender, delta, size, weight in zip(senders, deltas, sizes, weights, strict=True):
            values = controls[sender].values + delta if sender in controls else delta
            controls[sender] = Control(values, float(size), float(weight * sizes.sum()))
        return Controls(controls)

    def weights(self, present: int, cap: Cap) -> dict[Sender, float]:
        """Each client's weight in c when only `present` of them took part.

        An absent client keeps its share, since its last control stands in for its gradient. A client
        that has gone for good must lose it, or its stale control would pull on the model for ever.
        """
        patience = _PATIENCE * len(self.by_sender) / present
        rows = {name: c.weighted_rows for name, c in self.by_sender.items() if c.rounds_absent <= patience}
        return dict(zip(rows, cap.apply(shares(np.array(list(rows.values()))))[0], strict=True))

    def columns(self, senders: list[Sender], step: SteppedRound) -> Columns:
        # On the CPU, controls keep to numpy: the compiled loops add up in another order, which would change models.
        device = CPU if step.device.is_host else step.device
        return Columns([[self.by_sender[sender].values for sender in senders]], len(senders), step.dtype, device)


class Scaffold(AddDelta):
    """theta += lr D, and c = sum_k p_k c_k, with the weights of the updates."""

    name = "scaffold"
    requires = ("control_delta",)
    enrolled: PositiveCount | None = Field(None, description="clients in the run; those seen so far if unset")

    def why_not_summable(self) -> tuple[str, str] | None:
        if self.enrolled:
            return "enrolled is for clients that come and go", "leave that option out"
        return super().why_not_summable()

    def admit(self, payload: DensePayload, kept: Controls | None, limits: Limits) -> None:
        deltas = payload.control_delta or {}
        check_fit(deltas, "control_delta", payload.delta or {}, "delta")
        if any(tensor.kind != "float" for tensor in deltas.values()):
            raise PayloadError("must hold floats only; leave the counters out", "control_delta")
        require_room(kept.by_sender if kept else {}, payload, limits)

    def after_step(self, step: SteppedRound, kept: Controls | None) -> tuple[dict[str, Any], Controls]:
        this, controls = step.round, kept or Controls()
        sent = Stack([payload.control_delta or {} for payload in this.payloads])
        senders = controls.senders([entry.client_id for entry in this.entries], this.sizes)
        deltas = [
            np.concatenate([sent.tensors[name][place].values.ravel() for name in sent.floats], dtype=step.dtype)
            for place in range(sent.clients)
        ]
        controls = controls.updated(senders, deltas, this.sizes, step.weights)
        control = _combined(controls, senders, step)
        known = len(controls.by_sender)
        control *= known / max(self.enrolled or 0, known)  # a client that has not been seen yet has the control 0
        cut_off(control, step.bound)
        return {"control": in_its_structure(split(control, sent.floats))}, controls


def _combined(controls: Controls, senders: list[Sender], step: SteppedRound) -> Array:
    if step.rule.robust:  # a liar could leave stale controls under many ids, so only those present count
        columns = controls.columns(senders, step)
        context = Context(step.round, columns, f"the rule {step.rule.name}", None)
        return to_host(step.rule.combine_in_blocks(columns, step.cap.apply(step.weights)[0], context))
    weights = controls.weights(len(senders), step.cap)
    relative = np.array(list(weights.values())) / max(weights.values())
    mean = to_host(weighted_sum(controls.columns(list(weights), step), relative))
    mean /= relative.sum()
    return mean
