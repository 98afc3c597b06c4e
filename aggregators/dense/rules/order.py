"""Robust rules on the order of each coordinate's values."""

from typing import Annotated, Any

from pydantic import Field

from aggregators.dense.context import Context
from aggregators.dense.rules.robust import RobustRule
from aggregators.kernels import order
from aggregators.kernels.columns import Columns
from aggregators.kernels.devices import Array, DeviceArray
from aggregators.payloads.fields import Count, Real
from aggregators.pipeline.settings import Quorum


class Median(RobustRule):
    """The middle value of each coordinate.

    Args:
        mix: First average each update with its nearest, leaving out this many.

    >>> from aggregators import DenseAggregator
    >>> DenseAggregator(rule=Median()).aggregate([{"vector": [value]} for value in (1, 2, 100)])["vector"]
    [2.0]
    """

    name = "median"
    works_on_sums = "groups"
    stays_among_updates = True
    ignores_weights = True

    def combine_robustly(self, columns: Columns, weights: Array, context: Context) -> DeviceArray:
        context.explain(None, "none: each coordinate takes its middle value")
        return order.median(columns)


class TrimmedMean(RobustRule):
    """The mean of each coordinate without its extremes. It needs 2 trim + 1 clients.

    Args:
        trim: How many values are dropped at each end.
        trim_fraction: The share of the clients to drop at each end, in place of `trim`.
        mix: First average each update with its nearest, leaving out this many.

    >>> from aggregators import DenseAggregator
    >>> payloads = [{"vector": [value]} for value in (1, 2, 6, 100)]
    >>> DenseAggregator(rule=TrimmedMean(trim=1)).aggregate(payloads)["vector"]
    [4.0]
    """

    name = "trimmed_mean"
    stays_among_updates = True
    ignores_weights = True
    trim: Count = Field(1, description="values dropped at each end")
    trim_fraction: Annotated[Real, Field(ge=0, lt=0.5)] | None = Field(
        None, description="the share of clients dropped at each end, in place of `trim`"
    )

    def own_quorum(self) -> Quorum:
        return Quorum(2 * self.trim + 1 if self.trim_fraction is None else 1, "lower trim")

    def options_within(self, clients: int) -> dict[str, Any]:
        return {"trim": min(self.trim, (clients - 1) // 2)}

    def attackers_assumed(self, clients: int) -> int:
        if self.trim_fraction is None:
            return self.trim
        return min(int(self.trim_fraction * clients + 1e-9), (clients - 1) // 2)

    def combine_robustly(self, columns: Columns, weights: Array, context: Context) -> DeviceArray:
        trim = self.attackers_assumed(columns.clients)
        context.explain(None, f"none: each coordinate drops its {trim} lowest and {trim} highest values")
        if not trim:
            context.note("nothing was trimmed, so this is a plain mean; raise trim or trim_fraction")
        return order.trimmed_mean(columns, trim)
