"""Rules: how the clients' updates become one."""

from aggregators.dense.rules.base import Mean, Rule
from aggregators.dense.rules.clipping import CenteredClipping, ClippedMean
from aggregators.dense.rules.distances import Bulyan, GeometricMedian, Krum, MultiKrum
from aggregators.dense.rules.order import Median, TrimmedMean
from aggregators.dense.rules.qfedavg import QFedAvg

__all__ = [
    "RULES",
    "Bulyan",
    "CenteredClipping",
    "ClippedMean",
    "GeometricMedian",
    "Krum",
    "Mean",
    "Median",
    "MultiKrum",
    "QFedAvg",
    "Rule",
    "TrimmedMean",
]

#: The rules that the option `rule` can name. q-FedAvg needs a signal, which only a constructor can ask for.
RULES: dict[str, type[Rule]] = {
    rule.name: rule
    for rule in (Mean, Median, TrimmedMean, GeometricMedian, Krum, MultiKrum, Bulyan, ClippedMean, CenteredClipping)
}
