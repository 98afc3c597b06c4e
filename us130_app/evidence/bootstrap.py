"""The paired bootstrap over patients, from which the report's intervals come."""

import numpy as np
from scipy.special import stdtrit

from aggregators.kernels.devices import Array
from us130_app.evidence.findings import Interval

#: The normal quantile of a 95% interval.
Z = 1.96
#: Two equal models can differ by so much in a figure, through the order of their sums alone.
_ROUNDING = 1e-12


def patient_draws(patients: Array, count: int) -> Array:
    """How often each row counts. Line 0 is the set as it is. The others resample patients, who bring all their rows."""
    distinct, patient = np.unique(patients, return_inverse=True)
    random, draws = np.random.default_rng(0), np.ones((count + 1, len(patients)), np.uint8)
    for draw in draws[1:]:
        draw[:] = np.bincount(random.integers(len(distinct), size=len(distinct)), minlength=len(distinct))[patient]
    # Callers pick out test rows, each with all its draws. So those are laid side by side in memory.
    return np.asfortranarray(draws)


def interval(samples: Array) -> Interval | None:
    """From one figure's value under each line of `patient_draws`."""
    samples = np.where(np.abs(samples) < _ROUNDING, 0.0, samples)
    resamples = samples[1:][np.isfinite(samples[1:])]
    if not np.isfinite(samples[0]) or not len(resamples):
        return None
    low, high = np.percentile(resamples, [2.5, 97.5])
    return {"value": float(samples[0]), "low": float(low), "high": float(high)}


def interval_over_seeds(samples: Array) -> Interval | None:
    """Of a figure's mean over seeds. `samples` has a line for each seed, with what `interval` takes.

    Other test patients would move the mean, and so would other seeds. Each cause has a margin of its own: the
    bootstrap's, and Student's t over the seeds. The two are added in squares, as independent errors are.

    >>> round(interval_over_seeds(np.array([[0.01, 0.01], [0.02, 0.02], [0.03, 0.03]]))["low"], 4)
    -0.0048
    """
    by_patients, seeds = interval(samples.mean(axis=0)), len(samples)
    if by_patients is None or seeds == 1:
        return by_patients
    value, by_seeds = by_patients["value"], stdtrit(seeds - 1, 0.975) * samples[:, 0].std(ddof=1) / np.sqrt(seeds)
    below, above = np.hypot([value - by_patients["low"], by_patients["high"] - value], by_seeds).tolist()
    return {"value": value, "low": value - below, "high": value + above}


def normal_interval(value: float, standard_error: float) -> Interval:
    return {"value": float(value), "low": float(value - Z * standard_error), "high": float(value + Z * standard_error)}
