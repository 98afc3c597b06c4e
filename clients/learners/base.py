"""What every model family provides: a learner for the clinic, and a predictor for afterwards."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from aggregators.kernels.devices import Array
from aggregators.payloads.envelope import Schema
from aggregators.payloads.fields import Options
from aggregators.pipeline.contract import Contract
from clients.errors import InputError
from clients.messages import Message, Mod, Reply
from clients.targets.base import Target
from clients.tasks.cohort import Cohort
from clients.tasks.task import Task

_ROWS_AT_ONCE = 20_000
#: What a learner may be able to do beyond sending payloads. It may send updates to a model; take local steps that can
#: be changed; take them as plain gradient steps; and train a torch module, whose layers can be looked into.
UPDATES, LOCAL_STEPS, PLAIN_STEPS, TORCH = "updates", "local steps", "plain steps", "torch"


def _count(value: Any) -> int:
    if isinstance(value, Schema):
        return sum(_count(item) for name, item in value if name in value.model_fields)
    if isinstance(value, dict | list | tuple):
        return sum(map(_count, value.values() if isinstance(value, dict) else value))
    return 0 if value is None else int(np.size(getattr(value, "values", value)))


class Predictor(Schema):
    """A trained model's numbers, and how they score rows. It is a pydantic model, whose fields are what is saved.

    A subclass declares its fields and writes `log_odds`. A field may hold a numeric `np.ndarray`, a number, text,
    or a list or dict of those.

    >>> class Flat(Predictor):
    ...     rate: float
    ...     def log_odds(self, cohort):
    ...         return np.full(len(cohort), np.log(self.rate / (1 - self.rate)))
    >>> import us130_app
    >>> Flat(rate=0.5).scores(us130_app.load("synthetic", rows=100).cohort)[:3]
    array([0., 0., 0.])
    """

    #: Tells a model file's reader which class to fill. A team's classes all have this one, since a file names no code.
    kind: ClassVar[str] = "own-predictor"
    #: Fields that earlier releases do not know. A file has them only if they are set, so that it opens there too.
    left_out_if_none: ClassVar[tuple[str, ...]] = ()

    @property
    def size(self) -> int:
        """How many numbers it has."""
        return _count(self)

    def require_fit(self, task: Task) -> None:
        """Raises `PayloadError` if these numbers cannot be for the task's columns."""

    def column_weights(self) -> Array | None:
        """The weight of each of the task's columns, if the score is their weighted sum and a constant."""
        return None

    def effects_and_caveat(self, task: Task) -> tuple[pd.DataFrame, str] | None:
        """If it has standard errors: the table of its effects, such as odds ratios, and what its reader must know."""
        return None

    @abstractmethod
    def log_odds(self, cohort: Cohort) -> Array:
        """One score a row, on about the scale of log-odds. Calibration turns them into probabilities.

        For another kind of outcome, the scores are on the scale of `cohort.task.target`.
        """

    def scores(self, cohort: Cohort) -> Array:
        """`log_odds` of any number of rows, worked out a part at a time."""
        parts = [np.zeros(0)]
        for start in range(0, len(cohort), _ROWS_AT_ONCE):
            rows = cohort.take(slice(start, start + _ROWS_AT_ONCE))
            parts.append(np.asarray(self.log_odds(rows)))
            if parts[-1].shape != (len(rows),):
                raise InputError(
                    f"{type(self).__name__}.log_odds gives shape {parts[-1].shape} for {len(rows)} rows; "
                    "return one number a row"
                )
        return np.concatenate(parts)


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
    #: What the finished model is called.
    model_name: str = ""
    #: What sets this clinic's random numbers apart from the others', if its id must not.
    salt: str | None = None
    #: For a baseline: how many clinics' rows it has, which is 1 unless it is the pooled one.
    baseline_of: int | None = None
    #: Patterns for the tensors that never leave the clinic.
    keep_local: tuple[str, ...] = ()
    #: Where a network is to be trained: "auto", "cpu" or "cuda".
    device: str = "auto"

    def random(self) -> np.random.Generator:
        """A new generator, which follows the seed and differs from clinic to clinic."""
        return np.random.default_rng([self.seed, *(self.salt or self.client_id).encode()])


class Learner(ABC):
    """One clinic's side of training: a payload for each exchange, and what it makes of each reply.

    A subclass sets `default_aggregator`, `families` and `predictor_kind`, and writes `payload`, `receive` and
    `predictor`. The class itself is then a model, for `simulate` and for `--model module:attribute`.

    Args:
        cohort: The clinic's training rows. A coordinator without data has none, and is only given the replies.
        job: The run's `rounds` and `seed`, the learner's `settings`, the number of `clinics`, and `random()`.

    >>> class Flat(Predictor):
    ...     rate: float
    ...     def log_odds(self, cohort):
    ...         return np.full(len(cohort), np.log(self.rate / (1 - self.rate)))
    >>> class EventRate(Learner):
    ...     default_aggregator, families, predictor_kind, default_rounds = "sum", ("sums",), Flat, 1
    ...     def payload(self):
    ...         return {"sums": {"events": self.cohort.labels.sum(), "rows": len(self.cohort)}}
    ...     def receive(self, reply):
    ...         self.rate = reply["sums"]["events"] / reply["sums"]["rows"]
    ...     def predictor(self):
    ...         return Flat(rate=self.rate)
    >>> from us130_app import load, partition, simulate
    >>> simulate(partition(load("synthetic", rows=1000), 2), EventRate, baselines=False).model
    Model(EventRate, trained on synthetic data)
    """

    #: By default, the class's own.
    name: ClassVar[str]
    #: One of `aggregators.names()`. A learner that only works with its team's own aggregator leaves it empty.
    default_aggregator: ClassVar[str] = ""
    #: For a clinic that trains alone, one that gives the same model more quickly.
    baseline_aggregator: ClassVar[str] = ""
    #: The class that `predictor` returns, which a team's saved model is opened with.
    predictor_kind: ClassVar[type[Predictor]]
    #: Whether it decodes a reply's packed tensors itself, to check them as it does so. If not, it gets arrays.
    unpacks_replies: ClassVar[bool] = False
    #: Its fields are the options `client.NAME`, and arrive as `job.settings`.
    settings_kind: ClassVar[type[Options]] = Options
    #: By name, why an option that similar models have is none of this one's.
    refused_settings: ClassVar[dict[str, str]] = {}
    #: The shapes of payload that it can write, best first. It fits an aggregator whose contract has one of them.
    families: ClassVar[tuple[str, ...]]
    #: The further fields and the set-up exchanges that it can serve.
    extras: ClassVar[tuple[str, ...]] = ()
    #: The signals that it can send. Each is the name of a method.
    signals: ClassVar[tuple[str, ...]] = ("loss",)
    #: Which of the abilities above it has.
    abilities: ClassVar[tuple[str, ...]] = ()
    #: Whether it works only for a yes-or-no outcome, and whether it needs a loss that is a sum over single rows.
    needs_classes: ClassVar[bool] = False
    needs_row_losses: ClassVar[bool] = True
    #: The model whose tuned aggregator options suit it too, if it has none under its own name.
    tuned_as: ClassVar[str | None] = None
    #: The options of the `calibration` aggregator. Training rows flatter a model, so by default
    #: calibration may soften its scores but never sharpen them.
    calibration: Mapping[str, Any] = {"max_slope": 1.0}
    default_rounds: ClassVar[int] = 20
    #: With fewer rounds than this, the deployed tool refuses to start.
    min_rounds: ClassVar[int] = 1
    max_rounds: ClassVar[int] = 100_000
    #: For the report: the device that its latest round was trained on; and if it had to leave a GPU, why.
    trained_on = "cpu"
    fallback_note: str | None = None

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = cls.__name__

    def __init__(self, cohort: Cohort, job: Job) -> None:
        self.cohort, self.job = cohort, job
        self.notes: list[str] = []

    @classmethod
    def can_predict(cls, target: Target) -> bool:
        return (target.has_classes or not cls.needs_classes) and (target.by_row or not cls.needs_row_losses)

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
        if unknown:
            return (
                f"it needs the signal {unknown[0]}, and this model knows only {' and '.join(cls.signals)}. "
                f"List a function {unknown[0]}(rows, model) among its signals, or send it from a Method's client"
            )
        return None

    @classmethod
    def validate_template(cls, template: Any, task: Task) -> None:
        """Raise `InputError` if a team's own model would train, but not as they expect."""
        return

    @classmethod
    def terms(cls, template: Any, task: Task) -> dict[str, str]:
        """What the clinics' copies of a team's own model must have in common. The handshake compares it."""
        return {}

    @classmethod
    def implied_options(cls, contract: Contract, chosen: Collection[str], rounds: int | None) -> dict[str, Any]:
        """The aggregator's options that must be settled before the number of rounds is.

        Args:
            contract: Under the user's own options.
            chosen: The options that the user or the coordinator has set, and "rounds" if the user has counted those.
            rounds: The rounds that the run has, if that is known so far.
        """
        return {}

    @classmethod
    def rounds_for(cls, contract: Contract) -> int:
        return cls.default_rounds

    @classmethod
    def wishes(cls, contract: Contract, rounds: int, seed: int, template: Any, task: Task) -> dict[str, Any]:
        """The aggregator's options that follow from the run, unless the user gives others."""
        return {}

    @classmethod
    def check_options(cls, options: Mapping[str, Any], rounds: int) -> None:
        """Raise `InputError` if it cannot train under these options of the aggregator."""
        return

    @classmethod
    def check_target(cls, options: Mapping[str, Any], target: Target) -> None:
        """The same, for options that depend on the kind of outcome."""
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

    def lasting_predictor(self) -> Predictor | None:
        """The same, for early stopping to keep while training goes on; None if there is no model worth keeping yet."""
        return self.predictor().model_copy(deep=True)  # a team's learner may change its arrays in place

    def personal_predictor(self) -> Predictor | None:
        """The global model with the tensors that this clinic has kept to itself; None if there are none."""
        return None

    def mods(self) -> list[Mod]:
        """What its training payloads pass through on their way out."""
        return []

    def loss(self) -> float:
        """The global model's mean loss on this clinic's training rows. For yes or no, that is the log-loss."""
        return float(Learner.row_losses(self, self.predictor().scores(self.cohort), self.cohort).mean())

    def row_losses(self, scores: Array, rows: Cohort) -> Array:
        """What training tries to lower, for each row. Early stopping watches it."""
        target = rows.task.target
        return target.step_scale * target.losses(scores, rows.outcomes)

    def training_scores(self) -> Array:
        """The scores of this clinic's rows that calibration is fitted on."""
        return self.predictor().scores(self.cohort)
