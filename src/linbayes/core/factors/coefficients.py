"""A number for each coefficient, or for each coordinate of the prior, at each node."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, Vector, row_squares
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.timeline import Neighbours

Places: TypeAlias = int | slice | Indices
"""Some plain coefficients. A number stands for so many of the first."""


def as_index(places: Places) -> slice | Indices:
    return slice(places) if isinstance(places, int) else places


@dataclass(frozen=True)
class Coefficients:
    """A vector for each node or draw, in the order that a `Structure` gives.

    The fields are for `core.factors` alone. Other code reads `plain`, `flat` or
    `Structure.effects`, and builds one by `of_plain` or `Structure.coefficients`.
    """

    dense_block: Matrix  # (nodes, width): the plain coefficients come first
    level_blocks: tuple[Array, ...] = ()  # by eliminated grouping: (nodes, terms, levels)

    @staticmethod
    def of_plain(values: Matrix) -> Coefficients:
        """Return the coefficients of a model that has no groupings."""
        return Coefficients(values)

    @staticmethod
    def joined(parts: Sequence[Coefficients]) -> Coefficients:
        """Return the nodes of all these parts, in order."""
        by_grouping = zip(*(part.level_blocks for part in parts), strict=True)
        dense_block = np.concatenate([part.dense_block for part in parts])
        return Coefficients(dense_block, tuple(map(np.concatenate, by_grouping)))

    @staticmethod
    def gathered(
        like: Coefficients, count: int, parts: Iterable[tuple[Indices, Coefficients]]
    ) -> Coefficients:
        """Return `count` vectors, from parts that each say where theirs belong."""
        whole = like.take(np.zeros(count, np.intp))
        for positions, part in parts:
            whole.dense_block[positions] = part.dense_block
            for effects, filling in zip(whole.level_blocks, part.level_blocks, strict=True):
                effects[positions] = filling
        return whole

    @property
    def n_nodes(self) -> int:
        return len(self.dense_block)

    @property
    def flat(self) -> Matrix:
        """One row for each node: the plain coefficients, and then the effects in a fixed order."""
        effects = (block.reshape(len(block), -1) for block in self.level_blocks)
        return np.hstack([self.dense_block, *effects])

    def plain(self, places: Places) -> Array:
        """Return some plain coefficients, by node."""
        return self.dense_block[:, as_index(places)]

    def with_plain(self, places: Places, values: Array) -> Coefficients:
        """Return a copy in which some plain coefficients have these values."""
        dense_block = self.dense_block.copy()
        dense_block[:, as_index(places)] = values
        return Coefficients(dense_block, self.level_blocks)

    def spliced(self, start: int, stop: int, values: Matrix | None = None) -> Coefficients:
        """Put any number of `values`, or none, in place of a run of plain coefficients."""
        middle = [] if values is None else [values]
        pieces = [self.dense_block[:, :start], *middle, self.dense_block[:, stop:]]
        return Coefficients(np.concatenate(pieces, axis=1), self.level_blocks)

    def eta(self, rows: Block) -> Matrix:
        """Return the linear predictors of arranged rows, without offsets: shape (nodes, rows)."""
        eta = self.dense_block @ rows.x.T
        for group, effects in zip(rows.groups, self.level_blocks, strict=True):
            for term, z in enumerate(group.z.T):
                of_rows = effects[:, term].take(group.codes, axis=1)
                of_rows *= z
                eta += of_rows
        return np.asarray(eta)

    def eta_of_part(self, rows: Block, columns: slice | Indices) -> Matrix:
        """Return the same for rows that have only some columns, as `Owners.rows_of` gives them."""
        level_blocks = self.level_blocks if rows.groups else ()
        return Coefficients(self.dense_block[:, columns], level_blocks).eta(rows)

    def from_neighbours(self, neighbours: Neighbours) -> Matrix:
        """Return what a series' seen points add to rows at new times: shape (nodes, rows)."""
        if neighbours.starts is None:
            return neighbours.weighted(self.level_blocks[neighbours.block][:, :, neighbours.levels])
        return neighbours.weighted(self.dense_block[:, neighbours.columns])

    def __add__(self, other: Coefficients) -> Coefficients:
        effects = map(operator.add, self.level_blocks, other.level_blocks)
        return Coefficients(self.dense_block + other.dense_block, tuple(effects))

    def __sub__(self, other: Coefficients) -> Coefficients:
        effects = map(operator.sub, self.level_blocks, other.level_blocks)
        return Coefficients(self.dense_block - other.dense_block, tuple(effects))

    def scaled(self, factors: Vector) -> Coefficients:
        """Multiply each node's vector by its factor."""
        effects = (block * factors[:, None, None] for block in self.level_blocks)
        return Coefficients(self.dense_block * factors[:, None], tuple(effects))

    def combined(self, weights: Matrix) -> Coefficients:
        """Return a weighted sum of the nodes for each row of `weights`."""
        effects = (np.tensordot(weights, block, 1) for block in self.level_blocks)
        return Coefficients(weights @ self.dense_block, tuple(effects))

    def averaged(self, weights: Vector) -> Coefficients:
        """Return one node, which is the weighted sum of them all."""
        return self.combined(weights[None])

    def take(self, nodes: Indices | slice) -> Coefficients:
        effects = (block[nodes] for block in self.level_blocks)
        return Coefficients(self.dense_block[nodes], tuple(effects))

    def dot(self, other: Coefficients) -> Vector:
        """Return the inner product at each node."""
        total: Vector = (self.dense_block * other.dense_block).sum(axis=1)
        for left, right in zip(self.level_blocks, other.level_blocks, strict=True):
            total = total + (left * right).sum(axis=(1, 2))
        return total

    def inner_products(self, other: Coefficients) -> Matrix:
        """Return the inner product of each of its vectors with each of the other's."""
        products = self.dense_block @ other.dense_block.T
        for left, right in zip(self.level_blocks, other.level_blocks, strict=True):
            products += left.reshape(len(left), -1) @ right.reshape(len(right), -1).T
        return products

    @property
    def squared_length(self) -> Vector:
        squares = (np.einsum("njl,njl->n", block, block) for block in self.level_blocks)
        return sum(squares, row_squares(self.dense_block))
