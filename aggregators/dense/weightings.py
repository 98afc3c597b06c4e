"""Weightings: how much each client counts, and why."""

from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from aggregators.dense.context import Context
from aggregators.dense.families import DensePayload
from aggregators.dense.parts import Part
from aggregators.errors import PayloadError
from aggregators.kernels import crowd, fedoui
from aggregators.kernels.devices import Array
from aggregators.kernels.mean import reweighted, shares
from aggregators.payloads.fields import PositiveCount, Real
from aggregators.payloads.limits import Limits
from aggregators.pipeline.round import BY_SIZE


class Weighting(Part):
    """How much each client counts before the rule is applied; by default, its share of `n_samples`.

    A subclass writes `weigh`, and its fields are its options. It works with any rule that uses weights.

    >>> from aggregators import DenseAggregator
    >>> class ByRoot(Weighting):
    ...     def weigh(self, weights, context):
    ...         return weights**0.5
    >>> payloads = [{"n_samples": 1, "vector": [0]}, {"n_samples": 9, "vector": [4]}]
    >>> round(DenseAggregator(weighting=ByRoot()).aggregate(payloads)["vector"][0], 9)
    3.0
    """

    #: The signals that every payload must carry for it.
    signals: ClassVar[tuple[str, ...]] = ()
    #: Other fields that it needs, such as `client_id`.
    requires: ClassVar[tuple[str, ...]] = ()
    #: Whether its weights depend on earlier rounds.
    needs_state: ClassVar[bool] = False
    #: Whether it is nothing but the shares of `n_samples`.
    is_by_size: ClassVar[bool] = True

    def weigh(self, weights: Array, context: Context) -> Any:
        """One number a client, in proportion to its weight. `weights` are the size shares.

        `context.explain` gives the report a reason, and `context.columns.matrix()` gives the updates.
        """
        context.explain(weights, BY_SIZE)
        return weights

    def admit(self, payload: DensePayload, state: dict[Any, Any], limits: Limits) -> None:
        """Raise `PayloadError` for a payload that cannot be weighed."""


def fall_back_to_sizes(weights: Array, context: Context, cause: str, **signals: Any) -> Array:
    context.explain(weights, f"{BY_SIZE}, because {cause}", **signals)
    context.details["fallback"] = cause
    return weights


class FedOUI(Weighting):
    """By size, times how typical the client's signal `oui` is among this round's.

    >>> from aggregators import DenseAggregator
    >>> payloads = [{"n_samples": 1, "vector": [0], "oui": oui} for oui in (0.6, 0.62, 0.58, 0.3)]
    >>> reply = DenseAggregator(weighting=FedOUI()).aggregate(payloads)
    >>> [round(client["weight"], 2) for client in reply["report"]["clients"]]
    [0.31, 0.27, 0.35, 0.07]
    """

    name = "fedoui"
    signals = ("oui",)

    def weigh(self, weights: Array, context: Context) -> Array:
        values = context.signals["oui"]
        if len(values) < 3:
            return fall_back_to_sizes(weights, context, "fewer than 3 clients")
        if (fit := fedoui.fit_beta(values)) is None:
            return fall_back_to_sizes(weights, context, "no Beta distribution fits the OUI values")
        scores = fedoui.typicality(values, *fit)
        weights = shares(context.sizes * (fedoui.SCORE_FLOOR + scores))
        why = "size share times (0.001 + score); the score is 1 for a typical OUI and 0 for an outlying one"
        context.explain(weights, why, score=scores)
        context.details |= {"fallback": None, "alpha": fit[0], "beta": fit[1]}
        return weights


class Crowd(Weighting):
    """Inverse to each client's error energy, estimated from its residuals over the rounds. It needs `client_id`.

    Args:
        horizon: The planned number of rounds, over which noise averages out.
        guard: Use size weights once kappa reaches this, since the clients then err together. 0 turns that off.

    >>> from aggregators import DenseAggregator
    >>> aggregator, updates = DenseAggregator(weighting=Crowd()), np.diag([1, 1, 2, 3])
    >>> payloads = [{"client_id": i, "n_samples": 1, "vector": row} for i, row in enumerate(updates)]
    >>> replies = [aggregator.aggregate(payloads) for _ in range(3)]
    >>> [round(client["weight"], 2) for client in replies[-1]["report"]["clients"]]
    [0.42, 0.42, 0.11, 0.05]
    """

    name = "crowd"
    requires = ("client_id",)
    needs_state = True
    horizon: PositiveCount = Field(100, description="planned rounds, over which noise averages out")
    guard: Annotated[Real, Field(ge=0)] = Field(2.0, description="use size weights from this kappa on; 0 is off")

    def admit(self, payload: DensePayload, state: dict[Any, Any], limits: Limits) -> None:
        require_room(state, payload, limits)

    def realigned(self, state: dict[Any, Any], sources: Array, count: int) -> dict[Any, Any]:
        return {name: track.realigned(sources, count) for name, track in state.items()}

    def weigh(self, weights: Array, context: Context) -> Array:
        ids = [str(name) for name in context.client_ids]
        tracks: dict[str, crowd.Track] = context.state
        for name in ids:
            tracks.setdefault(name, crowd.Track())
        if len(ids) >= 2:
            extended = crowd.extend([tracks[name] for name in ids], context.columns, context.sizes, len(tracks))
            tracks.update(zip(ids, extended, strict=True))
        known = [name for name, track in tracks.items() if track.rounds >= crowd.MIN_ROUNDS]
        judged = np.array([name in known for name in ids])
        signals: dict[str, Any] = {"rounds_seen": [tracks[name].rounds for name in ids], "energy": [None] * len(ids)}
        context.details |= {"fallback": None, "kappa": None}
        if len(known) < crowd.MIN_CLIENTS or not judged.any():
            cause = "fewer than 3 clients have taken part in 3 rounds, or none of those is here"
            return fall_back_to_sizes(weights, context, cause, **signals)
        found = crowd.estimate([tracks[name] for name in known], self.horizon, context.columns.device)
        if found is None:
            return fall_back_to_sizes(weights, context, "the clients' updates have never differed", **signals)
        context.details["kappa"] = found.kappa
        for signal, values in (("energy", found.energy), ("residual_energy", found.residual_energy)):
            signals[signal] = [values[known.index(name)] if name in known else None for name in ids]
        if 0 < self.guard <= found.kappa:
            cause = f"the guard tripped: kappa {found.kappa:.2f} says that clients err together"
            return fall_back_to_sizes(weights, context, cause, **signals)
        weights = reweighted(context.sizes, judged, found.scores[[known.index(name) for name in ids if name in known]])
        why = "inverse to each client's error energy; one seen in under 3 rounds keeps its size share"
        context.explain(weights, why, **signals)
        return weights


def require_room(known: dict[Any, Any], payload: DensePayload, limits: Limits) -> None:
    """A method that keeps something for each id must not keep it for ever more ids."""
    if len(known) >= limits.max_clients and payload.client_id is not None and str(payload.client_id) not in known:
        raise PayloadError(f"max_clients={limits.max_clients} ids are enrolled; use a known one", "client_id")
