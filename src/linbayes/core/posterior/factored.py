"""A posterior with a Gaussian at each node of the scales, in which levels stay block diagonal."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np

from linbayes.core.integration.mixture import Mixture, Satterthwaite
from linbayes.core.linalg.arrays import Array, Indices, Matrix, Vector, is_sparse, row_squares
from linbayes.core.linalg.factor import triangularise
from linbayes.core.posterior.components import VarianceComponents
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.cross import Arrangement, Effects, Stack, at_nodes
from linbayes.core.summaries.layout import Layout

_MOST_CARRIED = 2**24


@dataclass(frozen=True)
class Gaussians:
    """At each node, with ξ and ζ standard normal:

    border = mean + root @ ξ, and a level's effects = mean + level_root @ (ζ - links.T @ root @ ξ).
    """

    mean: Effects
    root: Array  # (nodes, width, coordinates)
    level_roots: Array  # (nodes, terms, terms, levels)
    links: Stack  # (nodes, width, terms x levels)
    group_roots: tuple[Array, ...]  # of the prior, which a new level has

    def take(self, nodes: Indices) -> Gaussians:
        return Gaussians(
            self.mean.take(nodes),
            self.root[nodes],
            self.level_roots[nodes],
            at_nodes(self.links, nodes),
            tuple(root[nodes] for root in self.group_roots),
        )

    @staticmethod
    def joined(parts: Sequence[Gaussians]) -> Gaussians:
        def join(stacks: Iterable[Stack]) -> Stack:
            first, *others = stacks
            if isinstance(first, list) or not others:
                return reduce(operator.add, others, first)
            return np.concatenate([first, *others])

        return Gaussians(
            Effects(join(p.mean.border for p in parts), join(p.mean.lead for p in parts)),
            join(p.root for p in parts),
            join(p.level_roots for p in parts),
            join(p.links for p in parts),
            tuple(map(join, zip(*(p.group_roots for p in parts), strict=True))),
        )

    def widened(self, sigma: Vector) -> Gaussians:
        """From a noise of sd 1 to one of this sd."""
        by_node = sigma[:, None, None]
        if isinstance(self.links, list):
            links = list(map(operator.truediv, self.links, sigma))
        else:
            links = self.links / by_node
        groups = tuple(root * by_node for root in self.group_roots)
        level_roots = self.level_roots * by_node[..., None]
        return Gaussians(self.mean, self.root * by_node, level_roots, links, groups)

    def _carry(self, columns: Any) -> Array:
        """links.T @ root for some of the levels' effects."""
        if isinstance(self.links, list):
            pairs = zip(self.links, self.root, strict=True)
            return np.array([links[:, columns].T @ root for links, root in pairs])
        return self.links[:, :, columns].swapaxes(-1, -2) @ self.root

    @cached_property
    def _carried(self) -> Array | None:
        size = self.mean.lead.size * self.root.shape[2]
        return self._carry(slice(None)) if size <= _MOST_CARRIED else None

    def variances(self, rows: Block) -> Matrix:
        """Of the scores of arranged rows, by node."""
        pieces = rows.pieces(2**19, width=len(self.root) * self.root.shape[2] + 1)
        return np.hstack([np.zeros((len(self.root), 0)), *map(self._variances, pieces)])

    def _variances(self, rows: Block) -> Matrix:
        x, own = rows.x, 0.0
        z = np.array([x @ root for root in self.root]) if is_sparse(x) else x @ self.root
        for lead in rows.groups:
            roots = self.level_roots.take(lead.codes, axis=3)
            for term, loading in enumerate(np.einsum("njir,rj->inr", roots, lead.z)):
                at = lead.codes + term * self.level_roots.shape[3]
                carried = (
                    self._carry(at) if self._carried is None else self._carried.take(at, axis=1)
                )
                z -= loading[:, :, None] * carried
                own += loading**2
        return row_squares(z) + own

    def sum_variances(self, weights: Effects) -> Matrix:
        """Of weighted sums of the coefficients, by node."""
        found = []
        for root, level_roots, links in zip(self.root, self.level_roots, self.links, strict=True):
            own = np.einsum("jil,mjl->mil", level_roots, weights.lead).reshape(
                len(weights.lead), -1
            )
            found.append(
                row_squares((weights.border - (links @ own.T).T) @ root) + row_squares(own)
            )
        return np.array(found)

    def draws(self, node: int, n: int, rng: np.random.Generator) -> Effects:
        border = rng.standard_normal((n, self.root.shape[2])) @ self.root[node].T
        z = rng.standard_normal((n, *self.mean.lead.shape[1:]))
        z -= (border @ self.links[node]).reshape(z.shape)
        lead = np.einsum("jil,nil->njl", self.level_roots[node], z)
        return Effects(border + self.mean.border[node], lead + self.mean.lead[node])


@dataclass(frozen=True)
class Factored:
    arrangement: Arrangement
    weights: Vector
    dispersions: Vector
    gaussians: Gaussians

    @property
    def pooled(self) -> Factored:
        return self

    @cached_property
    def mean(self) -> Effects:
        mean = self.gaussians.mean
        return Effects(
            (self.weights @ mean.border)[None], np.tensordot(self.weights, mean.lead, 1)[None]
        )

    @cached_property
    def _offsets(self) -> Effects:
        return self.gaussians.mean + self.mean.scaled(-np.ones(1))

    def by_grouping(self, effects: Effects) -> list[Array]:
        """Each of shape (nodes or draws, terms, levels)."""
        order = self.arrangement
        return [
            effects.border[:, order.places[at]].reshape(-1, *shape)
            if at != order.lead
            else effects.lead
            for at, shape in enumerate(zip(order.n_terms, order.n_levels, strict=True))
        ]

    def group_scores(self, rows: Block) -> Vector | float:
        total: Vector | float = 0.0
        for group, (effects,) in zip(rows.groups, self.by_grouping(self.mean), strict=True):
            padded = np.pad(effects, ((0, 0), (0, len(group.new))))
            total += (padded[:, group.codes] * group.z.T).sum(axis=0)
        return total

    def _mixture(self, offsets: Matrix, squares: Matrix) -> Mixture:
        return Mixture(self.weights, offsets, squares, math.inf)

    def of_rows(self, rows: Block, centre: Vector, one: float = 1.0) -> Mixture:
        arranged = self.arrangement.arranged(rows, centre, one)
        squares = self.gaussians.variances(arranged)
        parts = zip(rows.groups, self.arrangement.n_levels, self.gaussians.group_roots, strict=True)
        for group, n_levels, root in parts:
            if group.new:
                squares += row_squares(group.z @ root) * (group.codes >= n_levels)
        return self._mixture(self._offsets.scores(arranged).T, squares.T)

    @property
    def level_means(self) -> list[Matrix]:
        return [effects[0] for effects in self.by_grouping(self.mean)]

    def of_sums(self, dense: Matrix, groups: Sequence[Array]) -> Mixture:
        order, offsets, n = self.arrangement, self._offsets, len(dense)
        known = [own[:, :, :size] for own, size in zip(groups, order.n_levels, strict=True)]
        border = np.hstack([dense, *(known[at].reshape(n, -1) for at in order.places)])
        lead = known[order.lead] if known else np.zeros((n, 0, 0))
        squares = self.gaussians.sum_variances(Effects(border, lead))
        for own, size, root in zip(groups, order.n_levels, self.gaussians.group_roots, strict=True):
            new = own[:, :, size:]
            squares += np.einsum(
                "nij,mij->nm", root @ root.swapaxes(-1, -2), new @ new.swapaxes(-1, -2)
            )
        means = border @ offsets.border.T + np.einsum("mjl,njl->mn", lead, offsets.lead)
        return self._mixture(means, squares.T)

    def draw_with_levels(
        self, n: int, rng: np.random.Generator, n_levels: Sequence[int]
    ) -> tuple[list[Array], VarianceComponents]:
        effects, nodes = self.draw_all(n, rng)
        offsets = effects + self.mean.scaled(-np.ones(1))
        found = [offsets.border[:, : self.arrangement.n_dense]]
        parts = zip(self.by_grouping(offsets), n_levels, self.gaussians.group_roots, strict=True)
        for known, size, root in parts:
            z = rng.standard_normal((n, known.shape[1], size - known.shape[2]))
            found.append(np.concatenate([known, root[nodes] @ z], axis=2))
        return found, self.estimated_components().take(nodes)

    def estimated_components(self) -> VarianceComponents:
        groups = tuple(root @ root.swapaxes(-1, -2) for root in self.gaussians.group_roots)
        return VarianceComponents(self.dispersions, groups)

    def of_coefficients(self, layout: Layout, centre: Vector) -> Mixture:
        size = self.arrangement.n_dense
        offsets = layout.raw(self._offsets.border[:, :size].T, centre)
        squares = [row_squares(layout.raw(root[:size], centre)) for root in self.gaussians.root]
        return self._mixture(offsets, np.array(squares).T)

    def root(self, *, classical: bool) -> Matrix:
        size, sds = self.arrangement.n_dense, np.sqrt(self.weights)
        within = self.gaussians.root[:, :size].swapaxes(-1, -2) * sds[:, None, None]
        between = self._offsets.border[:, :size] * sds[:, None]
        return triangularise(*within, between).T

    def draw_all(self, n: int, rng: np.random.Generator) -> tuple[Effects, Indices]:
        """Every coefficient, and the node of each draw."""
        nodes = rng.choice(len(self.weights), size=n, p=self.weights)
        found = self.mean.take(np.zeros(n, np.intp))
        for node in np.unique(nodes):
            at = np.flatnonzero(nodes == node)
            drawn = self.gaussians.draws(node, len(at), rng)
            found.border[at], found.lead[at] = drawn.border, drawn.lead
        return found, nodes

    def draw(self, n: int, rng: np.random.Generator) -> tuple[Matrix, Vector]:
        found, nodes = self.draw_all(n, rng)
        offsets = (found.border - self.mean.border)[:, : self.arrangement.n_dense]
        return offsets.T, self.dispersions[nodes]


@dataclass(frozen=True)
class Estimated(Factored):
    """At estimated scales. Further Gaussians, of no weight, have them moved by `nudge` errors."""

    nudge: float
    noise_changes: Vector
    degrees: Vector  # of freedom, of each raw coefficient
    smooth_moves: Matrix | None = None  # how far each of those moves takes each smooth's scale

    def estimated_components(self) -> VarianceComponents:
        groups = super().estimated_components().groups
        moved = tuple(each[:1] + (each - each[:1]) / self.nudge for each in groups)
        changes = np.append(0.0, self.noise_changes)[: len(self.gaussians.root)]
        return VarianceComponents(self.dispersions * (1 + changes), moved)

    @cached_property
    def mean(self) -> Effects:
        return self.gaussians.mean.take(np.zeros(1, np.intp))

    def _mixture(self, offsets: Matrix, squares: Matrix) -> Mixture:
        # A fit too large to keep the others has scales that are well known.
        if squares.shape[1] == 1:
            return Mixture.single(squares[:, 0], float(np.nanmax(self.degrees)))
        changes = (squares[:, 1:] - squares[:, :1]) / self.nudge
        found = Satterthwaite.of(squares[:, 0], changes, self.noise_changes)
        return replace(found, smooth_moves=self.smooth_moves)

    def of_coefficients(self, layout: Layout, centre: Vector) -> Mixture:
        squares = super().of_coefficients(layout, centre).squares[:, 0]
        squares = np.where(np.isnan(self.degrees), np.nan, squares)
        found = Satterthwaite.of(squares, np.zeros((len(squares), 0)), np.zeros(0))
        return replace(found, dof=self.degrees)

    def root(self, *, classical: bool) -> Matrix:
        return self.gaussians.root[0, : self.arrangement.n_dense]
