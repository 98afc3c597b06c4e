"""What a federated run is compared with: all rows pooled, and each clinic on its own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from clients.errors import RunError
from clients.run.plan import Plan
from clients.tasks.cohort import Cohort
from us130_app.data.folds import Split
from us130_app.data.partitions import Federation
from us130_app.evidence.analysis import Baselines, Scored
from us130_app.runtime.federate import federate
from us130_app.runtime.progress import Progress
from us130_app.simulation.workers import Workers


def workers_for(federation: Federation) -> Workers:
    rows = sum(map(len, federation.readable.values()))
    return Workers.for_table(rows, len(federation.test.task.column_names), preload=__name__)


@contextmanager
def naming_the_fold(split: Split) -> Iterator[None]:
    try:
        yield
    except RunError as error:
        if split.fold is None:
            raise
        raise RunError(f"in the run without fold {split.fold + 1}, {error}") from error


class PendingScores:
    """One rival of the global model, trained and scored once for each split that has rows to score.

    Making it hands the training to `workers`, so that other cores can begin at once.
    """

    def __init__(self, federation: Federation, workers: Workers, job: Callable[[Split], Callable[[], Scored]]) -> None:
        self._workers = workers
        self._jobs = [(split, workers.add(job(split))) for split in federation.splits if len(split.test)]

    def result(self) -> Scored:
        parts = []
        for split, job in self._jobs:
            with naming_the_fold(split):
                parts.append(self._workers.result(job))
        return Scored.joined(parts)


def _train_and_score(name: str, cohorts: list[Cohort], plan: Plan, test: Cohort) -> Scored:
    if not cohorts:
        raise RunError("it has no patient left to train on")
    return Scored.of(federate({name: Cohort.joined(cohorts)}, replace(plan, baseline_of=len(cohorts))).model, test)


class PendingBaselines:
    """The same learner and budget, on sound records: as many passes over each row as in the federation."""

    def __init__(self, federation: Federation, plan: Plan, workers: Workers) -> None:
        alone, self._label = plan.alone(), f"{plan.model.name}: pooled and local baselines"

        def pending(name: str, clinics: list[str]) -> PendingScores:
            def job(split: Split) -> Callable[[], Scored]:
                cohorts = [rows.at(clinic) for clinic in clinics if isinstance(rows := split.clinics[clinic], Cohort)]
                return partial(_train_and_score, name, cohorts, alone, split.test)

            return PendingScores(federation, workers, job)

        self._pooled = pending("pooled", list(federation.readable))
        self._local = {name: pending(name, [name]) for name in federation.readable}

    def result(self, progress: Progress) -> Baselines:
        total = len(self._local) + 1
        progress(self._label, 0, total)
        baselines = Baselines(self._pooled.result(), {}, {})
        for done, (name, local) in enumerate(self._local.items(), 1):
            progress(self._label, done, total)
            try:
                baselines.local[name] = local.result()
            except RuntimeError as error:
                baselines.failures[name] = str(error)
        progress(self._label, total, total)
        return baselines
