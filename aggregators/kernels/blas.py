"""The weighted sum by BLAS, in a form that several threads can run at once.

numpy has no `y += a * x` in one pass, and scipy's wrapper of it holds the GIL. scipy also publishes the same routines
for Cython, and ctypes calls those without the GIL.

With the supported wrappers, a whole round of the mean without the extra `fast` takes 22% more CPU time for 10 clients
of 2M parameters, and 17% more for 50 of 1M. It also loses its further cores. The result is the same.
"""

import ctypes
from functools import cache
from typing import Any

import numpy as np
from scipy.linalg import cython_blas

from aggregators.kernels.addresses import address, addressed
from aggregators.kernels.columns import Columns
from aggregators.kernels.devices import Array

#: So many numbers of the total and of one client stay in cache between the two routines.
PIECE = 1 << 17


def _routine(name: str, result: Any, pointers: int) -> Any:
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    capsule = cython_blas.__pyx_capi__[name]
    return ctypes.CFUNCTYPE(result, *[ctypes.c_void_p] * pointers)(pointer_in(capsule, name_of(capsule)))


@cache
def _axpy_and_dot(dtype: str) -> tuple[Any, Any]:
    letter, number = {"float32": ("s", ctypes.c_float), "float64": ("d", ctypes.c_double)}[dtype]
    return _routine(f"{letter}axpy", None, 6), _routine(f"{letter}dot", number, 5)


def weighted_sum_into(out: Array, columns: Columns, weights: Array) -> None:
    axpy, dot = _axpy_and_dot(columns.dtype)
    # BLAS takes every argument by its address. A small int64 reads rightly as 32 bits too, on a little-endian machine.
    factors, count, stride = weights.astype(columns.dtype), np.zeros(1, np.int64), np.ones(1, np.int64)
    at_count, at_stride = address(count), address(stride)
    at_factors = [address(factors) + client * factors.itemsize for client in range(len(factors))]
    for span, places in addressed(columns, columns.dtype):
        for start in range(0, span.stop - span.start, PIECE):
            total, squares = out[span][start : start + PIECE], 0.0
            total.fill(0)
            count[0], at_total = len(total), address(total)
            for at_row, at_factor in zip((places + start * out.itemsize).tolist(), at_factors, strict=True):
                # The routine that only reads is the quicker at fetching a row from memory, so it goes first.
                if columns.limit is not None:
                    squares += dot(at_count, at_row, at_stride, at_row, at_stride)
                axpy(at_count, at_factor, at_row, at_stride, at_total, at_stride)
            columns.screen(squares)
