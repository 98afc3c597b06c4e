"""A number's centre, unit and limits, which no stray value or code for "not recorded" may move."""

import re
from math import ceil, floor, log10

import numpy as np

from aggregators.kernels.devices import Array
from clients.tables.numbers import MAX_NUMBER
from clients.tasks.features import Number

#: Other clinics have sicker patients than the sample, so the limits lie this many times its range beyond its ends.
_MARGIN = 5
#: Registries write "not recorded" as a row of nines, and "not asked" or "refused" as eights or sevens.
_CODE = re.compile(r"-9|-?([789])\1+[789]?(\.9+)?")
#: These are as often true values, so unless they are beyond the limits, the reader decides.
_DOUBTFUL = (0, -1, 77, 88, 99)
#: Far values in more rows than this are a second group of patients or another unit, and no slips.
_MOST_STRAYS, _MOST_STRAY_SHARE = 2, 0.02
#: Fewer values than this do not show what is usual.
_MIN_VALUES = 4
#: Values so many units from the centre are slips, or a long tail.
_LONG_TAIL = 10


def _limits(low: float, high: float) -> tuple[float, float]:
    """Far beyond these ends, and so round that they are no patient's value.

    >>> _limits(0.5, 6.2), _limits(18, 89)
    ((-30.0, 40.0), (-400.0, 500.0))
    """
    margin = _MARGIN * (high - low)
    step = 10.0 ** floor(log10(margin))
    ends = floor((low - margin) / step) * step, ceil((high + margin) / step) * step
    return max(float(f"{ends[0]:.15g}"), -MAX_NUMBER), min(float(f"{ends[1]:.15g}"), MAX_NUMBER)


def _connected(distinct: Array) -> Array:
    """The sorted values that no wide gap parts from their middle half. A long tail has no such gap, and is kept."""
    if len(distinct) < _MIN_VALUES:
        return distinct
    reached = distinct[len(distinct) // 4 : len(distinct) - len(distinct) // 4]
    while True:
        low, high = _limits(reached[0], reached[-1])
        within = distinct[(distinct >= low) & (distinct <= high)]
        if len(within) == len(reached):
            return reached
        reached = within


def _has_two_groups(distinct: Array) -> bool:
    """Whether the widest gap dwarfs the range of the values below it, as between metres and centimetres."""
    top = int(np.diff(distinct).argmax())
    is_wide = distinct[top + 1] - distinct[top] > _MARGIN * (distinct[top] - distinct[0])
    return bool(is_wide and 2 * _MIN_VALUES <= top + 1 <= len(distinct) - _MIN_VALUES)


def _stands_apart(value: float, numbers: Array) -> bool:
    others = numbers[numbers != value]
    if len(others) == len(numbers) or len(np.unique(others)) < _MIN_VALUES:
        return False
    gap = max(others.min() - value, value - others.max())
    return bool(gap > max(others.std(), 1) or value < 0 <= others.min())


def _codes(numbers: Array) -> list[float]:
    """The values that are written as codes are, and lie outside all others."""
    distinct, codes = np.unique(numbers), list[float]()
    connected = _connected(distinct)
    suspects = [value for value in distinct.tolist() if _CODE.fullmatch(f"{value:.15g}")]
    # From the outside in, so that 9999 does not hide 999, nor 999 hide 998.
    for value in sorted(suspects, key=abs, reverse=True):
        neighbours = [one for one in suspects if 0 < abs(one - value) <= 2]
        rest = numbers[~np.isin(numbers, codes + neighbours)]
        if value not in connected or (value not in _DOUBTFUL and _stands_apart(value, rest)):
            codes.append(value)
    return sorted(codes)


def draft_number(name: str, numbers: Array, missing: list[str]) -> tuple[Number, list[str]]:
    """The feature, and what to say of it.

    Args:
        name: The column's.
        numbers: Its recorded values, of which at least two differ.
        missing: The words in it that mean "not recorded".

    >>> lactate, said = draft_number("lactate", np.array([1.1, 1.6, 2.0, 2.4, 3.1, 54321]), [])
    >>> lactate.centre, lactate.unit, lactate.limits, len(said)
    (2.04, 0.7, (-10.0, 20.0), 1)
    """
    said = []
    if codes := [f"{code:.15g}" for code in _codes(numbers)]:
        numbers = numbers[~np.isin(numbers, np.array(codes, float))]
        said.append(
            f"it has {' and '.join(codes)} apart from its other values, which is taken to mean 'not recorded'; "
            f"if that is wrong, change missing = [{', '.join(codes)}] and the limits in its section"
        )
    distinct = np.unique(numbers)
    is_far = ~np.isin(numbers, _connected(distinct))
    if 0 < is_far.sum() <= max(_MOST_STRAYS, _MOST_STRAY_SHARE * len(numbers)):
        numbers = numbers[~is_far]
        said.append(
            "it has a stray value or a few, far from all others, which its `limits` make count as not recorded; "
            "if they are true, widen the limits"
        )
    elif is_far.any() or _has_two_groups(distinct):
        said.append("it has a group of values far from the others, which is kept; check that all have one unit")
    usual = numbers
    for value in _DOUBTFUL:
        if _stands_apart(value, usual):
            usual = usual[usual != value]
            said.append(
                f"it has {value} apart from its other values, which is kept as a value; "
                f"if it means 'not recorded', write missing = [{value}] in its section"
            )
    # Rounded, so that neither is one patient's value, and odds ratios are for a round amount.
    unit = max(float(f"{usual.std():.1g}"), 1 / MAX_NUMBER)
    centre = round(float(usual.mean()), 1 - floor(log10(unit)))
    if np.abs(usual - centre).max() > _LONG_TAIL * unit:
        said.append(
            f"it has values over {_LONG_TAIL} units from its centre, which can sway a linear model; "
            "if they are slips, narrow its `limits`, and if they are a long tail, try a logarithm"
        )
    limits = _limits(numbers.min(), numbers.max())
    return Number(name, centre=centre, unit=unit, missing=[*codes, *missing], limits=limits), said
