"""The baseline of `bayes-hazard`: its clock, and the random walk that is its prior.

The baseline's log hazard in each stratum and piece of time is a coefficient, called a constant.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import sparse
from scipy.linalg import block_diag
from scipy.special import logit

from linbayes.common.arrays import Array, Mask, Matrix, Rows, Vector, dense, or_one
from linbayes.core.families.piecewise import PieceLikelihood
from linbayes.core.priors.learned import DensePrior, PredictorPrior
from linbayes.core.summaries.blocks import Block, Source
from linbayes.core.summaries.bounds import is_exact
from linbayes.core.summaries.clock import Clock, Pieces
from linbayes.core.summaries.event_times import (
    clock_for,
    covered,
    merged_by_stratum,
    pooled_and_apart,
    split_gain,
    tallied,
)
from linbayes.errors import InputError

# The log likelihood by which two neighbours' rates must differ for a jump: p is about 0.002.
_JUMP = 5.0
_LEAST_JUMP_SD = 2.0  # the least prior sd of a jump in the log hazard
_TREND_SD = 3.0  # of the log hazard's slope in log time, which is a Weibull's shape less 1
_EARLY_TREND_SD = 1.0  # of the change in that slope among the early events
_EARLY_SHARE = 0.2001  # of the events. It is no round share, so that rounding moves no piece.
_SHORT_GAP = 0.02  # of the time that was watched. The baseline runs on through a shorter one.
# A gap of this share of the time, with so many events on each side, parts two studies.
_LONG_GAP, _MANY_EVENTS = 0.1, 20

_Times = tuple[list[Matrix], Matrix]  # each stratum's tally of events, and the spans watched


def baseline_clock(source: Source) -> Clock:
    """Return the clock that suits the rows' events, and that stops where nobody was watched."""
    tallies, spans = source.fold(partial(_times, len(source.layout.strata) or 1), _merged_times)
    (times, counts), by_stratum = pooled_and_apart(tallies)
    clock = clock_for(times, counts, spans[:, 2].max(), by_stratum)
    unwatched = []
    for stratum in np.unique(spans[:, 0]):
        starts, stops = spans[spans[:, 0] == stratum, 1:].T
        if starts[0] > 0:  # a start of -1 marks the span before the first entry
            unwatched.append([stratum, -1.0, starts[0]])
        gaps = clock.read(starts[1:]) - clock.read(stops[:-1])
        watched = (clock.read(stops) - clock.read(starts)).sum()
        for gap in np.flatnonzero(gaps / or_one(watched) > _SHORT_GAP):
            unwatched.append([stratum, stops[gap], starts[gap + 1]])
    return replace(clock, unwatched=np.reshape(unwatched, (-1, 3)))


def _times(n_strata: int, block: Block) -> _Times:
    """Tally each stratum's events by time, and find the spans in which it has a row at risk."""
    assert block.bounds is not None
    bounds = block.bounds
    weight = block.weighted(np.ones(len(block)))
    spans = np.column_stack([block.stratum, bounds["entry"], bounds["low"]])
    events = (is_exact(bounds) & (block.stratum == stratum) for stratum in range(n_strata))
    return [tallied(bounds["low"][seen], weight[seen]) for seen in events], covered(spans)


def _merged_times(left: _Times, right: _Times) -> _Times:
    return merged_by_stratum(left[0], right[0]), covered(np.vstack([left[1], right[1]]))


@dataclass(frozen=True)
class PieceTotals:
    """Weighted sums over the rows at risk, by stratum and piece.

    Exposure is time at risk, by the baseline's clock. The first three arrays are (strata, pieces),
    and the others are (strata × pieces, columns).
    """

    events: Matrix
    exposure: Matrix  # with half of the step that an event came within
    survived: Matrix  # the exposure without that
    columns: Matrix  # Σ exposure × (x - centre)
    squares: Matrix  # Σ exposure × (x - centre)²

    @staticmethod
    def of(source: Source, pieces: Pieces, centre: Vector) -> PieceTotals:
        """Make the sums in one pass over the rows."""
        n_strata = len(source.layout.strata) or 1
        family = PieceLikelihood(pieces=pieces, rates=np.ones(n_strata * len(pieces)))
        *flat, columns, squares = source.total(partial(_piece_sums, family, centre))
        events, exposure, survived = (sums.reshape(n_strata, -1) for sums in flat)
        return PieceTotals(events, exposure, survived, columns, squares)

    def changes_of_columns(self) -> Mask:
        """Mark the breaks at which a column starts or stops varying, as `x:late` does at a cut."""
        exposure = or_one(self.exposure.reshape(-1, 1))
        shape = (*self.events.shape, -1)
        squares = (self.squares / exposure).reshape(shape)
        variances = squares - (self.columns / exposure).reshape(shape) ** 2
        varies = variances > 1e-10 * squares.max(axis=1, keepdims=True)
        supported = np.minimum(self.exposure[:, 1:], self.exposure[:, :-1]) > 0
        return np.asarray((varies[:, 1:] != varies[:, :-1]).any(axis=2) & supported)

    def with_one_average(self) -> PieceTotals:
        """Return the totals with each piece's columns shifted to one common mean."""
        return self.with_averages(np.average(self.averages, axis=0, weights=self.events.ravel()))

    @property
    def averages(self) -> Matrix:
        """The mean of each column, less its centre, among the rows at risk in each piece."""
        return self.columns / or_one(self.exposure.reshape(-1, 1))

    def with_averages(self, averages: Matrix) -> PieceTotals:
        """Return the totals with each piece's columns shifted to these means."""
        exposure = self.exposure.reshape(-1, 1)
        squares = self.squares + exposure * (averages**2 - self.averages**2)
        return replace(self, columns=exposure * averages, squares=squares)

    def risk_drift(self, log_hazards: Matrix) -> float:
        """Return how far the log of the mean exp(η) of the rows at risk moves over time.

        A piece's crude rate, events / exposure, is about its fitted baseline hazard times that
        mean. The result is the sd of their log ratio within strata, weighted by events.
        """
        drifts = log_hazards - np.log(or_one(self.events) / or_one(self.exposure))
        means = np.average(drifts, axis=1, weights=self.events, keepdims=True)
        return math.sqrt(np.average((drifts - means) ** 2, weights=self.events))

    def likelihood(self, pieces: Pieces) -> PieceLikelihood:
        """Return the family, with each piece's own rate to start from."""
        rate = self.events.sum() / (self.exposure.sum() or 1.0)
        rates = np.where(self.exposure > 0, (self.events + 0.5) / or_one(self.exposure), rate)
        return PieceLikelihood(math.log(rate), pieces=pieces, rates=rates.ravel())


def _piece_sums(family: PieceLikelihood, centre: Vector, rows: Block) -> tuple[Array, ...]:
    """Return one block's part of each field of `PieceTotals`, with a row for each constant."""
    spans = family.spans(family.prepared(rows))
    weight = rows.weighted(np.ones(len(rows)))
    weights = sparse.diags_array(weight)
    half_steps = sparse.diags_array(weight * spans.lengths / 2)
    survived = spans.summed(weight)
    exposure = survived + spans.events.T @ half_steps.diagonal()

    def summed(x: Rows) -> Matrix:
        while_surviving = spans.pieces.T @ (spans.segments.T @ weights @ x)
        return dense(while_surviving + spans.events.T @ half_steps @ x)

    # Only the columns with a centre are filled in, so that sparse ones stay sparse.
    moved = np.flatnonzero(centre)
    centred = dense(rows.x[:, moved]) - centre[moved]
    columns, squares = summed(rows.x), summed(rows.x * rows.x)
    columns[:, moved], squares[:, moved] = summed(centred), summed(centred**2)
    return spans.events.T @ weight, exposure, survived, columns, squares


def require_one_stretch(pieces: Pieces, totals: PieceTotals, last_times: Vector) -> None:
    """Refuse a long gap between two stretches of events, as no curve is known across it."""
    for stratum, start, stop in pieces.clock.unwatched:
        events = totals.events[int(stratum)]
        piece = np.searchsorted(pieces.breaks, start)
        watched = pieces.clock.read(last_times[[int(stratum)]], np.array([stratum]))[0]
        gap = np.diff(pieces.clock.read(np.array([start, stop])))[0]
        fewest = min(events[:piece].sum(), events[piece + 1 :].sum())
        if start >= 0 and gap > _LONG_GAP * watched and fewest >= _MANY_EVENTS:
            raise InputError(
                f"No row was at risk between {start:g} and {stop:g}, so the chance of lasting "
                "through that time is unknown. Give the later rows a baseline of their own, as "
                f"in strata(start > {start:g}), where start is their time of entry."
            )


def with_random_walk(
    prior: PredictorPrior, pieces: Pieces, totals: PieceTotals, seen: PieceTotals
) -> DensePrior:
    """Add the pieces' constants to the prior of the other coefficients.

    What walks is the log hazard of the average row at risk. So the prior has no origin in the
    columns, and says next to nothing of a slope when those change with time. A step has the
    variance τ² times its width, unless the rates on its two sides clearly differ, or the columns
    do. It is then a jump, with a wide prior that does not depend on τ. The walk is about a trend
    in log time, as a Weibull's hazard has, so that the tails are not pulled level.

    `seen` are the totals without any sampling weights, which would make chance look like a jump.
    """
    n_strata, n_pieces = totals.events.shape
    others = prior.dense
    constants = slice(prior.layout.constants.start + 1, None)
    # A constant is the average row's log hazard, less what that row's columns add to it.
    averages = totals.averages
    if (varying := prior.layout.varying) is not None:
        z = varying.z(averages + prior.shift)
        averages[:, varying.columns] = z[:, varying.owners] * np.tile(varying.basis, (n_strata, 1))
    basis, mean = others.basis.copy(), others.mean.copy()
    basis[constants] -= averages @ others.basis[1:]
    mean[constants] -= averages @ others.mean[1:]

    # Each matrix below has a row for each constant, and a column for each independent coordinate
    # of the prior. Walks and trends have a mean of 0 over their stratum's events.
    sds, jumps = _step_sds(seen)
    steps = np.tri(n_pieces, n_pieces - 1, -1)
    event_shares = totals.events / totals.events.sum(axis=1, keepdims=True)
    walks = block_diag(
        *((steps - shares @ steps) * sd for shares, sd in zip(event_shares, sds, strict=True))
    )
    trends = block_diag(
        *(_trends(pieces, stratum, shares) for stratum, shares in enumerate(event_shares))
    )
    # The first stratum's level is the intercept. The others' levels have a flat prior.
    levels = np.kron(np.eye(n_strata), np.ones((n_pieces, 1)))[:, 1:]
    padding = ((constants.start, 0), (0, 0))
    is_jump = jumps.ravel()
    return (
        replace(others, basis=basis, mean=mean)
        .after(np.pad(walks[:, ~is_jump], padding), 1.0, "baseline")
        .after(np.pad(walks[:, is_jump], padding), 1.0)
        .after(np.pad(trends, padding), 1.0)
        .after(np.pad(levels, padding), 0.0)
    )


def _trends(pieces: Pieces, stratum: int, shares: Vector) -> Matrix:
    """Return the prior root of a slope in log time, and of its change among the early events.

    `shares` are the pieces' shares of the stratum's events. A piece is placed at its midpoint, and
    the last is taken to be as long as the one before it.
    """
    edges = pieces.edges(stratum)[:-1]
    if not edges.any():
        return np.zeros((len(edges), 0))
    ends = np.append(edges[1:], 2 * edges[-1] - edges[-2])
    logs = np.log(np.maximum(edges + ends, ends[ends > 0].min()))
    early = np.minimum(logs - logs[np.searchsorted(shares.cumsum(), _EARLY_SHARE)], 0.0)
    trends = np.column_stack([_TREND_SD * logs, _EARLY_TREND_SD * early])
    return trends - shares @ trends


def _step_sds(totals: PieceTotals) -> tuple[Matrix, Mask]:
    """Return each step's sd, which is at τ = 1 unless it is a jump, and which steps are jumps.

    A step leads from one piece to the next, so both arrays are (strata, pieces - 1).
    """
    events, exposure = totals.events, totals.exposure
    jumps = split_gain(events[:, :-1], exposure[:, :-1], events[:, 1:], exposure[:, 1:]) > _JUMP
    jumps |= totals.changes_of_columns()
    changes = np.abs(np.diff(np.log((events + 0.5) / or_one(exposure)), axis=1))
    # In the tails, a Weibull's log hazard is about straight in the logit of the share of events.
    middles = (events.cumsum(axis=1) - events / 2 + 0.5) / (events.sum(axis=1, keepdims=True) + 1)
    widths = np.diff(logit(middles), axis=1) / 8 + 0.5 / events.shape[1]
    return np.where(jumps, np.maximum(changes, _LEAST_JUMP_SD), np.sqrt(widths)), jumps
