"""Reading a yes-or-no outcome from its column."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from aggregators.kernels.devices import Array
from clients.tables import cells
from clients.tables.cells import with_synonyms
from clients.tables.numbers import spelling
from clients.tables.table import Column, Table


def read_outcome(table: Table, column: Column, positive: Sequence[Any], negative: Sequence[Any]) -> Array:
    """Each row's outcome as 1 or 0, and -1 if it is unknown. `positive` and `negative` are the task's."""
    if not positive:
        positive, negative = ["yes"], ["no"]
    listed = {spelling(value): label for label, values in enumerate((negative, positive)) for value in values}
    meanings = with_synonyms(listed)
    if not negative and listed.keys() <= cells.YES:
        meanings = dict.fromkeys(cells.YES, 1)
    if not negative and "+" in listed:
        meanings.setdefault("-", 0)  # elsewhere, a dash that is not listed stands for an unknown outcome

    def label(cell: str) -> int:
        if spelling(cell) in meanings or not cells.plain_value(cell):
            return meanings.get(spelling(cell), -1)
        if negative:
            raise ValueError(
                f"is neither positive ({', '.join(positive)}) nor negative ({', '.join(negative)}); "
                "correct it, or list it under the outcome's `positive` or `negative` in the task"
            )
        return 0

    return table.parse(column, label, np.int8)
