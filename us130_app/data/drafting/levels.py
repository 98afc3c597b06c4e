"""A category's levels, and their order."""

from collections import Counter

import numpy as np

from clients.tables.cells import is_no, is_yes
from clients.tables.numbers import is_number, spelling
from clients.tasks.features import MAX_NAME, Category
from us130_app.data.drafting.remarks import LeftOut
from us130_app.data.drafting.sample import SampleColumn

MOST_LEVELS = 30
#: Everyone sees the levels, so a value that only a few patients have is not written down.
MIN_LEVEL_ROWS = 5
#: Odds ratios are easiest to read against the patients who do not have the thing.
_ABSENT = ("-", "none", "no", "never", "negative", "neg", "absent", "normal", "unchecked")
_GRADES = (*_ABSENT, "trace", "+", "1+", "++", "2+", "+++", "3+", "++++", "4+", "mild", "moderate", "severe")
_SEXES = {"m": "male", "f": "female"}


def is_checkbox(column: SampleColumn) -> bool:
    """Whether it has one answer, which could be a tick, and is empty in the other rows."""
    if len(column.counts) != 1 or not np.isnan(column.levels).any():
        return False
    [answer] = column.counts
    return is_yes(answer) or not (is_no(answer) or is_number(answer) or spelling(answer) in _ABSENT)


def _is_yes_or_no(answer: str) -> bool:
    return is_yes(answer) or is_no(answer) or spelling(answer) in ("checked", "unchecked")


def _synonyms(column: SampleColumn) -> list[list[str]]:
    """Its answers, with those that mean the same together, the commonest first."""
    is_binary = all(is_yes(answer) or is_no(answer) for answer in column.counts)
    groups: dict[object, list[str]] = {}
    for answer, _ in column.counts.most_common():
        key = spelling(answer)
        meaning = _SEXES.get(key, key) if {"sex", "gender"} & set(column.words) else key
        groups.setdefault(is_yes(answer) if is_binary else meaning, []).append(answer)
    return list(groups.values())


def _in_order(levels: list[str]) -> tuple[list[str], bool]:
    """With the reference first, and whether they are grades. `levels` starts with the commonest."""
    if all(level.removeprefix("-").isdecimal() for level in levels):
        return sorted(levels, key=int), False
    if len(levels) > 2 and all(spelling(level) in _GRADES for level in levels):
        return sorted(levels, key=lambda level: _GRADES.index(spelling(level))), True
    return sorted(levels, key=lambda level: not (is_no(level) or spelling(level) in _ABSENT)), False


def _listed(counts: Counter[str]) -> tuple[list[str], list[str]]:
    """The levels, the commonest first, and what becomes of the other values."""
    # That a question can be answered with yes or no tells nothing of any patient.
    least = 1 if all(map(_is_yes_or_no, counts)) else MIN_LEVEL_ROWS
    common = [level for level, rows in counts.most_common() if rows >= least]
    writable = [level for level in common if len(level) <= MAX_NAME and level.isprintable()]
    levels = writable[:MOST_LEVELS]
    causes = {
        f"values with under {MIN_LEVEL_ROWS} rows": len(common) < len(counts),
        f"values that are not one line of at most {MAX_NAME} characters": len(writable) < len(common),
        f"values beyond the {MOST_LEVELS} commonest": len(levels) < len(writable),
    }
    unlisted = ", and ".join(cause for cause, applies in causes.items() if applies)
    if 2 * sum(counts[level] for level in levels) < counts.total():
        raise LeftOut(f"it has, in most rows, {unlisted}, which are not listed; if they are no free text, group them")
    return levels, [f"it has {unlisted}, which are not listed and count as 'other'"] if unlisted else []


def draft_category(column: SampleColumn) -> tuple[Category, list[str]]:
    """The feature, and what to say of it."""
    synonyms = {group[0]: group for group in _synonyms(column)}
    counts = Counter({level: sum(column.counts[answer] for answer in group) for level, group in synonyms.items()})
    levels, said = _listed(counts)
    if is_checkbox(column):
        said.append(
            "it has one value and empty cells, as a checkbox has, so an empty cell counts as no; "
            "if it means 'not recorded', delete the line `empty` in its section"
        )
        return Category(column.name, ["no", *levels], empty="no"), said
    spellings = {level: synonyms[level][1:] for level in levels if synonyms[level][1:]}
    if spellings:
        merged = "; ".join(" = ".join(synonyms[level]) for level in spellings)
        said.append(f"it has values that are taken to mean the same ({merged})")
    written = {
        cell.strip() for cell, answer in zip(column.cells, column.answers, strict=True) if answer in column.texts
    }
    if len(written) > len(column.texts):
        said.append("it has values that differ only in case, spacing or a full stop, which count as one")
    for level in levels:
        if spelling(level) in ("none", "-"):
            said.append(
                f"it has '{level}' as a level, apart from empty cells; "
                "if that means 'not recorded', move it from `levels` to `missing`"
            )
    levels, are_grades = _in_order(levels)
    if are_grades:
        said.append("it seems to hold grades, so its levels are put in order")
    return Category(column.name, levels, spellings=spellings, ordered=are_grades), said
