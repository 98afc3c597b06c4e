"""Memory that is fresh from the system comes a page at a time, and slowly. These have glibc use freed memory again.

mallopt(3) describes all that they rely on. Other allocators are left as they are.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_KEEPING = {_TRIM_THRESHOLD: -1, _MMAP_MAX: 0}
#: The settings cannot be read, so they go back to where `keep_freed_memory` moves them.
_USUAL = {_MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 64 << 20, _MMAP_MAX: 65_536}


def keep_freed_memory() -> None:
    """glibc keeps up to twice the largest block under 32 MB that was ever freed. So this frees one, untouched.

    That costs a process up to about 70 MB more, so it is for runs with much traffic: a crowd's, or a team's own app.
    """
    bytes(31 << 20)


@contextmanager
def keeping_large_blocks(expected_bytes: int) -> Iterator[None]:
    """The main thread keeps all that it frees, and the system gets it back at the end. No other thread can do that."""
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
