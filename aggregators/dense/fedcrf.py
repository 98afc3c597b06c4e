"""FedCRF: two set-up exchanges, and then dense rounds under the weights that they gave."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, model_validator

from aggregators.dense.aggregator import DenseAggregator, DenseState
from aggregators.dense.families import DensePayload
from aggregators.dense.weightings import FedCRF, Profiles
from aggregators.errors import PayloadError
from aggregators.kernels import fedcrf
from aggregators.kernels.devices import Array
from aggregators.payloads.codec import Decoder, Tensor
from aggregators.payloads.envelope import Bounded, ClientId, Payload, Reals, Samples, Schema
from aggregators.payloads.fields import Count, Fraction, PositiveCount, validated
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


def _due(state: DenseState | None) -> str:
    if state is None:
        return "prototypes"
    return "cells" if state.weighting.distances is None else "a model"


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
    """Weighs down clinics whose patients or outcomes differ from the others' in the same cluster."""

    name = "fedcrf"
    weighting_kind = FedCRF

    def read(self, raw: Mapping[Any, Any], decoder: Decoder) -> tuple[DensePayload, Collection[str]]:
        stage = next((stage for stage in _STAGES if stage in raw), None)
        if stage is None:
            return super().read(raw, decoder)
        known = [*Payload.model_fields, "n_features", stage]
        return validated(SetUp, {name: raw[name] for name in known if name in raw}, decoder), known

    def starts_a_run(self, payloads: list[DensePayload]) -> bool:
        return most(isinstance(payload, SetUp) and payload.prototypes is not None for payload in payloads)

    def admit(self, payload: DensePayload, settings: Settings, state: Any) -> None:
        sent = next((stage for stage in _STAGES if getattr(payload, stage, None) is not None), "a model")
        if sent != _due(state):
            raise PayloadError(f"payload: this exchange takes {_due(state)}; send prototypes, then cells, then models")
        if not isinstance(payload, SetUp):
            super().admit(payload, settings, state)
        elif payload.cells:
            clusters, features = state.weighting.centres.shape
            if payload.n_features != features or max(cell.cluster for cell in payload.cells) >= clusters:
                raise PayloadError("cells: do not fit the centres; use the same encoding as the others")

    def reconcile(self, entries: list[Entry[DensePayload]], state: Any) -> None:
        widths = {e: {"n_features": e.payload.n_features} for e in entries if isinstance(e.payload, SetUp)}
        if widths:
            agree(widths, "encoding")
        else:
            super().reconcile(entries, state)

    def combine(self, this: Round[DensePayload]) -> Outcome:
        payloads = [payload for payload in this.payloads if isinstance(payload, SetUp)]
        if not payloads:
            return super().combine(this)
        why = "none yet: this exchange is set-up"
        if this.state is None:
            centres = _centres(payloads, this.settings[FedCRF])
            cut_off(centres, self.limits.max_magnitude)
            fields = {"centres": Tensor(centres, "float64", "packed")}
            return Outcome(fields, why, state=DenseState(Profiles(centres)))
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
        return Outcome({}, why, state=DenseState(Profiles(this.state.weighting.centres, distances)))
