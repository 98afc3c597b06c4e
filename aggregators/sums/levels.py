"""Which levels have too few patients to be summed, from the clinics' counts. The reply holds no count."""

import numpy as np
from pydantic import Field

from aggregators.payloads.fields import Count, Options
from aggregators.sums.base import SumAggregator, SumPayload, Sums, Total


class LevelOptions(Options):
    min_cell: Count = Field(0, description="a level with fewer patients is rare")


class RareLevelsAggregator(SumAggregator[SumPayload, None]):
    """For each feature: its rare levels, its ample ones, whether the rest is ample together, and the commonest.

    The coordinator can subtract its own rows from any total, so they hide nobody. Its clinic therefore sends its
    counts as `own`, and all others as `others`. Both have a line a feature, and a column a level.

    >>> others, own = np.array([[40, 3, 0, 0]]), np.array([[50, 30, 30, 2]])
    >>> payload = {"sums": {"others": others, "own": own}, "options": {"min_cell": 10}}
    >>> RareLevelsAggregator().aggregate([payload])["rare"].tolist()
    [[0, 1, 0, 1]]
    """

    name = "rare_levels"
    option_kinds = (LevelOptions,)
    trains = False

    def check(self, sums: Sums, state: None) -> None:
        if sums.keys() != {"others", "own"} or any(one.dtype.kind != "i" or one.min() < 0 for one in sums.values()):
            raise ValueError("sums: must be others and own, in whole numbers from 0")
        if sums["own"].ndim != 2 or sums["own"].shape != sums["others"].shape:
            raise ValueError("sums: must each have a line a feature, and a column a level")

    def finalize(self, total: Total, state: None) -> dict[str, object]:
        others, fewest = total["others"], total.settings[LevelOptions].min_cell
        counted = np.where(others > 0, others, total["own"])  # a level that only the coordinator has is its own affair
        rare, ample = (counted > 0) & (counted < fewest), others >= fewest
        rest_is_ample = np.where(ample, 0, others).sum(axis=1) >= fewest
        flags = {"rare": rare, "ample": ample, "rest_is_ample": rest_is_ample}
        return {name: flag.astype(np.int8) for name, flag in flags.items()} | {"commonest": others.argmax(axis=1)}
