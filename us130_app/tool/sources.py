"""A team's Python files, found by following their imports; and the installed packages that they need."""

import ast
import re
import sys
from dataclasses import dataclass, field
from importlib import metadata, util
from pathlib import Path

from aggregators.errors import printable
from clients.errors import InputError
from us130_app.namesakes import PACKAGES

DISTRIBUTION = "flnet-aggregators"
#: A tool's folder has these for its own use, and its image leaves some of them out.
_TAKEN = ("main.py", "main", "serve.py", "data", "model", "output", "test_data", "vendor")


def _is_installed(file: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(file.parts)


def is_library(name: str, file: Path) -> bool:
    """Whether the top-level module in this file is ours, Python's or an installed package's, and so not a team's."""
    return name in PACKAGES or name in sys.stdlib_module_names or _is_installed(file)


def _imported_by(file: Path) -> list[str]:
    """The top-level names that it imports, inside its functions too."""
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{printable(file)}: is not valid Python ({printable(error)}); correct or move it") from None
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module and not node.level]
    return [name.partition(".")[0] for name in names]


def _place_of(name: str) -> Path | None:
    """A top-level module's file, or a package's folder. None if it is nowhere, as an optional import may be."""
    spec = None if name == "__main__" else util.find_spec(name)
    if spec is None:
        return None
    place = next(iter(spec.submodule_search_locations or ()), spec.origin)
    return Path(place).resolve() if place else None


def _plain(distribution: str) -> str:
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", distribution)[0]).lower()


@dataclass
class Sources:
    """Only Python files are taken, since any other file beside them may hold patients' rows."""

    #: By its path in the tool's folder, each file that is copied there.
    files: dict[Path, Path] = field(default_factory=dict)
    #: The top-level names of the libraries that those files import.
    libraries: set[str] = field(default_factory=set)

    def add(self, module: str) -> None:
        """Takes in a module that can be imported now, with all that it imports."""
        name = module.partition(".")[0]
        if (place := _place_of(name)) is None:
            return
        if is_library(name, place):
            self.libraries.add(name)
            return
        if place.name in _TAKEN:
            raise InputError(f"{printable(place)}: a tool has a {place.name} of its own; rename yours")
        for file in sorted(place.rglob("*.py")) if place.is_dir() else [place]:
            inside = file.relative_to(place.parent)
            if inside not in self.files:
                self.files[inside] = file
                for imported in _imported_by(file):
                    self.add(imported)
            elif self.files[inside] != file:
                raise InputError(f"{printable(file)} and {printable(self.files[inside])} have one name; rename one")

    def requirements(self) -> list[str]:
        """Pins for the installed packages that ours does not bring along."""
        ours = {_plain(line) for line in metadata.requires(DISTRIBUTION) or () if "extra ==" not in line}
        providers = metadata.packages_distributions() if self.libraries else {}
        needed = {
            one for name in self.libraries - set(PACKAGES) for one in providers.get(name, ()) if _plain(one) not in ours
        }
        return [f"{one}=={metadata.version(one)}" for one in sorted(needed)]
