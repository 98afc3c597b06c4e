"""Who is clearly better than whom, by a paired bootstrap over the test patients."""

from dataclasses import dataclass

from aggregators.kernels.devices import Array
from clients.targets.ranking import Ranking
from us130_app.evidence.bootstrap import interval, patient_draws

RESAMPLES = 1000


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


def _triple(samples: Array) -> tuple[float, float, float]:
    found = interval(samples)
    assert found is not None  # the test rows have ten of each outcome
    return found["value"], found["low"], found["high"]


def standings(probabilities: dict[str, Array], labels: Array, patients: Array) -> dict[str, Standing]:
    """By entry, from the highest AUROC down. All entries get the same draws, so their differences are paired."""
    rankings = {name: Ranking(values, labels) for name, values in probabilities.items()}
    figures = {name: ranking.figures() for name, ranking in rankings.items()}
    names, draws = sorted(rankings, key=lambda name: (-figures[name][0], name)), patient_draws(patients, RESAMPLES)
    aurocs = {name: rankings[name].resampled(draws)[0] for name in names}
    found: dict[str, Standing] = {}
    rank = 1
    for place, name in enumerate(names, 1):
        differences = {other: _triple(aurocs[name] - aurocs[other]) for other in names}
        ties = [other for other, (_, low, high) in differences.items() if low <= 0 <= high and other != name]
        behind = [other for other, (_, _, high) in differences.items() if high < 0]
        # It shares the rank of the entries above it, unless one of those is clearly better.
        if any(other in found and found[other].rank == rank for other in behind):
            rank = place
        found[name] = Standing(rank, *figures[name], _triple(aurocs[name])[1:], differences, ties, behind)
    return found
