import base64
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import aggregate, column, through_the_wire, vectors
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from aggregators import AggregationError, pack, unpack
from aggregators.testing.mutations import mutated

DTYPES = st.sampled_from(["f2", "f4", "f8", ">f4", "i1", "i8", "u2", "?"])


@given(arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0)))
def test_pack_and_unpack_keep_every_bit(array):
    back = unpack(through_the_wire(pack({"a": array.T})))["a"]
    assert (back.shape, back.dtype.name, back.flags.writeable) == (array.T.shape, array.dtype.name, True)
    assert back.tobytes() == array.T.astype(back.dtype).tobytes()


def test_the_packed_format_is_little_endian_base64():
    data = base64.b64encode(b"\x00\x00\x80\x3f\x00\x00\x00\xc0").decode()
    assert pack(np.float32([1, -2])) == {"__packed__": 1, "dtype": "float32", "shape": [2], "data": data}


FORMS = {"list": np.ndarray.tolist, "array": np.array, "torch": torch.tensor, "packed": pack}


@pytest.mark.parametrize("most", FORMS)
@pytest.mark.parametrize("first", FORMS)
def test_the_reply_takes_the_commonest_form(first, most):
    rows = [FORMS[form](np.full((1, 2), value, "f4")) for form, value in ((first, 0), (most, 3), (most, 6))]
    reply = aggregate("mean", vectors(rows))["vector"]
    assert type(reply) is {"list": list, "packed": dict}.get(most, np.ndarray)
    assert unpack(reply).dtype == ("f8" if most == "list" else "f4")
    np.testing.assert_allclose(unpack(reply), [[3, 3]], rtol=1e-6)


@pytest.mark.parametrize("name", ["mean", "median", "geometric_median", "clipped_mean"])
def test_shapes_and_types_are_kept(name, device):
    def model(value):
        shapes = {
            "half": ((2,), "f2"),
            "scalar": ((), "f4"),
            "empty": ((0, 3), "f4"),
            "double": ((1, 1), "f8"),
        }
        return {key: np.full(shape, value, dtype) for key, (shape, dtype) in shapes.items()}

    reply = aggregate(name, [{"n_samples": 1, "state_dict": model(2)} for _ in range(3)], device=device)
    assert list(reply["state_dict"]) == list(model(2))
    for key, expected in model(2).items():
        np.testing.assert_allclose(reply["state_dict"][key], expected, rtol=1e-6, strict=True)


def test_an_empty_tensor_that_lost_its_shape_on_the_wire_still_matches():
    payload = {"n_samples": 1, "state_dict": {"empty": np.zeros((0, 3), "f4")}}
    assert all(column(aggregate("fedavg", [payload, through_the_wire(payload)]), "accepted"))


def test_bfloat16_stays_so_only_when_packed_and_rounds_as_torch_does():
    first, second = torch.randn(2, 500, generator=torch.Generator().manual_seed(0)).bfloat16()
    packed = aggregate("mean", vectors([pack(first), pack(second)]))["vector"]
    assert packed["dtype"] == "bfloat16"
    np.testing.assert_array_equal(unpack(packed), ((first.float() + second.float()) / 2).bfloat16().float().numpy())
    assert aggregate("mean", vectors([first, second]))["vector"].dtype == "f4"
    ones, threes = (pack({"w": torch.tensor([v], dtype=torch.bfloat16)}) for v in (1, 3))
    assert unpack(aggregate("fedavg", [{"n_samples": 1, "state_dict": s} for s in (ones, threes)])["state_dict"])[
        "w"
    ] == [2]


def test_a_wide_float_that_would_overflow_the_reply_is_set_aside():
    reply = aggregate("mean", vectors([np.float16([1]), np.float16([3]), [1e9]]))
    assert reply["vector"] == [2]
    assert "float16" in column(reply, "reason")[2]


def test_counters_take_the_maximum_or_a_median():
    payloads = [{"n_samples": 1, "state_dict": {"n": np.array(n), "on": np.array([n == 13])}} for n in (10, 13, 11)]
    state = aggregate("fedavg", payloads[:2])["state_dict"]
    assert (state["n"], state["n"].dtype, state["n"].shape, state["on"]) == (13, "i8", (), [True])
    assert aggregate("median", payloads)["state_dict"]["n"] == 11
    plain = [{"n_samples": 1, "state_dict": {"bn.num_batches_tracked": n, "w": n}} for n in (10, 13.0)]
    assert repr(aggregate("fedavg", plain)["state_dict"]) == "{'bn.num_batches_tracked': 13, 'w': 11.5}"


def test_parameters_may_be_a_list_of_layers():
    payloads = [{"n_samples": 1, "parameters": [np.full(size, v + size) for size in range(1, 13)]} for v in (0.0, 2.0)]
    assert [layer.tolist() for layer in aggregate("mean", payloads)["parameters"]] == [
        [1.0 + n] * n for n in range(1, 13)
    ]


def test_torch_parameters_that_track_gradients_are_read():
    layer = torch.nn.Linear(2, 1)
    reply = aggregate("fedavg", [{"n_samples": 1, "state_dict": dict(layer.named_parameters())}])
    assert not np.shares_memory(reply["state_dict"]["weight"], layer.weight.detach().numpy())
    np.testing.assert_array_equal(reply["state_dict"]["weight"], layer.weight.detach())


GOOD = pack(np.float32([[1, 2, 3]]))


@pytest.mark.parametrize(
    "change",
    [{"shape": [2, 3]}, {"shape": [-1, -3]}, {"shape": [0, 10**15], "data": ""}, {"shape": [1] * 40 + [3]},
     {"shape": 3}, {"dtype": "object"}, {"dtype": "float64"}, {"dtype": ["float32"]}, {"data": "!" * 16},
     {"data": "é" * 16}, {"data": "AAAAAAAAAAAAAA=="}, {"data": None}, {"__packed__": 2}],
    ids=str,
)  # fmt: skip
def test_a_packed_tensor_that_lies_is_refused(change):
    with pytest.raises(AggregationError, match=r"^w: .*(pack|max_|dtype|upgrade)"):
        unpack({"w": GOOD | change})


@given(mutated(GOOD))
def test_a_mutated_tensor_is_refused_or_is_what_it_declares(packed):
    try:
        array = unpack({"w": packed})["w"]
    except AggregationError:
        return
    assert list(array.shape) == packed["shape"]
    assert array.size * (2 if packed["dtype"] == "bfloat16" else array.itemsize) == len(
        base64.b64decode(packed["data"])
    )


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory with RLIMIT_AS")
def test_refusals_allocate_nothing_large():
    code = """
import resource, numpy as np, psutil, aggregators
honest = [{"n_samples": 1, "vector": [1.0]}] * 2
aggregators.create("mean").aggregate(honest, 2)
cap = psutil.Process().memory_info().vms + 60_000_000
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
packed = aggregators.pack([1.0])
deep, loop = [], []
for _ in range(100_000):
    deep = [deep]
loop.append(loop)
bombs = [packed | {"shape": [10**9, 10**9]}, packed | {"shape": [200_000_000]},
         packed | {"shape": [10**9, 0], "data": ""},
         [[[0.0] * 2000] * 2000] * 2000, np.broadcast_to(1.0, (10**5, 10**5)), deep, loop]
for bomb in bombs:
    reply = aggregators.create("mean").aggregate([{"n_samples": 1, "vector": bomb}, *honest], 3)
    assert reply["vector"] == [1.0] and reply["report"]["clients"][0]["reason"]
tree = dict.fromkeys(["left", "right", "feature", "threshold", "probability"], packed | {"shape": [10**8]})
for trees in ([tree], [tree] * 10**6):
    try:
        aggregators.create("forest_union").aggregate([{"n_samples": 1, "n_features": 1, "trees": trees}], 1)
    except aggregators.AggregationError:
        print("refused")
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "refused\n" * 2
