"""The stages of a run under `epsilon`. They never use `Channel.exchange`: all that leaves goes through `Releases`."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, cast

import numpy as np

from aggregators.kernels.scores import MIN_SLOPE
from aggregators.pipeline.aggregator import Aggregator
from clients.errors import InputError, RunError
from clients.messages import checked
from clients.methods.base import Method
from clients.model.model import Calibration, Model
from clients.privacy import noisy_scores
from clients.privacy.accountant import CALIBRATION_SHARE, SET_UP_SHARE, TRAINING_SHARE
from clients.privacy.clipping import Patients
from clients.privacy.learners import PrivateLearner
from clients.privacy.noise import Ledger
from clients.privacy.releases import Releases
from clients.privacy.settings import SUM, Privacy
from clients.stage import (
    CALIBRATION,
    EVALUATION,
    SET_UP,
    TRAINING,
    Channel,
    EndedRound,
    Evaluation,
    NoExchangeError,
    Results,
    Site,
    Stage,
)

#: A void exchange is charged, and calibration is the last to spend. So it comes in parts, of which one is enough.
CALIBRATION_PARTS = 2
_PART_SHARE = CALIBRATION_SHARE / CALIBRATION_PARTS


@dataclass(frozen=True)
class _UnderEpsilon:
    privacy: Privacy
    wishes: dict[str, Any]
    aggregator = SUM

    def _open(self, patients: str, channel: Channel, done: Results) -> tuple[Releases, Results]:
        """Under a new ledger, which a set of patients gets once in a run."""
        assert patients not in done.ledgers
        ledger = Ledger(self.privacy.rho)
        return Releases(channel, self.privacy, ledger, self.wishes), replace(
            done, ledgers={**done.ledgers, patients: ledger}
        )


@dataclass(frozen=True)
class TrainPrivately(_UnderEpsilon):
    """Set-up, training and calibration, which share the training patients' budget."""

    rounds: int
    #: The exchanges of the later stages.
    reserved: int

    @property
    def exchanges(self) -> int:
        return 1 + self.rounds + CALIBRATION_PARTS

    def run(self, site: Site, channel: Channel, done: Results) -> Results:
        learner, (releases, done) = cast(PrivateLearner, done.learner), self._open("training", channel, done)
        moments = releases.send(SET_UP, learner.moments(), SET_UP_SHARE, keep=CALIBRATION_SHARE)
        learner.set_up(moments.values, self.privacy.deviation(moments.clinics))
        columns = len(site.train.task.column_names)
        if warning := self.privacy.too_few_patients(float(moments.values[0]), moments.clinics, columns, noisy=True):
            done = replace(done.noting(warning), too_few_patients=warning)
            site.on_warning(warning)
        if (rounds := self._train(site, learner, releases)) < self.rounds:
            done = done.noting(
                f"training stopped after {rounds} of {self.rounds} rounds, because void exchanges are charged to the "
                "privacy budget too"
            )
        return self._calibrate(learner, releases, done)

    def _train(self, site: Site, learner: PrivateLearner, releases: Releases) -> int:
        """Returns the number of rounds that the budget and the exchanges allowed."""
        share, rounds = TRAINING_SHARE / self.rounds, 0
        with suppress(NoExchangeError):
            while rounds < self.rounds:
                if rounds and releases.channel.must_stop(self.rounds - rounds, self.reserved + CALIBRATION_PARTS):
                    break
                started, gradient, sent = time.perf_counter(), learner.gradient(), time.perf_counter()
                total = releases.send(TRAINING, gradient, share, CALIBRATION_SHARE, site.mods.training)
                learner.step(total.values)
                rounds, ended = rounds + 1, time.perf_counter()
                site.on_round(EndedRound(rounds, learner, ended - started, ended - sent, total.reply))
        if not rounds:
            raise RunError("void exchanges used up the privacy budget before any training; allow more rounds")
        return rounds

    def _calibrate(self, learner: PrivateLearner, releases: Releases, done: Results) -> Results:
        task, bound = learner.cohort.task, noisy_scores.CALIBRATION_BOUND
        expected = bound * learner.unit_noise / math.sqrt(CALIBRATION_SHARE)
        edges = noisy_scores.calibration_edges(task.first_guess, learner.total_patients, expected)
        cells = noisy_scores.cells(learner.training_scores(), learner.cohort.labels, edges)
        histogram, totals = learner.patients.histogram(cells, 2 * (len(edges) - 1), bound), []
        with suppress(NoExchangeError):
            for _ in range(CALIBRATION_PARTS):
                totals.append(releases.send(CALIBRATION, histogram, _PART_SHARE))
        if not totals:
            raise RunError("no exchange of calibration succeeded within the privacy budget, so there is no model")
        mean = np.mean([total.values for total in totals], axis=0)
        counts = noisy_scores.denoised(mean, totals[-1].deviation / math.sqrt(len(totals)))
        calibration = checked(Calibration, noisy_scores.fit_calibration(counts, edges))
        if not counts.any():
            done = done.noting("warning: the noise drowned calibration, so the probabilities and flags mean nothing")
        elif calibration.slope == MIN_SLOPE:
            done = done.noting("warning: through the noise, higher scores show no higher risk on the training rows")
        learner.evaluation_edges = noisy_scores.evaluation_edges(counts, edges)
        synthetic = releases.channel.synthetic
        return replace(
            done, model=Model(learner.job.model_name, learner.predictor(), calibration, None, synthetic, task)
        )


@dataclass(frozen=True)
class EvaluatePrivately(_UnderEpsilon):
    """The held-out patients are others, so they have a whole budget of their own. Clipping would bias any rate."""

    exchanges = 1

    def run(self, site: Site, channel: Channel, done: Results) -> Results:
        assert done.model is not None
        rows, edges, auroc = site.held_out, cast(PrivateLearner, done.learner).evaluation_edges, None
        cells = noisy_scores.cells(done.model.predictor.scores(rows), rows.labels, edges)
        if np.isin(rows.patients, site.train.patients).any():
            raise RunError("a held-out patient is among the training rows too, which would spend the budget twice")
        histogram = Patients(rows.patients).histogram(cells, 2 * (len(edges) - 1), noisy_scores.EVALUATION_BOUND)
        releases, done = self._open("held-out", channel, done)
        try:
            total = releases.send(EVALUATION, histogram, Fraction(1))
            auroc = noisy_scores.noisy_auroc(total.values, total.deviation)
        except NoExchangeError:
            done = done.noting("the evaluation's exchange was void, and the privacy budget allows no second")
        overall = {"suppressed": auroc is None, "auroc": auroc}
        return replace(done, evaluation=checked(Evaluation, {"overall": overall, "groups": {}}))


def private_stages(privacy: Privacy, wishes: dict[str, Any], rounds: int, evaluates: bool) -> list[Stage]:
    after: list[Stage] = [EvaluatePrivately(privacy, wishes)] if evaluates else []
    return [TrainPrivately(privacy, wishes, rounds, reserved=sum(stage.exchanges for stage in after)), *after]


def require_the_sum(name: str, aggregator: Aggregator[Any, Any], method: Method) -> None:
    if (name, aggregator.report_name()) != (SUM, SUM) or method.client or method.keep_local:
        raise InputError(
            f"the aggregator {name} cannot be used under epsilon: clinics send noisy totals of gradients, with no "
            f"model and no row count, and those can only be added up; leave the aggregator out, which gives {SUM}"
        )
