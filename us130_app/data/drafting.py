"""`us130 new-task`: a first task file, drafted from a sample of the table."""

import re
import textwrap
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from aggregators.errors import printable
from aggregators.kernels.devices import Array
from clients.errors import InputError
from clients.storage import write_atomically
from clients.tables import cells
from clients.tables.header import Header, plain_name
from clients.tables.numbers import number_reader, spelling
from clients.tables.table import Column, Table, read_table
from clients.tasks.encoder import for_training
from clients.tasks.features import MAX_NAME, Category, Feature, Number
from clients.tasks.task import Task
from clients.tasks.task_file import task_content
from us130_app.data.dataset import Data, find_rows

#: A column of whole numbers with no more values than this holds codes, such as four kinds of chest pain.
_MOST_CODES = 5
_MOST_LEVELS = 30
#: Everyone sees the levels, so a value that only a few patients have is not written down.
MIN_LEVEL_ROWS = 5
_USUAL_CODES = (0, -1, -9, -99, -999, 99, 999, 9999)
_ID_WORDS = {"id", "uid", "uuid", "identifier", "nbr", "nr", "mrn", "ssn", "index", "key", "name", "surname"}
_ID_NAMES = re.compile(r"(patient|subject|record|case|row|encounter|visit)(id|no|number|num)?")
_DATE = re.compile(r"[0-9]{1,4}([-/.])([0-9]{1,2}|[a-z]{3})\1[0-9]{2,4}.*")
_GROUPS = ("sex", "gender", "race", "ethnicity", "age")

DISCLOSURE = (
    "The levels, centres and units come from the sample, and everyone who gets this file, a model or a report will see "
    "them. Check that they give no patient away."
)
_GUIDE = """\
A task for `us130 run --task`. Every clinic needs the same file. Edit it freely:
- To leave a feature out, delete its section, and add its name to `ignore`.
- A number has a `centre` (a typical value) and a `unit` (about its spread). Odds ratios are for one unit.
- A category has `levels`. The first is the reference, and a value that is not listed counts as "other".
- `missing` lists codes that mean "not recorded", such as [0] or [-9]. Empty cells, ? and NA always do.
- `title` is the name in reports, and `groups` lists the features by which fairness is reported.
- Keep only what is known at the moment of predicting: anything recorded later gives the outcome away."""


@dataclass(frozen=True)
class Choices:
    """What the user said of the table's columns."""

    outcome: str
    positive: list[str] = field(default_factory=list)
    site: str | None = None
    patient: str | None = None
    split: str | None = None
    features: list[str] = field(default_factory=list)


class _LeftOut(Exception):
    """Why a column is no feature."""


def _sample(data: Data, outcome: str) -> list[Table]:
    wanted = f"the outcome's column, {printable(outcome, 80)}"
    header = Header(frozenset([plain_name(outcome)]), 1, wanted, "check --outcome", keeps_all=True, min_width=2)
    _, producers, _ = find_rows(data, header)
    return [read_table(produce(), name, header) for name, produce in producers.items()]


def _joined(tables: list[Table], name: str, flag: str) -> Column:
    """A column of all the sample's tables that have it."""
    columns = [column for table in tables if (column := table.find(name))]
    if not columns:
        titles = printable(", ".join(tables[0].titles), 1000)
        raise InputError(f"{flag}: the table has no column '{printable(name, 80)}'; choose from {titles}")
    codes, values = pd.factorize(np.concatenate([column.cells() for column in columns]))
    return Column(" ".join(columns[0].header.split()), codes, list(values))


def _counts(column: Column) -> Counter[str]:
    """How many rows have each recorded value, under its first spelling."""
    written: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for cell, rows in zip(column.values, np.bincount(column.codes).tolist(), strict=True):
        if cells.plain_value(cell):
            key = spelling(cell)
            counts[written.setdefault(key, key if re.fullmatch(r"-?[0-9.]+", key) else " ".join(cell.split()))] += rows
    return counts


def _outcome(column: Column, chosen: list[str]) -> tuple[list[str], list[str]]:
    """Its positive and its negative values."""
    values = sorted(_counts(column))
    shown = printable(", ".join(values[:12]), 300)
    if not 2 <= len(values) <= _MOST_LEVELS:
        raise InputError(
            f"--outcome: {printable(column.header)} has {len(values)} different values in the sample, but must say "
            "yes or no, and the sample needs both; choose another column, or add one"
        )
    if len(chosen) == 1 and spelling(chosen[0]) not in map(spelling, values):
        chosen = chosen[0].split(",")
    if strangers := [value for value in chosen if spelling(value) not in map(spelling, values)]:
        raise InputError(f"--positive: no row has the outcome '{printable(strangers[0], 40)}'; choose from {shown}")
    if not chosen and not all(cells.is_yes(value) or cells.is_no(value) for value in values):
        raise InputError(f"--outcome: {printable(column.header)} holds {shown}; say which mean yes, with --positive")
    positive = [v for v in values if (spelling(v) in map(spelling, chosen) if chosen else cells.is_yes(v))]
    if len(positive) in (0, len(values)):
        raise InputError(f"--outcome: all of {shown} would mean the same; the sample needs both yes and no")
    return positive, [value for value in values if value not in positive]


def _numbers(column: Column) -> tuple[Array, list[str]]:
    """The rows' numbers, and the cells that are none."""
    read, numbers, others = number_reader(column.values), [], []
    for cell in column.values:
        try:
            if cells.is_yes(cell) or cells.is_no(cell):
                float(spelling(cell))  # yes and no are levels, though a number's column may hold them
            numbers.append(read(cell))
        except ValueError:
            numbers.append(np.nan)
            others.append(cell)
    values = np.array(numbers)[column.codes]
    return values[~np.isnan(values)], others


def _looks_like_an_id(name: str, counts: Counter[str], numbers: Array) -> bool:
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    named = bool(_ID_WORDS & set(words[-1:])) or _ID_NAMES.fullmatch(plain_name(name)) is not None
    if named and len(counts) > min(_MOST_LEVELS, counts.total() // 5):
        return True
    if len(counts) < max(0.98 * counts.total(), 20):
        return False
    if not len(numbers):
        return True
    # Measurements repeat, or have decimals. Whole numbers that never repeat count rows, or are long ids.
    return bool((numbers % 1 == 0).all() and (np.ptp(numbers) < 3 * len(numbers) or numbers.min() >= 1_000_000))


def _names_each_row(column: Column) -> bool:
    """Whether it is an id that predictions can be listed under."""
    named = re.fullmatch(r"(?i)(row|record|case|visit|encounter|stay)?[ _]?id", column.header) is not None
    return named and len(column.values) == len(column.codes)


def _number(name: str, numbers: Array, remarks: list[str]) -> Number:
    usual = numbers
    for code in _USUAL_CODES:
        others = usual[usual != code]
        if len(others) == len(usual) or len(np.unique(others)) <= _MOST_CODES:
            continue
        gap = max(others.min() - code, code - others.max())
        if gap > max(others.std(), 1) or (code < 0 < gap):
            remarks.append(
                f"{name}: {code} stands apart from the other values. If it means 'not recorded', "
                f"write missing = [{code}] in its section."
            )
            usual = others
    # Rounded, so that neither is one patient's value, and odds ratios are for a round amount.
    unit = float(f"{usual.std() or 1:.1g}")
    return Number(name, centre=round(float(usual.mean()), 1 - int(np.floor(np.log10(unit)))), unit=unit)


def _category(name: str, counts: Counter[str], numeric: bool, remarks: list[str]) -> Category:
    writable = [level for level, _ in counts.most_common() if len(level) <= MAX_NAME and level.isprintable()]
    levels = [level for level in writable if counts[level] >= MIN_LEVEL_ROWS][:_MOST_LEVELS]
    if not levels or (len(counts) > _MOST_LEVELS and 2 * sum(counts[level] for level in levels) < counts.total()):
        raise _LeftOut("most of its values are rare, as in free text")
    if rare := len(counts) - len(levels):
        remarks.append(f"{name}: {rare} of its {len(counts)} values are too rare to list, and count as 'other'.")
    if numeric:
        levels.sort(key=float)
    elif all(cells.is_yes(level) or cells.is_no(level) for level in levels):
        levels.sort(key=cells.is_yes)
    return Category(name, levels)


def _feature(column: Column, asked_for: bool, remarks: list[str]) -> Feature:
    name, counts, (numbers, others) = column.header, _counts(column), _numbers(column)
    if len(name) > MAX_NAME or not name.isprintable():
        raise _LeftOut(f"its name is not one line of at most {MAX_NAME} characters")
    if len(counts) < 2:
        raise _LeftOut("it has the same value in every row" if counts else "it is empty")
    if not asked_for:
        if set(map(spelling, counts)) <= {"train", "training", "test", "testing"}:
            raise _LeftOut("it splits the rows; to test on its test rows, give it as --split")
        if 2 * sum(bool(_DATE.fullmatch(value.casefold())) for value in counts) > len(counts):
            raise _LeftOut("it holds dates")
        if _looks_like_an_id(name, counts, numbers):
            raise _LeftOut("it looks like an id; if it tells patients apart, give it as --patient")
    distinct = len(np.unique(numbers))
    codes = (distinct <= _MOST_CODES and (numbers % 1 == 0).all()) or plain_name(name).endswith("code")
    codes |= re.search(r"(?i)[\W_]id$", name) is not None
    if codes or len(numbers) < 0.5 * counts.total() or len(others) > _MOST_CODES:
        return _category(name, counts, not others and all(re.fullmatch(r"-?[0-9]+", one) for one in counts), remarks)
    if others:
        # The cell itself is not quoted, since remarks go into the task file.
        row = 1 + int((column.codes == column.values.index(others[0])).argmax())
        cause = f"it holds numbers, but data row {row} has something else; correct or empty such cells"
        raise InputError(f"--features: column {name}: {cause}") if asked_for else _LeftOut(cause)
    return _number(name, numbers, remarks)


def _gives_the_outcome_away(column: Column, outcome: Column, positive: list[str]) -> bool:
    """Whether the column's value settles the outcome, as a grade of the disease settles its presence."""
    if len(column.codes) != len(outcome.codes) or len(column.codes) < 10 * len(column.values):
        return False
    known = np.array([bool(cells.plain_value(value)) for value in outcome.values])[outcome.codes]
    events = np.array([spelling(value) in map(spelling, positive) for value in outcome.values])[outcome.codes]
    return bool(pd.Series(events[known]).groupby(column.codes[known]).nunique().max() == 1)


def draft_task(data: Data, choices: Choices) -> tuple[Task, list[str]]:
    """The task, and what its reader should check."""
    tables = _sample(data, choices.outcome)
    outcome = _joined(tables, choices.outcome, "--outcome")
    positive, negative = _outcome(outcome, choices.positive)
    given = {"site": choices.site, "patient": choices.patient, "split": choices.split}
    roles = {role: _joined(tables, name, f"--{role}").header for role, name in given.items() if name}
    titles = {plain_name(column.header): column.header for table in tables for column in table.columns}
    for name in (outcome.header, *roles.values()):
        titles.pop(plain_name(name), None)
    if plain_name(Task.row_id) not in map(plain_name, choices.features):
        titles.pop(plain_name(Task.row_id), None)
    features, remarks = [], list[str]()
    for name in choices.features or titles.values():
        column = _joined(tables, name, "--features")
        try:
            if column.header != outcome.header and _gives_the_outcome_away(column, outcome, positive):
                if not choices.features:
                    raise _LeftOut(
                        "its value settles the outcome in every row, so it is probably known only afterwards"
                    )
                remarks.append(f"{column.header}: its value settles the outcome in every row. Is it known beforehand?")
            features.append(_feature(column, bool(choices.features), remarks))
        except _LeftOut as cause:
            remarks.append(f"Left out {printable(column.header, 80)}: {cause}.")
    if not features:
        raise InputError(f"no column can be a feature. {' '.join(remarks[:5])}")
    used = {plain_name(feature.column) for feature in features}
    spare = [title for name, title in titles.items() if name not in used]
    row_id = next((title for title in spare if _names_each_row(_joined(tables, title, "--data"))), Task.row_id)
    task = Task(
        features,
        outcome.header,
        positive=positive,
        negative=negative,
        site=roles.get("site"),
        patient=roles.get("patient"),
        split=roles.get("split"),
        groups=[one.column for one in features if plain_name(one.column) in _GROUPS and len(one.names) <= 11],
        row_id=row_id,
        ignore=[title for title in spare if title != row_id],
    )
    for table in tables:
        for_training(table, task)  # what `run` would refuse is refused here
    return task, remarks


def read_as(feature: Feature) -> str:
    if isinstance(feature, Number):
        return f"a number around {feature.centre:g}, in units of {feature.unit:g}"
    return f"one of {printable(', '.join(feature.settings()['levels']), 100)}"


def write_draft(data: Data, choices: Choices, out: Path) -> tuple[Task, list[str]]:
    import tomli_w

    if out.exists():
        raise InputError(f"{printable(out)} exists, and may hold your edits; remove it, or choose another --out")
    task, remarks = draft_task(data, choices)
    paragraphs = [_GUIDE, *(textwrap.fill(printable(text, 1000), 110) for text in (DISCLOSURE, *remarks))]
    comment = "\n".join(f"# {line}".rstrip() for line in "\n\n".join(paragraphs).splitlines())
    write_atomically(out, f"{comment}\n\n{tomli_w.dumps(task_content(task))}")
    return task, remarks
