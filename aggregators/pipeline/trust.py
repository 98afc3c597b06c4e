"""What a run's training has learned about its clients, for the stages that follow it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from aggregators.kernels.mean import shares
from aggregators.pipeline.round import Outcome, Round


@dataclass(frozen=True)
class Trust:
    """How far the last training round trusted each client."""

    #: By client id; a client that is not listed has none. None if training did not weigh the clients.
    weights: dict[str, float] | None
    #: Whether training withstood liars.
    robust: bool

    @classmethod
    def after(cls, this: Round[Any], outcome: Outcome) -> "Trust":
        usual = shares(this.sizes) if outcome.usual_weights is None else outcome.usual_weights
        weights = next(found for found in (outcome.trust, outcome.weights, usual) if found is not None)
        # Even a small weight could bend a fit with extreme scores, so under half the usual weight counts as none.
        weights = np.where(weights >= usual / 2, weights, 0)
        return cls(dict(zip(this.ids, weights.tolist(), strict=True)), outcome.robust)
