"""The models compared on all test rows, as plain JSON values. Under folds, the training rows take their place."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from aggregators.kernels.devices import Array
from aggregators.sdk import secure_count
from aggregators.sums.metrics import is_publishable
from clients.model.model import Model
from clients.targets.ranking import Ranking, evaluate
from clients.tasks.cohort import Cohort
from clients.tasks.derivation import leak_warning
from us130_app.evidence import curves
from us130_app.evidence.bootstrap import interval, patient_draws
from us130_app.evidence.findings import Analysis, ClinicLine, Drivers, Figures, Headline

#: What the bootstrap resamples, in order.
_COMPARED = ("auroc", "auprc", "brier", "caught_top_10", "caught_top_20", "recall_gap")
_GROUP_FIGURES = ("recall", "false_positive_rate", "mean_probability", "event_rate", "auroc")
_MIN_PATIENTS = 20


def enough(rows: str) -> str:
    """What `can_judge` asks for, as the end of a sentence. `rows` is what the sentence calls them."""
    return f"that takes 100 {rows} of at least {_MIN_PATIENTS} patients, with 10 rows of each outcome"


ENOUGH = enough("test rows")


def can_judge(test: Cohort) -> bool:
    """On a handful of patients or events, chance looks like a clear difference, even to the bootstrap."""
    return is_publishable(len(test), int(test.labels.sum())) and len(np.unique(test.patients)) >= _MIN_PATIENTS


@dataclass(frozen=True)
class Scored:
    """One model's probabilities for the test rows."""

    probabilities: Array
    #: The risk from which a row is flagged. Each fold's model has its own, so under folds there is one for each row.
    threshold: float | Array

    @classmethod
    def of(cls, model: Model, test: Cohort) -> "Scored":
        return cls(model.probabilities(test) if len(test) else np.zeros(0), model.calibration.threshold)

    @classmethod
    def joined(cls, parts: Sequence["Scored"]) -> "Scored":
        if len(parts) == 1:
            return parts[0]
        thresholds = [np.broadcast_to(part.threshold, len(part.probabilities)) for part in parts]
        return cls(np.concatenate([part.probabilities for part in parts]), np.concatenate(thresholds))

    def take(self, rows: Array | slice) -> "Scored":
        threshold = self.threshold[rows] if isinstance(self.threshold, np.ndarray) else self.threshold
        return Scored(self.probabilities[rows], threshold)

    def is_constant(self, fold: Array) -> bool:
        """Whether each fold's model gives all its rows one risk. `fold` has each row's."""
        return all(np.ptp(self.probabilities[fold == one]) == 0 for one in np.unique(fold))

    def figures(self, labels: Array, rows: Array | slice = slice(None)) -> Figures:
        """Where the rows' thresholds differ, the figure `threshold` is their median."""
        part = self.take(rows)
        threshold: Any = part.threshold
        return evaluate(part.probabilities, labels[rows], threshold) | {"threshold": float(np.median(threshold))}


@dataclass(frozen=True)
class Baselines:
    pooled: Scored | None
    local: dict[str, Scored]
    #: By clinic, why it has no model of its own.
    failures: dict[str, str]

    def take(self, rows: slice) -> "Baselines":
        local = {name: scored.take(rows) for name, scored in self.local.items()}
        return Baselines(self.pooled.take(rows) if self.pooled else None, local, self.failures)


def listed(values: Iterable[Any]) -> list[float | None]:
    return [float(value) if np.isfinite(value) else None for value in values]


def records(table: pd.DataFrame) -> list[dict[str, Any]]:
    finite = table.replace([np.inf, -np.inf], np.nan)
    lines: list[dict[str, Any]] = finite.astype(object).where(finite.notna(), None).to_dict("records")
    return lines


def drivers(model: Model, rows: Cohort) -> Drivers:
    leaks = list(dict.fromkeys([*model.leaks, *rows.leaks]))
    found: Drivers = {
        "importance": records(model.importance(rows)),
        "task": model.task.describe(),
        "leak": leak_warning(leaks) if leaks else None,
    }
    if estimated := model.odds_ratios_and_caveat():
        found["odds_ratios"], found["odds_ratio_caveat"] = records(estimated[0]), estimated[1]
    return found


def _mean_of(figures: list[Figures]) -> Figures:
    known = {name: [value for one in figures if (value := one[name]) is not None] for name in figures[0]}
    return {name: float(np.mean(values)) if values else None for name, values in known.items()}


def _versions(federated: Scored, baselines: Baselines) -> dict[str, list[Scored]]:
    found = {
        "local_mean": list(baselines.local.values()),
        "federated": [federated],
        "pooled": [baselines.pooled] if baselines.pooled else [],
    }
    return {name: models for name, models in found.items() if models}


def headline(federated: Scored, baselines: Baselines, labels: Array) -> Headline:
    means = {
        name: _mean_of([m.figures(labels) for m in models]) for name, models in _versions(federated, baselines).items()
    }
    return {
        "local_mean": means.get("local_mean"),
        "federated": means["federated"],
        "pooled": means.get("pooled"),
        "local": {name: model.figures(labels) for name, model in baselines.local.items()},
    }


def _in_top(probabilities: Array, share: float) -> Array:
    """For each row, whether it is in the top `share` by risk. Rows that tie at the edge each count in part."""
    _, level, tied = np.unique(-probabilities, return_inverse=True, return_counts=True)
    places_left = np.ceil(share * len(probabilities)) - (tied.cumsum() - tied)
    parts: Array = (places_left / tied).clip(0, 1)[level]
    return parts


def _resampled(models: list[Scored], labels: Array, comparable: list[list[Array]], draws: Array) -> Array:
    """For each model, the `_COMPARED` figures under each line of `draws`, which says how often each test row counts.

    `comparable` has, for each feature, the rows of each of its groups.
    """
    events = labels == 1
    weights = draws[:, events].astype(float)
    members = [np.array(groups)[:, events] for groups in comparable]
    all_events, groups_events = np.maximum(weights.sum(axis=1), 1), [np.maximum(one @ weights.T, 1) for one in members]

    def figures(model: Scored) -> Array:
        top_tenth, top_fifth = (_in_top(model.probabilities, share)[events] for share in (0.1, 0.2))
        caught = [weights @ top / all_events for top in (top_tenth, top_fifth)]
        # At the same workload for every model: one that flags nearly everyone would look fair at its own threshold.
        recalls = [(one * top_fifth) @ weights.T / total for one, total in zip(members, groups_events, strict=True)]
        gap = np.mean([np.ptp(one, axis=0) for one in recalls], axis=0) if recalls else np.full(len(draws), np.nan)
        return np.column_stack([*Ranking(model.probabilities, labels).resampled(draws), *caught, gap])

    return np.array([figures(model) for model in models])


def _feature_of(group: str, titles: list[str]) -> str:
    """A group's name is its feature's title, a colon, and a level. The title may hold a colon too."""
    return max((title for title in titles if group.startswith(f"{title}: ")), key=len)


def analyse(federated: Scored, baselines: Baselines, test: Cohort, sizes: dict[str, int], homes: Array) -> Analysis:
    labels, versions, all_groups = test.labels, _versions(federated, baselines), test.groups()

    def publishable(rows: Array) -> bool:
        return is_publishable(int(rows.sum()), int(labels[rows].sum()))

    groups = {name: rows for name, rows in all_groups.items() if publishable(rows)}
    titles = test.task.describe()["groups"]
    features = {name: _feature_of(name, titles) for name in all_groups}
    by_feature = {title: [rows for name, rows in groups.items() if features[name] == title] for title in titles}
    comparable = {title: own for title, own in by_feature.items() if len(own) > 1}
    draws = patient_draws(test.patients, 500 if len(baselines.local) <= 20 else 200)
    samples = {name: _resampled(models, labels, [*comparable.values()], draws) for name, models in versions.items()}
    means, ours = {name: stack.mean(axis=0) for name, stack in samples.items()}, samples["federated"][0]
    gains = dict(zip(baselines.local, samples.get("local_mean", ()), strict=True))

    is_enough = can_judge(test)

    def group_line(name: str, rows: Array) -> dict[str, Any]:
        if name not in groups:
            return {"group": name, "feature": features[name], "suppressed": True}
        found = {version: _mean_of([m.figures(labels, rows) for m in models]) for version, models in versions.items()}
        shown = {version: {figure: one[figure] for figure in _GROUP_FIGURES} for version, one in found.items()}
        return {"group": name, "feature": features[name], "suppressed": False, "rows": secure_count(rows.sum())} | shown

    def clinic_line(name: str, size: int) -> ClinicLine:
        own, local = homes == name, baselines.local.get(name)
        at_home = {"federated": federated, "local": local} if publishable(own) else {}
        return {
            "clinic": name,
            "rows": size,
            "gain": interval(ours[:, 0] - gains[name][:, 0]) if local and is_enough else None,
            "own_patients": {who: m.figures(labels, own)["auroc"] for who, m in at_home.items() if m},
        }

    def mean_curves(curve: Callable[[Array, Array], Array]) -> dict[str, Any]:
        return {
            name: np.mean([curve(model.probabilities, labels) for model in models], axis=0).tolist()
            for name, models in versions.items()
        }

    slope = curves.calibration_slope(federated.probabilities, labels, test.patients) if is_enough else None
    return {
        "resamples": len(draws) - 1,
        "too_few_rows": not is_enough,
        "compared": {
            name: dict(zip(_COMPARED, listed(mean[0]), strict=True)) if is_enough else dict.fromkeys(_COMPARED)
            for name, mean in means.items()
        },
        "auroc": {name: interval(mean[:, 0]) if is_enough else None for name, mean in means.items()},
        "differences": {
            name: {
                figure: interval(column) if is_enough else None
                for figure, column in zip(_COMPARED, (ours - mean).T, strict=True)
            }
            for name, mean in means.items()
            if name != "federated"
        },
        "groups": [group_line(name, rows) for name, rows in all_groups.items()],
        "compared_by": list(comparable),
        "clinics": [clinic_line(name, size) for name, size in sizes.items()],
        "calibration": mean_curves(curves.calibration),
        "calibration_slope": slope,
        "decision": {
            "thresholds": curves.decision_thresholds(labels).tolist(),
            "everyone": curves.net_benefit(np.ones(len(labels)), labels).tolist(),
            **mean_curves(curves.net_benefit),
        },
        "roc": {"false_positive_rates": curves.FALSE_POSITIVE_RATES.tolist(), **mean_curves(curves.roc)},
    }
