"""Kaplan-Meier curves from life tables, which can be added up over clinics."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from aggregators.kernels.devices import Array
from us130_app.evidence.suppression import SMALL


def curve(table: Array) -> list[float] | None:
    """The share without an event at the end of each stretch, for as long as enough rows are left then.

    `table` is a target's `life_table`. A row that was last seen within a stretch counts as at risk for half of it.
    None if the events are too few to show.

    >>> curve(np.array([[10, 7, 0, 0], [0, 10, 0, 0], [0, 0, 23, 0]]))
    [0.8, 0.64, 0.64]
    """
    events, lost, _ = table[:, :-1]
    at_risk = table.sum(axis=0)[::-1].cumsum()[::-1][:-1]
    shown = at_risk - events - lost >= SMALL
    if events[shown].sum() < SMALL:
        return None
    shares: list[float] = np.cumprod(1 - events[shown] / (at_risk - lost / 2)[shown]).round(3).tolist()
    return shares


def curves(time: str, times: Array, tables: Mapping[str, Mapping[str, Array]]) -> dict[str, Any]:
    """`tables` has the life tables of each panel's lines."""
    panels = {
        title: {name: curve(table) for name, table in lines.items() if table.any()} for title, lines in tables.items()
    }
    return {"time": time, "times": times.tolist(), "panels": panels}
