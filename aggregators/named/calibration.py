"""Calibration and the decision threshold, from clinics that count as they did in training."""

from dataclasses import dataclass
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, StrictBool, model_validator
from scipy.special import expit

from aggregators.errors import AggregationError
from aggregators.parts.weightings import BY_SIZE
from aggregators.payloads.envelope import Payload, Samples, Schema, Wholes
from aggregators.payloads.fields import Options, Real
from aggregators.pipeline import Aggregator
from aggregators.rounds import Outcome, Round
from aggregators.rules import scores
from aggregators.rules.mean import shares


class ScoreHistograms(Schema):
    """How many rows of each outcome fall in each of the fixed bins of `rules.scores`."""

    positives: Wholes
    negatives: Wholes

    @model_validator(mode="after")
    def _are_counts(self) -> Self:
        for counts in (self.positives, self.negatives):
            if counts.shape != (scores.BINS,) or counts.min() < 0 or counts.max() > 2**40:
                raise ValueError(f"positives and negatives: must be {scores.BINS} counts each")
        return self

    @property
    def rows(self) -> int:
        return int(self.positives.sum() + self.negatives.sum())


class CalibrationPayload(ScoreHistograms, Payload):
    n_samples: Samples

    @model_validator(mode="after")
    def _add_up(self) -> Self:
        if self.rows != self.n_samples:
            raise ValueError("positives and negatives: must add up to n_samples")
        return self


class CalibrationOptions(Options):
    fit: StrictBool = Field(True, description="fit Platt scaling; if false, only choose the threshold")
    max_slope: Annotated[Real, Field(ge=scores.MIN_SLOPE, le=100)] = Field(
        10.0, description="how far calibration may sharpen the scores"
    )


@dataclass(frozen=True)
class Standing:
    """How far the last training round trusted each client."""

    weights: dict[str, float]
    robust: bool

    @classmethod
    def after(cls, report: dict[str, Any]) -> "Standing":
        accepted = [client for client in report["clients"] if client["accepted"]]
        total = sum(client["weight"] or 0 for client in accepted) or 1  # clipping leaves a sum under 1
        # A clinic that max_weight holds back for its size has not lost any trust.
        cap = max(report["options"].get("max_weight", 1), 1 / len(accepted))
        weights = {}
        for client in accepted:
            fair = min(client["signals"].get("size_share", 1 / len(accepted)), cap)
            weight = fair if client["weight"] is None else client["weight"] / total
            # Even a small weight could bend a fit with extreme scores, so the weighed-down get none.
            weights[str(client["client_id"])] = weight if weight >= fair / 2 else 0.0
        return cls(weights, report.get("robust", False))


class CalibrationAggregator(Aggregator[CalibrationPayload]):
    """Platt scaling and the threshold of best F1, from histograms of training scores."""

    name = "calibration"
    schema = CalibrationPayload
    option_kinds = (CalibrationOptions,)
    trains = False
    #: Set by the coordinator from its own record of the run, never by a payload.
    standing: Standing | None = None

    def combine(self, this: Round[CalibrationPayload]) -> Outcome:
        options, sizes = this.settings[CalibrationOptions], this.sizes
        distributions = np.array([(p.positives, p.negatives) for p in this.payloads]) / sizes[:, None, None]
        weights, why = sizes, BY_SIZE
        if self.standing is not None:
            weights = np.array([self.standing.weights.get(name, 0.0) for name in this.ids])
            why = "as in the last training round; a client set aside or weighed down by half there does not count"
            if not weights.any():
                raise AggregationError("no client that counted in training has sent its scores")
            if self.standing.robust:
                trusted = weights > 0
                cumulative = distributions[trusted].cumsum(axis=2).reshape(trusted.sum(), -1)
                weights[trusted] *= scores.near_the_median(cumulative)
                why += ", nor does one whose scores lie far from the median's"
        weights = shares(weights)
        effective_rows = 1 / (weights**2 / sizes).sum()
        positives, negatives = np.tensordot(weights, distributions, 1) * effective_rows
        slope, intercept = scores.platt(positives, negatives, options.max_slope) if options.fit else (1.0, 0.0)
        threshold = expit(slope * scores.best_cut(positives, negatives) + intercept) if positives.any() else 0.5
        notes = ["warning: higher scores do not mean higher risk on the training rows"] * (slope == scores.MIN_SLOPE)
        return Outcome({"slope": slope, "intercept": intercept, "threshold": threshold}, why, weights, notes=notes)
