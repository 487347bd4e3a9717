"""The rows' information as a dense block, a block-diagonal part and the coupling between them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import block_diag

from linbayes.common.arrays import Array, Indices, Matrix, Rows, Vector
from linbayes.core.factors.cholesky.elimination import Elimination, LevelTree, eliminate
from linbayes.core.factors.cholesky.factor import CholeskyFactor
from linbayes.core.factors.cholesky.level_blocks import inverse_cholesky
from linbayes.core.factors.cholesky.level_matching import log_precision, lost_directions
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.dense_block import dense_choleskys, flattening
from linbayes.core.factors.kalman.factor import KalmanFactor
from linbayes.core.factors.kalman.stack import SeriesStack
from linbayes.core.factors.prior import ArrangedPrior
from linbayes.core.factors.protocol import Factor
from linbayes.core.factors.structure import Structure, indicator
from linbayes.core.linalg.chains import identity, product, transposed
from linbayes.core.linalg.stacks import SparseStack, Stack, by_level, stack_of
from linbayes.core.priors.roots import Roots
from linbayes.core.summaries.blocks import LevelRows

_WIDE = 200  # columns, past which a change of them is quicker as a sparse matrix


@dataclass(frozen=True)
class LevelProducts:
    """Cross-products by innermost level, with the terms of all eliminated groupings side by side.

    An outer level's products are the sum of those of the levels within it.
    """

    within: Array  # ZᵀWZ: (nodes, terms, terms, levels)
    coupling: Stack  # XᵀWZ: (nodes, width of the dense block, terms x levels)


@dataclass(frozen=True)
class CrossProducts:
    """The `Information` of a Cholesky factor. That protocol says what its methods return."""

    dense_block: Array  # XᵀWX: (nodes, width, width)
    level_blocks: LevelProducts | None = None

    @property
    def n_nodes(self) -> int:
        return len(self.dense_block)

    def joined(self, others: Sequence[CrossProducts]) -> CrossProducts:
        dense_block = np.concatenate([part.dense_block for part in (self, *others)])
        if (levels := self.level_blocks) is None:
            return CrossProducts(dense_block)
        later = [part.level_blocks for part in others if part.level_blocks]
        within = np.concatenate([part.within for part in (levels, *later)])
        coupling = levels.coupling.joined([part.coupling for part in later])
        return CrossProducts(dense_block, LevelProducts(within, coupling))

    def __add__(self, other: CrossProducts) -> CrossProducts:
        left, right = self.level_blocks, other.level_blocks
        if left is None or right is None:
            return CrossProducts(self.dense_block + other.dense_block)
        levels = LevelProducts(left.within + right.within, left.coupling + right.coupling)
        return CrossProducts(self.dense_block + other.dense_block, levels)

    def take(self, nodes: Indices) -> CrossProducts:
        if (levels := self.level_blocks) is not None:
            levels = LevelProducts(levels.within[nodes], levels.coupling.take(nodes))
        return CrossProducts(self.dense_block[nodes], levels)

    def summed(self, weights: Vector) -> CrossProducts:
        if (levels := self.level_blocks) is not None:
            within = np.tensordot(weights, levels.within, 1)[None]
            levels = LevelProducts(within, levels.coupling.summed(weights))
        return CrossProducts(np.tensordot(weights, self.dense_block, 1)[None], levels)

    def times(self, vector: Coefficients, structure: Structure) -> Coefficients:
        """Return H β, from the dense block, the levels' blocks and the coupling between them."""
        column = vector.dense_block[:, :, None]
        dense_block = (self.dense_block @ column)[:, :, 0]
        if (levels := self.level_blocks) is None:
            return Coefficients(dense_block)
        # Each innermost level gets its own effects, and then those of the levels that it lies in.
        readings = structure.readings
        *inner_first, reaching = (
            [readings.of(vector.level_blocks)] if readings else vector.level_blocks
        )
        for effects, outer in zip(inner_first[::-1], structure.outer_levels[::-1], strict=True):
            reaching = np.concatenate([effects, reaching.take(outer, axis=2)], axis=1)
        sums = np.einsum("njkl,nkl->njl", levels.within, reaching)
        sums += levels.coupling.transposed_times(column).reshape(sums.shape)
        dense_block += levels.coupling.times(reaching.reshape(len(reaching), -1))
        return Coefficients(dense_block, _by_grouping(sums, structure))

    def factor(self, structure: Structure, roots: Roots) -> Factor:
        prior = structure.prior(roots)
        if (series := self._stack(structure, prior)) is not None:
            return KalmanFactor(
                prior, dense_choleskys(prior, series.schur(self.dense_block)), series
            )
        return CholeskyFactor.of(prior, *self._eliminated(structure, prior))

    def _stack(self, structure: Structure, prior: ArrangedPrior) -> SeriesStack | None:
        """Return the stack of series whose readings its levels' products are of, if they are."""
        levels, readings = self.level_blocks, structure.readings
        if levels is None or readings is None:
            return None
        return SeriesStack.of(prior.eliminated_roots, readings, levels.within, levels.coupling)

    def _eliminated(self, structure: Structure, prior: ArrangedPrior) -> tuple[Elimination, Array]:
        """Eliminate the levels, and return the dense block's Schur complement too."""
        if (levels := self.level_blocks) is None:
            return Elimination(LevelTree((), ()), ()), self.dense_block
        return eliminate(
            self.dense_block,
            levels.within,
            levels.coupling,
            prior.eliminated_roots,
            structure.outer_levels,
        )

    def plain_diagonal(self, count: int) -> Matrix:
        return np.einsum("nii->ni", self.dense_block)[:, :count]

    def level_totals(self, structure: Structure, grouping: int) -> Matrix:
        plain = np.arange(structure.n_columns)
        if grouping in structure.dense_places:
            totals = self.dense_block[0, plain, structure.dense_places[grouping]]
            return totals[:, : structure.n_levels[grouping]]
        assert self.level_blocks is not None
        sums = self.level_blocks.coupling.of_rows(plain).filled()
        sums = sums.reshape(-1, len(plain), *structure.eliminated_shape)[0]
        return _by_grouping(sums, structure)[structure.eliminated.index(grouping)][:, 0]

    def without_plain(self, place: int) -> CrossProducts:
        kept = np.delete(np.arange(self.dense_block.shape[1]), place)
        if (levels := self.level_blocks) is not None:
            levels = LevelProducts(levels.within, levels.coupling.of_rows(kept))
        return CrossProducts(np.ascontiguousarray(self.dense_block[:, kept[:, None], kept]), levels)

    def moved(
        self, old: Structure, new: Structure, gaps: Vector, levels: Mapping[int, Indices]
    ) -> CrossProducts:
        """Return H with `gaps` added to the slopes' columns, and among more levels.

        Both are one linear map M of the dense block's columns, under which that block becomes M H
        Mᵀ.
        """
        places = [np.arange(old.n_columns)]
        for grouping, place in new.dense_places.items():
            starts = place.start + new.n_levels[grouping] * np.arange(old.n_terms[grouping])
            places.append((starts[:, None] + levels[grouping]).ravel())
        # A change of shift adds a multiple of the column of ones to each column.
        rows = np.concatenate([*places, np.arange(1, old.n_columns)])
        columns = np.append(np.arange(old.width), np.zeros(old.n_columns - 1, np.intp))
        values = np.append(np.ones(old.width), gaps)
        if new.sparse or new.width > _WIDE:
            from scipy.sparse import csr_array

            change = csr_array((values, (rows, columns)), shape=(new.width, old.width))
        else:
            change = np.zeros((new.width, old.width))
            change[rows, columns] = values
        moved = self._mapped(change, sparse=new.sparse)
        if new.eliminated_shape == old.eliminated_shape:
            return moved
        return moved._among_more_levels(levels[old.eliminated[0]], new.n_innermost_levels)

    def in_basis(self, structure: Structure, basis: Matrix) -> CrossProducts:
        from scipy.sparse import csr_array

        effects = np.eye(self.dense_block.shape[1] - len(basis))
        change = csr_array(block_diag(basis, effects).T)
        first, *others = (
            self.take(node)._mapped(change, sparse=structure.sparse)
            for node in np.arange(self.n_nodes)[:, None]
        )
        return first.joined(others)

    def _mapped(self, change: Rows, *, sparse: bool) -> CrossProducts:
        """Return one node's products for the dense block's new columns X changeᵀ."""
        if (levels := self.level_blocks) is not None:
            coupling = stack_of(change @ levels.coupling[0], sparse=sparse)
            levels = LevelProducts(levels.within, coupling)
        return CrossProducts((change @ (change @ self.dense_block[0]).T)[None], levels)

    def _among_more_levels(self, places: Indices, n_levels: int) -> CrossProducts:
        """Return one node's products with the innermost levels at these places."""
        from scipy.sparse import csr_array, eye_array, kron

        assert self.level_blocks is not None
        within, old = (
            by_level(places, n_levels, self.level_blocks.within),
            self.level_blocks.coupling,
        )
        moves = indicator(LevelRows(places, np.ones((len(places), 1))), n_levels)
        moved = csr_array(old[0]) @ kron(eye_array(within.shape[1]), moves)
        coupling = stack_of(moved, sparse=isinstance(old, SparseStack))
        return CrossProducts(self.dense_block, LevelProducts(within, coupling))

    def concave_part(
        self, structure: Structure, roots: Roots, mean: Coefficients
    ) -> tuple[CrossProducts, Coefficients] | None:
        prior = structure.prior(roots)
        series = self._stack(structure, prior)
        schur = series.schur(self.dense_block) if series else self._eliminated(structure, prior)[1]
        if (flattened := flattening(prior, schur, mean)) is None:
            return None
        added, gradient = flattened
        return CrossProducts(self.dense_block + added, self.level_blocks), gradient

    def innermost_variances(self, roots: Roots, grouping: int) -> Array:
        assert self.level_blocks is not None
        prior_root = roots.groups[grouping].values[..., None]
        size = prior_root.shape[1]
        inverse = inverse_cholesky(prior_root, self.level_blocks.within[:, :size, :size])
        return np.asarray((product(prior_root, inverse) ** 2).sum(axis=2))

    def with_level_covariances(
        self, roots: Roots, grouping: int, covariances: Array
    ) -> tuple[CrossProducts, Vector]:
        """Lower H until the innermost levels' u have these covariances, given all else.

        The second result is the sum of the log determinants of the levels' precisions then.
        """
        assert self.level_blocks is not None
        prior_root = roots.groups[grouping].values[..., None]
        within, coupling = self.level_blocks.within, self.level_blocks.coupling
        directions = lost_directions(within, prior_root, covariances)
        kept = identity(within.shape[1]) - product(
            directions, transposed(product(within, directions))
        )
        levels = LevelProducts(product(within, kept), coupling.mixed(kept))
        dense_block = self.dense_block - coupling.mixed(directions).gram()
        return CrossProducts(dense_block, levels), log_precision(levels.within, prior_root)


def _by_grouping(sums: Array, structure: Structure) -> tuple[Array, ...]:
    """Split sums by innermost level among the eliminated groupings, each by its own levels."""
    if structure.readings is not None:
        return structure.readings.spread(sums)
    by_grouping = []
    for depth, grouping in enumerate(structure.eliminated):
        if depth:
            sums = by_level(structure.outer_levels[depth - 1], structure.n_levels[grouping], sums)
        by_grouping.append(sums[:, : structure.n_terms[grouping]])
        sums = sums[:, structure.n_terms[grouping] :]
    return tuple(by_grouping)
