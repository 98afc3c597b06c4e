"""Runs against each other: who has the highest leading figure, and the paired intervals of the differences."""

from collections.abc import Mapping, Sequence

import numpy as np

from aggregators.kernels.devices import Array
from clients.tasks.cohort import Cohort
from us130_app.evidence.analysis import can_judge
from us130_app.evidence.bootstrap import interval_over_seeds, patient_draws
from us130_app.evidence.findings import Standing

_RESAMPLES = 500


def standings(
    risks: Sequence[Mapping[int, Array]], attacks: Sequence[str | None], test: Cohort
) -> list[Standing | None]:
    """For each run, how it stands. `risks` has each run's risks for the test rows, by seed.

    A difference is paired seed by seed, so a run that failed under one of the seeds has no standing. A run under one
    attack is no rival of a run under another, so each attack has its own best.
    """
    if len(risks) < 2 or not can_judge(test):
        return [None] * len(risks)
    seeds, draws = max((list(own) for own in risks), key=len), patient_draws(test.patients, _RESAMPLES)
    target = test.task.target
    leads = {
        run: np.array([target.resampled(own[seed], test.outcomes, draws)[target.terms.lead.name] for seed in seeds])
        for run, own in enumerate(risks)
        if own.keys() >= set(seeds)
    }
    means, first = {run: float(samples[:, 0].mean()) for run, samples in leads.items()}, min(leads)

    def standing(run: int) -> Standing:
        best = max((rival for rival in leads if attacks[rival] == attacks[run]), key=means.__getitem__)
        return {
            "value": means[run],
            "is_best": run == best,
            "versus_best": interval_over_seeds(leads[run] - leads[best]),
            "versus_first": interval_over_seeds(leads[run] - leads[first]),
        }

    return [standing(run) if run in leads else None for run in range(len(risks))]
