"""Exchanges whose payloads name their aggregator.

The SDK replies under the aggregator's name that the last client used, so a client that abstains must know that
name, or it hangs everyone. A team's app has no schedule to look it up in. So all its exchanges travel under one
fixed name, and those who take part say in their payloads which aggregator they mean.
"""

from collections.abc import Collection
from typing import Any

from aggregators.errors import AggregationError, printable
from aggregators.pipeline.voting import majority

ROUTE = "aggregator"


def require_known(name: str, known: Collection[str]) -> str:
    if name not in known:
        raise AggregationError(f"there is no aggregator '{printable(name, 60)}'; choose from {', '.join(known)}")
    return name


def routed(data: list[Any], known: Collection[str]) -> tuple[str | None, list[Any]]:
    """The aggregator that most payloads name, or None if all abstain; and the payloads as it should see them."""
    asked = [payload.get(ROUTE) if isinstance(payload, dict) else None for payload in data]
    names = [name for name in asked if isinstance(name, str)]
    if not names:
        return None, data
    name = majority(names, "the aggregator", lambda one, other: f"{printable(one, 60)} or {printable(other, 60)}")
    require_known(name, known)

    def as_sent_to_it(payload: Any, wanted: Any) -> Any:
        if wanted is None:
            return payload
        if wanted != name:
            return {"client_id": payload.get("client_id"), "abstain": f"it asked for {printable(wanted, 60)}"}
        return {field: value for field, value in payload.items() if field != ROUTE}

    return name, [as_sent_to_it(payload, wanted) for payload, wanted in zip(data, asked, strict=True)]
