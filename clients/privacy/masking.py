"""A clinic's half of a secure sum: its payload leaves as words that look random until all clinics' are added.

Each pair of clinics shares a key that nobody else can work out. In each exchange both draw the same mask from it,
which one adds and the other subtracts. No key or mask is ever revealed, whoever drops out.
"""

import json
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from cryptography.hazmat.primitives import hashes, hmac
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from aggregators.errors import AggregationError, PayloadError, printable
from aggregators.kernels import ring
from aggregators.kernels.devices import Array
from aggregators.payloads.codec import Decoder
from aggregators.payloads.masked import COLLUDERS, MASKED, Roster, as_text, public_key
from aggregators.payloads.replies import sendable
from aggregators.payloads.validation import EARLY_STOPPING, SUMMED
from aggregators.pipeline.aggregator import Aggregator
from aggregators.pipeline.summing import Summands
from aggregators.registry import KINDS, create
from clients.errors import InputError, RunError
from clients.messages import Message
from clients.privacy.cover import Cover
from clients.privacy.digest import reply_digest

#: Every mask has a key of its own, so its counter may start at zero.
_FIRST_BLOCK = modes.CTR(bytes(16))
_ZEROS = memoryview(bytes(8 * ring.BLOCK))


class Masking:
    """One clinic's secrets and roster for one run. Make it inside the run, since the SDK copies apps.

    Args:
        client_id: The clinic's id.
        colluders: How many clinics, the coordinator among them, may pool their secrets.
        aggregators: A team's own by name. It is the clinic's copy that says what is masked, never the coordinator.
        grouped: Whether the run is known to sum by group later on.
        noisy: Whether every total has fresh noise.
    """

    #: Whom the run has summed so far. `enrol` sets it.
    cover: Cover

    def __init__(
        self,
        client_id: str,
        colluders: int,
        aggregators: Mapping[str, Aggregator[Any, Any]],
        grouped: bool = False,
        noisy: bool = False,
    ) -> None:
        self._grouped, self._noisy = grouped, noisy
        self._client_id, self._colluders, self._aggregators = client_id, colluders, dict(aggregators)
        self._private_key = X25519PrivateKey.generate()
        self._pair_keys: dict[str, bytes] = {}
        self._roster: Roster | None = None
        self._last_exchange, self._last_reply = 0, reply_digest({})
        #: An aggregator with state keeps the options of its first round. These are they, by aggregator.
        self._first_options: dict[str, dict[str, Any]] = {}
        #: An aggregator may add up an array over the rounds, as SCAFFOLD does its controls. This is the clinic's part.
        self._running: dict[str, dict[Any, Array]] = {}
        #: When a clinic leaves, an aggregator must forget such sums. These are owed this clinic's whole part again.
        self._owed: set[str] = set()
        #: The aggregator of the last payload, and what `_running` becomes if that payload is accepted.
        self._pending: tuple[str, dict[Any, Array]] = ("", {})
        #: Whether the last training exchange was summed by group.
        self.trains_in_groups = False

    @property
    def roster(self) -> Roster:
        if self._roster is None:
            raise RunError("this clinic is not on the roster of the secure sum, so it sends nothing")
        return self._roster

    def greeting(self, greeting: Message) -> Message:
        """With this clinic's key, and without its row count."""
        plan = greeting["plan"] | {COLLUDERS: str(self._colluders)}
        kept = {name: value for name, value in greeting.items() if name != "n_samples"}
        return kept | {"plan": plan, "public_key": self._own_key}

    @property
    def _own_key(self) -> str:
        return self._private_key.public_key().public_bytes_raw().hex()

    def enrol(self, keys: Mapping[str, str], plan: Mapping[str, str], participants: Collection[str]) -> None:
        """Work out a key with each other clinic, from the public keys in the handshake's reply.

        The coordinator would know an invented clinic's masks, and under `epsilon` it would count as a source of noise.
        So only the `participants`, whom the SDK has named, may be on the roster.
        """
        try:
            if invented := keys.keys() - set(participants):
                raise ValueError(f"it lists {len(invented)} clinics that the platform did not name for this run")
            if keys.get(self._client_id) != self._own_key or len(set(keys.values())) < len(keys):
                raise ValueError("it lacks this clinic's key, or repeats a key")
            if plan.get(COLLUDERS) != str(self._colluders):
                raise ValueError("it is not for this clinic's plan")
            roster = Roster.start(keys, {name: printable(term, 1000) for name, term in plan.items()})
            for other in keys.keys() - {self._client_id}:
                pair = json.dumps(sorted((self._client_id, other))).encode()
                secret = self._private_key.exchange(public_key(keys[other]))
                self._pair_keys[other] = HKDF(hashes.SHA256(), 32, bytes.fromhex(roster.session), pair).derive(secret)
            self.cover = Cover(roster, self._grouped, self._noisy)
        except ValueError as error:
            raise RunError(f"this clinic refuses the coordinator's roster, and sends nothing: {error}") from None
        self._roster = roster

    def shrink(self, members: list[str]) -> None:
        """Take the roster that follows a void exchange."""
        before, self._roster = self.roster, None
        try:
            after = before.only(members)
        except AggregationError as error:
            raise RunError(f"this clinic refuses the coordinator's roster, and sends nothing more: {error}") from None
        if after != before:
            self._owed = set(self._running)
        self._roster = after if self._client_id in members else None

    def masked(self, name: str, payload: Message, number: int, exchange: int) -> Message:
        """What leaves in place of a packed `payload`, for round `number` of `name` and the run's `exchange`th."""
        roster, aggregator = self.roster, self._aggregator(name)
        if payload.get("abstain"):
            raise InputError(
                "abstain: a clinic cannot sit out one exchange of a secure sum, since the totals with and without it "
                "would show its part. Nothing was sent; send a payload, such as zeros to a sum, or leave for good"
            )
        try:
            frame, summands, rows = self._read(name, aggregator, payload, number)
            totals = self.cover.totals(roster, frame["grouped"])
            if totals != roster.groups(frame["grouped"]):
                frame["summed"] = totals
            group = next((group for group in totals.values() if self._client_id in group), ())
            text = json.dumps(sendable(frame, "payload"), sort_keys=True)
            words = _words(summands, frame["pieces"], rows, len(group) or 1)
        except AggregationError as error:
            raise InputError(f"nothing was sent to {name}: {error}") from None
        if exchange <= self._last_exchange:  # two payloads under one mask would show their difference
            raise RunError(f"exchange {exchange} has had its masks, which are never used twice")
        self.cover.note(totals, roster.fewest)
        self._last_exchange, context = exchange, roster.context(exchange, text)
        if not group:
            return {"frame": text, "context": context, MASKED: ""}
        masks = {other: _mask(self._pair_keys[other], context) for other in group if other != self._client_id}
        for block in ring.blocks(len(words)):
            some = words[block]
            for other, mask in masks.items():
                (np.add if self._client_id < other else np.subtract)(some, mask(len(some)), out=some)
        return {"frame": text, "context": context, MASKED: as_text(words)}

    def settle(self, reply: Mapping[str, Any], accepted: bool) -> None:
        """Take note of the reply to the last masked payload."""
        self._last_reply = reply_digest({name: value for name, value in reply.items() if name != "report"})
        if accepted:
            name, self._running[name] = self._pending
            self._owed.discard(name)

    def _aggregator(self, name: str) -> Aggregator[Any, Any]:
        if name not in self._aggregators:
            # An unknown name may be a team's SumAggregator. If it sums in another way, the coordinator says so.
            self._aggregators[name] = create(name if name in KINDS else "sum")
        return self._aggregators[name]

    def _read(
        self, name: str, aggregator: Aggregator[Any, Any], raw: Message, number: int
    ) -> tuple[Message, Summands, int | None]:
        """The frame, the summands and the rows. The coordinator cannot check a masked payload, so the clinic does."""
        decoder = Decoder(aggregator.limits)
        payload, _ = aggregator.read({key: value for key, value in raw.items() if value is not None}, decoder)
        payload.screen(decoder)
        first_options = self._first_options.setdefault(name, payload.options)
        settings = aggregator.settings_for(first_options if aggregator.needs_state else payload.options)
        summing = aggregator.summing(settings)
        summands = aggregator.summands(payload, settings, number == 1)
        check = dict(raw.get(EARLY_STOPPING, {}))
        losses = {(EARLY_STOPPING, name): np.array(check.pop(name)) for name in SUMMED} if check else {}
        summands = replace(summands, arrays=summands.arrays | losses)
        if aggregator.trains:
            self.trains_in_groups = summing.grouped
        running = {key: self._running.get(name, {}).get(key, 0) + summands.arrays[key] for key in summands.running}
        self._pending = name, running
        frame = {
            "aggregator": name,
            "round": number,
            "options": payload.options,
            "method": summing.method,
            # Calibration must leave out the groups that training did not trust, so it needs the same groups.
            "grouped": summing.grouped or (aggregator.follows_training and self.trains_in_groups),
            "public": summands.public,
            "pieces": sorted((_piece(key, summands) for key in summands.arrays), key=lambda piece: repr(piece["key"])),
            "counts_rows": payload.n_samples is not None,
            "after": self._last_reply,
        }
        frame |= {"check": check} if check else {}
        owed = running if name in self._owed else {}
        return frame, replace(summands, arrays=summands.arrays | owed), payload.n_samples


def _piece(key: Any, summands: Summands) -> Message:
    values = summands.arrays[key]
    precision = "whole" if values.dtype.kind in "biu" else "single" if key in summands.single else "double"
    return {"key": tuple(key) if isinstance(key, tuple) else key, "shape": values.shape, "precision": precision}


def _words(summands: Summands, pieces: list[Message], rows: int | None, clinics: int) -> Array:
    """Those of the pieces, then the rows if they are counted, and last the check word."""
    ends = np.cumsum([math.prod(piece["shape"]) * ring.width(piece["precision"]) for piece in pieces], dtype=np.int64)
    words = np.empty(ends.max(initial=0) + (rows is not None) + 1, np.uint64)
    *parts, last = np.split(words, ends)
    for piece, part in zip(pieces, parts, strict=True):
        key = piece["key"]
        try:
            ring.to_words(summands.arrays[key], piece["precision"], clinics, summands.factors.get(key, 1), out=part)
        except OverflowError:
            raise PayloadError(
                f"holds NaN or a value beyond {ring.largest(piece['precision'], clinics):.3g}, which is the most "
                f"that a secure sum of {clinics} clinics takes (for a mean, of the value times n_samples); "
                "scale it down, or check that training did not diverge",
                printable(key, 80),
            ) from None
    last[:-1] = rows or 0
    words[-1] = ring.check_word(words[:-1])
    return words


def _mask(pair_key: bytes, context: str) -> Callable[[int], Array]:
    """Each call of the result gives so many further words of the pair's mask, up to a block."""
    key = hmac.HMAC(pair_key, hashes.SHA256())
    key.update(context.encode())
    stream = Cipher(algorithms.AES(key.finalize()), _FIRST_BLOCK).encryptor()
    return lambda count: np.frombuffer(stream.update(_ZEROS[: 8 * count]), "<u8")
