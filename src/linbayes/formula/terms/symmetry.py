"""Each term's effects with no baseline, so that a default prior can treat levels alike."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from linbayes.core.linalg.arrays import Array, Indices
from linbayes.core.summaries.layout import TermPrior
from linbayes.formula.terms.interaction import Atom, Factors, Piece, name_of, subsets
from linbayes.formula.terms.term import Term


def has_own_prior(term: Factors) -> bool:
    return any(factor.levels or factor.whitened for factor in term)


def term_priors(terms: Sequence[Factors], pieces: Sequence[Piece]) -> tuple[TermPrior, ...]:
    owners: dict[Atom, Piece] = {}
    for piece in pieces:
        for subset in subsets([f for f in piece.factors if f.levels and f not in piece.reduced]):
            owners[frozenset(piece.numeric), piece.reduced | subset] = piece
    priors = [_prior(term, owners) for term in terms if has_own_prior(term)]
    # A numeric term keeps its own effect where an interaction with a category also reaches it.
    reached = {int(column) for prior in priors for column in prior.columns}
    plain = (term for term in terms if not has_own_prior(term))
    priors += [
        _prior(t, owners) for t in plain if owners[frozenset(t), frozenset()].start in reached
    ]
    return tuple(prior for prior in priors if len(prior.columns))


def _places(factors: Factors, widths: Sequence[int]) -> dict[Term, Indices]:
    found = np.unravel_index(np.arange(math.prod(widths)), widths) if factors else ()
    return dict(zip(factors, found, strict=True))


def _prior(term: Factors, owners: Mapping[Atom, Piece]) -> TermPrior:
    """A cell's indicator is a sum over atoms: for each factor, "is the baseline" or a contrast."""
    grouping = tuple(factor for factor in term if factor.levels)
    numeric = tuple(factor for factor in term if not factor.levels)
    counts, widths = [f.width for f in grouping], [f.width for f in numeric]
    cell_levels, numeric_places = _places(grouping, counts), _places(numeric, widths)
    n_cells, n_numeric = math.prod(counts), math.prod(widths)
    effects: dict[Piece, Array] = {}
    alone: dict[Piece, Array] = {}
    for subset in subsets(grouping):
        piece = owners.get((frozenset(numeric), subset))
        if piece is None or not piece.size:  # the intercept, which has a prior of its own
            continue
        places = piece.places()
        same_numeric, in_cell = np.ones((piece.size, n_numeric)), np.ones((piece.size, n_cells))
        for factor in numeric:
            same_numeric[places[factor][:, None] != numeric_places[factor]] = 0.0
        for factor in grouping:
            at_baseline = cell_levels[factor] == 0
            if factor in subset:
                level = places[factor][:, None]
                if factor in piece.reduced:
                    level = level + 1
                contrast = np.select([at_baseline, level == cell_levels[factor]], [-1.0, 1.0], 0.0)
                in_cell *= np.where(level > 0, contrast, 0.0)
            else:
                in_cell = np.where(at_baseline, in_cell, 0.0)
        effects[piece] = effects.get(piece, 0.0) + same_numeric[:, :, None] * in_cell[:, None, :]
        if not subset:
            alone[piece] = same_numeric
    if not effects:
        return TermPrior(
            np.zeros(0, np.intp), np.zeros((0, 0)), np.zeros((0, 1, n_cells)), False, ""
        )
    combos = np.vstack([alone.get(piece, np.zeros((piece.size, n_numeric))) for piece in effects])
    return TermPrior(
        np.concatenate([np.arange(piece.start, piece.start + piece.size) for piece in effects]),
        combos if numeric else combos[:, :0],
        np.concatenate(list(effects.values())),
        any(factor.whitened for factor in numeric),
        name_of(term),
    )
