"""Aggregators by name."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, Protocol

from aggregators.coordinator.coordinator import Coordinator
from aggregators.coordinator.handshake import HandshakeAggregator
from aggregators.dense import presets
from aggregators.dense.aggregator import DenseAggregator
from aggregators.dense.fedcrf import FedCRFAggregator
from aggregators.ensembles import ForestUnionAggregator, PredictionAverageAggregator
from aggregators.errors import AggregationError, printable
from aggregators.pipeline.aggregator import Aggregator
from aggregators.sdk import AppAggregator
from aggregators.sums.boosting import BoostingHistogramAggregator
from aggregators.sums.boosting_split import BoostingSplitAggregator
from aggregators.sums.calibration import CalibrationAggregator
from aggregators.sums.metrics import MetricsAggregator
from aggregators.sums.newton import LogisticNewtonAggregator

_KINDS: list[type[Aggregator[Any]]] = [
    presets.LinearCoefficientAggregator,
    presets.LinearSVMAggregator,
    presets.StateDictFedAvgAggregator,
    DenseAggregator,
    presets.DefaultAggregator,
    presets.FedAvgDeltaAggregator,
    presets.FedAdamDeltaAggregator,
    presets.FedYogiAggregator,
    presets.FedAdagradAggregator,
    presets.ScaffoldAggregator,
    presets.GradientStepAggregator,
    presets.MedianVectorAggregator,
    presets.TrimmedMeanVectorAggregator,
    presets.GeometricMedianAggregator,
    presets.KrumAggregator,
    presets.MultiKrumAggregator,
    presets.ClippedMeanAggregator,
    presets.FedOUIAggregator,
    presets.CrowdAggregator,
    FedCRFAggregator,
    LogisticNewtonAggregator,
    ForestUnionAggregator,
    PredictionAverageAggregator,
    BoostingSplitAggregator,
    BoostingHistogramAggregator,
    MetricsAggregator,
    CalibrationAggregator,
    HandshakeAggregator,
]
KINDS = {kind.name: kind for kind in _KINDS}


class Registrar(Protocol):
    """The SDK's `FedDBEngine` or `LocalFederatedRunner`."""

    def register_aggregator(self, aggregator: Any, key: str, /) -> Any: ...


def names() -> list[str]:
    """Every name that `create` knows and `register_all` registers."""
    return list(KINDS)


def create(name: str, **options: Any) -> Aggregator[Any]:
    """A new aggregator. The options are pinned: no client can change them."""
    if name not in KINDS:
        close = get_close_matches(str(name), KINDS, 1)
        fix = f"did you mean {close[0]}?" if close else f"choose from {', '.join(KINDS)}"
        raise AggregationError(f"there is no aggregator '{printable(name, 60)}'; {fix}")
    return KINDS[name](**options)


def every_aggregator(extra: Mapping[str, AppAggregator]) -> dict[str, AppAggregator]:
    return {**{name: create(name) for name in KINDS}, **extra}


def register_all(engine_or_runner: Registrar, extra: Mapping[str, AppAggregator] | None = None) -> None:
    """Register every aggregator, and the `extra` ones beside or in place of ours.

    None of them raises: a round that fails is broadcast with `status: "failed"` and its cause.
    """
    Coordinator(every_aggregator(extra or {})).register(engine_or_runner)
