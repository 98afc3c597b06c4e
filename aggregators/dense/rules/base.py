"""What every rule is, and the plain mean."""

from typing import Any, ClassVar, Literal

import numpy as np

from aggregators.dense.context import Context
from aggregators.dense.parts import Part
from aggregators.errors import AggregationError, defined_at
from aggregators.kernels.columns import Columns
from aggregators.kernels.devices import Array, DeviceArray
from aggregators.kernels.mean import weighted_sum
from aggregators.payloads.replies import require_real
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
    #: Which secure sums are enough for it, if any: one total of all clients, or one for each of several groups.
    works_on_sums: ClassVar[Literal["total", "groups"] | None] = None
    #: Whether each value of its result lies between the clients' lowest and highest.
    stays_among_updates: ClassVar[bool] = False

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
        """The same from `columns`, which hands out the matrix a block at a time, on the round's device.

        If the result is a numpy array, the rest of the round runs on the CPU too, and the report says so.
        """
        result = self.combine(columns.matrix(), weights.copy(), context)
        require_real(result, f"the result of {self.described()}")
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
        return values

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
    works_on_sums = "total"
    stays_among_updates = True
    robust = False
    weights_show_trust = False

    def combine_in_blocks(self, columns: Columns, weights: Array, context: Context) -> DeviceArray:
        context.explain(weights, "")
        return weighted_sum(columns, weights)
