"""The factor of a posterior precision whose crossed groupings are solved by conjugate gradients.

All of those groupings are integrated out first, by a solve for each column of the dense block. So
the plain coefficients' covariance is exact, as every mean is. The log determinant and the
evidence's gradient are estimates, which are smooth in the hyperparameters and the same in each run.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from linbayes.common.arrays import EPS, Array, Indices, Matrix, Vector, row_squares
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.dense_block import DenseBlockFactor, dense_choleskys
from linbayes.core.factors.iterative.gaussians import (
    CrossedGaussians,
    NodeCovariances,
    as_blocks,
    as_columns,
)
from linbayes.core.factors.iterative.levels import TOLERANCE, CrossedLevels, Solved
from linbayes.core.factors.prior import ArrangedPrior
from linbayes.core.factors.protocol import Gaussians, IndependentLevels, Step
from linbayes.core.linalg.krylov import column_products

_INFORMATION_TOLERANCE = 1e-3  # the average information only guides a search, to its square


@dataclass(frozen=True)
class CrossedStep:
    """A `Step`, whose move and length are both known."""

    move: Coefficients
    squared_length: Vector


def dense_schur(dense_block: Array, nodes: Sequence[CrossedLevels]) -> Array:
    """Return the dense block's information at each node, with the levels integrated out."""
    explained = np.array([levels.regression.products(levels.regression) for levels in nodes])
    schur = dense_block - (explained + explained.swapaxes(1, 2)) / 2
    # Under a huge prior sd the two nearly cancel, and rounding must not leave less than nothing.
    np.einsum("nii->ni", schur)[:] += 16 * EPS * np.einsum("nii->ni", dense_block)
    return np.asarray(schur)


@dataclass(frozen=True)
class IterativeFactor(DenseBlockFactor):
    """The iterative `Factor`. That protocol says what its methods return."""

    nodes: tuple[CrossedLevels, ...]

    @staticmethod
    def of(
        prior: ArrangedPrior, dense_block: Array, nodes: Sequence[CrossedLevels]
    ) -> IterativeFactor:
        uppers = dense_choleskys(prior, dense_schur(dense_block, nodes))
        return IterativeFactor(prior, uppers, tuple(nodes))

    @cached_property
    def log_determinant(self) -> Vector:
        return self._dense_log_determinant + [levels.log_determinant for levels in self.nodes]

    def _by_node(self, vectors: Sequence[Array]) -> Iterator[tuple[CrossedLevels, Matrix]]:
        """Yield each node with its vectors as columns. One node, or one vector, serves for all."""
        columns = as_columns(vectors)
        if len(self.nodes) == 1:
            yield self.nodes[0], columns
            return
        for node, levels in enumerate(self.nodes):
            yield levels, columns[:, [min(node, columns.shape[1] - 1)]]

    def _reduced(
        self, gradient: Coefficients, at: Coefficients | None, tolerance: float = TOLERANCE
    ) -> tuple[list[Solved], Matrix]:
        """Solve for the levels with the dense block held, and whiten the gradient left for that."""
        rights = [levels.in_coordinates(g) for levels, g in self._by_node(gradient.level_blocks)]
        if at is not None:
            pairs = zip(rights, self._by_node(at.level_blocks), strict=True)
            rights = [right - u for right, (_, u) in pairs]
        by_node, explained = [], []
        for levels, right in zip(self.nodes, rights, strict=True):
            by_node.append(levels.solve(right, tolerance))
            explained.append(by_node[-1].products(levels.regression))
        return by_node, self._whitened_dense(gradient.dense_block - np.vstack(explained), at)

    def _step(
        self, held: Sequence[Matrix], squares: Vector, whitened: Matrix, like: Coefficients
    ) -> CrossedStep:
        """Add the dense block's move to those of the levels with that block held."""
        in_u = self.dense_move(whitened)
        by_node = zip(self.nodes, held, np.split(self.in_beta(in_u), len(self.nodes)), strict=True)
        moves = np.hstack(
            [move - levels.regression.move @ beta.T for levels, move, beta in by_node]
        )
        move = Coefficients(in_u, as_blocks(moves, like.level_blocks))
        return CrossedStep(move, squares + row_squares(whitened))

    def solve(self, gradient: Coefficients, at: Coefficients | None = None) -> Step:
        return self._finished(*self._reduced(gradient, at), gradient)

    def _finished(self, by_node: Sequence[Solved], whitened: Matrix, like: Coefficients) -> Step:
        squares = np.concatenate([solved.squares for solved in by_node])
        return self._step([solved.move for solved in by_node], squares, whitened, like)

    def solve_profiled(
        self, gradient: Coefficients, at: Coefficients, extra: Coefficients, profiled: Indices
    ) -> Step:
        by_node, whitened = self._reduced(gradient, at)
        explained = [
            g.T @ levels.effect_regression for levels, g in self._by_node(extra.level_blocks)
        ]
        of_extra = self._whitened_dense(extra.dense_block - np.vstack(explained), None)
        return self._finished(by_node, whitened + self._projected(of_extra, profiled), gradient)

    def random_steps(self, n: int, rng: np.random.Generator) -> Step:
        (levels,) = self.nodes
        whitened = rng.standard_normal((n, len(self.prior.dense_precision)))
        zeta = rng.standard_normal((n, levels.n_innermost)).T
        normals = rng.standard_normal((n, levels.others.size)).T
        held = levels.coordinates(levels.others.drawn(normals), zeta)
        squares = column_products(zeta, zeta) + column_products(normals, normals)
        shapes = (np.empty((0, prior.values.shape[1], prior.n_levels)) for prior in levels.priors)
        return self._step([held], squares, whitened, Coefficients(whitened, tuple(shapes)))

    def marginal_distance(self, move: Coefficients) -> Vector:
        distances = self._dense_distance(move)
        in_beta = self.in_beta(move.dense_block)
        for node, (levels, u) in enumerate(self._by_node(move.level_blocks)):
            left = (u + levels.regression.move @ in_beta[node][:, None])[levels.n_innermost :]
            distances[node] += column_products(left, levels.others.precision_times(left))[0]
        return distances

    def _level_gradients(self, means: tuple[Array, ...], dense_root: Array) -> list[Array]:
        """Return the gradients by Fisher's identity, from each grouping's sum of E u uᵀ."""
        squares = [u @ u.swapaxes(1, 2) for u in means]
        for node, (levels, root) in enumerate(zip(self.nodes, dense_root, strict=True)):
            shared = levels.regression.move @ root
            by_grouping = zip(squares, levels.spans, levels.summed_covariances, strict=True)
            for summed, span, given_dense in by_grouping:
                by_term = shared[span].reshape(len(given_dense), -1)
                summed[node] += given_dense + by_term @ by_term.T
        pairs = zip(self.prior.eliminated_roots, squares, strict=True)
        return [prior.gradient_from_squares(summed) for prior, summed in pairs]

    def _posterior_products(self, no_gradient: Coefficients, moves: Coefficients) -> Matrix:
        (solved,), whitened = self._reduced(no_gradient, moves, _INFORMATION_TOLERANCE)
        of_levels = solved.products(solved)
        return np.asarray((of_levels + of_levels.T) / 2 + whitened @ whitened.T)

    @cached_property
    def _of_own_rows(self) -> NodeCovariances:
        return NodeCovariances(self.nodes, is_checked=False)

    def _gaussians(
        self, mean: Coefficients, root: Array, nodes: NodeCovariances
    ) -> CrossedGaussians:
        factors = np.ones((len(self.nodes), len(self.prior.eliminated)))
        return CrossedGaussians(mean, root, nodes, factors)

    def gaussians(self, point: Coefficients, given: Indices | None = None) -> CrossedGaussians:
        root = self._conditional(self._dense_root, given)
        return self._gaussians(self.prior.coefficients(point), root, self._of_own_rows)

    def about(self, mean: Coefficients) -> Gaussians:
        return self._gaussians(mean, self._dense_root, NodeCovariances(self.nodes, is_checked=True))

    def independent_levels(self) -> IndependentLevels:
        return _InnermostLevels(self)


@dataclass(frozen=True)
class _InnermostLevels:
    """The `IndependentLevels` of an iterative factor, which it eliminates exactly."""

    factor: IterativeFactor

    @property
    def effect_roots(self) -> Array:
        return np.concatenate([levels.root for levels in self.factor.nodes])

    @property
    def coordinate_roots(self) -> Array:
        return np.concatenate([levels.inverse for levels in self.factor.nodes])

    def gaussians_of_others(self, point: Coefficients) -> Gaussians:
        return replace(self.factor.gaussians(point), with_zeta=False)
