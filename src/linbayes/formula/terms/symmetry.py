"""This module describes each term's effects without reference to a baseline or an origin.

The default prior is built on these, so that it depends on neither.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import cache, partial

import numpy as np

from linbayes.common.arrays import Array, Indices
from linbayes.core.summaries.layout import NumericFactor, TermEffects, TermPrior
from linbayes.formula.terms.interaction import Atom, Factors, Piece, name_of, subsets
from linbayes.formula.terms.term import Term


def with_own_priors(terms: Sequence[Factors], intercept: bool) -> list[Factors]:
    """Select the terms whose default prior is more than one sd for each of their columns."""
    plain = [term for term in terms if all(f.levels or not f.indexed for f in term)]  # no smooths
    plain = [term for term in plain if not term[0].node.is_penalised]
    if not intercept and any(not numbers_of(term) for term in plain):
        return plain  # a category stands in for the intercept, so numbers are centred through it
    repeats = Counter(_sources(term) for term in plain if len(term) == 1)
    return [
        term
        for term in plain
        if len(term) > 1 or term[0].levels or term[0].whitened or repeats[_sources(term)] > 1
    ]


def term_priors(
    terms: Sequence[Factors], pieces: Sequence[Piece], intercept: bool
) -> tuple[TermPrior, ...]:
    """Describe these terms of a design, each with the lower terms that centring it would bring."""
    owners = atom_owners(pieces)
    spanned = {*owners, (frozenset(), frozenset())} if intercept else set(owners)
    effects = cache(partial(effects_of, owners=owners))

    @cache
    def located(factor: Term) -> NumericFactor:
        """Describe a number by the smallest product in the design that tells its centre."""
        rests = (numbers - {factor} for numbers, _ in owners if factor in numbers)
        smallest = min((rest for rest in rests if not rest or spans(spanned, rest, ())), key=len)
        others = _by_name(tuple(smallest))
        return NumericFactor(
            factor.width, effects((factor, *others), ()), effects(others, ()) if others else None
        )

    def described(term: Factors) -> TermPrior:
        """Describe one term, expanded over each subset of the numbers that can be centred."""
        numbers = numbers_of(term)
        grouping = _by_name(tuple(factor for factor in term if factor.levels))
        centred = [f for f in numbers if spans(spanned, frozenset(numbers) - {f}, grouping)]
        expansion = {
            frozenset(map(numbers.index, left_out)): effects(
                tuple(f for f in numbers if f not in left_out), grouping
            )
            for left_out in subsets(centred)
            if spans(spanned, frozenset(numbers) - left_out, grouping)
        }
        return TermPrior(
            name_of(term),
            tuple(located(f) if f in centred else NumericFactor(f.width) for f in numbers),
            expansion,
            frozenset(factor.node.name for factor in grouping),
            _sources(term),
            any(factor.basis for factor in numbers),
            any(factor.whitened for factor in numbers),
        )

    return tuple(described(term) for term in terms if all(factor.width for factor in term))


def atom_owners(pieces: Sequence[Piece]) -> dict[Atom, Piece]:
    """Find the piece whose columns span each atom of the design."""
    return {
        (frozenset(piece.numeric), piece.reduced | subset): piece
        for piece in pieces
        for subset in subsets([f for f in piece.factors if f.levels and f not in piece.reduced])
    }


def spans(atoms: Collection[Atom], numbers: frozenset[Term], grouping: Sequence[Term]) -> bool:
    """Say whether these atoms hold the product of the numbers in every cell of the categories."""
    return all((numbers, subset) in atoms for subset in subsets(grouping))


def numbers_of(term: Factors) -> Factors:
    """Return a term's factors that are not categories."""
    return tuple(factor for factor in term if not factor.levels)


def _sources(term: Factors) -> frozenset[frozenset[str]]:
    """Return, for each of a term's numbers, the data's columns that it is made from."""
    return frozenset(frozenset(factor.node.columns()) for factor in numbers_of(term))


def _by_name(factors: Factors) -> Factors:
    return tuple(sorted(factors, key=lambda factor: factor.node.text))


def _places(factors: Factors, widths: Sequence[int]) -> dict[Term, Indices]:
    """Return each factor's column in every combination of columns, the last changing fastest."""
    indices = np.unravel_index(np.arange(math.prod(widths)), widths) if factors else ()
    return dict(zip(factors, indices, strict=True))


def effects_of(numeric: Factors, grouping: Factors, owners: Mapping[Atom, Piece]) -> TermEffects:
    """Write a product of numbers, in each cell of some categories, in the design's columns.

    A cell's indicator is a sum over atoms, one for each subset of the categories. Those in the
    subset enter by a contrast with their baseline, and the others only at their baseline.
    """
    counts = [factor.width for factor in grouping]
    widths = [factor.width for factor in numeric]
    cell_levels, numeric_places = _places(grouping, counts), _places(numeric, widths)
    n_cells, n_numeric = math.prod(counts), math.prod(widths)
    effects: dict[Piece, Array] = {}
    alone: dict[Piece, Array] = {}
    for subset in subsets(grouping):
        piece = owners.get((frozenset(numeric), subset))
        if piece is None or not piece.size:  # the intercept, which has a prior of its own
            continue
        places = piece.places()
        same_numeric = np.ones((piece.size, n_numeric))
        in_cell = np.ones((piece.size, n_cells))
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
        return TermEffects(
            np.zeros(0, np.intp), np.zeros((0, n_numeric)), np.zeros((0, n_numeric, n_cells))
        )
    return TermEffects(
        np.concatenate([np.arange(piece.start, piece.start + piece.size) for piece in effects]),
        np.vstack([alone.get(piece, np.zeros((piece.size, n_numeric))) for piece in effects]),
        np.concatenate(list(effects.values())),
    )
