"""Signals: single numbers that clients send beside their models, for a rule or a weighting to use."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from aggregators.dense.families import DensePayload
from aggregators.errors import AggregationError, PayloadError, printable
from aggregators.payloads.fields import real
from aggregators.payloads.limits import Limits
from aggregators.pipeline.contract import SignalFunction

#: Names, or functions that are named for their signal, or a dict of names to functions.
Signals = str | Iterable[str | SignalFunction] | Mapping[str, SignalFunction | None]

#: The signals that have a meaning of their own, with their lowest and highest possible values.
_RANGES = {"loss": (0.0, math.inf), "oui": (0.0, 1.0)}
#: No signal or vector may have one of these names.
TAKEN = {*DensePayload.model_fields, "abstain", "aggregator"}


def declared_signals(signals: Signals, needed_by_parts: Iterable[str]) -> dict[str, SignalFunction | None]:
    """Each signal's name, with the team's function for it if there is one."""
    declared: dict[str, SignalFunction | None] = dict.fromkeys(needed_by_parts)
    if isinstance(signals, Mapping):
        declared |= signals
    else:
        for signal in [signals] if isinstance(signals, str) or callable(signals) else signals:
            declared |= {getattr(signal, "__name__", ""): signal} if callable(signal) else {signal: None}
    for name, function in declared.items():
        if not isinstance(name, str) or not name.isidentifier() or name in TAKEN or not callable(function or id):
            raise AggregationError(
                f"signals: {printable(name, 60)!r} cannot be one; give names that no payload field has, such as "
                "('loss',), or a dict of such names to functions (rows, model)"
            )
    return declared


def read_signals(raw: Mapping[Any, Any], names: Iterable[str], limits: Limits) -> dict[str, float]:
    signals = {}
    for name in names:
        low, high = _RANGES.get(name, (-math.inf, math.inf))
        low, high = max(low, -limits.max_magnitude), min(high, limits.max_magnitude)
        try:
            signals[name] = real(raw[name])
        except ValueError as error:
            raise PayloadError(str(error), name) from None
        if not low <= signals[name] <= high:
            raise PayloadError(f"must lie between {low:g} and {high:g}", name)
    return signals
