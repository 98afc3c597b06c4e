"""Each clinic on its own test patients.

A clinic asks whether joining helps its own patients. Its model's AUROC on everyone's patients answers another
question, and flatters federation. Nor are adapted risks ever pooled: base rates alone would then raise the AUROC.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from aggregators.kernels.devices import Array
from clients.targets.terms import Terms
from clients.tasks.cohort import Cohort
from us130_app.evidence.analysis import can_judge, listed
from us130_app.evidence.bootstrap import interval, normal_interval, patient_draws
from us130_app.evidence.findings import AtClinic, Interval

_RESAMPLES = 500


def figures_at_a_clinic(terms: Terms) -> tuple[str, str, str]:
    return terms.lead.name, terms.error.name, terms.balance.name


def _resampled(predicted: Array, rows: Cohort, draws: Array) -> Array:
    """One line for each of `figures_at_a_clinic`, and one column a draw. NaN where a draw cannot give the figure."""
    target = rows.task.target
    found = target.resampled(predicted, rows.outcomes, draws, balance=True)
    return np.array([found[name] for name in figures_at_a_clinic(target.terms)])


@dataclass(frozen=True)
class OwnPatients:
    """The versions of a model on one clinic's test rows, under the same draws, so that differences are paired."""

    names: tuple[str, str, str]
    #: By version, what `_resampled` gives. Too few rows are not resampled, and so get no intervals.
    samples: dict[str, Array]

    @classmethod
    def of(cls, predictions: Mapping[str, Array], rows: Cohort) -> "OwnPatients":
        draws = patient_draws(rows.patients, _RESAMPLES if can_judge(rows) else 0)
        samples = {version: _resampled(predicted, rows, draws) for version, predicted in predictions.items()}
        return cls(figures_at_a_clinic(rows.task.target.terms), samples)

    def against_local(self, version: str) -> Array:
        """The differences in the leading figure and in the error; NaN if there is nothing to compare."""
        if version == "local" or not {version, "local"} <= self.samples.keys():
            return np.full((2, 1), np.nan)
        differences: Array = self.samples[version][:2] - self.samples["local"][:2]
        return differences

    def figures(self, version: str) -> AtClinic:
        samples = self.samples[version]
        return {
            **dict(zip(self.names, listed(samples[:, 0]), strict=True)),
            "intervals": dict(zip(self.names, map(interval, samples), strict=True)),
            "against_local": dict(zip(self.names[:2], map(interval, self.against_local(version)), strict=True)),
        }


def mean_gain(clinics: list[OwnPatients], version: str) -> Interval | None:
    """The mean gain of the clinics that can tell. Their patients differ, so their variances add."""
    gains = [gain for clinic in clinics if interval(gain := clinic.against_local(version)[0])]
    if len(gains) < 2:
        return interval(gains[0]) if gains else None
    error = np.sqrt(sum(np.nanvar(gain[1:], ddof=1) for gain in gains)) / len(gains)
    return normal_interval(float(np.mean([gain[0] for gain in gains])), error)
