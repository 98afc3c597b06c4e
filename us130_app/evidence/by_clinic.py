"""Each clinic on its own test patients.

A clinic asks whether joining helps its own patients. Its model's AUROC on everyone's patients answers another
question, and flatters federation. Nor are adapted risks ever pooled: base rates alone would then raise the AUROC.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from aggregators.kernels.devices import Array
from clients.targets.ranking import Ranking, in_parts
from clients.tasks.cohort import Cohort
from us130_app.evidence.analysis import can_judge, listed
from us130_app.evidence.bootstrap import interval, normal_interval, patient_draws
from us130_app.evidence.findings import AtClinic, Interval

FIGURES = ("auroc", "brier", "observed_expected")
_RESAMPLES = 500


def _resampled(probabilities: Array, labels: Array, draws: Array) -> Array:
    """One line for each of `FIGURES`, and one column a draw. NaN where a draw cannot give the figure."""
    auroc, _, brier = Ranking(probabilities, labels).resampled(draws)
    observed, expected = np.hstack([np.array([labels, probabilities]) @ part for part in in_parts(draws)])
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.array([auroc, brier, observed / expected])


@dataclass(frozen=True)
class OwnPatients:
    """The versions of a model on one clinic's test rows, under the same draws, so that differences are paired."""

    #: By version, what `_resampled` gives. Too few rows are not resampled, and so get no intervals.
    samples: dict[str, Array]

    @classmethod
    def of(cls, probabilities: Mapping[str, Array], rows: Cohort) -> "OwnPatients":
        draws = patient_draws(rows.patients, _RESAMPLES if can_judge(rows) else 0)
        return cls({version: _resampled(risks, rows.labels, draws) for version, risks in probabilities.items()})

    def against_local(self, version: str) -> Array:
        """The differences in AUROC and in Brier score; NaN if there is nothing to compare."""
        if version == "local" or not {version, "local"} <= self.samples.keys():
            return np.full((2, 1), np.nan)
        differences: Array = self.samples[version][:2] - self.samples["local"][:2]
        return differences

    def figures(self, version: str) -> AtClinic:
        samples = self.samples[version]
        auroc, brier, observed_expected = listed(samples[:, 0])
        return {
            "auroc": auroc,
            "brier": brier,
            "observed_expected": observed_expected,
            "intervals": dict(zip(FIGURES, map(interval, samples), strict=True)),
            "against_local": dict(zip(FIGURES[:2], map(interval, self.against_local(version)), strict=True)),
        }


def mean_gain(clinics: list[OwnPatients], version: str) -> Interval | None:
    """The mean gain in AUROC of the clinics that can tell. Their patients differ, so their variances add."""
    gains = [gain for clinic in clinics if interval(gain := clinic.against_local(version)[0])]
    if len(gains) < 2:
        return interval(gains[0]) if gains else None
    error = np.sqrt(sum(np.nanvar(gain[1:], ddof=1) for gain in gains)) / len(gains)
    return normal_interval(float(np.mean([gain[0] for gain in gains])), error)
