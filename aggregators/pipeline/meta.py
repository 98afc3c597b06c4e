"""What the SDK says about an exchange: its `meta`, and the communication id in it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from aggregators.errors import printable
from aggregators.payloads.fields import whole

_RUN = re.compile(r"run-([0-9a-f]{16})-")
_EXCHANGE = re.compile(r"run-[0-9a-f]{16}-([0-9]{1,15})-")
_ROUND = re.compile(r"round-([0-9]{1,15})$")
_ROUTED = "routed"


@dataclass(frozen=True)
class CommunicationId:
    """The id under which the SDK groups one exchange's payloads. Other programs may use any text.

    >>> text = CommunicationId("0123456789abcdef", round=2).text(exchange=3)
    >>> text, CommunicationId.parse(text).round
    ('run-0123456789abcdef-3-round-2', 2)
    """

    #: The token that the handshake gave the run.
    run: str | None = None
    round: int | None = None
    #: Whether the payloads name their aggregator and round themselves, so that a client that abstains need not.
    routed: bool = False

    @classmethod
    def parse(cls, text: str | None) -> "CommunicationId":
        run, number = _RUN.match(text or ""), _ROUND.search(text or "")
        routed = run is not None and run.string.endswith(_ROUTED)
        return cls(run[1] if run else None, int(number[1]) or None if number else None, routed)

    @staticmethod
    def exchange_of(text: str | None) -> int:
        """The exchange's number in its run, or 0 if the id gives none."""
        found = _EXCHANGE.match(text or "")
        return int(found[1]) if found else 0

    def text(self, exchange: int) -> str:
        """The id of the run's `exchange`th exchange. Before the handshake's reply, the run has no token yet."""
        start = f"run-{self.run}-{exchange}" if self.run else "handshake"
        return f"{start}-{_ROUTED}" if self.routed else f"{start}-round-{self.round}"


@dataclass(frozen=True)
class Meta:
    """The SDK's `meta`, or the tutorial's older one, or none."""

    communication_id: str | None
    aggregator: str | None
    round: int | None
    epoch: int | None

    @classmethod
    def of(cls, meta: Any) -> "Meta":
        def read(name: str) -> Any:
            return meta.get(name) if isinstance(meta, Mapping) else getattr(meta, name, None)

        def text(name: str) -> str | None:
            value = read(name)
            return printable(value, 255) if isinstance(value, str) else None

        def count(name: str) -> int | None:
            try:
                return whole(read(name))
            except ValueError:
                return None

        communication_id, number = text("communication_id"), count("round")
        if number is None or number < 1:
            number = CommunicationId.parse(communication_id).round
        return cls(communication_id, text("to_aggregator") or text("aggregator"), number, count("epoch"))

    def envelope(self, status: str, name: str, number: int | None) -> dict[str, Any]:
        """The fields that every reply has."""
        fields = {
            "status": status,
            "round": number,
            "communication_id": self.communication_id,
            "aggregator": self.aggregator or name,
        }
        return fields if self.epoch is None else fields | {"epoch": self.epoch}
