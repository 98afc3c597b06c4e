"""A team's own code, named on the command line as module:attribute."""

import pkgutil
import re
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from aggregators.errors import AggregationError, located, printable
from aggregators.registry import as_aggregator, is_factory, names
from clients.errors import InputError
from clients.learners.base import Learner
from clients.learners.catalogue import is_subclass
from clients.learners.choice import Named
from clients.tasks.task import Task
from clients.tasks.task_file import read_task
from clients.us130.task import US130
from us130_app.namesakes import PACKAGES, hiding
from us130_app.tool.sources import is_library


def _forget_namesake(file: Path) -> None:
    """Python imports a name once, so b/team.py would silently stand for a/team.py if that came first."""
    loaded = getattr(sys.modules.get(file.stem), "__file__", None)
    if (
        loaded
        and file.is_file()
        and Path(loaded).resolve() != file.resolve()
        and not is_library(file.stem, Path(loaded))
    ):
        del sys.modules[file.stem]


def listed(values: list[str] | None) -> list[str]:
    """The names in a repeatable flag, each once.

    >>> listed(["mean,median", "krum mean"])
    ['mean', 'median', 'krum']
    """
    return list(dict.fromkeys(name for value in values or [] for name in value.replace(",", " ").split()))


def module_of(target: str) -> str:
    """The name that a target's module is imported under.

    >>> module_of("folder/team.py:Net"), module_of("team.models:Net")
    ('team', 'team.models')
    """
    return Path(target.rpartition(":")[0].removesuffix(".py")).name


def attribute_of(target: str) -> str:
    return target.rpartition(":")[2]


def imported(target: str) -> Any:
    """What `module:attribute` or `folder/file.py:attribute` names. The working directory is searched first."""
    place, _, name = target.rpartition(":")
    folder, module = Path(place).parent.absolute(), module_of(target)
    if module in PACKAGES and (folder / f"{module}.py").is_file():
        raise InputError(hiding(Path(f"{module}.py")))
    sys.path.insert(0, str(folder))
    _forget_namesake(folder / f"{module}.py")
    try:
        return pkgutil.resolve_name(f"{module}:{name}")
    except Exception as error:  # importing runs the team's code
        fix = "correct it, or write the target as module:attribute, such as team:Net for Net in team.py"
        raise InputError(f"{printable(target)}: {located(error)}; {fix}") from None


def _own_aggregator(target: str) -> Any:
    own = imported(target)
    try:
        own = own() if is_factory(own) else own
        as_aggregator(own)  # only to refuse what is none
        return own
    except AggregationError as error:
        raise InputError(f"{printable(target)}: {error}") from None
    except Exception as error:
        raise InputError(f"{printable(target)}: making it raised {located(error)}; correct that") from None


def aggregator_names(targets: list[str]) -> dict[str, str]:
    """By the name that a report shows. A team's goes by its attribute, unless that could be mistaken for another's."""
    uses = Counter(map(attribute_of, targets)) + Counter(names())
    return {attribute_of(target) if uses[attribute_of(target)] == 1 else target: target for target in targets}


def named_aggregators(targets: list[str]) -> dict[str, Any]:
    """By name: each of our names as it is, and each team's aggregator imported."""
    named = aggregator_names(targets)
    return {name: _own_aggregator(target) if ":" in target else target for name, target in named.items()}


def named_models(targets: list[str]) -> list[Any]:
    """Each of our names as it is, and each team's model imported."""
    own = {target: imported(target) for target in targets if ":" in target}
    # A learner has a name of its own, by which a registered one is found when its model is opened.
    shown = {
        target: model.name if is_subclass(model, Learner) else attribute_of(target) for target, model in own.items()
    }
    uses = Counter(shown.values())
    named = {target: Named(name if uses[name] == 1 else target, own[target]) for target, name in shown.items()}
    return [named.get(target, target) for target in targets]


def is_task_file(target: str) -> bool:
    return not re.fullmatch(r".+:[\w.]+", target) or Path(target).is_file() or target.endswith(".toml")


def chosen_task(target: str | None) -> Task:
    """What --task names: a task file, or a `Task` in a team's module."""
    if target is None:
        return US130
    if is_task_file(target):
        if target.endswith(".py"):
            raise InputError(f"--task {printable(target)}: name the task in it too, such as {printable(target)}:TASK")
        return read_task(Path(target))
    task = imported(target)
    if not isinstance(task, Task):
        raise InputError(
            f'--task {printable(target)}: is a {type(task).__name__}; name a Task, such as US130.without("race")'
        )
    return task
