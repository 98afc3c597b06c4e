"""Running the properties over an aggregator, and saying what came of it."""

import reprlib
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from hypothesis import HealthCheck, Phase, Verbosity, given, settings
from hypothesis import strategies as st
from hypothesis.configuration import set_hypothesis_home_dir

from aggregators.coordinator.drafts import copy_of
from aggregators.errors import AggregationError, located
from aggregators.pipeline.aggregator import Aggregator
from aggregators.registry import as_aggregator, is_factory
from aggregators.testing.mutations import json_values, mutated, paths, replaced, with_nan
from aggregators.testing.properties import Broken, Subject, on_the_wire
from aggregators.testing.scenarios import Payloads, honest_runs

_short = reprlib.Repr()
_short.maxdict = _short.maxlist = 12


@dataclass(frozen=True, repr=False)
class Verdict:
    """What `check_aggregator` found. It prints as one line a property.

    >>> Verdict(["vector"], {"the order of arrival changes nothing": None}, validates=True).passed
    True
    """

    #: The kinds of payload that the aggregator takes.
    kinds: list[str]
    #: By property: None if it held, else how it broke.
    findings: dict[str, Broken | None]
    #: Whether it inherits our validation.
    validates: bool

    @property
    def passed(self) -> bool:
        return not any(self.findings.values())

    def __repr__(self) -> str:
        lines = [f"Payloads tried: {', '.join(self.kinds)}"]
        for name, broken in self.findings.items():
            lines.append(f"FAIL  {name}: {broken}" if broken else f"ok    {name}")
            if broken and broken.payload is not ...:
                lines.append(f"      smallest failing payload: {_short.repr(broken.payload)}")
        advice = "" if self.validates else " DenseAggregator(rule=your_function) does the validation for you."
        return "\n".join([*lines, "PASSED." if self.passed else f"FAILED.{advice}"])


def _search(strategy: st.SearchStrategy[Any], check: Callable[..., None], examples: int) -> None:
    """Seeded, and without files. Hypothesis shrinks a failure before it raises it."""

    @settings(
        max_examples=examples, derandomize=True, database=None, deadline=None, report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck), verbosity=Verbosity.quiet, phases=(Phase.generate, Phase.shrink),
    )  # fmt: skip
    @given(strategy)
    def run(case: tuple[Any, ...]) -> None:
        check(*case)

    # Hypothesis keeps caches in the working directory, unless it is given another.
    with tempfile.TemporaryDirectory() as scratch:
        set_hypothesis_home_dir(scratch)
        try:
            run()
        finally:
            set_hypothesis_home_dir(None)


def _properties(subject: Subject, examples: int) -> dict[str, Callable[[], None]]:
    rounds, clients = subject.rounds, min(map(len, subject.rounds))
    positions = st.integers(0, clients - 1)

    def cases(bad: Callable[[Any], st.SearchStrategy[Any]]) -> st.SearchStrategy[Any]:
        return st.integers(0, len(rounds) - 1).flatmap(lambda i: st.tuples(bad(rounds[i][-1]), st.just(i), positions))

    def every_field() -> None:
        for index in {0, len(rounds) - 1}:
            for path in paths(rounds[index][-1]):
                for bad in with_nan(rounds[index][-1], path):
                    subject.withstands(bad, index, 0)
                    subject.keeps_out(bad, index)
                subject.withstands(replaced(rounds[index][-1], path), index, 0)

    orders = st.tuples(st.permutations(range(max(map(len, rounds)))))
    return {
        "a NaN in any field, or a missing one, spoils nothing": every_field,
        "one changed field spoils nothing": lambda: _search(cases(mutated), subject.withstands, examples),
        "any JSON value as a payload spoils nothing": lambda: _search(
            cases(lambda _: json_values), subject.withstands, examples // 3 + 1
        ),
        "the order of arrival changes nothing": lambda: _search(orders, subject.ignores_order, examples // 15 + 2),
        "inputs, replies and state share no memory": subject.shares_nothing,
        "round 1 starts a new run": subject.starts_afresh,
    }


def _rounds_of(payloads: Payloads, factory: Callable[[], Any]) -> list[Payloads]:
    """State shows only in later rounds. So the team's round is sent three times, if the aggregator takes that."""
    try:
        numbered = [{"round": 1} | payload for payload in payloads]
        on_the_wire(numbered)
    except TypeError:
        raise AggregationError(
            "payloads: give dicts that the SDK can send; aggregators.pack takes torch tensors"
        ) from None
    rounds = [numbered, *([payload | {"round": payload["round"] + later} for payload in numbered] for later in (1, 2))]
    try:
        Subject(factory, rounds).play(rounds)
    except Broken:
        return rounds[:1]
    return rounds


def check_aggregator(
    factory: Any,
    payloads: Payloads | None = None,
    *,
    examples: int = 150,
    raise_on_failure: bool = True,
) -> Verdict:
    """Send bad payloads among honest ones to an aggregator, over several rounds, and say what broke.

    Args:
        factory: A class or a function that makes the aggregator, an instance, or a rule function.
        payloads: One round's honest payloads, for a kind of your own. By default they are of every documented
            kind that the aggregator takes, with the signals that it asks for.
        examples: How many random cases each property gets.
        raise_on_failure: Raise `AssertionError`, with the verdict as its text, if a property is broken.

    >>> import aggregators
    >>> check_aggregator(aggregators.LinearSVMAggregator, examples=3).passed
    True
    """
    advice = "the factory must take no arguments and return an aggregator; give its class, or a lambda"
    if not is_factory(factory):
        factory = partial(copy_of, factory if hasattr(factory, "aggregate") else as_aggregator(factory))
    try:
        made = factory()
    except Exception as error:
        raise AggregationError(f"{advice}. Calling it raised {located(error)}") from error
    if not callable(getattr(made, "aggregate", None)):
        raise AggregationError(advice)
    refusals: dict[str, Exception] = {}
    runs = dict(honest_runs(factory, refusals)) if payloads is None else {"your own": _rounds_of(payloads, factory)}
    if not runs:
        # A KeyError or a failed round only says that the aggregator does not take that kind of payload.
        # Any other error is likely the team's bug, so show one of those if there is one.
        kind = min(refusals, key=lambda kind: isinstance(refusals[kind], KeyError | AggregationError))
        raise AggregationError(
            f"it fails on honest payloads of every known kind, on {kind} with {located(refusals[kind])}; "
            "correct that, or give check_aggregator your own payloads"
        ) from refusals[kind]
    findings: dict[str, Broken | None] = {}
    for rounds in runs.values():
        for name, check in _properties(Subject(factory, rounds), max(examples // len(runs), 1)).items():
            try:
                findings[name] = findings.get(name) or check()
            except Broken as broken:
                findings[name] = broken
    verdict = Verdict(list(runs), findings, isinstance(made, Aggregator))
    if raise_on_failure and not verdict.passed:
        raise AssertionError(str(verdict))
    return verdict
