"""The restricted likelihood of a Gaussian response at its best σ or a known one, and its maximum.

A point holds the slopes of log σ, where the noise has a formula, and then θ.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import numpy as np

from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.level_sums import sum_levels
from linbayes.core.factors.protocol import Factor, Gaussians
from linbayes.core.factors.structure import Structure
from linbayes.core.integration.mode import FromGradients, FromInformation, Mode, maximise
from linbayes.core.latent.criterion import Reml
from linbayes.core.latent.gaussian_scales import GaussianRows, GaussianScales
from linbayes.core.latent.problem import average_information, chained
from linbayes.core.latent.rough_modes import off_zero, rougher_by, scaled_by
from linbayes.core.linalg.arrays import Mask, Matrix, Vector, affine, capped_exp
from linbayes.core.priors.roots import Roots
from linbayes.core.summaries.blocks import Block, Source
from linbayes.errors import SeparationError

_MANY_ROWS = 20_000
_SHARP = 400.0  # an information in the scales, past which its average is as good as the observed
_HIGHER = 1e-6  # in log likelihood, by which a second mode must differ from the first
_MOST_UNEVEN = 1e6  # a ratio of two rows' σ, past which sums of squares lose the noisier
_NEARLY_ZERO = 1e-5  # a scale's gradient is found this far from 0, where it has no digits


@dataclass(frozen=True)
class NoiseColumns:
    """log σ less its mean over the rows is (x - centre) @ basis @ slopes."""

    centre: Vector
    basis: Matrix

    def of(self, rows: Block) -> Matrix:
        assert rows.noise is not None
        return affine(rows.noise.read(), self.centre, np.pad(self.basis, ((1, 0), (0, 0))))

    def reaches(self, slopes: Vector, block: Block) -> Vector:
        """Return how far log σ goes below its mean in these rows, and how far above."""
        logs = np.concatenate([self.of(rows) @ slopes for rows in block.pieces()])
        return np.array([-logs.min(), logs.max()])

    def reweighted(self, slopes: Vector, rows: Block) -> Block:
        return replace(rows, weight=rows.weighted(capped_exp(-2 * self.of(rows) @ slopes)))


@dataclass(frozen=True)
class Solved:
    rows: GaussianRows
    factor: Factor
    point: Coefficients
    sigma: Vector
    value: Vector


@dataclass(frozen=True)
class Restricted:
    problem: GaussianScales  # with an even noise
    source: Source
    noise: NoiseColumns | None = None

    @property
    def n_noise(self) -> int:
        return 0 if self.noise is None else self.noise.basis.shape[1]

    @property
    def dof(self) -> float:
        return self.problem.n - self.problem.prior.n_flat

    @property
    def is_sd(self) -> Mask:
        return np.append(np.zeros(self.n_noise, dtype=bool), self.problem.prior.is_sd)

    def roots(self, points: Matrix) -> Roots:
        theta = points[:, self.n_noise :]
        return self.problem.criterion.roots(self.problem.prior, theta, 1.0, np.ones(len(points)))

    def rows_at(self, point: Vector) -> GaussianRows:
        if self.noise is None:
            return self.problem.rows
        sums = sum_levels(self.source.map(partial(self.noise.reweighted, point[: self.n_noise])))
        prior = self.problem.prior.predictors[0]
        sums = sums.about(np.append(prior.shift, prior.dense.mean[0]), sums.structure)
        return GaussianRows.of_sums(sums, np.append(0.0, prior.dense.mean[1:]))

    def solve(self, points: Matrix) -> Solved:
        """Where the noise has a formula, one point at a time."""
        if self.noise is None:
            rows, roots = self.problem.search_rows, self.problem.rows.reduced(self.roots(points))
        else:
            rows, roots = self.rows_at(points[0]), self.roots(points)
        factor, step, misfit = rows.solve(roots)
        variance = misfit / self.dof if self.problem.learns_dispersion else np.ones(len(misfit))
        fit = factor.log_determinant + misfit / variance + self.dof * np.log(math.tau * variance)
        value = self.problem.log_jacobian - fit / 2
        return Solved(rows, factor, step.move, np.sqrt(variance), value)

    def _slopes(self, points: Matrix) -> tuple[Vector, Matrix]:
        if self.noise is not None and len(points) > 1:
            values, gradients = zip(*map(self._slopes, points[:, None]), strict=True)
            return np.concatenate(values), np.vstack(gradients)
        _, found, gradient = self._with_gradient(points)
        return found.value, gradient

    def _expansion(self, point: Vector) -> tuple[float, Vector, Matrix]:
        moved, found, (gradient,) = self._with_gradient(point[None])
        u = found.point.scaled(1 / found.sigma)
        information, on_squares = average_information(self.roots, moved, found.factor, u)
        if self.problem.learns_dispersion:
            information -= np.outer(on_squares, on_squares) / (2 * self.dof)
        # A small sd has no information, but the likelihood falls with its square.
        falling = -gradient / np.where(self.is_sd, np.tanh(moved[0]), np.inf)
        return float(found.value[0]), gradient, information + np.diag(np.maximum(falling, 0.0))

    def _with_gradient(self, points: Matrix) -> tuple[Matrix, Solved, Matrix]:
        small = self.is_sd & (np.abs(points) < _NEARLY_ZERO)
        moved = np.where(small, _NEARLY_ZERO, points)
        found = self.solve(moved)
        by_root = found.factor.evidence_gradients(found.point.scaled(1 / found.sigma))
        gradient = chained(self.roots, moved, by_root)
        if self.noise is not None:
            prior, gaussians = self.problem.prior.predictors[0], found.factor.gaussians(found.point)
            place = self.problem.structure, prior.shift, prior.dense.mean
            work = partial(_noise_gradient, self.noise, moved[0], place, gaussians, found.sigma[0])
            gradient[0, : self.n_noise] = self.source.total(work)[0]
        return moved, found, gradient

    def mode(self) -> Mode:
        problem = self.problem
        typical = 0.6 * problem.prior.predictors[0].unit / problem.unit
        theta = np.arcsinh(
            typical / problem.prior.resolutions(cast(Reml, problem.criterion).weight)
        )
        start = np.append(np.zeros(self.n_noise), np.where(problem.prior.is_sd, theta, 0.0))
        mode = self._climbed(start)
        self._require_scatter(mode.point[: self.n_noise])
        if (rough_start := self._rough_start(mode.point)) is None:
            return mode
        rough = self._climbed(rough_start)
        first, second = (self.solve(each.point[None]).value[0] for each in (mode, rough))
        return rough if rough.converged and second > first + _HIGHER else mode

    def _require_scatter(self, slopes: Vector) -> None:
        """Refuse a noise that has run to zero in some rows, whose weight then swamps the rest."""
        if self.noise is None:
            return
        reaches = self.source.fold(
            partial(self.noise.reaches, slopes), lambda first, second: np.maximum(first, second)
        )
        if reaches.sum() > math.log(_MOST_UNEVEN):
            raise SeparationError(
                f"The formula fits {self.problem.layout.outcomes[0]} exactly, or nearly so, in "
                "some rows that noise= gives a spread of their own, so reml has no finite estimate "
                "for its log. Leave those rows out, shorten noise=, or use bayes-linear."
            )

    def _rough_start(self, point: Vector) -> Vector | None:
        """Return a point near another mode, at which some smooth is rougher, if there is one."""
        problem, noise = self.problem, point[: self.n_noise]
        if not problem.layout.smooths:
            return None
        theta = off_zero(problem.prior, point[self.n_noise :])
        solved = self.solve(np.append(noise, theta)[None])
        u, n = (
            solved.point.flat[0] / solved.sigma[0],
            self.dof if problem.learns_dispersion else None,
        )
        moves = rougher_by(problem.prior, solved.factor, u, n)
        return np.append(noise, scaled_by(theta, moves)) if moves.any() else None

    def _climbed(self, start: Vector) -> Mode:
        problem = self.problem
        # The last step bounds the error of the degrees of freedom, and its square the rest.
        length = 2e-4 if problem.n < _MANY_ROWS else 5e-3
        if self.noise is None and not problem.cheap:
            rough = maximise(FromInformation(self._expansion), start, 1e-10, length, steps=8)
            sharp = (np.linalg.eigvalsh(rough.curvature) > _SHARP).all()
            if rough.converged and sharp and problem.n >= _MANY_ROWS:
                return rough
            start = rough.point
        search = problem.by_gradients(self._slopes)
        search = FromGradients(search.function, search.cheap and self.noise is None)
        return maximise(search, start, 1e-10, length)


def _noise_gradient(
    noise: NoiseColumns,
    point: Vector,
    place: tuple[Structure, Vector, Vector],
    gaussians: Gaussians,
    sigma: float,
    block: Block,
) -> tuple[Vector]:
    """A row asks for more noise by as much as its square and its leverage pass 1."""
    (structure, shift, mean), total = place, np.zeros(noise.basis.shape[1])
    for rows in block.pieces():
        arranged = structure.arranged(rows, shift)
        eta = gaussians.mean.eta(arranged)[0] + arranged.x[:, : len(mean)] @ mean
        squares = ((rows.y[:, 0] - eta) / sigma) ** 2 + gaussians.variances(arranged)[0]
        # The columns have a mean of 0, so the ones add up to nothing.
        total += noise.reweighted(point[: len(total)], rows).weighted(squares) @ noise.of(rows)
    return (total,)
