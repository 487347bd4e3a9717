"""A Gaussian prior at some nodes of its hyperparameters: coefficients = mean + L u.

Each coordinate of u is standard normal, or flat. The root L is block-diagonal, with one block for
each term, and may be singular. A block's `times` and `transposed_times` multiply an array of shape
(nodes, rows, any) by L and by Lᵀ. For speed, Lᵀ also comes in two parts: Lᵀ M = `diagonal` *
`mixed`(M).
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, TypeAlias

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, Vector
from linbayes.core.linalg.chains import backwards, forwards, lagged, product, transposed


@dataclass(frozen=True)
class _ByNode:
    """The part of a term's root that differs by node, with the nodes on its first axis."""

    values: Array

    @property
    def parameters(self) -> Array:
        """All the numbers that differ by node. Gradients are taken in these."""
        return self.values

    def take(self, nodes: Indices) -> Self:
        return replace(self, values=self.values[nodes])

    def joined(self, others: Sequence[Self]) -> Self:
        return replace(self, values=np.concatenate([root.values for root in (self, *others)]))


@dataclass(frozen=True)
class ColumnRoot(_ByNode):
    """The root of the plain coefficients: a fixed basis, times an sd for each coordinate."""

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
        """The diagonal factor of the root, in the shape (nodes, coordinates)."""
        return self.values

    def mixed(self, matrix: Array) -> Array:
        """Multiply by the transpose of the root's other factor."""
        return matrix if self.basis is None else self.basis.T @ matrix

    def stretched(self, changes: Array, u: Matrix) -> Matrix:
        """Return L⁻¹ dC L⁻ᵀ u at one node, for each change dC of the covariance C = L Lᵀ.

        `changes` has the changes of `parameters` on its first axis.
        """
        return 2 * self.precision * changes / self.values * u

    def gradient(self, mean: Matrix, root: Array) -> Array:
        """Return the log evidence's gradient in `parameters`, which is (E u² - 1) / sd.

        `mean` and `root` are the posterior mean of u and a root of its covariance.
        """
        squares = mean**2 + np.einsum("nij,nij->ni", root, root)
        return (self.precision * squares - 1) / self.values


@dataclass(frozen=True)
class RepeatedRoot(ColumnRoot):
    """A root with the same basis for each of several predictors, which is stored once."""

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
    """Multiply each predictor's rows of a matrix by the same small one."""
    blocks = small @ matrix.reshape(len(matrix), -1, small.shape[1], matrix.shape[2])
    return blocks.reshape(len(matrix), -1, matrix.shape[2])


@dataclass(frozen=True)
class LevelRoot(_ByNode):
    """The root of a grouping with independent levels, which all share one small matrix.

    Its rows and columns run over the levels of the first term, then of the second, and so on.
    """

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
        """Return L u, for u of shape (nodes, terms, levels)."""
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
        """Return L⁻¹ dC L⁻ᵀ u, as `ColumnRoot.stretched` does."""
        relative = np.linalg.solve(self.values, changes)
        by_term = (relative + relative.swapaxes(1, 2)) @ u.reshape(1, -1, self.n_levels)
        return by_term.reshape(len(changes), *u.shape[1:])

    def gradient(self, mean: Matrix, root: Array) -> Array:
        """Return the log evidence's gradient in `parameters`, as `ColumnRoot.gradient` does."""
        by_term = (part.reshape(len(part), self.values.shape[1], -1) for part in (mean, root))
        return self.gradient_from_squares(sum(part @ part.swapaxes(1, 2) for part in by_term))

    def gradient_from_squares(self, squares: Array | int) -> Array:
        """Return that gradient, R⁻ᵀ Σ (E u uᵀ - I), from the sum of E u uᵀ over the levels.

        R is the shared matrix, `values`.
        """
        excess = squares - self.n_levels * np.eye(self.values.shape[1])
        return np.asarray(np.linalg.solve(self.values.swapaxes(1, 2), excess))


def _for_each_level(small: Array, matrix: Array) -> Array:
    """Multiply each level's rows of a matrix by the same small one."""
    if small.shape[1] == 1:
        return small * matrix
    mixed = small @ matrix.reshape(len(matrix), small.shape[1], -1)
    return mixed.reshape(len(mixed), *matrix.shape[1:])


@dataclass(frozen=True)
class StateSpaceRoot(LevelRoot, ABC):
    """The root of a Gaussian Markov chain over the levels: x[t] = T[t] x[t - 1] + Q[t] u[t].

    A level's effects are the state x, and rows give a column of zeros to any term that they don't
    read, such as a trend's slope. T is 0 where a series starts, and Q then holds its start. A
    subclass gives T and Q, and the derivatives in its own `parameters`.
    """

    @property
    @abstractmethod
    def transition_matrices(self) -> Array:
        """T, in the shape (nodes, terms, terms, levels)."""

    @property
    @abstractmethod
    def innovation_roots(self) -> Array:
        """Q, in the same shape."""

    @abstractmethod
    def gradient_from_moments(self, squares: Array, with_earlier: Array) -> Array:
        """Return the log evidence's gradient, from the posterior means of u uᵀ and u x[t - 1]ᵀ.

        Both have that shape too. The gradient in T is Q⁻ᵀ E[u x[t - 1]ᵀ], and that in Q is
        Q⁻ᵀ (E[u uᵀ] - I).
        """

    @abstractmethod
    def stretched(self, changes: Array, u: Array) -> Array: ...

    def _by_state(self, matrix: Array) -> Array:
        """Reshape (nodes, terms x levels, any) to (nodes, terms, any, levels)."""
        return matrix.reshape(len(matrix), self.values.shape[1], self.n_levels, -1).swapaxes(2, 3)

    def _by_effect(self, states: Array) -> Array:
        return states.swapaxes(2, 3).reshape(len(states), self.shape[0], -1)

    def _states(self, u: Array) -> Array:
        return forwards(self.transition_matrices, product(self.innovation_roots, u))

    def _transposed_states(self, weights: Array) -> Array:
        gathered = backwards(self.transition_matrices, weights)
        return product(transposed(self.innovation_roots), gathered)

    def effects(self, u: Array) -> Array:
        return self._states(u[:, :, None])[:, :, 0]

    def times(self, matrix: Array) -> Array:
        return self._by_effect(self._states(self._by_state(matrix)))

    def transposed_times(self, matrix: Array) -> Array:
        return self._by_effect(self._transposed_states(self._by_state(matrix)))

    @property
    def diagonal(self) -> Matrix:
        return np.ones((len(self.values), self.shape[0]))

    def mixed(self, matrix: Array) -> Array:
        return self.transposed_times(matrix)

    def gradient(self, mean: Matrix, root: Array) -> Array:
        u = self._by_state(np.concatenate([mean[:, :, None], root], axis=2))
        earlier = lagged(self._states(u))
        squares, with_earlier = (np.einsum("nicl,njcl->nijl", u, right) for right in (u, earlier))
        return self.gradient_from_moments(squares, with_earlier)


Root: TypeAlias = ColumnRoot | LevelRoot


@dataclass(frozen=True)
class Roots:
    """The whole root: the block of the plain coefficients, and then that of each grouping."""

    blocks: tuple[Root, ...]

    @staticmethod
    def joined(parts: Sequence[Roots]) -> Roots:
        """Return the nodes of all these parts, in order."""
        by_block = zip(*(part.blocks for part in parts), strict=True)
        return Roots(tuple(first.joined(others) for first, *others in by_block))

    def __len__(self) -> int:
        return len(self.blocks[0].values)

    def with_values(self, values: Sequence[Array]) -> Roots:
        pairs = zip(self.blocks, values, strict=True)
        return Roots(tuple(replace(block, values=new) for block, new in pairs))

    def take(self, nodes: Indices) -> Roots:
        return Roots(tuple(block.take(nodes) for block in self.blocks))

    def scaled(self, factors: Vector) -> Roots:
        """Multiply each node's root by its factor."""
        return self.with_values(
            [np.ascontiguousarray((block.values.T * factors).T) for block in self.blocks]
        )

    @property
    def columns(self) -> ColumnRoot:
        """The root of the plain coefficients."""
        first = self.blocks[0]
        assert isinstance(first, ColumnRoot)
        return first

    @cached_property
    def groups(self) -> tuple[LevelRoot, ...]:
        return tuple(block for block in self.blocks if isinstance(block, LevelRoot))
