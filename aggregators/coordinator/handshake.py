"""The first exchange of a run, in which the clinics agree on what they are about to do."""

import hashlib
from typing import Annotated

import numpy as np
from pydantic import AfterValidator, Field, StrictBool, StrictStr

from aggregators.errors import printable
from aggregators.payloads.envelope import Layout, Name, Payload, named
from aggregators.payloads.fields import PositiveCount
from aggregators.pipeline.aggregator import Aggregator
from aggregators.pipeline.round import Outcome, Round
from aggregators.sdk import secure_count

HANDSHAKE = "handshake"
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

    def layout(self) -> Layout:
        return {f"plan.{name}": text for name, text in self.plan.items()} | {"federated_rounds": str(self.exchanges)}


class HandshakeAggregator(Aggregator[Greeting]):
    """Agrees on the plan of a run, so that even a clinic that disagrees knows where to abstain."""

    name = HANDSHAKE
    schema = Greeting
    trains = False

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
        return Outcome(fields, "none: this exchange is set-up", details=mismatch, control=mismatch)
