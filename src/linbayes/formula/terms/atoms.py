"""The design's columns in parts that no coding changes, for tests of whole terms."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from linbayes.common.arrays import Matrix
from linbayes.formula.terms.coding import Coding
from linbayes.formula.terms.interaction import Atom, Factors, subsets


def atoms_of(term: Factors) -> set[Atom]:
    grouping = [factor for factor in term if factor.levels]
    return {(frozenset(term) - set(grouping), subset) for subset in subsets(grouping)}


def atomic_rows(coding: Coding) -> tuple[list[Atom], Matrix]:
    """Sums of the slopes, by row, each of which belongs to one atom.

    Where a category has all of its levels' columns, they become the first and the differences.
    """
    atoms: list[Atom] = []
    rows = np.eye(len(coding.names))
    for piece in (piece for piece in coding.pieces if piece.size):
        places, own = piece.places(), piece.start + np.arange(piece.size)
        full = [f for f in piece.factors if f.levels and f not in piece.reduced]
        for factor in full:
            stride = math.prod(piece.widths[: piece.factors.index(factor)])
            later = places[factor] > 0
            rows[own[later]] -= rows[(own - stride * places[factor])[later]]
        atoms += [
            (frozenset(piece.numeric), piece.reduced | {f for f in full if places[f][at]})
            for at in range(piece.size)
        ]
    return atoms, rows


def type_two(coding: Coding, terms: Sequence[Factors]) -> Iterator[tuple[Matrix, Matrix]]:
    """For each term: what it adds to the others that don't contain it, and what is left out."""
    atoms, rows = atomic_rows(coding)
    for term in terms:
        others = (other for other in coding.terms if not set(term) <= set(other))
        before = set().union(*map(atoms_of, others))
        own = atoms_of(term)
        free = np.array([atom not in before for atom in atoms])
        tested = np.array([atom in own for atom in atoms])
        yield rows[free & tested], rows[free & ~tested]
