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
from clients.run.spec import RunSpec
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

    def plan(self, spec: RunSpec, exchanges: int | None = None) -> Plan:
        """For a spec whose model and aggregator are names, from the hyperparameters or from a handshake."""
        named = {}
        for kind, own in (("model", {**self._models, **self.models}), ("aggregator", self.aggregators)):
            if (name := getattr(spec, kind) or "") in own:
                named[kind] = Named(name, own[name])
            elif ":" in name:
                raise InputError(
                    f"{kind}: a hyperparameter cannot name code; import {printable(name, 80)} in main.py, "
                    f"list it in OWN_{kind.upper()}S, and give the name that it has there"
                )
        return Plan.of(spec.changed(**named), self.task, exchanges=exchanges, evaluates=True, simulated=False)

    def load(self, file: Path) -> Model:
        # A model file holds its task, all but the functions of derived features.
        return Model.load(file, task=self.task if self.task.derivations else None, module=self._models)
