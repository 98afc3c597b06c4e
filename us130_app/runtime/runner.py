"""One function a clinic, run by the SDK's `LocalFederatedRunner` on its in-memory controller."""

import copy
import io
import logging
import re
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from aggregators.coordinator.coordinator import Coordinator
from aggregators.errors import located
from aggregators.pipeline.aggregator import Aggregator
from aggregators.sdk import AppAggregator
from clients.errors import InputError, RunError
from us130_app.runtime.app import ClinicApp, RunConfig
from us130_app.runtime.carrier import Carrier
from us130_app.runtime.sdk import (
    AppOutputConfig,
    FLNetLocalParticipantConfigDTO,
    FLNetLocalTestConfigDTO,
    LocalFederatedRunner,
    NoInputConfig,
    Subject,
    system_settings,
)
from us130_app.runtime.thrift import CarriedClinic, CarriedCoordinator, TakingOver, sparing_a_crowd

_BUILDING = threading.Lock()
_SECONDS_TO_STOP = 10
#: Clinics wake on the controller's notices, so they need not poll; the wait only has to outlast the slowest training.
_PATIENCE = {"timeout": 86_400.0, "poll_interval": 60.0, "max_polls": 10**9}


@dataclass(frozen=True)
class Failure:
    """What a clinic ends with if its work raises."""

    error: BaseException

    @property
    def cause(self) -> str:
        return str(self.error) if isinstance(self.error, InputError | RunError) else located(self.error)


class SimulatedApp(ClinicApp[RunConfig, NoInputConfig, AppOutputConfig]):
    """A clinic whose rows are already in memory, and whose results stay there."""

    work: "Callable[[SimulatedApp], Any]"
    outcome: Any = None

    def run_train(self, data: NoInputConfig) -> AppOutputConfig:
        try:
            self.outcome = self.work(self)
        except BaseException as error:  # this is a clinic's thread, so not even a KeyboardInterrupt is the user's
            self.outcome = Failure(error)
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


class _Inboxes:
    """The SDK shows each notice to every participant, which takes time by the square of their number.

    So each clinic listens to a subject of its own, and this observer passes a notice to its recipient's alone.
    The coordinator can do nothing until all have sent, so it gets only an exchange's last notice.
    """

    def __init__(self, coordinator: str, senders: int) -> None:
        self._coordinator, self._senders = coordinator, senders
        self._arrivals: Counter[str] = Counter()
        self._counting = threading.Lock()
        self.by_recipient: defaultdict[str, Subject] = defaultdict(Subject)

    def update(self, notice: Any) -> None:
        recipient, exchange = notice.message.recipient_id, notice.message.communication_id
        if recipient == self._coordinator:
            with self._counting:
                self._arrivals[exchange] += 1
                if self._arrivals[exchange] < self._senders:
                    return
        self.by_recipient[recipient].set_state(notice)


class _Runner(LocalFederatedRunner):
    def __init__(self, config: FLNetLocalTestConfigDTO, meter: "_TrafficMeter") -> None:
        super().__init__(config, ws_client=meter)
        assert self.controller is not None
        self._inboxes, self._carrier = _Inboxes(config.aggregator_id, len(config.participants) - 1), Carrier()
        self.controller.notice_subject.register(self._inboxes)

    def configure_app(self, app: Any, participant: FLNetLocalParticipantConfigDTO) -> None:
        super().configure_app(app, participant)
        app.communicator.bind_notice_subject(self._inboxes.by_recipient[participant.participant_id])
        app.communicator = CarriedClinic(app.communicator, self._carrier)

    def _build_aggregator_communicator(self) -> Any:
        communicator = super()._build_aggregator_communicator()
        communicator.bind_notice_subject(self._inboxes.by_recipient[self.config.aggregator_id])
        return CarriedCoordinator(communicator, self._carrier)

    def register_aggregator(self, aggregator: AppAggregator, key: str = "default") -> None:
        super().register_aggregator(TakingOver(aggregator), key)

    def build_input(self, app: Any, participant: Any) -> NoInputConfig:
        return NoInputConfig()

    def run_and_carry(self, apps: dict[str, SimulatedApp]) -> None:
        self._carrier.serve_during(lambda: self.run(apps))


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


def run_clinics(
    works: Mapping[str, Callable[[SimulatedApp], Any]],
    aggregators: Mapping[str, Aggregator[Any, Any]],
    exchanges: int,
    interrupted: threading.Event,
    on_reply: Callable[[dict[str, Any]], None] = lambda reply: None,
    on_payloads: Callable[[list[Any]], None] = lambda payloads: None,
) -> tuple[dict[str, Any], int]:
    """Each clinic's result or `Failure`, and the bytes that were sent.

    The first clinic coordinates and trains. A lone clinic needs a coordinator that does not train.
    Ctrl-C sets `interrupted`, on which the works must raise, or they would go on behind a notebook's back.
    """
    apps = {name: copy.deepcopy(blank_app()) for name in works}
    for name, app in apps.items():
        app.work = works[name]
    names = list(apps) if len(apps) > 1 else [f"coordinator of {next(iter(apps))}", *apps]
    meter = _TrafficMeter(len(names) - 1)
    # The clinics' threads share the cores; BLAS threads on top would only spin.
    with tempfile.TemporaryDirectory() as scratch, threadpool_limits(1), _without_reporter_warnings():
        participants = [
            FLNetLocalParticipantConfigDTO.model_validate(
                {
                    "participant_id": name,
                    "role": "CLIENT" if place else "AGGREGATOR",
                    "base_dir": scratch,
                    "hyper_params": {"federated_rounds": exchanges},
                }
            )
            for place, name in enumerate(names)
        ]
        config = FLNetLocalTestConfigDTO.model_validate(_PATIENCE | {"participants": participants})
        runner = _Runner(config, meter)
        Coordinator(aggregators, on_reply, on_payloads=on_payloads).register(runner)
        others = set(threading.enumerate())
        try:
            with sparing_a_crowd(len(names)):
                runner.run_and_carry(apps)
        except KeyboardInterrupt:
            interrupted.set()
            _await(set(threading.enumerate()) - others)
            raise
    outcomes = {name: app.outcome for name, app in apps.items()}
    for app in apps.values():  # the SDK's objects form cycles, which would keep the rows and tracebacks alive
        del app.work, app.outcome
    return outcomes, sum(meter.sizes)


def _await(threads: set[threading.Thread]) -> None:
    """Python aborts if it exits while a thread is inside torch."""
    deadline = time.monotonic() + _SECONDS_TO_STOP
    for thread in threads:
        if thread.name.startswith("fl-local-") and thread.is_alive():
            thread.join(max(deadline - time.monotonic(), 0))


def root_cause(failures: list[Failure]) -> RunError:
    """For a run that nobody finished. A `RunError` may only echo another clinic's fault, so any other error leads."""
    own = [failure for failure in failures if not isinstance(failure.error, RunError)]
    first = (own or failures or [Failure(RunError("no clinic has any rows"))])[0]
    error = RunError(first.cause)
    error.__cause__ = first.error
    return error
