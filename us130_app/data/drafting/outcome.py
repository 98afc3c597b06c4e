"""The outcome's part of a draft: which of its values mean yes, or how its numbers are scaled."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from aggregators.errors import printable
from aggregators.kernels.devices import Array
from clients.errors import InputError
from clients.tables.cells import is_no, is_yes
from clients.tables.numbers import spelling
from clients.targets.base import Outcomes, Target
from clients.targets.catalogue import TARGETS, target_named
from clients.targets.reading import read_times
from us130_app.data.drafting.kinds import is_word_for_missing
from us130_app.data.drafting.levels import MOST_LEVELS
from us130_app.data.drafting.measurements import draft_number
from us130_app.data.drafting.sample import Sample, SampleColumn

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
            f"--outcome: {name} holds {count} different numbers, and so is not yes-or-no. For a measurement or a "
            "count, add --kind continuous or --kind count. If it is a time, give it as --time, with --kind survival "
            f"and the event's column as --outcome. To make it yes-or-no, {listing}add a column that says whether "
            f"{name} is above a cut-off of your choice"
        )
    if count > MOST_LEVELS:
        return InputError(
            f"--outcome: {name} holds {count} different values, and so is not yes-or-no; "
            "choose another column, or add one that says yes or no"
        )
    return InputError(f"--outcome: {name} holds {_shown(column)}; say which mean yes, with --positive")


def _yes_and_no(column: SampleColumn, chosen: list[str]) -> tuple[list[str], list[str]]:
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


def _codes(column: SampleColumn) -> tuple[str, ...]:
    """The numbers and words in a column of numbers that seem to stand for "not recorded"."""
    if not column.is_numeric or len(np.unique(numbers := column.numbers[~np.isnan(column.numbers)])) < 2:
        raise InputError(
            f"--outcome: {printable(column.name)} holds {_shown(column) or 'no value'}, and this kind of outcome needs "
            "different numbers; choose another column, or leave out --kind for yes or no"
        )
    words = [text for text in column.texts if is_word_for_missing(column, text)]
    return tuple(map(str, draft_number(column.name, numbers, words)[0].missing))


def _outcomes(sample: Sample, target: Target) -> Outcomes:
    """As a run reads them, so that a cell that it would refuse is refused here."""
    labels, times = [], []
    for table in (replace(table, decimal=sample.decimal) for table in sample.tables):
        outcome, timed = (
            table.find(name) if name else None for name in (target.outcome, target.time or target.exposure)
        )
        labels.append(target.read(table, outcome, []) if outcome else np.full(len(table), -1))
        times.append(read_times(table, timed, []) if timed else np.full(len(table), np.nan))
    return Outcomes(np.concatenate(labels), np.concatenate(times) if target.time or target.exposure else None)


def draft_outcome(
    sample: Sample, title: str, kind: str, positive: list[str], columns: Mapping[str, str]
) -> tuple[Target, Outcomes, Array]:
    """The target, the known outcomes, and for each row 1 if its outcome is high, 0 if not, and -1 if it is unknown.

    `positive` has what the user gave as --positive, and `columns` the --time or the --exposure.
    """
    kind_of_target, column = target_named(kind), sample.column(title)
    keys: dict[str, Any] = {**columns, "positive": tuple(positive)}
    if strangers := [key for key, value in keys.items() if value and key not in kind_of_target.keys]:
        kinds = [name for name, other in TARGETS.items() if strangers[0] in other.keys]
        raise InputError(
            f"--{strangers[0]}: {kind_of_target.terms.outcome} has none; "
            f"leave it out, or add --kind {' or '.join(kinds)}"
        )
    if "time" in kind_of_target.keys and "time" not in columns:
        raise InputError(f"--kind {kind}: add --time, with the column of the time until the event or until last seen")
    if "positive" in kind_of_target.keys:
        keys["positive"], keys["negative"] = map(tuple, _yes_and_no(column, positive))
    else:
        keys["missing"] = _codes(column)
    target = kind_of_target(title, **keys)
    outcomes = _outcomes(sample, target)
    is_known = ~target.unknown(outcomes.labels) & (outcomes.times is None or ~np.isnan(outcomes.times))
    if not target.varies(known := outcomes.take(is_known)):
        raise InputError(f"--outcome: the sample's complete rows need {target.terms.variety}; give more data")
    target = replace(target, **target.drafted(known))  # type: ignore[arg-type]
    return target, known, np.where(is_known, target.is_high(outcomes), -1)
