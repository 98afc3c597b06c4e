"""Rules on the order of each coordinate's values: the median, and means of the middle values."""

import numpy as np

from aggregators.kernels.columns import Columns
from aggregators.kernels.compiled import passes
from aggregators.kernels.devices import DeviceArray
from aggregators.kernels.networks import selection_network

#: Past this many clients, sorting each column beats a network of numpy's whole-row comparisons.
_MAX_NETWORK = 40
#: Threads take turns with the GIL between two comparisons, so each comparison must be long.
_NETWORK_WIDTH = 131072
#: For the same reason, a block that is sorted has about so many values.
_SORT_VALUES = 1 << 19


def _middle_rows(block: DeviceArray, spare: DeviceArray, trim: int) -> list[DeviceArray]:
    rows = list(block)
    for low, high, keep_low, keep_high in selection_network(len(rows), trim):
        first, second = rows[low], rows[high]
        if keep_low:
            rows[low] = np.minimum(first, second, out=spare)
            spare = first
        if keep_high:
            np.maximum(first, second, out=second)
    return rows[trim : len(rows) - trim]


def trimmed_mean(columns: Columns, trim: int) -> DeviceArray:
    """Drop `trim` values at each end of each coordinate, and average the rest.

    >>> trimmed_mean(Columns([[np.array([value]) for value in (1.0, 2, 6, 100)]], 4), trim=1).tolist()
    [4.0]
    """
    out = columns.output()
    if passes.covers(columns, passes.MAX_NETWORK):
        columns.in_threads(lambda span, part: passes.formula_into(out[span], part, "trimmed_mean", trim, columns.dtype))
    elif columns.device.is_host and columns.clients <= _MAX_NETWORK:
        scratch = columns.block_bytes(min_width=_NETWORK_WIDTH)
        # These blocks are large, so each thread takes one stretch. No result here depends on where the cuts fall.
        columns.in_threads(
            lambda span, part: _trim_by_network(out[span], part, trim), scratch, columns.threads(scratch)
        )
    else:
        scratch = 2 * columns.block_bytes(min_width=_SORT_VALUES // columns.clients)
        columns.in_threads(lambda span, part: _trim_by_sorting(out[span], part, trim), scratch)
    return out


def _trim_by_network(out: DeviceArray, columns: Columns, trim: int) -> None:
    spare = None
    for span, block in columns.blocks(min_width=_NETWORK_WIDTH):
        width = block.shape[1]
        spare = columns.device.empty((width,), columns.dtype) if spare is None else spare
        total, *others = _middle_rows(block, spare[:width], trim)
        for row in others:
            total += row
        np.divide(total, columns.clients - 2 * trim, out=out[span])


def _trim_by_sorting(out: DeviceArray, columns: Columns, trim: int) -> None:
    device, count = columns.device, columns.clients
    for span, block in columns.blocks(min_width=_SORT_VALUES // count):
        device.xp.divide(device.sort(block)[trim : count - trim].sum(0), count - 2 * trim, out=out[span])


def median(columns: Columns) -> DeviceArray:
    """The middle value of each coordinate; for an even count, the mean of the two middle ones."""
    return trimmed_mean(columns, (columns.clients - 1) // 2)


def mean_around_median(columns: Columns, keep: int) -> DeviceArray:
    """In each coordinate, the mean of the `keep` values nearest its median. Of two equally near, the lower counts.

    >>> mean_around_median(Columns([[np.array([value]) for value in (0.0, 1, 5, 6, 7)]], 5), 3).tolist()
    [6.0]
    """
    out = columns.output()
    if passes.covers(columns, passes.MAX_NETWORK):
        dtype = columns.exact_dtype
        columns.in_threads(lambda span, part: passes.formula_into(out[span], part, "mean_around_median", keep, dtype))
    else:
        scratch = 3 * columns.block_bytes("float64")
        columns.in_threads(lambda span, part: _around_median_into(out[span], part, keep), scratch)
    return out


def _around_median_into(out: DeviceArray, columns: Columns, keep: int) -> None:
    device, count = columns.device, columns.clients
    ranks = device.put(np.arange(count)[:, None])
    # In float32, rounding would often decide which of two values is nearer.
    for span, block in columns.blocks("float64"):
        ordered = device.sort(block)
        twice_the_median = ordered[(count - 1) // 2] + ordered[count // 2]
        # The nearest values are a run of the sorted ones. It starts one place later for each value
        # that lies further from the median than the one `keep` places above it.
        start = (ordered[: count - keep] + ordered[keep:] < twice_the_median).sum(0)
        out[span] = (ordered * ((start <= ranks) & (ranks < start + keep))).sum(0) / keep
