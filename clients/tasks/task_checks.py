"""What a task must satisfy. Each check raises `InputError` with the cause and the fix."""

import numpy as np

from aggregators.errors import printable
from clients.errors import InputError
from clients.tables.header import exact_name, plain_name
from clients.tasks.features import Rate
from clients.tasks.layout import Layout

#: Exact logistic regression sends a square matrix of this size.
MAX_DESIGN_COLUMNS = 4000
#: The `metrics` aggregator takes 64 groups, one of which is everyone.
MAX_GROUPS = 63
#: Each rate adds up to 2 MB to a clinic's payload.
MAX_RATES = 32


def check_task(task: Layout) -> None:
    _check_outcome(task)
    _check_features(task)
    _check_rates(task)
    _check_groups(task)
    if task.decimal not in (None, ".", ","):
        raise InputError(f'decimal: must be "." or ",", not {printable(task.decimal, 40)}')


def _check_outcome(task: Layout) -> None:
    if task.outcome is None or task.row_id is None:
        raise InputError("outcome and row_id: each must name a column")
    if not task.target.has_classes and task.rates:
        raise InputError(
            f"feature {next(iter(task.rates.values())).title}: a rate is a share of yes, and so needs a yes-or-no "
            "outcome; leave it out, or make its commonest codes a category"
        )


def _check_features(task: Layout) -> None:
    if not task.features:
        raise InputError("a task needs at least one feature")
    uses = [(column, f"the {role}") for role, column in task.roles.items() if role != "site"]
    # Two features may have names that are nearly alike, as T and t, or BL.AA and BL..AA. But a column with other names
    # takes every spelling of them, and "Died" beside the outcome "died" is a slip.
    several = [names for names in map(task.names_of, task.columns_read) if len(names) > 1]
    aliases, roles = {plain_name(name) for names in several for name in names}, {name.casefold() for name, _ in uses}

    def key(name: str) -> str:
        if plain_name(name) in aliases:
            return plain_name(name)
        return name.casefold() if name.casefold() in roles else exact_name(name)

    for features in (task.features, task.auxiliary):
        taken: dict[str, str] = {}
        for column, use in uses + [(feature.column, "a feature") for feature in features]:
            names = set(map(key, task.names_of(column)))
            if clash := names & taken.keys():
                raise InputError(f"column {column} is both {taken[clash.pop()]} and {use}; a column can have one use")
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


def _check_rates(task: Layout) -> None:
    if len(task.rates) > MAX_RATES:
        raise InputError(f"the task has {len(task.rates)} rates, and the limit is {MAX_RATES}; use fewer")
    if any(isinstance(feature, Rate) for feature in task.auxiliary):
        raise InputError("auxiliary: a rate can only be a feature; describe the column as a category")
    roles = {plain_name(name): role for role, column in task.roles.items() for name in task.names_of(column)}
    for rate in task.rates.values():
        if rate.column in task.groups:
            raise InputError(f"groups: {rate.column} is a rate, which has no groups; list a category or a number")
        for column in rate.columns:
            if (role := roles.get(plain_name(column), "site")) != "site":
                raise InputError(f"column {column} is both the {role} and in a rate; a column can have one use")


def _check_groups(task: Layout) -> None:
    known = {feature.column: feature for feature in (*task.features, *task.auxiliary)}
    if strangers := [column for column in task.groups if column not in known]:
        raise InputError(f"groups: {strangers[0]} is not a feature; choose from {printable(', '.join(known), 500)}")
    if (count := sum(len(known[column].groups(np.zeros(0))) for column in task.groups)) > MAX_GROUPS:
        raise InputError(f"groups: these features make {count} groups, and the limit is {MAX_GROUPS}; list fewer")
