"""The mode of a function of some log scales, which is cheapest to ask at many points at once."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from linbayes.core.linalg.arrays import Matrix, Vector
from linbayes.engine.progress import report_step

Batched = Callable[[Matrix], Vector]
"""From points, by row, to values."""

MOST_STEPS = 200
_LONGEST_STEP = 2.0
_LEVEL, _LEVEL_STEPS = 1e-6, 4  # a rise that counts for nothing, and how many end a search
_NEGLIGIBLE = 1e-4  # a gain that is still promised when the steps run out
_FRESH = 5  # steps for which a costly curvature is updated, and not found again


@dataclass(frozen=True)
class Mode:
    point: Vector
    curvature: Matrix  # minus the Hessian, one short step before the point
    converged: bool


class Expansion(Protocol):
    @property
    def spacing(self) -> float:
        """The shortest step that it can judge."""

    def __call__(self, point: Vector, curvature: bool) -> tuple[float, Vector, Matrix | None]:
        """The value, the gradient and, if that is cheap or asked for, minus the Hessian."""


@dataclass(frozen=True)
class FromValues:
    """By central differences, at d² + d + 1 points."""

    function: Batched
    spacing: float

    def __call__(self, point: Vector, curvature: bool) -> tuple[float, Vector, Matrix]:
        size, moves, step = len(point), np.eye(len(point)), self.spacing
        first, second = np.triu_indices(size, 1)
        moves = np.vstack([moves, moves[first] + moves[second]])
        values = self.function(point + step * np.vstack([np.zeros(size), moves, -moves]))
        with np.errstate(invalid="ignore"):
            up, down = (values[1:] - values[0]).reshape(2, -1)
            along = -(up + down) / step**2
            found = np.diag(along[:size])
            mixed = (along[size:] - along[first] - along[second]) / 2
            found[first, second] = found[second, first] = mixed
            return float(values[0]), (up - down)[:size] / (2 * step), found


@dataclass(frozen=True)
class FromGradients:
    """The gradient is exact, and the Hessian is by its differences, at d more points."""

    function: Callable[[Matrix], tuple[Vector, Matrix]]
    cheap: bool  # whether those cost little more than one
    spacing: float = 1e-4

    def __call__(self, point: Vector, curvature: bool) -> tuple[float, Vector, Matrix | None]:
        if not (curvature or self.cheap):
            values, gradients = self.function(point[None])
            return float(values[0]), gradients[0], None
        moves = self.spacing * np.eye(len(point) + 1, len(point), -1)
        values, gradients = self.function(point + moves)
        changes = (gradients[0] - gradients[1:]) / self.spacing
        return float(values[0]), gradients[0], (changes + changes.T) / 2


@dataclass(frozen=True)
class FromInformation:
    """The function gives an exact gradient, and a curvature that is close to minus the Hessian."""

    function: Callable[[Vector], tuple[float, Vector, Matrix]]
    spacing: float = 1e-4

    def __call__(self, point: Vector, curvature: bool) -> tuple[float, Vector, Matrix]:
        return self.function(point)


def newton_step(gradient: Vector, curvature: Matrix) -> Vector:
    """Uphill even where the function is convex, and of bounded length along each axis."""
    values, axes = np.linalg.eigh(curvature)
    slopes = gradient @ axes
    return axes @ (slopes / np.maximum(np.abs(values), np.abs(slopes) / _LONGEST_STEP + 1e-4))


def _updated(curvature: Matrix, step: Vector, fall: Vector) -> Matrix:
    """By BFGS, from how far the gradient fell over a step."""
    values, axes = np.linalg.eigh(curvature)
    curvature = (axes * np.maximum(np.abs(values), 1e-4)) @ axes.T
    expected = curvature @ step
    if step @ fall <= 1e-3 * (step @ expected):
        return curvature
    return (
        curvature
        + np.outer(fall, fall) / (step @ fall)
        - np.outer(expected, expected) / (step @ expected)
    )


def maximise(
    expansion: Expansion, start: Vector, gain: float, length: float, steps: int | None = None
) -> Mode:
    """Newton's method, whose last step is within `length` or promises less than `gain`.

    It also ends on a plateau, where the function is greatest in a limit.
    """
    if not len(start):
        return Mode(start, np.zeros((0, 0)), True)
    point, best, step = start, -math.inf, np.zeros(len(start))
    curvature, gradient, age = np.eye(len(start)), step, _FRESH
    level_steps = 0
    for _ in range(steps or MOST_STEPS):
        report_step("Searching for the scales")
        value, new, found = expansion(point + step, age >= _FRESH)
        short = np.abs(step).max() < expansion.spacing
        finite = np.isfinite(new if found is None else found).all()
        if not (finite and (value >= best or short)):
            if short:
                break
            step = step / 3
            continue
        if found is not None:
            curvature = found
        elif step.any():
            curvature = _updated(curvature, step, gradient - new)
        level_steps = (
            level_steps + 1 if value - best < _LEVEL and np.abs(step).max() > 100 * length else 0
        )
        point, best, gradient, age = point + step, value, new, age + 1 if found is None else 0
        step = newton_step(gradient, curvature)
        if gradient @ step < 2 * gain or np.abs(step).max() < length or level_steps >= _LEVEL_STEPS:
            if found is not None:
                return Mode(point + step, curvature, True)
            age = _FRESH
    # Rounding can keep a search creeping along a ridge, where nothing is left to gain.
    is_level = best > -math.inf and gradient @ newton_step(gradient, curvature) < 2 * _NEGLIGIBLE
    return Mode(point, curvature, bool(is_level and steps is None))
