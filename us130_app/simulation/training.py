"""One federated run on one split of the rows. These are the jobs that a study hands to its workers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from aggregators.kernels.devices import Array
from clients.learners.base import Predictor
from clients.run.plan import Plan
from clients.stage import EndedRound
from clients.tasks.cohort import Cohort
from us130_app.data.folds import Split
from us130_app.evidence.analysis import Baselines, Scored
from us130_app.evidence.evidence import Evidence
from us130_app.evidence.screening import screened
from us130_app.runtime.federate import Run, federate
from us130_app.runtime.progress import set_aside_in
from us130_app.simulation.attacks import faults

_CHECKPOINTS = 20
#: Told how many rounds are done, and by clinic why it was just set aside.
Watch = Callable[[int, dict[str, str]], None]


@dataclass(frozen=True)
class SplitScores:
    """What one run's models make of the rows that its split scores."""

    scored: Scored
    #: By round, what the global model predicts, under the run's last calibration.
    by_round: dict[int, Array]


@dataclass(frozen=True)
class FoldScores(SplitScores):
    """All that is kept of a fold's run. Its models are not, since a forest is large."""

    #: Each row's risk, by the model that its clinic adapted on the other folds.
    adapted: Array
    #: By clinic, why it dropped out.
    failures: dict[str, str]
    #: The clinics that screening named.
    suspects: list[str]


def train(
    split: Split, plan: Plan, attackers: list[str], attack: str | None, on_round: Watch = lambda done, aside: None
) -> tuple[Run, SplitScores]:
    checkpoints: dict[int, Predictor] = {}
    # Early stopping may end the run at any round. So its checkpoints begin densely, and are thinned as they add up.
    every = 1 if plan.spec.patience else -(-plan.rounds // _CHECKPOINTS)
    done = 0

    def observe(ended: EndedRound) -> None:
        nonlocal every, done
        if ended.round > done:  # every clinic tells of every round
            on_round(done := ended.round, {})
        if ended.round > every * _CHECKPOINTS:
            every *= 2
            for number in [number for number in checkpoints if number % every]:
                del checkpoints[number]
        if len(split.test) and (ended.round % every == 0 or ended.reply.get("done")) and ended.round not in checkpoints:
            checkpoints[ended.round] = ended.predictor()

    on_round(0, {})
    faulty = faults(split.clinics, attackers, attack, plan)
    run = federate(split.clinics, plan, faulty, observe, lambda reply: on_round(done, set_aside_in(reply)))
    scored = Scored.of(run.model, split.test)
    by_round = {
        number: run.model.from_scores(predictor.scores(split.test), split.test)
        if plan.rounds > 1
        else scored.probabilities
        for number, predictor in checkpoints.items()
    }
    return run, SplitScores(scored, by_round)


def train_fold(
    split: Split, plan: Plan, attackers: list[str], attack: str | None, on_round: Watch = lambda done, aside: None
) -> FoldScores:
    run, scores = train(split, plan, attackers, attack, on_round)
    rows = split.readable, split.test, split.homes
    evidence = Evidence(run.model, *rows, scores.scored, Baselines(None, {}, {}), personal=run.personal)
    suspects = screened(run.last_training_report, plan)["suspects"]
    return FoldScores(scores.scored, scores.by_round, evidence.adapted_risks, run.failures, suspects)


def train_without(absent: str, split: Split, plan: Plan, attackers: list[str], attack: str | None) -> Scored:
    """The other clinics keep their faults."""
    others = {name: rows for name, rows in split.clinics.items() if name != absent}
    faulty = [name for name in attackers if name != absent]
    return Scored.of(federate(others, plan, faults(others, faulty, attack, plan)).model, split.test)


def course(splits: Sequence[SplitScores], rows: Cohort) -> dict[int, float]:
    """By round, the leading figure of all these splits' rows together. A run that has ended keeps its last scores."""

    def latest(by_round: dict[int, Array], number: int) -> Array:
        return by_round[max((own for own in by_round if own <= number), default=min(by_round))]

    if not all(split.by_round for split in splits):
        return {}
    return {
        number: rows.task.target.lead(
            np.concatenate([latest(split.by_round, number) for split in splits]), rows.outcomes
        )
        for number in sorted({number for split in splits for number in split.by_round})
    }
