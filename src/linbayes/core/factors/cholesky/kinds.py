"""The two kinds of blocked Cholesky factor, and how they sum rows into cross-products."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from functools import reduce
from typing import TYPE_CHECKING

import numpy as np

from linbayes.common.arrays import Array, Matrix, Rows, dense, is_sparse, scale_rows
from linbayes.core.factors.owners import Owners
from linbayes.core.factors.protocol import ConstantProducts, PairWeights, UnitInformation
from linbayes.core.factors.structure import Structure, indicator
from linbayes.core.linalg.stacks import DenseStack, SparseStack, Stack, by_level, stack_of
from linbayes.core.summaries.blocks import Block, LevelRows
from linbayes.core.summaries.layout import Layout
from linbayes.errors import InputError, listing

if TYPE_CHECKING:
    from linbayes.core.factors.cholesky.cross_products import CrossProducts

MOST_DENSE_COEFFICIENTS = 6000  # whose square takes 288 MB a copy
MOST_COUPLING = 2**26  # numbers that join the dense block to the levels: 512 MB
_FEW_LEVELS = 64  # up to which a grouping's columns are cheaper dense


class EliminationKind:
    """The factor that eliminates the largest chain of nested groupings, and is dense in the rest.

    Independent levels give a block-diagonal part, and a series a block-bidiagonal one. Either
    costs in proportion to its levels. The methods are those of `FactorKind`.
    """

    def suits(self, layout: Layout) -> bool:
        return True

    def chain(self, layout: Layout) -> tuple[int, ...]:
        """Return the chain of groupings, each within the next, that has most effects."""
        sizes = [group.n_levels * len(group.terms) for group in layout.groups]
        return _largest_chain(layout.nesting() if len(sizes) > 1 else {}, sizes)

    def structure(self, layout: Layout, sparse: bool, like: Structure | None) -> Structure:
        chain = self.chain(layout) if like is None else like.eliminated
        structure = Structure.eliminating(layout, sparse, chain)
        if (refusal := lack_of_room(structure, layout)) is not None:
            raise refusal
        return structure

    def settled(
        self, structure: Structure, layout: Layout, information: UnitInformation, may_decline: bool
    ) -> Structure | None:
        return structure

    def information(
        self, structure: Structure, rows: Block, weights: Matrix | None
    ) -> CrossProducts:
        """Return XᵀWX as a dense block, a block for each innermost level, and their coupling."""
        from linbayes.core.factors.cholesky.cross_products import CrossProducts, LevelProducts

        x = rows.x
        by_node = np.ones((1, len(rows))) if weights is None else weights
        if is_sparse(x) or by_node.min() < 0:
            dense_block = _products(x, x, by_node)
        else:  # a matrix times its own transpose costs half as much
            scaled = x.T[None] if weights is None else x.T * np.sqrt(weights)[:, None]
            dense_block = scaled @ scaled.swapaxes(-1, -2)
        if not rows.groups:
            return CrossProducts(dense_block)
        levels = _innermost_rows(rows)
        squares = (levels.z.T * by_node[:, None])[:, :, None] * levels.z.T
        within = by_level(levels.codes, structure.n_innermost_levels, squares)
        coupling = _coupling(x, rows, structure, by_node)
        return CrossProducts(dense_block, LevelProducts(within, coupling))

    def information_of_predictors(
        self, structure: Structure, rows: Block, owners: Owners, weights: PairWeights
    ) -> CrossProducts:
        """Return the sum of XⱼᵀWⱼₖXₖ over all j and k, where Xⱼ has predictor j's columns."""
        from linbayes.core.factors.cholesky.cross_products import CrossProducts, LevelProducts

        columns = owners.columns
        by_predictor = [owners.rows_of(rows, predictor) for predictor in range(len(columns))]
        zeros = np.zeros_like(next(iter(weights.values())))
        dense_block = np.zeros((len(zeros), structure.width, structure.width))
        for (j, k), weight in weights.items():
            block = _products(by_predictor[j].x, by_predictor[k].x, weight)
            dense_block[:, columns[j][:, None], columns[k]] = block
            dense_block[:, columns[k][:, None], columns[j]] = block.swapaxes(1, 2)
        if not rows.groups:
            return CrossProducts(dense_block)

        def weight_of(j: int, k: int) -> Matrix:
            return weights.get((j, k), weights.get((k, j), zeros))

        levels, of_terms = _innermost_rows(rows), np.concatenate(owners.of_level_blocks)
        pairs = np.array([[weight_of(j, k) for k in of_terms] for j in of_terms])
        squares = np.moveaxis(pairs, 2, 0) * (levels.z.T[:, None] * levels.z.T)
        within = by_level(levels.codes, structure.n_innermost_levels, squares)
        couplings = []
        for j, predictor_rows in enumerate(by_predictor):
            summands = (
                _coupling(predictor_rows.x, by_predictor[k], structure, weight_of(j, k))
                for k in np.unique(of_terms)
            )
            couplings.append(reduce(operator.add, summands))
        coupling = couplings[0].over(couplings[1:]).of_rows(np.argsort(np.concatenate(columns)))
        return CrossProducts(dense_block, LevelProducts(within, coupling))

    def information_with_constants(
        self, structure: Structure, rows: Block, weights: Matrix, constants: ConstantProducts
    ) -> CrossProducts:
        """Return XᵀWX, with the constants' own products put in their rows and columns."""
        from linbayes.core.factors.cholesky.cross_products import CrossProducts, LevelProducts

        places = np.array(constants.places)
        others = np.delete(np.arange(structure.width), places)
        shared, mixed = self.information(structure, rows, weights), constants.with_columns(rows.x)
        dense_block = np.empty((len(weights), structure.width, structure.width))
        dense_block[:, places[:, None], places] = constants.among
        dense_block[:, others[:, None], others] = shared.dense_block
        dense_block[:, places[:, None], others] = mixed
        dense_block[:, others[:, None], places] = mixed.swapaxes(1, 2)
        if shared.level_blocks is None:
            return CrossProducts(dense_block)
        level_columns = indicator(_innermost_rows(rows), structure.n_innermost_levels)
        with_levels = constants.with_columns(level_columns)
        stack: Stack = DenseStack(with_levels)
        if structure.sparse:
            first, *rest = (stack_of(matrix, sparse=True) for matrix in with_levels)
            stack = first.joined(rest)
        order = np.argsort(np.append(others, places))
        coupling = shared.level_blocks.coupling.over([stack]).of_rows(order)
        return CrossProducts(dense_block, LevelProducts(shared.level_blocks.within, coupling))


class DenseKind(EliminationKind):
    """The factor that eliminates nothing, and so is one dense Cholesky factor."""

    def suits(self, layout: Layout) -> bool:
        return not layout.groups

    def chain(self, layout: Layout) -> tuple[int, ...]:
        return ()


def _largest_chain(nesting: Collection[tuple[int, int]], sizes: list[int]) -> tuple[int, ...]:
    """Return the chain of greatest total size, given the (inner, outer) pairs of groupings."""

    def from_inner(grouping: int) -> tuple[int, ...]:
        return (grouping, *largest([outer for inner, outer in nesting if inner == grouping]))

    def largest(starts: Sequence[int]) -> tuple[int, ...]:
        chains = map(from_inner, starts)
        return max(chains, key=lambda chain: sum(sizes[grouping] for grouping in chain), default=())

    return largest(range(len(sizes)))


def lack_of_room(structure: Structure, layout: Layout) -> InputError | None:
    """Return the refusal of a factor that is too large. Some fill in a sparse coupling."""
    width, innermost = structure.width, structure.innermost
    others = (layout.groups[grouping] for grouping in structure.dense_places)
    sizes = {other.name: other.n_levels * len(other.terms) for other in others if other.process}
    if sum(sizes.values()) > MOST_DENSE_COEFFICIENTS:
        return InputError(
            "Only series with the same time and the same levels are solved together, in one "
            f"formula. That leaves {sum(sizes.values()):,} coefficients in {listing(sizes)}, and "
            f"the limit is {MOST_DENSE_COEFFICIENTS:,}. Give every series term the same levels, or "
            "use a season that never changes, such as s(t, period=12) or weekday(day)."
        )
    if width > MOST_DENSE_COEFFICIENTS:
        return InputError(
            f"Apart from its largest grouping, this model has {width:,} coefficients, and the "
            f"limit is {MOST_DENSE_COEFFICIENTS:,}. Use fewer levels, smooths or varying slopes."
        )
    is_series = innermost is not None and layout.groups[innermost].timeline is not None
    is_filled = is_series and (len(structure.eliminated) > 1 or bool(structure.loadings))
    is_filled = is_filled or not structure.sparse or structure.crossing is not None
    n_effects = structure.n_innermost_effects + structure.n_crossed
    if is_filled and width * n_effects > MOST_COUPLING:
        return InputError(
            f"This model joins {n_effects:,} group effects to {width:,} other "
            f"coefficients, and the limit is {MOST_COUPLING:,} pairs. Use fewer levels, "
            "smooths or varying slopes."
        )
    return None


def _innermost_rows(rows: Block) -> LevelRows:
    """Return the rows' innermost levels, with the terms of all eliminated groupings."""
    first, *others = rows.groups
    return LevelRows(first.codes, np.hstack([g.z for g in rows.groups])) if others else first


def _products(x: Rows, other: Rows, weights: Matrix) -> Array:
    """Return xᵀ diag(weights) other for each node's weights, which may have either sign."""
    if is_sparse(x) or is_sparse(other):
        return np.array([dense(x.T @ scale_rows(other, weight)) for weight in weights])
    weighted = (x.T * weights[:, None]).reshape(-1, len(x))
    return (weighted @ other).reshape(len(weights), x.shape[1], -1)


def _coupling(x: Rows, rows: Block, structure: Structure, weights: Matrix) -> Stack:
    """Return xᵀ diag(weights) Z, where Z has a column for each term and innermost level."""
    levels, n_levels = _innermost_rows(rows), structure.n_innermost_levels
    if not structure.sparse and n_levels <= _FEW_LEVELS:
        filled = levels.z[:, :, None] * (levels.codes[:, None, None] == np.arange(n_levels))
        return DenseStack(_products(x, filled.reshape(len(rows), -1), weights))
    columns = indicator(levels, n_levels)
    if structure.sparse:
        from scipy.sparse import csr_array

        return SparseStack(tuple(csr_array(x.T @ scale_rows(columns, w)) for w in weights))
    sums = columns.T @ (x[:, None] * weights.T[:, :, None]).reshape(len(x), -1)
    return DenseStack(sums.T.reshape(len(weights), x.shape[1], -1))
