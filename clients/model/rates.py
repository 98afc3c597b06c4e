"""The rates that a run has learned for a task's `Rate` features, and how rows get them."""

from dataclasses import replace
from typing import Self

import numpy as np
from pydantic import model_validator

from aggregators.errors import PayloadError
from aggregators.kernels.devices import Array
from aggregators.payloads.envelope import Reals, Schema, Wholes
from aggregators.sums.rates import CELLS
from clients.learners.base import Predictor
from clients.tasks.cohort import Cohort
from clients.tasks.task import Task


def cells_of(rows: Cohort) -> Array:
    """A column for each of the task's rates. Their cells are numbered through, `CELLS` to a rate."""
    own = np.nan_to_num(rows.values[:, list(rows.task.rates)]).astype(np.intp)
    numbered: Array = own + CELLS * np.arange(own.shape[1])
    return numbered


def with_rates(rows: Cohort, log_odds: Array) -> Cohort:
    """The rows as a model sees them: with `log_odds` in place of their cells."""
    values = rows.values.copy()
    values[:, list(rows.task.rates)] = log_odds
    return replace(rows, task=rows.task.for_models, values=values)


class Rates(Schema):
    """The cells that had patients enough, and how far the log-odds of each lie above the overall ones."""

    cells: Wholes
    log_odds: Reals

    @model_validator(mode="after")
    def _are_paired(self) -> Self:
        if self.cells.ndim != 1 or self.cells.shape != self.log_odds.shape:
            raise ValueError("cells and log_odds: must be lists of one length")
        return self

    def require_fit(self, task: Task) -> None:
        if ((self.cells < 0) | (self.cells >= CELLS * len(task.rates))).any():
            raise PayloadError(f"cells: must be those of the task's {len(task.rates)} rates")

    def applied(self, rows: Cohort) -> Cohort:
        """For rows whose outcomes are in no rate."""
        table = np.zeros(CELLS * len(rows.task.rates))
        table[self.cells] = self.log_odds
        return with_rates(rows, table[cells_of(rows)])


class RatedPredictor(Predictor):
    """Takes rows as they were read, and looks up their rates before it scores them."""

    predictor: Predictor
    rates: Rates

    def log_odds(self, cohort: Cohort) -> Array:
        return self.predictor.scores(self.rates.applied(cohort))
