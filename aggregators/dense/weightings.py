"""Weightings: how much each client counts, and why."""

from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from aggregators.dense.families import DensePayload
from aggregators.errors import PayloadError
from aggregators.kernels import crowd, fedoui
from aggregators.kernels.columns import Columns
from aggregators.kernels.devices import Array
from aggregators.kernels.mean import capped, reweighted, shares
from aggregators.payloads.fields import Count, Options, Positive, PositiveCount, Real
from aggregators.payloads.limits import Limits
from aggregators.pipeline.round import Round

BY_SIZE = "each client counts by its share of n_samples"


@dataclass(frozen=True)
class Weighed:
    weights: Array
    explanation: str
    signals: dict[str, Any] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    state: Any = None


class Cap(Options):
    max_weight: Annotated[Real, Field(gt=0, le=1)] = Field(
        1.0, description="the largest weight that goes into the rule"
    )

    def apply(self, weights: Array) -> tuple[Array, list[str]]:
        """The weights under the cap, and a note if it changed them."""
        if weights.max() <= self.max_weight:
            return weights, []
        if self.max_weight * len(weights) < 1:
            note = f"max_weight={self.max_weight:g} is too low for {len(weights)} clients, so all count equally"
        else:
            note = f"max_weight={self.max_weight:g} capped a client; the others share the excess"
        return capped(weights, self.max_weight), [note]


class Weighting(Options):
    """By `n_samples`."""

    #: Payload fields that it needs.
    requires: ClassVar[tuple[str, ...]] = ()
    #: Whether its weights depend on earlier rounds.
    needs_state: ClassVar[bool] = False

    def admit(self, payload: DensePayload, state: Any, limits: Limits) -> None:
        """Raise `PayloadError` for a payload that cannot be weighed."""

    def realigned(self, state: Any, sources: Array, count: int) -> Any:
        """Its state once the first `count` columns are replaced by those at `sources`; -1 is a new column of 0."""
        return state

    def weigh(self, this: Round[DensePayload], columns: Columns, state: Any) -> Weighed:
        return Weighed(shares(this.sizes), BY_SIZE)


class FedOUI(Weighting):
    """By size, times how typical the client's OUI is among this round's."""

    requires = ("oui",)

    def weigh(self, this: Round[DensePayload], columns: Columns, state: Any) -> Weighed:
        values = np.array([payload.oui for payload in this.payloads])
        fit = fedoui.fit_beta(values) if len(values) >= 3 else None
        if fit is None:
            cause = "no Beta distribution fits the OUI values" if len(values) >= 3 else "fewer than 3 clients"
            return Weighed(shares(this.sizes), f"{BY_SIZE}, because {cause}", {"oui": values}, {"fallback": cause})
        scores = fedoui.typicality(values, *fit)
        return Weighed(
            shares(this.sizes * (fedoui.SCORE_FLOOR + scores)),
            "size share times (0.001 + score); the score is 1 for a typical OUI and 0 for an outlying one",
            {"oui": values, "score": scores},
            {"fallback": None, "alpha": fit[0], "beta": fit[1]},
        )


class Crowd(Weighting):
    """Inverse to each client's error energy, estimated from its residuals over the rounds."""

    requires = ("client_id",)
    needs_state = True
    horizon: PositiveCount = Field(100, description="planned rounds, over which noise averages out")
    guard: Annotated[Real, Field(ge=0)] = Field(2.0, description="use size weights from this kappa on; 0 is off")

    def admit(self, payload: DensePayload, state: Any, limits: Limits) -> None:
        if state and len(state) >= limits.max_clients and str(payload.client_id) not in state:
            raise PayloadError(f"client_id: max_clients={limits.max_clients} ids are enrolled; use a known one")

    def realigned(self, state: Any, sources: Array, count: int) -> Any:
        return state and {name: track.realigned(sources, count) for name, track in state.items()}

    def weigh(self, this: Round[DensePayload], columns: Columns, state: Any) -> Weighed:
        ids = this.ids
        tracks: dict[str, crowd.Track] = dict.fromkeys(ids, crowd.Track()) | (state or {})
        if len(ids) >= 2:
            extended = crowd.extend([tracks[name] for name in ids], columns, this.sizes, len(tracks))
            tracks |= zip(ids, extended, strict=True)
        known = sorted(name for name, track in tracks.items() if track.rounds >= crowd.MIN_ROUNDS)
        judged = np.array([name in known for name in ids])
        signals: dict[str, Any] = {
            "rounds_seen": [tracks[name].rounds for name in ids],
            "energy": [None] * len(ids),
        }
        found = None
        details: dict[str, Any]
        if len(known) < crowd.MIN_CLIENTS or not judged.any():
            cause = "fewer than 3 clients have taken part in 3 rounds, or none of those is here"
        elif not (found := crowd.estimate([tracks[name] for name in known], self.horizon, columns.device)):
            cause = "the clients' updates have never differed"
        else:
            for signal, values in (("energy", found.energy), ("residual_energy", found.residual_energy)):
                signals[signal] = [values[known.index(name)] if name in known else None for name in ids]
            cause = f"the guard tripped: kappa {found.kappa:.2f} says that clients err together"
            if not 0 < self.guard <= found.kappa:
                scores = found.scores[[known.index(name) for name in ids if name in known]]
                why = "inverse to each client's error energy; one seen in under 3 rounds keeps its size share"
                details = {"fallback": None, "kappa": found.kappa}
                return Weighed(reweighted(this.sizes, judged, scores), why, signals, details, tracks)
        details = {"fallback": cause, "kappa": found.kappa if found else None}
        return Weighed(shares(this.sizes), f"{BY_SIZE}, because {cause}", signals, details, tracks)


@dataclass(frozen=True)
class Profiles:
    """What FedCRF's two set-up exchanges found."""

    centres: Array
    #: By client: the feature and the outcome distance. None until the second exchange.
    distances: dict[str, tuple[float, float]] | None = None


class FedCRF(Weighting):
    """By size, less for a clinic whose patients or outcomes differ from the others' in the same cluster."""

    requires = ("client_id",)
    needs_state = True
    clusters: Annotated[PositiveCount, Field(le=64)] = Field(8, description="centres of the server's K-means")
    temperature: Positive = Field(0.1, description="the distance that divides a weight by e")
    seed: Count = Field(0, description="of the server's K-means")

    def weigh(self, this: Round[DensePayload], columns: Columns, state: Any) -> Weighed:
        found = [state.distances.get(name) for name in this.ids]
        judged = np.array([pair is not None for pair in found])
        signals = {
            "feature_distance": [pair and pair[0] for pair in found],
            "outcome_distance": [pair and pair[1] for pair in found],
            "fallback": [None if pair else "no usable cell, so it keeps its size share" for pair in found],
        }
        if not judged.any():
            cause = "no client has a cell in a cluster that 3 clients report"
            return Weighed(shares(this.sizes), f"{BY_SIZE}, because {cause}", signals, {"fallback": cause}, state)
        distance = np.array([sum(pair) for pair in found if pair])
        trust = np.maximum(np.exp((distance.min() - distance) / self.temperature), 1e-300)
        why = f"size share times exp(-(feature distance + outcome distance) / {self.temperature:g})"
        weights = reweighted(this.sizes, judged, this.sizes[judged] * trust)
        return Weighed(weights, why, signals, {"fallback": None}, state)
