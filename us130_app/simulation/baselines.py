"""What a federated run is compared with: all rows pooled, and each clinic on its own."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from clients.run.plan import Plan
from clients.tasks.cohort import Cohort
from us130_app.data.partitions import Federation
from us130_app.evidence.analysis import Baselines, Scored
from us130_app.runtime.federate import federate
from us130_app.simulation.workers import Ticket, Workers

#: Told what is being done, how much of it is done, and how much there is.
Progress = Callable[[str, int, int], None]


def quietly(label: str, done: int, total: int) -> None:
    """Progress that nobody watches."""


def workers_for(federation: Federation) -> Workers:
    rows = sum(map(len, federation.readable.values()))
    return Workers.for_table(rows, len(federation.test.task.column_names), preload=__name__)


def _train_and_score(name: str, cohorts: list[Cohort], plan: Plan, test: Cohort) -> Scored:
    return Scored.of(federate({name: Cohort.joined(cohorts)}, replace(plan, baseline_of=len(cohorts))).model, test)


class PendingBaselines:
    """The same learner and budget, on sound records: as many passes over each row as in the federation.

    Making it hands the training to `workers`, so that other cores can begin at once.
    """

    def __init__(self, federation: Federation, plan: Plan, workers: Workers) -> None:
        self._workers, alone = workers, plan.alone()
        self._label = f"{plan.model.name}: pooled and local baselines"

        def job(name: str, cohorts: list[Cohort]) -> Ticket[Scored]:
            return workers.add(partial(_train_and_score, name, cohorts, alone, federation.test))

        self._pooled = job("pooled", list(federation.readable.values()))
        self._local = {name: job(name, [cohort]) for name, cohort in federation.readable.items()}

    def result(self, progress: Progress) -> Baselines:
        total = len(self._local) + 1
        progress(self._label, 0, total)
        baselines = Baselines(self._workers.result(self._pooled), {}, {})
        for done, (name, job) in enumerate(self._local.items(), 1):
            progress(self._label, done, total)
            try:
                baselines.local[name] = self._workers.result(job)
            except RuntimeError as error:
                baselines.failures[name] = str(error)
        progress(self._label, total, total)
        return baselines
