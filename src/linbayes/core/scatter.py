"""The weight, mean, scatter and range of columns taken one at a time, as a summary that merges."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from linbayes.core.arrays import Vector


@dataclass(frozen=True)
class Reach:
    """The range of a column in the training rows, and the limits past which a value is far out."""

    low: float
    high: float
    far_below: float
    far_above: float

    def merge(self, other: Reach) -> Reach:
        return Reach(
            min(self.low, other.low),
            max(self.high, other.high),
            min(self.far_below, other.far_below),
            max(self.far_above, other.far_above),
        )

    def excess(self, values: Vector) -> Vector:
        """How far each value lies outside the range, as a multiple of the way to the limit."""
        above = (values - self.high) / (self.far_above - self.high)
        return np.maximum(above, (self.low - values) / (self.low - self.far_below))


@dataclass(frozen=True)
class Tally:
    weight: float
    mean: float
    scatter: float
    low: float
    high: float

    @staticmethod
    def of(values: Vector, weight: Vector | None = None) -> Tally:
        gaps = values - values[0]
        total = float(len(values) if weight is None else weight.sum())
        with np.errstate(over="ignore", invalid="ignore"):
            shift = float(gaps.sum() if weight is None else weight @ gaps) / total
            gaps -= shift
            scatter = float(gaps @ gaps if weight is None else weight @ gaps**2)
        return Tally(
            total, float(values[0] + shift), scatter, float(values.min()), float(values.max())
        )

    def merge(self, other: Tally) -> Tally:
        total, gap = self.weight + other.weight, other.mean - self.mean
        scatter = self.scatter + other.scatter + gap * gap * (self.weight * other.weight / total)
        mean = self.mean + gap * (other.weight / total)
        return Tally(total, mean, scatter, min(self.low, other.low), max(self.high, other.high))

    def reach(self) -> Reach:
        """A long tail, or few rows, leaves more room beyond the last value that was seen."""
        sd = math.sqrt(self.scatter / self.weight)
        ends = np.array([self.mean - self.low, self.high - self.mean])
        tails = np.maximum(ends / (sd or 1.0), 1.5) ** 2 / 2
        rounding = 1e-9 * max(abs(self.low), abs(self.high), 1e-140)
        below, above = np.maximum(sd * tails * (1 + 20 / self.weight), rounding).tolist()
        return Reach(self.low, self.high, self.low - below, self.high + above)
