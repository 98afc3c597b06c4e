"""A complete boosted model from summed histograms. An exchange grows one level of one tree, or of several at once."""

from collections.abc import Collection
from dataclasses import replace
from itertools import accumulate
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, StrictInt, model_validator

from aggregators.errors import PayloadError
from aggregators.kernels import boosting
from aggregators.kernels.boosting import ROWS
from aggregators.kernels.devices import Array
from aggregators.kernels.screening import resting_on_two
from aggregators.kernels.testimony import HistogramTestimony
from aggregators.payloads.envelope import AnyValues, ClientId, Payload, Samples, Wholes
from aggregators.payloads.fields import Count
from aggregators.pipeline.round import Outcome, Round
from aggregators.pipeline.screening import Case, Screens
from aggregators.pipeline.settings import Settings
from aggregators.pipeline.summing import Summands
from aggregators.pipeline.voting import Entry, agree, most
from aggregators.sums.base import SumAggregator, Sums, Total
from aggregators.sums.boosting_growth import MAX_STAGE_SHRINKAGE, BoostingOptions, Growth

_IMPOSSIBLE = "histograms: hold sums that no rows could give; check the gradients and their scale"
_UNEVEN = "histograms: every feature must add up to the same rows, and the root to n_samples"
#: Screening tests the labels at the roots of so many trees, since one tree may have drawn only weak features.
_EARLY_TREES = 8


class BoostingPayload(Payload):
    """Round 1 holds `bins`, `categorical` and `positives`; every later round holds `histograms`.

    Under another loss than the log-loss, `observed` and `expected` take the place of `positives`. The reply then has
    the ratio of their totals, of which the clients make the first score.
    """

    client_id: ClientId
    n_samples: Samples
    bins: Wholes | None = None
    categorical: AnyValues | None = None
    positives: Count | None = None
    observed: Annotated[StrictInt, Field(gt=-(2**62), lt=2**62)] | None = None
    expected: Annotated[StrictInt, Field(gt=0, lt=2**62)] | None = None
    histograms: Wholes | None = None

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if self.histograms is not None:
            return self
        bins, categorical = self.bins, self.categorical
        if bins is None or categorical is None or (self.positives is None and None in (self.observed, self.expected)):
            raise ValueError("bins, categorical and positives: send all three in round 1, and histograms after it")
        if bins.ndim != 1 or not len(bins) or bins.min() < 2 or bins.max() > boosting.MAX_BINS:
            raise ValueError(f"bins: must give each feature's number of bins, from 2 to {boosting.MAX_BINS}")
        if categorical.shape != bins.shape or not np.isin(categorical, (0, 1)).all():
            raise ValueError("categorical: must hold 0 or 1 for each feature")
        if (self.positives or 0) > self.n_samples:
            raise ValueError("positives: must not exceed n_samples")
        return self

    @property
    def start_sums(self) -> dict[str, Array]:
        names = ("observed", "expected") if self.positives is None else ("positives",)
        return {name: np.array(getattr(self, name)) for name in names}


class BoostingHistogramAggregator(Screens[BoostingPayload, Growth], SumAggregator[BoostingPayload, Growth]):
    """Gradient-boosted trees that equal the pooled ones. Broadcasts only splits and leaf values."""

    name = summed_as = "boosting_histogram"
    reads_in_threads = True
    schema = BoostingPayload
    families = ("histograms",)
    setup = ("bins",)
    option_kinds = (BoostingOptions,)
    needs_state = screens = True

    def starts_a_run(self, payloads: list[BoostingPayload]) -> bool:
        return most(payload.histograms is None for payload in payloads)

    def admit(self, payload: BoostingPayload, settings: Settings, state: Growth | None) -> None:
        options = settings[BoostingOptions]
        if state is None:
            self._admit_set_up(payload, options)
            return
        if not state.growing:
            raise PayloadError("round: the model is complete; send round 1 to start a new run")
        if payload.n_samples > state.rows.get(str(payload.client_id), payload.n_samples):
            raise PayloadError("n_samples: is more than this client had at the start; keep its rows for the whole run")
        shape: tuple[int, ...] = (sum(state.cells), 3)
        if options.parallel_trees == 1:
            nodes = len(state.stage[0].asked)
            shape = (nodes, shape[0] // nodes, 3)
        if payload.histograms is None or payload.histograms.shape != shape:
            raise PayloadError(f"histograms: must have shape {shape}, for the nodes and features that were asked for")
        if state.subtracts and str(payload.client_id) not in state.parents:
            raise PayloadError("histograms: this client missed a level of this tree; it rejoins with the next tree")
        if state.interrupted:
            return
        fewest, sent_rows = options.min_bin_rows, payload.histograms[..., ROWS]
        if np.any((sent_rows > 0) & (sent_rows < fewest)):
            raise PayloadError(f"histograms: hold bins of under min_bin_rows={fewest} rows; send those as 0")
        super().admit(payload, settings, state)

    def _admit_set_up(self, payload: BoostingPayload, options: BoostingOptions) -> None:
        if payload.histograms is not None:
            raise PayloadError("histograms: round 1 takes bins, categorical and positives instead")
        if (payload.positives is None) != (options.gradient_bound > 1):
            raise PayloadError("positives: send it if gradient_bound is 1, and else observed and expected")
        assert payload.bins is not None
        features, most_numbers = len(payload.bins), self.limits.max_elements
        numbers = 3 * options.width(features) * options.features_a_tree(features) * payload.bins.mean()
        if numbers > most_numbers:
            raise PayloadError(
                f"bins: the roots' histograms would be past max_elements={most_numbers}; "
                "lower parallel_trees or colsample"
            )

    def sums(self, payload: BoostingPayload, state: Growth | None) -> dict[Any, Array]:
        if state is None or payload.histograms is None:
            return {name: value.astype(np.float64) for name, value in payload.start_sums.items()}
        # Many clients' sums could overflow int64. float64 is exact up to 500 million rows.
        return {"level": state.level_of(str(payload.client_id), payload.histograms).astype(np.float64)}

    def check(self, sums: Sums, state: Growth | None) -> None:
        if state is None:
            return
        level, trees, options = sums["level"], state.growing.values(), sums.settings[BoostingOptions]
        if level[:, ROWS].max() > sums.n_samples or not boosting.is_possible(level, options.gradient_bound):
            raise PayloadError(_IMPOSSIBLE)
        totals = np.add.reduceat(level, state.starts.ravel()).reshape(*state.starts.shape, 3)
        first_nodes = [0, *accumulate(len(tree.open) for tree in trees)][:-1]
        if np.add.reduceat(totals[..., ROWS], first_nodes).max() > sums.n_samples:
            raise PayloadError(_UNEVEN)
        if options.min_bin_rows > 1:
            return
        # Every root holds all rows, with the same gradients.
        roots = all(tree.asked == [0] for tree in trees)
        if (totals != (totals[0, 0] if roots else totals[:, :1])).any() or (
            roots and totals[0, 0, ROWS] != sums.n_samples
        ):
            raise PayloadError(_UNEVEN)

    def summands(self, payload: BoostingPayload, settings: Settings, first: bool) -> Summands:
        if payload.histograms is not None:
            if not boosting.is_possible(payload.histograms, settings[BoostingOptions].gradient_bound):
                raise PayloadError(_IMPOSSIBLE)
            return Summands({"histograms": payload.histograms})
        public = {name: getattr(payload, name).tolist() for name in ("bins", "categorical")}
        return Summands(payload.start_sums, public)

    def from_total(self, total: Summands) -> dict[str, Any]:
        return {**total.public, **{name: array if array.ndim else int(array) for name, array in total.arrays.items()}}

    def state_after_departure(self, state: Growth) -> Growth:
        return replace(state, interrupted=state.subtracts)

    def reconcile(self, entries: list[Entry[BoostingPayload]], state: Growth | None) -> None:
        if state is None:
            fields = ("bins", "categorical")
            agree({e: {name: getattr(e.payload, name).tolist() for name in fields} for e in entries}, "bins")

    def training_round(self, this: Round[BoostingPayload, Growth]) -> int:
        return max(this.number - 1, 1) if this.state else 0

    def case(self, this: Round[BoostingPayload, Growth]) -> Case:
        assert this.state is not None
        growth, trees = this.state, list(this.state.growing.values())
        levels = (growth.levels_of(str(p.client_id), np.asarray(p.histograms)).values() for p in this.payloads)
        histograms = np.array([np.concatenate([level.reshape(-1, 3) for level in own]) for own in levels])
        features = np.concatenate([np.tile(tree.features, len(tree.open)) for tree in trees])
        bins, penalty = growth.bins[features], max(this.settings[BoostingOptions].penalty, 1)
        testimony = HistogramTestimony(this.sizes, histograms, bins, len(trees[0].features), len(trees), penalty)
        if trees[0].asked != [0]:
            return Case(testimony, early=False)
        if growth.positives.keys() >= set(this.ids):
            testimony.event_rates = np.array([growth.positives[name] / growth.rows[name] for name in this.ids])
        # At the roots, a cell is a whole bin. One that cannot fill a leaf does little, so it is not listed.
        places = np.split(np.arange(growth.bins.sum()), np.cumsum(growth.bins)[:-1])
        cells = np.concatenate([places[feature] for feature in features.tolist()])
        unchecked = cells[resting_on_two(histograms[..., ROWS], boosting.MIN_LEAF_ROWS - 1)]
        return Case(testimony, growth.finished < _EARLY_TREES, unchecked)

    def state_after_drop(self, state: Growth, remaining: Collection[str]) -> Growth:
        """The dropped clinic had a part in the base score. While no tree is finished, the model can start again."""
        counted = [name for name in remaining if name in state.positives]
        if state.finished or not counted:
            return state
        counts = sum(state.positives[name] for name in counted), int(sum(state.rows[name] for name in counted))
        return replace(state, stage=(), restart=counts)

    def combine(self, this: Round[BoostingPayload, Growth]) -> Outcome[Growth]:
        first, growth = this.payloads[0], this.state
        if growth is None:
            assert first.bins is not None
            positives = {str(one.client_id): one.positives for one in this.payloads if one.positives is not None}
            growth = Growth(first.bins.copy(), np.asarray(first.categorical) == 1, positives=positives)
        growth = replace(growth, rows=dict(zip(this.ids, this.sizes.tolist(), strict=True)) | growth.rows)
        outcome = super().combine(replace(this, state=growth))
        if outcome.state and outcome.state.subtracts:
            levels = {
                name: growth.levels_of(name, np.asarray(payload.histograms))
                for name, payload in zip(this.ids, this.payloads, strict=True)
            }
            outcome.state = replace(outcome.state, parents=levels)
        return outcome

    def finalize(self, total: Total, state: Growth | None) -> Outcome[Growth]:
        assert state is not None
        options, notes = total.settings[BoostingOptions], []
        out_of_exchanges = total.round >= options.exchanges
        fields: dict[str, Any] = {}
        levels: list[dict[str, Any]] = [{"splits": [], "leaves": []} for _ in state.stage]
        if state.restart or "positives" in total or "observed" in total:
            rows, width = total.n_samples, options.width(len(state.bins))
            if "observed" in total:
                fields["start_ratio"] = total["observed"] / total["expected"]
            else:
                positives, rows = state.restart or (int(total["positives"]), rows)
                fields["base_score"] = np.log(max(positives, 0.5) / max(rows - positives, 0.5))
            if state.restart:
                fields["restart"] = True
            growth = replace(state, shrinkage=options.shrinkage(rows, width), restart=None)
            if options.learning_rate and options.learning_rate * width > MAX_STAGE_SHRINKAGE:
                notes.append(
                    f"{width} trees at once with learning_rate={options.learning_rate:g} may overshoot; "
                    f"lower learning_rate to {MAX_STAGE_SHRINKAGE / width:.2g}, or lower parallel_trees"
                )
        else:
            stage, summed = list(state.stage), state.by_tree(total["level"])
            for place, tree in state.growing.items():
                stage[place], levels[place] = state.grown(tree, summed[place], options, out_of_exchanges)
            growth = replace(state, stage=tuple(stage))
        fields["tree_done"] = bool(growth.stage) and not growth.growing
        enough = growth.finished + len(growth.stage) == options.n_trees
        fields["done"] = not growth.growing and (out_of_exchanges or enough)
        if not growth.growing and not fields["done"]:
            growth = growth.at_next_stage(options)
        requests = [{"nodes": tree.asked, "features": tree.features} for tree in growth.stage]
        if options.parallel_trees > 1:
            fields |= {"levels": levels, "requests": requests}
        else:
            fields |= levels[0] if levels else {"splits": [], "leaves": []}
            fields["request"] = requests[0] if requests else {"nodes": [], "features": []}
        return Outcome(fields, state=growth, notes=notes)
