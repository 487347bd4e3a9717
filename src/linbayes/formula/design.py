"""A formula and what it learned from the data, frozen. It turns rows into a design matrix."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from linbayes.core.common.columns import Chunk, Kind
from linbayes.core.linalg.arrays import Indices, Matrix, Rows
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.layout import INTERCEPT, Layout, TermColumns
from linbayes.errors import InputError, quoted
from linbayes.formula import evaluate
from linbayes.formula.evaluate import Extent
from linbayes.formula.expressions import Node
from linbayes.formula.parser import Formula, parse
from linbayes.formula.powers import recoding
from linbayes.formula.terms.interaction import Factors, Piece, code_terms, name_of
from linbayes.formula.terms.kinds import term_for
from linbayes.formula.terms.symmetry import has_own_prior, term_priors
from linbayes.formula.terms.term import Learned, Term, standardised

_BLOCK_CELLS = 2**21
_SPARSE_FROM = 150


@dataclass(frozen=True)
class Design:
    text: str
    columns: tuple[str, ...]  # those that the formula names, or that "." stood for
    not_in_dot: tuple[str, ...]
    kinds: dict[str, Kind]
    levels: dict[str, tuple[str, ...]]  # by factor, baseline first
    extents: dict[str, Extent]  # by the argument of a transform
    classes: tuple[str, ...]  # empty in regression
    centre_powers: bool

    @cached_property
    def formula(self) -> Formula:
        return parse(self.text, self.columns, self.not_in_dot)

    @cached_property
    def predictors(self) -> dict[str, Kind]:
        names = (name for factor in self.formula.factors() for name in factor.columns())
        return {name: self.kinds[name] for name in names}

    @cached_property
    def factors(self) -> dict[Node, Term]:
        # A factor that is also in an interaction keeps its raw columns.
        crossed = {factor for term in self.formula.terms if len(term) > 1 for factor in term}
        centred = set(self.formula.factors()) - crossed if self.centre_powers else ()
        learned = Learned(self.kinds, self.levels, self.extents, centred)
        return {node: term_for(node, learned) for node in self.formula.factors()}

    def arguments(self) -> list[Node]:
        """The expressions whose extents the terms and the responses need."""
        found = [node for term in self.factors.values() for node in term.measured()]
        found += [node for response in self.formula.responses for node in standardised(response)]
        return list(dict.fromkeys(found))

    @cached_property
    def measured(self) -> list[str]:
        """The predictors that are used as numbers, and so can lie outside the training rows."""
        factors = (node for node, term in self.factors.items() if not term.levels)
        names = dict.fromkeys(name for factor in factors for name in factor.columns())
        return [name for name in names if self.kinds[name] in ("number", "date")]

    @cached_property
    def _terms(self) -> list[Factors]:
        return [tuple(self.factors[node] for node in term) for term in self.formula.terms]

    @cached_property
    def _pieces(self) -> list[Piece]:
        return code_terms(self._terms, self.formula.intercept)

    @cached_property
    def layout(self) -> Layout:
        formula, pieces = self.formula, self._pieces
        names = tuple(name for piece in pieces for name in piece.names())
        if formula.intercept and INTERCEPT in names:
            raise InputError(f'A column is called {quoted(INTERCEPT)}. Rename it, or add "- 1".')
        alone = (
            piece.factors[0].recoding(piece.start) for piece in pieces if len(piece.factors) == 1
        )
        starts = {piece.owner: piece.start for piece in reversed(pieces)}
        stops = {piece.owner: piece.start + piece.size for piece in pieces}
        return Layout(
            names,
            formula.intercept,
            self.classes or tuple(response.name for response in formula.responses),
            partial(term_priors, self._terms, pieces) if any(map(has_own_prior, stops)) else None,
            recoding([powers for powers in alone if powers]),
            formula.responses[0].name,
            tuple(
                TermColumns(name_of(term), range(starts[term], stop), any(f.basis for f in term))
                for term, stop in stops.items()
            ),
        )

    @cached_property
    def _filled(self) -> int:
        """The most entries that a row can have."""
        return sum(
            math.prod(f.width for f in piece.numeric) for piece in self._pieces if piece.size
        )

    @property
    def sparse(self) -> bool:
        return self.layout.n_slopes > max(_SPARSE_FROM, 5 * self._filled)

    @property
    def block_rows(self) -> int:
        width = max(self._filled if self.sparse else self.layout.n_slopes, 8)
        return max(_BLOCK_CELLS // width, min(4 * width, 10**8 // width))

    def encode(self, chunk: Chunk, weights: str | None = None, *, labelled: bool = False) -> Block:
        """Complete rows as a block. `labelled` ones have their response too."""
        found = {term: term.entries(chunk) for term in self.factors.values()}
        x = None if self.sparse else np.empty((len(chunk), self.layout.n_slopes), order="F")
        lows, entries = [], []
        for piece in (piece for piece in self._pieces if piece.size):
            values, places, low = piece.entries(chunk, found)
            lows += [] if low is None else [low]
            if x is None:
                entries.append((values, np.broadcast_to(piece.start + places, values.shape)))
            elif piece.numeric == piece.factors:
                x[:, piece.start : piece.start + piece.size] = values
            else:
                target = x[:, piece.start : piece.start + piece.size]
                target[:] = 0.0
                np.put_along_axis(target, places, values, axis=1)
        return Block(
            _sparse_rows(entries, self.layout.n_slopes) if x is None else x,
            self.response(chunk) if labelled else np.empty((len(chunk), 0)),
            None if weights is None else np.asarray(chunk.columns[weights]),
            x_low=np.hstack(lows) if lows else None,
        )

    def response(self, chunk: Chunk) -> Any:
        """The responses by column, or each row's class number."""
        responses = self.formula.responses
        if not self.classes:
            return np.column_stack(
                [evaluate.numbers(node, chunk, self.extents) for node in responses]
            )
        values = evaluate.categories(responses[0], chunk, self.extents, self.kinds)
        return evaluate.level_numbers(responses[0].name, values, self.classes, chunk, "class")


def _sparse_rows(entries: list[tuple[Matrix, Indices]], n_columns: int) -> Rows:
    from scipy.sparse import csr_array

    values, places = (np.hstack(part) for part in zip(*entries, strict=True))
    starts = np.arange(len(values) + 1) * values.shape[1]
    rows = csr_array((values.ravel(), places.ravel(), starts), shape=(len(values), n_columns))
    rows.eliminate_zeros()
    return rows
