"""The coefficients' Gaussians at a few nodes of the scales, in a form that is small to keep.

Nodes share the rows' information. Each adds only its prior and its mean, and its factor is found
again when it is first needed.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from linbayes.core.linalg.arrays import Array, Indices, Matrix, Vector
from linbayes.core.posterior.factor import Factor
from linbayes.core.posterior.gaussians import Gaussians
from linbayes.core.priors.paths import Dynamics, dynamics_of
from linbayes.core.priors.roots import Roots
from linbayes.core.summaries.cross import Coefficients, CrossProducts
from linbayes.core.summaries.structure import BlockStructure


class NodeLaws(Protocol):
    @property
    def mean(self) -> Coefficients:
        """Less the prior's mean."""

    @property
    def group_roots(self) -> tuple[Array, ...]:
        """Of each grouping's prior, which a new level has."""

    @property
    def dynamics(self) -> dict[int, Dynamics]:
        """Of each path, by its place among the groupings."""

    def gaussians(self, structure: BlockStructure) -> Gaussians: ...

    def with_mean(self, mean: Coefficients) -> NodeLaws: ...


@dataclass(frozen=True)
class Conditionals:
    """At a node, the likelihood's precision is the information over the square of its `unit`."""

    information: CrossProducts | Matrix  # or rows, as `Factor.of_rows` takes them
    roots: Roots  # in that unit
    unit: Vector
    mean: Coefficients
    shared: Indices | None = None  # which information each node has, unless one for all or each
    moves: Matrix | None = None  # further columns of the border's root, as estimated scales err

    @staticmethod
    def joined(parts: Sequence[Conditionals]) -> Conditionals:
        """Of parts that have information for each node."""
        crosses = [p.information for p in parts if isinstance(p.information, CrossProducts)]
        return Conditionals(
            CrossProducts.joined(crosses),
            Roots.joined([part.roots for part in parts]),
            np.concatenate([part.unit for part in parts]),
            Coefficients.joined([part.mean for part in parts]),
        )

    @property
    def group_roots(self) -> tuple[Array, ...]:
        return tuple(root.values * self.unit[:, None, None] for root in self.roots.groups)

    @property
    def dynamics(self) -> dict[int, Dynamics]:
        return dynamics_of(self.roots)

    def factor(self, structure: BlockStructure) -> Factor:
        if not isinstance(self.information, CrossProducts):
            return Factor.of_rows(self.roots, self.information)[0]
        cross = self.information if self.shared is None else self.information.take(self.shared)
        return Factor.of(structure, self.roots, cross)

    def gaussians(self, structure: BlockStructure) -> Gaussians:
        factor = self.factor(structure)
        root = factor.border_root
        if self.moves is not None:
            moves = np.broadcast_to(self.moves, (len(root), *self.moves.shape))
            root = np.concatenate([root, moves], axis=2)
        return Gaussians(self.mean, root, factor.inner.nest).widened(self.unit)

    def with_mean(self, mean: Coefficients) -> Conditionals:
        return replace(self, mean=mean)

    def take(self, nodes: Indices) -> Conditionals:
        information, shared = self.information, self.shared
        if shared is not None:
            shared = shared[nodes]
        elif isinstance(information, CrossProducts) and len(information.border) > 1:
            information = information.take(nodes)
        parts = self.roots.take(nodes), self.unit[nodes], self.mean.take(nodes)
        return Conditionals(information, *parts, shared)

    def pooled(self, weights: Vector, pools: Indices) -> Conditionals:
        """With the average information of each pool of nodes. Each keeps its own size of it."""
        if not isinstance(self.information, CrossProducts) or len(self.information.border) == 1:
            return self
        sizes = np.maximum(self.information.border[:, 0, 0], 1e-300)
        squares = np.exp(weights @ np.log(sizes)) / sizes
        shares = np.where(pools == np.arange(pools.max() + 1)[:, None], weights, 0.0)
        each = [self.information.summed(own / own.sum() * squares) for own in shares]
        unit = np.sqrt(squares)
        parts = self.roots.scaled(1 / unit), self.unit * unit, self.mean
        return Conditionals(CrossProducts.joined(each), *parts, pools if pools.any() else None)


@dataclass(frozen=True)
class StoredFactors:
    """Every component's own factor: as format 2 held them, and where a small model has skew."""

    stored: Gaussians
    group_roots: tuple[Array, ...]

    @property
    def mean(self) -> Coefficients:
        return self.stored.mean

    @property
    def dynamics(self) -> dict[int, Dynamics]:
        return {}

    def gaussians(self, structure: BlockStructure) -> Gaussians:
        return self.stored

    def with_mean(self, mean: Coefficients) -> StoredFactors:
        return replace(self, stored=replace(self.stored, mean=mean))
