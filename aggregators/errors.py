"""The errors of a round."""

from typing import Any


class AggregationError(ValueError):
    """A round could not be completed, or an aggregator was set up wrongly. No state has changed."""

    #: What happened to each payload, when the error ends a round.
    report: dict[str, Any] | None = None


class PayloadError(AggregationError):
    """One payload is unusable. The message names the field and the fix, and never echoes data."""


def printable(text: object, limit: int = 200) -> str:
    """Someone else's text, cut short and unable to steer a terminal or forge a log line."""
    whole = str(text)
    shown = "".join(c if c.isprintable() else " " for c in whole[:limit])
    return shown + "..." if len(whole) > limit else shown
