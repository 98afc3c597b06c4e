"""How good probabilities are: exactly, on rows at hand; or as histograms for the `metrics` aggregator."""

from typing import Any

import numpy as np
from scipy.special import logit

from aggregators.kernels.devices import Array
from aggregators.kernels.scores import histograms
from aggregators.sums.metrics import EVERYONE
from clients.tables.cohort import Cohort

#: A clinic's histogram of a smaller group would come close to listing its patients' outcomes.
MIN_GROUP_ROWS = 10


class Ranking:
    """The figures of one model on one set of rows, under any weights of the rows.

    Sorting is the slow part, and a bootstrap needs hundreds of resamples. So the rows are sorted once, and a
    resample is given as weights: how often it draws each row.

    >>> ranking = Ranking(np.array([0.9, 0.6, 0.4, 0.1]), np.array([1, 0, 1, 0]))
    >>> ranking.figures()[0], ranking.figures(np.array([2, 1, 0, 1]))[0]
    (0.75, 1.0)
    """

    def __init__(self, probabilities: Array, labels: Array) -> None:
        distinct, ranks = np.unique(-probabilities, return_inverse=True)
        # Each distinct probability, from the highest down, has two cells: for its negative and its positive rows.
        self._cells, self._size = 2 * ranks + labels, 2 * len(distinct)
        self._squared_errors = (probabilities - labels) ** 2

    def figures(self, weights: Array | None = None) -> tuple[float, float, float]:
        """AUROC, AUPRC and Brier. The first two are NaN without both outcomes."""
        negatives, positives = np.bincount(self._cells, weights, self._size).reshape(-1, 2).T
        brier = float(np.average(self._squared_errors, weights=weights))
        caught, false_alarms = positives.cumsum(), negatives.cumsum()
        if not caught[-1] or not false_alarms[-1]:
            return np.nan, np.nan, brier
        auroc = negatives @ (caught - positives / 2) / (caught[-1] * false_alarms[-1])
        auprc = positives @ (caught / np.maximum(caught + false_alarms, 1e-12)) / caught[-1]
        return float(auroc), float(auprc), brier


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
    probabilities: Array, cohort: Cohort, threshold: float, every_group: bool = False
) -> dict[str, Any]:
    """A clinic's payload for the `metrics` aggregator: histograms and sums, for all its rows and for each group.

    A secure sum masks the numbers but not their names, which would show what groups a clinic has. So with
    `every_group`, a group that is absent or too small is sent as empty instead of being left out.
    """

    def summary(probabilities: Array, labels: Array) -> dict[str, Any]:
        flagged = probabilities >= threshold
        return score_histograms(logit(probabilities), labels) | {
            "true_positives": int(labels[flagged].sum()),
            "false_positives": int((1 - labels[flagged]).sum()),
            "probability_sum": float(probabilities.sum()),
            "squared_error": float(((probabilities - labels) ** 2).sum()),
        }

    groups = {name: rows for name, rows in cohort.groups().items() if rows.sum() >= MIN_GROUP_ROWS}
    if every_group:
        groups = dict.fromkeys(cohort.groups(occurring=False), np.zeros(len(cohort), bool)) | groups
    groups[EVERYONE] = np.ones(len(cohort), bool)
    summaries = {name: summary(probabilities[rows], cohort.labels[rows]) for name, rows in groups.items()}
    return {"n_samples": len(cohort), "groups": summaries}
