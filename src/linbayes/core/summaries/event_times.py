"""This module chooses a baseline hazard's clock, and the breaks between its pieces, from times.

A tally is a matrix with a column for each distinct time. Its first row holds the times in rising
order, its second the events, and any others further sums. A heap is a time at which many events are
tied, among times that are otherwise exact.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from scipy.special import xlogy

from linbayes.common.arrays import Array, Indices, Matrix, Vector, or_one
from linbayes.core.summaries.bounds import ROUNDING, starts_of_ties
from linbayes.core.summaries.clock import Clock

_MOST_STEPS = 20_000  # past which periods are so short that times are as good as exact
_MOST_HEAPS = 12  # times at which many events are tied, among exact ones
_LEAST_STRATUM_HEAP = 0.01  # of a stratum's events, since every stratum pays for the pieces
_FEWEST_EVENTS = 3  # in a piece that has any
_THINNEST_TAIL = 1e-3  # the share of the events below which a tail is not divided unasked
_TAIL_RATIO = 1.7  # of the events beyond one break in a tail, to those beyond the next
# The log likelihood that a further break must gain. Chance gives that to about 1 piece in 50.
_LEAST_GAIN = 7.0


def tallied(times: Vector, *values: Vector) -> Matrix:
    """Return the distinct times as a first row, and the sum of each value by time as the others."""
    distinct, places = np.unique(times, return_inverse=True)
    return np.array([distinct, *(np.bincount(places, row, len(distinct)) for row in values)])


def merged_tallies(left: Matrix, right: Matrix) -> Matrix:
    """Return the tally of two sets of rows together."""
    return tallied(*np.hstack([left, right]))


def merged_by_stratum(left: list[Matrix], right: list[Matrix]) -> list[Matrix]:
    """Merge two lists that have a tally for each stratum."""
    return [merged_tallies(*pair) for pair in zip(left, right, strict=True)]


def pooled_and_apart(tallies: list[Matrix]) -> tuple[Matrix, list[Matrix]]:
    """Return the tally of all the strata, and that of each with events if there are several."""
    if len(tallies) == 1:
        return with_ties_joined(tallies[0]), []
    apart = [with_ties_joined(tally) for tally in tallies if tally[1].any()]
    return with_ties_joined(tallied(*np.hstack(tallies))), apart


def with_ties_joined(tally: Matrix) -> Matrix:
    """Return a tally in which times that differ only by rounding are one, the least of them."""
    starts = starts_of_ties(tally[0])
    return np.vstack([tally[0, starts], np.add.reduceat(tally[1:], starts, axis=1)])


def covered(spans: Matrix) -> Matrix:
    """Return the union of spans in each stratum. Each is a row of stratum, start and stop."""
    unions = []
    for stratum in np.unique(spans[:, 0]):
        starts, stops = np.sort(spans[spans[:, 0] == stratum, 1:], axis=0).T
        is_gap = starts[1:] > stops[:-1] * (1 + ROUNDING)
        starts, stops = starts[np.append(True, is_gap)], stops[np.append(is_gap, True)]
        unions.append(np.column_stack([np.full(len(starts), stratum), starts, stops]))
    return np.vstack(unions)


def clock_for(times: Vector, counts: Vector, last: float, strata: Sequence[Matrix] = ()) -> Clock:
    """Return the clock for these distinct times of events, among rows watched until `last`.

    Tied times on an even grid are whole periods. Other times that are nearly all tied are visits.
    Any others are exact, but for their heaps. `counts` has the events at each time. `strata` tally
    the same events by stratum, where a heap may stand out that the whole hides.
    """
    total = counts.sum()
    nearly_all_tied = counts[counts >= 3].sum() >= 0.9 * total
    period = _period(times, last) if 1.5 * len(times) <= total else None
    # Visits at 1, 3, 6 and 12 months lie on a grid, but no event can be recorded between them.
    if period and not (nearly_all_tied and np.median(np.diff(times)) > 1.5 * period):
        return _clock_of_periods(times, last, period)
    if nearly_all_tied and len(times) <= _MOST_STEPS:
        return _clock_of_visits(times, last)
    return _clock_with_heaps(times, counts, strata)


def _clock_of_periods(times: Vector, last: float, period: float) -> Clock:
    """Return a clock that steps once a period, on the times' grid, from above 0 until `last`."""
    places = np.rint((times - times[0]) / period).astype(np.intp)
    n_before = max(math.ceil(times[0] / period - 1e-3) - 1, 0)
    n_after = max(math.floor((last - times[0]) / period + 1e-3), places[-1])
    steps = times[0] + period * np.arange(-n_before, n_after + 1)
    steps[n_before + places] = times
    return Clock(steps, np.full(len(steps), period), continuous=False)


def _clock_of_visits(times: Vector, last: float) -> Clock:
    """Return a clock that steps at each of the times, and at `last`, by the gap before it.

    The first step reaches back to 0, but is no longer than the second.
    """
    steps = np.append(times, last) if last > times[-1] * (1 + 4 * ROUNDING) else times
    gaps = np.diff(steps)
    first_length = min((length for length in (steps[0], *gaps[:1]) if length), default=1.0)
    return Clock(steps, np.append(first_length, gaps), continuous=False)


def _clock_with_heaps(times: Vector, counts: Vector, strata: Sequence[Matrix]) -> Clock:
    """Return a continuous clock that also jumps at each heap, of all the rows or of a stratum.

    A jump is the heap's share of the events, times the range of the times.
    """
    shares = np.zeros(len(times))  # the most of a stratum's events that a heap at each time holds
    for tally in strata:
        stratum_times, stratum_counts = tally[:2, tally[1] > 0]
        heaps = _heaps(stratum_counts)
        places = np.searchsorted(times, stratum_times[heaps] * (1 + ROUNDING), side="right") - 1
        np.maximum.at(shares, places, stratum_counts[heaps] / stratum_counts.sum())
    heaps = _heaps(counts)
    shares[heaps] = 0.0
    further = np.argsort(-shares, kind="stable")[:_MOST_HEAPS]
    heaps = np.union1d(heaps, further[shares[further] >= _LEAST_STRATUM_HEAP])
    return Clock(times[heaps], counts[heaps] / counts.sum() * (times[-1] - times[0]))


def _heaps(counts: Vector) -> Indices:
    """Return the places of the largest counts that stand out from the usual one."""
    # The usual count is above 1 where the rows have weights.
    least = max(5 * np.median(counts), 0.002 * counts.sum())
    largest = np.argsort(-counts, kind="stable")[:_MOST_HEAPS]
    return largest[counts[largest] >= least]


def _period(times: Vector, last: float) -> float | None:
    """Return the spacing of the even grid that the times lie on, if there is one."""
    if len(times) < 2 or last > _MOST_STEPS * (least := np.diff(times).min()):
        return None
    multiples = np.diff(times) / least
    if np.abs(multiples - np.rint(multiples)).max() > 0.02:  # as in twelfths to three decimals
        return None
    return float((times[-1] - times[0]) / np.rint(multiples).sum())


def split_gain(events: Array, exposure: Array, other_events: Array, other_exposure: Array) -> Array:
    """Return the Poisson log likelihood that two rates gain over one.

    With d events in an exposure T, the maximum is d log(d / T), but for terms that cancel.
    """

    def maximised(count: Array, time_at_risk: Array) -> Array:
        return np.asarray(xlogy(count, count / or_one(time_at_risk)))

    together = maximised(events + other_events, exposure + other_exposure)
    gain = maximised(events, exposure) + maximised(other_events, other_exposure) - together
    return np.where((exposure > 0) & (other_exposure > 0), gain, 0.0)


def breaks_for(times: Vector, events: Vector, net: Vector, cuts: Vector, most: int) -> Vector:
    """Return the breaks of about `most` pieces at most, starting from the times `cuts`.

    At each distinct time, `events` came, and `net` more rows left the risk set than joined it.
    Pieces begin as quantiles of the events, and are then split wherever the rate within one clearly
    changes (binary segmentation).
    """
    event_times, counts = times[events > 0], events[events > 0]
    clock = clock_for(event_times, counts, times[-1])
    quantiles = _event_quantiles(event_times, counts, most)
    if clock.continuous:
        # A piece that ended with an event would owe its length to that row, and bias the ratios.
        following = np.minimum(np.searchsorted(event_times, quantiles) + 1, len(counts) - 1)
        origin = times[0] if net[0] < 0 else 0.0  # the first entry, if rows enter late
        early = _towards_origin(event_times, counts, origin)[: most // 12]
        heaps = clock.steps * (1 - 4 * ROUNDING), clock.steps  # each is a piece to itself
        wanted = np.concatenate([cuts, (quantiles + event_times[following]) / 2, early, *heaps])
    elif len(event_times) <= most and counts.sum() >= 5 * len(event_times):
        wanted = np.concatenate([cuts, quantiles, event_times[counts >= _FEWEST_EVENTS]])
    else:
        wanted = np.concatenate([cuts, quantiles])
    return _split_where_needed(times, events, net, clock, wanted, most, _LEAST_GAIN)


def with_breaks_of_strata(
    breaks: Vector, pooled: Matrix, strata: list[Matrix], most: int
) -> Vector:
    """Add the breaks that single strata need, for their heaps and their own changes of rate.

    The tallies' rows are the times, the events, the spans that end and those that begin. The strata
    share the room that is left below `most` pieces.
    """
    if not strata:
        return breaks
    event_times, counts = pooled[:2, pooled[1] > 0]
    last = pooled[0, -1]
    clock = clock_for(event_times, counts, last, strata)
    if clock.continuous:
        heaps = np.setdiff1d(clock.steps, clock_for(event_times, counts, last).steps)
        breaks = np.union1d(breaks, np.append(heaps * (1 - 4 * ROUNDING), heaps[heaps < last]))
    gain = _LEAST_GAIN + math.log(len(strata))  # as every stratum is searched
    for n_done, (times, events, ending, beginning, *_) in enumerate(strata):
        room = math.ceil((most - len(breaks) - 1) / (len(strata) - n_done))
        # Tied times must be the same number in every stratum.
        times = pooled[0, np.searchsorted(pooled[0], times * (1 + ROUNDING), side="right") - 1]
        limit = int((breaks < times[-1]).sum()) + 1 + room
        needed = _split_where_needed(times, events, ending - beginning, clock, breaks, limit, gain)
        breaks = np.union1d(breaks, needed)
    return breaks


def _split_where_needed(
    times: Vector, events: Vector, net: Vector, clock: Clock, wanted: Vector, most: int, gain: float
) -> Vector:
    """Return the `wanted` breaks, and further ones that each gain so much log likelihood.

    The arguments are as in `breaks_for`. A break that would leave a piece with no exposure is
    dropped, even if it was wanted.
    """
    event_times, counts = times[events > 0], events[events > 0]
    # A piece may end with an event or just before one, as a plateau does.
    ends = np.unique(np.concatenate([event_times, event_times * (1 - 4 * ROUNDING), wanted]))
    ends = np.concatenate([[-np.inf], ends[ends < times[-1]], times[-1:]])
    events_by = np.append(0.0, counts.cumsum())[np.searchsorted(event_times, ends, side="right")]
    readings = clock.read(times)
    at_risk = np.maximum(net[::-1].cumsum()[::-1], 0.0)
    exposure = np.append(0.0, (at_risk * np.diff(readings, prepend=0.0)).cumsum())
    exposure_by = np.interp(clock.read(ends), np.append(0.0, readings), exposure)

    places = np.minimum(np.searchsorted(ends, wanted), len(ends) - 1)
    places = _binary_segmentation(
        np.unique([0, *places, len(ends) - 1]), events_by, exposure_by, most, gain
    )
    # A piece in which nobody is at risk would have nothing to estimate.
    inner, slack = places[1:-1], 1e-13 * exposure_by[-1]
    useful = (np.diff(exposure_by[places[:-1]]) > slack) & (
        exposure_by[inner] < exposure_by[-1] - slack
    )
    return ends[inner[useful]]


def _event_quantiles(times: Vector, counts: Vector, most: int) -> Vector:
    """Return even quantiles of the events, and geometrically finer ones in both tails.

    For n events, the even pieces number 1.5 n^(1/3), but at most n / 5 and `most` / 3.
    """
    total = counts.sum()
    n_even = int(min(1.5 * total ** (1 / 3), total / 5, most / 3))
    if n_even < 2:
        return np.zeros(0)
    # Each tail takes the place of the two outermost pieces.
    n_outer = 2 if n_even >= 4 else 1
    fewest = max(_FEWEST_EVENTS, _THINNEST_TAIL * total)
    widest = n_outer * total / n_even
    count = min(math.ceil(math.log(widest / fewest) / math.log(_TAIL_RATIO)), most // 6)
    tail = np.geomspace(fewest, widest, count + 1)[:-1]
    even = total * np.arange(n_outer, n_even - n_outer + 1) / n_even
    ranks = np.concatenate([tail, even, total - tail])
    return times[np.searchsorted(counts.cumsum()[:-1], ranks * (1 - 1e-9))]


def _towards_origin(times: Vector, counts: Vector, origin: float) -> Vector:
    """Return four times by which a third, a ninth and so on of the first events would have come.

    Near its origin, a Weibull's count of events grows as a power of time. That power is taken from
    two early quantiles. Breaks at these times let the hazard follow its trend towards the origin.
    """
    first = max(_FEWEST_EVENTS, _THINNEST_TAIL * counts.sum())
    if counts.sum() < 4 * first:
        return np.zeros(0)
    ranks = np.array([first, min(16 * first, counts.sum() / 2)])
    early, later = times[np.searchsorted(counts.cumsum(), ranks * (1 - 1e-9))] - origin
    if not 0 < early < later:
        return np.zeros(0)
    ratio = (early / later) ** (math.log(3) / math.log(ranks[1] / ranks[0]))
    return np.asarray(origin + early * ratio ** np.arange(1, 5))


def _binary_segmentation(
    places: Indices, events_by: Vector, exposure_by: Vector, most: int, gain: float
) -> Indices:
    """Split the piece that gains most, for as long as it gains enough and pieces are under `most`.

    `events_by` and `exposure_by` are the running totals at each candidate for a break. `places` and
    the result are indices of those, and include the first and the last.
    """

    def best_split(start: int, stop: int) -> tuple[float, int, int, int]:
        """Return a piece's entry in the heap: minus its best gain, its start, split and stop."""
        inner = slice(start + 1, stop)
        before, after = events_by[inner] - events_by[start], events_by[stop] - events_by[inner]
        gains = split_gain(
            before,
            exposure_by[inner] - exposure_by[start],
            after,
            exposure_by[stop] - exposure_by[inner],
        )
        for side in before, after:
            gains[(side > 0) & (side < _FEWEST_EVENTS)] = 0.0
        if not len(gains):
            return 0.0, start, start, stop
        best = int((gains >= gains.max() - 1e-6).argmax())  # rounding breaks no tie
        return -float(gains[best]), start, start + 1 + best, stop

    splits, chosen = [best_split(*piece) for piece in pairwise(places)], list(places)
    heapq.heapify(splits)
    while len(chosen) <= most and -splits[0][0] > gain:
        _, start, middle, stop = heapq.heappop(splits)
        chosen.append(middle)
        heapq.heappush(splits, best_split(start, middle))
        heapq.heappush(splits, best_split(middle, stop))
    return np.sort(chosen)
