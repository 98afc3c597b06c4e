"""What a person runs: the command line, the simulator, the report and the FL-Net tool."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from us130_app.data.dataset import load
    from us130_app.data.partitions import partition
    from us130_app.runtime.local import run_local
    from us130_app.simulation.comparing import compare
    from us130_app.simulation.study import simulate
    from us130_app.simulation.tuning import tune
    from us130_app.tool.serving import serve

__all__ = ["compare", "load", "partition", "run_local", "serve", "simulate", "tune"]
_HOMES = {
    "compare": "simulation.comparing",
    "load": "data.dataset",
    "partition": "data.partitions",
    "run_local": "runtime.local",
    "simulate": "simulation.study",
    "serve": "tool.serving",
    "tune": "simulation.tuning",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `us130 --help` answers at once.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
