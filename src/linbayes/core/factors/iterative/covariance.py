"""The covariance of the crossed effects given the dense block, in a form that rows can read.

Only that of the others' coordinates z is approximated, as the identity plus a matrix of low rank.
A fit reads it for its own rows alone, in which the directions that are hard to determine cancel,
so there the constants are enough. Questions get that of a `Refinement`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import hstack

from linbayes.common.arrays import Indices, Matrix, Rows, Vector, or_one
from linbayes.core.factors.iterative.levels import CrossedLevels
from linbayes.core.factors.iterative.schur import Spikes
from linbayes.core.factors.iterative.sparse_blocks import level_matrix, multiplied, row_products
from linbayes.core.factors.structure import indicator
from linbayes.core.summaries.blocks import LevelRows

EXACT_ENOUGH = 1e-4  # a tolerance, whose square is the error of a variance
_MOST_EXACT_WORK = 2**25  # sums x links, up to which sums get exact solves: about half a second


@dataclass(frozen=True)
class RowLoadings:
    """How some rows' crossed effects load on the normals."""

    codes: Indices  # each row's innermost level
    on_zeta: Matrix  # on that level's own normals: (terms, rows)
    on_z: Rows  # of the other effects alone
    on_axes: Matrix  # of all the effects, on the axes of the low rank: (rows, axes)


@dataclass(frozen=True)
class LevelCovariance:
    """That covariance at one node."""

    levels: CrossedLevels
    spikes: Spikes  # the covariance of z

    @cached_property
    def _on_axes(self) -> Matrix:
        """Each effect's loadings on the axes."""
        return self.levels.effects(self.levels.coordinates(self.spikes.axes))

    @property
    def variances(self) -> Vector:
        """The variance of each effect."""
        return self.levels.local_variances + self._on_axes**2 @ (self.spikes.variances - 1)

    def columns_of(self, groups: Sequence[LevelRows]) -> list[Rows]:
        """Return the rows' sparse columns in the innermost grouping, and in all the others."""
        pairs = zip(groups, self.levels.priors, strict=True)
        innermost, *others = (indicator(group, prior.n_levels) for group, prior in pairs)
        return [innermost, others[0] if len(others) == 1 else hstack(others, format="csr")]

    def times(self, columns: Sequence[Rows], effects: Matrix) -> Matrix:
        """Multiply such columns by vectors of all the effects."""
        n_innermost = self.levels.n_innermost
        return np.asarray(columns[0] @ effects[:n_innermost] + columns[1] @ effects[n_innermost:])

    def row_loadings(self, innermost: LevelRows, columns: Sequence[Rows]) -> RowLoadings:
        root = self.levels.root[0].take(innermost.codes, axis=2)
        return RowLoadings(
            innermost.codes,
            np.einsum("jir,rj->ir", root, innermost.z),
            multiplied(columns[1], self.levels.other_loadings),
            self.times(columns, self._on_axes),
        )

    def of_rows(self, first: RowLoadings, second: RowLoadings, *, with_zeta: bool) -> Vector:
        """Return the covariance of two sums in each row, with or without the innermost normals.

        A sum with the loadings a on ζ and y on z has y - Pᵀa on z in all, for the matrix P that is
        `passed`. That has an entry for each link of the row's level, so the product is expanded.
        """
        blocks = self.levels.passed_blocks.take(first.codes, axis=2)
        covariances = np.einsum("ir,ijr,jr->r", first.on_zeta, blocks, second.on_zeta)
        if with_zeta:
            covariances += np.einsum("ir,ir->r", first.on_zeta, second.on_zeta)
        covariances += row_products(first.on_z, second.on_z)
        mixed = self._mixed(first, second)
        covariances -= mixed + (mixed if first is second else self._mixed(second, first))
        excess = self.spikes.variances - 1
        return np.asarray(covariances + (first.on_axes * second.on_axes) @ excess)

    def _mixed(self, first: RowLoadings, second: RowLoadings) -> Vector:
        """Return aᵀP y for each row, with the first's a and the second's y."""
        on_z, n_levels = second.on_z, self.levels.priors[0].n_levels
        mixed = np.zeros(len(first.codes))
        if on_z.nnz:
            rows = np.repeat(np.arange(len(mixed)), np.diff(on_z.indptr))
            for term, on_zeta in enumerate(first.on_zeta):
                entries = self.levels.passed[first.codes[rows] + term * n_levels, on_z.indices]
                mixed += on_zeta * np.bincount(rows, entries * on_z.data, len(mixed))
        return mixed

    def sum_loadings(self, weights: Rows) -> list[Matrix]:
        """Return matrices M whose M Mᵀ add up to the covariance of some sums, given by row."""
        levels = self.levels
        on_zeta = weights[:, : levels.n_innermost] @ level_matrix(levels.root)
        on_z = weights[:, levels.n_innermost :] @ levels.other_loadings - on_zeta @ levels.passed
        used = np.unique(on_zeta.indices)
        return [on_zeta[:, used].toarray(), self.spikes.times_root(on_z.T.toarray()).T]

    def draws(self, kept: Indices, n: int, rng: np.random.Generator) -> Matrix:
        """Draw some effects, in order and with all terms of a level: shape (effects, draws)."""
        levels = self.levels
        innermost, others = np.split(kept, [np.searchsorted(kept, levels.n_innermost)])
        z = self.spikes.times_root(rng.standard_normal((n, levels.others.size)).T.copy())
        zeta = rng.standard_normal((n, len(innermost))).T - levels.passed[innermost] @ z
        root = level_matrix(levels.root)[innermost][:, innermost]
        return np.vstack([root @ zeta, levels.other_loadings[others - levels.n_innermost] @ z])


def can_solve(levels: CrossedLevels, n_sums: int) -> bool:
    """Say whether so many sums can each afford an exact solve."""
    n_links = levels.links.nnz + levels.others.among.nnz + 8 * levels.spans[-1].stop
    return bool(n_sums * n_links <= _MOST_EXACT_WORK)


def exact_root(levels: CrossedLevels, weights: Rows) -> Matrix:
    """Return a root of the covariance of some sums, which are given by row, by a solve for each."""
    solved = levels.solve(levels.in_coordinates(weights.T.toarray()), EXACT_ENOUGH)
    return root_of(solved.products(solved))


def root_of(covariance: Matrix) -> Matrix:
    """Return a root by way of the correlations, so that the variables' units cost no digits."""
    sds = np.sqrt(np.maximum(covariance.diagonal(), 0.0))
    values, axes = np.linalg.eigh(covariance / np.outer(or_one(sds), or_one(sds)))
    return np.asarray((sds[:, None] * axes * np.sqrt(np.maximum(values, 0.0))) @ axes.T)
