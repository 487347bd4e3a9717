"""What every kind of factor does with its dense block, once the levels are integrated out.

The kinds differ in how they integrate those out. Each is left with the dense block's Schur
complement, which is small enough for an ordinary Cholesky factor.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, Vector, is_sparse, or_one, row_squares
from linbayes.core.factors.coefficients import Coefficients, Places, as_index
from linbayes.core.factors.prior import ArrangedPrior
from linbayes.core.linalg.factor import damped_choleskys, invert, solve, solve_each
from linbayes.core.priors.roots import Roots
from linbayes.core.summaries.blocks import Block

_LEAST = 0.5  # the share of the prior's precision that a likelihood must leave
_BAND = 48  # columns of a root that are multiplied together
_LEAST_UPWARD = 1e-6  # a negative eigenvalue that is more than rounding, beside the prior's 1


@dataclass(frozen=True)
class DenseBlockFactor(ABC):
    """The part of a `Factor` that every kind shares. That protocol says what its methods return."""

    prior: ArrangedPrior
    uppers: list[Matrix]  # the Cholesky factor of the dense block's marginal precision, by node

    @abstractmethod
    def _level_gradients(self, means: tuple[Array, ...], dense_root: Array) -> list[Array]:
        """Return the log evidence's gradient in the root of each eliminated grouping.

        `means` are those groupings' u, and `dense_root` is a root of the covariance of the dense
        block of β.
        """

    @abstractmethod
    def _posterior_products(self, no_gradient: Coefficients, moves: Coefficients) -> Matrix:
        """Return M D A⁻¹ D Mᵀ at one node, where the rows of M are some moves in u."""

    @property
    def roots(self) -> Roots:
        return self.prior.roots

    @cached_property
    def _dense_log_determinant(self) -> Vector:
        diagonals = np.array([upper.diagonal() for upper in self.uppers])
        return np.asarray(2 * np.log(np.abs(diagonals)).sum(axis=1))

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

    def _whitened_dense(self, gradient: Matrix, at: Coefficients | None) -> Matrix:
        """Return R⁻ᵀ(Lᵀg - D u) in the dense block, for the gradient that the levels leave it."""
        in_u = self.prior.dense_transposed_times(gradient[:, :, None])[:, :, 0]
        if at is not None:
            in_u -= self.prior.dense_precision * at.dense_block
        return solve_each(self.uppers, in_u, transposed=True)

    def dense_move(self, whitened: Matrix) -> Matrix:
        """Return the dense block's move in u, by back substitution."""
        return solve_each(self.uppers, whitened)

    def in_beta(self, move: Matrix) -> Matrix:
        """Return the dense block's move in β, from that in u."""
        return self.prior.dense_times(move[:, :, None])[:, :, 0]

    def _span(self, coordinates: Indices) -> Array:
        """Return an orthonormal basis of the normals that some plain coordinates load on."""
        if (key := tuple(coordinates)) not in self._spans:
            self._spans[key] = np.linalg.qr(self._inverse[:, coordinates].swapaxes(1, 2))[0]
        return self._spans[key]

    @cached_property
    def _spans(self) -> dict[tuple[int, ...], Array]:
        """Those found so far. Each step of a classical fit asks for one several times."""
        return {}

    def _projected(self, whitened: Matrix, coordinates: Indices) -> Matrix:
        """Return the part of a whitened vector that moves some plain coordinates."""
        span = self._span(coordinates)
        return np.asarray((whitened[:, None] @ span @ span.swapaxes(1, 2))[:, 0])

    def _conditional(self, root: Array, given: Indices | None) -> Array:
        """Remove from a root of a covariance the normals that `given` coordinates load on."""
        if given is None or not len(given):
            return root
        span = self._span(given)
        return np.asarray(root - root @ span @ span.swapaxes(1, 2))

    def _dense_distance(self, move: Coefficients) -> Vector:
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
            gradients = self._level_gradients(point.level_blocks, dense_root)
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
        whole = moves.flat
        unlearned = self._posterior_products(no_gradient, moves)
        return (whole @ whole.T - unlearned) / 2, whole @ point.flat[0]


def dense_choleskys(prior: ArrangedPrior, schur: Array) -> list[Matrix]:
    """Return `DenseBlockFactor.uppers`, from the information that the levels leave that block."""
    precision = prior.on_both_sides(schur)
    np.einsum("nii->ni", precision)[:] += prior.dense_precision
    return _choleskys(precision, prior.dense_precision)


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


def flattening(
    prior: ArrangedPrior, schur: Array, mean: Coefficients
) -> tuple[Array, Coefficients] | None:
    """Return the dense block's E of `Information.concave_part` and E @ mean, or None if it is 0.

    It flattens the Schur complement S along each eigenvector v of LᵀSL with a value λ < 0. That
    adds (S L v)(S L v)ᵀ / |λ|.
    """
    values, axes = np.linalg.eigh(prior.on_both_sides(schur))
    if not (upwards := values < -_LEAST_UPWARD).any():
        return None
    sizes = upwards / np.sqrt(or_one(np.abs(values)))
    directions = schur @ prior.dense_times(axes) * sizes[:, None]
    added = directions @ directions.swapaxes(1, 2)
    gradient = Coefficients(
        (added @ mean.dense_block[:, :, None])[:, :, 0],
        tuple(map(np.zeros_like, mean.level_blocks)),
    )
    return added, gradient


@dataclass(frozen=True)
class DenseBlockGaussians:
    """The part of `Gaussians` that every kind shares. The dense block is mean + root @ ξ."""

    mean: Coefficients
    root: Array  # (nodes, width, coordinates)

    @property
    def n_nodes(self) -> int:
        return len(self.root)

    def with_mean(self, mean: Coefficients) -> Self:
        return replace(self, mean=mean)

    def plain_root(self, places: Places) -> Array:
        return self.root[:, as_index(places)]

    def given_plain(self, count: int) -> Self:
        plain = self.root[:, :count]
        return replace(self, root=self.root - self.root @ np.linalg.pinv(plain, 1e-10) @ plain)

    def given_sums(self, weights: Matrix) -> Self:
        loadings = weights @ self.root[:, : weights.shape[1]]
        span = np.linalg.qr(loadings.swapaxes(1, 2))[0]
        return replace(self, root=self.root - self.root @ span @ span.swapaxes(1, 2))

    def plain_widened(self, factor: float) -> Self:
        return replace(self, root=self.root * factor)

    def stretched(self, columns: Matrix) -> Self:
        return replace(self, root=self.root + columns @ self.root[:, : columns.shape[1]])

    def with_last_columns(self, columns: Array) -> Self:
        repeated = np.broadcast_to(columns, (self.n_nodes, *columns.shape[-2:]))
        return replace(self, root=np.concatenate([self.root, repeated], axis=2))

    def _root_after(self, columns: Matrix) -> Array:
        """Return the root with these columns before its own."""
        repeated = np.broadcast_to(columns, (self.n_nodes, *columns.shape))
        return np.concatenate([repeated, self.root], axis=2)

    @staticmethod
    def _further_columns(gaps: Coefficients, n_plain: int) -> Matrix:
        """Return root columns that add gapsᵀgaps for any effects in the dense block."""
        columns = np.pad(gaps.dense_block[:, n_plain:].T, ((n_plain, 0), (0, 0)))
        return columns if len(columns) > n_plain else columns[:, :0]

    def _dense_loadings(self, rows: Block, columns: slice | Indices) -> Array:
        """Return how the rows' part in the dense block loads on ξ: (nodes, rows, normals)."""
        x, roots = rows.x, self.root[:, columns]
        shared = np.array([x @ root for root in roots]) if is_sparse(x) else _times_roots(x, roots)
        for neighbours in rows.between:
            if neighbours.starts is not None:
                shared += neighbours.weighted(self.root[:, neighbours.columns])
        return shared


def _times_roots(x: Matrix, roots: Array) -> Array:
    """Return x @ roots, and spare the zeros of a wide root, which is often nearly triangular."""
    if roots.shape[2] < 2 * _BAND or len(x) < 4 * _BAND:
        return np.asarray(x @ roots)
    products = np.empty((len(roots), roots.shape[2], len(x)))
    for start in range(0, roots.shape[2], _BAND):
        band = roots[:, :, start : start + _BAND]
        stop = np.flatnonzero(band.any(axis=(0, 2))).max(initial=0) + 1
        np.matmul(band[:, :stop].swapaxes(1, 2), x.T[:stop], out=products[:, start : start + _BAND])
    return products.swapaxes(1, 2)
