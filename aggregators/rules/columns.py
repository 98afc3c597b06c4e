"""The clients' models as the rows of one matrix that is never built."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from aggregators.rules.devices import CPU, Array, Device, DeviceArray

_MAX_BLOCK_BYTES = 8 << 20


class SuspectValuesError(ArithmeticError):
    """A block may hold NaN, infinity or a value past the limit. Find its sender, and start again."""


@dataclass(frozen=True)
class Columns:
    """Hands out the matrix a block of columns at a time, screening each block while it is in cache."""

    #: For each tensor, one flat array a client.
    tensors: list[list[Array]]
    clients: int
    dtype: str = "float64"
    device: Device = CPU
    #: None once the values are known to be good.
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

    def trusted(self) -> "Columns":
        """For a second pass over values that the first has screened."""
        return replace(self, limit=None)

    def of_clients(self, chosen: Array) -> "Columns":
        return replace(self, tensors=[[rows[i] for i in chosen] for rows in self.tensors], clients=len(chosen))

    def of_tensor(self, index: int) -> "Columns":
        return replace(self, tensors=[self.tensors[index]])

    def halves(self) -> list["Columns"]:
        """The front half of every tensor, and the back half."""
        fronts = [[row[: row.size // 2] for row in rows] for rows in self.tensors]
        backs = [[row[row.size // 2 :] for row in rows] for rows in self.tensors]
        return [replace(self, tensors=fronts), replace(self, tensors=backs)]

    def blocks(self, dtype: str | None = None, min_width: int = 2048) -> Iterator[tuple[slice, DeviceArray]]:
        """Each block is scratch space: it may be overwritten, and the next one replaces it."""
        dtype = dtype or self.dtype
        column_bytes = self.clients * np.dtype(dtype).itemsize
        room = max(self.device.block_bytes(), min(min_width * column_bytes, _MAX_BLOCK_BYTES))
        total = self.width
        # An odd number of cache lines a row, so that the rows do not compete for the same cache sets.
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
        # Halved, so that rounding can only raise a false alarm. NaN fails the comparison too.
        if self.limit is not None and not sum_of_squares <= (self.limit / 2) ** 2:
            raise SuspectValuesError
