"""Evaluation without pooling: global figures from the clinics' score histograms."""

from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, model_validator
from scipy.special import expit

from aggregators.kernels import scores
from aggregators.kernels.devices import Array
from aggregators.payloads.envelope import Bounded, Payload, Samples, Schema, named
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


class Confusion(Schema):
    """A group's rows by outcome and flag: true and false positives, false and true negatives."""

    tp: Count
    fp: Count
    fn: Count
    tn: Count


class MetricsPayload(Payload):
    n_samples: Samples
    groups: Annotated[dict[str, Group], named("histograms", most=64)]
    #: Further groups, which have no histograms. Fine bins would show which groups share a row.
    confusion: Annotated[dict[str, Confusion], named("confusion tables", most=64)] = {}

    @model_validator(mode="after")
    def _add_up(self) -> Self:
        rows = {name: group.rows for name, group in self.groups.items()}
        if not rows.get(EVERYONE) == max(rows.values()) == self.n_samples:
            raise ValueError(f"groups: must hold '{EVERYONE}' with n_samples rows, and no larger group")
        for name, table in self.confusion.items():
            if name in rows or sum(dict(table).values()) > self.n_samples:
                raise ValueError("confusion: must hold no group of `groups`, and none with over n_samples rows")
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


def _fields(total: Mapping[Any, Array], kind: type[Schema]) -> dict[str, dict[str, Any]]:
    """By group, its fields in a total; for the groups that were sent as this `kind`."""
    names = sorted({name for name, field in total if field in kind.model_fields})
    return {name: {field: total[name, field] for field in kind.model_fields} for name in names}


def _figures(group: dict[str, Any] | None, table: dict[str, Any] | None) -> dict[str, Any]:
    """From a group's histograms, its confusion table, or both. Only histograms of all its rows can give an AUROC."""
    confusion: Counter[str] = Counter()
    if group:
        caught, false_alarms = int(group["true_positives"]), int(group["false_positives"])
        events, others = int(group["positives"].sum()), int(group["negatives"].sum())
        confusion.update(tp=caught, fp=false_alarms, fn=events - caught, tn=others - false_alarms)
    confusion.update({cell: int(count) for cell, count in (table or {}).items()})
    caught, false_alarms = confusion["tp"], confusion["fp"]
    rows, events = confusion.total(), caught + confusion["fn"]
    if not is_publishable(rows, events):
        return {"suppressed": True}
    rates = {
        "event_rate": events / rows,
        "recall": caught / events,
        "false_positive_rate": false_alarms / (rows - events),
        "precision": caught / max(caught + false_alarms, 1),
    }
    curve = []
    if group and not table:
        positives, negatives = group["positives"].astype(float), group["negatives"].astype(float)
        curve = _calibration_curve(positives, negatives)
        rates |= {
            "auroc": scores.auroc(positives, negatives),
            "auprc": scores.auprc(positives, negatives),
            "brier": group["squared_error"] / rows,
            "mean_probability": group["probability_sum"] / rows,
        }
    return {
        "suppressed": False,
        "n_samples": secure_count(rows),
        **{name: round(value, 4) for name, value in rates.items()},
        "confusion": {name: secure_count(count) for name, count in confusion.items()},
        "calibration": curve,
    }


class MetricsAggregator(SumAggregator[MetricsPayload, None]):
    """Global AUROC, AUPRC, Brier, calibration and confusion matrix, overall and by group."""

    name = summed_as = "metrics"
    schema = MetricsPayload
    trains = False

    def sums(self, payload: MetricsPayload, state: None) -> dict[tuple[str, str], Array]:
        groups = [*payload.groups.items(), *payload.confusion.items()]
        return {(name, field): value for name, group in groups for field, value in group}

    def from_total(self, total: Summands) -> dict[str, Any]:
        """In a secure sum every clinic sends every group, so some may have no rows at all."""
        groups, tables = _fields(total.arrays, Group), _fields(total.arrays, Confusion)
        payload = {
            "groups": {
                name: group for name, group in groups.items() if group["positives"].any() or group["negatives"].any()
            },
            "confusion": {name: table for name, table in tables.items() if any(table.values())},
        }
        return {field: named_groups for field, named_groups in payload.items() if named_groups}

    def finalize(self, total: Total, state: None) -> dict[str, Any]:
        groups, tables = _fields(total, Group), _fields(total, Confusion)
        figures = {name: _figures(groups.get(name), tables.get(name)) for name in sorted({*groups, *tables})}
        return {"overall": figures.pop(EVERYONE), "groups": figures}
