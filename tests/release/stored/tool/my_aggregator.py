"""Your own aggregator. Check it with: us130 check my_aggregator:MyAggregator"""

import numpy as np

from aggregators import DenseAggregator


def drop_the_farthest(updates, weights):
    """`updates` has one row a clinic, already validated, and `weights` adds up to 1."""
    if len(updates) >= 3:
        distances = np.linalg.norm(updates - np.median(updates, axis=0), axis=1)
        weights[distances.argmax()] = 0
    return weights @ updates / weights.sum()


class MyAggregator(DenseAggregator):
    def __init__(self):
        super().__init__(rule=drop_the_farthest)
