"""The Cholesky factor's part for a grouping with independent levels, which is block-diagonal."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from linbayes.common.arrays import Array, Indices, Vector
from linbayes.core.linalg.chains import (
    congruent,
    identity,
    inverse_factors,
    product,
    times,
    transposed,
    transposed_times,
)
from linbayes.core.linalg.span_stack import SpanStack
from linbayes.core.linalg.stacks import Stack
from linbayes.core.priors.roots import LevelRoot

Reading = tuple[Indices, Array]
"""Some rows' levels, and what multiplies those levels' effects: shape (nodes, terms, rows)."""


def inverse_cholesky(roots: Array, information: Array) -> Array:
    """Return R⁻¹ for each level, where RᵀR = I + LᵀHL for its prior root L and information H."""
    return inverse_factors(congruent(roots, information) + identity(roots.shape[2]))


@dataclass(frozen=True)
class LevelBlocks:
    """The distribution of one grouping's effects, given the dense block and the outer groupings.

    With ζ standard normal, and all coefficients as offsets from their means:

        a level's effects = root @ z
        z = ζ - to_denseᵀ @ the dense block - to_outerᵀ @ the outer levels' effects
    """

    root: Array  # (nodes, terms, terms, levels)
    to_dense: Stack | SpanStack  # (nodes, width of the dense block, terms x levels)
    to_outer: Array  # (nodes, outer terms, terms, levels)

    @staticmethod
    def of(prior: LevelRoot, within: Array, coupling: Stack) -> tuple[LevelBlocks, Array]:
        """Eliminate each level, given its products with its own and outer terms, and with the rest.

        The second result takes a level's innovation to its u.
        """
        size = prior.values.shape[1]
        inverse = inverse_cholesky(prior.values[..., None], within[:, :size, :size])
        root = product(prior.values[..., None], inverse)
        to_outer = product(within[:, size:, :size], root)
        to_dense = coupling.mixed(np.concatenate([root, np.zeros_like(to_outer)], axis=1))
        return LevelBlocks(root, to_dense, to_outer), inverse

    @property
    def outer_regression(self) -> Array:
        """How the effects fall as the outer ones rise: (nodes, terms, outer terms, levels)."""
        return product(self.root, transposed(self.to_outer))

    def passed_on(self, coupling: Stack, outer_levels: Indices) -> Stack:
        """Return what elimination leaves of the outer terms' coupling, summed by outer level."""
        taken = self.outer_regression
        kept = np.broadcast_to(
            identity(taken.shape[2]), (len(taken), taken.shape[2], *taken.shape[2:])
        )
        return coupling.mixed(np.concatenate([-taken, kept], axis=1), outer_levels)

    def take(self, nodes: Indices) -> LevelBlocks:
        return LevelBlocks(self.root[nodes], self.to_dense.take(nodes), self.to_outer[nodes])

    def of_levels(self, kept: Indices) -> LevelBlocks:
        """Return the blocks of these sorted levels, with the others integrated out."""
        _, n_terms, _, n_levels = self.root.shape
        columns = (n_levels * np.arange(n_terms)[:, None] + kept).ravel()
        to_dense = self.to_dense.of_columns(columns)
        return LevelBlocks(self.root[..., kept], to_dense, self.to_outer[..., kept])

    def widened(self, sigma: Vector) -> Self:
        """Multiply the conditional sds by each node's σ, and keep the conditional means."""
        by_node = sigma[:, None, None, None]
        to_dense, to_outer = self.to_dense.scaled(1 / sigma), self.to_outer / by_node
        return replace(self, root=self.root * by_node, to_dense=to_dense, to_outer=to_outer)

    def times(self, z: Array) -> Array:
        """Return the effects for z of shape (nodes, terms, levels)."""
        return times(self.root, z)

    def transposed_times(self, weights: Array) -> Array:
        """Return how weighted sums of the effects load on z."""
        return transposed_times(self.root, weights)

    def innovations(self, z: Array) -> Array:
        """Return what each level's z adds to the prior's forecast of it, which here is all."""
        return z

    def transposed_innovations(self, weights: Array) -> Array:
        """Apply the transpose of the linear map `innovations`."""
        return weights

    def tracked(self, shared: Array) -> tuple[Array, Array, Array]:
        """Describe the variables whose posterior moments the evidence's gradient needs. Here they
        are z.

        `shared` is minus z's loadings on the dense block's normals, of shape (nodes, terms, levels,
        normals). The results are the same for those variables, minus their loadings on the outer
        effects, and their covariance given both.
        """
        return shared, self.to_outer, np.broadcast_to(identity(self.root.shape[1]), self.root.shape)

    def evidence_gradient(
        self, prior: LevelRoot, inverse: Array, u: Array, covariances: Array
    ) -> Array:
        """Return the log evidence's gradient, from the covariances of the `tracked` variables."""
        summed = np.einsum("nail,nbil->nab", product(inverse, covariances), inverse)
        return prior.gradient_from_squares(u @ u.swapaxes(1, 2) + summed)

    @property
    def marginal(self) -> LevelBlocks:
        """Blocks whose `root` and loadings give each level's conditional mean by itself."""
        return self

    def independent_loadings(
        self, readings: Sequence[Reading], carried: list[Array]
    ) -> list[Array]:
        """Return the rows' loadings on normals that are independent of all outer coefficients.

        `carried` are the rows' loadings on the z of `marginal`.
        """
        return carried
