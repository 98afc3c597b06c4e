"""How good probabilities are, as histograms for the aggregators `calibration` and `metrics`."""

from typing import Any

import numpy as np
from scipy.special import expit, logit

from aggregators.kernels.devices import Array
from aggregators.kernels.scores import CENTRES, histograms
from aggregators.sums.metrics import EVERYONE
from clients.tasks.cohort import Cohort

#: A clinic's counts for a smaller group would come close to listing its patients' outcomes.
MIN_GROUP_ROWS = 10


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
