"""`us130_app.tune`: each setting of a grid, scored on folds of the training rows."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from aggregators.kernels.devices import Array
from clients.errors import InputError, RunError
from clients.run.plan import Plan
from clients.run.settings import listing_settings
from clients.run.spec import RunSpec
from clients.tasks.cohort import Cohort
from clients.tasks.derivation import leak_warning
from us130_app.data.folds import Split, fold_splits
from us130_app.data.giveaways import giveaways
from us130_app.data.partitions import Federation
from us130_app.evidence.analysis import can_judge, enough
from us130_app.evidence.standings import standings
from us130_app.report.tuning import Trial
from us130_app.runtime.federate import Run, federate
from us130_app.runtime.progress import Progress, progress
from us130_app.simulation.grid import Grid, cause_of
from us130_app.simulation.tuned import Tuning
from us130_app.simulation.workers import Ticket, Workers


class _Fold(NamedTuple):
    """What the run without one fold gives."""

    #: Of that fold's rows.
    risks: Array
    #: A sentence for each clinic that had no part in some round, which its figures alone would not show.
    absences: list[str]
    notes: list[str]


def _absences(run: Run, readable: list[str]) -> list[str]:
    """A clinic whose file is not `readable` is absent from every setting, and has been named already."""
    lines = (line for exchange in run.exchanges for line in exchange["report"]["clients"])
    set_aside = {line["client_id"]: line["reason"] for line in lines if line["reason"]}
    return [
        *(f"{name} dropped out: {cause}" for name, cause in run.failures.items() if name in readable),
        *(f"{name} was set aside: {why}" for name, why in set_aside.items() if name not in run.failures),
    ]


def _score_fold(split: Split, readable: list[str], plan: Plan) -> _Fold:
    run = federate(split.clinics, plan)
    if not np.isfinite(risks := run.model.predictions(split.test)).all():
        raise RunError(f"some of its {plan.task.target.terms.prediction}s are not numbers")
    return _Fold(risks, _absences(run, readable), run.notes)


@dataclass(frozen=True)
class Search:
    """A grid, and the rows that it is tried on. It has no test rows, so nothing here can depend on one."""

    grid: Grid
    readable: list[str]
    #: One for each fold.
    splits: list[Split]
    #: All training rows, fold after fold.
    rows: Cohort

    @classmethod
    def of(cls, grid: Grid, federation: Federation) -> "Search":
        readable = federation.readable
        if not can_judge(rows := Cohort.joined(list(readable.values()))):
            raise InputError(
                f"{len(rows):,} training rows are too few to tell settings apart, so the best would be luck: "
                f"{enough('rows', rows.task.target.terms)}; keep the default settings"
            )
        candidates, refusals = list(grid.candidates), []
        for place, plan in grid.plans.items():
            try:
                plan.require_clinics(len(readable), len(federation.clinics))
            except InputError as error:
                candidates[place] = replace(candidates[place], plan=str(error))
                refusals.append(error)
        if len(refusals) == len(grid.plans):
            raise refusals[0]
        training_only = Split(federation.clinics, Cohort.empty(rows.task), np.zeros(0, object))
        splits = fold_splits(training_only, grid.folds, grid.spec.seed)
        scored = Cohort.joined([split.test for split in splits])
        return cls(replace(grid, candidates=candidates), list(readable), splits, scored)

    @property
    def runs(self) -> int:
        return len(self.grid.plans) * self.grid.folds

    def run(self, progress: Progress) -> Tuning:
        trials, risks = self._trials(progress)
        if not risks:
            raise RunError(f"every setting failed; the first, because {trials[0].failure}")
        # With one finished setting there is no rival, and so no standing.
        stand = standings([{0: own} for own in risks.values()], [None] * len(risks), self.rows)
        for (place, own), standing in zip(risks.items(), stand, strict=True):
            figures = self.rows.task.target.figures(own, self.rows.outcomes)
            gap = standing["versus_best"] if standing else None
            trials[place] = replace(trials[place], figures=figures, versus_best=gap)
        leaks = [f"POSSIBLE LEAK: {sentence}" for sentence in giveaways(self.rows)]
        leaks += [leak_warning(self.rows.leaks)] if self.rows.leaks else []
        return Tuning(self.grid, trials, len(self.rows), self.rows.synthetic, leaks)

    def _trials(self, progress: Progress) -> tuple[list[Trial], dict[int, Array]]:
        """Each setting, as yet without figures; and by their place, the out-of-fold risks of those that finished."""
        grid = self.grid
        terms = self.rows.task.target.terms
        trials = [Trial(one.values, terms, one.plan if isinstance(one.plan, str) else None) for one in grid.candidates]
        risks: dict[int, Array] = {}
        label = f"tuning {grid.first_plan.model.name}"
        with Workers.for_table(len(self.rows), len(self.rows.task.column_names), __name__, self.runs) as workers:
            jobs: dict[int, list[Ticket[_Fold]]] = {
                place: [workers.add(partial(_score_fold, split, self.readable, plan)) for split in self.splits]
                for place, plan in grid.plans.items()
            }
            for earlier, place in enumerate(grid.plans):
                ended = []
                try:
                    for fold, job in enumerate(jobs.pop(place)):
                        progress(label, earlier * grid.folds + fold, self.runs, "run")
                        ended.append(workers.result(job))
                except Exception as error:  # a team's code may raise anything, and must not cost the other settings
                    trials[place] = replace(trials[place], failure=cause_of(error))
                    continue
                risks[place] = np.concatenate([one.risks for one in ended])
                said = chain(*(one.absences for one in ended), *(one.notes for one in ended))
                trials[place] = replace(trials[place], note=next(said, ""))
            progress(label, self.runs, self.runs)
        return trials, risks


@listing_settings
def tune(
    clinics: Federation,
    model: Any = None,
    aggregator: Any = None,
    *,
    grid: Mapping[str, Any],
    options: Mapping[str, Any] | None = None,
    folds: int = 4,
    **settings: Any,
) -> Tuning:
    """Try every combination of the listed values on folds of the training rows. No test row plays a part.

    Args:
        clinics: What `partition` gives.
        model: As for `simulate`.
        aggregator: As for `simulate`.
        grid: The values to try, by option, such as `{"lr": [0.01, 0.1], "client.l2": [3, 30]}`. It may have "rounds".
        options: Those that every setting has.
        folds: Each setting is trained this many times, each time without one fold, whose rows it then scores.
        **settings: The run's settings.

    >>> from us130_app import load, partition, simulate
    >>> clinics = partition(load("synthetic", rows=1500), 2)
    >>> tuning = tune(clinics, "logistic-exact", grid={"l2": [0.01, 30]}, folds=2)
    >>> tuning.best
    {'l2': 30}
    >>> result = simulate(clinics, **tuning.arguments, baselines=False)
    """
    if not isinstance(clinics, Federation):
        raise InputError("tune takes clinics; call us130_app.partition(us130_app.load()) first")
    if isinstance(settings.get("rounds"), list | tuple | range):
        raise InputError('rounds: to try several, list them in the grid, as in grid={"rounds": [5, 20]}')
    spec = RunSpec(model=model, aggregator=aggregator, options=options, **settings)
    with progress() as shown:
        return Search.of(Grid.of(spec, grid, folds, clinics.dataset.task), clinics).run(shown)
