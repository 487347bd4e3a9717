"""A Gaussian over all the coefficients at each node, held as its mean and a blocked root."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from linbayes.core.linalg.arrays import (
    Array,
    Indices,
    Matrix,
    Rows,
    Vector,
    is_sparse,
    padded_entries,
    row_squares,
)
from linbayes.core.linalg.chains import times, transposed_times
from linbayes.core.linalg.stacks import SparseStack, by_level
from linbayes.core.posterior.kept_levels import KeptLevels
from linbayes.core.posterior.nest import Nest
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.cross import Coefficients
from linbayes.core.summaries.stacking import Owners

_MOST_CARRIED = 2**24


@dataclass(frozen=True)
class Gaussians:
    """The border is mean + root @ ξ, for standard normal ξ, and the nest follows from it."""

    mean: Coefficients
    root: Array  # (nodes, width, coordinates)
    nest: Nest

    def widened(self, sigma: Vector) -> Gaussians:
        """From a noise of sd 1 to one of this sd."""
        nest = Nest(tuple(each.widened(sigma) for each in self.nest.blocks), self.nest.parents)
        return Gaussians(self.mean, self.root * sigma[:, None, None], nest)

    def with_further(self, columns: Matrix, level_factors: tuple[float, ...]) -> Gaussians:
        """With these columns before each node's root, and each grouping's own spread widened."""
        pairs = zip(self.nest.blocks, level_factors, strict=True)
        blocks = tuple(own.widened(np.full(len(self.root), factor)) for own, factor in pairs)
        more = np.broadcast_to(columns, (len(self.root), *columns.shape))
        root = np.concatenate([more, self.root], axis=2)
        return Gaussians(self.mean, root, Nest(blocks, self.nest.parents))

    def of_levels(self, kept: KeptLevels) -> Gaussians:
        """Return the marginal Gaussians of the border and these levels."""
        pairs = zip(self.nest.blocks, kept.by_depth, strict=True)
        blocks = tuple(block.of_levels(levels) for block, levels in pairs)
        nest = Nest(blocks, kept.structure.parents)
        return Gaussians(kept.coefficients(self.mean), self.root, nest)

    @cached_property
    def _carried(self) -> list[Array | None]:
        """How each level's ζ loads on ξ, where there is room to keep that."""
        return [
            own.marginal.to_border.transposed_times(self.root)
            if own.root[:, 0].size * self.root.shape[2] <= _MOST_CARRIED
            else None
            for own in self.nest.blocks
        ]

    def _carry(self, depth: int, effects: Indices) -> Array:
        if (kept := self._carried[depth]) is not None:
            return kept.take(effects, axis=1)
        return self.nest.blocks[depth].marginal.to_border.transposed_times(self.root, effects)

    def variances(self, rows: Block) -> Matrix:
        """Of the linear predictors of arranged rows, by node."""
        if is_sparse(rows.x) and not rows.between and self._by_covariance(rows.x):
            return np.hstack([self._sparse_variances(p) for p in rows.pieces(2**18, width=64)])
        width = len(self.root) * self.root.shape[2] + 1
        if len(rows) * width <= 2**18:
            return self._variances(rows)
        pieces = rows.pieces(2**18, width=width)
        return np.hstack([np.zeros((len(self.root), 0)), *map(self._variances, pieces)])

    def _by_covariance(self, x: Rows) -> bool:
        """A row of few entries needs few of the covariance's, where a root gives it whole rows."""
        n_nodes, width, _ = self.root.shape
        effects = sum(own.root[0, 0].size for own in self.nest.blocks)
        links = [type(own.to_border) for own in self.nest.blocks]
        fits = (
            links in ([], [SparseStack])
            and n_nodes * width * (width + effects) <= 2 * _MOST_CARRIED
        )
        return fits and x.shape[0] > 0 and 4 * x.nnz < width * x.shape[0]

    @cached_property
    def _covariances(self) -> tuple[Array, Array, Array]:
        """Of the border; of what it passes to each level's ζ with it; and of that with itself."""
        border = self.root @ self.root.swapaxes(1, 2)
        if not self.nest.blocks:
            return border, np.zeros(0), np.zeros(0)
        (own,) = self.nest.blocks
        n_nodes, n_terms, _, n_levels = own.root.shape
        mixed = own.to_border.transposed_times(border).reshape(n_nodes, n_terms, n_levels, -1)
        passed = np.zeros((n_nodes, n_terms, n_terms, n_levels))
        for node in range(n_nodes):
            entries = own.to_border[node].tocoo()
            terms, levels = np.divmod(entries.col, n_levels)
            products = mixed[node][:, levels, entries.row] * entries.data
            passed[node] = by_level(
                terms * n_levels + levels, n_terms * n_levels, products
            ).reshape(passed.shape[1:])
        return border, mixed, passed

    def _sparse_variances(self, rows: Block) -> Matrix:
        (border, mixed, passed), (places, values) = self._covariances, padded_entries(rows.x)
        pairs = places[:, :, None] * border.shape[1] + places[:, None]
        gathered = border.reshape(len(border), -1).take(pairs, axis=1)
        found = np.einsum("nrj,rj->nr", np.einsum("nrjk,rk->nrj", gathered, values), values)
        for _, codes, loadings in self._nested_loadings(rows)[0]:
            with_border = np.einsum("ntrj,rj->ntr", mixed[:, :, codes[:, None], places], values)
            own = np.einsum("ntsr,nsr->ntr", passed.take(codes, axis=3), loadings)
            found += (loadings * (loadings + own - 2 * with_border)).sum(axis=1)
        return np.maximum(found, 0.0)

    def _variances(self, rows: Block) -> Matrix:
        shared, own = self.loadings(rows, slice(None))
        return row_squares(shared) + own

    def loadings(self, rows: Block, columns: slice | Indices) -> tuple[Array, Matrix | float]:
        """For rows of these columns of the border: how they load on ξ, and their other variance."""
        x, roots, (carried, own) = rows.x, self.root[:, columns], self._nested_loadings(rows)
        shared = np.array([x @ root for root in roots]) if is_sparse(x) else x @ roots
        for near in rows.between:
            if near.starts is not None:
                shared += near.read(self.root)
        for depth, codes, loadings in carried:
            n_levels = self.nest.blocks[depth].root.shape[3]
            for term, loading in enumerate(loadings.swapaxes(0, 1)):
                moved = self._carry(depth, codes + term * n_levels)
                shared -= np.multiply(moved, loading[:, :, None], out=moved)
        return shared, sum((np.einsum("ntr,ntr->nr", each, each) for each in own), 0.0)

    def covariances(self, rows: Block, owners: Owners) -> Array:
        """Of each row's predictors: shape (nodes, rows, predictors, predictors)."""
        each = [owners.rows_of(rows, at) for at in range(len(owners.columns))]
        shared = [self.loadings(*own)[0] for own in zip(each, owners.columns, strict=True)]
        nested = [self._nested_loadings(own)[1] for own in each]
        found = np.empty((len(self.root), len(rows), len(each), len(each)))
        for j, k in combinations_with_replacement(range(len(each)), 2):
            alone = sum((a * b).sum(axis=1) for a, b in zip(nested[j], nested[k], strict=False))
            found[..., j, k] = np.einsum("nrc,nrc->nr", shared[j], shared[k]) + alone
            found[..., k, j] = found[..., j, k]
        return found

    def _nested_loadings(self, rows: Block) -> tuple[list[tuple[int, Indices, Array]], list[Array]]:
        """A depth in the nest, levels that the rows read there, and their loadings on those.

        Also the rows' loadings on independent normals, which are all that the border leaves.
        """
        found: list[tuple[int, Indices, Array]] = []
        alone: list[Array] = []
        taken, inside, codes = None, np.zeros(len(rows), dtype=bool), np.zeros(0, np.intp)
        for depth, (own, group) in enumerate(zip(self.nest.blocks, rows.groups, strict=False)):
            z, size, marginal = group.z.T[None], group.z.shape[1], own.marginal
            if taken is None:
                codes, readings = group.codes, [(group.codes, z)]
                for near in (near for near in rows.between if near.starts is None):
                    readings += zip(near.levels, near.weights, strict=True)
                    inside = inside | near.weights.any(axis=(0, 1, 2))
                    codes = np.where(inside, near.levels[0], codes)
            else:
                # A row that holds an inner effect is in that level's outer ones, whatever it says.
                codes = np.where(inside, self.nest.parents[depth - 1][codes], group.codes)
                readings = [(codes, z - taken[:, :size])]
            carried = [transposed_times(marginal.root.take(at, axis=3), w) for at, w in readings]
            pairs = [(at, loadings) for (at, _), loadings in zip(readings, carried, strict=True)]
            found += [(depth, *pair) for pair in pairs]
            alone += own.own_loadings(readings, carried)
            if depth < len(self.nest.parents):
                passed: Any = sum(times(marginal.to_outer.take(at, axis=3), w) for at, w in pairs)
                taken = passed if taken is None else passed + taken[:, size:]
                inside = inside | group.z.any(axis=1)
        return found, alone

    def sum_loadings(self, node: int, weights: Coefficients) -> Coefficients:
        """Of weighted sums of the coefficients: on ξ, and on each level's ζ."""
        left = self.nest.take(np.array([node])).forward(weights)
        return Coefficients(left.border @ self.root[node], left.levels)

    def draws(self, node: int, n: int, rng: np.random.Generator) -> Coefficients:
        own = np.array([node])
        border = rng.standard_normal((n, self.root.shape[2])) @ self.root[node].T
        zetas = [rng.standard_normal((n, *each.shape[1:])) for each in self.mean.levels]
        offsets = Coefficients(border, self.nest.take(own).effects(border, zetas))
        return offsets + self.mean.take(own)
