"""What a clinic adds to a training payload for early stopping, and what it is told in return."""

from typing import Annotated

from pydantic import Field, StrictBool

from aggregators.payloads.envelope import Bounded, Schema
from aggregators.payloads.fields import Count, PositiveCount

#: The field of both, in a payload and in a receipt. It is no identifier, so no team's payload has it by chance.
EARLY_STOPPING = "early stopping"


class Check(Schema):
    """The part that is the same at every clinic."""

    #: The round that gave the model which is being judged.
    round: PositiveCount
    patience: PositiveCount


class Losses(Check):
    """Sums over a clinic's validation rows."""

    rows: Count
    loss: Annotated[Bounded, Field(ge=0)]
    #: `loss` less that of the best model so far. Clinics may come and go, so only this can be compared with 0.
    change: Bounded


#: The fields of `Losses` that come from rows, and so are masked in a secure run.
SUMMED = ("rows", "loss", "change")


class Judgement(Schema):
    round: PositiveCount
    #: The mean loss of that round's model.
    loss: Bounded
    best_round: PositiveCount
    #: Whether no worse model has come since the best.
    improving: StrictBool
