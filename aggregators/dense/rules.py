"""Rules: how the clients' updates become one."""

from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field, StrictBool

from aggregators.dense.context import Context
from aggregators.dense.parts import Part
from aggregators.errors import AggregationError, defined_at
from aggregators.kernels import geometry, order
from aggregators.kernels.columns import Columns
from aggregators.kernels.devices import Array, DeviceArray
from aggregators.kernels.mean import shares, weighted_sum
from aggregators.payloads.fields import Count, Positive, PositiveCount, Real
from aggregators.pipeline.settings import Quorum


class Rule(Part):
    """How the clients' updates become one. A subclass writes `combine`, and its fields are its options.

    A rule that must not hold all updates in memory at once writes `combine_in_blocks` instead, as ours do.

    >>> from aggregators import DenseAggregator
    >>> class Quantile(Rule):
    ...     level: float = 0.5
    ...     def combine(self, updates, weights, context):
    ...         return np.quantile(updates, self.level, axis=0)
    >>> payloads = [{"n_samples": 1, "vector": [value]} for value in (0, 4, 8)]
    >>> DenseAggregator(rule=Quantile(level=0.25)).aggregate(payloads)["vector"]
    [2.0]
    """

    #: Whether it withstands liars. If so, counters take their median, and calibration screens the clinics too.
    robust: ClassVar[bool] = True
    #: The signals that every payload must carry for it.
    signals: ClassVar[tuple[str, ...]] = ()
    #: Whether calibration follows the weights that it explains.
    weights_show_trust: ClassVar[bool] = True
    #: Whether its result is the same under any weights. If so, it is refused beside a weighting.
    ignores_weights: ClassVar[bool] = False

    @property
    def uses_weights(self) -> bool:
        """Whether it is given the clients' size shares. If not, it gets equal weights, and needs no `n_samples`."""
        return True

    def quorum(self) -> Quorum:
        """How many clients it needs."""
        return Quorum()

    def relaxed(self, clients: int) -> "Rule":
        """The rule for fewer clients than its quorum: as strong as they allow."""
        return self

    def tolerated(self, clients: int) -> int:
        """How many attackers it withstands among so many clients, if it is robust."""
        return (clients - 1) // 2

    def combine(self, updates: Array, weights: Array, context: Context) -> Any:
        """One value for each column of `updates`, a float64 matrix with one row a client. `weights` add up to 1."""
        raise AggregationError(f"the rule {self.name} has no method combine(self, updates, weights, context); add it")

    def combine_in_blocks(self, columns: Columns, weights: Array, context: Context) -> DeviceArray:
        """The same on the round's device, from `columns`, which hands out the matrix a block at a time."""
        result = self.combine(columns.matrix(), weights.copy(), context)
        try:
            values = None if result is None else np.array(result, dtype=columns.dtype)
        except (TypeError, ValueError, RuntimeError):
            values = None
        if values is None or values.shape != (columns.width,):
            found = f"a {type(result).__name__}" if values is None else f"shape {values.shape}"
            raise AggregationError(
                f"{self.described()} returned {found}; return one number for each of the {columns.width} columns"
            )
        if not np.isfinite(values).all():
            raise AggregationError(f"the result of {self.described()} is not finite; look for a division by 0")
        return columns.device.put(values)

    def described(self) -> str:
        """The rule and where it is written, for an error."""
        return f"the rule {self.name}{defined_at(type(self).combine)}"


class Mean(Rule):
    """The weighted mean, sum_k p_k x_k.

    >>> from aggregators import DenseAggregator
    >>> payloads = [{"n_samples": 100, "vector": [0]}, {"n_samples": 300, "vector": [4]}]
    >>> DenseAggregator(rule=Mean()).aggregate(payloads)["vector"]
    [3.0]
    """

    name = "mean"
    robust = False
    weights_show_trust = False

    def combine_in_blocks(self, columns: Columns, weights: Array, context: Context) -> DeviceArray:
        context.explain(weights, "")
        return weighted_sum(columns, weights)


class RobustRule(Rule):
    """Our rules that withstand liars."""

    # They prefer the central clients, and an honest clinic may well be far from the centre.
    weights_show_trust = False

    @property
    def uses_weights(self) -> bool:
        """An attacker picks its own `n_samples`, so sizes are ignored unless the user asks for them."""
        return False


class Median(RobustRule):
    """The middle value of each coordinate.

    >>> from aggregators import DenseAggregator
    >>> DenseAggregator(rule=Median()).aggregate([{"vector": [value]} for value in (1, 2, 100)])["vector"]
    [2.0]
    """

    name = "median"
    ignores_weights = True

    def combine_in_blocks(self, columns: Columns, weights: Array, context: Context) -> DeviceArray:
        context.explain(None, "none: each coordinate takes its middle value")
        return order.median(columns)


class TrimmedMean(RobustRule):
    """The mean of each coordinate without its extremes. It needs 2 trim + 1 clients.

    Args:
        trim: How many values are dropped at each end.
        trim_fraction: The share of the clients to drop at each end, in place of `trim`.

    >>> from aggregators import DenseAggregator
    >>> payloads = [{"vector": [value]} for value in (1, 2, 6, 100)]
    >>> DenseAggregator(rule=TrimmedMean(trim=1)).aggregate(payloads)["vector"]
    [4.0]
    """

    name = "trimmed_mean"
    ignores_weights = True
    trim: Count = Field(1, description="values dropped at each end")
    trim_fraction: Annotated[Real, Field(ge=0, lt=0.5)] | None = Field(
        None, description="the share of clients dropped at each end, in place of `trim`"
    )

    def quorum(self) -> Quorum:
        return Quorum(2 * self.trim + 1 if self.trim_fraction is None else 1, "lower trim")

    def relaxed(self, clients: int) -> Rule:
        return self.model_copy(update={"trim": min(self.trim, (clients - 1) // 2)})

    def tolerated(self, clients: int) -> int:
        if self.trim_fraction is None:
            return self.trim
        return min(int(self.trim_fraction * clients + 1e-9), (clients - 1) // 2)

    def combine_in_blocks(self, columns: Columns, weights: Array, context: Context) -> DeviceArray:
        trim = self.tolerated(columns.clients)
        context.explain(None, f"none: each coordinate drops its {trim} lowest and {trim} highest values")
        if not trim:
            context.note("nothing was trimmed, so this is a plain mean; raise trim or trim_fraction")
        return order.trimmed_mean(columns, trim)


class WeighableRule(RobustRule):
    """A robust rule that can count clients by their sizes."""

    weighted: StrictBool = Field(False, description="count clients by `n_samples`, not equally")

    @property
    def uses_weights(self) -> bool:
        return self.weighted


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


class ClippedMean(WeighableRule):
    """The mean after each update is scaled to at most a given norm.

    Args:
        max_norm: The bound; the median norm if None.
        per_tensor: Clip each tensor by itself.
        weighted: Count the clients by `n_samples`.

    >>> from aggregators import DenseAggregator
    >>> DenseAggregator(rule=ClippedMean(max_norm=3)).aggregate([{"delta": [1]}, {"delta": [100]}])["delta"]
    [2.0]
    """

    name = "clipped_mean"
    max_norm: Positive | None = Field(None, description="the bound; the median norm if unset")
    per_tensor: StrictBool = Field(False, description="clip tensor by tensor")

    def combine_in_blocks(self, columns: Columns, weights: Array, context: Context) -> DeviceArray:
        values = columns.output()
        pieces = [(slice(None), columns)]
        if self.per_tensor:
            pieces = [(span, columns.of_tensor(index)) for index, span in enumerate(columns.spans)]
        smallest = np.ones(columns.clients)
        for span, piece in pieces:
            factors = geometry.clipping_factors(np.sqrt(geometry.squared_norms(piece)), self.max_norm)
            weighted_sum(piece.trusted(), weights * factors, values[span])
            smallest = np.minimum(smallest, factors)
        why = "each share is scaled by the client's clip factor (per tensor: its smallest), so the sum may be under 1"
        context.explain(weights * smallest, why, clip_factor=smallest)
        return values


#: The rules that the option `rule` can name.
RULES: dict[str, type[Rule]] = {
    rule.name: rule for rule in (Mean, Median, TrimmedMean, GeometricMedian, Krum, MultiKrum, ClippedMean)
}
