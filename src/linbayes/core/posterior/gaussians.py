"""A Gaussian over all the coefficients at each node, held as its mean and a blocked root."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement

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
from linbayes.core.linalg.stacks import by_level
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

    @cached_property
    def _carried(self) -> list[Array | None]:
        """How each level's ζ loads on ξ, where there is room to keep that."""
        return [
            own.to_border.transposed_times(self.root)
            if own.root[:, 0].size * self.root.shape[2] <= _MOST_CARRIED
            else None
            for own in self.nest.blocks
        ]

    def _carry(self, depth: int, effects: Indices) -> Array:
        if (kept := self._carried[depth]) is not None:
            return kept.take(effects, axis=1)
        return self.nest.blocks[depth].to_border.transposed_times(self.root, effects)

    def variances(self, rows: Block) -> Matrix:
        """Of the linear predictors of arranged rows, by node."""
        if is_sparse(rows.x) and self._by_covariance(rows.x):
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
        fits = (
            len(self.nest.blocks) < 2 and n_nodes * width * (width + effects) <= 2 * _MOST_CARRIED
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
        for _, codes, loadings in self._nested_loadings(rows):
            with_border = np.einsum("ntrj,rj->ntr", mixed[:, :, codes[:, None], places], values)
            own = np.einsum("ntsr,nsr->ntr", passed.take(codes, axis=3), loadings)
            found += (loadings * (loadings + own - 2 * with_border)).sum(axis=1)
        return np.maximum(found, 0.0)

    def _variances(self, rows: Block) -> Matrix:
        shared, own = self.loadings(rows, slice(None))
        return row_squares(shared) + own

    def loadings(self, rows: Block, columns: slice | Indices) -> tuple[Array, Matrix | float]:
        """For rows of these columns of the border: how they load on ξ, and their other variance."""
        x, roots, own = rows.x, self.root[:, columns], 0.0
        shared = np.array([x @ root for root in roots]) if is_sparse(x) else x @ roots
        for depth, codes, loadings in self._nested_loadings(rows):
            n_levels = self.nest.blocks[depth].root.shape[3]
            for term, loading in enumerate(loadings.swapaxes(0, 1)):
                carried = self._carry(depth, codes + term * n_levels)
                shared -= np.multiply(carried, loading[:, :, None], out=carried)
                own += loading**2
        return shared, own

    def covariances(self, rows: Block, owners: Owners) -> Array:
        """Of each row's predictors: shape (nodes, rows, predictors, predictors)."""
        each = [owners.rows_of(rows, at) for at in range(len(owners.columns))]
        shared = [self.loadings(*own)[0] for own in zip(each, owners.columns, strict=True)]
        nested = [[part[2] for part in self._nested_loadings(own)] for own in each]
        found = np.empty((len(self.root), len(rows), len(each), len(each)))
        for j, k in combinations_with_replacement(range(len(each)), 2):
            alone = sum((a * b).sum(axis=1) for a, b in zip(nested[j], nested[k], strict=False))
            found[..., j, k] = np.einsum("nrc,nrc->nr", shared[j], shared[k]) + alone
            found[..., k, j] = found[..., j, k]
        return found

    def _nested_loadings(self, rows: Block) -> list[tuple[int, Indices, Array]]:
        """For each grouping of the nest: the rows' levels, and how they load on those levels' ζ."""
        found: list[tuple[int, Indices, Array]] = []
        taken, inside = None, np.zeros(len(rows), dtype=bool)
        for depth, (own, group) in enumerate(zip(self.nest.blocks, rows.groups, strict=False)):
            codes, z, size = group.codes, group.z.T[None], group.z.shape[1]
            if taken is not None:
                # A row that holds an inner effect is in that level's outer ones, whatever it says.
                codes = np.where(inside, self.nest.parents[depth - 1][found[-1][1]], codes)
                z = z - taken[:, :size]
            loadings = np.einsum("njir,njr->nir", own.root.take(codes, axis=3), z)
            found.append((depth, codes, loadings))
            if depth < len(self.nest.parents):
                passed = np.einsum("nair,nir->nar", own.to_outer.take(codes, axis=3), loadings)
                taken = passed if taken is None else passed + taken[:, size:]
                inside |= group.z.any(axis=1)
        return found

    def sum_variances(self, weights: Coefficients) -> Matrix:
        """Of weighted sums of the coefficients, by node."""
        found = []
        for node, root in enumerate(self.root):
            left = self.nest.take(np.array([node])).forward(weights)
            found.append(Coefficients(left.border @ root, left.levels).squared_length)
        return np.array(found)

    def draws(self, node: int, n: int, rng: np.random.Generator) -> Coefficients:
        own = np.array([node])
        border = rng.standard_normal((n, self.root.shape[2])) @ self.root[node].T
        zetas = [rng.standard_normal((n, *each.shape[1:])) for each in self.mean.levels]
        offsets = Coefficients(border, self.nest.take(own).effects(border, zetas))
        return offsets + self.mean.take(own)
