import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import aggregate, column, vectors

import aggregators

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
import crowd_instance


def with_oui(values, sizes):
    return [
        {"oui": oui, "n_samples": n, "vector": row}
        for oui, n, row in zip(values, sizes, np.eye(len(sizes)), strict=True)
    ]


def test_fedoui_gives_the_worked_weights(device):
    reply = aggregate("fedoui", with_oui([0.62, 0.58, 0.65, 0.60, 0.30], [100, 200, 150, 50, 500]), device=device)
    expected = [0.165787, 0.434982, 0.194808, 0.095624, 0.108799]
    assert column(reply, "weight") == pytest.approx(expected, abs=1e-6)
    assert reply["vector"] == pytest.approx(expected, abs=1e-6)
    assert (reply["report"]["alpha"], reply["report"]["beta"]) == pytest.approx((6.188861, 5.063614), abs=1e-6)
    assert set(column(reply, "signals")[0]) == {"size_share", "oui", "score"}


@pytest.mark.parametrize("values", [[0.5], [0.2, 0.9], [0.4] * 4, [0, 0, 0], [0, 1, 0, 1]])
def test_fedoui_falls_back_to_the_mean(values):
    reply = aggregate("fedoui", with_oui(values, [7] * len(values)))
    assert reply["vector"] == pytest.approx([1 / len(values)] * len(values))
    assert reply["report"]["fallback"] in reply["report"]["weighting"]


@pytest.mark.parametrize("lie", [1.01, -0.1, np.nan, "0.5", None])
def test_an_impossible_oui_is_set_aside(lie):
    assert column(aggregate("fedoui", with_oui([0.5, lie], [1, 1])), "reason")[1].startswith("oui")


def crowd_round(aggregator, rows, ids=None, sizes=None):
    ids = range(len(rows)) if ids is None else ids
    payloads = [
        {"client_id": f"c{i}", "n_samples": sizes[i] if sizes else 10, "vector": row}
        for i, row in zip(ids, rows, strict=True)
    ]
    return aggregator.aggregate(payloads, len(payloads))


def test_crowd_gives_the_worked_weights_in_any_order(device):
    aggregator, rows = aggregators.create("crowd", device=device), np.diag([1.0, 1, 2, 3]) + [5, -2, 0, 1]
    early = [crowd_round(aggregator, rows[order], order) for order in ([3, 1, 0, 2], [2, 3, 1, 0])]
    assert all(column(reply, "weight") == [0.25] * 4 and reply["report"]["fallback"] for reply in early)
    reply = crowd_round(aggregator, rows)
    assert [signals["energy"] for signals in column(reply, "signals")] == pytest.approx([1, 1, 4, 9])
    assert column(reply, "weight") == pytest.approx([0.423529, 0.423529, 0.105882, 0.047059], abs=1e-6)
    np.testing.assert_allclose(reply["vector"], column(reply, "weight") @ rows)


@pytest.mark.parametrize(("guard", "trips"), [(None, True), (5, False), (0, False)])
def test_crowds_guard_trips_on_a_coalition(guard, trips):
    aggregator = aggregators.create("crowd", guard=guard)
    reply = [crowd_round(aggregator, [[0, 0]] * 5 + [[1, 0]] * 3) for _ in range(3)][-1]
    assert reply["report"]["kappa"] == pytest.approx(4.338983, abs=1e-6)
    assert (column(reply, "weight") == [1 / 8] * 8) == trips == ("guard" in reply["report"]["weighting"])


def test_a_late_joiner_keeps_its_size_share_and_a_rejected_round_does_not_count():
    aggregator, rows, sizes = (
        aggregators.create("crowd", guard=0),
        np.diag([1.0, 1, 2, 3, 1]),
        [10, 10, 10, 10, 40],
    )
    for _ in range(3):
        crowd_round(aggregator, [*rows[:4], [np.nan] * 5], sizes=sizes)
    reply = crowd_round(aggregator, rows, sizes=sizes)
    weights = column(reply, "weight")
    assert weights[4] == 0.5
    assert weights[0] > weights[2] > weights[3]
    assert [signals["rounds_seen"] for signals in column(reply, "signals")] == [4, 4, 4, 4, 1]


@pytest.mark.parametrize("rows", [[[0.1, 0.7]] * 5, [[1.0], [3.0]], [[2.0]]])
def test_crowd_falls_back_to_the_mean(rows):
    aggregator = aggregators.create("crowd")
    reply = [crowd_round(aggregator, rows) for _ in range(5)][-1]
    assert reply["vector"] == pytest.approx(np.mean(rows, axis=0))
    assert reply["report"]["fallback"]


def test_crowd_needs_ids_and_limits_how_many_it_remembers():
    aggregator = aggregators.create("crowd", max_clients=3)
    crowd_round(aggregator, [[1], [2], [3]])
    assert column(crowd_round(aggregator, [[1], [2]], [0, 9]), "accepted") == [True, False]
    assert "client_id" in column(aggregator.aggregate(vectors([[1]]) + vectors([[1]], client_id="c0"), 2), "reason")[0]


def test_crowd_holds_the_papers_bands():
    for name, value in crowd_instance.figures().items():
        _, low, high = crowd_instance.BANDS[name]
        assert low <= value <= high, name


def fedcrf(cells_by_client):
    aggregator = aggregators.create("fedcrf", clusters=2)

    def send(fields):
        return aggregator.aggregate(
            [{"client_id": i, "n_samples": 1000} | one for i, one in enumerate(fields)], len(fields)
        )

    prototypes = [{"count": n, "mean": [x]} for n, x in ((20, 0), (60, 1), (30, 100))]
    centres = aggregators.unpack(send([{"n_features": 1, "prototypes": prototypes}] * len(cells_by_client))["centres"])
    assert sorted(centres[:, 0]) == pytest.approx([0.75, 100])
    setup = send([{"n_features": 1, "cells": cells} for cells in cells_by_client])
    return setup, send([{"vector": row} for row in np.eye(len(cells_by_client))])


def cell(mean=0.0, rate=0.1, count=100, cluster=0):
    return {"cluster": cluster, "count": count, "mean": [mean], "rate": rate, "variance": 4.0}


def test_fedcrf_weights_follow_the_formula():
    _, reply = fedcrf([[cell()], [cell()], [cell(), cell(50, 0.9, cluster=1)], [cell(mean=1)], [cell(rate=0.25)], []])
    feature, outcome = 1 / 4 - 1 / 100, 0.15**2 / 0.09 - 1 / 100
    trust = np.array([1, 1, 1, np.exp(-feature / 0.1), np.exp(-outcome / 0.1)])
    assert reply["vector"] == pytest.approx([*(5 / 6 * trust / trust.sum()), 1 / 6])
    signals = column(reply, "signals")
    assert (signals[3]["feature_distance"], signals[4]["outcome_distance"]) == pytest.approx((feature, outcome))
    assert "no usable cell" in signals[5]["fallback"]


@pytest.mark.parametrize("cells", [[[], [], []], [[cell()], [cell(9)]], [[cell(rate=0) | {"variance": 0}]] * 3])
def test_fedcrf_falls_back_to_the_mean(cells):
    assert fedcrf(cells)[1]["vector"] == pytest.approx([1 / len(cells)] * len(cells))


@pytest.mark.parametrize(
    "lie",
    [
        [cell(count=19)],
        [cell(count=1001)],
        [cell(rate=2)],
        [cell(cluster=2)],
        [cell(), cell()],
        [cell() | {"mean": [1, 2]}],
    ],
)
def test_fedcrf_refuses_impossible_cells(lie):
    assert column(fedcrf([[cell()], [cell()], lie])[0], "accepted") == [True, True, False]


def test_crowd_follows_coefficients_by_name_when_names_come_and_go(device):
    named, plain = (aggregators.create("crowd", guard=0, device=device) for _ in range(2))
    for number, present in enumerate(["bc", "bcd", "abc", "c", "abcd"]):
        rows = np.random.default_rng(number).normal(size=(5, 5)) * np.arange(1, 6)[:, None]
        rows[:, :4] *= [name in present for name in "abcd"]
        payloads = [
            {"client_id": f"c{i}", "n_samples": 10, "intercept": row[4]}
            | {"coef": {name: row["abcd".index(name)] for name in present}}
            for i, row in enumerate(rows)
        ]
        reply, expected = named.aggregate(payloads, 5), crowd_round(plain, rows)
        assert column(reply, "weight") == pytest.approx(column(expected, "weight"))
        assert reply["coef"] == pytest.approx({name: expected["vector"]["abcd".index(name)] for name in present})
    assert reply["report"]["fallback"] is None
