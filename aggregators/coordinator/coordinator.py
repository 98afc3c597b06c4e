"""Aggregators as the SDK must see them: they never raise, and every reply can be sent."""

import logging
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from aggregators.coordinator.handshake import HANDSHAKE
from aggregators.coordinator.masking import Received, SecureSum, refuse_masked
from aggregators.coordinator.routing import require_known, routed
from aggregators.coordinator.rows import ROW_COUNT, RowCountAggregator
from aggregators.coordinator.runs import Run, Runs
from aggregators.errors import AggregationError, located, printable
from aggregators.payloads import brief
from aggregators.payloads.masked import Roster
from aggregators.payloads.replies import sendable
from aggregators.pipeline.aggregator import Aggregator
from aggregators.pipeline.meta import CommunicationId, Meta
from aggregators.pipeline.receipt import Receipt, Trust
from aggregators.pipeline.report import blank_report, for_broadcast
from aggregators.sdk import AppAggregator

logger = logging.getLogger(__name__)


class Coordinator:
    """Registers aggregators with the SDK, and stands between the two."""

    def __init__(
        self,
        aggregators: Mapping[str, Aggregator[Any, Any]],
        on_reply: Callable[[dict[str, Any]], None] = lambda reply: None,
        save_model: Callable[[Any], str | None] = lambda aggregated: None,
        on_payloads: Callable[[list[Any]], None] = lambda payloads: None,
    ) -> None:
        """`on_reply` sees each reply with its exact weights, before they are rounded for the clinics.

        `on_payloads` sees each exchange's payloads as they arrive.
        """
        self._aggregators = dict(aggregators)
        self._on_reply, self.save_model, self._on_payloads = on_reply, save_model, on_payloads
        self.runs = Runs(self._aggregators | {ROW_COUNT: RowCountAggregator()})

    def register(self, engine_or_runner: Any) -> None:
        for name in self._aggregators:
            engine_or_runner.register_aggregator(_Registered(self, name), name)

    def aggregate(self, name: str, data: list[Any], n_clients: int | None, meta: Any) -> dict[str, Any]:
        described = Meta.of(meta)
        exchange = CommunicationId.parse(described.communication_id)
        try:
            self._on_payloads(data)
            run, received = self.runs[exchange.run], None
            wanted: str | None = name
            if run.secure_sum:
                received = run.secure_sum.receive(data, CommunicationId.exchange_of(described.communication_id))
                wanted = require_known(received.frame.aggregator, [*self._aggregators, ROW_COUNT]) if received else None
            elif exchange.routed:
                refuse_masked(data)
                wanted, data = routed(data, self._aggregators)
            if wanted is None:
                return described.envelope("idle", name, None)
            if exchange.routed:
                name, described = wanted, replace(described, aggregator=wanted)
            reply = _on_totals(run, received, meta) if received else self._reply(run, name, data, n_clients, meta)
            reply = described.envelope("ok", name, described.round) | {"report": blank_report()} | reply
            reply = dict(sendable(reply | {"aggregator": described.aggregator or reply["aggregator"]}, name))
            broadcast = reply | {"report": for_broadcast(reply["report"])}
            if run.listed:
                broadcast = brief.shortened(broadcast, run.listed)
            elif name == HANDSHAKE and exchange.run is None and _read_brief_replies(data):
                ids = self.runs[reply["run"]].listed = brief.listed(reply["report"]["clients"])
                broadcast = brief.shortened(broadcast, ids, with_ids=True)
        except BaseException as error:  # raising here would leave every clinic waiting for its timeout
            if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
                raise  # the user's Ctrl-C
            reply = described.envelope("failed", name, described.round) | _failure(error, name)
            broadcast = reply | {"report": for_broadcast(reply["report"])}
        self._on_reply(reply)
        return broadcast

    def _reply(self, run: Run, name: str, data: list[Any], n_clients: int | None, meta: Any) -> dict[str, Any]:
        aggregator = _ready(run, name)
        reply = aggregator.aggregate(run.stopping.collect(data), n_clients, meta)
        if not isinstance(reply, dict):
            raise AggregationError(f"{name}.aggregate must return a dict, such as the one that it gets from super()")
        receipt = aggregator.receipt or _unchecked_receipt(data)
        if aggregator.trains:
            run.trust = receipt.trust
        if name == HANDSHAKE and "public_keys" in reply:
            self.runs[reply["run"]].secure_sum = SecureSum(Roster.start(reply["public_keys"], reply["plan"]))
        return run.stopping.judged(reply | {"receipt": receipt.for_broadcast()}, receipt.trust)


def _read_brief_replies(greetings: list[Any]) -> bool:
    """All get the same reply, so one clinic of an earlier version keeps it in its long form."""
    versions = [one.get("reads_brief") if isinstance(one, dict) else None for one in greetings]
    return len(versions) >= brief.FEWEST_CLINICS and all(version == brief.VERSION for version in versions)


def _on_totals(run: Run, received: Received, meta: Any) -> dict[str, Any]:
    """The reply to an exchange of a secure run."""
    assert run.secure_sum is not None
    aggregator = _ready(run, received.frame.aggregator)
    if received.faults:
        reply = run.secure_sum.leave(received, aggregator)
        for other in run.aggregators.values():
            other.note_departure()
        return reply
    reply = run.secure_sum.aggregate(received, aggregator, meta, run.stopping)
    if aggregator.trains and aggregator.receipt:
        run.trust = aggregator.receipt.trust
    return run.stopping.judged(reply, aggregator.receipt.trust if aggregator.receipt else None)


def _ready(run: Run, name: str) -> Aggregator[Any, Any]:
    aggregator = run.aggregator(name)
    if aggregator.follows_training:
        aggregator.trust = run.trust_for(name)
    aggregator.receipt = None
    return aggregator


def _unchecked_receipt(data: list[Any]) -> Receipt:
    """For code that combined the payloads by itself. It may be a defence, which calibration must not undo."""
    senders = [payload.get("client_id") for payload in data if isinstance(payload, dict) and not payload.get("abstain")]
    return Receipt({printable(sender, 256): None for sender in senders}, {}, Trust(None, robust=True))


def _failure(error: BaseException, name: str) -> dict[str, Any]:
    if isinstance(error, AggregationError):
        cause, report = printable(error, 2000), error.report
        logger.info("round failed: %s", cause)
    else:
        cause, report = f"{name} raised {located(error)}", None
        logger.error("round failed: %s", cause, exc_info=error)
    return {"error": cause, "report": (report or blank_report()) | {"error": cause}}


class _Registered(AppAggregator):
    def __init__(self, coordinator: Coordinator, name: str) -> None:
        self._coordinator, self.name = coordinator, name

    def aggregate(self, data: list[Any], n_clients: int | None = None, meta: Any = None) -> dict[str, Any]:
        return self._coordinator.aggregate(self.name, data, n_clients, meta)

    def save_model(self, aggregated: Any) -> str | None:
        """Newer platform versions call this with the run's last reply."""
        return self._coordinator.save_model(aggregated)

    def reset(self) -> None:
        self._coordinator.runs.reset(self.name)
