"""Where the clients' values lie in memory, for native code that reads them in place and without the GIL."""

from collections.abc import Iterator
from ctypes import c_ssize_t
from functools import reduce
from operator import or_

import numpy as np

from aggregators.kernels.columns import Columns
from aggregators.kernels.devices import Array

#: Native code may read this much at once, so every address that is handed out has at least so many bytes behind it.
VECTOR_BYTES = 32
#: Rows that must be copied are cut at multiples of this many columns. Code that adds across columns a tile at a time
#: then adds in the same order, whether its rows were copied or not.
TILE = 512
_COPY_BYTES = 1 << 20
_word_at, _HEADER_BYTES = c_ssize_t.from_address, object.__basicsize__


def address(array: Array) -> int:
    """What numpy's C interface calls `PyArray_DATA`: the first field after the object's header.

    A round asks for every tensor of every client. With the supported `array.ctypes.data`, the whole mean of 10 to 50
    networks of 62 tensors takes 12 to 18% longer, so this reads the field directly.

    >>> array = np.zeros(5)[2:]
    >>> address(array) == array.ctypes.data
    True
    """
    return _word_at(id(array) + _HEADER_BYTES).value


def addressed(columns: Columns, dtype: str) -> Iterator[tuple[slice, Array]]:
    """Pieces of the columns, unscreened, each with the address of every client's values as `dtype`.

    The addresses hold until the next piece is asked for. Native code trusts them blindly, so rows are read in place
    only if they are plain arrays of the right type and length. All others are copied.
    """
    wanted = np.dtype(dtype)
    shortest = VECTOR_BYTES // wanted.itemsize
    for span, rows in columns.pieces(dtype):
        size = span.stop - span.start
        if size >= shortest and (places := _in_place(rows, wanted, size)) is not None:
            yield span, places
            continue
        step = max(_COPY_BYTES // (len(rows) * wanted.itemsize * TILE), 1) * TILE
        for start in range(0, size, step):
            width = min(step, size - start)
            copy = np.zeros((len(rows), max(width, shortest)), wanted)
            np.stack([row[start : start + width] for row in rows], out=copy[:, :width])
            places = address(copy) + copy.strides[0] * np.arange(len(rows), dtype=np.intp)
            yield slice(span.start + start, span.start + start + width), places


def _in_place(rows: list[Array], dtype: np.dtype[np.generic], size: int) -> Array | None:
    packed = (dtype.itemsize,)
    places = [address(row) for row in rows if row.dtype == dtype and row.strides == packed and len(row) == size]
    aligned = reduce(or_, places, 0) % dtype.itemsize == 0
    return np.array(places, np.intp) if len(places) == len(rows) and aligned else None
