"""One clinic's whole run: agree, train, calibrate, evaluate. A fault is its own, and stalls nobody."""

import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any

from pydantic import StrictBool

from aggregators.errors import PayloadError, printable
from aggregators.payloads.envelope import Schema
from aggregators.payloads.fields import Count, Fraction
from clients.errors import InputError, RunError
from clients.evaluation import metrics_payload, score_histograms
from clients.learners.base import Conduct, Job, Learner, checked
from clients.model import Calibration, Model
from clients.run.exchange import Exchange
from clients.run.plan import Plan
from clients.tables.cohort import Cohort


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
    waited: float
    reply: dict[str, Any]
    #: Why this clinic's payload was set aside, if it was.
    rejection: str | None
    weight: float | None


@dataclass(frozen=True)
class Trained:
    model: Model
    evaluation: Evaluation | None
    notes: list[str]


@dataclass
class Clinic:
    """`plan` and `records` are called here, so that their errors too end in an orderly way."""

    plan: Callable[[], Plan]
    #: The training rows, and the held-out ones.
    records: Callable[[], tuple[Cohort, Cohort]]
    conduct: Conduct = field(default_factory=Conduct)
    on_step: Callable[[Step], None] = lambda step: None

    def run(self, exchange: Exchange) -> Trained:
        # Other clinics are told only what kind of fault it was: an error's text may quote a patient's data.
        try:
            with closing(self.conduct):
                trained = self._take_part(exchange)
        except PayloadError as error:
            _withdraw(exchange, "it could not use a reply")
            raise RunError(
                f"the coordinator's reply is invalid ({error}); use one version everywhere, "
                "and let an aggregator of your own answer under the key that it was sent"
            ) from None
        except Exception as error:
            cause = (
                "its data or settings cannot be used"
                if isinstance(error, InputError)
                else f"it hit a {type(error).__name__}"
            )
            _withdraw(exchange, cause)
            raise
        exchange.finish()
        return trained

    def _take_part(self, exchange: Exchange) -> Trained:
        try:
            plan = self.plan()
        except InputError as error:
            with suppress(RunError):
                exchange.greet({"abstain": str(error)})
            raise
        try:
            train, held_out = self.records()
            train = self.conduct.records(train)
        except Exception:
            with suppress(RunError):
                exchange.greet({"plan": plan.terms()})
            raise
        agreement = exchange.greet({"plan": plan.terms(), "n_samples": len(train), "synthetic": train.synthetic})
        if exchange.rejection:
            raise InputError(f"this clinic's settings differ from the majority's. {_difference(plan, exchange)}")
        total = max(agreement.approximate_rows, len(train))
        job = Job(
            plan.aggregator, plan.options, plan.settings, plan.rounds, plan.seed,
            exchange.client_id, agreement.clients, total, plan.template, self.conduct,
        )  # fmt: skip
        learner = plan.learner(train, job)
        self._train(plan, learner, exchange)
        scores = score_histograms(learner.training_scores(), train.labels)
        payload = scores | {"n_samples": len(train), "options": learner.calibration}
        reply = exchange.send(self.conduct.scores(payload))
        model = Model(
            learner.name,
            learner.predictor(),
            checked(Calibration, reply),
            learner.centres,
            agreement.synthetic,
        )
        evaluation = None
        if plan.evaluates:
            payload = metrics_payload(model.probabilities(held_out), held_out, model.calibration.threshold)
            evaluation = checked(Evaluation, exchange.send(payload))
        return Trained(model, evaluation, learner.notes)

    def _train(self, plan: Plan, learner: Learner, exchange: Exchange) -> None:
        number = plan.rounds - plan.training_exchanges
        while exchange.due == plan.aggregator_name:
            number, started = number + 1, time.perf_counter()
            payload = {"n_samples": len(learner.cohort), "options": plan.wishes} | learner.payload()
            payload = self.conduct.payload(payload) if number > 0 else payload
            sent = time.perf_counter()
            reply = exchange.send(payload)
            ended = time.perf_counter()
            learner.receive(reply, exchange.rejection is None)
            if number > 0:
                self.on_step(
                    Step(
                        number,
                        learner,
                        ended - started,
                        ended - sent,
                        reply,
                        exchange.rejection,
                        exchange.weight,
                    )
                )


def _difference(plan: Plan, exchange: Exchange) -> str:
    assert exchange.agreement is not None
    agreed = exchange.agreement.plan
    names = [name for name, value in plan.terms().items() if agreed.get(name) != value and name != "schedule"]
    if not names:
        return f"{exchange.rejection}"
    mine, theirs = plan.terms()[names[0]], printable(agreed.get(names[0]), 500)
    return f"{names[0]} is {mine} here and {theirs} there; use the same everywhere"


def _withdraw(exchange: Exchange, cause: str) -> None:
    with suppress(RunError):  # its own error is the one to report
        exchange.finish(cause)


def replay(plan: Plan, replies: list[dict[str, Any]]) -> Model:
    """The global model, from a run's replies alone: for a coordinator that has no rows of its own."""
    job = Job(plan.aggregator, plan.options, plan.settings, plan.rounds, plan.seed, template=plan.template)
    learner = plan.learner(Cohort.empty(), job)
    for reply in replies:
        if reply["aggregator"] == plan.aggregator_name:
            learner.receive(reply, False)
        elif reply["aggregator"] == "calibration":
            return Model(
                learner.name,
                learner.predictor(),
                checked(Calibration, reply),
                learner.centres,
                replies[0]["synthetic"],
            )
    raise RunError("the run ended before calibration, so there is no model")
