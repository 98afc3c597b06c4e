"""Which of the outcome's values mean yes."""

import numpy as np

from aggregators.errors import printable
from aggregators.kernels.devices import Array
from clients.errors import InputError
from clients.tables.cells import is_no, is_yes
from clients.tables.numbers import spelling
from us130_app.data.drafting.levels import MOST_LEVELS
from us130_app.data.drafting.sample import SampleColumn

_POSITIVE, _NEGATIVE = ("+", "pos", "positive", "checked"), ("-", "neg", "negative", "unchecked")


def _means_yes(value: str) -> bool:
    return is_yes(value) or spelling(value) in _POSITIVE


def _shown(column: SampleColumn) -> str:
    values = sorted(column.counts)
    if not column.texts:
        values.sort(key=lambda value: column.numbers[column.first_row(value)])
    return printable(", ".join(values[:12]), 300) + (", ..." if len(values) > 12 else "")


def _not_yes_or_no(column: SampleColumn) -> InputError:
    name, count = printable(column.name), len(column.counts)
    if count < 2:
        held = f"only {_shown(column)}" if count else "no value"
        return InputError(
            f"--outcome: {name} holds {held}, and the sample needs both yes and no; "
            "a row with an empty cell has no outcome, so if that means no, write no into it"
        )
    if count > 2 and column.is_numeric:
        listing = "list the numbers that mean yes, as in --positive 3,4, or " if count <= MOST_LEVELS else ""
        return InputError(
            f"--outcome: {name} holds {count} different numbers, but the only kind of outcome is yes-or-no: a "
            f"measurement, a count or a time to an event cannot be predicted. To make it yes-or-no, {listing}add a "
            f"column that says whether {name} is above a cut-off of your choice"
        )
    if count > MOST_LEVELS:
        return InputError(
            f"--outcome: {name} holds {count} different values, but the only kind of outcome is yes-or-no; "
            "choose another column, or add one that says yes or no"
        )
    return InputError(f"--outcome: {name} holds {_shown(column)}; say which mean yes, with --positive")


def draft_outcome(column: SampleColumn, chosen: list[str]) -> tuple[list[str], list[str]]:
    """Its positive and its negative values. `chosen` are those that the user gave as --positive."""
    values = sorted(column.counts)
    is_plain = all(_means_yes(value) or is_no(value) or spelling(value) in _NEGATIVE for value in values)
    if not 2 <= len(values) <= MOST_LEVELS or not (chosen or is_plain):
        raise _not_yes_or_no(column)
    known = set(map(spelling, values))
    if len(chosen) == 1 and spelling(chosen[0]) not in known:
        chosen = chosen[0].split(",")
    if strangers := [value for value in chosen if spelling(value) not in known]:
        raise InputError(
            f"--positive: no row has the outcome '{printable(strangers[0], 40)}'; choose from {_shown(column)}"
        )
    wanted = set(map(spelling, chosen))
    # Whoever chooses Yes means Y and TRUE too, unless those are codes among others.
    if is_plain:
        wanted |= {spelling(value) for value in values if _means_yes(value) in (set(map(_means_yes, chosen)) or {True})}
    positive = [value for value in values if spelling(value) in wanted]
    if len(positive) in (0, len(values)):
        raise InputError(f"--outcome: all of {_shown(column)} would mean the same; the sample needs both yes and no")
    return positive, [value for value in values if value not in positive]


def labels_of(column: SampleColumn, positive: list[str]) -> Array:
    """Each row's outcome as 1 or 0, and -1 if it is unknown."""
    labels: Array = np.array([int(answer in positive) if answer else -1 for answer in column.answers])[column.codes]
    return labels
