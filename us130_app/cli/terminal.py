"""What the commands print. Nothing here reads text as markup or passes on a control character."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table


def _console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    console.width = console.width if console.is_terminal else 160
    return console


def _tame(text: object) -> str:
    return "".join(character if character.isprintable() else " " for character in str(text))


def say(*lines: str, stderr: bool = False) -> None:
    console = _console(stderr)
    for line in lines:
        console.print(_tame(line).encode(console.encoding, "replace").decode(console.encoding), soft_wrap=True)


def table(header: list[str], rows: Iterable[Iterable[Any]]) -> None:
    shown = Table(box=box.SIMPLE_HEAD)
    for title in header:
        shown.add_column(title, overflow="fold")
    for row in rows:
        shown.add_row(
            *(
                "-" if cell is None or cell != cell else f"{cell:.4f}" if isinstance(cell, float) else _tame(cell)
                for cell in row
            )
        )
    _console().print(shown)


def _time_left(seconds: float, done: int, total: int) -> str:
    """If the rest goes as fast as the part that took so many seconds.

    >>> _time_left(10, 2, 8), _time_left(100, 2, 8), _time_left(0, 0, 8)
    ('about 30 s left', 'about 5 min left', '')
    """
    if not 0 < done < total:
        return ""
    left = seconds * (total - done) / done
    return f"about {max(left, 1):.0f} s left" if left < 100 else f"about {left / 60:.0f} min left"


@contextmanager
def progress(time_left: bool = False) -> Iterator[Callable[[str, int, int], None]]:
    """Bars on a terminal; in a log, one line as each stage starts.

    With `time_left`, a bar says how long its stage will still take, and a log says that at each further tenth.
    """
    console = _console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(20),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[left]}", markup=False),
    )
    tasks: dict[str, Any] = {}
    started: dict[str, float] = {}
    logged_tenths: dict[str, int] = {}
    with Progress(*columns, console=console, disable=not console.is_terminal) as bars:

        def advance(label: str, done: int, total: int) -> None:
            if label not in tasks:
                tasks[label], started[label] = bars.add_task(_tame(label), total=total, left=""), time.monotonic()
                if not console.is_terminal:
                    say(f"{label} ...", stderr=True)
            left = _time_left(time.monotonic() - started[label], done, total) if time_left else ""
            bars.update(tasks[label], completed=done, left=left)
            if left and not console.is_terminal and logged_tenths.get(label) != 10 * done // total:
                logged_tenths[label] = 10 * done // total
                say(f"{label}: {done:,} of {total:,}, {left}", stderr=True)

        yield advance
