"""This module holds weighted means that merge, and the scatter and range of a single column."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from linbayes.common.arrays import Vector
from linbayes.core.linalg import doubled

V = TypeVar("V", float, Vector)


@dataclass(frozen=True)
class TrainingRange:
    """The range of a column in the training rows, and the limits past which a value is far out."""

    low: float
    high: float
    far_below: float
    far_above: float

    def merge(self, other: TrainingRange) -> TrainingRange:
        """Return the range and the limits that cover both."""
        return TrainingRange(
            min(self.low, other.low),
            max(self.high, other.high),
            min(self.far_below, other.far_below),
            max(self.far_above, other.far_above),
        )

    def excess(self, values: Vector) -> Vector:
        """Return how far each value is outside the range: 0 at its end, and 1 at the far limit."""
        above = (values - self.high) / (self.far_above - self.high)
        return np.maximum(above, (self.low - values) / (self.low - self.far_below))


@dataclass(frozen=True)
class Mean(Generic[V]):
    """The weighted mean of some rows: a vector, or a float for one column."""

    weight: float  # the total
    mean: V
    mean_low: V  # what rounding took from the mean; it matters when offsets are large

    def gap_to(self, other: Mean[V]) -> V:
        """Return the other mean less this one."""
        return (other.mean - self.mean) + (other.mean_low - self.mean_low)

    def pool(self, other: Mean[V]) -> tuple[float, V, V, V]:
        """Return the joint weight, mean and `mean_low`, and the root of the scatter between.

        That root is sqrt(w₁w₂ / (w₁ + w₂)) times the gap between the means. Its square is what the
        joint scatter has beyond the two separate ones (Chan, Golub and LeVeque).
        """
        weight = self.weight + other.weight
        gap = self.gap_to(other)
        # The step is taken from the heavier mean, so that it is the smaller.
        if self.weight >= other.weight:
            start, share = self, other.weight / weight
        else:
            start, share = other, -self.weight / weight
        mean, mean_low = doubled.add(start.mean, start.mean_low + gap * share)
        return weight, mean, mean_low, math.sqrt(self.weight * (other.weight / weight)) * gap


@dataclass(frozen=True)
class ColumnScatter(Mean[float]):
    """One column's mean, its weighted sum of squares about that mean, and its range."""

    squares: float
    low: float = -math.inf
    high: float = math.inf

    @staticmethod
    def of(values: Vector, weight: Vector | None = None) -> ColumnScatter:
        """Summarise a column about its first value, so that a large offset costs no digits."""
        total = float(len(values) if weight is None else weight.sum())
        with np.errstate(over="ignore", invalid="ignore"):
            gaps = values - values[0]
            shift = float(gaps.sum() if weight is None else weight @ gaps) / total
            gaps -= shift
            squares = float(gaps @ gaps if weight is None else weight @ gaps**2)
        mean, mean_low = doubled.add(float(values[0]), shift)
        low, high = float(values.min()), float(values.max())
        return ColumnScatter(total, mean, mean_low, squares, low, high)

    def merge(self, other: ColumnScatter) -> ColumnScatter:
        weight, mean, mean_low, between = self.pool(other)
        squares = self.squares + other.squares + between * between
        low, high = min(self.low, other.low), max(self.high, other.high)
        return ColumnScatter(weight, mean, mean_low, squares, low, high)

    def training_range(self) -> TrainingRange:
        """Return the range, with a limit on each side past which a new value is far out.

        If an end of n rows is z sds from the mean, its limit is max(z, 1.5)² (1 + 20/n) / 2 sds
        beyond it. So a long tail, or few rows, leaves more room.
        """
        sd = math.sqrt(self.squares / self.weight)
        ends = np.array([self.mean - self.low, self.high - self.mean])
        tails = np.maximum(ends / (sd or 1.0), 1.5) ** 2 / 2
        rounding = 1e-9 * max(abs(self.low), abs(self.high), 1e-140)
        below, above = np.maximum(sd * tails * (1 + 20 / self.weight), rounding).tolist()
        return TrainingRange(self.low, self.high, self.low - below, self.high + above)
