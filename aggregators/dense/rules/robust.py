"""What our robust rules have in common."""

from pydantic import Field, StrictBool

from aggregators.dense.rules.base import Rule


class RobustRule(Rule):
    """Our rules that withstand liars."""

    # They prefer the central clients, and an honest clinic may well be far from the centre.
    weights_show_trust = False

    @property
    def uses_weights(self) -> bool:
        """An attacker picks its own `n_samples`, so sizes are ignored unless the user asks for them."""
        return False


class WeighableRule(RobustRule):
    """A robust rule that can count clients by their sizes."""

    weighted: StrictBool = Field(False, description="count clients by `n_samples`, not equally")

    @property
    def uses_weights(self) -> bool:
        return self.weighted
