"""A clinic's noisy totals on their way to the coordinator, and all clinics' on their way back."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from aggregators.errors import PayloadError
from aggregators.kernels.devices import Array
from aggregators.payloads.envelope import Schema, Wholes
from aggregators.payloads.masked import Roster
from clients.messages import Message, Mod, Reply, checked
from clients.privacy.clipping import Clipped
from clients.privacy.noise import Ledger, decoded
from clients.privacy.settings import Privacy
from clients.stage import Channel


class _Totals(Schema):
    sums: dict[str, Wholes]


@dataclass(frozen=True)
class Noisy:
    """The sum of one release over the clinics."""

    values: Array
    #: Of the noise in each of them.
    deviation: float
    clinics: int
    reply: Reply

    @classmethod
    def read(cls, reply: Reply, name: str, like: Clipped, share: Fraction, privacy: Privacy) -> "Noisy":
        whole = checked(_Totals, reply).sums.get(name)
        if whole is None or whole.shape != like.total.shape:
            raise PayloadError(f"must hold {like.total.size} whole numbers under '{name}'", "sums")
        clinics = max(len(reply["receipt"].get("weights", ())), 1)
        deviation = like.bound * privacy.deviation(clinics) / math.sqrt(share)
        return cls(decoded(whole, like.bound), deviation, clinics, reply)


@dataclass(frozen=True)
class Releases:
    """Sends totals under one ledger, through a secure sum if the run has one."""

    channel: Channel
    privacy: Privacy
    ledger: Ledger
    #: The options of `sum` that every payload asks for.
    options: Message

    def send(
        self, name: str, clipped: Clipped, share: Fraction, keep: Fraction = Fraction(0), mods: Sequence[Mod] = ()
    ) -> Noisy:
        """After a void exchange the total is sent again, with new noise and at a new charge.

        Raises `BudgetSpentError` in place of any attempt that would leave less than `keep` of the budget.
        """

        def message(roster: Roster | None) -> Message:
            # Those who pool their secrets know their own noise, so only the others' counts.
            sharers = len(roster.members) - roster.colluders if roster else 1
            return {"sums": {name: self.ledger.release(name, clipped, share, sharers, keep)}, "options": self.options}

        reply = self.channel.release(name, message, float(share), mods)
        return Noisy.read(reply, name, clipped, share, self.privacy)
