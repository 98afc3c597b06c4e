"""What the commands print. Nothing here reads text as markup or passes on a control character."""

from collections.abc import Iterable
from typing import Any

from rich import box
from rich.console import Console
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
