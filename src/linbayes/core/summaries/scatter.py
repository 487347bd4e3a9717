"""Means that merge, and the scatter and range of columns taken one at a time."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from linbayes.core.linalg import doubled
from linbayes.core.linalg.arrays import Vector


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
class Mean:
    """Of weighted rows: a vector, or a float for one column."""

    weight: float
    mean: Any
    mean_low: Any  # what rounding took from the mean; it matters when offsets are large

    def gap_to(self, other: Mean) -> Vector:
        return (other.mean - self.mean) + (other.mean_low - self.mean_low)

    def pool(self, other: Mean) -> tuple[float, Vector, Vector, Vector]:
        """The fields of the joint mean, and the one more row that the gap adds to a scatter."""
        weight, gap = self.weight + other.weight, self.gap_to(other)
        heavy, step = (self, other.weight) if self.weight >= other.weight else (other, -self.weight)
        mean, mean_low = doubled.add(heavy.mean, heavy.mean_low + gap * (step / weight))
        return weight, mean, mean_low, math.sqrt(self.weight * (other.weight / weight)) * gap


@dataclass(frozen=True)
class ColumnScatter(Mean):
    squares: Any  # their sum, about the mean
    low: float = -math.inf
    high: float = math.inf

    @staticmethod
    def of(values: Vector, weight: Vector | None = None) -> ColumnScatter:
        """One column, with its range."""
        total = float(len(values) if weight is None else weight.sum())
        with np.errstate(over="ignore", invalid="ignore"):
            gaps = values - values[0]
            shift = float(gaps.sum() if weight is None else weight @ gaps) / total
            gaps -= shift
            squares = float(gaps @ gaps if weight is None else weight @ gaps**2)
        ends = float(values.min()), float(values.max())
        return ColumnScatter(total, *doubled.add(float(values[0]), shift), squares, *ends)

    def merge(self, other: ColumnScatter) -> ColumnScatter:
        weight, mean, mean_low, between = self.pool(other)
        squares = self.squares + other.squares + between * between
        ends = min(self.low, other.low), max(self.high, other.high)
        return ColumnScatter(weight, mean, mean_low, squares, *ends)

    def reach(self) -> Reach:
        """A long tail, or few rows, leaves more room beyond the last value that was seen."""
        sd = math.sqrt(self.squares / self.weight)
        ends = np.array([self.mean - self.low, self.high - self.mean])
        tails = np.maximum(ends / (sd or 1.0), 1.5) ** 2 / 2
        rounding = 1e-9 * max(abs(self.low), abs(self.high), 1e-140)
        below, above = np.maximum(sd * tails * (1 + 20 / self.weight), rounding).tolist()
        return Reach(self.low, self.high, self.low - below, self.high + above)
