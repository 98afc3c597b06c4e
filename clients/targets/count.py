"""A count, fitted by Poisson regression. A row's expected count is centre * exposure * exp(score)."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import xlogy

from aggregators.kernels.devices import Array
from clients.errors import InputError
from clients.tables.notes import Note
from clients.tables.table import Column, Table
from clients.targets.base import Outcomes, Target
from clients.targets.continuous import FAR, MEAN_ABSOLUTE_ERROR
from clients.targets.reading import read_numbers
from clients.targets.terms import OBSERVED_OVER_EXPECTED, Figure, Terms

#: No real rate is e^30 times the typical one, and the exponential of a diverged score would overflow.
_LARGEST_SCORE = 30.0


def _flaw(value: float) -> str | None:
    if value < 0:
        return "is a negative count; correct it, or list it under the outcome's `missing`"
    return None if value.is_integer() else 'is not a whole number; correct it, or use the kind "continuous"'


class Count(Target):
    kind = "count"
    keys = ("exposure", "centre", "unit", "missing")
    terms = Terms(
        outcome="a count",
        lead=Figure(
            "deviance_explained",
            "deviance explained",
            "is the share of the Poisson deviance that a model removes; 0 is as good as one rate for all",
        ),
        error=MEAN_ABSOLUTE_ERROR,
        balance=OBSERVED_OVER_EXPECTED,
        variety="different counts",
        enough="10 that differ from the commonest count",
        effect=Figure("rate_ratio", "rate ratio", style=".2f", ideal=1.0),
        scale=Figure("log_rate", "the logarithm of the rate", style=".2f"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.centre is not None and self.centre <= 0:
            raise InputError("outcome: the centre of a count is its typical rate, and must be above 0")

    def question(self, subject: str) -> str:
        return f"{subject}, given {self.exposure}" if self.exposure else subject

    @property
    def centre_and_unit(self) -> tuple[float, float]:
        return self._typical, float(np.sqrt(self._typical))

    def read(self, table: Table, column: Column, notes: list[Note]) -> Array:
        return read_numbers(table, column, notes, self.missing, _flaw)

    def drafted(self, outcomes: Outcomes) -> dict[str, float]:
        typical = float(outcomes.labels.mean())
        if outcomes.times is None:
            return {"centre": float(f"{typical:.2g}")}
        return {"centre": float(f"{typical / outcomes.times.mean():.2g}"), "unit": float(f"{typical:.2g}")}

    def made_up(self, risk: Array, random: np.random.Generator) -> dict[str, Array]:
        if not self.exposure:
            return {self.outcome: random.poisson(self.predicted(risk / 4, Outcomes(risk)))}
        times = self._typical / (self.centre or 1) * random.integers(50, 151, len(risk)) / 100
        return {self.outcome: random.poisson(self.predicted(risk / 4, Outcomes(risk, times))), self.exposure: times}

    @property
    def _typical(self) -> float:
        """The count of a typical row."""
        return self.unit or (1.0 if self.exposure else self.centre or 1.0)

    def _usual(self, outcomes: Outcomes) -> Array:
        """What a score of 0 predicts."""
        return (self.centre or 1.0) * (np.ones(len(outcomes)) if outcomes.times is None else outcomes.times)

    def is_high(self, outcomes: Outcomes) -> Array:
        return outcomes.labels > self._usual(outcomes)

    @property
    def step_scale(self) -> float:
        return 0.25 / self._typical

    def require_scale(self, outcomes: Outcomes) -> None:
        if len(outcomes) and np.median(np.maximum(outcomes.labels, self._usual(outcomes))) > FAR * self._typical:
            raise InputError(
                f"the counts in {self.outcome} are far from what the task expects, too far for this model; give "
                "the task a centre (the typical rate) and a unit (a row's typical count)"
            )

    def losses(self, scores: Array, outcomes: Outcomes) -> Array:
        """Half of the deviance."""
        counts, expected = outcomes.labels, self.predicted(scores, outcomes)
        losses: Array = np.maximum(xlogy(counts, counts / expected) - counts + expected, 0)
        return losses

    def slopes(self, scores: Array, outcomes: Outcomes) -> Array:
        slopes: Array = self.predicted(scores, outcomes) - outcomes.labels
        return slopes

    def curvatures(self, scores: Array, outcomes: Outcomes) -> Array:
        return self.predicted(scores, outcomes)

    def cautious_curvatures(self, scores: Array, outcomes: Outcomes) -> Array:
        """For O observed and E expected, Newton's step O/E - 1 can far exceed the right one, log(O/E).

        The mean of the two as the curvature gives 2 (O - E)/(O + E), which is close to it and never longer.
        """
        halfway: Array = (self.predicted(scores, outcomes) + outcomes.labels) / 2
        return halfway

    def batch_loss(self, torch: Any, scores: Any, outcomes: Outcomes, tensor: Callable[[Array], Any]) -> Any:
        counts, usual = tensor(outcomes.labels), tensor(self._usual(outcomes))
        return self.step_scale * (usual * scores.clamp(max=_LARGEST_SCORE).exp() - counts * scores).mean()

    def level_terms(self, scores: Array, outcomes: Outcomes) -> tuple[Array, Array]:
        return outcomes.labels[None], self.predicted(scores, outcomes)[None]

    def predicted(self, scores: Array, outcomes: Outcomes) -> Array:
        expected: Array = self._usual(outcomes) * np.exp(scores.clip(-_LARGEST_SCORE, _LARGEST_SCORE))
        return expected

    def scores_of(self, predicted: Array, outcomes: Outcomes) -> Array:
        scores: Array = np.log(predicted / self._usual(outcomes))
        return scores

    @property
    def reported_scale(self) -> tuple[float, float]:
        return float(np.log(self.centre or 1.0)), 1.0

    def assumptions(self) -> str:
        return "Counts often vary more than Poisson's law allows, which only the clustered errors take into account."

    def figure_terms(self, predicted: Array, outcomes: Outcomes) -> Array:
        counts, usual = outcomes.labels, self._usual(outcomes)
        deviances = 2 * self.losses(self.scores_of(predicted, outcomes), outcomes)
        sums = [counts, predicted, usual, xlogy(counts, counts / usual), deviances, np.abs(counts - predicted)]
        return np.array([np.ones(len(counts)), *sums])

    def figures_from(self, totals: Array) -> dict[str, Array]:
        observed, expected, usual, spread, deviance, absolute_error = totals[1:] / totals[0]
        with_one_rate = 2 * (spread - xlogy(observed, observed / usual))
        return {
            "deviance_explained": np.where(with_one_rate > 1e-12 * observed, 1 - deviance / with_one_rate, np.nan),
            "mean_absolute_error": absolute_error,
            "mean_deviance": deviance,
            "observed_expected": observed / expected,
        }
