"""How the events spread over time, which sets the scale on which a hazard ratio varies."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from linbayes.common.arrays import Matrix, Vector, or_one
from linbayes.core.summaries.bounds import ROUNDING
from linbayes.core.summaries.event_times import tallied, with_ties_joined

_MOST_TIMES = 255
_PERIODS = 50  # in which Cox's model takes a ratio to be level
_LEAST_SHARE = 1e-6  # of the events' range, that counts as any


@dataclass(frozen=True)
class EventSpread:
    """Two or more times of events in rising order, and the number of events that each stands for.

    Of many times it has the first, the last, and even quantiles between them.
    """

    times: tuple[float, ...]
    counts: tuple[float, ...]

    @staticmethod
    def of(tally: Matrix) -> EventSpread:
        """Summarise a tally of the events by time."""
        times, counts = with_ties_joined(tally)
        if len(times) > _MOST_TIMES:
            each = counts.sum() / _MOST_TIMES
            ranks = (np.arange(_MOST_TIMES) + 0.5) * each * (1 - 1e-9)
            chosen = np.append(np.searchsorted(counts.cumsum(), ranks), [0, -1])
            times, counts = tallied(times[chosen], np.append(np.full(_MOST_TIMES, each), [0, 0]))
        return EventSpread(tuple(times.tolist()), tuple(counts.tolist()))

    @property
    def _ranks(self) -> Vector:
        """The share of the events before each time, with half of its own."""
        counts = np.array(self.counts)
        return np.asarray((counts.cumsum() - counts / 2) / counts.sum())

    def quantiles(self, shares: Vector) -> Vector:
        return np.interp(shares, self._ranks, self.times)

    def position(self, times: Vector) -> Vector:
        """Return where times lie, from 0 until the first event to 1 from the last one on.

        The scale is time itself, unless half the events crowd into the first third of it. It is
        then that of log(1 + bend × time), with the bend that gives them a third.
        """
        first, length = self.times[0], self.times[-1] - self.times[0]
        shares = np.clip((times - first) / length, 0.0, 1.0)
        median = max((self.quantiles(np.array([0.5]))[0] - first) / length, _LEAST_SHARE)
        if 3 * median > 1 - _LEAST_SHARE:
            return shares
        bend = (math.sqrt(4 / median - 3) - 3) / (2 * median)  # (1 + bend × median)³ = 1 + bend
        return np.asarray(np.log1p(bend * shares) / np.log1p(bend))

    def breaks(self) -> Vector:
        """Return the ends of periods that are short, both in their events and in `position`."""
        times = np.array(self.times)
        if len(times) <= _PERIODS:
            return times[:-1]
        progress = (self._ranks + self.position(times)) / 2
        places = np.searchsorted(progress, np.arange(1, _PERIODS) / _PERIODS * (1 - 1e-9))
        return times[np.unique(np.minimum(places, len(times) - 2))]

    def by_period(self, functions: Callable[[Vector], Matrix], breaks: Vector) -> Matrix:
        """Average functions of time over each period's events, or take them at its middle."""
        times = np.array(self.times)
        periods = np.searchsorted(breaks * (1 + ROUNDING), times)
        counts = (periods == np.arange(len(breaks) + 1)[:, None]) * np.array(self.counts)
        totals = counts.sum(axis=1, keepdims=True)
        edges = np.clip(np.concatenate([times[:1], breaks, times[-1:]]), times[0], times[-1])
        middles = functions((edges[:-1] + edges[1:]) / 2)
        return np.where(totals > 0, counts @ functions(times) / or_one(totals), middles)
