"""The errors of a round, and how other people's errors and text are shown."""

import os
import sysconfig
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_PACKAGES = ("aggregators", "clients", "us130_app")


class AggregationError(ValueError):
    """A round could not be completed, or an aggregator was set up wrongly. No state has changed.

    >>> import aggregators
    >>> try:
    ...     aggregators.create("mean").aggregate([{"vector": [1]}])
    ... except AggregationError as error:
    ...     print(error.report["clients"][0]["reason"])
    n_samples: is missing; add the number of training rows
    """

    #: What happened to each payload, when the error ends a round.
    report: dict[str, Any] | None = None
    #: The same for code: by client id, why its payload was set aside.
    refusals: Mapping[str, str] = {}


class PayloadError(AggregationError):
    """One payload is unusable. The message names the field and the fix, and never echoes data."""

    def __init__(self, cause: str, field: str = "") -> None:
        super().__init__(f"{field}: {cause}" if field else cause)
        self.cause, self.field = cause, field


class OptionError(PayloadError):
    """An option cannot have the value that was asked for."""

    def __init__(self, option: str, cause: str) -> None:
        super().__init__(cause, f"options.{option}" if option else "options")
        self.option = option

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.option, self.cause)


def lost_state(name: str, number: int) -> AggregationError:
    return AggregationError(
        f"{name} got round {number}, but the state of the earlier rounds is lost: the coordinator was restarted, "
        "newer runs displaced this one, or round 1 failed; start again from round 1"
    )


def printable(text: object, limit: int = 200) -> str:
    """Someone else's text, cut short and unable to steer a terminal or forge a log line."""
    whole = str(text)
    shown = whole[:limit]
    if not shown.isprintable():
        shown = "".join(c if c.isprintable() else " " for c in shown)
    return shown + "..." if len(whole) > limit else shown


def own_line(error: BaseException) -> str:
    """The last line of a team's own code that an error passed through, as " (file, line n)"; else nothing."""
    ours = (f"{Path(__file__).parents[1] / package}{os.sep}" for package in _PACKAGES)
    libraries = (*ours, *map(sysconfig.get_path, ("stdlib", "purelib", "platlib", "scripts")), "<frozen")
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(libraries)]
    return f" ({printable(Path(own[-1].filename).name)}, line {own[-1].lineno})" if own else ""


def located(error: BaseException) -> str:
    """An error from a team's own code, with its kind and its line."""
    return f"{type(error).__name__}: {printable(error, 300)}{own_line(error)}"


def defined_at(function: object) -> str:
    """Where a team's function starts, as " (file, line n)"; nothing if that is unknown."""
    code = getattr(function, "__code__", None)
    return f" ({printable(Path(code.co_filename).name)}, line {code.co_firstlineno})" if code else ""
