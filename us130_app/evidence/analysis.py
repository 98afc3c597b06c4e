"""The models compared on all test rows, as plain JSON values. Under folds, the training rows take their place."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import harmonic_mean
from typing import Any

import numpy as np
import pandas as pd

from aggregators.kernels.devices import Array
from aggregators.sdk import secure_count
from clients.model.model import Model
from clients.targets.base import Target
from clients.targets.terms import OBSERVED_OVER_EXPECTED, Terms
from clients.tasks.cohort import Cohort
from clients.tasks.derivation import leak_warning
from us130_app.evidence import curves, flagging
from us130_app.evidence.bootstrap import interval, patient_draws
from us130_app.evidence.findings import Analysis, ClinicLine, Drivers, Figures, Headline, Interval, effect_keys

#: By figure, its value under each resample.
Resamples = dict[str, Array]
#: Where no rows are flagged, fairness is judged by how far the groups' errors lie apart.
ERROR_GAP = "error_gap"
_MIN_PATIENTS = 20


def group_figures(target: type[Target]) -> tuple[str, ...]:
    terms = target.terms
    return flagging.GROUP_FIGURES if target.has_classes else (terms.lead.name, terms.error.name, terms.balance.name)


def enough(rows: str, terms: Terms) -> str:
    """What `can_judge` asks for, as the end of a sentence. `rows` is what the sentence calls them."""
    return f"that takes 100 {rows} of at least {_MIN_PATIENTS} patients, with {terms.enough}"


def can_judge(test: Cohort) -> bool:
    """On a handful of patients or events, chance looks like a clear difference, even to the bootstrap."""
    return test.task.target.is_enough(test.outcomes) and len(np.unique(test.patients)) >= _MIN_PATIENTS


@dataclass(frozen=True)
class Scored:
    """One model's predictions for the test rows."""

    probabilities: Array
    #: The risk from which a row is flagged. Each fold's model has its own, so under folds there is one for each row.
    threshold: float | Array

    @classmethod
    def of(cls, model: Model, test: Cohort) -> "Scored":
        return cls(model.predictions(test) if len(test) else np.zeros(0), model.calibration.threshold)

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

    def figures(self, test: Cohort, rows: Array | slice = slice(None)) -> Figures:
        part = self.take(rows)
        return test.task.target.figures(part.probabilities, test.outcomes.take(rows), part.threshold)

    def lead(self, test: Cohort) -> float:
        return test.task.target.lead(self.probabilities, test.outcomes)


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
        "kind": model.task.kind,
        "importance": records(model.importance(rows)),
        "task": model.task.describe(),
        "leak": leak_warning(leaks) if leaks else None,
    }
    if estimated := model.effects_and_caveat():
        keys = effect_keys(model.task.target.terms)
        found.update(dict(zip(keys, (records(estimated[0]), estimated[1]), strict=True)))  # type: ignore[typeddict-item]
    return found


def _mean_of(figures: list[Figures]) -> Figures:
    known = {name: [value for one in figures if (value := one[name]) is not None] for name in figures[0]}
    means = {name: float(np.mean(values)) if values else None for name, values in known.items()}
    # One model that expects nearly nothing would swamp a mean of ratios. So it is the expectations that are averaged.
    if ratios := known.get(name := OBSERVED_OVER_EXPECTED.name):
        means[name] = harmonic_mean(ratios)
    return means


def _versions(federated: Scored, baselines: Baselines) -> dict[str, list[Scored]]:
    found = {
        "local_mean": list(baselines.local.values()),
        "federated": [federated],
        "pooled": [baselines.pooled] if baselines.pooled else [],
    }
    return {name: models for name, models in found.items() if models}


def headline(federated: Scored, baselines: Baselines, test: Cohort) -> Headline:
    means = {
        name: _mean_of([m.figures(test) for m in models]) for name, models in _versions(federated, baselines).items()
    }
    return {
        "local_mean": means.get("local_mean"),
        "federated": means["federated"],
        "pooled": means.get("pooled"),
        "local": {name: model.figures(test) for name, model in baselines.local.items()},
    }


def _feature_of(group: str, titles: list[str]) -> str:
    """A group's name is its feature's title, a colon, and a level. The title may hold a colon too."""
    return max((title for title in titles if group.startswith(f"{title}: ")), key=len)


def _error_gaps(models: list[Scored], test: Cohort, comparable: list[list[Array]], draws: Array) -> list[Resamples]:
    """For each model, how far the groups' errors lie apart, averaged over the features."""
    target = test.task.target

    def error(model: Scored, rows: Array) -> Array:
        resampled = target.resampled(model.probabilities[rows], test.outcomes.take(rows), draws[:, rows])
        return resampled[target.terms.error.name]

    def gap(model: Scored) -> Array:
        gaps = [np.ptp([error(model, rows) for rows in groups], axis=0) for groups in comparable]
        return np.mean(gaps, axis=0) if gaps else np.full(len(draws), np.nan)

    return [{ERROR_GAP: gap(model)} for model in models]


def _resampled(models: list[Scored], test: Cohort, comparable: list[list[Array]], draws: Array) -> dict[str, Array]:
    """By figure, a line for each model, and a column for each line of `draws`, which says how often each row counts.

    `comparable` has, for each feature, the rows of each of its groups.
    """
    target = test.task.target
    if target.has_classes:
        further = flagging.resampled([model.probabilities for model in models], test.labels, comparable, draws)
    else:
        further = _error_gaps(models, test, comparable, draws)
    own = [target.resampled(model.probabilities, test.outcomes, draws) for model in models]
    by_name = {figure.name: np.array([one[figure.name] for one in own]) for figure in target.terms.figures}
    return by_name | {name: np.array([one[name] for one in further]) for name in further[0]}


def analyse(federated: Scored, baselines: Baselines, test: Cohort, sizes: dict[str, int], homes: Array) -> Analysis:
    target, versions, all_groups = test.task.target, _versions(federated, baselines), test.groups()
    lead, is_enough = target.terms.lead.name, can_judge(test)

    def publishable(rows: Array) -> bool:
        return target.is_enough(test.outcomes.take(rows))

    groups = {name: rows for name, rows in all_groups.items() if publishable(rows)}
    titles = test.task.describe()["groups"]
    features = {name: _feature_of(name, titles) for name in all_groups}
    by_feature = {title: [rows for name, rows in groups.items() if features[name] == title] for title in titles}
    comparable = {title: own for title, own in by_feature.items() if len(own) > 1}
    draws = patient_draws(test.patients, 500 if len(baselines.local) <= 20 else 200)
    samples = {name: _resampled(models, test, [*comparable.values()], draws) for name, models in versions.items()}
    means = {name: {figure: lines.mean(axis=0) for figure, lines in own.items()} for name, own in samples.items()}
    ours = means["federated"]
    local_leads = dict(zip(baselines.local, samples["local_mean"][lead] if baselines.local else (), strict=True))

    def shown(resamples: Array) -> Interval | None:
        return interval(resamples) if is_enough else None

    def group_line(name: str, rows: Array) -> dict[str, Any]:
        if name not in groups:
            return {"group": name, "feature": features[name], "suppressed": True}
        found = {version: _mean_of([m.figures(test, rows) for m in models]) for version, models in versions.items()}
        kept = {
            version: {figure: one[figure] for figure in group_figures(type(target))} for version, one in found.items()
        }
        return {"group": name, "feature": features[name], "suppressed": False, "rows": secure_count(rows.sum())} | kept

    def clinic_line(name: str, size: int) -> ClinicLine:
        own, local = homes == name, baselines.local.get(name)
        at_home = {"federated": federated, "local": local} if publishable(own) else {}
        return {
            "clinic": name,
            "rows": size,
            "gain": shown(ours[lead] - local_leads[name]) if local else None,
            "own_patients": {who: m.figures(test, own)[lead] for who, m in at_home.items() if m},
        }

    def mean_curves(curve: Callable[[Array, Array], Array], observed: Array = test.labels) -> dict[str, Any]:
        return {
            name: np.mean([curve(model.probabilities, observed) for model in models], axis=0).tolist()
            for name, models in versions.items()
        }

    leads = {name: shown(mean[lead]) for name, mean in means.items()}
    found: Analysis = {
        "resamples": len(draws) - 1,
        "too_few_rows": not is_enough,
        "compared": {
            name: dict(zip(mean, listed(one[0] if is_enough else np.nan for one in mean.values()), strict=True))
            for name, mean in means.items()
        },
        "lead": leads,
        lead: leads,  # type: ignore[misc]
        "differences": {
            name: {figure: shown(ours[figure] - theirs) for figure, theirs in mean.items()}
            for name, mean in means.items()
            if name != "federated"
        },
        "groups": [group_line(name, rows) for name, rows in all_groups.items()],
        "compared_by": list(comparable),
        "clinics": [clinic_line(name, size) for name, size in sizes.items()],
        "calibration": mean_curves(curves.calibration, target.observed(test.outcomes)),
    }
    if target.has_classes:
        labels = test.labels
        slope = curves.calibration_slope(federated.probabilities, labels, test.patients) if is_enough else None
        found["calibration_slope"] = slope
        found["decision"] = {
            "thresholds": curves.decision_thresholds(labels).tolist(),
            "everyone": curves.net_benefit(np.ones(len(labels)), labels).tolist(),
            **mean_curves(curves.net_benefit),
        }
        found["roc"] = {"false_positive_rates": curves.FALSE_POSITIVE_RATES.tolist(), **mean_curves(curves.roc)}
    return found
