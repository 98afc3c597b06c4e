"""The task in a model file, and the check that a task which is passed for it fits."""

from dataclasses import asdict
from typing import Annotated, Any

from pydantic import Field, StrictStr

from aggregators.payloads.envelope import Schema
from aggregators.payloads.fields import Real
from clients.errors import InputError
from clients.tasks.definitions import difference
from clients.tasks.made_up import PROBE_ROWS, Probe
from clients.tasks.task import Task
from clients.tasks.task_file import task_content, task_from

_Columns = dict[
    StrictStr, Annotated[list[StrictStr | Real | None], Field(min_length=PROBE_ROWS, max_length=PROBE_ROWS)]
]


class _Probe(Schema):
    inputs: _Columns
    outputs: _Columns


class SavedTask(Schema):
    fingerprint: StrictStr
    definition: dict[str, Any]
    #: The features that need a team's function.
    derived: list[StrictStr]
    probe: _Probe | None

    def build(self) -> Task:
        """Without the functions of its derived features."""
        try:
            return task_from(self.definition, tuple(self.derived))
        except InputError as error:
            raise ValueError(f"task: {error}") from None

    def incompatibility(self, given: Task | None) -> str | None:
        """Why the model cannot predict with this task, or with none, and what to pass."""
        if given is None and not self.derived:
            return None
        if given is None:
            return (
                f"needs the code that derives {', '.join(self.derived)}, which a model file never holds; pass the "
                "task that it was trained with, as Model.load(folder, task=TASK) or --task module:TASK"
            )
        cause = difference(given.definition, self.build().definition, "in this task", "in the model")
        if not cause and self.probe and (changed := Probe(self.probe.inputs, self.probe.outputs).mismatches(given)):
            cause = f"on made-up rows, derive gives another {', '.join(changed)} than it did in training"
        if not cause:
            return None
        fix = "pass the task that it was trained with" if self.derived else "leave the task out: the model has its own"
        return f"was trained with another task: {cause}; {fix}"


def saved_task(task: Task) -> dict[str, Any]:
    return {
        "fingerprint": task.fingerprint,
        "definition": task_content(task),
        "derived": sorted(task.derived),
        "probe": task.probe and asdict(task.probe),
    }
