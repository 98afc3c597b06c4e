"""Weighted sums, and the weights that go into them."""

import numpy as np
from scipy.linalg.blas import get_blas_funcs

from aggregators.kernels import blas
from aggregators.kernels.columns import Columns
from aggregators.kernels.compiled import passes
from aggregators.kernels.devices import Array, DeviceArray


def weighted_sum(columns: Columns, weights: Array, out: DeviceArray = None) -> DeviceArray:
    """sum_k w_k x_k, over the clients' updates x_k.

    >>> updates = Columns([[np.array([1.0]), np.array([3.0])]], clients=2)
    >>> weighted_sum(updates, np.array([0.25, 0.75])).tolist()
    [2.5]
    """
    out = columns.output() if out is None else out
    columns, weights = columns.unmixed(weights)
    # On the CPU, copying into blocks would take longer than adding. So all but the last branch read in place.
    if passes.covers(columns):
        columns.in_threads(lambda span, stretch: passes.weighted_sum_into(out[span], stretch, weights))
    elif columns.worth_threads:
        columns.in_threads(lambda span, stretch: blas.weighted_sum_into(out[span], stretch, weights))
    elif columns.device.is_host:
        _accumulate(columns, weights.tolist(), out)
    else:
        factors = columns.device.put(weights[:, None], columns.dtype)
        for span, block in columns.blocks():
            # A GPU may round the inputs of a float32 matrix product to TF32, so multiply and add instead.
            columns.device.xp.sum(block * factors, 0, out=out[span])
    return out


def _accumulate(columns: Columns, weights: list[float], out: Array) -> None:
    """The weighted sum of a small round, where scipy's wrappers cost less than finding addresses would."""
    axpy, dot = get_blas_funcs(("axpy", "dot"), dtype=out.dtype)
    squares = 0.0
    for span, rows in zip(columns.spans, columns.tensors, strict=True):
        for start in range(0, rows[0].size, blas.PIECE):
            total = out[span][start : start + blas.PIECE]
            total.fill(0)
            for row, weight in zip(rows, weights, strict=True):
                piece = row[start : start + blas.PIECE].astype(out.dtype, copy=False)
                axpy(piece, total, a=weight)
                if columns.limit is not None:
                    squares += dot(piece, piece)
    columns.screen(squares)


def shares(amounts: Array) -> Array:
    result: Array = amounts / amounts.sum()
    return result


def capped(weights: Array, cap: float) -> Array:
    """Hold every weight to `cap`, and share the excess among the others in proportion.

    No n weights that add up to 1 can all be under 1/n, so a lower cap gives equal weights.

    >>> capped(np.array([0.8, 0.15, 0.05]), 0.6).round(9).tolist()
    [0.6, 0.3, 0.1]
    """
    if cap * len(weights) <= 1:
        return np.full(len(weights), 1 / len(weights))
    full = np.zeros(len(weights), bool)
    while (over := ~full & (weights > cap)).any():
        full |= over
        rest = np.where(full, 0, np.maximum(weights, 1e-300))
        weights = np.full(len(full), cap) if full.all() else np.where(full, cap, shares(rest) * (1 - cap * full.sum()))
    return weights


def reweighted(sizes: Array, judged: Array, scores: Array) -> Array:
    """Weights in which the `judged` clients split their joint size share by `scores`. The others keep their own.

    >>> reweighted(np.array([50, 25, 25]), np.array([False, True, True]), np.array([3, 1])).tolist()
    [0.5, 0.375, 0.125]
    """
    weights = shares(sizes)
    weights[judged] = weights[judged].sum() * shares(scores)
    return weights
