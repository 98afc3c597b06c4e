"""Weighted sums, and the weights that go into them."""

import numpy as np
from scipy.linalg.blas import get_blas_funcs

from aggregators.kernels.columns import Columns
from aggregators.kernels.devices import CPU, Array, DeviceArray

_PIECE = 1 << 17


def weighted_sum(columns: Columns, weights: Array, out: DeviceArray = None) -> DeviceArray:
    """sum_k w_k x_k. [1] and [3] with weights 0.25 and 0.75 give [2.5]."""
    out = columns.output() if out is None else out
    columns, weights = columns.unmixed(weights)
    if columns.device is CPU:
        _accumulate(columns, weights.tolist(), out)
        return out
    factors = columns.device.put(weights[:, None], columns.dtype)
    for span, block in columns.blocks():
        columns.device.xp.sum(block * factors, 0, out=out[span])  # no matrix product, so no TF32
    return out


def _accumulate(columns: Columns, weights: list[float], out: Array) -> None:
    """Adds each client's piece straight from its own memory, and screens it while it is in cache."""
    axpy, dot = get_blas_funcs(("axpy", "dot"), dtype=out.dtype)
    squares = 0.0
    for span, rows in zip(columns.spans, columns.tensors, strict=True):
        for start in range(0, rows[0].size, _PIECE):
            total = out[span][start : start + _PIECE]
            total.fill(0)
            for row, weight in zip(rows, weights, strict=True):
                piece = row[start : start + _PIECE].astype(out.dtype, copy=False)
                axpy(piece, total, a=weight)
                if columns.limit is not None:
                    squares += dot(piece, piece)
    columns.screen(squares)


def shares(amounts: Array) -> Array:
    result: Array = amounts / amounts.sum()
    return result


def capped(weights: Array, cap: float) -> Array:
    """Hold every weight to `cap`, and share the excess among the others in proportion.

    0.8, 0.15 and 0.05 under a cap of 0.6 give 0.6, 0.3 and 0.1. A cap under 1/n gives equal weights.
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
    """The `judged` clients split their joint size share by `scores`; the others keep their own."""
    weights = shares(sizes)
    weights[judged] = weights[judged].sum() * shares(scores)
    return weights
