"""How good probabilities are: exactly, on rows at hand; or as histograms for the `metrics` aggregator."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.sparse import csc_array
from scipy.special import expit, logit

from aggregators.kernels.devices import Array
from aggregators.kernels.scores import CENTRES, histograms
from aggregators.sums.metrics import EVERYONE
from clients.tasks.cohort import Cohort

#: A clinic's counts for a smaller group would come close to listing its patients' outcomes.
MIN_GROUP_ROWS = 10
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


def evaluate(probabilities: Array, labels: Array, threshold: float) -> dict[str, float | None]:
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


def score_histograms(scores: Array, labels: Array) -> dict[str, Any]:
    """How many rows of each outcome fall in each bin of scores, in the smallest integer type that holds them."""
    positives, negatives = (counts.astype(np.min_scalar_type(counts.max())) for counts in histograms(scores, labels))
    return {"positives": positives, "negatives": negatives}


def metrics_payload(
    probabilities: Array,
    cohort: Cohort,
    threshold: float,
    every_group: bool = False,
    flagged: Array | None = None,
    groups: dict[str, Array] | None = None,
) -> dict[str, Any]:
    """A clinic's payload for the `metrics` aggregator: histograms and sums, for all its rows and for each group.

    `every_group` makes the payload for a secure sum, whose total must not list patients. A row is mostly alone in
    its fine bin, so the groups' histograms would give its sex, race and age side by side. Groups therefore get only
    a confusion table. Names are not masked, so a group that is absent or too small is sent as empty.
    Under `min_cell`, the caller says which rows count as `flagged`, and which `groups` are large enough.
    """
    flagged, positive = probabilities >= threshold if flagged is None else flagged, cohort.labels == 1
    cells = {"tp": flagged & positive, "fp": flagged & ~positive, "fn": ~flagged & positive, "tn": ~flagged & ~positive}

    def summary(rows: Array) -> dict[str, Any]:
        return score_histograms(logit(probabilities[rows]), cohort.labels[rows]) | {
            "true_positives": int(cells["tp"][rows].sum()),
            "false_positives": int(cells["fp"][rows].sum()),
            "probability_sum": float(probabilities[rows].sum()),
            "squared_error": float(((probabilities[rows] - cohort.labels[rows]) ** 2).sum()),
        }

    if groups is None:
        groups = {name: rows for name, rows in cohort.groups().items() if rows.sum() >= MIN_GROUP_ROWS}
    everyone = summary(np.ones(len(cohort), bool))
    if not every_group:
        summaries = {name: summary(rows) for name, rows in groups.items()}
        return {"n_samples": len(cohort), "groups": summaries | {EVERYONE: everyone}}
    # An exact sum of floats can show which rows went into it. Taken from the bins, it tells no more than they do.
    positives, negatives, risks = everyone["positives"], everyone["negatives"], expit(CENTRES)
    everyone["probability_sum"] = float(positives @ risks + negatives @ risks)
    everyone["squared_error"] = float(positives @ (1 - risks) ** 2 + negatives @ risks**2)
    groups = dict.fromkeys(cohort.groups(occurring=False), np.zeros(len(cohort), bool)) | groups
    tables = {name: {cell: int(inside[rows].sum()) for cell, inside in cells.items()} for name, rows in groups.items()}
    return {"n_samples": len(cohort), "groups": {EVERYONE: everyone}} | ({"confusion": tables} if tables else {})
