"""Features that tell the outcome too well to have been known before it.

The tests are strict on purpose. A strong predictor, such as lactate for death, leaves many rows in doubt, and passes.
"""

from math import lgamma, log

import numpy as np
import pandas as pd

from aggregators.kernels.devices import Array
from clients.tasks.cohort import Cohort
from clients.tasks.features import Category

#: A small table shows perfect patterns by chance. One counts only if chance would give it less often than this.
_CHANCE = 1e-5
#: A rule nearly settles the outcome if it makes this share of the errors of always guessing the commoner outcome.
_FEW_ERRORS = 0.1
#: Real tables have slips. A group of rows counts as having one outcome if so many have it for each that does not,
#: and if the rows with that outcome are so many times likelier to be in the group.
_MIN_ODDS, _MIN_LIKELIHOOD_RATIO = 12, 40
#: One value settles the outcome only if it has so many rows, and this share of all rows with that outcome.
_MIN_ROWS, _MIN_SHARE = 20, 1 / 3


def _log_choose(n: int, k: int) -> float:
    return lgamma(n + 1) - lgamma(k + 1) - lgamma(n - k + 1)


def _is_beyond_chance(group: Array, total: Array, log_tries: float = 0) -> bool:
    """Whether rows drawn at random would hardly ever have this group's counts of no and yes, even in so many tries."""
    ways = sum(_log_choose(whole, part) for whole, part in zip(total, group, strict=True))
    return ways - _log_choose(total.sum(), group.sum()) + log_tries < log(_CHANCE)


def _nearly_settles(counts: Array, ordered: bool) -> bool:
    """Whether a cut through the numbers, or a choice of levels, parts the outcomes. `counts` has a line a value."""
    if len(counts) < 2:
        return False
    total = counts.sum(axis=0)
    if ordered:
        below = counts.cumsum(axis=0)
        candidates, log_tries = np.concatenate([below, total - below]), log(2 * len(counts))
        called_yes = candidates[(candidates[:, 1] - candidates[:, 0]).argmax()]
    else:
        called_yes, log_tries = counts[counts[:, 1] > counts[:, 0]].sum(axis=0), (len(counts) - 1) * log(2)
    errors = called_yes[0] + total[1] - called_yes[1]
    # Two slips are allowed even in a small table, unless they are a large part of the rarer outcome.
    allowed = max(_FEW_ERRORS * total.min(), min(2, total.min() / 4))
    return bool(errors <= allowed) and _is_beyond_chance(called_yes, total, log_tries)


def _is_one_sided(group: Array, total: Array, outcome: int) -> bool:
    """Whether the group has only this outcome, and not merely because the other is rare."""
    own, other = group[outcome], group[1 - outcome]
    odds = max(_MIN_ODDS, _MIN_LIKELIHOOD_RATIO * total[outcome] / total[1 - outcome])
    return bool(own >= odds * other) and _is_beyond_chance(group, total)


def how_it_tells(values: Array, labels: Array, ordered: bool, sides: tuple[str, str] = ("no", "yes")) -> str | None:
    """How a column gives the outcome away, as the rest of a sentence that starts with its name. None if it does not.

    Args:
        values: Each row's number, or the index of its level; NaN where nothing is recorded.
        labels: Each row's outcome: 1, 0, or -1 if it is unknown.
        ordered: Whether the values are numbers.
        sides: What the labels 0 and 1 stand for.

    >>> died = np.arange(100) % 2
    >>> how_it_tells(np.where(died, 12.0, np.nan), died, ordered=True)
    'is filled only, or almost only, where the outcome is yes'
    """
    values, labels = values[labels >= 0], labels[labels >= 0]
    codes, distinct = pd.factorize(values, sort=True)
    # One line of (no, yes) for the empty cells, which have the code -1, and then one for each value.
    counts = np.bincount(2 * (codes + 1) + labels, minlength=2 * len(distinct) + 2).reshape(-1, 2)
    total, filled = counts.sum(axis=0), counts[1:].sum(axis=0)
    if not total.all():
        return None
    mostly = int((filled / total).argmax())
    if _is_one_sided(filled, total, mostly):
        return f"is filled only, or almost only, where the outcome is {sides[mostly]}"
    if _nearly_settles(np.stack([counts[0], filled]), ordered=False):
        return "nearly settles the outcome by being filled or empty"
    if _nearly_settles(counts[1:], ordered):
        return "alone settles the outcome, or nearly so"
    # Many honest values rule the rarer outcome out, as youth does death. Hardly any makes it certain.
    rarer = int(total[1] <= total[0])
    for group in counts[counts[:, rarer] >= max(_MIN_ROWS, _MIN_SHARE * total[rarer])]:
        if _is_one_sided(group, total, rarer):
            return f"has a value with which the outcome is always, or almost always, {sides[rarer]}"
    return None


def giveaways(cohort: Cohort) -> list[str]:
    """A sentence for each feature that alone nearly settles the outcome, or is filled for one outcome only."""
    sentences, target = [], cohort.task.target
    labels = target.is_high(cohort.outcomes).astype(int)
    for feature, values in zip(cohort.task.features, cohort.values.T, strict=True):
        recorded = np.where(values == feature.not_recorded, np.nan, values)
        ordered = not isinstance(feature, Category) or feature.ordered
        if how := how_it_tells(recorded, labels, ordered, target.terms.sides):
            sentences.append(f"{feature.title} {how}. If it is known only afterwards, leave it out of the task.")
    return sentences
