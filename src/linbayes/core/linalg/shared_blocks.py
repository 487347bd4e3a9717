"""Matrices for each level of a chain, where many levels share one.

A process moves in the same way over every gap of one length, and most series have few distinct
gaps. Work on the matrices is then done once for each kind of level, and the commonest kind meets
its vectors in one large product. Vectors have the shape (nodes, rows, any, levels).
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from linbayes.common.arrays import Array, Indices
from linbayes.core.linalg.stacks import by_level


class Pairs(NamedTuple):
    """The distinct pairs among some pairs of kinds."""

    firsts: Indices
    seconds: Indices
    kinds: Indices  # which of them each pair is

    @staticmethod
    def of(firsts: Indices, seconds: Indices) -> Pairs:
        base = int(seconds.max()) + 1
        distinct, kinds = np.unique(firsts * base + seconds, return_inverse=True)
        return Pairs(distinct // base, distinct % base, kinds.reshape(firsts.shape))


def by_kind(kinds: Indices, n_kinds: int, matrices: Array) -> Array:
    """Sum matrices of shape (nodes, levels, rows, columns) within each kind of level."""
    return np.moveaxis(by_level(kinds, n_kinds, np.moveaxis(matrices, 1, 3)), 3, 1)


def _commonest(kinds: Indices) -> tuple[int, Indices]:
    """Return the commonest kind, and the levels that are of another."""
    usual = int(np.bincount(kinds, minlength=1).argmax())
    return usual, np.flatnonzero(kinds != usual)


def outer_products(kinds: Indices, n_kinds: int, left: Array, right: Array) -> Array:
    """Sum left rightᵀ within each kind of level, for vectors of shape (nodes, rows, levels)."""
    usual, others = _commonest(kinds)
    sums = np.zeros((len(left), n_kinds, left.shape[1], right.shape[1]))
    if len(others):
        products = np.einsum("nil,njl->nlij", left[..., others], right[..., others])
        sums += by_kind(kinds[others], n_kinds, products)
    sums[:, usual] = (left * (kinds == usual)) @ right.swapaxes(1, 2)
    return sums


@dataclass(frozen=True)
class SharedBlocks:
    """A square matrix for each level, which is one of a few."""

    matrices: Array  # (nodes, kinds, rows, rows)
    kinds: Indices  # of each level

    @cached_property
    def _usual(self) -> tuple[int, Indices]:
        return _commonest(self.kinds)

    def times(self, vectors: Array) -> Array:
        return self._applied(self.matrices, vectors)

    def transposed_times(self, vectors: Array) -> Array:
        return self._applied(self.matrices.swapaxes(2, 3), vectors)

    def _applied(self, matrices: Array, vectors: Array) -> Array:
        usual, others = self._usual
        count, size, n_any, n_levels = vectors.shape
        flat = matrices[:, usual] @ np.ascontiguousarray(vectors).reshape(count, size, -1)
        result = flat.reshape(len(flat), size, n_any, n_levels)
        if len(others):
            moved = matrices[:, self.kinds[others]] @ vectors[..., others].transpose(0, 3, 1, 2)
            result[..., others] = moved.transpose(0, 2, 3, 1)
        return result


@dataclass(frozen=True)
class Recurrence:
    """The map from inputs to x[i] = steps[i] @ x[i - 1] + inputs[i], with x[0] = inputs[0].

    It is solved by cyclic reduction, as in `linalg.chains`.
    """

    into_odd: SharedBlocks  # the steps to the odd levels
    into_even: SharedBlocks  # and to the even ones after the first
    of_odd: Recurrence | None  # that of the odd levels alone, unless there is at most one

    @staticmethod
    def of(steps: SharedBlocks) -> Recurrence:
        matrices, kinds = steps.matrices, steps.kinds
        of_odd = None
        if len(kinds) > 3:
            pairs = Pairs.of(kinds[:-1:2], kinds[1::2])
            over_two = matrices[:, pairs.seconds] @ matrices[:, pairs.firsts]
            of_odd = Recurrence.of(SharedBlocks(over_two, pairs.kinds))
        into_odd, into_even = (SharedBlocks(matrices, kinds[first::2]) for first in (1, 2))
        return Recurrence(into_odd, into_even, of_odd)

    def forwards(self, inputs: Array) -> Array:
        n = inputs.shape[3]
        at_odd = self.into_odd.times(inputs[..., :-1:2]) + inputs[..., 1::2]
        if self.of_odd is not None:
            at_odd = self.of_odd.forwards(at_odd)
        states = np.empty((*at_odd.shape[:3], n))
        states[..., 0], states[..., 1::2] = inputs[..., 0], at_odd
        states[..., 2::2] = self.into_even.times(at_odd[..., : (n - 1) // 2]) + inputs[..., 2::2]
        return states

    def backwards(self, inputs: Array) -> Array:
        """Apply the transpose: x[i] = steps[i + 1]ᵀ @ x[i + 1] + inputs[i]."""
        from_even = self.into_even.transposed_times(inputs[..., 2::2])
        states = np.array(np.broadcast_to(inputs, (len(from_even), *inputs.shape[1:])), order="C")
        states[..., 1:-1:2] += from_even
        if self.of_odd is not None:
            states[..., 1::2] = self.of_odd.backwards(states[..., 1::2])
        states[..., :-1:2] += self.into_odd.transposed_times(states[..., 1::2])
        return states
