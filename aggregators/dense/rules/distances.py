"""Robust rules on the distances between the clients."""

from typing import Annotated, Any

import numpy as np
from pydantic import Field

from aggregators.dense.context import Context
from aggregators.dense.rules.robust import RobustRule, WeighableRule
from aggregators.kernels import geometry, order
from aggregators.kernels.columns import Columns
from aggregators.kernels.devices import Array, DeviceArray
from aggregators.kernels.mean import shares, weighted_sum
from aggregators.payloads.fields import Count, Positive, PositiveCount
from aggregators.pipeline.settings import Quorum


class ByKrumScore(WeighableRule):
    """The mean of the clients that lie closest to their neighbours (Blanchard et al. 2017)."""

    f: Count = Field(1, description="attackers to withstand")

    def own_quorum(self) -> Quorum:
        return Quorum(2 * self.f + 3, "lower f (Krum needs 2f + 3)")

    def options_within(self, clients: int) -> dict[str, Any]:
        return {"f": min(self.f, max((clients - 3) // 2, 0))}

    def attackers_assumed(self, clients: int) -> int:
        return self.f

    def kept(self, clients: int) -> int:
        return 1

    def combine_robustly(self, columns: Columns, weights: Array, context: Context) -> DeviceArray:
        scores = geometry.krum_scores(geometry.gram_matrix(columns), self.f)
        chosen = np.sort(np.argsort(scores, kind="stable")[: self.kept(columns.clients)])
        final = np.zeros(columns.clients)
        final[chosen] = shares(weights[chosen])
        why = f"only the {len(chosen)} closest to their neighbours (lowest Krum score) count"
        context.explain(final, why, krum_score=scores)
        return weighted_sum(columns.trusted().of_clients(chosen), final[chosen])


class Krum(ByKrumScore):
    """The one client that lies closest to its neighbours.

    Args:
        f: How many attackers to withstand. It needs 2f + 3 clients.
        mix: First average each update with its nearest, leaving out this many.

    >>> from aggregators import DenseAggregator
    >>> DenseAggregator(rule=Krum(f=1)).aggregate([{"vector": [value]} for value in (0, 1, 2, 5, 100)])["vector"]
    [1.0]
    """

    name = "krum"
    stays_among_updates = True
    ignores_weights = True


class MultiKrum(ByKrumScore):
    """The mean of the n - f clients that lie closest to their neighbours.

    Args:
        f: How many attackers to withstand. It needs 2f + 3 clients.
        keep: How many clients to average, in place of n - f. It needs keep + f clients.
        weighted: Count the chosen clients by `n_samples`.
        mix: First average each update with its nearest, leaving out this many.

    >>> from aggregators import DenseAggregator
    >>> payloads = [{"vector": [value]} for value in (0, 1, 2, 5, 100)]
    >>> DenseAggregator(rule=MultiKrum(f=1)).aggregate(payloads)["vector"]
    [2.0]
    """

    name = "multi_krum"
    stays_among_updates = True
    keep: PositiveCount | None = Field(None, description="clients to average; all but `f` if unset")

    def own_quorum(self) -> Quorum:
        if self.keep is not None and self.keep > self.f + 3:
            return Quorum(self.keep + self.f, "lower keep or f (Multi-Krum needs keep + f)")
        return super().own_quorum()

    def options_within(self, clients: int) -> dict[str, Any]:
        options = super().options_within(clients)
        return options | {"keep": self.keep and min(self.keep, clients - options["f"])}

    def kept(self, clients: int) -> int:
        return self.keep or clients - self.f


class Bulyan(RobustRule):
    """Krum picks n - 2f clients in turn. Each coordinate averages the n - 4f of them nearest their median.

    From El Mhamdi et al. 2018: an attacker may be close to the others overall, and still far off in one coordinate.

    Args:
        f: How many attackers to withstand. It needs 4f + 3 clients.
        mix: First average each update with its nearest, leaving out this many.
    """

    name = "bulyan"
    ignores_weights = True
    f: Count = Field(1, description="attackers to withstand")

    def own_quorum(self) -> Quorum:
        return Quorum(4 * self.f + 3, "lower f (Bulyan needs 4f + 3)")

    def options_within(self, clients: int) -> dict[str, Any]:
        return {"f": min(self.f, max((clients - 3) // 4, 0))}

    def attackers_assumed(self, clients: int) -> int:
        return self.f

    def combine_robustly(self, columns: Columns, weights: Array, context: Context) -> DeviceArray:
        count, keep = columns.clients - 2 * self.f, columns.clients - 4 * self.f
        picked = np.sort(geometry.repeated_krum(geometry.gram_matrix(columns), self.f, count))
        why = f"none: Krum picks {count} clients, and each coordinate averages the {keep} values nearest their median"
        context.explain(None, why, picked=np.isin(np.arange(columns.clients), picked).astype(int))
        return order.mean_around_median(columns.trusted().of_clients(picked), keep)


class GeometricMedian(WeighableRule):
    """The point with the least summed distance to the clients (Pillutla et al. 2022).

    Args:
        tolerance: Stop at a step this small, relative to the distance of the nearest client.
        max_iterations: The most steps of Weiszfeld's method.
        weighted: Count the distances by `n_samples`.
        mix: First average each update with its nearest, leaving out this many.

    >>> from aggregators import DenseAggregator
    >>> corners = [{"vector": corner} for corner in ([0, 0], [2, 0], [0, 2], [100, 100])]
    >>> np.round(DenseAggregator(rule=GeometricMedian()).aggregate(corners)["vector"], 3).tolist()
    [1.0, 1.0]
    """

    name = "geometric_median"
    tolerance: Positive = Field(1e-7, description="stop at a step this small, relative to the nearest client")
    max_iterations: Annotated[PositiveCount, Field(le=10_000)] = Field(1000, description="Weiszfeld steps")

    def combine_robustly(self, columns: Columns, weights: Array, context: Context) -> DeviceArray:
        gram = geometry.gram_matrix(columns)
        mixture, converged = geometry.weiszfeld(gram, weights, self.tolerance, self.max_iterations)
        context.explain(mixture, "each weight is inverse to the client's distance from the result")
        if not converged:
            context.note("the geometric median has not converged; raise max_iterations")
        return weighted_sum(columns.trusted(), mixture)
