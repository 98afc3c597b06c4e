"""A federated run beside its two baselines: all rows pooled, and each clinic on its own."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import aggregators
from aggregators import AggregationError, DenseAggregator
from aggregators.payloads.limits import Limits
from aggregators.sdk import AppAggregator
from clients.errors import InputError
from clients.evaluation import Ranking
from clients.learners.base import Predictor
from clients.learners.catalogue import learner_for
from clients.run.clinic import Step
from clients.run.plan import Plan
from clients.tables.cohort import Cohort
from us130_app.data.partitions import Federation
from us130_app.report.analysis import Baselines, Scored
from us130_app.runtime.runner import federate
from us130_app.simulation.attacks import attackers_among, conducts
from us130_app.simulation.result import Result

#: Told what is being done, how much of it is done, and how much there is.
Progress = Callable[[str, int, int], None]
_CHECKPOINTS = 20
#: No payload may set these, but in a simulation the user is the coordinator.
COORDINATORS_OPTIONS = {"device", *Limits.model_fields}


def make_plan(model: Any, aggregator: Any, options: Mapping[str, Any], rounds: int | None, seed: int) -> Plan:
    """`aggregator` is a name, an instance, or a function `(updates, weights) -> vector`."""
    options = dict(options)
    if aggregator is None or isinstance(aggregator, str):
        name = aggregator or learner_for(model).default_aggregator
        pinned = {key: options.pop(key) for key in COORDINATORS_OPTIONS & options.keys()}
        try:
            instance: AppAggregator = aggregators.create(name, **pinned)
        except AggregationError as error:
            raise InputError(str(error)) from None
    elif isinstance(aggregator, type) or not (hasattr(aggregator, "aggregate") or callable(aggregator)):
        raise InputError("aggregator: give a name, an instance such as MyAggregator(), or a function")
    else:
        instance = aggregator if hasattr(aggregator, "aggregate") else DenseAggregator(rule=aggregator)
        name = getattr(aggregator, "__name__", type(aggregator).__name__)
        if type(aggregator).__module__.startswith("aggregators."):
            name = aggregator.pinned.get("rule", aggregator.name) if aggregator.name == "mean" else aggregator.name
    return Plan.build(model, name, options, rounds=rounds, seed=seed, extra={name: instance})


def train_baselines(federation: Federation, plan: Plan, progress: Progress) -> Baselines:
    """The same learner and budget, on sound records: as many passes over each row as in the federation."""
    alone = plan.alone()

    def scored(name: str, cohort: Cohort) -> Scored:
        return Scored.of(federate({name: cohort}, alone).model, federation.test)

    label, clinics = f"{plan.learner.name}: pooled and local baselines", federation.readable
    progress(label, 0, len(clinics) + 1)
    baselines = Baselines(scored("pooled", Cohort.joined(list(clinics.values()))), {}, {})
    for done, (name, cohort) in enumerate(clinics.items(), 1):
        progress(label, done, len(clinics) + 1)
        try:
            baselines.local[name] = scored(name, cohort)
        except RuntimeError as error:
            baselines.failures[name] = str(error)
    progress(label, len(clinics) + 1, len(clinics) + 1)
    return baselines


@dataclass(frozen=True)
class Study:
    """A checked plan for one federation: building it refuses what cannot work, before any training."""

    federation: Federation
    plan: Plan
    attack: str | None
    attackers: list[str]

    @classmethod
    def of(cls, federation: Federation, plan: Plan, attackers: int | None, attack: str | None) -> "Study":
        if not isinstance(federation, Federation):
            raise InputError("simulate takes clinics; call us130_app.partition(us130_app.load()) first")
        plan.require_clinics(len(federation.readable), len(federation.clinics))
        return cls(federation, plan, attack, attackers_among(list(federation.readable), attackers, attack, plan))

    def run(self, progress: Progress) -> Result:
        plan, test = self.plan, self.federation.test
        label = f"{plan.learner.name}: federated with {plan.aggregator_name}"
        checkpoints: dict[int, Predictor] = {}
        every = -(-plan.rounds // _CHECKPOINTS)

        def observe(step: Step) -> None:
            progress(label, step.round, plan.rounds)
            if (step.round % every == 0 or step.reply.get("done")) and step.round not in checkpoints:
                checkpoints[step.round] = step.learner.predictor()

        progress(label, 0, plan.rounds)
        faults = conducts(list(self.federation.readable), self.attackers, self.attack, plan.seed)
        run = federate(self.federation.clinics, plan, faults, observe)
        progress(label, plan.rounds, plan.rounds)
        scored = Scored.of(run.model, test)
        scores = {
            n: p.scores(test) if plan.rounds > 1 else scored.probabilities for n, p in sorted(checkpoints.items())
        }
        course = {number: Ranking(values, test.labels).figures()[0] for number, values in scores.items()}
        return Result(self.federation, plan, run, scored, course, self.attack, list(self.attackers))


def quietly(label: str, done: int, total: int) -> None:
    """Progress that nobody watches."""


def simulate(
    clinics: Federation,
    model: Any = "logistic",
    aggregator: Any = None,
    *,
    options: Mapping[str, Any] | None = None,
    rounds: int | None = None,
    seed: int = 0,
    attackers: int | None = None,
    attack: str | None = None,
    baselines: bool = True,
) -> Result:
    """Train through the FL-Net SDK, and evaluate on the test rows.

    `model` is a name, or an unfitted scikit-learn linear model or forest, or a torch module that maps
    `len(clients.COLUMN_NAMES)` inputs to one logit. `aggregator` is a name, an instance, or a function
    `(updates, weights) -> vector`. Neither is changed. `options` are those of `us130 run --option`.
    """
    study = Study.of(clinics, make_plan(model, aggregator, options or {}, rounds, seed), attackers, attack)
    result = study.run(quietly)
    return replace(result, baselines=train_baselines(clinics, study.plan, quietly)) if baselines else result
