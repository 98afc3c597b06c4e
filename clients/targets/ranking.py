"""How good the probabilities of a yes-or-no outcome are, exactly, on rows at hand."""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import csc_array

from aggregators.kernels.devices import Array

_CELLS_AT_ONCE = 1 << 20


class Ranking:
    """The figures of one model on one set of rows, as they are or resampled.

    Sorting is the slow part, and a bootstrap needs hundreds of resamples. So the rows are sorted once, and a
    resample is given as weights: how often it draws each row.

    >>> ranking = Ranking(np.array([0.9, 0.6, 0.4, 0.1]), np.array([1, 0, 1, 0]))
    >>> ranking.figures()[0], ranking.resampled(np.array([[1, 1, 1, 1], [2, 1, 0, 1]]))[0].tolist()
    (0.75, [0.75, 1.0])
    """

    def __init__(self, probabilities: Array, labels: Array) -> None:
        # Only the events' probabilities matter as thresholds. Each, from the highest down, has three cells: for the
        # other rows above it, for the other rows at it, and for its events. The last step is for the rows below all.
        thresholds = np.append(np.unique(-probabilities[labels == 1]), np.inf)
        steps = thresholds[:-1].searchsorted(-probabilities)
        self._cells = 3 * steps + np.where(labels == 1, 2, thresholds[steps] == -probabilities)
        self._size = 3 * len(thresholds)
        self._squared_errors = (probabilities - labels) ** 2

    def _figures(self, cells: Array, squared_error: Array) -> Array:
        """From the rows in each cell, with one column a resample."""
        above, tied, events = cells[0::3], cells[1::3], cells[2::3]
        caught, false_alarms = events.cumsum(axis=0), (above + tied).cumsum(axis=0)
        with np.errstate(divide="ignore", invalid="ignore"):
            outranking = np.einsum("ij,ij->j", events, false_alarms - tied / 2)
            auroc = (caught[-1] * false_alarms[-1] - outranking) / (caught[-1] * false_alarms[-1])
            auprc = np.einsum("ij,ij->j", events, caught / np.maximum(caught + false_alarms, 1)) / caught[-1]
            brier = squared_error / (caught[-1] + false_alarms[-1])
        return np.array([auroc, np.where(np.isnan(auroc), np.nan, auprc), brier])

    def figures(self) -> tuple[float, float, float]:
        """AUROC, AUPRC and Brier. The first two are NaN without both outcomes."""
        cells = np.bincount(self._cells, minlength=self._size).astype(float)[:, None]
        auroc, auprc, brier = self._figures(cells, self._squared_errors.sum())[:, 0].tolist()
        return auroc, auprc, brier

    def resampled(self, draws: Array) -> Array:
        """One line for each of the `figures`, and one column for each line of `draws`."""
        rows = len(self._cells)
        into_cells = csc_array((np.ones(rows), self._cells, np.arange(rows + 1)), shape=(self._size, rows))
        return np.hstack([self._figures(into_cells @ part, self._squared_errors @ part) for part in in_parts(draws)])


def in_parts(draws: Array) -> Iterator[Array]:
    """A few resamples at a time, which bounds the memory. Each is a column of floats."""
    for part in np.array_split(draws, min(draws.size // _CELLS_AT_ONCE + 1, len(draws))):
        yield np.ascontiguousarray(part.T, float)


def evaluate(probabilities: Array, labels: Array, threshold: float | Array) -> dict[str, float | None]:
    """The figures of a model that flags the rows from `threshold` up. None stands for one that the rows cannot give.

    >>> figures = evaluate(np.array([0.2, 0.6]), np.array([0, 0]), threshold=0.5)
    >>> figures["false_positive_rate"], figures["recall"]
    (0.5, None)
    """

    def ratio(part: Array, whole: Array) -> float | None:
        return float((part & whole).sum() / whole.sum()) if whole.any() else None

    auroc, auprc, brier = Ranking(probabilities, labels).figures()
    flagged, positive = probabilities >= threshold, labels == 1
    likelihood = np.where(positive, probabilities, 1 - probabilities)
    return {
        "auroc": None if np.isnan(auroc) else auroc,
        "auprc": None if np.isnan(auprc) else auprc,
        "brier": brier,
        "log_loss": float(-np.log(np.maximum(likelihood, 1e-15)).mean()),
        "recall": ratio(flagged, positive),
        "precision": ratio(positive, flagged),
        "false_positive_rate": ratio(flagged, ~positive),
        "f1": float(2 * (flagged & positive).sum() / max(flagged.sum() + positive.sum(), 1)),
        "accuracy": float((flagged == positive).mean()),
        "event_rate": float(positive.mean()),
        "mean_probability": float(probabilities.mean()),
    }
