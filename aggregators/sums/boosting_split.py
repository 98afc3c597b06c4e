"""One split of a boosted tree, from the clients' sums for each candidate."""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, StrictBool

from aggregators.kernels.boosting import split_gain
from aggregators.kernels.devices import Array
from aggregators.payloads.envelope import Bounded, Layout, Payload, Schema, named
from aggregators.payloads.fields import NonNegative, Options
from aggregators.pipeline.round import Outcome, Round
from aggregators.pipeline.settings import Settings
from aggregators.pipeline.summing import Summands
from aggregators.sums.base import SumAggregator, Sums, Total


class Candidate(Schema):
    g_left: Bounded
    h_left: Annotated[Bounded, Field(ge=0)]
    g_right: Bounded
    h_right: Annotated[Bounded, Field(ge=0)]


class SplitPayload(Payload):
    candidates: Annotated[dict[str, Candidate], named("statistics")]


class SplitOptions(Options):
    penalty: NonNegative = Field(1.0, alias="lambda", description="the L2 penalty on leaf values")
    gamma: NonNegative = Field(0.0, description="the cost of a split")
    min_child_weight: NonNegative = Field(0.0, description="the least summed Hessian on either side")
    check_totals: StrictBool = Field(False, description="left plus right must be the same for all candidates")
    align: Literal["union", "strict"] = Field("union", description="whether clients may offer different candidates")


def _by_feature_and_bin(name: str) -> tuple[str, float, str]:
    feature, _, bin_name = name.rpartition(":")
    return feature, int(bin_name) if bin_name.isdecimal() and len(bin_name) < 16 else np.inf, name


class BoostingSplitAggregator(SumAggregator[SplitPayload, None]):
    """The candidate with the highest gain. Of equal gains, the first by feature name and bin wins.

    Args:
        lambda_: The option `lambda`, the L2 penalty on leaf values. Its own name is a keyword in Python.
        **options: `gamma`, `min_child_weight`, `check_totals` and `align`, and those of every `Aggregator`.

    >>> candidates = {"age:3": {"g_left": -2, "h_left": 3, "g_right": 2, "h_right": 3}}
    >>> reply = BoostingSplitAggregator(lambda_=1).aggregate([{"candidates": candidates}])
    >>> reply["best_split"], reply["gain"]
    ('age:3', 1.0)
    """

    name = summed_as = "boosting_split"
    schema = SplitPayload
    option_kinds = (SplitOptions,)

    def __init__(self, lambda_: float | None = None, **options: Any) -> None:
        options.setdefault("lambda", lambda_)
        super().__init__(**options)

    def layout(self, payload: SplitPayload, settings: Settings) -> Layout:
        strict = settings[SplitOptions].align == "strict"
        return {f"candidates[{name!r}]": "present" for name in payload.candidates if strict}

    def sums(self, payload: SplitPayload, state: None) -> dict[str, Array]:
        return {name: np.array(list(vars(candidate).values())) for name, candidate in payload.candidates.items()}

    def check(self, sums: Sums, state: None) -> None:
        if sums.settings[SplitOptions].check_totals:
            table = np.array(list(sums.values()))
            if np.ptp(table[:, :2] + table[:, 2:], axis=0).max() > 1e-6 * max(np.abs(table).max(), 1):
                raise ValueError("candidates: left plus right differs between them; compute all on the same rows")

    def from_total(self, total: Summands) -> dict[str, Any]:
        fields = Candidate.model_fields
        return {"candidates": {name: dict(zip(fields, sums, strict=True)) for name, sums in total.arrays.items()}}

    def combine(self, this: Round[SplitPayload, None]) -> Outcome[None]:
        offered = len({name for payload in this.payloads for name in payload.candidates})
        for entry in this.entries:
            if lacking := offered - len(entry.payload.candidates):
                entry.note(f"lacks {lacking} candidates, counted as 0")
        return super().combine(this)

    def finalize(self, total: Total, state: None) -> Outcome[None]:
        options, names = total.settings[SplitOptions], sorted(total, key=_by_feature_and_bin)
        totals = np.array([total[name] for name in names])
        g_left, h_left, g_right, h_right = totals.T
        gains = split_gain(g_left, h_left, g_right, h_right, options.penalty) - options.gamma
        allowed = np.isfinite(gains) & (np.minimum(h_left, h_right) >= options.min_child_weight)
        why = "none: the clients' statistics are summed"
        if not allowed.any():
            note = "no candidate leaves min_child_weight on both sides; make this node a leaf"
            return Outcome({"best_split": None, "gain": None, "stats": None}, why, notes=[note])
        best = int(np.where(allowed, gains, -np.inf).argmax())
        stats = dict(zip(Candidate.model_fields, totals[best], strict=True))
        notes = [] if gains[best] > 0 else ["even the best split gains nothing; make this node a leaf"]
        return Outcome({"best_split": names[best], "gain": gains[best], "stats": stats}, why, notes=notes)
