"""What an aggregator says so that it can work on secure sums, where the coordinator sees no single payload.

A clinic turns its payload into `Summands`. The coordinator adds everyone's, and turns the total back into one
payload, which then goes through the ordinary round and its validators.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from aggregators.errors import AggregationError
from aggregators.kernels.devices import Array
from aggregators.pipeline.promises import broken_by


@dataclass(frozen=True)
class Summing:
    """How an aggregator's payloads are added up."""

    #: Names the way in which payloads become summands. A clinic and the coordinator must use the same.
    method: str
    #: Whether it takes one total from each of several fixed groups of clinics, in place of a single total.
    grouped: bool = False
    #: What earlier versions called the method. Their clinics still send that name.
    formerly: str | None = None


@dataclass(frozen=True)
class Summands:
    """One clinic's part of a secure sum, or the total of several."""

    #: These are masked. A key is text, a whole number, None, or a tuple of those.
    arrays: dict[Any, Array]
    #: This is not masked, so it must hold nothing that comes from rows. It is JSON, and the same at every clinic.
    public: dict[str, Any] = field(default_factory=dict)
    #: The float arrays that were float32 or less, so that one word a number is enough.
    single: frozenset[Any] = frozenset()
    #: The arrays that the aggregator accumulates over the rounds. It cannot take a departed clinic's part out of
    #: that, so it forgets it all, and each remaining clinic sends its whole running sum once.
    running: frozenset[Any] = frozenset()
    #: Float arrays that count so many times over, which spares a large model a scaled copy. None of them is `running`.
    factors: dict[Any, int] = field(default_factory=dict)


class NotSummableError(AggregationError):
    """An aggregator needs the clinics' single payloads."""

    def __init__(self, name: str, reason: str, fix: str = "") -> None:
        fix = fix or (
            "use mean, a server optimizer, scaffold, a SumAggregator such as logistic_newton and boosting_histogram, "
            "or median with 9 clinics or more"
        )
        super().__init__(f"{name} cannot work on secure sums: {reason}; {fix}, or turn secure off")


def refuse_own_methods(aggregator: Any, methods: Collection[str]) -> None:
    """Whoever writes `from_total` knows that a payload may be a total. A later version of one of `methods` may not."""
    if method := broken_by(type(aggregator), "from_total", methods):
        raise NotSummableError(
            aggregator.report_name(),
            f"its own method {method} expects single payloads",
            "write a SumAggregator with only sums, check and finalize",
        )
