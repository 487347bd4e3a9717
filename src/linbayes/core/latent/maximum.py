"""The search for the hyperparameters of a classical fit, by ML or by REML.

It has two stages. Steps by the average information come close to the maximum at one fit each. The
curvature that the errors need is then found by differences of exact gradients.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Generic, Protocol, Self, TypeVar

import numpy as np

from linbayes.common.arrays import Mask, Matrix, Vector
from linbayes.core.integration.mode import (
    Mode,
    Taylor,
    bfgs_update,
    climb,
    from_gradients,
    gradient_stencil,
)
from linbayes.core.latent.criterion import Constraint
from linbayes.core.latent.drafts import is_draft, remember, resumed
from linbayes.core.latent.warm_starts import ByValues, HasGradients, HasValues

ZERO = 2e-3  # an estimate of θ below which it is reported as 0
TRUSTED_STEP = 4e-3  # a change in value over a shorter step may be an inner fit's error
_GRADIENT_SPACING = 1e-4
_NEARLY_ZERO = 1e-5  # an sd's gradient is found this far from 0, where its formula is 0 / 0
_LEAST_GAIN = 1e-11  # in log likelihood, that is worth another step
_DRAFT_GAIN = 5e-3  # which is a last step of a tenth of a standard error
_LEAST_START = 0.3
# The last step bounds the error of the curvature, and its square that of the estimates.
_LAST_STEP, _EARLY_LAST_STEP = 2e-4, 5e-3
_SHARP = 400.0  # an information past which its average is as good as the observed
_MOST_GUIDED_STEPS = 20
_MOST_SECANTS, _LONGEST_SECANT = 4, 0.3  # steps that are recent and short enough to learn from
_HIGHER = 1e-6  # in log likelihood, by which a second maximum must pass the first
TEST_GAIN, _TEST_STEP, _MOST_TEST_STEPS = 0.01, 0.02, 12  # at which a search for a test ends


class MarginalLikelihood(HasValues, HasGradients, Protocol):
    """A log likelihood of the hyperparameters, with the coefficients integrated or profiled out."""

    @property
    def start(self) -> Vector: ...

    @property
    def is_signed_sd(self) -> Mask:
        """Which coordinates are asinh of an sd, which may be 0 and whose sign is immaterial."""

    @property
    def uses_gradient(self) -> bool:
        """Whether to search by `gradients` and `information`, and not by differences of values."""

    @property
    def cheap(self) -> bool:
        """Whether d + 1 gradients cost so little more than one that every step should have them."""

    @property
    def stops_early(self) -> bool:
        """Whether the rows are so many that a rougher maximum and curvature will do."""

    def information(self, point: Vector) -> tuple[float, Vector, Matrix, Self]:
        """Return the value, the gradient, the average information, and a copy that starts here."""

    def constrained(self, constraint: Constraint) -> Self:
        """Return the likelihood under a null hypothesis."""

    def rough_start(self, point: Vector) -> Vector | None:
        """Return a point near another maximum, at which some smooth is rougher, if there is one."""


AnyLikelihood = TypeVar("AnyLikelihood", bound=MarginalLikelihood)


@dataclass(frozen=True)
class Maximum(Generic[AnyLikelihood]):
    """Where a likelihood is greatest. Its inner fits start from near there."""

    likelihood: AnyLikelihood
    mode: Mode

    @property
    def points(self) -> Matrix:
        """The estimate, as a batch of one point."""
        return self.mode.point[None]

    def height(self) -> float:
        return float(self.likelihood.warmed(self.points)[0][0])


def highest_maximum(likelihood: AnyLikelihood) -> Maximum[AnyLikelihood]:
    """Return the maximum, or the higher of two where a smooth has a rougher one."""
    start = resumed(type(likelihood), likelihood.start)
    maximum = _higher_of_two(likelihood, clear_of_zero(likelihood, start) if is_draft() else start)
    remember(type(likelihood), maximum.mode)
    return maximum


def clear_of_zero(
    likelihood: MarginalLikelihood, point: Vector, least: float = _LEAST_START
) -> Vector:
    """Return a point near this one to search from. An sd of 0 is always a stationary point."""
    is_small = likelihood.is_signed_sd & (np.abs(point) < least)
    return np.where(is_small, least, point)


def _higher_of_two(likelihood: AnyLikelihood, start: Vector) -> Maximum[AnyLikelihood]:
    first = find_maximum(likelihood, start)
    rough_start = first.likelihood.rough_start(first.mode.point)
    if rough_start is None:
        return first
    second = find_maximum(first.likelihood, rough_start)
    is_higher = second.mode.converged and second.height() > first.height() + _HIGHER
    return second if is_higher else first


def find_maximum(
    likelihood: AnyLikelihood, start: Vector, *, exact_curvature: bool = True
) -> Maximum[AnyLikelihood]:
    """Climb from `start` to a local maximum. Its curvature may be rough, if that is allowed."""
    last_step = _EARLY_LAST_STEP if likelihood.stops_early else _LAST_STEP
    gain = _DRAFT_GAIN if is_draft() else _LEAST_GAIN
    if not likelihood.uses_gradient:
        by_values, mode = climb(ByValues(likelihood, TRUSTED_STEP), start, gain, last_step)
        return Maximum(by_values.problem, _with_exact_zeros(mode))
    if not likelihood.cheap:
        guide, mode = climb(_Guide(likelihood), start, gain, last_step, _MOST_GUIDED_STEPS)
        likelihood, start = guide.problem, mode.point
        if likelihood.stops_early and mode.converged and _is_sharp(guide.information):
            return Maximum(likelihood, replace(mode, curvature=guide.information))
        if mode.converged and (is_draft() or not exact_curvature):
            return Maximum(likelihood, _with_exact_zeros(mode))
    exact, mode = climb(_Differenced(likelihood), start, gain, last_step)
    return Maximum(exact.problem, _with_exact_zeros(mode))


def _with_exact_zeros(mode: Mode) -> Mode:
    """Remove the rounding that is left of an sd of 0, whose sign would pass to the intervals."""
    return replace(mode, point=np.where(np.abs(mode.point) < _NEARLY_ZERO, 0.0, mode.point))


def greatest_value(likelihood: MarginalLikelihood, start: Vector) -> float:
    """Return the height of the maximum near `start`, closely enough for a likelihood ratio test."""
    search: (
        ByValues[MarginalLikelihood] | _Differenced[MarginalLikelihood] | _Guide[MarginalLikelihood]
    )
    if not likelihood.uses_gradient:
        search = ByValues(likelihood, _TEST_STEP)
    elif likelihood.cheap:
        search = _Differenced(likelihood)
    else:
        search = _Guide(likelihood)
    search, mode = climb(search, start, TEST_GAIN, _TEST_STEP, _MOST_TEST_STEPS)
    return Maximum(search.problem, mode).height()


def _is_sharp(information: Matrix) -> bool:
    return len(information) > 0 and bool((np.linalg.eigvalsh(information) > _SHARP).all())


def off_exact_zero(likelihood: MarginalLikelihood, point: Vector) -> Vector:
    """Return the nearest point at which the gradient can be found."""
    return clear_of_zero(likelihood, point, _NEARLY_ZERO)


@dataclass(frozen=True)
class _Guide(Generic[AnyLikelihood]):
    """An expansion whose curvature is the average information, mended by the latest secants.

    The information alone converges linearly. BFGS updates give it the observed curvature along the
    last few steps.
    """

    problem: AnyLikelihood
    information: Matrix = field(default_factory=lambda: np.zeros((0, 0)))  # at the last point
    path: tuple[tuple[Vector, Vector], ...] = ()  # the latest points, with their gradients
    spacing: float = TRUSTED_STEP

    def expand(self, point: Vector, needs_curvature: bool) -> tuple[Taylor, Self]:
        """Return the Taylor expansion at a point, and a guide that remembers this step.

        Its curvature is the average information, with a BFGS update for each recent short step.
        """
        moved = off_exact_zero(self.problem, point)
        value, gradient, information, likelihood = self.problem.information(moved)
        if not np.isfinite(information).all():
            return Taylor(value, gradient, information), self
        # A small sd has no information, but the likelihood falls with its square.
        falling = -gradient / np.where(likelihood.is_signed_sd, np.tanh(moved), np.inf)
        curvature = information = information + np.diag(np.maximum(falling, 0.0))
        is_near = bool(self.path) and np.abs(moved - self.path[-1][0]).max() < _LONGEST_SECANT
        path = (*(self.path[-_MOST_SECANTS:] if is_near else ()), (moved, gradient))
        for (start, before), (end, after) in pairwise(path):
            curvature = bfgs_update(curvature, end - start, before - after)
        taylor = Taylor(value, gradient + curvature @ (moved - point), curvature)
        return taylor, replace(self, problem=likelihood, information=information, path=path)


@dataclass(frozen=True)
class _Differenced(Generic[AnyLikelihood]):
    """An expansion whose curvature is by differences of gradients, which step away from 0."""

    problem: AnyLikelihood
    spacing: float = TRUSTED_STEP

    def expand(self, point: Vector, needs_curvature: bool) -> tuple[Taylor, Self]:
        """Return the Taylor expansion at a point, with a curvature if it is needed or cheap."""
        moved = off_exact_zero(self.problem, point)
        if not (needs_curvature or self.problem.cheap):
            values, gradients, likelihood = self.problem.gradients(moved[None])
            taylor = Taylor(float(values[0]), gradients[0], None)
            return taylor, replace(self, problem=likelihood)
        is_negative = self.problem.is_signed_sd & (moved < 0)
        spacings = np.where(is_negative, -_GRADIENT_SPACING, _GRADIENT_SPACING)
        points = moved + gradient_stencil(spacings)
        values, gradients, likelihood = self.problem.gradients(points)
        value, gradient, curvature = from_gradients(values, gradients, spacings)
        assert curvature is not None
        taylor = Taylor(value, gradient + curvature @ (moved - point), curvature)
        return taylor, replace(self, problem=likelihood)
