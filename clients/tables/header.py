"""How a table's header is told from the titles above it, and which of its columns are kept."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from clients.tables.cells import AS_TYPED

#: Letters, digits, and the signs that tell two measurements apart: NEUT% is not NEUT#, nor CD4+ CD4-. A hyphen is such
#: a sign at the end of a word. Between two words it is a separator.
_MEANINGFUL = re.compile(r"[^\W_]+(?:-(?![\w-]))?|[%\u2030#+\u00b1<>\u2264\u2265]")


def exact_name(name: str) -> str:
    """A header as it looks. Padding, line breaks and the way in which an accent is stored cannot be seen."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def plain_name(name: str) -> str:
    """A header without its case, spacing and separators.

    >>> plain_name(" Blood_Pressure (mmHg)"), plain_name("NEUT %"), plain_name("CD4-"), plain_name("C-peptide")
    ('bloodpressuremmhg', 'neut%', 'cd4-', 'cpeptide')
    """
    text = unicodedata.normalize("NFKC", name).casefold()
    return "".join(_MEANINGFUL.findall(text if text.isascii() else text.translate(AS_TYPED)))


def letters(name: str) -> str:
    """A header without its signs too. Two that agree in this are near enough to suggest one for the other.

    >>> letters("NEUT%")
    'neut'
    """
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


@dataclass(frozen=True)
class Header:
    """The header that a reader looks for."""

    #: The names of the columns that are read.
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
    #: Whether a dash can be an answer. If not, a row of nothing but dashes is a ruled line, and is skipped.
    reads_dashes: bool = False

    @cached_property
    def _letters(self) -> frozenset[str]:
        """Near names count too, so that a table with NEUT# for NEUT% is told that, and not that it has no header."""
        return frozenset(map(letters, self.known))

    def known_columns(self, cells: Iterable[str]) -> int:
        return sum(letters(cell) in self._letters for cell in filter(None, cells))

    def is_in(self, row: list[str]) -> bool:
        return self.known_columns(row) >= self.needed and len(row) - row.count("") >= self.min_width

    def keeps(self, title: str) -> bool:
        return letters(title) in self._letters or (self.keeps_all and not is_unnamed(title))


def is_unnamed(title: str) -> bool:
    """A column without a title is usually an index, and pandas calls it "Unnamed: 0" when it reads one."""
    return re.fullmatch(r"(unnamed[0-9]+)?", letters(title)) is not None
