"""A stand-in for a GPU: tensors that keep CUDA's rules, and are computed on the CPU.

They refuse to mix with host tensors or to become numpy, every transfer is a copy, `empty` is full of NaN, and dropout
has a random generator of its own. So a missing transfer fails here as it would on a GPU. Speed, drivers, memory and a
GPU's rounding are not imitated, and no test on the stand-in says anything about them.
"""

from contextlib import contextmanager, nullcontext
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from aggregators.kernels.devices import cuda_available

GPU, HOST = torch.device("cuda", 0), torch.device("cpu")
_TO, _DATA = torch.Tensor.to, torch.Tensor.data
_FACTORIES = ("empty", "zeros", "ones", "full", "arange", "rand", "randn", "tensor", "as_tensor")
#: CUDA allows these between devices. It also allows assigning to a slice, but that would hide a transfer.
_ACROSS = ("copy_", "_has_compatible_shallow_copy_type")
_GENERATOR = torch.Generator()


def _is_gpu(device):
    return device is not None and torch.device(device).type == "cuda"


def _marked(tensor):
    if type(tensor) is torch.Tensor:
        tensor.__class__ = StrictTensor
    return tensor


@contextmanager
def _the_gpus_generator():
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(_GENERATOR.get_state())
        yield
        _GENERATOR.set_state(torch.get_rng_state())


def _to(tensor, *arguments, copy=False, **options):
    if arguments and torch.is_tensor(like := arguments[0]):
        arguments = like.device, like.dtype
    device, dtype, *_ = torch._C._nn._parse_to(*arguments, **options)
    is_there = isinstance(tensor, StrictTensor)
    goes_there = is_there if device is None else _is_gpu(device)
    if not is_there and not goes_there:
        return _TO(tensor, *arguments, copy=copy, **options)
    with torch._C.DisableTorchFunctionSubclass():
        result = _TO(tensor, dtype or tensor.dtype, copy=copy or is_there != goes_there)
    return _marked(result) if goes_there else result


def _require_one_device(name, operands):
    """A single number may stay on the host, unless the result is written into it."""
    in_place = name.endswith("_") and (name.startswith("__i") or not name.startswith("__"))
    for place, one in enumerate(tree_leaves(operands)):
        if isinstance(one, np.ndarray) and one.ndim:
            raise TypeError(f"{name}: can't mix a cuda:0 tensor with a numpy array")
        if torch.is_tensor(one) and not isinstance(one, StrictTensor) and (one.ndim or (in_place and place == 0)):
            raise RuntimeError(f"{name}: Expected all tensors to be on the same device, but found cuda:0 and cpu")


class StrictTensor(torch.Tensor):
    device, is_cuda, is_cpu = GPU, True, False
    to = _to

    def cpu(self):
        return self.to(HOST)

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first")
        return self.detach().cpu().numpy()

    def __array__(self, *arguments, **options):
        return self.numpy()

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        name, options = getattr(function, "__name__", ""), options or {}
        if name not in _ACROSS:
            _require_one_device(name, [arguments[0]] if name == "__getitem__" else [arguments, options])
        with torch._C.DisableTorchFunctionSubclass(), _the_gpus_generator() if "dropout" in name else nullcontext():
            result = function(*arguments, **options)
        return result if name == "copy_" else tree_map_only(torch.Tensor, _marked, result)


class StrictParameter(StrictTensor, torch.nn.Parameter):
    def __new__(cls, data, requires_grad=True):
        return torch.Tensor._make_subclass(cls, data, requires_grad)


def _set_data(tensor, data):
    """This is how a module moves its parameters and their gradients."""
    with torch._C.DisableTorchFunctionSubclass():
        _DATA.__set__(tensor, data)
    for on_host, on_gpu in ((torch.Tensor, StrictTensor), (torch.nn.Parameter, StrictParameter)):
        if type(tensor) in (on_host, on_gpu):
            tensor.__class__ = on_gpu if isinstance(data, StrictTensor) else on_host


def _made(factory, *arguments, device=None, pin_memory=False, **options):
    if not _is_gpu(device):
        return factory(*arguments, device=device, **options)
    if arguments and torch.is_tensor(arguments[0]):
        return factory(*arguments, **options).to(GPU)
    made = factory(*arguments, **options).to(GPU)
    if factory.__name__ == "empty":
        made.fill_(torch.nan if made.is_floating_point() else -1)
    return made


@contextmanager
def strict_cuda():
    """While it lasts, torch has a device "cuda" in every thread, and the package finds it."""
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(torch.Tensor, "to", _to)
        patches.setattr(torch.Tensor, "cuda", lambda tensor, device=None: tensor.to(GPU))
        for name in _FACTORIES:
            patches.setattr(torch, name, partial(_made, getattr(torch, name)))
        patches.setattr(torch.cuda, "current_device", lambda: 0)
        patches.setattr(torch.cuda, "mem_get_info", lambda device: (32 << 20, 1 << 30))  # small, for several blocks
        patches.setattr(torch.cuda, "manual_seed", _GENERATOR.manual_seed)
        patches.setattr(torch.cuda, "get_rng_state", lambda device=0: _GENERATOR.get_state())
        patches.setattr(torch.cuda, "set_rng_state", lambda state, device=0: _GENERATOR.set_state(state))
        patches.setattr(torch.Tensor, "data", property(_DATA.__get__, _set_data), raising=False)
        cuda_available.cache_clear()
        with patch("ctypes.CDLL"), patch("torch.cuda.is_available", return_value=True):
            assert cuda_available()  # it remembers the answer
        try:
            yield
        finally:
            cuda_available.cache_clear()
