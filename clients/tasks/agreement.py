"""A task in the handshake: short enough to send, and detailed enough to say how two clinics' tasks differ."""

from collections.abc import Mapping

from clients.tasks.definitions import difference, digest
from clients.tasks.task import Task

_PREFIX = "task: "
#: A greeting holds 128 terms of 1000 characters. What does not fit still counts, through the fingerprint.
_MOST_FEATURES, _LONGEST = 90, 300


def shortened(text: str) -> str:
    """Short enough for a term of the handshake. Texts that differ anywhere still differ."""
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}... ({digest(text)})"


def task_terms(task: Task) -> dict[str, str]:
    listed = len(task.features) <= _MOST_FEATURES
    parts = {name: text for name, text in task.definition.items() if listed or not name.startswith("feature ")}
    parts["groups"] = ", ".join(task.groups) or "none"
    if task.probe is not None:
        parts["the digest of what derive makes of made-up rows"] = task.probe.digest
    parts["the fingerprint"] = task.fingerprint
    return {_PREFIX + name: shortened(text) for name, text in parts.items()}


def task_difference(task: Task, agreed: Mapping[str, str]) -> str | None:
    """How this clinic's task differs from the one in the terms that the majority agreed on."""
    mine, theirs = (
        {name.removeprefix(_PREFIX): text for name, text in terms.items() if name.startswith(_PREFIX)}
        for terms in (task_terms(task), agreed)
    )
    return difference(mine, theirs, "here", "at the other clinics")
