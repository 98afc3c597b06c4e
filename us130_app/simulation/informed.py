"""Attacks that know the honest clinics' updates, and the wiretap that gives them that knowledge."""

import threading

import numpy as np
from scipy.spatial.distance import pdist

from aggregators.kernels.devices import Array


def inner_product(honest: Array) -> Array:
    """Xie et al. 2020: a short step backwards, which lies close enough to everyone for Krum to choose it.

    >>> inner_product(np.array([[10.0], [30.0]]))
    array([-2.])
    """
    forged: Array = -0.1 * honest.mean(axis=0)
    return forged


def min_max(honest: Array) -> Array:
    """Shejwalkar and Houmansadr 2021: the mean, moved against its own direction as far as it can hide.

    It hides while no honest update is farther from it than the two farthest honest ones are from each other.

    >>> min_max(np.array([[2.0], [4.0], [9.0]]))
    array([2.])
    """
    mean: Array = honest.mean(axis=0)
    if len(honest) < 2 or not mean.any():
        return mean
    direction, offsets = -mean / np.linalg.norm(mean), honest - mean
    # For each honest update, |gamma direction - offset| = diameter is a quadratic in gamma.
    along = offsets @ direction
    room = along**2 + pdist(honest, "sqeuclidean").max() - np.vecdot(offsets, offsets)
    forged: Array = mean + (along + np.sqrt(np.maximum(room, 0))).min() * direction
    return forged


def mimic(honest: Array) -> Array:
    """Karimireddy et al. 2022: copies of one honest update make that clinic look like the majority."""
    copied: Array = honest[-1]
    return copied


class Wiretap:
    """Where the honest clinics' threads leave their latest update for the attackers' threads."""

    def __init__(self, honest: list[str]) -> None:
        self._changed = threading.Condition()
        self._rounds = dict.fromkeys(honest, 0)
        self._latest: dict[str, Array] = {}

    def post(self, clinic: str, update: Array) -> None:
        with self._changed:
            self._rounds[clinic] += 1
            self._latest[clinic] = update
            self._changed.notify_all()

    def leave(self, clinic: str) -> None:
        """A clinic that has dropped out must not be waited for."""
        with self._changed:
            del self._rounds[clinic]
            self._changed.notify_all()

    def updates(self, number: int) -> list[Array]:
        """Every honest update of round `number`, once all are there."""
        with self._changed:
            self._changed.wait_for(lambda: all(posted >= number for posted in self._rounds.values()))
            return [self._latest[clinic] for clinic in self._rounds]
