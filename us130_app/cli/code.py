"""A team's own code, named on the command line as module:attribute."""

import pkgutil
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from aggregators.errors import AggregationError, located, printable
from aggregators.registry import as_aggregator, is_factory, names
from clients.errors import InputError
from clients.learners.choice import Named


def imported(target: str) -> Any:
    """What `module:attribute` or `folder/file.py:attribute` names. The working directory is searched first."""
    module, _, name = target.rpartition(":")
    file = Path(module.removesuffix(".py"))
    sys.path.insert(0, str(file.parent.absolute()))
    try:
        return pkgutil.resolve_name(f"{file.name}:{name}")
    except Exception as error:  # importing runs the team's code
        fix = "correct it, or write the target as module:attribute, such as team:Net for Net in team.py"
        raise InputError(f"{printable(target)}: {located(error)}; {fix}") from None


def _own_aggregator(target: str) -> Any:
    own = imported(target)
    try:
        return as_aggregator(own() if is_factory(own) else own)
    except AggregationError as error:
        raise InputError(f"{printable(target)}: {error}") from None
    except Exception as error:
        raise InputError(f"{printable(target)}: making it raised {located(error)}; correct that") from None


def _by_name(targets: list[str], ours: list[str]) -> dict[str, str]:
    """By the name that a report shows. A team's goes by its attribute, unless that could be mistaken for another's."""
    attributes = Counter(target.rpartition(":")[2] for target in targets) + Counter(ours)
    shown = {target: target.rpartition(":")[2] for target in targets}
    return {name if attributes[name] == 1 else target: target for target, name in shown.items()}


def named_aggregators(targets: list[str]) -> dict[str, Any]:
    """By name: each of our names as it is, and each team's aggregator imported."""
    named = _by_name(targets, names())
    return {name: _own_aggregator(target) if ":" in target else target for name, target in named.items()}


def named_models(targets: list[str]) -> list[Any]:
    """Each of our names as it is, and each team's model imported."""
    own = {target: imported(target) for target in targets if ":" in target}
    named = {target: Named(name, own[target]) for name, target in _by_name(list(own), []).items()}
    return [named.get(target, target) for target in targets]
