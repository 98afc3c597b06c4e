"""Sends a simulation's messages one at a time, and the large ones in memory that is used again.

The SDK copies each message five times on its way to JSON and back. For a large model, over a third of that time goes
to the system, which hands over fresh memory a page at a time. glibc can keep freed memory for the next copy, but it
keeps blocks of over 64 MB only for the main thread. That thread would just wait for the run, so it does the sending.
"""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

from us130_app.runtime.allocator import keeping_large_blocks

#: Characters. The copies of a smaller message fit into what glibc keeps for any thread.
LARGE = 16 << 20


def _characters(message: Any) -> int:
    if isinstance(message, dict | list):
        parts = message.values() if isinstance(message, dict) else message
        # A linear model has hundreds of floats, and none holds text, so they are spared the call.
        return sum(_characters(part) for part in parts if type(part) is not float)
    return len(message) if isinstance(message, str) else 0


class _Errand:
    """A call that one thread makes for another."""

    def __init__(self, call: Callable[[], Any], size: int = 0) -> None:
        self._call, self.size, self.outcome = call, size, Future[Any]()

    def run(self) -> None:
        if self.outcome.done():  # Ctrl-C may come after the call, and before the errand has left the queue
            return
        try:
            self.outcome.set_result(self._call())
        except Exception as error:
            self.outcome.set_exception(error)


class Carrier:
    """For one run. Writing JSON holds Python's lock, so taking turns costs no time, and saves the copies' memory."""

    def __init__(self) -> None:
        self._turn = threading.Lock()
        #: An errand stays here until it is done, so that Ctrl-C loses none.
        self._errands: deque[_Errand] = deque()
        self._bell: SimpleQueue[object] = SimpleQueue()

    def carry(self, send: Callable[[Any], Any], message: Any) -> None:
        """Returns when `send(message)` has been called, on this thread or on the one that serves."""
        if (size := _characters(message)) < LARGE:
            with self._turn:
                send(message)
            return
        errand = _Errand(lambda: send(message), size)
        self._errands.append(errand)
        self._bell.put(None)
        errand.outcome.result()

    def serve_during(self, run: Callable[[], Any]) -> None:
        """Call `run` on a new thread, and serve on this one until it has ended."""
        whole = _Errand(run)
        whole.outcome.add_done_callback(self._bell.put)
        try:
            threading.Thread(target=whole.run, daemon=True).start()
            self._serve(whole)
        except KeyboardInterrupt:  # the clinics must still be served, until they have told each other that they stop
            threading.Thread(target=self._serve, args=[whole], daemon=True).start()
            raise
        whole.outcome.result()

    def _serve(self, whole: _Errand) -> None:
        while not whole.outcome.done():
            if not self._errands:
                self._bell.get()
                continue
            # Sending holds three copies at once, and the first message's last copy stays while the next is sent.
            # The clinics need that memory for their training, so it is kept only while messages are waiting.
            with keeping_large_blocks(4 * self._errands[0].size):
                while self._errands:
                    self._errands[0].run()
                    self._errands.popleft()
