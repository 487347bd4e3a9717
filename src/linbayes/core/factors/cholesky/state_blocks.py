"""The Cholesky factor's part for a grouping with a state-space prior, such as an AR(1) process."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from linbayes.common.arrays import Array, Indices, Vector
from linbayes.core.factors.cholesky.level_blocks import LevelBlocks, Reading, inverse_cholesky
from linbayes.core.linalg.chains import (
    backwards,
    carried_covariances,
    congruent,
    forwards,
    identity,
    lagged,
    later_information,
    led,
    product,
    roots_and_inverses,
    square_roots,
    times,
    transposed,
    transposed_times,
)
from linbayes.core.linalg.span_stack import SpanStack
from linbayes.core.linalg.stacks import DenseStack, SparseStack, Stack
from linbayes.core.priors.roots import LevelRoot, StateSpaceRoot


@dataclass(frozen=True)
class StateBlocks(LevelBlocks):
    """The same for a state-space prior, under which the posterior is a Markov chain too.

    effects[t] = steps[t] @ effects[t - 1] + root[t] @ z[t]
    """

    steps: Array  # the posterior's transition matrices
    gains: Array  # a level's innovation is z - gainsᵀ @ the effects of the level before it

    @staticmethod
    def along(prior: StateSpaceRoot, within: Array, coupling: Stack) -> tuple[StateBlocks, Array]:
        """Eliminate the chain by the backward information filter.

        With Λ for what a level's rows and all later ones say of its state, root = Q (I +
        QᵀΛQ)^(-1/2), gains = TᵀΛ root and steps = T - root gainsᵀ. The second result is that
        inverse factor.
        """
        transitions, roots = prior.transition_matrices, prior.innovation_roots
        size = roots.shape[1]
        alone = within[:, :size, :size]
        if size == 1:  # where a likelihood is not log-concave
            alone = np.maximum(alone, 0.0)
        later = later_information(transitions, product(roots, transposed(roots)), alone)
        inverse = inverse_cholesky(roots, later)
        root = product(roots, inverse)
        gains = product(transposed(transitions), product(later, root))
        steps = transitions - product(root, transposed(gains))

        def whitened(sums: Array) -> Array:
            return transposed(product(transposed(root), backwards(steps, transposed(sums))))

        to_dense: Stack | SpanStack
        if isinstance(coupling, SparseStack):
            spans = SpanStack.of(coupling, size, within.shape[3])
            to_dense = spans.backwards(steps).multiplied(transposed(root))
        else:
            to_dense = _as_stack(whitened(_by_term(coupling, within.shape[1])[:, :, :size]))
        return StateBlocks(root, to_dense, whitened(within[:, size:, :size]), steps, gains), inverse

    @cached_property
    def outer_regression(self) -> Array:
        return self._effects(transposed(self.to_outer))

    def take(self, nodes: Indices) -> StateBlocks:
        return StateBlocks(
            self.root[nodes],
            self.to_dense.take(nodes),
            self.to_outer[nodes],
            self.steps[nodes],
            self.gains[nodes],
        )

    def of_levels(self, kept: Indices) -> StateBlocks:
        """Return the shorter chain that these sorted levels form, which is Markov too.

        It serves for questions. It has no `gains`, which only a fit needs.
        """
        by_node = (self._shortened(node, kept) for node in range(len(self.root)))
        root, to_dense, to_outer, steps = map(np.concatenate, zip(*by_node, strict=True))
        return StateBlocks(root, _as_stack(to_dense), to_outer, steps, np.zeros_like(steps))

    def _shortened(self, node: int, kept: Indices) -> tuple[Array, Array, Array, Array]:
        """Cut the chain after each kept level, and carry each run's inputs to its end."""
        one = np.array([node])
        root, steps = self.root[one], self.steps[one]
        starts_run = np.zeros(root.shape[3] + 1, dtype=bool)
        starts_run[kept + 1] = True
        within = np.where(starts_run[:-1], 0.0, steps)
        added = carried_covariances(within, product(root, transposed(root)))[..., kept]
        new_root, inverse = roots_and_inverses(added)

        size, n_levels = root.shape[2:]
        columns = (n_levels * np.arange(size)[:, None] + kept).ravel()
        carried = _run(within, root, self.to_dense.take(one)).of_columns(columns)
        to_dense = product(_by_term(carried, size), transposed(inverse))
        on_outer = forwards(within, product(root, transposed(self.to_outer[one])))[..., kept]
        to_outer = transposed(product(inverse, on_outer))
        return new_root, to_dense, to_outer, forwards(within, steps - within)[..., kept]

    def widened(self, sigma: Vector) -> Self:
        return replace(super().widened(sigma), gains=self.gains / sigma[:, None, None, None])

    def _effects(self, z: Array) -> Array:
        """Run the chain, for z of shape (nodes, terms, any, levels)."""
        return forwards(self.steps, product(self.root, z))

    def times(self, z: Array) -> Array:
        return self._effects(z[:, :, None])[:, :, 0]

    def transposed_times(self, weights: Array) -> Array:
        return transposed_times(self.root, backwards(self.steps, weights[:, :, None])[:, :, 0])

    def innovations(self, z: Array) -> Array:
        return z - transposed_times(self.gains, lagged(self.times(z)))

    def transposed_innovations(self, weights: Array) -> Array:
        return weights - self.transposed_times(led(times(self.gains, weights)))

    @cached_property
    def _covariances(self) -> Array:
        """The covariance of each level's effects, given the dense block and the outer effects."""
        return carried_covariances(self.steps, product(self.root, transposed(self.root)))

    def tracked(self, shared: Array) -> tuple[Array, Array, Array]:
        """Describe each level's innovation, followed by the effects of the level before it."""

        def of_both(z: Array) -> Array:
            before = lagged(self._effects(z))
            return np.concatenate([z - product(transposed(self.gains), before), before], axis=1)

        to_outer = transposed(of_both(transposed(self.to_outer)))
        return of_both(shared.swapaxes(2, 3)).swapaxes(2, 3), to_outer, self._tracked_given

    @property
    def _tracked_given(self) -> Array:
        """The covariance of those variables, given the dense block and the outer effects."""
        before = lagged(self._covariances)
        mixed = -product(before, self.gains)
        alone = identity(before.shape[1]) - product(transposed(self.gains), mixed)
        halves = [alone, transposed(mixed)], [mixed, before]
        return np.concatenate([np.concatenate(half, axis=2) for half in halves], axis=1)

    def tracked_by_span(self, dense_root: Array) -> Array:
        """Return their covariance in a lone series, without each level's loadings on the rest."""
        z = self.to_dense
        assert isinstance(z, SpanStack)
        both = z.multiplied(self.root).forwards(self.steps, lag=True).beside(z)
        covariance = dense_root @ dense_root.swapaxes(1, 2)
        products = both.level_products(covariance, both.carried_times(covariance))
        # These are of z and the effects before it. An innovation is z less the gains on those.
        size = self.root.shape[1]
        mixing = np.zeros_like(products) + identity(2 * size)
        mixing[:, size:, :size] = -self.gains
        return congruent(mixing, products) + self._tracked_given

    def evidence_gradient(
        self, prior: LevelRoot, inverse: Array, u: Array, covariances: Array
    ) -> Array:
        assert isinstance(prior, StateSpaceRoot)
        size = u.shape[1]
        whitened = product(inverse, covariances[:, : u.shape[1]])
        squares = product(whitened[:, :, :size], transposed(inverse)) + u[:, :, None] * u[:, None]
        mixed = whitened[:, :, size:] + u[:, :, None] * lagged(prior.effects(u))[:, None]
        return prior.gradient_from_moments(squares, mixed)

    @cached_property
    def marginal(self) -> LevelBlocks:
        whole = np.broadcast_to(identity(self.root.shape[1]), self.root.shape)
        to_dense = _run(self.steps, self.root, self.to_dense)
        return LevelBlocks(whole, to_dense, transposed(self.outer_regression))

    def independent_loadings(
        self, readings: Sequence[Reading], carried: list[Array]
    ) -> list[Array]:
        """Return those loadings for rows that read their own level, or the two around a new
        time.
        """
        (levels, weights), *around = readings
        loadings = [transposed_times(square_roots(self._covariances[..., levels]), weights)]
        if around:
            (before, earlier), (after, later) = around
            apart = before != after
            moved = transposed_times(self.steps[..., after], later)
            both = earlier + np.where(apart, moved, later)
            loadings.append(transposed_times(square_roots(self._covariances[..., before]), both))
            loadings.append(transposed_times(self.root[..., after], later * apart))
        return loadings


def _run(steps: Array, root: Array, z: Stack | SpanStack) -> Stack | SpanStack:
    """Run a chain for each row of a stack of its z."""
    if isinstance(z, SpanStack):
        return z.multiplied(root).forwards(steps)
    by_term = transposed(_by_term(z, root.shape[1]))
    return _as_stack(transposed(forwards(steps, product(root, by_term))))


def _by_term(stack: Stack, n_terms: int) -> Array:
    """Return a stack as an array of shape (nodes, rows, terms, levels)."""
    values = stack.filled()
    return values.reshape(*values.shape[:2], n_terms, -1)


def _as_stack(by_term: Array) -> DenseStack:
    return DenseStack(by_term.reshape(*by_term.shape[:2], -1))
