"""The discrete Gaussian, drawn exactly from the operating system's randomness.

The gaps between floating-point numbers can give away what noise was added to. So only whole numbers occur here: each
chance is a comparison of two, and a chance exp(-x) is made of those, as by Canonne, Kamath and Steinke (2020).
"""

from collections.abc import Callable
from os import urandom

import numpy as np

from aggregators.kernels.devices import Array

#: Below this, no product here can overflow 63 bits.
MAX_SIGMA = 2**48
#: A batch costs some hundred numpy calls whatever its size, so small requests share one.
_BATCH = 8192


def _below(bound: int, count: int) -> Array:
    """Uniform on 0 to bound - 1. The last, incomplete run of `bound` words would favour small results."""
    usable = 2**63 - 2**63 % bound
    words = (np.frombuffer(urandom(8 * count), np.uint64) >> np.uint64(1)).astype(np.int64)
    if (unusable := words > usable - 1).any():
        words[unusable] = _below(bound, int(unusable.sum()))
    return words % bound


def _exp_minus(count: int, chance: Callable[[Array, int], Array]) -> Array:
    """True with probability exp(-x), for x from 0 to 1. `chance(places, k)` is true with probability x / k.

    The first k chances all succeed with probability x^k / k!, so the first failure is at an odd k with
    probability 1 - x + x^2/2 - ... = exp(-x).
    """
    result, places, k = np.zeros(count, bool), np.arange(count), 1
    while places.size:
        result[places] = k % 2
        places, k = places[chance(places, k)], k + 1
    return result


def _exp_minus_ratio(numerators: Array, denominator: int) -> Array:
    return _exp_minus(len(numerators), lambda places, k: _below(denominator * k, len(places)) < numerators[places])


def _every_time(times: Array, numerators: Array, denominator: int) -> Array:
    """True with probability exp(-times * numerator / denominator)."""
    owners = np.repeat(np.arange(len(times)), times)
    passed = np.ones(len(times), bool)
    passed[owners[~_exp_minus_ratio(numerators[owners], denominator)]] = False
    return passed


def _geometric(count: int) -> Array:
    """k with probability in proportion to exp(-k/2): the lengths of the first runs of successes."""
    trials = np.zeros(0, bool)
    while (~trials).sum() < count:
        trials = np.append(trials, _exp_minus_ratio(np.ones(count, np.int64), 2))
    return np.diff(np.flatnonzero(~trials)[:count], prepend=-1) - 1


def _accepted(sigma: int, candidates: int) -> Array:
    """About half of the candidates survive.

    A size k sigma + r, with r below sigma, must have the weight exp(-k/2) exp(-k(k-1)/2) exp(-k r/sigma)
    exp(-(r/sigma)^2 / 2). The first factor proposes k, and each other one is a chance to be kept.
    """
    k = _geometric(candidates)
    k = k[_every_time(k * (k - 1) // 2, np.ones_like(k), 1)]
    r = _below(sigma, len(k))

    def half_square(places: Array, step: int) -> Array:
        return np.asarray(np.maximum(_below(sigma, len(places)), _below(2 * sigma * step, len(places))) < r[places])

    sizes = (k * sigma + r)[_every_time(k, r, sigma) & _exp_minus(len(k), half_square)]
    negative = _below(2, len(sizes)) == 1
    return np.asarray(np.where(negative, -sizes, sizes)[~negative | (sizes > 0)])  # or 0 would come twice as often


class DiscreteGaussian:
    """Whole numbers x, with probability in proportion to exp(-x^2 / (2 sigma^2)). It takes no seed.

    It holds numbers that are not yet handed out, so make it inside the run: a copy would repeat them.

    >>> DiscreteGaussian(1000).draw(3).dtype
    dtype('int64')
    """

    def __init__(self, sigma: int) -> None:
        if not 1 <= sigma < MAX_SIGMA:
            raise ValueError(f"sigma must be a whole number from 1 to {MAX_SIGMA - 1}")
        self.sigma, self._unused = sigma, np.zeros(0, np.int64)

    def draw(self, count: int) -> Array:
        parts = [self._unused]
        while sum(map(len, parts)) < count:
            parts.append(_accepted(self.sigma, _BATCH))
        drawn, self._unused = np.split(np.concatenate(parts), [count])
        return drawn
