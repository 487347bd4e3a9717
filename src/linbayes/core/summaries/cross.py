"""Weighted cross-products of dense columns and of columns indexed by level.

The grouping with most effects is the lead: its part is block diagonal. All else is the border.
Arrays have a first axis for the nodes, at which the weights differ, and levels on their last.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from linbayes.core.linalg.arrays import (
    Array,
    Indices,
    Matrix,
    Rows,
    Vector,
    dense,
    is_sparse,
    scale_rows,
    shifted,
)
from linbayes.core.summaries.blocks import Block, LevelRows
from linbayes.core.summaries.layout import Layout
from linbayes.errors import InputError

MAX_BORDER = 6000
_MOST_DENSE_LEVELS = 60  # columns of the smaller groupings that are cheaper dense than sparse

Stack: TypeAlias = Any
"""A matrix for each node: one array, or a list of sparse matrices."""


@dataclass(frozen=True)
class Arrangement:
    """The border is [1, slopes], then each other grouping's effects, term by term."""

    n_dense: int
    n_levels: tuple[int, ...]
    n_terms: tuple[int, ...]
    lead: int  # -1 if there are no groups
    sparse: bool

    @staticmethod
    def of(layout: Layout, sparse: bool, lead: int | None = None) -> Arrangement:
        n_levels = tuple(len(group.levels) for group in layout.groups)
        n_terms = tuple(len(group.terms) for group in layout.groups)
        sizes = np.multiply(n_levels, n_terms)
        lead = (int(sizes.argmax()) if len(sizes) else -1) if lead is None else lead
        others = sizes.sum() - sizes[lead] if len(sizes) else 0
        found = Arrangement(
            layout.n_slopes + 1,
            n_levels,
            n_terms,
            lead,
            bool(others + sparse * layout.n_slopes > _MOST_DENSE_LEVELS),
        )
        if found.width > MAX_BORDER:
            raise InputError(
                f"Apart from its largest grouping, this model has {found.width:,} coefficients, "
                "and "
                f"the limit is {MAX_BORDER:,}. Use fewer levels, smooths or varying slopes."
            )
        return found

    @cached_property
    def places(self) -> dict[int, slice]:
        """Of each grouping in the border."""
        found, start = {}, self.n_dense
        for at, size in enumerate(map(operator.mul, self.n_levels, self.n_terms)):
            if at != self.lead:
                found[at], start = slice(start, start + size), start + size
        return found

    @property
    def width(self) -> int:
        return max((place.stop for place in self.places.values()), default=self.n_dense)

    @property
    def lead_shape(self) -> tuple[int, int]:
        return (self.n_terms[self.lead], self.n_levels[self.lead]) if self.n_levels else (0, 0)

    @property
    def cells(self) -> int:
        """About how many numbers one node's factor holds."""
        n_terms, n_levels = self.lead_shape
        return self.width**2 + n_terms * n_levels * (n_terms + (30 if self.sparse else self.width))

    def arranged(self, rows: Block, shift: Vector, one: float = 1.0) -> Block:
        """With the border as `x` and the lead as the only group. New levels have no entries.

        If the border has room for one more slope than the rows have, the response fills it.
        """
        known = [
            LevelRows(np.minimum(g.codes, n - 1), g.z * (g.codes < n)[:, None]) if g.new else g
            for g, n in zip(rows.groups, self.n_levels, strict=True)
        ]
        x, width = rows.read(), rows.x.shape[1]
        y = rows.y - shift[width:] if len(shift) > width else np.zeros((len(rows), 0))
        others = [indicator(known[at], self.n_levels[at]) for at in self.places]
        if self.sparse:
            from scipy.sparse import csr_array, hstack

            parts = [np.full((len(rows), 1), one), shifted(x, shift[:width]), y]
            border = hstack([*map(csr_array, parts), *others], format="csr")
        else:
            border = np.empty((len(rows), self.width), order="F")
            border[:, 0] = one
            np.subtract(dense(x), shift[:width], out=border[:, 1 : 1 + width])
            border[:, 1 + width : self.n_dense] = y
            for place, other in zip(self.places.values(), others, strict=True):
                border[:, place] = other.toarray()
        lead = (known[self.lead],) if known else ()
        return Block(border, rows.y, rows.weight, first=rows.first, offset=rows.offset, groups=lead)

    def tiles(self, rows: Block, n_nodes: int) -> Iterator[Block]:
        """Small enough for the cache, unless each tile's sums by level would then cost more."""
        width = n_nodes * (8 if self.sparse else self.width)
        least = max(8 * self.lead_shape[1], 2 * self.width)
        return rows.pieces(max(2**18, least * width), width=width)


def indicator(rows: LevelRows, n_levels: int) -> Rows:
    """The sparse columns of a grouping, term by term."""
    from scipy.sparse import csr_array

    n_rows, n_terms = rows.z.shape
    places = rows.codes[:, None] + n_levels * np.arange(n_terms)
    entries = rows.z.ravel(), places.ravel(), n_terms * np.arange(n_rows + 1)
    return csr_array(entries, shape=(n_rows, n_terms * n_levels))


def by_level(rows: LevelRows, n_levels: int, values: Array) -> Array:
    """Sums within each level, over the last axis."""
    flat = values.reshape(-1, len(rows.codes))
    sums = np.array([np.bincount(rows.codes, each, n_levels) for each in flat], np.float64)
    return sums.reshape(*values.shape[:-1], n_levels)


def at_nodes(stack: Stack, nodes: Indices) -> Stack:
    return [stack[node] for node in nodes] if isinstance(stack, list) else stack[nodes]


def times(stack: Stack, vectors: Matrix, *, transposed: bool = False) -> Matrix:
    """Each node's matrix times its vector."""
    if isinstance(stack, list):
        return np.array(
            [(m.T if transposed else m) @ v for m, v in zip(stack, vectors, strict=True)]
        )
    return ((stack.swapaxes(-1, -2) if transposed else stack) @ vectors[:, :, None])[:, :, 0]


@dataclass(frozen=True)
class Cross:
    border: Array  # (nodes, width, width)
    lead: Array  # (nodes, terms, terms, levels)
    coupling: Stack  # (nodes, width, terms x levels)

    @staticmethod
    def of(rows: Block, n_levels: int, weights: Matrix | None) -> Cross:
        """From arranged rows, with a row of weights for each node."""
        x, each = rows.x, [None] if weights is None else weights
        if is_sparse(x):
            border = np.array([dense(x.T @ scale_rows(x, weight)) for weight in each])
        else:
            scaled = x.T[None] if weights is None else x.T * np.sqrt(weights)[:, None]
            border = scaled @ scaled.swapaxes(-1, -2)
        if not rows.groups:
            return Cross(border, np.zeros((len(border), 0, 0, 0)), border[:, :, :0])
        (lead,) = rows.groups
        z = lead.z.T[None] if weights is None else lead.z.T * weights[:, None]
        squares = by_level(lead, n_levels, z[:, :, None] * lead.z.T)
        columns = indicator(lead, n_levels)
        if is_sparse(x):
            return Cross(border, squares, [(x.T @ scale_rows(columns, w)).tocsr() for w in each])
        weighted = x[:, None] if weights is None else x[:, None] * weights.T[:, :, None]
        sums = columns.T @ weighted.reshape(len(x), -1)
        return Cross(border, squares, sums.T.reshape(len(border), x.shape[1], -1))

    def __add__(self, other: Cross) -> Cross:
        if isinstance(self.coupling, list):
            coupling = list(map(operator.add, self.coupling, other.coupling))
        else:
            coupling = self.coupling + other.coupling
        return Cross(self.border + other.border, self.lead + other.lead, coupling)

    def take(self, nodes: Indices) -> Cross:
        return Cross(self.border[nodes], self.lead[nodes], at_nodes(self.coupling, nodes))

    def mapped(self, columns: Rows, n_levels: int, *, sparse: bool) -> Cross:
        """Of one node, for new border columns that are sums of the old, and for added levels."""
        border = columns @ (columns @ self.border[0]).T
        n_terms, _, before = self.lead.shape[1:]
        lead = np.pad(self.lead, ((0, 0), (0, 0), (0, 0), (0, n_levels - before)))
        coupling = columns @ self.coupling[0]
        if sparse or n_levels > before:
            from scipy.sparse import csr_array, eye_array, kron

            coupling = csr_array(coupling)
            if n_levels > before:
                coupling = csr_array(
                    coupling @ kron(eye_array(n_terms), eye_array(before, n_levels))
                )
        return Cross(border[None], lead, [coupling] if sparse else dense(coupling)[None])


@dataclass(frozen=True)
class Effects:
    """A number for each coefficient, at each node."""

    border: Matrix
    lead: Array  # (nodes, terms, levels)

    @staticmethod
    def summed(rows: Block, n_levels: int, values: Matrix) -> Effects:
        """The columns of arranged rows, times each node's values."""
        lead = np.zeros((len(values), 0, 0))
        for group in rows.groups:
            lead = by_level(group, n_levels, values[:, None] * group.z.T)
        return Effects(values @ rows.x, lead)

    def scores(self, rows: Block) -> Matrix:
        found = self.border @ rows.x.T
        for group in rows.groups:
            found += (self.lead.take(group.codes, axis=2) * group.z.T).sum(axis=1)
        return np.asarray(found)

    def __add__(self, other: Effects) -> Effects:
        return Effects(self.border + other.border, self.lead + other.lead)

    def scaled(self, factors: Vector) -> Effects:
        return Effects(self.border * factors[:, None], self.lead * factors[:, None, None])

    def take(self, nodes: Indices) -> Effects:
        return Effects(self.border[nodes], self.lead[nodes])
