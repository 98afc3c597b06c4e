"""Rules: how the clients' updates become one."""

from aggregators.dense.rules.base import Mean, Rule
from aggregators.dense.rules.clipping import ClippedMean
from aggregators.dense.rules.distances import GeometricMedian, Krum, MultiKrum
from aggregators.dense.rules.order import Median, TrimmedMean

__all__ = ["RULES", "ClippedMean", "GeometricMedian", "Krum", "Mean", "Median", "MultiKrum", "Rule", "TrimmedMean"]

#: The rules that the option `rule` can name.
RULES: dict[str, type[Rule]] = {
    rule.name: rule for rule in (Mean, Median, TrimmedMean, GeometricMedian, Krum, MultiKrum, ClippedMean)
}
