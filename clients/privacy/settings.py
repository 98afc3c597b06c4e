"""The privacy that a run is to have."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

from aggregators.errors import AggregationError, printable
from aggregators.payloads.masked import COLLUDERS, require_clinics
from clients.errors import InputError
from clients.learners.base import Learner
from clients.learners.choice import Choice
from clients.privacy.accountant import TRAINING_SHARE, rho_for
from clients.privacy.learners import PRIVATE_LEARNERS
from clients.targets.base import Target

#: The option that sets `colluders`.
COLLUDERS_OPTION = "secure.colluders"
#: The option that sets `min_cell`.
MIN_CELL = "min_cell"
#: A void exchange is made again. Further ones come out of the training rounds.
SPARE_EXCHANGES = 2
DEFAULT_DELTA = 1e-6
#: Under `epsilon`, the aggregator of every release. All else is worked out at the clinics, from the noisy totals.
SUM = "sum"
#: How the warning of `too_few_patients` begins.
_RANGES = {"epsilon": (0.01, 1000), "delta": (1e-15, 0.01)}
#: The norm of the noise that training leaves in a mean gradient. On US-130, this much costs about 0.02 of AUROC.
_TOLERABLE_NOISE = 0.008


@dataclass(frozen=True)
class Privacy:
    #: Whether every exchange is a secure sum.
    secure: bool = False
    #: How many clinics, the coordinator among them, may pool their secrets and still learn only sums.
    colluders: int = 1
    #: The differential privacy of each patient in this run; None for none.
    epsilon: float | None = None
    #: With `epsilon`, it is `DEFAULT_DELTA` unless it is given.
    delta: float | None = None
    #: Levels and bins with fewer patients are merged with others before anything is summed.
    min_cell: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.secure, bool):
            raise InputError(f"secure: must be true or false, not {printable(self.secure, 40)}")
        if not isinstance(self.colluders, Integral) or isinstance(self.colluders, bool) or self.colluders < 1:
            raise InputError(f"{COLLUDERS_OPTION}: must be a whole number of at least 1")
        if self.colluders != 1 and not self.secure:
            raise InputError(f"{COLLUDERS_OPTION}: is about secure sums; turn secure on, or leave it out")
        if (
            not isinstance(self.min_cell, Integral)
            or isinstance(self.min_cell, bool)
            or not 0 <= self.min_cell <= 10**6
        ):
            raise InputError(f"option {MIN_CELL}: must be a whole number up to a million, such as 10; 0 is off")
        object.__setattr__(self, "min_cell", int(self.min_cell))
        if self.epsilon is not None:
            for name, value in (("epsilon", self.epsilon), ("delta", self.delta)):
                object.__setattr__(self, name, _in_range(name, DEFAULT_DELTA if value is None else value))
        elif self.delta is not None:
            raise InputError("delta: is part of a guarantee that epsilon switches on; give epsilon too, such as 1")

    @property
    def rho(self) -> float:
        """The budget that `epsilon` and `delta` allow."""
        assert self.epsilon is not None
        return rho_for(self.epsilon, self.delta)

    def deviation(self, clinics: int) -> float:
        """Of the noise in a sum over so many clinics, if it has the bound 1 and the whole budget."""
        return math.sqrt(clinics / (max(clinics - self.colluders, 1) if self.secure else 1) / (2 * self.rho))

    def too_few_patients(self, patients: float, clinics: int, columns: int, noisy: bool = False) -> str | None:
        """A warning, if the noise will spoil a model of so many columns. `noisy` says that the count has noise."""
        needed = self.deviation(clinics) * math.sqrt(columns / TRAINING_SHARE) / _TOLERABLE_NOISE
        if patients >= needed:
            return None
        count = "by their noisy count, there are fewer" if noisy else f"there are {patients:,.0f}"
        masks = ", turn secure on, which needs less noise" if not self.secure and clinics >= 3 else ""
        return (
            f"warning: too few patients for epsilon {self.epsilon:g}. It takes about {float(f'{needed:.2g}'):,.0f}, "
            f"and {count}. The guarantee holds, but the noise may leave the model worse than none; "
            f"add patients{masks}, or raise epsilon"
        )

    def trained_as(self, model: Choice) -> Choice:
        """Under `epsilon`, the model with its private learner."""
        if cause := self.incompatibility(model.learner):
            raise InputError(cause)
        if self.epsilon is None:
            return model
        return replace(model, learner=PRIVATE_LEARNERS.get(model.learner, model.learner))

    def require_fit(self, target: Target) -> None:
        """The noise and the joining of bins are worked out for rows in two classes."""
        if (asked := "epsilon" if self.epsilon else self.smallest_cell and MIN_CELL) and not target.has_classes:
            raise InputError(
                f"{asked}: works only for a yes-or-no outcome, and this task has {target.terms.outcome}; leave it "
                "out. With secure alone, each clinic's numbers are hidden, but their exact totals are not"
            )

    def require_rows_apart(self, leaks: Sequence[str]) -> None:
        """`leaks` are the derived features that were found to depend on other rows."""
        if self.epsilon is not None and leaks:
            raise InputError(
                f"epsilon: a row's {printable(', '.join(leaks), 300)} changes when other rows are removed, so one "
                "patient could move other patients' rows, which no clipping bounds; derive it from the row alone"
            )

    def require_patient_ids(self, column: str | None, lacking: Sequence[str]) -> None:
        """`lacking` are the tables without the task's patient `column`."""
        if self.epsilon is not None and column is not None and lacking:
            raise InputError(
                f"epsilon: {printable(lacking[0])} has no {column}, so a patient's rows cannot be bounded together; "
                "add the column, with a number of its own for each row if no patient has several"
            )

    @property
    def counts_rows(self) -> bool:
        """Whether the run begins by summing the clinics' rows, which a secure handshake does not hold."""
        return self.secure and self.epsilon is None

    @property
    def smallest_cell(self) -> int:
        """The `min_cell` that acts, or 0. Under `epsilon` no exact count may leave, so there is nothing to merge."""
        return self.min_cell if self.min_cell > 1 and self.epsilon is None else 0

    @property
    def extra_exchanges(self) -> int:
        """Beside the handshake and the stages."""
        return self.counts_rows + (SPARE_EXCHANGES if self.secure else 0)

    def incompatibility(self, learner: type[Learner]) -> str | None:
        """Why a model cannot be trained with this privacy, whatever the aggregator."""
        if self.epsilon is not None and learner not in (*PRIVATE_LEARNERS, *PRIVATE_LEARNERS.values()):
            return (
                f"the model {learner.name} cannot be trained under epsilon: nothing bounds how far one patient can "
                "move what it sends; use logistic or mlp, or leave epsilon out"
            )
        if self.secure and learner.families == ("trees",):
            return (
                f"the model {learner.name} cannot work on secure sums: each clinic sends trees of its own, which "
                "cannot be added up; use boosting, which grows trees from sums, or turn secure off"
            )
        if self.smallest_cell and learner.families == ("trees",):
            return (
                f"the model {learner.name} cannot keep to {MIN_CELL}: each clinic sends trees of its own, whose leaves "
                "may be a few patients' rows; use boosting, which grows trees from sums"
            )
        return None

    def terms(self) -> dict[str, str]:
        budget = {} if self.epsilon is None else {"epsilon": repr(self.epsilon), "delta": repr(self.delta)}
        cells = {MIN_CELL: str(self.smallest_cell)} if self.smallest_cell else {}
        return ({COLLUDERS: str(self.colluders)} if self.secure else {}) | budget | cells

    def require_clinics(self, clinics: int, grouped: bool = False) -> None:
        try:
            if self.secure:
                require_clinics(clinics, self.colluders, grouped)
        except AggregationError as error:
            raise InputError(str(error)) from None


def _in_range(name: str, value: Any) -> float:
    low, high = _RANGES[name]
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= float(value) <= high:
        raise InputError(f"{name}: must be a number from {low:g} to {high:g}, not {printable(value, 40)}")
    return float(value)
