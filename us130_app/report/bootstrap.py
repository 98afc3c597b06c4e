"""The paired bootstrap over patients, from which the report's intervals come."""

import numpy as np

from aggregators.kernels.devices import Array
from us130_app.report.findings import Interval

#: The normal quantile of a 95% interval.
Z = 1.96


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
    resamples = samples[1:][np.isfinite(samples[1:])]
    if not np.isfinite(samples[0]) or not len(resamples):
        return None
    low, high = np.percentile(resamples, [2.5, 97.5])
    return {"value": float(samples[0]), "low": float(low), "high": float(high)}


def normal_interval(value: float, standard_error: float) -> Interval:
    return {"value": float(value), "low": float(value - Z * standard_error), "high": float(value + Z * standard_error)}
