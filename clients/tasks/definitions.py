"""Comparing two definitions, such as two clinics' tasks. A definition is a dict with a text for each part."""

import hashlib
from collections.abc import Mapping

from aggregators.errors import printable


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def difference(mine: Mapping[str, str], theirs: Mapping[str, str], here: str, there: str) -> str | None:
    """The first way in which two definitions differ, in words.

    >>> difference({"feature age": "{}"}, {"feature age": "{}", "feature sex": "{}"}, "here", "there")
    'feature sex is there but not here'
    """
    for ours, others, first, second in ((mine, theirs, here, there), (theirs, mine, there, here)):
        if only := [name for name in ours if name not in others]:
            more = f" (with {len(only) - 1} more)" if len(only) > 1 else ""
            return f"{printable(only[0])}{more} is {first} but not {second}"
    for name, text in mine.items():
        if theirs[name] != text:
            return f"{name} is {printable(text, 400)} {here}, and {printable(theirs[name], 400)} {there}"
    return None
