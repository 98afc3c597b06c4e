"""The FL-Net tool: one clinic's app, from its file to its outputs."""

import json
import time
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from aggregators.errors import printable
from aggregators.sdk import secure_count
from clients.errors import InputError, RunError
from clients.model import MODEL_FILE, Model
from clients.run.clinic import Clinic
from clients.run.options import parse_options
from clients.run.plan import Plan
from clients.tables.cohort import Cohort, held_out
from clients.tables.encoder import Encoded, advice, for_prediction, for_training
from clients.tables.files import sources
from clients.tables.table import Table, read_table
from clients.tables.task import Task
from clients.us130.task import US130
from us130_app.runtime.app import ClinicApp
from us130_app.runtime.federate import federate
from us130_app.runtime.runner import blank_app
from us130_app.runtime.sdk import system_settings
from us130_app.tool import outputs
from us130_app.tool.config import AUTO, ToolConfig, ToolInput, ToolOutput
from us130_app.tool.monitor import Monitor

TEST_DATA = Path("test_data/synthetic.csv")


def _table(path: Path, task: Task) -> Table:
    (source, *others), notes = sources(path, task.header)
    if others:
        raise InputError(f"{printable(path.name)} holds several tables; give the tool this clinic's one")
    table = read_table(source.rows(), source.name, task.header)
    table.notes.extend(notes)
    return table


def plan_from_terms(terms: Mapping[str, str], exchanges: int, extra: Mapping[str, Any]) -> Plan:
    """The plan that the clinics agreed on in a handshake."""
    options, seed = json.loads(terms["options"]), int(terms["seed"])
    return Plan.build(
        terms["model"],
        terms["aggregator"],
        options,
        exchanges=exchanges,
        seed=seed,
        evaluates=True,
        extra=extra,
    )


class ReadmissionTool(ClinicApp[ToolConfig, ToolInput, ToolOutput]):
    def __init__(self, extra: Mapping[str, Any] | None = None, test_settings: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        # Behind a function, because the SDK deep-copies the app, and a team's aggregator may hold a lock.
        self._extra: Callable[[], Mapping[str, Any]] = lambda: extra or {}
        self.test_settings = dict(test_settings or {})
        self.model: Model | None = None
        assert self.validator.config is not None
        self._defaults = {item.name: item.default for item in self.validator.config.appConfig.hyperparams}
        known = {field.name for field in fields(ToolConfig)}
        if odd := sorted((self._defaults.keys() ^ known) | (self.test_settings.keys() - known)):
            raise InputError(
                f"app.yml or the test settings disagree with the tool on {', '.join(odd)}; "
                f"its hyperparameters are {', '.join(sorted(known))}"
            )
        blank_app()  # the local baseline needs it, and building it later would disturb the SDK's settings

    def get_test_data(self) -> dict[str, Path]:
        if not TEST_DATA.is_file():  # the SDK would go on with a table of random numbers
            raise InputError(f"test mode needs {TEST_DATA}; restore it from a folder made by `us130 new-tool`")
        return {"data": TEST_DATA}

    def get_test_hyperparams(self) -> dict[str, Any]:
        return self.test_settings

    def _settings(self) -> ToolConfig:
        assert self.config is not None
        if not (system_settings.test_mode and self.federated_client_id == self.federated_aggregator_id):
            return self.config
        # Test mode passes the coordinator hardly any of the hyperparameters.
        return TypeAdapter(ToolConfig).validate_python(self._defaults | self.test_settings)

    def _plan(self) -> Plan:
        config = self._settings()
        if not 0 < config.validation_share <= 0.9:
            raise InputError("validation_share: must be above 0 and at most 0.9")
        pairs = [pair for pair in config.aggregator_options.replace(";", ",").split(",") if pair.strip()]
        name = None if config.aggregator.strip() in ("", AUTO) else config.aggregator.strip()
        if name and ":" in name and name not in self._extra():
            raise InputError(
                f"aggregator: a hyperparameter cannot name code; import {printable(name, 80)} in main.py, "
                "list it in OWN_AGGREGATORS, and give the name that it has there"
            )
        return Plan.build(
            config.model, name, parse_options(pairs),
            exchanges=config.federated_rounds, seed=config.seed, evaluates=True, extra=self._extra(),
        )  # fmt: skip

    def _prepare(self, path: Path) -> tuple[Encoded, Monitor]:
        encoded = for_training(_table(path, US130), US130)
        encoded.notes.extend(advice([encoded]))
        kept = held_out(encoded.cohort.patients, self._settings().validation_share)
        if kept.all() or not kept.any():
            raise InputError(f"{printable(path.name)}: has too few patients to hold some out; give it more rows")
        monitor = Monitor(
            self.send_metric, self.federated_client_id, encoded.cohort.take(~kept), encoded.cohort.take(kept)
        )
        monitor.start()
        return encoded, monitor

    def run_train(self, data: ToolInput) -> ToolOutput:
        if self.communicator is None:
            raise RunError("this tool trains only in a federated run; start one with at least two clinics")
        prepared, started = cache(lambda: self._prepare(data.data)), time.perf_counter()

        def records() -> tuple[Cohort, Cohort]:
            return prepared()[1].train, prepared()[1].held_out

        try:
            trained = self.take_part(Clinic(self._plan, records, on_step=lambda step: prepared()[1].step(step)))
        except Exception as error:
            self._log_error(f"{type(error).__name__}: {error}")
            raise
        (encoded, monitor), plan = prepared(), self._plan()
        cost = {
            "rounds": len(monitor.course),
            "exchanges": self._settings().federated_rounds,
            "seconds": time.perf_counter() - started,
        }
        self.model = trained.model
        self._save()
        local = self._local_baseline(plan, monitor.train)
        monitor.finish(self.model, local)
        left_out = {cause: secure_count(count) for cause, count in encoded.left_out.items()}
        log = monitor.log() | {
            "model": plan.model.name,
            "aggregator": plan.aggregator_name,
            "data": {
                "synthetic": self.model.synthetic,
                "unreadable": [],
                "rows_left_out": left_out,
                "notes": [note.without_count() for note in encoded.notes],
            },
            "notes": trained.notes,
            "cost": cost,
        }
        return outputs.after_training(self.resolve_local_output_path, trained, local, monitor.held_out, log)

    def _local_baseline(self, plan: Plan, train: Cohort) -> Model | None:
        """After the federation, so that nobody waits for it; and its failure must not cost the global model."""
        try:
            return federate({self.federated_client_id: train}, plan.alone()).model
        except RunError as error:
            self._log_error(f"the local baseline failed: {error}")
            return None

    def _log_error(self, message: str) -> None:
        if self.logger is not None:
            self.logger.error(printable(message, 2000))

    def run_prediction(self, data: ToolInput) -> ToolOutput:
        self._load()
        assert self.model is not None
        encoded = for_prediction(_table(data.data, self.model.task), self.model.task)
        notes = [note.without_count() for note in encoded.notes]
        return outputs.after_prediction(self.resolve_local_output_path, self.model, encoded.cohort, notes)

    def _save(self) -> str:
        assert self.model is not None
        return self.model.save(system_settings.model_dir).name

    def _load(self, path: str = MODEL_FILE) -> None:
        self.model = Model.load(Path(system_settings.model_dir) / path)
