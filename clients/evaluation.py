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
    """Rows sorted once by probability, so that a bootstrap only has to reweigh them."""

    def __init__(self, probabilities: Array, labels: Array) -> None:
        distinct, ranks = np.unique(-probabilities, return_inverse=True)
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
    """None stands for a figure that these rows cannot give."""

    def ratio(part: Array, whole: Array) -> float | None:
        return float((part & whole).sum() / whole.sum()) if whole.any() else None

    auroc, auprc, brier = Ranking(probabilities, labels).figures()
    flagged, readmitted = probabilities >= threshold, labels == 1
    likelihood = np.where(readmitted, probabilities, 1 - probabilities)
    return {
        "auroc": None if np.isnan(auroc) else auroc,
        "auprc": None if np.isnan(auprc) else auprc,
        "brier": brier,
        "log_loss": float(-np.log(np.maximum(likelihood, 1e-15)).mean()),
        "recall": ratio(flagged, readmitted),
        "precision": ratio(readmitted, flagged),
        "false_positive_rate": ratio(flagged, ~readmitted),
        "f1": float(2 * (flagged & readmitted).sum() / max(flagged.sum() + readmitted.sum(), 1)),
        "accuracy": float((flagged == readmitted).mean()),
        "event_rate": float(readmitted.mean()),
        "mean_probability": float(probabilities.mean()),
    }


def score_histograms(scores: Array, labels: Array) -> dict[str, Any]:
    positives, negatives = (counts.astype(np.min_scalar_type(counts.max())) for counts in histograms(scores, labels))
    return {"positives": positives, "negatives": negatives}


def metrics_payload(
    probabilities: Array, cohort: Cohort, threshold: float, every_group: bool = False
) -> dict[str, Any]:
    """With `every_group`, a group that is absent or too small is sent as empty, so that its name shows nothing."""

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
