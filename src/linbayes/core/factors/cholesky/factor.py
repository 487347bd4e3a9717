"""The blocked Cholesky factor A = RᵀR of a posterior precision.

The eliminated groupings come first, from the innermost outwards. The dense block's part of R is
then the Cholesky factor of its Schur complement.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, Vector
from linbayes.core.factors.cholesky.elimination import Elimination
from linbayes.core.factors.cholesky.gaussians import BlockGaussians
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.dense_block import DenseBlockFactor, dense_choleskys
from linbayes.core.factors.prior import ArrangedPrior
from linbayes.core.factors.protocol import Gaussians, IndependentLevels, Step

_PINNED = 1e-9  # a factor on an sd that stands for 0, as loadings are divided by it


@dataclass(frozen=True)
class WhitenedStep:
    """A `Step` held as R @ move, whose length needs no back substitution."""

    factor: CholeskyFactor
    whitened: Coefficients

    @cached_property
    def squared_length(self) -> Vector:
        return self.whitened.squared_length

    @cached_property
    def move(self) -> Coefficients:
        factor, levels = self.factor, self.whitened.level_blocks
        in_u = factor.dense_move(self.whitened.dense_block)
        if not levels:
            return Coefficients(in_u)
        return Coefficients(in_u, factor.elimination.move(factor.in_beta(in_u), levels))


@dataclass(frozen=True)
class CholeskyFactor(DenseBlockFactor):
    """The exact `Factor`. That protocol says what its methods return."""

    elimination: Elimination

    @staticmethod
    def of(prior: ArrangedPrior, elimination: Elimination, schur: Array) -> CholeskyFactor:
        """Finish the factor, from the dense block's information once the levels are eliminated."""
        return CholeskyFactor(prior, dense_choleskys(prior, schur), elimination)

    @property
    def log_determinant(self) -> Vector:
        return self.elimination.log_determinant + self._dense_log_determinant

    def _whitened(self, gradient: Coefficients, at: Coefficients | None = None) -> Coefficients:
        """Return R⁻ᵀ(Lᵀg - D u), by forward substitution."""
        reduced = self.elimination.whitened(gradient, at)
        return Coefficients(self._whitened_dense(reduced.dense_block, at), reduced.level_blocks)

    def solve(self, gradient: Coefficients, at: Coefficients | None = None) -> Step:
        return WhitenedStep(self, self._whitened(gradient, at))

    def solve_profiled(
        self, gradient: Coefficients, at: Coefficients, extra: Coefficients, profiled: Indices
    ) -> Step:
        whitened = self._whitened(gradient, at)
        along = self._projected(self._whitened(extra).dense_block, profiled)
        return WhitenedStep(self, replace(whitened, dense_block=whitened.dense_block + along))

    def random_steps(self, n: int, rng: np.random.Generator) -> Step:
        dense_block = rng.standard_normal((n, len(self.prior.dense_precision)))
        shapes = ((n, *block.root.shape[2:]) for block in self.elimination.tree.blocks)
        return WhitenedStep(
            self, Coefficients(dense_block, tuple(map(rng.standard_normal, shapes)))
        )

    def marginal_distance(self, move: Coefficients) -> Vector:
        return self._dense_distance(move)

    def _level_gradients(self, means: tuple[Array, ...], dense_root: Array) -> list[Array]:
        return self.elimination.evidence_gradients(self.prior.eliminated_roots, means, dense_root)

    def _posterior_products(self, no_gradient: Coefficients, moves: Coefficients) -> Matrix:
        whitened = self._whitened(no_gradient, moves).flat
        return whitened @ whitened.T

    def gaussians(self, point: Coefficients, given: Indices | None = None) -> BlockGaussians:
        root = self._conditional(self._dense_root, given)
        return BlockGaussians(self.prior.coefficients(point), root, self.elimination.tree)

    def about(self, mean: Coefficients) -> Gaussians:
        return BlockGaussians(mean, self._dense_root, self.elimination.tree)

    def independent_levels(self) -> IndependentLevels:
        return _InnermostBlocks(self)


@dataclass(frozen=True)
class _InnermostBlocks:
    """The `IndependentLevels` of a Cholesky factor, which are the first blocks of R."""

    factor: CholeskyFactor

    @property
    def effect_roots(self) -> Array:
        return self.factor.elimination.tree.blocks[0].root

    @property
    def coordinate_roots(self) -> Array:
        return self.factor.elimination.inverses[0]

    def gaussians_of_others(self, point: Coefficients) -> Gaussians:
        whole = self.factor.gaussians(point)
        innermost, *outer = whole.tree.blocks
        pinned = innermost.widened(np.full(whole.n_nodes, _PINNED))
        return replace(whole, tree=replace(whole.tree, blocks=(pinned, *outer)))
