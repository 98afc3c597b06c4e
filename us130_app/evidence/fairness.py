"""Each group against everyone else, and the group that the global model serves worst."""

from functools import partial

import numpy as np
from scipy.special import ndtri

from aggregators.kernels.devices import Array
from clients.targets.terms import Figure
from clients.tasks.cohort import Cohort
from us130_app.evidence.findings import Contrast, Fairness, GroupContrasts

RECALL = "recall"
_FALSE_ALARMS = 0.05


def _ratio(top: Array, bottom: Array, rows: Array) -> tuple[float, Array]:
    """The ratio of two sums over these rows, and how far each row moves it."""
    total = max(float(bottom[rows].sum()), 1e-12)
    ratio = float(top[rows].sum()) / total
    return ratio, rows * (top - ratio * bottom) / total


def _error(influence: Array, patient: Array) -> float:
    """A patient's rows move a figure together, on whichever side they lie. So they are added before squaring."""
    return float(np.linalg.norm(np.bincount(patient, influence)))


def _recall(flagged: Array, events: Array, group: Array, patient: Array, z: float) -> Contrast:
    caught = flagged * events
    (own, own_influence), (others, others_influence) = (_ratio(caught, events, rows) for rows in (group, ~group))
    # A few events that are all missed show no spread at all. So the error is at least what equal recalls would give.
    overall = caught.sum() / events.sum()
    by_chance = np.sqrt(overall * (1 - overall) * (1 / events[group].sum() + 1 / events[~group].sum()))
    gap, margin = own - others, z * max(_error(own_influence - others_influence, patient), float(by_chance))
    return {
        "group": own,
        "others": others,
        "contrast": {"value": gap, "low": gap - margin, "high": gap + margin},
        "beyond_chance": gap + margin < 0,
    }


def _observed_expected(risks: Array, events: Array, group: Array, patient: Array, z: float) -> Contrast:
    (own, own_influence), (others, others_influence) = (_ratio(events, risks, rows) for rows in (group, ~group))
    margin = z * _error(own_influence / own - others_influence / others, patient)
    # Where the risks are absurdly small, the margin could overflow. It says nothing long before that.
    ratio, factor = own / others, float(np.exp(min(margin, 100)))
    return {
        "group": own,
        "others": others,
        "contrast": {"value": ratio, "low": ratio / factor, "high": ratio * factor},
        "beyond_chance": not ratio / factor <= 1 <= ratio * factor,
    }


def _observed_less_expected(predicted: Array, observed: Array, group: Array, patient: Array, z: float) -> Contrast:
    residuals, ones = observed - predicted, np.ones(len(group))
    (own, own_influence), (others, others_influence) = (_ratio(residuals, ones, rows) for rows in (group, ~group))
    gap, margin = own - others, z * _error(own_influence - others_influence, patient)
    return {
        "group": own,
        "others": others,
        "contrast": {"value": gap, "low": gap - margin, "high": gap + margin},
        "beyond_chance": abs(gap) > margin,
    }


def _worst(groups: dict[str, GroupContrasts], balance: Figure) -> tuple[str | None, str]:
    """The group, and the figure that shows it. What is beyond chance comes first, or a small group's luck hides it."""
    recalls = {name: own[RECALL] for name, own in groups.items() if RECALL in own}
    shortfall = {name: -recall["contrast"]["value"] for name, recall in recalls.items()}
    if missed := [name for name, recall in recalls.items() if recall["beyond_chance"]]:
        return max(missed, key=shortfall.__getitem__), RECALL
    # If a group differs from the rest, so does the rest from it. The worse off is the one further from the ideal.
    values = {name: own[balance.name]["group"] for name, own in groups.items()}
    misfit = {name: abs(np.log(value) if balance.ideal else value) for name, value in values.items()}
    misjudged = [name for name, own in groups.items() if own[balance.name]["beyond_chance"]]
    if misjudged or not recalls:
        return max(misjudged or groups, key=misfit.__getitem__), balance.name
    return max((name for name in groups if shortfall[name] > 0), key=shortfall.__getitem__, default=None), RECALL


def fairness(predicted: Array, flagged: Array, rows: Cohort) -> Fairness | None:
    """None if no group has rows enough, with as many others beside it. Only a yes-or-no outcome has a recall.

    Among many groups, some look badly served by luck. So the intervals are widened, by Bonferroni's rule, until the
    chance that any of them raises a false alarm is at most 5%.
    """
    target, outcomes, patient = rows.task.target, rows.outcomes, np.unique(rows.patients, return_inverse=True)[1]
    observed, balance = target.observed(outcomes).astype(float), target.terms.balance
    members = {
        name: group
        for name, group in rows.groups().items()
        if all(target.is_enough(outcomes.take(side)) and observed[side].any() for side in (group, ~group))
    }
    if not members:
        return None
    contrasts = {RECALL: partial(_recall, flagged)} if target.has_classes else {}
    contrasts[balance.name] = partial(_observed_expected if balance.ideal else _observed_less_expected, predicted)
    z = float(ndtri(1 - _FALSE_ALARMS / 2 / (len(contrasts) * len(members))))
    groups = {
        name: {figure: contrast(observed, group, patient, z) for figure, contrast in contrasts.items()}
        for name, group in members.items()
    }
    worst, figure = _worst(groups, balance)
    is_clear = any(contrast["beyond_chance"] for own in groups.values() for contrast in own.values())
    return {"worst": worst, "figure": figure, "beyond_chance": is_clear, "groups": groups}
