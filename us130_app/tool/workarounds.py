"""Where the SDK falls short of the platform, and what the tool does about it.

tests/app/test_sdk.py pins each shortcoming, and fails once an upgrade makes its workaround needless.
"""

import tempfile
from abc import ABC
from collections.abc import Callable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlparse

import requests
from pydantic import PlainValidator, TypeAdapter

from clients.errors import InputError, RunError
from us130_app.runtime.app import ClinicApp, Config, Input, Output
from us130_app.runtime.sdk import (
    LocalFederatedRunner,
    ModeType,
    SendFederatedFinishRunDTO,
    is_remote_resource,
    new_engine,
    replace_domain,
    system_settings,
)

#: The name of the tool's one input.
INPUT = "data"
_DOWNLOAD_SECONDS = 120


def platform_engine() -> Any:
    """The SDK's engine. Unless TEST_MODE is set, making it may start a login, and starting it connects."""
    given = system_settings.model_fields_set
    if not system_settings.test_mode and not given & {"app_id", "app_key", "app_api_key"}:
        # The SDK would open a login page of its makers' own platform, and wait.
        raise InputError("set TEST_MODE=true to try it here, or fill in .env to connect it; README.md has the steps")
    if "prio_local_config" not in given:
        # The platform greets a new tool with a blank entry, which the SDK would write over app.yml and README.md.
        system_settings.prio_local_config = True
    engine = new_engine(PlatformRunner)
    _list_files_by_name_alone(engine)
    return engine


def _list_files_by_name_alone(engine: Any) -> None:
    """On connecting, the SDK sends the first rows and the column statistics of each file in DATA_DIR.

    The run's privacy is not known by then, so those are always left out.
    """
    send = engine.ws_client.send

    def without_rows(message: Any) -> None:
        if message.type.name == "DATA_LIST_CLIENT_SEND":
            blank = {"rows_scanned": 0, "columns": [], "sample_rows": []}
            message.message = [file.model_copy(update=blank) for file in message.message]
        send(message)

    engine.ws_client.send = without_rows


def watch_endings(engine: Any, on_ending: Callable[[Any], None]) -> None:
    """Test mode throws away the message that says how a run ended, and then exits 0. This shows it to `on_ending`."""
    send = engine.ws_client.send

    def watched(message: Any) -> None:
        if isinstance(message, SendFederatedFinishRunDTO):
            on_ending(message.message)
        send(message)

    engine.ws_client.send = watched


class PlatformRunner(LocalFederatedRunner):
    """The SDK's runner, for participants without a file too. The SDK fails on those before the app is called."""

    def run(self, apps_by_participant: dict[str, Any], mode: ModeType = ModeType.TRAINING) -> dict[str, Any]:
        apps = dict(apps_by_participant)
        self._idle_app = None
        for participant in self.config.participants:
            if participant.input_file_paths:
                continue
            if participant.participant_id == self.config.aggregator_id:
                # The platform itself coordinates: it calls that `aggregatorOnly`. Without an app, nothing is trained.
                self._idle_app = apps.pop(participant.participant_id)
                self.configure_app(self._idle_app, participant)
                participant.hyper_params["federated_rounds"] = self._idle_app.config.federated_rounds
            else:
                participant.input_file_paths = {INPUT: "(no file was given)"}  # it abstains, as with any missing file
        return super().run(apps, mode)

    def _run_aggregator(self, *arguments: Any, **named: Any) -> Any:
        last = super()._run_aggregator(*arguments, **named)
        if self._idle_app is not None:
            # The SDK uploads only what a training app has saved, and never asks an aggregator for its model.
            if last["status"] == "failed" or not (file := self._aggregators[last["aggregator"]].save_model(last)):  # type: ignore[attr-defined]
                raise RunError(f"the run gave no model: {last.get('error', 'it ended before calibration')}")
            self._idle_app.saver.save(file, self._idle_app.get_model_name())
        return last


class PlatformApp(ClinicApp[Config, Input, Output], ABC):
    """An app that takes its hyperparameters and its file in the forms that the platform sends."""

    def __init__(
        self,
        test_settings: Mapping[str, Any],
        read: Callable[[Mapping[str, Any]], Config],
        floor: Callable[[Mapping[str, Any]], Mapping[str, Any]],
    ) -> None:
        """`read` turns the hyperparameters into the config. It must not raise, or the other clinics would wait.

        `floor` gets the defaults of app.yml, and returns any that must take their place.
        """
        try:
            super().__init__()
        except ValueError:
            raise InputError(
                "app.yml or README.md is missing or damaged; run the tool in its folder, or restore them from git"
            ) from None
        assert self.validator.config is not None
        #: What app.yml declares.
        self.declared = self.validator.config.appConfig
        texts = {item.name for item in self.declared.hyperparams if item.type == "STRING"}
        texts &= {field.name for field in fields(self.c_type) if field.type is str}  # type: ignore[arg-type]

        def given(values: Mapping[str, Any] | None) -> dict[str, Any]:
            """A field that was left empty in the platform's form arrives as null, or as empty text."""
            return {
                name: value
                for name, value in (values or {}).items()
                if value is not None and (value != "" or name in texts)
            }

        defaults = given({item.name: item.default for item in self.declared.hyperparams})
        defaults |= floor(defaults)
        if system_settings.test_mode:  # it passes the coordinator hardly any of the hyperparameters
            defaults |= given(test_settings)
        # The SDK validates the hyperparameters as this type. On its own it refuses null, ignores app.yml,
        # and drops unknown names in silence.
        self.c_type = Annotated[self.c_type, PlainValidator(lambda values: read(defaults | given(values)))]

    def perform_task(self, task: Any) -> None:
        """Predict from the file as it is.

        The SDK cannot download one without APP_KEY, which the platform does not set. It would also refuse any
        file that pandas' defaults cannot read, and null in place of the parts that a task does not use.
        """
        if not task.task.endswith("START_PREDICTION"):
            raise RunError("this tool trains only in a federated run; start one with at least two clinics")
        config: Config = TypeAdapter(self.c_type).validate_python(task.body.get("hyperParams"))
        upload, name = ((task.body.get(part) or {}).get(INPUT) for part in ("inputData", "inputFilePaths"))
        with tempfile.TemporaryDirectory() as folder:
            if is_remote_resource(upload):
                assert self.upload_client is not None
                file = download(str(upload), self.upload_client.form_headers, Path(folder))
            elif upload and isinstance(upload, str):
                file = Path(upload)
            elif name:
                file = Path(system_settings.data_dir) / name
            else:
                raise InputError(f"the input '{INPUT}' has no file; choose or upload the rows to predict")
            self.start(config, self.i_type(file), ModeType.PREDICTION)  # type: ignore[misc]


class _KeyKeeper(requests.Session):
    def rebuild_auth(self, prepared_request: Any, response: Any) -> None:
        """On a redirect to another host, requests drops the header Authorization, but not the platform's own."""
        if self.should_strip_auth(response.request.url, prepared_request.url):  # type: ignore[no-untyped-call]
            prepared_request.headers.pop("X-API-Key", None)
        super().rebuild_auth(prepared_request, response)  # type: ignore[no-untyped-call]


def download(url: str, keys: Mapping[str, str], folder: Path) -> Path:
    """An uploaded file. Like the SDK, this asks the host of HTTP_URL for it, whichever host the `url` names.

    The URL holds a secret, so neither an error nor the file's name repeats it.
    """
    file, address = folder / "upload", replace_domain(url, system_settings.http_url)
    try:
        with _KeyKeeper() as session, file.open("wb") as copy:  # type: ignore[no-untyped-call]
            response = session.get(address, headers=keys, stream=True, timeout=_DOWNLOAD_SECONDS)
            response.raise_for_status()
            copy.writelines(response.iter_content(1 << 20))
    except requests.RequestException as error:
        cause = type(error).__name__ if error.response is None else f"status {error.response.status_code}"
        host = urlparse(address).hostname
        raise InputError(f"the uploaded file could not be fetched from {host} ({cause}); upload it again") from None
    return file
