"""One team's saved run: opened, and made to predict. Whatever goes wrong here costs only that entry."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from aggregators.errors import located, printable
from aggregators.kernels.devices import Array
from clients.errors import InputError
from clients.model.model import MODEL_FILE, Model
from clients.tables.table import Table
from clients.tasks.encoder import for_prediction
from clients.tasks.task import Task

_MAX_METRICS_BYTES = 64 << 20
_Count = Annotated[int, Field(ge=0, lt=2**53)]
_Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class _Stated(BaseModel):
    model_config = ConfigDict(strict=True)


class StatedCost(_Stated):
    rounds: _Count | None = None
    exchanges: _Count | None = None
    bytes: _Count | None = None
    seconds: _Amount | None = None


class SharedPatients(_Stated):
    """Patients who are at several clinics have a weaker guarantee."""

    epsilon: _Amount


class StatedPrivacy(_Stated):
    secure: bool = False
    epsilon: _Amount | None = None
    delta: _Amount | None = None
    unit: str | None = None
    shared_patients: SharedPatients | None = None


class StatedMetrics(_Stated):
    """What a run says of itself in metrics.json. Nothing can check it."""

    aggregator: str = ""
    cost: StatedCost = StatedCost()
    privacy: StatedPrivacy | None = None


@dataclass(frozen=True)
class Code:
    """All the code that the organizer has named. No other is run."""

    tasks: Sequence[Task] = ()
    modules: Sequence[Any] = ()


@dataclass(frozen=True)
class Entry:
    model: str
    task: Task
    #: For each row of the test table, and those rows' numbers in the file.
    probabilities: Array
    numbers: Array
    leaks: list[str]
    synthetic: bool
    metrics: StatedMetrics
    notes: list[str]


def names_of(paths: Sequence[Path]) -> dict[str, Path]:
    """Each run once, by its folder's name, or by its path where two have the same name."""
    distinct = {path.absolute(): path for path in paths}
    short = {
        path: printable(whole.parent.name if whole.name == MODEL_FILE else whole.name)
        for whole, path in distinct.items()
    }
    counts, named = Counter(short.values()), dict[str, Path]()
    for path, name in short.items():
        name = name if counts[name] == 1 else printable(path, 1000)
        named[f"{name} ({len(named) + 1})" if name in named else name] = path
    return named


def _model(path: Path, code: Code) -> Model:
    """A model file refuses code that does not fit it, so each piece that was named can be tried in turn."""
    file = path / MODEL_FILE if path.is_dir() else path
    if file.exists() and not file.is_file():
        raise InputError(f"{printable(file)}: is not a file; ask the team for the folder that `us130 run` wrote")
    causes = []
    for task, module in product([None, *code.tasks], [None, *code.modules]):
        try:
            return Model.load(path, task=task, module=module)
        except InputError as error:
            causes.append(str(error))
    if len(set(causes)) > 1:
        raise InputError(f"{causes[0]}. The code that was named does not open it")
    raise InputError(causes[0])


def _metrics(path: Path) -> tuple[StatedMetrics, list[str]]:
    file = (path if path.is_dir() else path.parent) / "metrics.json"
    # Beside a model file of another name, metrics.json may be another model's.
    if not (path.is_dir() or path.name == MODEL_FILE) or not file.is_file():
        return StatedMetrics(), ["it has no metrics.json"]
    try:
        with file.open("rb") as opened:
            return StatedMetrics.model_validate_json(opened.read(_MAX_METRICS_BYTES)), []
    except (OSError, ValueError):
        return StatedMetrics(), ["its metrics.json is damaged"]


def open_entry(path: Path, code: Code, read: Callable[[Task], Table]) -> Entry | InputError:
    """`read` gives the test table with the columns that a task needs."""
    try:
        model = _model(path, code)
        table = read(model.task)
        rows = for_prediction(table, model.task).cohort
        probabilities = model.predictions(rows)
        leaks = list(dict.fromkeys([*model.leaks, *rows.leaks, *model.task.known_leaks]))
    except InputError as error:
        return InputError(str(error))  # without the traceback, which holds the model
    except (Exception, SystemExit) as error:  # a team's code may raise anything
        return InputError(f"scoring it raised {located(error)}; ask the team to correct that")
    if unknown := int(np.isnan(probabilities).sum()):
        return InputError(
            f"it gives NaN in place of a {model.task.target.terms.prediction} for {unknown:,} rows; "
            "ask the team to correct that"
        )
    return Entry(model.name, model.task, probabilities, table.numbers, leaks, model.synthetic, *_metrics(path))
