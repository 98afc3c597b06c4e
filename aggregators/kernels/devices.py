"""Where the arithmetic runs: numpy on the CPU, or torch on any of its devices."""

import ctypes
import math
import sys
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

#: From numpy 2.5 on, `NDArray` is an alias that the SDK's pydantic warns about, so its meaning is spelled out.
Array = np.ndarray[tuple[Any, ...], np.dtype[Any]]
#: An ndarray or a torch tensor, whichever the device works with.
DeviceArray = Any


class Device:
    """numpy, in blocks that stay in the processor's cache."""

    name = "cpu"
    #: For the report: the library that did the arithmetic, and any remarks on it.
    kernels = "numpy"
    notes: tuple[str, ...] = ()
    xp: Any = np

    def __deepcopy__(self, memo: dict[int, Any]) -> "Device":
        return self

    @property
    def is_host(self) -> bool:
        """Whether its arrays are numpy's."""
        return self.xp is np

    def fallback_note(self, error: Exception) -> str | None:
        """What to tell the user if a plainer device may succeed where this error stopped this one; or else None."""
        return None

    def block_bytes(self) -> int:
        return 1 << 19

    def empty(self, shape: tuple[int, ...], dtype: str) -> DeviceArray:
        # Vector loads that straddle cache lines run at half speed, and malloc aligns to 16 bytes only.
        size = math.prod(shape) * np.dtype(dtype).itemsize
        raw = np.empty(size + 64, np.uint8)
        start = -raw.ctypes.data % 64
        return raw[start : start + size].view(dtype).reshape(shape)

    def put(self, values: DeviceArray, dtype: str | None = None) -> DeviceArray:
        return np.asarray(to_host(values), dtype)

    def staging(self, size: int, dtype: str) -> Array:
        """Host memory in which a block is gathered, and from which `put` is quickest."""
        flat: Array = self.empty((size,), dtype)
        return flat

    def sum_of_squares(self, block: DeviceArray) -> float:
        return float(np.vecdot(block, block).sum())

    def sort(self, block: DeviceArray) -> DeviceArray:
        # numpy sorts what lies side by side in memory quickest, and transposing the whole block at once is cheap.
        columns = np.ascontiguousarray(block.T)
        columns.sort(axis=1)
        return columns.T


class TorchDevice(Device):
    """torch, in blocks sized to the device's free memory.

    A global switch lets torch round the inputs of float32 matrix products to TF32's ten bits. The kernels
    use no such product, so that switch cannot change a result.
    """

    kernels = "torch"

    def __init__(self, name: str) -> None:
        import_module("torch")
        self.name = name if name.startswith("cuda") else f"torch-{name}"
        self._target = name

    @property
    def xp(self) -> Any:
        return sys.modules["torch"]

    def fallback_note(self, error: Exception, work: str = "this round") -> str:
        """CUDA's failures have no common class, so any error counts. One that is not its fault will come again."""
        # Only torch's allocator has an error class for a lack of memory; CUDA's context and cuBLAS just say so.
        said = any(words in str(error) for words in ("out of memory", "ALLOC_FAILED"))
        if said or isinstance(error, self.xp.cuda.OutOfMemoryError):
            return f"{self.name} ran out of memory, so {work} ran on the CPU"
        return f"{self.name} failed ({summary(error)}), so {work} ran on the CPU; device='cpu' skips the attempt"

    def block_bytes(self) -> int:
        if self._target == "cpu":
            return 1 << 21
        # A sort needs room for its values, its int64 indices and its workspace.
        room: int = self.xp.cuda.mem_get_info(self._target)[0] // 16
        # The block's size sets the order of summation, and with it the rounding, while free memory varies.
        # So the size is rounded down to a power of two, and is always the same with 2 GB free or more.
        return min(1 << max(room.bit_length() - 1, 0), 1 << 27)

    def empty(self, shape: tuple[int, ...], dtype: str) -> DeviceArray:
        return self.xp.empty(shape, dtype=getattr(self.xp, dtype), device=self._target)

    def put(self, values: DeviceArray, dtype: str | None = None) -> DeviceArray:
        if isinstance(values, np.ndarray):  # torch takes only writable, contiguous, native arrays
            values = self.xp.from_numpy(np.require(values, values.dtype.newbyteorder("="), ["C", "W"]))
        # Moving and converting in one call would convert on the host, and copy from that unpinned result.
        moved = values.to(self._target)
        return moved.to(getattr(self.xp, dtype)) if dtype else moved

    def staging(self, size: int, dtype: str) -> Array:
        # A GPU reads pinned memory directly. From any other, the driver first makes a pinned copy of its own.
        flat: Array = self.xp.empty(size, dtype=getattr(self.xp, dtype), pin_memory=self._target != "cpu").numpy()
        return flat

    def sum_of_squares(self, block: DeviceArray) -> float:
        return float((block * block).sum())

    def sort(self, block: DeviceArray) -> DeviceArray:
        return self.xp.sort(block, dim=0).values


CPU = Device()


def summary(error: Exception) -> str:
    """An error of a library in one short line, for a note.

    >>> summary(RuntimeError("CUDA error: launch failure\\nFor debugging, ..."))
    'RuntimeError: CUDA error: launch failure'
    """
    return ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])[:200]


def to_host(values: DeviceArray) -> Array:
    host: Array = values if isinstance(values, np.ndarray) else values.cpu().numpy()
    return host


@cache
def cuda_available() -> bool:
    """Asks for NVIDIA's driver first, so that a machine without one never pays for importing torch."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        import torch

        return torch.cuda.is_available()
    except (OSError, ImportError, RuntimeError):
        return False
