"""All clinics of a simulation share one process. These keep them from wasting its time and its memory."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from aggregators.sdk import AppAggregator
from us130_app.runtime.allocator import keep_freed_memory
from us130_app.runtime.carrier import Carrier

_CROWD = 32


@contextmanager
def sparing_a_crowd(clinics: int) -> Iterator[None]:
    """Spares many clinics two chores of Python's, which would take a quarter of their run.

    Every thread that waits for Python's lock wakes 200 times a second. And the replies of each round are enough
    new objects to set the garbage collector searching all the old ones.

    A crowd also sends many messages, so the memory that they free is kept for the next.
    """
    if clinics < _CROWD:
        yield
        return
    keep_freed_memory()
    interval, thresholds = sys.getswitchinterval(), gc.get_threshold()
    sys.setswitchinterval(min(clinics / 1000, 0.5))
    gc.set_threshold(500 * clinics)
    try:
        yield
    finally:
        sys.setswitchinterval(interval)
        gc.set_threshold(*thresholds)


class _Carried:
    """Stands in front of one of the SDK's communicators, and leaves the sending to the `carrier`."""

    def __init__(self, communicator: Any, carrier: Carrier) -> None:
        self._communicator, self._carrier = communicator, carrier

    def __getattr__(self, name: str) -> Any:
        return getattr(self._communicator, name)


class CarriedClinic(_Carried):
    def aggregate(self, payload: dict[str, Any], name: str, communication_id: str) -> Any:
        """The clinic keeps nothing of its payload while it waits."""
        send = partial(self.send_data_to_aggregator, aggregator_name=name, communication_id=communication_id)
        self._carrier.carry(send, _taken(payload))
        return self.await_data_from_aggregator(name, communication_id)


class CarriedCoordinator(_Carried):
    def broadcast(self, communication_id: str, reply: Any, from_aggregator: str) -> None:
        send = partial(self._communicator.broadcast, communication_id, from_aggregator=from_aggregator)
        self._carrier.carry(send, reply)


class TakingOver(AppAggregator):
    """The SDK keeps a round's payloads until the next round's have all come. This leaves it only their empty dicts."""

    def __init__(self, aggregator: AppAggregator) -> None:
        self._aggregator = aggregator

    def aggregate(self, data: list[Any], n_clients: int | None = None, meta: Any = None) -> Any:
        return self._aggregator.aggregate([_taken(payload) for payload in data], n_clients or len(data), meta)


def _taken(payload: Any) -> Any:
    """The payload's fields in a dict of their own. Whatever is no dict is left for the round to refuse."""
    if not isinstance(payload, dict):
        return payload
    fields = dict(payload)
    payload.clear()
    return fields
