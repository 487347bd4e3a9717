"""The blocked Cholesky factor A = RᵀR of a posterior precision.

The eliminated groupings come first, from the innermost outwards. The dense block's part of R is
then the Cholesky factor of its Schur complement.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, Vector, row_squares
from linbayes.core.factors.cholesky.elimination import Elimination
from linbayes.core.factors.cholesky.gaussians import BlockGaussians
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.prior import ArrangedPrior
from linbayes.core.factors.protocol import Gaussians, IndependentLevels, Step
from linbayes.core.linalg.factor import damped_choleskys, invert, solve, solve_each
from linbayes.core.priors.roots import Roots

_LEAST = 0.5  # the share of the prior's precision that a likelihood must leave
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
        factor = self.factor
        dense_block = solve_each(factor.uppers, self.whitened.dense_block)
        if not self.whitened.level_blocks:
            return Coefficients(dense_block)
        moved = factor.prior.dense_times(dense_block[:, :, None])[:, :, 0]
        return Coefficients(dense_block, factor.elimination.move(moved, self.whitened.level_blocks))


@dataclass(frozen=True)
class CholeskyFactor:
    """The exact `Factor`. That protocol says what its methods return."""

    prior: ArrangedPrior
    elimination: Elimination
    uppers: list[Matrix]  # the dense block's part of R, at each node

    @staticmethod
    def of(prior: ArrangedPrior, elimination: Elimination, schur: Array) -> CholeskyFactor:
        """Finish the factor, from the dense block's information once the levels are eliminated."""
        precision = prior.on_both_sides(schur)
        np.einsum("nii->ni", precision)[:] += prior.dense_precision
        return CholeskyFactor(prior, elimination, _choleskys(precision, prior.dense_precision))

    @property
    def roots(self) -> Roots:
        return self.prior.roots

    @cached_property
    def log_determinant(self) -> Vector:
        diagonals = np.array([upper.diagonal() for upper in self.uppers])
        return self.elimination.log_determinant + 2 * np.log(np.abs(diagonals)).sum(axis=1)

    @cached_property
    def _inverse(self) -> Array:
        """A root of the covariance of the dense block of u."""
        if len(self.uppers) == 1:
            return invert(self.uppers[0])[None]
        return np.array([invert(upper) for upper in self.uppers])

    @cached_property
    def _dense_root(self) -> Array:
        """A root of the covariance of the dense block of β."""
        return self.prior.dense_times(self._inverse)

    def _whitened(self, gradient: Coefficients, at: Coefficients | None = None) -> Coefficients:
        """Return R⁻ᵀ(Lᵀg - D u), by forward substitution."""
        reduced = self.elimination.whitened(gradient, at)
        in_u = self.prior.dense_transposed_times(reduced.dense_block[:, :, None])[:, :, 0]
        if at is not None:
            in_u -= self.prior.dense_precision * at.dense_block
        return Coefficients(solve_each(self.uppers, in_u, transposed=True), reduced.level_blocks)

    def solve(self, gradient: Coefficients, at: Coefficients | None = None) -> Step:
        return WhitenedStep(self, self._whitened(gradient, at))

    def _span(self, coordinates: Indices) -> Array:
        """Return an orthonormal basis of the normals that some plain coordinates load on."""
        return np.asarray(np.linalg.qr(self._inverse[:, coordinates].swapaxes(1, 2))[0])

    def _conditional(self, root: Array, given: Indices | None) -> Array:
        """Remove from a root of a covariance the normals that `given` coordinates load on."""
        if given is None or not len(given):
            return root
        span = self._span(given)
        return np.asarray(root - root @ span @ span.swapaxes(1, 2))

    def solve_profiled(
        self, gradient: Coefficients, at: Coefficients, extra: Coefficients, profiled: Indices
    ) -> Step:
        span, whitened = self._span(profiled), self._whitened(gradient, at)
        along = self._whitened(extra).dense_block[:, None] @ span @ span.swapaxes(1, 2)
        return WhitenedStep(self, replace(whitened, dense_block=whitened.dense_block + along[:, 0]))

    def random_steps(self, n: int, rng: np.random.Generator) -> Step:
        dense_block = rng.standard_normal((n, len(self.prior.dense_precision)))
        shapes = ((n, *block.root.shape[2:]) for block in self.elimination.tree.blocks)
        return WhitenedStep(
            self, Coefficients(dense_block, tuple(map(rng.standard_normal, shapes)))
        )

    def marginal_distance(self, move: Coefficients) -> Vector:
        pairs = zip(self.uppers, move.dense_block, strict=True)
        return np.array([((upper @ vector) ** 2).sum() for upper, vector in pairs])

    def plain_root(self, coordinates: slice | Indices | None = None) -> Array:
        plain = self._inverse[:, : len(self.roots.columns.precision)]
        return plain if coordinates is None else plain[:, coordinates]

    def basis_root(self) -> Array:
        # A solve for the plain coordinates alone spares the inverse of a large dense block.
        sds = self.roots.columns.values
        plain = np.eye(len(self.prior.dense_precision), sds.shape[1])
        return sds[:, :, None] * [solve(upper, plain, transposed=True).T for upper in self.uppers]

    def learned_shares(self) -> Matrix:
        return 1 - self.roots.columns.precision * row_squares(self.plain_root())

    def test_shares(self) -> Matrix:
        """Return diag(2F - F²), for the F of the dense block, with the levels integrated out."""
        covariance = self.plain_root() @ self._inverse.swapaxes(-1, -2)
        return 1 - self.roots.columns.precision * (covariance**2 @ self.prior.dense_precision)

    def evidence_gradients(self, point: Coefficients, given: Indices | None = None) -> list[Array]:
        """Return the log evidence's gradient in each term's root, dense or eliminated."""
        inverse = self._conditional(self._inverse, given)
        by_term = {
            term: root.gradient(point.dense_block[:, coordinates], inverse[:, coordinates])
            for term, root, _, coordinates in self.prior.dense_roots
        }
        if point.level_blocks:
            dense_root = self._conditional(self._dense_root, given)
            gradients = self.elimination.evidence_gradients(
                self.prior.eliminated_roots, point.level_blocks, dense_root
            )
            for grouping, gradient in zip(self.prior.eliminated, gradients, strict=True):
                by_term[1 + grouping] = gradient
        return [by_term[term] for term in range(len(by_term))]

    def average_information(
        self, point: Coefficients, changes: list[Array]
    ) -> tuple[Matrix, Vector]:
        """Return M (I - A⁻¹) Mᵀ / 2 and M u, where each row of M is L⁻¹ dC L⁻ᵀ u for one change."""
        prior = self.prior
        dense_moves = [
            root.stretched(changes[term], point.dense_block[:, coordinates])
            for term, root, _, coordinates in prior.dense_roots
        ]
        groupings = zip(prior.eliminated, prior.eliminated_roots, point.level_blocks, strict=True)
        level_moves = (root.stretched(changes[1 + grouping], u) for grouping, root, u in groupings)
        moves = Coefficients(np.hstack(dense_moves), tuple(level_moves))
        no_gradient = Coefficients(
            np.zeros((moves.n_nodes, prior.dense_roots[-1].rows.stop)),
            tuple(map(np.zeros_like, moves.level_blocks)),
        )
        whole, unlearned = moves.flat, self._whitened(no_gradient, moves).flat
        return (whole @ whole.T - unlearned @ unlearned.T) / 2, whole @ point.flat[0]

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


def _choleskys(precisions: Array, prior: Vector) -> list[Matrix]:
    """Return each node's upper Cholesky factor, given the diagonal of the prior's precision.

    Where a likelihood is not log-concave, the eigenvalues are raised to `_LEAST`.
    """
    with suppress(FloatingPointError):
        factors = damped_choleskys(precisions)
        if (np.square([matrix.diagonal() for matrix in factors]) >= _LEAST * prior).all():
            return factors
    if len(precisions) > 1:
        return [_choleskys(matrix[None], prior)[0] for matrix in precisions]
    if not np.isfinite(precisions).all():
        raise FloatingPointError("the curvature is not finite")
    values, axes = np.linalg.eigh(precisions[0])
    return damped_choleskys(((axes * np.maximum(values, _LEAST)) @ axes.T)[None])
