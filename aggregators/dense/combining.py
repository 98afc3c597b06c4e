"""The arithmetic of a dense round: weigh the clients, combine their updates by the rule, step the optimizer."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from aggregators.dense.buffers import buffer_notes, factor_notes
from aggregators.dense.context import Context
from aggregators.dense.families import Bundle, DensePayload, Key, in_its_structure
from aggregators.dense.global_model import GlobalModel
from aggregators.dense.optimizers import Optimizer, SteppedRound
from aggregators.dense.rules import Rule
from aggregators.dense.stack import Stack, split
from aggregators.dense.weightings import Weighting
from aggregators.errors import AggregationError
from aggregators.kernels.devices import CPU, Array, Device, DeviceArray, to_host
from aggregators.kernels.mean import shares
from aggregators.payloads.codec import Tensor, commonest_form
from aggregators.payloads.replies import cut_off, is_small
from aggregators.pipeline.round import Outcome, Round, checked_weights
from aggregators.pipeline.settings import Cap


@dataclass(frozen=True)
class DenseState:
    """What each part keeps from round to round; None for a part that keeps nothing."""

    weighting: dict[Any, Any] | None = None
    rule: dict[Any, Any] | None = None
    model: GlobalModel | None = None
    #: What the optimizer keeps beside the model and its moments.
    optimizer: Any = None
    #: The named coefficients that the state has columns for, in their order.
    names: tuple[str, ...] = ()


@dataclass(frozen=True)
class Parts:
    """What a dense round is made of."""

    weighting: Weighting
    rule: Rule
    optimizer: Optimizer | None
    #: The starting model, if the coordinator has pinned it.
    base_state: Bundle | None
    #: No value of the reply may be larger.
    bound: float

    @property
    def by_size(self) -> bool:
        return bool(self.weighting.promises("is_by_size"))

    @property
    def needs_sizes(self) -> bool:
        return self.rule.uses_weights or not self.by_size


@dataclass
class _Weights:
    #: Before `max_weight`.
    uncapped: Array
    #: What goes into the rule.
    capped: Array
    #: What would, if all clients were trusted alike.
    usual: Array
    notes: list[str] = field(default_factory=list)


class Combination:
    """One try at a round, on one device."""

    def __init__(
        self, this: Round[DensePayload], parts: Parts, stack: Stack[Key], state: DenseState, device: Device
    ) -> None:
        self.this, self.parts, self.stack, self.state = this, parts, stack, state
        self.rule = parts.rule.relaxed(stack.clients)
        self.notes: list[str] = []
        self.model = state.model or self._first_model()
        limit = None if this.screened else parts.bound
        self.columns = stack.columns(device, limit, self.model.dtype if self.model else None)
        self.weighing = Context(this, self.columns, f"the weighting {parts.weighting.name}", state.weighting)
        self.ruling = Context(this, self.columns, f"the rule {self.rule.name}", state.rule)

    def outcome(self) -> Outcome[DenseState]:
        rule, weighing, ruling = self.rule, self.weighing, self.ruling
        weights = self._weigh()
        update = rule.combine_in_blocks(self.columns, weights.capped, ruling)
        if isinstance(update, np.ndarray) and not self.columns.device.is_host:
            self.notes.append(f"the rule {rule.name} is written in numpy, so it ran on the CPU")
            self.columns = replace(self.columns, device=CPU)
        if ruling.explanation is None:
            ruling.explain(None, f"what becomes of that is up to the rule {rule.name}")
        follows_rule = rule.weights_show_trust and ruling.weights is not None
        state = replace(self.state, weighting=weighing.new_state, rule=ruling.new_state)
        if self.model is None:
            fields = self._as_sent(update)
        else:
            fields, state = self._stepped(update, state, weights, follows_rule)
        fields |= self._further_fields(fields)
        remembers = self.model is not None or state.weighting is not None or state.rule is not None
        # A rule that explains all the weights itself has no need of "by size" in front.
        reasons = [None if follows_rule and self.parts.by_size else weighing.explanation]
        sizes = {"size_share": shares(self.this.sizes)} if self.parts.needs_sizes else {}
        device = self.columns.device
        return Outcome(
            fields,
            "; ".join(filter(None, [*reasons, ruling.explanation])),
            ruling.weights,
            state if remembers else None,
            sizes | self._sent_signals() | weighing.shown | ruling.shown,
            [*weights.notes, *weighing.notes, *self.notes, *self._warnings(weights.capped), *ruling.notes],
            weighing.details
            | ruling.details
            | {"robust": rule.robust, "device": device.name, "kernels": device.kernels},
            rule.robust,
            trust=None if follows_rule else weights.capped,
            usual_weights=None if follows_rule else weights.usual,
        )

    def _further_fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        """What the parts gave to `context.reply`, in the form that the updates came in."""
        further = self.weighing.replied | self.ruling.replied
        if taken := sorted(further.keys() & fields.keys()):
            raise AggregationError(f"context.reply: the reply has a field {taken[0]} already; choose another name")
        for values in further.values():
            self._cut_off(values)
        return {
            name: Tensor(values, "float64", commonest_form(self.stack.patterns.values()))
            if values.ndim
            else float(values)
            for name, values in further.items()
        }

    def _sent_signals(self) -> dict[str, list[float]]:
        payloads = self.this.payloads
        return {name: [payload.signals[name] for payload in payloads] for name in payloads[0].signals}

    def _weigh(self) -> _Weights:
        clients, context, weighting = self.stack.clients, self.weighing, self.parts.weighting
        if not self.parts.needs_sizes:
            equal = np.full(clients, 1 / clients)
            return _Weights(equal, equal, equal)
        by_size, cap = shares(self.this.sizes), self.this.settings[Cap]
        weights = checked_weights(weighting.weigh(by_size.copy(), context), clients, f"the weighting {weighting.name}")
        if abs(weights.sum() - 1) > 1e-9:
            weights = shares(weights)
        if context.explanation is None:
            context.explain(weights, f"by the weighting {weighting.name}")
        capped, notes = cap.apply(weights)
        return _Weights(weights, capped, cap.apply(by_size)[0], notes)

    def _first_model(self) -> GlobalModel | None:
        optimizer, number = self.parts.optimizer, self.this.number
        if optimizer is None:
            return None
        moved = [key.name for key in self.stack.floats]
        if number > 1:
            self.notes.append(f"warning: round {number} found no earlier state, and starts afresh from base_state")
        if optimizer.buffers or not (optimizer.adds_update_as_it_is or optimizer.reads == "gradient"):
            self.notes += buffer_notes(moved, optimizer.buffers)
        sent = [payload.base_state for payload in self.this.payloads if payload.base_state]
        return GlobalModel.start([self.parts.base_state] if self.parts.base_state else sent, moved)

    def _as_sent(self, update: DeviceArray) -> dict[str, Any]:
        """The reply's fields without an optimizer: the combined update, in the family that the payloads are in."""
        stack, values = self.stack, to_host(update)
        # On a first try, the rule has just found every update well within the bound. Then so is what lies among them.
        among_the_updates = self.rule.promises("stays_among_updates")
        small = (among_the_updates and not self.this.screened) or is_small(values, self.parts.bound)
        if not small:
            self._cut_off(values)
        floats = split(values, stack.floats, is_finite=small)
        bundles: dict[str, Bundle] = defaultdict(dict)
        for key, tensor in (stack.patterns | floats | stack.counters(self.rule.robust)).items():
            bundles[key.field][key.name] = tensor
        return {name: in_its_structure(bundle) for name, bundle in bundles.items()}

    def _stepped(
        self, update: DeviceArray, state: DenseState, weights: _Weights, follows_rule: bool
    ) -> tuple[dict[str, Any], DenseState]:
        """The reply's fields under an optimizer, and the state with the new model."""
        optimizer, bound = self.parts.optimizer, self.parts.bound
        assert optimizer is not None
        assert self.model is not None
        counters = _by_name(self.stack.counters(self.rule.robust))
        model = self.model.stepped(optimizer, update, counters, self.columns, bound)
        values = model.flat.copy()
        if self._cut_off(values):
            model = replace(model, flat=values.copy())
        tensors = model.reply(values, _by_name(self.stack.patterns))
        if any(tensor.dtype == "float16" and not tensor.within(-65500, 65500) for tensor in tensors.values()):
            self.notes.append("warning: the model was cut off at the largest float16; send float32")
        cap, device = self.this.settings[Cap], self.columns.device
        step = SteppedRound(self.this, self.rule, weights.uncapped, cap, model.dtype, bound, device)
        if follows_rule and self.ruling.weights is not None:
            step = replace(step, weights=shares(self.ruling.weights), cap=Cap())
        more_fields, kept = optimizer.after_step(step, state.optimizer)
        return {"state_dict": in_its_structure(tensors)} | more_fields, replace(state, model=model, optimizer=kept)

    def _cut_off(self, values: Array) -> bool:
        if was_cut := cut_off(values, self.parts.bound):
            self.notes.append(
                f"warning: the model was cut off at max_magnitude={self.parts.bound:g}; check for a diverging client"
            )
        return was_cut

    def _warnings(self, weights: Array) -> list[str]:
        rule, clients = self.rule, self.stack.clients
        tolerated, wanted = rule.tolerated(clients), self.parts.rule.tolerated(clients)
        notes = []
        if tolerated < wanted:
            notes.append(
                f"warning: only {clients} clients were usable, so {rule.name} withstands {tolerated} attackers "
                f"among them, not {wanted}"
            )
        elif rule.robust and tolerated == 0:
            notes.append(f"warning: with {clients} clients and these options, {rule.name} withstands no attacker")
        elif rule.robust and not rule.weights_show_trust and weights.max() >= 0.5:
            notes.append(
                f"warning: one client holds half of the weight, so {rule.name} may not withstand it; "
                "a client states its own n_samples, so set max_weight"
            )
        return notes + self.stack.integer_notes(rule.robust) + factor_notes([key.name for key in self.stack.floats])


def _by_name(tensors: dict[Key, Tensor]) -> Bundle:
    return {key.name: tensor for key, tensor in tensors.items()}
