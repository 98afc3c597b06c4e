"""From the arguments of `new-tool` to what the tool is made of. What would fail in the tool is refused here."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import aggregators
from aggregators.errors import printable
from aggregators.registry import is_factory
from clients.errors import InputError
from clients.learners.catalogue import LEARNERS, learner_named
from clients.learners.choice import choose, is_module, own_name
from clients.privacy.policy import Policy
from clients.privacy.settings import Privacy
from clients.run.options import parse_options
from clients.run.spec import RunSpec
from us130_app.cli.code import (
    aggregator_names,
    attribute_of,
    chosen_task,
    imported,
    is_task_file,
    module_of,
    named_aggregators,
    named_models,
)
from us130_app.tool.team import Team
from us130_app.tool.wiring import TASK_FILE, Wiring


def _include(wiring: Wiring, target: str) -> str:
    imported(target)  # again, in case a later file of the same name has taken its place
    return wiring.include(module_of(target), attribute_of(target))


def _wire_task(wiring: Wiring, target: str) -> None:
    wiring.task = chosen_task(target)
    if is_task_file(target):
        wiring.task_file, wiring.task_code = Path(target), json.dumps(TASK_FILE)
    else:
        wiring.task_code = _include(wiring, target)


def _wire_models(wiring: Wiring, targets: list[str]) -> dict[str, Any]:
    """Returns the team's own by name."""
    own = {}
    for target, model in zip(targets, named_models(targets), strict=True):
        name = choose(model, wiring.task, 0).name
        wiring.defaults.setdefault("model", name)
        if ":" in target:
            own[name], wiring.models[name] = model.own, _include(wiring, target)
            wiring.seeds_torch |= is_module(model.own)
        elif learner_named(name) not in LEARNERS.values():
            raise InputError(f"--model {name}: name its class as module:attribute, so that its file is copied")
    return own


def _wire_aggregators(wiring: Wiring, targets: list[str]) -> dict[str, Any]:
    """Returns the team's own by name."""
    own, made = {}, named_aggregators(targets)
    for shown, target in aggregator_names(targets).items():
        # In a hyperparameter, a colon would pass for an attempt to name code.
        name = own_name(shown) if ":" in target else target
        wiring.defaults.setdefault("aggregator", name)
        if ":" in target:
            own[name], code = made[shown], _include(wiring, target)
            wiring.aggregators[name] = f"{code}()" if is_factory(imported(target)) else code
        elif name not in aggregators.names():
            raise InputError(f"there is no aggregator '{printable(name, 60)}'; see `us130 list`")
    return own


def _with_its_privacy(policy: Policy, privacy: Privacy) -> Policy:
    """The policy, raised to all that the tool's default run has."""
    clinics = privacy.colluders + 2 if privacy.secure else 0
    asked = {"secure": privacy.secure, "max_epsilon": privacy.epsilon, "max_delta": privacy.delta}
    return Policy.of(
        dict(policy) | asked | {"min_clinics": max(policy.min_clinics, clinics), "min_cell": privacy.min_cell}
    )


def wiring_for(
    task: str | None, models: list[str], chosen: list[str], options: list[str], privacy: Mapping[str, Any]
) -> Wiring:
    """`privacy` has those of `secure`, `epsilon`, `delta` and `policy` that were given. Any of them makes a policy."""
    wiring = Wiring()
    if task:
        _wire_task(wiring, task)
    own_models = _wire_models(wiring, models)
    team = Team(_wire_aggregators(wiring, chosen), own_models, wiring.task)
    if joined := [option for option in options if "," in option or ";" in option]:
        raise InputError(f"option {printable(joined[0], 60)}: a tool splits options at commas; give each its --option")
    if models or chosen or options or privacy or not wiring.task.target.has_classes:
        spec = RunSpec(**wiring.defaults, options=parse_options(options), **privacy)
        plan, model = team.plan(spec), spec.model or choose(None, wiring.task, 0).name
        wiring.defaults |= {"model": model, "aggregator_options": ", ".join(options)}
        wiring.defaults["federated_rounds"] = plan.exchanges
        if privacy:
            wiring.policy = _with_its_privacy(spec.policy, plan.privacy)
            wiring.defaults |= wiring.policy.defaults(model=model)
            wiring.defaults |= {"delta": plan.privacy.delta} if plan.privacy.delta else {}
    return wiring
