"""Full-rank coding: which columns each term needs, given the terms before it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, product

import numpy as np

from linbayes.core.arrays import Indices
from linbayes.errors import InputError
from linbayes.formula.expressions import BASES, Node
from linbayes.formula.parser import Term

MAX_DESIGN_COLUMNS = 50_000

Atom = tuple[frozenset[Node], frozenset[Node]]
"""Some numeric factors, times the non-baseline levels of some categorical ones."""


def numeric_width(factor: Node) -> int:
    return (
        int(factor.options["degree" if factor.op == "poly" else "n"]) if factor.op in BASES else 1
    )


@dataclass(frozen=True)
class Piece:
    """A run of design columns: every combination of its factors' columns, the first fastest."""

    factors: Term
    widths: tuple[int, ...]
    full: frozenset[Node]  # the categorical factors that keep their baseline's column
    reduced: frozenset[Node]
    start: int

    @property
    def size(self) -> int:
        return math.prod(self.widths)

    @property
    def numeric(self) -> Term:
        return tuple(f for f in self.factors if f not in self.full and f not in self.reduced)

    def places(self) -> dict[Node, Indices]:
        """For each factor, which of its own columns each of the piece's columns uses."""
        found = np.unravel_index(np.arange(self.size), self.widths, order="F")
        return dict(zip(self.factors, found, strict=True))

    def names(self, levels: Mapping[Node, Sequence[str]]) -> list[str]:
        choices = []
        for factor, width in zip(self.factors, self.widths, strict=True):
            if factor in self.reduced:
                choices.append([f"{factor.name}[T.{level}]" for level in levels[factor][1:]])
            elif factor in self.full:
                choices.append([f"{factor.name}[{level}]" for level in levels[factor]])
            elif factor.op in BASES:
                choices.append([f"{factor.name}[{at + 1}]" for at in range(width)])
            else:
                choices.append([factor.name])
        return [":".join(reversed(parts)) for parts in product(*reversed(choices))]


def code_terms(
    terms: Sequence[Term], intercept: bool, levels: Mapping[Node, Sequence[str]]
) -> list[Piece]:
    """A term spans one atom for each subset of its categorical factors. Code each atom once."""
    covered: set[Atom] = {(frozenset(), frozenset())} if intercept else set()
    pieces: list[Piece] = []
    start = 0
    for term in terms:
        grouping = [factor for factor in term if factor in levels]
        numeric = frozenset(term) - set(grouping)
        subsets = (
            frozenset(s) for size in range(len(grouping) + 1) for s in combinations(grouping, size)
        )
        needed = [subset for subset in subsets if (numeric, subset) not in covered]
        covered.update((numeric, subset) for subset in needed)
        for full, reduced in _absorb(needed, grouping):
            factors = tuple(f for f in term if f in numeric or f in full or f in reduced)
            widths = tuple(
                len(levels[f]) - (f in reduced) if f in levels else numeric_width(f)
                for f in factors
            )
            pieces.append(Piece(factors, widths, full, reduced, start))
            start += pieces[-1].size
        if start > MAX_DESIGN_COLUMNS or len(covered) > 4 * MAX_DESIGN_COLUMNS:
            raise InputError(
                f"With {':'.join(factor.name for factor in term)}, the design passes the limit of "
                f"{MAX_DESIGN_COLUMNS:,} columns. Use fewer interactions or levels."
            )
    return pieces


def _absorb(needed: list[frozenset[Node]], grouping: list[Node]) -> list[Atom]:
    """Join a part, and the same part times a factor's other levels, into that factor in full."""
    parts: dict[Atom, None] = {}
    for subset in needed:
        full: frozenset[Node] = frozenset()
        while True:
            joins = (f for f in reversed(grouping) if f in subset and (full, subset - {f}) in parts)
            if (factor := next(joins, None)) is None:
                break
            del parts[full, subset - {factor}]
            full, subset = full | {factor}, subset - {factor}
        parts[full, subset] = None
    return list(parts)
