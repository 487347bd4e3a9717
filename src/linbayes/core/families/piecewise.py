"""A hazard of exp(η + γ) in each piece of time, which is a Poisson likelihood by row and piece.

An event within a step of the clock has the chance 1 - exp(-hazard over the step) instead. That is
the complementary log-log model (Prentice and Gloeckler, 1978).
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy import sparse

from linbayes.common.arrays import Array, Indices, Matrix, Rows, Vector, capped_exp, or_one
from linbayes.core.families.family import EvidenceDerivatives, Family, RowTerms
from linbayes.core.families.jet import Jet, Partial
from linbayes.core.families.links import LOG_HAZARD, Link
from linbayes.core.families.response import EVENT_TIME
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.bounds import Bounds, is_exact
from linbayes.core.summaries.clock import Pieces

# The columns of prepared rows. The first two and `_END` number the constants of all the strata.
N_PREPARED = 7
_FIRST, _LAST, _IN_FIRST, _IN_LAST, _END, _SEEN, _LENGTH = range(N_PREPARED)


def survived(pieces: Pieces, bounds: Bounds, strata: Indices) -> tuple[Vector, Vector, Vector]:
    """Return the readings between which each row had no event, and the length of its event's step.

    That length is 0 for a censored row, and for an event at an exact time.
    """
    clock, seen = pieces.clock, is_exact(bounds)
    times, lengths = clock.periods(bounds["low"])
    lengths = lengths * seen
    stop = clock.read(np.where(seen, times, bounds["low"]), strata) - lengths
    return clock.read(bounds["entry"], strata), np.maximum(stop, 0.0), lengths


def event_terms(log_hazard: Array, lengths: Vector) -> tuple[Array, Array, Array, Array]:
    """Return an event's log density, its derivative in the log hazard, and minus the next two.

    Within a step, the density is the chance of an event over the step's length.
    """
    if not lengths.any():
        zeros = np.zeros_like(log_hazard)
        return log_hazard, zeros + 1.0, zeros, zeros
    hazard = np.maximum(capped_exp(log_hazard) * lengths, 1e-300)
    chance = -np.expm1(-hazard)
    gradient = hazard * np.exp(-hazard) / chance
    excess = np.maximum(hazard + gradient - 1, 0.0)
    curvature = gradient * excess
    log_density = np.where(hazard > 1e-300, np.log(chance / or_one(lengths)), log_hazard)
    return log_density, gradient, curvature, gradient * (hazard - curvature) - curvature * excess


@dataclass(frozen=True)
class Hazard(Family):
    """The likelihood that every proportional hazards model shares.

    A row has two predictors: the log of the events that it expects, and its log hazard at its end.
    """

    log_rate: float = 0.0  # a typical log hazard, which keeps the loss free of the unit of time
    link: Link = field(default=LOG_HAZARD, kw_only=True)

    links = (LOG_HAZARD,)
    response = EVENT_TIME
    of_times = True

    def link_variance(self, eta: Array) -> float:
        return math.pi**2 / 6

    def terms(self, y: Matrix, eta: Array, hessian: bool) -> RowTerms:
        expected, seen = capped_exp(eta[0]), y[:, _SEEN]
        log_density, gradient, curvature, _ = event_terms(eta[1], y[:, _LENGTH])
        loss = expected - seen * (log_density - self.log_rate)
        return loss, np.array([expected, -seen * gradient]), np.array([expected, seen * curvature])

    def log_likelihood(self, y: Matrix, eta: Array) -> Matrix:
        lengths = y[:, _LENGTH]
        log_density = event_terms(eta[1], lengths)[0] if lengths.any() else eta[1]
        return y[:, _SEEN] * log_density - capped_exp(eta[0])

    def evidence_derivatives(self, y: Matrix, eta: Array) -> EvidenceDerivatives:
        of_event = event_terms(eta[1], y[:, _LENGTH])[3]
        third: dict[Partial, Array] = {
            (0, 0, 0): -capped_exp(eta[0]),
            (1, 1, 1): -y[:, _SEEN] * of_event,
        }
        return EvidenceDerivatives.of(Jet(np.zeros(eta.shape[1:]), third, 3), 2)

    def log_saturated(self, y: Matrix) -> Vector:
        return y[:, _SEEN] * self.log_rate


@dataclass(frozen=True)
class Exposures:
    """Some rows' exposures to each constant, as a product of two sparse matrices.

    A row has a part of its first piece, a part of its last, and the run of whole pieces between.
    Differences of running totals would do too, but lose all their digits where a baseline drops.
    """

    segments: sparse.csr_array  # by row, and by piece and then run
    pieces: sparse.csr_array  # by piece and then run, and by piece
    ends: Indices  # the constant at each row's end
    seen: Vector  # 1 where that is an event
    lengths: Vector  # of the step that the event came within

    def over(self, values: Matrix) -> Matrix:
        """Return exposures @ values, for values by constant."""
        return np.asarray(self.segments @ (self.pieces @ values))

    def summed(self, values: Rows) -> Rows:
        """Return exposures.T @ values, for values by row."""
        return self.pieces.T @ (self.segments.T @ values)

    @cached_property
    def events(self) -> sparse.csr_array:
        """A sparse matrix by row and constant, with a 1 for each event."""
        compressed = self.seen, self.ends, np.arange(len(self.ends) + 1)
        return sparse.csr_array(compressed, (len(self.ends), self.pieces.shape[1]))


@dataclass(frozen=True, kw_only=True, eq=False)
class PieceLikelihood(Hazard):
    """A hazard model's likelihood when its baseline is level within each piece."""

    pieces: Pieces
    rates: Vector  # by constant, to start from

    @cached_property
    def _edges(self) -> Matrix:
        """The readings at which the pieces begin, by stratum."""
        n_strata = len(self.rates) // len(self.pieces)
        return np.array([self.pieces.edges(stratum)[:-1] for stratum in range(n_strata)])

    def prepared(self, rows: Block) -> Matrix:
        """Return each row's first and last piece, its time in each, and how it ended."""
        assert rows.bounds is not None
        start, stop, lengths = survived(self.pieces, rows.bounds, rows.stratum)
        stop, before = np.maximum(stop, start), rows.stratum * len(self.pieces)
        first, last = np.empty((2, len(rows)), np.intp)
        for stratum in np.flatnonzero(np.bincount(rows.stratum)):
            in_stratum = rows.stratum == stratum
            for places, readings in (first, start), (last, stop):
                places[in_stratum] = np.searchsorted(
                    self._edges[stratum, 1:], readings[in_stratum], side="right"
                )
        first, last, edges = first + before, last + before, self._edges.ravel()
        in_first = np.where(first < last, edges[np.minimum(first + 1, last)] - start, 0.0)
        in_last = stop - np.maximum(edges[last], start)
        ends = before + self.pieces.of_events(rows.bounds["low"])
        return np.array([first, last, in_first, in_last, ends, is_exact(rows.bounds), lengths]).T

    def by_piece(self, y: Matrix) -> tuple[Matrix, Indices, Vector, Vector]:
        """Return prepared rows' exposures in the pieces of their own strata: (rows, pieces).

        The other results are the `ends`, `seen` and `lengths` of `Exposures`.
        """
        n_pieces, rows = len(self.pieces), np.arange(len(y))
        strata, first = np.divmod(y[:, _FIRST].astype(np.intp), n_pieces)
        last, pieces = y[:, _LAST].astype(np.intp) % n_pieces, np.arange(n_pieces)
        lengths = np.diff(self._edges, append=self._edges[:, -1:])
        exposures = lengths[strata] * ((pieces > first[:, None]) & (pieces < last[:, None]))
        exposures[rows, first] = y[:, _IN_FIRST]
        exposures[rows, last] += y[:, _IN_LAST]
        return exposures, y[:, _END].astype(np.intp), y[:, _SEEN], y[:, _LENGTH]

    def spans(self, y: Matrix) -> Exposures:
        """Return the exposures of prepared rows."""
        first, last, ends = y.T[[_FIRST, _LAST, _END]].astype(np.intp)
        size, n_pieces = len(self.rates), len(self.pieces)
        # A run is known by the piece before it and its length.
        keys = first * n_pieces + np.maximum(last - first - 1, 0)
        present = np.bincount(keys) > 0
        before, counts = np.divmod(np.flatnonzero(present), n_pieces)
        starts = np.append(0, counts.cumsum())
        within = np.arange(starts[-1]) + np.repeat(before + 1 - starts[:-1], counts)
        compressed = (
            np.append(np.ones(size), np.diff(self._edges.ravel())[within]),
            np.append(np.arange(size), within),
            np.append(np.arange(size), size + starts),
        )
        pieces = sparse.csr_array(compressed, (size + len(counts), size))
        values = np.column_stack([y[:, _IN_FIRST], y[:, _IN_LAST], np.ones(len(y))])
        places = np.column_stack([first, last, size - 1 + present.cumsum()[keys]])
        compressed = values.ravel(), places.ravel(), 3 * np.arange(len(y) + 1)
        segments = sparse.csr_array(compressed, (len(y), pieces.shape[0]))
        return Exposures(segments, pieces, ends, np.ascontiguousarray(y[:, _SEEN]), y[:, _LENGTH])
