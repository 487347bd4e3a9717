"""A hazard of exp(η + γ) in each piece of time, which is a Poisson likelihood by row and piece.

An event within a step of the clock has the chance 1 - exp(-hazard over the step) instead. That is
the complementary log-log model (Prentice and Gloeckler, 1978).
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from linbayes.core.families.family import Family, RowTerms
from linbayes.core.families.links import LOG_HAZARD
from linbayes.core.families.response import EVENT_TIME
from linbayes.core.linalg.arrays import Array, Indices, Matrix, Vector, capped_exp, or_one
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.bounds import Bounds, is_exact
from linbayes.core.summaries.clock import Pieces

_LENGTH, _PIECE, _STRATUM = -3, -2, -1  # the columns of prepared rows, after their exposures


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
    """Return an event's log density, its slope in the log hazard, and minus the next two slopes.

    Within a step, the density is the chance of an event over the step's length.
    """
    if not lengths.any():
        zeros = np.zeros_like(log_hazard)
        return log_hazard, zeros + 1.0, zeros, zeros
    hazard = np.maximum(capped_exp(log_hazard) * lengths, 1e-300)
    chance = -np.expm1(-hazard)
    slope = hazard * np.exp(-hazard) / chance
    excess = np.maximum(hazard + slope - 1, 0.0)
    curvature = slope * excess
    log_density = np.where(hazard > 1e-300, np.log(chance / or_one(lengths)), log_hazard)
    return log_density, slope, curvature, slope * (hazard - curvature) - curvature * excess


@dataclass(frozen=True)
class Hazard(Family):
    """What every model of a hazard ratio shares. It has a linear predictor for each piece."""

    pieces: Pieces = field(default_factory=Pieces, compare=False)
    rate: float = 1.0  # to start from

    response, link, of_times = EVENT_TIME, LOG_HAZARD, True

    @property
    def n_predictors(self) -> int:
        return len(self.pieces)

    def prepared(self, rows: Block) -> Matrix:
        """By row: its exposures, its event's step length, its event's piece or -1, its stratum."""
        assert rows.bounds is not None
        start, stop, lengths = survived(self.pieces, rows.bounds, rows.stratum)
        piece = np.where(is_exact(rows.bounds), self.pieces.of_events(rows.bounds["low"]), -1)
        spent = self.pieces.exposures(start, stop, rows.stratum)
        return np.vstack([spent.T, lengths, piece, rows.stratum]).T

    def counted(self, rows: Block) -> tuple[Matrix, Matrix]:
        """Return the events and the exposure by row and piece. An event takes half of its step."""
        y = self.prepared(rows)
        events = 1.0 * (y[:, _PIECE, None] == np.arange(self.n_predictors))
        return events, y[:, :_LENGTH] + events * y[:, _LENGTH, None] / 2

    def constants_of(self, y: Matrix) -> Indices:
        pieces, strata = np.arange(self.n_predictors)[:, None], y[:, _STRATUM]
        return pieces + self.n_predictors * strata.astype(np.intp) if strata.any() else pieces

    def starting_eta(self, y: Any) -> Array:
        return np.full((self.n_predictors, len(y)), math.log(self.rate))

    def link_variance(self, eta: Array) -> float:
        return math.pi**2 / 6

    def _expected(self, y: Matrix, eta: Array) -> Array:
        expected = capped_exp(eta)
        expected *= y.T[:_LENGTH, None]
        return expected

    def _events(self, y: Matrix) -> tuple[Indices, slice, Indices]:
        """Return the index of the events' own predictors."""
        rows = np.flatnonzero(y[:, _PIECE] >= 0)
        return y[rows, _PIECE].astype(np.intp), slice(None), rows

    def terms(self, y: Matrix, eta: Array, hessian: bool) -> RowTerms:
        expected, events = self._expected(y, eta), self._events(y)
        log_density, slope, curvature, _ = event_terms(eta[events], y[events[2], _LENGTH, None])
        loss, gradient = expected.sum(axis=0), expected.copy()
        loss[:, events[2]] -= log_density.T - math.log(self.rate)
        gradient[events] -= slope
        expected[events] += curvature
        return loss, gradient, expected

    def log_saturated(self, y: Matrix) -> Vector:
        return np.where(y[:, _PIECE] >= 0, math.log(self.rate), 0.0)

    def skew(self, y: Matrix, eta: Array, covariances: Array) -> Array:
        third, events = self._expected(y, eta), self._events(y)
        third[events] += event_terms(eta[events], y[events[2], _LENGTH, None])[3]
        return third * np.moveaxis(covariances[..., 0], -1, 0)
