"""The settings that every run has, declared once.

Each field of `RunSettings` becomes a flag of the commands that train, a keyword of the functions that do, a
hyperparameter of the tool, a term of the handshake and a key of settings.json. `device` belongs to one machine, so it
is neither a hyperparameter nor a term. The commands' help must appear at once, so this module imports nothing slow.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar, get_type_hints

from annotated_types import Ge, Interval

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class About:
    """What users are told of a setting."""

    help: str
    #: Ends the sentence "It must be ...".
    allowed: str


class RunSettings:
    rounds: Annotated[
        int | None, Ge(1), About("Training rounds; by default, the model's own number.", "a whole number of at least 1")
    ] = None
    seed: Annotated[
        int,
        Interval(ge=0, lt=2**32),
        About("The same seed gives the same model.", "a whole number from 0 to 4294967295"),
    ] = 0
    patience: Annotated[
        int | None,
        Ge(1),
        About(
            "Stop once so many new models in a row have not lowered the loss on validation patients; keep the best.",
            "a whole number of at least 1",
        ),
    ] = None
    secure: Annotated[
        bool,
        About("Mask every payload, so that the coordinator sees only sums over 3 or more clinics.", "true or false"),
    ] = False
    epsilon: Annotated[
        float | None,
        About(
            "Differential privacy for each patient, for logistic and mlp. Smaller is more private. The noise never "
            "follows the seed.",
            "a number from 0.01 to 1000",
        ),
    ] = None
    delta: Annotated[float | None, About("The delta of epsilon; by default 1e-06.", "a number from 1e-15 to 0.01")] = (
        None
    )
    device: Annotated[
        Literal["auto", "cpu", "cuda"],
        About("Where networks are trained and aggregated. auto takes a GPU if there is one.", "auto, cpu or cuda"),
    ] = "auto"


@dataclass(frozen=True)
class Setting:
    kind: Any
    default: Any
    about: About


SETTINGS = {
    name: Setting(hint.__origin__, getattr(RunSettings, name), hint.__metadata__[-1])
    for name, hint in get_type_hints(RunSettings, include_extras=True).items()
}


def listing_settings(function: F, annotation: Callable[[str, Setting], Any] = lambda name, one: one.kind) -> F:
    """Shows each setting in the signature and the docstring of a function that takes them as `**settings`."""
    signature = inspect.signature(function)
    own = [one for one in signature.parameters.values() if one.kind is not one.VAR_KEYWORD]
    listed = {name: one for name, one in SETTINGS.items() if name not in signature.parameters}
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=one.default, annotation=annotation(name, one))
        for name, one in listed.items()
    ]
    function.__signature__ = signature.replace(parameters=[*own, *added])  # type: ignore[attr-defined]
    # Python 3.13 takes the indentation out of docstrings, so it is read from the line that is replaced.
    before, found, after = (function.__doc__ or "").partition("**settings: The run's settings.")
    if found:
        indent = "\n" + before.rpartition("\n")[2]
        function.__doc__ = before + indent.join(f"{name}: {one.about.help}" for name, one in listed.items()) + after
    return function
