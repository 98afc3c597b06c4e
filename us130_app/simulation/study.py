"""A simulated federated run: its plan, its faults, and what it is compared with."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from clients.errors import InputError, RunError
from clients.run.plan import Plan
from clients.run.settings import listing_settings
from clients.run.spec import RunSpec
from us130_app.data.folds import Split
from us130_app.data.partitions import Federation
from us130_app.evidence.analysis import Scored
from us130_app.evidence.screening import screened
from us130_app.report.screening import suspects_by_fold
from us130_app.runtime.progress import Progress, progress, set_aside_in, suffixed
from us130_app.simulation import training
from us130_app.simulation.attacks import attackers_among
from us130_app.simulation.baselines import PendingBaselines, PendingScores, naming_the_fold, workers_for
from us130_app.simulation.guarantee import require_a_guarantee, warnings_before_training
from us130_app.simulation.result import Result
from us130_app.simulation.workers import Ticket, Workers

T = TypeVar("T")


def _require_clinics(federation: Federation, plan: Plan, absent: int = 0) -> None:
    """The run on all rows comes first, since its refusal has nothing to do with folds."""
    for split in reversed(federation.splits):
        try:
            plan.require_clinics(len(split.readable) - absent, len(split.clinics) - absent)
        except InputError as error:
            if split.fold is None:
                raise
            raise InputError(f"all of a clinic's patients are in fold {split.fold + 1}, and then {error}") from None


@dataclass(frozen=True)
class Study:
    """A checked plan for one federation: building it refuses what cannot work, before any training."""

    federation: Federation
    plan: Plan
    attack: str | None
    attackers: list[str]

    @classmethod
    def of(cls, federation: Federation, plan: Plan, attackers: int | None, attack: str | None) -> "Study":
        _require_clinics(federation, plan)
        federation = require_a_guarantee(federation, plan, attack)
        return cls(federation, plan, attack, attackers_among(list(federation.readable), attackers, attack, plan))

    @property
    def warnings(self) -> list[str]:
        """What the user should know before training."""
        return warnings_before_training(self.federation, self.plan)

    def complete(self, workers: Workers, progress: Progress, baselines: bool, leave_one_out: bool) -> Result:
        """The run, and what it is compared with. The `workers` begin on the folds and the baselines at once."""
        # A lone run stays in this process, which can show its rounds.
        finish = self.start(workers if self.federation.folds else Workers(), progress)
        pending = PendingBaselines(self.federation, self.plan, workers) if baselines else None
        result = finish()
        if leave_one_out:
            result = self.with_each_left_out(result, workers, progress)
        if pending is None:
            return result
        return replace(self.with_cost_of_privacy(result, workers, progress), baselines=pending.result(progress))

    def _label(self, text: str) -> str:
        return f"{self.plan.model.name}: {text}" + (f" under {self.attack}" if self.attackers else "")

    def start(self, workers: Workers, progress: Progress) -> Callable[[], Result]:
        """Hands the training to `workers`. The function that it returns waits for the result."""
        federation, plan = self.federation, self.plan
        *folds, whole = federation.splits
        label = self._label(f"federated with {plan.aggregator_name}") + (f", {len(folds)} folds" if folds else "")
        total = plan.rounds * len(federation.splits)

        def add(work: Callable[..., T], split: Split, place: int) -> Ticket[T]:
            job = partial(work, split, plan, self.attackers, self.attack)
            before = place * plan.rounds
            return workers.add(
                partial(job, lambda done, aside: progress(label, before + done, total, "round", aside)), job
            )

        saved = add(training.train, whole, 0)
        jobs = [add(training.train_fold, split, place) for place, split in enumerate(folds, 1)]

        def result() -> Result:
            run, on_test_rows = workers.result(saved)
            scores, notes = [], list(run.notes)
            for place, (split, job) in enumerate(zip(folds, jobs, strict=True), 1):
                with naming_the_fold(split):
                    scores.append(workers.result(job))
                notes += [
                    f"{name} dropped out of the run without fold {place}: {cause}"
                    for name, cause in scores[-1].failures.items()
                    if name not in run.failures
                ]
            # A run in another process has not told of its rounds.
            set_aside = {name: why for exchange in run.exchanges for name, why in set_aside_in(exchange).items()}
            progress(label, total, total, "round", set_aside)
            notes += suspects_by_fold(screened(run.last_training_report, plan), [fold.suspects for fold in scores])
            return Result(
                federation,
                plan,
                replace(run, notes=notes),
                Scored.joined([part.scored for part in (*scores, on_test_rows)]),
                training.course(scores or [on_test_rows], federation.judged.rows),
                self.attack,
                list(self.attackers),
                adapted_out_of_fold=np.concatenate([part.adapted for part in scores]) if scores else None,
            )

        return result

    def require_one_to_spare(self) -> None:
        """Refuses, before any training, to leave a clinic out if the others cannot do without it."""
        if min(len(split.readable) for split in self.federation.splits) - len(self.attackers) < 2:
            raise InputError("leaving one clinic out takes at least 2 clinics without a fault; add clinics")
        try:
            _require_clinics(self.federation, self.plan, absent=1)
        except InputError as error:
            raise InputError(f"with one clinic left out, {error}") from None

    def with_each_left_out(self, result: Result, workers: Workers, progress: Progress) -> Result:
        """The result, beside the same run without each clinic in turn."""

        def job(absent: str, split: Split) -> Callable[[], Scored]:
            return partial(training.train_without, absent, split, self.plan, self.attackers, self.attack)

        federation, label = self.federation, self._label(f"{self.plan.aggregator_name} without each clinic")
        pending = {absent: PendingScores(federation, workers, partial(job, absent)) for absent in federation.readable}
        left_out, notes = {}, list(result.run.notes)
        for done, (absent, scores) in enumerate(pending.items()):
            progress(label, done, len(pending), "run")
            try:
                left_out[absent] = scores.result()
            except RunError as error:  # the comparison must not cost the model
                notes.append(f"the run without {absent} failed: {error}")
        progress(label, len(pending), len(pending))
        return replace(result, left_out=left_out, run=replace(result.run, notes=notes))

    def with_cost_of_privacy(self, result: Result, workers: Workers, progress: Progress) -> Result:
        """The result, beside that of the same run without its privacy."""
        if (plain := self.plan.without_privacy()).privacy == self.plan.privacy:
            return result
        shown = suffixed(progress, ", without privacy")
        try:
            return replace(result, unprotected=replace(self, plan=plain).complete(workers, shown, False, False))
        except RunError as error:  # the comparison must not cost the model
            notes = [*result.run.notes, f"the same run without privacy failed, so its cost is unknown: {error}"]
            return replace(result, run=replace(result.run, notes=notes))


@listing_settings
def simulate(
    clinics: Federation,
    model: Any = None,
    aggregator: Any = None,
    *,
    options: Mapping[str, Any] | None = None,
    attackers: int | None = None,
    attack: str | None = None,
    baselines: bool = True,
    leave_one_out: bool = False,
    **settings: Any,
) -> Result:
    """Train through the FL-Net SDK, and evaluate on the test rows, or out of fold if the clinics have folds.

    Args:
        clinics: What `partition` gives.
        model: A name; a torch factory such as a class `Net(n_inputs)`, whose module gives one logit a row; a
            `Learner` class; or a torch module or an unfitted scikit-learn linear model or forest, which is copied
            and never changed. By default `logistic`; or, for another kind of outcome, `linear` or else `exact`.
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
    with workers_for(clinics) if clinics.folds else Workers() as workers, progress() as shown:
        return study.complete(workers, shown, baselines, leave_one_out)
