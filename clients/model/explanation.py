"""Why a row has its score: each feature's Shapley value, measured from one reference patient.

Start from the reference patient, and give it the row's values one feature at a time. Each step moves the score, and
the steps add up to the row's own. A feature's effect is its step, averaged over orders of the features.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from aggregators.kernels.devices import Array
from clients.learners.base import Predictor
from clients.learners.trial import trial_rows
from clients.tasks.cohort import Cohort
from clients.tasks.features import MISSING, Category, Feature, Rate
from clients.tasks.rate import LearnedRate
from clients.tasks.task import Task

#: Each order is used with its reverse, which makes the mean exact where features act alone or in pairs.
_PAIRS_OF_ORDERS = 4
_VALUES_AT_ONCE = 2_000_000
#: Scores beyond this all mean certainty, and infinite ones cannot be subtracted.
_SURE = 1000.0
#: How many features are named in words on each side, and the smallest effect that is worth naming.
_NAMED, _NOTABLE = 3, 0.005


def reference_values(task: Task) -> Array:
    """Each number at its centre and each category at its reference level, so that the design row is all zeros."""
    values = [one.reference if isinstance(one, Category) else one.centre for one in task.features]
    return np.array(values, np.float32)


def reference_patient(task: Task) -> Cohort:
    return trial_rows(task).take(slice(1)).with_values(reference_values(task)[None])


def in_words(feature: Feature, value: float) -> str:
    """A feature with one of its values, as in `sex = male`."""
    if isinstance(feature, Category):
        return f"{feature.title} = {feature.levels[int(value)]}"
    if isinstance(feature, Rate | LearnedRate):
        odds = f"{np.exp(value):.2f} times the overall odds" if value else "the overall rate"
        return f"{feature.title} = {odds}"
    return f"{feature.title} = {MISSING if np.isnan(value) else format(value, 'g')}"


def _blocks(count: int, values_each: int) -> Iterator[slice]:
    size = max(_VALUES_AT_ONCE // values_each, 1)
    return (slice(start, start + size) for start in range(0, count, size))


def _scores(predictor: Predictor, rows: Cohort) -> Array:
    bound = max(_SURE, rows.task.target.max_shift)
    scores: Array = predictor.scores(rows).clip(-bound, bound)
    return scores


def _orders(features: int) -> Array:
    """The same for every row, so that a patient's explanation does not depend on who else is in the file."""
    random = np.random.default_rng(0)
    drawn = np.array([random.permutation(features) for _ in range(_PAIRS_OF_ORDERS)])
    return np.concatenate([drawn, drawn[:, ::-1]])


def _mean_steps(predictor: Predictor, rows: Cohort, start: Array, orders: Array) -> Array:
    """A step that changes no value cannot move the score, so only the others are scored."""
    reference, turns = reference_values(rows.task), orders.argsort(axis=1)
    row, order, turn = np.nonzero((rows.values != reference)[:, orders])
    after = np.empty(len(row))
    for block in _blocks(len(row), len(reference)):
        own = rows.take(row[block])
        is_given = turns[order[block]] <= turn[block, None]
        after[block] = _scores(predictor, own.with_values(np.where(is_given, own.values, reference)))
    is_first = np.diff(row * len(orders) + order, prepend=-1) > 0
    effects = np.zeros(rows.values.shape)
    np.add.at(effects, (row, orders[order, turn]), after - np.where(is_first, start[row], np.roll(after, 1)))
    return effects / len(orders)


def _linear_terms(weights: Array, rows: Cohort) -> Array:
    """Every order gives a linear model the same steps: each feature's columns times their weights."""
    starts = np.cumsum([0] + [len(feature.names) for feature in rows.task.features[:-1]])
    terms: Array = np.add.reduceat(rows.design() * weights, starts, axis=1)
    return terms


def shapley_values(predictor: Predictor, rows: Cohort) -> tuple[Array, Array]:
    """For each row, the reference patient's score, and one effect a feature. Together they give the row's score."""
    reference = reference_values(rows.task)
    start = _scores(predictor, rows.with_values(np.tile(reference, (len(rows), 1))))
    effects, orders = np.zeros(rows.values.shape), _orders(len(reference))
    if (weights := predictor.column_weights()) is not None:
        for block in _blocks(len(rows), len(weights)):
            effects[block] = _linear_terms(weights, rows.take(block))
    else:
        for block in _blocks(len(rows), orders.size):
            effects[block] = _mean_steps(predictor, rows.take(block), start[block], orders)
    return start, effects


def _largest(rows: Cohort, effects: Array, sign: int) -> list[str]:
    features, target, texts = rows.task.features, rows.task.target, []
    factor, style = target.reported_scale[1], target.terms.scale.style
    for values, own, places in zip(rows.values, effects, (-sign * effects).argsort(kind="stable"), strict=True):
        named = [place for place in places[:_NAMED] if sign * own[place] >= _NOTABLE]
        texts.append("; ".join(f"{in_words(features[at], values[at])} ({factor * own[at]:+{style}})" for at in named))
    return texts


def explanation(predictor: Predictor, rows: Cohort, slope: float, intercept: float) -> pd.DataFrame:
    """The columns that `Model.explain` adds, after calibration and on the target's scale, such as log-odds."""
    terms, (offset, factor) = rows.task.target.terms, rows.task.target.reported_scale
    start, effects = shapley_values(predictor, rows)
    effects = slope * effects + 0.0  # adding 0.0 turns -0.0 into 0.0
    return pd.DataFrame(
        {
            f"raises_{terms.prediction}": _largest(rows, effects, 1),
            f"lowers_{terms.prediction}": _largest(rows, effects, -1),
            terms.scale.name: offset + factor * (slope * _scores(predictor, rows) + intercept),
            f"reference_{terms.scale.name}": offset + factor * (slope * start + intercept),
            **{
                f"effect: {one.title}": factor * column
                for one, column in zip(rows.task.features, effects.T, strict=True)
            },
        }
    )
