"""Aggregators for FL-Net. What is listed in `__all__` is public; the modules inside are not."""

from aggregators.dense.aggregator import DenseAggregator
from aggregators.dense.fedcrf import FedCRFAggregator
from aggregators.dense.optimizers import Adagrad, Adam, Optimizer, Yogi
from aggregators.dense.presets import (
    CrowdAggregator,
    FedAdamDeltaAggregator,
    FedOUIAggregator,
    LinearCoefficientAggregator,
    LinearSVMAggregator,
    MedianVectorAggregator,
    StateDictFedAvgAggregator,
    TrimmedMeanVectorAggregator,
)
from aggregators.dense.rules import ClippedMean, GeometricMedian, Krum, Mean, Median, MultiKrum, Rule, TrimmedMean
from aggregators.dense.weightings import Crowd, FedOUI, Weighting
from aggregators.ensembles import ForestUnionAggregator
from aggregators.errors import AggregationError
from aggregators.payloads.envelope import Payload
from aggregators.payloads.fields import Options
from aggregators.payloads.packing import pack, unpack
from aggregators.pipeline.aggregator import Aggregator
from aggregators.pipeline.round import Outcome, Round
from aggregators.registry import create, names, register_all
from aggregators.sums.base import SumAggregator
from aggregators.sums.boosting_split import BoostingSplitAggregator

__all__ = [
    "Adagrad",
    "Adam",
    "AggregationError",
    "Aggregator",
    "BoostingSplitAggregator",
    "ClippedMean",
    "Crowd",
    "CrowdAggregator",
    "DenseAggregator",
    "FedAdamDeltaAggregator",
    "FedCRFAggregator",
    "FedOUI",
    "FedOUIAggregator",
    "ForestUnionAggregator",
    "GeometricMedian",
    "Krum",
    "LinearCoefficientAggregator",
    "LinearSVMAggregator",
    "Mean",
    "Median",
    "MedianVectorAggregator",
    "MultiKrum",
    "Optimizer",
    "Options",
    "Outcome",
    "Payload",
    "Round",
    "Rule",
    "StateDictFedAvgAggregator",
    "SumAggregator",
    "TrimmedMean",
    "TrimmedMeanVectorAggregator",
    "Weighting",
    "Yogi",
    "create",
    "names",
    "pack",
    "register_all",
    "unpack",
]
