"""A yes-or-no outcome. Scores are log-odds."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, logit

from aggregators.kernels import scores as histogram
from aggregators.kernels.devices import Array
from aggregators.sums.metrics import is_publishable
from clients.errors import InputError
from clients.tables import cells
from clients.tables.cells import with_synonyms
from clients.tables.notes import Note
from clients.tables.numbers import spelling
from clients.tables.table import Column, Table
from clients.targets.base import Outcomes, Target
from clients.targets.ranking import Ranking, evaluate, in_parts
from clients.targets.terms import OBSERVED_OVER_EXPECTED, Figure, Terms

#: The standard deviation of the prior on a shift. It weighs as much as about four events that need no shift.
_PRIOR_SD = 0.5
#: With few rows, even a useful model cannot be told from chance. So only a model under this AUROC is warned of.
_NEAR_CHANCE = 0.55


def check_values(positive: Sequence[str], negative: Sequence[str]) -> None:
    if negative and not positive:
        raise InputError("the outcome has `negative` values but no `positive` ones; list both")
    if both := [value for value in positive if spelling(value) in map(spelling, negative)]:
        raise InputError(f"the outcome's value '{both[0]}' is both positive and negative; keep one")


def made_up_values(positive: Sequence[str], negative: Sequence[str], is_yes: Array) -> Array:
    return np.where(is_yes, [*positive, "1"][0], [*negative, "none of these" if positive else "0"][0])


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


def log_odds(probabilities: Array) -> Array:
    finite: Array = logit(np.clip(probabilities.astype(float), 1e-15, 1 - 1e-15))
    return finite


def intercept_shift(probabilities: Array, labels: Array) -> float:
    """What to add to the log-odds so that the expected events are the observed ones; less, where events are few.

    It solves sum(y - expit(logit(p) + a)) = a / 0.5**2. Twice the expected events call for about log(2.25) = 0.81:

    >>> round(intercept_shift(np.full(10_000, 0.1), np.arange(10_000) % 5 == 0), 2)
    0.81
    >>> round(intercept_shift(np.full(10, 0.1), np.arange(10) % 5 == 0), 2)
    0.2
    """
    scores, events = log_odds(probabilities), int(labels.sum())

    def excess(shift: float) -> float:
        return float(events - expit(scores + shift).sum() - shift / _PRIOR_SD**2)

    return float(brentq(excess, -Target.max_shift, Target.max_shift))


def is_at_chance(probabilities: Array, labels: Array) -> bool:
    """Whether there are rows enough to judge by, and their AUROC is neither clearly nor usefully above 0.5."""
    rows, events = len(labels), int(labels.sum())
    if not is_publishable(rows, events):
        return False
    error_by_chance = np.sqrt((rows + 1) / (12 * events * (rows - events)))  # Mann and Whitney's
    return bool(Ranking(probabilities, labels).figures()[0] < min(0.5 + 1.96 * error_by_chance, _NEAR_CHANCE))


class Binary(Target):
    kind = "binary"
    keys = ("positive", "negative")
    terms = Terms(
        outcome="a yes-or-no outcome",
        lead=Figure("auroc", "AUROC", "says how well a model ranks patients; 0.5 is chance"),
        further=(Figure("auprc", "AUPRC"),),
        error=Figure("brier", "Brier", "is the squared error of the probabilities", lower_is_better=True),
        balance=OBSERVED_OVER_EXPECTED,
        prediction="risk",
        prediction_column="probability",
        observation="observed rate",
        mean="event rate",
        sides=("no", "yes"),
        variety="both outcomes",
        enough="10 rows of each outcome",
        telling="rows of the rarer outcome",
        last_sums="the outcomes by risk score",
        effect=Figure("odds_ratio", "odds ratio", style=".2f", ideal=1.0),
        effects="odds_ratios",
        scale=Figure("log_odds", "log-odds", style=".2f"),
    )
    has_classes = True
    last_stage, evaluated_by = "calibration", "metrics"
    gradient_bound = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_values(self.positive, self.negative)

    def read(self, table: Table, column: Column, notes: list[Note]) -> Array:
        return read_outcome(table, column, self.positive, self.negative)

    def made_up(self, risk: Array, random: np.random.Generator) -> dict[str, Array]:
        is_yes = random.random(len(risk)) < expit(risk - 0.7)
        return {self.outcome: made_up_values(self.positive, self.negative, is_yes)}

    def is_high(self, outcomes: Outcomes) -> Array:
        rows: Array = outcomes.labels == 1
        return rows

    def losses(self, scores: Array, outcomes: Outcomes) -> Array:
        losses: Array = np.logaddexp(0, np.where(outcomes.labels, -scores, scores))
        return losses

    def slopes(self, scores: Array, outcomes: Outcomes) -> Array:
        slopes: Array = expit(scores) - outcomes.labels
        return slopes

    bounded_slopes = slopes

    def curvatures(self, scores: Array, outcomes: Outcomes) -> Array:
        """Unlike p (1 - p), this keeps its digits where p is nearly 1, which tells separation from a large effect."""
        curvatures: Array = expit(scores) * expit(-scores)
        return curvatures

    def bounded_curvatures(self, scores: Array, outcomes: Outcomes) -> Array:
        probabilities = expit(scores)
        variances: Array = probabilities * (1 - probabilities)
        return variances

    def batch_loss(self, torch: Any, scores: Any, outcomes: Outcomes, tensor: Callable[[Array], Any]) -> Any:
        return torch.nn.functional.binary_cross_entropy_with_logits(scores, tensor(outcomes.labels))

    def start_sums(self, outcomes: Outcomes) -> dict[str, int]:
        return {"positives": int(outcomes.labels.sum())}

    def own_intercept(self, scores: Array, outcomes: Outcomes) -> float | None:
        if not self.varies(outcomes):
            return None
        reach = np.abs(scores).max() + self.max_shift
        return float(brentq(lambda shift: self.slopes(scores + shift, outcomes).sum(), -reach, reach, xtol=1e-14))

    def fitted_locally(
        self, scores: Array, outcomes: Outcomes, options: Mapping[str, Any]
    ) -> tuple[float, float, float]:
        return histogram.calibrate(*histogram.histograms(scores, outcomes.labels), **options)

    def shift(self, predicted: Array, outcomes: Outcomes) -> float:
        return intercept_shift(predicted, outcomes.labels)

    def predicted(self, scores: Array, outcomes: Outcomes) -> Array:
        probabilities: Array = expit(scores)
        return probabilities

    def scores_of(self, predicted: Array, outcomes: Outcomes) -> Array:
        return log_odds(predicted)

    def columns(
        self, scores: Array, outcomes: Outcomes, threshold: float, reference: Callable[[], float]
    ) -> dict[str, Array]:
        probabilities = expit(scores)
        return {"probability": probabilities, "predicted": (probabilities >= threshold).astype(int)}

    def is_at_chance(self, predicted: Array, outcomes: Outcomes) -> bool:
        return is_at_chance(predicted, outcomes.labels)

    def resampled(self, predicted: Array, outcomes: Outcomes, draws: Array, balance: bool = False) -> dict[str, Array]:
        lines = Ranking(predicted, outcomes.labels).resampled(draws)
        found = {figure.name: line for figure, line in zip(self.terms.figures, lines, strict=True)}
        if not balance:  # it takes another pass over the draws
            return found
        observed, expected = np.hstack([np.array([outcomes.labels, predicted]) @ part for part in in_parts(draws)])
        with np.errstate(divide="ignore", invalid="ignore"):
            return found | {self.terms.balance.name: observed / expected}

    def figures(self, predicted: Array, outcomes: Outcomes, threshold: float | Array = 1.0) -> dict[str, float | None]:
        """Where the rows' thresholds differ, the figure `threshold` is their median."""
        return evaluate(predicted, outcomes.labels, threshold) | {"threshold": float(np.median(threshold))}
