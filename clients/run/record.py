"""What a clinic has seen leave in a run, from which the report says what others could learn."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from aggregators.payloads.masked import Roster
from clients.privacy.cover import Cover
from clients.privacy.noise import Ledger
from clients.stage import TRAINING


@dataclass
class Record:
    #: By aggregator, the exchanges that this clinic has sent a payload in, void ones included.
    exchanges: Counter[str] = field(default_factory=Counter)
    void_exchanges: int = 0
    #: By its number in the run, what each exchange that counted was for.
    purposes: dict[int, str] = field(default_factory=dict)
    #: Under `epsilon`, by its number in the run: what each noisy payload was for, and its share of the budget.
    charges: dict[int, tuple[str, float]] = field(default_factory=dict)
    #: With early stopping: the round whose model was kept, and each round's mean loss on the validation rows.
    best_round: int | None = None
    validation: dict[int, float] = field(default_factory=dict)
    #: In a secure run: the roster as of now, and whom the totals have covered.
    roster: Roster | None = None
    cover: Cover | None = None
    #: Each clinic that has left the roster: `clinic`, `exchange` and `reason`.
    left: list[dict[str, Any]] = field(default_factory=list)
    #: Under `epsilon`: the ledgers of the "training" and the "held-out" patients, and any warning of too few.
    ledgers: dict[str, Ledger] = field(default_factory=dict)
    too_few_patients: str | None = None

    @property
    def training(self) -> list[int]:
        """The numbers of the exchanges that were training rounds."""
        return [number for number, purpose in self.purposes.items() if purpose == TRAINING]

    def validation_curve(self) -> list[dict[str, float]]:
        return [{"round": number, "loss": loss} for number, loss in self.validation.items()]

    def secure_sum(self) -> dict[str, Any] | None:
        if (roster := self.roster) is None or (cover := self.cover) is None:
            return None
        whole = {name: list(group) for name, group in (cover.groups or {}).items() if set(group) <= set(roster.members)}
        return {
            "session": roster.session,
            "colluders": roster.colluders,
            "clinics": len(roster.enrolled),
            "groups": whole or None,
            "smallest_sum": cover.smallest,
            "void_exchanges": self.void_exchanges,
            "left": list(self.left),
        }
