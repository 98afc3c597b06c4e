"""What the commands print. Nothing here reads text as markup or passes on a control character."""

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


@contextmanager
def progress() -> Iterator[Callable[[str, int, int], None]]:
    """Bars on a terminal; in a log, one line as each stage starts."""
    console = _console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(20),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
    )
    tasks: dict[str, Any] = {}
    with Progress(*columns, console=console, disable=not console.is_terminal) as bars:

        def advance(label: str, done: int, total: int) -> None:
            if label not in tasks:
                tasks[label] = bars.add_task(_tame(label), total=total)
                if not console.is_terminal:
                    say(f"{label} ...", stderr=True)
            bars.update(tasks[label], completed=done)

        yield advance
