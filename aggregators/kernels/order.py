"""Rules on the order of each coordinate's values: the median, and means of the middle values."""

from functools import cache

import numpy as np

from aggregators.kernels.columns import Columns
from aggregators.kernels.devices import CPU, DeviceArray

#: Past this many clients, sorting each column beats a network of whole-row comparisons.
_MAX_NETWORK = 64
_NETWORK_WIDTH = 65536
#: Starting a second thread takes time, so it pays only from this many values on.
_WORTH_TWO_THREADS = 1.5e7


@cache
def selection_network(size: int, trim: int) -> list[tuple[int, int, bool, bool]]:
    """The comparisons that bring the middle values of `size` rows into the middle rows, in any order.

    A sorting network is a fixed list of steps, each of which puts the minimum of two rows in one and the maximum
    in the other. The steps do not depend on the values, so each works on all columns at once. This is Batcher's
    merge exchange network, without the steps that the sum of all but `trim` rows at each end does not need.

    A step is (low row, high row, whether the minimum is needed, whether the maximum is).

    >>> selection_network(3, trim=1)
    [(0, 2, True, True), (0, 1, False, True), (1, 2, True, False)]
    """
    pairs = []
    top = stride = 1 << max(size - 1, 1).bit_length() - 1
    while stride:
        merge, phase, distance = top, 0, stride
        while distance:
            pairs += [(i, i + distance) for i in range(size - distance) if i & stride == phase]
            merge, phase, distance = merge // 2, stride, merge - stride
        stride //= 2
    # Go backwards from the middle rows. A step can be dropped if nothing later reads either of its rows,
    # or if both are only added up afterwards, since their order does not change the sum.
    needed = set(range(trim, size - trim))
    only_summed = set(needed)
    steps = []
    for low, high in reversed(pairs):
        if {low, high} <= only_summed or not {low, high} & needed:
            continue
        steps.append((low, high, low in needed, high in needed))
        needed |= {low, high}
        only_summed -= {low, high}
    return steps[::-1]


def _middle_rows(block: DeviceArray, spare: DeviceArray, trim: int) -> list[DeviceArray]:
    rows = list(block)
    minimum, maximum = CPU.xp.minimum, CPU.xp.maximum
    for low, high, keep_low, keep_high in selection_network(len(rows), trim):
        first, second = rows[low], rows[high]
        if keep_low:
            rows[low] = minimum(first, second, out=spare)
            spare = first
        if keep_high:
            maximum(first, second, out=second)
    return rows[trim : len(rows) - trim]


def trimmed_mean(columns: Columns, trim: int) -> DeviceArray:
    """Drop `trim` values at each end of each coordinate, and average the rest.

    >>> trimmed_mean(Columns([[np.array([value]) for value in (1.0, 2, 6, 100)]], 4), trim=1).tolist()
    [4.0]
    """
    out = columns.output()
    if columns.device is CPU and columns.clients * columns.width >= _WORTH_TWO_THREADS:
        columns.in_two_threads(lambda span, half: _trim_into(out[span], half, trim))
    else:
        _trim_into(out, columns, trim)
    return out


def _trim_into(out: DeviceArray, columns: Columns, trim: int) -> None:
    device, count = columns.device, columns.clients
    use_network = device is CPU and count <= _MAX_NETWORK
    spare = None
    for span, block in columns.blocks(min_width=_NETWORK_WIDTH if use_network else 0):
        total = out[span]
        if use_network:
            spare = device.empty(total.shape, columns.dtype) if spare is None else spare
            first, *others = _middle_rows(block, spare[: len(total)], trim)
            for row in others:
                first += row
        else:
            first = device.sort(block)[trim : count - trim].sum(0)
        device.xp.divide(first, count - 2 * trim, out=total)


def median(columns: Columns) -> DeviceArray:
    """The middle value of each coordinate; for an even count, the mean of the two middle ones."""
    return trimmed_mean(columns, (columns.clients - 1) // 2)


def mean_around_median(columns: Columns, keep: int) -> DeviceArray:
    """In each coordinate, the mean of the `keep` values nearest its median. Of two equally near, the lower counts.

    >>> mean_around_median(Columns([[np.array([value]) for value in (0.0, 1, 5, 6, 7)]], 5), 3).tolist()
    [6.0]
    """
    out, device, count = columns.output(), columns.device, columns.clients
    ranks = device.put(np.arange(count)[:, None])
    # In float32, rounding would often decide which of two values is nearer.
    for span, block in columns.blocks("float64"):
        ordered = device.sort(block)
        twice_the_median = ordered[(count - 1) // 2] + ordered[count // 2]
        # The nearest values are a run of the sorted ones. It starts one place later for each value
        # that lies further from the median than the one `keep` places above it.
        start = (ordered[: count - keep] + ordered[keep:] < twice_the_median).sum(0)
        out[span] = (ordered * ((start <= ranks) & (ranks < start + keep))).sum(0) / keep
    return out
