"""Aggregators for FL-Net. What is listed in `__all__` is public; the modules inside are not."""

from aggregators.dense import DenseAggregator
from aggregators.errors import AggregationError
from aggregators.named.averaging import (
    CrowdAggregator,
    FedAdamDeltaAggregator,
    FedOUIAggregator,
    LinearCoefficientAggregator,
    LinearSVMAggregator,
    MedianVectorAggregator,
    StateDictFedAvgAggregator,
    TrimmedMeanVectorAggregator,
)
from aggregators.named.boosting_split import BoostingSplitAggregator
from aggregators.named.ensembles import ForestUnionAggregator
from aggregators.named.fedcrf import FedCRFAggregator
from aggregators.parts.optimizers import Adagrad, Adam, Yogi
from aggregators.parts.rules import ClippedMean, GeometricMedian, Krum, Mean, Median, MultiKrum, TrimmedMean
from aggregators.parts.weightings import Crowd, FedOUI
from aggregators.payloads.packing import pack, unpack
from aggregators.registry import create, names, register_all

__all__ = [
    "Adagrad",
    "Adam",
    "AggregationError",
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
    "StateDictFedAvgAggregator",
    "TrimmedMean",
    "TrimmedMeanVectorAggregator",
    "Yogi",
    "create",
    "names",
    "pack",
    "register_all",
    "unpack",
]
