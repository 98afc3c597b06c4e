"""One model's curves on the test rows: ROC, calibration with its slope, and net benefit."""

import numpy as np
from scipy.special import expit

from aggregators.kernels.devices import Array
from clients.targets.binary import log_odds
from us130_app.evidence.bootstrap import normal_interval
from us130_app.evidence.findings import Interval

FALSE_POSITIVE_RATES = np.arange(51) / 50
_NEWTON_STEPS = 30


def roc(probabilities: Array, labels: Array) -> Array:
    """The recall at each of `FALSE_POSITIVE_RATES`. Rows of equal risk are flagged together."""
    ranks = np.unique(-probabilities, return_inverse=True)[1]
    false_alarms, caught = (np.r_[0, np.bincount(ranks, labels == outcome).cumsum()] for outcome in (0, 1))
    recalls: Array = np.interp(
        FALSE_POSITIVE_RATES, false_alarms / max(false_alarms[-1], 1), caught / max(caught[-1], 1)
    )
    return recalls


def calibration(probabilities: Array, labels: Array) -> Array:
    """Predicted and observed in up to ten bands of equal size, none under 100 rows."""
    bands = np.array_split(probabilities.argsort(kind="stable"), np.clip(len(labels) // 100, 1, 10))
    return np.array([(probabilities[rows].mean(), labels[rows].mean()) for rows in bands])


def calibration_slope(probabilities: Array, labels: Array, patients: Array) -> Interval | None:
    """The slope of a logistic regression of the outcome on the log-odds, with errors clustered by patient.

    It is 1 for a calibrated model, and less if the risks are too extreme. There is none if all risks are equal, or if
    they separate the outcomes.
    """
    scores = log_odds(probabilities)
    events, others = scores[labels == 1], scores[labels == 0]
    if events.min() >= others.max() or events.max() <= others.min():
        return None
    design = np.column_stack([np.ones(len(scores)), (scores - scores.mean()) / scores.std()])
    coefficients = np.zeros(2)
    for _ in range(_NEWTON_STEPS):
        fitted = expit(design @ coefficients)
        inverse = np.linalg.pinv((design.T * fitted * (1 - fitted)) @ design)
        step = inverse @ design.T @ (labels - fitted)
        coefficients += step
        if np.abs(step).max() < 1e-8:
            influence = design @ inverse[1] * (labels - fitted)
            error = np.linalg.norm(np.bincount(np.unique(patients, return_inverse=True)[1], influence))
            return normal_interval(coefficients[1] / scores.std(), error / scores.std())
    return None


def decision_thresholds(labels: Array) -> Array:
    """Nobody would wait for a risk of 80% before acting on a rare outcome."""
    return np.arange(2, 41 if labels.mean() < 0.2 else 91) / 100


def net_benefit(probabilities: Array, labels: Array) -> Array:
    """True positives less false ones, priced at the threshold's odds, for each row."""
    gains = (np.where(labels, 1, -t / (1 - t))[probabilities >= t].sum() for t in decision_thresholds(labels))
    return np.array([gain / len(labels) for gain in gains])
