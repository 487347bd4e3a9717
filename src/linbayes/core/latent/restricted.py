"""The restricted likelihood of a Gaussian response, at its best σ or at a known one.

With A the precision of u for a σ of 1, Q the penalised sum of squares and p flat coefficients, it
is -[log|A| + Q / σ² + (n - p) log 2πσ²] / 2, and is greatest at σ² = Q / (n - p). A point holds the
slopes of any `Noise`, and then θ, whose sds are ratios to σ.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np

from linbayes.common.arrays import Indices, Mask, Matrix, Vector
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.protocol import Factor, Gaussians, Information
from linbayes.core.factors.structure import Structure
from linbayes.core.integration.mode import Mode
from linbayes.core.latent.criterion import Constraint, Ml, Reml
from linbayes.core.latent.gaussian_evidence import GaussianEvidence, GaussianRows
from linbayes.core.latent.problem import average_information, chained
from linbayes.core.latent.rough_modes import off_zero, rougher_by, scaled_by
from linbayes.core.priors.learned import PredictorPrior
from linbayes.core.priors.roots import Roots

_TYPICAL_SD = 0.6  # of a term's effects, over the response's own, to start from


class Noise(Protocol):
    """A covariance σ² R of the rows' noise, in which R has parameters that are called slopes."""

    @property
    def n_slopes(self) -> int: ...

    def summed(self, slopes: Vector, prior: PredictorPrior, structure: Structure) -> GaussianRows:
        """Return the rows' sums under R."""

    def log_determinant(self, slopes: Vector) -> float:
        """Return log |R|, apart from any known weights."""

    def gradient(
        self,
        slopes: Vector,
        prior: PredictorPrior,
        structure: Structure,
        gaussians: Gaussians,
        sigma: float,
    ) -> Vector:
        """Return the likelihood's gradient in the slopes. `gaussians` are for a σ of 1."""

    def information(self, slopes: Vector, dof: float) -> Matrix:
        """Return about the likelihood's curvature in the slopes, to guide a search."""

    def second_order(
        self, slopes: Vector, axes: Matrix, prior: PredictorPrior, structure: Structure
    ) -> Information:
        """Return the rows' products under Σ R⁻¹ dR R⁻¹ dR R⁻¹, over some columns of moves."""

    def require_determined(self, mode: Mode) -> None:
        """Refuse the end of a search at which the rows don't determine the slopes."""


@dataclass(frozen=True)
class Solved:
    """The exact fit at some points, by node."""

    rows: GaussianRows
    factor: Factor  # for a σ of 1
    point: Coefficients  # the posterior mean of u, in the response's unit
    sigma: Vector
    value: Vector

    @property
    def standardised(self) -> Coefficients:
        """The mean of u in the unit in which its prior is standard normal."""
        return self.point.scaled(1 / self.sigma)


@dataclass(frozen=True)
class Restricted:
    """The restricted likelihood, which is a `MarginalLikelihood` that needs no warm starts."""

    problem: GaussianEvidence  # with an even noise
    noise: Noise | None = None
    stops_early: bool = False
    uses_gradient: bool = True

    @property
    def criterion(self) -> Reml:
        assert isinstance(self.problem.criterion, Reml)
        return self.problem.criterion

    @property
    def n_noise(self) -> int:
        return 0 if self.noise is None else self.noise.n_slopes

    @property
    def dof(self) -> float:
        return self.problem.n - self.problem.prior.n_flat

    @property
    def profiled(self) -> Indices | None:
        """The plain coordinates that are held at their best, and not integrated out."""
        return None

    @property
    def is_signed_sd(self) -> Mask:
        return np.append(np.zeros(self.n_noise, dtype=bool), self.problem.prior.is_sd)

    @property
    def cheap(self) -> bool:
        return self.noise is None and self.problem.cheap

    @property
    def start(self) -> Vector:
        prior = self.problem.prior
        typical = _TYPICAL_SD * prior.predictors[0].unit / self.problem.unit
        theta = np.arcsinh(typical / prior.resolutions(self.criterion.weight))
        return np.append(np.zeros(self.n_noise), np.where(prior.is_sd, theta, 0.0))

    def constrained(self, constraint: Constraint) -> Self:
        criterion = replace(self.criterion, constraint=constraint)
        return replace(self, problem=replace(self.problem, criterion=criterion))

    def roots(self, points: Matrix) -> Roots:
        theta = points[:, self.n_noise :]
        return self.criterion.roots(self.problem.prior, theta, 1.0, np.ones(len(points)))

    def solve(self, points: Matrix) -> Solved:
        """Fit one batch of points, which is a single point where the noise has a formula."""
        problem, roots = self.problem, self.roots(points)
        if self.noise is None:
            rows, roots = problem.search_rows, problem.rows.reduced(roots)
        else:
            (point,) = points
            prior = problem.prior.predictors[0]
            rows = self.noise.summed(point[: self.n_noise], prior, problem.structure)
        factor, step, squares = rows.solve(roots)
        variance = squares / self.dof if problem.learns_dispersion else np.ones(len(squares))
        deviance = factor.log_determinant + squares / variance
        deviance += self.dof * np.log(math.tau * variance)
        if self.noise is not None:
            deviance += self.noise.log_determinant(points[0, : self.n_noise])
        value = problem.log_jacobian - deviance / 2
        return Solved(rows, factor, step.move, np.sqrt(variance), value)

    def _batches(self, points: Matrix) -> list[Matrix]:
        return list(self.problem.batches(points) if self.noise is None else points[:, None])

    def warmed(self, points: Matrix) -> tuple[Vector, Self]:
        return np.concatenate([self.solve(batch).value for batch in self._batches(points)]), self

    def gradients(self, points: Matrix) -> tuple[Vector, Matrix, Self]:
        values, gradients = [], []
        for batch in self._batches(points):
            solved = self.solve(batch)
            values.append(solved.value)
            gradients.append(self._gradient(batch, solved))
        return np.concatenate(values), np.vstack(gradients), self

    def _gradient(self, points: Matrix, solved: Solved) -> Matrix:
        """Return the exact gradient. σ is at its best, so its movement adds nothing."""
        in_roots = solved.factor.evidence_gradients(solved.standardised, self.profiled)
        gradient = chained(self.roots, points, in_roots)
        if self.noise is not None:
            gradient[0, : self.n_noise] = self.noise.gradient(
                points[0, : self.n_noise],
                self.problem.prior.predictors[0],
                self.problem.structure,
                solved.factor.gaussians(solved.point, self.profiled),
                float(solved.sigma[0]),
            )
        return gradient

    def information(self, point: Vector) -> tuple[float, Vector, Matrix, Self]:
        points = point[None]
        solved = self.solve(points)
        information, on_squares = average_information(
            self.roots, points, solved.factor, solved.standardised
        )
        if self.problem.learns_dispersion:  # σ follows θ, which takes some of θ's information
            information -= np.outer(on_squares, on_squares) / (2 * self.dof)
        if self.noise is not None:
            slopes = slice(self.n_noise)
            information[slopes, slopes] = self.noise.information(point[slopes], self.dof)
        return float(solved.value[0]), self._gradient(points, solved)[0], information, self

    def rough_start(self, point: Vector) -> Vector | None:
        problem = self.problem
        if not problem.layout.smooths:
            return None
        slopes, theta = np.split(point, [self.n_noise])
        theta = off_zero(problem.prior, theta)
        solved = self.solve(np.append(slopes, theta)[None])
        n = self.dof if problem.learns_dispersion else None
        moves = rougher_by(problem.prior, solved.factor, solved.standardised.flat[0], n)
        return np.append(slopes, scaled_by(theta, moves)) if moves.any() else None


@dataclass(frozen=True)
class Unrestricted(Restricted):
    """The likelihood itself, which alone can compare formulas that have different plain terms."""

    @property
    def dof(self) -> float:
        return self.problem.n

    @property
    def profiled(self) -> Indices:
        return Ml(self.criterion.weight).profiled(self.problem.prior)

    def solve(self, points: Matrix) -> Solved:
        solved = super().solve(points)
        volume = Ml(self.criterion.weight).flat_volume(self.problem.prior, solved.factor)
        return replace(solved, value=solved.value + volume)
