"""Products of numbers that lie far from zero are fitted about their means, and reported raw.

lat:lon:g is all but a multiple of g, and cross-products of such columns lose their difference.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

import numpy as np

from linbayes.common.arrays import Matrix, kronecker
from linbayes.core.summaries.layout import Recoding
from linbayes.formula.expressions import Node
from linbayes.formula.terms.interaction import Factors, Piece, subsets
from linbayes.formula.terms.symmetry import atom_owners, effects_of, numbers_of, spans
from linbayes.formula.terms.term import Term


def movable(
    terms: Sequence[Factors], pieces: Sequence[Piece], fixed: Collection[Node]
) -> set[Term]:
    """Find the factors of interactions whose origin is no part of a model with an intercept."""
    spanned = {*atom_owners(pieces), (frozenset(), frozenset())}
    candidates = {f for term in terms if len(term) > 1 for f in term if f.degree}
    for term in terms:
        numbers = frozenset(numbers_of(term))
        grouping = [factor for factor in term if factor.levels]
        candidates -= {f for f in numbers if not spans(spanned, numbers - {f}, grouping)}
    return {factor for factor in candidates if factor.node not in fixed}


def with_origins(recoding: Recoding | None, pieces: Sequence[Piece]) -> Recoding | None:
    """Extend the recoding of lone polynomials to the pieces that hold a factor with an origin."""
    moved = [p for p in pieces if p.size and any(f.origin is not None for f in p.factors)]
    if not moved:
        return recoding
    size = 1 + max(piece.start + piece.size for piece in pieces)
    to_raw = np.eye(size)
    is_recoded = np.zeros(size, bool)
    if recoding is not None:
        to_raw[np.ix_(recoding.positions, recoding.positions)] = recoding.high
        is_recoded[recoding.positions] = True
    for piece in moved:
        columns = slice(1 + piece.start, 1 + piece.start + piece.size)
        to_raw[:, columns] = _in_raw_columns(piece, pieces, size)
        is_recoded |= to_raw[:, columns].any(axis=1)
    positions = np.flatnonzero(np.append(True, is_recoded[1:]))
    high = to_raw[np.ix_(positions, positions)]
    return Recoding(positions, high, np.zeros_like(high))


def _in_raw_columns(piece: Piece, pieces: Sequence[Piece], size: int) -> Matrix:
    """Write each of a piece's fitted columns in the raw ones, with the intercept first."""
    owners = atom_owners(pieces)
    places = piece.places()
    numbers = piece.numeric
    grouping = tuple(factor for factor in piece.factors if factor.levels)
    product, cell = np.zeros((2, piece.size), np.intp)
    for factor in numbers:
        product = product * factor.width + places[factor]
    for factor in grouping:
        cell = cell * factor.width + places[factor] + (factor in piece.reduced)
    raw = np.zeros((size, piece.size))
    for left_out in subsets([factor for factor in numbers if factor.origin is not None]):
        by_factor = [_binomials(f)[:1] if f in left_out else _binomials(f)[1:] for f in numbers]
        weights = kronecker(by_factor)[:, product]
        lower = effects_of(tuple(f for f in numbers if f not in left_out), grouping, owners)
        raw[1 + lower.columns] += np.einsum("ikj,kj->ij", lower.cells[:, :, cell], weights)
        if len(left_out) == len(numbers):  # the intercept is the cell of all the baselines
            raw[0] += weights[0] * (cell == 0)
    return raw


def _binomials(factor: Term) -> Matrix:
    """Return the coefficients of 1, x, x², ... (by row) in each (x - origin) ** j (by column)."""
    if factor.origin is None:
        return np.eye(factor.width + 1)[:, 1:]
    powers = range(factor.width + 1)
    origin = factor.origin
    rows = [[math.comb(j, i) * (-origin) ** max(j - i, 0) for j in powers[1:]] for i in powers]
    return np.array(rows)
