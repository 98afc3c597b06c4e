"""A measurement, fitted by least squares. A score is (y - centre) / unit, with the task's centre and unit."""

from collections.abc import Callable
from typing import Any

import numpy as np

from aggregators.kernels.devices import Array
from clients.errors import InputError
from clients.tables.notes import Note
from clients.tables.numbers import MAX_NUMBER
from clients.tables.table import Column, Table
from clients.targets.base import PRIOR_WEIGHT, Outcomes, Target
from clients.targets.reading import note_rows, read_numbers
from clients.targets.terms import Figure, Terms

#: A value so many units from the centre is more likely a wrong unit, or a code for "not recorded".
FAR = 20
MEAN_ABSOLUTE_ERROR = Figure(
    "mean_absolute_error",
    "mean absolute error",
    "is how far a prediction is off, in the outcome's own units",
    lower_is_better=True,
    style=".4g",
)


class Continuous(Target):
    kind = "continuous"
    keys = ("centre", "unit", "missing")
    terms = Terms(
        outcome="a continuous outcome",
        lead=Figure("r2", "R\u00b2", "is the share of the variance that a model explains; 0 is as good as the mean"),
        error=MEAN_ABSOLUTE_ERROR,
        balance=Figure(
            "observed_less_expected",
            "observed less expected",
            "is 0 when the predictions are right on average",
            style=".3g",
            ideal=0.0,
        ),
        variety="different outcomes",
        enough="10 that differ from the commonest outcome",
        effect=Figure("difference", "difference", style=".3g", ideal=0.0),
        scale=Figure("value", "the outcome's own units", style=".3g"),
    )
    has_free_variance = True
    max_shift = MAX_NUMBER

    @property
    def reported_scale(self) -> tuple[float, float]:
        return self.centre or 0.0, self.unit or 1.0

    @property
    def centre_and_unit(self) -> tuple[float, float]:
        return self.reported_scale

    def read(self, table: Table, column: Column, notes: list[Note]) -> Array:
        values = read_numbers(table, column, notes, self.missing)
        if self.unit:
            text = f"outcomes are over {FAR} units from the centre; they are kept, so correct any that is a slip"
            note_rows(table, column, np.abs(self.scores_of(values, Outcomes(values))) > FAR, text, notes)
        return values

    def drafted(self, outcomes: Outcomes) -> dict[str, float]:
        unit = max(float(f"{outcomes.labels.std():.1g}"), 1 / MAX_NUMBER)
        return {"centre": round(float(outcomes.labels.mean()), 1 - int(np.floor(np.log10(unit)))), "unit": unit}

    def made_up(self, risk: Array, random: np.random.Generator) -> dict[str, Array]:
        values = self.predicted(risk / 2 + random.normal(scale=0.7, size=len(risk)), Outcomes(risk))
        return {self.outcome: values.round(2 - int(np.floor(np.log10(self.unit or 1))))}

    def _scaled(self, outcomes: Outcomes) -> Array:
        return self.scores_of(outcomes.labels, outcomes)

    def is_high(self, outcomes: Outcomes) -> Array:
        return self._scaled(outcomes) > 0

    @property
    def step_scale(self) -> float:
        return 0.25

    def require_scale(self, outcomes: Outcomes) -> None:
        if len(outcomes) and np.median(np.abs(self._scaled(outcomes))) > FAR:
            raise InputError(
                f"most values of {self.outcome} are over {FAR} units from the outcome's centre, which is too far for "
                "this model; give the task a centre (a typical value) and a unit (about the spread)"
            )

    def losses(self, scores: Array, outcomes: Outcomes) -> Array:
        halved_squares: Array = self.slopes(scores, outcomes) ** 2 / 2
        return halved_squares

    def slopes(self, scores: Array, outcomes: Outcomes) -> Array:
        residuals: Array = scores - self._scaled(outcomes)
        return residuals

    def curvatures(self, scores: Array, outcomes: Outcomes) -> Array:
        return np.ones(len(scores))

    def batch_loss(self, torch: Any, scores: Any, outcomes: Outcomes, tensor: Callable[[Array], Any]) -> Any:
        return self.step_scale / 2 * (scores - tensor(self._scaled(outcomes))).square().mean()

    def own_intercept(self, scores: Array, outcomes: Outcomes) -> float | None:
        return -float(self.slopes(scores, outcomes).mean())

    def level_terms(self, scores: Array, outcomes: Outcomes) -> tuple[Array, Array]:
        """The ratio of their sums is the mean residual."""
        return -self.slopes(scores, outcomes)[None], np.ones((1, len(scores)))

    def intercept_for(self, ratio: float) -> float:
        return ratio

    def shift(self, predicted: Array, outcomes: Outcomes) -> float:
        residuals = -self.slopes(self.scores_of(predicted, outcomes), outcomes)
        return float(residuals.sum() / (len(residuals) + PRIOR_WEIGHT))

    def predicted(self, scores: Array, outcomes: Outcomes) -> Array:
        centre, unit = self.reported_scale
        return centre + unit * scores

    def scores_of(self, predicted: Array, outcomes: Outcomes) -> Array:
        centre, unit = self.reported_scale
        return (predicted - centre) / unit

    def effects(self, coefficients: Array) -> Array:
        return coefficients

    def figure_terms(self, predicted: Array, outcomes: Outcomes) -> Array:
        scaled = self._scaled(outcomes)
        errors = scaled - self.scores_of(predicted, outcomes)
        return np.array([np.ones(len(scaled)), scaled, scaled**2, errors, errors**2, np.abs(errors)])

    def figures_from(self, totals: Array) -> dict[str, Array]:
        mean, square, error, squared_error, absolute_error = totals[1:] / totals[0]
        unit, variance = self.reported_scale[1], square - mean**2
        return {
            # Equal outcomes leave a variance of rounding noise, of which no share can be explained.
            "r2": np.where(variance > 1e-12 * square, 1 - squared_error / variance, np.nan),
            "mean_absolute_error": unit * absolute_error,
            "root_mean_squared_error": unit * np.sqrt(squared_error),
            "observed_less_expected": unit * error,
        }
