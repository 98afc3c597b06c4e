"""What a rule or a weighting is told of its round, and how it accounts for what it did."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from aggregators.dense.families import DensePayload
from aggregators.errors import AggregationError, lost_state, printable
from aggregators.kernels.columns import Columns
from aggregators.kernels.devices import Array
from aggregators.payloads.replies import require_real
from aggregators.pipeline.round import Round, checked_weights


class _Declared(dict[str, Any]):
    """A dict that holds only what a team has declared, and says how to declare a name that it lacks."""

    #: A template with the field `name`.
    fix = ""

    def __missing__(self, name: str) -> Any:
        raise KeyError(self.fix.format(name=printable(name, 60)))


class _Signals(_Declared):
    fix = "{name} is not among the signals; declare it, as in DenseAggregator(rule=..., signals=['{name}'])"


class _Vectors(_Declared):
    fix = "{name} is not among the vectors; declare it, as in DenseAggregator(rule=..., vectors=['{name}'])"


class _Options(_Declared):
    fix = "{name} is not an option; declare it, as in DenseAggregator(rule=..., rule_options=dict({name}=1.0))"


class Context:
    """Everything that has one value a client is in the order of the rows of `updates`."""

    def __init__(self, this: Round[DensePayload], columns: Columns, name: str, state: dict[Any, Any] | None) -> None:
        self._this, self._name, self._committed = this, name, state
        #: The round, from 1.
        self.round = this.number
        #: None for a payload without one.
        self.client_ids = [entry.client_id for entry in this.entries]
        #: Each client's `n_samples`.
        self.sizes = this.sizes
        #: By name, one number a client.
        self.signals: dict[str, Array] = _Signals(
            {name: np.array([p.signals[name] for p in this.payloads]) for name in this.payloads[0].signals}
        )
        #: By name, a matrix with one row a client.
        self.vectors: dict[str, Array] = _Vectors(
            {
                name: np.array([p.vectors[name].values for p in this.payloads], float)
                for name in this.payloads[0].vectors
            }
        )
        #: Every option that is in force.
        self.options: Mapping[str, Any] = _Options(this.settings.values)
        #: The updates in blocks, for code that must not hold them all at once.
        self.columns = columns
        #: What `explain` and `note` were told, and further entries of the report.
        self.weights: Array | None = None
        self.explanation: str | None = None
        self.shown: dict[str, Any] = {}
        self.notes: list[str] = []
        self.details: dict[str, Any] = {}
        #: What `reply` was told.
        self.replied: dict[str, Array] = {}
        self._state: dict[Any, Any] | None = None

    @property
    def state(self) -> dict[Any, Any]:
        """A dict that belongs to this run, and is empty in round 1. It is a copy, kept only if the round succeeds."""
        if self._state is None:
            if self._this.state_is_lost:
                raise lost_state(self._name, self.round)
            self._state = copy.deepcopy(self._committed or {})
        return self._state

    @state.setter
    def state(self, state: dict[Any, Any]) -> None:
        if not isinstance(state, dict):
            raise AggregationError(f"{self._name} must keep context.state a dict; write context.state['name'] = ...")
        self._state = state

    @property
    def new_state(self) -> dict[Any, Any] | None:
        """What to commit: None if the state has never been used."""
        return self._committed if self._state is None else self._state

    def explain(self, weights: Any, why: str, **signals: Any) -> None:
        """Say how much each client counted, and why. The report and the plots show it, and calibration follows it.

        Args:
            weights: One number a client, none negative; or None for a rule that has no weights.
            why: The reason, in a few words.
            **signals: Figures behind the weights, one value a client, for the report.
        """
        self.weights = None if weights is None else checked_weights(weights, len(self.sizes), self._name)
        self.explanation, self.shown = printable(why, 1000), signals

    def reply(self, **vectors: Any) -> None:
        """Send vectors or single numbers back to every client, beside the model. Each keyword names a field."""
        for name, value in vectors.items():
            require_real(value, f"context.reply: {name}")
            try:
                self.replied[name] = np.array(value, np.float64)
            except (TypeError, ValueError):
                raise AggregationError(f"context.reply: {name} must be a vector or a number") from None
            if not np.isfinite(self.replied[name]).all():
                raise AggregationError(f"context.reply: {name} is not finite; look for a division by 0")

    def note(self, text: str) -> None:
        """Add a remark or a warning to the round's report."""
        self.notes.append(printable(text, 1000))
