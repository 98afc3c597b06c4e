"""What a team has put into its tool's main.py: its task, its models and its aggregators."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from aggregators.errors import printable
from clients.errors import InputError
from clients.learners.choice import Named, own_name
from clients.model.model import Model
from clients.run.plan import Plan
from clients.tasks.task import Task
from clients.us130.task import US130


@dataclass(frozen=True)
class Team:
    aggregators: Mapping[str, Any] = field(default_factory=dict)
    models: Mapping[str, Any] = field(default_factory=dict)
    task: Task = US130

    def __post_init__(self) -> None:
        if not isinstance(self.models, Mapping):
            raise InputError('models: give a dict of them by name, such as {"Net": Net}')

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The SDK deep-copies the app. A team's objects may hold a lock, and are never changed, so they are shared."""
        return self

    @property
    def _models(self) -> dict[str, Any]:
        """By the names that the handshake and model files have for them."""
        return {own_name(name): model for name, model in self.models.items()}

    def plan(self, model: str, aggregator: str | None, options: Mapping[str, Any], **run: Any) -> Plan:
        """For the names in the hyperparameters or in a handshake. `run` holds further arguments of `Plan.build`."""
        for kind, name, own in (("model", model, self.models), ("aggregator", aggregator or "", self.aggregators)):
            if ":" in name and name not in own:
                raise InputError(
                    f"{kind}: a hyperparameter cannot name code; import {printable(name, 80)} in main.py, "
                    f"list it in OWN_{kind.upper()}S, and give the name that it has there"
                )
        known = {**self._models, **self.models}
        chosen = Named(model, known[model]) if model in known else model
        return Plan.build(chosen, aggregator, options, evaluates=True, extra=self.aggregators, task=self.task, **run)

    def load(self, file: Path) -> Model:
        # A model file holds its task, all but the functions of derived features.
        return Model.load(file, task=self.task if self.task.derivations else None, module=self._models)
