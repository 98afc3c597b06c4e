"""Nearest-neighbour mixing (Allouah et al. 2023): each update becomes the mean of those nearest to it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from aggregators.kernels.columns import Columns
from aggregators.kernels.devices import Array, DeviceArray
from aggregators.kernels.geometry import gram_matrix, squared_distances


@dataclass(frozen=True)
class MixedColumns(Columns):
    """The matrix `mixture @ updates`. Each block is mixed as it is read, so the mixed updates are never stored."""

    #: One row for each mixed update, and one column for each client.
    mixture: Array = field(kw_only=True)

    def _as_sent(self) -> Columns:
        return Columns(self.tensors, self.mixture.shape[1], self.dtype, self.device, self.limit)

    def unmixed(self, weights: Array) -> tuple[Columns, Array]:
        return self._as_sent(), weights @ self.mixture

    def of_clients(self, chosen: Array) -> Columns:
        return replace(self, mixture=self.mixture[chosen], clients=len(chosen))

    @property
    def exact_dtype(self) -> str:
        return "float64"

    @property
    def reading_bytes(self) -> int:
        return 3 * self._as_sent().block_bytes("float64")

    def pieces(self, dtype: str) -> Iterator[tuple[slice, list[Array]]]:
        return ((span, list(block)) for span, block in self.blocks(dtype))

    def blocks(self, dtype: str | None = None, min_width: int = 2048) -> Iterator[tuple[slice, DeviceArray]]:
        mixture = self.device.put(self.mixture)
        # A GPU may round the inputs of a float32 matrix product to TF32, so this one is in float64.
        # The block, its product and the product's copy are in memory at once, so the blocks are kept narrow.
        for span, block in self._as_sent().blocks("float64", min(min_width, 8192)):
            yield span, self.device.put(mixture @ block, dtype or self.dtype)


def mixed(columns: Columns, neighbours: int) -> MixedColumns:
    """Each update replaced by the mean of the `neighbours` nearest to it, itself included.

    >>> updates = Columns([[np.array([value]) for value in (0.0, 2.0, 10.0)]], 3)
    >>> mixed(updates, 2).matrix().ravel().tolist()
    [1.0, 1.0, 6.0]
    """
    distances = squared_distances(gram_matrix(columns))
    np.fill_diagonal(distances, -1)  # another client may be at distance 0 too, and each must come first for itself
    nearest = np.argsort(distances, axis=1, kind="stable")[:, :neighbours]
    mixture = np.zeros_like(distances)
    np.put_along_axis(mixture, nearest, 1 / neighbours, axis=1)
    # The Gram matrix has screened every value, so the mixed columns need no limit.
    return MixedColumns(columns.tensors, columns.clients, columns.dtype, columns.device, mixture=mixture)
