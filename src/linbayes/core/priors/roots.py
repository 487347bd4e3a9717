"""A Gaussian prior at some nodes of its scales: coefficients = mean + root @ u.

u is standard normal, or flat. Each term has one block of the root, and a root may be singular.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, TypeAlias

import numpy as np

from linbayes.core.linalg.arrays import Array, Indices, Matrix, Vector
from linbayes.core.summaries.cross import Coefficients


@dataclass(frozen=True)
class _ByNode:
    values: Array

    @property
    def parameters(self) -> Array:
        """All that differs by node. Gradients are in these."""
        return self.values

    def take(self, nodes: Indices) -> Self:
        return replace(self, values=self.values[nodes])

    def joined(self, others: Sequence[Self]) -> Self:
        return replace(self, values=np.concatenate([each.values for each in (self, *others)]))


@dataclass(frozen=True)
class ColumnRoot(_ByNode):
    """Of dense columns: a fixed basis, with a scale for each of its coordinates."""

    values: Matrix  # (nodes, coordinates)
    precision: Vector  # of each coordinate: 1, or 0 where it is flat
    basis: Matrix | None  # None for the identity

    @property
    def shape(self) -> tuple[int, int]:
        size = len(self.precision)
        return size if self.basis is None else len(self.basis), size

    def times(self, matrix: Array) -> Array:
        scaled = self.values[:, :, None] * matrix
        return scaled if self.basis is None else self.basis @ scaled

    def transposed_times(self, matrix: Array) -> Array:
        return self.values[:, :, None] * (matrix if self.basis is None else self.basis.T @ matrix)

    @property
    def diagonal(self) -> Matrix:
        """What is left to multiply by, after `mixed`."""
        return self.values

    def mixed(self, matrix: Array) -> Array:
        """The transpose of all but its diagonal, times a matrix."""
        return matrix if self.basis is None else self.basis.T @ matrix

    def stretched(self, changes: Array, u: Matrix) -> Matrix:
        """How each change of one node's values changes the covariance of u, times that u."""
        return 2 * self.precision * changes / self.values * u

    def gradient(self, mean: Matrix, root: Array) -> Array:
        """Of the log evidence in `values`, given u's posterior mean and its covariance's root."""
        squares = mean**2 + np.einsum("nij,nij->ni", root, root)
        return (self.precision * squares - 1) / self.values


@dataclass(frozen=True)
class RepeatedRoot(ColumnRoot):
    """The same basis for each of several predictors, whose block-diagonal whole is never made."""

    basis: Matrix

    @property
    def shape(self) -> tuple[int, int]:
        size = len(self.precision)
        return size // self.basis.shape[1] * len(self.basis), size

    def times(self, matrix: Array) -> Array:
        return _for_each_predictor(self.basis, self.values[:, :, None] * matrix)

    def transposed_times(self, matrix: Array) -> Array:
        return self.values[:, :, None] * self.mixed(matrix)

    def mixed(self, matrix: Array) -> Array:
        return _for_each_predictor(self.basis.T, matrix)


def _for_each_predictor(small: Matrix, matrix: Array) -> Array:
    blocks = small @ matrix.reshape(len(matrix), -1, small.shape[1], matrix.shape[2])
    return blocks.reshape(len(matrix), -1, matrix.shape[2])


@dataclass(frozen=True)
class LevelRoot(_ByNode):
    """Of a grouping: one small matrix that every level shares."""

    values: Array  # (nodes, terms, terms)
    n_levels: int

    @property
    def shape(self) -> tuple[int, int]:
        size = self.values.shape[1] * self.n_levels
        return size, size

    @property
    def precision(self) -> Vector:
        return np.ones(self.shape[0])

    def effects(self, u: Array) -> Array:
        """For shape (nodes, terms, levels)."""
        return self.values @ u

    def times(self, matrix: Array) -> Array:
        return _for_each_level(self.values, matrix)

    def transposed_times(self, matrix: Array) -> Array:
        return _for_each_level(self.values.swapaxes(1, 2), matrix)

    @property
    def diagonal(self) -> Matrix:
        if self.values.shape[1] > 1:
            return np.ones((len(self.values), self.shape[0]))
        return np.repeat(self.values[:, 0], self.n_levels, axis=1)

    def mixed(self, matrix: Array) -> Array:
        return self.transposed_times(matrix) if self.values.shape[1] > 1 else matrix

    def stretched(self, changes: Array, u: Array) -> Array:
        relative = np.linalg.solve(self.values, changes)
        by_term = (relative + relative.swapaxes(1, 2)) @ u.reshape(1, -1, self.n_levels)
        return by_term.reshape(len(changes), *u.shape[1:])

    def gradient(self, mean: Matrix, root: Array) -> Array:
        by_term = (part.reshape(len(part), self.values.shape[1], -1) for part in (mean, root))
        return self.gradient_from_squares(sum(part @ part.swapaxes(1, 2) for part in by_term))

    def gradient_from_squares(self, squares: Array | int) -> Array:
        """From the posterior mean of u uᵀ, summed over the levels."""
        excess = squares - self.n_levels * np.eye(self.values.shape[1])
        return np.asarray(np.linalg.solve(self.values.swapaxes(1, 2), excess))


def _for_each_level(small: Array, matrix: Array) -> Array:
    if small.shape[1] == 1:
        return small * matrix
    found = small @ matrix.reshape(len(matrix), small.shape[1], -1)
    return found.reshape(len(found), *matrix.shape[1:])


Root: TypeAlias = ColumnRoot | LevelRoot


@dataclass(frozen=True)
class Roots:
    """For each linear predictor in turn: its dense columns, and then each of its groupings."""

    blocks: tuple[Root, ...]
    nest: tuple[int, ...] = ()  # the groupings that are not in the border, innermost first

    @staticmethod
    def joined(parts: Sequence[Roots]) -> Roots:
        by_block = zip(*(part.blocks for part in parts), strict=True)
        return Roots(tuple(first.joined(others) for first, *others in by_block), parts[0].nest)

    def __len__(self) -> int:
        return len(self.blocks[0].values)

    def with_values(self, values: Sequence[Array]) -> Roots:
        pairs = zip(self.blocks, values, strict=True)
        return Roots(tuple(replace(block, values=new) for block, new in pairs), self.nest)

    def take(self, nodes: Indices) -> Roots:
        return Roots(tuple(block.take(nodes) for block in self.blocks), self.nest)

    def scaled(self, factors: Vector) -> Roots:
        return self.with_values(
            [np.ascontiguousarray((b.values.T * factors).T) for b in self.blocks]
        )

    @cached_property
    def groups(self) -> tuple[LevelRoot, ...]:
        return tuple(block for block in self.blocks if isinstance(block, LevelRoot))

    @cached_property
    def nested(self) -> tuple[LevelRoot, ...]:
        return tuple(self.groups[at] for at in self.nest)

    @cached_property
    def border(self) -> list[tuple[Root, slice, slice]]:
        """Each block outside the nest, with the places of its coefficients and its coordinates."""
        found, row, column = [], 0, 0
        for block in self.blocks:
            if not any(block is inner for inner in self.nested):
                rows, columns = block.shape
                found.append((block, slice(row, row + rows), slice(column, column + columns)))
                row, column = row + rows, column + columns
        return found

    @cached_property
    def precision(self) -> Vector:
        """Of the border's coordinates."""
        return np.concatenate([block.precision for block, _, _ in self.border])

    def times(self, matrix: Array) -> Array:
        """The border's root times shape (nodes, coordinates, any)."""
        return _stacked([block.times(matrix[:, own]) for block, _, own in self.border])

    def transposed_times(self, matrix: Array) -> Array:
        return _stacked([block.transposed_times(matrix[:, own]) for block, own, _ in self.border])

    def on_both_sides(self, matrix: Array) -> Array:
        """Rootᵀ @ matrix @ root, for the border's root and a symmetric matrix."""
        diagonal = _stacked([block.diagonal for block, _, _ in self.border])
        mixed = self._mixed(self._mixed(matrix, axis=1), axis=2)
        found = mixed * diagonal[:, None]
        found *= diagonal[:, :, None]
        return found

    def _mixed(self, matrix: Array, axis: int) -> Array:
        """Each block's `mixed` along one axis, in the layout that the matrix has."""
        turned = matrix.swapaxes(1, axis)
        if len(self.border) == 1:
            return self.border[0][0].mixed(turned).swapaxes(1, axis)
        parts = [block.mixed(turned[:, own]).swapaxes(1, axis) for block, own, _ in self.border]
        n_nodes = max(map(len, parts))
        return np.concatenate([np.broadcast_to(p, (n_nodes, *p.shape[1:])) for p in parts], axis)

    def coefficients(self, point: Coefficients) -> Coefficients:
        """From u, less the prior's mean."""
        levels = (root.effects(u) for root, u in zip(self.nested, point.levels, strict=True))
        return Coefficients(self.times(point.border[:, :, None])[:, :, 0], tuple(levels))

    def penalty(self, point: Coefficients) -> Vector:
        nested = (np.einsum("njl,njl->n", u, u) for u in point.levels)
        return sum(nested, point.border**2 @ self.precision) / 2


def _stacked(parts: list[Array]) -> Array:
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
