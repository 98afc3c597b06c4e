"""Each compiled loop over a stretch of columns, in the calling thread. Like `Columns.blocks`, each screens."""

import math
from collections.abc import Callable

import numpy as np

from aggregators.kernels.addresses import TILE, VECTOR_BYTES, addressed
from aggregators.kernels.columns import Columns
from aggregators.kernels.compiled.device import CompiledDevice
from aggregators.kernels.devices import CPU, Array

#: A network takes longer to compile the more clients it has: here about two seconds. Past this, numpy sorts.
MAX_NETWORK = 160
#: Past this many clients, BLAS makes a Gram matrix faster than our loop does.
MAX_GRAM = 160
#: Memory is fastest when about this many clients are read side by side.
_MAX_GROUP = 10


def covers(columns: Columns, most_clients: float = math.inf) -> bool:
    return isinstance(columns.device, CompiledDevice) and columns.clients <= most_clients


def _loop(columns: Columns, name: str, *details: str | int) -> Callable[..., float]:
    assert isinstance(columns.device, CompiledDevice)
    return columns.device.loop(name, *details)


def weighted_sum_into(out: Array, columns: Columns, weights: Array) -> None:
    groups = math.ceil(columns.clients / _MAX_GROUP)
    group, lanes = math.ceil(columns.clients / groups), VECTOR_BYTES // out.itemsize
    loop = _loop(columns, "weighted_sum", columns.dtype, group)
    # The last group is filled up with repeats of the last client, which get the weight 0.
    senders, factors = np.minimum(np.arange(groups * group), columns.clients - 1), np.zeros(groups * group, out.dtype)
    factors[: columns.clients] = weights
    for span, addresses in addressed(columns, columns.dtype):
        target, addresses = out[span], addresses[senders]
        rest = len(target) % lanes
        columns.screen(loop(addresses, factors, target[: len(target) - rest]))
        if rest:  # one more vector, moved back to end with the row
            start, last = max(len(target) - lanes, 0), np.empty(lanes, out.dtype)
            columns.screen(loop(addresses + start * out.itemsize, factors, last))
            target[start:] = last[: len(target) - start]


def formula_into(out: Array, columns: Columns, name: str, option: int, dtype: str) -> None:
    """One of the formulas in `lanes`, on the values as `dtype`."""
    loop = _loop(columns, "formula", dtype, name, columns.clients, option)
    lanes = VECTOR_BYTES // np.dtype(dtype).itemsize
    for span, addresses in addressed(columns, dtype):
        target = out[span]
        results = target if len(target) >= lanes and target.dtype == dtype else np.empty(max(len(target), lanes), dtype)
        columns.screen(loop(addresses, results))
        if results is not target:
            target[:] = results[: len(target)]


def squared_norms(columns: Columns) -> Array:
    dtype, norms = columns.exact_dtype, np.zeros(columns.clients)
    loop = _loop(columns, "squared_norms", dtype)
    for span, addresses in addressed(columns, dtype):
        columns.screen(loop(addresses, span.stop - span.start, norms))
    return norms


def gram_about(columns: Columns, centre: Array | None) -> Array:
    """Only the lower triangle of the result is complete."""
    dtype, clients = columns.exact_dtype, columns.clients
    loop, padded = _loop(columns, "gram", dtype), clients + -clients % 3  # the loop takes three rows at a time
    # Rows that lie a power of two apart in memory push each other out of the cache, so each is a little longer.
    tile, total = CPU.empty((padded, TILE + 8), "float64"), np.zeros((padded, padded))
    tile[clients:] = 0
    for span, addresses in addressed(columns, dtype):
        origin = np.zeros(0) if centre is None else centre[span].astype(np.float64)
        columns.screen(loop(addresses, span.stop - span.start, origin, tile, total))
    return total[:clients, :clients]
