"""Mixing, Multi-Krum's `keep`, Bulyan's guarantee, and the memory of centered clipping."""

import numpy as np
import oracles
import pytest
from helpers import ROBUST, aggregate, column, result_of, vectors

import aggregators
from aggregators import AggregationError
from aggregators.testing import check_aggregator


def unlike(clients, width, seed=0):
    return np.random.default_rng(seed).normal(1, 1 + np.arange(clients)[:, None] / 5, (clients, width))


@pytest.mark.parametrize(("width", "dtype"), [(6, "f8"), (70_001, "f4")])
@pytest.mark.parametrize("name", ROBUST)
def test_mixing_gives_the_rule_on_the_means_of_the_nearest(name, width, dtype, device):
    rows = unlike(9, width).astype(dtype)
    rows[0] *= -1
    reply = aggregate(name, vectors([*rows, np.full(width, np.nan, dtype)]), mix=3, device=device)
    expected = aggregate(name, vectors(oracles.nearest_neighbour_mixing(rows.astype(float), 3)))["vector"]
    assert reply["vector"].dtype == dtype
    np.testing.assert_allclose(reply["vector"], expected, atol=1e-5, rtol=0)
    assert "the mean of its 6 nearest" in reply["report"]["weighting"]
    if name not in ("median", "trimmed_mean", "bulyan"):
        np.testing.assert_allclose(column(reply, "weight")[:9] @ rows, reply["vector"], atol=1e-5, rtol=0)


def test_mixing_works_tensor_by_tensor_and_in_several_threads(many_threads):
    rows = unlike(7, 9)
    for name, options in (("median", {}), ("multi_krum", {}), ("clipped_mean", {"per_tensor": True})):
        found, expected = (
            aggregate(name, [{"delta": {"a": row[:2], "b": row[2:]}} for row in sent], mix=mix, **options)["delta"]
            for sent, mix in ((rows, 3), (oracles.nearest_neighbour_mixing(rows, 3), 0))
        )
        np.testing.assert_allclose(np.hstack([*found.values()]), np.hstack([*expected.values()]))


@pytest.mark.parametrize("name", ROBUST)
def test_with_mixing_distant_attackers_leave_the_honest_mean(name):
    honest = unlike(9, 4)
    options = {"trim": 2} if name == "trimmed_mean" else {"f": 2} if name in ("krum", "multi_krum", "bulyan") else {}
    reply = aggregate(name, vectors([*honest, [1e11] * 4, [-1e11] * 4]), mix=2, **options)
    # Clipping leaves each attacker as much pull as an honest client has.
    reach = 4 / 11 * np.linalg.norm(honest.mean(axis=0)) if "clipp" in name else 1e-6
    assert np.linalg.norm(reply["vector"] - honest.mean(axis=0)) <= reach


def test_mixing_for_fewer_attackers_than_the_rule_expects_is_warned_of():
    assert "raise mix to 2" in aggregate("krum", vectors(unlike(7, 2)), f=2, mix=1)["report"]["notes"][0]
    assert not aggregate("krum", vectors(unlike(7, 2)), f=2, mix=2)["report"]["notes"]


@pytest.mark.parametrize("keep", [1, 3, 7])
def test_multi_krum_averages_as_many_as_it_is_told_to_keep(keep, device):
    rows, sizes = unlike(9, 5), np.arange(1, 10) ** 2
    best = oracles.krum_scores(rows, 2).argsort()[:keep]
    payloads = [{"n_samples": n, "vector": row} for n, row in zip(sizes, rows, strict=True)]
    reply = aggregate("multi_krum", payloads, f=2, keep=keep, weighted=True, device=device)
    np.testing.assert_allclose(reply["vector"], np.average(rows[best], axis=0, weights=sizes[best]))


@pytest.mark.parametrize(
    ("name", "asked", "needed", "fitting", "fix"),
    [
        ("bulyan", {"f": 2}, 11, {"f": 1}, "lower f"),
        ("median", {"mix": 3}, 7, {"mix": 2}, "lower mix"),
        ("multi_krum", {"keep": 6}, 7, {"keep": 5}, "lower keep"),
    ],
)
def test_a_quorum_binds_the_enrolled_and_yields_to_a_drop_out(name, asked, needed, fitting, fix):
    honest = vectors(unlike(needed - 1, 3))
    with pytest.raises(AggregationError, match=f"at least {needed} clients.*{fix}"):
        aggregate(name, honest, **asked)
    reply = aggregate(name, [*honest, {"abstain": "ill"}], **asked)
    assert result_of(reply) == result_of(aggregate(name, honest, **fitting))
    if name != "multi_krum":  # it withstands as many attackers as before
        assert f"only {needed - 1} clients were usable" in reply["report"]["notes"][0]


@pytest.mark.parametrize(("name", "options"), [*((name, {"mix": 2}) for name in ROBUST), ("multi_krum", {"keep": 3})])
def test_the_options_pass_the_conformance_check(name, options):
    payloads = vectors(unlike(8, 3).tolist())
    assert check_aggregator(lambda: aggregators.create(name, **options), payloads, examples=20).passed


@pytest.mark.parametrize(("clients", "f"), [(3, 0), (8, 1), (11, 2), (16, 3)])
def test_bulyan_agrees_with_its_oracle_whatever_the_ids(clients, f, device):
    for seed in range(5):
        rows = unlike(clients, 4, seed)
        ids = np.random.default_rng(seed).permutation(clients).tolist()
        payloads = [{"client_id": i, "vector": row} for i, row in zip(ids, rows, strict=True)]
        reply = aggregate("bulyan", payloads, f=f, device=device)
        np.testing.assert_allclose(reply["vector"], oracles.bulyan(rows, f))
        assert sum(line["picked"] for line in column(reply, "signals")) == clients - 2 * f


def test_bulyan_stops_an_attack_on_one_coordinate_that_krum_falls_for():
    honest = np.random.default_rng(0).normal(size=(9, 2000))
    forged = honest.mean(axis=0) + 20 * np.eye(1, 2000)[0]
    payloads = vectors([forged, forged, *honest])
    assert aggregate("krum", payloads, f=2)["vector"][0] == forged[0]
    result = aggregate("bulyan", payloads, f=2)["vector"]
    assert np.all((honest.min(axis=0) <= result) & (result <= honest.max(axis=0)))


@pytest.mark.parametrize("options", [{}, {"radius": 1.5, "iterations": 1}, {"radius": 2.0, "weighted": True}])
def test_centered_clipping_starts_from_the_last_result(options, device):
    aggregator, sizes, centre = aggregators.create("centered_clipping", device=device, **options), [5, 90, 20, 1, 40], 0
    for seed in range(3):
        rows = unlike(5, 6, seed)
        rows[3] = 1e11
        reply = aggregator.aggregate([{"n_samples": n, "delta": row} for n, row in zip(sizes, rows, strict=True)])
        weights = np.array(column(reply, "weight"))
        np.testing.assert_allclose(reply["delta"], weights @ rows + (1 - weights.sum()) * centre)
        settings = options.get("radius"), options.get("iterations", 3), sizes if "weighted" in options else None
        centre = oracles.centered_clipping(rows, centre, *settings)
        np.testing.assert_allclose(reply["delta"], centre)


def test_the_centre_follows_coefficients_by_name_as_they_come_and_go():
    aggregator, centre = aggregators.create("centered_clipping", radius=1.0), 0
    for seed, names in enumerate(["bd", "abd", "ac", "bcd"]):
        rows = unlike(3, 5, seed) * [*(name in names for name in "abcd"), True]
        payloads = [{"coef": {name: row["abcd".index(name)] for name in names}, "intercept": row[4]} for row in rows]
        reply, centre = aggregator.aggregate(payloads), oracles.centered_clipping(rows, centre, 1.0)
        assert reply["coef"] == pytest.approx({name: centre["abcd".index(name)] for name in names})
        assert reply["intercept"] == pytest.approx(centre[4])
