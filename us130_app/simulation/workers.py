"""The machine's other cores, for jobs that do not depend on each other.

Simulated clinics are threads, and Python lets only one thread run at a time. So further cores take further processes.
This process works too: whenever it would have to wait for a job, it takes the next one itself.
"""

import ctypes
import io
import logging
import pickle
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field
from importlib import import_module
from multiprocessing import resource_tracker
from types import FunctionType
from typing import Any, Generic, Self, TypeVar

import loky
import psutil
from threadpoolctl import threadpool_limits

from aggregators.kernels.cores import cores
from aggregators.kernels.devices import cuda_available
from clients.errors import InputError, RunError
from clients.learners.base import TORCH
from clients.run.plan import Plan

logger = logging.getLogger(__name__)

T = TypeVar("T")
#: Starting a process takes a few seconds, in which fewer rows than this are trained on.
_MIN_ROWS = 10_000
#: But even on a small table a run takes a tenth of a second, so this many runs outlast that start.
_MANY_RUNS = 40
#: What a process takes with torch loaded, and for each number of a design matrix that it trains on.
_BYTES_A_PROCESS, _BYTES_A_NUMBER = 500e6, 10
#: Each process needs a design matrix of its own. Past this many numbers, that would double a command's memory.
_MAX_NUMBERS = 100_000_000
#: If this process is killed, nobody stops the others. They then end after being idle for this long.
_IDLE_SECONDS = 60
_ENVIRONMENT = {
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
    # loky would take the import of torch for a memory leak, and restart the process with a warning.
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e15",
}
_KNOWN_PACKAGES = {"aggregators", "clients", "us130_app", "numpy", "pandas", "pydantic", *sys.stdlib_module_names}


class _WithoutTeamsCode(pickle.Pickler):
    """Another process would import a team's file again, and hide it from a debugger. So their code stays here.

    So does a run on the GPU.
    """

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, type | FunctionType) and thing.__module__.partition(".")[0] not in _KNOWN_PACKAGES:
            raise pickle.PicklingError(f"{thing.__qualname__} is a team's own")
        if isinstance(thing, Plan) and _takes_the_gpu(thing):
            raise pickle.PicklingError("each further process would start CUDA, and take some of the GPU's memory")
        return NotImplemented


def _takes_the_gpu(plan: Plan) -> bool:
    is_a_network = TORCH in plan.learner.abilities
    return plan.spec.device == "cuda" or (plan.spec.device == "auto" and is_a_network and cuda_available())


def _pickled(work: Callable[[], Any] | None) -> bytes | None:
    file = io.BytesIO()
    try:
        _WithoutTeamsCode(file, pickle.HIGHEST_PROTOCOL).dump(work)
    except Exception as error:  # pickle raises several kinds
        logger.debug("a job stays in this process: %s", error)
        return None
    return file.getvalue()


def _do(work: Callable[[], T]) -> T:
    try:
        return work()
    finally:
        # glibc keeps what a thread has freed for that thread, and every run starts new ones. So it would pile up.
        if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
            library.malloc_trim(0)


def _unpickle_and_do(work: bytes) -> Any:
    return _do(pickle.loads(work))


@dataclass(eq=False)
class Ticket(Generic[T]):
    """A job that has been handed in, by which its result is asked for."""

    here: Callable[[], T]
    #: The same work, for another process. None once it is known that it must stay in this one.
    elsewhere: Callable[[], T] | None
    future: Future[T] = field(default_factory=Future)


class Workers:
    """Does jobs in the order in which they were added. Use it in a `with` block.

    Without processes, each job is done when its result is asked for, and never otherwise.

    Args:
        processes: The most processes that it starts.
        preload: The module that a process imports before it is given a job.

    >>> with Workers() as workers:
    ...     workers.result(workers.add(lambda: 6 * 7))
    42
    """

    def __init__(self, processes: int = 0, preload: str = __name__) -> None:
        self._preload = preload
        self._unstarted, self._starting, self._closed = processes, False, False
        self._waiting: deque[Ticket[Any]] = deque()
        self._changed = threading.Condition()
        self._cleanup = ExitStack()

    @classmethod
    def for_table(cls, rows: int, columns: int, preload: str = __name__, runs: int = 1) -> Self:
        """A process for each further core, as far as half of the free memory allows."""
        if (rows < _MIN_ROWS and runs < _MANY_RUNS) or rows * columns > _MAX_NUMBERS:
            return cls()
        each = _BYTES_A_PROCESS + _BYTES_A_NUMBER * rows * columns
        return cls(min(cores() - 1, int(psutil.virtual_memory().available / 2 / each)), preload)

    def __enter__(self) -> Self:
        if self._unstarted:
            self._cleanup.enter_context(threadpool_limits(1))
        return self

    def __exit__(self, *error: object) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._cleanup.close()

    def add(self, here: Callable[[], T], elsewhere: Callable[[], T] | None = None) -> Ticket[T]:
        """`elsewhere` is the same work for another process, if `here` does more, such as showing progress."""
        job = Ticket(here, elsewhere or here)
        with self._changed:
            self._waiting.append(job)
            self._changed.notify_all()
            self._start_another()
        return job

    def result(self, job: Ticket[T]) -> T:
        """What the job returns or raises."""
        while not job.future.done():
            if mine := self._next_for_this_process(job):
                try:
                    mine.future.set_result(_do(mine.here))
                except Exception as error:
                    mine.future.set_exception(error)
        return job.future.result()

    def _next_for_this_process(self, wanted: Ticket[Any]) -> Ticket[Any] | None:
        with self._changed:
            self._changed.wait_for(lambda: wanted.future.done() or wanted.elsewhere is None or self._waiting)
            if wanted.future.done():
                return None
            if wanted.elsewhere is None:
                return wanted
            job = wanted if wanted in self._waiting else self._waiting[0]
            self._waiting.remove(job)
            return job

    def _start_another(self) -> None:
        """Processes start one after another, and only while jobs wait. So a short command starts few."""
        if self._unstarted and self._waiting and not self._starting and not self._closed:
            self._unstarted, self._starting = self._unstarted - 1, True
            # Ctrl-C reaches every process of a terminal. Only this one should answer it, by stopping the others.
            deaf: dict[str, Any] = {"initializer": signal.signal, "initargs": (signal.SIGINT, signal.SIG_IGN)}
            process = loky.ProcessPoolExecutor(1, timeout=_IDLE_SECONDS, env=_ENVIRONMENT, **deaf)
            self._cleanup.callback(process.shutdown, kill_workers=True)
            threading.Thread(target=self._feed, args=(process,), name="feeds a worker", daemon=True).start()

    def _feed(self, process: Any) -> None:
        job = None
        try:
            _hide_ctrl_c_from_new_processes()
            # A job is handed over only once the imports are done, so that nobody ever waits for them.
            process.submit(_import, self._preload).result()
            with self._changed:
                self._starting = False
            while job := self._next_for_a_worker():
                if (work := _pickled(job.elsewhere)) is None:
                    job.elsewhere = None
                    continue
                try:
                    job.future.set_result(process.submit(_unpickle_and_do, work).result())
                except (InputError, RunError) as error:
                    job.future.set_exception(error)
        except Exception:  # it may have been killed for its memory; that must cost only time
            logger.debug("a worker has stopped", exc_info=True)
            with self._changed:
                if job:
                    job.elsewhere = None
                self._changed.notify_all()

    def _next_for_a_worker(self) -> Ticket[Any] | None:
        with self._changed:
            self._changed.notify_all()  # its last job has ended
            self._changed.wait_for(lambda: self._waiting or self._closed)
            if self._closed:
                return None
            job = self._waiting.popleft()
            self._start_another()
            return job


def _hide_ctrl_c_from_new_processes() -> None:
    """A worker ignores Ctrl-C only once it runs. Until then, it has the signal mask of the thread that began it."""
    if hasattr(signal, "pthread_sigmask"):
        resource_tracker.ensure_running()  # starting this helper of Python's would undo the mask
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})


def _import(module: str) -> None:
    import_module(module)
