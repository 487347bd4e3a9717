"""The kind of factor that stacks the series on the same points, such as a trend and seasons."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from linbayes.common.arrays import Matrix
from linbayes.core.factors.cholesky.kinds import EliminationKind, lack_of_room
from linbayes.core.factors.owners import Owners
from linbayes.core.factors.protocol import ConstantProducts, PairWeights
from linbayes.core.factors.structure import Structure
from linbayes.core.linalg.shared_blocks import Pairs
from linbayes.core.priors.registry import process_of
from linbayes.core.summaries.blocks import Block, LevelRows
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.timeline import Timeline

if TYPE_CHECKING:
    from linbayes.core.factors.cholesky.cross_products import CrossProducts

# Elimination holds a square of the states at each level, which for so few costs little. It alone
# keeps a nested grouping out of the dense block, and a sparse coupling sparse.
_FEW_STATES = 3
_MOST_BESIDE = 500  # coefficients in the dense block, which cost as much as squares of more states
_EVEN_SPANS = 12  # of each of six lengths: one that starts a series, and one that doesn't


class KalmanKind(EliminationKind):
    """The factor that eliminates one stack of series by Kalman's filter, and is dense in the rest.

    Its cross-products are those of a lone grouping whose effects are the stack's readings. A model
    with no series is eliminated as usual. The methods are those of `FactorKind`.
    """

    def stack(self, layout: Layout) -> tuple[int, ...]:
        """Return the series with most effects that share their points and their predictor."""
        stacks: dict[tuple[str, str], list[int]] = {}
        for number, group in enumerate(layout.groups):
            if group.process:
                stacks.setdefault((group.points, group.term_labels[0]), []).append(number)
        return max(map(tuple, stacks.values()), key=lambda s: _n_effects(layout, s), default=())

    def suits(self, layout: Layout) -> bool:
        stack = self.stack(layout)
        n_states = sum(layout.groups[series].n_distinct_terms for series in stack)
        if n_states < 2:
            return False
        chain, alone = self.chain(layout), Structure.eliminating(layout, False, stack[:1])
        if len(stack) > 1 or stack[0] != chain[0]:
            return _n_effects(layout, stack) >= _n_effects(layout, chain)
        if n_states <= _FEW_STATES:
            return not alone.sparse
        return len(chain) == 1 or alone.width <= _MOST_BESIDE

    def structure(self, layout: Layout, sparse: bool, like: Structure | None) -> Structure:
        stack = self.stack(layout) if like is None else like.eliminated
        if not (stack and layout.groups[stack[0]].process):
            return super().structure(layout, sparse, like)
        loadings = tuple(tuple(process_of(layout.groups[s]).states.values()) for s in stack)
        structure = Structure.eliminating(layout, sparse, stack, loadings=loadings)
        if (refusal := lack_of_room(structure, layout)) is not None:
            raise refusal
        return replace(structure, n_uneven=_n_uneven(layout.groups[stack[0]].timeline))

    def information(
        self, structure: Structure, rows: Block, weights: Matrix | None
    ) -> CrossProducts:
        return _ELIMINATION.information(structure, _read(structure, rows), weights)

    def information_of_predictors(
        self, structure: Structure, rows: Block, owners: Owners, weights: PairWeights
    ) -> CrossProducts:
        if (readings := structure.readings) is not None:
            owners = replace(owners, of_level_blocks=(owners.of_level_blocks[0][readings.firsts],))
        rows = _read(structure, rows)
        return _ELIMINATION.information_of_predictors(structure, rows, owners, weights)

    def information_with_constants(
        self, structure: Structure, rows: Block, weights: Matrix, constants: ConstantProducts
    ) -> CrossProducts:
        rows = _read(structure, rows)
        return _ELIMINATION.information_with_constants(structure, rows, weights, constants)


_ELIMINATION = EliminationKind()


def _n_effects(layout: Layout, groupings: tuple[int, ...]) -> int:
    return sum(layout.groups[g].n_levels * len(layout.groups[g].terms) for g in groupings)


def _n_uneven(timeline: Timeline | None) -> int:
    """Count the distinct spans of every length that the filter builds, past those of even times."""
    from linbayes.core.factors.kalman.filter import SPAN

    if timeline is None:
        return 0
    distinct, kinds = np.unique(timeline.gaps, return_inverse=True)
    count, length = len(distinct), 1
    while length < SPAN and len(kinds) > 1:
        pairs = Pairs.of(kinds[:-1:2], kinds[1::2])
        count, kinds, length = count + len(pairs.firsts), pairs.kinds, 2 * length
    return max(count - _EVEN_SPANS, 0)


def _read(structure: Structure, rows: Block) -> Block:
    """Return arranged rows whose one grouping is the stack's readings."""
    if (readings := structure.readings) is None:
        return rows
    first = rows.groups[0]
    return replace(rows, groups=(LevelRows(first.codes, first.z[:, readings.firsts]),))
