"""The root of a stationary path, whose correlation over a gap is exp(-rate x gap).

In units of its sd, x[i] = kept[i] x[i - 1] + fresh[i] u[i], with kept² + fresh² = 1.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from linbayes.core.linalg.arrays import Array, Indices, Matrix, Vector
from linbayes.core.linalg.chains import backwards, forwards, lagged, led
from linbayes.core.priors.roots import LevelRoot, Roots


def kept_and_fresh(rates: Vector, gaps: Vector) -> tuple[Matrix, Matrix]:
    """By node and gap."""
    decays = np.outer(rates, gaps)
    return np.exp(-decays), np.sqrt(-np.expm1(-2 * decays))


@dataclass(frozen=True)
class PathRoot(LevelRoot):
    """Each level has the covariance that `values` is the root of. Its series lie end to end."""

    rates: Vector  # by node
    gaps: Vector  # back from each level, and infinite where a series starts

    @property
    def parameters(self) -> Array:
        return np.column_stack([self.values.reshape(len(self.values), -1), np.log(self.rates)])

    def take(self, nodes: Indices) -> Self:
        return replace(self, values=self.values[nodes], rates=self.rates[nodes])

    def joined(self, others: Sequence[Self]) -> Self:
        rates = np.concatenate([each.rates for each in (self, *others)])
        return replace(super().joined(others), rates=rates)

    @cached_property
    def transitions(self) -> tuple[Array, Array]:
        """What is kept and what is fresh, as blocks of one number."""
        kept, fresh = kept_and_fresh(self.rates, self.gaps)
        return kept[:, None, None], fresh[:, None, None]

    @property
    def _slopes(self) -> tuple[Array, Array]:
        """Of those two in the log of the rate, each over what is fresh."""
        kept, fresh = self.transitions
        decays = np.outer(self.rates, np.nan_to_num(self.gaps, posinf=0.0))[:, None, None]
        return -decays * kept / fresh, decays * (kept / fresh) ** 2

    def _along(self, matrix: Array) -> Array:
        """From a row for each term of each level, to the shape (nodes, 1, any, levels)."""
        by_level = matrix.reshape(len(matrix), self.values.shape[1], self.n_levels, -1)
        return by_level.swapaxes(2, 3).reshape(len(matrix), 1, -1, self.n_levels)

    def _back(self, along: Array) -> Array:
        by_term = along.reshape(len(along), self.values.shape[1], -1, self.n_levels)
        return by_term.swapaxes(2, 3).reshape(len(along), self.shape[0], -1)

    def _path(self, along: Array) -> Array:
        kept, fresh = self.transitions
        return forwards(kept, fresh * along)

    def _transposed_path(self, along: Array) -> Array:
        kept, fresh = self.transitions
        return fresh * backwards(kept, along)

    def effects(self, u: Array) -> Array:
        return self.values @ self._path(u[:, None])[:, 0]

    def times(self, matrix: Array) -> Array:
        return super().times(self._back(self._path(self._along(matrix))))

    def transposed_times(self, matrix: Array) -> Array:
        return super().transposed_times(self._back(self._transposed_path(self._along(matrix))))

    @property
    def diagonal(self) -> Matrix:
        return np.ones((len(self.values), self.shape[0]))

    def mixed(self, matrix: Array) -> Array:
        return self.transposed_times(matrix)

    def stretched(self, changes: Array, u: Array) -> Array:
        (of_kept, of_fresh), along = self._slopes, u.reshape(1, 1, -1, self.n_levels)
        by_rate = of_kept * lagged(self._path(along)) + 2 * of_fresh * along
        by_rate += self._transposed_path(led(of_kept * along))
        found = super().stretched(changes[:, :-1].reshape(-1, *self.values.shape[1:]), u)
        return found + (changes[:, -1:] * by_rate.ravel()).reshape(found.shape)

    def gradient(self, mean: Matrix, root: Array) -> Array:
        u = self._along(np.concatenate([mean[:, :, None], root], axis=2))
        by_term = u.reshape(len(u), self.values.shape[1], -1, self.n_levels)
        squares = np.einsum("nicl,njcl->nijl", by_term, by_term)
        return self.gradient_from_moments(squares, (u * lagged(self._path(u))).sum(axis=(1, 2)))

    def gradient_from_moments(self, squares: Array, products: Matrix) -> Array:
        """From each level's posterior means of u uᵀ, and of u · the x before it."""
        of_kept, of_fresh = (each[:, 0, 0] for each in self._slopes)
        excess = np.einsum("niil->nl", squares) - self.values.shape[1]
        of_values = self.gradient_from_squares(squares.sum(axis=3)).reshape(len(squares), -1)
        return np.column_stack([of_values, (of_kept * products + of_fresh * excess).sum(axis=1)])


def rates_of(roots: Roots) -> dict[int, Vector]:
    """By the place of each path among the groupings."""
    return {at: own.rates for at, own in enumerate(roots.groups) if isinstance(own, PathRoot)}
