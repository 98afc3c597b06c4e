"""A conformance check that any aggregator can run: does a bad payload ever spoil its rounds?"""

from aggregators.testing.checks import Verdict, check_aggregator

__all__ = ["Verdict", "check_aggregator"]
