"""The time to an event, fitted by Cox's model with a baseline of its own at each clinic.

A score is the logarithm of a hazard ratio. The finished model adds that of the cumulative baseline hazard at the
task's horizon, so that it gives the risk of an event by then.
"""

from collections.abc import Callable

import numpy as np

from aggregators.errors import printable
from aggregators.kernels.devices import Array
from aggregators.kernels.survival import RiskSets, censoring_weights, concordant_pairs
from clients.errors import InputError
from clients.tables.notes import Note
from clients.tables.table import Column, Table
from clients.targets.base import Outcomes, Profile, Target
from clients.targets.binary import check_values, made_up_values, read_outcome
from clients.targets.terms import OBSERVED_OVER_EXPECTED, Figure, Terms

#: A year, if the times are days.
USUAL_HORIZON = 365.0
#: The time of an event can identify its patient. So clinics send only sums over so many equal stretches to the horizon.
STRETCHES = 6
_HORIZONS_DRAWN = 4
#: A risk is 1 to the last digit long before this, and the exponential of a diverged score would overflow.
_LARGEST_SCORE = 30.0


def _times(outcomes: Outcomes) -> Array:
    assert outcomes.times is not None
    return outcomes.times


class Survival(Target):
    kind = "survival"
    keys = ("time", "positive", "negative", "horizon")
    terms = Terms(
        outcome="a time to an event",
        lead=Figure(
            "concordance",
            "concordance",
            "is how often, of two patients at one clinic, the one at higher risk has the event first; 0.5 is chance",
        ),
        error=Figure("brier", "Brier", "is the squared error of the risks at the horizon", lower_is_better=True),
        balance=OBSERVED_OVER_EXPECTED,
        prediction="risk",
        prediction_column="risk",
        observation="observed risk",
        mean="share with an event",
        sides=("no event", "an event"),
        variety="an event",
        enough="10 events",
        telling="events",
        last_sums=f"the events and the time at risk in {STRETCHES} stretches of time",
        effect=Figure("hazard_ratio", "hazard ratio", style=".2f", ideal=1.0),
        scale=Figure("log_hazard", "the logarithm of the hazard", style=".2f"),
    )
    by_row = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_values(self.positive, self.negative)
        if self.time is None:
            raise InputError('outcome: a time to an event needs the column of its times, as in time = "days"')

    @property
    def end(self) -> float:
        return self.horizon or USUAL_HORIZON

    def question(self, subject: str) -> str:
        return f"the time to an event ({subject}), and its risk by {self.time} = {self.end:g}"

    def read(self, table: Table, column: Column, notes: list[Note]) -> Array:
        return read_outcome(table, column, self.positive, self.negative)

    def require_times(self, table: Table, column: Column, outcomes: Outcomes) -> None:
        """Leaving out an event for want of its time would make the risks too low."""
        if (untimed := (outcomes.labels == 1) & np.isnan(_times(outcomes))).any():
            raise InputError(
                f"{table.name}, row {table.numbers[untimed.argmax()]}: has an event, but no time in column "
                f"{printable(column.header)}; fill it in, or empty the row's {self.outcome} to leave the row out"
            )

    def require_reach(self, outcomes: Outcomes) -> None:
        if len(outcomes) and _times(outcomes).max() < self.end:
            raise InputError(
                f"no row is followed up to the horizon, {self.time} = {self.end:g}, so no risk can be given for it; "
                "set an earlier horizon under [outcome] in the task"
            )

    def drafted(self, outcomes: Outcomes) -> dict[str, float]:
        """About half of the patients are followed for that long. It is rounded down, so that some surely are."""
        median = float(np.median(_times(outcomes)))
        digit = 10 ** np.floor(np.log10(median))
        return {"horizon": float(f"{np.floor(median / digit) * digit:.1g}")}

    def made_up(self, risk: Array, random: np.random.Generator) -> dict[str, Array]:
        until_event, until_lost = random.exponential(1.5 * np.exp(-risk / 2)), random.uniform(0.5, 3, len(risk))
        times = self.end * np.ceil(100 * np.minimum(until_event, until_lost)) / 100
        events = made_up_values(self.positive, self.negative, until_event <= until_lost)
        return {self.outcome: events, str(self.time): times}

    def is_high(self, outcomes: Outcomes) -> Array:
        rows: Array = outcomes.labels == 1
        return rows

    def life_table(self, outcomes: Outcomes) -> tuple[Array, Array]:
        ends, has_event = self.end * np.arange(1, _HORIZONS_DRAWN * STRETCHES + 1) / STRETCHES, self.is_high(outcomes)
        # A study mostly ends on a round day. Whoever is last seen then was at risk for all of that stretch.
        stretches, at_an_end = ends.searchsorted(_times(outcomes)), np.isin(_times(outcomes), ends)
        lines = (has_event, ~has_event & ~at_an_end, ~has_event & at_an_end)
        return ends, np.array([np.bincount(stretches[rows], minlength=len(ends) + 1) for rows in lines])

    @property
    def step_scale(self) -> float:
        """A row's curvature is the number of events that it is expected to have, which is mostly about a half."""
        return 0.5

    def _by_clinic(self, scores: Array, outcomes: Outcomes, of_rows: Callable[[RiskSets], Array]) -> Array:
        values = np.zeros(len(scores))
        for rows in outcomes.strata():
            values[rows] = of_rows(RiskSets(scores[rows], _times(outcomes)[rows], outcomes.labels[rows]))
        return values

    def losses(self, scores: Array, outcomes: Outcomes) -> Array:
        return self._by_clinic(scores, outcomes, RiskSets.losses)

    def slopes(self, scores: Array, outcomes: Outcomes) -> Array:
        slopes: Array = self.curvatures(scores, outcomes) - outcomes.labels
        return slopes

    def curvatures(self, scores: Array, outcomes: Outcomes) -> Array:
        """With the baseline held fixed, which makes them a little too large."""
        return self._by_clinic(scores, outcomes, lambda sets: sets.expected)

    def cautious_curvatures(self, scores: Array, outcomes: Outcomes) -> Array:
        """Halfway between the expected and the observed events, as for a count."""
        halfway: Array = (self.curvatures(scores, outcomes) + outcomes.labels) / 2
        return halfway

    def start_sums(self, outcomes: Outcomes) -> dict[str, int]:
        """What all scores share has no effect on the partial likelihood, so they start at log(1)."""
        return {"observed": 1, "expected": 1}

    def own_intercept(self, scores: Array, outcomes: Outcomes) -> float | None:
        return None

    def profile(self, design: Array, scores: Array, outcomes: Outcomes, cautious: bool) -> Profile | None:
        if not self.varies(outcomes):
            return None
        sets = RiskSets(scores, _times(outcomes), outcomes.labels)
        return Profile(*sets.derivatives(design), max(float(sets.losses().sum()), 0.0))

    def level_terms(self, scores: Array, outcomes: Outcomes) -> tuple[Array, Array]:
        """Each stretch's ratio is its baseline hazard, so their mean is the cumulative one at the horizon."""
        lived = _times(outcomes) * STRETCHES / self.end - np.arange(STRETCHES)[:, None]
        events, at_risk = (outcomes.labels == 1) & (lived > 0) & (lived <= 1), lived.clip(0, 1) / STRETCHES
        return events.astype(float), at_risk * _hazards(scores)

    def predicted(self, scores: Array, outcomes: Outcomes) -> Array:
        risks: Array = -np.expm1(-_hazards(scores))
        return risks

    def scores_of(self, predicted: Array, outcomes: Outcomes) -> Array:
        scores: Array = np.log(-np.log1p(-predicted.clip(1e-15, 1 - 1e-15)))
        return scores

    def columns(
        self, scores: Array, outcomes: Outcomes, threshold: float, reference: Callable[[], float]
    ) -> dict[str, Array]:
        return {"hazard_ratio": _hazards(scores - reference()), "risk": self.predicted(scores, outcomes)}

    def assumptions(self) -> str:
        return (
            "Each clinic has a baseline hazard of its own, so this equals the pooled fit with the clinics as strata, "
            "and not the one without. It assumes that each ratio holds at all times, which was not checked."
        )

    def varies(self, outcomes: Outcomes) -> bool:
        return self.telling_rows(outcomes) > 0

    def telling_rows(self, outcomes: Outcomes) -> int:
        return int(self.is_high(outcomes).sum())

    def _weights(self, outcomes: Outcomes) -> Array:
        weights = np.zeros(len(outcomes))
        for rows in outcomes.strata():
            weights[rows] = censoring_weights(_times(outcomes)[rows], outcomes.labels[rows], self.end)
        return weights

    def _by_the_horizon(self, outcomes: Outcomes) -> Array:
        rows: Array = self.is_high(outcomes) & (_times(outcomes) <= self.end)
        return rows

    def observed(self, outcomes: Outcomes) -> Array:
        events: Array = self._weights(outcomes) * self._by_the_horizon(outcomes)
        return events

    def figure_terms(self, predicted: Array, outcomes: Outcomes) -> Array:
        strata = np.zeros(len(outcomes), int)
        for number, rows in enumerate(outcomes.strata()):
            strata[rows] = number
        # A pair counts for both its rows. Taking off half the mean leaves it counted once, and lets a resample's
        # sum move as the pairs of that resample would, to first order.
        counts = concordant_pairs(predicted, _times(outcomes), outcomes.labels, strata)
        pairs, concordant = (one - one.sum() / max(2 * len(one), 1) for one in counts)
        weights, events = self._weights(outcomes), self._by_the_horizon(outcomes)
        return np.array([pairs, concordant, weights, weights * (events - predicted) ** 2, weights * events, predicted])

    def figures_from(self, totals: Array) -> dict[str, Array]:
        pairs, concordant, weights, squared_error, observed, expected = totals
        return {
            "concordance": np.where(pairs > 0, concordant / pairs, np.nan).clip(0, 1),
            "brier": squared_error / weights,
            "observed_expected": observed / expected,
        }


def _hazards(scores: Array) -> Array:
    hazards: Array = np.exp(scores.clip(-_LARGEST_SCORE, _LARGEST_SCORE))
    return hazards
