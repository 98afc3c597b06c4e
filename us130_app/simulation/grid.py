"""The settings that tuning tries: every combination of the listed values, each with its plan."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice, product
from math import prod
from typing import Any

import numpy as np

from aggregators.errors import located, printable
from clients.errors import InputError, RunError
from clients.learners.choice import choose
from clients.run.plan import Plan
from clients.run.spec import RunSpec
from clients.tasks.task import Task
from us130_app.data.folds import check_folds

#: Each setting is trained once for each fold.
MAX_RUNS = 1000
#: The one key of a grid that is no option.
ROUNDS = "rounds"


def cause_of(error: Exception) -> str:
    """Our errors name their cause. Any other is from a team's code, and needs its line."""
    return str(error) if isinstance(error, InputError | RunError) else located(error)


@dataclass(frozen=True)
class Candidate:
    """One setting: a value for each option of the grid that applies to it."""

    values: dict[str, Any]
    #: Or why it has none.
    plan: Plan | str


def _values(name: str, given: Any) -> list[Any]:
    """Each value once. numpy's numbers become Python's, which the options expect."""
    several = given.tolist() if isinstance(given, np.ndarray) else given
    if isinstance(several, str | Mapping) or not isinstance(several, Iterable):
        several = [several]
    listed = [one.item() if isinstance(one, np.generic) else one for one in islice(several, MAX_RUNS + 1)]
    if not listed:
        raise InputError(f"option {printable(name, 60)}: has no values to try; list some, or leave it out")
    if len(listed) > MAX_RUNS:
        raise InputError(f"option {printable(name, 60)}: has more values than the limit of {MAX_RUNS:,} runs allows")
    return [one for place, one in enumerate(listed) if one not in listed[:place]]


def _plan(spec: RunSpec, values: Mapping[str, Any], task: Task) -> Plan | str:
    options = spec.options | {name: value for name, value in values.items() if name != ROUNDS}
    try:
        return Plan.of(spec.changed(options=options, rounds=values.get(ROUNDS, spec.rounds)), task)
    except Exception as error:  # a team's own code checks options too
        return cause_of(error)


def _combinations(spec: RunSpec, listed: Mapping[str, list[Any]], task: Task) -> list[dict[str, Any]]:
    """A rule's own options exist only under that rule, so the other rules are tried without them."""
    every = [dict(zip(listed, values, strict=True)) for values in product(*listed.values())]
    bare = {str(rule): _plan(spec, {"rule": rule}, task) for rule in listed.get("rule", ())}
    known = {rule: plan.option_names for rule, plan in bare.items() if isinstance(plan, Plan)}
    of_any_rule = {name for names in known.values() for name in names}
    combinations: list[dict[str, Any]] = []
    for values in every:
        foreign = of_any_rule - known.get(str(values.get("rule")), of_any_rule)
        if (own := {name: value for name, value in values.items() if name not in foreign}) not in combinations:
            combinations.append(own)
    return combinations


@dataclass(frozen=True)
class Grid:
    """Building it refuses what cannot work, before any data is read."""

    #: What all settings share.
    spec: RunSpec
    #: By option, the values to try.
    listed: dict[str, list[Any]]
    candidates: list[Candidate]
    folds: int

    @classmethod
    def of(cls, spec: RunSpec, grid: Any, folds: int, task: Task) -> "Grid":
        if spec.epsilon is not None:
            raise InputError(
                "tune cannot promise an epsilon: each setting and each fold is another run on the same patients, and "
                "the scores that choose among them have no noise; keep the defaults under epsilon, which need no "
                "tuning on these patients, or leave epsilon out"
            )
        check_folds(folds)
        if not isinstance(grid, Mapping) or not all(isinstance(name, str) for name in grid):
            raise InputError('grid: give a dict of the values to try, such as {"l2": [3, 30, 300]}')
        listed = {name: _values(name, given) for name, given in grid.items()}
        if twice := sorted(listed.keys() & {*spec.options, *([ROUNDS] if spec.rounds else [])}):
            raise InputError(f"option {printable(twice[0], 60)}: is in the grid and is also fixed; keep one")
        if (settings := prod(map(len, listed.values()))) * folds > MAX_RUNS:
            raise InputError(
                f"{settings:,} settings on {folds} folds make {settings * folds:,} runs, and the limit is "
                f"{MAX_RUNS:,}; list fewer values, far apart, and then tune again near the best"
            )
        chosen = spec.changed(model=choose(spec.model, task, spec.seed))
        candidates = [Candidate(one, _plan(chosen, one, task)) for one in _combinations(chosen, listed, task)]
        made = cls(spec, listed, candidates, int(folds))
        made._require_a_choice()
        return made

    def _require_a_choice(self) -> None:
        if not self.plans:
            # An unknown option or aggregator spoils every setting, and a bad value only some. So the commonest leads.
            raise InputError(Counter(one.plan for one in self.candidates).most_common(1)[0][0])
        if len(self.candidates) < 2:
            raise InputError(
                "there is nothing to choose from; list two or more values of an option, such as "
                '--option client.l2=3,30,300, or grid={"client.l2": [3, 30, 300]} in Python'
            )
        for name in self.varied:
            if all(name in plan.contract.pinned and name in plan.wishes for plan in self.plans.values()):
                raise InputError(
                    f"option {printable(name, 60)}: the aggregator has fixed it, so every value would give the same "
                    "model; make the aggregator without it, and with a part's name in place of an instance of it"
                )

    @property
    def plans(self) -> dict[int, Plan]:
        """By their place among the candidates, those that can be trained."""
        return {place: one.plan for place, one in enumerate(self.candidates) if isinstance(one.plan, Plan)}

    @property
    def first_plan(self) -> Plan:
        """Its model and its aggregator are those of every setting."""
        return next(iter(self.plans.values()))

    @property
    def varied(self) -> list[str]:
        return [name for name, values in self.listed.items() if len(values) > 1]
