"""Gaussians in which the eliminated levels, too, move with estimated hyperparameters.

A kind of factor adds columns to the root of its dense block alone, and the eliminated levels follow
by regression. But a change in a grouping's sd also changes how far its own levels are shrunk. That
part is added here, for every kind alike.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, Vector
from linbayes.core.factors.coefficients import Coefficients, Places
from linbayes.core.factors.kept_levels import KeptLevels
from linbayes.core.factors.owners import Owners
from linbayes.core.factors.protocol import Gaussians
from linbayes.core.factors.structure import Structure
from linbayes.core.summaries.blocks import Block


def with_moves(gaussians: Gaussians, moves: Matrix) -> Gaussians:
    """Add a normal at the end of ξ for each column, which is a move of `Coefficients.flat`.

    Columns that stop at the end of the dense block leave the levels to follow it by regression.
    """
    mean, count = gaussians.mean, moves.shape[1]
    width = mean.dense_block.shape[1]
    inner = gaussians.with_last_columns(moves[:width])
    if len(moves) == width:
        return inner
    ends = width + np.cumsum([block[0].size for block in mean.level_blocks])
    parts = zip(np.split(moves.T, [width, *ends[:-1]], axis=1)[1:], mean.level_blocks, strict=True)
    levels = tuple(part.reshape(count, *block.shape[1:]) for part, block in parts)
    whole, n_normals = Coefficients(moves[:width].T, levels), inner.plain_root(1).shape[2]
    mixing = np.eye(count, n_normals, n_normals - count)
    rests = [whole - _along(inner, node, mixing.T) for node in range(inner.n_nodes)]
    return MovedGaussians(inner, rests, np.tile(mixing, (inner.n_nodes, 1, 1)))


def _along(gaussians: Gaussians, node: int, normals: Matrix) -> Coefficients:
    return gaussians.along(node, normals, np.zeros((normals.shape[1], 0)))


def _etas(by_node: Sequence[Coefficients], rows: Block, columns: slice | Indices) -> Array:
    """Return what each node's moves add to the rows' predictors: (nodes, rows, moves)."""
    etas = np.array([moves.eta_of_part(rows, columns).T for moves in by_node])
    for near in rows.between:
        for node, moves in enumerate(by_node):
            weights = near.weights[:, [node]] if near.weights.shape[1] > 1 else near.weights
            etas[node] += moves.from_neighbours(replace(near, weights=weights)).T
    return etas


@dataclass(frozen=True)
class MovedGaussians:
    """The `inner` Gaussians, plus Σⱼ restⱼ mⱼ for m = mixing @ ξ. `Gaussians` has its methods."""

    inner: Gaussians
    rests: Sequence[Coefficients]  # by node, a vector for each move, which is 0 in the dense block
    mixing: Array  # (nodes, moves, normals)

    @property
    def mean(self) -> Coefficients:
        return self.inner.mean

    @property
    def n_nodes(self) -> int:
        return self.inner.n_nodes

    def with_mean(self, mean: Coefficients) -> MovedGaussians:
        return replace(self, inner=self.inner.with_mean(mean))

    def plain_root(self, places: Places) -> Array:
        return self.inner.plain_root(places)

    def loadings(self, rows: Block, columns: slice | Indices) -> tuple[Array, Matrix | float]:
        shared, left = self.inner.loadings(rows, columns)
        return shared + _etas(self.rests, rows, columns) @ self.mixing, left

    @cached_property
    def _partners(self) -> list[Coefficients]:
        """By node, the vectors P for which the covariance gains RᵀP + PᵀR, where R has the rests.

        They are the inner Gaussians' covariances with m, plus half of those of the added part.
        """
        return [
            _along(self.inner, node, mixing.T) + rests.combined(mixing @ mixing.T / 2)
            for node, (rests, mixing) in enumerate(zip(self.rests, self.mixing, strict=True))
        ]

    def variances(self, rows: Block) -> Matrix:
        rests, partners = (
            _etas(moves, rows, slice(None)) for moves in (self.rests, self._partners)
        )
        return np.maximum(self.inner.variances(rows) + 2 * np.sum(rests * partners, axis=2), 0.0)

    def covariances(self, rows: Block, owners: Owners) -> Array:
        parts = [(owners.rows_of(rows, at), columns) for at, columns in enumerate(owners.columns)]
        rests, partners = (
            np.stack([_etas(moves, *part) for part in parts], axis=2)
            for moves in (self.rests, self._partners)
        )
        added = rests @ partners.swapaxes(2, 3)
        return self.inner.covariances(rows, owners) + added + added.swapaxes(2, 3)

    def sum_loadings(self, node: int, weights: Coefficients) -> list[Matrix]:
        shared, *others = self.inner.sum_loadings(node, weights)
        return [shared + weights.inner_products(self.rests[node]) @ self.mixing[node], *others]

    @cached_property
    def _given_normals(self) -> Gaussians:
        """The Gaussians given that ξ is 0."""
        return self.inner.plain_widened(0.0)

    def draws(self, node: int, n: int, rng: np.random.Generator) -> Coefficients:
        normals = rng.standard_normal((n, self.mixing.shape[2])).T
        return self._given_normals.draws(node, n, rng) + _along(self, node, normals)

    def along(self, node: int, normals: Matrix, plain: Matrix) -> Coefficients:
        added = self.rests[node].combined((self.mixing[node] @ normals).T)
        return self.inner.along(node, normals, plain) + added

    def level_loadings(self) -> tuple[Array, Matrix]:
        shared, sds = self.inner.level_loadings()
        rests = np.array([moves.level_blocks[0][:, 0].T for moves in self.rests])
        return shared + rests @ self.mixing, sds

    def rough_variances(self, structure: Structure, grouping: int) -> Matrix:
        return self.inner.rough_variances(structure, grouping)

    def of_levels(self, kept: KeptLevels) -> MovedGaussians:
        rests = list(map(kept.coefficients, self.rests))
        return MovedGaussians(self.inner.of_levels(kept), rests, self.mixing)

    def given_plain(self, count: int) -> MovedGaussians:
        return self._given(self.inner.given_plain(count), self.plain_root(count))

    def given_sums(self, weights: Matrix) -> MovedGaussians:
        loadings = weights @ self.plain_root(weights.shape[1])
        return self._given(self.inner.given_sums(weights), loadings)

    def _given(self, inner: Gaussians, loadings: Array) -> MovedGaussians:
        """Take from m its part along the normals that have these loadings."""
        lost = self.mixing @ np.linalg.pinv(loadings, 1e-10) @ loadings
        return MovedGaussians(inner, self.rests, self.mixing - lost)

    def widened(self, sigma: Vector) -> MovedGaussians:
        mixing = self.mixing * sigma[:, None, None]
        return MovedGaussians(self.inner.widened(sigma), self.rests, mixing)

    def plain_widened(self, factor: float) -> MovedGaussians:
        return MovedGaussians(self.inner.plain_widened(factor), self.rests, self.mixing * factor)

    def stretched(self, columns: Matrix) -> MovedGaussians:
        return replace(self, inner=self.inner.stretched(columns))

    def with_last_columns(self, columns: Matrix) -> MovedGaussians:
        mixing = np.pad(self.mixing, ((0, 0), (0, 0), (0, columns.shape[1])))
        return MovedGaussians(self.inner.with_last_columns(columns), self.rests, mixing)

    def with_further(self, columns: Matrix, level_factors: tuple[float, ...]) -> MovedGaussians:
        mixing = np.pad(self.mixing, ((0, 0), (0, 0), (columns.shape[1], 0)))
        return MovedGaussians(self.inner.with_further(columns, level_factors), self.rests, mixing)

    def further_root_for(
        self, gaps: Coefficients, weights: Vector, n_plain: int
    ) -> tuple[Matrix, tuple[float, ...]]:
        return self.inner.further_root_for(gaps, weights, n_plain)
