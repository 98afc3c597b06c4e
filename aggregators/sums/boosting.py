"""A complete boosted model, grown one tree level an exchange from summed histograms."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, model_validator

from aggregators.errors import PayloadError
from aggregators.kernels import boosting
from aggregators.kernels.boosting import ROWS
from aggregators.kernels.devices import Array
from aggregators.payloads.envelope import AnyValues, ClientId, Payload, Samples, Wholes
from aggregators.payloads.fields import Count, NonNegative, Options, PositiveCount, Real
from aggregators.pipeline.round import Outcome, Round
from aggregators.pipeline.settings import Settings
from aggregators.pipeline.summing import Summands
from aggregators.pipeline.voting import Entry, agree, most
from aggregators.sums.base import SumAggregator, Sums, Total

Share = Annotated[Real, Field(gt=0, le=1)]


class BoostingOptions(Options):
    exchanges: Annotated[Count, Field(ge=2)] = Field(500, description="to fit the model into, set-up included")
    n_trees: PositiveCount | None = Field(None, description="stop early after so many trees")
    max_depth: Annotated[PositiveCount, Field(le=10)] = Field(4, description="levels of a tree")
    learning_rate: Share | None = Field(None, description="shrinkage; from the rows and exchanges if unset")
    penalty: NonNegative = Field(100.0, alias="lambda", description="the L2 penalty on leaf values")
    gamma: NonNegative = Field(0.0, description="the cost of a split")
    min_child_weight: NonNegative = Field(1.0, description="the least summed Hessian in a leaf")
    min_leaf_rows: Annotated[Count, Field(ge=boosting.MIN_LEAF_ROWS)] = Field(
        20, description="the fewest rows in a leaf"
    )
    colsample: Share = Field(0.4, description="the share of features that each tree may use")
    min_bin_rows: Count = Field(0, description="clients hold back bins with fewer rows")
    seed: Count = Field(0, description="of the column sampling")

    def shrinkage(self, rows: float) -> float:
        """`learning_rate`, or else a default.

        The trees' summed shrinkage should grow slowly with the rows, so each of fewer trees takes a longer step.
        """
        trees = min(self.n_trees or np.inf, (self.exchanges - 1) / self.max_depth)
        return self.learning_rate or float(min(0.5, 12 * (rows / 80_000) ** 0.3 / trees))


class BoostingPayload(Payload):
    """Round 1 holds `bins`, `categorical` and `positives`; every later round holds `histograms`."""

    client_id: ClientId
    n_samples: Samples
    bins: Wholes | None = None
    categorical: AnyValues | None = None
    positives: Count | None = None
    histograms: Wholes | None = None

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if self.histograms is not None:
            return self
        bins, categorical = self.bins, self.categorical
        if bins is None or categorical is None or self.positives is None:
            raise ValueError("bins, categorical and positives: send all three in round 1, and histograms after it")
        if bins.ndim != 1 or not len(bins) or bins.min() < 2 or bins.max() > boosting.MAX_BINS:
            raise ValueError(f"bins: must give each feature's number of bins, from 2 to {boosting.MAX_BINS}")
        if categorical.shape != bins.shape or not np.isin(categorical, (0, 1)).all():
            raise ValueError("categorical: must hold 0 or 1 for each feature")
        if self.positives > self.n_samples:
            raise ValueError("positives: must not exceed n_samples")
        return self


@dataclass(frozen=True)
class Growth:
    """The tree being grown. Node i's children are 2i + 1 and 2i + 2."""

    bins: Array
    categorical: Array
    shrinkage: float = 0.0
    trees: int = 0
    features: Array = field(default_factory=lambda: np.zeros(0, int))
    #: The nodes of this level, each with the value it takes if it is not split.
    open: dict[int, float] = field(default_factory=dict)
    #: The nodes whose histograms the clients send. The others are a parent's less a sibling's.
    asked: list[int] = field(default_factory=list)
    #: The last level's histograms. A client may drop out between levels, so they are kept by client, and not summed.
    parents: dict[str, dict[int, Array]] = field(default_factory=dict)
    #: Whether the parents' histograms are totals that hold a departed client's rows, so the tree can grow no further.
    interrupted: bool = False

    def at_next_root(self, options: BoostingOptions) -> "Growth":
        count = max(round(options.colsample * len(self.bins)), 1)
        features = np.random.default_rng([options.seed, self.trees]).permutation(len(self.bins))[:count]
        return replace(self, features=np.sort(features), open={0: 0.0}, asked=[0], parents={}, interrupted=False)

    def level_of(self, payload: BoostingPayload) -> dict[int, Array]:
        """One client's histograms of all open nodes."""
        assert payload.histograms is not None
        sent = dict(zip(self.asked, payload.histograms, strict=True))
        parents = self.parents.get(str(payload.client_id), {})
        return {
            node: sent[node].copy() if node in sent else parents[(node - 1) // 2] - sent[node + (1 if node % 2 else -1)]
            for node in self.open
        }


class BoostingHistogramAggregator(SumAggregator[BoostingPayload, Growth]):
    """Gradient-boosted trees that equal the pooled ones. Broadcasts only splits and leaf values."""

    name = "boosting_histogram"
    schema = BoostingPayload
    families = ("histograms",)
    setup = ("bins",)
    option_kinds = (BoostingOptions,)
    needs_state = True

    def starts_a_run(self, payloads: list[BoostingPayload]) -> bool:
        return most(payload.histograms is None for payload in payloads)

    def admit(self, payload: BoostingPayload, settings: Settings, state: Growth | None) -> None:
        if state is None:
            if payload.histograms is not None:
                raise PayloadError("histograms: round 1 takes bins, categorical and positives instead")
            return
        if not state.open:
            raise PayloadError("round: the model is complete; send round 1 to start a new run")
        shape = (len(state.asked), int(state.bins[state.features].sum()), 3)
        if payload.histograms is None or payload.histograms.shape != shape:
            raise PayloadError(f"histograms: must have shape {shape}, for the nodes and features that were asked for")
        if len(state.asked) < len(state.open) and str(payload.client_id) not in state.parents:
            raise PayloadError("histograms: this client missed a level of this tree; it rejoins with the next tree")
        if state.interrupted:
            return
        fewest, sent_rows = settings[BoostingOptions].min_bin_rows, payload.histograms[..., ROWS]
        if np.any((sent_rows > 0) & (sent_rows < fewest)):
            raise PayloadError(f"histograms: hold bins of under min_bin_rows={fewest} rows; send those as 0")
        super().admit(payload, settings, state)

    def sums(self, payload: BoostingPayload, state: Growth | None) -> dict[str, Array]:
        if state is None or payload.histograms is None:
            return {"positives": np.array(payload.positives)}
        # Many clients' sums could overflow int64. float64 is exact up to 500 million rows.
        return {"level": np.array(list(state.level_of(payload).values()), dtype=np.float64)}

    def check(self, sums: Sums, state: Growth | None) -> None:
        if state is None:
            return
        level, bins = sums["level"], state.bins[state.features]
        if level[..., ROWS].max() > sums.n_samples or not boosting.is_possible(level):
            raise PayloadError("histograms: hold sums that no rows could give; check the gradients and their scale")
        totals = np.add.reduceat(level, np.cumsum(bins) - bins, axis=1)
        rows = totals[..., ROWS].sum(axis=0)
        uneven = np.ptp(totals, axis=1).any() or (state.asked == [0] and rows[0] != sums.n_samples)
        holds_bins_back = sums.settings[BoostingOptions].min_bin_rows > 1
        if rows.max() > sums.n_samples or (uneven and not holds_bins_back):
            raise PayloadError("histograms: every feature must add up to the same rows, and the root to n_samples")

    def summands(self, payload: BoostingPayload, settings: Settings, first: bool) -> Summands:
        if payload.histograms is not None:
            if not boosting.is_possible(payload.histograms):
                raise PayloadError("histograms: hold sums that no rows could give; check the gradients and their scale")
            return Summands({"histograms": payload.histograms})
        public = {name: getattr(payload, name).tolist() for name in ("bins", "categorical")}
        return Summands({"positives": np.array(payload.positives)}, public)

    def from_total(self, total: Summands) -> dict[str, Any]:
        return {**total.public, **total.arrays}

    def state_after_departure(self, state: Growth) -> Growth:
        return replace(state, interrupted=len(state.asked) < len(state.open))

    def reconcile(self, entries: list[Entry[BoostingPayload]], state: Growth | None) -> None:
        if state is None:
            fields = ("bins", "categorical")
            agree({e: {name: getattr(e.payload, name).tolist() for name in fields} for e in entries}, "bins")

    def combine(self, this: Round[BoostingPayload, Growth]) -> Outcome[Growth]:
        first, growth = this.payloads[0], this.state
        if growth is None:
            assert first.bins is not None
            growth = Growth(first.bins.copy(), np.asarray(first.categorical) == 1)
        outcome = super().combine(replace(this, state=growth))
        if this.state and outcome.state and outcome.state.asked != [0]:
            levels = {name: growth.level_of(payload) for name, payload in zip(this.ids, this.payloads, strict=True)}
            outcome.state = replace(outcome.state, parents=levels)
        return outcome

    def finalize(self, total: Total, state: Growth | None) -> Outcome[Growth]:
        assert state is not None
        options = total.settings[BoostingOptions]
        fields: dict[str, Any] = {"splits": [], "leaves": []}
        if "positives" in total:
            rows, positives = total.n_samples, int(total["positives"])
            fields["base_score"] = np.log(max(positives, 0.5) / max(rows - positives, 0.5))
            growth = replace(state, shrinkage=options.shrinkage(rows))
        else:
            growth = _grow_level(total, state, fields)
        fields["tree_done"] = "level" in total and not growth.open
        fields["done"] = not growth.open and (total.round >= options.exchanges or growth.trees == options.n_trees)
        if not growth.open and not fields["done"]:
            growth = growth.at_next_root(options)
        fields["request"] = {"nodes": growth.asked, "features": growth.features}
        return Outcome(fields, state=growth)


def _grow_level(total: Total, growth: Growth, fields: dict[str, Any]) -> Growth:
    """Split each open node or make it a leaf, and add both to `fields`."""
    options = total.settings[BoostingOptions]
    bins = growth.bins[growth.features]
    depth = (min(growth.open) + 1).bit_length()
    last = depth >= options.max_depth or total.round >= options.exchanges
    leaves, children, asked = {}, {}, []
    for (node, value), histogram in zip(growth.open.items(), boosting.by_feature(total["level"], bins), strict=True):
        split = boosting.best_split(
            histogram,
            growth.categorical[growth.features],
            options.penalty,
            options.gamma,
            options.min_child_weight,
            options.min_leaf_rows,
        )
        if split is None or growth.interrupted:
            sums = max(histogram.sum(axis=1), key=lambda sums: sums[ROWS])
            unsplit_root = node == 0 and sums[ROWS] >= options.min_leaf_rows
            leaves[node] = boosting.leaf_value(sums, options.penalty) if unsplit_root else value
            continue
        left_bins = split.left_bins[split.left_bins < bins[split.feature]]
        fields["splits"].append({"node": node, "feature": growth.features[split.feature], "left_bins": left_bins})
        left, right = 2 * node + 1, 2 * node + 2
        children[left], children[right] = (boosting.leaf_value(s, options.penalty) for s in (split.left, split.right))
        # Subtraction needs whole histograms, so it is off while clients hold bins back.
        smaller = left if split.left[ROWS] <= split.right[ROWS] else right
        asked += [smaller] if options.min_bin_rows <= 1 else [left, right]
    if last:
        leaves, children, asked = leaves | children, {}, []
    fields["leaves"] = [{"node": node, "value": growth.shrinkage * value} for node, value in leaves.items()]
    return replace(growth, trees=growth.trees + (not children), open=children, asked=asked)
