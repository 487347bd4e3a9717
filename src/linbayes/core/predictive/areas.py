"""Areas under many rows' survival curves, which share a cumulative baseline hazard in steps."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from linbayes.common.arrays import Array, Matrix, Vector, or_one, runs

_FEW_STEPS = 128  # up to which each is summed on its own
_RUN = 0.2  # the range of log H₀ in a run of steps, whose area is then right to about 1e-5
_ROWS_AT_ONCE = 512


@dataclass(frozen=True)
class SteppedHazard:
    """A cumulative baseline hazard H₀ that is constant between its steps.

    A row whose relative risk is r has the survival curve S = exp(-r H₀). Over a run of steps in
    which H₀ has the mean m and a small variance v, its mean is exp(-r m) (1 + r² v / 2).
    """

    times: Vector  # at which each step starts, from 0, and then the end of the last
    hazards: Vector  # within each step

    @cached_property
    def _integrals(self) -> Matrix:
        """The integrals of H₀ and of its square, up to each of the times."""
        by_step = np.diff(self.times) * self.hazards ** np.array([[1], [2]])
        return np.pad(by_step.cumsum(axis=1), ((0, 0), (1, 0)))

    @cached_property
    def _edges(self) -> Vector:
        """The times that divide the steps into runs."""
        if len(self.hazards) <= _FEW_STEPS:
            return self.times
        with np.errstate(divide="ignore", invalid="ignore"):
            bands = np.floor(np.log(self.hazards[-1] / self.hazards) / _RUN)
        return self.times[np.concatenate([[True], bands[1:] != bands[:-1], [True]])]

    def _moments(self, start: Vector, stop: Vector) -> tuple[Vector, Vector, Vector]:
        """Return the lengths of some spans within runs, and m and v / m² over each."""
        lengths = stop - start
        mean, square = (
            (np.interp(stop, self.times, integral) - np.interp(start, self.times, integral))
            / or_one(lengths)
            for integral in self._integrals
        )
        return lengths, mean, np.clip(square / or_one(mean**2) - 1, 0.0, _RUN**2)

    def areas(self, risks: Vector, amounts: Vector) -> tuple[Vector, Vector]:
        """Return the integrals of 1 - S up to each row's amount, and of S from there to the end."""
        edges = self._edges
        amounts = np.clip(amounts, 0.0, edges[-1])
        places = np.searchsorted(edges[1:-1], amounts)
        lengths, *moments = self._moments(edges[places], amounts)
        below = lengths * _mean_share_dead(risks, *moments)
        lengths, *moments = self._moments(amounts, edges[places + 1])
        above = lengths * (1 - _mean_share_dead(risks, *moments))
        lengths, *moments = self._moments(edges[:-1], edges[1:])
        for rows in runs(np.arange(len(risks)), _ROWS_AT_ONCE):
            dead = _mean_share_dead(risks[rows, None], *moments)
            sides = np.arange(len(lengths)) - places[rows, None]
            below[rows] += (dead * (sides < 0)) @ lengths
            above[rows] += ((1 - dead) * (sides > 0)) @ lengths
        return below, above

    def varying_areas(
        self, breaks: Vector, at_edges: Vector, risks: Matrix, amounts: Vector
    ) -> tuple[Vector, Vector]:
        """Return the same for rows that have a relative risk in each period between some breaks.

        `at_edges` is H₀ where the first period begins, and where each ends.
        """
        edges = np.concatenate([[0.0], breaks, [np.inf]]).clip(0.0, self.times[-1])
        below, above = np.zeros((2, len(amounts)))
        lasting = np.ones(len(amounts))  # until the period begins
        for period, (start, stop) in enumerate(pairwise(edges)):
            if start < stop:
                first = np.searchsorted(self.times, start, side="right") - 1
                last = np.searchsorted(self.times, stop)
                times = self.times[first : last + 1].clip(start, stop) - start
                hazards = np.maximum(self.hazards[first:last] - at_edges[period], 0.0)
                within = np.clip(amounts - start, 0.0, stop - start)
                dead, alive = SteppedHazard(times, hazards).areas(risks[:, period], within)
                below += (1 - lasting) * within + lasting * dead
                above += lasting * alive
            lasting *= np.exp(-risks[:, period] * (at_edges[period + 1] - at_edges[period]))
        return below, above


def _mean_share_dead(risks: Array, mean: Vector, relative_variance: Vector) -> Array:
    """Return the mean of 1 - S over a span."""
    hazards = np.minimum(risks * mean, 700.0)
    dead = -np.expm1(-hazards)
    return np.asarray(dead - (1 - dead) * hazards**2 * (relative_variance / 2))
