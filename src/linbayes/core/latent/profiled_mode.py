"""The coefficients at which Laplace's approximation to the likelihood is greatest.

The group and smooth effects are integrated out, so they are at their mode given the plain
coefficients. The integral's determinant depends on the plain coefficients too, so their best values
lie a little off the joint mode, as in lme4.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from linbayes.common.arrays import Indices, Mask, Vector
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.protocol import Factor, Step
from linbayes.core.families.family import Family
from linbayes.core.latent.laplace_gradient import RowDerivatives
from linbayes.core.latent.newton import NEAR, NewtonStep, NewtonTrial, Target
from linbayes.core.latent.rows import LatentRows


@dataclass(frozen=True)
class ProfiledStep(NewtonStep):
    """A step in which the plain coefficients follow the determinant's gradient too."""

    of_determinant: Coefficients  # the gradient in β of minus half its log
    is_fresh: bool  # whether that was found at this trial, and not at an earlier one

    @property
    def may_end(self) -> bool:
        return self.is_fresh

    @cached_property
    def _move(self) -> Coefficients:
        return self.factor.prior.coefficients(self.newton.move)

    @cached_property
    def tilt(self) -> Vector:
        """The part of the slope along the step that comes from the determinant."""
        prior, point, move = self.factor.prior, self.trial.point, self.newton.move
        of_penalty = (prior.penalty(point + move) - prior.penalty(point - move)) / 2
        return self.newton.squared_length - self.trial.gradient.dot(self._move) + of_penalty

    @property
    def rise(self) -> Vector:
        return np.clip(self.gain - self.tilt + self.of_determinant.dot(self._move), -1.0, 1.0)


@dataclass(frozen=True)
class ProfiledMode(Target):
    """The target of maximum likelihood. The `profiled` flat coordinates of u are its parameters.

    The determinant's gradient costs a pass over the rows, and can't be trusted far from the mode.
    So it is held at its last value until the steps are short.
    """

    rows: LatentRows
    profiled: Indices
    first_gradient: Coefficients  # of the determinant, at a fit nearby, or else 0
    added_gradient: Coefficients | None = None  # of a linear term that is added to the likelihood
    log_prior: Vector | None = None  # with this, a node settles the sooner the less weight it has
    tolerance: float = 0.0  # for the node of most weight
    close_enough: ClassVar[float] = 1e-6

    def accepts(self, trial: NewtonTrial, last: NewtonStep) -> Mask:
        """Accept a step that has cost the log posterior no more than the determinant gains."""
        assert isinstance(last, ProfiledStep)
        allowance = np.maximum(last.tilt, 0.0) + self.slack + 1e-9 * np.abs(last.trial.value)
        return trial.value <= last.trial.value + allowance

    def step(
        self, family: Family, trial: NewtonTrial, factor: Factor, last: NewtonStep | None
    ) -> NewtonStep:
        """Return the step by the previous gradient if that is long, or else by a fresh one."""
        previous = last.of_determinant if isinstance(last, ProfiledStep) else self.first_gradient
        if not (last is not None and last.may_end):
            step = ProfiledStep(
                trial, factor, self._newton(trial, factor, previous), previous, False
            )
            if not (trial.is_observed and self.is_near(step, NEAR)):
                return step
        given = factor.gaussians(trial.point, self.profiled)
        fresh = RowDerivatives.of(self.rows, family, given, in_dispersion=False).of_determinant
        return ProfiledStep(trial, factor, self._newton(trial, factor, fresh), fresh, True)

    def _newton(self, trial: NewtonTrial, factor: Factor, of_determinant: Coefficients) -> Step:
        if self.added_gradient is not None:
            of_determinant = of_determinant + self.added_gradient
        return factor.solve_profiled(trial.gradient, trial.point, of_determinant, self.profiled)

    def lengths(self, step: NewtonStep, last: NewtonStep | None, last_lengths: Vector) -> Vector:
        """Halve steps that swing, as they can since the Hessian lacks the determinant's."""
        if last is None or not last.may_end:
            return np.ones(len(last_lengths))
        return np.where(step.gain > last.gain, 0.5 * last_lengths, last_lengths)

    def is_near(self, step: NewtonStep, gain: float) -> bool:
        return bool((self._weighted(step) < gain).all())

    def has_settled(self, step: NewtonStep, converged: Mask) -> bool:
        return step.may_end and bool((converged | (self._weighted(step) < self.tolerance)).all())

    def _weighted(self, step: NewtonStep) -> Vector:
        """Return each node's gain, times the root of its density over the greatest."""
        if self.log_prior is None:
            return step.gain
        logs = self.log_prior + step.gain - step.trial.value - step.factor.log_determinant / 2
        return np.asarray(step.gain * np.exp((logs - logs.max()) / 2))
