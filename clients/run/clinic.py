"""One clinic's whole run: agree on the plan, and work through its stages. A fault is its own, and stalls nobody."""

import hashlib
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from aggregators.coordinator.rows import ROW_COUNT, RowCountAggregator
from aggregators.errors import PayloadError, printable
from aggregators.payloads.envelope import Schema
from aggregators.payloads.fields import Count
from aggregators.payloads.masked import COLLUDERS
from clients.errors import InputError, RunError
from clients.messages import Reply, checked
from clients.model.model import Model
from clients.privacy.masking import Masking
from clients.run.exchange import Exchange
from clients.run.plan import Plan
from clients.run.record import Record
from clients.run.stages import Evaluation, Mods, Step, Work
from clients.tasks.agreement import task_difference
from clients.tasks.cohort import Cohort


class _Rows(Schema):
    approximate_rows: Count


@dataclass(frozen=True)
class Trained:
    model: Model
    evaluation: Evaluation | None
    notes: list[str]
    record: Record


@dataclass
class Clinic:
    """`plan` and `records` are called here, so that their errors too end in an orderly way."""

    plan: Callable[[], Plan]
    #: The training rows, and the held-out ones.
    records: Callable[[], tuple[Cohort, Cohort]]
    mods: Mods = field(default_factory=Mods)
    on_step: Callable[[Step], None] = lambda step: None
    #: Called once the clinic will send nothing more of its own, whether it has finished or failed.
    on_leaving: Callable[[], None] = lambda: None
    #: Whether ids are drawn afresh for each run. If so, the rows seed the clinic's random numbers in the id's place.
    random_ids: bool = False
    on_warning: Callable[[str], None] = lambda text: None

    def run(self, exchange: Exchange) -> Trained:
        try:
            try:
                trained = self._take_part(exchange)
            finally:
                self.on_leaving()
        except PayloadError as error:
            exchange.withdraw(error)
            raise RunError(
                f"the coordinator's reply is invalid ({error}); use one version everywhere, "
                "and let an aggregator of your own answer under the key that it was sent"
            ) from None
        except BaseException as error:
            exchange.withdraw(error)
            raise
        exchange.finish()
        return trained

    def _take_part(self, exchange: Exchange) -> Trained:
        # A clinic that cannot train must still greet the others, to learn where it has to abstain.
        try:
            plan = self.plan()
        except BaseException as error:
            with suppress(RunError):
                exchange.greet({"abstain": str(error) if isinstance(error, InputError) else "it has no plan"})
            raise
        try:
            train, held_out = self.records()
            plan.privacy.require_rows_apart(train.leaks)
        except BaseException:
            with suppress(RunError):
                exchange.greet({"plan": plan.terms()})
            raise
        plan = replace(plan, task=train.task)  # the others must hear how the rows were really read
        privacy, masking = plan.privacy, None
        if privacy.secure:
            known = {plan.aggregator_name: plan.aggregator, ROW_COUNT: RowCountAggregator()}
            grouped = plan.aggregator.summing(plan.aggregator.settings_for(plan.wishes)).grouped
            masking = Masking(exchange.client_id, privacy.colluders, known, grouped, noisy=privacy.epsilon is not None)
        count = {"n_samples": len(train)} if privacy.epsilon is None else {}
        reply = exchange.greet({"plan": plan.terms(), **count, "synthetic": train.synthetic}, masking)
        agreement = exchange.agreement
        assert agreement is not None
        if not reply.accepted:
            if difference := task_difference(plan.task, agreement.plan):
                raise InputError(
                    f"this clinic's task differs from the majority's: {difference}; use one task everywhere"
                )
            difference = _difference(plan.terms(), agreement.plan) or reply.rejection
            raise InputError(f"this clinic's settings differ from the majority's. {difference}")
        rows = agreement.approximate_rows
        if privacy.secure:
            plan.require_clinics(agreement.clients, agreement.clients)
        if privacy.counts_rows:
            rows = checked(_Rows, exchange.send(ROW_COUNT, {"n_samples": len(train)})).approximate_rows
        job = plan.job(exchange.client_id, agreement.clients, max(rows, len(train)))
        if self.random_ids:
            job = replace(job, salt=digest(train))
        work = Work(plan.learner(train, job), held_out, agreement.synthetic, self.mods, self.on_step, exchange)
        work.on_warning, stages = self.on_warning, plan.stages
        for place, stage in enumerate(stages):
            work.later_exchanges = sum(later.exchanges for later in stages[place + 1 :])
            stage.run(work, partial(exchange.send, stage.aggregator))
        assert work.model is not None
        return Trained(work.model, work.evaluation, work.learner.notes, exchange.record)


def digest(rows: Cohort) -> str:
    """The same text for the same rows. It never leaves the clinic."""
    return hashlib.sha256(rows.values.tobytes() + rows.labels.tobytes()).hexdigest()[:16]


def _difference(mine: dict[str, str], agreed: dict[str, str]) -> str | None:
    """The schedule follows from the other terms, so it is never the one to name."""
    if (COLLUDERS in mine) != (COLLUDERS in agreed):
        here, there = ("on", "off") if COLLUDERS in mine else ("off", "on")
        return f"secure is {here} here and {there} there; use the same everywhere"
    if (here := mine.get("epsilon", "off")) != (there := printable(agreed.get("epsilon", "off"))):
        return f"epsilon is {here} here and {there} there; use the same everywhere"
    for name, value in mine.items():
        if agreed.get(name) != value and name != "schedule":
            return f"{name} is {value} here and {printable(agreed.get(name), 500)} there; use the same everywhere"
    return None


def replay(plan: Plan, replies: list[dict[str, Any]]) -> Model:
    """The global model, from a run's replies alone: for a coordinator that has no rows of its own."""
    handshake, *later = replies
    no_rows = Cohort.empty(plan.task)
    work = Work(plan.learner(no_rows, plan.job()), no_rows, handshake["synthetic"])
    by_aggregator = defaultdict(list)
    for reply in (reply for reply in later if reply["status"] == "ok"):
        by_aggregator[reply["aggregator"]].append(Reply(reply, accepted=False, options=reply["receipt"]["options"]))
    remaining = {stage.aggregator: iter(by_aggregator[stage.aggregator]) for stage in plan.stages}
    with suppress(StopIteration):
        for stage in plan.stages:
            stage.replay(work, remaining[stage.aggregator])
    if work.model is None:
        raise RunError("the run ended before calibration, so there is no model")
    return work.model
