"""A design matrix by the ranks of its values, which is all that a tree needs of it."""

from dataclasses import dataclass

import numpy as np

from aggregators.kernels.devices import Array

#: A rank is stored in one byte.
_MAX_VALUES_A_COLUMN = 256
#: The work for each node of a tree grows with the number of cells.
_MAX_CELLS = 4096
_COLUMNS_AT_ONCE = 16


@dataclass(frozen=True)
class Ranks:
    """A *cell* is one distinct value of one column. Cells are numbered column by column, from the lowest value up.

    >>> found = Ranks.of(np.array([[0.5, 1], [7, 0], [0.5, 0]], np.float32))
    >>> found.ranks.tolist(), found.values.tolist(), found.starts.tolist()
    ([[0, 1, 0], [1, 0, 0]], [0.5, 7.0, 0.0, 1.0], [0, 2, 4])
    """

    #: One line a column: for each row, how many of the column's distinct values are below its own.
    ranks: Array
    #: Each cell's value.
    values: Array
    #: Each column's first cell, and then the number of cells.
    starts: Array

    @classmethod
    def of(cls, features: Array) -> "Ranks | None":
        """None unless the columns have few distinct values, as levels and counts do."""
        ranks, values, starts = np.empty(features.shape[::-1], np.uint8), [], [0]
        for first in range(0, features.shape[1], _COLUMNS_AT_ONCE):
            # A column is quickest to read if it lies in one piece. So a few at a time are copied out and transposed.
            block = features[:, first : first + _COLUMNS_AT_ONCE].copy().T.copy()
            for place, column in enumerate(block, first):
                distinct = np.unique(column)
                values.append(distinct)
                starts.append(starts[-1] + len(distinct))
                if not 0 < len(distinct) <= _MAX_VALUES_A_COLUMN or starts[-1] > _MAX_CELLS:
                    return None
                ranks[place] = distinct.searchsorted(column) if len(distinct) > 2 else column > distinct[0]
        return cls(ranks, np.concatenate(values).astype(float), np.array(starts))

    @property
    def columns(self) -> Array:
        """Each cell's column."""
        return np.repeat(np.arange(len(self.ranks)), np.diff(self.starts))
