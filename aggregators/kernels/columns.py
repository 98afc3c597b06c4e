"""The clients' models as the rows of one matrix that is never built."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import TypeVar

import numpy as np

from aggregators.kernels.cores import cores
from aggregators.kernels.devices import CPU, Array, Device, DeviceArray
from aggregators.kernels.threads import SERIAL_BLAS, in_threads

T = TypeVar("T")
_MAX_BLOCK_BYTES = 8 << 20
#: Starting a thread takes time, so the columns are cut into stretches of no fewer values than this.
_STRETCH_VALUES = 2_000_000
_MAX_STRETCHES = 16
#: For all threads of a pass together, so that memory does not grow with the number of cores.
_MAX_SCRATCH_BYTES = 20 << 20


class SuspectValuesError(ArithmeticError):
    """A block may hold NaN, infinity or a value past the limit. Find its sender, and start again."""


@dataclass(frozen=True)
class Columns:
    """Hands out the matrix a block of columns at a time.

    Reading a large model from memory costs more than the arithmetic on it. So each block is screened for NaN,
    infinity and huge values as it is handed out, while it is still in the processor's cache.
    """

    #: For each tensor, one flat array a client.
    tensors: list[list[Array]]
    clients: int
    dtype: str = "float64"
    device: Device = CPU
    #: The largest value that screening lets pass; None once the values are known to be good.
    limit: float | None = None

    @property
    def spans(self) -> list[slice]:
        """The columns of each tensor."""
        ends = accumulate((rows[0].size for rows in self.tensors), initial=0)
        return [slice(start, stop) for start, stop in pairwise(ends)]

    @property
    def width(self) -> int:
        return sum(rows[0].size for rows in self.tensors)

    @property
    def exact_dtype(self) -> str:
        """The narrower of float32 and float64 that rounds no client's values."""
        return "float64" if any(row.itemsize > 4 for rows in self.tensors for row in rows) else "float32"

    @property
    def reading_bytes(self) -> int:
        """The memory that it takes to hand out a block, beyond the block."""
        return 0

    def output(self) -> DeviceArray:
        return self.device.empty((self.width,), self.dtype)

    def matrix(self) -> Array:
        """All of it at once, in float64 on the host, with one row a client."""
        matrix = np.empty((self.clients, self.width))
        for span, block in replace(self, device=CPU).blocks("float64"):
            matrix[:, span] = block
        return matrix

    def trusted(self) -> "Columns":
        """For a second pass over values that the first has screened."""
        return replace(self, limit=None)

    def unmixed(self, weights: Array) -> "tuple[Columns, Array]":
        """The rows as the clients sent them, and the weights that give the same weighted sum from those rows.

        Only `MixedColumns` has other rows than the clients sent, so here nothing changes.
        """
        return self, weights

    def of_clients(self, chosen: Array) -> "Columns":
        return replace(self, tensors=[[rows[i] for i in chosen] for rows in self.tensors], clients=len(chosen))

    def of_tensor(self, index: int) -> "Columns":
        return replace(self, tensors=[self.tensors[index]])

    def in_threads(
        self, work: "Callable[[slice, Columns], T]", scratch_bytes: int = 1 << 20, most: int = _MAX_STRETCHES
    ) -> list[T]:
        """`work(span, stretch)` for each stretch of the columns, on as many cores as there are.

        Where the cuts fall can change how a sum is rounded. So they depend on the shapes alone, never on the cores.

        Args:
            work: Its results are returned in the order of the columns.
            scratch_bytes: The memory that one call of `work` takes.
            most: How many stretches there may be.
        """
        count = min(self.clients * self.width // _STRETCH_VALUES, most, _MAX_STRETCHES)
        if count < 2 or not self.device.is_host:
            return [work(slice(0, self.width), self)]
        threads = min(cores(), max(_MAX_SCRATCH_BYTES // (scratch_bytes + self.reading_bytes), 2))
        # An even count keeps two cores, the commonest small machine, busy to the end.
        with SERIAL_BLAS:
            return in_threads(lambda span: work(span, self._within(span)), self._cuts(count - count % 2), threads)

    def _cuts(self, count: int) -> list[slice]:
        ends = [self.width * place // count for place in range(count + 1)]
        return [slice(start, stop) for start, stop in pairwise(ends) if start < stop]

    def _within(self, span: slice) -> "Columns":
        tensors = []
        for own, rows in zip(self.spans, self.tensors, strict=True):
            start, stop = max(span.start, own.start) - own.start, min(span.stop, own.stop) - own.start
            if start < stop:
                tensors.append(rows if stop - start == rows[0].size else [row[start:stop] for row in rows])
        return replace(self, tensors=tensors)

    def pieces(self, dtype: str) -> Iterator[tuple[slice, list[Array]]]:
        """Each client's values a tensor at a time, in place and unscreened. `dtype` is for values that must be made."""
        return zip(self.spans, self.tensors, strict=True)

    def block_bytes(self, dtype: str | None = None, min_width: int = 2048) -> int:
        """The size of the blocks that `blocks` hands out."""
        wanted = min_width * self.clients * np.dtype(dtype or self.dtype).itemsize
        return max(self.device.block_bytes(), min(wanted, _MAX_BLOCK_BYTES))

    def blocks(self, dtype: str | None = None, min_width: int = 2048) -> Iterator[tuple[slice, DeviceArray]]:
        """Each block is scratch space: it may be overwritten, and the next one replaces it."""
        dtype = dtype or self.dtype
        # Rows that lie a power of two apart in memory push each other out of the cache. So the width is made
        # an odd multiple of 16 numbers.
        width = self.block_bytes(dtype, min_width) // (self.clients * np.dtype(dtype).itemsize) // 32 * 32 + 16
        # The way to a GPU is slow, so float32 values are widened only once they are there.
        staged = dtype if self.device.is_host or dtype == "float32" else self.exact_dtype
        for span, gathered in self._gathered(width, staged):
            block = self.device.put(gathered, dtype)
            if self.limit is not None:
                self.screen(self.device.sum_of_squares(block))
            yield span, block

    def _gathered(self, width: int, dtype: str) -> Iterator[tuple[slice, Array]]:
        """Blocks on the host. Each is in one piece of memory, so that it goes to a GPU in one copy."""
        total = self.width
        staging = self.device.staging(self.clients * min(width, total), dtype)
        done = filled = 0
        for rows in self.tensors:
            start, size = 0, rows[0].size
            while start < size:
                block = staging[: self.clients * min(width, total - done)].reshape(self.clients, -1)
                stop = min(start + block.shape[1] - filled, size)
                for target, row in zip(block[:, filled : filled + stop - start], rows, strict=True):
                    target[:] = row[start:stop]
                filled += stop - start
                start = stop
                if filled == block.shape[1]:
                    yield slice(done, done + filled), block
                    done, filled = done + filled, 0

    def screen(self, sum_of_squares: float) -> None:
        # No value exceeds the root of the sum of squares. The sum is rounded, so it is held to half the limit:
        # then rounding can raise a false alarm, but cannot hide a bad value. NaN fails the comparison too.
        if self.limit is not None and not sum_of_squares <= (self.limit / 2) ** 2:
            raise SuspectValuesError
