"""The one way in which anything computed from rows leaves a clinic under `epsilon`: charged, rounded and noised."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from aggregators.kernels.devices import Array
from clients.privacy.clipping import Clipped
from clients.privacy.gaussian import DiscreteGaussian
from clients.stage import NoExchangeError

#: A total is sent in whole numbers, and a patient's bound is so many of them.
UNITS = 2**20


class BudgetSpentError(NoExchangeError):
    """A release would overspend, so it was not made."""


def sensitivity(length: int) -> int:
    """How far one patient can move a rounded total: the bound, a unit in each number for rounding, and one to spare.

    >>> sensitivity(100) - UNITS
    11
    """
    return UNITS + math.ceil(math.sqrt(length)) + 1


def sigma_for(length: int, rho: Fraction, sharers: int) -> int:
    """The deviation of a clinic's noise, in units, if the noise of `sharers` clinics is unknown to whoever attacks."""
    variance = math.ceil(Fraction(sensitivity(length) ** 2) / (2 * rho * sharers))
    return math.isqrt(variance - 1) + 1


@dataclass(frozen=True)
class Entry:
    name: str
    share: Fraction
    bound: float


class Ledger:
    """One clinic's budget for one set of patients in one run. Make it inside the run, since the SDK copies apps.

    Args:
        rho: The whole budget, from `accountant.rho_for`.

    >>> ledger, count = Ledger(0.5), Clipped(np.array([1000.0]), bound=1)
    >>> bool(abs(decoded(ledger.release("n", count, Fraction(3, 4)), bound=1)[0] - 1000) < 10)
    True
    >>> ledger.release("n", count, Fraction(1, 2))
    Traceback (most recent call last):
    clients.privacy.noise.BudgetSpentError: n needs 50% of the privacy budget, and 25% is left for it; nothing was sent
    """

    def __init__(self, rho: float) -> None:
        self.rho, self.left = rho, Fraction(1)
        self.entries: list[Entry] = []
        self._noise: DiscreteGaussian | None = None

    def release(
        self, name: str, clipped: Clipped, share: Fraction, sharers: int = 1, keep: Fraction = Fraction(0)
    ) -> Array:
        """The total in whole numbers, with fresh noise. It is charged whether or not it then arrives.

        Args:
            name: What it is, for the report.
            clipped: The total, with its bound.
            share: Its share of the budget.
            sharers: In a secure sum, the roster less the colluders. Without one it is 1, and the noise is whole.
            keep: The share that must be left over for later releases.
        """
        if not 0 < share <= self.left - keep:
            raise BudgetSpentError(
                f"{name} needs {100 * float(share):.3g}% of the privacy budget, "
                f"and {100 * max(float(self.left - keep), 0):.3g}% is left for it; nothing was sent"
            )
        self.left -= share
        self.entries.append(Entry(name, share, clipped.bound))
        sigma = sigma_for(len(clipped.total), share * Fraction(self.rho), sharers)
        if self._noise is None or self._noise.sigma != sigma:
            self._noise = DiscreteGaussian(sigma)
        whole = np.rint(clipped.total * (UNITS / clipped.bound)).astype(np.int64)
        return np.asarray(whole + self._noise.draw(len(whole)))

    def statement(self) -> list[dict[str, Any]]:
        """For each kind of release: how often it was made, its share of the budget in all, and its bound."""
        lines = []
        for name in dict.fromkeys(entry.name for entry in self.entries):
            own = [entry for entry in self.entries if entry.name == name]
            share = float(sum(entry.share for entry in own))
            lines.append({"name": name, "exchanges": len(own), "share": share, "bound": own[0].bound})
        return lines


def decoded(whole: Array, bound: float) -> Array:
    """What a release, or a sum of releases, stands for."""
    return np.asarray(whole * (bound / UNITS))
