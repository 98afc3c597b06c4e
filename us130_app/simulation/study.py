"""A simulated federated run: its plan, its faults, and what it is compared with."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from clients.errors import InputError, RunError
from clients.evaluation import Ranking
from clients.learners.base import Predictor
from clients.run.plan import Plan
from clients.run.settings import listing_settings
from clients.run.spec import RunSpec
from clients.stage import EndedRound
from clients.tasks.cohort import Cohort
from us130_app.data.partitions import Federation
from us130_app.evidence.analysis import Scored
from us130_app.runtime.federate import Run, federate
from us130_app.simulation.attacks import attackers_among, faults
from us130_app.simulation.baselines import PendingBaselines, Progress, quietly
from us130_app.simulation.guarantee import require_a_guarantee, warnings_before_training
from us130_app.simulation.result import Result
from us130_app.simulation.workers import Workers

_CHECKPOINTS = 20


def _train(
    clinics: Mapping[str, Cohort | InputError],
    test: Cohort,
    plan: Plan,
    attackers: list[str],
    attack: str | None,
    on_round: Callable[[int], None] = lambda done: None,
) -> tuple[Run, Scored, dict[int, float]]:
    """The run, its model's risks for the test rows, and their AUROC by round."""
    checkpoints: dict[int, Predictor] = {}
    # Early stopping may end the run at any round. So its checkpoints begin densely, and are thinned as they add up.
    every = 1 if plan.spec.patience else -(-plan.rounds // _CHECKPOINTS)

    def observe(ended: EndedRound) -> None:
        nonlocal every
        on_round(ended.round)
        if ended.round > every * _CHECKPOINTS:
            every *= 2
            for number in [number for number in checkpoints if number % every]:
                del checkpoints[number]
        if (ended.round % every == 0 or ended.reply.get("done")) and ended.round not in checkpoints:
            checkpoints[ended.round] = ended.learner.predictor()

    on_round(0)
    readable = [name for name, rows in clinics.items() if isinstance(rows, Cohort)]
    run = federate(clinics, plan, faults(readable, attackers, attack, plan.seed), observe)
    scored = Scored.of(run.model, test)
    scores = {n: p.scores(test) if plan.rounds > 1 else scored.probabilities for n, p in sorted(checkpoints.items())}
    return run, scored, {number: Ranking(values, test.labels).figures()[0] for number, values in scores.items()}


@dataclass(frozen=True)
class Study:
    """A checked plan for one federation: building it refuses what cannot work, before any training."""

    federation: Federation
    plan: Plan
    attack: str | None
    attackers: list[str]

    @classmethod
    def of(cls, federation: Federation, plan: Plan, attackers: int | None, attack: str | None) -> "Study":
        plan.require_clinics(len(federation.readable), len(federation.clinics))
        federation = require_a_guarantee(federation, plan, attack)
        return cls(federation, plan, attack, attackers_among(list(federation.readable), attackers, attack, plan))

    @property
    def warnings(self) -> list[str]:
        """What the user should know before training."""
        return warnings_before_training(self.federation, self.plan)

    def run(self, progress: Progress) -> Result:
        return self.start(Workers(), progress)()

    def complete(self, workers: Workers, progress: Progress, baselines: bool, leave_one_out: bool) -> Result:
        """The run, and what it is compared with. The `workers` begin on the baselines at once."""
        pending = PendingBaselines(self.federation, self.plan, workers) if baselines else None
        result = self.run(progress)
        if leave_one_out:
            result = self.with_each_left_out(result, progress)
        if pending is None:
            return result
        return replace(self.with_cost_of_privacy(result, progress), baselines=pending.result(progress))

    def start(self, workers: Workers, progress: Progress) -> Callable[[], Result]:
        """Hands the training to `workers`. The function that it returns waits for the result."""
        federation, plan = self.federation, self.plan
        label = f"{plan.model.name}: federated with {plan.aggregator_name}"
        if self.attackers:
            label += f" under {self.attack}"
        train = partial(_train, federation.clinics, federation.test, plan, self.attackers, self.attack)
        job = workers.add(partial(train, lambda done: progress(label, done, plan.rounds)), train)

        def result() -> Result:
            run, scored, course = workers.result(job)
            progress(label, plan.rounds, plan.rounds)
            return Result(federation, plan, run, scored, course, self.attack, list(self.attackers))

        return result

    def require_one_to_spare(self) -> None:
        """Refuses, before any training, to leave a clinic out if the others cannot do without it."""
        usable = len(self.federation.readable)
        if usable - len(self.attackers) < 2:
            raise InputError("leaving one clinic out takes at least 2 clinics without a fault; add clinics")
        try:
            self.plan.require_clinics(usable - 1, len(self.federation.clinics) - 1)
        except InputError as error:
            raise InputError(f"with one clinic left out, {error}") from None

    def with_each_left_out(self, result: Result, progress: Progress) -> Result:
        """The result, beside the same run without each clinic in turn. The other clinics keep their faults."""
        federation, label = self.federation, f"{self.plan.model.name}: {self.plan.aggregator_name} without each clinic"
        if self.attackers:
            label += f" under {self.attack}"
        left_out, notes = {}, list(result.run.notes)
        for done, absent in enumerate(federation.readable):
            progress(label, done, len(federation.readable))
            others = {name: rows for name, rows in federation.clinics.items() if name != absent}
            present = [name for name in federation.readable if name != absent]
            faulty = faults(present, [name for name in self.attackers if name != absent], self.attack, self.plan.seed)
            try:
                left_out[absent] = Scored.of(federate(others, self.plan, faulty).model, federation.test)
            except RunError as error:  # the comparison must not cost the model
                notes.append(f"the run without {absent} failed: {error}")
        progress(label, len(federation.readable), len(federation.readable))
        return replace(result, left_out=left_out, run=replace(result.run, notes=notes))

    def with_cost_of_privacy(self, result: Result, progress: Progress) -> Result:
        """The result, beside that of the same run without its privacy."""
        if (plain := self.plan.without_privacy()).privacy == self.plan.privacy:
            return result

        def shown(label: str, done: int, total: int) -> None:
            progress(f"{label}, without privacy", done, total)

        try:
            return replace(result, unprotected=replace(self, plan=plain).run(shown))
        except RunError as error:  # the comparison must not cost the model
            notes = [*result.run.notes, f"the same run without privacy failed, so its cost is unknown: {error}"]
            return replace(result, run=replace(result.run, notes=notes))


@listing_settings
def simulate(
    clinics: Federation,
    model: Any = "logistic",
    aggregator: Any = None,
    *,
    options: Mapping[str, Any] | None = None,
    attackers: int | None = None,
    attack: str | None = None,
    baselines: bool = True,
    leave_one_out: bool = False,
    **settings: Any,
) -> Result:
    """Train through the FL-Net SDK, and evaluate on the test rows.

    Args:
        clinics: What `partition` gives.
        model: A name; a torch factory such as a class `Net(n_inputs)`, whose module gives one logit a row; a
            `Learner` class; or a torch module or an unfitted scikit-learn linear model or forest, which is copied
            and never changed.
        aggregator: A name, an instance, a rule function or a `Method`; by default, the model's own. It is
            never changed.
        options: Those of `us130 run --option`, such as `{"trim": 2, "client.lr": 0.1}`.
        attackers: How many of the first clinics are faulty; one, if only `attack` is given.
        attack: Their fault. `us130 list` describes each.
        baselines: Also train the pooled model and each clinic's own; with privacy, the same run without it too.
        leave_one_out: Also train once without each clinic, to see what one that did not take part would get.
        **settings: The run's settings.

    >>> from us130_app import load, partition
    >>> result = simulate(partition(load("synthetic", rows=2000), 3), "logistic", "median", rounds=2)
    >>> list(result.table().index)
    ['local (mean)', 'federated', 'pooled']
    """
    if not isinstance(clinics, Federation):
        raise InputError("simulate takes clinics; call us130_app.partition(us130_app.load()) first")
    spec = RunSpec(model=model, aggregator=aggregator, options=options, **settings)
    study = Study.of(clinics, Plan.of(spec, clinics.dataset.task), attackers, attack)
    if leave_one_out:
        study.require_one_to_spare()
    for warning in study.warnings:
        warnings.warn(warning, stacklevel=2)
    return study.complete(Workers(), quietly, baselines, leave_one_out)
