"""The draft as a whole: which columns become features, and the file that is written."""

import json
import re
import textwrap
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd

from aggregators.errors import printable
from aggregators.kernels.devices import Array
from clients.errors import InputError
from clients.storage import write_atomically
from clients.tables.header import is_unnamed, letters, plain_name
from clients.tables.numbers import is_number
from clients.targets.base import Outcomes, Target
from clients.tasks.encoder import for_training
from clients.tasks.features import MAX_NAME, Category, Feature, Number, Rate
from clients.tasks.task import Task
from clients.tasks.task_file import task_content
from us130_app.data.dataset import Data
from us130_app.data.drafting.kinds import draft_feature, has_many_codes, names_each_row, why_no_feature
from us130_app.data.drafting.levels import MOST_LEVELS, is_checkbox
from us130_app.data.drafting.outcome import draft_outcome
from us130_app.data.drafting.remarks import LeftOut, Remarks, Unreadable
from us130_app.data.drafting.sample import Sample, SampleColumn
from us130_app.data.giveaways import how_it_tells

_GROUPS = re.compile(r"(sex|gender|race|ethnicity|age)(factor|years)?")
_MOST_GROUPS = 12
#: In fewer rows, two columns can agree by chance.
_MIN_ROWS_FOR_COPIES = 30
#: Few honest measurements reach this alone, if both outcomes have so many rows.
_HIGH_AUROC, _MIN_ROWS_FOR_AUROC = 0.85, 20
#: The usual rule of thumb for a logistic regression.
_ROWS_PER_COEFFICIENT = 10
#: A number gets an indicator if it is not recorded in this share of the rows, and in so many.
_OFTEN_MISSING, _MIN_ROWS_FOR_INDICATOR = 0.1, 20

DISCLOSURE = (
    "The levels, centres, units and limits come from the sample, and everyone who gets this file, a model or a report "
    "will see them. Check that they give no patient away."
)
_GUIDE = """\
A task for `us130 run --task`. Every clinic needs the same file. Edit it freely:
- To leave a feature out, delete its section, and add its name to `ignore`.
- A number has a `centre` (a typical value) and a `unit` (about its spread). Effects are for one unit.
- With `indicator = true`, a number gets a second column that says where it is not recorded.
- A number outside its `limits` counts as not recorded. They are drafted wide, so narrow them to what can be true.
- A category has `levels`. The first is the reference, and a value that is not listed counts as "other".
- A section with `rate_of = ["COLUMN"]` is a rate: the run learns the share of yes of each code in that column.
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
    kind: str = Task.kind
    time: str | None = None
    exposure: str | None = None


@dataclass(frozen=True)
class _Drafted:
    column: SampleColumn
    feature: Feature
    said: list[str]


def _readable(sample: Sample, title: str, labels: Array) -> SampleColumn:
    """The column, unless no model could use it."""
    if is_unnamed(title):
        raise LeftOut("it has no name, or none with a letter or a digit")
    if len(title) > MAX_NAME or not title.isprintable():
        raise LeftOut(f"it has a name that is not one line of at most {MAX_NAME} characters")
    try:
        column = sample.column(title)
    except InputError:
        raise LeftOut("it shares its name with a different column; rename one of them") from None
    if column.lacking:
        raise LeftOut(f"it is not in {printable(column.lacking[0], 80)}; to use it, add it there with empty cells")
    levels = column.levels[labels >= 0]
    rows = "row" if labels.min() >= 0 else "row with an outcome"
    if np.isnan(levels).all():
        raise LeftOut(f"it is empty in every {rows}")
    if np.ptp(levels) == 0:
        raise LeftOut(f"it has the same value in every {rows}")
    if np.nanmin(levels) == np.nanmax(levels) and not is_checkbox(column):
        raise LeftOut(f"it has the same value or none in every {rows}")
    return column


def _gives_away(column: SampleColumn, labels: Array, target: Target) -> str | None:
    """Numbers may be codes, or have words among them, so they are tried as levels too."""
    how = how_it_tells(column.numbers, labels, True, target.terms.sides) if column.is_numeric else None
    how = how or how_it_tells(column.levels, labels, False, target.terms.sides)
    return how and f"it {how}, as if it were recorded afterwards"


def _predicts_very_well(numbers: Array, labels: Array) -> bool:
    known = ~np.isnan(numbers) & (labels >= 0)
    no, yes = np.bincount(labels[known], minlength=2)
    if min(no, yes) < _MIN_ROWS_FOR_AUROC:
        return False
    ranks = pd.Series(numbers[known]).rank().to_numpy()
    auroc = (ranks[labels[known] == 1].mean() - (yes + 1) / 2) / no
    return bool(max(auroc, 1 - auroc) > _HIGH_AUROC)


def _drafted(sample: Sample, column: SampleColumn, labels: Array, target: Target, asked_for: bool) -> _Drafted:
    """A column that the user asked for is kept in spite of a doubt, which becomes a remark."""
    doubt = why_no_feature(column) or _gives_away(column, labels, target)
    if doubt and not asked_for:
        raise LeftOut(doubt)
    feature, said = draft_feature(column, sample.place)
    if doubt:
        said.append(f"{doubt.partition(';')[0]}; --features keeps it")
    if isinstance(feature, Number):
        numbers = column.numbers[labels >= 0]
        codes = [float(code) for code in feature.missing if is_number(str(code)) and code not in column.texts]
        lacking = np.isnan(numbers) | np.isin(numbers, codes)
        if lacking.sum() >= max(_OFTEN_MISSING * len(numbers), _MIN_ROWS_FOR_INDICATOR):
            feature = replace(feature, indicator=True)
            share = "most rows" if lacking.mean() > 0.5 else "a tenth of the rows or more"
            said.append(f"it has no number in {share}, so it gets an `indicator` that marks those")
        elif lacking.mean() > 0.5:
            said.append("it has no number in most rows, where a linear model takes its centre")
        if target.has_classes and not doubt and _predicts_very_well(column.numbers, labels):
            said.append(f"it has an AUROC above {_HIGH_AUROC} by itself; check that it is known when you predict")
    return _Drafted(column, feature, said)


def _pattern(column: SampleColumn, rows: Array, as_numbers: bool) -> bytes:
    """Equal for two columns that say the same in these rows, be it in other words."""
    if as_numbers:
        return b"numbers" + column.numbers[rows].tobytes()
    return bytes(pd.factorize(column.levels[rows])[0].tobytes())


def _without_copies(drafts: list[_Drafted], site: SampleColumn | None, rows: Array, remarks: Remarks) -> list[_Drafted]:
    """REDCap exports each answer twice, as a code and as a label. The label is kept, since reports show it."""
    first = {_pattern(site, rows, False): site.name} if site else {}
    kept = set()
    for draft in sorted(drafts, key=lambda one: one.column.is_numeric):
        name = draft.column.name
        original = first.setdefault(_pattern(draft.column, rows, isinstance(draft.feature, Number)), name)
        if original == name:
            kept.add(name)
        else:
            twin = "its namesake that ends in .factor" if original == f"{name}.factor" else printable(original, 80)
            remarks.leave_out(name, f"it follows from {twin} in this sample, and adds nothing")
    return [draft for draft in drafts if draft.column.name in kept]


def _features(
    sample: Sample,
    titles: list[str],
    labels: Array,
    target: Target,
    site: str | None,
    asked_for: bool,
    remarks: Remarks,
) -> list[Feature]:
    drafts = []
    for title in titles:
        try:
            drafts.append(_drafted(sample, _readable(sample, title, labels), labels, target, asked_for))
        except LeftOut as cause:
            if asked_for and isinstance(cause, Unreadable):
                raise InputError(f"--features: column {printable(title, 80)}: {cause}") from None
            remarks.leave_out(title, str(cause))
    if not asked_for and (labels >= 0).sum() >= _MIN_ROWS_FOR_COPIES:
        drafts = _without_copies(drafts, sample.column(site) if site else None, labels >= 0, remarks)
    for draft in drafts:
        for clause in draft.said:
            remarks.add(draft.column.name, clause)
    if not drafts:
        raise InputError(f"no column can be a feature. {' '.join(remarks.sentences()[:5])}")
    return [draft.feature for draft in drafts]


def _rates_to_try(sample: Sample, titles: list[str], labels: Array, target: Target) -> list[str]:
    """Rates are only suggested, since they cost an exchange, show more of the rows, and rule out epsilon."""
    rates = []
    for title in titles if target.has_classes else ():
        with suppress(LeftOut, InputError):
            column = _readable(sample, title, labels)
            if has_many_codes(column) and not _gives_away(column, labels, target):
                rates.append(Rate(title))
    if not rates:
        return []
    first = rates[0]
    return [
        f"{', '.join(rate.columns[0] for rate in rates)}: {'each' if rates[1:] else 'it'} has over {MOST_LEVELS} "
        "different codes. A run can learn the outcome rate of each code, and lists none of them. For that, add a "
        f"section such as [features.{json.dumps(first.title, ensure_ascii=False)}] with the line "
        f"rate_of = {json.dumps(first.columns, ensure_ascii=False)}, or in Python a Rate."
    ]


def _row_id(sample: Sample, spare: list[str]) -> str:
    if plain_name(Task.row_id) in map(plain_name, sample.titles):
        return Task.row_id
    ids = (title for title in spare if letters(title).endswith("id") and len(title) <= MAX_NAME)
    return next((title for title in ids if names_each_row(sample.column(title))), Task.row_id)


def _on_the_whole(task: Task, labels: Array, known: Outcomes) -> list[str]:
    said = []
    if (labels < 0).any():
        said.append(f"Rows in which {' or '.join(task.outcome_columns)} is not recorded are left out of a run.")
    if task.missing:
        said.append(
            f"{task.outcome} has {' and '.join(task.missing)} apart from its other values, which is taken to mean 'not "
            "recorded'. If that is wrong, change `missing` under [outcome]."
        )
    if task.horizon:
        said.append(
            f"Risks are given for the `horizon`, in the units of {task.time}. Set it to the time that you care about."
        )
    if task.row_id != Task.row_id:
        said.append(f"{task.row_id} differs in every row, so predictions are listed under it.")
    if task.groups:
        said.append(f"Fairness is reported by {', '.join(task.groups)}. To change that, edit `groups`.")
    # A category's names include the two added levels, which often have no rows.
    size = sum(
        len(one.settings()["levels"]) - 1 if isinstance(one, Category) else len(one.names) for one in task.features
    )
    if task.target.telling_rows(known) < _ROWS_PER_COEFFICIENT * size:
        said.append(
            f"The features need {size} or more coefficients, and the sample has under {_ROWS_PER_COEFFICIENT} "
            f"{task.target.terms.telling} for each. Unless the clinics have more, choose fewer features, with "
            "--features."
        )
    return said


def draft_task(data: Data, choices: Choices) -> tuple[Task, list[str]]:
    """The task, and what its reader should check."""
    sample, remarks = Sample(data, choices.outcome), Remarks()
    outcome = sample.title(choices.outcome, "--outcome")
    given = {role: getattr(choices, role) for role in ("site", "patient", "split", "time", "exposure")}
    roles = {role: sample.title(name, f"--{role}") for role, name in given.items() if name}
    timed: dict[str, str] = {role: roles[role] for role in ("time", "exposure") if role in roles}
    target, known, labels = draft_outcome(sample, outcome, choices.kind, choices.positive, timed)
    taken = {outcome, *roles.values()}
    free = [title for title in sample.titles if title not in taken and plain_name(title) != plain_name(Task.row_id)]
    chosen = list(dict.fromkeys(sample.title(name, "--features") for name in choices.features))
    features = _features(sample, chosen or free, labels, target, roles.get("site"), bool(chosen), remarks)
    used = {feature.column for feature in features}
    spare = [title for title in free if title not in used and not is_unnamed(title)]
    row_id = _row_id(sample, spare)
    task = Task(
        features,
        outcome,
        kind=target.kind,
        **target.settings(),
        site=roles.get("site"),
        patient=roles.get("patient"),
        split=roles.get("split"),
        groups=[
            one.column for one in features if _GROUPS.fullmatch(letters(one.column)) and len(one.names) < _MOST_GROUPS
        ],
        row_id=row_id,
        ignore=[title for title in spare if title != row_id],
        decimal=sample.decimal,
    )
    for table in sample.tables:
        for_training(table, task)  # what `run` would refuse is refused here
    rates = _rates_to_try(sample, chosen or free, labels, target)
    return task, remarks.sentences() + rates + _on_the_whole(task, labels, known)


def read_as(feature: Feature) -> str:
    if isinstance(feature, Number):
        indicator = ", with an indicator" if feature.indicator else ""
        return f"a number around {feature.centre:.15g}, in units of {feature.unit:.15g}{indicator}"
    levels = feature.settings()["levels"]
    separator = "; " if any("," in level for level in levels) else ", "
    return f"one of {printable(separator.join(levels), 100)}"


def write_draft(data: Data, choices: Choices, out: Path) -> tuple[Task, list[str]]:
    import tomli_w

    if out.exists():
        raise InputError(f"{printable(out)} exists, and may hold your edits; remove it, or choose another --out")
    task, remarks = draft_task(data, choices)
    paragraphs = [_GUIDE, *(textwrap.fill(printable(text, len(text)), 110) for text in (DISCLOSURE, *remarks))]
    comment = "\n".join(f"# {line}".rstrip() for line in "\n\n".join(paragraphs).splitlines())
    write_atomically(out, f"{comment}\n\n{tomli_w.dumps(task_content(task))}")
    return task, remarks
