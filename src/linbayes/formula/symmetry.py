"""Each term's effects with no baseline, so that a default prior can treat levels alike."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np

from linbayes.core.arrays import Array, Indices
from linbayes.core.layout import TermGroup
from linbayes.formula.coding import Atom, Piece, numeric_width
from linbayes.formula.expressions import Node
from linbayes.formula.parser import Term


def has_group(term: Term, levels: Mapping[Node, Sequence[str]]) -> bool:
    return any(factor in levels or factor.op == "poly" for factor in term)


def term_groups(
    terms: Sequence[Term], pieces: Sequence[Piece], levels: Mapping[Node, Sequence[str]]
) -> tuple[TermGroup, ...]:
    owners: dict[Atom, Piece] = {}
    for piece in pieces:
        for subset in _subsets(tuple(piece.full)):
            owners[frozenset(piece.numeric), piece.reduced | subset] = piece
    groups = [_group(term, owners, levels) for term in terms if has_group(term, levels)]
    # A numeric term keeps its own effect where an interaction with a category also reaches it.
    reached = {int(column) for group in groups for column in group.columns}
    plain = (term for term in terms if not has_group(term, levels))
    groups += [
        _group(t, owners, levels)
        for t in plain
        if owners[frozenset(t), frozenset()].start in reached
    ]
    return tuple(group for group in groups if len(group.columns))


def _subsets(factors: Term) -> list[frozenset[Node]]:
    return [frozenset(s) for size in range(len(factors) + 1) for s in combinations(factors, size)]


def _places(factors: Term, widths: Sequence[int]) -> dict[Node, Indices]:
    found = np.unravel_index(np.arange(math.prod(widths)), widths) if factors else ()
    return dict(zip(factors, found, strict=True))


def _group(
    term: Term, owners: Mapping[Atom, Piece], levels: Mapping[Node, Sequence[str]]
) -> TermGroup:
    """A cell's indicator is a sum over atoms: for each factor, "is the baseline" or a contrast."""
    grouping = tuple(factor for factor in term if factor in levels)
    numeric = tuple(factor for factor in term if factor not in levels)
    counts, widths = [len(levels[f]) for f in grouping], [numeric_width(f) for f in numeric]
    cell_levels, numeric_places = _places(grouping, counts), _places(numeric, widths)
    n_cells, n_numeric = math.prod(counts), math.prod(widths)
    effects: dict[Piece, Array] = {}
    alone: dict[Piece, Array] = {}
    for subset in _subsets(grouping):
        piece = owners.get((frozenset(numeric), subset))
        if piece is None or not piece.size:  # the intercept, which has a prior of its own
            continue
        places = piece.places()
        same_numeric, in_cell = np.ones((piece.size, n_numeric)), np.ones((piece.size, n_cells))
        for factor in numeric:
            same_numeric *= places[factor][:, None] == numeric_places[factor]
        for factor in grouping:
            at_baseline = cell_levels[factor] == 0
            if factor in subset:
                level = (places[factor] + (factor in piece.reduced))[:, None]
                in_cell *= (level > 0) * (1.0 * (level == cell_levels[factor]) - at_baseline)
            else:
                in_cell *= at_baseline
        effects[piece] = effects.get(piece, 0.0) + same_numeric[:, :, None] * in_cell[:, None, :]
        if not subset:
            alone[piece] = same_numeric
    if not effects:
        return TermGroup(np.zeros(0, np.intp), np.zeros((0, 0)), np.zeros((0, 1, n_cells)), False)
    combos = np.vstack([alone.get(piece, np.zeros((piece.size, n_numeric))) for piece in effects])
    return TermGroup(
        np.concatenate([np.arange(piece.start, piece.start + piece.size) for piece in effects]),
        combos if numeric else combos[:, :0],
        np.concatenate(list(effects.values())),
        any(factor.op == "poly" for factor in numeric),
    )
