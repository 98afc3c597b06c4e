"""q-FedAvg: a rule that favours the clients whom the global model serves worst."""

from typing import Annotated

from pydantic import Field

from aggregators.dense.context import Context
from aggregators.dense.rules.base import Rule
from aggregators.kernels.columns import Columns
from aggregators.kernels.devices import Array, DeviceArray
from aggregators.kernels.geometry import squared_norms
from aggregators.kernels.mean import weighted_sum
from aggregators.kernels.qfedavg import fair_weights
from aggregators.payloads.fields import Positive, Real


class QFedAvg(Rule):
    """By size, times the signal `loss` to the power q, with a shorter step for long updates (Li et al. 2020).

    Nobody can check a loss. A client that claims a huge one makes the step its own update, so this is no robust rule.

    Args:
        q: How strongly a high loss counts. With 0, this is the mean by size.
        lipschitz: The Lipschitz constant L of the loss's gradient. A larger one shortens the step.
    """

    name = "qfedavg"
    robust = False
    signals = ("loss",)
    # A high loss does not make a client more credible, and calibrating by it would overstate everyone's risk.
    weights_show_trust = False
    q: Annotated[Real, Field(ge=0, le=100)] = Field(1.0, description="the power of the loss; 0 is the mean by size")
    lipschitz: Positive = Field(1.0, description="the loss's curvature; a larger one shortens the step")

    def combine_in_blocks(self, columns: Columns, weights: Array, context: Context) -> DeviceArray:
        final = fair_weights(weights, context.signals["loss"], squared_norms(columns), self.q, self.lipschitz)
        why = f"each share is scaled by loss to the power {self.q:g}, and long updates bring the sum under 1"
        context.explain(final, why)
        return weighted_sum(columns.trusted(), final)
