"""What a kind of outcome must say of itself. Learners, stages and pages ask it, and never look at its kind.

A model gives each row a *score*. The target says what a score predicts, and what loss it has.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, ClassVar, NamedTuple

import numpy as np

from aggregators.kernels.devices import Array
from aggregators.sdk import secure_count
from aggregators.sums.intercept import mean_ratio
from aggregators.sums.metrics import MIN_EVENTS
from clients.errors import InputError
from clients.tables.notes import Note
from clients.tables.numbers import MAX_NUMBER
from clients.tables.table import Column, Table
from clients.targets.ranking import in_parts
from clients.targets.terms import Terms

#: A clinic's shift is drawn to zero, as if it had so many more events, or rows, that need none.
PRIOR_WEIGHT = 4
#: A rate that no row supports would have a logarithm of minus infinity.
_LOWEST_RATIO = 1e-9
#: Boosting's first sums are whole multiples of one over this, so that they add up alike on any partition.
_START_SCALE = 2**16


@dataclass(frozen=True)
class Outcomes:
    """What is known of some rows' outcomes."""

    labels: Array
    #: Each row's exposure, or its time of follow-up. None if the task has neither.
    times: Array | None = None
    #: Each row's clinic. None if all are one clinic's.
    homes: Array | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: Array | slice) -> "Outcomes":
        return Outcomes(self.labels[rows], *(None if one is None else one[rows] for one in (self.times, self.homes)))

    def strata(self) -> Iterator[Array]:
        """The row numbers of each clinic."""
        if self.homes is not None:
            yield from (np.flatnonzero(self.homes == home) for home in dict.fromkeys(self.homes))
        elif len(self):
            yield np.arange(len(self))


class Profile(NamedTuple):
    """One clinic's part in an exact fit, once the clinic's own intercept or baseline has been fitted and taken out."""

    #: A line for each row. They add up to the gradient of the log-likelihood.
    residuals: Array
    hessian: Array
    loss: float


@dataclass(frozen=True)
class Target(ABC):
    """The fields are the task's, under the same names. A kind lists those that it has in `keys`."""

    outcome: str
    positive: tuple[str, ...] = ()
    negative: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    time: str | None = None
    exposure: str | None = None
    horizon: float | None = None
    centre: float | None = None
    unit: float | None = None

    kind: ClassVar[str]
    terms: ClassVar[Terms]
    keys: ClassVar[tuple[str, ...]]
    #: Whether rows fall into two classes. Thresholds, recall, and models such as an SVM need that.
    has_classes: ClassVar[bool] = False
    #: Whether a row's loss depends on that row alone. Gradient steps on batches need that.
    by_row: ClassVar[bool] = True
    #: Whether an exact fit must estimate the outcome's variance, since that does not follow from its mean.
    has_free_variance: ClassVar[bool] = False
    #: The aggregators of the exchange that finishes a model, and of the one that evaluates it.
    last_stage: ClassVar[str] = "intercept"
    evaluated_by: ClassVar[str] = "figures"
    #: The most that one row's gradient may be, in steps and in boosting's sums. Its Hessian may be a quarter of that.
    gradient_bound: ClassVar[int] = 64
    #: The most that a clinic may add to every score.
    max_shift: ClassVar[float] = 50.0

    def __post_init__(self) -> None:
        for name, value in self.settings().items():
            if name not in self.keys:
                raise InputError(
                    f"outcome: {self.terms.outcome} has no {name}; leave it out, or choose another kind of outcome"
                )
            if name in ("horizon", "centre", "unit") and not (isinstance(value, float) and abs(value) <= MAX_NUMBER):
                raise InputError(f"outcome: {name} must be a number, at most {MAX_NUMBER:g} in size")
            if name in ("horizon", "unit") and value < 1 / MAX_NUMBER:
                raise InputError(f"outcome: {name} must be above 0")

    def settings(self) -> dict[str, Any]:
        """What was given of its fields, but for the outcome's column."""
        given = {field.name: getattr(self, field.name) for field in fields(self)[1:]}
        return {
            name: float(value) if isinstance(value, Real) else value  # 365 and 365.0 must give one fingerprint
            for name, value in given.items()
            if value is not None and value != ()
        }

    def question(self, subject: str) -> str:
        """Ends the sentence "The task is to predict ...". `subject` is the outcome's title, or else its column."""
        return subject

    # Reading

    @abstractmethod
    def read(self, table: Table, column: Column, notes: list[Note]) -> Array:
        """Each row's label."""

    def unknown(self, labels: Array) -> Array:
        """The rows whose outcome is not recorded."""
        rows: Array = np.isnan(labels) if labels.dtype.kind == "f" else labels < 0
        return rows

    def require_times(self, table: Table, column: Column, outcomes: Outcomes) -> None:
        """Raises `InputError` if a row lacks a time that it cannot do without. Other such rows are left out."""
        return

    def require_reach(self, outcomes: Outcomes) -> None:
        """Raises `InputError` if all clinics' rows together cannot answer what the task asks."""
        return

    def drafted(self, outcomes: Outcomes) -> dict[str, float]:
        """Its numeric `keys`, as round numbers that suit a sample's known outcomes."""
        return {}

    @abstractmethod
    def made_up(self, risk: Array, random: np.random.Generator) -> dict[str, Array]:
        """Made-up cells by column, which rise with each row's `risk`."""

    @abstractmethod
    def is_high(self, outcomes: Outcomes) -> Array:
        """The rows with an event, or with more than is typical. Folds are balanced by it."""

    # Describing

    @property
    def centre_and_unit(self) -> tuple[float, float] | None:
        """Of the labels, if they are numbers that have a mean and quartiles. None if they are no and yes."""
        return None

    def life_table(self, outcomes: Outcomes) -> tuple[Array, Array] | None:
        """If it has curves: the ends of the stretches of time, and three lines of counts for each and for all later.

        They are of the events, of the rows that were last seen within the stretch, and of those last seen at its end.
        """
        return None

    # Training

    @property
    def step_scale(self) -> float:
        """Step sizes and penalties are set for the log-loss, whose curvature is up to 1/4. This makes a loss alike."""
        return 1.0

    def require_scale(self, outcomes: Outcomes) -> None:
        """Raises `InputError` if `step_scale` and `gradient_bound` are far from fitting these rows."""
        return

    @abstractmethod
    def losses(self, scores: Array, outcomes: Outcomes) -> Array:
        """Each row's part in the negative log-likelihood. Their sum is at least 0."""

    @abstractmethod
    def slopes(self, scores: Array, outcomes: Outcomes) -> Array:
        """The derivative of the summed loss by each row's score."""

    @abstractmethod
    def curvatures(self, scores: Array, outcomes: Outcomes) -> Array:
        """The second derivative."""

    def cautious_curvatures(self, scores: Array, outcomes: Outcomes) -> Array:
        """In its place far from the fit, for a loss on which Newton's steps overshoot."""
        return self.curvatures(scores, outcomes)

    def bounded_slopes(self, scores: Array, outcomes: Outcomes) -> Array:
        bounded: Array = (self.step_scale * self.slopes(scores, outcomes)).clip(
            -self.gradient_bound, self.gradient_bound
        )
        return bounded

    def bounded_curvatures(self, scores: Array, outcomes: Outcomes) -> Array:
        bounded: Array = np.minimum(
            self.step_scale * self.cautious_curvatures(scores, outcomes), self.gradient_bound / 4
        )
        return bounded

    def batch_loss(self, torch: Any, scores: Any, outcomes: Outcomes, tensor: Callable[[Array], Any]) -> Any:
        """The mean of `losses` times `step_scale`, but for a constant. `tensor` puts an array beside the scores."""
        raise NotImplementedError

    def start_sums(self, outcomes: Outcomes) -> dict[str, int]:
        """A clinic's part in boosting's first score, which is the best one that all rows could share."""
        terms = self.level_terms(np.zeros(len(outcomes)), outcomes)
        observed, expected = (int(np.rint(one * _START_SCALE).astype(np.int64).sum()) for one in terms)
        return {"observed": observed, "expected": max(expected, 1)}

    def own_intercept(self, scores: Array, outcomes: Outcomes) -> float | None:
        """What, added to every score, fits these rows best. None if no finite number does."""
        observed, expected = self.level_sums(scores, outcomes)
        return self.intercept_for(mean_ratio(observed, expected)) if observed.any() else None

    def profile(self, design: Array, scores: Array, outcomes: Outcomes, cautious: bool) -> Profile | None:
        """Of one clinic's rows. None if they say nothing about the coefficients.

        The Hessian is the Schur complement H_bb - H_ba H_ab / H_aa, where a is the clinic's intercept. Centring each
        column at its weighted mean gives just that, and keeps it positive semi-definite under rounding.
        """
        if (intercept := self.own_intercept(scores, outcomes)) is None:
            return None
        scores = scores + intercept
        weights = (self.cautious_curvatures if cautious else self.curvatures)(scores, outcomes)
        centred = design - weights @ design / max(weights.sum(), np.finfo(float).tiny)
        weighted = centred * np.sqrt(weights)[:, None]
        residuals = centred * -self.slopes(scores, outcomes)[:, None]
        return Profile(residuals, weighted.T @ weighted, float(self.losses(scores, outcomes).sum()))

    # The level of all predictions

    def level_terms(self, scores: Array, outcomes: Outcomes) -> tuple[Array, Array]:
        """What was observed and what the scores expect, with a line for each stretch of time and a column a row."""
        raise NotImplementedError

    def level_sums(self, scores: Array, outcomes: Outcomes) -> tuple[Array, Array]:
        observed, expected = self.level_terms(scores, outcomes)
        return observed.sum(axis=1), expected.sum(axis=1)

    def intercept_for(self, ratio: float) -> float:
        """What must be added to the scores, given the `mean_ratio` of those sums."""
        return float(np.log(max(ratio, _LOWEST_RATIO)))

    def fitted_locally(
        self, scores: Array, outcomes: Outcomes, options: Mapping[str, Any]
    ) -> tuple[float, float, float]:
        """The slope, intercept and threshold that the last stage would find on these rows alone."""
        fits = options.get("shift") or not self.by_row
        return 1.0, self.intercept_for(mean_ratio(*self.level_sums(scores, outcomes))) if fits else 0.0, 1.0

    def shift(self, predicted: Array, outcomes: Outcomes) -> float:
        """What adapts a model's scores to these rows. It is less than `own_intercept` where they are few."""
        observed, expected = self.level_sums(self.scores_of(predicted, outcomes), outcomes)
        events = float(observed.sum())
        due = events / mean_ratio(observed, expected) if events and expected.any() else float(expected.sum())
        return float(np.log((events + PRIOR_WEIGHT) / (due + PRIOR_WEIGHT)))

    # Predicting

    @abstractmethod
    def predicted(self, scores: Array, outcomes: Outcomes) -> Array:
        """From the finished model's scores. Of `outcomes`, only the times may be read."""

    @abstractmethod
    def scores_of(self, predicted: Array, outcomes: Outcomes) -> Array:
        """The inverse of `predicted`."""

    def columns(
        self, scores: Array, outcomes: Outcomes, threshold: float, reference: Callable[[], float]
    ) -> dict[str, Array]:
        """Those of `Model.predict`. `reference` gives the reference patient's score."""
        return {self.terms.prediction_column: self.predicted(scores, outcomes)}

    @property
    def reported_scale(self) -> tuple[float, float]:
        """The offset and the factor that turn a score into a value on `terms.scale`."""
        return 0.0, 1.0

    def effects(self, coefficients: Array) -> Array:
        """Coefficients on `terms.scale`, as `terms.effect`."""
        with np.errstate(over="ignore"):
            ratios: Array = np.exp(coefficients)
        return ratios

    def assumptions(self) -> str:
        """What a reader of the effects must know of this kind of model."""
        return ""

    # Judging

    def varies(self, outcomes: Outcomes) -> bool:
        """Whether the rows have `terms.variety`."""
        return len(np.unique(outcomes.labels)) > 1

    def telling_rows(self, outcomes: Outcomes) -> int:
        """How many rows carry most of what can be learned, such as those of the rarer class."""
        return len(outcomes) - int(np.unique(outcomes.labels, return_counts=True)[1].max(initial=0))

    def are_enough(self, rows: int, telling_rows: int) -> bool:
        """Whether figures of so many rows may be shown: they are 100 or more, with `terms.enough`."""
        return secure_count(rows) > 0 and telling_rows >= MIN_EVENTS

    def is_enough(self, outcomes: Outcomes) -> bool:
        return self.are_enough(len(outcomes), self.telling_rows(outcomes))

    def observed(self, outcomes: Outcomes) -> Array:
        """For each row, a number whose mean is what the predictions' mean should be."""
        return outcomes.labels

    def is_at_chance(self, predicted: Array, outcomes: Outcomes) -> bool:
        """Whether there are rows enough, and their outcomes rise with the predictions neither clearly nor usefully."""
        if not self.is_enough(outcomes) or np.ptp(observed := self.observed(outcomes)) == 0:
            return False
        correlation = np.corrcoef(predicted, observed)[0, 1] if np.ptp(predicted) else 0.0
        return bool(correlation < min(1.96 / np.sqrt(len(outcomes)), 0.1))

    def figure_terms(self, predicted: Array, outcomes: Outcomes) -> Array:
        """A column for each row. Every figure follows from the sums of the lines, and so adds up over clinics too."""
        raise NotImplementedError

    def figures_from(self, totals: Array) -> dict[str, Array]:
        """From those sums. Each may be a line of values, one for each resample."""
        raise NotImplementedError

    def resampled(self, predicted: Array, outcomes: Outcomes, draws: Array, balance: bool = False) -> dict[str, Array]:
        """At least `terms.figures`, and with `balance` that one too, under each line of `draws`.

        A draw says how often each row counts. NaN stands for a figure that it cannot give.
        """
        terms = self.figure_terms(predicted, outcomes)
        with np.errstate(divide="ignore", invalid="ignore"):
            return self.figures_from(np.hstack([terms @ part for part in in_parts(draws)]))

    def figures(self, predicted: Array, outcomes: Outcomes, threshold: float | Array = 1.0) -> dict[str, float | None]:
        """All that is measured. None stands for a figure that the rows cannot give."""
        return self.figures_of_sums(self.figure_terms(predicted, outcomes).sum(axis=1))

    def figures_of_sums(self, totals: Array) -> dict[str, float | None]:
        with np.errstate(divide="ignore", invalid="ignore"):
            found = self.figures_from(totals)
        return {name: float(value) if np.isfinite(value) else None for name, value in found.items()}

    def lead(self, predicted: Array, outcomes: Outcomes) -> float:
        """The figure that models are ranked by; NaN if the rows cannot give it."""
        return float(self.resampled(predicted, outcomes, np.ones((1, len(outcomes))))[self.terms.lead.name][0])
