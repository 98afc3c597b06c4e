"""Thin bins under `min_cell`. A clinic joins its own before it counts them, so no reply can undo that.

If each clinic's cell is empty or has `min_cell` patients, then so has every total, whoever is subtracted from it.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import expit, logit

from aggregators.kernels.devices import Array
from aggregators.kernels.scores import BINS, CENTRES, EDGES
from clients.tasks.cohort import Cohort

#: A bin with one outcome gives it away. A bin that ended at its first event would show where the events are not.
_OF_EACH_OUTCOME = 2
#: Where the clinics' bins may lie. With few rows there are few places, so that a total mixes the clinics' bins.
_FEWEST_PLACES, _ROWS_A_PLACE = 128, 8


def _joined(parts: Sequence[Array], is_enough: Callable[[Array], bool]) -> list[Array]:
    """Neighbouring `parts`, which hold row numbers, joined until each is enough. What is left goes to the last.

    >>> _joined([np.array([0]), np.array([1, 2]), np.array([3, 4]), np.array([5])], lambda rows: len(rows) > 1)
    [array([0, 1, 2]), array([3, 4, 5])]
    """
    whole: list[Array] = []
    growing = np.zeros(0, int)
    for part in parts:
        if is_enough(growing := np.append(growing, part)):
            whole.append(growing)
            growing = growing[:0]
    return [*whole[:-1], np.concatenate([*whole[-1:], growing])] if len(growing) else whole


def runs_of(bins: Array, patients: Array, min_cell: int) -> list[Array]:
    """The row numbers in each run of neighbouring bins. A run has `min_cell` patients, if all rows together have."""
    order = bins.argsort(kind="stable")
    parts = np.split(order, np.flatnonzero(np.diff(bins[order])) + 1)
    return _joined(parts, lambda rows: len(rows) >= min_cell and len(np.unique(patients[rows])) >= min_cell)


def pooled_scores(scores: Array, rows: Cohort, min_cell: int, total_rows: int) -> Array:
    """Each row's score, moved to one that it shares with `min_cell` patients of both outcomes, if there are such."""
    if not min_cell:
        return scores
    width = BINS // int(np.clip(1 << (total_rows // _ROWS_A_PLACE).bit_length(), _FEWEST_PLACES, BINS))

    def place(values: Array) -> Array:
        return np.searchsorted(EDGES[1:-1], values, side="right") // width

    def has_both_outcomes(run: Array) -> bool:
        return bool(np.bincount(rows.labels[run], minlength=2).min() >= _OF_EACH_OUTCOME)

    pooled = np.empty(len(scores))
    for run in _joined(runs_of(place(scores), rows.patients, min_cell), has_both_outcomes):
        mean = logit(expit(scores[run]).mean()).clip(scores[run].min(), scores[run].max())
        pooled[run] = CENTRES[place(mean) * width + width // 2]
    return pooled


def is_thin(rows: Cohort, chosen: Array, min_cell: int) -> bool:
    return 0 < len(np.unique(rows.patients[chosen])) < min_cell


def pooled_risks(risks: Array, rows: Cohort, threshold: float, min_cell: int, total_rows: int) -> tuple[Array, Array]:
    """The same for risks, with each row's flag. A count of flags would cut a bin in two, so no bin holds both kinds."""
    flagged, pooled = risks >= threshold, np.empty(len(rows))
    if is_thin(rows, flagged, min_cell) or is_thin(rows, ~flagged, min_cell):
        flagged = np.full(len(rows), flagged.mean() > 0.5)
    for side in (flagged, ~flagged):
        pooled[side] = expit(pooled_scores(logit(risks[side]), rows.take(side), min_cell, total_rows))
    return pooled, flagged


def ample_groups(rows: Cohort, flagged: Array, min_cell: int, fewest_rows: int) -> dict[str, Array]:
    """The groups whose flagged and unflagged patients are none or `min_cell` each.

    All rows less a feature's groups are a group too. So while that rest is thin, the smallest group joins it.
    """

    def has_a_thin_side(inside: Array) -> bool:
        return is_thin(rows, inside & flagged, min_cell) or is_thin(rows, inside & ~flagged, min_cell)

    found: dict[str, Array] = {}
    for column in rows.task.groups:
        groups = sorted(rows.groups(columns=[column]).items(), key=lambda group: -group[1].sum())
        kept = {name: inside for name, inside in groups if inside.sum() >= fewest_rows and not has_a_thin_side(inside)}
        while kept and has_a_thin_side(~np.any(list(kept.values()), axis=0)):
            kept.popitem()
        found |= kept
    return found
