"""The Cholesky factor of a posterior precision, from cross-products and a prior.

It is taken in the coordinates u in which the prior is standard normal, so a scale may be zero.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from linbayes.core.linalg.arrays import Array, Matrix, Vector, row_squares
from linbayes.core.linalg.factor import damped_choleskys, invert, solve, solve_each
from linbayes.core.posterior.gaussians import Gaussians
from linbayes.core.posterior.nest import Eliminated, Nest, eliminate
from linbayes.core.priors.roots import Roots
from linbayes.core.summaries.cross import Coefficients, CrossProducts
from linbayes.core.summaries.structure import BlockStructure

_LEAST = 0.5


@dataclass(frozen=True)
class Factor:
    roots: Roots
    inner: Eliminated
    border: list[Matrix]  # upper triangular, at each node

    @staticmethod
    def of(structure: BlockStructure, roots: Roots, cross: CrossProducts) -> Factor:
        inner = eliminate(cross, roots.nested, structure.parents)
        precision = roots.on_both_sides(inner.border)
        np.einsum("nii->ni", precision)[:] += roots.precision
        # The factor takes the place of the border's cross-products, which may be large.
        kept = Eliminated(inner.nest, inner.inverses, np.zeros(0), inner.log_determinant)
        return Factor(roots, kept, _choleskys(precision, roots.precision))

    @staticmethod
    def of_rows(roots: Roots, rows: Matrix) -> tuple[Factor, Coefficients, Vector]:
        """By QR of [columns, response], which keeps the digits of a close fit. There is no nest.

        Also the whitened response, and the penalised sum of squares.
        """
        n_rows, size = len(rows), len(roots.precision)
        stacked = np.zeros((len(roots), n_rows + size + 1, size + 1))
        stacked[:, :n_rows, :size] = roots.transposed_times(rows.T[None, :-1]).swapaxes(1, 2)
        stacked[:, :n_rows, size] = rows[:, -1]
        stacked[:, n_rows:-1, :size] = np.diag(roots.precision)
        upper: Any = np.linalg.qr(stacked, mode="r")
        factor = Factor(
            roots, Eliminated(Nest((), ()), (), np.zeros(0)), list(upper[:, :size, :size])
        )
        return factor, Coefficients(upper[:, :size, size]), upper[:, size, size] ** 2

    @cached_property
    def log_determinant(self) -> Vector:
        diagonals = np.array([factor.diagonal() for factor in self.border])
        return self.inner.log_determinant + 2 * np.log(np.abs(diagonals)).sum(axis=1)

    @cached_property
    def inverse(self) -> Array:
        """A root of the covariance of the border's u."""
        if len(self.border) == 1:
            return invert(self.border[0])[None]
        return np.array([invert(factor) for factor in self.border])

    @cached_property
    def border_root(self) -> Array:
        """The same for its coefficients."""
        return self.roots.times(self.inverse)

    def whitened(self, gradient: Coefficients, at: Coefficients | None = None) -> Coefficients:
        """From a log likelihood's gradient in the coefficients, with the prior's at u if given.

        Its squares add up to twice what a Newton step would gain.
        """
        left = self.inner.whitened(gradient, at)
        border = self.roots.transposed_times(left.border[:, :, None])[:, :, 0]
        if at is not None:
            border -= self.roots.precision * at.border
        return Coefficients(solve_each(self.border, border, transposed=True), left.levels)

    def step(self, whitened: Coefficients) -> Coefficients:
        """That step, in u."""
        border = solve_each(self.border, whitened.border)
        if not whitened.levels:
            return Coefficients(border)
        moved = self.roots.times(border[:, :, None])[:, :, 0]
        return Coefficients(border, self.inner.point(moved, whitened.levels))

    def gaussians(self, point: Coefficients) -> Gaussians:
        return Gaussians(self.roots.coefficients(point), self.border_root, self.inner.nest)

    def evidence_gradients(self, point: Coefficients) -> list[Array]:
        """In the values of each block of the prior's root, given the posterior mean of u.

        The log evidence rises with a scale by as much as E u² passes the 1 that the prior expects.
        """
        found = {
            id(block): block.gradient(point.border[:, own], self.inverse[:, own])
            for block, _, own in self.roots.border
        }
        if point.levels:
            each = self.inner.prior_gradients(self.roots.nested, point.levels, self.border_root)
            found |= zip(map(id, self.roots.nested), each, strict=True)
        return [found[id(block)] for block in self.roots.blocks]

    def average_information(
        self, point: Coefficients, changes: list[Array]
    ) -> tuple[Matrix, Vector]:
        """Of one node's log evidence, in some changes of the values of each block of the root.

        It is the mean of the observed and the expected curvature, and needs no inverse (Gilmour,
        Thompson and Cullis, 1995). Also how each change acts on the penalised sum of squares.
        """
        by_block = dict(zip(map(id, self.roots.blocks), changes, strict=True))
        border = [
            b.stretched(by_block[id(b)], point.border[:, own]) for b, _, own in self.roots.border
        ]
        pairs = zip(self.roots.nested, point.levels, strict=True)
        moves = Coefficients(
            np.hstack(border), tuple(b.stretched(by_block[id(b)], u) for b, u in pairs)
        )
        size = self.roots.border[-1][1].stop
        nothing = Coefficients(
            np.zeros((len(moves.border), size)), moves.scaled(np.zeros(1)).levels
        )
        whole, unlearned = moves.flat, self.whitened(nothing, moves).flat
        return (whole @ whole.T - unlearned @ unlearned.T) / 2, whole @ point.flat[0]

    def dense_root(self) -> Array:
        """Of the covariance of what the first dense basis multiplies. It needs no whole inverse."""
        scales = self.roots.blocks[0].values
        first = np.eye(len(self.roots.precision), scales.shape[1])
        return scales[:, :, None] * [solve(f, first, transposed=True).T for f in self.border]

    def learned_shares(self, coordinates: slice) -> Matrix:
        """For each, the share of its precision that the rows gave it."""
        return 1 - self.roots.precision[coordinates] * row_squares(self.inverse[:, coordinates])

    def test_shares(self, coordinates: slice) -> Matrix:
        """The diagonal of 2F - F², where F takes the unpenalised fit to this one."""
        covariance = self.inverse[:, coordinates] @ self.inverse.swapaxes(-1, -2)
        return 1 - self.roots.precision[coordinates] * (covariance**2 @ self.roots.precision)


def _choleskys(precisions: Array, prior: Vector) -> list[Matrix]:
    """Where a likelihood is not log-concave, it may take away at most half of the prior's."""
    with suppress(FloatingPointError):
        found = damped_choleskys(precisions)
        if (np.square([own.diagonal() for own in found]) >= _LEAST * prior).all():
            return found
    if len(precisions) > 1:
        return [_choleskys(own[None], prior)[0] for own in precisions]
    if not np.isfinite(precisions).all():
        raise FloatingPointError("the curvature is not finite")
    values, axes = np.linalg.eigh(precisions[0])
    return damped_choleskys(((axes * np.maximum(values, _LEAST)) @ axes.T)[None])
