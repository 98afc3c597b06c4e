"""What a finished round tells the rest of the run. The report says the same to people; no code reads that."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from aggregators.kernels.mean import shares
from aggregators.pipeline.round import Outcome, Round


@dataclass(frozen=True)
class Trust:
    """How far a training round trusted each client."""

    #: By client id; a client that is not listed has none. None if training did not weigh the clients.
    weights: dict[str, float] | None
    #: Whether training withstood liars.
    robust: bool

    @classmethod
    def after(cls, this: Round[Any], outcome: Outcome) -> "Trust":
        by_size = shares(this.sizes)
        weights = shares(next(found for found in (outcome.trust, outcome.weights, by_size) if found is not None))
        # A method may count clients by size or equally, and neither is a sign of distrust.
        usual = np.minimum(by_size, 1 / len(by_size)) if outcome.usual_weights is None else outcome.usual_weights
        # Even a small weight could bend a fit with extreme scores, so under half the usual weight counts as none.
        weights = np.where(weights >= usual / 2, weights, 0)
        return cls(dict(zip(this.ids, weights.tolist(), strict=True)), outcome.robust)


@dataclass(frozen=True)
class Receipt:
    """Whose payloads counted in a round, and under which options."""

    #: By the id of each accepted payload: its weight, or None under a rule without weights.
    weights: dict[str, float | None]
    options: dict[str, Any]
    trust: Trust
    control: dict[str, Any] = field(default_factory=dict)
    #: By the id of each other payload, why it was set aside.
    refusals: dict[str, str] = field(default_factory=dict)

    @classmethod
    def after(cls, this: Round[Any], outcome: Outcome, refusals: dict[str, str]) -> "Receipt":
        weights = [None] * len(this.ids) if outcome.weights is None else outcome.weights.tolist()
        by_id = dict(zip(this.ids, weights, strict=True))
        return cls(by_id, this.settings.values, Trust.after(this, outcome), outcome.control, refusals)

    def for_broadcast(self) -> dict[str, Any]:
        """Exact weights would let a clinic work out every other's row count from its own, so they are rounded."""
        weights = {name: weight and round(weight, 2) for name, weight in self.weights.items()}
        return {"weights": weights, "options": dict(self.options)} | self.control
