"""Robust rules that bound how far one client can pull."""

from typing import Annotated, Any

import numpy as np
from pydantic import Field, StrictBool

from aggregators.dense.context import Context
from aggregators.dense.rules.robust import WeighableRule
from aggregators.kernels import clipping, geometry
from aggregators.kernels.columns import Columns
from aggregators.kernels.devices import Array, DeviceArray, to_host
from aggregators.kernels.mean import weighted_sum
from aggregators.payloads.fields import Positive, PositiveCount


class ClippedMean(WeighableRule):
    """The mean after each update is scaled to at most a given norm.

    Args:
        max_norm: The bound; the median norm if None.
        per_tensor: Clip each tensor by itself.
        weighted: Count the clients by `n_samples`.
        mix: First average each update with its nearest, leaving out this many.

    >>> from aggregators import DenseAggregator
    >>> DenseAggregator(rule=ClippedMean(max_norm=3)).aggregate([{"delta": [1]}, {"delta": [100]}])["delta"]
    [2.0]
    """

    name = "clipped_mean"
    max_norm: Positive | None = Field(None, description="the bound; the median norm if unset")
    per_tensor: StrictBool = Field(False, description="clip tensor by tensor")

    def combine_robustly(self, columns: Columns, weights: Array, context: Context) -> DeviceArray:
        values = columns.output()
        pieces = [(slice(None), columns)]
        if self.per_tensor:
            pieces = [(span, columns.of_tensor(index)) for index, span in enumerate(columns.spans)]
        smallest = np.ones(columns.clients)
        for span, piece in pieces:
            factors = geometry.clipping_factors(np.sqrt(geometry.squared_norms(piece)), self.max_norm)
            weighted_sum(piece.trusted(), weights * factors, values[span])
            smallest = np.minimum(smallest, factors)
        why = "each share is scaled by the client's clip factor (per tensor: its smallest), so the sum may be under 1"
        context.explain(weights * smallest, why, clip_factor=smallest)
        return values


class CenteredClipping(WeighableRule):
    """Moves the last round's result by the mean of the clients' clipped offsets from it (Karimireddy et al. 2021).

    Args:
        radius: How far one client can pull in an iteration. If None, it is the median length of the offsets.
        iterations: How often the result is moved in a round.
        weighted: Count the clients by `n_samples`.
        mix: First average each update with its nearest, leaving out this many.
    """

    name = "centered_clipping"
    radius: Positive | None = Field(None, description="the bound on a client's pull; the median distance if unset")
    iterations: Annotated[PositiveCount, Field(le=1000)] = Field(3, description="clipping steps a round")

    def realigned(self, state: dict[Any, Any], sources: Array, count: int) -> dict[Any, Any]:
        centre = state["centre"]
        return {"centre": np.concatenate([np.append(centre[:count], 0)[sources], centre[count:]])}

    def combine_robustly(self, columns: Columns, weights: Array, context: Context) -> DeviceArray:
        centre = context.state.get("centre", np.zeros(columns.width, columns.dtype))
        gram = geometry.gram_about(columns, centre)
        final, factors = clipping.centered_weights(gram, weights, self.radius, self.iterations)
        values = clipping.moved_centre(columns.trusted(), centre, final)
        context.state["centre"] = to_host(values).copy()
        why = "a client far from the result is clipped, and the last round's result has the weight that is left"
        context.explain(final, why, clip_factor=factors)
        return values
