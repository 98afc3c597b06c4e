"""The FL-Net tool: one clinic's app, from its file to its outputs."""

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from functools import cache, partial
from pathlib import Path
from typing import Any

from aggregators.errors import located, printable
from aggregators.sdk import secure_count
from clients.errors import InputError, RunError
from clients.model.model import MODEL_FILE, Model
from clients.run.clinic import Clinic, Trained
from clients.run.exchange import Exchange
from clients.run.plan import Plan
from clients.tables.files import sources
from clients.tables.table import Table, read_table
from clients.tasks.cohort import Cohort, held_out
from clients.tasks.encoder import Encoded, advice, for_prediction, for_training
from clients.tasks.task import Task
from clients.us130.task import US130
from us130_app.evidence.findings import RunLog
from us130_app.evidence.screening import screened, skipped
from us130_app.report.privacy import account
from us130_app.runtime.federate import federate
from us130_app.runtime.runner import blank_app
from us130_app.runtime.sdk import MetricName, ModeType, system_settings
from us130_app.tool import outputs, private, secure, withholding
from us130_app.tool.archive import rebuilt
from us130_app.tool.config import ToolConfig, ToolInput, ToolOutput, floor_of, read_config
from us130_app.tool.monitor import Monitor, SecureMonitor
from us130_app.tool.outbox import RECORD_FILE, Outbox
from us130_app.tool.policy_file import tools_policy
from us130_app.tool.team import Team
from us130_app.tool.workarounds import INPUT, PlatformApp

TEST_DATA = Path("test_data/synthetic.csv")


def _table(path: Path, task: Task) -> Table:
    (source, *others), notes = sources(path, task.header)
    if others:
        raise InputError(f"{printable(path.name)} holds several tables; give the tool this clinic's one")
    table = read_table(source.rows(), source.name, task.header)
    table.notes.extend(notes)
    return table


class ReadmissionTool(PlatformApp[ToolConfig, ToolInput, ToolOutput]):
    def __init__(
        self,
        extra: Mapping[str, Any] | None = None,
        test_settings: Mapping[str, Any] | None = None,
        *,
        task: Task = US130,
        models: Mapping[str, Any] | None = None,
    ) -> None:
        self.test_settings = dict(test_settings or {})
        self._policy, self._outbox = tools_policy(), Outbox()
        super().__init__(self.test_settings, read_config, partial(floor_of, self._policy))
        self._team = Team(extra or {}, models or {}, task)
        self.model: Model | None = None
        self._check_declarations()
        blank_app()  # the local baseline needs it, and building it later would disturb the SDK's settings

    def _check_declarations(self) -> None:
        """An older tool's app.yml lacks the newer hyperparameters. That is no fault: they keep their defaults."""
        known = {field.name for field in fields(ToolConfig)}
        if odd := sorted({*(item.name for item in self.declared.hyperparams), *self.test_settings} - known):
            raise InputError(
                f"app.yml or the test settings disagree with the tool on {', '.join(odd)}; "
                f"its hyperparameters are {', '.join(sorted(known))}"
            )
        if [item.name for item in self.declared.input] != [INPUT]:
            raise InputError(
                f"app.yml must declare one input, named {INPUT}; restore it from git, or from `us130 new-tool`"
            )

    def get_test_data(self) -> dict[str, Path]:
        if not TEST_DATA.is_file():  # the SDK would go on with a table of random numbers
            raise InputError(f"test mode needs {TEST_DATA}; restore it from a folder made by `us130 new-tool`")
        return {INPUT: TEST_DATA}

    def get_test_hyperparams(self) -> dict[str, Any]:
        return self.test_settings

    def _settings(self) -> ToolConfig:
        assert self.config is not None
        return self.config

    @property
    def _protection(self) -> str | None:
        """What forbids uploading anything that might quote a row. The policy's word holds even for a refused run."""
        policy = self._policy
        floor = "secure" if policy.secure else "epsilon" if policy.max_epsilon or policy.max_delta else None
        return self._settings().protection or floor or (None if policy.upload_rows else withholding.NO_ROWS)

    def _plan(self) -> Plan:
        config, spec = self._settings(), self._settings().under(self._policy)
        if not 0 < config.validation_share <= 0.9:
            raise InputError("validation_share: must be above 0 and at most 0.9")
        return self._team.plan(spec, config.federated_rounds)

    def _read(self, path: Path) -> Encoded:
        config, task = self._settings(), self._team.task
        with withholding.file_errors(path, self._protection, "run"):
            return for_training(_table(path, task), task, private=bool(config.epsilon))

    def _prepare(self, path: Path) -> tuple[Encoded, Monitor]:
        encoded = self._read(path)
        encoded.notes.extend(advice([encoded]))
        kept = held_out(encoded.cohort.patients, self._settings().validation_share)
        if kept.all() or not kept.any():
            raise InputError(f"{printable(path.name)}: has too few patients to hold some out; give it more rows")
        monitor = (SecureMonitor if self._protection else Monitor)(
            self.send_metric, self.federated_client_id, encoded.cohort.take(~kept), encoded.cohort.take(kept)
        )
        return encoded, monitor

    @property
    def _output_folder(self) -> Path:
        return self.resolve_local_output_path(RECORD_FILE).parent

    def run(self, data: ToolInput, mode: ModeType = ModeType.TRAINING) -> ToolOutput:
        """Each training and each prediction has a record of its own, also if it fails."""
        self._outbox = Outbox()
        try:
            return super().run(data, mode)
        except Exception as error:
            self._outbox.note("message", "the error that ended the run", f"{type(error).__name__}: {error}")
            with suppress(OSError):  # the first error is the one to report
                self._outbox.write(self._output_folder)
            raise

    def send_output(self, output: ToolOutput, mode: ModeType = ModeType.TRAINING) -> None:
        """The SDK uploads the outputs here, and after training the model. So the record is finished first."""
        outbox = self._outbox
        outbox.note_files(self._output_folder)
        if mode == ModeType.TRAINING and self.model is not None:
            outbox.note("model", MODEL_FILE, self.model.to_json())
        output.report += "".join(f"{line}\n" for line in outbox.summary())
        outbox.note("output", "report", output.report)
        outbox.write(self._output_folder)
        super().send_output(output, mode)

    def send_metric(self, metric: str, value: float, x: int | None = None, x_label: str | None = None) -> None:
        self._outbox.note("metric", f"{getattr(metric, 'value', metric)}, {x_label} {x}", str(value))
        super().send_metric(metric, value, x, x_label)

    def run_train(self, data: ToolInput) -> ToolOutput:
        """The platform stops every clinic as soon as one reports an error, so only a run without a model raises."""
        if self.communicator is None:
            raise RunError("this tool trains only in a federated run; start one with at least two clinics")
        exchange = Exchange.of(self, self._settings().federated_rounds)
        replies: list[dict[str, Any]] = []
        coordinates = self.federated_client_id == self.federated_aggregator_id
        if coordinates:
            exchange.on_reply = replies.append
        self._outbox.watch(exchange)
        self.model = None
        try:
            return (self._train_privately if self._settings().epsilon else self._train)(data.data, exchange)
        except BaseException as error:  # this is the SDK's thread, so not even a KeyboardInterrupt is the user's
            cause = str(error) if isinstance(error, InputError | RunError) else located(error)
            protection = self._protection
            withheld = protection and withholding.may_quote_rows(error, training=bool(exchange.record.exchanges))
            if withheld:
                cause = withholding.without_text(error, protection)
            self._log("error", cause)
            if system_settings.test_mode or not exchange.completed:
                if withheld:
                    raise RunError(cause) from None
                if not isinstance(error, Exception):  # the SDK would take the thread's silent end for a success
                    raise RunError(cause) from error
                raise
        trained = self.model is not None
        if coordinates and not trained:  # the platform publishes the coordinator's model, and no other
            self.model = rebuilt(replies, self._team)
        return outputs.without_results(self.resolve_local_output_path, cause, trained)

    def _train(self, path: Path, exchange: Exchange) -> ToolOutput:
        prepared, started = cache(lambda: self._prepare(path)), time.perf_counter()

        def records() -> tuple[Cohort, Cohort]:
            return prepared()[1].train, prepared()[1].held_out

        clinic = Clinic(self._plan, records, on_round=lambda ended: prepared()[1].after_round(ended), random_ids=True)
        trained = clinic.run(exchange)
        self.model = trained.model
        self._save()
        return self._results(trained, *prepared(), seconds=time.perf_counter() - started)

    def _train_privately(self, path: Path, exchange: Exchange) -> ToolOutput:
        def records() -> tuple[Cohort, Cohort]:
            return private.split(self._read(path), self._plan(), self._settings().validation_share)

        trained = Clinic(self._plan, records, on_warning=partial(self._log, "warning")).run(exchange)
        self.model = trained.model
        self._save()
        if trained.evaluation and (auroc := trained.evaluation.overall.auroc) is not None:
            self.send_metric(MetricName.VAL_AUC, auroc, len(trained.record.training) + 1, "round")
        return private.after_training(self.resolve_local_output_path, trained, self._plan())

    def _results(self, trained: Trained, encoded: Encoded, monitor: Monitor, seconds: float) -> ToolOutput:
        plan = self._plan()
        local = self._local_baseline(plan, monitor.train)
        monitor.finish(trained.model, local)
        left_out = {cause: secure_count(count) for cause, count in encoded.left_out.items()}
        found = screened(monitor.report, plan, monitor.client_id)
        log: RunLog = {
            "model": plan.model.name,
            "aggregator": plan.aggregator_name,
            "data": {
                "synthetic": trained.model.synthetic,
                "unreadable": [],
                "rows_left_out": left_out,
                "notes": [note.without_count() for note in encoded.notes],
            },
            "notes": [*trained.notes, *skipped(monitor.report)],
            "attack": None,
            "weighting": printable(monitor.report.get("weighting"), 500),
            "best_round": trained.record.best_round,
            "set_aside": monitor.set_aside(),
            "suspects": found["suspects"],
            "screening": found["screening"],
            "cost": {"rounds": len(monitor.course), "exchanges": self._settings().federated_rounds, "seconds": seconds},
            "privacy": account(plan, trained.record),
        }
        place = self.resolve_local_output_path
        if self._protection:
            return secure.after_training(place, trained, local, monitor, log, self._policy)
        return outputs.after_training(place, trained, local, monitor, log, monitor.history(plan, trained.record))

    def _local_baseline(self, plan: Plan, train: Cohort) -> Model | None:
        """After the federation, so that nobody waits for it; and its failure must not cost the global model."""
        protection = self._protection
        try:
            with withholding.unlogged_rounds(protection):
                return federate({"this clinic": train}, plan.alone()).model
        except RunError as error:
            cause = withholding.without_text(error.__cause__ or error, protection) if protection else error
            self._log("error", f"the local baseline failed: {cause}")
            return None

    def _log(self, level: str, message: str) -> None:
        if self.logger is not None:
            self._outbox.note("message", level, message := printable(message, 2000))
            getattr(self.logger, level)(message)

    def run_prediction(self, data: ToolInput) -> ToolOutput:
        config = self.config = self.config or read_config(self._policy.defaults())
        config.under(self._policy)  # it raises if a setting is misspelt or below the policy, before any row is read
        self._load()
        assert self.model is not None
        self._policy.require_model(self.model.name)
        if not self._policy.upload_rows:
            return outputs.without_predictions(self.resolve_local_output_path, self.model)
        model, protection = self.model.shifted(config.intercept_shift), self._protection
        with withholding.file_errors(data.data, protection, "predict"):
            encoded = for_prediction(_table(data.data, model.task), model.task)
            notes = [note.without_count() for note in encoded.notes]
            return outputs.after_prediction(
                self.resolve_local_output_path, model, encoded.cohort, notes, config.intercept_shift, protection
            )

    def save(self) -> None:
        """A clinic that dropped out has no model to upload, and MODEL_DIR may still hold an earlier run's."""
        if self.model is not None:
            super().save()  # type: ignore[no-untyped-call]

    def _save(self) -> str:
        assert self.model is not None
        return self.model.save(system_settings.model_dir).name

    def _load(self, path: str = MODEL_FILE) -> None:
        file = Path(system_settings.model_dir) / path
        if not file.exists():
            raise InputError(
                f"there is no trained model at {printable(file)}; predict with the image that was built for a "
                "published model, and check that .dockerignore does not list the folder"
            )
        self.model = self._team.load(file)
