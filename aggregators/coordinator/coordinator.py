"""Aggregators as the SDK must see them: they never raise, and keep each run's state apart."""

import copy
import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from aggregators.errors import AggregationError, printable
from aggregators.payloads.replies import sendable
from aggregators.pipeline.aggregator import Aggregator
from aggregators.pipeline.report import for_broadcast
from aggregators.pipeline.round import Context
from aggregators.pipeline.trust import Trust
from aggregators.sdk import AppAggregator
from aggregators.sums.calibration import CalibrationAggregator

logger = logging.getLogger(__name__)

#: A communication id that starts like this belongs to the run that the handshake named.
_RUN = re.compile(r"run-([0-9a-f]{16})-")
_MAX_RUNS = 8


@dataclass
class _Run:
    aggregators: dict[str, AppAggregator] = field(default_factory=dict)
    trust: Trust | None = None


class Coordinator:
    def __init__(
        self,
        aggregators: Mapping[str, AppAggregator],
        on_reply: Callable[[dict[str, Any]], None] = lambda reply: None,
        save_model: Callable[[Any], str | None] = lambda aggregated: None,
    ) -> None:
        """`on_reply` sees each reply with its exact weights, before they are rounded for the clinics."""
        for name, aggregator in aggregators.items():
            if isinstance(aggregator, type) or not callable(getattr(aggregator, "aggregate", None)):
                raise AggregationError(f"{printable(name)}: register an instance with an aggregate method")
        self._aggregators = dict(aggregators)
        self._on_reply, self.save_model = on_reply, save_model
        self._unnamed_run = _Run(dict(aggregators))
        self._runs: dict[str, _Run] = {}

    def register(self, engine_or_runner: Any) -> None:
        for name in self._aggregators:
            engine_or_runner.register_aggregator(_Registered(self, name), name)

    def aggregate(self, name: str, data: list[Any], n_clients: int | None, meta: Any) -> dict[str, Any]:
        context = Context.of(meta)
        try:
            reply: dict[str, Any] = sendable(self._reply(self._run_of(context), name, data, n_clients, meta), name)
        except Exception as error:  # raising here would leave every clinic waiting for its timeout
            known = isinstance(error, AggregationError)
            cause = printable(error if known else f"{name} raised {type(error).__name__}: {error}", 2000)
            logger.log(logging.INFO if known else logging.ERROR, "round failed: %s", cause, exc_info=not known)
            report = getattr(error, "report", None) if known else None
            reply = context.envelope("failed", name, context.round) | {"error": cause}
            reply["report"] = (report or _blank_report()) | {"error": cause}
        self._on_reply(reply)
        return reply | {"report": for_broadcast(reply["report"])}

    def reset(self, name: str) -> None:
        for run in (self._unnamed_run, *self._runs.values()):
            if reset := getattr(run.aggregators.get(name), "reset", None):
                reset()

    def _run_of(self, context: Context) -> _Run:
        match = _RUN.match(context.communication_id or "")
        if match is None:
            return self._unnamed_run
        run = self._runs[match[1]] = self._runs.pop(match[1], _Run())
        for stale in list(self._runs)[:-_MAX_RUNS]:
            self._runs.pop(stale, None)
        return run

    def _reply(self, run: _Run, name: str, data: list[Any], n_clients: int | None, meta: Any) -> dict[str, Any]:
        if name not in run.aggregators:
            run.aggregators[name] = _for_a_new_run(self._aggregators[name])
        aggregator = run.aggregators[name]
        if not isinstance(aggregator, Aggregator):
            reply = _foreign_reply(aggregator, name, data, meta)
            run.trust = Trust(None, robust=True)  # it may be a defence, which calibration must not undo
            return reply
        if isinstance(aggregator, CalibrationAggregator):
            aggregator.trust = self._trust_for_calibration(run)
        reply = aggregator.aggregate(data, n_clients, meta)
        if aggregator.trains:
            run.trust = aggregator.trust
        return reply

    def _trust_for_calibration(self, run: _Run) -> Trust | None:
        if run is self._unnamed_run:
            # Without a token, the last training round may be another run's: keep its defence, but not its weights.
            return Trust(None, robust=True) if run.trust and run.trust.robust else None
        if run.trust is None:
            raise AggregationError(
                "calibration follows the run's training, but that state is lost: the coordinator was restarted, "
                "or newer runs displaced this one; start the run again"
            )
        return run.trust


class _Registered(AppAggregator):
    def __init__(self, coordinator: Coordinator, name: str) -> None:
        self._coordinator, self.name = coordinator, name

    def aggregate(self, data: list[Any], n_clients: int | None = None, meta: Any = None) -> dict[str, Any]:
        return self._coordinator.aggregate(self.name, data, n_clients, meta)

    def save_model(self, aggregated: Any) -> str | None:
        """Newer platform versions call this with the run's last reply."""
        return self._coordinator.save_model(aggregated)

    def reset(self) -> None:
        self._coordinator.reset(self.name)


def _for_a_new_run(registered: AppAggregator) -> AppAggregator:
    if not isinstance(registered, Aggregator):
        try:
            return copy.deepcopy(registered)
        except TypeError:  # it holds a lock or a file, so runs must share it
            return registered
    own = copy.copy(registered)
    own.reset()
    return own


def _blank_report() -> dict[str, Any]:
    return {"clients": [], "device": "cpu", "weighting": "unknown", "options": {}, "notes": []}


def _foreign_reply(aggregator: AppAggregator, name: str, data: list[Any], meta: Any) -> dict[str, Any]:
    """An aggregator from outside the pipeline validates nothing, but at least must not hang the run."""
    taking_part = [payload for payload in data if not (isinstance(payload, dict) and payload.get("abstain"))]
    result = aggregator.aggregate(taking_part, len(taking_part), meta)
    if not isinstance(result, dict):
        raise AggregationError(f"{name} must return a dict, such as {{'vector': [...]}}")
    context = Context.of(meta)
    return copy.deepcopy(result) | context.envelope("ok", name, context.round) | {"report": _blank_report()}
