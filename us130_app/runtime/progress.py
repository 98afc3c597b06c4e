"""What a long run shows while it lasts: its round, the time left, and any clinic that is set aside."""

import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from html import escape
from importlib import import_module
from time import monotonic
from typing import Any, Protocol

from rich import progress as rich
from rich.console import Console

from aggregators.errors import printable

#: In seconds. A shorter run is over before anyone wonders how long it will take.
_LONG = 2.0
#: Of 130 clinics, dozens may be set aside. The result lists them all.
_MAX_NAMED = 5


class Progress(Protocol):
    def __call__(
        self, label: str, done: int, total: int | None, unit: str = "", set_aside: Mapping[str, str] = ...
    ) -> None:
        """Told what is being done, how much of it is done, how much there is, and by clinic why it did not count.

        `unit` names the parts, such as "round", if they take about equally long. Only then is the time left shown.
        """


def quietly(label: str, done: int, total: int | None, unit: str = "", set_aside: Mapping[str, str] = {}) -> None:
    """Progress that nobody watches."""


def suffixed(progress: Progress, suffix: str) -> Progress:
    """The same progress, with `suffix` after each label."""
    return lambda label, *rest, **named: progress(label + suffix, *rest, **named)


def set_aside_in(reply: Mapping[str, Any]) -> dict[str, str]:
    """By clinic, why its payload did not count, from a reply as the coordinator made it."""
    return {str(line["client_id"]): line["reason"] for line in reply["report"]["clients"] if line["reason"]}


def _duration(seconds: float) -> str:
    """In few words.

    >>> _duration(0.2), _duration(30), _duration(300)
    ('1 s', '30 s', '5 min')
    """
    return f"{max(seconds, 1):.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"


@dataclass
class _Step:
    """The work under one label."""

    label: str
    total: int | None
    unit: str
    started: float
    done: int = 0
    #: From its start until `done` last grew.
    seconds: float = 0.0
    #: `done` and `seconds` when it first grew.
    first: tuple[int, float] | None = None

    def advance(self, done: int) -> None:
        self.done, self.seconds = done, monotonic() - self.started
        self.first = self.first or (self.done, self.seconds)

    @property
    def is_over(self) -> bool:
        return self.total is not None and self.done >= self.total

    @property
    def status(self) -> str:
        """The time left holds if the rest goes as fast as what is done."""
        if self.is_over:  # early stopping may have spared some rounds, so there is no count
            return "done"
        count = f"{self.unit} {self.done:,}".strip()
        if self.total is None:
            return f"{count}, after {_duration(self.seconds)}"
        count += f" of {self.total:,}"
        if not self.first or not self.unit:
            return count
        # The first round also reads rows and imports libraries, so it sets the pace only until there is a second.
        done, seconds = self.first if self.done > self.first[0] else (0, 0.0)
        pace = (self.seconds - seconds) / (self.done - done)
        return f"{count}, about {_duration(pace * (self.total - self.done))} left"


class _View(Protocol):
    def __call__(self, step: _Step, news: list[str]) -> None:
        """Shows that `step` has moved on. `news` are sentences that it has not been given before."""


class _Lines:
    """Plain lines on stderr. They come less often as the run goes on, down to two a minute.

    A command's log also gets one as each step starts, and at each further tenth of its rounds or runs.
    """

    def __init__(self, is_log: bool) -> None:
        self._is_log, self._started = is_log, monotonic()
        self._due = self._started + _LONG
        self._tenths: dict[str, int] = {}
        self._waiting: list[str] = []

    def __call__(self, step: _Step, news: list[str]) -> None:
        now, lines = monotonic(), []
        self._waiting += news
        if self._is_log and step.label not in self._tenths:
            lines.append(f"{step.label} ...")
        tenths = 10 * step.done // step.total if self._is_log and step.total and step.unit else 0
        if (now >= self._due or tenths > self._tenths.get(step.label, 0)) and step.done and not step.is_over:
            self._due = now + min(max(now - self._started, _LONG), 30)
            lines.append(f"{step.label}: {step.status}")
        self._tenths[step.label] = tenths
        if self._is_log or now >= self._started + _LONG:
            lines, self._waiting = lines + self._waiting, []
        for line in lines:
            print(line, file=sys.stderr, flush=True)


def _bars(console: Console, cleanup: ExitStack) -> _View:
    texts = [rich.TextColumn(field, markup=False) for field in ("{task.description}", "{task.fields[status]}")]
    bars = rich.Progress(texts[0], rich.BarColumn(20), rich.TimeElapsedColumn(), texts[1], console=console)
    cleanup.enter_context(bars)
    tasks: dict[str, rich.TaskID] = {}

    def show(step: _Step, news: list[str]) -> None:
        if step.label not in tasks:
            tasks[step.label] = bars.add_task(step.label, total=step.total, status="")
        bars.update(tasks[step.label], completed=step.done, status=step.status)
        for line in news:
            console.print(line.encode(console.encoding, "replace").decode(console.encoding), soft_wrap=True)

    return show


class _Cell:
    """One output of a notebook's cell, which is drawn over, and emptied at the end. It needs no widgets."""

    def __init__(self, cleanup: ExitStack) -> None:
        self._due, self._output = monotonic() + _LONG, None
        self._news: list[str] = []
        cleanup.callback(lambda: self._output and self._draw("", ""))

    def __call__(self, step: _Step, news: list[str]) -> None:
        self._news += news
        if monotonic() >= self._due or (self._output and (news or not step.done)):
            self._due = monotonic() + 0.25
            lines = [f"{step.label}: {step.status}", *self._news]
            bar = f'<progress value="{step.done}" max="{step.total}"></progress> ' if step.total else ""
            self._draw("\n".join(lines), bar + "<br>".join(map(escape, lines)))

    def _draw(self, text: str, html: str) -> None:
        content = {"text/plain": text, "text/html": html}
        if self._output is None:
            self._output = import_module("IPython.display").display(content, raw=True, display_id=True)
        else:
            self._output.update(content, raw=True)


class _Watcher:
    """Keeps the count for a view. Clinics are threads, and the view sees them one at a time."""

    def __init__(self, view: _View) -> None:
        self._view, self._lock = view, threading.Lock()
        self._steps: dict[str, _Step] = {}
        self._named: set[str] = set()

    def __call__(
        self, label: str, done: int, total: int | None, unit: str = "", set_aside: Mapping[str, str] = {}
    ) -> None:
        with self._lock, suppress(OSError):  # a closed pipe must not cost a clinic its run
            is_new = label not in self._steps
            step = self._steps.setdefault(label, _Step(printable(label), total, unit, monotonic()))
            if has_moved := done > step.done:
                step.advance(done)
            news = []
            for name in sorted(set_aside.keys() - self._named):
                self._named.add(name)
                if len(self._named) <= _MAX_NAMED:
                    news.append(printable(f"{label}: {name} was set aside: {set_aside[name]}", 500))
                elif len(self._named) == _MAX_NAMED + 1:
                    news.append("Further clinics were set aside too.")
            if is_new or has_moved or news:
                self._view(step, news)


@contextmanager
def progress(command: bool = False) -> Iterator[Progress]:
    """A `command` shows bars on a terminal, and lines in a log.

    A call from Python shows nothing until it has lasted a while, and then only in a notebook or on a terminal.
    There it writes lines, since bars would draw over a debugger's prompt.
    """
    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    with ExitStack() as cleanup:
        if console.is_jupyter:
            yield _Watcher(_Cell(cleanup))
        elif command:
            yield _Watcher(_bars(console, cleanup) if console.is_terminal else _Lines(is_log=True))
        else:
            yield _Watcher(_Lines(is_log=False)) if console.is_terminal else quietly
