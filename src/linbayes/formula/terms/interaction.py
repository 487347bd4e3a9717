"""Products of terms, coded to full rank: which columns each needs, given those before it."""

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
"""Some numeric factors, times the non-baseline levels of some categorical ones."""


@dataclass(frozen=True)
class Piece:
    """A run of design columns: every combination of its factors' columns, the first fastest."""

    owner: Factors
    factors: Factors
    reduced: frozenset[Term]  # the categories that lack their baseline's column
    start: int

    @cached_property
    def widths(self) -> list[int]:
        return [
            factor.width - 1 if factor in self.reduced else factor.width for factor in self.factors
        ]

    @cached_property
    def size(self) -> int:
        return math.prod(self.widths)

    @cached_property
    def numeric(self) -> Factors:
        return tuple(factor for factor in self.factors if not factor.levels)

    def places(self) -> dict[Term, Indices]:
        """For each factor, which of its own columns each of the piece's columns uses."""
        found = np.unravel_index(np.arange(self.size), self.widths, order="F")
        return dict(zip(self.factors, found, strict=True))

    def names(self) -> list[str]:
        choices = [
            [f"{f.node.name}[T.{level}]" for level in f.levels[1:]]
            if f in self.reduced
            else f.names()
            for f in self.factors
        ]
        return [":".join(reversed(parts)) for parts in product(*reversed(choices))]

    def entries(self, chunk: Chunk, found: Mapping[Term, Entries]) -> Entries:
        """From the entries of its factors."""
        (values, places, low), *others = (self._coded(f, found[f]) for f in self.factors)
        for at, (own, own_places, _) in enumerate(others, 1):
            size, stride = own.shape[1] * values.shape[1], math.prod(self.widths[:at])
            with np.errstate(over="ignore", invalid="ignore"):
                values = (own[:, :, None] * values[:, None, :]).reshape(-1, size)
            evaluate.require_finite(self.factors[at].node, values, chunk)
            places = (stride * own_places[:, :, None] + places[:, None, :]).reshape(-1, size)
        return Entries(values, places, None if others else low)

    def _coded(self, factor: Term, own: Entries) -> Entries:
        if factor not in self.reduced:
            return own
        return Entries(np.where(own.places > 0, own.values, 0.0), np.maximum(own.places - 1, 0))


def subsets(factors: Sequence[Term]) -> list[frozenset[Term]]:
    return [frozenset(s) for size in range(len(factors) + 1) for s in combinations(factors, size)]


def name_of(term: Factors) -> str:
    return ":".join(factor.node.name for factor in term)


def code_terms(terms: Sequence[Factors], intercept: bool) -> list[Piece]:
    """A term spans one atom for each subset of its categorical factors. Code each atom once."""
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
    """Join a part, and the same part times a factor's other levels, into that factor in full."""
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
