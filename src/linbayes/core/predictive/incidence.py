"""The cumulative incidence of competing causes, from each one's hazard in some cells of time.

The incidence of cause c by time t is ∫ S(u-) dH_c(u), where S = exp(-Σ H). Within a cell the
causes' hazards are taken to be in proportion, so each takes its share of the rows that end there.
The incidences and the survival then sum to 1. Increments of the cumulative hazards have the shape
(causes, rows, cells).
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from linbayes.common.arrays import Array, Indices, Mask, Matrix, Vector, or_one
from linbayes.core.summaries.bounds import ROUNDING

BEFORE_START = -1.0  # a time before any event, even one at time 0
_MOST_ENDING = 1 - 1e-12  # of the rows at risk at one time, which keeps the hazard finite


@dataclass(frozen=True)
class Cells:
    """One stratum's cumulative baseline hazards on a fine grid, and its runs that are cells."""

    times: Vector  # rising from `BEFORE_START`, and then 0, to the last time that was watched
    baselines: Matrix  # (causes, times)
    edges: Indices  # the places among `times` at which cells meet, with the first and the last
    continuous: bool  # the baselines are straight between the times, and not steps at them

    def __len__(self) -> int:
        return len(self.edges) - 1

    @cached_property
    def increments(self) -> Matrix:
        """What each cell adds to each baseline: (causes, cells)."""
        return np.diff(self.baselines[:, self.edges])

    @cached_property
    def first(self) -> int:
        """The number of the first cell that has any hazard."""
        return int(self.increments.any(axis=0).argmax())

    @cached_property
    def _is_jump(self) -> Mask:
        """Whether the baselines rise at once at each time after the first."""
        is_instant = np.diff(self.times) <= 8 * ROUNDING * self.times[1:]
        return np.asarray(is_instant | (self.times[1:] == 0) | (not self.continuous))

    def _at(self, table: Matrix, times: Vector) -> Matrix:
        """Read a table that rises as the baselines do, at any times: (causes, times)."""
        if self.continuous:
            return np.array([np.interp(times, self.times, row) for row in table])
        return table[:, np.searchsorted(self.times[1:], times * (1 + ROUNDING), side="right")]

    def _within(self, table: Matrix, start: Vector, stop: Vector) -> Array:
        """Return what such a table gains in each cell, between two times of each row."""
        low, high = (self._at(table, times)[:, :, None] for times in (start, stop))
        return np.diff(np.minimum(np.maximum(table[:, None, self.edges], low), high))

    def window(self, start: Vector, stop: Vector) -> Array:
        """Return the share of each increment that comes after `start` and by `stop`.

        Either has a time for each row, or one for all. The shape is (causes, rows or 1, cells).
        """
        return self._within(self.baselines, start, stop) / or_one(self.increments)[:, None]

    def time_left(self, end: float) -> Array:
        """Return the mean time from an event in each cell until `end`: (causes, 1, cells)."""
        times = np.where(self._is_jump, self.times[1:], (self.times[1:] + self.times[:-1]) / 2)
        moments = np.pad((times * np.diff(self.baselines)).cumsum(axis=1), ((0, 0), (1, 0)))
        span = np.array([BEFORE_START]), np.array([end])
        return end - self._within(moments, *span) / or_one(self._within(self.baselines, *span))

    @cached_property
    def _tied_shares(self) -> Vector:
        """The chance that two causes' events in a cell come at one time: 1 / n for n periods."""
        increments = np.repeat(or_one(self.increments), np.diff(self.edges), axis=1)
        shares = np.diff(self.baselines) * self._is_jump / increments
        pairs = 2 * (shares[1:] * shares.cumsum(axis=0)[:-1]).sum(axis=0)
        n_causes = (self.increments > 0).sum(axis=0)
        return np.add.reduceat(pairs, self.edges[:-1]) / np.maximum(n_causes * (n_causes - 1), 1)

    @property
    def is_one_period(self) -> Mask:
        """Mark the cells in which nearly all of the causes' events come at one time."""
        return self._tied_shares > 0.9

    def with_ties(self, increments: Array, raced: Array | None = None) -> Array:
        """Return the increments that keep each cause's chance at a time that causes share.

        A cause's fit takes the others' events at such a time to be at risk through it. So its
        1 - exp(-h) is the chance of that cause, and the chances add, as in Aalen and Johansen's
        estimate. Adding the hazards would give too few events.

        Chances that add to more than 1 are moved towards those of a race within the period, just
        far enough. `raced` has the same totals, divided as the causes share such a race.
        """
        raced = increments if raced is None else raced
        if not len(tied := np.flatnonzero(self._tied_shares)):
            return raced
        shares = self._tied_shares[tied]
        hazards = np.where(self.is_one_period[tied], increments[:, :, tied], raced[:, :, tied])
        chances = -np.expm1(-hazards * shares)
        of_any = chances.sum(axis=0)
        total = -np.log1p(-np.minimum(of_any, _MOST_ENDING)) / shares
        if (is_over := of_any > 1).any():
            sums = hazards.sum(axis=0)
            lasting = np.exp(-sums * shares)
            in_race = raced[:, :, tied] / or_one(sums) * (1 - lasting)
            kept = lasting / np.where(is_over, of_any - 1 + lasting, 1.0)
            chances = np.where(is_over, in_race + kept * (chances - in_race), chances)
            of_any = chances.sum(axis=0)
        adjusted = raced.copy()
        adjusted[:, :, tied] = chances * (np.maximum(total, hazards.sum(axis=0)) / or_one(of_any))
        return adjusted

    def first_times(self, increments: Array, start: Vector, wanted: Vector | float) -> Vector:
        """Return when each row's total hazard since `start` reaches `wanted`, or NaN if never."""
        rows = np.arange(increments.shape[1])
        totals = (increments * self.window(start, self.times[-1:])).sum(axis=0).cumsum(axis=1)
        wanted = wanted * (1 - 1e-12) + np.zeros(len(rows))  # a step may miss it by rounding
        cell = (totals[:, :-1] < wanted[:, None]).sum(axis=1)
        left = wanted - np.where(cell > 0, totals[rows, cell - 1], 0.0)
        risks = increments[:, rows, cell] / or_one(self.increments)[:, cell]
        low, high = self.edges[cell], self.edges[cell + 1]
        begun = np.maximum(self.baselines[:, low], self._at(self.baselines, start))

        def gained(places: Indices) -> Vector:
            return np.asarray((risks * (self.baselines[:, places] - begun)).sum(axis=0))

        while (is_open := high - low > 1).any():
            middle = (low + high) // 2
            is_reached = gained(middle) >= left
            high = np.where(is_open & is_reached, middle, high)
            low = np.where(is_open & ~is_reached, middle, low)
        share = np.clip((left - gained(low)) / or_one(gained(high) - gained(low)), 0.0, 1.0)
        between = self.times[low] + share * (self.times[high] - self.times[low])
        times = np.where(self._is_jump[low], self.times[high], between)
        return np.where(totals[:, -1] >= wanted, np.maximum(times, start), np.nan)


@dataclass(frozen=True)
class Endings:
    """How some rows end, given the increments of their causes' cumulative hazards."""

    increments: Array

    @cached_property
    def _totals(self) -> Matrix:
        return np.asarray(self.increments.sum(axis=0))

    @cached_property
    def _lasting(self) -> Matrix:
        """The chance of no event before each cell, and then after the last."""
        lasting = np.ones((len(self._totals), self._totals.shape[1] + 1))
        lasting[:, 1:] = np.exp(-self._totals.cumsum(axis=1))
        return lasting

    @cached_property
    def at_risk(self) -> Matrix:
        """The mean chance of no event yet, over each cell's hazard: (rows, cells)."""
        within = np.where(self._totals > 0, -np.expm1(-self._totals) / or_one(self._totals), 1.0)
        return self._lasting[:, :-1] * within

    @property
    def survival(self) -> Vector:
        """The chance of no event in any cell."""
        return self._lasting[:, -1]

    @property
    def by_cell(self) -> Array:
        """The chance of ending by each cause in each cell."""
        return self.increments * self.at_risk

    def incidence(self, cause: int) -> Vector:
        return np.minimum(np.einsum("rk,rk->r", self.increments[cause], self.at_risk), 1.0)

    def displaced(self, payoffs: Array | float = 1.0) -> Array:
        """Return how much of each cause's Σ payoff × chance a unit of hazard in a cell takes away.

        It is minus the derivative in another cause's increment. That in the cause's own increment
        is payoff × `at_risk`, less this.
        """
        gains = payoffs * self.by_cell
        later = np.zeros_like(gains)
        later[:, :, :-1] = gains[:, :, :0:-1].cumsum(axis=2)[:, :, ::-1]
        within = np.maximum(self.at_risk - self._lasting[:, 1:], 0.0) / or_one(self._totals)
        return later + payoffs * self.increments * within
