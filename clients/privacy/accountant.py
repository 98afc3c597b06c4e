"""Between (epsilon, delta) and rho, the budget of zero-concentrated differential privacy, which adds up."""

import math
from fractions import Fraction
from functools import lru_cache

#: How a run divides the budget of its training patients.
SET_UP_SHARE, TRAINING_SHARE, CALIBRATION_SHARE = Fraction(2, 100), Fraction(90, 100), Fraction(8, 100)


def epsilon_for(rho: float, delta: float) -> float:
    """The least, over the orders a > 1, of a rho + ln(1 - 1/a) - ln(a delta) / (a - 1).

    Every order gives a valid epsilon, so a search that misses the best one errs on the safe side.

    >>> round(epsilon_for(0.024356, 1e-6), 4)
    1.0
    """
    from scipy.optimize import minimize_scalar  # slow to import, and rarely needed

    def at(log_excess: float) -> float:
        excess = math.exp(log_excess)
        order = 1 + excess
        return order * rho + math.log(excess / order) - math.log(order * delta) / excess

    return max(float(minimize_scalar(at, bounds=(-15, 20), method="bounded", options={"xatol": 1e-9}).fun), 0.0)


@lru_cache(64)
def rho_for(epsilon: float, delta: float) -> float:
    """The largest rho that keeps within epsilon and delta, less a hair for the search's own error.

    >>> round(rho_for(1, 1e-6), 6)
    0.024356
    """
    from scipy.optimize import brentq

    log_rho = brentq(lambda log_rho: epsilon_for(math.exp(log_rho), delta) - epsilon, -40, 15, xtol=1e-12)
    return math.exp(log_rho) * (1 - 1e-9)
