"""What an option is worth: a goal for its mean response, less its cost."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from linbayes.core.linalg.arrays import Array, Indices, Matrix, Vector, or_one, row_squares

_SHIFTS = np.linspace(-6, 6, 97)  # in sds, at which a curved value is tabulated
_NODES = np.linspace(-4.6, 4.6, 40)  # evenly spaced, as the distance from a target has a corner
_WEIGHTS = np.exp(-(_NODES**2) / 2) / np.exp(-(_NODES**2) / 2).sum()


@dataclass(frozen=True)
class Goal:
    sign: float = 1.0
    target: float | None = None

    def value(self, means: Array) -> Array:
        """Signed so that more is better."""
        return self.sign * means if self.target is None else -np.abs(means - self.target)


@dataclass(frozen=True)
class Prospects:
    """Options whose means are Gaussian on the link's scale: centre + loadings @ ξ."""

    centre: Vector
    loadings: Matrix
    cost: Vector
    goal: Goal
    inverse: Callable[[Array], Array] | None  # of the link, unless that is the identity

    def __len__(self) -> int:
        return len(self.centre)

    def take(self, chosen: Indices) -> Prospects:
        return replace(
            self, centre=self.centre[chosen], loadings=self.loadings[chosen], cost=self.cost[chosen]
        )

    @cached_property
    def variances(self) -> Vector:
        return row_squares(self.loadings)

    def values(self, shifts: Matrix) -> Matrix:
        """By option, were its centre known to be off by each of its shifts."""
        moved = self.centre[:, None] + shifts
        means = moved if self.inverse is None else self.inverse(moved)
        return self.goal.value(means) - self.cost[:, None]

    def outlook(self, learned: Vector) -> Callable[[Matrix], Matrix]:
        """From shifts of the centres to the expected values, once these variances are resolved."""
        if self.inverse is None and self.goal.target is None:
            return self.values
        left = np.sqrt(np.maximum(self.variances - learned, 0.0))[:, None]
        # With nothing resolved, the table still serves for slopes.
        sds = or_one(np.sqrt(np.where(learned > 0, learned, self.variances)))[:, None]
        table = np.zeros((len(self), len(_SHIFTS)))
        for node, weight in zip(_NODES, _WEIGHTS, strict=True):
            table += weight * self.values(sds * _SHIFTS + left * node)
        starts, rises = np.arange(len(self))[:, None] * len(_SHIFTS), np.diff(table, append=0.0)

        def read(shifts: Matrix) -> Matrix:
            places = (shifts / sds - _SHIFTS[0]) / (_SHIFTS[1] - _SHIFTS[0])
            below = np.clip(places, 0, len(_SHIFTS) - 2).astype(np.intp)
            places -= below
            below += starts
            return table.take(below) + rises.take(below) * places

        return read
