"""What a tool's main.py runs."""

import sys
from collections.abc import Mapping
from typing import Any

from aggregators.coordinator.coordinator import Coordinator
from aggregators.coordinator.handshake import HANDSHAKE
from aggregators.coordinator.runs import MAX_RUNS
from aggregators.errors import AggregationError, printable
from aggregators.pipeline.meta import CommunicationId
from aggregators.registry import every_aggregator
from clients.errors import InputError
from clients.run.clinic import replay
from us130_app.runtime.sdk import SendFederatedFinishRunDTO, new_engine, system_settings
from us130_app.tool.app import ReadmissionTool, plan_from_terms

#: Fixed by the SDK.
_TEST_OUTPUTS = "/tmp/fedrun/<clinic>/output"


class Archive:
    """The coordinator's record of recent runs' replies, from which it can rebuild a model with no rows."""

    def __init__(self, extra: Mapping[str, Any]) -> None:
        self._extra = extra
        self._runs: dict[str, list[dict[str, Any]]] = {}

    @staticmethod
    def _run_of(reply: Mapping[str, Any]) -> str:
        return str(CommunicationId.parse(reply["communication_id"]).run or reply.get("run"))

    def record(self, reply: dict[str, Any]) -> None:
        run = self._run_of(reply)
        if reply["status"] == "ok" and (run in self._runs or reply["aggregator"] == HANDSHAKE):
            self._runs.setdefault(run, []).append(reply)
            for stale in list(self._runs)[:-MAX_RUNS]:
                self._runs.pop(stale, None)

    def save_model(self, aggregated: Mapping[str, Any]) -> str | None:
        """Write the model of the run that `aggregated` ended, where the app's `_load` reads it."""
        replies = self._runs.get(self._run_of(aggregated), [])
        if not any(reply["aggregator"] == "calibration" for reply in replies):
            return None
        model = replay(plan_from_terms(replies[0]["plan"], replies[0]["exchanges"], self._extra), replies)
        return model.save(system_settings.model_dir).name


def register_tool_aggregators(engine_or_runner: Any, extra: Mapping[str, Any]) -> None:
    archive = Archive(extra)
    Coordinator(every_aggregator(extra), archive.record, archive.save_model).register(engine_or_runner)


def serve(extra: Mapping[str, Any] | None = None, test_settings: Mapping[str, Any] | None = None) -> None:
    """Run the tool, with the `extra` aggregators beside ours. This connects to the platform, unless TEST_MODE is set.

    Test mode trains on the test data. Where the SDK would exit 0 in silence, a run that failed prints its
    cause and exits 1.

    Args:
        extra: A team's aggregators or rule functions, under the names that the hyperparameter `aggregator` takes.
        test_settings: The hyperparameters of test mode, in place of app.yml's defaults.

    >>> serve({"largest": lambda updates, weights: updates.max(axis=0)}, {"aggregator": "largest"})  # doctest: +SKIP
    """
    endings: list[Any] = []
    engine = new_engine()
    try:
        register_tool_aggregators(engine, extra or {})
        engine.register_federated(ReadmissionTool(extra, test_settings))
    except (InputError, AggregationError) as error:
        sys.exit(f"The tool cannot start: {error}")
    if system_settings.test_mode:
        send = engine.ws_client.send

        def watch(message: Any) -> None:
            if isinstance(message, SendFederatedFinishRunDTO):
                endings.append(message.message)
            send(message)

        engine.ws_client.send = watch
    engine.start()
    engine.wait_until_stop()
    if system_settings.test_mode:
        engine.join(10)  # it is removing its copy of the test data
        if not endings or endings[0].status != "FINISHED":
            sys.exit(f"Training FAILED: {printable(endings[0].error, 4000) if endings else 'the run never ended'}")
        print(f"Training succeeded. The model is in {system_settings.model_dir}, and the outputs in {_TEST_OUTPUTS}.")
