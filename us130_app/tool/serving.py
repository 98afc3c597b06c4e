"""What a tool's main.py runs."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from aggregators.coordinator.coordinator import Coordinator
from aggregators.errors import AggregationError, printable
from aggregators.registry import every_aggregator
from clients.errors import InputError
from clients.run.plan import stage_aggregators
from clients.tasks.task import Task
from clients.tasks.task_file import as_task
from clients.us130.task import US130
from us130_app.runtime.sdk import system_settings
from us130_app.tool.app import ReadmissionTool
from us130_app.tool.archive import Archive
from us130_app.tool.team import Team
from us130_app.tool.workarounds import platform_engine, watch_endings

#: Fixed by the SDK.
_TEST_OUTPUTS = "/tmp/fedrun/<clinic>/output"


def register_tool_aggregators(
    engine_or_runner: Any, extra: Mapping[str, Any], *, task: Task = US130, models: Mapping[str, Any] | None = None
) -> None:
    archive, aggregators = Archive(Team(extra, models or {}, task)), stage_aggregators(task) | every_aggregator(extra)
    for aggregator in aggregators.values():
        aggregator.random_ids = True
    Coordinator(aggregators, archive.record, archive.save_model).register(engine_or_runner)


def serve(
    extra: Mapping[str, Any] | None = None,
    test_settings: Mapping[str, Any] | None = None,
    *,
    task: Task | str | Path | None = None,
    models: Mapping[str, Any] | None = None,
) -> None:
    """Run the tool, with the `extra` aggregators beside ours. This connects to the platform, unless TEST_MODE is set.

    Test mode trains on the test data. Where the SDK would exit 0 in silence, a run that failed prints its
    cause and exits 1.

    Args:
        extra: A team's aggregators or rule functions, under the names that the hyperparameter `aggregator` takes.
        test_settings: The hyperparameters of test mode, in place of app.yml's defaults.
        task: A `Task` or a task file; by default, US-130.
        models: A team's factories, learners or estimators, under the names that the hyperparameter `model` takes.

    >>> serve({"largest": lambda updates, weights: updates.max(axis=0)}, {"aggregator": "largest"})  # doctest: +SKIP
    """
    endings: list[Any] = []
    try:
        task = as_task(task)
        tool = ReadmissionTool(extra, test_settings, task=task, models=models)
        engine = platform_engine()
        register_tool_aggregators(engine, extra or {}, task=task, models=models)
        engine.register_federated(tool)
    except (InputError, AggregationError) as error:
        sys.exit(f"The tool cannot start: {error}")
    if system_settings.test_mode:
        watch_endings(engine, endings.append)
    engine.start()
    engine.wait_until_stop()
    if system_settings.test_mode:
        engine.join(10)  # it is removing its copy of the test data
        if not endings or endings[0].status != "FINISHED":
            sys.exit(f"Training FAILED: {printable(endings[0].error, 4000) if endings else 'the run never ended'}")
        print(f"Training succeeded. The model is in {system_settings.model_dir}, and the outputs in {_TEST_OUTPUTS}.")
