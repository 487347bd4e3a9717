"""The likelihood of the hyperparameters, with the plain coefficients at their best.

Group and smooth effects are integrated out by Laplace's approximation, as in lme4 and glmmTMB.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from linbayes.common.arrays import Indices, Mask, Matrix, Vector
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.latent import ep
from linbayes.core.latent.criterion import Constraint, Ml
from linbayes.core.latent.drafts import is_draft
from linbayes.core.latent.family_evidence import FamilyEvidence
from linbayes.core.latent.laplace_gradient import (
    RowDerivatives,
    dispersion_score,
    evidence_gradient,
)
from linbayes.core.latent.newton import Target, seek
from linbayes.core.latent.problem import average_information
from linbayes.core.latent.profiled_mode import ProfiledMode, ProfiledStep
from linbayes.core.latent.rough_modes import off_zero, rougher_by, scaled_by
from linbayes.core.latent.sites import Solution

_GAIN = 1e-15  # at which the coefficients are right to 7 digits of their standard errors
_GUIDING_GAIN = 1e-8  # and to 4 digits, which is enough for the next step of a search
_SAME_ROW = 0.15  # a move in the hyperparameters that leaves the information much as it was
_TYPICAL_SD = 0.5  # of a term's effects on η, to start from
_CHEAP_CELLS = 2**13  # rows x columns x points, up to which a pass's time is mostly Python's
_SPACING = 1e-2  # of the difference that gives the dispersion's row of the information
_TILT = 0.01  # in standard errors: how far the plain coefficients are moved for a difference
_TILT_GAIN = 1e-12  # which finds such a move to 4 digits


@dataclass(frozen=True)
class ProfiledSolution(Solution):
    """A solution whose plain coefficients allow for the determinant, with that one's gradient."""

    of_determinant: Coefficients | None = None


@dataclass(frozen=True, kw_only=True)
class Profile(FamilyEvidence):
    """The profile likelihood, which is a `maximum.MarginalLikelihood`."""

    criterion: Ml
    gain: float = _GAIN  # in the log likelihood of 100 rows, at which the coefficients have settled
    ample_gain: float = 0.0  # at which they have settled in any case, where only values are wanted
    warm_gradient: Coefficients | None = None  # of the determinant, where `warm` was found
    dispersion_row: tuple[Vector, Vector] | None = None  # a point, and `information`'s row there
    stops_early: bool = False

    @property
    def start(self) -> Vector:
        typical = np.arcsinh(_TYPICAL_SD / self.prior.resolutions(self.n))
        theta = np.where(self.prior.is_sd, typical, 0.0)
        return self._at_first_dispersion(np.append(0.0, theta) if self.learns_dispersion else theta)

    @property
    def is_signed_sd(self) -> Mask:
        return np.append(np.zeros(int(self.learns_dispersion), dtype=bool), self.prior.is_sd)

    @property
    def cheap(self) -> bool:
        cells = self.n * self.rows.designs.width * (len(self.is_sd) + 1)
        return not len(self.prior.is_sd) or cells <= _CHEAP_CELLS

    @property
    def uses_gradient(self) -> bool:
        """Whether the gradient holds, and saves work.

        Under Cox and Reid's adjustment d + 1 gradients take 3 (d + 1) fits. For d up to 2, that is
        more than the d² + d + 1 of differences of values.
        """
        is_wasteful = self.criterion.adjusted > 0 and self.cheap and len(self.is_sd) <= 2
        return super().uses_gradient and not is_wasteful

    def constrained(self, constraint: Constraint) -> Self:
        return replace(self, criterion=replace(self.criterion, constraint=constraint))

    @property
    def _integrates(self) -> bool:
        return len(self.prior.is_sd) > 0 or self.criterion.integrated > 0

    @cached_property
    def _profiled(self) -> Indices:
        return self.criterion.profiled(self.prior)

    def solve(
        self,
        points: Matrix,
        rest: Vector,
        tolerance: float = _GAIN,
        ep_tolerance: float = ep.TOLERANCE,
    ) -> Solution:
        """Fit the coefficients at one batch of points, to the tolerance that the fields set."""
        guess = self.first_guess(points)
        roots, point, dispersions = guess.factor.roots, guess.point, self.dispersions(points)
        if not self._integrates:
            return seek(
                Target(),
                self.rows,
                self.family,
                dispersions,
                roots,
                point,
                self.gain,
                starts_near=self.warm is not None,
            )[0]
        nothing = np.zeros(len(points))
        fixed_gradient = guess.factor.prior.coefficients(point).scaled(nothing)
        if self.warm_gradient is not None:
            no_gradient, fixed_gradient = fixed_gradient, fixed_gradient + self.warm_gradient
            origin = point.scaled(nothing)
            point += guess.factor.solve_profiled(
                no_gradient, origin, fixed_gradient, self._profiled
            ).move
        del guess  # its factor may be large
        gain = max(self.gain * (1 + self.n / 100), self.ample_gain)
        target = ProfiledMode(
            self.rows, self._profiled, fixed_gradient, log_prior=rest, tolerance=gain
        )
        return self._sought(target, points, point, gain)

    def log_density(self, points: Matrix) -> Vector:
        """Return the log likelihood, with no fit at the points that the criterion rules out."""
        values = np.full(len(points), -np.inf)
        if (is_allowed := self.log_prior(points) > -np.inf).any():
            values[is_allowed] = self.warmed(points[is_allowed])[0]
        return values

    def _sought(
        self, target: ProfiledMode, points: Matrix, start: Coefficients, gain: float
    ) -> ProfiledSolution:
        """Run Newton's method, and keep the determinant's gradient with its solution."""
        dispersions, roots = self.dispersions(points), self.roots(points)
        # At a far point a step may overflow, and the search then refuses it.
        with np.errstate(over="ignore", invalid="ignore"):
            solution, step = seek(
                target,
                self.rows,
                self.family,
                dispersions,
                roots,
                start,
                gain,
                starts_near=self.warm is not None,
            )
        assert isinstance(step, ProfiledStep)
        return ProfiledSolution(
            solution.sites,
            solution.factor,
            solution.point,
            solution.log_mass,
            solution.converged,
            of_determinant=step.of_determinant,
        )

    def skew_shift(self, solution: Solution) -> Coefficients:
        """Return the effects' mean less their mode, to first order, given the plain coefficients.

        It is Newton's step along the determinant's gradient, as in `correction`.
        """
        assert isinstance(solution, ProfiledSolution) and solution.of_determinant is not None
        gradient, ones = solution.of_determinant, np.ones(len(solution.log_mass))
        origin, factor = solution.point.scaled(0 * ones), solution.factor
        step = factor.solve_profiled(gradient, origin, gradient.scaled(-ones), self._profiled)
        return factor.prior.coefficients(step.move)

    def starting_from(self, solution: Solution) -> Self:
        warm = super().starting_from(solution)
        if not isinstance(solution, ProfiledSolution) or solution.of_determinant is None:
            return warm
        return replace(warm, warm_gradient=solution.of_determinant.take(slice(1)))

    def likelihood_gradient(self, points: Matrix, solution: Solution) -> Matrix:
        """Return the gradient, which needs no term for the profiled coefficients at their best.

        Cox and Reid's adjustment is not level in them, so it does.
        """
        if not self._integrates:
            family = self.family.at(self.dispersions(points)[:, None])
            coefficients = solution.factor.prior.coefficients(solution.point)
            (score,) = self.rows.total(len(points), partial(dispersion_score, family, coefficients))
            return 2 * score[:, None]  # the coordinate is half the log dispersion
        outside = self.criterion.outside_determinant(self.prior)
        if len(outside) == len(self._profiled):
            return self._partial_gradient(points, solution, self._profiled)[0]
        gradient, of_adjusted = self._partial_gradient(points, solution, outside)
        if is_draft():  # the rest is slight, and costs two more fits
            return gradient
        assert isinstance(solution, ProfiledSolution)
        return gradient + self._through_profiled(points, solution, of_adjusted)

    def _partial_gradient(
        self, points: Matrix, solution: Solution, outside: Indices
    ) -> tuple[Matrix, Coefficients]:
        """Return the gradient with the profiled coefficients held, and the determinant's in β."""
        known = solution.of_determinant if isinstance(solution, ProfiledSolution) else None
        if known is not None and not self.learns_dispersion and len(outside) == len(self._profiled):
            derivatives = RowDerivatives(known)
        else:
            family = self.family.at(self.dispersions(points)[:, None])
            given = solution.factor.gaussians(solution.point, outside)
            derivatives = RowDerivatives.of(
                self.rows, family, given, in_dispersion=self.learns_dispersion
            )
        gradient = evidence_gradient(
            self,
            points,
            solution,
            derivatives,
            fixed=self._profiled,
            outside_determinant=outside,
        )
        return gradient, derivatives.of_determinant

    def _through_profiled(
        self, points: Matrix, solution: ProfiledSolution, of_adjusted: Coefficients
    ) -> Matrix:
        """Return aᵀ db/dθ, for the adjustment's gradient a in the profiled coefficients b.

        Those maximise the unadjusted likelihood V. The maximum of V + ε aᵀb has the derivative aᵀb
        in ε. So the term is the derivative in ε of that maximum's gradient in θ, which takes one
        central difference however many hyperparameters there are.
        """
        assert solution.of_determinant is not None
        nothing = np.zeros(len(points))
        a = of_adjusted - solution.of_determinant
        origin = solution.point.scaled(nothing)
        step = solution.factor.solve_profiled(a.scaled(nothing), origin, a, self._profiled)
        epsilon = _TILT / np.sqrt(np.maximum(step.squared_length, _TILT**2))
        twice = np.tile(np.arange(len(points)), 2)
        signed = np.append(epsilon, -epsilon)
        start = solution.point.take(twice) + step.move.take(twice).scaled(signed)
        target = ProfiledMode(
            self.rows,
            self._profiled,
            solution.of_determinant.take(twice),
            added_gradient=a.take(twice).scaled(signed),
        )
        tilted = self._sought(target, points[twice], start, max(_TILT_GAIN, self.ample_gain))
        up, down = np.split(self._partial_gradient(points[twice], tilted, self._profiled)[0], 2)
        return (up - down) / (2 * epsilon[:, None])

    def _is_lost(self, solution: Solution) -> bool:
        """Say whether a search has stepped from a fit to where none can be found, and must go back.

        That happens where a rough formula for the noise can take some rows' noise to 0.
        """
        return self.warm is not None and not self.family.log_concave and not solution.converged[0]

    def gradient_at(self, points: Matrix, solution: Solution) -> Matrix:
        if self._is_lost(solution):
            return np.full(points.shape, np.nan)
        return super().gradient_at(points, solution)

    def information(self, point: Vector) -> tuple[float, Vector, Matrix, Self]:
        """Return the expansion with the average information of the working Gaussian model.

        That model knows nothing of the dispersion, whose row is a difference of two gradients.
        """
        points = point[None]
        rough = replace(self, ample_gain=max(self.ample_gain, _GUIDING_GAIN))
        ((values, solution),) = rough.solved(points)
        if self._is_lost(solution):
            return -np.inf, np.full(len(point), np.nan), np.full((len(point),) * 2, np.nan), self
        gradient = rough.gradient_at(points, solution)[0]
        information = average_information(self.roots, points, solution.factor, solution.point)[0]
        warm = self.starting_from(solution)
        if self.learns_dispersion:
            known = self.dispersion_row
            if known is None or np.abs(point - known[0]).max() > _SAME_ROW:
                moved = point + _SPACING * np.eye(len(point))[0]
                beside = rough.starting_from(solution).gradients(moved[None])[1][0]
                known = point, (gradient - beside) / _SPACING
            information[0] = information[:, 0] = known[1]
            warm = replace(warm, dispersion_row=known)
        return float(values[0]), gradient, information, warm

    def rough_start(self, point: Vector) -> Vector | None:
        if not self.layout.smooths:
            return None
        dispersion, theta = np.split(point, [int(self.learns_dispersion)])
        theta = off_zero(self.prior, theta)
        guess = self.first_guess(np.append(dispersion, theta)[None])
        n = self.n if self.learns_dispersion else None
        moves = rougher_by(self.prior, guess.factor, guess.point.flat[0], n)
        return np.append(dispersion, scaled_by(theta, moves)) if moves.any() else None
