"""Rules against independent oracles in float64, on every device; and what they guarantee."""

import itertools
import tracemalloc

import numpy as np
import pytest
from helpers import ROBUST, aggregate, column, flat, vectors
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from oracles import ORACLES, clipped, geometric_median, krum_order
from scipy import spatial

from aggregators import AggregationError


@pytest.mark.parametrize(("clients", "width", "dtype"), [(8, 140_001, "f4"), (7, 50, "f8"), (70, 9000, "f4")])
@pytest.mark.parametrize("name", ORACLES)
def test_rules_agree_with_their_oracles_across_blocks(name, clients, width, dtype, device):
    random = np.random.default_rng(0)
    shapes = {"a": (3, 5), "b": (width,), "c": (), "d": (width // 7, 2)}
    models = [
        {k: np.asarray(random.normal(1, 1 + i / 5, shape), dtype) for k, shape in shapes.items()}
        for i in range(clients)
    ]
    sizes = random.integers(1, 500, clients)
    reply = aggregate(
        name, [{"n_samples": n, "state_dict": m} for n, m in zip(sizes, models, strict=True)], device=device
    )
    expected = ORACLES[name](np.array([flat(model) for model in models], dtype=float), sizes)
    assert flat(reply["state_dict"]).dtype == dtype
    np.testing.assert_allclose(flat(reply["state_dict"]), expected, atol=2e-5 if dtype == "f4" else 1e-6, rtol=0)
    assert reply["report"]["device"] == getattr(device, "name", device)


def test_a_gram_matrix_from_several_threads_gives_the_same_choice(many_threads):
    rows = np.random.default_rng(0).normal(size=(7, 5))
    reply = aggregate("multi_krum", vectors([*rows, np.full(5, np.inf)]))
    np.testing.assert_allclose(reply["vector"], ORACLES["multi_krum"](rows, None))
    nearest = np.sort(spatial.distance.cdist(rows, rows, "sqeuclidean"), axis=1)[:, 1:5]
    assert [line["krum_score"] for line in column(reply, "signals")[:7]] == pytest.approx(nearest.sum(axis=1))


@pytest.mark.parametrize("clients", [6, 70])
@pytest.mark.parametrize("sizes", [(1,), (3, 0, 8, 1), (4, 4), (70_001, 2)])
def test_a_median_from_several_threads_is_the_same_and_finds_bad_values_at_either_end(clients, sizes, many_threads):
    rows = np.random.default_rng(0).normal(size=(clients, sum(sizes)))
    for place in (0, -1):
        rows[place, place] = np.nan
        models = [dict(zip("abcd", np.split(row, np.cumsum(sizes)[:-1]), strict=False)) for row in rows]
        reply = aggregate("median", [{"state_dict": model} for model in models])
        np.testing.assert_array_equal(flat(reply["state_dict"]), np.median(np.delete(rows, place, 0), axis=0))
        rows[place, place] = 0


@pytest.mark.parametrize("name", ORACLES)
@pytest.mark.parametrize("value", [np.nan, -np.inf, 2e12])
def test_a_bad_value_in_the_last_block_is_found(name, value, device):
    rows = np.random.default_rng(0).normal(size=(8, 150_000)).astype("f4")
    rows[2, -1] = value
    assert column(aggregate(name, vectors(rows), device=device), "accepted") == [i != 2 for i in range(8)]


@pytest.mark.parametrize("clients", range(1, 15))
def test_the_selection_network_is_right_for_all_inputs(clients):
    """By the 0-1 principle, a network that is right on every pattern of zeros and ones is right."""
    rows = np.array(list(itertools.product([0.0, 1.0], repeat=clients))).T
    for trim in range((clients + 1) // 2):
        expected = np.sort(rows, axis=0)[trim : clients - trim].mean(axis=0)
        np.testing.assert_array_equal(aggregate("trimmed_mean", vectors(rows), trim=trim)["vector"], expected)


def test_the_median_is_right_for_every_larger_count():
    rows = np.random.default_rng(0).normal(size=(70, 400))
    for clients in range(15, 71):
        np.testing.assert_array_equal(
            aggregate("median", vectors(rows[:clients]))["vector"], np.median(rows[:clients], axis=0)
        )


FAMILIES = {
    "vector": lambda v: {"vector": [v]},
    "parameters": lambda v: {"parameters": [v]},
    "coef": lambda v: {"coef": {"a": v}, "intercept": v},
    "weights": lambda v: {"weights": [v], "bias": v},
    "state_dict": lambda v: {"state_dict": {"w": [v]}},
    "delta": lambda v: {"delta": {"w": [v]}},
    "gradient": lambda v: {"gradient": [v]},
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("name", ["mean", "default", *ROBUST])
def test_every_rule_answers_in_the_family_it_was_sent(name, family):
    reply = aggregate(name, [FAMILIES[family](2.0) | {"n_samples": 1}] * 8, **{"f": 0} if name == "multi_krum" else {})
    assert reply.items() >= FAMILIES[family](2.0).items()


def test_robust_rules_ignore_sizes_unless_told():
    rows, sizes = np.random.default_rng(1).normal(size=(6, 4)), np.array([1, 2, 3, 2, 1, 4])
    payloads = [{"n_samples": n, "vector": row} for n, row in zip(sizes, rows, strict=True)]
    np.testing.assert_allclose(aggregate("geometric_median", payloads)["vector"], geometric_median(rows), atol=1e-5)
    weighted = aggregate("geometric_median", payloads, weighted=True)["vector"]
    np.testing.assert_allclose(weighted, geometric_median(rows, sizes), atol=1e-5)


def test_clipping_by_a_given_norm_and_tensor_by_tensor():
    a, b = np.random.default_rng(0).normal(size=(2, 5, 3))
    payloads = [{"delta": {"a": x, "b": y}} for x, y in zip(a, b, strict=True)]
    reply = aggregate("clipped_mean", payloads, max_norm=1.5, per_tensor=True)["delta"]
    np.testing.assert_allclose(flat(reply), np.concatenate([clipped(a, 1.5), clipped(b, 1.5)]))


@pytest.mark.parametrize("offset", [0, 1e9])
def test_krum_is_exact_beside_a_distant_client_and_far_from_the_origin(offset):
    rows = np.random.default_rng(3).normal(size=(8, 20)) + offset
    rows[0] = 1e20
    reply = aggregate("krum", vectors(rows), max_magnitude=1e30)
    np.testing.assert_array_equal(reply["vector"], rows[krum_order(rows, 1)[0]])


def test_too_few_clients_is_an_error_or_a_warning():
    with pytest.raises(AggregationError, match="krum needs at least 5 clients, but has 3"):
        aggregate("krum", vectors([[1], [2], [3]]), f=1)
    with pytest.raises(AggregationError, match="at least 3 clients"):
        aggregate("trimmed_mean", vectors([[1], [2]]))
    with pytest.raises(AggregationError, match="n_samples"):
        aggregate("mean", [{"n_samples": 0, "vector": [1]}, {"n_samples": 0, "vector": [3]}])
    for name in ("median", "geometric_median", "clipped_mean"):
        assert "withstands no attacker" in aggregate(name, vectors([[1], [2]]))["report"]["notes"][0]
        assert not aggregate(name, vectors([[1], [2], [4]]))["report"]["notes"]
    notes = aggregate("trimmed_mean", vectors([[1], [2], [3]]), trim_fraction=0.2)["report"]["notes"]
    assert any("nothing was trimmed" in note for note in notes)


@st.composite
def collusions(draw):
    attackers = draw(st.integers(1, 3))
    honest = draw(arrays(float, (attackers + draw(st.integers(3, 6)), 3), elements=st.floats(-10, 10)))
    forged = draw(arrays(float, (attackers, 3), elements=st.floats(-1e12, 1e12) | st.floats(-20, 20)))
    return honest, forged if draw(st.booleans()) else forged[[0] * attackers]


@given(collusions())
def test_colluders_cannot_pull_order_rules_out_of_the_honest_range(case):
    honest, forged = case
    for name, options in (("median", {}), ("trimmed_mean", {"trim": len(forged)})):
        result = aggregate(name, vectors([*forged, *honest]), **options)["vector"]
        assert np.all((honest.min(axis=0) - 1e-12 <= result) & (result <= honest.max(axis=0) + 1e-12))


@given(collusions())
def test_colluders_cannot_pull_distance_rules_far_from_the_honest(case):
    honest, forged = case
    n, f, centre = len(honest) + len(forged), len(forged), honest.mean(axis=0)
    radius = np.linalg.norm(honest - centre, axis=1).max()
    # Krum's choice scores no worse than an honest client, and has an honest one among its neighbours.
    krum = radius + 2 * radius * (n - f - 2) ** 0.5
    bounds = {"krum": krum, "multi_krum": krum, "geometric_median": radius * 2 * (n - f) / (n - 2 * f)}
    for name, bound in bounds.items():
        result = aggregate(name, vectors([*forged, *honest]), **{"f": f} if "krum" in name else {})["vector"]
        assert np.linalg.norm(result - centre) <= bound + 1e-5


@pytest.mark.parametrize(
    ("name", "options"), [*((name, {}) for name in (*ORACLES, "fedadam", "qfedavg")), ("median", {"mix": 3})]
)
def test_no_stack_of_all_clients_is_built(name, options, monkeypatch):
    monkeypatch.setenv("FLNET_FAST", "0")
    monkeypatch.setattr("aggregators.kernels.columns.cores", lambda: 64)
    rows = np.random.default_rng(0).random((30, 2_000_000), "f4")
    payloads = [{"n_samples": 1, "delta": row, "loss": 1} for row in rows]
    payloads[0]["base_state"] = rows[0]
    state = rows[0].nbytes * {"fedadam": 3, "qfedavg": 1, "centered_clipping": 1}.get(name, 0)
    tracemalloc.start()
    aggregate(name, payloads, device="cpu", **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows[0].nbytes < peak - state < 2 * rows[0].nbytes + 32e6
