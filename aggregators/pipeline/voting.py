"""Who takes part in a round: repeats, and what a strict majority agrees on."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cmp_to_key, partial
from itertools import groupby
from typing import Any, Generic

from typing_extensions import TypeVar

from aggregators.errors import AggregationError, printable
from aggregators.payloads.content import beginning, compare
from aggregators.payloads.envelope import Payload

P = TypeVar("P", bound=Payload, default=Any)
Choice = TypeVar("Choice")
SAME_START = (
    "let every client start from the same weights: in torch, make the network once after torch.manual_seed(0), "
    "before any clinic starts, or load one saved state_dict"
)


@dataclass(eq=False)
class Entry(Generic[P]):
    """One payload on its way through a round."""

    client_id: str | int | None = None
    payload: P = field(init=False)
    #: Why it can take no part, whatever the others sent.
    fault: str | None = None
    #: Why it lost a vote. Votes are taken anew whenever another payload turns out to be faulty.
    outvoted: str | None = None
    #: Abstaining, or repeating oneself, does not fail a round under on_invalid="fail".
    excused: bool = False
    notes: list[str] = field(default_factory=list)

    @property
    def reason(self) -> str | None:
        return self.fault or self.outvoted

    def note(self, text: str) -> None:
        """Add a note for the report. The votes may be taken twice, so a repeat is dropped."""
        if text not in self.notes:
            self.notes.append(text)


def present(entries: list[Entry[P]]) -> list[Entry[P]]:
    return [entry for entry in entries if entry.reason is None]


def refusals(entries: list[Entry[P]]) -> dict[str, str]:
    """By client id, why its payload was set aside."""
    return {str(entry.client_id): entry.reason for entry in entries if entry.reason is not None}


def most(votes: Iterable[bool]) -> bool:
    """Whether more than half are true."""
    return sum(1 if vote else -1 for vote in votes) > 0


def count_senders(entries: list[Entry[P]]) -> int:
    """Several payloads under one id have one sender."""
    return len({entry if entry.client_id is None else str(entry.client_id) for entry in entries})


def _several_by_sender(entries: list[Entry[P]]) -> list[list[Entry[P]]]:
    """The payloads of each sender that has more than one."""
    senders = defaultdict(list)
    for entry in present(entries):
        if entry.client_id is not None:
            senders[str(entry.client_id)].append(entry)
    return [group for group in senders.values() if len(group) > 1]


def _content(forms: bool = False, without: str | None = None) -> Callable[[Entry[Any]], Any]:
    def order(first: tuple[list[bytes], Payload], second: tuple[list[bytes], Payload]) -> int:
        if first[0] != second[0]:
            return -1 if first[0] < second[0] else 1
        return compare(first[1], second[1], forms=forms, without=without)

    key = cmp_to_key(order)
    return lambda entry: key((beginning(entry.payload, forms, without), entry.payload))


def by_content(entries: list[Entry[P]], random_ids: bool = False) -> list[Entry[P]]:
    """An order that does not depend on arrival. Ids come first in it; `random_ids` decide only between equals."""
    ordered = sorted(entries, key=_content())
    return sorted(ordered, key=_content(without="client_id")) if random_ids else ordered


def drop_repeats(entries: list[Entry[P]]) -> None:
    for group in _several_by_sender(entries):
        for _, alike in groupby(by_content(group), _content()):
            # Copies may travel in different forms, and the one that counts has a say in the reply's form.
            # So choose it by its form, and not by its arrival.
            for entry in sorted(alike, key=_content(forms=True))[1:]:
                entry.fault, entry.excused = "client_id: a repeat of the same payload; counted once", True


def in_conflict(entries: list[Entry[P]]) -> list[Entry[P]]:
    """The payloads whose sender also sent a different one."""
    return [entry for group in _several_by_sender(entries) for entry in group]


def difference(mine: Mapping[Any, Any], agreed: Mapping[Any, Any], whose: str = "but the round's is") -> str:
    """The first thing in which two descriptions differ. `whose` introduces the second."""
    name = min((key for key in {*mine, *agreed} if mine.get(key, ...) != agreed.get(key, ...)), key=str)
    found, wanted = (printable(side.get(name, "absent"), 80) for side in (mine, agreed))
    return f"{printable(name)}: is {found}, {whose} {wanted}"


def objection(mine: Mapping[Any, Any], agreed: Mapping[Any, Any], subject: str) -> str:
    if prefix := _stray_prefix(mine, agreed):
        return (
            f"{difference(mine, agreed)}, because the names differ by the prefix '{prefix}', which wrappers such as "
            "DataParallel and torch.compile add; send the inner module's tensors at every client"
        )
    return f"{difference(mine, agreed)}; use the same {subject} as the others"


def _stray_prefix(mine: Mapping[Any, Any], agreed: Mapping[Any, Any]) -> str | None:
    """The prefix that all tensor names of one layout have, if without it they are the other's."""
    if len(mine) != len(agreed) or not mine:
        return None
    names = [sorted(str(getattr(key, "name", "")) for key in layout) for layout in (mine, agreed)]
    short, long = sorted(names, key=lambda side: len(side[0]))
    prefix = long[0].removesuffix(short[0])
    return printable(prefix, 40) if prefix.endswith(".") and long == [prefix + name for name in short] else None


def majority(
    ballots: list[Choice],
    subject: str,
    contrast: Callable[[Choice, Choice], str],
    same: Callable[[Choice, Choice], bool] = operator.eq,
    fix: str | None = None,
) -> Choice:
    """The choice of more than half of the ballots (Boyer and Moore's vote, which needs no hashing)."""
    leader, lead = ballots[0], 0
    for ballot in ballots:
        leader = ballot if lead == 0 else leader
        lead += 1 if ballot is leader or same(ballot, leader) else -1
    rivals = [ballot for ballot in ballots if ballot is not leader and not same(ballot, leader)]
    if 2 * len(rivals) >= len(ballots):
        example = contrast(rivals[0], leader)
        raise AggregationError(
            f"no majority of the {len(ballots)} payloads agrees on {subject} ({example}); "
            f"{fix or 'give every client the same settings'}"
        )
    return leader


def agree(
    ballots: Mapping[Entry[P], Mapping[Any, Any]],
    subject: str,
    reference: Mapping[Any, Any] | None = None,
) -> Mapping[Any, Any]:
    """Set aside whoever differs from the reference; without one, from the majority."""
    contrast = partial(difference, whose="and for another")
    agreed = majority(list(ballots.values()), subject, contrast) if reference is None else reference
    for entry, ballot in ballots.items():
        if ballot != agreed:
            entry.outvoted = objection(ballot, agreed, subject)
    return agreed
