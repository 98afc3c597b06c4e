"""Sorting networks, which order all columns at once."""

from functools import cache


def _depth_first(pairs: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """The same steps, each right after those that it waits for, so that the rows in use fit in the registers."""
    waits_for, latest = [], dict[int, int]()
    for step, pair in enumerate(pairs):
        waits_for.append([latest[row] for row in pair if row in latest])
        latest |= dict.fromkeys(pair, step)
    done: dict[int, tuple[int, int]] = {}

    def take(step: int) -> None:
        if step not in done:
            for earlier in waits_for[step]:
                take(earlier)
            done[step] = pairs[step]

    for row in sorted(latest):
        take(latest[row])
    return list(done.values())


@cache
def selection_network(size: int, trim: int | None = None) -> list[tuple[int, int, bool, bool]]:
    """The comparisons that bring the middle values of `size` rows into the middle rows, in any order.

    A sorting network is a fixed list of steps, each of which puts the minimum of two rows in one and the maximum
    in the other. The steps do not depend on the values, so each works on all columns at once. This is Batcher's
    merge exchange network, without the steps that the sum of all but `trim` rows at each end does not need.
    Without `trim`, it sorts the rows.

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
    pairs = _depth_first(pairs)
    if trim is None:
        return [(low, high, True, True) for low, high in pairs]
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
