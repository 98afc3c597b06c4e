"""Memory that is fresh from the system comes a page at a time, and slowly. So glibc is made to reuse freed memory.

mallopt(3) describes the settings. Other allocators are left as they are.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
#: Never shrink the heap, and take even the largest blocks from it.
_KEEPING = {_TRIM_THRESHOLD: -1, _MMAP_MAX: 0}
#: The settings cannot be read, so they go back to where `keep_freed_memory` moves them.
_USUAL = {_MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 64 << 20, _MMAP_MAX: 65_536}


def keep_freed_memory() -> None:
    """glibc keeps up to twice the largest block under 32 MB that was ever freed. So this frees one, untouched.

    The process then holds tens of megabytes more. So call it only for runs with much traffic, such as a crowd's.
    """
    bytes(31 << 20)


@contextmanager
def keeping_large_blocks(expected_bytes: int) -> Iterator[None]:
    """Within it, the main thread reuses even the largest blocks that it frees. The system gets them back at the end."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    try:
        for setting in _KEEPING.items():
            libc.mallopt(*setting)
        # numpy asks Linux for huge pages, which come far more quickly. Texts that take the freed block get them too.
        np.empty(expected_bytes, np.uint8)
        yield
    finally:
        for setting in _USUAL.items():
            libc.mallopt(*setting)
        libc.malloc_trim(0)
