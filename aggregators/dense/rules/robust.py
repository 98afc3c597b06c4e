"""What our robust rules have in common: equal weights, a strength that yields to a short round, and mixing."""

from typing import Any

from pydantic import Field, StrictBool

from aggregators.dense.context import Context
from aggregators.dense.rules.base import Rule
from aggregators.kernels.columns import Columns
from aggregators.kernels.devices import Array, DeviceArray
from aggregators.kernels.mixing import mixed
from aggregators.payloads.fields import Count
from aggregators.pipeline.settings import Quorum


class RobustRule(Rule):
    """Our rules that withstand liars. A subclass writes `combine_robustly`, and need not know of mixing.

    Args:
        mix: First replace each update by the mean of its n - mix nearest (Allouah et al. 2023), which brings
            unlike clients together. Set it to the number of attackers. It needs 2 mix + 1 clients, and 0 is off.
    """

    # They prefer the central clients, and an honest clinic may well be far from the centre.
    weights_show_trust = False
    mix: Count = Field(0, description="attackers to withstand in averaging each update with its nearest; 0 is off")

    @property
    def uses_weights(self) -> bool:
        """An attacker picks its own `n_samples`, so sizes are ignored unless the user asks for them."""
        return False

    def own_quorum(self) -> Quorum:
        """How many clients it needs, mixing aside."""
        return Quorum()

    def options_within(self, clients: int) -> dict[str, Any]:
        """The strongest values of its own options that so few clients allow."""
        return {}

    def attackers_assumed(self, clients: int) -> int | None:
        """How many attackers its own options guard against. None stands for any minority."""
        return None

    def combine_robustly(self, columns: Columns, weights: Array, context: Context) -> DeviceArray:
        """The rule itself. Under `mix`, `columns` hands out the mixed updates."""
        return super().combine_in_blocks(columns, weights, context)

    def quorum(self) -> Quorum:
        own, for_mixing = self.own_quorum(), Quorum(2 * self.mix + 1, "lower mix")
        return for_mixing if for_mixing.clients > own.clients else own

    def relaxed(self, clients: int) -> Rule:
        minority = max((clients - 1) // 2, 0)
        return self.model_copy(update=self.options_within(clients) | {"mix": min(self.mix, minority)})

    def tolerated(self, clients: int) -> int:
        # With more than `mix` attackers, every mixed update holds a forged one, and no rule can undo that.
        limits = [limit for limit in (self.attackers_assumed(clients), self.mix or None) if limit is not None]
        return min(limits, default=super().tolerated(clients))

    def combine_in_blocks(self, columns: Columns, weights: Array, context: Context) -> DeviceArray:
        if not self.mix:
            return self.combine_robustly(columns, weights, context)
        neighbours = columns.clients - self.mix
        mixed_columns = mixed(columns, neighbours)
        values = self.combine_robustly(mixed_columns, weights, context)
        # The rule has weighed the mixed updates. The report must show what that gives each client's own.
        final = None if context.weights is None else context.weights @ mixed_columns.mixture
        why = f"{context.explanation}; before that, each update became the mean of its {neighbours} nearest"
        context.explain(final, why, **context.shown)
        if (assumed := self.attackers_assumed(columns.clients) or 0) > self.mix:
            context.note(f"warning: mix={self.mix} withstands fewer attackers than the rule; raise mix to {assumed}")
        return values


class WeighableRule(RobustRule):
    """A robust rule that can count clients by their sizes."""

    weighted: StrictBool = Field(False, description="count clients by `n_samples`, not equally")

    @property
    def uses_weights(self) -> bool:
        return self.weighted
