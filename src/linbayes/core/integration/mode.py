"""Newton's method for the mode of a smooth function of a few hyperparameters.

The function is usually a log posterior or a log likelihood, and is cheapest to evaluate at many
points at once. Its curvature means minus its Hessian, which is positive definite at a maximum.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self, TypeVar

import numpy as np

from linbayes.common.arrays import Matrix, Vector
from linbayes.parallel.progress import report_step

Batched = Callable[[Matrix], Vector]
"""A function that takes points as the rows of a matrix, and returns its value at each."""

MOST_STEPS = 200
_LONGEST_STEP = 2.0  # along each axis; in the log of an sd, that is a factor of about 7
_LEAST_CURVATURE = 1e-4  # a flatter direction is treated as having this much
_LEVEL_RISE = 1e-6  # a long step that gains less than this is on a plateau
_LEVEL_STEPS = 4  # so many such steps in a row end the search
_NEGLIGIBLE_GAIN = 1e-4  # a search that runs out of steps has converged if it promises less
_VALUE_ERROR = 0.05  # which an iterative factor's estimates may leave between nearby points
_MOST_UNDEFINED = 15  # so many steps to where the function is undefined show that it rises there
_MOST_UPDATES = 5  # of a costly curvature by BFGS, before it is computed afresh


@dataclass(frozen=True)
class Mode:
    """Where a search for a maximum ended."""

    point: Vector
    curvature: Matrix  # minus the Hessian, one short step before the point
    converged: bool


class Taylor(NamedTuple):
    """A function's expansion at one point. The curvature is None where it was not computed."""

    value: float
    gradient: Vector
    curvature: Matrix | None


class Expansion(Protocol):
    """A way to get a function's Taylor expansion to second order, at any point."""

    @property
    def spacing(self) -> float:
        """The shortest step whose effect on the value can be trusted."""

    def expand(self, point: Vector, needs_curvature: bool) -> tuple[Taylor, Self]:
        """Return the expansion, and what to ask at the next point if this one is accepted.

        A function that runs an inner fit passes on its solution in that way, as a warm start.
        """


AnyExpansion = TypeVar("AnyExpansion", bound=Expansion)


def value_stencil(size: int) -> Matrix:
    """Return the d² + d + 1 moves that `from_values` needs, of which the first is none."""
    units = np.eye(size)
    first, second = np.triu_indices(size, 1)
    moves = np.vstack([units, units[first] + units[second]])
    return np.vstack([np.zeros(size), moves, -moves])


def from_values(values: Vector, size: int, spacing: float) -> Taylor:
    """Return the central differences of the values at `spacing` times the `value_stencil`."""
    first, second = np.triu_indices(size, 1)
    with np.errstate(invalid="ignore"):
        forward, backward = (values[1:] - values[0]).reshape(2, -1)
        gradient = (forward - backward)[:size] / (2 * spacing)
        # The curvature C along the move eᵢ + eⱼ is Cᵢᵢ + 2 Cᵢⱼ + Cⱼⱼ.
        along = -(forward + backward) / spacing**2
        curvature = np.diag(along[:size])
        mixed = (along[size:] - along[first] - along[second]) / 2
        curvature[first, second] = curvature[second, first] = mixed
    return Taylor(float(values[0]), gradient, curvature)


def gradient_stencil(spacings: Vector) -> Matrix:
    """Return the d + 1 moves that `from_gradients` needs: none, and one along each coordinate."""
    return np.eye(len(spacings) + 1, len(spacings), -1) * spacings


def from_gradients(values: Vector, gradients: Matrix, spacings: Vector) -> Taylor:
    """Return the forward differences of the gradients at the `gradient_stencil`, made symmetric."""
    with np.errstate(invalid="ignore"):
        differences = (gradients[0] - gradients[1:]) / spacings[:, None]
        return Taylor(float(values[0]), gradients[0], (differences + differences.T) / 2)


@dataclass(frozen=True)
class FromValues:
    """An expansion by central differences of values, at d² + d + 1 points in d dimensions."""

    function: Batched
    spacing: float

    def expand(self, point: Vector, needs_curvature: bool) -> tuple[Taylor, Self]:
        values = self.function(point + self.spacing * value_stencil(len(point)))
        return from_values(values, len(point), self.spacing), self


@dataclass(frozen=True)
class FromGradients:
    """An expansion with an exact gradient, whose differences at d more points give the Hessian."""

    function: Callable[[Matrix], tuple[Vector, Matrix]]  # the values and gradients at some points
    cheap: bool  # whether d + 1 points cost little more than one
    spacing: float = 1e-4

    def expand(self, point: Vector, needs_curvature: bool) -> tuple[Taylor, Self]:
        if not (needs_curvature or self.cheap):
            values, gradients = self.function(point[None])
            return Taylor(float(values[0]), gradients[0], None), self
        spacings = np.full(len(point), self.spacing)
        return from_gradients(*self.function(point + gradient_stencil(spacings)), spacings), self


@dataclass(frozen=True)
class FromInformation:
    """An expansion with an exact gradient, and an information matrix in place of the curvature."""

    function: Callable[[Vector], tuple[float, Vector, Matrix]]
    spacing: float = 1e-4

    def expand(self, point: Vector, needs_curvature: bool) -> tuple[Taylor, Self]:
        return Taylor(*self.function(point)), self


def newton_step(gradient: Vector, curvature: Matrix) -> Vector:
    """Return Newton's step, modified so that it always goes uphill and is never long.

    Along each eigenvector of the curvature it is slope / |eigenvalue|, up to `_LONGEST_STEP`.
    """
    eigenvalues, axes = np.linalg.eigh(curvature)
    slopes = gradient @ axes
    least_divisors = np.abs(slopes) / _LONGEST_STEP + _LEAST_CURVATURE
    return axes @ (slopes / np.maximum(np.abs(eigenvalues), least_divisors))


def bfgs_update(curvature: Matrix, step: Vector, fall: Vector) -> Matrix:
    """Update the curvature C by the BFGS formula, given that the gradient fell by y over a step s.

    C is first made positive definite. It then gains yyᵀ / sᵀy - CssᵀC / sᵀCs, unless sᵀy is so
    small that the result might not stay so.
    """
    eigenvalues, axes = np.linalg.eigh(curvature)
    curvature = (axes * np.maximum(np.abs(eigenvalues), _LEAST_CURVATURE)) @ axes.T
    expected_fall = curvature @ step
    if step @ fall <= 1e-3 * (step @ expected_fall):
        return curvature
    return (
        curvature
        + np.outer(fall, fall) / (step @ fall)
        - np.outer(expected_fall, expected_fall) / (step @ expected_fall)
    )


@dataclass(frozen=True)
class _Iterate:
    """The latest point that a search has accepted, with the expansion there."""

    point: Vector
    value: float
    gradient: Vector
    curvature: Matrix
    n_updates: int  # the steps since the curvature was computed, and not merely updated

    def moved(
        self, step: Vector, value: float, gradient: Vector, curvature: Matrix | None
    ) -> _Iterate:
        """Accept a step, given the expansion at its end. A missing curvature comes from BFGS."""
        if curvature is not None:
            return _Iterate(self.point + step, value, gradient, curvature, 0)
        updated = self.curvature
        if step.any():
            updated = bfgs_update(self.curvature, step, self.gradient - gradient)
        return _Iterate(self.point + step, value, gradient, updated, self.n_updates + 1)

    def newton_step(self) -> Vector:
        return newton_step(self.gradient, self.curvature)

    def is_bettered_by(self, value: float, gradient: Vector) -> bool:
        """Say whether a step has raised the value, or barely lowered it and left far less to gain.

        Where the two are estimates, the gradient's root lies a little off the greatest value.
        """
        if not self.value - _VALUE_ERROR <= value < self.value:
            return value >= self.value
        left = replace(self, gradient=gradient)
        return left.promised_gain(left.newton_step()) < self.promised_gain(self.newton_step()) / 4

    def promised_gain(self, step: Vector) -> float:
        """Return the rise that the quadratic expansion predicts for Newton's step."""
        return float(self.gradient @ step) / 2


def maximise(
    expansion: Expansion, start: Vector, gain: float, length: float, steps: int | None = None
) -> Mode:
    """Return the mode that `climb` reaches."""
    return climb(expansion, start, gain, length, steps)[1]


def climb(
    expansion: AnyExpansion, start: Vector, gain: float, length: float, steps: int | None = None
) -> tuple[AnyExpansion, Mode]:
    """Climb from `start` to a local maximum by Newton's method, with backtracking.

    The first result is the expansion that the last accepted point passed on.

    The search ends when the next step promises a rise of less than `gain`, or moves no coordinate
    by as much as `length`. It also ends on a plateau, where the function is greatest in a limit,
    such as an sd of 0. `steps` limits the number of expansions, and a search that it cuts short is
    never called converged.
    """
    size = len(start)
    if not size:
        return expansion, Mode(start, np.zeros((0, 0)), True)
    here = _Iterate(start, -math.inf, np.zeros(size), np.eye(size), _MOST_UPDATES)
    step: Vector = np.zeros(size)
    n_level_steps = n_undefined = 0
    for _ in range(steps or MOST_STEPS):
        report_step("Searching for the scales")
        needs_curvature = here.n_updates >= _MOST_UPDATES
        (value, gradient, curvature), passed_on = expansion.expand(
            here.point + step, needs_curvature
        )
        step_length = np.abs(step).max()
        is_finite = np.isfinite(gradient if curvature is None else curvature).all()
        n_undefined += not is_finite
        if n_undefined > _MOST_UNDEFINED:
            break
        if step_length < expansion.spacing:  # too short for its value to judge it, or to shorten
            if not is_finite:
                break
        elif not (is_finite and here.is_bettered_by(value, gradient)):
            step = step / 3
            continue

        is_level = value - here.value < _LEVEL_RISE and step_length > 100 * length
        n_level_steps = n_level_steps + 1 if is_level else 0
        here = here.moved(step, value, gradient, curvature)
        expansion = passed_on
        step = here.newton_step()
        is_last = here.promised_gain(step) < gain or np.abs(step).max() < length
        if is_last or n_level_steps >= _LEVEL_STEPS:
            if curvature is not None:
                return expansion, Mode(here.point + step, curvature, True)
            # Callers use the curvature, so a search may end only on one that was computed.
            here = replace(here, n_updates=_MOST_UPDATES)
    converged = steps is None and _has_nothing_to_gain(here)
    return expansion, Mode(here.point, here.curvature, converged)


def _has_nothing_to_gain(here: _Iterate) -> bool:
    """Say whether a search is as good as done. Rounding can keep one creeping along a ridge."""
    return here.value > -math.inf and here.promised_gain(here.newton_step()) < _NEGLIGIBLE_GAIN
