"""This module codes products of terms to full rank, with treatment contrasts where needed.

Each term gets only the columns that the terms before it don't already span.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, product

import numpy as np

from linbayes.common.arrays import Indices
from linbayes.common.columns import Chunk
from linbayes.errors import InputError
from linbayes.formula import evaluate
from linbayes.formula.terms.term import Entries, Term

MAX_DESIGN_COLUMNS = 50_000

Factors = tuple[Term, ...]
Atom = tuple[frozenset[Term], frozenset[Term]]
"""An atom is some numeric factors, times the non-baseline levels of some categorical ones."""


@dataclass(frozen=True)
class Piece:
    """A piece is a run of design columns, one for each combination of its factors' columns.

    The first factor's columns change fastest.
    """

    owner: Factors  # the term that it codes, or codes a part of
    factors: Factors
    reduced: frozenset[Term]  # the categories that lack their baseline's column
    start: int  # the place of its first column in the design

    @cached_property
    def widths(self) -> list[int]:
        return [
            factor.width - 1 if factor in self.reduced else factor.width for factor in self.factors
        ]

    @cached_property
    def size(self) -> int:
        return math.prod(self.widths)

    @cached_property
    def indexed(self) -> bool:
        """Whether a row fills only some of its columns."""
        return any(factor.indexed for factor in self.factors)

    @cached_property
    def numeric(self) -> Factors:
        return tuple(factor for factor in self.factors if not factor.levels)

    def places(self) -> dict[Term, Indices]:
        """Return, for each factor, which of its columns each of the piece's columns uses."""
        indices = np.unravel_index(np.arange(self.size), self.widths, order="F")
        return dict(zip(self.factors, indices, strict=True))

    def names(self) -> list[str]:
        """Name the piece's columns. A contrast with the baseline is written as g[T.level]."""
        choices = [
            [f"{factor.node.name}[T.{level}]" for level in factor.levels[1:]]
            if factor in self.reduced
            else factor.names()
            for factor in self.factors
        ]
        return [":".join(reversed(parts)) for parts in product(*reversed(choices))]

    def entries(self, chunk: Chunk, by_factor: Mapping[Term, Entries]) -> Entries:
        """Multiply the factors' entries together, as a row-wise Kronecker product."""
        if len(self.factors) == 1:
            return self._coded(self.factors[0], by_factor[self.factors[0]])
        (values, places, _), *others = (self._coded(f, by_factor[f]) for f in self.factors)
        for at, (next_values, next_places, _) in enumerate(others, 1):
            size = next_values.shape[1] * values.shape[1]
            stride = math.prod(self.widths[:at])
            with np.errstate(over="ignore", invalid="ignore"):
                values = (next_values[:, :, None] * values[:, None, :]).reshape(-1, size)
            evaluate.require_finite(self.factors[at].node, values, chunk)
            places = (stride * next_places[:, :, None] + places[:, None, :]).reshape(-1, size)
        return Entries(values, places)

    def _coded(self, factor: Term, entries: Entries) -> Entries:
        """Drop the baseline's column from a factor's entries, if this piece lacks it."""
        if not self.reduced or factor not in self.reduced:
            return entries
        return Entries(
            np.where(entries.places > 0, entries.values, 0.0), np.maximum(entries.places - 1, 0)
        )


def subsets(factors: Sequence[Term]) -> list[frozenset[Term]]:
    """List every subset of the factors, from the empty one up."""
    return [frozenset(s) for size in range(len(factors) + 1) for s in combinations(factors, size)]


def name_of(term: Factors) -> str:
    return ":".join(factor.node.name for factor in term)


def code_terms(terms: Sequence[Factors], intercept: bool) -> list[Piece]:
    """Lay out the terms as pieces, so that each atom is coded by the first term to span it.

    A term spans one atom for each subset of its categorical factors.
    """
    covered: set[Atom] = {(frozenset(), frozenset())} if intercept else set()
    pieces: list[Piece] = []
    start = 0
    for term in terms:
        grouping = [factor for factor in term if factor.levels]
        numeric = frozenset(term) - set(grouping)
        needed = [subset for subset in subsets(grouping) if (numeric, subset) not in covered]
        covered.update((numeric, subset) for subset in needed)
        for full, reduced in _absorb(needed, grouping):
            factors = tuple(f for f in term if f in numeric or f in full or f in reduced)
            pieces.append(Piece(term, factors, reduced, start))
            start += pieces[-1].size
        if start > MAX_DESIGN_COLUMNS or len(covered) > 4 * MAX_DESIGN_COLUMNS:
            raise InputError(
                f"With {name_of(term)}, the design passes the limit of {MAX_DESIGN_COLUMNS:,} "
                "columns. Use fewer interactions or levels."
            )
    return pieces


def _absorb(needed: list[frozenset[Term]], grouping: list[Term]) -> list[Atom]:
    """Merge atoms into as few pieces as will join, each as its (full, reduced) categories.

    A part, and the same part times a category's contrasts, join into that part times all of the
    category's levels.
    """
    parts: dict[Atom, None] = {}
    for subset in needed:
        full: frozenset[Term] = frozenset()
        while True:
            joins = (f for f in reversed(grouping) if f in subset and (full, subset - {f}) in parts)
            if (factor := next(joins, None)) is None:
                break
            del parts[full, subset - {factor}]
            full, subset = full | {factor}, subset - {factor}
        parts[full, subset] = None
    return list(parts)
