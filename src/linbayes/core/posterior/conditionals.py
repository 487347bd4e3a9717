"""The coefficients' Gaussians at a few nodes of the hyperparameters, in a form small to keep.

Nodes share the rows' information. Each adds only its prior and its mean, and its factor is found
again when it is first needed.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, Vector
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.moved import with_moves
from linbayes.core.factors.protocol import Factor, Gaussians, Information, joined_information
from linbayes.core.factors.structure import Structure
from linbayes.core.priors.roots import Roots
from linbayes.core.priors.series import SeriesRoot, series_in


class NodeGaussians(Protocol):
    """The distribution of the coefficients at each node of a mixture."""

    @property
    def mean(self) -> Coefficients:
        """The posterior mean, less the prior's."""

    @property
    def group_roots(self) -> tuple[Array, ...]:
        """A root of a typical level's prior covariance, by grouping: (nodes, terms, terms)."""

    @property
    def series(self) -> dict[int, SeriesRoot]:
        """The prior of each series, up to a factor, by its number among the groupings."""

    def gaussians(self, structure: Structure) -> Gaussians: ...

    def with_mean(self, mean: Coefficients) -> NodeGaussians: ...


@dataclass(frozen=True)
class Conditionals:
    """The conditional posteriors of the coefficients, given the hyperparameters at each node.

    A node's covariance is unit² L (LᵀHL + D)⁻¹ Lᵀ, for the information H and the prior's root L.
    For a Gaussian response, `unit` is σ.
    """

    information: Information | Matrix  # or rows, as `factor_of_rows` takes them
    roots: Roots  # in that unit
    unit: Vector
    mean: Coefficients
    shared: Indices | None = None  # each node's information; None if one serves all, or one each
    moves: Matrix | None = None  # for the errors of estimated hyperparameters: see `with_moves`

    @staticmethod
    def joined(parts: Sequence[Conditionals]) -> Conditionals:
        """Return the nodes of all these parts, which must each have information for every node."""
        crosses = [p.information for p in parts if not isinstance(p.information, np.ndarray)]
        return Conditionals(
            joined_information(crosses),
            Roots.joined([part.roots for part in parts]),
            np.concatenate([part.unit for part in parts]),
            Coefficients.joined([part.mean for part in parts]),
        )

    @property
    def group_roots(self) -> tuple[Array, ...]:
        return tuple(root.values * self.unit[:, None, None] for root in self.roots.groups)

    @property
    def series(self) -> dict[int, SeriesRoot]:
        return series_in(self.roots)

    def factor(self, structure: Structure) -> Factor:
        from linbayes.core.factors.dense import factor_of_rows

        if isinstance(self.information, np.ndarray):
            return factor_of_rows(self.roots, self.information)[0]
        cross = self.information if self.shared is None else self.information.take(self.shared)
        return cross.factor(structure, self.roots)

    def gaussians(self, structure: Structure) -> Gaussians:
        gaussians = self.factor(structure).about(self.mean)
        if self.moves is not None:
            gaussians = with_moves(gaussians, self.moves)
        return gaussians.widened(self.unit)

    def with_mean(self, mean: Coefficients) -> Conditionals:
        return replace(self, mean=mean)

    def take(self, nodes: Indices) -> Conditionals:
        """Return some of the nodes, without any `moves`."""
        information, shared = self.information, self.shared
        if shared is not None:
            shared = shared[nodes]
        elif not isinstance(information, np.ndarray) and information.n_nodes > 1:
            information = information.take(nodes)
        return Conditionals(
            information, self.roots.take(nodes), self.unit[nodes], self.mean.take(nodes), shared
        )

    def pooled(self, weights: Vector, pools: Indices) -> Conditionals:
        """Give each pool of nodes its average information, to save room.

        `pools` numbers each node's pool. A node keeps its own total weight, through its `unit`.
        """
        if isinstance(self.information, np.ndarray) or self.information.n_nodes == 1:
            return self
        sizes = np.maximum(self.information.plain_diagonal(1)[:, 0], 1e-300)
        squares = np.exp(weights @ np.log(sizes)) / sizes
        shares = np.where(pools == np.arange(pools.max() + 1)[:, None], weights, 0.0)
        by_pool = [self.information.summed(share / share.sum() * squares) for share in shares]
        unit = np.sqrt(squares)
        return Conditionals(
            information=joined_information(by_pool),
            roots=self.roots.scaled(1 / unit),
            unit=self.unit * unit,
            mean=self.mean,
            shared=pools if pools.any() else None,
        )


@dataclass(frozen=True)
class StoredFactors:
    """Nodes that each hold their own Gaussian, as in a skewed small model or a format 2 file."""

    stored: Gaussians
    group_roots: tuple[Array, ...]
    series: dict[int, SeriesRoot] = field(default_factory=dict)

    @property
    def mean(self) -> Coefficients:
        return self.stored.mean

    def gaussians(self, structure: Structure) -> Gaussians:
        return self.stored

    def with_mean(self, mean: Coefficients) -> StoredFactors:
        return replace(self, stored=self.stored.with_mean(mean))
