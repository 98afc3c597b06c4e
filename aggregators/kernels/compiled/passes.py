"""Each compiled loop over a stretch of columns, in the calling thread. Like `Columns.blocks`, each screens."""

from collections.abc import Callable, Iterator

import numpy as np

from aggregators.kernels.columns import Columns
from aggregators.kernels.compiled.device import CompiledDevice
from aggregators.kernels.compiled.sizes import SQUARE, TILE, VECTOR_BYTES
from aggregators.kernels.devices import CPU, Array

#: A network takes longer to compile the more clients it has: here about two seconds. Past this, numpy sorts.
MAX_NETWORK = 160
#: Past this many clients, BLAS makes a Gram matrix faster than our loop does.
MAX_GRAM = 160
_COPY_BYTES = 1 << 20


def covers(columns: Columns, most_clients: float = float("inf")) -> bool:
    return isinstance(columns.device, CompiledDevice) and columns.clients <= most_clients


def _loop(columns: Columns, name: str, *details: str | int) -> Callable[..., float]:
    assert isinstance(columns.device, CompiledDevice)
    return columns.device.loop(name, *details)


def _addresses(columns: Columns, dtype: str) -> Iterator[tuple[slice, Array]]:
    """Stretches of columns, each with the address of every client's values, which holds until the next is asked for.

    The loops trust an address blindly. So rows are read in place only if they are plain arrays of `dtype`, and at
    least a vector long. All others are copied, whole tiles at a time, so that the order of every sum stays the same.
    """
    wanted = np.dtype(dtype)
    lanes = VECTOR_BYTES // wanted.itemsize
    for span, rows in columns.pieces(dtype):
        size = span.stop - span.start
        if size >= lanes and all(_is_plain(row, wanted, size) for row in rows):
            yield span, np.array([row.ctypes.data for row in rows], np.intp)
            continue
        step = max(_COPY_BYTES // (len(rows) * wanted.itemsize * TILE), 1) * TILE
        for start in range(0, size, step):
            width = min(step, size - start)
            copy = np.zeros((len(rows), max(width, lanes)), wanted)
            np.stack([row[start : start + width] for row in rows], out=copy[:, :width])
            places = copy.ctypes.data + copy.strides[0] * np.arange(len(rows), dtype=np.intp)
            yield slice(span.start + start, span.start + start + width), places


def _is_plain(row: Array, dtype: np.dtype[np.generic], size: int) -> bool:
    return row.dtype == dtype and row.shape == (size,) and row.strides == (dtype.itemsize,) and row.flags.aligned


def weighted_sum_into(out: Array, columns: Columns, weights: Array) -> None:
    loop, factors = _loop(columns, "weighted_sum", columns.dtype), weights.astype(columns.dtype)
    for span, addresses in _addresses(columns, columns.dtype):
        columns.screen(loop(addresses, factors, out[span]))


def formula_into(out: Array, columns: Columns, name: str, option: int, dtype: str) -> None:
    """One of the formulas in `lanes`, on the values as `dtype`."""
    loop = _loop(columns, "formula", dtype, name, columns.clients, option)
    lanes = VECTOR_BYTES // np.dtype(dtype).itemsize
    for span, addresses in _addresses(columns, dtype):
        target = out[span]
        results = target if len(target) >= lanes and target.dtype == dtype else np.empty(max(len(target), lanes), dtype)
        columns.screen(loop(addresses, results))
        if results is not target:
            target[:] = results[: len(target)]


def squared_norms(columns: Columns) -> Array:
    dtype, norms = columns.exact_dtype, np.zeros(columns.clients)
    loop = _loop(columns, "squared_norms", dtype)
    for span, addresses in _addresses(columns, dtype):
        columns.screen(loop(addresses, span.stop - span.start, norms))
    return norms


def gram_about(columns: Columns, centre: Array | None) -> Array:
    dtype, clients = columns.exact_dtype, columns.clients
    loop, padded = _loop(columns, "gram", dtype), clients + -clients % SQUARE
    # Rows that lie a power of two apart in memory push each other out of the cache, so each is a little longer.
    tile, total = CPU.empty((padded, TILE + 8), "float64"), np.zeros((padded, padded))
    tile[clients:] = 0
    for span, addresses in _addresses(columns, dtype):
        origin = np.zeros(0) if centre is None else centre[span].astype(np.float64)
        columns.screen(loop(addresses, span.stop - span.start, origin, tile, total))
    lower = np.tril(total[:clients, :clients])
    whole: Array = lower + np.tril(lower, -1).T
    return whole
