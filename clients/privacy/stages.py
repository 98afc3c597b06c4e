"""The stages of a run under `epsilon`. They never use the plain `send`: all that leaves goes through `Releases`."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from aggregators.kernels.scores import MIN_SLOPE
from aggregators.pipeline.aggregator import Aggregator
from aggregators.sums.base import SumAggregator
from clients.errors import InputError, RunError
from clients.messages import Reply, Send, checked
from clients.model.model import Calibration, Model
from clients.privacy import noisy_scores
from clients.privacy.accountant import CALIBRATION_SHARE, SET_UP_SHARE, TRAINING_SHARE
from clients.privacy.clipping import Clipped, Patients
from clients.privacy.learners import PrivateLearner
from clients.privacy.noise import BudgetSpentError, Ledger
from clients.privacy.releases import SUM, Noisy, Releases
from clients.privacy.settings import Privacy
from clients.run.exchange import CALIBRATION
from clients.run.stages import Evaluation, Stage, Step, Work

SET_UP, TRAINING, EVALUATION = "set-up", "training", "evaluation"
#: A void exchange is charged, and calibration is the last to spend. So it comes in parts, of which one is enough.
CALIBRATION_PARTS = 2
_PART_SHARE = CALIBRATION_SHARE / CALIBRATION_PARTS


def _learner(work: Work) -> PrivateLearner:
    assert isinstance(work.learner, PrivateLearner)
    return work.learner


@dataclass(frozen=True)
class _UnderEpsilon:
    privacy: Privacy
    wishes: dict[str, Any]
    aggregator = SUM

    def _releases(self, work: Work, patients: str) -> Releases:
        """Under a new ledger, which a set of patients gets once in a run."""
        assert work.exchange is not None
        ledgers = work.exchange.record.ledgers
        assert patients not in ledgers
        ledgers[patients] = Ledger(self.privacy.rho)
        return Releases(work.exchange, self.privacy, ledgers[patients], self.wishes)


@dataclass(frozen=True)
class TrainPrivately(_UnderEpsilon):
    """Set-up, training and calibration, which share the training patients' budget."""

    rounds: int

    @property
    def exchanges(self) -> int:
        return 1 + self.rounds + CALIBRATION_PARTS

    def run(self, work: Work, send: Send) -> None:
        learner, releases = _learner(work), self._releases(work, "training")
        self._set_up(work, releases.send(SET_UP, learner.moments(), SET_UP_SHARE, keep=CALIBRATION_SHARE))
        self._train(work, releases)

        def parts(histogram: Clipped) -> Iterator[Noisy]:
            with suppress(BudgetSpentError):
                for _ in range(CALIBRATION_PARTS):
                    yield releases.send(CALIBRATION, histogram, _PART_SHARE)

        self._calibrate(work, parts)

    def replay(self, work: Work, replies: Iterator[Reply]) -> None:
        learner, everything = _learner(work), list(replies)

        def totals(name: str, like: Clipped, share: Fraction) -> Iterator[Noisy]:
            return (Noisy.read(one, name, like, share, self.privacy) for one in everything if name in one["sums"])

        self._set_up(work, next(totals(SET_UP, learner.moments(), SET_UP_SHARE)))
        like = Clipped(learner.parameters, learner.job.settings.clip)
        for gradient in totals(TRAINING, like, TRAINING_SHARE / self.rounds):
            learner.step(gradient.values)
        self._calibrate(work, lambda histogram: totals(CALIBRATION, histogram, _PART_SHARE))

    def _set_up(self, work: Work, moments: Noisy) -> None:
        learner = _learner(work)
        learner.set_up(moments.values, self.privacy.deviation(moments.clinics))
        columns = len(learner.cohort.task.column_names)
        if warning := self.privacy.too_few_patients(float(moments.values[0]), moments.clinics, columns, noisy=True):
            learner.notes.append(warning)
            work.on_warning(warning)

    def _train(self, work: Work, releases: Releases) -> None:
        learner, record, share = _learner(work), releases.exchange.record, TRAINING_SHARE / self.rounds
        work.later_exchanges += CALIBRATION_PARTS
        for number in range(1, self.rounds + 1):
            if number > 1 and work.must_stop(self.rounds - number + 1):
                break
            started, gradient, sent = time.perf_counter(), learner.gradient(), time.perf_counter()
            try:
                total = releases.send(TRAINING, gradient, share, CALIBRATION_SHARE, work.mods.training)
            except BudgetSpentError:
                break
            learner.step(total.values)
            record.noisy_steps, ended = number, time.perf_counter()
            work.on_step(Step(number, learner, ended - started, ended - sent, total.reply))
        if not record.noisy_steps:
            raise RunError("void exchanges used up the privacy budget before any training; allow more rounds")
        if record.noisy_steps < self.rounds:
            learner.notes.append(
                f"training stopped after {record.noisy_steps} of {self.rounds} rounds, because void exchanges are "
                "charged to the privacy budget too"
            )

    def _calibrate(self, work: Work, parts: Callable[[Clipped], Iterator[Noisy]]) -> None:
        learner = _learner(work)
        task, bound = learner.cohort.task, noisy_scores.CALIBRATION_BOUND
        expected = bound * learner.unit_noise / math.sqrt(CALIBRATION_SHARE)
        edges = noisy_scores.calibration_edges(task.first_guess, learner.total_patients, expected)
        cells = noisy_scores.cells(learner.training_scores(), learner.cohort.labels, edges)
        if not (totals := list(parts(learner.patients.histogram(cells, 2 * (len(edges) - 1), bound)))):
            raise RunError("no exchange of calibration succeeded within the privacy budget, so there is no model")
        mean = np.mean([total.values for total in totals], axis=0)
        counts = noisy_scores.denoised(mean, totals[-1].deviation / math.sqrt(len(totals)))
        calibration = checked(Calibration, noisy_scores.fit_calibration(counts, edges))
        if not counts.any():
            learner.notes.append("warning: the noise drowned calibration, so the probabilities and flags mean nothing")
        elif calibration.slope == MIN_SLOPE:
            learner.notes.append("warning: through the noise, higher scores show no higher risk on the training rows")
        learner.evaluation_edges = noisy_scores.evaluation_edges(counts, edges)
        work.model = Model(learner.job.model_name, learner.predictor(), calibration, None, work.synthetic, task)


@dataclass(frozen=True)
class EvaluatePrivately(_UnderEpsilon):
    """The held-out patients are others, so they have a whole budget of their own. Clipping would bias any rate."""

    exchanges = 1

    def run(self, work: Work, send: Send) -> None:
        assert work.model is not None
        learner, rows, auroc = _learner(work), work.held_out, None
        edges = learner.evaluation_edges
        cells = noisy_scores.cells(work.model.predictor.scores(rows), rows.labels, edges)
        if np.isin(rows.patients, learner.cohort.patients).any():
            raise RunError("a held-out patient is among the training rows too, which would spend the budget twice")
        histogram = Patients(rows.patients).histogram(cells, 2 * (len(edges) - 1), noisy_scores.EVALUATION_BOUND)
        try:
            total = self._releases(work, "held-out").send(EVALUATION, histogram, Fraction(1))
            auroc = noisy_scores.noisy_auroc(total.values, total.deviation)
        except BudgetSpentError:
            learner.notes.append("the evaluation's exchange was void, and the privacy budget allows no second")
        work.evaluation = checked(Evaluation, {"overall": {"suppressed": auroc is None, "auroc": auroc}, "groups": {}})

    def replay(self, work: Work, replies: Iterator[Reply]) -> None:
        """The model does not depend on it."""


def private_stages(privacy: Privacy, wishes: dict[str, Any], rounds: int, evaluates: bool) -> list[Stage]:
    stages: list[Stage] = [TrainPrivately(privacy, wishes, rounds)]
    if evaluates:
        stages.append(EvaluatePrivately(privacy, wishes))
    return stages


def require_the_sum(name: str, aggregator: Aggregator[Any, Any]) -> None:
    if name != SUM or type(aggregator) is not SumAggregator:
        raise InputError(
            f"the aggregator {name} cannot be used under epsilon: clinics send noisy totals of gradients, with no "
            f"model and no row count, and those can only be added up; leave the aggregator out, which gives {SUM}"
        )
