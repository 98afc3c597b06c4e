"""The clients' models as the rows of one matrix that is never built."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import TypeVar

import numpy as np

from aggregators.kernels.cores import cores
from aggregators.kernels.devices import CPU, Array, Device, DeviceArray
from aggregators.kernels.threads import SERIAL_BLAS, in_threads

T = TypeVar("T")
_MAX_BLOCK_BYTES = 10 << 20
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

    @property
    def worth_threads(self) -> bool:
        return self.device.is_host and self.clients * self.width >= 2 * _STRETCH_VALUES

    def in_threads(
        self, work: "Callable[[slice, Columns], T]", scratch_bytes: int = 2 << 20, most: int = _MAX_STRETCHES
    ) -> list[T]:
        """`work(span, stretch)` for each stretch of the columns, on as many cores as there are.

        Where the cuts fall can change how a sum is rounded. So they depend on the shapes and on `most` alone.

        Args:
            work: Its results are returned in the order of the columns.
            scratch_bytes: The memory that one call of `work` takes.
            most: How many stretches there may be.
        """
        if not self.worth_threads:
            return [work(slice(0, self.width), self)]
        stretches = self._stretches(min(self.clients * self.width // _STRETCH_VALUES, most, _MAX_STRETCHES))
        with SERIAL_BLAS:
            return in_threads(lambda stretch: work(*stretch), stretches, self.threads(scratch_bytes))

    def threads(self, scratch_bytes: int) -> int:
        """How many may run at once, if each takes so much memory."""
        return min(cores(), max(_MAX_SCRATCH_BYTES // (scratch_bytes + self.reading_bytes), 2))

    def _stretches(self, count: int) -> "list[tuple[slice, Columns]]":
        """About equally wide. Cutting a tensor takes a slice of every client, so a cut prefers a tensor's end."""
        spans, step = self.spans, self.width / count
        ends = [span.stop for span in spans]
        cuts = {0, ends[-1]}
        for even in (round(step * place) for place in range(1, count)):
            after = bisect_left(ends, even)
            distance, nearest = min((abs(end - even), end) for end in ends[max(after - 1, 0) : after + 1])
            cuts.add(nearest if distance <= ends[-1] / _MAX_STRETCHES / 2 else even)
        stretches = []
        for first, last in pairwise(sorted(cuts)):
            tensors = []
            for own, rows in zip(spans, self.tensors, strict=True):
                if own.start < last and first < own.stop:
                    cut = slice(max(first - own.start, 0), last - own.start)
                    tensors.append(rows if first <= own.start and own.stop <= last else [row[cut] for row in rows])
            stretches.append((slice(first, last), replace(self, tensors=tensors)))
        return stretches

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
