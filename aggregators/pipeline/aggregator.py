"""The one round that every aggregator runs.

validate -> agree -> order -> check the quorum -> combine -> check -> commit -> reply
"""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from statistics import median_low
from typing import Any, ClassVar, Generic

import numpy as np

from aggregators.errors import AggregationError, PayloadError, printable
from aggregators.kernels.columns import SuspectValuesError
from aggregators.kernels.devices import Device, cuda_available
from aggregators.payloads.codec import Decoder
from aggregators.payloads.envelope import Layout, client_id
from aggregators.payloads.fields import Options, validated
from aggregators.payloads.limits import Limits
from aggregators.payloads.replies import plain, require_finite
from aggregators.pipeline.report import build_report, common_reasons
from aggregators.pipeline.round import Context, Outcome, Round
from aggregators.pipeline.settings import RoundOptions, Settings, build_settings
from aggregators.pipeline.trust import Trust
from aggregators.pipeline.voting import (
    Entry,
    P,
    agree,
    by_content,
    count_senders,
    drop_repeats,
    in_conflict,
    objection,
    present,
)
from aggregators.sdk import AppAggregator


@dataclass(frozen=True)
class Memory:
    """All that an aggregator keeps from one round to the next."""

    round: int
    options: dict[str, Any]
    layout: Layout | None
    state: Any


@dataclass(frozen=True)
class Ballot:
    """What one payload votes for."""

    round: int
    settings: Settings
    layout: Layout


class Aggregator(AppAggregator, Generic[P]):
    """A subclass names its `schema` and `option_kinds`, and writes `combine`.

    Options given to the constructor are pinned; clients may set the others by majority.
    """

    name: ClassVar[str] = "custom"
    schema: type[P]
    option_kinds: tuple[type[Options], ...] = ()
    #: Whether its weights say how far the run trusts each client.
    trains = True
    #: Whether a round after the first depends on what the earlier ones left.
    needs_state = False

    def __init__(self, *, device: str | Device = "auto", **options: Any) -> None:
        if not isinstance(device, Device) and device not in ("auto", "cpu", "cuda"):
            raise AggregationError("device: must be 'auto', 'cpu' or 'cuda'")
        if device == "cuda" and not cuda_available():
            raise AggregationError("device: 'cuda' was asked for, but torch finds no GPU; use 'auto' or 'cpu'")
        self.device = device
        limits = {name: options.pop(name) for name in Limits.model_fields if name in options}
        self.limits = validated(Limits, limits, within="options")
        self.pinned = {name: value for name, value in options.items() if value is not None}
        self.pinned_layout: Layout | None = None
        self.settings_for({})
        self._memory: Memory | None = None
        #: How far the last round trusted each client.
        self.trust: Trust | None = None

    def reset(self) -> None:
        """Forget the run so far."""
        self._memory = self.trust = None

    def settings_for(self, options: Mapping[str, Any]) -> Settings:
        """The settings of a round whose clients ask for `options`."""
        return self._build({**options, **self.pinned})

    def _build(self, options: Mapping[str, Any]) -> Settings:
        return build_settings((RoundOptions, *self.parts(options)), options)

    def shortfall(self, settings: Settings, enrolled: int, usable: int) -> tuple[int, str] | None:
        """If `usable` clients of `enrolled` are too few for a round: how many it needs, and what else would help.

        One bad client must not fail a round. So where the enrolled clients are enough for a rule,
        the rule is relaxed to fit the usable ones.
        """
        needed, fix = self.quorum(settings)
        if enrolled >= needed:
            needed, fix = self.relaxed_quorum(settings, usable)
        needed, fix = max((needed, fix), (settings[RoundOptions].min_clients, "lower min_clients"))
        return (needed, fix) if usable < needed else None

    # What subclasses may refine.

    def parts(self, options: Mapping[str, Any]) -> Iterable[type[Options]]:
        return self.option_kinds

    def read(self, raw: Mapping[Any, Any], decoder: Decoder) -> tuple[P, Collection[str]]:
        """The validated payload, and the fields that it was read from."""
        return validated(self.schema, raw, decoder), self.schema.model_fields

    def layout(self, payload: P, settings: Settings) -> Layout:
        return payload.layout()

    def admit(self, payload: P, settings: Settings, state: Any) -> None:
        """Raise `PayloadError` if a valid payload does not fit these settings or the run's state."""

    def reconcile(self, entries: list[Entry[P]], state: Any) -> None:
        """Set aside payloads that do not fit the others in more than their layout."""

    def quorum(self, settings: Settings) -> tuple[int, str]:
        """How many clients the method needs, and what to do about fewer."""
        return 1, "fix the payloads"

    def relaxed_quorum(self, settings: Settings, usable: int) -> tuple[int, str]:
        """The same, once the method has given up as much strength as it must for `usable` clients."""
        return self.quorum(settings)

    def starts_a_run(self, payloads: list[P]) -> bool:
        """Whether the payloads show that they are a run's first, although their round is not 1."""
        return False

    @abstractmethod
    def combine(self, this: Round[P]) -> Outcome:
        """Pure: reads the round, and returns the result with any new state."""

    # The pipeline.

    def aggregate(self, data: list[Any], n_clients: int | None = None, meta: Any = None) -> dict[str, Any]:
        """Combine one round's payloads, or raise `AggregationError` and change nothing."""
        context = Context.of(meta)
        entries: list[Entry[P]] = []
        try:
            if not isinstance(data, list | tuple) or not 0 < len(data) <= self.limits.max_clients:
                raise AggregationError(f"a round needs a list of 1 to max_clients={self.limits.max_clients} payloads")
            with np.errstate(all="ignore"):  # bad numbers are caught by checks, not by warnings
                entries = [self._validate(raw) for raw in data]
                drop_repeats(entries)
                this, outcome = self._settle(entries, context)
                require_finite([outcome.fields, outcome.weights, outcome.signals, outcome.details], "result")
                require_finite(outcome.state, "new state")
        except AggregationError as error:
            error.report = build_report(entries, [], Outcome({}, "none: the round failed"), {})
            raise
        reply: dict[str, Any] = plain(outcome.fields) | context.envelope("ok", self.name, this.number)
        reply["report"] = build_report(entries, this.entries, outcome, this.settings.values)
        if self.trains:
            self.trust = Trust.after(this, outcome)
        if outcome.state is not None:
            layout = self.layout(this.payloads[0], this.settings)
            self._memory = Memory(this.number, this.settings.values, layout or None, outcome.state)
        return reply

    def _validate(self, raw: Any) -> Entry[P]:
        entry: Entry[P] = Entry()
        if not isinstance(raw, Mapping):
            entry.fault = "payload: must be a dict of field names to values"
            return entry
        decoder = Decoder(self.limits)
        raw = {name: value for name, value in raw.items() if value is not None}
        try:
            entry.client_id = client_id(raw["client_id"], decoder) if "client_id" in raw else None
        except ValueError as error:
            entry.fault = f"client_id: {error}"
            return entry
        if (abstain := raw.pop("abstain", False)) is not False:
            entry.fault = f"abstained: {printable(abstain, 400) if isinstance(abstain, str) else 'no reason given'}"
            entry.excused = True
            return entry
        try:
            entry.payload, known = self.read(raw, decoder)
            if entry.payload.options:
                self.check_options(entry.payload.options)
        except PayloadError as error:
            entry.fault = str(error)
            return entry
        if unknown := [printable(name, 40) for name in raw if name not in known]:
            entry.note(f"unknown fields were ignored: {', '.join(sorted(unknown)[:10])}")
        return entry

    def check_options(self, options: Mapping[str, Any]) -> None:
        """Raise `PayloadError` unless a payload may carry these options."""
        if reserved := sorted(options.keys() & {"device", *Limits.model_fields}):
            raise PayloadError(f"options.{reserved[0]}: only the coordinator can set this; leave it out")
        try:
            self._build({**self.pinned, **options})
        except PayloadError:
            if self._memory is None:
                raise
            self._build({**self._memory.options, **options})  # they may belong to a rule chosen in round 1

    def _ballots(self, entries: list[Entry[P]], context: Context) -> dict[Entry[P], Ballot]:
        """Hold each payload to the round and options that it votes for, so that a misfit has no vote."""
        kept = self._memory
        implied = context.round or (kept.round + 1 if kept else 1)
        usual = cache(lambda fresh: self.settings_for(kept.options if kept and not fresh else {}))
        self._require_state([entry.payload for entry in present(entries)], implied)
        ballots = {}
        for entry in present(entries):
            payload, number = entry.payload, entry.payload.round or implied
            memory = kept if number > 1 else None
            try:
                settings = self.settings_for(payload.options) if payload.options and not memory else usual(not memory)
                layout = self.layout(payload, settings)
                if not memory or number > memory.round:  # a past round is refused for being past
                    self.admit(payload, settings, memory.state if memory else None)
                    fixed = self.pinned_layout or (memory.layout if memory else None)
                    if fixed and layout and layout != fixed:
                        raise PayloadError(objection(layout, fixed, "layout"))
                ballots[entry] = Ballot(number, settings, layout)
            except PayloadError as error:
                entry.fault = str(error)
        return ballots

    def _require_state(self, payloads: list[P], implied_round: int) -> None:
        """Going on without the earlier rounds' state would give a wrong result, so the round must fail."""
        if not self.needs_state or self._memory is not None:
            return
        later = [payload for payload in payloads if (payload.round or implied_round) > 1]
        if 2 * len(later) > len(payloads) and not self.starts_a_run(later):
            raise AggregationError(
                f"{self.name} got round {median_low(payload.round or implied_round for payload in later)}, but the "
                "state of the earlier rounds is lost: the coordinator was restarted, newer runs displaced this one, "
                "or round 1 failed; start again from round 1"
            )

    def _settle(self, entries: list[Entry[P]], context: Context) -> tuple[Round[P], Outcome]:
        """Combine the valid payloads, just as if the others had never come.

        A clean round reads each tensor once, checking it as it goes. At the first sign of trouble
        all values are checked, and the votes are taken again without the faulty.
        """
        ballots = self._ballots(entries, context)
        try:
            this = self._convene(entries, ballots, screened=False)
            return this, self.combine(this)
        except (SuspectValuesError, AggregationError):
            for entry in entries:
                try:
                    if entry.fault is None:
                        entry.payload.screen(Decoder(self.limits))
                except PayloadError as error:
                    entry.fault = str(error)
        this = self._convene(entries, ballots, screened=True)
        return this, self.combine(this)

    def _convene(self, entries: list[Entry[P]], ballots: dict[Entry[P], Ballot], screened: bool) -> Round[P]:
        for entry in entries:
            entry.outvoted = None
        number = self._agree_on_round(entries, ballots)
        self._require_state([entry.payload for entry in present(entries)], number)
        state = self._memory.state if self._memory and number > 1 else None
        settings = _agree_on_options({entry: ballots[entry].settings for entry in self._someone(entries)})
        agree({entry: ballots[entry].layout for entry in present(entries)}, "layout")
        self.reconcile(present(entries), state)
        if not screened and any(entry.outvoted for entry in entries):
            raise SuspectValuesError  # a payload with bad values must not have swayed a vote
        self._check_quorum(entries, settings)
        outvoted = [entry.payload for entry in entries if entry.outvoted]
        return Round(number, by_content(present(entries)), settings, state, screened, outvoted)

    @staticmethod
    def _someone(entries: list[Entry[P]]) -> list[Entry[P]]:
        if remaining := present(entries):
            return remaining
        raise AggregationError(f"no usable payload: {common_reasons(entries)}")

    def _agree_on_round(self, entries: list[Entry[P]], ballots: dict[Entry[P], Ballot]) -> int:
        rounds = {entry: {"round": ballots[entry].round} for entry in self._someone(entries)}
        # A sender of several payloads has no vote, but a replay of its old one must not cost it the round.
        doubles = set(in_conflict(entries))
        voters = {entry: ballot for entry, ballot in rounds.items() if entry not in doubles} or rounds
        # A replay can never count, so it may lose the vote or win it, but must not tie it.
        over = range(2, self._memory.round + 1 if self._memory else 0)
        fresh = {entry: ballot for entry, ballot in voters.items() if ballot["round"] not in over}
        voters = fresh if 2 * len(fresh) >= len(voters) else voters
        number: int = agree(rounds, "round", agree(voters, "round"))["round"]
        for entry in in_conflict(entries):
            entry.outvoted = "client_id: came with different payloads; give each client its own id"
        if number in over:
            raise AggregationError(f"round {number} is over; send round {over.stop}, or round 1 to start a new run")
        return number

    def _check_quorum(self, entries: list[Entry[P]], settings: Settings) -> None:
        invalid = [entry for entry in entries if entry.reason and not entry.excused]
        if invalid and settings[RoundOptions].on_invalid == "fail":
            raise AggregationError(f"on_invalid is 'fail', and a payload is invalid: {common_reasons(invalid)}")
        count = len(self._someone(entries))
        if shortfall := self.shortfall(settings, count_senders(entries), count):
            (needed, fix), reasons = shortfall, common_reasons(entries)
            raise AggregationError(
                f"{self.name} needs at least {needed} clients, but has {count}; add clients or {fix}"
                + (f". Set aside: {reasons}" if reasons else "")
            )


def _agree_on_options(wishes: dict[Entry[P], Settings]) -> Settings:
    agree({entry: {f"options.{k}": v for k, v in wish.values.items()} for entry, wish in wishes.items()}, "options")
    winners = present(list(wishes))
    settings = wishes[winners[0]]
    for entry in winners:
        if overruled := sorted(k for k, v in entry.payload.options.items() if settings.values.get(k) != v):
            entry.note(f"options fixed by the coordinator or the run's first round: {', '.join(overruled)}")
    return settings
