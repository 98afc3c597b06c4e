"""The stages of a run. A plan is a list of them, and each knows its exchanges and its work."""

import time
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Protocol

from pydantic import StrictBool

from aggregators.payloads.envelope import Schema
from aggregators.payloads.fields import Count, Fraction
from aggregators.payloads.packing import unpacked_tensors
from clients.evaluation import metrics_payload, score_histograms
from clients.learners.base import Learner
from clients.messages import Message, Mod, Reply, Send, checked, through
from clients.methods import fedcrf
from clients.methods.catalogue import training_mods
from clients.model.model import Calibration, Model
from clients.privacy.settings import SPARE_EXCHANGES
from clients.run.exchange import Exchange
from clients.tasks.cohort import Cohort


class Figures(Schema):
    """One group's part of the `metrics` reply."""

    suppressed: StrictBool
    n_samples: Count | None = None
    auroc: Fraction | None = None
    auprc: Fraction | None = None
    brier: Fraction | None = None
    recall: Fraction | None = None
    false_positive_rate: Fraction | None = None
    precision: Fraction | None = None
    event_rate: Fraction | None = None
    mean_probability: Fraction | None = None
    confusion: dict[str, Count] = {}
    calibration: list[dict[str, Fraction]] = []


class Evaluation(Schema):
    overall: Figures
    groups: dict[str, Figures]


@dataclass(frozen=True)
class Step:
    """A training round that has just ended."""

    round: int
    learner: Learner
    seconds: float
    #: The part of them that was spent waiting for the reply.
    waited: float
    reply: Reply


@dataclass(frozen=True)
class Mods:
    """The mods that a clinic has besides those that the aggregator's contract calls for."""

    #: These see each training round's update, before it is written in the aggregator's family.
    update: Callable[[Learner], Sequence[Mod]] = lambda learner: ()
    #: These see each training round's payload as it leaves.
    training: Sequence[Mod] = ()
    calibration: Sequence[Mod] = ()


@dataclass
class Work:
    """What a clinic's stages share, and what they have made so far."""

    learner: Learner
    held_out: Cohort
    #: Whether any clinic's rows are made up.
    synthetic: bool
    mods: Mods = field(default_factory=Mods)
    on_step: Callable[[Step], None] = lambda step: None
    #: None when a finished run is replayed.
    exchange: Exchange | None = None
    #: Told at once what the user should know before training.
    on_warning: Callable[[str], None] = lambda text: None
    #: How many exchanges the stages after the current one take.
    later_exchanges: int = 0
    model: Model | None = None
    evaluation: Evaluation | None = None

    def deliver(self, reply: Reply) -> None:
        """Hands a reply to the learner."""
        if not self.learner.unpacks_replies:
            reply = copy(reply)
            reply.update(unpacked_tensors(reply))
        self.learner.receive(reply)

    @property
    def secure(self) -> bool:
        return self.exchange is not None and self.exchange.roster is not None

    def must_stop(self, rounds_left: int) -> bool:
        """Void exchanges beyond the spare ones come out of training, which then leaves new spares for the rest."""
        if self.exchange is None or not self.secure:
            return False
        available = self.exchange.total - self.exchange.used - self.later_exchanges
        return available < rounds_left and available <= SPARE_EXCHANGES


class Stage(Protocol):
    @property
    def aggregator(self) -> str: ...

    @property
    def exchanges(self) -> int:
        """The most that it takes."""

    def run(self, work: Work, send: Send) -> None:
        """Do a clinic's part."""

    def replay(self, work: Work, replies: Iterator[Reply]) -> None:
        """Take the stage's results from a finished run's replies, without any rows."""


@dataclass(frozen=True)
class _WithTheAggregator:
    aggregator: str
    exchanges: int
    #: The options that every payload asks for.
    wishes: dict[str, Any]

    def _signed(self, work: Work, message: Message) -> Message:
        return {"n_samples": len(work.learner.cohort), "options": self.wishes} | message

    def replay(self, work: Work, replies: Iterator[Reply]) -> None:
        for reply in islice(replies, self.exchanges):
            work.deliver(reply)
            if reply.get("done") is True:
                break


class SetUp(_WithTheAggregator):
    """The exchanges before training that the learner itself knows how to answer, such as boosting's."""

    def run(self, work: Work, send: Send) -> None:
        for _ in range(self.exchanges):
            work.deliver(send(self._signed(work, work.learner.payload())))


class Cluster(_WithTheAggregator):
    """FedCRF's set-up, which any learner on the design matrix can take part in."""

    def run(self, work: Work, send: Send) -> None:
        learner = work.learner
        learner.centres = fedcrf.set_up(learner.cohort, learner.job.seed, lambda one: send(self._signed(work, one)))

    def replay(self, work: Work, replies: Iterator[Reply]) -> None:
        work.learner.centres = fedcrf.read_centres(next(replies), work.learner.cohort.task)
        next(replies)


class Train(_WithTheAggregator):
    def run(self, work: Work, send: Send) -> None:
        learner, waits = work.learner, []

        def timed(message: Message, send: Send) -> Reply:
            started, reply = time.perf_counter(), send(message)
            waits.append(time.perf_counter() - started)
            return reply

        send = through([*training_mods(learner, work.mods.update(learner)), *work.mods.training, timed], send)
        for number in range(1, self.exchanges + 1):
            if number > 1 and work.must_stop(self.exchanges - number + 1):
                learner.notes.append(
                    f"training stopped after {number - 1} of {self.exchanges} rounds, because void exchanges took "
                    "the others; allow more rounds"
                )
                break
            started = time.perf_counter()
            reply = send(self._signed(work, learner.payload()))
            work.deliver(reply)
            work.on_step(Step(number, learner, time.perf_counter() - started, waits[-1], reply))
            if reply.get("done") is True:
                break


class Calibrate:
    """Fits the model's probabilities and its threshold, which makes the finished model."""

    aggregator, exchanges = "calibration", 1

    def run(self, work: Work, send: Send) -> None:
        learner = work.learner
        scores = score_histograms(learner.training_scores(), learner.cohort.labels)
        message = scores | {"n_samples": len(learner.cohort), "options": learner.calibration}
        self.replay(work, iter([through(work.mods.calibration, send)(message)]))

    def replay(self, work: Work, replies: Iterator[Reply]) -> None:
        learner, calibration = work.learner, checked(Calibration, next(replies))
        task, name = learner.cohort.task, learner.job.model_name
        leaks = tuple(dict.fromkeys([*learner.cohort.leaks, *task.known_leaks]))
        work.model = Model(name, learner.predictor(), calibration, learner.centres, work.synthetic, task, leaks)


class Evaluate:
    """The finished model's figures on all clinics' held-out rows."""

    aggregator, exchanges = "metrics", 1

    def run(self, work: Work, send: Send) -> None:
        assert work.model is not None
        probabilities, threshold = work.model.probabilities(work.held_out), work.model.calibration.threshold
        message = metrics_payload(probabilities, work.held_out, threshold, every_group=work.secure)
        work.evaluation = checked(Evaluation, send(message))

    def replay(self, work: Work, replies: Iterator[Reply]) -> None:
        """The model does not depend on it."""
