"""The schedule of hours or minutes in a zone that changes its clocks.

Times stay in UTC, and positions follow the local clock, so that a season does. The hour that spring
skips has positions that no time has. The second pass of the hour that autumn repeats has fractions,
between the last position of the first pass and the next.
"""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass

import numpy as np

from linbayes.common.arrays import Vector
from linbayes.core.forecasting.schedule import Schedule

_SLACK = 1e-8  # of a day, which is under a millisecond and over the rounding of a time


@dataclass(frozen=True)
class Offsets:
    """How far a local clock is ahead of UTC, in days: at first, and from each of its changes on."""

    changes: tuple[float, ...] = ()  # in UTC
    values: tuple[float, ...] = (0.0,)

    def at(self, times: Vector) -> Vector:
        return np.array(self.values)[np.searchsorted(self.changes, times + _SLACK)]

    def repeated(self, times: Vector) -> tuple[Vector, Vector]:
        """Return how far the clock went back, where it repeats a reading, and how long ago."""
        latest = np.searchsorted(self.changes, times + _SLACK)
        back = np.append(0.0, -np.diff(self.values))[latest]
        since = times - np.array([-np.inf, *self.changes])[latest]
        return np.where(since + _SLACK < back, back, 0.0), since


def schedule_of(times: Vector, offsets: Offsets, *, dated: bool) -> Schedule:
    """Find the schedule of some times, by the local clock if its changes are whole steps."""
    if offsets.changes and len(once := times[offsets.repeated(times)[0] == 0]) > 1:
        local = Schedule.of(once + offsets.at(once), dated=True)
        moves = np.diff(offsets.values) / local.days
        if local.on_grid and np.allclose(moves, np.rint(moves)):
            return LocalSchedule(**asdict(local), offsets=offsets)
    return Schedule.of(times, dated=dated)


@dataclass(frozen=True)
class LocalSchedule(Schedule):
    """Its origin and its skipped places are on the local clock."""

    offsets: Offsets = Offsets()

    def positions(self, times: Vector) -> Vector:
        positions = super().positions(times + self.offsets.at(times))
        back, since = self.offsets.repeated(times)
        is_again = (back > 0) & (positions % 1 == 0)
        n_repeated = np.rint(back[is_again] / self.step)
        number = 1 + np.floor((since[is_again] + _SLACK) / self.step)
        positions[is_again] += n_repeated - number + number / (n_repeated + 1)
        return positions

    def times(self, positions: Vector) -> Vector:
        local, values = super().times(np.floor(positions)), np.array(self.offsets.values)
        passed = np.searchsorted(self.offsets.changes + values[:-1], local + _SLACK)
        n_repeated = np.rint(np.append(-np.diff(values), 0.0)[passed] / self.step)
        return local - values[passed] + np.rint(positions % 1 * (n_repeated + 1)) * self.step

    def latest(self, time: float) -> float:
        first = self.times(np.zeros(1))
        return float(
            self.positions(first + self.step * np.floor((time - first) / self.step + 0.1))[0]
        )

    def after(self, last: float, ahead: int) -> Vector:
        cycles = 1 + math.ceil(ahead / (self.cycle - len(self.skipped)))
        later = self.times(np.array([last])) + self.step * np.arange(1, 2 * cycles * self.cycle)
        positions = self.positions(later)
        return positions[~np.isin(np.floor(positions) % self.cycle, self.skipped)][:ahead]

    def n_missing(self, positions: Vector) -> int:
        expected = self.after(positions[0], int(np.ptp(positions)) + len(self.offsets.changes))
        return int(np.count_nonzero(~np.isin(expected[expected <= positions[-1]], positions)))
