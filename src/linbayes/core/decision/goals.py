"""This module values an option: by a goal for its mean response, less its cost."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, Vector, or_one, row_squares

# The shifts of an option's centre, in sds, at which a value that is not linear is tabulated.
_SHIFTS = np.linspace(-6, 6, 97)
CURVE_POINTS = np.linspace(-8, 8, 161)
# A quadrature rule for a standard normal. Its nodes are evenly spaced, and not Gauss-Hermite's,
# because the distance from a target has a corner.
_NODES = np.linspace(-4.6, 4.6, 40)
_WEIGHTS = np.exp(-(_NODES**2) / 2) / np.exp(-(_NODES**2) / 2).sum()


@dataclass(frozen=True)
class Goal:
    """What is wanted of a mean response: that it be high, low, or near a target."""

    sign: float = 1.0  # 1 to maximise and -1 to minimise, where there is no target
    target: float | None = None

    def value(self, means: Array) -> Array:
        """Return the utility of each mean: sign × mean, or minus its distance from the target."""
        return self.sign * means if self.target is None else -np.abs(means - self.target)


@dataclass(frozen=True)
class Prospects:
    """The options of a choice, whose means are jointly Gaussian on the link's scale.

    On that scale the means are `centre + loadings @ ξ`, for a standard normal vector ξ. An option's
    value is the goal's utility of its mean, less its cost.
    """

    centre: Vector  # (options,)
    loadings: Matrix  # (options, ξ)
    cost: Vector  # (options,)
    goal: Goal
    inverse: Callable[[Array], Array] | None  # the inverse link, or None for the identity
    # In place of that, each option's own function of its index, as its values at `CURVE_POINTS`.
    curves: Matrix | None = None

    def __len__(self) -> int:
        return len(self.centre)

    def take(self, chosen: Indices) -> Prospects:
        curves = None if self.curves is None else self.curves[chosen]
        centre, loadings, cost = self.centre[chosen], self.loadings[chosen], self.cost[chosen]
        return replace(self, centre=centre, loadings=loadings, cost=cost, curves=curves)

    @cached_property
    def variances(self) -> Vector:
        """Return the variance of each option's mean, on the link's scale."""
        return row_squares(self.loadings)

    def values(self, shifts: Matrix) -> Matrix:
        """Return each option's value if its mean on the link's scale were exactly centre + shift.

        The shifts and the result are (options, shifts).
        """
        moved = self.centre[:, None] + shifts
        means = moved if self.inverse is None else self.inverse(moved)
        if self.curves is not None:
            means = _interpolated(self.curves, moved, CURVE_POINTS)
        return self.goal.value(means) - self.cost[:, None]

    def outlook(self, learned: Vector) -> Callable[[Matrix], Matrix]:
        """Return the function from shifts of the centres to the options' expected values.

        New rows shift an option's centre, and take `learned` from its variance. The function
        averages `values` over the variance that remains. It maps (options, shifts) to the same
        shape, by linear interpolation in a table.
        """
        if self.inverse is None and self.curves is None and self.goal.target is None:
            return self.values  # a linear value is its own average
        remaining_sds = np.sqrt(np.maximum(self.variances - learned, 0.0))[:, None]
        # Where nothing is learned the table spans the present sd, so that it still gives slopes.
        shift_sds = or_one(np.sqrt(np.where(learned > 0, learned, self.variances)))[:, None]
        table = np.zeros((len(self), len(_SHIFTS)))
        for node, weight in zip(_NODES, _WEIGHTS, strict=True):
            table += weight * self.values(shift_sds * _SHIFTS + remaining_sds * node)
        return lambda shifts: _interpolated(table, shifts / shift_sds, _SHIFTS)


def _interpolated(table: Matrix, x: Matrix, points: Vector) -> Matrix:
    """Interpolate each row of a table, which is at evenly spaced points, at that row of x."""
    steps = (x - points[0]) / (points[1] - points[0])
    below = np.clip(steps, 0, len(points) - 2).astype(np.intp)
    steps -= below
    below += np.arange(len(table))[:, None] * len(points)  # in the flattened table
    return table.take(below) + np.diff(table, append=0.0).take(below) * steps
