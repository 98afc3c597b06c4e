"""How much of the machine this process may use."""

import os


def cores() -> int:
    """The cores that this process may run on. Under `taskset` or a cluster's scheduler, the machine has more.

    >>> cores() >= 1
    True
    """
    if hasattr(os, "sched_getaffinity"):  # macOS and Windows have none
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
