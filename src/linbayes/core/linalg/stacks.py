"""A matrix for each node, dense or sparse, whose columns are a grouping's effects, term by term."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, Rows, Vector, dense


def by_level(codes: Indices, n_levels: int, values: Array) -> Array:
    """Sum values within each level, over the last axis. `codes` gives each value's level."""
    flat = values.reshape(-1, len(codes))
    if len(flat) > len(codes) / 100:  # a call for each would cost more than its work
        places = n_levels * np.arange(len(flat))[:, None] + codes
        sums = np.bincount(places.ravel(), flat.ravel(), len(flat) * n_levels)
    else:
        sums = np.array([np.bincount(codes, row, n_levels) for row in flat])
    return np.asarray(sums, np.float64).reshape(*values.shape[:-1], n_levels)


class Stack(Protocol):
    """A matrix for each node. A stack of one matrix serves for any number of nodes."""

    def __getitem__(self, node: int) -> Rows: ...

    def __add__(self, other: Self) -> Self: ...

    def take(self, nodes: Indices) -> Self: ...

    def joined(self, others: Sequence[Self]) -> Self:
        """Return its nodes, followed by those of the others."""

    def scaled(self, factors: Vector) -> Self: ...

    def summed(self, weights: Vector) -> Self:
        """Return the weighted sum over the nodes."""

    def over(self, others: Sequence[Self]) -> Self:
        """Put the rows of the others below its own."""

    def of_rows(self, kept: Indices) -> Self: ...

    def of_columns(self, kept: Indices) -> Self: ...

    def times(self, vectors: Matrix) -> Matrix:
        """Multiply each node's vector by its matrix."""

    def transposed_times(self, matrices: Array, columns: Indices | None = None) -> Array:
        """Return Mᵀ @ matrices for shape (nodes, rows, any), with some of M's columns or all."""

    def filled(self) -> Array:
        """Return it as a dense array of shape (nodes, rows, columns)."""

    def gram(self) -> Array:
        """Return M Mᵀ for each matrix M."""

    def mixed(self, mixing: Array, outer_levels: Indices | None = None) -> Self:
        """Multiply each level's columns by its own matrix, and add them up within outer levels.

        `mixing` has the shape (nodes, terms, new terms, levels).
        """


@dataclass(frozen=True)
class DenseStack:
    """A `Stack` held as one array of shape (nodes, rows, columns)."""

    values: Array

    def __getitem__(self, node: int) -> Rows:
        return self.values[node]

    def __add__(self, other: DenseStack) -> DenseStack:
        return DenseStack(self.values + other.values)

    def take(self, nodes: Indices) -> DenseStack:
        return DenseStack(self.values[nodes])

    def joined(self, others: Sequence[DenseStack]) -> DenseStack:
        return DenseStack(np.concatenate([stack.values for stack in (self, *others)]))

    def scaled(self, factors: Vector) -> DenseStack:
        return DenseStack(self.values * factors[:, None, None])

    def summed(self, weights: Vector) -> DenseStack:
        return DenseStack(np.tensordot(weights, self.values, 1)[None])

    def over(self, others: Sequence[DenseStack]) -> DenseStack:
        return DenseStack(np.concatenate([stack.values for stack in (self, *others)], axis=1))

    def of_rows(self, kept: Indices) -> DenseStack:
        return DenseStack(self.values.take(kept, axis=1))

    def of_columns(self, kept: Indices) -> DenseStack:
        return DenseStack(self.values.take(kept, axis=2))

    def times(self, vectors: Matrix) -> Matrix:
        if len(self.values) == 1:
            return vectors @ self.values[0].T
        return (self.values @ vectors[:, :, None])[:, :, 0]

    def transposed_times(self, matrices: Array, columns: Indices | None = None) -> Array:
        chosen = self.values if columns is None else self.values.take(columns, axis=2)
        if len(chosen) == 1 and matrices.shape[2] == 1:
            return (matrices[:, :, 0] @ chosen[0])[:, :, None]
        return chosen.swapaxes(1, 2) @ matrices

    def filled(self) -> Array:
        return self.values

    def gram(self) -> Array:
        return self.values @ self.values.swapaxes(1, 2)

    def mixed(self, mixing: Array, outer_levels: Indices | None = None) -> DenseStack:
        n_nodes, n_terms, _, n_levels = mixing.shape
        by_term = self.values.reshape(*self.values.shape[:2], n_terms, n_levels)
        mixed = np.einsum("nmjl,njil->nmil", by_term, mixing)
        if outer_levels is not None:
            mixed = by_level(outer_levels, int(outer_levels.max()) + 1, mixed)
        return DenseStack(mixed.reshape(n_nodes, mixed.shape[1], -1))


@dataclass(frozen=True)
class SparseStack:
    """A `Stack` held as a sparse matrix for each node."""

    matrices: tuple[Rows, ...]  # in compressed rows

    def _for(self, n_nodes: int) -> tuple[Rows, ...]:
        """Return a matrix for each node, by repeating a lone one."""
        return self.matrices * (n_nodes // len(self.matrices))

    def __getitem__(self, node: int) -> Rows:
        return self.matrices[node]

    def __add__(self, other: SparseStack) -> SparseStack:
        return SparseStack(tuple(map(operator.add, self.matrices, other.matrices)))

    def take(self, nodes: Indices) -> SparseStack:
        return SparseStack(tuple(self.matrices[node] for node in nodes))

    def joined(self, others: Sequence[SparseStack]) -> SparseStack:
        return SparseStack(tuple(m for stack in (self, *others) for m in stack.matrices))

    def scaled(self, factors: Vector) -> SparseStack:
        return SparseStack(tuple(map(operator.mul, self._for(len(factors)), factors)))

    def summed(self, weights: Vector) -> SparseStack:
        first, *others = self.scaled(weights).matrices
        return SparseStack((sum(others, first),))

    def over(self, others: Sequence[SparseStack]) -> SparseStack:
        from scipy.sparse import vstack

        by_node = zip(*(stack.matrices for stack in (self, *others)), strict=True)
        return SparseStack(tuple(vstack(matrices, format="csr") for matrices in by_node))

    def of_rows(self, kept: Indices) -> SparseStack:
        return SparseStack(tuple(matrix[kept] for matrix in self.matrices))

    def of_columns(self, kept: Indices) -> SparseStack:
        return SparseStack(tuple(matrix[:, kept] for matrix in self.matrices))

    def times(self, vectors: Matrix) -> Matrix:
        if len(self.matrices) == 1:
            return np.asarray(self.matrices[0] @ vectors.T).T
        return np.array(list(map(operator.matmul, self.matrices, vectors)))

    def transposed_times(self, matrices: Array, columns: Indices | None = None) -> Array:
        if len(self.matrices) == 1 and matrices.shape[2] == 1 and columns is None:
            return np.asarray(self.matrices[0].T @ matrices[:, :, 0].T).T[:, :, None]
        chosen = (m if columns is None else m[:, columns] for m in self._for(len(matrices)))
        return _stacked([matrix.T @ other for matrix, other in zip(chosen, matrices, strict=True)])

    def filled(self) -> Array:
        return _stacked(list(map(dense, self.matrices)))

    def gram(self) -> Array:
        return _stacked([_sparse_gram(matrix) for matrix in self.matrices])

    def mixed(self, mixing: Array, outer_levels: Indices | None = None) -> SparseStack:
        """Mix each level's columns as `Stack.mixed` says, by one sparse product for each node."""
        from scipy.sparse import csr_array

        n_nodes, n_terms, n_new, n_levels = mixing.shape
        pairs = zip(self._for(n_nodes), mixing, strict=True)
        if outer_levels is None and n_terms == n_new == 1:
            scaled = (
                csr_array((m.data * of_node.ravel()[m.indices], m.indices, m.indptr), shape=m.shape)
                for m, of_node in pairs
            )
            return SparseStack(tuple(scaled))
        targets = np.arange(n_levels) if outer_levels is None else outer_levels
        n_targets = int(targets.max()) + 1
        columns = np.tile((targets[:, None] + n_targets * np.arange(n_new)).ravel(), n_terms)
        starts = np.arange(0, len(columns) + 1, n_new)
        shape = n_terms * n_levels, n_new * n_targets
        return SparseStack(
            tuple(
                m @ csr_array((of_node.swapaxes(1, 2).ravel(), columns, starts), shape=shape)
                for m, of_node in pairs
            )
        )


def _sparse_gram(matrix: Rows) -> Matrix:
    if matrix.nnz > 0.08 * matrix.shape[0] * matrix.shape[1]:  # BLAS then wins, zeros and all
        filled = dense(matrix)
        return filled @ filled.T
    return dense(matrix @ matrix.T)


def _stacked(matrices: list[Matrix]) -> Array:
    return matrices[0][None] if len(matrices) == 1 else np.stack(matrices)


def stack_of(matrix: Rows, *, sparse: bool) -> Stack:
    """Return the stack of one matrix."""
    if not sparse:
        return DenseStack(np.ascontiguousarray(dense(matrix))[None])
    from scipy.sparse import csr_array

    return SparseStack((csr_array(matrix),))
