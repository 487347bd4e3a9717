"""Rearranging a fit's sums, once further rows have broken its nesting or added many levels.

The cross-products by innermost level hold all that is known of the outer groupings, so they give
those groupings' rows and columns of the dense block exactly.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import combinations, pairwise

import numpy as np

from linbayes.common.arrays import Indices, Rows
from linbayes.core.factors.cholesky.cross_products import CrossProducts, LevelProducts
from linbayes.core.factors.iterative.kind import IterativeKind
from linbayes.core.factors.level_sums import LevelSums
from linbayes.core.factors.protocol import Information
from linbayes.core.factors.registry import structure_for
from linbayes.core.factors.structure import Structure
from linbayes.core.linalg.stacks import SparseStack, stack_of
from linbayes.core.summaries.layout import Layout
from linbayes.errors import InputError, listing


def rearranged(sums: LevelSums, layout: Layout) -> LevelSums:
    """Return the same sums in a structure that suits the layout of all the rows."""
    old, iterative = sums.structure, IterativeKind()
    if old.kind != "elimination" or not iterative.suits(layout):
        return _unnested(sums, layout)
    assert isinstance(sums.cross, CrossProducts)
    fresh = structure_for(layout, False, kind="iterative")
    new = replace(fresh, n_columns=old.n_columns, n_levels=old.n_levels)
    return replace(sums, structure=new, cross=_crossed(sums.cross, old, new))


def _crossed(cross: CrossProducts, old: Structure, new: Structure) -> Information:
    """Cut the products of all the coefficients into the parts that an iterative factor keeps."""
    from linbayes.core.factors.iterative.products import CrossedProducts

    every = replace(old, eliminated=(), outer_levels=())
    assert cross.level_blocks is not None
    change = _to_dense_block(old, every)
    whole = change @ _whole(cross, cross.level_blocks) @ change.T
    places = {grouping: np.r_[place] for grouping, place in every.dense_places.items()}
    dense = np.concatenate([np.arange(old.n_columns), *(places[g] for g in new.dense_places)])
    parts: list[CrossProducts] = []
    for grouping in new.eliminated:
        by_term = places[grouping].reshape(old.n_terms[grouping], -1)
        within = np.array([[whole[a, b] for b in by_term] for a in by_term])
        coupling = stack_of(whole[dense][:, places[grouping]], sparse=new.sparse)
        own = whole[dense][:, dense].toarray() * (not parts)
        parts.append(CrossProducts(own[None], LevelProducts(within[None], coupling)))
    pairs = combinations(new.eliminated, 2)
    links = (SparseStack((whole[places[a]][:, places[b]].sorted_indices(),)) for a, b in pairs)
    return CrossedProducts(tuple(parts), tuple(links))


def _unnested(sums: LevelSums, layout: Layout) -> LevelSums:
    """Return the same sums, with a chain of only the groupings that the layout still nests."""
    old = sums.structure
    if not old.outer_levels:
        return sums
    nesting = layout.nesting()
    chain = [old.eliminated[0]]
    for grouping in old.eliminated[1:]:
        if (chain[-1], grouping) in nesting:
            chain.append(grouping)
    if len(chain) == len(old.eliminated):
        return sums
    outer_levels = tuple(_reached(old, inner, outer) for inner, outer in pairwise(chain))
    new = replace(old, eliminated=tuple(chain), outer_levels=outer_levels, sparse=True)
    try:
        structure_for(layout, False, like=new)
    except InputError as error:
        crossed = listing(layout.groups[g].name for g in old.eliminated if g not in chain)
        raise InputError(
            f"In the earlier rows each level of {layout.groups[chain[0]].name} lay within one of "
            f"{crossed}. The new rows cross them, and an update can't hold so many crossed levels. "
            "Refit on all the rows."
        ) from error
    assert isinstance(sums.cross, CrossProducts)
    return replace(sums, structure=new, cross=_moved_out(sums.cross, old, new))


def _reached(structure: Structure, inner: int, outer: int) -> Indices:
    """Return, for each level of one eliminated grouping, its level of a later one."""
    levels = np.arange(structure.n_levels[inner])
    first, last = map(structure.eliminated.index, (inner, outer))
    for step in structure.outer_levels[first:last]:
        levels = step[levels]
    return levels


def _to_dense_block(old: Structure, new: Structure) -> Rows:
    """Map the old dense columns, and each term at each innermost level, to the new dense ones."""
    from scipy.sparse import csr_array

    targets = [np.arange(old.n_columns)]
    targets += (np.r_[new.dense_places[grouping]] for grouping in old.dense_places)
    for grouping, term in _eliminated_terms(old):
        if grouping in new.eliminated:
            targets.append(np.full(old.n_innermost_levels, -1))
        else:
            start = new.dense_places[grouping].start + term * old.n_levels[grouping]
            targets.append(start + _reached(old, old.eliminated[0], grouping))
    target = np.concatenate(targets)
    moving = np.flatnonzero(target >= 0)
    return csr_array((np.ones(len(moving)), (target[moving], moving)), (new.width, len(target)))


def _eliminated_terms(structure: Structure) -> list[tuple[int, int]]:
    return [(g, term) for g in structure.eliminated for term in range(structure.n_terms[g])]


def _moved_out(cross: CrossProducts, old: Structure, new: Structure) -> CrossProducts:
    """Move the groupings that the new structure doesn't eliminate to its dense block."""
    n_terms, n_levels = old.eliminated_shape
    kept = [at for at, (g, _) in enumerate(_eliminated_terms(old)) if g in new.eliminated]
    change = _to_dense_block(old, new)
    assert cross.level_blocks is not None
    rows = change @ _whole(cross, cross.level_blocks)
    columns = old.width + np.arange(n_terms * n_levels).reshape(n_terms, n_levels)[kept].ravel()
    levels = LevelProducts(
        cross.level_blocks.within[:, kept][:, :, kept], stack_of(rows[:, columns], sparse=True)
    )
    return CrossProducts((rows @ change.T).toarray()[None], levels)


def _whole(cross: CrossProducts, levels: LevelProducts) -> Rows:
    """Return one node's products as a sparse matrix, with a column for each term at each level."""
    from scipy.sparse import block_array, csr_array, diags_array

    within = block_array([list(map(diags_array, row)) for row in levels.within[0]])
    coupling = csr_array(levels.coupling[0])
    blocks = [[csr_array(cross.dense_block[0]), coupling], [coupling.T, within]]
    return block_array(blocks, format="csr")
