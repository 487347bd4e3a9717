"""How rows load on the levels that a Cholesky factor has eliminated.

An effect leans on those of the levels that it lies within, so a row's loadings pass outwards along
a path of the tree. A new row may name another outer level than its inner one lies in, as a pupil
who has changed school does. It then has several paths, which join where they meet.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np

from linbayes.common.arrays import Array, Indices
from linbayes.core.factors.cholesky.elimination import LevelTree
from linbayes.core.factors.cholesky.level_blocks import Reading
from linbayes.core.linalg.chains import times, transposed_times
from linbayes.core.summaries.blocks import Block, LevelRows


class LevelLoadings(NamedTuple):
    """Some rows' loadings, each of shape (nodes, terms, rows)."""

    # A depth in the tree, the level that each row reads there, and its loadings on that level's z.
    carried: list[tuple[int, Indices, Array]]
    # On normals that are independent of the dense block's. The key says which normals they are.
    independent: dict[tuple[int, int, int], Array]


class _Path(NamedTuple):
    """The level that each row has reached, and what inner levels take from its weights."""

    start: int  # the depth at which the rows named a level of it
    levels: Indices
    taken: Array | None  # (nodes, terms of this and all outer groupings, rows)


def level_loadings(tree: LevelTree, rows: Block) -> LevelLoadings:
    """Return the rows' loadings on each eliminated grouping, from the innermost outwards."""
    result = LevelLoadings([], {})
    arriving: list[_Path] = []
    for depth, (block, group) in enumerate(zip(tree.blocks, rows.groups, strict=False)):
        size, marginal = group.z.shape[1], block.marginal
        paths, arriving = list(_joined(_Path(depth, group.codes, None), arriving)), []
        for start, levels, taken in paths:
            z = group.z.T[None] if start == depth else np.zeros((1, 1, 1))
            readings = [(levels, z if taken is None else z - taken[:, :size])]
            if not depth:
                levels, around = _around_new_times(rows, group)
                readings += around
            pairs = [
                (at, transposed_times(marginal.root.take(at, axis=3), w)) for at, w in readings
            ]
            result.carried.extend((depth, *pair) for pair in pairs)
            alone = block.independent_loadings(readings, [loadings for _, loadings in pairs])
            result.independent.update({(depth, start, k): part for k, part in enumerate(alone)})
            if depth < len(tree.outer_levels):
                moves = (times(marginal.to_outer.take(at, axis=3), w) for at, w in pairs)
                passed = reduce(operator.add, moves)
                passed = passed if taken is None else passed + taken[:, size:]
                arriving.append(_Path(start, tree.outer_levels[depth][levels], passed))
    return result


def _around_new_times(rows: Block, group: LevelRows) -> tuple[Indices, list[Reading]]:
    """Return a seen level of each row's series, and its readings of the points around its time."""
    levels = group.codes
    readings: list[Reading] = []
    for neighbours in (neighbours for neighbours in rows.between if neighbours.starts is None):
        readings += zip(neighbours.levels, neighbours.weights, strict=True)
        levels = np.where(neighbours.weights.any(axis=(0, 1, 2)), neighbours.levels[0], levels)
    return levels, readings


def _joined(named: _Path, arriving: list[_Path]) -> Iterator[_Path]:
    """Yield the paths, each row's weights moved to the latest path that has reached its level.

    Later paths come first. One that is left with no weights ends.
    """
    paths = [named, *arriving]
    while paths:
        path, *earlier = paths
        paths = []
        for other in earlier:
            assert other.taken is not None
            meets = other.levels == path.levels
            joining = other.taken if meets.all() else other.taken * meets
            path = path._replace(taken=joining if path.taken is None else path.taken + joining)
            if joining is not other.taken and (left := other.taken - joining).any():
                paths.append(other._replace(taken=left))
        yield path
