"""The CPU with compiled kernels: when it is chosen, and how a kernel is loaded."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec

from aggregators.kernels.devices import Device, summary
from aggregators.kernels.threads import fork_safe_lock

#: Clients times parameters. Loading numba costs a process about a second, which smaller rounds would not win back.
WORTH_COMPILING = 10_000_000
_BUILDING = fork_safe_lock()


class CompileError(RuntimeError):
    """numba could not be imported, or could not compile a loop."""


@dataclass(frozen=True)
class _Built:
    loop: Callable[..., float] | None
    #: Why there is no loop; or, if there is one, why it is not cached.
    trouble: str | None = None


@cache
def _built(name: str, details: tuple[str | int, ...]) -> _Built:
    """A failure is remembered too, so that no later round waits for it again."""
    trouble = None
    for cached in (True, False):
        try:
            return _Built(import_module("aggregators.kernels.compiled.building").build(name, details, cached), trouble)
        except Exception as error:  # numba, LLVM, pickle and the disk each have errors of their own
            trouble = summary(error)
    return _Built(None, trouble)


def is_wanted(values: int) -> bool:
    """Whether a round of so many values, over all its clients, should use the compiled kernels."""
    return values >= WORTH_COMPILING and os.environ.get("FLNET_FAST") != "0" and find_spec("numba") is not None


class CompiledDevice(Device):
    """Where a kernel has no compiled form, this is numpy. Make one for each round, since it records what ran."""

    def loop(self, name: str, *details: str | int) -> Callable[..., float]:
        with _BUILDING:
            built = _built(name, details)
        if built.loop is None:
            raise CompileError(built.trouble)
        self.kernels = "numba"
        if built.trouble:
            self.notes = (
                f"the compiled kernels cannot be cached ({built.trouble}), so each process compiles them again; "
                "set NUMBA_CACHE_DIR to an empty folder that you may write to",
            )
        return built.loop

    def fallback_note(self, error: Exception) -> str | None:
        if not isinstance(error, CompileError):
            return None
        return (
            f"the compiled kernels are not available ({error}), so this round ran on numpy; "
            "reinstall the extra fast, or set FLNET_FAST=0"
        )
