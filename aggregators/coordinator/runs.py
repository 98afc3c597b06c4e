"""Each run's own aggregators. The SDK reuses one instance for all runs, and runs may overlap."""

from collections.abc import Mapping
from typing import Any

from aggregators.coordinator.masking import SecureSum
from aggregators.coordinator.stopping import EarlyStopping
from aggregators.errors import AggregationError
from aggregators.pipeline.aggregator import Aggregator
from aggregators.pipeline.receipt import Trust

MAX_RUNS = 8


class Run:
    """A run whose communication ids carry its token."""

    def __init__(self, registered: Mapping[str, Aggregator[Any, Any]]) -> None:
        self._registered = registered
        self.aggregators: dict[str, Aggregator[Any, Any]] = {}
        #: As of its last training round.
        self.trust: Trust | None = None
        #: Set by the handshake, if the run is secure.
        self.secure_sum: SecureSum | None = None
        #: Set by the handshake, if replies travel in their brief form: the clinics' ids.
        self.listed: list[str] | None = None
        self.stopping = EarlyStopping()

    def aggregator(self, name: str) -> Aggregator[Any, Any]:
        if name not in self.aggregators:
            self.aggregators[name] = self._registered[name].for_a_new_run()
        return self.aggregators[name]

    def trust_for(self, name: str) -> Trust | None:
        """What training found, for the aggregator `name`, which follows it."""
        if self.trust is None:
            raise AggregationError(
                f"{name} follows the run's training, but that state is lost: the coordinator was restarted, "
                "newer runs displaced this one, or nothing was trained; start the run again"
            )
        return self.trust


class UnnamedRuns(Run):
    """All exchanges without a token. They use the registered instances themselves."""

    def __init__(self, registered: Mapping[str, Aggregator[Any, Any]]) -> None:
        super().__init__(registered)
        self.aggregators = dict(registered)

    def trust_for(self, name: str) -> Trust | None:
        # The last training round may have been another run's. So keep its defence, but not its weights.
        return Trust(None, robust=True) if self.trust and self.trust.robust else None


class Runs:
    """The latest runs, by token."""

    def __init__(self, registered: Mapping[str, Aggregator[Any, Any]]) -> None:
        self._registered = registered
        self._unnamed = UnnamedRuns(registered)
        self._by_token: dict[str, Run] = {}

    def __getitem__(self, token: str | None) -> Run:
        if token is None:
            return self._unnamed
        # Putting it back makes it the last of the dict, so the first ones are those unused for the longest.
        run = self._by_token[token] = self._by_token.pop(token, Run(self._registered))
        for stale in list(self._by_token)[:-MAX_RUNS]:
            self._by_token.pop(stale, None)
        return run

    def reset(self, name: str) -> None:
        for run in (self._unnamed, *self._by_token.values()):
            if name in run.aggregators:
                run.aggregators[name].reset()
