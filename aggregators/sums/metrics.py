"""Evaluation without pooling: global figures from the clinics' score histograms."""

from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, model_validator
from scipy.special import expit

from aggregators.kernels import scores
from aggregators.kernels.devices import Array
from aggregators.payloads.envelope import Bounded, Payload, Samples, named
from aggregators.payloads.fields import Count
from aggregators.pipeline.summing import Summands
from aggregators.sdk import secure_count
from aggregators.sums.base import SumAggregator, Total
from aggregators.sums.calibration import ScoreHistograms

EVERYONE = "all"
MIN_EVENTS = 10


class Group(ScoreHistograms):
    """Histograms of the log-odds of calibrated probabilities, and the sums that they cannot give exactly."""

    true_positives: Count
    false_positives: Count
    probability_sum: Annotated[Bounded, Field(ge=0)]
    squared_error: Annotated[Bounded, Field(ge=0)]

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        flags_fit = self.true_positives <= self.positives.sum() and self.false_positives <= self.negatives.sum()
        if not flags_fit or max(self.probability_sum, self.squared_error) > self.rows:
            raise ValueError("holds a sum above its number of rows; compute all on the same rows")
        return self


class MetricsPayload(Payload):
    n_samples: Samples
    groups: Annotated[dict[str, Group], named("histograms", most=64)]

    @model_validator(mode="after")
    def _add_up(self) -> Self:
        rows = {name: group.rows for name, group in self.groups.items()}
        if not rows.get(EVERYONE) == max(rows.values()) == self.n_samples:
            raise ValueError(f"groups: must hold '{EVERYONE}' with n_samples rows, and no larger group")
        return self


def is_publishable(rows: int, events: int) -> bool:
    return secure_count(rows) > 0 and min(events, rows - events) >= MIN_EVENTS


def _calibration_curve(positives: Array, negatives: Array) -> list[dict[str, float]]:
    """Up to ten bands of about equal size, lowest risk first."""
    rows = positives + negatives
    bands = np.minimum((rows.cumsum() - rows / 2) * min(10, rows.sum() // 200) // rows.sum(), 9).astype(int)
    sizes, events, expected = (np.bincount(bands, x) for x in (rows, positives, rows * expit(scores.CENTRES)))
    return [
        {"predicted": round(predicted / size, 3), "observed": round(observed / size, 3)}
        for size, observed, predicted in zip(sizes, events, expected, strict=True)
        if secure_count(size)
    ]


def _figures(total: dict[str, Any]) -> dict[str, Any]:
    positives, negatives = total["positives"].astype(float), total["negatives"].astype(float)
    events, others = int(positives.sum()), int(negatives.sum())
    rows, caught, false_alarms = events + others, total["true_positives"], total["false_positives"]
    if not is_publishable(rows, events):
        return {"suppressed": True}
    rates = {
        "auroc": scores.auroc(positives, negatives),
        "auprc": scores.auprc(positives, negatives),
        "brier": total["squared_error"] / rows,
        "event_rate": events / rows,
        "mean_probability": total["probability_sum"] / rows,
        "recall": caught / events,
        "false_positive_rate": false_alarms / others,
        "precision": caught / max(caught + false_alarms, 1),
    }
    confusion = {"tp": caught, "fp": false_alarms, "fn": events - caught, "tn": others - false_alarms}
    return {
        "suppressed": False,
        "n_samples": secure_count(rows),
        **{name: round(value, 4) for name, value in rates.items()},
        "confusion": {name: secure_count(count) for name, count in confusion.items()},
        "calibration": _calibration_curve(positives, negatives),
    }


class MetricsAggregator(SumAggregator[MetricsPayload, None]):
    """Global AUROC, AUPRC, Brier, calibration and confusion matrix, overall and by group."""

    name = "metrics"
    schema = MetricsPayload
    trains = False

    def sums(self, payload: MetricsPayload, state: None) -> dict[tuple[str, str], Array]:
        return {(name, field): value for name, group in payload.groups.items() for field, value in group}

    def from_total(self, total: Summands) -> dict[str, Any]:
        """In a secure sum every clinic sends every group, so some may have no rows at all."""
        names = {name for name, _ in total.arrays}
        groups = {name: {field: total.arrays[name, field] for field in Group.model_fields} for name in sorted(names)}
        return {"groups": {name: g for name, g in groups.items() if g["positives"].any() or g["negatives"].any()}}

    def finalize(self, total: Total, state: None) -> dict[str, Any]:
        names = sorted({name for name, _ in total})
        figures = {name: _figures({field: total[name, field] for field in Group.model_fields}) for name in names}
        return {"overall": figures.pop(EVERYONE), "groups": figures}
