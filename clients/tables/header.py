"""How a table's header is told from the titles above it, and which of its columns are kept."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass


def plain_name(name: str) -> str:
    """A header without its case, spacing and punctuation.

    >>> plain_name(" Blood_Pressure (mmHg)")
    'bloodpressuremmhg'
    """
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


@dataclass(frozen=True)
class Header:
    """The header that a reader looks for."""

    #: The plain names of the columns that are read.
    known: frozenset[str]
    #: A row with so many of them is the header.
    needed: int
    #: For messages: the columns that were looked for, and what to do if they are not there.
    wanted: str
    fix: str
    #: Whether the columns with other names are kept too.
    keeps_all: bool = False
    #: A header has at least so many cells with text. It keeps a title that is one known name from passing.
    min_width: int = 1

    def known_columns(self, cells: Iterable[str]) -> int:
        return sum(plain_name(cell) in self.known for cell in filter(None, cells))

    def is_in(self, row: list[str]) -> bool:
        return self.known_columns(row) >= self.needed and len(row) - row.count("") >= self.min_width

    def keeps(self, title: str) -> bool:
        name = plain_name(title)
        return name in self.known or (self.keeps_all and not is_unnamed(title))


def is_unnamed(title: str) -> bool:
    """A column without a title is usually an index, and pandas calls it "Unnamed: 0" when it reads one."""
    return re.fullmatch(r"(unnamed[0-9]+)?", plain_name(title)) is not None
