"""The payload of a secure sum, and what both of its sides must work out alike: the roster and the context."""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
import pybase64
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PublicKey
from pydantic import AfterValidator, Field, StrictBool, StrictStr

from aggregators.errors import AggregationError, PayloadError
from aggregators.kernels import ring
from aggregators.kernels.devices import Array
from aggregators.payloads.arena import from_base64
from aggregators.payloads.envelope import Name, Schema
from aggregators.payloads.fields import Count, PositiveCount
from aggregators.payloads.validation import Check

#: The field that holds the masked words, as base64.
MASKED = "masked_words"
#: The term of a plan that makes its run secure. Its value is the number of clinics that may pool their secrets.
COLLUDERS = "secure_against"
#: What a total is called in a round, if there are no groups.
EVERYONE = "all clinics"
#: With fewer groups, a single liar decides their median.
FEWEST_GROUPS = 3
_WORD = np.dtype("<u8")

#: By the name of each total, the clinics behind it.
Groups = dict[str, tuple[str, ...]]
Digest = Annotated[StrictStr, Field(pattern=r"^[0-9a-f]{64}$")]


def public_key(text: str) -> X25519PublicKey:
    return X25519PublicKey.from_public_bytes(bytes.fromhex(text))


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Roster:
    """The clinics whose payloads are added up. It never grows."""

    #: The fingerprint of the run's keys and plan.
    session: str
    #: As of the handshake, and as of now; both sorted.
    enrolled: tuple[str, ...]
    members: tuple[str, ...]
    #: How many clinics, the coordinator among them, may pool their secrets and still learn only sums.
    colluders: int

    @classmethod
    def start(cls, keys: Mapping[str, str], plan: Mapping[str, str]) -> "Roster":
        colluders = plan.get(COLLUDERS, "")
        if not (colluders.isascii() and colluders.isdigit() and int(colluders) >= 1):
            raise AggregationError(f"plan.{COLLUDERS}: must be a whole number of at least 1")
        everyone = tuple(sorted(keys))
        return cls(digest(dict(keys), dict(plan)), everyone, everyone, int(colluders)).only(everyone)

    @property
    def fewest(self) -> int:
        """The colluders can subtract their own parts, and what remains must still be a sum."""
        return self.colluders + 2

    def only(self, remaining: Iterable[str]) -> "Roster":
        members = tuple(sorted(set(remaining)))
        if not set(members) <= set(self.members):
            raise AggregationError("the roster of a secure sum cannot grow")
        require_clinics(len(members), self.colluders, grouped=False)
        return replace(self, members=members)

    def deal(self, clinics: tuple[str, ...]) -> Groups:
        """These clinics in as many groups as can each be summed."""
        require_clinics(len(self.enrolled), self.colluders, grouped=True)
        count = len(clinics) // self.fewest
        return {f"group {first + 1}": clinics[first::count] for first in range(count)}

    def groups(self, grouped: bool) -> Groups:
        """The clinics behind each total, unless a frame says otherwise. A group that has become too small has none."""
        if not grouped:
            return {EVERYONE: self.members}
        present, dealt = set(self.members), self.deal(self.enrolled)
        groups = {name: tuple(one for one in group if one in present) for name, group in dealt.items()}
        return {name: group for name, group in groups.items() if len(group) >= self.fewest}

    def context(self, exchange: int, frame: str) -> str:
        """What the masks of one exchange are drawn from. They cancel only among clinics that agree on all of it."""
        return digest(self.session, exchange, self.members, frame)


def require_clinics(clinics: int, colluders: int, grouped: bool) -> None:
    fewest = colluders + 2
    if grouped and clinics < FEWEST_GROUPS * fewest:
        raise AggregationError(
            f"a secure median needs at least {FEWEST_GROUPS * fewest} clinics, for {FEWEST_GROUPS} groups of {fewest}, "
            f"but has {clinics}; add clinics, use mean, or turn secure off"
        )
    if clinics < fewest:
        raise AggregationError(
            f"a secure sum needs at least {fewest} clinics, or the coordinator could work out one clinic's part, "
            f"but has {clinics}; add clinics, or turn secure off"
        )


def _key(value: Any) -> Any:
    """JSON has turned tuples into lists."""
    parts = value if isinstance(value, list) else [value]
    if not all(isinstance(part, str | int | None) for part in parts):
        raise ValueError("must be text, a whole number, or a tuple of those")
    return tuple(value) if isinstance(value, list) else value


class Piece(Schema):
    """One array's place among the words."""

    key: Annotated[Any, AfterValidator(_key)]
    shape: Annotated[list[Count], Field(max_length=32)]
    precision: ring.Precision

    @property
    def words(self) -> int:
        return math.prod(self.shape) * ring.width(self.precision)


class Frame(Schema):
    """All that a masked payload shows in the clear. It travels as JSON text, which is the same at every clinic."""

    aggregator: Name
    round: PositiveCount
    options: dict[str, Any]
    method: StrictStr
    grouped: StrictBool
    public: dict[str, Any]
    pieces: list[Piece]
    #: Whether `n_samples` follows the pieces, as one more word.
    counts_rows: StrictBool
    #: The digest of the last reply. Clinics that were given different models get masks that do not cancel.
    after: Digest
    #: With early stopping, what is judged. The losses are then among the pieces.
    check: Check | None = None
    #: The clinics behind each total, if departures have made them differ from `Roster.groups`.
    summed: Annotated[dict[StrictStr, tuple[StrictStr, ...]], Field(min_length=1)] | None = None

    def groups(self, roster: Roster) -> Groups:
        """The clinics behind each total."""
        if self.summed is None:
            return roster.groups(self.grouped)
        named = [name for group in self.summed.values() for name in group]
        if len(set(named) & set(roster.members)) < len(named) or not all(self.summed.values()):
            raise AggregationError("frame.summed: must name each clinic at most once, and only those on the roster")
        return self.summed

    @property
    def words(self) -> int:
        """With the check word."""
        return sum(piece.words for piece in self.pieces) + self.counts_rows + 1

    def arrays(self, total: Array, clients: int) -> tuple[dict[Any, Array], int | None]:
        """The arrays and the rows that the total of so many clinics' words stands for."""
        arrays, start = {}, 0
        for piece in self.pieces:
            values = ring.from_words(total[start : start + piece.words], piece.precision, clients)
            arrays[piece.key], start = values.reshape(piece.shape), start + piece.words
        return arrays, int(total.view(np.int64)[start]) if self.counts_rows else None


def as_text(words: Array) -> str:
    return pybase64.b64encode_as_string(np.ascontiguousarray(words, _WORD).data)


def plus_words(total: Array | None, text: Any, count: int) -> Array:
    """Adds the words of a text to `total` in place, or to zeros. After a `PayloadError`, the total is of no use."""
    try:
        if not isinstance(text, str) or len(text) != (count * _WORD.itemsize + 2) // 3 * 4:
            raise ValueError
        total = np.zeros(count, np.uint64) if total is None else total
        for block in ring.blocks(count):
            start, length = block.start * _WORD.itemsize, (block.stop - block.start) * _WORD.itemsize
            total[block] += np.frombuffer(
                from_base64(text[start // 3 * 4 : (start + length + 2) // 3 * 4], length), _WORD
            )
    except ValueError:
        raise PayloadError(f"is not the base64 of {count} words", MASKED) from None
    return total
