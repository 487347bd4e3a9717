"""This module holds the time scale of a piecewise-constant baseline hazard, and its pieces.

The cumulative hazard grows with the reading of a clock, and not with time itself. The clock jumps
where events are tied, and stops while no row is at risk.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from linbayes.common.arrays import Indices, Matrix, Vector
from linbayes.core.summaries.bounds import ROUNDING, Bounds, bounds_of, is_exact

# An integral over time is cut into at most so many cells, which share about so many nodes.
_MOST_CELLS = 64
_NODES = 48


@dataclass(frozen=True, eq=False)
class Clock:
    """A clock turns times into readings, and a span's exposure is the difference of two readings.

    The default clock reads the time itself. At each of `steps` it jumps by that step's length, and
    an event there is known only to have come within the jump. Whole periods make a clock of steps
    alone, and many events at one time make a step in a continuous clock.
    """

    steps: Vector = field(default_factory=lambda: np.zeros(0))  # the times of the jumps, rising
    lengths: Vector = field(default_factory=lambda: np.zeros(0))  # the size of each jump
    continuous: bool = True  # whether it also runs between the steps
    # A row for each span in which nobody was at risk, in order: its stratum, start and stop.
    unwatched: Matrix = field(default_factory=lambda: np.zeros((0, 3)))

    @property
    def is_plain(self) -> bool:
        """Say whether the clock has neither jumps nor stops."""
        return not (len(self.steps) or len(self.unwatched))

    def read(self, times: Vector, strata: Indices | None = None) -> Vector:
        """Return the readings. With `strata`, each stratum's unwatched spans count for nothing."""
        readings = np.maximum(times, 0.0) if self.continuous else np.zeros(len(times))
        if len(self.steps):
            passed = np.searchsorted(self.steps, times * (1 + ROUNDING), side="right")
            readings += np.append(0.0, self.lengths.cumsum())[passed]
        if strata is not None:
            for stratum, start, stop in self._stoppages()[::-1]:
                after = (strata == stratum) & (readings > start)
                readings[after] = start + np.maximum(readings[after] - stop, 0.0)
        return readings

    def time_at(self, readings: Vector, strata: Indices) -> Vector:
        """Return the first time at which each row's clock reaches a reading, or NaN if never."""
        readings = readings.copy()
        for stratum, start, stop in self._stoppages():
            readings[(strata == stratum) & (readings > start)] += stop - start
        if not len(self.steps):
            return readings
        # A reading that is a step's own but for rounding belongs to that step.
        places = np.searchsorted(self.read(self.steps), readings * (1 - 1e-12))
        next_step = np.append(self.steps, np.nan)[places]
        if not self.continuous:
            return next_step
        return np.fmin(readings - np.append(0.0, self.lengths.cumsum())[places], next_step)

    def _stoppages(self) -> Matrix:
        """Return the unwatched spans with readings in place of times."""
        if not len(self.unwatched):
            return self.unwatched
        strata, starts, stops = self.unwatched.T
        return np.column_stack([strata, self.read(starts), self.read(stops)])

    def periods(self, times: Vector) -> tuple[Vector, Vector]:
        """Return the time that each event counts at, and its step's length, or 0 if it is exact."""
        if not len(self.steps):
            return times, np.zeros(len(times))
        places = np.searchsorted(self.steps[:-1], times * (1 - 2 * ROUNDING))
        steps, lengths = self.steps[places], self.lengths[places]
        if not self.continuous:
            return steps, lengths
        on_step = np.abs(times - steps) <= 2 * ROUNDING * steps
        return np.where(on_step, steps, times), np.where(on_step, lengths, 0.0)

    def within_periods(self, bounds: Bounds) -> tuple[Bounds, Vector]:
        """Censor each event to the period that ends at its time, for a clock of whole periods.

        A period starts no earlier than 0 or the row's entry. The second result is the log of each
        event's interval, and 0 for a row without an event.
        """
        is_event, times, entry = is_exact(bounds), bounds["low"], bounds["entry"]
        starts = np.maximum(times - self.periods(times)[1], np.maximum(entry, 0.0))
        spans = bounds_of(np.where(is_event, starts, times), bounds["high"], entry)
        return spans, np.log(np.where(is_event, times - starts, 1.0))

    def quadrature(self, end: float) -> tuple[Vector, Vector]:
        """Return nodes and weights for the area under a survival curve from 0 to `end`.

        The rule is Gauss-Legendre's between the clock's jumps and stops, where the curve has
        corners.
        """
        corners = np.concatenate([[0.0], self.steps, self.unwatched[:, 1:].ravel()])
        edges = np.append(np.unique(corners[(corners >= 0) & (corners < end)]), end)
        if len(edges) > _MOST_CELLS:
            edges = edges[np.linspace(0, len(edges) - 1, _MOST_CELLS).round().astype(np.intp)]
        count = max(_NODES // (len(edges) - 1), 2) if self.continuous else 1
        nodes, weights = np.polynomial.legendre.leggauss(count)
        halves = np.diff(edges)[:, None] / 2
        return (edges[:-1, None] + halves * (nodes + 1)).ravel(), (halves * weights).ravel()


@dataclass(frozen=True, eq=False)
class Pieces:
    """The intervals of time within which a baseline hazard is constant, by its clock."""

    breaks: Vector = field(default_factory=lambda: np.zeros(0))  # the times between pieces, rising
    clock: Clock = field(default_factory=Clock)

    def __len__(self) -> int:
        return len(self.breaks) + 1

    def of_events(self, times: Vector) -> Indices:
        """Return the piece of each event. A break belongs to the piece before it."""
        return np.searchsorted(self.breaks, self.clock.periods(times)[0] * (1 - ROUNDING))

    def edges(self, stratum: int) -> Vector:
        """Return the readings at which a stratum's pieces begin, and infinity."""
        inner = self.clock.read(self.breaks, np.full(len(self.breaks), stratum))
        return np.concatenate([[0.0], inner, [np.inf]])

    def exposures(self, start: Vector, stop: Vector, strata: Indices) -> Matrix:
        """Return the exposure between two readings in each piece, with shape (rows, pieces)."""
        if len(self.clock.unwatched) and strata.any():
            edges = np.array([self.edges(stratum) for stratum in range(strata.max() + 1)])[strata].T
        else:
            edges = self.edges(0)[:, None]
        spent = np.minimum(stop, edges[1:])
        spent -= np.maximum(start, edges[:-1])
        return np.maximum(spent, 0.0, out=spent).T
