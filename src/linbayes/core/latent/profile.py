"""The likelihood of the scales, with the plain coefficients at their best and the rest integrated.

The integral is Laplace's, as in lme4. Its determinant depends on the plain coefficients too, so
their best values lie a little off the joint mode.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import numpy as np

from linbayes.core.integration.mode import FromValues, Mode, maximise
from linbayes.core.latent import ep
from linbayes.core.latent.correction import skew_gradient
from linbayes.core.latent.criterion import MaximumLikelihood
from linbayes.core.latent.family_scales import FamilyScales
from linbayes.core.latent.newton import expansion, find_mode
from linbayes.core.latent.rough_modes import off_zero, rougher_by, scaled_by
from linbayes.core.latent.sites import Solution
from linbayes.core.linalg.arrays import Matrix, Vector

_GAIN, _MOST_STEPS = 1e-15, 60
_OVERSHOOT = 100.0  # a step is shortened if it doubles the loss, and adds this much more
SPACING = 4e-3  # of differences in the scales


@dataclass(frozen=True, kw_only=True)
class Profile(FamilyScales):
    gain: float = _GAIN  # in the log likelihood of 100 rows, at which the coefficients have settled

    @property
    def start(self) -> Vector:
        typical = np.arcsinh(0.5 / self.prior.resolutions(self.n))
        theta = np.where(self.prior.is_sd, typical, 0.0)
        return np.append(0.0, theta) if self.learns_dispersion else theta

    def solve(
        self,
        points: Matrix,
        rest: Vector,
        tolerance: float = _GAIN,
        ep_tolerance: float = ep.TOLERANCE,
    ) -> Solution:
        start, dispersions = self.first_guess(points), self.dispersions(points)
        integrates = len(self.prior.is_sd) > 0
        found = find_mode(
            self.rows,
            self.family,
            dispersions,
            start.factor.roots,
            start,
            1e-3 if integrates else _GAIN,
        )
        return self._with_determinant(found, dispersions) if integrates else found

    def _with_determinant(self, found: Solution, dispersions: Vector) -> Solution:
        roots, point, family = found.factor.roots, found.point, self.family.at(dispersions[:, None])
        lengths, before = np.ones(len(roots)), np.full(len(roots), np.inf)
        profiled = cast(MaximumLikelihood, self.criterion).profiled(roots.columns.precision)
        prior = found.factor.prior
        last, ceiling = point, np.full(len(roots), np.inf)
        for _ in range(_MOST_STEPS):
            work = partial(expansion, family, None, prior.coefficients(point))
            loss, gradient, cross = self.rows.total(len(roots), work)
            if (overshot := np.isfinite(ceiling) & ~(loss < ceiling)).any():
                point = last + (point - last).scaled(np.where(overshot, 0.1, 1.0))
                continue
            last, ceiling = point, loss + np.abs(loss) + _OVERSHOOT
            factor = cross.factor(self.structure, roots)
            given = factor.gaussians(point, profiled)
            (rise,) = self.rows.total(len(roots), partial(skew_gradient, family, given, True))
            step = factor.solve_profiled(gradient, point, rise, profiled)
            gain = step.squared_length / 2
            log_mass = -loss - prior.penalty(point) - factor.log_determinant / 2
            if (gain < self.gain * (1 + self.n / 100)).all():
                break
            lengths, before = np.where(gain > before, 0.5 * lengths, lengths), gain
            point = point + step.move.scaled(lengths)
        parts = {"factor": factor, "point": point, "log_mass": log_mass, "information": cross}
        return replace(found, **parts, converged=gain < 1e-6)

    def highest_maximum(self) -> tuple[Profile, Mode]:
        """Return `maximum`, or the higher of two where a smooth has a rougher one."""
        first = problem, mode = self.maximum()
        if not self.layout.smooths:
            return first
        spread, theta = np.split(mode.point, [int(self.learns_dispersion)])
        theta = off_zero(self.prior, theta)
        solution = problem.first_guess(np.append(spread, theta)[None])
        n = self.n if self.learns_dispersion else None
        if not (moves := rougher_by(self.prior, solution.factor, solution.point.flat[0], n)).any():
            return first
        second = problem.maximum(np.append(spread, scaled_by(theta, moves)))
        heights = [own.log_density(top.point[None])[0] for own, top in (first, second)]
        return second if second[1].converged and heights[1] > heights[0] + 1e-6 else first

    def maximum(self, start: Vector | None = None) -> tuple[Profile, Mode]:
        """Also itself, with the sites there to start from."""
        problem = self

        def log_density(points: Matrix) -> Vector:
            nonlocal problem
            values, problem = problem.warmed(points)
            return values

        start = self.start if start is None else start
        mode = maximise(FromValues(log_density, SPACING), start, 1e-11, 1e-4)
        return problem, mode
