"""What an aggregator takes: its payloads, its options and its quorum. Admitting payloads needs no more of it."""

import copy
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Self

from aggregators.errors import AggregationError, OptionError
from aggregators.kernels.devices import Device, cuda_available
from aggregators.payloads.codec import Decoder
from aggregators.payloads.envelope import Layout, Payload
from aggregators.payloads.fields import Options, validated
from aggregators.payloads.limits import Limits
from aggregators.pipeline.contract import Contract
from aggregators.pipeline.receipt import Receipt, Trust
from aggregators.pipeline.round import S
from aggregators.pipeline.settings import Quorum, RoundOptions, Settings, build_settings
from aggregators.pipeline.summing import NotSummableError, Summing
from aggregators.pipeline.voting import Entry, P

#: No payload may set these options.
COORDINATORS_OPTIONS = frozenset({"device", *Limits.model_fields})


def _require_usable(device: str | Device) -> None:
    if not isinstance(device, Device) and device not in ("auto", "cpu", "cuda"):
        raise AggregationError("device: must be 'auto', 'cpu' or 'cuda'")
    if device == "cuda" and not cuda_available():
        raise AggregationError("device: 'cuda' was asked for, but torch finds no GPU; use 'auto' or 'cpu'")


@dataclass(frozen=True)
class Memory(Generic[S]):
    """All that an aggregator keeps from one round to the next."""

    round: int
    options: dict[str, Any]
    layout: Layout | None
    state: S


class Definition(Generic[P, S]):
    """The half of `Aggregator` that a subclass declares and refines."""

    name: ClassVar[str] = "custom"
    #: The `Payload` subclass that each payload is validated by.
    schema: type[P] = Payload  # type: ignore[assignment]
    #: The `Options` subclasses whose fields are its options.
    option_kinds: tuple[type[Options], ...] = ()
    #: For its contract: the shapes of payload that it takes. By default, the fields of its schema.
    families: tuple[str, ...] = ()
    #: For its contract: the exchanges before the first training round.
    setup: tuple[str, ...] = ()
    #: Whether a round after the first depends on the state that the earlier ones left.
    needs_state = False
    #: Whether its weights say how far the run trusts each client.
    trains = True
    #: Whether it needs to know that. If so, the coordinator sets `trust` before each round.
    follows_training = False
    #: Whether the clients' ids are drawn afresh for each run, as on the platform. If so, they order nothing.
    random_ids = False
    #: Whether several threads may read its payloads at once. A subclass that reads in its own way must say so again.
    reads_in_threads = True

    def __init__(self, *, device: str | Device = "auto", **options: Any) -> None:
        _require_usable(device)
        self._check_declarations()
        self.device = device
        limits = {name: options.pop(name) for name in Limits.model_fields if name in options}
        self.limits = validated(Limits, limits, within="options")
        self.pinned = {name: value for name, value in options.items() if value is not None}
        self.pinned_layout: Layout | None = None
        self.settings_for({})
        self._forget()

    def _check_declarations(self) -> None:
        own, kinds = type(self).__name__, self.option_kinds
        if not (isinstance(self.schema, type) and issubclass(self.schema, Payload)):
            raise AggregationError(f"{own}.schema: must be a subclass of Payload, as in class Counts(Payload)")
        if not isinstance(kinds, tuple | list):
            raise AggregationError(f"{own}.option_kinds: must be a tuple, such as (MyOptions,) with its comma")

    def require_initialized(self) -> None:
        """Raise if a subclass's constructor has not called this class's."""
        if not hasattr(self, "_memory"):
            raise AggregationError(f"{type(self).__name__}.__init__ must call super().__init__(); add that line")

    def __repr__(self) -> str:
        pinned = self.pinned | self.coordinators_options
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in pinned.items())})"

    def report_name(self) -> str:
        """What to call it in a report, when it was not given a name. An inherited `name` is another aggregator's."""
        return str(vars(type(self)).get("name", type(self).__name__))

    def _forget(self) -> None:
        self._memory: Memory[S] | None = None
        self._saw_the_start = False
        #: Of the last round that succeeded.
        self.receipt: Receipt | None = None
        self.trust: Trust | None = None
        #: In a secure run each payload is a total. The coordinator then says how many clients are behind them all.
        self.summed_clients: int | None = None

    def reset(self) -> None:
        """Forget the run so far."""
        self._forget()

    def for_a_new_run(self) -> Self:
        """A copy that shares nothing with this one, so that no run changes another or the original."""
        try:
            own = copy.deepcopy(self, {id(self._memory): None})
        except (TypeError, RuntimeError):  # it holds a lock, a file or a torch graph, which the runs must share
            own = copy.copy(self)
        own.reset()
        return own

    def on_device(self, device: str) -> Self:
        """A copy that works on `device`; or itself, if its constructor has chosen one."""
        _require_usable(device)
        if device == "auto" or self.device != "auto":
            return self
        moved = copy.copy(self)
        moved.device = device
        return moved

    # What clients may ask before a run.

    def contract(self, wishes: Mapping[str, Any]) -> Contract:
        """What clients must send if they ask for the options `wishes`. Raises if those cannot be had."""
        self.check_options(wishes)
        families = self.families or tuple(name for name in self.schema.model_fields if name not in Payload.model_fields)
        settings = self.settings_for(wishes)
        try:
            summable = not self.summing(settings).grouped
        except NotSummableError:
            summable = False
        pinned, methods = frozenset(self.pinned), (self.name,)
        return Contract(settings.values, pinned, families, setup=self.setup, methods=methods, summable=summable)

    @property
    def coordinators_options(self) -> dict[str, Any]:
        """The device and the limits, where they differ from the defaults."""
        device = {} if self.device == "auto" else {"device": getattr(self.device, "name", self.device)}
        return device | self.limits.model_dump(exclude_defaults=True)

    def settings_for(self, options: Mapping[str, Any]) -> Settings:
        """The settings of a round whose clients ask for `options`."""
        return self._build({**options, **self.pinned})

    def settings_in_force(self, options: Mapping[str, Any], number: int) -> Settings:
        """The same for round `number`. An aggregator with state keeps the options of its first round."""
        return self.settings_for(self._memory.options if self._memory and number > 1 else options)

    def _build(self, options: Mapping[str, Any]) -> Settings:
        return build_settings((RoundOptions, *self.parts(options)), options)

    def check_options(self, options: Mapping[str, Any]) -> None:
        """Raise `OptionError` unless a payload may carry these options."""
        if reserved := sorted(options.keys() & COORDINATORS_OPTIONS):
            raise OptionError(reserved[0], "only the coordinator can set this; leave it out")
        try:
            self._build({**self.pinned, **options})
        except OptionError:
            if self._memory is None:
                raise
            self._build({**self._memory.options, **options})  # they may belong to a rule chosen in round 1

    def missed_quorum(self, settings: Settings, enrolled: int, usable: int) -> Quorum | None:
        """The quorum that is missed if `usable` of `enrolled` clients take part, if any.

        One bad client must not fail a round. So where the enrolled clients are enough for a method,
        the method is relaxed to fit the usable ones.
        """
        quorum = self.quorum(settings)
        if enrolled >= quorum.clients:
            quorum = self.relaxed_quorum(settings, usable)
        if (self.summed_clients or usable) < (wanted := settings[RoundOptions].min_clients):
            quorum = max(quorum, Quorum(wanted, "lower min_clients"))
        return quorum if usable < quorum.clients else None

    # What subclasses may refine.

    def parts(self, options: Mapping[str, Any]) -> Iterable[type[Options]]:
        """The kinds of option that apply, which may depend on the `options` that are asked for."""
        return self.option_kinds

    def read(self, raw: Mapping[Any, Any], decoder: Decoder) -> tuple[P, Collection[str]]:
        """The validated payload, and the fields that it was read from."""
        return validated(self.schema, raw, decoder), self.schema.model_fields

    def layout(self, payload: P, settings: Settings) -> Layout:
        """What a payload must have in common with the majority, such as its arrays' shapes."""
        return payload.layout()

    def admit(self, payload: P, settings: Settings, state: S | None) -> None:
        """Raise `PayloadError` if a valid payload does not fit these settings or the run's state."""

    def reconcile(self, entries: list[Entry[P]], state: S | None) -> None:
        """Set aside payloads that do not fit the others in more than their layout."""

    def quorum(self, settings: Settings) -> Quorum:
        """How many clients the method needs."""
        return Quorum()

    def relaxed_quorum(self, settings: Settings, usable: int) -> Quorum:
        """The same, once the method has given up as much strength as it must for `usable` clients."""
        return self.quorum(settings)

    def starts_a_run(self, payloads: list[P]) -> bool:
        """Whether the payloads show that they are a run's first, although their round is not 1."""
        return False

    def summing(self, settings: Settings) -> Summing:
        """How its payloads can be added up unseen. Raises `NotSummableError` if they cannot."""
        raise NotSummableError(self.report_name(), "it needs each clinic's own payload")
