"""Who is clearly better than whom, by a paired bootstrap over the test patients."""

from dataclasses import dataclass

from aggregators.kernels.devices import Array
from clients.tasks.cohort import Cohort
from us130_app.evidence.bootstrap import interval, patient_draws

RESAMPLES = 1000


@dataclass(frozen=True)
class Standing:
    #: Entries that tie share a rank, and the next rank skips as many: 1, 1, 3.
    rank: int
    #: The target's figures by name, with the leading one first.
    figures: dict[str, float]
    #: The 95% interval of that.
    interval: tuple[float, float]
    #: By entry, itself included: its leading figure less that entry's, and the ends of the 95% interval of that.
    differences: dict[str, tuple[float, float, float]]
    #: The other entries from which it does not clearly differ.
    ties: list[str]
    #: Those that are clearly better.
    behind: list[str]


def _triple(samples: Array) -> tuple[float, float, float]:
    found = interval(samples)
    assert found is not None  # the test rows are enough to judge by
    return found["value"], found["low"], found["high"]


def standings(predictions: dict[str, Array], rows: Cohort) -> dict[str, Standing]:
    """By entry, from the best down. All entries get the same draws, so their differences are paired."""
    target, draws = rows.task.target, patient_draws(rows.patients, RESAMPLES)
    samples = {name: target.resampled(values, rows.outcomes, draws) for name, values in predictions.items()}
    figures = {
        name: {one.name: float(own[one.name][0]) for one in target.terms.figures} for name, own in samples.items()
    }
    leads = {name: own[target.terms.lead.name] for name, own in samples.items()}
    names = sorted(leads, key=lambda name: (-leads[name][0], name))
    found: dict[str, Standing] = {}
    rank = 1
    for place, name in enumerate(names, 1):
        differences = {other: _triple(leads[name] - leads[other]) for other in names}
        ties = [other for other, (_, low, high) in differences.items() if low <= 0 <= high and other != name]
        behind = [other for other, (_, _, high) in differences.items() if high < 0]
        # It shares the rank of the entries above it, unless one of those is clearly better.
        if any(other in found and found[other].rank == rank for other in behind):
            rank = place
        found[name] = Standing(rank, figures[name], _triple(leads[name])[1:], differences, ties, behind)
    return found
