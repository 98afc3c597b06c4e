"""One plan, carried out by simulated clinics."""

import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import aggregators
from clients.errors import InputError, RunError
from clients.model.model import Model
from clients.run.clinic import Clinic, Trained
from clients.run.plan import Plan, stage_aggregators
from clients.run.record import Record
from clients.stage import EndedRound, Mods
from clients.tasks.cohort import Cohort
from us130_app.runtime.runner import Failure, SimulatedApp, root_cause, run_clinics

_PLACES = {"cpu": "the CPU", "cuda": "the GPU"}


@dataclass(frozen=True)
class Fault:
    """How a simulated clinic departs from an ordinary one."""

    records: Callable[[Cohort], Cohort] = lambda cohort: cohort
    mods: Mods = field(default_factory=Mods)
    on_leaving: Callable[[], None] = lambda: None


@dataclass(frozen=True)
class Run:
    model: Model
    #: Each exchange's envelope and report, with exact weights.
    exchanges: list[dict[str, Any]]
    #: By clinic, why it dropped out.
    failures: dict[str, str]
    notes: list[str]
    bytes_sent: int
    seconds: float
    record: Record
    #: By clinic, its own model, if the method keeps some layers at the clinics.
    personal: dict[str, Model]
    #: Under "training" and "aggregation", the devices that did the arithmetic of the training rounds.
    devices: dict[str, list[str]]

    def device_notes(self, asked: str) -> list[str]:
        """The same in words, if a GPU was used or asked for."""
        if asked != "cuda" and not any("cuda" in used for used in self.devices.values()):
            return []
        places = {work: " and ".join(_PLACES.get(one, one) for one in used) for work, used in self.devices.items()}
        return [", and ".join(f"{work} ran on {place}" for work, place in places.items())]

    @property
    def last_training_report(self) -> dict[str, Any]:
        report: dict[str, Any] = self.exchanges[self.record.training[-1] - 1]["report"]
        return report


def federate(
    cohorts: Mapping[str, Cohort | InputError],
    plan: Plan,
    faults: Mapping[str, Fault] | None = None,
    on_round: Callable[[EndedRound], None] = lambda ended: None,
    on_reply: Callable[[dict[str, Any]], None] = lambda reply: None,
) -> Run:
    """Train at one clinic for each cohort. A clinic that has an error in place of its rows abstains."""
    interrupted = threading.Event()
    exchanges: list[dict[str, Any]] = []
    placements: set[tuple[str, str | None]] = set()

    def observe(ended: EndedRound) -> None:
        if interrupted.is_set():
            raise RunError("the run was interrupted")
        placements.add((ended.learner.trained_on, ended.learner.fallback_note))
        on_round(ended)

    def work_for(cohort: Cohort | InputError, fault: Fault) -> Callable[[SimulatedApp], Trained]:
        def records() -> tuple[Cohort, Cohort]:
            if isinstance(cohort, InputError):
                raise cohort
            return fault.records(cohort), cohort.take(slice(0))

        return lambda app: app.take_part(Clinic(lambda: plan, records, fault.mods, observe, fault.on_leaving))

    def record(reply: dict[str, Any]) -> None:
        lines = sorted(reply["report"]["clients"], key=lambda line: str(line["client_id"]))
        envelope = {name: reply[name] for name in ("aggregator", "round", "status")}
        exchanges.append(envelope | {"report": reply["report"] | {"clients": lines}})
        on_reply(reply)

    works = {name: work_for(cohort, (faults or {}).get(name, Fault())) for name, cohort in cohorts.items()}
    needed = {name: aggregators.create(name) for name in ("handshake", "calibration", "metrics")}
    needed |= stage_aggregators(plan.task)
    started = time.perf_counter()
    outcomes, sent = run_clinics(
        works, needed | {plan.aggregator_name: plan.aggregator}, plan.exchanges, interrupted, record
    )
    failures = {name: outcome for name, outcome in outcomes.items() if isinstance(outcome, Failure)}
    # Every clinic that finishes has the same model.
    finished = {name: outcome for name, outcome in outcomes.items() if isinstance(outcome, Trained)}
    if (trained := next(iter(finished.values()), None)) is None:
        raise root_cause([failure for name, failure in failures.items() if failure.error is not cohorts[name]])
    causes = {name: failure.cause for name, failure in failures.items()}
    personal = {name: one.personal for name, one in finished.items() if one.personal}
    seconds = time.perf_counter() - started
    # A GPU may fail at one clinic alone, which the first clinic's notes would not tell.
    notes = [*trained.notes, *sorted({note for _, note in placements if note} - {*trained.notes})]
    rounds = [one for one in exchanges if one["aggregator"] == plan.aggregator_name and one["status"] == "ok"]
    devices = {
        "training": sorted({device for device, _ in placements}),
        "aggregation": sorted({one["report"]["device"] for one in rounds[len(plan.contract.setup) :]}),
    }
    return Run(trained.model, exchanges, causes, notes, sent, seconds, trained.record, personal, devices)
