"""Calibration and the decision threshold, from clinics that count as they did in training."""

from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, StrictBool, model_validator

from aggregators.errors import AggregationError
from aggregators.kernels import scores
from aggregators.kernels.devices import Array
from aggregators.kernels.liars import credibility
from aggregators.kernels.mean import shares
from aggregators.payloads.envelope import Payload, Samples, Schema, Wholes
from aggregators.payloads.fields import Options, Real
from aggregators.pipeline.receipt import Trust
from aggregators.pipeline.round import BY_SIZE, Outcome, Round
from aggregators.pipeline.summing import Summands
from aggregators.sums.base import SumAggregator, Total


class ScoreHistograms(Schema):
    """How many rows of each outcome fall in each of the fixed bins of `kernels.scores`."""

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
    shift: StrictBool = Field(False, description="fit the intercept even if fit is false, for a model that has none")


class CalibrationAggregator(SumAggregator[CalibrationPayload, None]):
    """Platt scaling and the threshold of best F1, from histograms of training scores."""

    name = summed_as = "calibration"
    schema = CalibrationPayload
    option_kinds = (CalibrationOptions,)
    trains = False
    follows_training = True

    def sums(self, payload: CalibrationPayload, state: None) -> dict[str, Array]:
        return {"positives": payload.positives, "negatives": payload.negatives}

    def from_total(self, total: Summands) -> dict[str, Any]:
        return dict(total.arrays)

    def combine(self, this: Round[CalibrationPayload, None]) -> Outcome[None]:
        """The clinics count as training trusted them, so their histograms are scaled before they are added."""
        weights, why = _trusted_weights(this, self.trust)
        sizes, signals, notes = this.sizes, {}, []
        if self.trust and self.trust.robust and (trusted := weights > 0).sum() >= 3:
            distributions = np.array([(p.positives, p.negatives) for p in this.payloads]) / sizes[:, None, None]
            # A liar picks its own size: a large one would give it all the weight, and a small one soften the fit.
            typical_size = float(np.median(sizes[trusted]))
            sizes = np.maximum(sizes, typical_size)
            signals["credibility"] = np.zeros(len(sizes))
            signals["credibility"][trusted] = credibility(distributions[trusted], typical_size)
            weights = np.minimum(weights, 3 * np.median(weights[trusted])) * signals["credibility"]
            why += "; times its credibility, which falls to 0 for scores and outcomes far from the other clients'"
            if suspects := [name for name, left in zip(this.ids, trusted & (weights == 0), strict=True) if left]:
                notes.append(
                    f"left out of calibration, as far from the other clients: {', '.join(suspects[:20])}; "
                    "that shows a difference, and not who is at fault"
                )
        weights = shares(weights)
        effective_rows = 1 / (weights**2 / sizes).sum()
        outcome = self.finalize(self.add_up(this, weights * effective_rows / this.sizes), None)
        return Outcome(outcome.fields, why, weights, signals=signals, notes=notes + outcome.notes)

    def finalize(self, total: Total, state: None) -> Outcome[None]:
        options, positives, negatives = total.settings[CalibrationOptions], total["positives"], total["negatives"]
        slope, intercept, threshold = scores.calibrate(
            positives, negatives, options.fit, options.max_slope, options.shift
        )
        outcome: Outcome[None] = Outcome({"slope": slope, "intercept": intercept, "threshold": threshold})
        if slope == scores.MIN_SLOPE:
            outcome.notes.append("warning: higher scores do not mean higher risk on the training rows")
        return outcome


def _trusted_weights(this: Round[CalibrationPayload], trust: Trust | None) -> tuple[Array, str]:
    if trust is None or trust.weights is None:
        return this.sizes, BY_SIZE
    weights = np.array([trust.weights.get(name, 0.0) for name in this.ids])
    if not weights.any():
        raise AggregationError("no client that counted in training has sent its scores")
    return weights, "as in the last training round; a client set aside or weighed down by half there does not count"
