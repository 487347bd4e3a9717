"""Weighted sums over arranged rows: cross-products, and a number for each coefficient.

Arrays have a first axis for the nodes, at which the weights differ, and levels on their last.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from linbayes.core.linalg.arrays import (
    Array,
    Indices,
    Matrix,
    Rows,
    Vector,
    dense,
    is_sparse,
    row_squares,
    scale_rows,
)
from linbayes.core.linalg.stacks import DenseStack, SparseStack, Stack, by_level, stack_of
from linbayes.core.summaries.blocks import Block, LevelRows
from linbayes.core.summaries.structure import BlockStructure, indicator

_FEW_LEVELS = 64  # up to which a grouping's columns are cheaper dense


@dataclass(frozen=True)
class Coefficients:
    """A number for each coefficient, at each node."""

    border: Matrix
    levels: tuple[Array, ...] = ()  # for each grouping of the nest: (nodes, terms, levels)

    @staticmethod
    def summed(rows: Block, structure: BlockStructure, values: Matrix) -> Coefficients:
        """The columns of arranged rows, times each node's values."""
        levels = (
            by_level(group.codes, n_levels, values[:, None] * group.z.T)
            for group, n_levels in zip(rows.groups, structure.nest_levels, strict=True)
        )
        return Coefficients(values @ rows.x, tuple(levels))

    @staticmethod
    def joined(parts: Sequence[Coefficients]) -> Coefficients:
        levels = zip(*(part.levels for part in parts), strict=True)
        border = np.concatenate([part.border for part in parts])
        return Coefficients(border, tuple(map(np.concatenate, levels)))

    def eta(self, rows: Block) -> Matrix:
        """The linear predictors of arranged rows, without their offset."""
        found = self.border @ rows.x.T
        for group, effects in zip(rows.groups, self.levels, strict=True):
            found += (effects.take(group.codes, axis=2) * group.z.T).sum(axis=1)
        return np.asarray(found)

    def __add__(self, other: Coefficients) -> Coefficients:
        levels = map(operator.add, self.levels, other.levels)
        return Coefficients(self.border + other.border, tuple(levels))

    def __sub__(self, other: Coefficients) -> Coefficients:
        levels = map(operator.sub, self.levels, other.levels)
        return Coefficients(self.border - other.border, tuple(levels))

    def scaled(self, factors: Vector) -> Coefficients:
        levels = (each * factors[:, None, None] for each in self.levels)
        return Coefficients(self.border * factors[:, None], tuple(levels))

    def averaged(self, weights: Vector) -> Coefficients:
        levels = (np.tensordot(weights, each, 1)[None] for each in self.levels)
        return Coefficients((weights @ self.border)[None], tuple(levels))

    def take(self, nodes: Indices) -> Coefficients:
        return Coefficients(self.border[nodes], tuple(each[nodes] for each in self.levels))

    def dot(self, other: Coefficients) -> Vector:
        pairs = zip(self.levels, other.levels, strict=True)
        return sum(
            ((a * b).sum(axis=(1, 2)) for a, b in pairs), (self.border * other.border).sum(1)
        )

    @property
    def flat(self) -> Matrix:
        return np.hstack([self.border, *(each.reshape(len(each), -1) for each in self.levels)])

    @property
    def squared_length(self) -> Vector:
        nested = (np.einsum("njl,njl->n", each, each) for each in self.levels)
        return sum(nested, row_squares(self.border))


@dataclass(frozen=True)
class NestProducts:
    """By innermost level, with the terms of all the nest's groupings side by side."""

    own: Array  # (nodes, terms, terms, levels)
    coupling: Stack  # (nodes, width of the border, terms x levels)


def innermost(rows: Block) -> LevelRows:
    first, *others = rows.groups
    return LevelRows(first.codes, np.hstack([g.z for g in rows.groups])) if others else first


def products(x: Rows, other: Rows, weights: Matrix) -> Array:
    """xᵀ diag(weights) other, for each node's weights, which may have either sign."""
    if is_sparse(x) or is_sparse(other):
        return np.array([dense(x.T @ scale_rows(other, weight)) for weight in weights])
    weighted = (x.T * weights[:, None]).reshape(-1, len(x))
    return (weighted @ other).reshape(len(weights), x.shape[1], -1)


def coupling(x: Rows, rows: Block, structure: BlockStructure, weights: Matrix) -> Stack:
    """Of some columns with the nest of these arranged rows."""
    nest, n_levels = innermost(rows), structure.nest_shape[1]
    if not structure.sparse and n_levels <= _FEW_LEVELS:
        filled = nest.z[:, :, None] * (nest.codes[:, None, None] == np.arange(n_levels))
        return DenseStack(products(x, filled.reshape(len(rows), -1), weights))
    columns = indicator(nest, n_levels)
    if structure.sparse:
        from scipy.sparse import csr_array

        return SparseStack(tuple(csr_array(x.T @ scale_rows(columns, w)) for w in weights))
    sums = columns.T @ (x[:, None] * weights.T[:, :, None]).reshape(len(x), -1)
    return DenseStack(sums.T.reshape(len(weights), x.shape[1], -1))


@dataclass(frozen=True)
class CrossProducts:
    border: Array  # (nodes, width, width)
    nest: NestProducts | None = None

    @staticmethod
    def of(rows: Block, structure: BlockStructure, weights: Matrix | None) -> CrossProducts:
        """From arranged rows, with a row of weights for each node."""
        x, each = rows.x, np.ones((1, len(rows))) if weights is None else weights
        if is_sparse(x) or each.min() < 0:
            border = products(x, x, each)
        else:
            scaled = x.T[None] if weights is None else x.T * np.sqrt(weights)[:, None]
            border = scaled @ scaled.swapaxes(-1, -2)
        if not rows.groups:
            return CrossProducts(border)
        nest = innermost(rows)
        squares = (nest.z.T * each[:, None])[:, :, None] * nest.z.T
        own = by_level(nest.codes, structure.nest_shape[1], squares)
        return CrossProducts(border, NestProducts(own, coupling(x, rows, structure, each)))

    @staticmethod
    def joined(parts: Sequence[CrossProducts]) -> CrossProducts:
        border, nests = np.concatenate([p.border for p in parts]), [p.nest for p in parts if p.nest]
        if not nests:
            return CrossProducts(border)
        couplings = nests[0].coupling.joined([nest.coupling for nest in nests[1:]])
        return CrossProducts(
            border, NestProducts(np.concatenate([n.own for n in nests]), couplings)
        )

    def __add__(self, other: CrossProducts) -> CrossProducts:
        ours, theirs = self.nest, other.nest
        if ours is None or theirs is None:
            return CrossProducts(self.border + other.border)
        nest = NestProducts(ours.own + theirs.own, ours.coupling + theirs.coupling)
        return CrossProducts(self.border + other.border, nest)

    def take(self, nodes: Indices) -> CrossProducts:
        nest = self.nest and NestProducts(self.nest.own[nodes], self.nest.coupling.take(nodes))
        return CrossProducts(self.border[nodes], nest)

    def summed(self, weights: Vector) -> CrossProducts:
        """Over the nodes."""
        nest = self.nest and NestProducts(
            np.tensordot(weights, self.nest.own, 1)[None], self.nest.coupling.summed(weights)
        )
        return CrossProducts(np.tensordot(weights, self.border, 1)[None], nest)

    def of_columns(self, kept: Indices) -> CrossProducts:
        """With these of the border's columns alone."""
        nest = self.nest and NestProducts(self.nest.own, self.nest.coupling.of_rows(kept))
        return CrossProducts(np.ascontiguousarray(self.border[:, kept[:, None], kept]), nest)

    def times(self, vector: Coefficients, structure: BlockStructure) -> Coefficients:
        border = (self.border @ vector.border[:, :, None])[:, :, 0]
        if self.nest is None:
            return Coefficients(border)
        inner = vector.levels[-1]
        for effects, parents in zip(vector.levels[-2::-1], structure.parents[::-1], strict=True):
            inner = np.concatenate([effects, inner.take(parents, axis=2)], axis=1)
        found = np.einsum("njkl,nkl->njl", self.nest.own, inner)
        found += self.nest.coupling.transposed_times(vector.border[:, :, None]).reshape(found.shape)
        border += self.nest.coupling.times(inner.reshape(len(inner), -1))
        return Coefficients(border, by_grouping(found, structure))

    def mapped(self, columns: Rows, *, sparse: bool) -> CrossProducts:
        """Of one node, for new border columns that are sums of the old."""
        border = (columns @ (columns @ self.border[0]).T)[None]
        nest = self.nest and NestProducts(
            self.nest.own, stack_of(columns @ self.nest.coupling[0], sparse=sparse)
        )
        return CrossProducts(border, nest)

    def spread_out(self, places: Indices, n_levels: int) -> CrossProducts:
        """Of one node, with the innermost levels at these places among more of them."""
        from scipy.sparse import csr_array, eye_array, kron

        assert self.nest is not None
        own, old = by_level(places, n_levels, self.nest.own), self.nest.coupling
        moves = indicator(LevelRows(places, np.ones((len(places), 1))), n_levels)
        joins = csr_array(old[0]) @ kron(eye_array(own.shape[1]), moves)
        coupling = stack_of(joins, sparse=isinstance(old, SparseStack))
        return CrossProducts(self.border, NestProducts(own, coupling))


def by_grouping(sums: Array, structure: BlockStructure) -> tuple[Array, ...]:
    """From sums by innermost level for all the nest's terms, each grouping's by its own levels."""
    found = []
    for depth, at in enumerate(structure.nest):
        if depth:
            sums = by_level(structure.parents[depth - 1], structure.n_levels[at], sums)
        found.append(sums[:, : structure.n_terms[at]])
        sums = sums[:, structure.n_terms[at] :]
    return tuple(found)
