"""What a run is made of: stages, each of which takes a clinic's rows and a channel, and returns its results."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from pydantic import StrictBool

from aggregators.kernels.devices import Array
from aggregators.payloads.envelope import Schema
from aggregators.payloads.fields import Count, Fraction, Real
from aggregators.payloads.masked import Roster
from clients.errors import RunError
from clients.learners.base import Learner, Predictor
from clients.messages import Message, Mod, Reply, Send
from clients.model.merges import Merges, merging
from clients.model.model import Model
from clients.model.rates import RatedPredictor, Rates
from clients.tasks.cohort import Cohort

#: What an exchange is for.
SET_UP, TRAINING, CALIBRATION, EVALUATION = "set-up", "training", "calibration", "evaluation"


class NoExchangeError(RunError):
    """An exchange cannot be made, and nothing was sent. A stage that can do without it goes on."""


class Channel(Protocol):
    """A stage's way to the coordinator. It may also be a finished run's recording, which asks for no payload."""

    client_id: str
    #: Whether this clinic is the coordinator too.
    coordinates: bool
    #: From the handshake: how many clinics take part, about how many rows they have, and whether any are made up.
    clinics: int
    approximate_rows: int
    synthetic: bool

    def exchange(self, purpose: str, aggregator: str, turn: Callable[[Send], Reply]) -> Reply:
        """The reply to one exchange. `turn` works out the clinic's message, and sends it."""

    def release(
        self, purpose: str, make: Callable[[Roster | None], Message], share: float, mods: Sequence[Mod] = ()
    ) -> Reply:
        """The same for a noisy total, which spends a `share` of the budget.

        Noise must not leave twice, so `make` is called again after a void exchange.
        """

    def must_stop(self, rounds_left: int, reserved: int) -> bool:
        """Whether void exchanges have taken the room for more training, if later stages need `reserved` exchanges."""


@dataclass(frozen=True)
class EndedRound:
    """A training round that has just ended."""

    round: int
    learner: Learner
    seconds: float
    #: The part of them that was spent waiting for the reply.
    waited: float
    reply: Reply
    rates: Rates | None = None
    merges: Merges | None = None

    def predictor(self) -> Predictor:
        """The global model so far. Unlike the learner's own predictor, it takes rows as they were read."""
        own = merging(self.learner.predictor(), self.merges)
        return RatedPredictor.model_construct(predictor=own, rates=self.rates) if self.rates else own


@dataclass(frozen=True)
class Mods:
    """What a simulated fault does to a clinic's messages."""

    #: These see each training round's update, before it is written in the aggregator's family.
    update: Callable[[Learner], Sequence[Mod]] = lambda learner: ()
    #: These see each training round's payload as it leaves.
    training: Sequence[Mod] = ()
    calibration: Sequence[Mod] = ()
    set_up: Sequence[Mod] = ()


@dataclass(frozen=True)
class Site:
    """What a clinic brings to its stages: its rows, and whoever watches."""

    train: Cohort
    held_out: Cohort
    mods: Mods = field(default_factory=Mods)
    on_round: Callable[[EndedRound], None] = lambda ended: None
    #: Told at once what the user should know before training.
    on_warning: Callable[[str], None] = lambda text: None
    #: With early stopping, the training patients that are set aside for it. They are not in `train`.
    validation: Cohort | None = None
    #: If the task has any. `train` and `validation` then hold them; `held_out` stays as it was read.
    rates: Rates | None = None
    #: The same for the levels that `min_cell` has merged.
    merges: Merges | None = None
    #: The fewest patients in a bin that leaves; 0 for no limit.
    min_cell: int = 0


class Figures(Schema):
    """One group's part of the `metrics` reply."""

    suppressed: StrictBool
    n_samples: Count | None = None
    auroc: Fraction | None = None
    auprc: Fraction | None = None
    brier: Fraction | None = None
    recall: Fraction | None = None
    false_positive_rate: Fraction | None = None
    precision: Fraction | None = None
    event_rate: Fraction | None = None
    mean_probability: Fraction | None = None
    confusion: dict[str, Count] = {}
    calibration: list[dict[str, Fraction]] = []
    #: For an outcome that is not yes or no, its own figures by name, in place of those above.
    others: dict[str, Real] = {}

    def value(self, name: str) -> float | None:
        return self.others.get(name, getattr(self, name, None))


class Evaluation(Schema):
    overall: Figures
    groups: dict[str, Figures]


@dataclass(frozen=True)
class Checkpoint:
    """The model after one training round."""

    round: int
    predictor: Predictor
    personal: Predictor | None


@dataclass(frozen=True)
class Results:
    """What a run's stages have made so far."""

    learner: Learner
    #: The cluster centres that a method's set-up has found.
    centres: Array | None = None
    #: With early stopping: the round that is kept, its model unless that is the last, and the mean loss by round.
    best_round: int | None = None
    earlier: Checkpoint | None = None
    validation: Mapping[int, float] = field(default_factory=dict)
    model: Model | None = None
    #: The clinic's own model, if it keeps some layers to itself.
    personal: Model | None = None
    evaluation: Evaluation | None = None
    notes: tuple[str, ...] = ()
    #: Under `epsilon`: the ledger of each set of patients, and the warning that there are too few.
    ledgers: Mapping[str, Any] = field(default_factory=dict)
    too_few_patients: str | None = None

    def noting(self, *notes: str) -> "Results":
        return replace(self, notes=(*self.notes, *notes))


class Stage(Protocol):
    @property
    def aggregator(self) -> str: ...

    @property
    def exchanges(self) -> int:
        """The most that it takes."""

    def run(self, site: Site, channel: Channel, done: Results) -> Results:
        """`done` with this stage's results."""
