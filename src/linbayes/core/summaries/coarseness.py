"""This module refines the pieces of a baseline hazard where they pull hazard ratios from Cox's.

Take the score for a factor on the fitted η. Cox's sets each event's η against the mean of those at
risk at its time, weighted by exp(η). A piece of constant hazard sets it against that mean over the
whole piece. The gap between the two scores, over the root of the information, is about how many
standard errors the estimates lie apart.
"""

from __future__ import annotations

import heapq
import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from linbayes.common.arrays import Array, Matrix, Vector, capped_exp, or_one
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.bounds import ROUNDING, is_exact
from linbayes.core.summaries.clock import Clock
from linbayes.core.summaries.event_times import tallied, with_ties_joined

_BEARABLE = 0.15  # a gap, in standard errors, below which the pieces stay as they are
_AIM = 0.08  # the gap at which refining stops
_MOST_CELLS = 20_000  # a cell is the interval between two neighbouring candidates for a break


class _Piece(NamedTuple):
    """A run of cells with one constant hazard. The piece with the largest gap sorts first."""

    priority: float
    start: int
    stop: int
    gap: float  # in standard errors


def risk_tallies(n_strata: int, rows: Block, eta: Vector) -> list[Matrix]:
    """Return a tally for each stratum, (5, distinct times), of what happens at each time.

    Its rows are the times, the events, and the sums of w exp(η) times 1, η and η² over the rows
    that leave the risk set then, less those over the rows that join it.
    """
    assert rows.bounds is not None
    weight = rows.weighted(np.ones(len(rows)))
    late = np.isfinite(rows.bounds["entry"])
    risks = weight * capped_exp(eta) * eta ** np.arange(3)[:, None]
    ends = np.vstack([rows.bounds["low"], weight * is_exact(rows.bounds), risks])
    starts = np.vstack([rows.bounds["entry"], np.zeros(len(rows)), -risks])
    masks = (rows.stratum == stratum for stratum in range(n_strata))
    return [tallied(*np.hstack([ends[:, mask], starts[:, mask & late]])) for mask in masks]


def finer_breaks(breaks: Vector, tallies: list[Matrix], clock: Clock, most: int) -> Vector:
    """Add breaks until the gap from Cox's score is small, or there are `most` pieces.

    The piece with the largest gap is split at its median event, again and again. `tallies` are from
    `risk_tallies`.
    """
    tallies = [with_ties_joined(tally) for tally in tallies]
    times, events = with_ties_joined(tallied(*np.hstack(tallies)[:2]))
    times = times[events > 0]
    middles = ((times[1:] + times[:-1]) / 2)[:: 1 + len(times) // _MOST_CELLS]
    candidates = np.union1d(breaks, middles)
    cells = np.array(
        [_by_cell(tally, candidates, clock, stratum) for stratum, tally in enumerate(tallies)]
    )
    score_sd = math.sqrt(cells[:, 4].sum())
    events_before = np.append(0.0, cells[:, 0].sum(axis=0).cumsum())

    def piece(start: int, stop: int) -> _Piece:
        gap = _gap(cells[:, :4, start:stop]) / score_sd
        return _Piece(-round(abs(gap), 9), start, stop, gap)  # so that rounding breaks no tie

    edges = [0, *(np.searchsorted(candidates, breaks) + 1).tolist(), len(candidates) + 1]
    if not score_sd or abs(sum(piece(*pair).gap for pair in pairwise(edges))) < _BEARABLE:
        return breaks
    heap = sorted(piece(*pair) for pair in pairwise(edges))
    while heap and len(edges) <= most:
        gaps = np.array([entry.gap for entry in heap])
        if max(abs(gaps.sum()), np.linalg.norm(gaps)) < _AIM:
            break
        _, start, stop, _ = heapq.heappop(heap)
        halfway = (events_before[start] + events_before[stop]) / 2
        middle = int(np.searchsorted(events_before, halfway * (1 - 1e-9)))
        if events_before[start] < events_before[middle] < events_before[stop]:
            edges.append(middle)
            heapq.heappush(heap, piece(start, middle))
            heapq.heappush(heap, piece(middle, stop))
    return candidates[np.sort(edges)[1:-1] - 1]


def _by_cell(tally: Matrix, ends: Vector, clock: Clock, stratum: int) -> Matrix:
    """Return one stratum's sums within each cell that the `ends` make, as (5, cells).

    Let m and v be the mean and variance of η in the risk set, weighted by exp(η). The rows are the
    sums of the events, events × m, the exposure weighted by exp(η), exposure × m, and events × v,
    which is the information.
    """
    padded = np.vstack([ends, np.zeros((len(tally) - 1, len(ends)))])
    times, events, *net = tallied(*np.hstack([tally, padded]))
    risk, first, second = np.array(net)[:, ::-1].cumsum(axis=1)[:, ::-1]
    # Late entries can cancel all of a sum's digits, and such times are left out.
    sound = risk > 1e-9 * np.abs(net[0])[::-1].cumsum()[::-1]
    mean, square = np.where(sound, [first, second], 0.0) / np.where(sound, risk, 1.0)
    elapsed = np.diff(clock.read(times, np.full(len(times), stratum)), prepend=0.0)
    events, exposure = events * sound, risk * elapsed * sound
    sums = (
        events,
        events * mean,
        exposure,
        exposure * mean,
        events * np.maximum(square - mean**2, 0),
    )
    cells = np.searchsorted(ends, times * (1 - ROUNDING))
    return np.array([np.bincount(cells, values, len(ends) + 1) for values in sums])


def _gap(cells: Array) -> float:
    """Return Cox's score less that of one constant piece, from sums that are (strata, 4, cells)."""
    events, at_events, exposure, over_piece = cells.sum(axis=2).T
    return float(np.sum((events * over_piece / or_one(exposure) - at_events)[exposure > 0]))
