"""What a new tool gets of a team's own: its files, and the lines of main.py and app.yml that name them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from clients.privacy.policy import Policy
from clients.tasks.task import Task
from clients.us130.task import US130
from us130_app.tool.sources import Sources

#: The rule that a team without one gets, to start from.
EXAMPLE = "my_aggregator.py"
TASK_FILE = "task.toml"


@dataclass
class Wiring:
    task: Task = US130
    task_file: Path | None = None
    #: Python expressions for main.py: the task, and the models and aggregators by name.
    task_code: str = "None"
    models: dict[str, str] = field(default_factory=dict)
    aggregators: dict[str, str] = field(default_factory=dict)
    #: The modules that main.py imports for them.
    imports: list[str] = field(default_factory=list)
    sources: Sources = field(default_factory=Sources)
    #: Whether a model is a torch module that is made on import, and not by a factory.
    seeds_torch: bool = False
    #: By hyperparameter, the default for app.yml.
    defaults: dict[str, Any] = field(default_factory=dict)
    policy: Policy | None = None

    @property
    def has_example(self) -> bool:
        return not self.aggregators and Path(EXAMPLE) not in self.sources.files

    def include(self, module: str, attribute: str) -> str:
        """Ships a module that has just been imported. Returns main.py's expression for its attribute."""
        self.sources.add(module)
        self.imports = sorted({*self.imports, module})
        return f"{module}.{attribute}"

    @staticmethod
    def as_code(expressions: Mapping[str, str]) -> str:
        """A dict of them.

        >>> Wiring.as_code({"Net": "team.Net"})
        '{"Net": team.Net}'
        """
        return "{" + ", ".join(f"{json.dumps(name)}: {code}" for name, code in expressions.items()) + "}"
