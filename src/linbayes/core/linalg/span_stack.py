"""A sparse matrix after a recurrence along its columns, which is held without filling it in.

The columns are a chain's effects, term by term, as in a `Stack`. A recurrence spreads each entry
over all later or earlier levels, but only through the state. So within a span of consecutive
levels, every column is a combination of a few vectors: the unit vectors of the rows that the span's
own entries are in, and those that the states carry in from the other spans. Such a matrix is
semiseparable.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, Vector
from linbayes.core.linalg.chains import forwards, lagged, led, transposed
from linbayes.core.linalg.stacks import DenseStack, SparseStack, by_level

# A span's own work grows with its length, and that between spans with the square of the rows over
# its length. The two are about equal at this many rows for each level of a span.
_ROWS_FOR_EACH_LEVEL = 10
_SHORTEST, _LONGEST = 4, 128
_NEGLIGIBLE = 1e-100  # of a row's largest carried value. Products of less would underflow, slowly.


@dataclass(frozen=True)
class SpanStack:
    """Such a matrix for each node. Its methods that a `Stack` has do the same."""

    values: Array  # (nodes, spans, levels in a span, terms, vectors): the combinations
    rows: Indices  # (spans, unit vectors), distinct within each span
    carried: Array  # (nodes, spans, further vectors, rows of the matrix)
    n_levels: int

    @staticmethod
    def of(stack: SparseStack, n_terms: int, n_levels: int) -> SpanStack:
        """Divide the columns of a sparse stack's first terms into spans."""
        width = stack[0].shape[0]
        entries = [matrix[:, : n_terms * n_levels].tocoo() for matrix in stack.matrices]
        crowding = math.sqrt(max(entries[0].nnz / n_levels, 1.0))
        length = min(max(round(width / _ROWS_FOR_EACH_LEVEL / crowding), _SHORTEST), _LONGEST)
        n_spans = -(-n_levels // length)
        is_touched = np.zeros((n_spans, width), dtype=bool)
        for of_node in entries:
            is_touched[of_node.col % n_levels // length, of_node.row] = True
        ranks = np.cumsum(is_touched, axis=1, dtype=np.int32) - 1
        count = int(ranks[:, -1].max()) + 1
        values = np.zeros((len(entries), n_spans * length, n_terms, count))
        for filling, of_node in zip(values, entries, strict=True):
            terms, levels = np.divmod(of_node.col, n_levels)
            filling[levels, terms, ranks[levels // length, of_node.row]] = of_node.data
        return SpanStack(
            values.reshape(len(entries), n_spans, length, n_terms, count),
            np.argsort(~is_touched, axis=1, kind="stable")[:, :count],
            np.zeros((len(entries), n_spans, 0, width)),
            n_levels,
        )

    def take(self, nodes: Indices) -> SpanStack:
        return replace(self, values=self.values[nodes], carried=self.carried[nodes])

    def scaled(self, factors: Vector) -> SpanStack:
        return replace(self, values=self.values * factors[:, None, None, None, None])

    def _by_span(self, blocks: Array) -> Array:
        """Reshape (nodes, rows, columns, levels) as `values` is, with zeros past the last level."""
        n_spans, length = self.values.shape[1:3]
        filled = np.zeros((len(blocks), n_spans * length, *blocks.shape[1:3]))
        filled[:, : self.n_levels] = np.moveaxis(blocks, 3, 1)
        return filled.reshape(len(blocks), n_spans, length, *blocks.shape[1:3])

    def _by_level(self, values: Array) -> Array:
        """Reshape (nodes, spans, levels in a span, ...) to (nodes, levels, ...)."""
        return values.reshape(len(values), -1, *values.shape[3:])[:, : self.n_levels]

    @property
    def _flat(self) -> Array:
        """The combinations, with each span's columns on one axis."""
        return self.values.reshape(*self.values.shape[:2], -1, self.values.shape[4])

    def multiplied(self, blocks: Array) -> SpanStack:
        """Multiply each level's columns, taken as the rows of a matrix, by its block."""
        return replace(self, values=block_product(self._by_span(blocks), self.values))

    def beside(self, earlier: SpanStack) -> SpanStack:
        """Put the terms of a stack that this one was made from before its own."""
        missing = self.values.shape[4] - earlier.values.shape[4]
        padded = np.pad(earlier.values, [(0, 0)] * 4 + [(0, missing)])
        return replace(self, values=np.concatenate([padded, self.values], axis=3))

    def forwards(self, steps: Array, *, lag: bool = False) -> SpanStack:
        """Run `chains.forwards` along the levels. With `lag`, each gets the result before it."""
        return self._run(self._by_span(steps), slice(None), lag)

    def backwards(self, steps: Array) -> SpanStack:
        return self._run(self._by_span(led(transposed(steps))), slice(None, None, -1), False)

    def _run(self, steps: Array, order: slice, lag: bool) -> SpanStack:
        """Run the recurrence within every span at once, and then from span to span."""
        _, n_spans, length, size, count = self.values.shape
        n_nodes = max(len(steps), len(self.values))
        values = np.empty((n_nodes, n_spans, length, size, count + size))
        state = np.zeros((n_nodes, n_spans, size, count + size))
        state[..., count:] = np.eye(size)
        for place in range(length)[order]:
            before, state = state, block_product(steps[:, :, place], state)
            state[..., :count] += self.values[:, :, place]
            values[:, :, place] = before if lag else state
        parts = state[..., count:], self._expanded(state[..., :count])
        entering = lagged(forwards(*(np.moveaxis(part[:, order], 1, 3) for part in parts)))
        sizes = np.abs(entering)
        entering[sizes < _NEGLIGIBLE * sizes.max(axis=3, keepdims=True)] = 0.0
        carried = np.broadcast_to(self.carried, (n_nodes, *self.carried.shape[1:]))
        carried = np.concatenate([carried, np.moveaxis(entering, 3, 1)[:, order]], axis=2)
        return replace(self, values=values, carried=carried)

    def _expanded(self, combinations: Array, spans: Indices | slice = slice(None)) -> Array:
        """Turn combinations of shape (nodes, spans, any, vectors) into whole columns."""
        rows = self.rows[spans]
        columns = block_product(combinations[..., rows.shape[1] :], self.carried[:, spans])
        own = np.moveaxis(combinations[..., : rows.shape[1]], 2, 3)
        np.moveaxis(columns, 2, 3)[:, np.arange(len(rows))[:, None], rows] += own
        return columns

    def times(self, vectors: Matrix) -> Matrix:
        weights = self._by_span(vectors.reshape(len(vectors), 1, -1, self.n_levels))
        summed = (weights.reshape(*weights.shape[:2], 1, -1) @ self._flat)[:, :, 0]
        count, width = self.rows.shape[1], self.carried.shape[3]
        of_units = by_level(self.rows.ravel(), width, summed[..., :count].reshape(len(summed), -1))
        further = summed[..., count:].reshape(len(summed), 1, -1)
        return of_units + (further @ self._flat_carried)[:, 0]

    @property
    def _flat_carried(self) -> Array:
        return self.carried.reshape(len(self.carried), -1, self.carried.shape[3])

    def carried_times(self, matrices: Array) -> Array:
        """Multiply the carried vectors by a matrix for each node: (nodes, spans, vectors, any)."""
        moved = self._flat_carried @ matrices
        return moved.reshape(len(moved), *self.carried.shape[1:3], -1)

    def transposed_times(self, matrices: Array, columns: Indices | None = None) -> Array:
        if columns is not None:
            distinct, places = np.unique(columns, return_inverse=True)
            return self.of_columns(distinct).transposed_times(matrices).take(places, axis=1)
        count = self.rows.shape[1]
        moved = self._flat[..., :count] @ matrices[:, self.rows]
        moved = moved + block_product(self._flat[..., count:], self.carried_times(matrices))
        by_level = self._by_level(moved.reshape(len(moved), *self.values.shape[1:4], -1))
        return by_level.swapaxes(1, 2).reshape(len(moved), -1, matrices.shape[2])

    def of_columns(self, kept: Indices) -> DenseStack:
        terms, levels = np.divmod(kept, self.n_levels)
        spans, places = np.divmod(levels, self.values.shape[2])
        columns = self._expanded(self.values[:, spans, places, terms][:, :, None], spans)
        return DenseStack(columns[:, :, 0].swapaxes(1, 2))

    def gram(self) -> Array:
        """Return M Mᵀ: the products within each span, and one large one for all that is carried."""
        count, width = self.rows.shape[1], self.carried.shape[3]
        products = self._flat.swapaxes(2, 3) @ self._flat
        pairs = (self.rows[:, :, None] * width + self.rows[:, None]).ravel()
        within = by_level(pairs, width**2, products[:, :, :count, :count].reshape(-1, len(pairs)))
        products[:, :, count:, count:] /= 2
        halves = self._expanded(products[:, :, count:]).reshape(len(products), -1, width)
        across = halves.swapaxes(1, 2) @ self._flat_carried
        return within.reshape(across.shape) + across + across.swapaxes(1, 2)

    def level_products(self, covariance: Array, of_carried: Array) -> Array:
        """Return each level's block of Mᵀ covariance M: shape (nodes, terms, terms, levels).

        `of_carried` is `carried_times` that covariance.
        """
        spans, count = np.arange(len(self.rows))[:, None], self.rows.shape[1]
        size = self.values.shape[4]
        among = np.empty((len(covariance), len(self.rows), size, size))
        among[:, :, :count, :count] = covariance[:, self.rows[:, :, None], self.rows[:, None]]
        among[:, :, :count, count:] = of_carried.swapaxes(2, 3)[:, spans, self.rows]
        among[:, :, count:, :count] = among[:, :, :count, count:].swapaxes(2, 3)
        among[:, :, count:, count:] = of_carried @ self.carried.swapaxes(2, 3)
        moved = (self._flat @ among).reshape(len(among), *self.values.shape[1:])
        products = np.einsum("nsliv,nsljv->nslij", moved, self.values)
        return np.moveaxis(self._by_level(products), 1, 3)

    def row_products(
        self, covariance: Array, of_carried: Array, levels: Indices, places: Indices, x: Matrix
    ) -> Array:
        """Return Mᵀ covariance x at each sparse row's own level: shape (nodes, terms, rows).

        A row has the values x at some places. Both have the shape (rows, entries).
        """
        spans, within = np.divmod(levels, self.values.shape[2])
        pairs = places[:, :, None] * covariance.shape[1] + self.rows[spans][:, None]
        of_units = covariance.reshape(len(covariance), -1).take(pairs, axis=1)
        of_further = of_carried.swapaxes(2, 3)[:, spans[:, None], places]
        moved = [np.einsum("nrjv,rj->nrv", part, x) for part in (of_units, of_further)]
        return np.einsum("nrtv,nrv->ntr", self.values[:, spans, within], np.concatenate(moved, 2))


def block_product(left: Array, right: Array) -> Array:
    """Multiply the matrices on the last two axes. Most chains have one state."""
    return left * right if left.shape[-1] == 1 else left @ right
