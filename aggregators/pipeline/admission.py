"""Which payloads take part in a round: those that are valid, and agree with the majority and with the run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import median_low
from typing import Any, Generic

from aggregators.errors import AggregationError, PayloadError, lost_state, printable
from aggregators.kernels.columns import SuspectValuesError
from aggregators.kernels.cores import cores
from aggregators.kernels.threads import in_threads
from aggregators.payloads.arena import Arena, arenas_for
from aggregators.payloads.codec import Decoder
from aggregators.payloads.envelope import Layout, client_id
from aggregators.pipeline.definition import Definition, Memory
from aggregators.pipeline.promises import broken_by
from aggregators.pipeline.report import common_reasons
from aggregators.pipeline.round import Round, S
from aggregators.pipeline.settings import RoundOptions, Settings
from aggregators.pipeline.voting import Entry, P, agree, by_content, count_senders, in_conflict, objection, present

#: The members that reading a payload calls on.
_READING = ("read", "schema", "check_options", "parts")


@dataclass(frozen=True)
class Ballot:
    """What one payload votes for."""

    round: int
    settings: Settings
    layout: Layout


def validate_all(aggregator: Definition[P, S], payloads: Sequence[Any]) -> list[Entry[P]]:
    """Check each payload by itself. In a large packed round that is mostly decoding, which threads can share."""
    arenas, allowed = arenas_for(payloads, aggregator.limits), list[object]()
    if arenas is None:
        return [validate(aggregator, allowed, raw) for raw in payloads]
    threads = (
        cores() if aggregator.reads_in_threads and not broken_by(type(aggregator), "reads_in_threads", _READING) else 1
    )
    return in_threads(
        lambda job: validate(aggregator, allowed, *job), list(zip(payloads, arenas, strict=True)), threads
    )


def validate(aggregator: Definition[P, S], allowed: list[object], raw: Any, arena: Arena | None = None) -> Entry[P]:
    """Check one payload by itself. Most ask for the same options, so `allowed` holds the last that passed."""
    entry: Entry[P] = Entry()
    if not isinstance(raw, Mapping):
        entry.fault = "payload: must be a dict of field names to values"
        return entry
    decoder = Decoder(aggregator.limits, arena)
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
        entry.payload, known = aggregator.read(raw, decoder)
        wishes = [(name, type(value), value) for name, value in entry.payload.options.items()]  # True equals 1
        if wishes and wishes not in allowed:
            aggregator.check_options(entry.payload.options)
            allowed[:] = [wishes]
    except PayloadError as error:
        entry.fault = str(error)
        return entry
    if unknown := [printable(name, 40) for name in raw if name not in known]:
        entry.note(f"unknown fields were ignored: {', '.join(sorted(unknown)[:10])}")
    return entry


class Admission(Generic[P, S]):
    """The votes of one round, on its number, its options and its layout."""

    def __init__(
        self, aggregator: Definition[P, S], memory: Memory[S] | None, entries: list[Entry[P]], announced: int | None
    ) -> None:
        """`announced` is the round that the SDK's `meta` gives, if any."""
        self.aggregator, self.memory, self.entries = aggregator, memory, entries
        implied = announced or (memory.round + 1 if memory else 1)
        self._require_state(implied)
        self.ballots = self._ballots(implied)

    def _require_state(self, implied_round: int) -> None:
        """Going on without the earlier rounds' state would give a wrong result, so the round must fail."""
        if not self.aggregator.needs_state or self.memory is not None:
            return
        payloads = [entry.payload for entry in present(self.entries)]
        later = [payload for payload in payloads if (payload.round or implied_round) > 1]
        if 2 * len(later) > len(payloads) and not self.aggregator.starts_a_run(later):
            raise lost_state(self.aggregator.name, median_low(payload.round or implied_round for payload in later))

    def _ballots(self, implied_round: int) -> dict[Entry[P], Ballot]:
        """A payload that would be refused even if it won the vote must not sway it, so such payloads get no ballot."""
        aggregator, kept = self.aggregator, self.memory
        default_settings = cache(lambda: aggregator.settings_for({}))
        kept_settings = cache(lambda: aggregator.settings_for(kept.options if kept else {}))
        ballots = {}
        for entry in present(self.entries):
            payload, number = entry.payload, entry.payload.round or implied_round
            memory = kept if number > 1 else None
            try:
                if memory:
                    settings = kept_settings()
                else:
                    settings = aggregator.settings_for(payload.options) if payload.options else default_settings()
                layout = aggregator.layout(payload, settings)
                if not memory or number > memory.round:  # a past round is refused later, for being past
                    aggregator.admit(payload, settings, memory.state if memory else None)
                    fixed = aggregator.pinned_layout or (memory.layout if memory else None)
                    if fixed and layout and layout != fixed:
                        cause = objection(layout, fixed, "layout")
                        raise PayloadError(cause if aggregator.pinned_layout else f"{cause}, and as in earlier rounds")
                ballots[entry] = Ballot(number, settings, layout)
            except PayloadError as error:
                entry.fault = str(error)
        return ballots

    def screen(self) -> None:
        """Check every value of every payload, and set aside those with a bad one."""
        for entry in self.entries:
            try:
                if entry.fault is None:
                    entry.payload.screen(Decoder(self.aggregator.limits))
            except PayloadError as error:
                entry.fault = str(error)

    def vote(self, screened: bool, saw_the_start: bool) -> Round[P, S]:
        """Take all votes afresh among the valid payloads, and give the round of the winners."""
        entries = self.entries
        for entry in entries:
            entry.outvoted = None
        number = self._agree_on_round()
        self._require_state(number)
        state = self.memory.state if self.memory and number > 1 else None
        settings = self._agree_on_options()
        agree({entry: self.ballots[entry].layout for entry in present(entries)}, "layout")
        self.aggregator.reconcile(present(entries), state)
        if not screened and any(entry.outvoted for entry in entries):
            raise SuspectValuesError  # a payload whose bad values are still unseen may have swayed a vote
        self._check_quorum(settings)
        outvoted = [entry.payload for entry in entries if entry.outvoted]
        # An aggregator that needs state gets this far without it only if the payloads start a run.
        lost = number > 1 and not saw_the_start and not self.aggregator.needs_state
        ordered = by_content(present(entries), self.aggregator.random_ids)
        return Round(number, ordered, settings, state, lost, screened, outvoted)

    def _usable(self) -> list[Entry[P]]:
        if remaining := present(self.entries):
            return remaining
        raise AggregationError(f"no usable payload: {common_reasons(self.entries)}")

    def _agree_on_round(self) -> int:
        rounds = {entry: {"round": self.ballots[entry].round} for entry in self._usable()}
        # One sender must not outvote the others with many payloads, so a sender of several has no vote.
        # Its payloads stay in the round for now: one of them may be a replay, which the vote will remove.
        doubles = set(in_conflict(self.entries))
        voters = {entry: ballot for entry, ballot in rounds.items() if entry not in doubles} or rounds
        # Payloads for a finished round are refused anyway. Keep them out of the vote unless they are
        # the majority, or one replay could tie it and fail the round.
        finished = range(2, self.memory.round + 1 if self.memory else 0)
        fresh = {entry: ballot for entry, ballot in voters.items() if ballot["round"] not in finished}
        voters = fresh if 2 * len(fresh) >= len(voters) else voters
        number: int = agree(rounds, "round", agree(voters, "round"))["round"]
        for entry in in_conflict(self.entries):
            entry.outvoted = "client_id: came with different payloads; give each client its own id"
        if number in finished:
            raise AggregationError(f"round {number} is over; send round {finished.stop}, or round 1 to start a new run")
        return number

    def _agree_on_options(self) -> Settings:
        wishes = {entry: self.ballots[entry].settings.values for entry in self._usable()}
        agree({entry: {f"options.{k}": v for k, v in wish.items()} for entry, wish in wishes.items()}, "options")
        winners = present(self.entries)
        settings = self.ballots[winners[0]].settings
        for entry in winners:
            if overruled := sorted(k for k, v in entry.payload.options.items() if settings.values.get(k) != v):
                entry.note(f"options fixed by the coordinator or the run's first round: {', '.join(overruled)}")
        return settings

    def _check_quorum(self, settings: Settings) -> None:
        invalid = [entry for entry in self.entries if entry.reason and not entry.excused]
        if invalid and settings[RoundOptions].on_invalid == "fail":
            raise AggregationError(f"on_invalid is 'fail', and a payload is invalid: {common_reasons(invalid)}")
        count = len(self._usable())
        if quorum := self.aggregator.missed_quorum(settings, count_senders(self.entries), count):
            reasons = common_reasons(self.entries)
            raise AggregationError(
                f"{self.aggregator.name} needs at least {quorum.clients} clients, but has "
                f"{self.aggregator.summed_clients or count}; "
                f"add clients or {quorum.fix}" + (f". Set aside: {reasons}" if reasons else "")
            )
