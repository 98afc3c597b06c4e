"""The facts about the SDK that the product relies on. An upgrade that changes one must fail here."""

import json
import subprocess
import sys

import numpy as np
import pytest
from helpers import through_the_wire

from aggregators.sdk import FLNetSerializer, secure_count

# isort: split
from pyfedappwrap.engine import federated
from pyfedappwrap.engine.tests.federated.runner import LocalFederatedRunner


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
