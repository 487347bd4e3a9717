"""This module codes a list of terms as the columns of a matrix, sparse where that pays."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from linbayes.common.arrays import Indices, Matrix, Rows
from linbayes.common.columns import Chunk
from linbayes.formula.terms.interaction import Factors, Piece, code_terms
from linbayes.formula.terms.term import Entries, Term

_SPARSE_FROM = 150  # columns
_LARGE = 500  # columns


@dataclass(frozen=True)
class Coding:
    """A coding lays out some terms as columns of full rank. The intercept is not among them."""

    terms: tuple[Factors, ...]
    intercept: bool

    @cached_property
    def pieces(self) -> list[Piece]:
        return code_terms(self.terms, self.intercept)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(name for piece in self.pieces for name in piece.names())

    @cached_property
    def filled(self) -> int:
        """The most entries that a row can have."""
        pieces = (piece for piece in self.pieces if piece.size)
        return sum(math.prod(factor.filled for factor in piece.numeric) for piece in pieces)

    @cached_property
    def sparse(self) -> bool:
        """Whether the matrix is wide enough, and empty enough, to be stored as sparse."""
        return len(self.names) > max(_SPARSE_FROM, 5 * self.filled)

    def large_piece(self) -> Piece | None:
        """Return the piece of a category that is in no interaction and has most of the columns."""
        piece = max(self.pieces, key=lambda piece: piece.size, default=None)
        if piece is None or not self.sparse or len(piece.owner) > 1 or not piece.reduced:
            return None
        alone = sum(piece.owner[0] in term for term in self.terms) == 1
        few_others = len(self.names) - piece.size <= min(piece.size / 4, _LARGE)
        return piece if alone and few_others and piece.size > _LARGE else None

    def matrix(self, chunk: Chunk, by_factor: Mapping[Term, Entries]) -> tuple[Rows, Matrix | None]:
        """Build the design matrix from each factor's entries.

        With it comes what rounding took from the columns of polynomials, or None if there are none.
        """
        x = None if self.sparse else np.empty((len(chunk), len(self.names)), order="F")
        lows, sparse_entries = [], []
        for piece in (piece for piece in self.pieces if piece.size):
            values, places, low = piece.entries(chunk, by_factor)
            if low is not None:
                lows.append(low)
            if x is None:
                sparse_entries.append((values, np.broadcast_to(piece.start + places, values.shape)))
            elif not piece.indexed:
                x[:, piece.start : piece.start + piece.size] = values
            else:
                target = x[:, piece.start : piece.start + piece.size]
                target[:] = 0.0
                target[np.arange(len(target))[:, None], places] = values
        rows = _sparse_rows(sparse_entries, len(self.names)) if x is None else x
        return rows, np.hstack(lows) if lows else None


def _sparse_rows(entries: list[tuple[Matrix, Indices]], n_columns: int) -> Rows:
    """Join the pieces' values and places into a CSR matrix."""
    from scipy.sparse import csr_array

    values = np.hstack([piece_values for piece_values, _ in entries])
    places = np.hstack([columns for _, columns in entries], dtype=np.int32, casting="same_kind")
    starts = np.arange(len(values) + 1, dtype=np.int32) * values.shape[1]
    rows = csr_array((values.ravel(), places.ravel(), starts), shape=(len(values), n_columns))
    rows.eliminate_zeros()
    return rows
