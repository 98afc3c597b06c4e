"""Aggregators by name."""

import inspect
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, Protocol

from aggregators.coordinator.coordinator import Coordinator
from aggregators.coordinator.drafts import Draft
from aggregators.coordinator.handshake import HandshakeAggregator
from aggregators.dense import presets
from aggregators.dense.aggregator import DenseAggregator
from aggregators.dense.fedcrf import FedCRFAggregator
from aggregators.dense.rules import Rule
from aggregators.ensembles import ForestUnionAggregator, PredictionAverageAggregator
from aggregators.errors import AggregationError, printable
from aggregators.pipeline.aggregator import Aggregator
from aggregators.sums.base import SumAggregator
from aggregators.sums.boosting import BoostingHistogramAggregator
from aggregators.sums.boosting_split import BoostingSplitAggregator
from aggregators.sums.calibration import CalibrationAggregator
from aggregators.sums.metrics import MetricsAggregator
from aggregators.sums.newton import LogisticNewtonAggregator

_KINDS: list[type[Aggregator[Any, Any]]] = [
    presets.LinearCoefficientAggregator,
    presets.LinearSVMAggregator,
    presets.StateDictFedAvgAggregator,
    DenseAggregator,
    presets.DefaultAggregator,
    presets.FedAvgDeltaAggregator,
    presets.FedAvgMAggregator,
    presets.QFedAvgAggregator,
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
    presets.BulyanAggregator,
    presets.ClippedMeanAggregator,
    presets.CenteredClippingAggregator,
    presets.FedOUIAggregator,
    presets.CrowdAggregator,
    FedCRFAggregator,
    SumAggregator,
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
    """Every name that `create` knows and `register_all` registers.

    >>> "median" in names()
    True
    """
    return list(KINDS)


def create(name: str, **options: Any) -> Aggregator[Any, Any]:
    """A new aggregator.

    Args:
        name: One of `names()`.
        **options: Its options and limits. They are pinned: no client can change them.

    >>> create("krum", f=2)
    KrumAggregator(rule='krum', f=2)
    """
    if name not in KINDS:
        close = get_close_matches(str(name), KINDS, 1)
        fix = f"did you mean {close[0]}?" if close else f"choose from {', '.join(KINDS)}"
        raise AggregationError(f"there is no aggregator '{printable(name, 60)}'; {fix}")
    return KINDS[name](**options)


def is_factory(thing: Any) -> bool:
    """Whether it is a class or a function without arguments, as opposed to an aggregator or a rule."""
    if isinstance(thing, type) or not callable(thing) or hasattr(thing, "aggregate"):
        return isinstance(thing, type)
    try:
        inspect.signature(thing).bind()
    except (TypeError, ValueError):
        return False
    return True


def as_aggregator(own: Any) -> Aggregator[Any, Any]:
    """Whatever a team has written, as one of our aggregators. Past this door, nothing asks where it came from."""
    if isinstance(own, Aggregator):
        own.require_initialized()
        return own
    if not isinstance(own, type):
        if hasattr(own, "server_half"):  # a method, whose other half runs at the clinics
            return as_aggregator(own.server_half())
        if callable(getattr(own, "aggregate", None)):
            return Draft(own)
        if isinstance(own, Rule) or callable(own):
            return DenseAggregator(rule=own)
    raise AggregationError("give an instance with an aggregate method, such as MyAggregator(), or a rule function")


def every_aggregator(extra: Mapping[str, Any]) -> dict[str, Aggregator[Any, Any]]:
    found = {name: create(name) for name in KINDS}
    for name, own in extra.items():
        try:
            found[name] = as_aggregator(own)
        except AggregationError as error:
            raise AggregationError(f"{printable(name)}: {error}") from None
    return found


def register_all(engine_or_runner: Registrar, extra: Mapping[str, Any] | None = None) -> None:
    """Register every aggregator with the SDK. None of them raises: a failed round is broadcast with its cause.

    Args:
        engine_or_runner: The SDK's `FedDBEngine` or `LocalFederatedRunner`.
        extra: A team's aggregators or rule functions by name, beside ours or in place of them.

    >>> class Engine(dict):
    ...     def register_aggregator(self, aggregator, name):
    ...         self[name] = aggregator
    >>> register_all(engine := Engine(), {"largest": lambda updates, weights: updates.max(axis=0)})
    >>> engine["largest"].aggregate([{"n_samples": 1, "vector": [value]} for value in (3, 5)])["vector"]
    [5.0]
    """
    Coordinator(every_aggregator(extra or {})).register(engine_or_runner)
