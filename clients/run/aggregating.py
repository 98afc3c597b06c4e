"""Whatever a team gives as its aggregator, adapted once. Past this door, nothing asks what it was given as."""

from typing import Any, NamedTuple

import aggregators
from aggregators.errors import AggregationError
from aggregators.pipeline.aggregator import Aggregator
from aggregators.pipeline.definition import COORDINATORS_OPTIONS
from aggregators.registry import as_aggregator
from clients.learners.base import Learner
from clients.learners.choice import Choice, Named
from clients.methods.base import Method
from clients.methods.catalogue import ClientHalf

#: The stages around training have these aggregators, so a team's cannot go by their names.
_TAKEN_NAMES = (
    "handshake",
    "row count",
    "rare_levels",
    "code_rates",
    "calibration",
    "metrics",
    "intercept",
    "figures",
)


class Aggregating(NamedTuple):
    #: For reports, and for the SDK.
    name: str
    method: Method
    aggregator: Aggregator[Any, Any]
    #: The user's options that the payloads must ask for.
    wishes: dict[str, Any]

    @classmethod
    def of(cls, given: Any, model: Choice, options: dict[str, Any], simulated: bool) -> "Aggregating":
        """`given` is a name, an aggregator, a rule or a `Method`, perhaps `Named`; or None for the model's own."""
        name, given = (given.name, given.own) if isinstance(given, Named) else (None, given)
        method = _as_method(model.default_aggregator if given in (None, "") else given)
        if isinstance(method.aggregator, str):
            # No payload may set these, but in a simulation the user is the coordinator.
            pinned = {key: value for key, value in options.items() if simulated and key in COORDINATORS_OPTIONS}
            wishes = {key: value for key, value in options.items() if key not in pinned}
            aggregator = aggregators.create(method.aggregator, **pinned)
            return cls(name or method.report_name(method.aggregator), method, aggregator, wishes)
        try:
            aggregator = as_aggregator(method)
        except AggregationError as error:
            raise AggregationError(f"aggregator: {error}") from None
        name = name or method.report_name(aggregator.report_name())
        return cls(f"own {name}" if simulated and name in _TAKEN_NAMES else name, method, aggregator, options)


def _as_method(given: Any) -> Method:
    return given if isinstance(given, Method) else Method(given)


def fits(learner: type[Learner], given: Any) -> bool:
    """Whether the learner can be trained with a name, an aggregator, a rule or a `Method`."""
    method = _as_method(given)
    return not ClientHalf(method, learner, as_aggregator(method).contract({})).incompatibility()


def fitting_aggregators(learner: type[Learner]) -> list[str]:
    return [name for name in aggregators.names() if fits(learner, name)]
