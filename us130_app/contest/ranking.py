"""Who is clearly better than whom, by a paired bootstrap over the test patients."""

from dataclasses import dataclass

import numpy as np

from aggregators.kernels.devices import Array
from clients.evaluation import Ranking
from us130_app.report.bootstrap import patient_draws

RESAMPLES = 1000
_PERCENTILES = (2.5, 97.5)


@dataclass(frozen=True)
class Standing:
    #: Entries that tie share a rank, and the next rank skips as many: 1, 1, 3.
    rank: int
    auroc: float
    auprc: float
    brier: float
    #: The 95% interval of its AUROC.
    interval: tuple[float, float]
    #: By entry, itself included: its AUROC less that entry's, and the ends of the 95% interval of that.
    differences: dict[str, tuple[float, float, float]]
    #: The other entries from which it does not clearly differ.
    ties: list[str]
    #: Those that are clearly better.
    behind: list[str]


def _resampled_aurocs(rankings: list[Ranking], patients: Array) -> Array:
    """One row an entry. All entries get the same draws, in which a patient brings all their rows."""
    draws = patient_draws(patients, RESAMPLES)[1:]
    aurocs = np.array([ranking.resampled(draws)[0] for ranking in rankings])
    with_both_outcomes: Array = aurocs[:, ~np.isnan(aurocs[0])]
    return with_both_outcomes


def standings(probabilities: dict[str, Array], labels: Array, patients: Array) -> dict[str, Standing]:
    """By entry, from the highest AUROC down."""
    rankings = {name: Ranking(values, labels) for name, values in probabilities.items()}
    figures = {name: ranking.figures() for name, ranking in rankings.items()}
    names = sorted(rankings, key=lambda name: (-figures[name][0], name))
    resampled = _resampled_aurocs([rankings[name] for name in names], patients)
    found: dict[str, Standing] = {}
    rank = 1
    for place, (name, own) in enumerate(zip(names, resampled, strict=True), 1):
        lows, highs = np.percentile(own - resampled, _PERCENTILES, axis=1).tolist()
        differences = {
            other: (figures[name][0] - figures[other][0], low, high)
            for other, low, high in zip(names, lows, highs, strict=True)
        }
        ties = [other for other, (_, low, high) in differences.items() if low <= 0 <= high and other != name]
        low, high = np.percentile(own, _PERCENTILES).tolist()
        behind = [other for other, difference in differences.items() if difference[2] < 0]
        # It shares the rank of the entries above it, unless one of those is clearly better.
        if any(other in found and found[other].rank == rank for other in behind):
            rank = place
        found[name] = Standing(rank, *figures[name], (low, high), differences, ties, behind)
    return found
