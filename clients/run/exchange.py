"""The one exchange loop: it packs the messages, numbers the rounds, makes the ids, and leaves nobody waiting."""

import json
import logging
import secrets
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, InstanceOf, StrictBool, StrictStr

from aggregators.coordinator.handshake import HANDSHAKE
from aggregators.coordinator.routing import ROUTE
from aggregators.errors import AggregationError, PayloadError, printable
from aggregators.payloads import brief
from aggregators.payloads.envelope import Name, Schema
from aggregators.payloads.fields import Count, Fraction, PositiveCount
from aggregators.payloads.masked import Digest, Roster
from aggregators.payloads.packing import as_if_packed, pack
from aggregators.payloads.replies import sendable
from aggregators.pipeline.meta import CommunicationId
from aggregators.sums.intercept import InterceptAggregator
from clients.errors import InputError, RunError
from clients.messages import Message, Reply, checked
from clients.privacy.masking import Masking
from clients.privacy.policy import NO_POLICY
from clients.run.record import Record
from clients.sdk import system_settings
from clients.stage import CALIBRATION

logger = logging.getLogger(__name__)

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


def calibrates(reply: Mapping[str, Any]) -> bool:
    """Whether a reply completes a model. Under `epsilon`, calibration is one of the sums."""
    sums = reply["sums"] if isinstance(reply.get("sums"), dict) else {}
    return reply["status"] == "ok" and (
        CALIBRATION in sums or reply["aggregator"] in (CALIBRATION, InterceptAggregator.name)
    )


class _Weight(Schema):
    weight: Fraction | None


class _Receipt(Schema):
    #: There may be hundreds, so a clinic checks only its own weight, and only its own line of the report.
    weights: dict[str, Any] = {}
    options: dict[str, Any] = {}
    coordinator_exchanges: PositiveCount | None = None
    #: After a void exchange, the clinics that go on.
    roster: list[StrictStr] = []


class _Line(Schema):
    reason: StrictStr | None
    notes: list[Any] = []


class _Report(Schema):
    clients: list[InstanceOf[dict[str, Any]]]
    notes: list[Any] = []

    def line(self, client_id: str) -> _Line:
        own = next((line for line in self.clients if line.get("client_id") == client_id), None)
        return checked(_Line, own or {"reason": "no reason given"})


class _Envelope(Schema):
    #: An exchange is idle if it is routed, and every client abstains. A secure one is void if it must be made again.
    status: Literal["ok", "failed", "idle", "void"]
    round: PositiveCount | None
    aggregator: StrictStr
    receipt: _Receipt | None = None
    report: _Report = _Report(clients=[])
    #: A team's aggregator may use these two names for results of its own, so they can be anything.
    error: Any = "no cause was given"
    done: Any = False


def _from_json(text: Any) -> Any:
    try:
        return json.loads(text)
    except (TypeError, RecursionError):
        raise ValueError("must be JSON") from None


class _Terms(Schema):
    #: Each aggregator in turn, with its number of exchanges. A run without one has routed exchanges.
    schedule: Annotated[list[tuple[Name, PositiveCount]], BeforeValidator(_from_json)] | None = None


class Agreement(Schema):
    plan: dict[str, StrictStr]
    exchanges: PositiveCount
    run: Annotated[StrictStr, Field(pattern=r"^[0-9a-f]{16}$")]
    clients: PositiveCount
    approximate_rows: Count
    synthetic: StrictBool
    #: In a secure run, by clinic.
    public_keys: dict[StrictStr, Digest] = {}


class Exchange:
    """One participant's way through a run's exchanges.

    The SDK's aggregator waits for every participant in each of a fixed number of exchanges, so
    `finish` must be called whatever happens.
    """

    def __init__(
        self, communicator: Any, client_id: str, coordinator_id: str, exchanges: int, client_ids: Collection[str]
    ) -> None:
        #: As the SDK has named them, which the coordinator cannot change.
        self._participants = {coordinator_id, *client_ids}
        self.communicator, self.client_id, self.coordinator_id = communicator, client_id, coordinator_id
        self.total, self.used = exchanges, 0
        self.agreement: Agreement | None = None
        self._schedule: list[tuple[str, int]] | None = None
        self._listed: list[str] = []
        self._rounds: Counter[str] = Counter()
        self._over = self._calibrated = False
        self._masking: Masking | None = None
        self.record = Record()
        self.policy = NO_POLICY
        #: How many clinics counted in the last exchange; before the first, how many the SDK has named.
        self.counted = len(self._participants)
        #: Sees each reply as it came, also while this clinic abstains.
        self.on_reply: Callable[[dict[str, Any]], None] = lambda reply: None

    @classmethod
    def of(cls, app: Any, exchanges: int) -> "Exchange":
        """For a `BaseFederatedApp` in a federated run."""
        return cls(
            app.communicator, app.federated_client_id, app.federated_aggregator_id, exchanges, app.federated_client_ids
        )

    @property
    def _routed(self) -> bool:
        return self.agreement is not None and self._schedule is None

    @property
    def completed(self) -> bool:
        """Whether the run has reached its end without a failed round, with or without this clinic."""
        # Routed exchanges also run out if every clinic abstains, since such an exchange is idle and does not fail.
        fruitless = self._routed and not self._calibrated
        return self.agreement is not None and not self._over and self.used >= self.total and not fruitless

    @property
    def roster(self) -> Roster | None:
        """In a secure run, the clinics that are summed as of now."""
        return self._masking.roster if self._masking else None

    def greet(self, greeting: Message, masking: Masking | None = None) -> Reply:
        """The first exchange, under a name and an id that no setting changes. It sets `agreement`.

        With `masking`, every later payload is masked or not sent at all, whatever the reply says.
        """
        refuse_privacy_switches()
        self._masking, greeting = masking, masking.greeting(greeting) if masking else greeting
        try:
            reply, envelope = self._exchange(HANDSHAKE, self._packed(self._greeting() | greeting))
            agreement = checked(Agreement, reply)
            self._schedule = checked(_Terms, agreement.plan).schedule
        except PayloadError as error:
            self._over = True  # without a plan, there is no telling where to abstain
            raise RunError(f"the reply to the handshake is invalid ({error}); use one version everywhere") from None
        self.agreement, self.total = agreement, agreement.exchanges
        self._listed = brief.listed(envelope.report.clients)
        if theirs := envelope.receipt and envelope.receipt.coordinator_exchanges:
            self._fail(
                f"federated_rounds is {theirs} at the coordinator and {self.total} at most clinics; make them equal"
            )
        if masking and reply.accepted:
            masking.enrol(agreement.public_keys, greeting["plan"], self._participants)
            self.record.roster, self.record.cover = masking.roster, masking.cover
            logger.info("%s is in the secure session %s", self.client_id, masking.roster.session)
        return reply

    def send(self, aggregator: str, message: Message) -> Reply:
        """Send a message to an aggregator, and return its reply. A failed round raises `RunError`."""
        return self.send_afresh(aggregator, lambda roster: message)

    def send_afresh(self, aggregator: str, make: Callable[[Roster | None], Message]) -> Reply:
        """The same for a message that must not leave twice, such as one with noise.

        `make` is called with the `roster` before each attempt: once, and once more after each void exchange.
        """
        unexplained = False
        while True:
            self._require_an_exchange()
            roster = self.roster
            message = self._packed(make(roster), as_if_packed if self._masking else pack)
            if self._masking:
                message = self._masking.masked(aggregator, message, self._rounds[aggregator] + 1, self.used + 1)
            self.policy.require_clinics(self._masking.cover.smallest if self._masking else self.counted)
            reply, envelope = self._exchange(aggregator, message)
            self.record.exchanges[aggregator] += 1
            if envelope.status != "void":
                break
            self._rounds[aggregator] -= 1
            self._go_on_without_the_faulty(reply, envelope)
            if unexplained and self.roster == roster:
                raise RunError("the coordinator voided two exchanges in a row, and named nobody; start the run again")
            unexplained = self.roster == roster
        if self._masking:
            self._masking.settle(reply, reply.accepted)
        self._note_done(aggregator, envelope)
        return reply

    def _go_on_without_the_faulty(self, reply: Reply, void: _Envelope) -> None:
        if self._masking is None or void.receipt is None:
            raise PayloadError("only an exchange of a secure run can be void", "status")
        before, remaining = self._masking.roster, void.receipt.roster
        self._masking.shrink(remaining)
        if self.client_id not in remaining:
            raise RunError(f"this clinic was left out of the secure sum for good: {reply.rejection}")
        self.record.roster = self._masking.roster
        self.record.void_exchanges += 1
        self.record.left += [
            {
                "clinic": printable(name, 256),
                "exchange": self.used,
                "reason": printable(void.report.line(name).reason, 500),
            }
            for name in before.members
            if name not in remaining
        ]

    def _note_done(self, aggregator: str, envelope: _Envelope) -> None:
        if envelope.done is True and self._schedule:
            self._schedule = [stage for stage in self._schedule if stage[0] != aggregator]

    def _require_an_exchange(self) -> None:
        if self._over:
            raise RunError("the run is over, so nothing more can be sent")
        if self.used >= self.total:
            others = "the handshake and any void ones" if self._masking else "the handshake"
            raise InputError(
                f"all {self.total} exchanges of the run are used up, {others} among them; raise federated_rounds"
            )

    def finish(self, abstain: str | None = None, stop_when_idle: bool = False) -> None:
        """Abstain from whatever work is left, and sit out the exchanges that nobody needs.

        `stop_when_idle` ends the SDK's loop once all have finished. The platform would take that for an error.
        """
        abstention = {"abstain": abstain or "it has finished"}
        while self.agreement is not None and not self._over and self.used < self.total:
            with suppress(PayloadError):
                due = next((name for name, count in self._schedule or () if self._rounds[name] < count), None)
                if self._routed:
                    if self._exchange(None, self._packed(abstention))[1].status == "idle" and stop_when_idle:
                        self._stop_the_loop("all clinics have finished")
                elif due:
                    self._note_done(due, self._exchange(due, self._packed(abstention))[1])
                else:
                    self._exchange(HANDSHAKE, self._packed(self._greeting() | {"plan": self.agreement.plan}))

    def withdraw(self, error: BaseException, stop_when_idle: bool = False) -> None:
        """Finish after an error. Its text may quote a patient's data, so the others are told only its kind."""
        cause = f"its code raised {type(error).__name__}"
        if isinstance(error, InputError | PayloadError):
            cause = (
                "its data or settings cannot be used" if isinstance(error, InputError) else "it could not use a reply"
            )
        with suppress(RunError):  # its own error is the one to report
            self.finish(cause, stop_when_idle)

    def _greeting(self) -> Message:
        is_coordinator = self.client_id == self.coordinator_id
        nonce = secrets.token_hex(8)
        return {"exchanges": self.total, "nonce": nonce, "coordinator": is_coordinator, "reads_brief": brief.VERSION}

    def _next_id(self, number: int) -> str:
        self.used += 1
        return CommunicationId(self.agreement.run if self.agreement else None, number, self._routed).text(self.used)

    def _packed(self, message: Message, pack: Callable[[Message], Any] = pack) -> Message:
        """A payload that is not JSON would be lost on its way, and everyone would wait for it. So refuse it here."""
        try:
            payload: Message = sendable(pack(message | {"client_id": self.client_id}), "payload")
        except AggregationError as error:
            raise InputError(str(error)) from None
        return payload

    def _exchange(self, name: str | None, payload: Message) -> tuple[Reply, _Envelope]:
        """`name` is None only to abstain from a routed exchange, whichever aggregator it is for.

        The `payload` is packed or masked, and is the communicator's from here on: a simulation empties it once sent.
        """
        payload["client_id"], number = self.client_id, 1
        if name is not None:
            self._rounds[name] += 1
            number = payload["round"] = self._rounds[name]
            if self._routed:
                payload[ROUTE] = name
        fields = self._round_trip(payload, HANDSHAKE if self._routed else str(name), self._next_id(number))
        fields = brief.restored(fields, self._listed)
        envelope = checked(_Envelope, fields)
        self.on_reply(fields)
        self._calibrated |= calibrates(fields)
        if envelope.status == "failed":
            where = f"round {number} of {name}" if name else f"a round of {printable(envelope.aggregator)}"
            self._fail(f"{where} failed: {printable(envelope.error, 2000)}")
        if name is None:
            return Reply(fields, accepted=False), envelope
        if self._routed and envelope.aggregator != name:
            raise InputError(
                f"this clinic sent to {printable(name)} while the others sent to {printable(envelope.aggregator)}; "
                "call the same aggregators in the same order everywhere"
            )
        # A tutorial-style aggregator does not number its rounds, and a routed id has no number to lend it.
        if envelope.aggregator != name or envelope.round not in (number, None if self._routed else number):
            raise PayloadError(f"the reply is not for round {number} of {name}", "round")
        if envelope.receipt is None:
            raise PayloadError("is missing", "receipt")
        self.counted = len(envelope.receipt.weights)
        return self._reply(fields, envelope.receipt, envelope.report), envelope

    def _reply(self, fields: dict[str, Any], receipt: _Receipt, report: _Report) -> Reply:
        own = report.line(self.client_id)
        notes = [*report.notes, *(f"{self.client_id}: {note}" for note in own.notes)]
        notes = [printable(note, 1000) for note in notes]
        if self.client_id in receipt.weights:
            weight = checked(_Weight, {"weight": receipt.weights[self.client_id]}).weight
            return Reply(fields, True, weight, receipt.options, notes=notes)
        weight = None if None in receipt.weights.values() else 0.0
        return Reply(fields, False, weight, receipt.options, printable(own.reason, 500), notes)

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

    def _fail(self, cause: str) -> None:
        self._stop_the_loop(cause)
        raise RunError(cause)

    def _stop_the_loop(self, cause: str) -> None:
        """End the run for everyone in one more exchange, rather than sit out hundreds.

        Every participant has seen the same reply. Each now names an aggregator that does not
        exist, which ends the SDK's loop with that name as its error, and none waits for a reply.
        """
        self._over = True
        # After a failed handshake, this clinic's own count of exchanges may not be the coordinator's.
        if self.used < self.total or self.used == 1:
            name = f"run stopped: {cause}".encode("ascii", "replace")[:240].decode()
            payload, communication_id = {"abstain": "the run has stopped"}, self._next_id(1) + "-stop"
            with suppress(OSError, RuntimeError):
                if hasattr(self.communicator, "publish_result"):  # the coordinator cannot send without waiting
                    self.communicator.publish_result(communication_id, payload)
                    self.communicator.aggregate(payload, name, communication_id=communication_id)
                else:
                    self.communicator.send_data_to_aggregator(payload, name, communication_id=communication_id)
