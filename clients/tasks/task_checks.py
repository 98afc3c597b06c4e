"""What a task must satisfy. Each check raises `InputError` with the cause and the fix."""

from typing import TYPE_CHECKING

import numpy as np

from aggregators.errors import printable
from clients.errors import InputError
from clients.tables.header import plain_name
from clients.tables.numbers import spelling

if TYPE_CHECKING:
    from clients.tasks.task import Task

#: Exact logistic regression sends a square matrix of this size.
MAX_DESIGN_COLUMNS = 4000
#: The `metrics` aggregator takes 64 groups, one of which is everyone.
MAX_GROUPS = 63


def check_task(task: "Task") -> None:
    _check_outcome(task)
    _check_features(task)
    _check_groups(task)


def _check_outcome(task: "Task") -> None:
    if task.outcome is None or task.row_id is None:
        raise InputError("outcome and row_id: each must name a column")
    if task.negative and not task.positive:
        raise InputError("the outcome has `negative` values but no `positive` ones; list both")
    if both := [value for value in task.positive if spelling(value) in map(spelling, task.negative)]:
        raise InputError(f"the outcome's value '{both[0]}' is both positive and negative; keep one")


def _check_features(task: "Task") -> None:
    if not task.features:
        raise InputError("a task needs at least one feature")
    uses = [(column, f"the {role}") for role, column in task.roles.items() if role != "site"]
    for features in (task.features, task.auxiliary):
        taken: dict[str, str] = {}
        for column, use in uses + [(feature.column, "a feature") for feature in features]:
            names = {plain_name(name) for name in task.names_of(column)}
            if clash := names & taken.keys():
                raise InputError(
                    f"column {column} is both {taken[clash.pop()]} and {use}; a column can have one use, "
                    "and names count as equal whatever their case and punctuation"
                )
            taken |= dict.fromkeys(names, use)
    if task.site and plain_name(task.site) in map(plain_name, task.names_of(task.outcome)):
        raise InputError(f"column {task.site} is both the outcome and the site; a column can have one use")
    titles = [feature.title for feature in task.features]
    if len(set(titles)) < len(titles):
        raise InputError(f"two features have the title '{max(titles, key=titles.count)}'; give one another title")
    if len(task.column_names) > MAX_DESIGN_COLUMNS:
        raise InputError(
            f"the features make {len(task.column_names):,} columns, and the limit is {MAX_DESIGN_COLUMNS:,}; "
            "use fewer features or levels"
        )


def _check_groups(task: "Task") -> None:
    known = {feature.column: feature for feature in (*task.features, *task.auxiliary)}
    if strangers := [column for column in task.groups if column not in known]:
        raise InputError(f"groups: {strangers[0]} is not a feature; choose from {printable(', '.join(known), 500)}")
    if (count := sum(len(known[column].groups(np.zeros(0))) for column in task.groups)) > MAX_GROUPS:
        raise InputError(f"groups: these features make {count} groups, and the limit is {MAX_GROUPS}; list fewer")
