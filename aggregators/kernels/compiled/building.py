"""Compiling a loop, and keeping it in numba's cache on disk."""

import hashlib
from collections.abc import Callable
from functools import cache
from importlib.resources import files
from typing import Any

import numba
from llvmlite.binding import get_host_cpu_name

from aggregators.kernels.compiled import loops

_SOURCES = ("networks.py", "addresses.py", "compiled/lanes.py", "compiled/loops.py", "compiled/building.py")


@cache
def _fingerprint() -> str:
    """numba notices a change only in the file that holds a loop, and ours draw on several."""
    digest = hashlib.sha256(f"{numba.__version__} {get_host_cpu_name()}".encode())
    for name in _SOURCES:
        digest.update(files("aggregators.kernels").joinpath(name).read_bytes())
    return digest.hexdigest()[:12]


def build(name: str, details: tuple[str | int, ...], cached: bool) -> Callable[..., float]:
    """The loop that `loops.<name>(*details)` describes, ready to call."""
    loop, signature = getattr(loops, name)(*details)
    # numba keeps one index for each function name. Two processes that add to the same index at once can give
    # one's code the other's entry. So every variant has a name of its own, under which only one code can stand.
    loop.__qualname__ = "_".join(map(str, (name, *details, _fingerprint())))
    liberties = {"reassoc", "contract"} if name in loops.REORDERED else False
    compiled: Any = numba.njit(loop, nogil=True, cache=cached, fastmath=liberties)
    compiled.compile(signature)
    compiled.disable_compile()  # an argument of another type is then an error, and not a second variant
    ready: Callable[..., float] = compiled
    return ready
