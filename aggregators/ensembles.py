"""Aggregators for models that cannot be averaged: join their trees, or their predictions."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from aggregators.dense.stack import Stack, split
from aggregators.errors import PayloadError
from aggregators.kernels.devices import CPU, Array
from aggregators.kernels.mean import shares, weighted_sum
from aggregators.kernels.newton import is_possible_hessian
from aggregators.kernels.screening import resting_on_two
from aggregators.kernels.testimony import ForestTestimony
from aggregators.payloads.codec import Decoder, Tensor, commonest_form
from aggregators.payloads.envelope import Bounded, Layout, Payload, Reals, Samples, Screened
from aggregators.payloads.fields import Fraction, Options, PositiveCount, validated
from aggregators.payloads.trees import LEAF, Trees
from aggregators.pipeline.aggregator import Aggregator
from aggregators.pipeline.contract import Contract
from aggregators.pipeline.round import BY_SIZE, Outcome, Round
from aggregators.pipeline.screening import SCREEN, Case, Screens, mode_of
from aggregators.pipeline.settings import Cap, Settings


class ForestPayload(Payload):
    n_samples: Samples
    n_features: PositiveCount
    trees: Trees

    @model_validator(mode="after")
    def _features_are_known(self) -> Self:
        for index, tree in enumerate(self.trees):
            if tree.features_used > self.n_features:
                raise ValueError(f"trees.{index}: feature must be below n_features")
        return self

    def layout(self) -> Layout:
        return {"n_features": str(self.n_features)}


class GroveFitPayload(Payload):
    """A screened forest's round 2: how each grove, which is one client's trees, fits this client's rows."""

    n_features: PositiveCount
    grove_gradient: Reals
    grove_hessian: Reals
    information: Annotated[Bounded, Field(gt=0)]

    def layout(self) -> Layout:
        return {"n_features": str(self.n_features)}


@dataclass(frozen=True)
class Groves:
    """What round 1 of a screened forest leaves for round 2. Each field has a line for each grove."""

    owners: list[str]
    sizes: Array
    trees: list[int]
    #: The columns on which the trees of only one or two clients split.
    unchecked: Array
    judged: bool = False

    @classmethod
    def of(cls, this: Round[ForestPayload, Any]) -> "Groves":
        splits = [
            np.concatenate([tree.feature.values[tree.left.values != LEAF] for tree in payload.trees]).astype(np.int64)
            for payload in this.payloads
        ]
        columns = np.unique(np.concatenate(splits))
        counts = np.array([np.bincount(columns.searchsorted(own), minlength=len(columns)) for own in splits])
        trees = [len(payload.trees) for payload in this.payloads]
        # A column that is split on less than once in ten trees does little.
        return cls(this.ids, this.sizes, trees, columns[resting_on_two(counts, sum(trees) / 10)])

    def places(self, owners: Collection[str]) -> list[int]:
        return [self.owners.index(owner) for owner in owners]


_BY_TREE = f"{BY_SIZE}, split evenly among its trees"


class ForestUnionAggregator(Screens[Any, Groves]):
    """One forest of all clients' trees. A client's trees split its weight, so more of them buy nothing.

    Args:
        **options: `max_weight`, `screen`, and those of every `Aggregator`.

    >>> leaf = {"left": [-1], "right": [-1], "feature": [-2], "threshold": [0], "probability": [0.1]}
    >>> payloads = [{"n_samples": 50, "n_features": 1, "trees": [leaf] * count} for count in (1, 2)]
    >>> sorted(member["weight"] for member in ForestUnionAggregator().aggregate(payloads)["forest"])
    [0.25, 0.25, 0.5]
    """

    name = "forest_union"
    reads_in_threads = screens = True
    schema = ForestPayload
    families = ("trees",)
    option_kinds = (Cap,)

    def contract(self, wishes: Mapping[str, Any]) -> Contract:
        """Trees can be judged only on rows. So under screening they are set-up, and the clients' verdicts follow."""
        contract = super().contract(wishes)
        return contract if contract.options.get(SCREEN, "off") == "off" else replace(contract, setup=("trees",))

    def read(self, raw: Mapping[Any, Any], decoder: Decoder) -> tuple[Any, Collection[str]]:
        if "grove_gradient" in raw and "trees" not in raw:
            return validated(GroveFitPayload, raw, decoder), GroveFitPayload.model_fields
        return super().read(raw, decoder)

    def admit(self, payload: Any, settings: Settings, state: Groves | None) -> None:
        super().admit(payload, settings, state)
        if state is None:
            if isinstance(payload, GroveFitPayload):
                raise PayloadError(
                    "trees: are missing; send them in round 1, with the option screen if round 2 follows"
                )
            return
        if state.judged:
            raise PayloadError("round: the forest is complete; send round 1 to start a new run")
        if not isinstance(payload, GroveFitPayload):
            raise PayloadError(
                "trees: round 2 of a screened forest takes grove_gradient, grove_hessian and information"
            )
        if str(payload.client_id) not in state.owners:
            raise PayloadError("client_id: this client's trees were missing or set aside in the first exchange")
        groves = len(state.owners)
        if payload.grove_gradient.shape != (groves,) or payload.grove_hessian.shape != (groves, groves):
            raise PayloadError(f"grove_gradient and grove_hessian: must have {groves} lines, one for each grove")
        if not is_possible_hessian(payload.grove_hessian):
            raise PayloadError("grove_hessian: must be symmetric and positive semi-definite, as Z'Z is")

    def training_round(self, this: Round[Any, Groves]) -> int:
        return 1 if this.state else 0

    def case(self, this: Round[GroveFitPayload, Groves]) -> Case:
        assert this.state is not None
        places, payloads = this.state.places(this.ids), this.payloads
        gradients = np.array([payload.grove_gradient[places] for payload in payloads])
        hessians = np.array([payload.grove_hessian[np.ix_(places, places)] for payload in payloads])
        information = np.array([payload.information for payload in payloads])
        testimony = ForestTestimony(this.state.sizes[places], gradients, hessians, information)
        return Case(testimony, early=True, unchecked=this.state.unchecked)

    def _reweighed(self, this: Round[GroveFitPayload, Groves], groves: Groves) -> Outcome[Groves]:
        """The clients have the trees already, so the reply holds only the weight of each."""
        places, notes = groves.places(this.ids), []
        kept = sorted(places) if mode_of(this.settings) == "drop" else list(range(len(groves.owners)))
        if absent := len(kept) - len(places):
            notes.append(f"the trees of {absent} of the clinics stay in unscreened, since they sent no usable verdict")
        weights = np.zeros(len(groves.owners))
        weights[kept], capped = this.settings[Cap].apply(shares(groves.sizes[kept]))
        fields = {"tree_weights": np.repeat(weights / groves.trees, groves.trees)}
        own, state = weights[places], replace(groves, judged=True)
        return Outcome(fields, _BY_TREE, own, state, notes=notes + capped, usual_weights=own)

    def combine(self, this: Round[Any, Groves]) -> Outcome[Groves]:
        if this.state is not None:
            return self._reweighed(this, this.state)
        weights, notes = this.settings[Cap].apply(shares(this.sizes))
        form = commonest_form(payload.trees[0].left for payload in this.payloads)
        forest = [
            {"tree": tree.tensors(form), "weight": weight / len(payload.trees)}
            for payload, weight in zip(this.payloads, weights, strict=True)
            for tree in payload.trees
        ]
        signals = {
            "size_share": shares(this.sizes),
            "trees": [len(payload.trees) for payload in this.payloads],
        }
        fields = {"forest": forest, "n_features": this.payloads[0].n_features}
        groves = None if mode_of(this.settings) == "off" else Groves.of(this)
        if groves:
            fields["groves"] = groves.trees
        return Outcome(fields, _BY_TREE, weights, groves, signals, notes, usual_weights=weights)


class PredictionPayload(Payload):
    n_samples: Samples
    predictions: Screened

    @model_validator(mode="after")
    def _are_probabilities(self) -> Self:
        if not self.predictions.values.size or not self.predictions.within(0, 1):
            raise ValueError("predictions: must be probabilities or votes, from 0 to 1")
        return self

    def layout(self) -> Layout:
        return {"predictions": f"of shape {self.predictions.values.shape}"}


class Voting(Options):
    method: Literal["probability", "vote"] = Field("probability", description="average them, or count votes")
    threshold: Fraction = Field(0.5, description="the probability from which a client votes yes")


class PredictionAverageAggregator(Aggregator[PredictionPayload]):
    """The weighted mean probability, or the weighted share of yes votes, on rows that all clients have."""

    name = "prediction_average"
    schema = PredictionPayload
    option_kinds = (Cap, Voting)
    trains = False

    def combine(self, this: Round[PredictionPayload]) -> Outcome:
        weights, notes = this.settings[Cap].apply(shares(this.sizes))
        voting = this.settings[Voting]

        def ballot(sent: Tensor) -> Tensor:
            values = sent.values >= voting.threshold if voting.method == "vote" else sent.values
            return Tensor(values, sent.dtype if sent.kind == "float" else "float64", sent.form)

        models = Stack([{"predictions": ballot(payload.predictions)} for payload in this.payloads])
        mean = weighted_sum(models.columns(CPU, None), weights).clip(0, 1)
        return Outcome(
            split(mean, models.floats),
            BY_SIZE,
            weights,
            signals={"size_share": shares(this.sizes)},
            notes=notes,
        )
