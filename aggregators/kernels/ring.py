"""Numbers as whole words modulo 2**64, in which masks cancel exactly.

Nothing is ever clipped: a number that could overflow the clients' total is an error.
"""

from functools import lru_cache
from typing import Literal

import numpy as np

from aggregators.kernels.devices import Array

#: Whole numbers go as they are, "single" ones in one word of fixed point, and "double" ones in two.
Precision = Literal["whole", "single", "double"]
#: Every honest total is below this. A total that holds a stray mask is not, in half of its words.
BOUND = 2**62
_SCALES = {"whole": 1, "single": 2**32, "double": 2**20}


def width(precision: Precision) -> int:
    """Words for each number."""
    return 2 if precision == "double" else 1


def largest(precision: Precision, clients: int) -> float:
    """Each of so many clients' numbers must be smaller than this."""
    return BOUND / clients / _SCALES[precision]


def _remainder_scale(clients: int) -> float:
    """A remainder is at most 1/2, so this is the finest scale at which the clients' total stays under the bound."""
    return 2.0 ** (62 - clients.bit_length())


def to_words(values: Array, precision: Precision, clients: int) -> Array:
    """Flat words. Raises `OverflowError` if the total of so many clients' values might not fit.

    >>> to_words(np.array([-1, 2]), "whole", 3).view(np.int64).tolist()
    [-1, 2]
    """
    flat, limit = values.reshape(-1), largest(precision, clients)
    if flat.size and not -limit < flat.min() <= flat.max() < limit:
        raise OverflowError
    if precision == "whole":
        return flat.astype(np.int64).view(np.uint64)
    scaled = flat.astype(np.float64) * _SCALES[precision]
    rounded = np.rint(scaled)
    if precision == "double":
        rounded = np.concatenate([rounded, np.rint((scaled - rounded) * _remainder_scale(clients))])
    return rounded.astype(np.int64).view(np.uint64)


def from_words(words: Array, precision: Precision, clients: int) -> Array:
    """The flat numbers that a total of so many clients' words stands for.

    >>> one, other = (to_words(np.array([value]), "double", 2) for value in (0.25, -1e-12))
    >>> from_words(one + other, "double", 2).tolist()
    [0.249999999999]
    """
    signed = words.view(np.int64)
    if precision == "whole":
        return signed.copy()
    if precision == "double":
        rounded, remainders = signed.reshape(2, -1)
        return np.asarray((rounded + remainders / _remainder_scale(clients)) / _SCALES[precision])
    return signed / _SCALES[precision]


@lru_cache(16)
def _multipliers(count: int) -> Array:
    """Public and the same everywhere: SplitMix64 of each place, made odd so that no change of one word is lost."""
    mixed = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(mixed ^ (mixed >> np.uint64(31)) | np.uint64(1))


def with_check_word(words: Array) -> Array:
    """The words, and after them sum r_j q_j. It is linear, so the check words add up to the total's."""
    return np.append(words, _multipliers(len(words)) @ words)


def is_intact(total: Array) -> bool:
    """Whether a total fits its check word and the bound. That finds accidents; a liar can compute the word too."""
    words = total[:-1]
    signed = words.view(np.int64)
    in_range = signed.min(initial=0) > -BOUND and signed.max(initial=0) < BOUND
    return bool(in_range and _multipliers(len(words)) @ words == total[-1])
