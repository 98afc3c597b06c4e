"""All clinics of a simulation share one process. These keep them from wasting its time and its memory."""

import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from aggregators.sdk import AppAggregator

_CROWD = 32


def keep_freed_memory() -> None:
    """Each round frees and takes again the same large texts, and memory that is fresh from the system is slow.

    glibc keeps up to twice the largest block under 32 MB that was ever freed, as mallopt(3) describes. So this frees
    one such block. It touches none of its pages, and with other allocators it does nothing.
    """
    bytes(31 << 20)


@contextmanager
def sparing_a_crowd(clinics: int) -> Iterator[None]:
    """Spares many clinics two chores of Python's, which would take a quarter of their run.

    Every thread that waits for Python's lock wakes 200 times a second. And the replies of each round are enough
    new objects to set the garbage collector searching all the old ones.
    """
    if clinics < _CROWD:
        yield
        return
    interval, thresholds = sys.getswitchinterval(), gc.get_threshold()
    sys.setswitchinterval(min(clinics / 1000, 0.5))
    gc.set_threshold(500 * clinics)
    try:
        yield
    finally:
        sys.setswitchinterval(interval)
        gc.set_threshold(*thresholds)


class SendingInTurn:
    """Stands in front of a clinic's communicator. Clinics send one at a time, and keep nothing while they wait.

    Sending makes three passing copies of a payload. That work holds Python's lock, so taking turns costs no time.
    """

    def __init__(self, communicator: Any, turn: threading.Lock) -> None:
        self._communicator, self._turn = communicator, turn

    def __getattr__(self, name: str) -> Any:
        return getattr(self._communicator, name)

    def aggregate(self, payload: dict[str, Any], name: str, communication_id: str) -> Any:
        with self._turn:
            self.send_data_to_aggregator(_taken(payload), name, communication_id=communication_id)
        return self.await_data_from_aggregator(name, communication_id)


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
