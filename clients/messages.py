"""What a clinic sends and gets back, and the mods that stand between a learner and the wire."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Protocol, TypeVar

from aggregators.payloads.codec import Decoder
from aggregators.payloads.envelope import Schema
from aggregators.payloads.fields import validated
from aggregators.payloads.limits import Limits

S = TypeVar("S", bound=Schema)
#: A payload's fields, with plain arrays. They are packed only as they leave the clinic.
Message = dict[str, Any]
#: A reply may join all clients' payloads, as a forest does, so it may hold more than one payload may.
_REPLY_LIMITS = Limits(max_tensors=10_000_000, max_trees=2_000_000, max_elements=2**40)


def checked(schema: type[S], raw: Any) -> S:
    """Replies and saved models go through the same decoder as payloads."""
    return validated(schema, raw, Decoder(_REPLY_LIMITS))


class Reply(dict[str, Any]):
    """The fields of an aggregator's reply, and what became of this clinic's payload."""

    def __init__(
        self,
        fields: Mapping[str, Any],
        accepted: bool = True,
        weight: float | None = None,
        options: Mapping[str, Any] | None = None,
        rejection: str | None = None,
        notes: Iterable[str] = (),
    ) -> None:
        super().__init__(fields)
        #: Whether the payload counted.
        self.accepted = accepted
        #: For how much, to two decimals; None under a rule without weights.
        self.weight = weight
        #: The aggregator's options that were in force.
        self.options = dict(options or {})
        #: If it did not count: why, in words.
        self.rejection = rejection
        #: The report's remarks on the round, and on this clinic's payload.
        self.notes = list(notes)


Send = Callable[[Message], Reply]


class Mod(Protocol):
    """Stands between a learner and the wire. It may change the message, must send it on, and may change the reply."""

    def __call__(self, message: Message, send: Send, /) -> Reply: ...


def through(mods: Iterable[Mod], send: Send) -> Send:
    """`send`, with the mods in front of it. The first mod sees a message first, and its reply last.

    >>> def doubling(message, send):
    ...     return send({"value": 2 * message["value"]})
    >>> through([doubling, doubling], Reply)({"value": 1})
    {'value': 4}
    """
    for mod in reversed(list(mods)):
        send = partial(_call, mod, send)
    return send


def _call(mod: Mod, send: Send, message: Message) -> Reply:
    return mod(message, send)
