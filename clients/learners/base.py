"""What every model family provides: a learner for the clinic, and a predictor for afterwards."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

import numpy as np

from aggregators.kernels.devices import Array
from aggregators.payloads.codec import Decoder
from aggregators.payloads.envelope import Schema
from aggregators.payloads.fields import Options, validated
from aggregators.payloads.limits import Limits
from aggregators.sdk import AppAggregator
from clients.tables.cohort import Cohort

S = TypeVar("S", bound=Schema)
#: A union of many clinics' forests holds more than one payload may.
_REPLY_LIMITS = Limits(max_tensors=1_000_000, max_trees=100_000)
_ROWS_AT_ONCE = 20_000


def checked(schema: type[S], raw: Any) -> S:
    """Replies and saved models go through the same decoder and limits as payloads."""
    return validated(schema, raw, Decoder(_REPLY_LIMITS))


def _count(value: Any) -> int:
    if isinstance(value, Schema):
        return sum(_count(item) for name, item in value if name in value.model_fields)
    return sum(map(_count, value)) if isinstance(value, list) else int(np.size(getattr(value, "values", value)))


class Predictor(Schema):
    """A trained model's numbers. Its fields are what is saved."""

    kind: ClassVar[str]

    @property
    def size(self) -> int:
        """How many numbers it has."""
        return _count(self)

    @abstractmethod
    def _scores(self, cohort: Cohort) -> Array: ...

    def scores(self, cohort: Cohort) -> Array:
        """Uncalibrated, on about the scale of log-odds."""
        starts = range(0, len(cohort), _ROWS_AT_ONCE)
        parts = [self._scores(cohort.take(slice(start, start + _ROWS_AT_ONCE))) for start in starts]
        return np.concatenate([np.zeros(0), *parts])


class Conduct:
    """How a clinic behaves. The simulator's faulty clinics override this."""

    def records(self, cohort: Cohort) -> Cohort:
        return cohort

    def update(self, honest: dict[str, Array], train_on: Any) -> dict[str, Array]:
        """`train_on(rows)` gives the update that some of the clinic's rows would have led to."""
        return honest

    def payload(self, honest: dict[str, Any]) -> dict[str, Any]:
        return honest

    def scores(self, honest: dict[str, Any]) -> dict[str, Any]:
        """The payload for calibration."""
        return honest

    def close(self) -> None:
        """The clinic will send no more updates."""


@dataclass(frozen=True)
class Job:
    """What one clinic's learner needs to know of the run."""

    aggregator: AppAggregator
    #: The aggregator's options and the learner's own.
    options: Mapping[str, Any]
    settings: Any
    rounds: int
    seed: int
    client_id: str = ""
    clinics: int = 1
    #: Roughly, of all clinics together.
    total_rows: int = 0
    #: A team's own estimator or module.
    template: Any = None
    conduct: Conduct = field(default_factory=Conduct)

    def random(self) -> np.random.Generator:
        return np.random.default_rng([self.seed, *self.client_id.encode()])


class Learner(ABC):
    """One clinic's side of training: a payload for each exchange, and what it makes of each reply."""

    name: ClassVar[str]
    default_aggregator: ClassVar[str]
    settings_kind: ClassVar[type[Options]] = Options
    #: The options of the `calibration` aggregator. Training rows flatter a model, so by default
    #: calibration may soften its scores but never sharpen them.
    calibration: ClassVar[dict[str, Any]] = {"max_slope": 1.0}
    default_rounds: ClassVar[int] = 20
    #: With fewer rounds than this, the deployed tool refuses to start.
    min_rounds: ClassVar[int] = 1
    max_rounds: ClassVar[int] = 100_000

    def __init__(self, cohort: Cohort, job: Job) -> None:
        self.cohort, self.job = cohort, job
        #: FedCRF's cluster centres, if the run has any.
        self.centres: Array | None = None
        self.notes: list[str] = []

    @classmethod
    def misfit(cls, aggregator: AppAggregator) -> str | None:
        """Why it cannot be trained with this aggregator, if so."""
        return None if getattr(aggregator, "name", None) == cls.default_aggregator else "it takes other payloads"

    @classmethod
    def vet(cls, template: Any) -> None:
        """Raise `InputError` if a team's own model would train, but not as they expect."""
        return

    @classmethod
    def rounds_for(cls, aggregator: AppAggregator) -> int:
        return cls.default_rounds

    @classmethod
    def setup_exchanges(cls, aggregator: AppAggregator) -> int:
        return 0

    @classmethod
    def options_for(cls, aggregator: AppAggregator, rounds: int, seed: int) -> dict[str, Any]:
        """The aggregator's options that work on US-130, unless the user gives others."""
        return {}

    @abstractmethod
    def payload(self) -> dict[str, Any]: ...

    @abstractmethod
    def receive(self, reply: dict[str, Any], accepted: bool) -> None: ...

    @abstractmethod
    def predictor(self) -> Predictor:
        """The global model as of the last reply."""

    def training_scores(self) -> Array:
        """The scores of this clinic's rows that calibration is fitted on."""
        return self.predictor().scores(self.cohort)
