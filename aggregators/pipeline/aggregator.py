"""The one round that every aggregator runs.

validate -> agree -> order -> check the quorum -> combine -> check -> commit -> reply
"""

import copy
from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Generic, Self

import numpy as np

from aggregators.errors import AggregationError, OptionError
from aggregators.kernels.columns import SuspectValuesError
from aggregators.kernels.devices import Device, cuda_available
from aggregators.payloads.codec import Decoder
from aggregators.payloads.envelope import Layout, Payload
from aggregators.payloads.fields import Options, validated
from aggregators.payloads.limits import Limits
from aggregators.payloads.replies import plain, require_finite
from aggregators.pipeline.admission import Admission, Memory, validate_all
from aggregators.pipeline.contract import Contract
from aggregators.pipeline.meta import Meta
from aggregators.pipeline.receipt import Receipt, Trust
from aggregators.pipeline.report import build_report
from aggregators.pipeline.round import Outcome, Round, S, check_outcome
from aggregators.pipeline.settings import Quorum, RoundOptions, Settings, build_settings
from aggregators.pipeline.summing import NotSummableError, Summands, Summing
from aggregators.pipeline.voting import Entry, P, drop_repeats
from aggregators.sdk import AppAggregator

#: No payload may set these options.
COORDINATORS_OPTIONS = frozenset({"device", *Limits.model_fields})


class Aggregator(AppAggregator, Generic[P, S]):
    """The base of every aggregator. A subclass names its `schema` and writes `combine`.

    It inherits the rules of a round: bad payloads are set aside one by one, the others are put in a fixed
    order, the result is checked, and state changes only if the round succeeds.

    Args:
        device: "auto", "cpu" or "cuda", for aggregators that can use a GPU.
        **options: Options and limits to pin. A majority of the clients may set the options that are not pinned.

    >>> from aggregators import Outcome, Payload
    >>> class Ages(Payload):
    ...     oldest: float
    >>> class Oldest(Aggregator):
    ...     schema = Ages
    ...     def combine(self, this):
    ...         return Outcome({"oldest": max(payload.oldest for payload in this.payloads)})
    >>> Oldest().aggregate([{"oldest": 88}, {"oldest": 97}, {"oldest": "many"}])["oldest"]
    97.0
    """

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

    def __init__(self, *, device: str | Device = "auto", **options: Any) -> None:
        if not isinstance(device, Device) and device not in ("auto", "cpu", "cuda"):
            raise AggregationError("device: must be 'auto', 'cpu' or 'cuda'")
        if device == "cuda" and not cuda_available():
            raise AggregationError("device: 'cuda' was asked for, but torch finds no GPU; use 'auto' or 'cpu'")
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
        """What to call it in a report, when it was not given a name."""
        return self.name if type(self).__module__.startswith("aggregators.") else type(self).__name__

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

    # What clients may ask before a run.

    def contract(self, wishes: Mapping[str, Any]) -> Contract:
        """What clients must send if they ask for the options `wishes`. Raises if those cannot be had."""
        self.check_options(wishes)
        families = self.families or tuple(name for name in self.schema.model_fields if name not in Payload.model_fields)
        options = self.settings_for(wishes).values
        return Contract(options, frozenset(self.pinned), families, setup=self.setup, methods=(self.name,))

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

    @abstractmethod
    def combine(self, this: Round[P, S]) -> Outcome[S]:
        """The result of a round, with any new state. It may be called twice, so it must change nothing."""

    # Secure sums.

    def summing(self, settings: Settings) -> Summing:
        """How its payloads can be added up unseen. Raises `NotSummableError` if they cannot."""
        raise NotSummableError(self.report_name(), "it needs each clinic's own payload")

    def summands(self, payload: P, settings: Settings, first: bool) -> Summands:
        """What a payload adds to a secure sum. This runs at a clinic, which knows only whether the round is `first`."""
        raise NotImplementedError

    def from_total(self, total: Summands) -> dict[str, Any]:
        """The fields of the payload that one client with all the rows behind `total` would have sent."""
        raise NotImplementedError

    def state_after_departure(self, state: S) -> S:
        """The state without whatever holds a departed client's part, which cannot be taken out of a total."""
        return state

    def note_departure(self) -> None:
        if self._memory is not None:
            self._memory = replace(self._memory, state=self.state_after_departure(self._memory.state))

    # The pipeline.

    def aggregate(self, data: list[Any], n_clients: int | None = None, meta: Any = None) -> dict[str, Any]:
        """Combine one round's payloads, or raise `AggregationError` and change nothing.

        Args:
            data: The payloads, in any order.
            n_clients: Not used; the SDK passes it.
            meta: The SDK's description of the exchange, the tutorial's, or None.
        """
        self.require_initialized()
        described = Meta.of(meta)
        entries: list[Entry[P]] = []
        try:
            if not isinstance(data, list | tuple) or not 0 < len(data) <= self.limits.max_clients:
                raise AggregationError(f"a round needs a list of 1 to max_clients={self.limits.max_clients} payloads")
            with np.errstate(all="ignore"):  # bad numbers are caught by checks, not by warnings
                entries = validate_all(self, data)
                drop_repeats(entries)
                this, outcome = self._combine_the_valid(Admission(self, self._memory, entries, described.round))
                check_outcome(outcome, len(this.entries), f"{type(self).__name__}.combine")
                if self.needs_state and outcome.state is None and this.state is None:
                    raise AggregationError(
                        f"{self.report_name()} sets needs_state, so it must return Outcome(..., state=...)"
                    )
                require_finite([outcome.fields, outcome.signals, outcome.details], "result")
                require_finite(outcome.state, "new state")
        except AggregationError as error:
            error.report = build_report(entries, [], Outcome({}, "none: the round failed"), {})
            raise
        reply: dict[str, Any] = plain(outcome.fields) | described.envelope("ok", self.name, this.number)
        reply["report"] = build_report(entries, this.entries, outcome, this.settings.values)
        self._commit(this, outcome)
        return reply

    def _combine_the_valid(self, admission: Admission[P, S]) -> tuple[Round[P, S], Outcome[S]]:
        """Combine the valid payloads, just as if the others had never come.

        Most rounds are clean, so the first try reads each tensor only once, and checks it as it goes. At the
        first sign of trouble all values are checked, and the votes are taken again without the faulty.
        """
        try:
            this = admission.vote(screened=False, saw_the_start=self._saw_the_start)
            return this, self.combine(this)
        except (SuspectValuesError, AggregationError):
            admission.screen()
        this = admission.vote(screened=True, saw_the_start=self._saw_the_start)
        return this, self.combine(this)

    def _commit(self, this: Round[P, S], outcome: Outcome[S]) -> None:
        self.receipt, self._saw_the_start = Receipt.after(this, outcome), not this.state_is_lost
        if outcome.state is not None:
            layout = self.layout(this.payloads[0], this.settings)
            self._memory = Memory(this.number, this.settings.values, layout or None, outcome.state)
        elif this.number == 1:
            self._memory = None
