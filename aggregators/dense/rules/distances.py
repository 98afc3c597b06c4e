"""Robust rules on the distances between the clients."""

from typing import Annotated

import numpy as np
from pydantic import Field

from aggregators.dense.context import Context
from aggregators.dense.rules.base import Rule
from aggregators.dense.rules.robust import WeighableRule
from aggregators.kernels import geometry
from aggregators.kernels.columns import Columns
from aggregators.kernels.devices import Array, DeviceArray
from aggregators.kernels.mean import shares, weighted_sum
from aggregators.payloads.fields import Count, Positive, PositiveCount
from aggregators.pipeline.settings import Quorum


class MultiKrum(WeighableRule):
    """The mean of the n - f clients that lie closest to their neighbours (Blanchard et al. 2017).

    Args:
        f: How many attackers to withstand. It needs 2f + 3 clients.
        weighted: Count the chosen clients by `n_samples`.

    >>> from aggregators import DenseAggregator
    >>> payloads = [{"vector": [value]} for value in (0, 1, 2, 5, 100)]
    >>> DenseAggregator(rule=MultiKrum(f=1)).aggregate(payloads)["vector"]
    [2.0]
    """

    name = "multi_krum"
    f: Count = Field(1, description="attackers to withstand")

    def quorum(self) -> Quorum:
        return Quorum(2 * self.f + 3, "lower f (Krum needs 2f + 3)")

    def relaxed(self, clients: int) -> Rule:
        return self.model_copy(update={"f": min(self.f, max((clients - 3) // 2, 0))})

    def tolerated(self, clients: int) -> int:
        return self.f

    def kept(self, clients: int) -> int:
        return clients - self.f

    def combine_in_blocks(self, columns: Columns, weights: Array, context: Context) -> DeviceArray:
        scores = geometry.krum_scores(geometry.gram_matrix(columns), self.f)
        chosen = np.sort(np.argsort(scores, kind="stable")[: self.kept(columns.clients)])
        final = np.zeros(columns.clients)
        final[chosen] = shares(weights[chosen])
        why = f"only the {len(chosen)} closest to their neighbours (lowest Krum score) count"
        context.explain(final, why, krum_score=scores)
        return weighted_sum(columns.trusted().of_clients(chosen), final[chosen])


class Krum(MultiKrum):
    """The one client that lies closest to its neighbours.

    Args:
        f: How many attackers to withstand. It needs 2f + 3 clients.

    >>> from aggregators import DenseAggregator
    >>> DenseAggregator(rule=Krum(f=1)).aggregate([{"vector": [value]} for value in (0, 1, 2, 5, 100)])["vector"]
    [1.0]
    """

    name = "krum"
    ignores_weights = True

    def kept(self, clients: int) -> int:
        return 1


class GeometricMedian(WeighableRule):
    """The point with the least summed distance to the clients (Pillutla et al. 2022).

    Args:
        tolerance: Stop at a step this small, relative to the distance of the nearest client.
        max_iterations: The most steps of Weiszfeld's method.
        weighted: Count the distances by `n_samples`.

    >>> from aggregators import DenseAggregator
    >>> corners = [{"vector": corner} for corner in ([0, 0], [2, 0], [0, 2], [100, 100])]
    >>> np.round(DenseAggregator(rule=GeometricMedian()).aggregate(corners)["vector"], 3).tolist()
    [1.0, 1.0]
    """

    name = "geometric_median"
    tolerance: Positive = Field(1e-7, description="stop at a step this small, relative to the nearest client")
    max_iterations: Annotated[PositiveCount, Field(le=10_000)] = Field(1000, description="Weiszfeld steps")

    def combine_in_blocks(self, columns: Columns, weights: Array, context: Context) -> DeviceArray:
        gram = geometry.gram_matrix(columns)
        mixture, converged = geometry.weiszfeld(gram, weights, self.tolerance, self.max_iterations)
        context.explain(mixture, "each weight is inverse to the client's distance from the result")
        if not converged:
            context.note("the geometric median has not converged; raise max_iterations")
        return weighted_sum(columns.trusted(), mixture)
