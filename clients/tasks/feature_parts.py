"""What all kinds of feature are made of: checks of their arguments, and the result of reading a column."""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from aggregators.errors import printable
from aggregators.kernels.devices import Array
from clients.errors import InputError
from clients.tables.header import letters

MISSING, OTHER = "not recorded", "other"
#: A design column's name holds a title and two levels, and must fit in a payload.
MAX_NAME = 80


class Reading(NamedTuple):
    """A feature's column, read."""

    values: Array
    #: The rows whose values the feature does not expect, what is wrong with them, and what becomes of them.
    odd: Array
    flaw: str
    fate: str
    #: What to do if most rows are odd, which is then refused. None if that too is only worth a note.
    fix: str | None
    #: What else is worth a note, each with the rows that it is about.
    remarks: Sequence[tuple[str, Array]] = ()


def checked_name(name: object, what: str) -> str:
    if not isinstance(name, str) or not name.strip() or len(name) > MAX_NAME or not name.isprintable():
        raise InputError(f"{what}: '{printable(name, 40)}' must be one line of text, of 1 to {MAX_NAME} characters")
    return unicodedata.normalize("NFC", name.strip())


def checked_column(name: object, what: str) -> str:
    column = checked_name(name, what)
    if not letters(column):
        raise InputError(f"{what}: '{column}' has no letter or digit; rename the column")
    return column


def as_texts(values: Any, what: str) -> tuple[str, ...]:
    """One value or several, each as a cell would hold it.

    >>> as_texts(0, "missing"), as_texts(["a", 2], "levels")
    (('0',), ('a', '2'))
    """
    if isinstance(values, set | frozenset | Mapping):
        raise InputError(f"{what}: give a list, so that every clinic has the same order")
    several = values if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    return tuple(checked_name(str(one) if isinstance(one, Real | np.bool_) else one, what) for one in several)


def set_fields(frozen: object, **values: Any) -> None:
    """For `__post_init__`, which puts a frozen dataclass's arguments into their usual form."""
    for name, value in values.items():
        object.__setattr__(frozen, name, value)
