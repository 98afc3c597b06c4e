"""The aggregator of every dense family: which parts it has, and which payloads it takes."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from statistics import median_low
from typing import Any, Literal

import numpy as np
from pydantic import Field

from aggregators.dense import summing
from aggregators.dense.combining import Combination, DenseState, Parts
from aggregators.dense.families import FAMILIES, Bundle, DensePayload, Key, family_fields
from aggregators.dense.functions import FunctionRule, RuleFunction, rule_kind_for
from aggregators.dense.global_model import check_fit, same_values
from aggregators.dense.optimizers import Optimizer
from aggregators.dense.placement import devices_for, on_the_first_that_works
from aggregators.dense.rules import RULES, Rule
from aggregators.dense.signals import Signals, declared_signals, read_signals
from aggregators.dense.stack import Stack, pattern
from aggregators.dense.vectors import declared_vectors, read_vectors
from aggregators.dense.weightings import Weighting
from aggregators.errors import AggregationError, OptionError, PayloadError
from aggregators.payloads.codec import Decoder, Tensor, value_range
from aggregators.payloads.envelope import Layout, Payload
from aggregators.payloads.fields import Options, validated
from aggregators.pipeline.aggregator import Aggregator
from aggregators.pipeline.contract import Contract
from aggregators.pipeline.round import Outcome, Round
from aggregators.pipeline.settings import Cap, Quorum, Settings
from aggregators.pipeline.summing import Summands, Summing, refuse_own_methods
from aggregators.pipeline.voting import SAME_START, Entry, majority, most, present

_NO_STATE = DenseState()
_ENVELOPE = tuple(Payload.model_fields)


class DenseOptions(Options):
    rule: str = Field("mean", description="how models are combined; its own options apply too")
    align: Literal["union", "strict"] = Field(
        "union", description="count a coefficient that a client lacks as 0, or set that client aside"
    )


class DenseAggregator(Aggregator[DensePayload, DenseState]):
    """Any dense family, by any weighting, rule and server optimizer. By default, the weighted mean.

    Args:
        rule: A `Rule`, its name, or a function `(updates, weights)` or `(updates, weights, context)` that
            gives one value for each column of `updates`.
        weighting: A `Weighting`, in place of the shares of `n_samples`.
        optimizer: An `Optimizer`. With one, clients send updates and get the global model back.
        signals: Payload fields of one finite number each, which the rule finds in `context.signals`. Our learners
            know "loss" and "oui". For another, list a function `(rows, model) -> number`, which the clinics call.
        vectors: Payload fields of one flat vector each, which the rule finds in `context.vectors`. The client function
            of a `clients.Method` sends them.
        rule_options: For a function: its options with their defaults, which it finds in `context.options`.
        robust: For a function: whether it withstands liars, as it is taken to unless this is False.
        layout: An example payload, which pins the tensors' names and shapes.
        base_state: An optimizer's first model, which the clients then need not send.
        **options: Options to pin, as for every `Aggregator`.

    >>> def fair(updates, weights, context):
    ...     weights = weights * context.signals["loss"] ** context.options["q"]
    ...     context.explain(weights / weights.sum(), "by size, times loss to the power q")
    ...     return weights @ updates / weights.sum()
    >>> aggregator = DenseAggregator(rule=fair, signals=("loss",), rule_options={"q": 1.0}, robust=False)
    >>> payloads = [{"n_samples": 5, "vector": [0], "loss": 1}, {"n_samples": 5, "vector": [4], "loss": 3}]
    >>> aggregator.aggregate(payloads)["vector"]
    [3.0]
    """

    name = "mean"
    schema = DensePayload
    reads_in_threads = True
    families: tuple[str, ...] = tuple(FAMILIES)
    #: A preset sets the parts that it is named for.
    rule_kind: type[Rule] | None = None
    weighting_kind: type[Weighting] = Weighting
    optimizer_kind: type[Optimizer] | None = None

    def __init__(
        self,
        *,
        rule: Rule | RuleFunction | str | None = None,
        weighting: Weighting | None = None,
        optimizer: Optimizer | None = None,
        signals: Signals = (),
        vectors: str | Iterable[str] = (),
        rule_options: Mapping[str, Any] | None = None,
        robust: bool | None = None,
        layout: Mapping[str, Any] | None = None,
        base_state: Any = None,
        **options: Any,
    ) -> None:
        self._function = rule if callable(rule) and not isinstance(rule, type | Rule) else None
        if self._function is None and (rule_options is not None or robust is not None):
            raise AggregationError("rule_options and robust: describe a function; give it as rule, or leave them out")
        self._check_parts(rule, weighting, optimizer)
        if self._function is not None:
            self.rule_kind = rule_kind_for(self._function, rule_options or {}, robust is not False)
        elif isinstance(rule, Rule):
            self.rule_kind = type(rule)
        if weighting is not None:
            self.weighting_kind = type(weighting)
        if optimizer is not None:
            self.optimizer_kind = type(optimizer)
        if self.optimizer_kind is not None:
            self.families = (self.optimizer_kind.reads,)
        self.needs_state = self.needs_state or self.optimizer_kind is not None or self.weighting_kind.needs_state
        self.signals = declared_signals(signals, (*(self.rule_kind or Rule).signals, *self.weighting_kind.signals))
        self.vectors = declared_vectors(vectors, self.signals)
        pinned: dict[str, Any] = {}
        for part in (optimizer, weighting, rule):
            pinned |= part.model_dump(by_alias=True) if isinstance(part, Options) else {}
        pinned |= {name: value for name, value in options.items() if value is not None}
        super().__init__(rule=self.rule_kind.name if self.rule_kind else rule, **pinned)
        self._base = self._pinned_model(base_state)
        if layout is not None:
            family_fields(layout, self.families)
            example = validated(DensePayload, layout, Decoder(self.limits), within="layout")
            self.pinned_layout = self.layout(example, self.settings_for({}))

    def report_name(self) -> str:
        name = super().report_name()
        return str(self.pinned.get("rule", name)) if name == "mean" else name

    def _check_parts(self, rule: object, weighting: object, optimizer: object) -> None:
        if not (isinstance(rule, Rule | str | None) or self._function):
            raise AggregationError("rule: give a name, an instance such as Krum(f=1), or a function")
        if not isinstance(weighting, Weighting | None) or not isinstance(optimizer, Optimizer | None):
            raise AggregationError("weighting and optimizer: give instances, such as Crowd() and Adam(lr=0.1)")
        # A preset's name tells every reader of a report what it does, so the part that it is named for must stay.
        named_for = {
            "rule": (self.rule_kind, None if self.rule_kind and rule == self.rule_kind.name else rule),
            "weighting": (None if self.weighting_kind is Weighting else self.weighting_kind, weighting),
            "optimizer": (self.optimizer_kind, optimizer),
        }
        for part, (kind, given) in named_for.items():
            if kind is not None and given is not None and type(given) is not kind:
                raise AggregationError(
                    f"{part}: {self.name} is named for its own; leave it out, or use DenseAggregator({part}=...)"
                )

    def _pinned_model(self, base_state: Any) -> Bundle | None:
        if base_state is not None and self.optimizer_kind is None:
            raise AggregationError("base_state: only an aggregator with a server optimizer has one; leave it out")
        base = validated(DensePayload, {"base_state": base_state}, Decoder(self.limits)).base_state
        return base and {name: Tensor(t.values.copy(), t.dtype, t.form) for name, t in base.items()}

    def parts(self, options: Mapping[str, Any]) -> Iterable[type[Options]]:
        rules = RULES | ({self.rule_kind.name: self.rule_kind} if self.rule_kind else {})
        name = options.get("rule", "mean")
        if not isinstance(name, str) or name not in rules:
            raise OptionError("rule", f"must be one of {', '.join(rules)}")
        if not self.weighting_kind.promises("is_by_size") and rules[name].ignores_weights:
            raise OptionError(
                "rule", f"{name} has no use for the weights of {self.weighting_kind.name}; choose another"
            )
        return DenseOptions, Cap, rules[name], self.weighting_kind, *filter(None, [self.optimizer_kind])

    def _parts_for(self, settings: Settings) -> Parts:
        rule = settings[Rule]
        if isinstance(rule, FunctionRule) and self._function:
            rule = rule.calling(self._function)
        optimizer = settings[Optimizer] if self.optimizer_kind else None
        return Parts(settings[Weighting], rule, optimizer, self._base, self.limits.max_magnitude)

    def contract(self, wishes: Mapping[str, Any]) -> Contract:
        contract, parts = super().contract(wishes), self._parts_for(self.settings_for(wishes))
        return replace(
            contract,
            fields=("base_state", *parts.optimizer.requires) if parts.optimizer else (),
            signals=dict(self.signals),
            methods=tuple(part.name for part in (parts.rule, parts.weighting, parts.optimizer) if part),
            vectors=self.vectors,
            dense=True,
        )

    def summing(self, settings: Settings) -> Summing:
        method = summing.summing(
            self.report_name(), self._parts_for(settings), settings[Cap], [*self.signals, *self.vectors]
        )
        refuse_own_methods(self, ("aggregate", "combine", "reconcile", "admit"))
        return method

    def summands(self, payload: DensePayload, settings: Settings, first: bool) -> Summands:
        if first:
            self.admit(payload, settings, None)
        return summing.summands(payload, first)

    def from_total(self, total: Summands) -> dict[str, Any]:
        return summing.from_total(total)

    def state_after_departure(self, state: DenseState) -> DenseState:
        """SCAFFOLD's controls are forgotten, and the remaining clients send theirs anew."""
        return replace(state, optimizer=None)

    def read(self, raw: Mapping[Any, Any], decoder: Decoder) -> tuple[DensePayload, Collection[str]]:
        optimizer = self.optimizer_kind
        required = [*family_fields(raw, self.families), *self.weighting_kind.requires]
        required += optimizer.requires if optimizer else ()
        if missing := [name for name in (*required, *self.signals, *self.vectors) if name not in raw]:
            raise PayloadError("is missing; add it", missing[0])
        known = [*_ENVELOPE, *required, *(["base_state"] if optimizer else [])]
        fields = {name: raw[name] for name in known if name in raw}
        if self.signals:
            fields["signals"] = read_signals(raw, self.signals, decoder.limits)
        if self.vectors:
            fields["vectors"] = read_vectors(raw, self.vectors, decoder)
        return validated(self.schema, fields, decoder), [*known, *self.signals, *self.vectors]

    def layout(self, payload: DensePayload, settings: Settings) -> Layout:
        layout = payload.layout() | {name: f"of length {one.values.size}" for name, one in payload.vectors.items()}
        if payload.coef and settings[DenseOptions].align == "strict":
            layout |= {Key("coef", name): "present" for name in payload.coef}
        if payload.control_delta:
            layout |= {Key("control_delta", name): "present" for name in payload.control_delta}
        return layout

    def admit(self, payload: DensePayload, settings: Settings, state: DenseState | None) -> None:
        state, weighting = state or _NO_STATE, settings[Weighting]
        if payload.n_samples is None and (settings[Rule].uses_weights or not weighting.promises("is_by_size")):
            raise PayloadError("is missing; add the number of training rows", "n_samples")
        weighting.admit(payload, state.weighting or {}, self.limits)
        if self.optimizer_kind is None:
            return
        settings[Optimizer].admit(payload, state.optimizer, self.limits)
        if state.model is None:
            update = {key.name: tensor for key, tensor in payload.tensors.items()}
            for base in filter(None, (payload.base_state, self._base)):
                check_fit(update, self.optimizer_kind.reads, base, "base_state")

    def reconcile(self, entries: list[Entry[DensePayload]], state: DenseState | None) -> None:
        _set_aside_overflows(entries)
        _set_aside_floods_of_names(present(entries), self.limits.max_extra_coefficients)
        bases = {entry: entry.payload.base_state for entry in present(entries) if entry.payload.base_state}
        if self.optimizer_kind is None or (state and state.model):
            for entry in bases:
                entry.note("base_state was ignored, since the run has a model; send round 1 to start a new run")
            return
        if not bases and not self._base:
            raise AggregationError("base_state: is missing; send the starting model with the first round")
        agreed = self._base or majority(
            list(bases.values()), "base_state", lambda *_: "they differ", same_values, SAME_START
        )
        for entry, base in bases.items():
            if base is not agreed and not same_values(base, agreed):
                entry.outvoted = f"base_state: differs from the round's; {SAME_START}"

    def quorum(self, settings: Settings) -> Quorum:
        return Quorum(*settings[Rule].quorum())

    def relaxed_quorum(self, settings: Settings, usable: int) -> Quorum:
        return Quorum(settings[Rule].relaxed(usable).quorum()[0])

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

    def combine(self, this: Round[DensePayload, DenseState]) -> Outcome[DenseState]:
        if this.state is None and any((payload.round or 1) > 1 for payload in this.payloads) and self.needs_state:
            # `base_state` has brought the model back, but nothing can bring back what a rule has remembered.
            this = replace(this, state_is_lost=True)
        parts = self._parts_for(this.settings)
        names = sorted({name for payload in this.payloads for name in payload.coef or ()})
        state = self._with_names(this.state or _NO_STATE, names, parts)
        stack = Stack([payload.aligned(state.names) for payload in this.payloads])
        # A secure sum is taken on the CPU. Without groups or an optimizer, it leaves a GPU nothing to work out.
        is_summed = self.summed_clients and stack.clients == 1 and parts.optimizer is None
        devices = devices_for("cpu" if is_summed else self.device, stack)
        outcome = on_the_first_that_works(devices, lambda on: Combination(this, parts, stack, state, on).outcome())
        if names:
            combined = dict(zip(state.names, outcome.fields["coef"].values.tolist(), strict=True))
            outcome.fields["coef"] = {name: combined[name] for name in names}
            for entry in this.entries:
                if lacking := [name for name in names if name not in (entry.payload.coef or ())]:
                    entry.note(f"lacks {len(lacking)} coefficients, counted as 0: {', '.join(lacking[:5])}")
        return outcome

    def _with_names(self, state: DenseState, names: list[str], parts: Parts) -> DenseState:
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
        return replace(
            state,
            weighting=state.weighting and parts.weighting.realigned(state.weighting, sources, len(places)),
            rule=state.rule and parts.rule.realigned(state.rule, sources, len(places)),
            names=columns,
        )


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
    """The reply has the majority's float type, so one client's float64 could overflow everyone's float16."""
    sent = [entry.payload.tensors for entry in entries]
    if len({tensor.dtype for model in sent for tensor in model.values()}) == 1:
        return
    for key in sent[0]:
        tensors = [model[key] for model in sent]
        dtype = pattern(tensors).dtype
        for entry, tensor in zip(entries, tensors, strict=True):
            if tensor.dtype != dtype and not tensor.within(*value_range(dtype)):
                entry.outvoted = f"{key}: does not fit the round's {dtype}; use the same type as the others"
