"""A tutorial-style class, which has only a method `aggregate`, adapted so that it looks like any other aggregator."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

from aggregators.errors import AggregationError
from aggregators.payloads.packing import unpacked_tensors
from aggregators.pipeline.aggregator import Aggregator
from aggregators.pipeline.contract import Contract
from aggregators.pipeline.round import RESERVED_FIELDS, Outcome, Round
from aggregators.pipeline.settings import RoundOptions, Settings


def copy_of(own: Any) -> Any:
    """A team's aggregator for a new run. One that holds a lock or a file cannot be copied, so the runs share it."""
    if isinstance(own, Aggregator):
        return own.for_a_new_run()
    try:
        return copy.deepcopy(own)
    except TypeError:
        return own


def _without_its_id(payload: Any) -> str:
    return repr(payload | {"client_id": None} if isinstance(payload, dict) else payload)


class Draft(Aggregator[Any, Any]):
    """It validates nothing. But it never sees a client that abstains, and its faults fail the round without a hang."""

    def __init__(self, own: Any) -> None:
        self.own = own
        #: A run of its own comes from our clients, which pack their arrays. A draft expects plain ones.
        self._unpacks = False
        super().__init__()

    def __repr__(self) -> str:
        return repr(self.own)

    def report_name(self) -> str:
        return type(self.own).__name__

    def reset(self) -> None:
        super().reset()
        if reset := getattr(self.own, "reset", None):
            reset()

    def for_a_new_run(self) -> Self:
        fresh = type(self)(copy_of(self.own))
        fresh._unpacks, fresh.random_ids = True, self.random_ids
        return fresh

    def settings_for(self, options: Mapping[str, Any]) -> Settings:
        return Settings((RoundOptions(),), dict(options))

    def check_options(self, options: Mapping[str, Any]) -> None:
        """Its options are its own business."""

    def contract(self, wishes: Mapping[str, Any]) -> Contract:
        return Contract(dict(wishes), families=tuple(getattr(self.own, "families", ("vector",))))

    def combine(self, this: Round[Any, Any]) -> Outcome[Any]:
        raise AggregationError("a tutorial-style aggregator has no method combine; call aggregate")

    def aggregate(self, data: list[Any], n_clients: int | None = None, meta: Any = None) -> dict[str, Any]:
        payloads = [payload for payload in data if not (isinstance(payload, dict) and payload.get("abstain"))]
        if not payloads:
            raise AggregationError("no usable payload: every client abstained")
        if self.random_ids:  # the same files must give the same model, so arrival must not order them either
            payloads.sort(key=_without_its_id)
        if self._unpacks:
            with suppress(AggregationError):  # what to make of a broken tensor is up to the draft
                payloads = [unpacked_tensors(payload) for payload in payloads]
        result = self.own.aggregate(payloads, len(payloads), meta)
        if not isinstance(result, dict):
            raise AggregationError(f"{self.report_name()} must return a dict, such as {{'vector': [...]}}")
        return {name: value for name, value in copy.deepcopy(result).items() if name not in RESERVED_FIELDS}
