"""A formula and what it learned from the data, frozen. It turns rows into a design matrix."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from linbayes.core import doubled
from linbayes.core.arrays import Indices, Matrix, Rows, Vector
from linbayes.core.bases import bumps, place_bumps
from linbayes.core.columns import Chunk, Kind
from linbayes.core.layout import INTERCEPT, Layout
from linbayes.errors import InputError, quoted
from linbayes.formula import evaluate
from linbayes.formula.coding import Piece, code_terms, numeric_width
from linbayes.formula.evaluate import Extent
from linbayes.formula.expressions import BASES, Node
from linbayes.formula.parser import Formula, parse
from linbayes.formula.powers import Powers, recoding
from linbayes.formula.symmetry import has_group, term_groups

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
    def measured(self) -> list[str]:
        """The predictors that are used as numbers, and so can lie outside the training rows."""
        factors = (f for f in self.formula.factors() if f not in self._levels)
        names = dict.fromkeys(name for factor in factors for name in factor.columns())
        return [name for name in names if self.kinds[name] in ("number", "date")]

    @cached_property
    def _levels(self) -> dict[Node, tuple[str, ...]]:
        factors = self.formula.factors()
        return {f: self.levels[f.text] for f in factors if evaluate.is_categorical(f, self.kinds)}

    @cached_property
    def _pieces(self) -> list[Piece]:
        return code_terms(self.formula.terms, self.formula.intercept, self._levels)

    @cached_property
    def _polynomials(self) -> dict[Piece, Powers]:
        """The poly() main effects. One that is also in an interaction keeps raw powers."""
        found = {}
        crossed = {factor for term in self.formula.terms if len(term) > 1 for factor in term}
        for piece in self._pieces:
            if len(piece.factors) == 1 and (factor := piece.factors[0]).op == "poly":
                found[piece] = Powers(piece.start, piece.size)
                if self.centre_powers and factor not in crossed:
                    extent = self.extents[factor.children[0].text]
                    found[piece] = Powers.centred(piece.start, piece.size, extent)
        return found

    @cached_property
    def layout(self) -> Layout:
        formula, levels = self.formula, self._levels
        names = tuple(name for piece in self._pieces for name in piece.names(levels))
        if formula.intercept and INTERCEPT in names:
            raise InputError(f'A column is called {quoted(INTERCEPT)}. Rename it, or add "- 1".')
        grouped = any(has_group(term, levels) for term in formula.terms)
        return Layout(
            names,
            formula.intercept,
            self.classes or tuple(response.name for response in formula.responses),
            partial(term_groups, formula.terms, self._pieces, levels) if grouped else None,
            recoding(list(self._polynomials.values())),
        )

    @property
    def plain_columns(self) -> list[int]:
        """The design columns that belong to no basis."""
        plain = (p for p in self._pieces if not any(f.op in BASES for f in p.factors))
        return [at for piece in plain for at in range(piece.start, piece.start + piece.size)]

    @cached_property
    def _filled(self) -> int:
        """The most entries that a row can have."""
        return sum(
            math.prod(map(numeric_width, piece.numeric)) for piece in self._pieces if piece.size
        )

    @property
    def sparse(self) -> bool:
        return self.layout.n_slopes > max(_SPARSE_FROM, 5 * self._filled)

    @property
    def block_rows(self) -> int:
        width = max(self._filled if self.sparse else self.layout.n_slopes, 8)
        return max(_BLOCK_CELLS // width, min(4 * width, 10**8 // width))

    def basis_columns(self, factor: Node, x: Vector) -> Matrix:
        if factor.op == "poly":
            with np.errstate(over="ignore", invalid="ignore"):
                return doubled.powers(x, np.zeros_like(x), factor.options["degree"])[0]
        extent = self.extents[factor.children[0].text]
        placed = place_bumps(extent.low, extent.high, **factor.options)
        return bumps("gauss" if factor.op == "gauss" else "sigmoid", x, *placed)

    def _numeric_columns(self, factor: Node, chunk: Chunk) -> Matrix:
        if factor.op not in BASES:
            return evaluate.numbers(factor, chunk, self.extents)[:, None]
        values = self.basis_columns(
            factor, evaluate.numbers(factor.children[0], chunk, self.extents)
        )
        evaluate.require_finite(factor, values, chunk)
        return values

    def encode(self, chunk: Chunk) -> tuple[Rows, Matrix | None]:
        """The design matrix of complete rows, and the rounding errors of its polynomials."""
        n_rows, n_slopes = len(chunk), self.layout.n_slopes
        codes = {
            factor: evaluate.level_numbers(
                factor.name,
                evaluate.categories(factor, chunk, self.extents, self.kinds),
                levels,
                chunk,
            )
            for factor, levels in self._levels.items()
        }
        x = None if self.sparse else np.empty((n_rows, n_slopes), order="F")
        lows, entries = [], []
        for piece in self._pieces:
            if not piece.size:
                continue
            if piece in self._polynomials:
                argument = evaluate.numbers(piece.factors[0].children[0], chunk, self.extents)
                values, low = self._polynomials[piece].columns(argument)
                evaluate.require_finite(piece.factors[0], values, chunk)
                places = np.arange(piece.size)[None]
                lows.append(low)
            else:
                values, places = self._cross(piece, chunk, codes)
            if x is None:
                entries.append((values, np.broadcast_to(piece.start + places, values.shape)))
                continue
            target = x[:, piece.start : piece.start + piece.size]
            if piece.full or piece.reduced:
                target[:] = 0.0
                np.put_along_axis(target, places, values, axis=1)
            else:
                target[:] = values
        return _sparse_rows(entries, n_slopes) if x is None else x, np.hstack(
            lows
        ) if lows else None

    def _cross(
        self, piece: Piece, chunk: Chunk, codes: dict[Node, Indices]
    ) -> tuple[Matrix, Indices]:
        """Each row's entries in a piece, and the columns that they belong in."""
        values: Any = None
        places, stride = np.zeros((1, 1), np.intp), 1
        for factor, width in zip(piece.factors, piece.widths, strict=True):
            if factor in codes:
                level = (codes[factor] - (factor in piece.reduced))[:, None]
                own, own_places = (level >= 0).astype(np.float64), np.maximum(level, 0)
            else:
                own, own_places = self._numeric_columns(factor, chunk), np.arange(width)[None]
            if values is None:
                values, places = own, own_places
            else:
                size = own.shape[1] * values.shape[1]
                with np.errstate(over="ignore", invalid="ignore"):
                    values = (own[:, :, None] * values[:, None, :]).reshape(-1, size)
                evaluate.require_finite(factor, values, chunk)
                places = (stride * own_places[:, :, None] + places[:, None, :]).reshape(-1, size)
            stride *= width
        return values, places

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
