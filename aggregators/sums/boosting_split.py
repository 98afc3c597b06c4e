"""One split of a boosted tree, from the clients' sums for each candidate."""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, StrictBool

from aggregators.errors import PayloadError
from aggregators.kernels.boosting import split_gain
from aggregators.kernels.devices import Array
from aggregators.payloads.envelope import Bounded, Layout, Payload, Schema, named
from aggregators.payloads.fields import NonNegative, Options
from aggregators.pipeline.aggregator import Aggregator
from aggregators.pipeline.round import Outcome, Round
from aggregators.pipeline.settings import Settings


class Candidate(Schema):
    g_left: Bounded
    h_left: Annotated[Bounded, Field(ge=0)]
    g_right: Bounded
    h_right: Annotated[Bounded, Field(ge=0)]


class SplitPayload(Payload):
    candidates: Annotated[dict[str, Candidate], named("statistics")]

    def table(self) -> Array:
        return np.array([list(vars(candidate).values()) for candidate in self.candidates.values()])


class SplitOptions(Options):
    penalty: NonNegative = Field(1.0, alias="lambda", description="the L2 penalty on leaf values")
    gamma: NonNegative = Field(0.0, description="the cost of a split")
    min_child_weight: NonNegative = Field(0.0, description="the least summed Hessian on either side")
    check_totals: StrictBool = Field(False, description="left plus right must be the same for all candidates")
    align: Literal["union", "strict"] = Field("union", description="whether clients may offer different candidates")


def _by_feature_and_bin(name: str) -> tuple[str, float, str]:
    feature, _, bin_name = name.rpartition(":")
    return feature, int(bin_name) if bin_name.isdecimal() and len(bin_name) < 16 else np.inf, name


class BoostingSplitAggregator(Aggregator[SplitPayload]):
    """The candidate with the highest gain. Of equal gains, the first by feature name and bin wins."""

    name = "boosting_split"
    schema = SplitPayload
    option_kinds = (SplitOptions,)

    def __init__(self, lambda_: float | None = None, **options: Any) -> None:
        """`lambda_` spells the option `lambda`, which is a keyword in Python."""
        options.setdefault("lambda", lambda_)
        super().__init__(**options)

    def layout(self, payload: SplitPayload, settings: Settings) -> Layout:
        strict = settings[SplitOptions].align == "strict"
        return {f"candidates[{name!r}]": "present" for name in payload.candidates if strict}

    def admit(self, payload: SplitPayload, settings: Settings, state: Any) -> None:
        if settings[SplitOptions].check_totals:
            table = payload.table()
            if np.ptp(table[:, :2] + table[:, 2:], axis=0).max() > 1e-6 * max(np.abs(table).max(), 1):
                raise PayloadError("candidates: left plus right differs between them; compute all on the same rows")

    def combine(self, this: Round[SplitPayload]) -> Outcome:
        options = this.settings[SplitOptions]
        names = sorted({name for payload in this.payloads for name in payload.candidates}, key=_by_feature_and_bin)
        places = {name: place for place, name in enumerate(names)}
        totals = np.zeros((len(names), 4))
        for entry in this.entries:
            totals[[places[name] for name in entry.payload.candidates]] += entry.payload.table()
            if lacking := len(names) - len(entry.payload.candidates):
                entry.note(f"lacks {lacking} candidates, counted as 0")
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
