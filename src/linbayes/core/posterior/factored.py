"""A posterior that is a mixture of Gaussians, one at each of a few nodes of the scales."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from linbayes.core.integration.mixture import Mixture, Satterthwaite
from linbayes.core.linalg.arrays import Array, Indices, Matrix, Vector, row_squares
from linbayes.core.linalg.factor import triangularise
from linbayes.core.posterior.components import VarianceComponents
from linbayes.core.posterior.conditionals import NodeLaws
from linbayes.core.posterior.gaussians import Gaussians
from linbayes.core.summaries.blocks import SERIAL_COLUMNS, Block
from linbayes.core.summaries.cross import Coefficients
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.structure import BlockStructure
from linbayes.engine.threads import serial_blas


@dataclass(frozen=True)
class Factored:
    structure: BlockStructure
    weights: Vector
    dispersions: Vector
    nodes: NodeLaws

    @cached_property
    def gaussians(self) -> Gaussians:
        with serial_blas() if self.structure.width < SERIAL_COLUMNS else nullcontext():
            return self.nodes.gaussians(self.structure)

    @cached_property
    def group_roots(self) -> tuple[Array, ...]:
        return self.nodes.group_roots

    @property
    def pooled(self) -> Factored:
        return self

    @cached_property
    def mean(self) -> Coefficients:
        return self.nodes.mean.averaged(self.weights)

    @cached_property
    def offsets(self) -> Coefficients:
        return self.nodes.mean - self.mean

    def by_grouping(self, effects: Coefficients) -> list[Array]:
        """Each of shape (nodes or draws, terms, levels)."""
        order = self.structure
        found = dict(zip(order.nest, effects.levels, strict=True))
        for at, place in order.places.items():
            found[at] = effects.border[:, place].reshape(-1, order.n_terms[at], order.n_levels[at])
        return [found[at] for at in range(len(found))]

    def group_eta(self, rows: Block) -> Vector | float:
        total: Vector | float = 0.0
        for group, (effects,) in zip(rows.groups, self.by_grouping(self.mean), strict=True):
            padded = np.pad(effects, ((0, 0), (0, len(group.new))))
            total += (padded[:, group.codes] * group.z.T).sum(axis=0)
        return total

    def _mixture(self, offsets: Matrix, squares: Matrix) -> Mixture:
        return Mixture(self.weights, offsets, squares, math.inf)

    def of_rows(self, rows: Block, centre: Vector, one: float = 1.0) -> Mixture:
        arranged = self.structure.arranged(rows, centre, one)
        squares = self.gaussians.variances(arranged) + self.new_variances(rows)
        return self._mixture(self.offsets.eta(arranged).T, squares.T)

    def new_loadings(self, rows: Block) -> Iterator[tuple[int, Matrix, Array]]:
        """For each grouping that has new levels: its place, those rows' columns, and its roots."""
        parts = zip(rows.groups, self.structure.n_levels, self.group_roots, strict=True)
        for at, (group, n_levels, root) in enumerate(parts):
            if group.new:
                yield at, np.where(group.codes[:, None] >= n_levels, group.z, 0.0), root

    def new_variances(self, rows: Block) -> Any:
        """What the rows' new groups add, by node."""
        return sum(row_squares(z @ root) for _, z, root in self.new_loadings(rows))

    @property
    def level_means(self) -> list[Matrix]:
        return [effects[0] for effects in self.by_grouping(self.mean)]

    def of_sums(self, dense: Matrix, groups: Sequence[Array]) -> Mixture:
        order, offsets, n = self.structure, self.offsets, len(dense)
        known = [own[:, :, :size] for own, size in zip(groups, order.n_levels, strict=True)]
        border = np.hstack([dense, *(known[at].reshape(n, -1) for at in order.places)])
        weights = Coefficients(border, tuple(known[at] for at in order.nest))
        squares = self.gaussians.sum_variances(weights)
        for own, size, root in zip(groups, order.n_levels, self.group_roots, strict=True):
            new = own[:, :, size:]
            squares += np.einsum(
                "nij,mij->nm", root @ root.swapaxes(-1, -2), new @ new.swapaxes(-1, -2)
            )
        means = border @ offsets.border.T
        for own, moves in zip(weights.levels, offsets.levels, strict=True):
            means += own.reshape(n, -1) @ moves.reshape(len(moves), -1).T
        return self._mixture(means, squares.T)

    def draw_with_levels(
        self, n: int, rng: np.random.Generator, n_levels: Sequence[int]
    ) -> tuple[list[Array], VarianceComponents]:
        effects, nodes = self.draw_all(n, rng)
        offsets = effects - self.mean
        found = [offsets.border[:, : self.structure.n_dense]]
        parts = zip(self.by_grouping(offsets), n_levels, self.group_roots, strict=True)
        for known, size, root in parts:
            z = rng.standard_normal((n, known.shape[1], size - known.shape[2]))
            found.append(np.concatenate([known, root[nodes] @ z], axis=2))
        return found, self.estimated_components().take(nodes)

    def estimated_components(self) -> VarianceComponents:
        groups = tuple(root @ root.swapaxes(-1, -2) for root in self.group_roots)
        return VarianceComponents(self.dispersions, groups)

    def of_coefficients(self, layout: Layout, centre: Vector) -> Mixture:
        size = self.structure.n_dense
        offsets = layout.raw(self.offsets.border[:, :size].T, centre)
        squares = [row_squares(layout.raw(root[:size], centre)) for root in self.gaussians.root]
        return self._mixture(offsets, np.array(squares).T)

    def root(self, *, classical: bool) -> Matrix:
        size, sds = self.structure.n_dense, np.sqrt(self.weights)
        if len(sds) == 1:
            return self.gaussians.root[0, :size]
        within = self.gaussians.root[:, :size].swapaxes(-1, -2) * sds[:, None, None]
        between = self.offsets.border[:, :size] * sds[:, None]
        return triangularise(*within, between).T

    def draw_all(self, n: int, rng: np.random.Generator) -> tuple[Coefficients, Indices]:
        """Every coefficient, and the node of each draw."""
        nodes = rng.choice(len(self.weights), size=n, p=self.weights)
        found = self.mean.take(np.zeros(n, np.intp))
        for node in np.unique(nodes):
            at = np.flatnonzero(nodes == node)
            drawn = self.gaussians.draws(node, len(at), rng)
            found.border[at] = drawn.border
            for whole, part in zip(found.levels, drawn.levels, strict=True):
                whole[at] = part
        return found, nodes

    def draw(self, n: int, rng: np.random.Generator) -> tuple[Matrix, Vector]:
        found, nodes = self.draw_all(n, rng)
        offsets = (found.border - self.mean.border)[:, : self.structure.n_dense]
        return offsets.T, self.dispersions[nodes]


@dataclass(frozen=True)
class Estimated(Factored):
    """At estimated scales. Further nodes, of no weight, serve for derivatives in those.

    Each is `difference_step` standard errors away, along one of the scales' independent axes.
    """

    difference_step: float
    noise_changes: Vector
    degrees: Vector  # of freedom, of each raw coefficient
    smooth_moves: Matrix | None = None  # how far each of those moves takes each smooth's scale

    def estimated_components(self) -> VarianceComponents:
        groups = super().estimated_components().groups
        moved = tuple(each[:1] + (each - each[:1]) / self.difference_step for each in groups)
        changes = np.append(0.0, self.noise_changes)[: len(self.gaussians.root)]
        return VarianceComponents(self.dispersions * (1 + changes), moved)

    @cached_property
    def mean(self) -> Coefficients:
        return self.nodes.mean.take(np.zeros(1, np.intp))

    def _mixture(self, offsets: Matrix, squares: Matrix) -> Mixture:
        # A fit too large to keep the others has scales that are well known.
        if squares.shape[1] == 1:
            return Mixture.single(squares[:, 0], float(np.nanmax(self.degrees)))
        changes = (squares[:, 1:] - squares[:, :1]) / self.difference_step
        found = Satterthwaite.of(squares[:, 0], changes, self.noise_changes)
        return replace(found, smooth_moves=self.smooth_moves)

    def of_coefficients(self, layout: Layout, centre: Vector) -> Mixture:
        squares = super().of_coefficients(layout, centre).squares[:, 0]
        squares = np.where(np.isnan(self.degrees), np.nan, squares)
        found = Satterthwaite.of(squares, np.zeros((len(squares), 0)), np.zeros(0))
        return replace(found, dof=self.degrees)

    def root(self, *, classical: bool) -> Matrix:
        return self.gaussians.root[0, : self.structure.n_dense]


@dataclass(frozen=True)
class Maximised(Factored):
    """At the greatest likelihood. Its root ends with a column for each move of the scales."""

    components: VarianceComponents  # the estimate, and then after each of those moves
    unknown: Indices  # the raw coefficients that the rows leave undetermined

    def estimated_components(self) -> VarianceComponents:
        return self.components

    def of_coefficients(self, layout: Layout, centre: Vector) -> Mixture:
        found = super().of_coefficients(layout, centre)
        found.squares[self.unknown] = np.nan
        return found

    def with_moves(self, dense: Matrix) -> Matrix:
        """How weighted sums of the dense coefficients change in each move."""
        root = self.root(classical=True)
        return dense @ root[:, root.shape[1] + 1 - len(self.components) :]
