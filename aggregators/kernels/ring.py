"""Numbers as whole words modulo 2**64, in which masks cancel exactly.

Nothing is ever clipped: a number that could overflow the clients' total is an error.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Literal

import numpy as np

from aggregators.kernels.devices import Array

#: Whole numbers go as they are, "single" ones in one word of fixed point, and "double" ones in two.
Precision = Literal["whole", "single", "double"]
#: Every honest total is below this. A total that holds a stray mask is not, in half of its words.
BOUND = 2**62
#: Words that are treated at once. Three words are 32 characters of base64, so this is a multiple of three.
BLOCK = 3 << 14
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


def blocks(count: int) -> Iterator[slice]:
    """A model's words may take gigabytes, and fresh memory is slow. The temporary arrays of a block stay in cache."""
    return (slice(start, min(start + BLOCK, count)) for start in range(0, count, BLOCK))


def to_words(values: Array, precision: Precision, clients: int, factor: int = 1, out: Array | None = None) -> Array:
    """Flat words, of floats times `factor`. Raises `OverflowError` if the total of so many clients' might not fit.

    >>> to_words(np.array([-1, 2]), "whole", 3).view(np.int64).tolist()
    [-1, 2]
    """
    flat, limit = values.reshape(-1), largest(precision, clients)
    words = np.empty(flat.size * width(precision), np.uint64) if out is None else out
    signed = words.view(np.int64).reshape(width(precision), flat.size)
    for block in blocks(flat.size):
        some = flat[block]
        if not -limit < factor * some.min().item() <= factor * some.max().item() < limit:
            raise OverflowError
        if precision == "whole":
            signed[0, block] = some
            continue
        scaled = np.multiply(some, float(factor * _SCALES[precision]), dtype=np.float64)
        signed[0, block] = rounded = np.rint(scaled)
        if precision == "double":
            signed[1, block] = np.rint((scaled - rounded) * _remainder_scale(clients))
    return words


def from_words(words: Array, precision: Precision, clients: int) -> Array:
    """The flat numbers that a total of so many clients' words stands for. They may take the words' memory.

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
    return np.asarray(np.divide(signed, _SCALES[precision], out=words.view(np.float64)))


@lru_cache(16)
def _multipliers(start: int, stop: int) -> Array:
    """Public and the same everywhere: SplitMix64 of each place, made odd so that no change of one word is lost."""
    mixed = np.arange(start + 1, stop + 1, dtype=np.uint64)
    mixed *= np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(multiplier)
    mixed ^= mixed >> np.uint64(31)
    mixed |= np.uint64(1)
    return mixed


def check_word(words: Array) -> int:
    """sum r_j q_j. It is linear, so the check words add up to the total's."""
    return sum(int(_multipliers(block.start, block.stop) @ words[block]) for block in blocks(len(words))) % 2**64


def is_intact(total: Array) -> bool:
    """Whether a total fits its check word and the bound. That finds accidents; a liar can compute the word too."""
    words = total[:-1]
    signed = words.view(np.int64)
    in_range = signed.min(initial=0) > -BOUND and signed.max(initial=0) < BOUND
    return bool(in_range and check_word(words) == int(total[-1]))
