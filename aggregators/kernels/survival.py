"""Times to an event: Cox's partial likelihood with Efron's ties, concordance, and weights for censoring."""

import numpy as np
from scipy.sparse import csr_array

from aggregators.kernels.devices import Array

#: A hazard that is e^-300 of the highest is as good as none, and a lower one would underflow to zero.
_LOWEST_SCORE = -300.0


def _adding(places: Array, count: int) -> csr_array:
    """Times an array with a line for each of `places`, it gives the sum of the lines in each place."""
    return csr_array((np.ones(len(places)), (places, np.arange(len(places)))), shape=(count, len(places)))


class RiskSets:
    """One stratum's rows, under given scores.

    Each event is compared with the rows that were still at risk. Where d events tie, Efron takes the k-th of them to
    face those rows less k/d of each tied one.

    >>> RiskSets(np.zeros(3), times=np.array([1.0, 2.0, 3.0]), events=np.array([1, 1, 0])).expected.round(2)
    array([0.33, 0.83, 0.83])
    """

    def __init__(self, scores: Array, times: Array, events: Array) -> None:
        self._scores = np.maximum(scores - scores.max(), _LOWEST_SCORE)
        self._hazards, self._is_event = np.exp(self._scores), events == 1
        distinct, self._time = np.unique(times, return_inverse=True)
        self._events = np.flatnonzero(self._is_event)[self._time[self._is_event].argsort(kind="stable")]
        self._event_time = self._time[self._events]
        self._rows_by_time = _adding(self._time, len(distinct))
        self._events_by_time = _adding(self._event_time, len(distinct))
        self._ties = np.bincount(self._event_time, minlength=len(distinct))
        place_in_tie = np.arange(len(self._events)) - (self._ties.cumsum() - self._ties)[self._event_time]
        self._gone = (place_in_tie / self._ties[self._event_time])[:, None]
        self._at_risk = self._over_those_at_risk(np.ones((len(times), 1)))
        #: For each row, how many events the model expects of it. They add up to the events that happened.
        self.expected: Array = self._over_events_faced(np.ones((len(self._events), 1)))[:, 0]

    def _over_those_at_risk(self, values: Array) -> Array:
        """For each event, the sum of the rows' `values` times their hazards."""
        weighted = values * self._hazards[:, None]
        later, tied = (
            (self._rows_by_time @ weighted)[::-1].cumsum(axis=0)[::-1],
            self._events_by_time @ weighted[self._events],
        )
        sums: Array = later[self._event_time] - self._gone * tied[self._event_time]
        return sums

    def _over_events_faced(self, values: Array) -> Array:
        """For each row, the sum of the events' `values`, each times the row's share of the hazard at that event."""
        shares = values / self._at_risk
        earlier, tied = (self._events_by_time @ shares).cumsum(axis=0), self._events_by_time @ (shares * self._gone)
        sums: Array = self._hazards[:, None] * (earlier[self._time] - self._is_event[:, None] * tied[self._time])
        return sums

    def losses(self) -> Array:
        """They add up to the negative partial log-likelihood. A row without an event has none."""
        losses = np.zeros(len(self._scores))
        losses[self._events] = np.log(self._at_risk[:, 0]) - self._scores[self._events]
        return losses

    def derivatives(self, design: Array) -> tuple[Array, Array]:
        """By the coefficients of `design`: each row's score residual, and the Hessian of the loss."""
        means = self._over_those_at_risk(design) / self._at_risk
        second_moments = (design * self.expected[:, None]).T @ design
        hessian = second_moments - means.T @ means
        mean_of_tie = self._events_by_time @ means / np.maximum(self._ties, 1)[:, None]
        residuals = self._is_event[:, None] * (design - mean_of_tie[self._time])
        residuals += self._over_events_faced(means) - self.expected[:, None] * design
        # A column that is the same for all who are at risk leaves only rounding noise, which must not pass for data.
        varies = np.diag(hessian) > 1e-10 * np.diag(second_moments)
        return residuals * varies, (hessian + hessian.T) / 2 * np.outer(varies, varies)


def _before(strata: Array, order: Array, rank: Array, counted: Array) -> tuple[Array, Array]:
    """For each row: how many `counted` rows of its stratum have a lower `order`, and how many of those a lower `rank`.

    Equal ranks count half. All lower orders are covered by one block for each binary digit 1 of a row's own, so a
    sort for each digit does what comparing every pair would.
    """
    pairs, lower = np.zeros(len(order)), np.zeros(len(order))
    orders, ranks = int(order.max()) + 1, int(rank.max()) + 1
    for digit in range(orders.bit_length()):
        block = (strata * orders + (order >> digit)) * ranks
        keys, asks = np.sort((block + rank)[counted]), (order >> digit) % 2 == 1
        previous = block[asks] - ranks
        start, below, up_to, end = (keys.searchsorted(previous + r) for r in (0, rank[asks], rank[asks] + 1, ranks))
        pairs[asks] += end - start
        lower[asks] += (below + up_to) / 2 - start
    return pairs, lower


def concordant_pairs(risks: Array, times: Array, events: Array, strata: Array) -> tuple[Array, Array]:
    """For each row, in how many of Harrell's pairs it is, and in how many of those the higher risk came first.

    A pair is an event, and a row of the same stratum that is known to have outlasted it.

    >>> pairs, right = concordant_pairs(np.array([3, 1, 2]), np.array([1, 2, 3]), np.array([1, 1, 0]), np.zeros(3, int))
    >>> pairs.tolist(), right.tolist()
    ([2.0, 2.0, 2.0], [2.0, 1.0, 1.0])
    """
    if not len(risks):
        return np.zeros(0), np.zeros(0)
    is_event = events == 1
    order = 2 * np.unique(times, return_inverse=True)[1] + ~is_event
    rank = np.unique(risks, return_inverse=True)[1]
    as_the_later = _before(strata, order, rank.max() - rank, is_event)
    as_the_event = _before(strata, order.max() - order, rank, np.ones(len(order), bool))
    return as_the_later[0] + is_event * as_the_event[0], as_the_later[1] + is_event * as_the_event[1]


def censoring_weights(times: Array, events: Array, horizon: float) -> Array:
    """Rows that were lost before the horizon get 0, and the others stand in for them, in one stratum.

    The mean of the weights of the events up to the horizon is Kaplan and Meier's estimate of the risk.

    >>> censoring_weights(np.array([1, 2, 3, 9]), np.array([1, 0, 1, 0]), horizon=5).round(9).tolist()
    [1.0, 0.0, 1.5, 1.5]
    """
    is_lost = (events != 1) & (times < horizon)
    time = np.unique(times, return_inverse=True)[1]
    lost, rows = np.bincount(time, is_lost), np.bincount(time)
    # At one time, events come first, so they are not among those who could be lost then.
    could_be_lost = rows[::-1].cumsum()[::-1] - np.bincount(time, events == 1)
    still_followed = np.append(1, np.cumprod(1 - lost / np.maximum(could_be_lost, 1)))[time]
    return np.where(is_lost, 0, 1 / still_followed)
