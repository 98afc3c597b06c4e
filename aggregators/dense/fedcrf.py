"""FedCRF: two set-up exchanges, and then dense rounds under the weights that they gave."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, model_validator

from aggregators.dense.aggregator import DenseAggregator
from aggregators.dense.combining import DenseState
from aggregators.dense.context import Context
from aggregators.dense.families import DensePayload
from aggregators.dense.weightings import Weighting, fall_back_to_sizes
from aggregators.errors import PayloadError
from aggregators.kernels import fedcrf
from aggregators.kernels.devices import Array
from aggregators.kernels.mean import reweighted
from aggregators.payloads.codec import Decoder, Tensor
from aggregators.payloads.envelope import Bounded, ClientId, Payload, Reals, Samples, Schema
from aggregators.payloads.fields import Count, Fraction, Positive, PositiveCount, validated
from aggregators.payloads.replies import cut_off
from aggregators.pipeline.round import Outcome, Round
from aggregators.pipeline.settings import Settings
from aggregators.pipeline.voting import Entry, agree, most

_STAGES = ("prototypes", "cells")


class Prototype(Schema):
    count: Annotated[Count, Field(ge=fedcrf.MIN_PATIENTS)]
    mean: Reals


class Cell(Prototype):
    cluster: Count
    rate: Fraction
    variance: Annotated[Bounded, Field(ge=0)]


class SetUp(DensePayload):
    client_id: ClientId
    n_samples: Samples
    n_features: PositiveCount
    prototypes: Annotated[list[Prototype], Field(max_length=fedcrf.MAX_PROTOTYPES, fail_fast=True)] | None = None
    cells: Annotated[list[Cell], Field(max_length=64, fail_fast=True)] | None = None

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        stage, groups = ("prototypes", self.prototypes) if self.cells is None else ("cells", self.cells)
        if any(group.mean.shape != (self.n_features,) for group in groups or ()):
            raise ValueError(f"{stage}: each mean must be a vector of n_features numbers")
        if sum(group.count for group in groups or ()) > self.n_samples:
            raise ValueError(f"{stage}: the counts must not add up to more than n_samples")
        if self.cells and len({cell.cluster for cell in self.cells}) < len(self.cells):
            raise ValueError("cells: send at most one for each cluster")
        return self


class FedCRF(Weighting):
    """By size, less for a clinic whose patients or outcomes differ from the others' in the same cluster.

    Its state holds the `centres` after the first set-up exchange, and after the second the `distances`:
    by client, the feature distance and the outcome distance.
    """

    name = "fedcrf"
    requires = ("client_id",)
    needs_state = True
    clusters: Annotated[PositiveCount, Field(le=64)] = Field(8, description="centres of the server's K-means")
    temperature: Positive = Field(0.1, description="the distance that divides a weight by e")
    seed: Count = Field(0, description="of the server's K-means")

    def weigh(self, weights: Array, context: Context) -> Array:
        found = [context.state["distances"].get(str(name)) for name in context.client_ids]
        judged = np.array([pair is not None for pair in found])
        signals = {
            "feature_distance": [pair and pair[0] for pair in found],
            "outcome_distance": [pair and pair[1] for pair in found],
            "fallback": [None if pair else "no usable cell, so it keeps its size share" for pair in found],
        }
        if not judged.any():
            return fall_back_to_sizes(
                weights, context, "no client has a cell in a cluster that 3 clients report", **signals
            )
        distance = np.array([sum(pair) for pair in found if pair])
        trust = np.maximum(np.exp((distance.min() - distance) / self.temperature), 1e-300)
        weights = reweighted(context.sizes, judged, context.sizes[judged] * trust)
        why = f"size share times exp(-(feature distance + outcome distance) / {self.temperature:g})"
        context.explain(weights, why, **signals)
        context.details["fallback"] = None
        return weights


def _found_so_far(state: DenseState | None) -> dict[str, Any]:
    return (state.weighting if state else None) or {}


def _due(state: DenseState | None) -> str:
    found = _found_so_far(state)
    return "a model" if "distances" in found else "cells" if "centres" in found else "prototypes"


def _centres(payloads: list[SetUp], options: FedCRF) -> Array:
    prototypes = [
        (clinic, group.count, group.mean)
        for clinic, payload in enumerate(payloads)
        for group in payload.prototypes or ()
    ]
    if not prototypes:
        return np.zeros((0, 0))
    clinic, count, mean = map(np.array, zip(*prototypes, strict=True))
    weights = fedcrf.prototype_weights(clinic, count, mean)
    return fedcrf.kmeans(mean[weights > 0], weights[weights > 0], options.clusters, options.seed)


class FedCRFAggregator(DenseAggregator):
    """Weighs down clinics whose patients or outcomes differ from the others' in the same cluster.

    Clients send their `prototypes`, then their `cells`, and then models of any dense family.

    Args:
        **options: `clusters`, `temperature` and `seed`, and those of `DenseAggregator`.

    >>> prototypes = [{"count": 20, "mean": [1.0]}]
    >>> payload = {"client_id": "a", "n_samples": 20, "n_features": 1, "prototypes": prototypes}
    >>> FedCRFAggregator().aggregate([payload])["centres"]["shape"]
    [1, 1]
    """

    name = "fedcrf"
    setup = _STAGES
    reads_in_threads = True
    weighting_kind = FedCRF

    def read(self, raw: Mapping[Any, Any], decoder: Decoder) -> tuple[DensePayload, Collection[str]]:
        stage = next((stage for stage in _STAGES if stage in raw), None)
        if stage is None:
            return super().read(raw, decoder)
        known = [*Payload.model_fields, "n_features", stage]
        return validated(SetUp, {name: raw[name] for name in known if name in raw}, decoder), known

    def starts_a_run(self, payloads: list[DensePayload]) -> bool:
        return most(isinstance(payload, SetUp) and payload.prototypes is not None for payload in payloads)

    def admit(self, payload: DensePayload, settings: Settings, state: DenseState | None) -> None:
        sent = next((stage for stage in _STAGES if getattr(payload, stage, None) is not None), "a model")
        if sent != _due(state):
            raise PayloadError(f"payload: this exchange takes {_due(state)}; send prototypes, then cells, then models")
        if not isinstance(payload, SetUp):
            super().admit(payload, settings, state)
        elif payload.cells:
            clusters, features = _found_so_far(state)["centres"].shape
            if payload.n_features != features or max(cell.cluster for cell in payload.cells) >= clusters:
                raise PayloadError("cells: do not fit the centres; use the same encoding as the others")

    def reconcile(self, entries: list[Entry[DensePayload]], state: DenseState | None) -> None:
        widths = {e: {"n_features": e.payload.n_features} for e in entries if isinstance(e.payload, SetUp)}
        if widths:
            agree(widths, "encoding")
        else:
            super().reconcile(entries, state)

    def combine(self, this: Round[DensePayload, DenseState]) -> Outcome[DenseState]:
        payloads = [payload for payload in this.payloads if isinstance(payload, SetUp)]
        if not payloads:
            return super().combine(this)
        why = "none yet: this exchange is set-up"
        if this.state is None:
            centres = _centres(payloads, this.settings[FedCRF])
            cut_off(centres, self.limits.max_magnitude)
            fields = {"centres": Tensor(centres, "float64", "packed")}
            return Outcome(fields, why, state=DenseState({"centres": centres}))
        cells = [
            (clinic, cell.cluster, cell.count, cell.mean, cell.rate, cell.variance)
            for clinic, payload in enumerate(payloads)
            for cell in payload.cells or ()
        ]
        distances = {}
        if cells:
            clinic, cluster, count, mean, rate, variance = map(np.array, zip(*cells, strict=True))
            found = fedcrf.distances(clinic, cluster, count, mean, rate, variance, len(payloads))
            distances = {
                name: (float(x), float(y)) for name, x, y, usable in zip(this.ids, *found, strict=True) if usable
            }
        return Outcome({}, why, state=DenseState(_found_so_far(this.state) | {"distances": distances}))
