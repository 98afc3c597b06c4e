"""The round of every dense family: weigh, combine by a rule, step the server optimizer."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from pydantic import Field

from aggregators.errors import AggregationError, PayloadError
from aggregators.models import Models, pattern, split
from aggregators.parts.optimizers import Optimizer, Scaffold
from aggregators.parts.rules import RULES, Rule, RuleFunction, rule_from
from aggregators.parts.weightings import Cap, Weighed, Weighting
from aggregators.payloads.codec import Decoder, Tensor, value_range
from aggregators.payloads.dense import FAMILIES, Bundle, DensePayload, Key, family_fields, restore
from aggregators.payloads.envelope import Layout, Payload
from aggregators.payloads.fields import Options, validated
from aggregators.pipeline import Aggregator
from aggregators.rounds import Outcome, Round
from aggregators.rules.columns import Columns
from aggregators.rules.devices import CPU, Device, DeviceArray, TorchDevice, cuda_available, to_host
from aggregators.rules.mean import shares
from aggregators.server import GlobalModel, check_fit, same_values
from aggregators.settings import Settings
from aggregators.voting import Entry, majority, present


class DenseOptions(Options):
    rule: str = Field("mean", description="how models are combined; its own options apply too")
    align: Literal["union", "strict"] = Field(
        "union", description="count a coefficient that a client lacks as 0, or set that client aside"
    )


@dataclass(frozen=True)
class DenseState:
    weighting: Any = None
    model: GlobalModel | None = None
    #: Every coefficient that the run has seen, in the order of the state's columns.
    names: tuple[str, ...] = ()


class DenseAggregator(Aggregator[DensePayload]):
    """Any dense family, by any weighting, rule and server optimizer. By default, the weighted mean.

    `rule` is a `Rule`, its name, or a function `(updates, weights) -> vector`. `layout` pins the
    tensors' names and shapes by an example payload, and `base_state` an optimizer's first model.
    """

    name = "mean"
    schema = DensePayload
    families: tuple[str, ...] = tuple(FAMILIES)
    fixed_rule: str | None = None
    weighting_kind: type[Weighting] = Weighting
    optimizer_kind: type[Optimizer] | None = None

    def __init__(
        self,
        *,
        rule: Rule | RuleFunction | str | None = None,
        weighting: Weighting | None = None,
        optimizer: Optimizer | None = None,
        layout: Mapping[str, Any] | None = None,
        base_state: Any = None,
        **options: Any,
    ) -> None:
        options = {name: value for name, value in options.items() if value is not None}
        self._rules = dict(RULES)
        if rule is not None and not isinstance(rule, str):
            if isinstance(rule, type) or not (isinstance(rule, Rule) or callable(rule)):
                raise AggregationError("rule: give a name, an instance such as Krum(f=1), or a function")
            own = rule if isinstance(rule, Rule) else rule_from(rule)
            self._rules[own.name], options, rule = type(own), own.model_dump() | options, own.name
        if weighting is not None:
            self.weighting_kind, options = type(weighting), weighting.model_dump() | options
        if optimizer is not None:
            self.optimizer_kind, options = type(optimizer), optimizer.model_dump() | options
        if self.optimizer_kind is not None:
            self.families = (self.optimizer_kind.reads,)
        super().__init__(rule=rule or self.fixed_rule, **options)
        if base_state is not None and self.optimizer_kind is None:
            raise AggregationError("base_state: only an aggregator with a server optimizer has one; leave it out")
        base = validated(DensePayload, {"base_state": base_state}, Decoder(self.limits)).base_state
        self._base = base and {k: Tensor(t.values.copy(), t.dtype, t.form) for k, t in base.items()}
        if layout is not None:
            family_fields(layout, self.families)
            example = validated(DensePayload, layout, Decoder(self.limits), within="layout")
            self.pinned_layout = self.layout(example, self.settings_for({}))

    def parts(self, options: Mapping[str, Any]) -> Iterable[type[Options]]:
        name = options.get("rule", "mean")
        if not isinstance(name, str) or name not in self._rules:
            raise PayloadError(f"options.rule: must be one of {', '.join(self._rules)}")
        rule = self._rules[name]
        if self.weighting_kind is not Weighting and name in ("median", "trimmed_mean", "krum"):
            raise PayloadError(f"options.rule: {name} has no use for the weights of {self.name}; choose another")
        return DenseOptions, Cap, rule, self.weighting_kind, *filter(None, [self.optimizer_kind])

    def read(self, raw: Mapping[Any, Any], decoder: Decoder) -> tuple[DensePayload, Collection[str]]:
        optimizer = self.optimizer_kind
        required = [*family_fields(raw, self.families), *self.weighting_kind.requires]
        required += optimizer.requires if optimizer else ()
        if missing := [name for name in required if name not in raw]:
            raise PayloadError(f"{missing[0]}: is missing; add it")
        known = [*Payload.model_fields, *required, *(["base_state"] if optimizer else [])]
        payload = validated(self.schema, {name: raw[name] for name in known if name in raw}, decoder)
        if payload.control_delta:
            check_fit(payload.control_delta, "control_delta", payload.delta or {}, "delta")
            if any(tensor.kind != "float" for tensor in payload.control_delta.values()):
                raise PayloadError("control_delta: must hold floats only; leave the counters out")
        return payload, known

    def layout(self, payload: DensePayload, settings: Settings) -> Layout:
        layout = payload.layout()
        if payload.coef and settings[DenseOptions].align == "strict":
            layout |= {Key("coef", name): "present" for name in payload.coef}
        return layout | {Key("control_delta", name): "present" for name in payload.control_delta or ()}

    def _weighs(self, settings: Settings) -> bool:
        return settings[Rule].uses_weights or self.weighting_kind is not Weighting

    def _update(self, payload: DensePayload) -> Bundle:
        return {key.name: tensor for key, tensor in payload.tensors.items()}

    def admit(self, payload: DensePayload, settings: Settings, state: Any) -> None:
        if payload.n_samples is None and self._weighs(settings):
            raise PayloadError("n_samples: is missing; add the number of training rows")
        settings[Weighting].admit(payload, state and state.weighting, self.limits)
        if self.optimizer_kind and not (state and state.model):
            for base in filter(None, (payload.base_state, self._base)):
                check_fit(self._update(payload), self.optimizer_kind.reads, base, "base_state")

    def reconcile(self, entries: list[Entry[DensePayload]], state: Any) -> None:
        _set_aside_overflows(entries)
        bases = {entry: entry.payload.base_state for entry in present(entries) if entry.payload.base_state}
        if self.optimizer_kind is None or (state and state.model):
            for entry in bases:
                entry.note("base_state was ignored, since the run has a model; send round 1 to start a new run")
            return
        if not bases and not self._base:
            raise AggregationError("base_state: is missing; send the starting model with the first round")
        agreed = self._base or majority(list(bases.values()), "base_state", lambda *_: "they differ", same_values)
        for entry, base in bases.items():
            if base is not agreed and not same_values(base, agreed):
                entry.outvoted = "base_state: differs from the round's; start every client from the same model"

    def quorum(self, settings: Settings) -> tuple[int, str]:
        return settings[Rule].quorum()

    def combine(self, this: Round[DensePayload]) -> Outcome:
        names = sorted({name for payload in this.payloads for name in payload.coef or ()})
        state: DenseState = this.state or DenseState()
        if new := sorted(set(names) - set(state.names)):  # coefficients are a model's first columns
            weighting = this.settings[Weighting].widened(state.weighting, len(state.names), len(new))
            state = replace(state, weighting=weighting, names=(*state.names, *new))
        models = Models([payload.aligned(state.names) for payload in this.payloads])
        device = self._device_for(models)
        try:
            outcome = self._combine_on(device, this, models, state)
        except RuntimeError as error:
            if not device.ran_out_of_memory(error):
                raise
            outcome = None  # leave the handler first: its traceback holds on to the device's memory
        if outcome is None:
            outcome = self._combine_on(CPU, this, models, state)
            outcome.notes.append(f"{device.name} ran out of memory, so this round ran on the CPU")
        if names:
            combined = dict(zip(state.names, outcome.fields["coef"].values.tolist(), strict=True))
            outcome.fields["coef"] = {name: combined[name] for name in names}
            for entry in this.entries:
                if lacking := [name for name in names if name not in (entry.payload.coef or ())]:
                    entry.note(f"lacks {len(lacking)} coefficients, counted as 0: {', '.join(lacking[:5])}")
        return outcome

    def _device_for(self, models: Models[Key]) -> Device:
        if isinstance(self.device, Device):
            return self.device
        neural = any(
            key.field == "state_dict" or sum(size > 1 for size in like.values.shape) > 1
            for key, like in models.floats.items()
            if key.field not in ("vector", "weights", "bias", "intercept")
        )
        wanted = self.device == "cuda" or (self.device == "auto" and neural and cuda_available())
        return TorchDevice("cuda") if wanted else CPU

    def _combine_on(self, device: Device, this: Round[DensePayload], models: Models[Key], state: DenseState) -> Outcome:
        rule, model = this.settings[Rule], state.model
        if self.optimizer_kind and model is None:
            bases = [self._base] if self._base else [p.base_state for p in this.payloads if p.base_state]
            model = GlobalModel.start(bases, [key.name for key in models.floats])
        columns = models.columns(
            device, None if this.screened else self.limits.max_magnitude, model.dtype if model else None
        )
        weighed, notes = self._weigh(this, columns, state.weighting)
        combined = rule.combine(columns, weighed.weights)
        counters = models.counters(rule.robust)
        if model is None:
            fields = _as_fields(models.patterns | split(to_host(combined.values), models.floats) | counters)
        else:
            counted = {key.name: tensor for key, tensor in counters.items()}
            model = model.stepped(this.settings[Optimizer], combined.values, counted, columns)
            model, fields = _with_control(model, this, device)
            tensors = model.reply({key.name: like for key, like in models.patterns.items()})
            fields["state_dict"] = restore(tensors)
            if any(tensor.dtype == "float16" and not tensor.within(-65500, 65500) for tensor in tensors.values()):
                notes.append("warning: the model was cut off at the largest float16; send float32")
        if rule.robust and rule.tolerated(columns.clients) == 0:
            notes.append(
                f"warning: with {columns.clients} clients and these options, {rule.name} withstands no attacker"
            )
        return Outcome(
            fields,
            "; ".join(filter(None, [weighed.explanation, combined.explanation])),
            combined.weights,
            None if model is None and weighed.state is None else DenseState(weighed.state, model, state.names),
            weighed.signals | combined.signals,
            notes + combined.notes,
            weighed.details | {"device": device.name, "robust": rule.robust},
        )

    def _weigh(self, this: Round[DensePayload], columns: Columns, state: Any) -> tuple[Weighed, list[str]]:
        if not self._weighs(this.settings):
            return Weighed(np.full(columns.clients, 1 / columns.clients), ""), []
        weighed = this.settings[Weighting].weigh(this, columns, state)
        weights, notes = this.settings[Cap].apply(weighed.weights)
        signals = {"size_share": shares(this.sizes)} | weighed.signals
        return Weighed(weights, weighed.explanation, signals, weighed.details, weighed.state), notes


def _set_aside_overflows(entries: list[Entry[DensePayload]]) -> None:
    """One client's float64 must not overflow the float16 of everyone's reply."""
    sent = [entry.payload.tensors for entry in entries]
    if len({tensor.dtype for model in sent for tensor in model.values()}) == 1:
        return
    for key in sent[0]:
        tensors = [model[key] for model in sent]
        dtype = pattern(tensors).dtype
        for entry, tensor in zip(entries, tensors, strict=True):
            if tensor.dtype != dtype and not tensor.within(*value_range(dtype)):
                entry.outvoted = f"{key}: does not fit the round's {dtype}; use the same type as the others"


def _with_control(model: GlobalModel, this: Round[DensePayload], device: Device) -> tuple[GlobalModel, dict[str, Any]]:
    optimizer = this.settings[Optimizer]
    if not isinstance(optimizer, Scaffold):
        return model, {}
    controls = Models([payload.control_delta or {} for payload in this.payloads])
    equal = np.full(controls.clients, 1 / controls.clients)
    change: DeviceArray = this.settings[Rule].combine(controls.columns(device, None, model.dtype), equal).values
    ids = [
        f"#{place}" if entry.client_id is None else f"id {entry.client_id}" for place, entry in enumerate(this.entries)
    ]
    model = model.controlled(change, ids, device)
    control = to_host(model.control_sum) / max(optimizer.enrolled or len(model.enrolled), len(ids))
    return model, {"control": restore(split(control, controls.floats))}


def _as_fields(tensors: dict[Key, Tensor]) -> dict[str, Any]:
    bundles: dict[str, Bundle] = defaultdict(dict)
    for key, tensor in tensors.items():
        bundles[key.field][key.name] = tensor
    return {field: restore(bundle) for field, bundle in bundles.items()}
