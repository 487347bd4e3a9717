"""A posterior in which each level of a large category has one coordinate of its own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from linbayes.core.integration.mixture import Mixture, t_variance
from linbayes.core.linalg.arrays import Array, Matrix, Rows, Vector, affine, row_squares
from linbayes.core.posterior.components import VarianceComponents, of_estimated_noise
from linbayes.core.posterior.factored import Factored
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.layout import Layout


def against_baseline(start: int, others: Array, levels: Array) -> Array:
    """Rows for [value at the centre, slopes], from those of the other terms and of each level."""
    first = others[:1] + levels[:1]
    return np.concatenate(
        [first, others[1 : start + 1], levels[1:] - levels[0], others[start + 1 :]]
    )


def contrast_root(start: int, others: Matrix, levels: Matrix, own: Vector) -> tuple[Matrix, Vector]:
    """The same for a root, given each level's own sd. The baseline's is in every contrast."""
    others, levels = (np.pad(rows, ((0, 0), (0, 1))) for rows in (others, levels))
    levels[0, -1] = own[0]
    return against_baseline(start, others, levels), np.insert(
        np.zeros(len(others)), start + 1, own[1:]
    )


def whole_root(root: Matrix, own: Vector | None) -> Matrix:
    """One matrix, from a shared root and the coefficients' own sds."""
    if own is None:
        return root
    places = np.flatnonzero(own)
    whole = np.pad(root, ((0, 0), (0, len(places))))
    whole[places, root.shape[1] + np.arange(len(places))] = own[places]
    return whole


def own_variances(x: Rows, own: Array) -> Array:
    """What the own sds add to each row's variance. The centre is 0 wherever there is one."""
    return np.asarray((x * x) @ own[..., 1:].T ** 2)


@dataclass(frozen=True)
class LevelSpread:
    """In each component, [value at the centre, slopes] = mean + offset + root @ ξ + own * ζ."""

    weights: Vector
    dispersions: Vector
    offsets: Matrix  # (components, coefficients)
    roots: Array
    own: Matrix
    dof: float = math.inf

    null_space = None

    @staticmethod
    def single(root: Matrix, own: Vector, noise: float = 1.0, dof: float = math.inf) -> LevelSpread:
        return LevelSpread(np.ones(1), np.array([noise]), 0 * own[None], root[None], own[None], dof)

    @staticmethod
    def of(start: int, grouped: Factored) -> tuple[Vector, LevelSpread]:
        """From a posterior that has the category as its one grouping. Also the mean."""
        nodes = grouped.gaussians
        (levels,) = nodes.nest.blocks
        means = against_baseline(start, nodes.mean.border.T, nodes.mean.levels[0][:, 0].T).T
        carried = levels.to_border.transposed_times(nodes.root)
        parts = zip(nodes.root, carried, levels.root[:, 0, 0], strict=True)
        pairs = [contrast_root(start, root, -sd[:, None] * own, sd) for root, own, sd in parts]
        mean, (roots, own) = grouped.weights @ means, map(np.array, zip(*pairs, strict=True))
        return mean, LevelSpread(grouped.weights, grouped.dispersions, means - mean, roots, own)

    @property
    def pooled(self) -> LevelSpread:
        return self

    @property
    def level_means(self) -> list[Matrix]:
        return []

    def group_eta(self, rows: Block) -> float:
        return 0.0

    def of_rows(self, rows: Block, centre: Vector) -> Mixture:
        shared = [row_squares(affine(rows.x, centre, root)) for root in self.roots]
        squares = np.column_stack(shared) + own_variances(rows.x, self.own)
        return Mixture(self.weights, affine(rows.x, centre, self.offsets.T), squares, self.dof)

    def of_sums(self, dense: Matrix, groups: Sequence[Array]) -> Mixture:
        squares = row_squares(dense @ self.roots).T + dense**2 @ self.own.T**2
        return Mixture(self.weights, dense @ self.offsets.T, squares, self.dof)

    def of_coefficients(self, layout: Layout, centre: Vector) -> Mixture:
        shared = np.column_stack([row_squares(layout.raw(root, centre)) for root in self.roots])
        offsets = layout.raw(self.offsets.T, centre)
        return Mixture(self.weights, offsets, shared + self.own.T**2, self.dof)

    def root(self, *, classical: bool) -> Matrix:
        inflation, sds = 1.0 if classical else t_variance(self.dof), np.sqrt(self.weights)
        shared = np.hstack(list(self.roots * sds[:, None, None])) * math.sqrt(inflation)
        if len(sds) > 1:
            shared = np.hstack([shared, self.offsets.T * sds])
        return whole_root(shared, np.sqrt(inflation * self.weights @ self.own**2))

    def draw(self, n: int, rng: np.random.Generator) -> tuple[Matrix, Vector]:
        nodes = rng.choice(len(self.weights), size=n, p=self.weights)
        draws = rng.standard_normal((n, self.own.shape[1])) * self.own[nodes]
        z = rng.standard_normal((n, self.roots.shape[2]))
        for node in np.unique(nodes):
            draws[nodes == node] += z[nodes == node] @ self.roots[node].T
        stretch = np.ones(n) if math.isinf(self.dof) else self.dof / rng.chisquare(self.dof, n)
        draws = self.offsets[nodes] + draws * np.sqrt(stretch)[:, None]
        return draws.T, stretch * self.dispersions[nodes]

    def draw_with_levels(
        self, n: int, rng: np.random.Generator, n_levels: Sequence[int]
    ) -> tuple[list[Array], VarianceComponents]:
        offsets, dispersions = self.draw(n, rng)
        return [offsets.T], VarianceComponents(dispersions)

    def estimated_components(self) -> VarianceComponents:
        return of_estimated_noise(self.dispersions[0], self.dof)
