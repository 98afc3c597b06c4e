"""Screening, as a clinic sees it: when to ask for it, and what the places in its findings are called."""

from typing import Any

import numpy as np

from aggregators.pipeline.aggregator import Aggregator
from aggregators.pipeline.contract import Contract
from aggregators.pipeline.screening import SCREEN
from clients.errors import InputError
from clients.tasks.features import Category
from clients.tasks.task import Task


def obstacle_to_screening(task: Task, contract: Contract) -> str | None:
    """The vote's thresholds are in log-odds, and its false alarms were measured with one intercept for all."""
    if not task.target.has_classes:
        return f"its vote is made for a yes-or-no outcome, and this task has {task.target.terms.outcome}"
    return "its vote is not made for site_effects" if contract.options.get("site_effects") else None


def require_screenable(task: Task, contract: Contract) -> None:
    if contract.options.get(SCREEN, "off") != "off" and (cause := obstacle_to_screening(task, contract)):
        raise InputError(f"option screen: {cause}; leave it out, or train the model linear with a rule such as median")


def with_warnings(wishes: dict[str, Any], aggregator: Aggregator[Any, Any], contract: Contract) -> dict[str, Any]:
    """The wishes with `screen=warn`, if nobody has set that option and it costs no further exchange."""
    if SCREEN not in contract.options or SCREEN in contract.pinned | wishes.keys():
        return wishes
    warning = wishes | {SCREEN: "warn"}
    return warning if aggregator.contract(warning).setup == contract.setup else wishes


def place_names(task: Task, family: str | None) -> list[str]:
    """The names of the columns, or of boosting's bins, as a family of payload counts them."""
    if family != "histograms":
        return ["the intercept", *task.column_names] if family == "hessian" else list(task.column_names)
    names = []
    for feature in task.features:
        if isinstance(feature, Category):
            levels = feature.binned(np.arange(feature.bins)).argsort()
            names += [f"{feature.title}: {feature.levels[level]}" for level in levels]
        else:
            names += [f"{feature.title}: not recorded", *[f"{feature.title}: some values"] * (feature.bins - 1)]
    return names
