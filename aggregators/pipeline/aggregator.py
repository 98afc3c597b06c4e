"""The one round that every aggregator runs.

validate -> agree -> order -> check the quorum -> combine -> check -> commit -> reply
"""

from abc import abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np

from aggregators.errors import AggregationError
from aggregators.kernels.columns import SuspectValuesError
from aggregators.payloads.replies import plain, require_finite
from aggregators.pipeline.admission import Admission, validate_all
from aggregators.pipeline.definition import Definition, Memory
from aggregators.pipeline.meta import Meta
from aggregators.pipeline.receipt import Receipt
from aggregators.pipeline.report import build_report
from aggregators.pipeline.round import Outcome, Round, S, check_outcome
from aggregators.pipeline.settings import Settings
from aggregators.pipeline.summing import Summands
from aggregators.pipeline.voting import Entry, P, drop_repeats, refusals
from aggregators.sdk import AppAggregator


class Aggregator(Definition[P, S], AppAggregator):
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

    @abstractmethod
    def combine(self, this: Round[P, S]) -> Outcome[S]:
        """The result of a round, with any new state. It may be called twice, so it must change nothing."""

    # Secure sums.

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
            error.refusals = refusals(entries)
            raise
        reply: dict[str, Any] = plain(outcome.fields) | described.envelope("ok", self.name, this.number)
        reply["report"] = build_report(entries, this.entries, outcome, this.settings.values)
        self.receipt = Receipt.after(this, outcome, refusals(entries))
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
        self._saw_the_start = not this.state_is_lost
        if outcome.state is not None:
            layout = self.layout(this.payloads[0], this.settings)
            self._memory = Memory(this.number, this.settings.values, layout or None, outcome.state)
        elif this.number == 1:
            self._memory = None
