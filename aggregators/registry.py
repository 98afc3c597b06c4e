"""Aggregators by name."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, Protocol

from aggregators.coordinator import Coordinator
from aggregators.dense import DenseAggregator
from aggregators.errors import AggregationError, printable
from aggregators.named import averaging
from aggregators.named.boosting_histogram import BoostingHistogramAggregator
from aggregators.named.boosting_split import BoostingSplitAggregator
from aggregators.named.calibration import CalibrationAggregator
from aggregators.named.ensembles import ForestUnionAggregator, PredictionAverageAggregator
from aggregators.named.fedcrf import FedCRFAggregator
from aggregators.named.handshake import HandshakeAggregator
from aggregators.named.metrics import MetricsAggregator
from aggregators.named.newton import LogisticNewtonAggregator
from aggregators.pipeline import Aggregator
from aggregators.sdk import AppAggregator

_KINDS: list[type[Aggregator[Any]]] = [
    averaging.LinearCoefficientAggregator,
    averaging.LinearSVMAggregator,
    averaging.StateDictFedAvgAggregator,
    DenseAggregator,
    averaging.DefaultAggregator,
    averaging.FedAvgDeltaAggregator,
    averaging.FedAdamDeltaAggregator,
    averaging.FedYogiAggregator,
    averaging.FedAdagradAggregator,
    averaging.ScaffoldAggregator,
    averaging.GradientStepAggregator,
    averaging.MedianVectorAggregator,
    averaging.TrimmedMeanVectorAggregator,
    averaging.GeometricMedianAggregator,
    averaging.KrumAggregator,
    averaging.MultiKrumAggregator,
    averaging.ClippedMeanAggregator,
    averaging.FedOUIAggregator,
    averaging.CrowdAggregator,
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
