"""A large packed round is decoded in threads, into one block of memory. Nothing else about it may differ."""

import threading
import weakref

import numpy as np
import pytest
from helpers import column

import aggregators
from aggregators import pack, unpack
from aggregators.payloads import arena
from aggregators.payloads.limits import Limits
from aggregators.pipeline import admission

#: Odd sizes, of less than a piece and of several, so that the text is padded and no tensor ends on a boundary.
SIZES = {"a": ("float16", 20_001), "b": ("float64", 100_003), "c": ("float32", 7), "d": ("float32", 1_100_000)}
MODELS = [
    {name: np.random.default_rng([k, size]).normal(size=size).astype(dtype) for name, (dtype, size) in SIZES.items()}
    for k in range(5)
]
END_OF_A_PIECE = arena._PIECE_BYTES // 3 * 4


def payloads(write=pack, field="state_dict"):
    return [{"client_id": k, "n_samples": 10 + k * k, field: write(model)} for k, model in enumerate(MODELS)]


@pytest.fixture(autouse=True)
def blocks(monkeypatch):
    """Weak references to the rounds' blocks. Every test here must have one."""
    found = []

    def noted(*arguments):
        if arenas := arena.arenas_for(*arguments):
            found.append(weakref.ref(arenas[0]._free.base))
        return arenas

    monkeypatch.setattr(admission, "arenas_for", noted)
    monkeypatch.setattr(admission, "cores", lambda: 3)
    yield found
    assert found


@pytest.mark.parametrize("name", ["mean", "median"])
def test_the_result_is_that_of_the_arrays_in_any_order(name):
    expected = aggregators.create(name).aggregate(payloads(dict))["state_dict"]
    reply = aggregators.create(name).aggregate(payloads()[::-1])
    assert column(reply, "client_id") == [4, 3, 2, 1, 0]
    assert reply["state_dict"] == pack(expected)


def test_a_list_of_tensors_and_one_that_stands_alone():
    as_list = aggregators.create("median").aggregate(payloads(lambda m: [*map(pack, m.values())], "parameters"))
    alone = aggregators.create("median").aggregate(payloads(lambda m: pack(np.tile(m["d"], 2)), "vector"))
    expected = np.median([model["d"] for model in MODELS], axis=0)
    np.testing.assert_array_equal(unpack(as_list["parameters"][3]), expected)
    np.testing.assert_array_equal(unpack(alone["vector"]), np.tile(expected, 2))


def written(at, text):
    return lambda tensor: tensor | {"data": tensor["data"][:at] + text + tensor["data"][at + len(text) :]}


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (written(2_000_000, "!"), "not the base64"),
        (written(2_000_000, "\n"), "not the base64"),
        (written(2_000_000, "é"), "not the base64"),
        (written(END_OF_A_PIECE - 4, "AA=="), "not the base64"),
        (lambda tensor: tensor | {"data": tensor["data"].replace("=", "A")}, "not the base64"),
        (lambda tensor: tensor | {"data": tensor["data"][:-4]}, "not the base64"),
        (lambda tensor: tensor | {"data": None}, "base64 text as data"),
        (lambda tensor: tensor | {"shape": [10**12]}, "max_elements"),
        (written(2_000_000, "/" * 16), "NaN"),
    ],
)
def test_a_bad_tensor_sets_only_its_sender_aside(spoil, reason):
    sent = payloads()
    expected = aggregators.create("mean").aggregate(sent[1:])["state_dict"]
    sent[0]["state_dict"]["d"] = spoil(sent[0]["state_dict"]["d"])
    reply = aggregators.create("mean").aggregate([*sent, "no dict"])
    assert column(reply, "accepted") == [False, True, True, True, True, False]
    assert reason in column(reply, "reason")[0]
    assert reply["state_dict"] == expected


def test_neither_state_nor_reply_keeps_the_block_alive(blocks):
    aggregator = aggregators.create("scaffold")
    sent = [one | {"control_delta": one["delta"], "base_state": pack(MODELS[0])} for one in payloads(field="delta")]
    reply = aggregator.aggregate(sent)
    assert (column(reply, "accepted"), blocks[0]()) == ([True] * 5, None)


def test_a_block_is_used_again_only_once_no_tensor_looks_into_it_and_a_small_round_frees_it():
    class Keeper(aggregators.DenseAggregator):
        def combine(self, this):
            kept.append(this.payloads[0].state_dict["d"].values[5:])
            return super().combine(this)

    kept, doubled = [], payloads(lambda model: pack({name: 2 * values for name, values in model.items()}))
    for sent in (payloads(), doubled):
        Keeper().aggregate(sent)
    np.testing.assert_array_equal(kept[0] * 2, kept[1])
    address = kept.pop().ctypes.data
    Keeper().aggregate(payloads())
    assert kept.pop().ctypes.data == address
    memory = weakref.ref(arena._spare[0])
    aggregators.create("mean").aggregate([{"vector": [1.0], "n_samples": 1}])
    assert memory() is None


def test_a_teams_class_reads_in_the_callers_thread_alone():
    threads = set()

    class Own(aggregators.DenseAggregator):
        def read(self, raw, decoder):
            threads.add(threading.get_ident())
            return super().read(raw, decoder)

    Own().aggregate(payloads())
    assert threads == {threading.get_ident()}


def test_the_block_follows_the_text_that_came_and_stops_at_the_limit():
    boast = {"vector": pack(np.zeros(3)) | {"shape": [10**9]}}
    unfounded, whole, *_ = (len(one._free) for one in admission.arenas_for([boast, *payloads()], Limits()))
    assert (round(whole, -3), unfounded) == (round(sum(MODELS[0][name].nbytes for name in "abd"), -3), 0)
    assert admission.arenas_for(payloads(), Limits(max_elements=1000)) is None
