"""The first exchange of a run, in which the clinics agree on what they are about to do."""

import hashlib
from collections import Counter
from typing import Annotated

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from pydantic import AfterValidator, Field, StrictBool, StrictStr

from aggregators.errors import PayloadError, printable
from aggregators.payloads.envelope import Layout, Name, Payload, named
from aggregators.payloads.fields import PositiveCount
from aggregators.payloads.masked import COLLUDERS, Digest, Roster, public_key
from aggregators.pipeline.aggregator import Aggregator
from aggregators.pipeline.round import Outcome, Round
from aggregators.pipeline.settings import Settings
from aggregators.pipeline.voting import Entry
from aggregators.sdk import secure_count

HANDSHAKE = "handshake"
_SET_UP = "none: this exchange is set-up"
Setting = Annotated[StrictStr, Field(max_length=1000), AfterValidator(lambda text: printable(text, 1000))]


class Greeting(Payload):
    #: The client's settings, as text. A majority must send the same.
    plan: Annotated[dict[str, Setting], named("text", most=128)]
    exchanges: PositiveCount
    #: Random, so that the run's token differs from every other run's.
    nonce: Name
    coordinator: StrictBool = False
    #: Whether its rows are made up. A model that has seen any such rows is marked.
    synthetic: StrictBool = False
    #: For a secure run: a fresh X25519 key, in hex.
    public_key: Digest | None = None
    #: The version of brief replies that it reads, if any.
    reads_brief: PositiveCount | None = None

    def layout(self) -> Layout:
        return {f"plan.{name}": text for name, text in self.plan.items()} | {"federated_rounds": str(self.exchanges)}


class HandshakeAggregator(Aggregator[Greeting]):
    """Agrees on the plan of a run, so that even a clinic that disagrees knows where to abstain."""

    name = HANDSHAKE
    schema = Greeting
    trains = False

    def admit(self, payload: Greeting, settings: Settings, state: None) -> None:
        if payload.public_key is not None:
            try:
                X25519PrivateKey.generate().exchange(public_key(payload.public_key))
            except ValueError:
                raise PayloadError("would give a secret that anyone knows; make a new key", "public_key") from None

    def reconcile(self, entries: list[Entry[Greeting]], state: None) -> None:
        uses = Counter(entry.payload.public_key for entry in entries)
        for entry in entries:
            greeting = entry.payload
            if COLLUDERS not in greeting.plan:
                continue
            if greeting.public_key is None or not isinstance(greeting.client_id, str):
                entry.outvoted = "public_key: is missing, so this clinic takes no part in the secure sum"
            elif uses[greeting.public_key] > 1:
                entry.outvoted = "public_key: is another clinic's too; make each key inside the run"

    def combine(self, this: Round[Greeting]) -> Outcome:
        first, sizes = this.payloads[0], this.sizes
        nonces = "\n".join(payload.nonce for payload in this.payloads)
        fields = {
            "plan": first.plan,
            "exchanges": first.exchanges,
            "run": hashlib.sha256(nonces.encode()).hexdigest()[:16],
            "clients": len(sizes),
            "synthetic": any(payload.synthetic for payload in this.payloads),
            # Clients divide their penalties by this. One client's size is capped, or it could switch them off.
            "approximate_rows": secure_count(np.minimum(sizes, 10 * np.median(sizes)).sum()),
        }
        # The SDK runs as many exchanges as the coordinator was told to, whatever the majority thinks.
        counts = [p.exchanges for p in this.outvoted if p.coordinator and p.exchanges != first.exchanges]
        mismatch = {"coordinator_exchanges": min(counts, default=None)}
        if COLLUDERS in first.plan:
            keys = {name: str(payload.public_key) for name, payload in zip(this.ids, this.payloads, strict=True)}
            session = Roster.start(keys, first.plan).session
            fields |= {"public_keys": keys, "approximate_rows": 0}
            return Outcome(fields, _SET_UP, details=mismatch | {"session": session}, control=mismatch)
        return Outcome(fields, _SET_UP, details=mismatch, control=mismatch)
