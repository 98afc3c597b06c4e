"""What one payload can cost is in proportion to its size and to the honest work, now and in later rounds."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from helpers import aggregate, column

import aggregators


def with_names(client, names):
    return {"client_id": client, "n_samples": 10, "coef": dict.fromkeys(names, float(client)), "intercept": 0}


HONEST = [with_names(client, "abc") for client in range(4)]


@pytest.mark.parametrize("name", ["linear", "median", "crowd"])
def test_a_flood_of_coefficient_names_costs_only_its_sender(name):
    reply = aggregate(name, [*HONEST, with_names(4, map(str, range(5000)))])
    assert reply["coef"] == pytest.approx(dict.fromkeys("abc", 1.5))
    assert "max_extra_coefficients=1000" in column(reply, "reason")[4]


def test_a_trickle_of_new_names_does_not_grow_the_state():
    aggregator, sizes = aggregators.create("crowd"), []
    for number in range(30):
        reply = aggregator.aggregate([*HONEST, with_names(4, [f"{number}-{i}" for i in range(900)])], 5)
        assert all(column(reply, "accepted"))
        sizes.append(len(pickle.dumps(aggregator._memory.state)))
    assert max(sizes) < 4 * sizes[0]


def test_a_hessian_past_the_limit_is_refused_before_it_is_factorized():
    hessian = np.broadcast_to(np.int8(1), (5001, 5001))
    with pytest.raises(aggregators.AggregationError, match="max_hessian_size=5000"):
        aggregate("logistic_newton", [{"n_samples": 1, "gradient": [1], "hessian": hessian, "loss": 1}])


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory with RLIMIT_AS")
def test_long_lists_of_faults_are_refused_at_the_first_within_a_cap_on_memory():
    code = """
import resource, psutil, aggregators
empty = dict.fromkeys(map(str, range(100_000)), {})
floods = [
    ("metrics", {"groups": empty}), ("boosting_split", {"candidates": empty}),
    ("linear", {"coef": empty, "intercept": 0}), ("handshake", {"plan": empty, "exchanges": 1, "nonce": "n"}),
    ("fedcrf", {"n_features": 1, "prototypes": [{}] * 10**6}), ("fedcrf", {"n_features": 1, "cells": [{}] * 10**6}),
    ("forest_union", {"n_features": 1, "trees": [{}] * 2000}),
]
cap = psutil.Process().memory_info().vms + 30_000_000
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for name, flood in floods:
    try:
        aggregators.create(name).aggregate([flood | {"client_id": 1, "n_samples": 1}], 1)
    except aggregators.AggregationError as error:
        print(error.report["clients"][0]["reason"].partition(":")[0].partition(".")[0])
"""
    refused = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert refused == ["groups", "candidates", "coef", "plan", "prototypes", "cells", "trees"]
