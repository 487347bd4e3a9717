"""The Cholesky factor's block for one grouping: diagonal by level, or banded along a path."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from linbayes.core.linalg.arrays import EPS, Array, Indices, Vector
from linbayes.core.linalg.chains import (
    backwards,
    carried_covariances,
    forwards,
    identity,
    inverse_factors,
    lagged,
    later_information,
    led,
    product,
    square_roots,
    times,
    transposed,
    transposed_times,
)
from linbayes.core.linalg.stacks import DenseStack, Stack, by_level
from linbayes.core.priors.paths import PathRoot
from linbayes.core.priors.roots import LevelRoot

Reading = tuple[Indices, Array]
"""Some rows' levels, and what multiplies those levels' effects: shape (nodes, terms, rows)."""


def _inverse(roots: Array, information: Array) -> Array:
    """Of the Cholesky factor of each level's precision, in the coordinates of these prior roots."""
    both = product(product(transposed(roots), information), roots)
    return inverse_factors(both + identity(both.shape[1]))


@dataclass(frozen=True)
class LevelBlocks:
    """Given the border and the outer groupings' effects, with ζ standard normal:

    a level's effects = mean + root @ z,
    where z = ζ - to_border.T @ border - to_outer.T @ outer effects.
    """

    root: Array  # (nodes, terms, terms, levels)
    to_border: Stack  # (nodes, width, terms x levels)
    to_outer: Array  # (nodes, outer terms, terms, levels)

    @staticmethod
    def of(prior: LevelRoot, own: Array, coupling: Stack) -> tuple[LevelBlocks, Array]:
        """From the sums of its terms and the outer ones. Also what takes its innovations to u."""
        if isinstance(prior, PathRoot):
            return PathBlocks.along(prior, own, coupling)
        size = prior.values.shape[1]
        inverse = _inverse(prior.values[..., None], own[:, :size, :size])
        root = product(prior.values[..., None], inverse)
        to_outer = product(own[:, size:, :size], root)
        to_border = coupling.mixed(np.concatenate([root, np.zeros_like(to_outer)], axis=1))
        return LevelBlocks(root, to_border, to_outer), inverse

    def passed_on(self, coupling: Stack, parents: Indices) -> Stack:
        """What is left of the outer terms' sums with the border, by outer level."""
        taken = product(self.root, transposed(self.to_outer))
        kept = np.broadcast_to(
            identity(taken.shape[2]), (len(taken), taken.shape[2], *taken.shape[2:])
        )
        return coupling.mixed(np.concatenate([-taken, kept], axis=1), parents)

    def take(self, nodes: Indices) -> LevelBlocks:
        return LevelBlocks(self.root[nodes], self.to_border.take(nodes), self.to_outer[nodes])

    def of_levels(self, kept: Indices) -> LevelBlocks:
        """Return the blocks of these sorted levels, with the others integrated out."""
        _, n_terms, _, n_levels = self.root.shape
        columns = (n_levels * np.arange(n_terms)[:, None] + kept).ravel()
        to_border = self.to_border.of_columns(columns)
        return LevelBlocks(self.root[..., kept], to_border, self.to_outer[..., kept])

    def widened(self, sigma: Vector) -> Self:
        by_node = sigma[:, None, None, None]
        to_border, to_outer = self.to_border.scaled(1 / sigma), self.to_outer / by_node
        return replace(self, root=self.root * by_node, to_border=to_border, to_outer=to_outer)

    def times(self, z: Array) -> Array:
        return times(self.root, z)

    def transposed_times(self, weights: Array) -> Array:
        return transposed_times(self.root, weights)

    def innovations(self, z: Array) -> Array:
        return z

    def transposed_innovations(self, weights: Array) -> Array:
        return weights

    def tracked(self, shared: Array) -> tuple[Array, Array, Array]:
        """Of what the prior's gradient needs: its loadings on the border's ξ, given z's. Also its
        loadings on the outer effects, and its covariance given both.
        """
        return shared, self.to_outer, np.broadcast_to(identity(self.root.shape[1]), self.root.shape)

    def prior_gradient(
        self, prior: LevelRoot, inverse: Array, u: Array, covariances: Array
    ) -> Array:
        """Of the log evidence, from the posterior covariances of what `tracked` follows."""
        spread = np.einsum("nail,nbil->nab", product(inverse, covariances), inverse)
        return prior.gradient_from_squares(u @ u.swapaxes(1, 2) + spread)

    @property
    def marginal(self) -> LevelBlocks:
        """Blocks that say how each level's effects follow the border and the outer effects."""
        return self

    def own_loadings(self, readings: Sequence[Reading], carried: list[Array]) -> list[Array]:
        """Of rows on independent normals, given those. `carried` are theirs on `marginal`'s z."""
        return carried


@dataclass(frozen=True)
class PathBlocks(LevelBlocks):
    """Each level's effects also have `steps` times those of the level before it."""

    steps: Array
    pulls: Array  # z less their transpose times those effects is the level's innovation

    @staticmethod
    def along(prior: PathRoot, own: Array, coupling: Stack) -> tuple[PathBlocks, Array]:
        (kept, fresh), size = prior.transitions, prior.values.shape[1]
        roots, alone = prior.values[..., None] * fresh, own[:, :size, :size]
        if size == 1:  # where a likelihood is not log-concave
            alone = np.maximum(alone, 0.0)
        later = later_information(kept * identity(size), product(roots, transposed(roots)), alone)
        inverse = _inverse(roots, later)
        root = product(roots, inverse)
        pulls = kept * product(later, root)
        steps = kept * identity(size) - product(root, transposed(pulls))

        def whitened(sums: Array) -> Array:
            return transposed(product(transposed(root), backwards(steps, transposed(sums))))

        to_border = _as_stack(whitened(_by_term(coupling, own.shape[1])[:, :, :size]))
        return PathBlocks(root, to_border, whitened(own[:, size:, :size]), steps, pulls), inverse

    def passed_on(self, coupling: Stack, parents: Indices) -> Stack:
        n_outer, size = self.to_outer.shape[1:3]
        taken = product(_by_term(self.to_border, size), transposed(self.to_outer))
        left = _by_term(coupling, size + n_outer)[:, :, size:] - taken
        return _as_stack(by_level(parents, int(parents.max()) + 1, left))

    def take(self, nodes: Indices) -> PathBlocks:
        parts = self.root[nodes], self.to_border.take(nodes), self.to_outer[nodes]
        return PathBlocks(*parts, self.steps[nodes], self.pulls[nodes])

    def of_levels(self, kept: Indices) -> PathBlocks:
        """Return the shorter chain that these sorted levels form, which is Markov too.

        It serves for questions. It has no `pulls`, which only a fit needs.
        """
        by_node = (self._shortened(node, kept) for node in range(len(self.root)))
        root, to_border, to_outer, steps = map(np.concatenate, zip(*by_node, strict=True))
        return PathBlocks(root, _as_stack(to_border), to_outer, steps, np.zeros_like(steps))

    def _shortened(self, node: int, kept: Indices) -> tuple[Array, Array, Array, Array]:
        """Cut the chain after each kept level, and carry each run's inputs to its end."""
        span = np.s_[node : node + 1, :, :, : kept[-1] + 1]
        root, steps = self.root[span], self.steps[span]
        starts_run = np.zeros(root.shape[3], dtype=bool)
        starts_run[kept[:-1] + 1] = True
        within = np.where(starts_run, 0.0, steps)
        added = carried_covariances(within, product(root, transposed(root)))[..., kept]
        new_root, inverse = _roots_and_inverses(added)

        def carried(loadings: Array) -> Array:
            effects = forwards(within, product(root, transposed(loadings[span])))[..., kept]
            return transposed(product(inverse, effects))

        to_border = carried(_by_term(self.to_border, root.shape[1]))
        to_outer = carried(self.to_outer) if self.to_outer.size else self.to_outer[span][..., kept]
        return new_root, to_border, to_outer, forwards(within, steps - within)[..., kept]

    def widened(self, sigma: Vector) -> Self:
        return replace(super().widened(sigma), pulls=self.pulls / sigma[:, None, None, None])

    def _effects(self, z: Array) -> Array:
        """For shape (nodes, terms, any, levels)."""
        return forwards(self.steps, product(self.root, z))

    def times(self, z: Array) -> Array:
        return self._effects(z[:, :, None])[:, :, 0]

    def transposed_times(self, weights: Array) -> Array:
        return transposed_times(self.root, backwards(self.steps, weights[:, :, None])[:, :, 0])

    def innovations(self, z: Array) -> Array:
        return z - transposed_times(self.pulls, lagged(self.times(z)))

    def transposed_innovations(self, weights: Array) -> Array:
        return weights - self.transposed_times(led(times(self.pulls, weights)))

    @cached_property
    def _covariances(self) -> Array:
        """Of each level's effects, given the border and the outer ones."""
        return carried_covariances(self.steps, product(self.root, transposed(self.root)))

    def tracked(self, shared: Array) -> tuple[Array, Array, Array]:
        """Each level's innovation, and then the effects of the level before it."""

        def of_both(z: Array) -> Array:
            before = lagged(self._effects(z))
            return np.concatenate([z - product(transposed(self.pulls), before), before], axis=1)

        before = lagged(self._covariances)
        mixed = -product(before, self.pulls)
        alone = identity(before.shape[1]) - product(transposed(self.pulls), mixed)
        halves = [alone, transposed(mixed)], [mixed, before]
        given = np.concatenate([np.concatenate(half, axis=2) for half in halves], axis=1)
        to_outer = transposed(of_both(transposed(self.to_outer)))
        return of_both(shared.swapaxes(2, 3)).swapaxes(2, 3), to_outer, given

    def prior_gradient(
        self, prior: LevelRoot, inverse: Array, u: Array, covariances: Array
    ) -> Array:
        assert isinstance(prior, PathRoot)
        size, spread = u.shape[1], product(inverse, covariances[:, : u.shape[1]])
        squares = product(spread[:, :, :size], transposed(inverse)) + u[:, :, None] * u[:, None]
        mixed = spread[:, :, size:] + u[:, :, None] * lagged(prior.effects(u))[:, None]
        products = np.einsum("nij,nijl->nl", np.linalg.inv(prior.values), mixed)
        return prior.gradient_from_moments(squares, products)

    @cached_property
    def marginal(self) -> LevelBlocks:
        to_border, to_outer = (
            transposed(self._effects(transposed(each)))
            for each in (_by_term(self.to_border, self.root.shape[1]), self.to_outer)
        )
        whole = np.broadcast_to(identity(self.root.shape[1]), self.root.shape)
        return LevelBlocks(whole, _as_stack(to_border), to_outer)

    def own_loadings(self, readings: Sequence[Reading], carried: list[Array]) -> list[Array]:
        """A row reads its own level, or else the two around its time."""
        (levels, weights), *around = readings
        found = [transposed_times(square_roots(self._covariances[..., levels]), weights)]
        if around:
            (before, earlier), (after, later) = around
            apart = before != after
            moved = transposed_times(self.steps[..., after], later)
            both = earlier + np.where(apart, moved, later)
            found.append(transposed_times(square_roots(self._covariances[..., before]), both))
            found.append(transposed_times(self.root[..., after], later * apart))
        return found


def _roots_and_inverses(covariances: Array) -> tuple[Array, Array]:
    """Return a root of each block and its pseudo-inverse, since a scale may be zero."""
    sds = np.sqrt(np.einsum("niil->nil", covariances))
    sds = np.where(sds > 0, sds, 1.0)
    correlations = covariances / sds[:, :, None] / sds[:, None]
    axes = square_roots(correlations)  # whose columns are orthogonal
    variances = (axes**2).sum(axis=1, keepdims=True)
    inverse = transposed(axes / np.where(variances > 16 * EPS, variances, np.inf))
    return sds[:, :, None] * axes, inverse / sds[:, None]


def _by_term(stack: Stack, n_terms: int) -> Array:
    """In the shape (nodes, rows, terms, levels)."""
    values = stack.filled()
    return values.reshape(*values.shape[:2], n_terms, -1)


def _as_stack(by_term: Array) -> DenseStack:
    return DenseStack(by_term.reshape(*by_term.shape[:2], -1))
