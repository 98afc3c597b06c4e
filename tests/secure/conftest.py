import copy

import pytest

from clients.run.exchange import Exchange


class Wire:
    """Stands between every clinic and the SDK. It keeps what leaves, and may spoil payloads and replies."""

    def __init__(self):
        self.reset()

    def reset(self):
        #: By clinic and exchange, what the clinic handed to the SDK.
        self.sent = {}
        self.on_payload = self.on_reply = lambda clinic, exchange, message: message

    def pass_on(self, round_trip, exchange, payload, *address):
        place = exchange.client_id, exchange.used
        self.sent[place] = payload
        reply = round_trip(exchange, copy.copy(self.on_payload(*place, dict(payload))), *address)
        return self.on_reply(*place, copy.deepcopy(reply))


@pytest.fixture
def wire(monkeypatch):
    wire, round_trip = Wire(), Exchange._round_trip
    monkeypatch.setattr(Exchange, "_round_trip", lambda *arguments: wire.pass_on(round_trip, *arguments))
    return wire
