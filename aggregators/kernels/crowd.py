"""CROWD: weights inverse to each client's error energy, read from its residuals over the rounds.

A reconstruction of Kuruzov et al. 2026; docs/reweighting.md says which parts are ours.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from aggregators.kernels.columns import Columns
from aggregators.kernels.devices import Array, Device, to_host
from aggregators.kernels.mean import shares

MIN_ROUNDS = 3
MIN_CLIENTS = 3
_FLOOR = 0.3


@dataclass(frozen=True)
class Track:
    """One client's residuals so far: their sum S, the sum Q of their squared norms, and their count k."""

    #: On the host, where a GPU that fails cannot lose it. None before the first round.
    total: Any = None
    squares: float = 0.0
    rounds: int = 0
    size: float = 1.0

    def __deepcopy__(self, memo: dict[int, Any]) -> "Track":
        """A track is replaced and never changed, so a copy of the state need not copy its model-sized array."""
        return self

    def realigned(self, sources: Array, count: int) -> "Track":
        """The track with its first `count` columns replaced by those at `sources`, where -1 is a new column of 0."""
        if self.total is None:
            return self
        total = self.total
        return replace(self, total=np.concatenate([np.append(total[:count], 0)[sources], total[count:]]))


@dataclass(frozen=True)
class Estimate:
    #: The squared length of each client's mean residual, less what noise alone would give.
    residual_energy: Array
    #: The same for the client's own bias, without the others' share in it. It may be negative.
    energy: Array
    #: The weights are in proportion to these.
    scores: Array
    #: How much the clients err together. The weights assume that they err independently, which gives a small value.
    kappa: float


def extend(tracks: list[Track], columns: Columns, sizes: Array, enrolled: int) -> list[Track]:
    """The tracks with this round's residuals, r = (g - mean g) * m/(m-1) * (n-1)/n, added.

    Only m of the n `enrolled` clients may be present. Each is part of the mean that is taken from its update g,
    and the more so the fewer they are. The factor makes up for that, so that all rounds can be compared.
    """
    device, count = columns.device, columns.clients
    scale = count / (count - 1) * (enrolled - 1) / enrolled
    totals = [np.empty(columns.width) for _ in tracks]
    squares = device.put(np.array([track.squares for track in tracks]))
    for span, block in columns.blocks("float64"):
        # The mean of equal numbers may be off by rounding. With one client taken off first, they give exactly 0.
        residuals = block - block[0]
        residuals -= residuals.mean(0)
        residuals *= scale
        squares += device.xp.linalg.vecdot(residuals, residuals)
        for total, track, residual in zip(totals, tracks, to_host(residuals), strict=True):
            total[span] = residual if track.total is None else residual + track.total[span]
    return [
        Track(total, float(square), track.rounds + 1, float(size))
        for total, square, track, size in zip(totals, to_host(squares), tracks, sizes, strict=True)
    ]


def _gram_of_means(tracks: list[Track], device: Device) -> Array:
    gram = device.put(np.zeros((len(tracks), len(tracks))))
    step = max(device.block_bytes() // (8 * len(tracks)), 1024)
    for start in range(0, len(tracks[0].total), step):
        block = device.put(np.stack([track.total[start : start + step] for track in tracks]))
        gram += block @ block.T
    rounds = np.array([track.rounds for track in tracks], dtype=float)
    means: Array = to_host(gram) / np.outer(rounds, rounds)
    return means


def invert(observed: Array) -> Array:
    """Each client's own error energy, from that of the residuals.

    A residual is an update less the mean of all, so it holds a share of everyone's error. This takes that out.

    >>> invert(np.array([4.0, 1.0, 1.0])).tolist()
    [9.0, 0.0, 0.0]
    """
    count = len(observed)
    own: Array = count / (count - 2) * (observed - observed.sum() / (count * (count - 1)))
    return own


def estimate(tracks: list[Track], horizon: int, device: Device) -> Estimate | None:
    """What the tracks say of each client's error, or None if the clients have never differed.

    It needs `MIN_CLIENTS` tracks of `MIN_ROUNDS` rounds each. Noise averages out over the rounds and bias does
    not, so noise counts for 1/`horizon` of its energy.
    """
    gram = _gram_of_means(tracks, device)
    rounds, squares, sizes = np.array([(t.rounds, t.squares, t.size) for t in tracks]).T
    mean_squares = np.diag(gram)
    if mean_squares.mean() < 1e-200:
        return None
    noise = np.maximum(squares - rounds * mean_squares, 0) / (rounds - 1)
    residual_energy = mean_squares - noise / rounds
    energy = invert(residual_energy)
    # An estimated energy can be 0 or less by chance, which would give that client all the weight. Hence a floor.
    floor = _FLOOR * mean_squares.mean() / len(tracks) * sizes.mean() / sizes
    scores = 1 / (np.maximum(energy, floor) + np.maximum(invert(noise), 0) / horizon)

    # Independent errors would make `coherence` about 0, so its largest eigenvalue shows an error that clients share.
    error = np.maximum(invert(mean_squares), floor)
    trust = shares(1 / error)
    standardize = (np.eye(len(tracks)) - trust) / np.sqrt(error)[:, None]
    coherence = standardize @ gram @ standardize.T - np.eye(len(tracks)) + np.outer(trust**0.5, trust**0.5)
    return Estimate(residual_energy, energy, scores, float(np.abs(np.linalg.eigvalsh(coherence)).max()))
