"""The root of a path in time, which keeps exp(-rate x gap) of its value over a gap.

In units of its sd, x[i] = kept[i] x[i - 1] + fresh[i] u[i]. Where it is stationary,
kept² + fresh² = 1. A negative rate stands for a negative correlation, which decays as the rate's
size says and changes sign at every step. A random walk has a rate of all but 0, and an sd of its
own at its start.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from linbayes.core.linalg.arrays import Array, Indices, Matrix, Vector
from linbayes.core.linalg.chains import backwards, forwards, identity, lagged, led
from linbayes.core.priors.roots import LevelRoot, Roots, StateSpaceRoot


def kept_and_fresh(rates: Vector, gaps: Vector) -> tuple[Matrix, Matrix]:
    """Return the size of the correlation and the share of the sd that is new, by node and gap."""
    decays = np.outer(np.abs(rates), gaps)
    return np.exp(-decays), np.sqrt(-np.expm1(-2 * decays))


def alternation(rates: Vector, steps: Vector) -> Matrix:
    """Return -1 where the rate is negative and the nearest whole step is odd, and otherwise 1."""
    is_odd = np.rint(np.nan_to_num(steps, posinf=0.0)) % 2 == 1
    return np.where(np.outer(rates < 0, is_odd), -1.0, 1.0)


@dataclass(frozen=True)
class Dynamics:
    """How a path moves, by node. Its sds are over its typical one, so 1 if it is stationary."""

    rates: Vector
    first_sds: Vector  # at the first time of a series
    limiting_sds: Vector  # long after that

    @staticmethod
    def stationary(rates: Vector) -> Dynamics:
        return Dynamics(rates, np.ones(len(rates)), np.ones(len(rates)))

    @staticmethod
    def joined(parts: Sequence[Dynamics]) -> Dynamics:
        return Dynamics(*np.hstack([astuple(part) for part in parts]))

    def take(self, nodes: Indices) -> Dynamics:
        return Dynamics(self.rates[nodes], self.first_sds[nodes], self.limiting_sds[nodes])

    @property
    def correlations(self) -> Vector:
        """Over one step."""
        return np.copysign(np.exp(-np.abs(self.rates)), self.rates)

    def sds_at(self, ages: Vector) -> Matrix:
        """Return the sd so many steps after the start of a series, by node and age."""
        kept, fresh = kept_and_fresh(self.rates, ages)
        return np.hypot(self.first_sds[:, None] * kept, self.limiting_sds[:, None] * fresh)


@dataclass(frozen=True)
class PathRoot(StateSpaceRoot):
    """Each level has the covariance that `values` is the root of. Its series lie end to end."""

    dynamics: Dynamics
    gaps: Vector  # back from each level, and infinite where a series starts

    @property
    def rates(self) -> Vector:
        return self.dynamics.rates

    @property
    def parameters(self) -> Array:
        """The last is atanh of the correlation, which is smooth where that changes sign.

        Gradients in these hold for a stationary path only.
        """
        fisher_z = np.copysign(np.log1p(2 / np.expm1(np.abs(self.rates))) / 2, self.rates)
        return np.column_stack([self.values.reshape(len(self.values), -1), fisher_z])

    def take(self, nodes: Indices) -> Self:
        return replace(self, values=self.values[nodes], dynamics=self.dynamics.take(nodes))

    def joined(self, others: Sequence[Self]) -> Self:
        dynamics = Dynamics.joined([each.dynamics for each in (self, *others)])
        return replace(super().joined(others), dynamics=dynamics)

    @cached_property
    def transitions(self) -> tuple[Array, Array]:
        """What is kept and what is fresh, as blocks of one number."""
        kept, fresh = kept_and_fresh(self.rates, self.gaps)
        fresh *= self.dynamics.limiting_sds[:, None]
        fresh[:, np.isinf(self.gaps)] = self.dynamics.first_sds[:, None]
        if (self.rates < 0).any():
            kept *= alternation(self.rates, self.gaps)
        return kept[:, None, None], fresh[:, None, None]

    @property
    def transition_matrices(self) -> Array:
        return self.transitions[0] * identity(self.values.shape[1])

    @property
    def innovation_roots(self) -> Array:
        return self.values[..., None] * self.transitions[1]

    @property
    def _slopes(self) -> tuple[Array, Array]:
        """Of those two in atanh of the correlation, each over what is fresh."""
        kept, fresh = self.transitions
        # The slope of log |ρ| is (1 - ρ²) / ρ, which is 2 sinh(rate).
        steps = np.nan_to_num(self.gaps, posinf=0.0)
        of_log_kept = np.outer(2 * np.sinh(self.rates), steps)[:, None, None]
        return of_log_kept * kept / fresh, -of_log_kept * (kept / fresh) ** 2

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
        return LevelRoot.times(self, self._back(self._path(self._along(matrix))))

    def transposed_times(self, matrix: Array) -> Array:
        return LevelRoot.transposed_times(
            self, self._back(self._transposed_path(self._along(matrix)))
        )

    def stretched(self, changes: Array, u: Array) -> Array:
        (of_kept, of_fresh), along = self._slopes, u.reshape(1, 1, -1, self.n_levels)
        by_rate = of_kept * lagged(self._path(along)) + 2 * of_fresh * along
        by_rate += self._transposed_path(led(of_kept * along))
        found = LevelRoot.stretched(self, changes[:, :-1].reshape(-1, *self.values.shape[1:]), u)
        return found + (changes[:, -1:] * by_rate.ravel()).reshape(found.shape)

    def gradient(self, mean: Matrix, root: Array) -> Array:
        u = self._along(np.concatenate([mean[:, :, None], root], axis=2))
        by_term = u.reshape(len(u), self.values.shape[1], -1, self.n_levels)
        squares = np.einsum("nicl,njcl->nijl", by_term, by_term)
        return self._gradient(squares, (u * lagged(self._path(u))).sum(axis=(1, 2)))

    def gradient_from_moments(self, squares: Array, with_earlier: Array) -> Array:
        products = np.einsum("nij,nijl->nl", np.linalg.inv(self.values), with_earlier)
        return self._gradient(squares, products)

    def _gradient(self, squares: Array, products: Matrix) -> Array:
        """From each level's posterior means of u uᵀ, and of u · the x before it."""
        of_kept, of_fresh = (each[:, 0, 0] for each in self._slopes)
        excess = np.einsum("niil->nl", squares) - self.values.shape[1]
        of_values = self.gradient_from_squares(squares.sum(axis=3)).reshape(len(squares), -1)
        return np.column_stack([of_values, (of_kept * products + of_fresh * excess).sum(axis=1)])


def dynamics_of(roots: Roots) -> dict[int, Dynamics]:
    """By the place of each path among the groupings."""
    return {at: own.dynamics for at, own in enumerate(roots.groups) if isinstance(own, PathRoot)}
