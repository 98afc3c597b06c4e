"""What an aggregator's `combine` is given, and what it hands back."""

from dataclasses import dataclass, field
from typing import Any, Generic

import numpy as np
from typing_extensions import TypeVar

from aggregators.errors import AggregationError, printable
from aggregators.kernels.devices import Array
from aggregators.payloads.replies import require_real
from aggregators.pipeline.settings import Settings
from aggregators.pipeline.voting import Entry, P

#: The type of an aggregator's state.
S = TypeVar("S", default=Any)

BY_SIZE = "each client counts by its share of n_samples"
#: The pipeline adds these to every reply.
RESERVED_FIELDS = ("status", "round", "communication_id", "aggregator", "report", "receipt")


@dataclass(frozen=True)
class Round(Generic[P, S]):
    """The valid payloads of one round, in an order that does not depend on their arrival.

    Args:
        number: The round, from 1.
        entries: For each payload, its sender and the notes that the report will show beside it.
        settings: The options in force. `settings[MyOptions]` gives one part of them.
        state: What the last round's `Outcome` left, or None at the start of a run. Never change it.

    >>> from aggregators import Aggregator, Outcome
    >>> class Census(Aggregator):
    ...     def combine(self, this: Round) -> Outcome:
    ...         return Outcome({"ids": this.ids, "rows": this.sizes.sum()})
    >>> reply = Census().aggregate([{"client_id": "b", "n_samples": 5}, {"client_id": "a", "n_samples": 2}])
    >>> reply["ids"], reply["rows"]
    (['a', 'b'], 7.0)
    """

    number: int
    entries: list[Entry[P]]
    settings: Settings
    state: S | None
    #: True if this aggregator has not seen the run's start, so that `state` being None says nothing.
    state_is_lost: bool = False
    #: False while the values of large tensors are still unchecked. Dense rules check them as they read them.
    screened: bool = True
    #: Valid payloads that lost a vote. They must not affect the result.
    outvoted: list[P] = field(default_factory=list)

    @property
    def payloads(self) -> list[P]:
        return [entry.payload for entry in self.entries]

    @property
    def ids(self) -> list[str]:
        return [str(entry.client_id) for entry in self.entries]

    @property
    def sizes(self) -> Array:
        """Each payload's `n_samples`, or 1 where it has none."""
        return np.array([entry.payload.n_samples or 1 for entry in self.entries], dtype=np.float64)


@dataclass
class Outcome(Generic[S]):
    """The result of a round. The pipeline checks it, commits its state, and writes the reply and the report.

    Args:
        fields: What the clients get: numbers, text, arrays, and lists and dicts of them.
        explanation: Why the weights are as they are, in words.
        weights: How much each payload counted, in the round's order; None if the method has no weights.
        state: What the next round gets as `Round.state`; None for an aggregator that remembers nothing.
        signals: For each signal behind the weights, one value a payload.
        notes: Remarks and warnings for the report.
        details: Further entries of the report.
        robust: Whether the round withstood liars. If so, calibration must withstand them too.

    >>> Outcome({"vector": np.zeros(2)}, "all count equally", np.array([0.5, 0.5])).explanation
    'all count equally'
    """

    fields: dict[str, Any]
    explanation: str = "none were stated"
    weights: Array | None = None
    state: S | None = None
    signals: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)
    robust: bool = False
    #: How far the round trusted each client, where `weights` do not say: losing Krum's vote makes nobody suspect.
    trust: Array | None = None
    #: The weights that the clients would have had if all were trusted alike.
    usual_weights: Array | None = None
    #: Further entries of the receipt, which clients act on.
    control: dict[str, Any] = field(default_factory=dict)


def checked_weights(weights: Any, clients: int, source: str) -> Array:
    """Weights from a team's code, as shares. They may add up to less than 1, as they do under clipping."""
    require_real(weights, f"what {source} gave as its weights")
    try:
        values = np.array(weights, dtype=np.float64)
    except (TypeError, ValueError):
        values = np.zeros(0)
    if values.shape != (clients,):
        raise AggregationError(f"{source} must give one number for each of the {clients} clients as its weights")
    if not (np.isfinite(values).all() and values.min() >= 0 and values.any()):
        raise AggregationError(f"{source} gave weights that are negative, not finite or all 0; check its arithmetic")
    shares: Array = values / values.sum() if values.sum() > 1 + 1e-9 else values
    return shares


def check_outcome(outcome: Any, clients: int, source: str) -> None:
    """Raise unless what a team's `combine` returned can become a reply."""
    if not isinstance(outcome, Outcome) or not isinstance(outcome.fields, dict):
        raise AggregationError(f"{source} must return an Outcome around a dict, such as Outcome({{'vector': mean}})")
    if reserved := [name for name in RESERVED_FIELDS if name in outcome.fields]:
        raise AggregationError(f"{source} returned the field {reserved[0]}, which every reply has already; rename it")
    if not isinstance(outcome.explanation, str):
        raise AggregationError(
            f"{source}: the second argument of Outcome is its explanation, in words; write state=... or weights=..."
        )
    if isinstance(outcome.notes, str):
        outcome.notes = [outcome.notes]
    if outcome.weights is not None:
        outcome.weights = checked_weights(outcome.weights, clients, source)
    for name, values in outcome.signals.items():
        if not hasattr(values, "__len__") or len(values) != clients:
            raise AggregationError(f"{source} must give one value for each client as the signal {printable(name)}")
