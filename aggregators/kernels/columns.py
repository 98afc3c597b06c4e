"""The clients' models as the rows of one matrix that is never built."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TypeVar

import numpy as np

from aggregators.kernels.devices import CPU, Array, Device, DeviceArray

T = TypeVar("T")
_MAX_BLOCK_BYTES = 8 << 20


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
        ends = np.cumsum([0] + [rows[0].size for rows in self.tensors]).tolist()
        return [slice(start, stop) for start, stop in pairwise(ends)]

    @property
    def width(self) -> int:
        return sum(rows[0].size for rows in self.tensors)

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

    def in_two_threads(self, work: "Callable[[slice, Columns], T]") -> list[T]:
        """`work(span, half)` for the front half of the columns and for the back half, at once."""

        @np.errstate(all="ignore")  # a new thread does not inherit this; bad values are caught by screening
        def run(span: slice) -> T:
            cuts = (slice(max(span.start - own.start, 0), max(span.stop - own.start, 0)) for own in self.spans)
            half = [[row[cut] for row in rows] for rows, cut in zip(self.tensors, cuts, strict=True)]
            return work(span, replace(self, tensors=half))

        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(run, (slice(0, self.width // 2), slice(self.width // 2, self.width))))

    def blocks(self, dtype: str | None = None, min_width: int = 2048) -> Iterator[tuple[slice, DeviceArray]]:
        """Each block is scratch space: it may be overwritten, and the next one replaces it."""
        dtype = dtype or self.dtype
        column_bytes = self.clients * np.dtype(dtype).itemsize
        room = max(self.device.block_bytes(), min(min_width * column_bytes, _MAX_BLOCK_BYTES))
        total = self.width
        # Rows that lie a power of two apart in memory push each other out of the cache. So the width is made
        # an odd multiple of 16 numbers.
        width = min(room // column_bytes // 32 * 32 + 16, total)
        block = self.device.empty((self.clients, width), dtype)
        done = filled = 0
        for rows in self.tensors:
            start, size = 0, rows[0].size
            while start < size:
                stop = min(start + width - filled, size)
                self.device.fill(block, filled, [row[start:stop] for row in rows])
                filled += stop - start
                start = stop
                if filled == width or done + filled == total:
                    if self.limit is not None:
                        self.screen(self.device.sum_of_squares(block[:, :filled]))
                    yield slice(done, done + filled), block[:, :filled]
                    done, filled = done + filled, 0

    def screen(self, sum_of_squares: float) -> None:
        # No value exceeds the root of the sum of squares. The sum is rounded, so it is held to half the limit:
        # then rounding can raise a false alarm, but cannot hide a bad value. NaN fails the comparison too.
        if self.limit is not None and not sum_of_squares <= (self.limit / 2) ** 2:
            raise SuspectValuesError
