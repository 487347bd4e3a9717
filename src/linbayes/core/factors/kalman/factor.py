"""The exact `Factor` whose eliminated groupings are a stack of series."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, Vector, row_squares
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.dense_block import DenseBlockFactor
from linbayes.core.factors.kalman.gaussians import StackGaussians
from linbayes.core.factors.kalman.stack import Pull, SeriesStack, squared_lengths
from linbayes.core.factors.protocol import Gaussians, IndependentLevels, Step


@dataclass(frozen=True)
class _Step:
    """A `Step` in two independent parts: the dense block's, and the series' given that."""

    factor: KalmanFactor
    whitened: Matrix  # R times the dense block's move
    pull: Pull
    of_series: Vector  # their part of the squared length

    @cached_property
    def squared_length(self) -> Vector:
        return self.of_series + row_squares(self.whitened)

    @cached_property
    def move(self) -> Coefficients:
        factor, series = self.factor, self.factor.series
        in_u = factor.dense_move(self.whitened)
        return Coefficients(in_u, series.solved(series.given(self.pull, factor.in_beta(in_u))).move)


@dataclass(frozen=True)
class KalmanFactor(DenseBlockFactor):
    """That factor. Its protocol says what the methods return."""

    series: SeriesStack

    @cached_property
    def log_determinant(self) -> Vector:
        return self.series.filter.log_determinant + self._dense_log_determinant

    def _dense_part(self, gradient: Coefficients, fitted: Array, at: Coefficients | None) -> Matrix:
        return self._whitened_dense(gradient.dense_block - self.series.on_dense_block(fitted), at)

    def solve(self, gradient: Coefficients, at: Coefficients | None = None) -> _Step:
        pull = self.series.pull(gradient.level_blocks, None if at is None else at.level_blocks)
        if pull.on_states is None:
            fitted = self.series.fitted(pull.on_readings)
            length = (pull.on_readings * fitted).sum(axis=(1, 2, 3))
        else:  # near a mode the pull's two parts cancel, and only a sum of squares is accurate
            solved = self.series.solved(pull)
            fitted, length = solved.fitted, squared_lengths(solved.loadings)
        return _Step(self, self._dense_part(gradient, fitted, at), pull, length)

    def solve_profiled(
        self, gradient: Coefficients, at: Coefficients, extra: Coefficients, profiled: Indices
    ) -> Step:
        step = self.solve(gradient, at)
        along = self._projected(self.solve(extra).whitened, profiled)
        return replace(step, whitened=step.whitened + along)

    def random_steps(self, n: int, rng: np.random.Generator) -> Step:
        whitened = rng.standard_normal((n, len(self.prior.dense_precision)))
        pull = self.series.random_pull(n, rng)
        return _Step(self, whitened, pull, squared_lengths(self.series.solved(pull).loadings))

    def marginal_distance(self, move: Coefficients) -> Vector:
        return self._dense_distance(move)

    def _level_gradients(self, means: tuple[Array, ...], dense_root: Array) -> list[Array]:
        return self.series.evidence_gradients(means, dense_root)

    def _posterior_products(self, no_gradient: Coefficients, moves: Coefficients) -> Matrix:
        solved = self.series.solved(self.series.pull(no_gradient.level_blocks, moves.level_blocks))
        whitened = np.hstack(
            [self._dense_part(no_gradient, solved.fitted, moves), *solved.loadings]
        )
        return whitened @ whitened.T

    def gaussians(self, point: Coefficients, given: Indices | None = None) -> Gaussians:
        root = self._conditional(self._dense_root, given)
        return StackGaussians.of(self.prior.coefficients(point), root, self.series)

    def about(self, mean: Coefficients) -> Gaussians:
        return StackGaussians.of(mean, self._dense_root, self.series)

    def independent_levels(self) -> IndependentLevels:
        raise TypeError("the points of a series are not independent")
