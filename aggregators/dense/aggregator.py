"""The round of every dense family: weigh, combine by a rule, step the server optimizer."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from statistics import median_low
from typing import Any, Literal

import numpy as np
from pydantic import Field

from aggregators.dense.buffers import buffer_notes
from aggregators.dense.families import FAMILIES, Bundle, DensePayload, Key, family_fields, restore
from aggregators.dense.global_model import GlobalModel, check_fit, same_values
from aggregators.dense.optimizers import Optimizer, Scaffold
from aggregators.dense.rules import RULES, Rule, RuleFunction, rule_from
from aggregators.dense.scaffold import Controls
from aggregators.dense.stack import Models, pattern, split
from aggregators.dense.weightings import Cap, Weighed, Weighting
from aggregators.errors import AggregationError, PayloadError
from aggregators.kernels.columns import Columns
from aggregators.kernels.devices import CPU, Array, Device, TorchDevice, cuda_available, to_host
from aggregators.kernels.mean import shares, weighted_sum
from aggregators.payloads.codec import Decoder, Tensor, value_range
from aggregators.payloads.envelope import Layout, Payload
from aggregators.payloads.fields import Options, validated
from aggregators.payloads.replies import cut_off
from aggregators.pipeline.aggregator import Aggregator
from aggregators.pipeline.round import Outcome, Round
from aggregators.pipeline.settings import Settings
from aggregators.pipeline.voting import Entry, majority, most, present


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
    controls: Controls = field(default_factory=Controls)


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
        self._require_own_parts(rule, weighting, optimizer)
        if weighting is not None:
            self.weighting_kind, options = type(weighting), weighting.model_dump() | options
        if optimizer is not None:
            self.optimizer_kind, options = type(optimizer), optimizer.model_dump() | options
        if self.optimizer_kind is not None:
            self.families = (self.optimizer_kind.reads,)
        self.needs_state = self.optimizer_kind is not None or self.weighting_kind.needs_state
        super().__init__(rule=rule or self.fixed_rule, **options)
        if base_state is not None and self.optimizer_kind is None:
            raise AggregationError("base_state: only an aggregator with a server optimizer has one; leave it out")
        base = validated(DensePayload, {"base_state": base_state}, Decoder(self.limits)).base_state
        self._base = base and {k: Tensor(t.values.copy(), t.dtype, t.form) for k, t in base.items()}
        if layout is not None:
            family_fields(layout, self.families)
            example = validated(DensePayload, layout, Decoder(self.limits), within="layout")
            self.pinned_layout = self.layout(example, self.settings_for({}))

    def _require_own_parts(self, rule: str | None, weighting: Weighting | None, optimizer: Optimizer | None) -> None:
        """A preset's name tells every reader of a report what it does, so the part that it is named for must stay."""
        replaced = {
            "rule": self.fixed_rule is not None and rule not in (None, self.fixed_rule),
            "weighting": self.weighting_kind not in (Weighting, type(weighting)) and weighting is not None,
            "optimizer": self.optimizer_kind not in (None, type(optimizer)) and optimizer is not None,
        }
        for part, is_replaced in replaced.items():
            if is_replaced:
                raise AggregationError(
                    f"{part}: {self.name} is named for its own; leave it out, or use DenseAggregator({part}=...)"
                )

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
        if state and payload.control_delta and payload.client_id is not None:
            known = state.controls.by_sender
            if len(known) >= self.limits.max_clients and str(payload.client_id) not in known:
                raise PayloadError(
                    f"client_id: max_clients={self.limits.max_clients} ids are enrolled; use a known one"
                )
        if self.optimizer_kind and not (state and state.model):
            for base in filter(None, (payload.base_state, self._base)):
                check_fit(self._update(payload), self.optimizer_kind.reads, base, "base_state")

    def reconcile(self, entries: list[Entry[DensePayload]], state: Any) -> None:
        _set_aside_overflows(entries)
        _set_aside_floods_of_names(present(entries), self.limits.max_extra_coefficients)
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

    def relaxed_quorum(self, settings: Settings, usable: int) -> tuple[int, str]:
        return settings[Rule].relaxed(usable).quorum()[0], "fix the payloads"

    def starts_a_run(self, payloads: list[DensePayload]) -> bool:
        """`base_state` gives the model, which is all the state of an optimizer without moments or controls.

        Payloads that do not number their round may share a counter with other aggregators, as the tutorial's do.
        """
        optimizer, bases = self.optimizer_kind, [payload.base_state is not None for payload in payloads]
        if optimizer is None:
            return False
        if all(payload.round is None for payload in payloads):
            return any(bases)
        return most(bases) and not (optimizer.moments or optimizer.requires or self.weighting_kind.needs_state)

    def combine(self, this: Round[DensePayload]) -> Outcome:
        names = sorted({name for payload in this.payloads for name in payload.coef or ()})
        state = self._with_names(this.state or DenseState(), names, this.settings[Weighting])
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

    def _with_names(self, state: DenseState, names: list[str], weighting: Weighting) -> DenseState:
        """The state with a column for each of this round's coefficients, which are a model's first columns.

        A name may come back, so absent ones are kept. But a client could send new names in every round,
        so once the absent ones far outnumber the others, they are forgotten.
        """
        current = set(names)
        absent = [name for name in state.names if name not in current]
        kept = [] if len(absent) > len(names) + self.limits.max_extra_coefficients else absent
        columns = tuple(sorted([*names, *kept]))
        if columns == state.names:
            return state
        places = {name: place for place, name in enumerate(state.names)}
        sources = np.array([places.get(name, -1) for name in columns])
        return replace(state, weighting=weighting.realigned(state.weighting, sources, len(places)), names=columns)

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
        asked, model, bound = this.settings[Rule], state.model, self.limits.max_magnitude
        rule = asked.relaxed(models.clients)
        notes: list[str] = []
        if self.optimizer_kind and model is None:
            model = self._first_model(this, models, notes)
        columns = models.columns(device, None if this.screened else bound, model.dtype if model else None)
        usual = shares(this.sizes) if self._weighs(this.settings) else np.full(models.clients, 1 / models.clients)
        weighed = Weighed(usual, "")
        if self._weighs(this.settings):
            weighed = this.settings[Weighting].weigh(this, columns, state.weighting)
            weighed = replace(weighed, signals={"size_share": usual} | weighed.signals)
            usual = this.settings[Cap].apply(usual)[0]
        weights, cap_notes = this.settings[Cap].apply(weighed.weights) if weighed.explanation else (usual, [])
        combined = rule.combine(columns, weights)
        counters, fields, controls = models.counters(rule.robust), {}, state.controls
        if model is None:
            values = to_host(combined.values)
            was_cut = cut_off(values, bound)
            fields = _as_fields(models.patterns | split(values, models.floats) | counters)
        else:
            counted = {key.name: tensor for key, tensor in counters.items()}
            model = model.stepped(this.settings[Optimizer], combined.values, counted, columns, bound)
            values = np.array(to_host(model.flat))
            if was_cut := cut_off(values, bound):
                model = replace(model, flat=values.copy())
            tensors = model.reply(values, {key.name: like for key, like in models.patterns.items()})
            fields["state_dict"] = restore(tensors)
            if any(tensor.dtype == "float16" and not tensor.within(-65500, 65500) for tensor in tensors.values()):
                notes.append("warning: the model was cut off at the largest float16; send float32")
            if isinstance(this.settings[Optimizer], Scaffold):
                controls, fields["control"] = _control(
                    this, controls, rule, weighed.weights, weights, model.dtype, bound
                )
        if was_cut:
            notes.append(f"warning: the model was cut off at max_magnitude={bound:g}; check for a diverging client")
        if rule.tolerated(models.clients) < asked.tolerated(models.clients):
            notes.append(
                f"warning: only {models.clients} clients were usable, so {rule.name} withstands "
                f"{rule.tolerated(models.clients)} attackers among them, not {asked.tolerated(models.clients)}"
            )
        elif rule.robust and rule.tolerated(models.clients) == 0:
            notes.append(
                f"warning: with {models.clients} clients and these options, {rule.name} withstands no attacker"
            )
        remembers = model is not None or weighed.state is not None
        return Outcome(
            fields,
            "; ".join(filter(None, [weighed.explanation, combined.explanation])),
            combined.weights,
            DenseState(weighed.state, model, state.names, controls) if remembers else None,
            weighed.signals | combined.signals,
            cap_notes + notes + models.integer_notes(rule.robust) + combined.notes,
            weighed.details | {"device": device.name, "robust": rule.robust},
            trust=weights,
            usual_weights=usual,
            robust=rule.robust,
        )

    def _first_model(self, this: Round[DensePayload], models: Models[Key], notes: list[str]) -> GlobalModel:
        optimizer, moved = this.settings[Optimizer], [key.name for key in models.floats]
        if this.number > 1:
            notes.append(f"warning: round {this.number} found no earlier state, and starts afresh from base_state")
        if optimizer.buffers or not (optimizer.adds_update_as_it_is or optimizer.reads == "gradient"):
            notes += buffer_notes(moved, optimizer.buffers)
        bases = [self._base] if self._base else [p.base_state for p in this.payloads if p.base_state]
        return GlobalModel.start(bases, moved)


def _set_aside_floods_of_names(entries: list[Entry[DensePayload]], allowance: int) -> None:
    """Every name that one client sends becomes a column of every client's model, and of the reply."""
    counts = [len(entry.payload.coef or ()) for entry in entries]
    limit = 10 * median_low(counts or [0]) + allowance
    for entry, count in zip(entries, counts, strict=True):
        if count > limit:
            entry.outvoted = (
                f"coef: has more than ten times the median payload's names, plus max_extra_coefficients={allowance}; "
                "use the same features as the others"
            )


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


def _control(
    this: Round[DensePayload], controls: Controls, rule: Rule, uncapped: Array, weights: Array, dtype: str, bound: float
) -> tuple[Controls, Any]:
    """The clients' controls after this round, and the server's."""
    sent = Models([payload.control_delta or {} for payload in this.payloads])
    senders = controls.senders([entry.client_id for entry in this.entries], this.sizes)
    deltas = [
        np.concatenate([sent.tensors[name][place].values.ravel() for name in sent.floats], dtype=dtype)
        for place in range(sent.clients)
    ]
    controls = controls.updated(senders, deltas, this.sizes, uncapped)

    def columns(names: Iterable[Any]) -> Columns:
        rows = [controls.by_sender[name].values for name in names]
        return Columns([rows], len(rows), dtype)

    if rule.robust:  # a liar could leave stale controls under many ids, so only those present count
        control = rule.combine(columns(senders), weights).values
    else:
        shares_by_sender = controls.weights(len(senders), this.settings[Cap])
        relative = np.array(list(shares_by_sender.values())) / max(shares_by_sender.values())
        control = weighted_sum(columns(shares_by_sender), relative)
        control /= relative.sum()
    known = len(controls.by_sender)
    control *= known / max(this.settings[Scaffold].enrolled or 0, known)  # a client not yet seen has the control 0
    cut_off(control, bound)
    return controls, restore(split(control, sent.floats))


def _as_fields(tensors: dict[Key, Tensor]) -> dict[str, Any]:
    bundles: dict[str, Bundle] = defaultdict(dict)
    for key, tensor in tensors.items():
        bundles[key.field][key.name] = tensor
    return {name: restore(bundle) for name, bundle in bundles.items()}
