"""When a GPU is chosen, how data gets there, and what a failure costs."""

import itertools

import numpy as np
import pytest
import torch
from helpers import aggregate, flat, result_of, vectors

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


DENSE = [name for name in aggregators.names() if aggregators.create(name).contract({}).dense]
MATRIX = {"w": np.ones((2, 2))}


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ({"state_dict": {"w": np.ones(1)}}, "cuda"),
        ({"delta": MATRIX}, "cuda"),
        ({"gradient": MATRIX}, "cuda"),
        ({"parameters": [np.ones((2, 2)), np.ones(2)]}, "cuda"),
        ({"vector": np.ones(4)}, "cpu"),
        ({"delta": {"w": np.ones(4)}}, "cpu"),
        ({"weights": np.ones((3, 4)), "bias": np.ones(3)}, "cpu"),
        ({"state_dict": {"weights": np.ones(4), "bias": np.ones(())}}, "cpu"),
    ],
)
def test_auto_takes_the_gpu_for_the_smallest_network_and_for_no_linear_model(model, expected):
    assert aggregate("mean", [model | {"n_samples": 1}] * 3)["report"]["device"] == expected


def network_round(contract, number):
    random = np.random.default_rng(number)

    def tensors():
        return {"w": random.normal(size=(3, 4)), "bn.running_var": random.random(3)}

    fields = [next(one for one in ("state_dict", "delta", "gradient") if one in contract.families), *contract.fields]
    start = {"base_state": {name: values * 0 + 1 for name, values in tensors().items()}} if contract.fields else {}
    return [
        {"client_id": client, "n_samples": 10 + client**2}
        | {name: random.random() for name in contract.signals}
        | {name: tensors() for name in fields if name != "base_state"}
        | (start if number == 0 else {})
        for client in range(7)
    ]


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("name", "options"),
    [(name, {}) for name in DENSE if name not in ("linear", "linear_svm", "fedcrf")]
    + [(name, {"rule": rule}) for name in ("fedadam", "scaffold") for rule in ("median", "krum", "centered_clipping")],
)
def test_auto_aggregates_a_network_on_the_gpu_under_every_rule_and_optimizer(name, options):
    tested, reference = aggregators.create(name, **options), aggregators.create(name, device="cpu", **options)
    for number in range(4):
        reply, expected = (one.aggregate(network_round(tested.contract({}), number)) for one in (tested, reference))
        assert [reply["report"][key] for key in ("device", "kernels")] == ["cuda", "torch"]
        assert expected["report"]["device"] == "cpu"
        for field in {"state_dict"} | ({"control"} & expected.keys()):
            np.testing.assert_allclose(flat(reply[field]), flat(expected[field]), rtol=1e-9, atol=1e-12)


@pytest.mark.cuda
def test_scaffolds_controls_are_combined_on_the_gpu_too(monkeypatch):
    sent, put = [], TorchDevice.put
    monkeypatch.setattr(
        TorchDevice, "put", lambda on, values, *dtype: sent.append(values.max()) or put(on, values, *dtype)
    )
    payload = {"n_samples": 1, "delta": MATRIX, "base_state": MATRIX, "control_delta": {"w": np.full((2, 2), 7.0)}}
    aggregate("scaffold", [payload])
    assert 7 in sent


@pytest.mark.cuda
@pytest.mark.parametrize("optimizer", [None, aggregators.Adam()])
def test_a_teams_numpy_rule_is_reported_on_the_cpu(optimizer):
    def largest(updates, weights):
        return updates.max(axis=0)

    tested, reference = (DenseAggregator(rule=largest, optimizer=optimizer, device=on) for on in ("cuda", "cpu"))
    reply, expected = (one.aggregate(network_round(tested.contract({}), 0)) for one in (tested, reference))
    assert result_of(reply) == result_of(expected)
    assert [reply["report"][key] for key in ("device", "kernels")] == ["cpu", "numpy"]
    assert "the rule largest is written in numpy, so it ran on the CPU" in reply["report"]["notes"]


@without_cuda
@pytest.mark.falls_back
def test_cuda_that_is_promised_but_cannot_start_costs_only_a_note(monkeypatch):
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


@pytest.mark.falls_back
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


@pytest.mark.falls_back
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


@pytest.mark.cuda
def test_staging_memory_for_cuda_is_pinned(monkeypatch, request):
    if request.config.getoption("--gpu"):
        assert torch.from_numpy(TorchDevice("cuda").staging(10, "float32")).is_pinned()
        return
    asked = {}
    monkeypatch.setattr(torch, "empty", lambda size, **options: asked.update(options) or torch.zeros(size))
    TorchDevice("cuda").staging(10, "float32")
    assert asked["pin_memory"] is True


@pytest.mark.cuda
def test_the_device_of_these_tests_keeps_cudas_rules(request):
    """With --gpu, this checks the rules themselves against a real one."""
    host = torch.ones(3)
    there = host.to("cuda")
    for mistake in (lambda: there + host, lambda: torch.cat([host, there]), lambda: host.sum().add_(there.sum())):
        with pytest.raises(RuntimeError, match="device"):
            mistake()
    for mistake in (there.numpy, lambda: np.asarray(there[1:]), lambda: there * np.ones(3), lambda: np.ones(3) * there):
        with pytest.raises(TypeError):
            mistake()
    back = there.cpu()
    there += host.sum()
    assert (host.tolist(), back.tolist(), there.tolist()) == ([1] * 3, [1] * 3, [4] * 3)
    layer = torch.nn.Linear(3, 1).to("cuda")
    layer(there).backward()
    assert (layer.weight.is_cuda, layer.weight.grad.is_cuda, layer.cpu().weight.grad.is_cuda) == (True, True, False)
    assert request.config.getoption("--gpu") or torch.empty(3, device="cuda").isnan().all()


@pytest.mark.cuda
@pytest.mark.xfail(raises=pytest.fail.Exception, strict=True, reason="the planted fault must fail this test")
def test_a_missing_transfer_fails_its_test_although_the_cpu_gives_the_right_result(monkeypatch):
    monkeypatch.setattr(TorchDevice, "put", lambda on, values, dtype=None: torch.as_tensor(values))
    assert aggregate("mean", vectors([[1.0], [3.0]]), device="cuda")["vector"] == [2.0]
