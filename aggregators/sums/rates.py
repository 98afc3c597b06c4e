"""The outcome rate of each code in a column, out of fold, from the clinics' counts.

A clinic hashes its codes into `CELLS` cells, and deals its patients into `FOLDS` folds. The reply holds no count, and
nothing of a cell with under `MIN_PATIENTS` patients.
"""

import numpy as np
from scipy.special import logit

from aggregators.kernels.devices import Array
from aggregators.pipeline.round import Outcome
from aggregators.sums.base import SumAggregator, SumPayload, Sums, Total

CELLS, FOLDS, MIN_PATIENTS = 2**14, 5, 20
#: A code's rate is drawn to the overall one, as if the code had so many more rows with that rate.
PRIOR_ROWS = 100
#: All of a rate's digits would let its reader solve for the counts behind it.
_DECIMALS = 2


def shrunken_log_odds(events: Array, rows: Array, all_events: Array, all_rows: Array) -> Array:
    """How far the log-odds of each code lie above the overall ones. Few rows move them little:

    >>> shrunken_log_odds(np.array([10, 1000]), np.array([20, 2000]), np.array(9_999), np.array(99_998))
    array([0.59, 2.12])
    """
    overall = (all_events + 1) / (all_rows + 2)  # never 0 or 1, which have no log-odds
    own = (events + PRIOR_ROWS * overall) / (rows + PRIOR_ROWS)
    rounded: Array = (logit(own) - logit(overall)).round(_DECIMALS) + 0.0  # adding 0.0 turns -0.0 into 0.0
    return rounded


class CodeRatesAggregator(SumAggregator[SumPayload, None]):
    """Each code's shrunken log-odds, from all folds and without each one, for a task's `Rate` features.

    Its `sums` are `events` and `rows` by fold, column and cell, and `patients` by column and cell.
    """

    name = "code_rates"
    trains = False

    def check(self, sums: Sums, state: None) -> None:
        if sums.keys() != {"events", "rows", "patients"} or any(one.dtype.kind != "i" for one in sums.values()):
            raise ValueError("sums: must be events, rows and patients, in whole numbers")
        events, rows, patients = sums["events"], sums["rows"], sums["patients"]
        if patients.shape[1:] != (CELLS,) or not events.shape == rows.shape == (FOLDS, *patients.shape):
            raise ValueError(f"sums: must have {CELLS} cells for each column, and events and rows in {FOLDS} folds")
        if (events < 0).any() or (events > rows).any():
            raise ValueError("events: must lie between 0 and rows")
        in_cells = rows.sum(axis=0)
        if rows.max() > sums.n_samples or (in_cells.sum(axis=1) != sums.n_samples).any():
            raise ValueError("rows: must add up to n_samples in each column")
        if (patients > in_cells).any() or (patients < (in_cells > 0)).any():
            raise ValueError("patients: must lie between 1 and rows, in each cell that has rows")
        if any(np.ptp(counts.sum(axis=2), axis=1).any() for counts in (events, rows)):
            raise ValueError("events and rows: must add up to the same in each column")

    def finalize(self, total: Total, state: None) -> Outcome[None]:
        cells = np.flatnonzero(total["patients"] >= MIN_PATIENTS)
        events, rows = (_without_each_fold(total[name].reshape(FOLDS, -1)[:, cells]) for name in ("events", "rows"))
        # The overall rate of the other folds is lower where a fold's own is higher, so a model could read a row's
        # outcome from it. Each fold's rates are therefore measured from that rate, and a rare code has 0 in all.
        overall = (_without_each_fold(total[name][:, 0].sum(axis=1, keepdims=True)) for name in ("events", "rows"))
        log_odds = shrunken_log_odds(events, rows, *overall)
        return Outcome({"cells": cells, "out_of_fold": log_odds[:FOLDS], "log_odds": log_odds[FOLDS]})


def _without_each_fold(by_fold: Array) -> Array:
    """A line for each fold, with the sum of the others; and a last line with the sum of all."""
    whole = by_fold.sum(axis=0)
    return np.vstack([whole - by_fold, whole])
