"""Rules: how the clients' models become one."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field, StrictBool

from aggregators.errors import AggregationError
from aggregators.kernels import geometry, order
from aggregators.kernels.columns import Columns
from aggregators.kernels.devices import CPU, Array, DeviceArray
from aggregators.kernels.mean import shares, weighted_sum
from aggregators.payloads.fields import Count, Options, Positive, PositiveCount, Real


@dataclass(frozen=True)
class Combined:
    values: DeviceArray
    weights: Array | None
    explanation: str
    signals: dict[str, Array] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


class Rule(Options):
    name: ClassVar[str]
    robust: ClassVar[bool] = True

    @property
    def uses_weights(self) -> bool:
        """Robust rules ignore `n_samples` unless told otherwise, because an attacker picks its own."""
        return False

    def quorum(self) -> tuple[int, str]:
        return 1, "fix the payloads"

    def relaxed(self, clients: int) -> "Rule":
        """The rule for fewer clients than its quorum: as strong as they allow."""
        return self

    def tolerated(self, clients: int) -> int:
        """How many attackers it withstands among so many clients."""
        return (clients - 1) // 2

    def combine(self, columns: Columns, weights: Array) -> Combined:
        raise NotImplementedError


class Mean(Rule):
    """sum_k p_k x_k."""

    name = "mean"
    robust = False

    @property
    def uses_weights(self) -> bool:
        return True

    def combine(self, columns: Columns, weights: Array) -> Combined:
        return Combined(weighted_sum(columns, weights), weights, "")


class Median(Rule):
    """The middle value of each coordinate."""

    name = "median"

    def combine(self, columns: Columns, weights: Array) -> Combined:
        return Combined(order.median(columns), None, "none: each coordinate takes its middle value")


class TrimmedMean(Rule):
    """The mean of each coordinate without its extremes."""

    name = "trimmed_mean"
    trim: Count = Field(1, description="values dropped at each end")
    trim_fraction: Annotated[Real, Field(ge=0, lt=0.5)] | None = Field(
        None, description="the share of clients dropped at each end, in place of `trim`"
    )

    def quorum(self) -> tuple[int, str]:
        return 2 * self.trim + 1 if self.trim_fraction is None else 1, "lower trim"

    def relaxed(self, clients: int) -> Rule:
        return self.model_copy(update={"trim": min(self.trim, (clients - 1) // 2)})

    def tolerated(self, clients: int) -> int:
        if self.trim_fraction is None:
            return self.trim
        return min(int(self.trim_fraction * clients + 1e-9), (clients - 1) // 2)

    def combine(self, columns: Columns, weights: Array) -> Combined:
        trim = self.tolerated(columns.clients)
        why = f"none: each coordinate drops its {trim} lowest and {trim} highest values"
        notes = [] if trim else ["nothing was trimmed, so this is a plain mean; raise trim or trim_fraction"]
        return Combined(order.trimmed_mean(columns, trim), None, why, notes=notes)


class _Weighable(Rule):
    weighted: StrictBool = Field(False, description="count clients by `n_samples`, not equally")

    @property
    def uses_weights(self) -> bool:
        return self.weighted


class MultiKrum(_Weighable):
    """The mean of the n - f clients that lie closest to their neighbours (Blanchard et al. 2017)."""

    name = "multi_krum"
    f: Count = Field(1, description="attackers to withstand")

    def quorum(self) -> tuple[int, str]:
        return 2 * self.f + 3, "lower f (Krum needs 2f + 3)"

    def relaxed(self, clients: int) -> Rule:
        return self.model_copy(update={"f": min(self.f, max((clients - 3) // 2, 0))})

    def tolerated(self, clients: int) -> int:
        return self.f

    def kept(self, clients: int) -> int:
        return clients - self.f

    def combine(self, columns: Columns, weights: Array) -> Combined:
        scores = geometry.krum_scores(geometry.gram_matrix(columns), self.f)
        chosen = np.sort(np.argsort(scores, kind="stable")[: self.kept(columns.clients)])
        final = np.zeros(columns.clients)
        final[chosen] = shares(weights[chosen])
        values = weighted_sum(columns.trusted().of_clients(chosen), final[chosen])
        why = f"only the {len(chosen)} closest to their neighbours (lowest Krum score) count"
        return Combined(values, final, why, {"krum_score": scores})


class Krum(MultiKrum):
    """The one client that lies closest to its neighbours."""

    name = "krum"

    def kept(self, clients: int) -> int:
        return 1


class GeometricMedian(_Weighable):
    """The point with the least summed distance to the clients (Pillutla et al. 2022)."""

    name = "geometric_median"
    tolerance: Positive = Field(1e-7, description="stop at a step this small, relative to the nearest client")
    max_iterations: Annotated[PositiveCount, Field(le=10_000)] = Field(1000, description="Weiszfeld steps")

    def combine(self, columns: Columns, weights: Array) -> Combined:
        gram = geometry.gram_matrix(columns)
        mixture, converged = geometry.weiszfeld(gram, weights, self.tolerance, self.max_iterations)
        notes = [] if converged else ["the geometric median has not converged; raise max_iterations"]
        why = "each weight is inverse to the client's distance from the result"
        return Combined(weighted_sum(columns.trusted(), mixture), mixture, why, notes=notes)


class ClippedMean(_Weighable):
    """The mean after each update is scaled to at most a given norm."""

    name = "clipped_mean"
    max_norm: Positive | None = Field(None, description="the bound; the median norm if unset")
    per_tensor: StrictBool = Field(False, description="clip tensor by tensor")

    def combine(self, columns: Columns, weights: Array) -> Combined:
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
        return Combined(values, weights * smallest, why, {"clip_factor": smallest})


RULES: dict[str, type[Rule]] = {
    rule.name: rule for rule in (Mean, Median, TrimmedMean, GeometricMedian, Krum, MultiKrum, ClippedMean)
}

RuleFunction = Callable[[Array, Array], Any]


def rule_from(function: RuleFunction) -> Rule:
    """A team's own `function(updates, weights) -> vector`, given a float64 matrix with one row a client."""

    class OwnRule(Rule):
        name = getattr(function, "__name__", "custom")

        @property
        def uses_weights(self) -> bool:
            return True

        def combine(self, columns: Columns, weights: Array) -> Combined:
            updates = np.empty((columns.clients, columns.width))
            for span, block in replace(columns, device=CPU).blocks("float64"):
                updates[:, span] = block
            values = np.array(function(updates, weights.copy()), dtype=columns.dtype)
            if values.shape != (columns.width,):
                raise AggregationError(
                    f"the rule {self.name} returned shape {values.shape}; return one value for each "
                    f"of the {columns.width} columns"
                )
            return Combined(columns.device.put(values), None, f"what becomes of that is up to the rule {self.name}")

    return OwnRule()
