"""Which clinics each total of a secure run covers.

A coordinator can subtract one total from another. So it is not enough that every total covers several clinics: their
differences must too. Each clinic therefore decides for itself whom it is summed with, and all decide alike.
"""

from aggregators.payloads.masked import EVERYONE, Groups, Roster
from clients.errors import RunError

#: How often a run may lose so few clinics at once that the totals before and after could show what they had sent.
MAX_EXPOSURES = 2


class Cover:
    """One clinic's memory of whom its run has summed.

    Args:
        roster: As of the handshake.
        grouped: Whether the run is known to sum by group later on.
        noisy: Whether every total has fresh noise, so that a difference of two shows nothing more.

    >>> roster = Roster("", tuple("abcdefghi"), tuple("abcdefghi"), colluders=1)
    >>> Cover(roster, grouped=True).totals(roster.only("bcdefghi"), grouped=False)
    {'all clinics': ('b', 'c', 'e', 'f', 'h', 'i')}
    """

    def __init__(self, roster: Roster, grouped: bool, noisy: bool = False) -> None:
        #: Sums over two different groupings could be subtracted, so once there are groups, they never change.
        self.groups = roster.groups(grouped=True) if grouped else None
        #: The clinics behind the last exchange's totals. A void exchange counts, since the coordinator may lie.
        self._summed: tuple[str, ...] = ()
        #: The fewest clinics behind any total so far.
        self.smallest = len(roster.members)
        self.exposures, self._limited = 0, not noisy

    def totals(self, roster: Roster, grouped: bool) -> Groups:
        """By its name, the clinics behind each total of the next exchange."""
        if grouped and self.groups is None:
            self.groups = roster.deal(self._summed or roster.enrolled)
        totals = {EVERYONE: roster.members}
        if self.groups is not None:
            # A group without one of its clinics would differ from its earlier totals by that clinic. So it goes whole.
            whole = {name: group for name, group in self.groups.items() if set(group) <= set(roster.members)}
            if not whole:
                raise RunError("every group of the secure sum has lost a clinic, so none can be summed; start again")
            totals = whole if grouped else {EVERYONE: _clinics(whole)}
        return totals

    def note(self, totals: Groups, fewest: int) -> None:
        """Count an exchange with these totals. `fewest` is the number of clinics that a sum must cover."""
        summed = _clinics(totals)
        self.exposures += 0 < len(self._summed) - len(summed) < fewest
        if self._limited and self.exposures > MAX_EXPOSURES:
            raise RunError(
                f"clinics have left the secure sum {self.exposures} times, and each time the totals before and after "
                f"could show what they had sent. The limit is {MAX_EXPOSURES}, so this clinic sends nothing more; "
                "find out why they left, and start the run again"
            )
        self._summed, self.smallest = summed, min(self.smallest, *map(len, totals.values()))


def _clinics(totals: Groups) -> tuple[str, ...]:
    return tuple(sorted(name for group in totals.values() for name in group))
