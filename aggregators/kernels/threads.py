"""Threads that live for one call. There is no pool, so rounds share none, and a fork finds none missing."""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

Job = TypeVar("Job")
Result = TypeVar("Result")


def in_threads(work: Callable[[Job], Result], jobs: Sequence[Job], threads: int) -> list[Result]:
    """`work(job)` for each job, in their order. Each thread takes the next job that is left, and the caller's is one.

    >>> in_threads(abs, [-1, 2, -3], threads=2)
    [1, 2, 3]
    """
    waiting = iter(range(len(jobs)))
    results: dict[int, Result] = {}
    errors: list[BaseException] = []

    def take_jobs() -> None:
        try:
            with np.errstate(all="ignore"):  # a new thread does not inherit this; bad values are caught by screening
                while not errors and (index := next(waiting, None)) is not None:
                    results[index] = work(jobs[index])
        except BaseException as error:
            errors.append(error)

    started = []
    with suppress(RuntimeError):  # the system has no thread to spare, so those that did start do all the work
        for _ in range(min(threads, len(jobs)) - 1):
            thread = threading.Thread(target=take_jobs)
            thread.start()
            started.append(thread)
    take_jobs()
    for thread in started:
        thread.join()
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(jobs))]


def fork_safe_lock() -> threading.Lock:
    """A child that is forked while another thread holds a lock could never take it. So a fork waits for this one."""
    lock = threading.Lock()
    if hasattr(os, "register_at_fork"):  # Windows has no fork
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


class _SerialBlas:
    """Holds BLAS to one thread while ours run, since its own would compete with them, and could change its rounding.

    That setting belongs to the whole process. So the first round to come sets it, and the last to leave restores it.
    """

    def __init__(self) -> None:
        self._lock, self._rounds = fork_safe_lock(), 0
        self._libraries = cache(ThreadpoolController)

    def __enter__(self) -> None:
        with self._lock:
            if self._rounds == 0:
                self._limit = self._libraries().limit(limits=1, user_api="blas")
            self._rounds += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._rounds -= 1
            if self._rounds == 0:
                self._limit.restore_original_limits()


SERIAL_BLAS = _SerialBlas()
