"""The one exchange loop: it numbers the rounds, makes the ids, and leaves nobody waiting."""

import json
import secrets
from collections import Counter
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StrictBool, StrictStr
from pyfedappwrap.engine.config.system_config import system_settings

from aggregators.errors import PayloadError, printable
from aggregators.payloads.envelope import ClientId, Name, Schema
from aggregators.payloads.fields import Count, Fraction, PositiveCount
from clients.errors import RunError
from clients.learners.base import checked

HANDSHAKE = "handshake"
_MAX_FORGED_REPLIES = 100


def refuse_privacy_switches() -> None:
    if system_settings.dp.enabled:
        raise RunError(
            "the platform's DP switch is on: it would add noise to counts and shapes, and let packed tensors "
            "leave with none. Nothing was sent; turn DP__ENABLED off"
        )
    if system_settings.smpc.enabled:
        raise RunError(
            "the platform's SMPC switch is on: it aborts on text, and sums payloads that must be checked one "
            "by one. Nothing was sent; turn SMPC__ENABLED off"
        )


class _Line(Schema):
    client_id: ClientId | None
    accepted: StrictBool
    reason: StrictStr | None
    weight: Fraction | None


class _Report(Schema):
    clients: list[_Line]
    options: dict[str, Any] = {}
    coordinator_exchanges: PositiveCount | None = None


class _Envelope(Schema):
    status: Literal["ok", "failed"]
    round: PositiveCount | None
    aggregator: StrictStr
    report: _Report
    error: StrictStr = "no cause was given"
    done: StrictBool = False


def _from_json(text: Any) -> Any:
    try:
        return json.loads(text)
    except (TypeError, RecursionError):
        raise ValueError("must be JSON") from None


class _Terms(Schema):
    schedule: Annotated[list[tuple[Name, PositiveCount]], BeforeValidator(_from_json)]


class Agreement(Schema):
    plan: dict[str, StrictStr]
    exchanges: PositiveCount
    run: Annotated[StrictStr, Field(pattern=r"^[0-9a-f]{16}$")]
    clients: PositiveCount
    approximate_rows: Count
    synthetic: StrictBool


class Exchange:
    """One participant's way through a run's exchanges.

    The SDK's aggregator waits for every participant in each of a fixed number of exchanges, so
    `finish` must be called whatever happens.
    """

    def __init__(self, communicator: Any, client_id: str, coordinator_id: str, exchanges: int) -> None:
        self.communicator, self.client_id, self.coordinator_id = communicator, client_id, coordinator_id
        self.total, self.used = exchanges, 0
        self.agreement: Agreement | None = None
        #: Why the last payload was set aside, if it was.
        self.rejection: str | None = None
        #: What the last payload counted for, where the rule has weights.
        self.weight: float | None = None
        self._stages: list[tuple[str, int]] = []
        self._rounds: Counter[str] = Counter()
        self._over = False

    @property
    def due(self) -> str | None:
        """The aggregator of the next exchange that has work to do."""
        pending = (name for name, count in self._stages if self._rounds[name] < count)
        return next(pending, None) if self.used < self.total else None

    def greet(self, greeting: dict[str, Any]) -> Agreement:
        """The first exchange, under a name and an id that no setting changes."""
        refuse_privacy_switches()
        try:
            reply, envelope = self._exchange(HANDSHAKE, self._greeting() | greeting)
            agreement = checked(Agreement, reply)
            self._stages = checked(_Terms, agreement.plan).schedule
        except PayloadError as error:
            self._over = True  # without a plan, there is no telling where to abstain
            raise RunError(f"the reply to the handshake is invalid ({error}); use one version everywhere") from None
        self.agreement, self.total = agreement, agreement.exchanges
        if theirs := envelope.report.coordinator_exchanges:
            self._stop(
                f"federated_rounds is {theirs} at the coordinator and {self.total} at most clinics; make them equal"
            )
        return agreement

    def send(self, payload: dict[str, Any]) -> dict[str, Any]:
        """Send to the aggregator that is due, and return its reply. A failed round raises `RunError`."""
        name = self.due
        assert name is not None
        reply, envelope = self._exchange(name, payload)
        if envelope.done:
            self._stages = [stage for stage in self._stages if stage[0] != name]
        return reply

    def finish(self, abstain: str | None = None) -> None:
        """Abstain from whatever work is left, and sit out the exchanges that an early stop has spared."""
        while self.agreement is not None and not self._over and self.used < self.total:
            with suppress(PayloadError):
                if self.due:
                    self.send({"abstain": abstain or "it has stopped early"})
                else:
                    self._exchange(HANDSHAKE, self._greeting() | {"plan": self.agreement.plan})

    def _greeting(self) -> dict[str, Any]:
        is_coordinator = self.client_id == self.coordinator_id
        return {"exchanges": self.total, "nonce": secrets.token_hex(8), "coordinator": is_coordinator}

    def _next_id(self, number: int) -> str:
        self.used += 1
        return f"run-{self.agreement.run}-{self.used}-round-{number}" if self.agreement else "handshake-round-1"

    def _exchange(self, name: str, payload: dict[str, Any]) -> tuple[dict[str, Any], _Envelope]:
        self._rounds[name] += 1
        number = self._rounds[name]
        reply = self._round_trip(payload | {"client_id": self.client_id, "round": number}, name, self._next_id(number))
        envelope = checked(_Envelope, reply)
        if envelope.status == "failed":
            self._stop(f"round {number} of {name} failed: {printable(envelope.error, 2000)}")
        if (envelope.aggregator, envelope.round) != (name, number):
            raise PayloadError(f"round: the reply is not for round {number} of {name}")
        mine = [line for line in envelope.report.clients if line.client_id == self.client_id]
        self.rejection = printable(mine[0].reason, 500) if mine and not any(line.accepted for line in mine) else None
        self.weight = mine[0].weight if mine else None
        return reply, envelope

    def _round_trip(self, payload: dict[str, Any], name: str, communication_id: str) -> Any:
        try:
            package = self.communicator.aggregate(payload, name, communication_id=communication_id)
            # Any clinic can broadcast under the aggregator's name, but the controller stamps the sender.
            for _ in range(_MAX_FORGED_REPLIES):
                if package.meta.sender == self.coordinator_id:
                    return package.data
                package = self.communicator.await_data_from_aggregator(name, communication_id)
            raise RunError("the replies do not come from the coordinator")
        except (OSError, RuntimeError) as error:
            self._over = True
            raise RunError(
                f"exchange {self.used} of {self.total} got no reply from the coordinator: {error}"
            ) from error

    def _stop(self, cause: str) -> None:
        """End the run for everyone in one more exchange, rather than sit out hundreds.

        Every participant has seen the same failure. Each now names an aggregator that does not
        exist, which ends the SDK's loop with that name as its error, and none waits for a reply.
        """
        self._over = True
        if self.used < self.total or self.used == 1:
            name = f"run stopped: {cause}".encode("ascii", "replace")[:240].decode()
            payload, communication_id = {"abstain": "the run has stopped"}, self._next_id(1) + "-stop"
            with suppress(OSError, RuntimeError):
                if hasattr(self.communicator, "publish_result"):  # the coordinator cannot send without waiting
                    self.communicator.publish_result(communication_id, payload)
                    self.communicator.aggregate(payload, name, communication_id=communication_id)
                else:
                    self.communicator.send_data_to_aggregator(payload, name, communication_id=communication_id)
        raise RunError(cause)
