"""What a model's intercept follows from: how much was observed for each unit that it expects."""

from typing import Any

import numpy as np

from aggregators.errors import AggregationError
from aggregators.kernels.devices import Array
from aggregators.kernels.mean import shares
from aggregators.pipeline.round import Outcome, Round
from aggregators.pipeline.summing import Summands
from aggregators.sums.base import SumAggregator, SumPayload, Sums, Total

#: A model that is off by more than this factor, either way, cannot be mended by an intercept.
LARGEST_RATIO = 1e8
FAR_OFF = (
    "the model's scores are too far from 0 to find its intercept; if its coefficients keep growing, set l2 above 0, "
    "and otherwise give each number a centre near its values"
)


def mean_ratio(observed: Array, expected: Array) -> float:
    """Over the stretches of time in which anything is expected; 1 if there is none.

    >>> mean_ratio(np.array([2, 3, 0]), np.array([4, 2, 0]))
    1.0
    """
    return float(np.mean(observed[expected > 0] / expected[expected > 0])) if expected.any() else 1.0


class InterceptAggregator(SumAggregator[SumPayload, None]):
    """Finishes a model whose outcome is not yes or no. Its `sums` are `observed` and `expected`, by stretch of time."""

    name = "intercept"
    trains = False
    follows_training = True

    def check(self, sums: Sums, state: None) -> None:
        if sums.keys() != {"observed", "expected"} or sums["observed"].shape != sums["expected"].shape:
            raise ValueError("sums: must be observed and expected, of one shape")
        if (sums["expected"] < 0).any():
            raise ValueError("expected: must not be negative")

    def from_total(self, total: Summands) -> dict[str, Any]:
        """Its `combine` only chooses among the payloads, and so works on secure totals too."""
        return super().from_total(total)

    def combine(self, this: Round[SumPayload, None]) -> Outcome[None]:
        """A clinic that training set aside must not set the level."""
        weights = self.trust.weights if self.trust else None
        counts = np.array([weights is None or weights.get(name, 0) > 0 for name in this.ids], float)
        if not counts.any():
            raise AggregationError("no client that counted in training has sent its sums")
        why = "the sums of the clients that counted in training are added, so each counts by its rows"
        return Outcome(self.finalize(self.add_up(this, counts), None), why, shares(counts * this.sizes))

    def finalize(self, total: Total, state: None) -> dict[str, float]:
        if abs(ratio := mean_ratio(total["observed"], total["expected"])) > LARGEST_RATIO:
            raise AggregationError(FAR_OFF)
        return {"ratio": ratio}
