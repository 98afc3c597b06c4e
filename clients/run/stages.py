"""The stages of a run without `epsilon`."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from aggregators.kernels.devices import Array
from aggregators.payloads.packing import unpacked_tensors
from clients.evaluation import MIN_GROUP_ROWS, metrics_payload, score_histograms
from clients.learners.base import Learner
from clients.messages import Message, Mod, Reply, Send, checked, through
from clients.methods.catalogue import ClientHalf
from clients.model.model import Calibration, Model
from clients.model.personal import personal_model
from clients.privacy.cells import ample_groups, pooled_risks, pooled_scores
from clients.run.stopping import Validation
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
)


def _deliver(learner: Learner, reply: Reply) -> None:
    if not learner.unpacks_replies:
        reply = copy(reply)
        reply.update(unpacked_tensors(reply))
    learner.receive(reply)


@dataclass(frozen=True)
class _WithTheAggregator:
    aggregator: str
    exchanges: int
    #: The options that every payload asks for.
    wishes: dict[str, Any]
    half: ClientHalf

    def _signing(self, site: Site, message: Message, send: Send) -> Reply:
        return send({"n_samples": len(site.train), "options": self.wishes} | message)


class SetUp(_WithTheAggregator):
    """The exchanges before training: those of the method if it has any, and else the learner's, such as boosting's."""

    def run(self, site: Site, channel: Channel, done: Results) -> Results:
        def ask(make: Callable[[], Message]) -> Reply:
            mods = [partial(self._signing, site), *site.mods.set_up]
            return channel.exchange(SET_UP, self.aggregator, lambda send: through(mods, send)(make()))

        if self.half.set_up:
            return replace(done, centres=self.half.set_up(site.train, done.learner.job.seed, ask))
        for _ in range(self.exchanges):
            _deliver(done.learner, ask(done.learner.payload))
        return done


@dataclass(frozen=True)
class Train(_WithTheAggregator):
    #: The exchanges of the later stages.
    reserved: int
    patience: int | None

    def run(self, site: Site, channel: Channel, done: Results) -> Results:
        learner, waits = done.learner, [0.0]

        def timed(message: Message, send: Send) -> Reply:
            started, reply = time.perf_counter(), send(message)
            waits.append(time.perf_counter() - started)
            return reply

        take_turn = self.half.turns(learner)
        mods: list[Mod] = [partial(self._signing, site), *site.mods.update(learner), *learner.mods()]
        validation = None
        if self.patience and site.validation is not None:
            mods.append(validation := Validation(learner, site.validation, self.patience))
        mods += [*site.mods.training, timed]
        with suppress(NoExchangeError):
            for number in range(1, self.exchanges + 1):
                if number > 1 and channel.must_stop(self.exchanges - number + 1, self.reserved):
                    done = done.noting(
                        f"training stopped after {number - 1} of {self.exchanges} rounds, because void exchanges took "
                        "the others; allow more rounds"
                    )
                    break
                started = time.perf_counter()
                reply = channel.exchange(TRAINING, self.aggregator, lambda send: take_turn(through(mods, send)))
                _deliver(learner, reply)
                if validation:
                    validation.after_round(number, reply)
                seconds = time.perf_counter() - started
                site.on_round(EndedRound(number, learner, seconds, waits[-1], reply, site.rates, site.merges))
                if reply.get("done") is True:
                    break
        return validation.results(done) if validation else done


class Finish(ABC):
    """The exchange that turns the kept predictor into the finished model."""

    aggregator: str
    exchanges = 1

    def scores(self, site: Site, done: Results) -> Array:
        """Of the training rows."""
        return done.earlier.predictor.scores(site.train) if done.earlier else done.learner.training_scores()

    @abstractmethod
    def calibration(self, site: Site, channel: Channel, done: Results) -> Calibration: ...

    def run(self, site: Site, channel: Channel, done: Results) -> Results:
        learner, rows, earlier = done.learner, site.train, done.earlier
        predictor, own = (earlier.predictor, earlier.personal) if earlier else (None, learner.personal_predictor())
        calibration = self.calibration(site, channel, done)
        task = site.held_out.task  # the training rows' task has numbers in place of any rates
        name, leaks = learner.job.model_name, tuple(dict.fromkeys([*rows.leaks, *task.known_leaks]))
        kept = predictor or learner.predictor()
        model = Model(name, kept, calibration, done.centres, channel.synthetic, task, leaks, site.rates, site.merges)
        if len(rows) and own:
            done = replace(done, personal=personal_model(model, own, rows, learner.calibration["max_slope"]))
        return replace(done, model=model)


class Calibrate(Finish):
    """Fits the probabilities of a yes-or-no outcome, and the threshold."""

    aggregator = "calibration"

    def calibration(self, site: Site, channel: Channel, done: Results) -> Calibration:
        def turn(send: Send) -> Reply:
            pooled = pooled_scores(self.scores(site, done), site.train, site.min_cell, done.learner.job.total_rows)
            scores = score_histograms(pooled, site.train.labels)
            return through(site.mods.calibration, send)(
                scores | {"n_samples": len(site.train), "options": done.learner.calibration}
            )

        return checked(Calibration, channel.exchange(CALIBRATION, self.aggregator, turn))


@dataclass(frozen=True)
class Evaluate:
    """The finished model's figures on all clinics' held-out rows."""

    secure: bool
    aggregator, exchanges = "metrics", 1

    def run(self, site: Site, channel: Channel, done: Results) -> Results:
        def turn(send: Send) -> Reply:
            assert done.model is not None
            probabilities, threshold = done.model.probabilities(site.held_out), done.model.calibration.threshold
            if not (fewest := site.min_cell):
                return send(metrics_payload(probabilities, site.held_out, threshold, every_group=self.secure))
            rows, total = site.held_out, done.learner.job.total_rows
            pooled, flagged = pooled_risks(probabilities, rows, threshold, fewest, total)
            groups = ample_groups(rows, flagged, fewest, MIN_GROUP_ROWS)
            return send(metrics_payload(pooled, rows, threshold, every_group=True, flagged=flagged, groups=groups))

        if site.min_cell:
            done = done.noting(
                "under min_cell the figures across all clinics are rough. Their AUROC is too low, the more so the "
                f"fewer events each clinic holds out. A clinic with under {site.min_cell} patients on one side "
                "of the threshold counts them on the other, and it counts in a group only if that is large enough"
            )
        return replace(done, evaluation=checked(Evaluation, channel.exchange(EVALUATION, self.aggregator, turn)))
