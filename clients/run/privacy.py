"""The privacy that a run is to have."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from aggregators.errors import AggregationError, printable
from aggregators.payloads.masked import COLLUDERS, require_clinics
from clients.errors import InputError
from clients.learners.base import Learner

#: The option that sets `colluders`.
COLLUDERS_OPTION = "secure.colluders"
#: A void exchange is made again. Further ones come out of the training rounds.
SPARE_EXCHANGES = 2


@dataclass(frozen=True)
class Privacy:
    #: Whether every exchange is a secure sum.
    secure: bool = False
    #: How many clinics, the coordinator among them, may pool their secrets and still learn only sums.
    colluders: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.secure, bool):
            raise InputError(f"secure: must be true or false, not {printable(self.secure, 40)}")
        if not isinstance(self.colluders, Integral) or isinstance(self.colluders, bool) or self.colluders < 1:
            raise InputError(f"{COLLUDERS_OPTION}: must be a whole number of at least 1")
        if self.colluders != 1 and not self.secure:
            raise InputError(f"{COLLUDERS_OPTION}: is about secure sums; turn secure on, or leave it out")

    @classmethod
    def from_terms(cls, terms: Mapping[str, Any]) -> "Privacy":
        """What the clinics agreed on in a handshake."""
        return cls(COLLUDERS in terms, int(terms.get(COLLUDERS, 1)))

    @property
    def counts_rows(self) -> bool:
        """Whether the run begins by summing the clinics' rows, which a secure handshake does not hold."""
        return self.secure

    @property
    def extra_exchanges(self) -> int:
        """Beside the handshake and the stages."""
        return self.counts_rows + (SPARE_EXCHANGES if self.secure else 0)

    def incompatibility(self, learner: type[Learner]) -> str | None:
        """Why a model cannot be trained with this privacy, whatever the aggregator."""
        if self.secure and learner.families == ("trees",):
            return (
                f"the model {learner.name} cannot work on secure sums: each clinic sends trees of its own, which "
                "cannot be added up; use boosting, which grows trees from sums, or turn secure off"
            )
        return None

    def terms(self) -> dict[str, str]:
        return {COLLUDERS: str(self.colluders)} if self.secure else {}

    def require_clinics(self, clinics: int, grouped: bool = False) -> None:
        try:
            if self.secure:
                require_clinics(clinics, self.colluders, grouped)
        except AggregationError as error:
            raise InputError(str(error)) from None


NO_PRIVACY = Privacy()
