"""The posterior Gaussians that a blocked Cholesky factor gives."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations_with_replacement

import numpy as np

from linbayes.common.arrays import (
    Array,
    Indices,
    Matrix,
    Rows,
    Vector,
    is_sparse,
    padded_entries,
    row_squares,
)
from linbayes.core.factors.cholesky.elimination import LevelTree
from linbayes.core.factors.cholesky.row_loadings import level_loadings
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.dense_block import DenseBlockGaussians
from linbayes.core.factors.kept_levels import KeptLevels
from linbayes.core.factors.owners import Owners
from linbayes.core.factors.structure import Structure
from linbayes.core.linalg.span_stack import SpanStack
from linbayes.core.linalg.stacks import SparseStack, by_level
from linbayes.core.summaries.blocks import Block

_MOST_CARRIED = 2**24  # numbers that are kept between questions: 128 MB


@dataclass(frozen=True)
class BlockGaussians(DenseBlockGaussians):
    """The `Gaussians` of a Cholesky factor. That protocol says what the public methods return.

    The dense block is mean + root @ ξ, and the eliminated levels follow from it by `tree`.
    """

    tree: LevelTree

    def widened(self, sigma: Vector) -> BlockGaussians:
        tree = replace(self.tree, blocks=tuple(block.widened(sigma) for block in self.tree.blocks))
        return BlockGaussians(self.mean, self.root * sigma[:, None, None], tree)

    def further_root_for(
        self, gaps: Coefficients, weights: Vector, n_plain: int
    ) -> tuple[Matrix, tuple[float, ...]]:
        """Return exact columns for the dense block's effects, and a factor for each other set."""
        factors = []
        for block, effects in zip(self.tree.blocks, gaps.level_blocks, strict=True):
            within = weights @ (block.root[: len(weights)] ** 2).sum(axis=(1, 2, 3))
            factors.append(math.sqrt(1 + (effects**2).sum() / within) if within else 1.0)
        return self._further_columns(gaps, n_plain), tuple(factors)

    def with_further(self, columns: Matrix, level_factors: tuple[float, ...]) -> BlockGaussians:
        pairs = zip(self.tree.blocks, level_factors, strict=True)
        blocks = tuple(block.widened(np.full(len(self.root), factor)) for block, factor in pairs)
        tree = LevelTree(blocks, self.tree.outer_levels)
        return BlockGaussians(self.mean, self._root_after(columns), tree)

    def of_levels(self, kept: KeptLevels) -> BlockGaussians:
        pairs = zip(self.tree.blocks, kept.levels.values(), strict=True)
        blocks = tuple(block.of_levels(levels) for block, levels in pairs)
        tree = LevelTree(blocks, kept.structure.outer_levels)
        return BlockGaussians(kept.coefficients(self.mean), self.root, tree)

    @cached_property
    def _carried(self) -> list[Array | None]:
        """Minus the loadings of each grouping's z on ξ, where there is room to keep them."""
        return [
            block.marginal.to_dense.transposed_times(self.root)
            if block.root[:, 0].size * self.root.shape[2] <= _MOST_CARRIED
            else None
            for block in self.tree.blocks
        ]

    def _carry(self, depth: int, effects: Indices) -> Array:
        """Return those loadings for some effects of one grouping: (nodes, effects, normals)."""
        if (kept := self._carried[depth]) is not None:
            return kept.take(effects, axis=1)
        return self.tree.blocks[depth].marginal.to_dense.transposed_times(self.root, effects)

    def variances(self, rows: Block) -> Matrix:
        if is_sparse(rows.x) and not rows.between and self._by_covariance(rows.x):
            return np.hstack([self._sparse_variances(p) for p in rows.pieces(2**18, width=64)])
        width = len(self.root) * self.root.shape[2] + 1
        if len(rows) * width <= 2**18:
            return self._variances(rows)
        pieces = rows.pieces(2**18, width=width)
        return np.hstack([np.zeros((len(self.root), 0)), *map(self._variances, pieces)])

    def _by_covariance(self, x: Rows) -> bool:
        """Say whether sparse rows are cheaper by the covariance than by its root.

        A row of k entries reads k² numbers of the covariance, and k whole rows of the root.
        """
        n_nodes, width, _ = self.root.shape
        effects = sum(block.root[0, 0].size for block in self.tree.blocks)
        links = [type(block.to_dense) for block in self.tree.blocks]
        if links == [SpanStack]:
            return bool(x.shape[0] >= width and 4 * x.nnz < width * x.shape[0])
        fits = (
            links in ([], [SparseStack])
            and n_nodes * width * (width + effects) <= 2 * _MOST_CARRIED
        )
        return fits and x.shape[0] > 0 and 4 * x.nnz < width * x.shape[0]

    @cached_property
    def _covariances(self) -> tuple[Array, Array, Array]:
        """The dense block's covariance C, BᵀC, and each level's block of BᵀCB.

        B is the marginal `to_dense`. Where that is held by span, its carried vectors stand for it
        in the second.
        """
        covariance = self.root @ self.root.swapaxes(1, 2)
        if not self.tree.blocks:
            return covariance, np.zeros(0), np.zeros(0)
        (block,) = self.tree.blocks
        to_dense = block.marginal.to_dense
        if isinstance(to_dense, SpanStack):
            mixed = to_dense.carried_times(covariance)
            return covariance, mixed, to_dense.level_products(covariance, mixed)
        n_nodes, n_terms, _, n_levels = block.root.shape
        mixed = to_dense.transposed_times(covariance).reshape(n_nodes, n_terms, n_levels, -1)
        passed = np.zeros((n_nodes, n_terms, n_terms, n_levels))
        for node in range(n_nodes):
            entries = to_dense[node].tocoo()
            terms, levels = np.divmod(entries.col, n_levels)
            products = mixed[node][:, levels, entries.row] * entries.data
            passed[node] = by_level(
                terms * n_levels + levels, n_terms * n_levels, products
            ).reshape(passed.shape[1:])
        return covariance, mixed, passed

    def _sparse_variances(self, rows: Block) -> Matrix:
        """Return xᵀCx + aᵀBᵀCBa - 2aᵀBᵀCx, for a row's loading a on its level's z, and the rest."""
        covariance, mixed, passed = self._covariances
        places, values = padded_entries(rows.x)
        pairs = places[:, :, None] * covariance.shape[1] + places[:, None]
        gathered = covariance.reshape(len(covariance), -1).take(pairs, axis=1)
        variances = np.einsum("nrj,rj->nr", np.einsum("nrjk,rk->nrj", gathered, values), values)
        carried, independent = level_loadings(self.tree, rows)
        for _, codes, loadings in carried:
            if isinstance(spans := self.tree.blocks[0].marginal.to_dense, SpanStack):
                with_dense = spans.row_products(covariance, mixed, codes, places, values)
            else:
                with_dense = np.einsum("ntrj,rj->ntr", mixed[:, :, codes[:, None], places], values)
            through_dense = np.einsum("ntsr,nsr->ntr", passed.take(codes, axis=3), loadings)
            variances += (loadings * (through_dense - 2 * with_dense)).sum(axis=1)
        squares = (np.einsum("ntr,ntr->nr", part, part) for part in independent.values())
        return np.maximum(variances + sum(squares, 0.0), 0.0)

    def _variances(self, rows: Block) -> Matrix:
        shared, independent = self.loadings(rows, slice(None))
        return row_squares(shared) + independent

    def loadings(self, rows: Block, columns: slice | Indices) -> tuple[Array, Matrix | float]:
        """Return the rows' loadings on ξ, (nodes, rows, normals), and the variance left over."""
        shared = self._dense_loadings(rows, columns)
        carried, independent = level_loadings(self.tree, rows)
        for depth, codes, loadings in carried:
            n_levels = self.tree.blocks[depth].root.shape[3]
            for term, loading in enumerate(loadings.swapaxes(0, 1)):
                moved = self._carry(depth, codes + term * n_levels)
                shared -= np.multiply(moved, loading[:, :, None], out=moved)
        squares = (np.einsum("ntr,ntr->nr", part, part) for part in independent.values())
        return shared, sum(squares, 0.0)

    def covariances(self, rows: Block, owners: Owners) -> Array:
        """Return the covariance of each row's predictors: (nodes, rows, predictors, predictors).

        It is the product of their loadings on ξ, plus that of their loadings on the levels' own
        normals.
        """
        by_predictor = [owners.rows_of(rows, predictor) for predictor in range(len(owners.columns))]
        shared = [
            self.loadings(*part)[0] for part in zip(by_predictor, owners.columns, strict=True)
        ]
        independent = [level_loadings(self.tree, part).independent for part in by_predictor]
        covariances = np.empty((len(self.root), len(rows), len(by_predictor), len(by_predictor)))
        for j, k in combinations_with_replacement(range(len(by_predictor)), 2):
            first, second = independent[j], independent[k]
            alone = sum((first[key] * second[key]).sum(axis=1) for key in first if key in second)
            covariances[..., j, k] = np.einsum("nrc,nrc->nr", shared[j], shared[k]) + alone
            covariances[..., k, j] = covariances[..., j, k]
        return covariances

    def sum_loadings(self, node: int, weights: Coefficients) -> list[Matrix]:
        reduced = self.tree.take(np.array([node])).forward(weights)
        on_levels = (block.reshape(len(block), -1) for block in reduced.level_blocks)
        return [reduced.dense_block @ self.root[node], *on_levels]

    def draws(self, node: int, n: int, rng: np.random.Generator) -> Coefficients:
        dense_block = rng.standard_normal((n, self.root.shape[2])) @ self.root[node].T
        zetas = [rng.standard_normal((n, *block.shape[1:])) for block in self.mean.level_blocks]
        effects = self.tree.take(np.array([node])).effects(dense_block, zetas)
        return Coefficients(dense_block, effects) + self.mean.take(np.array([node]))

    def along(self, node: int, normals: Matrix, plain: Matrix) -> Coefficients:
        dense_block = (self.root[node] @ normals).T
        dense_block[:, : plain.shape[1]] = plain
        zetas = [np.zeros((len(dense_block), *block.shape[1:])) for block in self.mean.level_blocks]
        return Coefficients(
            dense_block, self.tree.take(np.array([node])).effects(dense_block, zetas)
        )

    def level_loadings(self) -> tuple[Array, Matrix]:
        (block,) = self.tree.blocks
        sds = block.root[:, 0, 0]
        return -sds[:, :, None] * block.to_dense.transposed_times(self.root), sds

    def rough_variances(self, structure: Structure, grouping: int) -> Matrix:
        if grouping in structure.eliminated:
            block = self.tree.blocks[structure.eliminated.index(grouping)]
            return np.asarray((block.root[0] ** 2).sum(axis=1))
        variances = row_squares(self.root[0, structure.dense_places[grouping]])
        return variances.reshape(-1, structure.n_levels[grouping])
