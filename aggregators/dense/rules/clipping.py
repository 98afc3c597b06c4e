"""Robust rules that bound how far one client can pull."""

import numpy as np
from pydantic import Field, StrictBool

from aggregators.dense.context import Context
from aggregators.dense.rules.robust import WeighableRule
from aggregators.kernels import geometry
from aggregators.kernels.columns import Columns
from aggregators.kernels.devices import Array, DeviceArray
from aggregators.kernels.mean import weighted_sum
from aggregators.payloads.fields import Positive


class ClippedMean(WeighableRule):
    """The mean after each update is scaled to at most a given norm.

    Args:
        max_norm: The bound; the median norm if None.
        per_tensor: Clip each tensor by itself.
        weighted: Count the clients by `n_samples`.

    >>> from aggregators import DenseAggregator
    >>> DenseAggregator(rule=ClippedMean(max_norm=3)).aggregate([{"delta": [1]}, {"delta": [100]}])["delta"]
    [2.0]
    """

    name = "clipped_mean"
    max_norm: Positive | None = Field(None, description="the bound; the median norm if unset")
    per_tensor: StrictBool = Field(False, description="clip tensor by tensor")

    def combine_in_blocks(self, columns: Columns, weights: Array, context: Context) -> DeviceArray:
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
