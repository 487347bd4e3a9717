"""Finding, from the rows, the groupings whose every level lies within one level of another.

Such a chain is eliminated level by level, as if it had been written a/b. That changes the cost of a
fit, and not its model.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np

from linbayes.common.arrays import Indices
from linbayes.common.columns import Chunk
from linbayes.formula import evaluate
from linbayes.formula.design import Design
from linbayes.formula.knots import Counts
from linbayes.formula.terms.group import Levels
from linbayes.formula.terms.series import Times
from linbayes.model.data.complete_rows import UsableRows

_GLANCE = 4096  # rows, among which crossed groupings nearly always contradict a nesting

_Pair: TypeAlias = tuple[Levels, Levels]  # the inner grouping, and the outer
_Nests: TypeAlias = dict[tuple[str, str], Indices]
"""By the texts of the pairs that no row contradicts: each inner level's outer one, or -1."""


def with_nesting(design: Design, rows: UsableRows) -> Design:
    """Return the design with the nesting that these rows have, whatever it had before."""
    return _with_nests(design, _found(design, rows, _candidates(design)))


def with_nesting_kept(design: Design, rows: UsableRows) -> Design:
    """Return the design with as much of its nesting as these further rows keep to."""
    pairs, earlier = [], {}
    for inner, outer in _pairs(design):
        if (levels := design.nesting.get(inner.node.text, {}).get(outer.node.text)) is not None:
            pairs.append((inner, outer))
            n_new = len(inner.levels) - len(levels)
            earlier[_key(inner, outer)] = np.pad(levels, (0, n_new), constant_values=-1)
    return _with_nests(design, _merged(earlier, _found(design, rows, pairs)))


def _key(inner: Levels, outer: Levels) -> tuple[str, str]:
    return inner.node.text, outer.node.text


def _pairs(design: Design) -> list[_Pair]:
    """List the pairs that are not written as nested. A series term stands for its series."""
    terms = [group.levels for group in design.groups]
    outers = [term for term in terms if not isinstance(term, Times)]
    series = [term.series for term in terms if isinstance(term, Times) and term.series]
    return [
        (inner, outer)
        for inner in dict.fromkeys([*outers, *series])
        for outer in outers
        if not set(outer.node.children) <= set(inner.node.children)
    ]


def _candidates(design: Design) -> list[_Pair]:
    """List the pairs that may be nested. Of two with as many levels, only one may be the inner."""
    places = {group.levels: at for at, group in enumerate(design.groups)}

    def fineness(grouping: Levels) -> tuple[int, int, int]:
        return len(grouping.levels), len(grouping.node.children), -places.get(grouping, -1)

    return [(inner, outer) for inner, outer in _pairs(design) if fineness(inner) > fineness(outer)]


def _found(design: Design, rows: UsableRows, pairs: Sequence[_Pair]) -> _Nests:
    if not pairs:
        return {}
    rows.keep()
    return rows.parts.fold(partial(_of_chunk, pairs, rows.row_counts(design)), _merged) or {}


def _of_chunk(pairs: Sequence[_Pair], counts: Counts, chunk: Chunk) -> _Nests:
    """Return the nests of one chunk. Its first rows are tried alone, with no look-up of labels."""
    if (weight := counts(chunk)) is not None:
        chunk = chunk.filter(weight > 0)
    first_rows, nests = chunk.take(slice(_GLANCE)), {}
    for pair in pairs:
        inner, outer = (
            evaluate.categories(term.node, first_rows, term.learned.extents, term.learned.kinds)
            for term in pair
        )
        if _outer_levels(inner.codes, outer.codes, len(inner.labels)) is None:
            continue
        (inner_codes, new_inner), (outer_codes, new_outer) = (t.labels_of(chunk) for t in pair)
        if new_inner or new_outer:  # a fold that keeps a model's levels may have other rows
            continue
        if (levels := _outer_levels(inner_codes, outer_codes, len(pair[0].levels))) is not None:
            nests[_key(*pair)] = levels
    return nests


def _outer_levels(inner: Indices, outer: Indices, n_levels: int) -> Indices | None:
    """Return each inner level's outer level, or None if one has rows in two."""
    levels = np.full(n_levels, -1, np.intp)
    levels[inner] = outer
    return levels if np.array_equal(levels[inner], outer) else None


def _merged(left: _Nests, right: _Nests) -> _Nests:
    both = ((key, levels, right[key]) for key, levels in left.items() if key in right)
    return {
        key: np.maximum(first, second)
        for key, first, second in both
        if ((first == second) | (np.minimum(first, second) < 0)).all()
    }


def _with_nests(design: Design, nests: _Nests) -> Design:
    """Record the nests. A level that a fold has no rows of may lie anywhere, so it goes last."""
    nesting: dict[str, dict[str, Indices]] = {}
    for (inner, outer), levels in nests.items():
        last = len(design.levels[outer]) - 1
        placed = np.where(levels < 0, last, levels)
        if placed.max() == last:  # a factor counts the outer levels by the last that it meets
            nesting.setdefault(inner, {})[outer] = placed
    return replace(design, nesting=nesting) if nesting or design.nesting else design
