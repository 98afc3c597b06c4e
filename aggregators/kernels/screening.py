"""The vote that finds a clinic without which most of the others would fit better."""

import hashlib
from collections.abc import Collection, Iterator
from typing import Literal, NamedTuple

import numpy as np

from aggregators.kernels.devices import Array
from aggregators.kernels.testimony import Testimony

#: With fewer, one liar would be half of an honest clinic's judges.
FEWEST_CLINICS = 4
#: Harm under this share of a judge's information is let pass. It is the loss from an error of 0.1 in every log-odds.
ALLOWANCE = 0.005
STANDARD_ERRORS = 3.0
#: Each judge costs a fit for each suspect. So among many clinics the judges are drawn by lot, and only the clinics that
#: move the step most are tried. Up to 11 clinics, all judge all.
_MOST_JUDGES, _MOST_FITS = 32, 128
#: A clinic is heavy if it weighs over so many times as much as the median one.
_HEAVY = 2
#: A column rests on two clinics if they hold this share of it.
_MOST_OF_A_COLUMN = 0.9

Cause = Literal["harm", "size", "labels", "loss"]


class Verdict(NamedTuple):
    clinic: int
    cause: Cause
    #: The judges that voted against it, and all its judges.
    votes: int = 0
    judges: int = 0
    #: The middle judge's vote. Above 1, most are against it.
    strength: float = np.inf

    @classmethod
    def of(cls, clinic: int, cause: Cause, ballots: Array) -> "Verdict":
        ballots = np.sort(np.where(np.isnan(ballots), 0, ballots))
        return cls(int(clinic), cause, int((ballots > 1).sum()), len(ballots), float(ballots[(len(ballots) - 1) // 2]))


def harms(testimony: Testimony, judges: Array, without: Array, including: Array) -> tuple[Array, Array]:
    """For each judge: how far its loss is higher after the step `including` a suspect, and the variance of that."""
    difference = testimony.centred(judges, without - including)
    curved = testimony.curved(judges, difference)
    harm = np.vecdot(testimony.gradients[judges], difference) - np.vecdot(curved, without + including) / 2
    return harm / testimony.repeats, np.abs(np.vecdot(difference, curved)) / testimony.repeats


def by_lot(testimony: Testimony) -> Array:
    """The clinics in an order that all their gradients decide together, so that no clinic can choose its place."""
    own = [hashlib.blake2b(gradient.tobytes()).digest() for gradient in testimony.gradients]
    lot = hashlib.blake2b(b"".join(sorted(own))).digest()
    return np.argsort([hashlib.blake2b(lot + digest).hexdigest() for digest in own], kind="stable")


class _Court:
    """The clinics that are still in good standing."""

    def __init__(self, testimony: Testimony, members: Array) -> None:
        self.testimony, self.members = testimony, members
        #: For each member, the others' step.
        self.fits = testimony.fits(members, members)

    def _on_harm(self, suspect: int, members: Array, fits: Array) -> Verdict:
        """`fits` has a line for each of the first `members`."""
        testimony, others = self.testimony, members != suspect
        judges = members[others][:_MOST_JUDGES]
        without, including = testimony.fits(members[others], judges), fits[others[: len(fits)]][:_MOST_JUDGES]
        harm, variance = harms(testimony, judges, without, including)
        # Sums that leave no step to take at all are the greatest harm.
        unsolvable = np.isfinite(without).all(axis=1) & ~np.isfinite(including).all(axis=1)
        outsize = testimony.is_outsize(suspect)
        allowance = 0 if outsize else ALLOWANCE * testimony.information[judges]
        ballots = harm / (allowance + STANDARD_ERRORS * testimony.caution * np.sqrt(variance / len(judges)))
        return Verdict.of(suspect, "size" if outsize else "harm", np.where(unsolvable, np.inf, ballots))

    def on_harm(self) -> list[Verdict]:
        suspects, most = self.members, _MOST_FITS // min(len(self.members) - 1, _MOST_JUDGES)
        if len(suspects) > most:
            suspects = suspects[np.argsort(-self.testimony.influence(suspects, self.fits), kind="stable")[:most]]
        return [self._on_harm(suspect, self.members, self.fits) for suspect in suspects]

    def on_the_two_heaviest(self) -> list[Verdict]:
        """Two clinics that inflate their size hide each other, so each is tried with the other left out.

        A second trial, by fewer judges, is a second chance of a false alarm. So it is only for a pair that is heavy.
        """
        weights = self.testimony.weights(self.members)
        heaviest = np.argsort(-weights, kind="stable")[:2]
        if weights[heaviest].min() <= _HEAVY * np.median(weights):
            return []
        pair, verdicts = self.members[heaviest], []
        for suspect, other in (pair, pair[::-1]):
            members = self.members[self.members != other]
            verdicts.append(self._on_harm(suspect, members, self.testimony.fits(members, members[: _MOST_JUDGES + 1])))
        return verdicts

    def on_labels(self) -> list[Verdict]:
        ballots = self.testimony.mislabelling(self.members, self.fits, STANDARD_ERRORS)
        return [
            Verdict.of(suspect, "labels", np.delete(line, place))
            for place, (suspect, line) in enumerate(zip(self.members, ballots, strict=True))
        ]


def _worst(verdicts: list[Verdict]) -> Verdict | None:
    return max((one for one in verdicts if one.strength > 1), key=lambda one: one.strength, default=None)


def suspects(testimony: Testimony, most: int, early: bool, false_losses: Collection[int] = ()) -> Iterator[Verdict]:
    """At `most` so many clinics that fail a test, the worst first. Each is left out before the next is sought.

    Labels are tested only in an `early` round, since later a fit has too little left to learn.
    `false_losses` are the clinics whose loss is impossible, which needs no vote.
    """
    members = by_lot(testimony)
    for left in range(min(most, len(members) - FEWEST_CLINICS + 1), 0, -1):
        court = _Court(testimony, members)
        verdict = (
            _worst(court.on_harm())
            or (_worst(court.on_the_two_heaviest()) if left > 1 else None)
            or (_worst(court.on_labels()) if early else None)
            or next((Verdict(int(clinic), "loss") for clinic in members if clinic in false_losses), None)
        )
        if verdict is None:
            return
        yield verdict
        members = members[members != verdict.clinic]


def resting_on_two(holdings: Array, least: float = 0.0) -> Array:
    """Which columns one or two clinics hold nearly all of. `holdings` has a line for each clinic.

    The others have too few rows there to judge by. A column with no more than `least` in all can do little.

    >>> resting_on_two(np.array([[5, 0, 0], [5, 9, 0], [5, 1, 0], [5, 0, 1]]), least=1)
    array([False,  True, False])
    """
    ordered = np.sort(holdings, axis=0)
    total = ordered.sum(axis=0)
    resting: Array = (total > least) & (ordered[-2:].sum(axis=0) >= _MOST_OF_A_COLUMN * total)
    return resting
