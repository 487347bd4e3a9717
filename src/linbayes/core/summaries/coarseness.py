"""How far level pieces of a baseline pull hazard ratios from Cox's, and where more would help.

Cox's score sets each event's η against the mean of those at risk at its time, weighted by exp(η).
A level piece sets it against that mean over the whole piece. The gap between the two scores, over
the root of the information, is about how many standard errors the estimates lie apart.
"""

from __future__ import annotations

import heapq
import math
from itertools import pairwise

import numpy as np

from linbayes.core.linalg.arrays import Array, Matrix, Vector, capped_exp, or_one
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.bounds import ROUNDING, is_exact
from linbayes.core.summaries.clock import Clock
from linbayes.core.summaries.event_times import tallied, with_ties_joined

_BEARABLE, _AIM = 0.15, 0.08  # standard errors: for the pieces as they are, and for finer ones
_MOST_CELLS = 20_000  # between the places at which a break may be put


def risk_tallies(n_strata: int, rows: Block, eta: Vector) -> list[Matrix]:
    """Tally by stratum and time the events, and the net loss of exp(η) times 1, η and η²."""
    assert rows.bounds is not None
    weight, late = rows.weighted(np.ones(len(rows))), np.isfinite(rows.bounds["entry"])
    risks = weight * capped_exp(eta) * eta ** np.arange(3)[:, None]
    ends = np.vstack([rows.bounds["low"], weight * is_exact(rows.bounds), risks])
    starts = np.vstack([rows.bounds["entry"], 0 * weight, -risks])
    members = (rows.stratum == stratum for stratum in range(n_strata))
    return [tallied(*np.hstack([ends[:, at], starts[:, at & late]])) for at in members]


def finer_breaks(breaks: Vector, tallies: list[Matrix], clock: Clock, most: int) -> Vector:
    """Return the breaks of at most `most` pieces, halving the worst until the gap is small."""
    tallies = [with_ties_joined(tally) for tally in tallies]
    times = with_ties_joined(tallied(*np.hstack(tallies)[:2]))
    times = times[0, times[1] > 0]
    middles = ((times[1:] + times[:-1]) / 2)[:: 1 + len(times) // _MOST_CELLS]
    ends = np.union1d(breaks, middles)
    cells = np.array([_by_cell(tally, ends, clock, at) for at, tally in enumerate(tallies)])
    error, passed = math.sqrt(cells[:, 4].sum()), np.append(0.0, cells[:, 0].sum(axis=0).cumsum())

    def piece(start: int, stop: int) -> tuple[float, int, int, float]:
        gap = _gap(cells[:, :4, start:stop])
        return -round(abs(gap) / error, 9), start, stop, gap / error  # rounding breaks no tie

    edges = [0, *(np.searchsorted(ends, breaks) + 1).tolist(), len(ends) + 1]
    if not error or abs(sum(piece(*pair)[3] for pair in pairwise(edges))) < _BEARABLE:
        return breaks
    pieces = sorted(piece(*pair) for pair in pairwise(edges))
    while pieces and len(edges) <= most:
        gaps = np.array([each[3] for each in pieces])
        if max(abs(gaps.sum()), np.linalg.norm(gaps)) < _AIM:
            break
        _, start, stop, _ = heapq.heappop(pieces)
        middle = int(np.searchsorted(passed, (passed[start] + passed[stop]) / 2 * (1 - 1e-9)))
        if passed[start] < passed[middle] < passed[stop]:
            edges.append(middle)
            heapq.heappush(pieces, piece(start, middle))
            heapq.heappush(pieces, piece(middle, stop))
    return ends[np.sort(edges)[1:-1] - 1]


def _by_cell(tally: Matrix, ends: Vector, clock: Clock, stratum: int) -> Matrix:
    """Sum between the ends: events, their mean η, exposure, its mean η, and the information."""
    padded = np.vstack([ends, np.zeros((len(tally) - 1, len(ends)))])
    times, events, *net = tallied(*np.hstack([tally, padded]))
    risk, first, second = np.array(net)[:, ::-1].cumsum(axis=1)[:, ::-1]
    # Late entries can cancel all of a sum's digits, and such times are left out.
    sound = risk > 1e-9 * np.abs(net[0])[::-1].cumsum()[::-1]
    mean, square = np.where(sound, [first, second], 0.0) / np.where(sound, risk, 1.0)
    spent = np.diff(clock.read(times, np.full(len(times), stratum)), prepend=0.0)
    events, exposure = events * sound, risk * spent * sound
    sums = (
        events,
        events * mean,
        exposure,
        exposure * mean,
        events * np.maximum(square - mean**2, 0),
    )
    cells = np.searchsorted(ends, times * (1 - ROUNDING))
    return np.array([np.bincount(cells, each, len(ends) + 1) for each in sums])


def _gap(cells: Array) -> float:
    """Return Cox's score less that of one level piece over these cells, summed over the strata."""
    events, at_events, exposure, over_piece = cells.sum(axis=2).T
    return float(np.sum((events * over_piece / or_one(exposure) - at_events)[exposure > 0]))
