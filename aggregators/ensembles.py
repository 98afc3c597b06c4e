"""Aggregators for models that cannot be averaged: join their trees, or their predictions."""

from typing import Literal, Self

from pydantic import Field, model_validator

from aggregators.dense.stack import Stack, split
from aggregators.kernels.devices import CPU
from aggregators.kernels.mean import shares, weighted_sum
from aggregators.payloads.codec import Tensor, commonest_form
from aggregators.payloads.envelope import Layout, Payload, Samples, Screened
from aggregators.payloads.fields import Fraction, Options, PositiveCount
from aggregators.payloads.trees import Trees
from aggregators.pipeline.aggregator import Aggregator
from aggregators.pipeline.round import BY_SIZE, Outcome, Round
from aggregators.pipeline.settings import Cap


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


class ForestUnionAggregator(Aggregator[ForestPayload]):
    """One forest of all clients' trees. A client's trees split its weight, so more of them buy nothing.

    Args:
        **options: `max_weight`, and those of every `Aggregator`.

    >>> leaf = {"left": [-1], "right": [-1], "feature": [-2], "threshold": [0], "probability": [0.1]}
    >>> payloads = [{"n_samples": 50, "n_features": 1, "trees": [leaf] * count} for count in (1, 2)]
    >>> sorted(member["weight"] for member in ForestUnionAggregator().aggregate(payloads)["forest"])
    [0.25, 0.25, 0.5]
    """

    name = "forest_union"
    reads_in_threads = True
    schema = ForestPayload
    families = ("trees",)
    option_kinds = (Cap,)

    def combine(self, this: Round[ForestPayload]) -> Outcome:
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
        why = f"{BY_SIZE}, split evenly among its trees"
        return Outcome(fields, why, weights, signals=signals, notes=notes, usual_weights=weights)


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
