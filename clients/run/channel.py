"""The two channels that stages run on: a clinic's exchanges as they happen, and a finished run's replies."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from aggregators.payloads.masked import Roster
from clients.messages import Message, Mod, Reply, Send, through
from clients.privacy.settings import SPARE_EXCHANGES, SUM
from clients.run.exchange import Exchange
from clients.stage import NoExchangeError


class Live:
    """The exchanges that follow a handshake."""

    def __init__(self, exchange: Exchange) -> None:
        assert exchange.agreement is not None
        self._exchange, self.client_id, agreed = exchange, exchange.client_id, exchange.agreement
        self.clinics, self.approximate_rows, self.synthetic = agreed.clients, agreed.approximate_rows, agreed.synthetic
        self.coordinates = exchange.client_id == exchange.coordinator_id

    def exchange(self, purpose: str, aggregator: str, turn: Callable[[Send], Reply]) -> Reply:
        reply = turn(partial(self._exchange.send, aggregator))
        self._exchange.record.purposes[self._exchange.used] = purpose
        return reply

    def release(
        self, purpose: str, make: Callable[[Roster | None], Message], share: float, mods: Sequence[Mod] = ()
    ) -> Reply:
        def charged(roster: Roster | None) -> Message:
            message = make(roster)
            self._exchange.record.charges[self._exchange.used + 1] = purpose, share
            return message

        def send(first: Message) -> Reply:
            unsent = [first]
            return self._exchange.send_afresh(SUM, lambda roster: unsent.pop() if unsent else charged(roster))

        return self.exchange(purpose, SUM, lambda _: through(mods, send)(charged(self._exchange.roster)))

    def must_stop(self, rounds_left: int, reserved: int) -> bool:
        """Void exchanges beyond the spare ones come out of training, which then leaves new spares for the rest."""
        available = self._exchange.total - self._exchange.used - reserved
        return self._exchange.roster is not None and available < rounds_left and available <= SPARE_EXCHANGES


class Recorded:
    """For a coordinator that has no rows, or has dropped out: every clinic makes the model from the replies alone."""

    client_id, coordinates = "", False

    def __init__(self, replies: Sequence[dict[str, Any]]) -> None:
        handshake, *later = (reply for reply in replies if reply["status"] == "ok")
        self.clinics, self.approximate_rows = handshake["clients"], handshake["approximate_rows"]
        self.synthetic, self._replies = handshake["synthetic"], deque(later)

    def _next(self, purpose: str, fits: Callable[[dict[str, Any]], bool]) -> Reply:
        if not self._replies or not fits(self._replies[0]):
            raise NoExchangeError(f"the run ended before {purpose}")
        reply = self._replies.popleft()
        return Reply(reply, accepted=False, options=reply["receipt"]["options"])

    def exchange(self, purpose: str, aggregator: str, turn: Callable[[Send], Reply]) -> Reply:
        return self._next(purpose, lambda reply: reply["aggregator"] == aggregator)

    def release(
        self, purpose: str, make: Callable[[Roster | None], Message], share: float, mods: Sequence[Mod] = ()
    ) -> Reply:
        return self._next(purpose, lambda reply: purpose in reply.get("sums", ()))

    def must_stop(self, rounds_left: int, reserved: int) -> bool:
        """The replies themselves show where training stopped."""
        return False
