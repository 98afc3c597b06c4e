"""One clinic's whole run: agree on the plan, and work through its stages. A fault is its own, and stalls nobody."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from aggregators.coordinator.rows import ROW_COUNT, RowCountAggregator
from aggregators.errors import PayloadError, printable
from aggregators.payloads.envelope import Schema
from aggregators.payloads.fields import Count
from aggregators.payloads.masked import COLLUDERS
from clients.errors import InputError, RunError
from clients.messages import checked
from clients.model.model import Model
from clients.privacy.levels import merge_levels, require_one_cell
from clients.privacy.masking import Masking
from clients.run.channel import Live, Recorded
from clients.run.exchange import Exchange
from clients.run.plan import Plan, stage_aggregators
from clients.run.rates import learn_rates
from clients.run.record import Record
from clients.run.stopping import validation_rows
from clients.stage import SET_UP, Channel, EndedRound, Evaluation, Mods, NoExchangeError, Results, Site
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
    #: The clinic's own model, if it has kept some layers to itself.
    personal: Model | None = None


@dataclass
class Clinic:
    """`plan` and `records` are called here, so that their errors too end in an orderly way."""

    plan: Callable[[], Plan]
    #: The training rows, and the held-out ones.
    records: Callable[[], tuple[Cohort, Cohort]]
    mods: Mods = field(default_factory=Mods)
    on_round: Callable[[EndedRound], None] = lambda ended: None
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
            plan.spec.policy.require_clinics(exchange.counted)
        except BaseException as error:
            with suppress(RunError):
                exchange.greet({"abstain": str(error) if isinstance(error, InputError) else "it has no plan"})
            raise
        policy = exchange.policy = plan.spec.policy
        try:
            train, held_out = self.records()
            if policy.min_patients:
                policy.require_patients(Cohort.joined([train, held_out]).patient_count)
            require_one_cell(train, held_out, plan.privacy.smallest_cell)
            plan.privacy.require_rows_apart(train.leaks)
        except BaseException:
            with suppress(RunError):
                # The others rely on the handshake's count for their min_clinics, so this clinic must not be in it.
                exchange.greet({"abstain": "it cannot take part"} if policy.min_clinics else {"plan": plan.terms()})
            raise
        plan = replace(plan, task=train.task)  # the others must hear how the rows were really read
        privacy, masking = plan.privacy, None
        if privacy.secure:
            known = stage_aggregators(plan.task) | {
                plan.aggregator_name: plan.aggregator,
                ROW_COUNT: RowCountAggregator(),
            }
            masking = Masking(
                exchange.client_id, privacy.colluders, known, plan.sums_by_group, noisy=privacy.epsilon is not None
            )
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
        if privacy.secure:
            plan.require_clinics(agreement.clients, agreement.clients)
        site = Site(train, held_out, self.mods, self.on_round, self.on_warning)
        *_, done = _results(plan, site, Live(exchange), digest(train) if self.random_ids else None)
        assert done.model is not None
        record = replace(exchange.record, ledgers=dict(done.ledgers), too_few_patients=done.too_few_patients)
        record.best_round, record.validation = done.best_round, dict(done.validation)
        return Trained(done.model, done.evaluation, [*done.learner.notes, *done.notes], record, done.personal)


def _results(plan: Plan, site: Site, channel: Channel, salt: str | None = None) -> Iterator[Results]:
    """The results after each stage of the plan."""
    rows = channel.approximate_rows
    if plan.privacy.counts_rows:
        reply = channel.exchange(SET_UP, ROW_COUNT, lambda send: send({"n_samples": len(site.train)}))
        rows = checked(_Rows, reply).approximate_rows
    if plan.spec.patience:
        aside = validation_rows(site.train)
        site = replace(site, train=site.train.take(~aside), validation=site.train.take(aside))
    # The validation rows are set aside first, so that their outcomes are in no rate.
    site, merged = merge_levels(site, channel, plan.privacy)
    site, notes = learn_rates(site, channel) if plan.task.rates else (site, [])
    job = plan.job(channel.client_id, channel.clinics, max(rows, len(site.train)), salt)
    done = Results(plan.learner(site.train, job)).noting(*merged, *notes)
    for stage in plan.among(channel.clinics).stages:
        yield (done := stage.run(site, channel, done))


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
    no_rows = Cohort.empty(plan.task)
    with suppress(NoExchangeError):
        for done in _results(plan, Site(no_rows, no_rows), Recorded(replies)):
            if done.model is not None:
                return done.model
    raise RunError("the run ended before calibration, so there is no model")
