"""One federation, run by the SDK's `LocalFederatedRunner` on its in-memory controller."""

import copy
import io
import logging
import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

import aggregators
from aggregators.coordinator.coordinator import Coordinator
from clients.errors import InputError, RunError
from clients.learners.base import Conduct
from clients.model import Model
from clients.run.clinic import Clinic, Step, Trained
from clients.run.plan import Plan
from clients.tables.cohort import Cohort
from us130_app.runtime.app import ClinicApp, RunConfig

# isort: split
from pyfedappwrap.engine.config.system_config import system_settings
from pyfedappwrap.engine.federated import FLNetLocalParticipantConfigDTO, FLNetLocalTestConfigDTO
from pyfedappwrap.engine.tests.federated.runner import LocalFederatedRunner
from pyfedappwrap.learning.run_runfig import AppOutputConfig, NoInputConfig

_BUILDING = threading.Lock()
_SECONDS_TO_STOP = 10
#: Clinics wake on the controller's notices; the long wait only has to outlast the slowest training.
_PATIENCE = {"timeout": 86_400.0, "poll_interval": 1.0, "max_polls": 10**9}


class SimulatedApp(ClinicApp[RunConfig, NoInputConfig, AppOutputConfig]):
    """A clinic whose rows are already in memory, and whose results stay there."""

    clinic: Clinic
    outcome: Trained | Exception | None = None

    def run_train(self, data: NoInputConfig) -> AppOutputConfig:
        try:
            self.outcome = self.take_part(self.clinic)
        except Exception as error:
            self.outcome = error
            raise
        return AppOutputConfig()

    def send_output(self, output: AppOutputConfig, mode: Any = None) -> None:
        """There is no platform to upload to."""

    def run_prediction(self, data: NoInputConfig) -> AppOutputConfig:
        raise RunError("a simulated clinic only trains; predict with its model")

    def _save(self) -> str:
        raise RunError("a simulated clinic writes no files; save its model")

    def _load(self, path: str) -> None:
        raise RunError("a simulated clinic reads no files; load its model")


@cache
def blank_app() -> SimulatedApp:
    """Built once, and then copied: the SDK's constructor reads app.yml from global settings, and prints it."""
    with _BUILDING, redirect_stdout(io.StringIO()):
        paths = system_settings.config_settings_path, system_settings.read_me_path
        system_settings.config_settings_path = system_settings.read_me_path = str(Path(__file__).with_name("app.yml"))
        try:
            return SimulatedApp()
        finally:
            system_settings.config_settings_path, system_settings.read_me_path = paths


class _Runner(LocalFederatedRunner):
    def build_input(self, app: Any, participant: Any) -> NoInputConfig:
        return NoInputConfig()


class _TrafficMeter:
    """Stands where the platform's websocket would, and adds up the SDK's own traffic log."""

    def __init__(self, listeners: int) -> None:
        self.listeners = listeners
        self.sizes: list[int] = []

    def send(self, event: Any) -> None:
        if sent := re.match(r"POST /send-data-to-(\w+) sent=(\d+)B", str(getattr(event.message, "message", ""))):
            self.sizes.append(int(sent[2]) * (self.listeners if sent[1] == "clients" else 1))


@contextmanager
def _without_reporter_warnings() -> Iterator[None]:
    def keep(record: logging.LogRecord) -> bool:
        return "No status reporter" not in str(record.msg)

    logger = logging.getLogger("pyfedappwrap.engine.service.controller.common")
    logger.addFilter(keep)
    try:
        yield
    finally:
        logger.removeFilter(keep)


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


def federate(
    cohorts: Mapping[str, Cohort | InputError],
    plan: Plan,
    conducts: Mapping[str, Conduct] | None = None,
    on_step: Callable[[Step], None] = lambda step: None,
) -> Run:
    """The first clinic coordinates and trains. A lone clinic needs a coordinator that does not train."""
    interrupted = threading.Event()

    def observe(step: Step) -> None:
        if interrupted.is_set():
            raise RunError("the run was interrupted")
        on_step(step)

    def app_for(name: str, cohort: Cohort | InputError) -> SimulatedApp:
        def records() -> tuple[Cohort, Cohort]:
            if isinstance(cohort, InputError):
                raise cohort
            return cohort, Cohort.empty()

        app = copy.deepcopy(blank_app())
        app.clinic = Clinic(lambda: plan, records, (conducts or {}).get(name, Conduct()), observe)
        return app

    def record(reply: dict[str, Any]) -> None:
        lines = sorted(reply["report"]["clients"], key=lambda line: str(line["client_id"]))
        envelope = {name: reply[name] for name in ("aggregator", "round", "status")}
        exchanges.append(envelope | {"report": reply["report"] | {"clients": lines}})

    apps = {name: app_for(name, cohort) for name, cohort in cohorts.items()}
    names = list(apps) if len(apps) > 1 else [f"coordinator of {next(iter(apps))}", *apps]
    exchanges: list[dict[str, Any]] = []
    meter, started = _TrafficMeter(len(names) - 1), time.perf_counter()
    # The clinics' threads share the cores; BLAS threads on top would only spin.
    with tempfile.TemporaryDirectory() as scratch, threadpool_limits(1), _without_reporter_warnings():
        participants = [
            FLNetLocalParticipantConfigDTO.model_validate(
                {
                    "participant_id": name,
                    "role": "CLIENT" if place else "AGGREGATOR",
                    "base_dir": scratch,
                    "hyper_params": {"federated_rounds": plan.exchanges},
                }
            )
            for place, name in enumerate(names)
        ]
        runner = _Runner(
            FLNetLocalTestConfigDTO.model_validate(_PATIENCE | {"participants": participants}),
            ws_client=meter,
        )
        needed = {name: aggregators.create(name) for name in ("handshake", "calibration", "metrics")}
        Coordinator(needed | {plan.aggregator_name: plan.aggregator}, record).register(runner)
        others = set(threading.enumerate())
        try:
            runner.run(apps)
        except KeyboardInterrupt:
            interrupted.set()  # or the clinics' threads would train on behind a notebook's back
            _await(set(threading.enumerate()) - others)
            raise
    outcomes = {name: app.outcome for name, app in apps.items()}
    for app in apps.values():  # the SDK's objects form cycles, which would keep the rows and tracebacks alive
        del app.clinic, app.outcome
    trained = _survivor(outcomes, cohorts)
    failures = {name: _cause(outcome) for name, outcome in outcomes.items() if not isinstance(outcome, Trained)}
    return Run(trained.model, exchanges, failures, trained.notes, sum(meter.sizes), time.perf_counter() - started)


def _await(threads: set[threading.Thread]) -> None:
    """Python aborts if it exits while a thread is inside torch."""
    deadline = time.monotonic() + _SECONDS_TO_STOP
    for thread in threads:
        if thread.name.startswith("fl-local-") and thread.is_alive():
            thread.join(max(deadline - time.monotonic(), 0))


def _cause(error: object) -> str:
    return str(error) if isinstance(error, InputError | RunError) else f"{type(error).__name__}: {error}"


def _survivor(outcomes: Mapping[str, Trained | Exception | None], cohorts: Mapping[str, object]) -> Trained:
    """Every clinic that finishes has the same model. If none has, the root cause is raised."""
    for outcome in outcomes.values():
        if isinstance(outcome, Trained):
            return outcome
    errors = [error for name, error in outcomes.items() if isinstance(error, Exception) and error is not cohorts[name]]
    own = [error for error in errors if not isinstance(error, RunError)]
    cause = (own or errors or [RunError("no clinic has any rows")])[0]
    raise RunError(_cause(cause)) from cause
