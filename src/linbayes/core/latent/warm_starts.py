"""Expansions of a density that runs an inner fit at each point, starting from the last fit."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Generic, Protocol, Self, TypeVar

import numpy as np

from linbayes.common.arrays import Matrix, Vector
from linbayes.core.integration.mode import (
    Taylor,
    from_gradients,
    from_values,
    gradient_stencil,
    value_stencil,
)


class HasValues(Protocol):
    """A log density whose inner fits can start from an earlier one."""

    def warmed(self, points: Matrix) -> tuple[Vector, Self]:
        """Return the log density, and a copy that starts from its fit at the first point."""


class HasGradients(Protocol):
    """Such a log density with an exact gradient."""

    def gradients(self, points: Matrix) -> tuple[Vector, Matrix, Self]:
        """Return the log density, its exact gradient, and a copy that starts from the first fit."""


Valued = TypeVar("Valued", bound=HasValues)
Differentiable = TypeVar("Differentiable", bound=HasGradients)


@dataclass(frozen=True)
class ByValues(Generic[Valued]):
    """An expansion by central differences of values, for a density that has no exact gradient."""

    problem: Valued
    spacing: float

    def expand(self, point: Vector, needs_curvature: bool) -> tuple[Taylor, Self]:
        values, problem = self.problem.warmed(point + self.spacing * value_stencil(len(point)))
        return from_values(values, len(point), self.spacing), replace(self, problem=problem)


@dataclass(frozen=True)
class ByGradients(Generic[Differentiable]):
    """An expansion with an exact gradient, whose forward differences give the curvature."""

    problem: Differentiable
    spacing: float
    cheap: bool = True  # whether d + 1 points cost little more than one

    def expand(self, point: Vector, needs_curvature: bool) -> tuple[Taylor, Self]:
        if not (needs_curvature or self.cheap):
            values, gradients, problem = self.problem.gradients(point[None])
            return Taylor(float(values[0]), gradients[0], None), replace(self, problem=problem)
        spacings = np.full(len(point), self.spacing)
        values, gradients, problem = self.problem.gradients(point + gradient_stencil(spacings))
        return from_gradients(values, gradients, spacings), replace(self, problem=problem)
