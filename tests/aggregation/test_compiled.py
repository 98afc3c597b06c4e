"""The extra `fast`: its kernels against oracles, and against numpy's on what both guarantee; its cache; its fallback.

Each number of clients compiles networks of its own, so most tests have seven.
"""

import itertools
import os
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numba
import numpy as np
import oracles
import pytest
from helpers import aggregate, column, flat, vectors
from oracles import ORACLES
from threadpoolctl import threadpool_info, threadpool_limits

from aggregators import DenseAggregator
from aggregators.kernels.compiled import building, device, passes

SHAPES = {"a": (3, 5), "b": (9001,), "c": (), "d": (0, 3), "e": (257, 2), "f": (7,)}


@pytest.fixture(autouse=True)
def _every_round_is_large_enough(monkeypatch):
    monkeypatch.setattr(device, "WORTH_COMPILING", 0)
    monkeypatch.delenv("FLNET_FAST", raising=False)


@pytest.fixture(params=["numba", "numpy"])
def kernels(request, monkeypatch):
    if request.param == "numpy":
        monkeypatch.setenv("FLNET_FAST", "0")
    return request.param


@pytest.fixture
def nothing_built(monkeypatch, tmp_path):
    """As in a new process with an empty cache."""
    monkeypatch.setattr(device, "_built", cache(device._built.__wrapped__))
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))


def sent(clients=7, dtype="f4"):
    random = np.random.default_rng(0)
    return [
        {
            "n_samples": int(random.integers(1, 500)),
            "state_dict": {k: np.asarray(random.normal(1, 1 + i / 5, shape), dtype) for k, shape in SHAPES.items()},
        }
        for i in range(clients)
    ]


def matrix(payloads):
    return np.array([flat(payload["state_dict"]) for payload in payloads], dtype=float)


def bits(reply):
    return flat(reply["state_dict"]).tobytes(), sorted(map(repr, column(reply, "signals")))


def in_form(form, payload):
    return payload | {"state_dict": {name: form(values) for name, values in payload["state_dict"].items()}}


@pytest.mark.parametrize(("dtype", "tolerance"), [("f2", 4e-3), ("f4", 2e-6), ("f8", 1e-12)])
@pytest.mark.parametrize("name", ORACLES)
def test_each_rule_agrees_with_its_oracle(name, dtype, tolerance, kernels, many_threads):
    payloads = sent(dtype=dtype)
    reply = aggregate(name, payloads)
    expected = ORACLES[name](matrix(payloads), [payload["n_samples"] for payload in payloads])
    tolerance = max(tolerance, 1e-6) if name == "geometric_median" else tolerance  # both sides iterate
    np.testing.assert_allclose(flat(reply["state_dict"]), expected, atol=tolerance, rtol=0)
    assert flat(reply["state_dict"]).dtype == dtype
    assert [reply["report"][entry] for entry in ("device", "kernels", "notes")] == ["cpu", kernels, []]


@pytest.mark.parametrize("name", ["median", "bulyan", "multi_krum"])
def test_mixed_updates_go_through_the_compiled_kernels(name, many_threads):
    payloads = sent()
    reply = aggregate(name, payloads, mix=2, **{"keep": 7, "f": 0} if name == "multi_krum" else {})
    mixed = oracles.nearest_neighbour_mixing(matrix(payloads), 2)
    expected = mixed.mean(axis=0) if name == "multi_krum" else ORACLES[name](mixed, None)
    np.testing.assert_allclose(flat(reply["state_dict"]), expected, atol=2e-6, rtol=0)


def read_only(values):
    return np.frombuffer(values.tobytes(), values.dtype).reshape(values.shape)


def unaligned(values):
    return np.frombuffer(b"." + values.tobytes(), values.dtype, offset=1).reshape(values.shape)


FORMS = [
    read_only,
    unaligned,
    lambda values: np.stack([values, values + 1], axis=-1)[..., 0],
    lambda values: values[::-1].copy()[::-1] if values.ndim else values,
    lambda values: values.astype(">f4"),
    lambda values: values.T.copy().T,
]


@pytest.mark.parametrize("name", ORACLES)
def test_no_bit_depends_on_arrival_on_the_cores_or_on_how_an_array_lies(name, kernels, many_threads, monkeypatch):
    monkeypatch.setattr("aggregators.kernels.addresses._COPY_BYTES", 1)
    payloads = sent()
    expected = bits(aggregate(name, payloads))
    for place, form in enumerate(FORMS):
        monkeypatch.setattr("aggregators.kernels.columns.cores", lambda count=1 + place: count)
        changed = [in_form(form, payloads[place]), *payloads[place + 1 :], *payloads[:place]]
        assert bits(aggregate(name, changed)) == expected
    np.testing.assert_array_equal(matrix(payloads), matrix(sent()))


@pytest.mark.parametrize("name", ORACLES)
def test_a_bad_value_is_found_anywhere_and_sways_nothing(name, kernels, many_threads):
    *honest, liar = sent(8)
    expected = flat(aggregate(name, honest)["state_dict"]).tobytes()
    places = [("a", 0), ("b", 4100), ("b", -1), ("c", 0), ("f", -1)]
    # The order of a round follows n_samples as text, so the liar comes first, in the middle, or last.
    for (tensor, place), value, size in zip(
        places, [np.nan, np.inf, -np.inf, 2e12, -1.1e12], [1, 3, 9, 1, 9], strict=True
    ):
        bad = in_form(np.copy, liar) | {"n_samples": size}
        bad["state_dict"][tensor].flat[place] = value
        reply = aggregate(name, [*honest, bad])
        assert column(reply, "accepted") == [True] * 7 + [False]
        assert flat(reply["state_dict"]).tobytes() == expected


@pytest.mark.parametrize("name", ["mean", "median", "krum", "clipped_mean"])
def test_each_client_is_screened_and_a_large_value_within_the_limit_counts(name, kernels, many_threads):
    for client in range(7):
        rows = np.ones((8, 100), "f4")
        rows[client, 50], rows[7, 99] = np.nan, 0.9e12
        assert column(aggregate(name, vectors(rows)), "accepted") == [i != client for i in range(8)]


@pytest.mark.parametrize(("clients", "trim"), [(1, 0), (2, 0), (7, 3), (12, 2)])
def test_a_compiled_network_is_right_for_all_inputs(clients, trim):
    """By the 0-1 principle, a network that is right on every pattern of zeros and ones is right."""
    rows = np.array(list(itertools.product([0.0, 1.0], repeat=clients))).T
    expected = np.sort(rows, axis=0)[trim : clients - trim].mean(axis=0)
    np.testing.assert_array_equal(aggregate("trimmed_mean", vectors(rows), trim=trim)["vector"], expected)


def test_bulyan_breaks_ties_as_its_oracle_does():
    rows = np.random.default_rng(0).integers(0, 6, (11, 3000)).astype("f8")
    np.testing.assert_allclose(aggregate("bulyan", vectors(rows), f=2)["vector"], oracles.bulyan(rows, 2))


@pytest.mark.parametrize(
    ("name", "clients", "used"),
    [
        ("median", 70, "numba"),
        ("median", passes.MAX_NETWORK + 1, "numpy"),
        ("multi_krum", passes.MAX_GRAM, "numba"),
        ("mean", 503, "numba"),
    ],
)
def test_many_clients(name, clients, used):
    rows = np.random.default_rng(0).normal(size=(clients, 531))
    reply = aggregate(name, vectors(rows))
    np.testing.assert_allclose(reply["vector"], ORACLES[name](rows, None), atol=1e-14, rtol=0)
    assert reply["report"]["kernels"] == used


def test_krum_is_exact_far_from_the_origin_and_among_copies():
    rows = np.random.default_rng(3).normal(size=(8, 700)) + 1e9
    scores = [line["krum_score"] for line in column(aggregate("krum", vectors(rows)), "signals")]
    assert scores == pytest.approx(oracles.krum_scores(rows, 1), rel=1e-12)
    copies = aggregate("krum", vectors([rows[0] - 1e9] * 8))
    assert column(copies, "signals") == [{"krum_score": 0}] * 8


def test_one_clients_float64_is_not_rounded_for_its_distances():
    rows = [*np.zeros((6, 40), "f4"), np.full(40, 1 + 1e-10)]
    score = column(aggregate("krum", vectors(rows)), "signals")[6]["krum_score"]
    assert score == pytest.approx(4 * 40 * (1 + 1e-10) ** 2, rel=1e-13)


def test_rounds_in_several_threads_at_once_agree_and_leave_blas_as_it_was(kernels, many_threads):
    payloads, names = sent(), ["mean", "median", "krum", "centered_clipping"] * 3
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(6) as pool:
        before = threadpool_info()
        together = list(pool.map(lambda name: bits(aggregate(name, payloads)), names))
        assert threadpool_info()[: len(before)] == before
    assert together == [bits(aggregate(name, payloads)) for name in names]


def test_a_round_goes_on_when_no_thread_can_be_started(many_threads, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    expected = bits(aggregate("median", sent()))
    monkeypatch.setattr("threading.Thread.start", refuse)
    assert bits(aggregate("median", sent())) == expected


@pytest.mark.parametrize("name", ["mean", "median", "krum"])
def test_rows_that_must_be_converted_are_never_all_copied(name, monkeypatch):
    monkeypatch.setattr("aggregators.kernels.columns.cores", lambda: 64)
    rows = np.ones((7, 2_000_000), ">f4")
    aggregate(name, vectors(rows[:, :9]))
    tracemalloc.start()
    aggregate(name, vectors(rows))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows[0].nbytes < peak < 2 * rows[0].nbytes + 32e6 < rows.nbytes


def test_the_report_names_numba_only_where_it_ran(monkeypatch):
    payloads = vectors(np.ones((7, 10)))
    own = DenseAggregator(rule=lambda updates, weights: weights @ updates)
    assert own.aggregate(payloads)["report"]["kernels"] == "numpy"
    for least, used in ((70, "numba"), (71, "numpy")):
        monkeypatch.setattr(device, "WORTH_COMPILING", least)
        assert aggregate("mean", payloads)["report"]["kernels"] == used


ONE_ROUND = vectors([[1.0], [2.0], [9.0]])


def test_without_numba_numpy_runs_and_nothing_is_said(nothing_built, monkeypatch):
    monkeypatch.setitem(sys.modules, "numba", None)
    report = aggregate("median", ONE_ROUND)["report"]
    assert (report["kernels"], report["notes"]) == ("numpy", [])


@pytest.mark.parametrize("error", [ImportError("Numba needs NumPy 2.4 or less"), RuntimeError("LLVM\nsays more")])
def test_numpy_takes_over_with_a_note_and_no_later_round_tries_again(error, nothing_built, monkeypatch):
    attempts = []

    def fail(*arguments):
        attempts.append(arguments)
        raise error

    monkeypatch.setattr(building, "build", fail)
    for _ in range(3):
        reply = aggregate("median", ONE_ROUND)
        assert (reply["vector"], reply["report"]["kernels"]) == ([2.0], "numpy")
        [note] = reply["report"]["notes"]
        assert f"({type(error).__name__}: {str(error).splitlines()[0]}), so this round ran on numpy" in note
    assert len(attempts) == 2  # with the cache, and without


@pytest.mark.parametrize("fault", ["unwritable", "damaged"])
def test_a_cache_that_is_of_no_use_costs_only_a_note(fault, nothing_built, monkeypatch, tmp_path):
    def refuse(*arguments, **options):
        raise PermissionError(13, "Permission denied")

    if fault == "unwritable":
        monkeypatch.setattr("numba.core.caching._CacheLocator.ensure_cache_path", refuse)
    else:
        aggregate("median", ONE_ROUND)
        device._built.cache_clear()
        next(tmp_path.rglob("*.nbc")).write_bytes(b"cut short")
    reply = aggregate("median", ONE_ROUND)
    assert (reply["vector"], reply["report"]["kernels"]) == ([2.0], "numba")
    assert "set NUMBA_CACHE_DIR" in reply["report"]["notes"][0]


def test_code_from_other_sources_is_not_taken_from_the_cache(nothing_built, monkeypatch):
    def is_from_the_cache():
        return bool(building.build("formula", ("float64", "trimmed_mean", 1, 0), cached=True).stats.cache_hits)

    assert [is_from_the_cache(), is_from_the_cache()] == [False, True]
    monkeypatch.setattr(building, "_SOURCES", building._SOURCES[1:])
    monkeypatch.setattr(building, "_fingerprint", building._fingerprint.__wrapped__)
    assert not is_from_the_cache()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_new_process_loads_from_the_cache_and_may_fork_while_it_does(nothing_built):
    aggregate("median", ONE_ROUND)
    code = """
import os, signal, threading, time, aggregators
from aggregators.kernels import columns
from aggregators.kernels.compiled import device
device.WORTH_COMPILING, columns._STRETCH_VALUES, columns.cores = 0, 1, lambda: 2
def median():
    reply = aggregators.create("median").aggregate([{"vector": [value] * 2} for value in (1.0, 2.0, 9.0)])
    return reply["vector"], reply["report"]["kernels"]
threading.Thread(target=median).start()
while not device._BUILDING.locked():
    time.sleep(0.001)
if os.fork() == 0:
    signal.alarm(60)
    print(*median(), len(device._built("formula", ("float64", "trimmed_mean", 3, 1)).loop.stats.cache_hits), flush=True)
    os._exit(0)
os.wait()
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[2.0, 2.0] numba 1\n"
