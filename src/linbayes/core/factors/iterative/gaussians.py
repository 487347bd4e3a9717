"""The posterior Gaussians that an iterative factor gives."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations_with_replacement

import numpy as np
from scipy.sparse import csr_array

from linbayes.common.arrays import Array, Indices, Matrix, Rows, Vector, row_squares, runs
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.dense_block import DenseBlockGaussians
from linbayes.core.factors.iterative.covariance import (
    LevelCovariance,
    can_solve,
    exact_root,
    root_of,
)
from linbayes.core.factors.iterative.levels import CrossedLevels
from linbayes.core.factors.iterative.refinement import Refinement
from linbayes.core.factors.kept_levels import MOST_DRAWN_CELLS, KeptLevels
from linbayes.core.factors.owners import Owners
from linbayes.core.factors.structure import Structure
from linbayes.core.summaries.blocks import Block, LevelRows

_ROW_CELLS = 2**21  # rows x normals that are worked on at once
_FEW_EFFECTS = 600  # whose joint covariance costs less than draws of all the other levels


def as_columns(by_grouping: Sequence[Array]) -> Matrix:
    """Turn arrays of shape (vectors, terms, levels) into a matrix with a column for each vector."""
    return np.vstack([effects.reshape(len(effects), -1).T for effects in by_grouping])


def as_blocks(columns: Matrix, like: Sequence[Array]) -> tuple[Array, ...]:
    """Undo `as_columns`, given arrays with the same terms and levels."""
    edges = np.cumsum([math.prod(effects.shape[1:]) for effects in like])[:-1]
    pairs = zip(np.split(columns, edges), like, strict=True)
    return tuple(part.T.reshape(-1, *effects.shape[1:]) for part, effects in pairs)


@dataclass(frozen=True)
class NodeCovariances:
    """The crossed effects' covariance at each node, which is found when it is first needed."""

    levels: tuple[CrossedLevels, ...]
    is_checked: bool  # otherwise it serves only the rows that gave the information

    @cached_property
    def by_node(self) -> list[LevelCovariance]:
        """The nodes' covariances. If checked, they share the central node's in z.

        Large groupings' sds are so well known that it hardly differs between the nodes.
        """
        if not self.is_checked:
            return [LevelCovariance(levels, levels.others.constants) for levels in self.levels]
        sizes = np.array([np.log(levels.others.root.diagonal()) for levels in self.levels])
        central = np.abs(sizes - np.median(sizes, axis=0)).sum(axis=1).argmin()
        return list(map(Refinement.checked(self.levels[central]).of, self.levels))


@dataclass(frozen=True)
class CrossedGaussians(DenseBlockGaussians):
    """The `Gaussians` of an iterative factor. That protocol says what the public methods return.

    The crossed effects follow the dense block by an exact regression. What that leaves of them has
    the covariance of `nodes`, times the squares of `factors`.
    """

    nodes: NodeCovariances
    factors: Matrix  # (nodes, groupings)
    kept: tuple[Indices, ...] | None = None  # the levels of each grouping, if it lacks some
    with_zeta: bool = True  # whether the innermost levels vary about their conditional means
    _roots_of_kept: dict[int, Matrix] = field(default_factory=dict, init=False, compare=False)

    def widened(self, sigma: Vector) -> CrossedGaussians:
        root, factors = self.root * sigma[:, None, None], self.factors * sigma[:, None]
        return replace(self, root=root, factors=factors)

    def further_root_for(
        self, gaps: Coefficients, weights: Vector, n_plain: int
    ) -> tuple[Matrix, tuple[float, ...]]:
        """Return exact columns for the dense block's effects, and a factor for each grouping."""
        by_node = (self._local_variances(node) for node in range(len(weights)))
        variances = as_blocks(np.column_stack(list(by_node)) @ weights[:, None], gaps.level_blocks)
        factors = (
            math.sqrt(1 + (effects**2).sum() / within.sum()) if within.any() else 1.0
            for effects, within in zip(gaps.level_blocks, variances, strict=True)
        )
        return self._further_columns(gaps, n_plain), tuple(factors)

    def with_further(self, columns: Matrix, level_factors: tuple[float, ...]) -> CrossedGaussians:
        return replace(self, root=self._root_after(columns), factors=self.factors * level_factors)

    def of_levels(self, kept: KeptLevels) -> CrossedGaussians:
        levels = tuple(kept.levels.values())
        if self.kept is not None:
            levels = tuple(map(np.take, self.kept, levels))
        return replace(self, mean=kept.coefficients(self.mean), kept=levels)

    @cached_property
    def _places(self) -> Indices:
        """Where each of its effects stands among those of all the levels."""
        levels = self.nodes.levels[0]
        if self.kept is None:
            return np.arange(levels.spans[-1].stop)
        by_grouping = (
            np.arange(span.start, span.stop).reshape(-1, prior.n_levels)[:, kept].ravel()
            for prior, span, kept in zip(levels.priors, levels.spans, self.kept, strict=True)
        )
        return np.concatenate(list(by_grouping))

    def _effect_factors(self, node: int) -> Vector:
        sizes = [math.prod(effects.shape[1:]) for effects in self.mean.level_blocks]
        return np.repeat(self.factors[node], sizes)

    def _local_variances(self, node: int) -> Vector:
        local = self.nodes.levels[node].local_variances[self._places]
        return local * self._effect_factors(node) ** 2

    def _regression(self, node: int) -> Matrix:
        regression = self.nodes.levels[node].effect_regression
        return regression if self.kept is None else regression[self._places]

    @cached_property
    def _carried(self) -> list[Matrix]:
        """Minus the loadings of every level's effects on ξ, by node."""
        pairs = zip(self.nodes.levels, self.root, strict=True)
        return [levels.effect_regression @ root for levels, root in pairs]

    def _whole_groups(self, rows: Block) -> list[LevelRows]:
        """Return the rows' levels, numbered among all of them."""
        if self.kept is None:
            return list(rows.groups)
        pairs = zip(rows.groups, self.kept, strict=True)
        return [LevelRows(kept[group.codes], group.z) for group, kept in pairs]

    def _joint(
        self, parts: Sequence[Block], columns: Sequence[slice | Indices]
    ) -> tuple[list[Array], Array]:
        """Return, for several sums in each row, their loadings on ξ and the covariance left.

        That has the shape (nodes, rows, sums, sums).
        """
        shared = [self._dense_loadings(*part) for part in zip(parts, columns, strict=True)]
        left = np.zeros((self.n_nodes, len(parts[0]), len(parts), len(parts)))
        groups = {at: self._whole_groups(rows) for at, rows in enumerate(parts) if rows.groups}
        # A sum that has no effect but of new levels needs no covariance, which may be costly.
        groups = {at: of_sum for at, of_sum in groups.items() if any(g.z.any() for g in of_sum)}
        if not groups:
            return shared, left
        by_node = self.nodes.by_node
        sparse = {at: by_node[0].columns_of(of_sum) for at, of_sum in groups.items()}
        for node, (covariance, factors) in enumerate(zip(by_node, self.factors, strict=True)):
            loadings = {}
            for at, of_sum in groups.items():
                shared[at][node] -= covariance.times(sparse[at], self._carried[node])
                if (factors == factors[0]).all():
                    loadings[at] = covariance.row_loadings(of_sum[0], sparse[at])
                    continue
                pairs = zip(of_sum, factors / factors[0], strict=True)
                scaled = [LevelRows(group.codes, group.z * factor) for group, factor in pairs]
                loadings[at] = covariance.row_loadings(scaled[0], covariance.columns_of(scaled))
            for j, k in combinations_with_replacement(loadings, 2):
                of_rows = covariance.of_rows(loadings[j], loadings[k], with_zeta=self.with_zeta)
                of_rows = np.maximum(of_rows, 0.0) if j == k else of_rows
                left[node, :, j, k] = left[node, :, k, j] = factors[0] ** 2 * of_rows
        return shared, left

    def loadings(self, rows: Block, columns: slice | Indices) -> tuple[Array, Matrix | float]:
        (shared,), left = self._joint([rows], [columns])
        return shared, left[:, :, 0, 0]

    def _pieces(self, rows: Block) -> Iterator[Block]:
        rank = self.nodes.by_node[0].spikes.axes.shape[1] if self.nodes.is_checked else 0
        return rows.pieces(_ROW_CELLS, width=self.n_nodes * self.root.shape[2] + rank + 8)

    def variances(self, rows: Block) -> Matrix:
        by_piece = (self.loadings(piece, slice(None)) for piece in self._pieces(rows))
        variances = (row_squares(shared) + left for shared, left in by_piece)
        return np.hstack([np.zeros((self.n_nodes, 0)), *variances])

    def covariances(self, rows: Block, owners: Owners) -> Array:
        n_predictors = len(owners.columns)
        by_piece = [np.zeros((self.n_nodes, 0, n_predictors, n_predictors))]
        for piece in self._pieces(rows):
            parts = [owners.rows_of(piece, predictor) for predictor in range(n_predictors)]
            shared, left = self._joint(parts, owners.columns)
            stacked = np.stack(shared, axis=2)
            by_piece.append(left + stacked @ stacked.swapaxes(2, 3))
        return np.concatenate(by_piece, axis=1)

    def _on_all_levels(self, weights: Rows) -> Rows:
        """Give sparse weights on its own effects a column for each effect of all the levels."""
        shape = weights.shape[0], self.nodes.levels[0].spans[-1].stop
        return csr_array((weights.data, self._places[weights.indices], weights.indptr), shape=shape)

    def sum_loadings(self, node: int, weights: Coefficients) -> list[Matrix]:
        on_effects = as_columns(weights.level_blocks).T
        shared = (weights.dense_block - on_effects @ self._regression(node)) @ self.root[node]
        if not on_effects.any():
            return [shared]
        on_all = self._on_all_levels(csr_array(on_effects * self._effect_factors(node)))
        return [shared, *self._remainder_loadings(node, on_all)]

    def _remainder_loadings(self, node: int, weights: Rows) -> list[Matrix]:
        """Return the loadings of what the dense block leaves of some sums. A few are exact."""
        levels = self.nodes.levels[node]
        if can_solve(levels, weights.shape[0]):
            return [exact_root(levels, weights)]
        return self.nodes.by_node[node].sum_loadings(weights)

    def _drawn_remainders(self, node: int, n: int, rng: np.random.Generator) -> Matrix:
        """Draw what the dense block leaves of its effects. If few, they need only a normal each."""
        levels, size = self.nodes.levels[node], len(self._places)
        if size <= _FEW_EFFECTS:
            if node not in self._roots_of_kept:
                units = self._on_all_levels(csr_array(np.eye(size)))
                parts = self._remainder_loadings(node, units)
                self._roots_of_kept[node] = root_of(np.sum([p @ p.T for p in parts], axis=0))
            return self._roots_of_kept[node] @ rng.standard_normal((n, size)).T
        batches = runs(range(n), MOST_DRAWN_CELLS // levels.others.size)
        covariance = self.nodes.by_node[node]
        return np.hstack([covariance.draws(self._places, len(batch), rng) for batch in batches])

    def draws(self, node: int, n: int, rng: np.random.Generator) -> Coefficients:
        dense_block = rng.standard_normal((n, self.root.shape[2])) @ self.root[node].T
        effects = self._drawn_remainders(node, n, rng) * self._effect_factors(node)[:, None]
        effects -= self._regression(node) @ dense_block.T
        offsets = Coefficients(dense_block, as_blocks(effects, self.mean.level_blocks))
        return offsets + self.mean.take(np.array([node]))

    def along(self, node: int, normals: Matrix, plain: Matrix) -> Coefficients:
        dense_block = (self.root[node] @ normals).T
        dense_block[:, : plain.shape[1]] = plain
        effects = -self._regression(node) @ dense_block.T
        return Coefficients(dense_block, as_blocks(effects, self.mean.level_blocks))

    def level_loadings(self) -> tuple[Array, Matrix]:
        raise AssertionError("crossed groupings are no lone random intercept")

    def rough_variances(self, structure: Structure, grouping: int) -> Matrix:
        if grouping not in structure.eliminated:
            variances = row_squares(self.root[0, structure.dense_places[grouping]])
            return variances.reshape(-1, structure.n_levels[grouping])
        by_grouping = as_blocks(self._local_variances(0)[:, None], self.mean.level_blocks)
        return np.asarray(by_grouping[structure.eliminated.index(grouping)][0])
