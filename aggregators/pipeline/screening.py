"""The option `screen`: naming, or setting aside, a clinic whose well-formed sums harm most of the others."""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, StrictBool, StrictStr

from aggregators.errors import PayloadError
from aggregators.kernels.screening import FEWEST_CLINICS, Cause, suspects
from aggregators.kernels.testimony import Testimony
from aggregators.payloads.envelope import Schema
from aggregators.payloads.fields import Count, Options, PositiveCount
from aggregators.pipeline.admission import Admission
from aggregators.pipeline.aggregator import Aggregator
from aggregators.pipeline.promises import broken_by
from aggregators.pipeline.round import Outcome, Round, S
from aggregators.pipeline.settings import Quorum, Settings
from aggregators.pipeline.summing import NotSummableError, Summing
from aggregators.pipeline.voting import Entry, P, most

#: The option, and the report's entry.
SCREEN, SCREENING = "screen", "screening"
#: A few honest rows can look like anything, so a clinic with fewer is named but never dropped on a vote.
SMALL_CLINIC_ROWS = 50
DROPPED = "screening has set this clinic aside for the rest of the run"
_SECURE = "no clinic was screened, because secure sums hide each clinic's own"
_TOO_FEW = f"no clinic was screened in a round with under {FEWEST_CLINICS} clinics to vote"
Mode = Literal["off", "warn", "drop"]


class ScreenOptions(Options):
    screen: Mode = Field("off", description="name (warn) or set aside (drop) a clinic that harms most others' fit")


class Suspect(Schema):
    clinic: StrictStr
    #: The training round in which it was named. Set-up exchanges are not counted.
    round: PositiveCount
    cause: Cause
    #: The judges that voted against it, and all its judges. A false loss needs none.
    votes: Count
    judges: Count
    #: Whether it has too few rows to be dropped.
    small: StrictBool


class Screening(Schema):
    """What screening has found in a run so far. Each round's report holds it."""

    mode: Mode
    #: How many rounds were screened, and how many clinics the first of them had.
    rounds: Count = 0
    clinics: Count = 0
    suspects: Annotated[list[Suspect], Field(max_length=100_000)] = []
    #: The columns, or under boosting the bins of all features end to end, that rest on one or two clinics.
    unchecked: Annotated[list[Count], Field(max_length=1_000_000)] = []
    #: If a training round could not be screened, why.
    skipped: StrictStr | None = None

    @property
    def excluded(self) -> set[str]:
        """The clinics that no longer judge or are judged. Under `drop`, they are also set aside."""
        return {suspect.clinic for suspect in self.suspects if not suspect.small}


class Case(NamedTuple):
    """What an aggregator lays before the vote. Its clinics are in the order of the round's entries."""

    testimony: Testimony
    #: Whether to test the labels too, which needs a fit that still has most to learn.
    early: bool
    #: The columns that rest on one or two clinics.
    unchecked: Collection[int] = ()
    #: The clinics whose loss cannot be true.
    false_losses: Collection[int] = ()


def mode_of(settings: Settings) -> Mode:
    mode: Mode = settings.values.get(SCREEN, "off")
    return mode


class Screens(Aggregator[P, S]):
    """An aggregator that has the option `screen`. The vote comes before `combine`, which never sees who was dropped."""

    #: `case` reads the payloads and the state. A subclass that gives them another meaning loses the option.
    screens = True

    @abstractmethod
    def case(self, this: Round[P, S]) -> Case:
        """The sums of a training round, laid out for the vote."""

    def training_round(self, this: Round[P, S]) -> int:
        """The round's number without the set-up, or 0 during it."""
        return this.number

    def state_after_drop(self, state: S, remaining: Collection[str]) -> S:
        """The state without what it owes to the clinics that were just dropped, as far as that can be undone."""
        return state

    def parts(self, options: Mapping[str, Any]) -> Iterable[type[Options]]:
        lapsed = broken_by(type(self), "screens", ("schema", "sums", "finalize"))
        return (*super().parts(options), *(() if lapsed else (ScreenOptions,)))

    def quorum(self, settings: Settings) -> Quorum:
        if mode_of(settings) == "drop":
            return Quorum(FEWEST_CLINICS, "leave out screen=drop, whose vote needs so many")
        return super().quorum(settings)

    def relaxed_quorum(self, settings: Settings, usable: int) -> Quorum:
        """Dropping a clinic must not fail the round."""
        return Quorum() if mode_of(settings) == "drop" else super().relaxed_quorum(settings, usable)

    def summing(self, settings: Settings) -> Summing:
        if mode_of(settings) == "drop":
            raise NotSummableError(self.report_name(), "screen=drop needs each clinic's own sums", "leave it out")
        return super().summing(settings)

    def admit(self, payload: P, settings: Settings, state: S | None) -> None:
        if mode_of(settings) != "off" and payload.client_id is None:
            raise PayloadError("client_id: is needed for screening; send the same one in every round")
        super().admit(payload, settings, state)

    def _forget(self) -> None:
        super()._forget()
        self._screening: Screening | None = None

    def _combine_the_valid(self, admission: Admission[P, S]) -> tuple[Round[P, S], Outcome[S]]:
        found = self._screening
        if found and found.mode == "drop":
            # They are set aside before the round's own votes, so that they have no say in those either.
            # But a payload for round 1 begins a new run, in which nobody is dropped yet.
            starting = {entry for entry, ballot in admission.ballots.items() if ballot.round == 1}
            _set_aside([entry for entry in admission.entries if entry not in starting], found.excluded)
        elif not any(mode_of(ballot.settings) != "off" for ballot in admission.ballots.values()):
            return super()._combine_the_valid(admission)
        self._agree_on_warnings(admission)
        admission.screen()
        this = admission.vote(screened=True, saw_the_start=self._saw_the_start)
        if (mode := mode_of(this.settings)) == "off":
            return this, self.combine(this)
        before = found if found and this.state is not None else Screening.model_construct(mode=mode)
        found = self._screened(this, before)
        if mode == "drop" and (dropped := found.excluded - before.excluded):
            _set_aside(admission.entries, dropped)
            this = admission.vote(screened=True, saw_the_start=self._saw_the_start)
            if this.state is not None:
                this = replace(this, state=self.state_after_drop(this.state, this.ids))
        outcome = self.combine(this)
        details = outcome.details | {SCREENING: found.model_dump()}
        return this, replace(outcome, notes=[*outcome.notes, *filter(None, [found.skipped])], details=details)

    def _agree_on_warnings(self, admission: Admission[P, S]) -> None:
        """Our clients ask for warnings unasked, and those of earlier versions cannot. That must set nobody aside."""
        modes = {entry: mode_of(ballot.settings) for entry, ballot in admission.ballots.items()}
        agreed = "warn" if most(mode == "warn" for mode in modes.values()) else "off"
        for entry, mode in modes.items():
            if mode not in (agreed, "drop") and entry.client_id is not None:
                settings = self.settings_for({**entry.payload.options, SCREEN: agreed})
                admission.ballots[entry] = replace(admission.ballots[entry], settings=settings)

    def _screened(self, this: Round[P, S], found: Screening) -> Screening:
        """The findings after this round."""
        excluded = found.excluded
        this = replace(this, entries=[entry for entry in this.entries if str(entry.client_id) not in excluded])
        clinics = found.clinics or len(this.entries)
        # The vote stands on an honest majority, so it never names half of the clinics.
        room = (clinics - 1) // 2 - len(excluded)
        if self.summed_clients:
            return found.model_copy(update={"skipped": _SECURE})
        if not (number := self.training_round(this)) or (excluded and room < 1):
            return found
        if excluded and found.mode == "warn":
            # The suspect goes on bending the model. At a wrecked one, honest clinics would vote against each other.
            return found
        if len(this.entries) < FEWEST_CLINICS:
            return found.model_copy(update={"skipped": _TOO_FEW})
        ids, (testimony, early, unchecked, false_losses) = this.ids, self.case(this)
        named = {suspect.clinic: suspect for suspect in found.suspects}
        for clinic, cause, votes, judges, _ in suspects(testimony, room, early, false_losses):
            small = bool(testimony.sizes[clinic] < SMALL_CLINIC_ROWS) and testimony.fits_its_size(clinic)
            if clinic in false_losses and small:
                small, cause, votes, judges = False, "loss", 0, 0
            if not (small and ids[clinic] in named):
                named[ids[clinic]] = Suspect.model_construct(
                    clinic=ids[clinic], round=number, cause=cause, votes=votes, judges=judges, small=small
                )
        columns = sorted({*found.unchecked, *map(int, unchecked)})
        update = {"rounds": found.rounds + 1, "clinics": clinics, "suspects": [*named.values()], "unchecked": columns}
        return found.model_copy(update=update)

    def _commit(self, this: Round[P, S], outcome: Outcome[S]) -> None:
        super()._commit(this, outcome)
        if found := outcome.details.get(SCREENING):
            named = [Suspect.model_construct(**suspect) for suspect in found["suspects"]]
            found = Screening.model_construct(**found | {"suspects": named, "unchecked": list(found["unchecked"])})
        self._screening = found


def _set_aside(entries: list[Entry[Any]], clinics: Collection[str]) -> None:
    for entry in entries:
        if str(entry.client_id) in clinics:
            entry.fault, entry.excused = DROPPED, True
