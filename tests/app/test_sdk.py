"""The facts about the SDK that the product relies on. An upgrade that changes one must fail here."""

import inspect
import json
import shutil
import subprocess
import sys
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import through_the_wire
from platform_run import participant, runner_for, serving
from stand_in import BLANK_ENTRY

from aggregators.sdk import FLNetSerializer, secure_count
from us130_app.tool.app import ReadmissionTool
from us130_app.tool.config import ToolConfig, ToolOutput

# isort: split
from pyfedappwrap.engine import federated
from pyfedappwrap.engine.config.system_config import Settings, system_settings
from pyfedappwrap.engine.events.internal_events import handle_internal_event
from pyfedappwrap.engine.runtime import FedDBEngine
from pyfedappwrap.engine.runtime_lifecycle import EngineLifecycle
from pyfedappwrap.engine.service.socket.messages.base import BaseSocketMessage
from pyfedappwrap.engine.service.socket.messages.federated import FederatedTestRunCreateDTO, SendFederatedFinishRunDTO
from pyfedappwrap.engine.service.upload.helper import download_file
from pyfedappwrap.engine.tests import test_socket
from pyfedappwrap.engine.tests.federated.runner import LocalFederatedRunner
from pyfedappwrap.engine.worker.federated_worker_manager import FederatedWorkerManager


class App:
    config = communicator = send_output = None

    def __init__(self, script):
        self.start = lambda *arguments: script(self.communicator)

    def configure_federation(self, **federation):
        from pyfedappwrap.engine.service.controller.client import FLNetCommunicatorClient

        self.communicator = FLNetCommunicatorClient(**federation)


def errors(tmp_path, aggregate, scripts, rounds=1):
    members = [
        federated.FLNetLocalParticipantConfigDTO(
            participant_id=name, role=role, base_dir=tmp_path, hyper_params={"federated_rounds": rounds}
        )
        for name, role in (("hub", "AGGREGATOR"), ("a", "CLIENT"))
    ]
    aggregator = type("Probe", (), {"aggregate": staticmethod(aggregate)})()
    runner = LocalFederatedRunner(
        federated.FLNetLocalTestConfigDTO(participants=members, timeout=1), {"probe": aggregator}
    )
    results = runner.run({name: App(script) for name, script in scripts.items()})
    return {name: result.error.partition(":")[0] for name, result in results.items() if result.error}


def once(communicator):
    return communicator.aggregate({"x": 1}, "probe", communication_id="one")


def test_meta_has_no_round():
    fields = {"communication_id", "sender", "from_aggregator", "to_aggregator", "time_arrived", "extras"}
    assert set(federated.FLNetMessageMetaDTO.model_fields) == fields


def test_an_aggregator_that_raises_leaves_clients_waiting(tmp_path):
    assert errors(tmp_path, lambda *a, **k: 1 / 0, {"a": once}) == {
        "hub": "ZeroDivisionError",
        "a": "TimeoutError",
    }


def test_the_loop_runs_exactly_federated_rounds(tmp_path):
    assert errors(tmp_path, lambda *a, **k: {"x": 1}, {"a": once}) == {}
    assert errors(tmp_path, lambda *a, **k: {"x": 1}, {"a": once}, rounds=2) == {"hub": "TimeoutError"}


def test_the_coordinators_payload_and_reply_are_not_copied_and_replies_name_their_sender(tmp_path):
    payload, reply, seen = {"x": np.ones(1)}, {"y": 1}, {}

    def aggregate(data, n_clients, meta):
        seen["payload"] = data[-1]
        return reply

    scripts = {
        "hub": lambda c: seen.update(reply=c.aggregate(payload, "probe", "one").data),
        "a": lambda c: seen.update(sender=once(c).sender),
    }
    assert errors(tmp_path, aggregate, scripts) == {}
    assert (seen["payload"] is payload, seen["reply"] is reply, seen["sender"]) == (True, True, "hub")


def test_an_unknown_name_ends_the_loop_and_the_coordinator_need_not_wait_for_it(tmp_path):
    def hub(bridge):
        bridge.publish_result("stop", {})
        bridge.aggregate({}, "nobody", "stop")

    scripts = {"hub": hub, "a": lambda c: c.send_data_to_aggregator({"x": 1}, "nobody", "stop")}
    assert errors(tmp_path, None, scripts, rounds=500) == {"hub": "KeyError"}


def test_the_wire_loses_empty_shapes_and_refuses_numpy_scalars():
    assert through_the_wire(np.zeros((0, 3))).shape == (0,)
    with pytest.raises(TypeError):
        json.dumps(FLNetSerializer().serialize(np.float32(1)))


def test_secure_count_hides_small_counts_and_rounds_up():
    assert [secure_count(count) for count in (99, 100, 123, 1234)] == [0, 100, 130, 1300]


def test_on_its_own_the_sdk_cannot_be_imported_beside_a_foreign_env_file(tmp_path):
    (tmp_path / ".env").write_text("FOREIGN=1\n")
    ended = subprocess.run(
        [sys.executable, "-c", "import pyfedappwrap.engine.federated"], cwd=tmp_path, capture_output=True
    )
    assert b"extra_forbidden" in ended.stderr


# Each test below pins a shortcoming that us130_app/tool/workarounds.py makes up for. If one fails, remove that part.


def test_a_first_connection_overwrites_app_yml(tool, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("app.yml", "README.md"):
        shutil.copy(tool / name, name)
    monkeypatch.setattr(system_settings, "prio_local_config", Settings.model_fields["prio_local_config"].default)
    handle_internal_event(
        BaseSocketMessage(type="CONFIG_INITIAL_SEND", runType="NOT_DEFINED", message=BLANK_ENTRY), None
    )
    assert ("federated_rounds" in Path("app.yml").read_text(), Path("README.md").read_text()) == (False, "")


def test_on_connecting_the_sdk_sends_the_first_rows_of_each_file(in_tool, tmp_path, monkeypatch):
    (tmp_path / "rows.csv").write_text("name,age\nJane Doe,70\n")
    monkeypatch.setattr(system_settings, "data_dir", str(tmp_path))
    sent = []
    handle_internal_event(BaseSocketMessage(type="CLIENT_STARTED", runType="NOT_DEFINED", message=""), sent.append)
    assert "Jane Doe" in sent[-1].to_json()


def test_without_any_key_the_engine_starts_a_login():
    """Read, since running it would leave this machine."""
    assert "else:\n            self.token = KeycloakClient().get_token()" in inspect.getsource(FedDBEngine.__init__)


def test_a_coordinator_without_data_gets_a_training_app_and_no_aggregator_is_asked_for_its_model(in_tool, tmp_path):
    assert "aggregator_only" not in FederatedTestRunCreateDTO.model_fields
    assert "save_model" not in inspect.getsource(inspect.getmodule(LocalFederatedRunner))
    runner = LocalFederatedRunner(runner_for([participant("a", tmp_path, None, {})]).config, {"any": None})
    with pytest.raises(ValueError, match="file_name not set"):
        runner.run({"a": ReadmissionTool()})


def test_the_engine_takes_its_runner_from_a_global():
    assert "LocalFederatedRunner" in FederatedWorkerManager._run_federated.__code__.co_names


def test_hyperparameters_are_validated_as_they_come(in_tool, tmp_path):
    app, member = ReadmissionTool(), participant("a", tmp_path, None, {"seed": None})
    app.c_type = ToolConfig
    with pytest.raises(ValueError, match="seed\n  Input should be a valid integer"):
        LocalFederatedRunner(runner_for([member]).config).configure_app(app, member)


def test_test_mode_keeps_hyperparameters_from_the_coordinator_and_ignores_how_a_run_ended(in_tool):
    data, lifecycle = SimpleNamespace(hyperparams={"model": "svm"}, path_name=Path), EngineLifecycle(test_mode=True)
    socket = test_socket.TestSocketClient(data, lifecycle)
    start = socket.event_generator.default_start_federated_test_run_task().message
    assert [member["hyperParams"].get("model") for member in start["participants"]] == [None, "svm", "svm"]
    socket.send(SendFederatedFinishRunDTO(message=FederatedTestRunCreateDTO(id=1, status="ERROR", error="broken")))
    socket.loop.close()
    assert (lifecycle.is_exiting(), lifecycle.exit_payload) == (True, None)


def test_a_download_needs_a_token_that_the_platform_does_not_give(monkeypatch):
    with serving(BaseHTTPRequestHandler) as url:
        monkeypatch.setattr(system_settings, "http_url", url)
        with pytest.raises(TypeError, match="NoneType"):
            download_file(f"{url}/file", None)


def test_an_input_that_pandas_cannot_read_and_an_empty_output_are_refused(in_tool, tmp_path):
    validator, file = ReadmissionTool().validator, tmp_path / "rows.csv"
    file.write_text("a,b\n1,2\n", encoding="utf-16")
    with pytest.raises(UnicodeDecodeError):
        validator.validate_input_dict({"data": file}, "BOTH")
    file.write_text("a,b\n")
    found, _ = validator.validate_output(ToolOutput(predictions=file, explanation="<html>", report="text"), "BOTH")
    assert [result.name for result in found if not result.ok] == ["predictions", "coefficients"]
