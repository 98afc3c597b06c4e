"""What every model family provides: a learner for the clinic, and a predictor for afterwards."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from aggregators.kernels.devices import Array
from aggregators.payloads.envelope import Schema
from aggregators.payloads.fields import Options
from aggregators.pipeline.contract import Contract
from clients.messages import Message, Reply
from clients.tables.cohort import Cohort
from clients.tables.task import Task

_ROWS_AT_ONCE = 20_000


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

    def require_fit(self, task: Task) -> None:
        """Raises `PayloadError` if these numbers cannot be for the task's columns."""

    @abstractmethod
    def _scores(self, cohort: Cohort) -> Array: ...

    def scores(self, cohort: Cohort) -> Array:
        """Uncalibrated, on about the scale of log-odds."""
        starts = range(0, len(cohort), _ROWS_AT_ONCE)
        parts = [self._scores(cohort.take(slice(start, start + _ROWS_AT_ONCE))) for start in starts]
        return np.concatenate([np.zeros(0), *parts])


@dataclass(frozen=True)
class Job:
    """What one clinic's learner needs to know of the run."""

    #: What the aggregator takes, and its options that are in force.
    contract: Contract
    #: The learner's own options.
    settings: Any
    rounds: int
    seed: int
    client_id: str = ""
    clinics: int = 1
    #: Roughly, of all clinics together.
    total_rows: int = 0
    #: A team's own estimator or module.
    template: Any = None

    def random(self) -> np.random.Generator:
        return np.random.default_rng([self.seed, *self.client_id.encode()])


class Learner(ABC):
    """One clinic's side of training: a payload for each exchange, and what it makes of each reply."""

    name: ClassVar[str]
    default_aggregator: ClassVar[str]
    settings_kind: ClassVar[type[Options]] = Options
    #: The shapes of payload that it can write, best first. It fits an aggregator whose contract has one of them.
    families: ClassVar[tuple[str, ...]]
    #: The further fields and the set-up exchanges that it can serve.
    extras: ClassVar[tuple[str, ...]] = ()
    #: The signals that it can send. Each is the name of a method.
    signals: ClassVar[tuple[str, ...]] = ("loss",)
    #: The model whose tuned aggregator options suit it too, if it has none under its own name.
    tuned_as: ClassVar[str | None] = None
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
    def family_for(cls, contract: Contract) -> str | None:
        return next((family for family in cls.families if family in contract.families), None)

    @classmethod
    def incompatibility(cls, contract: Contract) -> str | None:
        """Why it cannot be trained with an aggregator of this contract, if so."""
        if cls.family_for(contract) is None:
            return "it takes other payloads"
        if lacking := [name for name in (*contract.fields, *contract.setup) if name not in cls.extras]:
            return f"it needs {lacking[0]}, which this model cannot give"
        unknown = [name for name, function in contract.signals.items() if not function and name not in cls.signals]
        if "oui" in unknown:
            return "the signal oui is read from a hidden layer's activations, and this model has no hidden layer"
        if unknown:
            return (
                f"it needs the signal {unknown[0]}, and this model knows only {' and '.join(cls.signals)}. "
                f"List a function {unknown[0]}(rows, model) among its signals, in place of the name"
            )
        return None

    @classmethod
    def validate_template(cls, template: Any, task: Task) -> None:
        """Raise `InputError` if a team's own model would train, but not as they expect."""
        return

    @classmethod
    def rounds_for(cls, contract: Contract) -> int:
        return cls.default_rounds

    @classmethod
    def wishes(cls, contract: Contract, rounds: int, seed: int, template: Any, task: Task) -> dict[str, Any]:
        """The aggregator's options that follow from the run, unless the user gives others."""
        return {"horizon": rounds} if "crowd" in contract.methods and "horizon" in contract.options else {}

    @classmethod
    def check_options(cls, options: Mapping[str, Any], rounds: int) -> None:
        """Raise `InputError` if it cannot train under these options of the aggregator."""
        return

    @abstractmethod
    def payload(self) -> Message:
        """This round's fields, with plain arrays."""

    @abstractmethod
    def receive(self, reply: Reply) -> None:
        """Take in the aggregator's reply. `reply.accepted` says whether this clinic's payload counted."""

    @abstractmethod
    def predictor(self) -> Predictor:
        """The global model as of the last reply."""

    def loss(self) -> float:
        """The global model's mean log-loss on this clinic's training rows, with its scores taken as log-odds."""
        scores = self.predictor().scores(self.cohort)
        return float(np.logaddexp(0, np.where(self.cohort.labels, -scores, scores)).mean())

    def training_scores(self) -> Array:
        """The scores of this clinic's rows that calibration is fitted on."""
        return self.predictor().scores(self.cohort)
