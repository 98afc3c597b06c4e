"""What a step of the pipeline is given, and what it hands back."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Generic

import numpy as np

from aggregators.errors import printable
from aggregators.kernels.devices import Array
from aggregators.payloads.fields import whole
from aggregators.pipeline.settings import Settings
from aggregators.pipeline.voting import Entry, P


@dataclass(frozen=True)
class Round(Generic[P]):
    """The payloads that agree, in an order that does not depend on their arrival."""

    number: int
    entries: list[Entry[P]]
    settings: Settings
    #: What the previous round committed; None at the start of a run. Never change it.
    state: Any
    #: False while tensors' values are still unchecked.
    screened: bool
    #: Valid payloads that lost a vote. They must not affect the result.
    outvoted: list[P]

    @property
    def payloads(self) -> list[P]:
        return [entry.payload for entry in self.entries]

    @property
    def ids(self) -> list[str]:
        return [str(entry.client_id) for entry in self.entries]

    @property
    def sizes(self) -> Array:
        return np.array([entry.payload.n_samples or 1 for entry in self.entries], dtype=np.float64)


@dataclass
class Outcome:
    """The result of a round, before it is checked and committed."""

    fields: dict[str, Any]
    #: Why the weights are as they are.
    explanation: str
    weights: Array | None = None
    #: None for an aggregator that remembers nothing.
    state: Any = None
    #: For each signal behind the weights, one value a client.
    signals: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    #: Further entries of the report.
    details: dict[str, Any] = field(default_factory=dict)
    #: How far the round trusted each client, where that differs from `weights`: under a robust rule,
    #: a client that was not selected is not thereby suspect.
    trust: Array | None = None
    #: The weights that the clients would have had if all were trusted alike.
    usual_weights: Array | None = None
    #: Whether the round withstood liars, so that later stages of the run must too.
    robust: bool = False


@dataclass(frozen=True)
class Context:
    """What `meta` says, in the SDK's shape or the tutorial's older one."""

    communication_id: str | None
    aggregator: str | None
    round: int | None
    epoch: int | None

    @classmethod
    def of(cls, meta: Any) -> "Context":
        def read(name: str) -> Any:
            return meta.get(name) if isinstance(meta, Mapping) else getattr(meta, name, None)

        def text(name: str) -> str | None:
            value = read(name)
            return printable(value, 255) if isinstance(value, str) else None

        def count(name: str) -> int | None:
            try:
                return whole(read(name))
            except ValueError:
                return None

        communication_id = text("communication_id")
        suffix = re.search(r"round-([0-9]{1,15})$", communication_id or "")
        number = max(count("round") or 0, 0) or (int(suffix[1]) if suffix else 0)
        return cls(communication_id, text("to_aggregator") or text("aggregator"), number or None, count("epoch"))

    def envelope(self, status: str, name: str, number: int | None) -> dict[str, Any]:
        fields = {
            "status": status,
            "round": number,
            "communication_id": self.communication_id,
            "aggregator": self.aggregator or name,
        }
        return fields if self.epoch is None else fields | {"epoch": self.epoch}
