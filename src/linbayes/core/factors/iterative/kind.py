"""The iterative kind of factor, and how it sums rows into cross-products."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations, product
from typing import TYPE_CHECKING

import numpy as np

from linbayes.common.arrays import Indices, Matrix
from linbayes.core.factors.cholesky.kinds import (
    MOST_DENSE_COEFFICIENTS,
    EliminationKind,
    lack_of_room,
)
from linbayes.core.factors.owners import Owners
from linbayes.core.factors.protocol import ConstantProducts, PairWeights, UnitInformation
from linbayes.core.factors.structure import Crossing, Structure
from linbayes.core.linalg.stacks import SparseStack
from linbayes.core.summaries.blocks import Block, LevelRows
from linbayes.core.summaries.layout import Layout
from linbayes.errors import InputError

if TYPE_CHECKING:
    from linbayes.core.factors.cholesky.cross_products import CrossProducts
    from linbayes.core.factors.iterative.products import CrossedProducts

MOST_CROSSED_EFFECTS = 2_000_000  # each takes about 1 kB while they are solved for
# Up to this many coefficients beside the largest chain, a dense factor takes under 50 ms.
_MOST_QUICK_WIDTH = 1000
# So few move a scale's estimate by under 0.05 of its sd, even with 2 or 3 rows for each level.
_FEWEST_PROBES = 8
_FEW_EFFECTS = 24  # a grouping of no more is exact in the dense block, at one solve for each
# Each dense column costs a solve. With more than this share of the others, a dense factor wins.
_MOST_DENSE_SHARE = 0.1

_ELIMINATION = EliminationKind()


class IterativeKind:
    """The factor that eliminates the largest grouping, and solves for the rest by iteration.

    Its time is in proportion to the pairs of levels that rows link. Series and the smallest
    groupings stay in the dense block. The methods are those of `FactorKind`.
    """

    def crossed(self, layout: Layout) -> tuple[int, ...]:
        """Return the groupings that it would eliminate, from the largest down."""
        sizes = {
            grouping: group.n_levels * len(group.terms)
            for grouping, group in enumerate(layout.groups)
            if group.timeline is None
        }
        by_size = sorted(sizes, key=lambda grouping: -sizes[grouping])
        return (*by_size[:2], *(g for g in by_size[2:] if sizes[g] > _FEW_EFFECTS))

    def suits(self, layout: Layout) -> bool:
        if len(crossed := self.crossed(layout)) < 2:
            return False
        by_elimination = _by_elimination(layout).width
        sizes = (len(group.terms) * group.n_levels for group in layout.groups)
        width = layout.n_slopes + 1 + sum(n for g, n in enumerate(sizes) if g not in crossed)
        if by_elimination > MOST_DENSE_COEFFICIENTS:
            return width <= MOST_DENSE_COEFFICIENTS
        return by_elimination > _MOST_QUICK_WIDTH and width <= _MOST_DENSE_SHARE * by_elimination

    def structure(self, layout: Layout, sparse: bool, like: Structure | None) -> Structure:
        """Arrange the coefficients, with each level as a cluster until the rows have been seen."""
        crossed = self.crossed(layout) if like is None else like.eliminated
        clusters, n_clusters = [], 0
        for group in (layout.groups[grouping] for grouping in crossed[1:]):
            clusters.append(np.tile(n_clusters + np.arange(group.n_levels), len(group.terms)))
            n_clusters += group.n_levels
        no_effects = np.zeros(0, np.intp)
        crossing = Crossing(np.concatenate(clusters), no_effects, no_effects, _FEWEST_PROBES)
        structure = Structure.eliminating(layout, sparse, crossed, crossing)
        n_effects = structure.n_innermost_effects + structure.n_crossed
        if n_effects > MOST_CROSSED_EFFECTS:
            raise InputError(
                f"This model's crossed groupings have {n_effects:,} effects, and the limit is "
                f"{MOST_CROSSED_EFFECTS:,}. Use fewer levels or varying slopes."
            )
        if (refusal := lack_of_room(structure, layout)) is not None:
            raise refusal
        return structure

    def settled(
        self, structure: Structure, layout: Layout, information: UnitInformation, may_decline: bool
    ) -> Structure | None:
        """Choose the preconditioner. It declines where a dense factor is quicker."""
        from linbayes.core.factors.iterative.crossing import Links

        links, exact = Links.of(structure, layout, *information()), _by_elimination(layout)
        may_decline = may_decline and lack_of_room(exact, layout) is None
        if may_decline and links.elimination_is_quicker(exact.width):
            return None
        return replace(structure, crossing=links.crossing())

    def information(
        self, structure: Structure, rows: Block, weights: Matrix | None
    ) -> CrossedProducts:
        parts = [_ELIMINATION.information(*view, weights) for view in _views(structure, rows)]
        by_node = np.ones((1, len(rows))) if weights is None else weights
        return _linked(structure, rows, parts, {(0, 0): by_node}, None)

    def information_of_predictors(
        self, structure: Structure, rows: Block, owners: Owners, weights: PairWeights
    ) -> CrossedProducts:
        groupings = zip(_views(structure, rows), owners.of_level_blocks, strict=True)
        parts = [
            _ELIMINATION.information_of_predictors(
                view,
                alone,
                Owners(owners.of_dense_block, (of_terms,), view.eliminated_levels),
                weights,
            )
            for (view, alone), of_terms in groupings
        ]
        return _linked(structure, rows, parts, weights, owners.of_level_blocks)

    def information_with_constants(
        self, structure: Structure, rows: Block, weights: Matrix, constants: ConstantProducts
    ) -> CrossedProducts:
        parts = [
            _ELIMINATION.information_with_constants(*view, weights, constants)
            for view in _views(structure, rows)
        ]
        return _linked(structure, rows, parts, {(0, 0): weights}, None)


def _by_elimination(layout: Layout) -> Structure:
    return Structure.eliminating(layout, False, _ELIMINATION.chain(layout))


def _views(structure: Structure, rows: Block) -> Iterator[tuple[Structure, Block]]:
    """Yield the structure and the rows that each crossed grouping would have alone."""
    for grouping, group in zip(structure.eliminated, rows.groups, strict=True):
        yield structure.with_only(grouping), replace(rows, groups=(group,))


def _linked(
    structure: Structure,
    rows: Block,
    parts: Sequence[CrossProducts],
    weights: PairWeights,
    predictors: Sequence[Indices] | None,
) -> CrossedProducts:
    """Add the links between each pair of groupings. `predictors` has that of each one's terms."""
    # It is imported here so that other models don't load SciPy's sparse matrices.
    from linbayes.core.factors.iterative.products import CrossedProducts

    if predictors is None:
        predictors = [np.zeros(group.z.shape[1], np.intp) for group in rows.groups]
    groupings = zip(rows.groups, structure.eliminated_levels, predictors, strict=True)
    links = (_link(*pair, weights) for pair in combinations(groupings, 2))
    first, *others = parts
    zeroed = (replace(part, dense_block=np.zeros_like(part.dense_block)) for part in others)
    return CrossedProducts((first, *zeroed), tuple(links))


def _link(
    first: tuple[LevelRows, int, Indices],
    second: tuple[LevelRows, int, Indices],
    weights: PairWeights,
) -> SparseStack:
    """Return ZₐᵀWZᵦ, given each grouping's rows, number of levels and terms' predictors."""
    from scipy.sparse import csr_array

    (left, n_left, of_left), (right, n_right, of_right) = first, second
    values, down, across = [], [], []
    for (i, a), (j, b) in product(enumerate(of_left), enumerate(of_right)):
        if (weight := weights.get((a, b), weights.get((b, a)))) is not None:
            values.append(weight * (left.z[:, i] * right.z[:, j]))
            down.append(left.codes + i * n_left)
            across.append(right.codes + j * n_right)
    shape = len(of_left) * n_left, len(of_right) * n_right
    if not values:
        return SparseStack((csr_array(shape),) * len(next(iter(weights.values()))))
    places = np.concatenate(down, dtype=np.int32), np.concatenate(across, dtype=np.int32)
    return SparseStack(tuple(csr_array((row, places), shape=shape) for row in np.hstack(values)))
