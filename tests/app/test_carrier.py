"""A simulation's large messages are sent by the thread that started it."""

import itertools
import platform
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from pyfedappwrap.engine.tests.federated.controller import FLNetInMemoryController

from us130_app import run_local
from us130_app.runtime import carrier

SIZES = [10, 30, 160]
VECTORS = np.random.default_rng(0).normal(size=(3, 5000))


def mean(session, place):
    return session.send("mean", {"n_samples": SIZES[place], "vector": VECTORS[place]})["vector"]


@pytest.fixture
def at_the_controller(monkeypatch):
    """Makes `VECTORS` count as large. Listeners are told of each message as it comes, and whether it is large."""
    monkeypatch.setattr(carrier, "LARGE", 20_000)
    listeners = []

    def overheard(send):
        def listening(controller, sender, request, data):
            for listener in listeners:
                listener(len(data) > 20_000)
            return send(controller, sender, request, data)

        return listening

    for name in ("send_data_to_aggregator", "send_data_to_clients"):
        monkeypatch.setattr(FLNetInMemoryController, name, overheard(getattr(FLNetInMemoryController, name)))
    return listeners.append


@pytest.mark.parametrize("secure", [False, True])
def test_only_large_messages_are_sent_by_the_calling_thread(at_the_controller, secure):
    caller, seen = threading.current_thread(), []
    at_the_controller(lambda large: seen.append((large, threading.current_thread() is caller)))
    results = run_local(mean, [0, 1, 2], secure=secure)
    np.testing.assert_allclose(list(results.values()), [np.average(VECTORS, 0, SIZES)] * 3, atol=1e-12)
    # Two payloads and the reply: the coordinator's own payload is not sent.
    assert [one for one in seen if any(one)] == [(True, True)] * 3


def test_an_error_in_sending_is_raised_where_the_message_came_from():
    post, caught = carrier.Carrier(), []

    def refuse(message):
        raise OSError("no way through")

    def run():
        try:
            post.carry(refuse, {"data": "x" * carrier.LARGE})
        except OSError as error:
            caught.append(str(error))
        raise LookupError("the run's own")

    with pytest.raises(LookupError, match="the run's own"):
        post.serve_during(run)
    assert caught == ["no way through"]


@pytest.mark.parametrize("message", [1, 2, 3], ids=["first payload", "last payload", "reply"])
def test_an_interrupt_in_the_middle_of_a_message_leaves_no_thread(at_the_controller, message, ctrl_c_works):
    large_ones = itertools.count(1)

    def interrupt(large):
        if large and next(large_ones) == message:
            signal.raise_signal(signal.SIGINT)

    def for_ever(session, place):
        while True:
            mean(session, place)

    at_the_controller(interrupt)
    before = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt):
        run_local(for_ever, [0, 1, 2])
    for thread in set(threading.enumerate()) - before:
        thread.join(5)
    assert set(threading.enumerate()) <= before


#: In a process of its own, since earlier tests leave holes in the heap. It prints megabytes beyond those at its start.
HELD = """
import psutil
from us130_app.runtime.allocator import keeping_large_blocks

def show():
    print((psutil.Process().memory_info().rss - start) >> 20)

block, start = 100 << 20, psutil.Process().memory_info().rss
with keeping_large_blocks(block):
    copy, delivered = b"x" * block, b"y" * block
    del copy
    show()
show()
del delivered
first, second = b"x" * 3 * block, b"y" * 3 * block
del first, second
show()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators are left alone")
def test_freed_blocks_are_kept_only_while_messages_are_sent():
    held = subprocess.check_output([sys.executable, "-c", HELD], text=True).split()
    assert [int(megabytes) for megabytes in held] == pytest.approx([200, 100, 0], abs=10)
