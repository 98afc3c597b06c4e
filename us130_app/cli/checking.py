"""What `us130 check` does."""

from dataclasses import replace
from typing import Any

import numpy as np

from aggregators.errors import AggregationError, printable
from aggregators.testing import check_aggregator
from aggregators.testing.properties import Broken
from aggregators.testing.scenarios import CLIENTS
from clients.errors import InputError, RunError
from clients.methods.base import Method
from us130_app.cli.code import imported, named_models
from us130_app.cli.terminal import say
from us130_app.data.dataset import load
from us130_app.data.partitions import partition
from us130_app.simulation.study import simulate

_ROWS, _ROUNDS = 2000, 3


def _with_both_halves(method: Method, model: Any) -> dict[str, Broken | None]:
    """Short runs on made-up rows, in clinics of unequal size. By property: None if it held, else how it broke."""
    clinics = partition(load("synthetic", rows=_ROWS), CLIENTS, "size-skew")

    def trained(attack: str | None = None) -> Any:
        """The test rows' risks, or how the run broke."""
        try:
            result = simulate(clinics, model, method, rounds=_ROUNDS, attack=attack, baselines=False)
        except RunError as error:
            return Broken(str(error))
        causes = [*result.run.failures.values()]
        causes += [f"set aside: {one['reason']}" for one in result.metrics["set_aside"] if attack is None]
        return Broken(causes[0]) if causes else result.scored.probabilities

    if isinstance(first := trained(), Broken):
        return {"both halves train together": first}
    spoiled, fix = trained("nan"), "seed any random numbers, and keep what lasts in local.state"
    return {
        "both halves train together": None,
        "a clinic that is set aside goes on": spoiled if isinstance(spoiled, Broken) else None,
        "the same seed gives the same model": None if np.array_equal(trained(), first) else Broken(fix),
    }


def check(target: str, examples: int, model: str) -> bool:
    own = imported(target)
    try:
        verdict = check_aggregator(own, examples=examples, raise_on_failure=False)
    except AggregationError as error:
        raise InputError(f"{printable(target)}: {error}") from None
    if isinstance(own, Method):
        try:
            findings = _with_both_halves(own, *named_models([model]))
        except InputError as error:
            raise InputError(f"{error}. --model names the model that the method is for") from None
        verdict = replace(verdict, findings=verdict.findings | findings)
    say(*str(verdict).splitlines())
    return verdict.passed
