"""A team's file that has the name of one of our packages. Python would import one in place of the other."""

from importlib.util import find_spec
from pathlib import Path

PACKAGES = ("aggregators", "clients", "us130_app")


def hiding(file: Path) -> str:
    """What to tell the team."""
    return f"the file {file.name} hides the package {file.stem}; rename it, such as to my_{file.name}"


def hidden_package() -> str | None:
    """The same, if Python would now import such a file. It imports nothing, so it works when our packages cannot."""
    for spec in filter(None, map(find_spec, PACKAGES)):
        if spec.origin and spec.submodule_search_locations is None:
            return hiding(Path(spec.origin))
    return None
