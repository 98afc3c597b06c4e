"""Which counts of a table to hide, so that its small ones are neither shown nor given back by its totals.

A reader knows each clinic's rows, and that a level's overall count is the sum of the clinics'. Rows can be moved
around the four corners of a rectangle of cells without changing any of that. So a small count is safe once it is a
corner of a rectangle that is hidden whole.
"""

import numpy as np

from aggregators.kernels.devices import Array
from clients.evaluation import MIN_GROUP_ROWS

#: Counts from 1 to one less than this are small, unless `min_cell` is larger.
SMALL = MIN_GROUP_ROWS


def _rectangle(room: Array, cost: Array, level: int, column: int, change: int) -> tuple[int, int] | None:
    """The far corner of the cheapest rectangle in which the cell's count can change by so much.

    `room` is how far each count can fall. It is negative for a cell that is known to be 0.
    """
    if room[level, column] < -change:
        return None
    # Within a level, one clinic's gain is another's loss, but it is a gain for the overall count in column 0.
    beside = np.where((np.arange(room.shape[1]) == 0) | (column == 0), change, -change)
    possible = (room[:, [column]] >= max(change, 0)) & (room[level] >= (-beside).clip(0)) & (room >= beside.clip(0))
    possible[level] = possible[:, column] = False
    if not possible.any():
        return None
    costs = np.where(possible, cost[:, [column]] + cost[level] + cost, np.inf)
    far_level, far_column = divmod(int(costs.argmin()), room.shape[1])
    return far_level, far_column


def hidden_cells(counts: Array, small: int = SMALL) -> Array:
    """`counts` has one row a level. Its first column is the overall count, and the others are the clinics.

    Zeros are shown, except at a clinic that is small itself, where they would tell what its few rows are.

    >>> hidden_cells(np.array([[53, 3, 50], [70, 40, 30], [900, 400, 500]])).astype(int).tolist()
    [[0, 1, 1], [0, 1, 1], [0, 0, 0]]
    """
    is_small, is_tiny_clinic = (counts > 0) & (counts < small), counts.sum(axis=0) < small
    hidden: Array = is_small | is_tiny_clinic
    room = np.where(is_tiny_clinic, counts, counts - 1)
    # As few further cells as possible, and of those the smallest. Readers need the overall counts most.
    price = 1 + counts / (4 * counts.max() + 1) + 2 * (np.arange(counts.shape[1]) == 0)
    cost = np.where(hidden, 0, price)
    for level, column in np.argwhere(is_small).tolist():
        # At best the count could as well be one that is not small. A table of few rows may allow only a step of 1.
        changes = (small - int(counts[level, column]), 1, -1)
        corner = next(filter(None, (_rectangle(room, cost, level, column, change) for change in changes)), None)
        if corner is None:
            return np.ones_like(hidden)
        cells = np.ix_([level, corner[0]], [column, corner[1]])
        hidden[cells], cost[cells] = True, 0
    return hidden


def hidden_means(recorded: Array, unusual: Array, small: int = SMALL) -> Array:
    """Which means to hide, with their standard deviations: first the overall one, and then the clinics'.

    `recorded` counts the values behind each mean. `unusual` counts those that differ from their own clinic's commonest
    value. If all values but a few are the same, a mean and a standard deviation give back those few.

    >>> hidden_means(np.array([93, 3, 50, 40]), np.array([52, 2, 30, 20])).tolist()
    [False, True, False, True]
    """
    hidden: Array = (recorded < small) | ((unusual > 0) & (unusual < small))

    def rest_is_exposed() -> bool:
        """The overall figures less the shown ones describe all other rows together, as if those were one clinic."""
        values, unusual_values = (counts[0] - counts[1:][~hidden[1:]].sum() for counts in (recorded, unusual))
        return bool(values > 0 and unusual_values < small)

    for clinic in 1 + recorded[1:].argsort(kind="stable"):
        hidden[clinic] |= unusual[clinic] >= small and rest_is_exposed()
    hidden[0] |= rest_is_exposed()
    return hidden
