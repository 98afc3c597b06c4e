"""What a draft tells its reader. Remarks go into the task file, so none quotes a cell that only a few rows have."""

from collections import defaultdict

from aggregators.errors import printable


class LeftOut(Exception):
    """Why a column is no feature, as a clause that starts with "it"."""


class Unreadable(LeftOut):
    """A cell is in the way. If the user asked for the column, that is an error, since they can mend it."""


class Remarks:
    """Columns of which the same is said share a sentence, so that a wide table's remarks can still be read.

    >>> remarks = Remarks()
    >>> remarks.leave_out("born", "it holds dates")
    >>> remarks.leave_out("admitted", "it holds dates")
    >>> remarks.add("age", "it has bounds")
    >>> remarks.sentences()
    ['Left out born, admitted: each holds dates.', 'age: it has bounds.']
    """

    def __init__(self) -> None:
        self._left_out: dict[str, list[str]] = defaultdict(list)
        self._kept: dict[str, list[str]] = defaultdict(list)

    def leave_out(self, column: str, clause: str) -> None:
        self._left_out[clause].append(column)

    def add(self, column: str, clause: str) -> None:
        self._kept[clause].append(column)

    def sentences(self) -> list[str]:
        return [
            f"{opening}{', '.join(printable(column, 80) for column in columns)}: {_said_of(len(columns), clause)}."
            for opening, clauses in (("Left out ", self._left_out), ("", self._kept))
            for clause, columns in clauses.items()
        ]


def _said_of(columns: int, clause: str) -> str:
    return f"each {clause.removeprefix('it ')}" if columns > 1 and clause.startswith("it ") else clause
