"""This module splits the design's columns into atoms, for tests of whole terms.

An atom is a product of numbers and of some categories' contrasts with their baselines. The atoms
that a term spans are the same however its categories are coded.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from linbayes.common.arrays import Matrix
from linbayes.formula.terms.coding import Coding
from linbayes.formula.terms.interaction import Atom, Factors, subsets


def atoms_of(term: Factors) -> set[Atom]:
    """Return the atoms that a term spans, one for each subset of its categories."""
    grouping = [factor for factor in term if factor.levels]
    return {(frozenset(term) - set(grouping), subset) for subset in subsets(grouping)}


def atomic_rows(coding: Coding) -> tuple[list[Atom], Matrix]:
    """Return linear combinations of the slopes, by row, and the atom that each belongs to.

    The matrix is (slopes, slopes). Where a category has all of its levels' columns, they become the
    first level and each other's difference from it.
    """
    atoms: list[Atom] = []
    rows = np.eye(len(coding.names))
    for piece in (piece for piece in coding.pieces if piece.size):
        places = piece.places()
        columns = piece.start + np.arange(piece.size)
        full = [f for f in piece.factors if f.levels and f not in piece.reduced]
        for factor in full:
            stride = math.prod(piece.widths[: piece.factors.index(factor)])
            later = places[factor] > 0
            rows[columns[later]] -= rows[(columns - stride * places[factor])[later]]
        atoms += [
            (frozenset(piece.numeric), piece.reduced | {f for f in full if places[f][at]})
            for at in range(piece.size)
        ]
    return atoms, rows


def type_two(coding: Coding, terms: Sequence[Factors]) -> Iterator[tuple[Matrix, Matrix]]:
    """Yield each term's type II hypothesis, as two matrices of combinations of the slopes.

    The first is what the term adds to the terms that don't contain it, and is tested. The second is
    what only the terms that contain it add, and is taken to be zero in that test.
    """
    atoms, rows = atomic_rows(coding)
    for term in terms:
        others = (other for other in coding.terms if not set(term) <= set(other))
        adjusted_for = set().union(*map(atoms_of, others))
        term_atoms = atoms_of(term)
        free = np.array([atom not in adjusted_for for atom in atoms])
        tested = np.array([atom in term_atoms for atom in atoms])
        yield rows[free & tested], rows[free & ~tested]
