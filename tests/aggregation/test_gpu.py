"""When a GPU is chosen, how data gets there, and what a failure costs. torch's CPU device stands in for it."""

import itertools

import numpy as np
import pytest
import torch
from helpers import aggregate, vectors

import aggregators
from aggregators import AggregationError, DenseAggregator
from aggregators.dense import placement
from aggregators.kernels.columns import Columns
from aggregators.kernels.devices import TorchDevice, cuda_available

without_cuda = pytest.mark.skipif(cuda_available(), reason="there is a CUDA device")


@without_cuda
def test_a_forced_device_that_is_absent_is_an_error():
    with pytest.raises(AggregationError, match="'cuda' was asked for, but torch finds no GPU"):
        aggregators.create("fedavg", device="cuda")


@pytest.mark.parametrize(
    ("name", "model", "expected"),
    [
        ("median", {"state_dict": {"w": np.ones(4)}}, "torch-cpu"),
        ("median", {"delta": {"w": np.ones((2, 2))}}, "torch-cpu"),
        ("median", {"state_dict": {"w": np.ones(3)}}, "cpu"),
        ("median", {"vector": np.ones(4)}, "cpu"),
        ("median", {"delta": {"w": np.ones(4)}}, "cpu"),
        ("mean", {"state_dict": {"w": np.ones(4)}}, "cpu"),
    ],
)
def test_auto_takes_the_gpu_only_for_a_large_network_and_more_than_a_mean(name, model, expected, monkeypatch):
    monkeypatch.setattr(placement, "WORTH_A_GPU", 12)
    monkeypatch.setattr(placement, "cuda_available", lambda: True)
    monkeypatch.setattr(placement, "TorchDevice", lambda name: TorchDevice("cpu"))
    assert aggregate(name, [model | {"n_samples": 1}] * 3)["report"]["device"] == expected


@without_cuda
def test_cuda_that_is_promised_but_cannot_start_costs_only_a_note(monkeypatch):
    monkeypatch.setattr(placement, "WORTH_A_GPU", 0)
    monkeypatch.setattr(placement, "cuda_available", lambda: True)
    reply = aggregate("median", [{"state_dict": {"w": [value]}} for value in (1, 2, 9)])
    assert (reply["state_dict"], reply["report"]["device"]) == ({"w": [2.0]}, "cpu")
    assert reply["report"]["notes"][0].startswith("cuda failed (")


class Failing(TorchDevice):
    """It fails after `steps_left` steps, and then loses all that it holds, as a broken CUDA context does."""

    def __init__(self, error):
        super().__init__("cpu")
        self.error, self.steps_left, self.held = error, float("inf"), []

    def step(self, tensor):
        self.steps_left -= 1
        if self.steps_left < 0:
            for lost in self.held:
                lost.fill_(torch.nan if lost.is_floating_point() else -1)
            raise self.error
        self.held.append(tensor)
        return tensor

    def empty(self, shape, dtype):
        return self.step(super().empty(shape, dtype))

    def put(self, values, dtype=None):
        return self.step(super().put(values, dtype).clone())


def deltas(number):
    rows = np.random.default_rng(number).normal(size=(4, 5))
    start = {"base_state": [0] * 5} if number == 0 else {}
    return [{"client_id": i, "n_samples": 1, "delta": r, "control_delta": r} | start for i, r in enumerate(rows)]


@pytest.mark.parametrize("name", ["fedadam", "scaffold", "crowd", "centered_clipping"])
def test_a_failure_at_any_step_of_a_round_harms_no_state(name, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "cpu", torch.Tensor.clone)  # from a GPU, this is a copy
    reference = aggregators.create(name, device="cpu")
    expected = [reference.aggregate(deltas(number)) for number in range(5)]
    field = "delta" if "delta" in expected[0] else "state_dict"
    for steps in itertools.count():
        device = Failing(RuntimeError("CUDA error: an illegal memory access was encountered"))
        tested, used = aggregators.create(name, device=device), []
        for number, device.steps_left in enumerate([np.inf, np.inf, np.inf, steps, np.inf]):
            reply = tested.aggregate(deltas(number))
            np.testing.assert_allclose(reply[field], expected[number][field])
            used.append(reply["report"]["device"])
            assert any("illegal memory access" in note for note in reply["report"]["notes"]) == (used[-1] == "cpu")
        if "cpu" not in used:
            break
        assert used == ["torch-cpu"] * 3 + ["cpu", "torch-cpu"]
    assert steps > 3


@pytest.mark.parametrize(
    ("error", "said"),
    [
        (torch.cuda.OutOfMemoryError(), "ran out of memory"),
        (RuntimeError("CUDA error: out of memory"), "ran out of memory"),
        (RuntimeError("CUBLAS_STATUS_ALLOC_FAILED"), "ran out of memory"),
        (torch.cuda.DeferredCudaCallError("no driver\nfor more, see"), "failed (DeferredCudaCallError: no driver)"),
    ],
)
def test_the_note_names_the_failure(error, said):
    device = Failing(error)
    device.steps_left = 0
    [note] = aggregate("mean", vectors([[1.0]]), device=device)["report"]["notes"]
    assert note.startswith(f"torch-cpu {said}, so this round ran on the CPU")


def test_a_mistake_in_a_teams_rule_is_not_blamed_on_the_device():
    def broken(updates, weights):
        return weights[99]

    with pytest.raises((IndexError, AggregationError), match="99"):
        DenseAggregator(rule=broken, device=TorchDevice("cpu")).aggregate(vectors([[1.0]]))


def test_each_block_goes_over_in_one_copy_from_the_staging_memory_and_as_narrow_as_it_came():
    class Watched(TorchDevice):
        staged, copies = [], []

        def staging(self, size, dtype):
            self.staged.append(super().staging(size, dtype))
            return self.staged[-1]

        def put(self, values, dtype=None):
            self.copies.append((values.ctypes.data, values.flags.c_contiguous, values.dtype))
            return super().put(values, dtype)

    rows = np.random.default_rng(0).random((6, 100_001), "f4")
    device = Watched("cpu")
    columns = Columns([list(part) for part in np.array_split(rows, 40, axis=1)], 6, "float32", device)
    blocks = [block.clone() for _, block in columns.blocks("float64")]
    np.testing.assert_array_equal(torch.hstack(blocks), rows)
    assert (len(blocks), blocks[0].dtype) == (3, torch.float64)
    assert device.copies == [(device.staged[0].ctypes.data, True, np.float32)] * 3


def test_staging_memory_for_cuda_is_pinned(monkeypatch):
    if cuda_available():
        assert torch.from_numpy(TorchDevice("cuda").staging(10, "float32")).is_pinned()
        return
    asked = {}
    monkeypatch.setattr(torch, "empty", lambda size, **options: asked.update(options) or torch.zeros(size))
    TorchDevice("cuda").staging(10, "float32")
    assert asked["pin_memory"] is True
