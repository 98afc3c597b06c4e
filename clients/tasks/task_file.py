"""A task as plain values: the TOML file that people edit, and the part of a model file that says what its columns are.

Neither names code. A derived feature is only marked as such, and only in a model file.
"""

import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import charset_normalizer
from pydantic import BaseModel, BeforeValidator, ConfigDict, StrictBool, StrictStr, ValidationError

from aggregators.errors import printable
from clients.errors import InputError
from clients.tables.header import letters
from clients.tasks.derivation import Derivation
from clients.tasks.features import Category, Feature, Number, Rate
from clients.tasks.task import Task

#: Format 2 adds `decimal`, `limits`, `empty`, `indicator`, `rate_of`, the outcome's `kind` with its keys, and columns
#: whose names differ only in case or punctuation. A task without any of these is written as format 1, which every
#: release with task files opens.
FORMAT_VERSION = 2
MAX_BYTES = 10 << 20
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be", "cp1252"]
#: The tasks that a file can extend, by name. US-130 builds on this package, so it enters itself here.
BUILT_IN: dict[str, Task] = {}


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


#: Cells' values. People write 0 as readily as "0", and one value without brackets.
Values = Annotated[list[Any], BeforeValidator(_as_list)]
Names = Annotated[list[StrictStr], BeforeValidator(_as_list)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _Outcome(_Section):
    column: StrictStr
    positive: Values = []
    negative: Values = []
    title: StrictStr = ""
    kind: StrictStr = Task.kind
    time: StrictStr | None = None
    exposure: StrictStr | None = None
    horizon: float | None = None
    centre: float | None = None
    unit: float | None = None
    missing: Values = []


class _Feature(_Section):
    """A category if it has `levels`, a rate if it has `rate_of`, and otherwise a number."""

    title: StrictStr = ""
    missing: Values = []
    centre: float = 0
    unit: float = 1
    log: StrictBool = False
    indicator: StrictBool = False
    group_cuts: Annotated[list[float], BeforeValidator(_as_list)] = []
    limits: list[float] | None = None
    levels: list[Any] | None = None
    empty: Any = None
    spellings: dict[str, Values] = {}
    ordered: StrictBool = False
    rate_of: Names | None = None
    #: The built-in task's feature of this name.
    reader: Literal["US-130"] | None = None

    def build(self, column: str) -> Feature:
        if self.reader:
            built_in = {feature.column: feature for feature in BUILT_IN["us130"].features}
            if column not in built_in:
                raise InputError(f"feature {printable(column, 60)}: US-130 has none of this name; leave out `reader`")
            return built_in[column]
        given = self.model_dump(exclude_unset=True, exclude_none=True)
        if self.rate_of is not None:
            if strangers := sorted(given.keys() - {"rate_of", "title", "missing"}):
                raise InputError(f"feature {printable(column, 60)}: a rate has no {strangers[0]}; leave it out")
            return Rate(*self.rate_of, title=self.title or column, missing=self.missing)
        if self.levels is None:
            if strangers := sorted(given.keys() & {"spellings", "ordered", "empty"}):
                raise InputError(f"feature {printable(column, 60)}: {strangers[0]} is for categories; add its levels")
            return Number(column, **given)
        if strangers := sorted(given.keys() & {"centre", "unit", "log", "group_cuts", "limits", "indicator"}):
            raise InputError(
                f"feature {printable(column, 60)}: has levels, as a category does, and {strangers[0]}, "
                "as a number does; keep one of the two"
            )
        return Category(column, **given)


class _File(_Section):
    format_version: int = FORMAT_VERSION
    extends: Literal["us130"] | None = None
    without: Names = []
    patient: StrictStr | None = None
    site: StrictStr | None = None
    split: StrictStr | None = None
    row_id: StrictStr | None = None
    groups: Names | None = None
    ignore: Names = []
    decimal: StrictStr | None = None
    outcome: _Outcome | None = None
    features: dict[str, _Feature] = {}
    auxiliary: dict[str, _Feature] = {}

    def build(self) -> Task:
        features, auxiliary = (
            [one.build(name) for name, one in part.items()] for part in (self.features, self.auxiliary)
        )
        keys = {"patient", "site", "split", "row_id", "groups", "ignore", "decimal"}
        given = self.model_dump(include=keys, exclude_none=True)
        given = {key: value for key, value in given.items() if value != ""}
        if self.extends:
            if self.outcome:
                raise InputError("outcome: a task that extends us130 has its outcome; leave out one of the two")
            whole = BUILT_IN[self.extends]
            base = whole.without(*self.without) if set(self.without) != {one.column for one in whole.features} else None
            kept, spare = (base.features, base.auxiliary) if base else ((), whole.features)
            return replace(whole, features=[*kept, *features], auxiliary=[*spare, *auxiliary], **given)
        if self.without:
            raise InputError('without: is for a task with extends = "us130"; delete the feature\'s section instead')
        if self.outcome is None:
            raise InputError('has no [outcome] section; add one, with a line such as column = "disease"')
        outcome = self.outcome.model_dump(exclude={"column"})
        return Task(features, self.outcome.column, auxiliary=auxiliary, **outcome, **given)


def _complaint(error: ValidationError) -> str:
    first = error.errors(include_url=False, include_input=False)[0]
    steps = [str(step) for step in first["loc"]]
    where = printable(".".join(steps))
    if first["type"] == "extra_forbidden":
        section: type[BaseModel] = (_File, _Outcome, _Feature)[len(steps) - 1]
        keys = ", ".join(key for key in section.model_fields if key != "reader")
        misplaced = "; it belongs above the first [section]" if steps[-1] in _File.model_fields else ""
        return f"{where}: there is no such setting here{misplaced}; choose from {keys}"
    if first["type"] == "missing":
        return f"{where}: is missing; add it"
    return f"{where}: {first['msg'].removeprefix('Value error, ')}"


def task_from(content: Any, derived: tuple[str, ...] = ()) -> Task:
    """`derived` names the features whose function is not at hand."""
    version = content.get("format_version") if isinstance(content, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError("was written by a newer version; upgrade flnet-aggregators")
    try:
        task = _File.model_validate(content).build()
    except ValidationError as error:
        raise InputError(_complaint(error)) from None
    return replace(task, derivations=(Derivation(derived, None),)) if derived else task


def _format_version(task: Task) -> int:
    """The oldest format that can hold the task."""
    features = (*task.features, *task.auxiliary)
    names = {feature.column for feature in features} | {name for name in task.roles.values() if name != task.site}
    keys = {key for one in features for key in one.settings()} | task.outcome_settings().keys()
    has_new_keys = task.decimal or keys & {"limits", "empty", "indicator", "rate_of", "kind"}
    return 2 if has_new_keys or len(set(map(letters, names))) < len(names) else 1


def task_content(task: Task) -> dict[str, Any]:
    """What `task_from` reads back."""
    content: dict[str, Any] = {"format_version": _format_version(task)}
    features, auxiliary = list(task.features), list(task.auxiliary)
    extends = next((name for name, whole in BUILT_IN.items() if isinstance(task, type(whole))), None)
    if extends:
        without = []
        for feature in BUILT_IN[extends].features:
            if features[:1] == [feature]:
                del features[0]
            else:
                without.append(feature.column)
        auxiliary = [feature for feature in auxiliary if feature.column not in without]
        content |= {"extends": extends, "without": without}
    content |= {
        role: column for role, column in task.roles.items() if column not in (*task.outcome_columns, Task.row_id)
    }
    content |= {"groups": list(task.groups), "ignore": list(task.ignore)}
    if task.decimal:
        content["decimal"] = task.decimal
    if not extends:
        settings = {key: value for key, value in task.outcome_settings().items() if not isinstance(value, tuple)}
        lists = {
            key: list(getattr(task, key)) for key in ("positive", "negative", "missing") if key in task.target.keys
        }
        content["outcome"] = {"column": task.outcome, "title": task.title} | (settings | lists)
    content["features"] = {feature.column: feature.settings() for feature in features}
    if auxiliary:
        content["auxiliary"] = {feature.column: feature.settings() for feature in auxiliary}
    return content


def read_toml(path: Path, kind: str) -> dict[str, Any]:
    """A TOML file as people save it. `kind` says what it should be. Errors leave its name to the caller."""
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"is over {MAX_BYTES >> 20} MB, which is the limit; give the {kind}, not the table")
    matches = charset_normalizer.from_bytes(raw := path.read_bytes(), threshold=1, cp_isolation=_ENCODINGS)
    # Letters beyond ASCII are almost never valid UTF-8 by chance, yet a garbled reading may rank higher.
    text = next((one for one in matches if one.encoding == "utf_8" and "\0" not in str(one)), matches.best())
    if text is None and raw:
        raise InputError(f"is not text; save the {kind} as plain text")
    # Text that was pasted from a document or a chat has no-break spaces, which TOML refuses.
    lines = str(text or "").removeprefix("\ufeff").replace("\u00a0", " ").splitlines()
    try:
        # It may also still have its code fence. Those lines are emptied, so that errors give the right line.
        return tomllib.loads("\n".join("" if line.startswith("```") else line for line in lines))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(
            f"is not valid TOML: {printable(error)}; "
            'put text in straight double quotes ("..."), and write decimals with a point'
        ) from None


def read_task(path: Path) -> Task:
    """From a task file."""
    try:
        return task_from(read_toml(path, "task file"))
    except OSError as error:
        cause = f"{error.strerror}; give a file that `us130 new-task` wrote, or module:TASK"
    except InputError as error:
        cause = str(error)
    raise InputError(f"{printable(path)}: {cause}")


def as_task(task: Task | str | Path | None) -> Task:
    """What the `task=` of a public function stands for: a task, a task file, or by default US-130."""
    if isinstance(task, str | Path):
        return read_task(Path(task))
    if not isinstance(task, Task | None):
        raise InputError('task: give a Task, such as US130.without("race"), or the path of a task file')
    return BUILT_IN["us130"] if task is None else task
