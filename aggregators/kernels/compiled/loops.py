"""The loops that numba compiles. They read the clients' own memory, from the `addresses` of equally long rows.

Nothing here checks an index, and nothing holds the GIL. A loop that reads values for the first time returns the sum
of their squares, for `Columns.screen`. Each function gives a loop for one type, with its signature.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import carray, types
from numba.extending import intrinsic

from aggregators.kernels.addresses import TILE, VECTOR_BYTES
from aggregators.kernels.compiled.lanes import add_weighted, apply_formula
from aggregators.kernels.devices import Array

Loop = tuple[Callable[..., float], str]


@intrinsic
def _pointer(typing: Any, address: Any) -> Any:
    return types.voidptr(address), lambda context, builder, signature, values: builder.inttoptr(
        values[0], context.get_value_type(types.voidptr)
    )


def weighted_sum(dtype: str, group: int) -> Loop:
    """The clients come in whole groups, and `out` in whole vectors. A group's sum is added to `out` at once."""
    number, lanes = getattr(np, dtype), VECTOR_BYTES // np.dtype(dtype).itemsize

    def loop(addresses: Array, weights: Array, out: Array) -> float:
        squares, all_squares = np.zeros(lanes, number), 0.0
        for start in range(0, len(out), 8 * TILE):
            stop = min(start + 8 * TILE, len(out))
            total = out[start:stop]
            for j in range(len(total)):
                total[j] = 0
            for first in range(0, len(addresses), group):
                their_weights, their_addresses = weights[first:], addresses[first:]
                for column in range(start, stop, lanes):
                    add_weighted(their_weights, group, their_addresses, column, out, squares)
        for j in range(lanes):
            all_squares += squares[j]
        return all_squares

    return loop, f"float64(intp[::1], {dtype}[::1], {dtype}[::1])"


def squared_norms(dtype: str) -> Loop:
    number = getattr(np, dtype)

    def loop(addresses: Array, width: int, norms: Array) -> float:
        all_squares = 0.0
        for k in range(len(addresses)):
            for start in range(0, width, TILE):
                size, squares = min(TILE, width - start), 0.0
                row = carray(_pointer(addresses[k]), width, number)[start:]
                for j in range(size):
                    squares += np.float64(row[j]) * np.float64(row[j])
                norms[k] += squares
                all_squares += squares
        return all_squares

    return loop, "float64(intp[::1], intp, float64[::1])"


def gram(dtype: str) -> Loop:
    number = getattr(np, dtype)

    def loop(addresses: Array, width: int, centre: Array, tile: Array, total: Array) -> float:
        """Adds to the lower triangle of `total`. An empty `centre` is the origin."""
        squares = 0.0
        for start in range(0, width, TILE):
            size, origin = min(TILE, width - start), centre[start:]
            for k in range(len(addresses)):
                row = carray(_pointer(addresses[k]), width, number)[start:]
                for j in range(size):
                    tile[k, j] = value = np.float64(row[j])
                    squares += value * value
                for j in range(min(size, len(origin))):
                    tile[k, j] -= origin[j]
            # Nine products from six loads keep the processor busy, where one from two would leave it waiting.
            for i in range(0, len(total), 3):
                for k in range(0, i + 1, 3):
                    ap = aq = ar = bp = bq = br = cp = cq = cr = 0.0
                    for j in range(size):
                        a, b, c = tile[i, j], tile[i + 1, j], tile[i + 2, j]
                        p, q, r = tile[k, j], tile[k + 1, j], tile[k + 2, j]
                        ap, aq, ar = ap + a * p, aq + a * q, ar + a * r
                        bp, bq, br = bp + b * p, bq + b * q, br + b * r
                        cp, cq, cr = cp + c * p, cq + c * q, cr + c * r
                    for place, product in enumerate((ap, aq, ar, bp, bq, br, cp, cq, cr)):
                        total[i + place // 3, k + place % 3] += product
        return squares

    return loop, "float64(intp[::1], intp, float64[::1], float64[:, ::1], float64[:, ::1])"


def formula(dtype: str, name: str, clients: int, option: int) -> Loop:
    number = getattr(np, dtype)
    lanes = VECTOR_BYTES // np.dtype(dtype).itemsize

    def loop(addresses: Array, out: Array) -> float:
        squares, all_squares = np.zeros(lanes, number), 0.0
        for column in range(0, len(out), lanes):
            # The last vector is moved back to end with the row. The columns that it repeats get the same results.
            apply_formula(name, option, clients, addresses, min(column, len(out) - lanes), out, squares)
        for j in range(lanes):
            all_squares += squares[j]
        return all_squares

    return loop, f"float64(intp[::1], {dtype}[::1])"


#: The loops whose sums the compiler may reorder, as it must to use vectors. It fixes one order, which depends on
#: the row's length alone. No other liberty is taken: numba's full `fastmath` would assume that there is no NaN.
REORDERED = {"squared_norms", "gram"}
