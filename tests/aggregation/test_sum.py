"""The aggregator `sum`, against the same statistics of the pooled rows."""

import math

import numpy as np
from helpers import aggregate, column


def statistics(rows):
    return {"rows": len(rows), "positive": (rows > 0).sum(axis=0), "products": rows.T @ rows}


def test_unequal_clinics_add_up_to_the_pooled_statistics():
    rows = np.random.default_rng(0).normal(size=(500, 3))
    parts = np.split(rows, [1, 20, 400])
    reply = aggregate("sum", [{"n_samples": len(part), "sums": statistics(part)} for part in parts])
    for name, expected in statistics(rows).items():
        np.testing.assert_allclose(reply["sums"][name], expected, rtol=1e-12)
    np.testing.assert_allclose(column(reply, "weight"), np.array([1, 19, 380, 100]) / 500)


def test_narrow_types_neither_overflow_nor_lose_digits():
    values = np.float32([2**24, 1, 1, 1])
    payloads = [{"sums": {"count": np.uint8([200]), "total": np.float32([value])}} for value in values]
    sums = aggregate("sum", payloads)["sums"]
    assert (sums["count"].tolist(), sums["total"].tolist()) == ([800], [math.fsum(values)])
    assert sums["count"].dtype.kind == "i"


def test_a_client_with_other_names_another_shape_or_a_nan_adds_nothing():
    sent = [{"a": [1, 2]}, {"a": [10, 20]}, {"a": [100, 200]}, {"b": [1, 2]}, {"a": [1]}, {"a": [1, np.nan]}]
    reply = aggregate("sum", [{"sums": sums} for sums in sent])
    assert (reply["sums"], column(reply, "accepted")) == ({"a": [111, 222]}, [True] * 3 + [False] * 3)
