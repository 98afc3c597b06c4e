"""What each clinic's sums say of the others, in the one form that screening needs for every model.

A clinic has a gradient g, with the sign of y - p, and a Hessian H. A fit is the step that some of the clinics would
take together. By g and H, a clinic can tell how any step would change the loss on its own rows.
"""

from abc import ABC, abstractmethod

import numpy as np
from scipy.linalg.lapack import dposv

from aggregators.kernels.boosting import GRADIENT, HESSIAN, SCALE
from aggregators.kernels.devices import Array

_TINY = 1e-300
_DEVIATION_PER_MAD = 1.48


def _share(part: Array, whole: Array) -> Array:
    shares: Array = part / np.maximum(whole, _TINY)
    return shares


class Testimony(ABC):
    """One round's sums. Each array has a line for each clinic, and `members` and `judges` are line numbers."""

    #: The rows that each clinic claims.
    sizes: Array
    gradients: Array
    #: The sum of p(1 - p) over a clinic's rows.
    information: Array
    #: How hard each clinic holds each number of a fit: the diagonal of its Hessian.
    diagonals: Array
    #: How many times the arrays count each row.
    repeats = 1
    #: The standard error of a harm is widened by this factor.
    caution = 1.0
    #: Each clinic's share of rows with the outcome, where that is known.
    event_rates: Array | None = None

    @abstractmethod
    def fits(self, members: Array, judges: Array) -> Array:
        """For each judge, the step that the members would take without it."""

    @abstractmethod
    def curved(self, judges: Array, steps: Array) -> Array:
        """For each judge and its step s: H s."""

    def centred(self, judges: Array, steps: Array) -> Array:
        """Each step without the part that only shifts the judge's intercept, since event rates honestly differ."""
        return steps

    def weights(self, members: Array) -> Array:
        """How much each member counts in a fit."""
        own = self.diagonals[members]
        weights: Array = _share(own, own.sum(axis=0) + 1).sum(axis=1)
        return weights

    def influence(self, members: Array, fits: Array) -> Array:
        """Roughly, how far the step moves when each member is left out. `fits` are those steps."""
        moved: Array = (fits - np.nanmean(fits, axis=0)) ** 2 @ self.diagonals[members].sum(axis=0)
        return moved

    def fits_its_size(self, clinic: int) -> bool:
        """Whether its sums are no larger than its rows could make them."""
        return True

    def is_outsize(self, clinic: int) -> bool:
        """Whether it claims so much weight, on its word alone, that it must do the others no harm at all."""
        return False

    def mislabelling(self, members: Array, fits: Array, errors: float) -> Array:
        """For each member, a line of the members' votes on its labels. A vote above 1 is against it.

        A member's slope says how far its outcomes follow the others' fit: about 1 if they do, 0 if they are
        shuffled, and -1 if they are flipped. A judge objects to one that lies `errors` standard errors under half
        of its own.
        """
        steps = self.centred(members, fits)
        spread = np.vecdot(steps, self.curved(members, steps)) / self.repeats
        slopes = _share(np.vecdot(self.gradients[members], steps) / self.repeats, spread)
        expected = slopes
        if self.event_rates is not None:
            # Where nearly all rows have one outcome, the outcomes can follow no fit steeply.
            variances = (self.event_rates * (1 - self.event_rates))[members].clip(0)
            expected = slopes * _share(variances[:, None], variances).clip(max=1)
        return np.where(slopes > 0, (expected / 2 - slopes[:, None]) * np.sqrt(spread)[:, None] / errors, 0)


class NewtonTestimony(Testimony):
    """A fit is Newton's step from `point`. `penalty` is each coefficient's; the intercept, if any, comes first."""

    def __init__(
        self, sizes: Array, gradients: Array, hessians: list[Array], point: Array, penalty: Array, intercept: bool
    ) -> None:
        self.sizes, self.gradients, self._hessians = sizes, gradients, hessians
        self._point, self._penalty, self._intercept = point, penalty, intercept
        self.diagonals = np.array([np.diag(hessian) for hessian in hessians])
        self.information = self.diagonals[:, 0] if intercept else sizes / 4
        self._total = sum(hessians, np.diag(penalty))

    def fits(self, members: Array, judges: Array) -> Array:
        # Few clinics are ever absent, so it is quicker to take theirs from the total than to add up the others.
        hessian = self._total - sum(self._hessians[k] for k in np.setdiff1d(np.arange(len(self.sizes)), members))
        gradient = self.gradients[members].sum(axis=0) - self._penalty * self._point
        fits = np.empty((len(judges), len(gradient)))
        for fit, judge in zip(fits, judges, strict=True):
            _, step, failed = dposv(
                (hessian - self._hessians[judge]).T, gradient - self.gradients[judge], overwrite_a=1
            )
            fit[:] = np.nan if failed else step
        return fits

    def curved(self, judges: Array, steps: Array) -> Array:
        return np.array([self._hessians[judge] @ step for judge, step in zip(judges, steps, strict=True)])

    def centred(self, judges: Array, steps: Array) -> Array:
        centred = steps.copy()
        if self._intercept:
            pulls = np.vecdot(np.array([self._hessians[judge][0] for judge in judges]), steps)
            centred[:, 0] -= _share(pulls, self.information[judges])
        return centred

    def fits_its_size(self, clinic: int) -> bool:
        # A row x adds at most |x|^2 / 4 to the Hessian's trace, and |x| to the gradient's length. No payload says
        # how long its rows are, so they are allowed twice the length of a typical clinic's.
        longest = 4 * np.median(_share(self.diagonals.sum(axis=1), self.information))
        rows, gradient = self.sizes[clinic], self.gradients[clinic]
        return bool(self.diagonals[clinic].sum() <= rows * longest / 4 and gradient @ gradient <= rows**2 * longest)


class HistogramTestimony(Testimony):
    """A fit gives each bin of each node and feature the value that it would have as a leaf, less the node's own.

    `histograms` has shape (clinics, cells, 3), and `bins` has the number of cells of each node and feature in turn.
    """

    #: A tree's features share their rows, so their errors are correlated, and adding their variances gives too little.
    caution = 1.5

    def __init__(self, sizes: Array, histograms: Array, bins: Array, features: int, trees: int, penalty: float) -> None:
        self.sizes, self.repeats, self._penalty = sizes, trees, penalty
        self.gradients, self.diagonals = histograms[..., GRADIENT] / -SCALE, histograms[..., HESSIAN] / SCALE
        # Each of a tree's features holds all rows of its open nodes.
        self.information = self.diagonals.sum(axis=1) / (features * trees)
        self._bins, self._starts = bins, np.cumsum(bins) - bins

    def _mean_by_feature(self, sums: Array, weights: Array) -> Array:
        means = _share(*(np.add.reduceat(values, self._starts, axis=1) for values in (sums, weights)))
        return np.repeat(means, self._bins, axis=1)

    def fits(self, members: Array, judges: Array) -> Array:
        chosen = np.bincount(members, minlength=len(self.sizes)).astype(float)
        gradient, hessian = (chosen @ values - values[judges] for values in (self.gradients, self.diagonals))
        gradient -= hessian * self._mean_by_feature(gradient, hessian).clip(-1e100, 1e100)
        fits: Array = gradient / (hessian + self._penalty)
        return fits

    def curved(self, judges: Array, steps: Array) -> Array:
        curved: Array = self.diagonals[judges] * steps
        return curved

    def centred(self, judges: Array, steps: Array) -> Array:
        hessians = self.diagonals[judges]
        centred: Array = steps - self._mean_by_feature(hessians * steps, hessians)
        return centred


class ForestTestimony(Testimony):
    """A fit is a weight for each clinic's trees, so a gradient has one number for each clinic."""

    #: A forest counts by a size that nothing can check. Beyond so many times the median, that is no small matter.
    _OUTSIZE = 10
    _MAX_SLOPE = 5

    def __init__(self, sizes: Array, gradients: Array, hessians: Array, information: Array) -> None:
        self.sizes, self.gradients, self._hessians, self.information = sizes, gradients, hessians, information
        self.diagonals = np.diagonal(hessians, axis1=1, axis2=2)

    def fits(self, members: Array, judges: Array) -> Array:
        fits = np.zeros((len(judges), len(self.sizes)))
        fits[:, members] = self.sizes[members]
        fits[np.arange(len(judges)), judges] = 0
        fits /= fits.sum(axis=1, keepdims=True)
        # Calibration will stretch the forest's scores, so each fit is stretched as suits its judge.
        slopes = _share(np.vecdot(self.gradients[judges], fits), np.vecdot(fits, self.curved(judges, fits)))
        stretched: Array = fits * slopes.clip(0, self._MAX_SLOPE)[:, None]
        return stretched

    def curved(self, judges: Array, steps: Array) -> Array:
        curved: Array = (self._hessians[judges] @ steps[..., None])[..., 0]
        return curved

    def weights(self, members: Array) -> Array:
        sizes: Array = self.sizes[members]
        return sizes

    def influence(self, members: Array, fits: Array) -> Array:
        return self.weights(members)

    def is_outsize(self, clinic: int) -> bool:
        return bool(self.sizes[clinic] > self._OUTSIZE * np.median(self.sizes))

    def mislabelling(self, members: Array, fits: Array, errors: float) -> Array:
        """A judge objects to trees that rank its rows the wrong way round.

        A few trees on a few rows can do that by chance. So they must also lie far below the other clinics' trees.
        """
        among = np.ix_(members, members)
        agreement = _share(self.gradients[among], np.sqrt(np.abs(self.diagonals[among]))).T
        np.fill_diagonal(agreement, np.nan)  # a judge's own trees have seen its rows
        below = np.nanmedian(agreement, axis=0) - agreement
        deviations = _share(below, _DEVIATION_PER_MAD * np.nanmedian(np.abs(below), axis=0))
        votes: Array = np.minimum(-agreement * np.sqrt(len(members) - 1), deviations) / errors
        return votes
