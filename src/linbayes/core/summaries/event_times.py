"""What the times of some rows say of a baseline hazard: its clock, and where its pieces break."""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from scipy.special import xlogy

from linbayes.core.linalg.arrays import Array, Indices, Matrix, Vector, or_one
from linbayes.core.summaries.bounds import ROUNDING, starts_of_ties
from linbayes.core.summaries.clock import Clock

_MOST_STEPS = 20_000  # past which periods are so short that times are as good as exact
_MOST_HEAPS = 12  # times at which many events are tied, among exact ones
_LEAST_STRATUM_HEAP = 0.01  # of a stratum's events, since every stratum pays for the pieces
_FEWEST_EVENTS = 3  # in a piece that has any
_THINNEST_TAIL = 1e-3  # the share of the events below which a tail is not divided unasked
_TAIL_RATIO = 1.7  # of the events beyond one break in a tail, to those beyond the next
# The log likelihood that a further break must gain. Chance gives that to about 1 piece in 50.
_GAIN = 7.0


def tallied(times: Vector, *values: Vector) -> Matrix:
    """Return the distinct times as a first row, and the sum of each value by time as the others."""
    distinct, places = np.unique(times, return_inverse=True)
    return np.array([distinct, *(np.bincount(places, each, len(distinct)) for each in values)])


def merged_tallies(left: Matrix, right: Matrix) -> Matrix:
    return tallied(*np.hstack([left, right]))


def merged_by_stratum(left: list[Matrix], right: list[Matrix]) -> list[Matrix]:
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
        apart = starts[1:] > stops[:-1] * (1 + ROUNDING)
        ends = starts[np.append(True, apart)], stops[np.append(apart, True)]
        unions.append(np.column_stack([np.full(len(ends[0]), stratum), *ends]))
    return np.vstack(unions)


def clock_for(times: Vector, counts: Vector, last: float, strata: Sequence[Matrix] = ()) -> Clock:
    """Return the clock for these distinct times of events, among rows watched until `last`.

    `strata` tally the same events by stratum, where a heap may stand out that the whole hides.
    """
    total, gaps = counts.sum(), np.diff(times)
    nearly_all_tied = counts[counts >= 3].sum() >= 0.9 * total
    period = _period(times, last) if 1.5 * len(times) <= total else None
    # Visits at 1, 3, 6 and 12 months lie on a grid, but no event can be recorded between them.
    if period and not (nearly_all_tied and np.median(gaps) > 1.5 * period):
        places = np.rint((times - times[0]) / period).astype(np.intp)
        before = max(math.ceil(times[0] / period - 1e-3) - 1, 0)
        after = max(math.floor((last - times[0]) / period + 1e-3), places[-1])
        steps = times[0] + period * np.arange(-before, after + 1)
        steps[before + places] = times
        return Clock(steps, np.full(len(steps), period), continuous=False)
    if nearly_all_tied and len(times) <= _MOST_STEPS:
        steps = np.append(times, last) if last > times[-1] * (1 + 4 * ROUNDING) else times
        first = steps[1] - steps[0] if len(steps) > 1 else steps[0] or 1.0
        return Clock(steps, np.append(min(steps[0], first) or first, np.diff(steps)), False)
    shares = np.zeros(len(times))  # of its stratum's events, for each heap
    for tally in strata:
        own_times, own_counts = tally[:2, tally[1] > 0]
        own = _heaps(own_counts)
        places = np.searchsorted(times, own_times[own] * (1 + ROUNDING), side="right") - 1
        np.maximum.at(shares, places, own_counts[own] / own_counts.sum())
    shares[heaps := _heaps(counts)] = 0.0
    further = np.argsort(-shares, kind="stable")[:_MOST_HEAPS]
    heaps = np.union1d(heaps, further[shares[further] >= _LEAST_STRATUM_HEAP])
    return Clock(times[heaps], counts[heaps] / total * (times[-1] - times[0]))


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
    """Return the Poisson log likelihood that two rates gain over one."""

    def at_best(count: Array, spent: Array) -> Array:
        return np.asarray(xlogy(count, count / or_one(spent)))

    together = at_best(events + other_events, exposure + other_exposure)
    gain = at_best(events, exposure) + at_best(other_events, other_exposure) - together
    return np.where((exposure > 0) & (other_exposure > 0), gain, 0.0)


def breaks_for(times: Vector, events: Vector, net: Vector, cuts: Vector, most: int) -> Vector:
    """Return the breaks of about `most` pieces at most, which include `cuts`.

    At each distinct time, `events` came, and `net` more rows left the risk set than joined it.
    Pieces begin as quantiles of the events, and are then split wherever the rate within one
    clearly changes (binary segmentation).
    """
    event_times, counts = times[events > 0], events[events > 0]
    clock = clock_for(event_times, counts, times[-1])
    quantiles = _quantiles(event_times, counts, most)
    if clock.continuous:
        # A piece that ended with an event would owe its length to that row, and bias the ratios.
        following = np.minimum(np.searchsorted(event_times, quantiles) + 1, len(counts) - 1)
        early = _towards_origin(event_times, counts, times[0] if net[0] < 0 else 0.0)[: most // 12]
        heaps = clock.steps * (1 - 4 * ROUNDING), clock.steps
        wanted = np.concatenate([cuts, (quantiles + event_times[following]) / 2, early, *heaps])
    elif len(event_times) <= most and counts.sum() >= 5 * len(event_times):
        wanted = np.concatenate([cuts, quantiles, event_times[counts >= _FEWEST_EVENTS]])
    else:
        wanted = np.concatenate([cuts, quantiles])
    return _split_where_needed(times, events, net, clock, wanted, most, _GAIN)


def with_breaks_of_strata(
    breaks: Vector, pooled: Matrix, strata: list[Matrix], most: int
) -> Vector:
    """Add the breaks that single strata need, for their heaps and their own changes of rate.

    A tally's rows are the times, the events, the spans that end and those that begin.
    """
    if not strata:
        return breaks
    times, counts = pooled[:2, pooled[1] > 0]
    clock, last = clock_for(times, counts, pooled[0, -1], strata), pooled[0, -1]
    if clock.continuous:
        heaps = np.setdiff1d(clock.steps, clock_for(times, counts, last).steps)
        breaks = np.union1d(breaks, np.append(heaps * (1 - 4 * ROUNDING), heaps[heaps < last]))
    gain = _GAIN + math.log(len(strata))
    for done, (own, events, ending, beginning, *_) in enumerate(strata):
        room = math.ceil((most - len(breaks) - 1) / (len(strata) - done))
        # Tied times must be the same number in every stratum.
        own = pooled[0, np.searchsorted(pooled[0], own * (1 + ROUNDING), side="right") - 1]
        limit = int((breaks < own[-1]).sum()) + 1 + room
        needed = _split_where_needed(own, events, ending - beginning, clock, breaks, limit, gain)
        breaks = np.union1d(breaks, needed)
    return breaks


def _split_where_needed(
    times: Vector, events: Vector, net: Vector, clock: Clock, wanted: Vector, most: int, gain: float
) -> Vector:
    """Return the `wanted` breaks, and further ones that each gain so much log likelihood."""
    event_times, counts = times[events > 0], events[events > 0]
    # A piece may end with an event or just before one, as a plateau does.
    ends = np.unique(np.concatenate([event_times, event_times * (1 - 4 * ROUNDING), wanted]))
    ends = np.concatenate([[-np.inf], ends[ends < times[-1]], times[-1:]])
    passed = np.append(0.0, counts.cumsum())[np.searchsorted(event_times, ends, side="right")]
    readings = clock.read(times)
    at_risk = np.maximum(net[::-1].cumsum()[::-1], 0.0)
    exposure = np.append(0.0, (at_risk * np.diff(readings, prepend=0.0)).cumsum())
    spent = np.interp(clock.read(ends), np.append(0.0, readings), exposure)

    places = np.minimum(np.searchsorted(ends, wanted), len(ends) - 1)
    places = _refined(np.unique([0, *places, len(ends) - 1]), passed, spent, most, gain)
    # A piece in which nobody is at risk would have nothing to estimate.
    inner, slack = places[1:-1], 1e-13 * spent[-1]
    useful = (np.diff(spent[places[:-1]]) > slack) & (spent[inner] < spent[-1] - slack)
    return ends[inner[useful]]


def _quantiles(times: Vector, counts: Vector, most: int) -> Vector:
    """Return even quantiles of the events, and finer ones in both tails."""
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
    """Return times by which a third, a ninth and so on of the first events would have come.

    They go on from two early quantiles as a Weibull's would, and let the hazard follow its trend.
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


def _refined(places: Indices, passed: Vector, spent: Vector, most: int, gain: float) -> Indices:
    """Add breaks to those at `places`, given running totals of events and exposure at each end."""

    def best_split(start: int, stop: int) -> tuple[float, int, int, int]:
        inner = slice(start + 1, stop)
        before, after = passed[inner] - passed[start], passed[stop] - passed[inner]
        gains = split_gain(before, spent[inner] - spent[start], after, spent[stop] - spent[inner])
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
