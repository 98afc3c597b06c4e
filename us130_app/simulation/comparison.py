"""Several models, aggregators and attacks on the same clinics, and over several seeds."""

from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from aggregators.errors import AggregationError, printable
from aggregators.kernels.devices import Array
from aggregators.pipeline.definition import COORDINATORS_OPTIONS
from clients.errors import InputError, RunError
from clients.learners.base import TORCH
from clients.learners.choice import Choice, Named, choose
from clients.run.aggregating import fits
from clients.run.plan import Plan
from clients.run.spec import RunSpec
from clients.tasks.cohort import Cohort
from clients.tasks.task import Task
from us130_app.data.partitions import Federation
from us130_app.evidence.analysis import Baselines, can_judge
from us130_app.evidence.findings import Findings, Seed
from us130_app.evidence.standings import standings
from us130_app.runtime.progress import Progress, suffixed
from us130_app.simulation.baselines import PendingBaselines, workers_for
from us130_app.simulation.compared import Comparison
from us130_app.simulation.describing import cohort_for_report
from us130_app.simulation.result import Result
from us130_app.simulation.study import Study
from us130_app.simulation.workers import Workers

#: Among several attacks, this stands for a run without any.
NO_ATTACK = "none"
#: The names under which a run shows its model and its aggregator.
Pair = tuple[str, str]
#: The same, and its attack.
RunKey = tuple[str, str, str | None]


def _fits(model: Choice, aggregator: Any) -> bool:
    given = aggregator.own if isinstance(aggregator, Named) else aggregator
    try:
        return given is None or fits(model.learner, given)
    except AggregationError:  # it is no aggregator at all, which its plan explains
        return False


def _unlike(name: str, taken: Container[str]) -> str:
    """Two instances of one class have one name, so later ones are numbered."""
    number = 1
    while (numbered := name if number == 1 else f"{name}-{number}") in taken:
        number += 1
    return numbered


def _plans(spec: RunSpec, models: Sequence[Choice], aggregators: Sequence[Any], task: Task) -> dict[Pair, Plan]:
    """Each model with each of the aggregators that fits it, or with its own; each run with the options that it has."""

    def plan(model: Choice, aggregator: Any, names: Container[str]) -> Plan:
        options = {name: value for name, value in spec.options.items() if name in names}
        return Plan.of(spec.changed(model=model, aggregator=aggregator, options=options), task)

    fitting = [[place for place, one in enumerate(aggregators) if _fits(model, one)] for model in models]
    for place, aggregator in enumerate(aggregators):
        if not any(place in places for places in fitting):
            plan(models[0], aggregator, ())  # raises, with the reason and the choices
    plans: dict[Pair, Plan] = {}
    unused = set(spec.options)
    for model, places in zip(models, fitting, strict=True):
        for aggregator in [aggregators[place] for place in places] or [None]:
            bare = plan(model, aggregator, ())
            # A rule's own options exist only once that rule is chosen.
            if "rule" in spec.options.keys() & bare.option_names:
                bare = plan(model, aggregator, ["rule"])
            known = bare.option_names | COORDINATORS_OPTIONS
            shown = _unlike(bare.aggregator_name, [theirs for own, theirs in plans if own == model.name])
            plans[model.name, shown] = plan(model, aggregator, known)
            unused -= known
    if unused:
        raise InputError(f"option {printable(min(unused), 60)}: none of these runs has it; see `us130 list NAME`")
    return plans


def _studies(
    federation: Federation, plans: Mapping[Pair, Plan], attackers: int | None, attacks: Sequence[str]
) -> tuple[dict[RunKey, Study], list[str]]:
    """Each plan under each attack that fits it; and why the others are not run. One that fits none is refused."""
    for plan in plans.values():
        plan.require_clinics(len(federation.readable), len(federation.clinics))
    if not attacks:
        return {(*pair, None): Study.of(federation, plan, attackers, None) for pair, plan in plans.items()}, []
    studies: dict[RunKey, Study] = {}
    skipped = []
    for attack in attacks:
        fault, refusals = (None, None) if attack == NO_ATTACK else (attackers, attack), []
        for pair, plan in plans.items():
            try:
                studies[*pair, fault[1]] = Study.of(federation, plan, *fault)
            except InputError as error:
                refusals.append(error)
        if len(refusals) == len(plans):
            raise refusals[0]
        skipped += [f"Not run: {error}." for error in refusals]
    return {key: study for pair in plans for key, study in studies.items() if key[:2] == pair}, skipped


def _results(
    studies: Mapping[RunKey, Study], workers: Workers, progress: Progress, with_baselines: bool
) -> Iterator[tuple[RunKey, Result | RunError]]:
    """Each study's result, or why it failed. Runs of one model share their baselines."""
    # torch stays in the memory of every process that has used it. So networks come last, when all else is freed.
    keys = sorted(studies, key=lambda key: TORCH in studies[key].plan.learner.abilities)
    # A finished study holds its model. So each is taken off this queue when its turn comes, and can then be freed.
    started, pending = deque[Callable[[], Result]](), {}
    for key in keys:
        started.append(studies[key].start(workers, progress))
        if with_baselines and key[0] not in pending:
            pending[key[0]] = PendingBaselines(studies[key].federation, studies[key].plan, workers)
    baselines: dict[str, Baselines] = {}
    for key in keys:
        try:
            result = started.popleft()()
        except RunError as error:  # one diverging run must not cost the others
            yield key, error
            continue
        if (model := key[0]) in pending:
            baselines[model] = pending.pop(model).result(progress)
        yield key, replace(result, baselines=baselines[model]) if with_baselines else result


def _seed_line(result: Result) -> Seed:
    evidence, rows = result.evidence, result.evidence.test
    figures, (lead, *others) = evidence.scored.figures(rows), rows.task.target.terms.figures
    line: Seed = {
        "seed": result.plan.seed,
        "local": {name: model.lead(rows) for name, model in evidence.baselines.local.items()},
        "federated": evidence.scored.lead(rows),
        "pooled": evidence.baselines.pooled.lead(rows) if evidence.baselines.pooled else None,
        "others": {figure.name: figures[figure.name] for figure in others},
        "course": result.points,
        "cost": result.cost(),
    }
    if tested := result.beside_the_folds:
        line["tested"] = tested.scored.figures(tested.test)[lead.name] if can_judge(tested.test) else None
    return line


def _by_patient(rows: Cohort) -> Array:
    """An order in which to pair the seeds' risks, since each seed's folds put the rows in another.

    A bootstrap sees only a row's patient and outcome, so rows that agree in both may change places.
    """
    return np.lexsort((rows.labels, *([] if rows.times is None else [rows.times]), rows.patients))


@dataclass
class _Repeated:
    """What is kept of one run while it is repeated under each seed. Its models are not."""

    findings: Findings
    #: By seed, the risks of the rows that are judged, in the order of `_by_patient`.
    risks: dict[int, Array] = field(default_factory=dict)


@dataclass(frozen=True)
class Lineup:
    """The checked plans of a comparison, by seed. Building it refuses what cannot work, before any data is read."""

    plans: dict[int, dict[Pair, Plan]]

    @classmethod
    def of(
        cls, spec: RunSpec, models: Sequence[Any], aggregators: Sequence[Any], seeds: Iterable[int], task: Task
    ) -> "Lineup":
        """The `spec` has the options and the settings that the runs share."""

        def under(seed: int) -> dict[Pair, Plan]:
            seeded = spec.changed(seed=seed)
            chosen: list[Choice] = []
            for model in (choose(model, task, seed) for model in models):
                chosen.append(replace(model, name=_unlike(model.name, [one.name for one in chosen])))
            return _plans(seeded, chosen, aggregators, task)

        return cls({seed: under(seed) for seed in seeds})

    def first_study(self, federation: Federation) -> Study:
        """Its clinics and its warnings are those of every run under the first seed."""
        plans = next(iter(self.plans.values()))
        return Study.of(federation, next(iter(plans.values())), None, None)

    def run(
        self,
        federation_for: Callable[[int], Federation],
        attackers: int | None,
        attacks: Sequence[str],
        progress: Progress,
        baselines: bool = True,
        leave_one_out: bool = False,
    ) -> Comparison:
        """`federation_for` gives the clinics for a seed. The rows that are judged must be the same under every seed."""
        runs: dict[RunKey, _Repeated | None] = {}
        skipped: list[str] = []
        failures, deals = [], set()
        first = self.first_study(federation_for(next(iter(self.plans))))
        with workers_for(first.federation) as workers:
            for seed, plans in self.plans.items():
                shown = suffixed(progress, f" (seed {seed})") if len(self.plans) > 1 else progress
                studies, skipped = _studies(federation_for(seed), plans, attackers, attacks)
                for study in studies.values() if leave_one_out else ():
                    study.require_one_to_spare()
                federation = next(iter(studies.values())).federation
                dealt = (*federation.readable.values(), federation.judged.rows)
                deals.add(hash(tuple(rows.patients.tobytes() for rows in dealt)))
                # The runs are reported in the order in which they were asked for, whatever the order of training.
                runs = dict.fromkeys(studies) | runs
                for key, result in _results(studies, workers, shown, baselines):
                    model, aggregator, attack = key
                    if isinstance(result, RunError):
                        under = f" under {attack}" if attack else ""
                        failures.append(f"{model} with {aggregator}{under} (seed {seed}) failed: {result}")
                        continue
                    if (run := runs[key]) is None:
                        result = studies[key].with_each_left_out(result, workers, shown) if leave_one_out else result
                        result = studies[key].with_cost_of_privacy(result, workers, shown) if baselines else result
                        run = runs[key] = _Repeated(result.findings)
                        run.findings["aggregator"] = aggregator
                    run.findings["seeds"].append(_seed_line(result))
                    run.risks[seed] = result.evidence.scored.probabilities[_by_patient(result.evidence.test)]
        if not (finished := {key: run for key, run in runs.items() if run}):
            raise InputError(failures[0])
        rows, risks = first.federation.judged.rows, [run.risks for run in finished.values()]
        stand = standings(risks, [key[2] for key in finished], rows.take(_by_patient(rows)))
        for run, standing in zip(finished.values(), stand, strict=True):
            run.findings.update({"standing": standing, "seeds_keep_clinics": len(deals) == 1})
        return Comparison(
            [run.findings for run in finished.values()],
            [*dict.fromkeys(skipped), *failures],
            cohort_for_report(first.federation, first.plan.privacy),
        )
