"""Finding the clinics whose score histograms would bend a calibration, without taking unlike clinics for liars."""

import numpy as np
from scipy.special import expit

from aggregators.kernels import scores
from aggregators.kernels.devices import Array

#: Clinics are compared in four respects: their pull on the intercept, their pull on the slope, the scores of their
#: positive rows, and those of their negative rows. In each, a clinic counts in full within this many median
#: deviations. Honest clinics differ widely in their event rates and patients, but less in the slope.
_DEVIATIONS = np.array([4.0, 3.0, 4.0, 4.0])
#: Alike clinics still differ by chance, so the tolerance is never less than this many standard errors.
_STANDARD_ERRORS = 3.0


def credibility(distributions: Array, rows: float) -> Array:
    """For each clinic, a factor on its weight: 1 if it is like the others, falling to 0 at twice the tolerance.

    `distributions` has shape (clinics, 2, bins): the shares of a clinic's rows that are positive and
    negative in each bin. `rows` is the size of a typical clinic, which sets the sampling noise.

    Platt's loss is convex, so a clinic moves the fit by no more than its gradient allows; and it moves the
    threshold only through its two cumulative distributions. All four are compared with the clinics'
    medians, which a minority cannot carry off.
    """
    cumulative = distributions.cumsum(axis=2)
    typical = np.median(cumulative, axis=0)
    reference = np.diff(typical, prepend=0)
    gradients = _gradients(distributions, reference, rows)
    deviations = np.column_stack(
        [np.abs(gradients - np.median(gradients, axis=0)), np.abs(cumulative - typical).max(axis=2)]
    )
    event_rate = max(reference[0].sum(), 1 / rows)
    standard_errors = np.sqrt(np.array([event_rate, event_rate, event_rate, 0.25]) / rows)
    tolerance = np.maximum(_DEVIATIONS * np.median(deviations, axis=0), _STANDARD_ERRORS * standard_errors)
    distances = (deviations / tolerance).max(axis=1)
    # With four respects, most clinics might stand out in one of them. But liars are a minority, so the
    # tolerance is widened until at least half of the clinics count in full.
    factors: Array = np.clip(2 - distances / max(np.median(distances), 1), 0, 1)
    return factors


def _gradients(distributions: Array, reference: Array, rows: float) -> Array:
    """Each clinic's mean gradient by the intercept and by the slope, at the fit to the `reference` histograms."""
    slope, intercept = scores.platt(reference[0] * rows, reference[1] * rows, max_slope=100)
    risks = expit(slope * scores.CENTRES + intercept)
    # A clinic with another event rate would pull on the slope too, unless the scores are centred.
    # The centre that parts the two pulls is the mean score, weighted by the Fisher information.
    information = reference.sum(axis=0) * risks * (1 - risks) + 1e-300
    centred = scores.CENTRES - np.average(scores.CENTRES, weights=information)
    standardized = centred / max(np.sqrt(np.average(centred**2, weights=information)), 1e-3)
    residuals = distributions[:, 0] - distributions.sum(axis=1) * risks
    return np.column_stack([residuals.sum(axis=1), residuals @ standardized])
