"""The kinds of outcome by name. A new one is one module, and a line here."""

from aggregators.errors import printable
from clients.errors import InputError
from clients.targets.base import Target
from clients.targets.binary import Binary
from clients.targets.continuous import Continuous
from clients.targets.count import Count
from clients.targets.survival import Survival

_KINDS: list[type[Target]] = [Binary, Continuous, Count, Survival]
TARGETS = {target.kind: target for target in _KINDS}


def target_named(kind: object) -> type[Target]:
    if not isinstance(kind, str) or kind not in TARGETS:
        raise InputError(f"outcome: there is no kind '{printable(kind, 40)}'; choose from {', '.join(TARGETS)}")
    return TARGETS[kind]
