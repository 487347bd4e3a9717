"""A posterior in which each level of a large category has one coordinate of its own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from linbayes.common.arrays import Array, Matrix, Rows, Vector, affine, row_squares
from linbayes.core.integration.mixture import Mixture, t_variance
from linbayes.core.posterior.components import VarianceComponents, of_estimated_noise
from linbayes.core.posterior.gaussian_mixture import GaussianMixture
from linbayes.core.posterior.imputations import RubinsRules
from linbayes.core.posterior.posterior import Posterior
from linbayes.core.posterior.shared_basis import SharedBasis
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.layout import Layout


def against_baseline(start: int, others: Array, levels: Array) -> Array:
    """Recode rows for the other terms and for each level as [value at the centre, slopes].

    The first level joins the intercept. The others become contrasts with it, after `start` slopes.
    """
    first = others[:1] + levels[:1]
    return np.concatenate(
        [first, others[1 : start + 1], levels[1:] - levels[0], others[start + 1 :]]
    )


def contrast_root(
    start: int, others: Matrix, levels: Matrix, independent_sds: Vector
) -> tuple[Matrix, Vector]:
    """Recode a covariance root as `against_baseline` does, given each level's independent sd.

    The first level's sd is in every contrast, so it becomes one more column of the root. The second
    result is each coefficient's independent sd.
    """
    others, levels = (np.pad(rows, ((0, 0), (0, 1))) for rows in (others, levels))
    levels[0, -1] = independent_sds[0]
    return against_baseline(start, others, levels), np.insert(
        np.zeros(len(others)), start + 1, independent_sds[1:]
    )


def whole_root(root: Matrix, independent_sds: Vector | None) -> Matrix:
    """Return one root, from a shared root and each coefficient's independent sd."""
    if independent_sds is None:
        return root
    places = np.flatnonzero(independent_sds)
    whole = np.pad(root, ((0, 0), (0, len(places))))
    whole[places, root.shape[1] + np.arange(len(places))] = independent_sds[places]
    return whole


def independent_variances(x: Rows, independent_sds: Array) -> Array:
    """Return what the independent sds add to each row's variance. Their columns aren't centred."""
    return np.asarray((x * x) @ independent_sds[..., 1:].T ** 2)


@dataclass(frozen=True)
class LevelCovariance:
    """A `Posterior` whose components' covariances are of low rank plus a diagonal.

    In each component, [value at the centre, slopes] = mean + offset + root @ ξ + sds * ζ, for
    independent standard normal ξ and ζ. With finite `dof` the components are t.
    """

    weights: Vector
    dispersions: Vector
    offsets: Matrix  # (components, coefficients)
    roots: Array  # (components, coefficients, shared coordinates)
    independent_sds: Matrix  # (components, coefficients): the independent sds
    dof: float = math.inf

    as_mixture = None
    null_space = None
    has_large_root = True

    @staticmethod
    def single(
        root: Matrix, independent_sds: Vector, noise: float = 1.0, dof: float = math.inf
    ) -> LevelCovariance:
        """Return the mixture of one component."""
        return LevelCovariance(
            np.ones(1),
            np.array([noise]),
            0 * independent_sds[None],
            root[None],
            independent_sds[None],
            dof,
        )

    @staticmethod
    def of(start: int, grouped: GaussianMixture) -> tuple[Vector, LevelCovariance]:
        """Recode a posterior whose one grouping is the category, and return its mean too.

        The levels become contrasts with the first, and follow `start` of the other slopes.
        """
        nodes, size = grouped.gaussians, grouped.structure.n_columns
        (effects,) = grouped.by_grouping(nodes.mean)
        means = against_baseline(start, nodes.mean.plain(size).T, effects[:, 0].T).T
        by_node = zip(grouped.plain_roots, *nodes.level_loadings(), strict=True)
        pairs = [contrast_root(start, root, loadings, sds) for root, loadings, sds in by_node]
        roots, independent_sds = map(np.array, zip(*pairs, strict=True))
        mean = grouped.weights @ means
        return mean, LevelCovariance(
            grouped.weights, grouped.dispersions, means - mean, roots, independent_sds
        )

    @property
    def pooled(self) -> LevelCovariance:
        return self

    @property
    def level_means(self) -> list[Matrix]:
        return []

    def group_eta(self, rows: Block) -> float:
        return 0.0

    def of_rows(self, rows: Block, centre: Vector) -> Mixture:
        """Return the distribution of each row's linear predictor about its mean."""
        shared = [row_squares(affine(rows.x, centre, root)) for root in self.roots]
        squares = np.column_stack(shared) + independent_variances(rows.x, self.independent_sds)
        return Mixture(self.weights, affine(rows.x, centre, self.offsets.T), squares, self.dof)

    def of_sums(self, dense: Matrix, groups: Sequence[Array]) -> Mixture:
        """Return the distribution of each weighted sum of the coefficients about its mean."""
        squares = row_squares(dense @ self.roots).T + dense**2 @ self.independent_sds.T**2
        return Mixture(self.weights, dense @ self.offsets.T, squares, self.dof)

    def of_coefficients(self, layout: Layout, centre: Vector) -> Mixture:
        """Return the distribution of each raw coefficient about its mean."""
        shared = np.column_stack([row_squares(layout.raw(root, centre)) for root in self.roots])
        offsets = layout.raw(self.offsets.T, centre)
        return Mixture(self.weights, offsets, shared + self.independent_sds.T**2, self.dof)

    def root(self, *, classical: bool) -> Matrix:
        """Return a root of the mixture's covariance, or with `classical`, of a t's scale matrix."""
        inflation, sds = 1.0 if classical else t_variance(self.dof), np.sqrt(self.weights)
        shared = np.hstack(list(self.roots * sds[:, None, None])) * math.sqrt(inflation)
        if len(sds) > 1:
            shared = np.hstack([shared, self.offsets.T * sds])
        return whole_root(shared, np.sqrt(inflation * self.weights @ self.independent_sds**2))

    def draw(self, n: int, rng: np.random.Generator) -> tuple[Matrix, Vector]:
        """Draw offsets of the coefficients, one draw to a column, and their dispersions."""
        nodes = rng.choice(len(self.weights), size=n, p=self.weights)
        draws = (
            rng.standard_normal((n, self.independent_sds.shape[1])) * self.independent_sds[nodes]
        )
        z = rng.standard_normal((n, self.roots.shape[2]))
        for node in np.unique(nodes):
            draws[nodes == node] += z[nodes == node] @ self.roots[node].T
        variance_factor = (
            np.ones(n) if math.isinf(self.dof) else self.dof / rng.chisquare(self.dof, n)
        )
        draws = self.offsets[nodes] + draws * np.sqrt(variance_factor)[:, None]
        return draws.T, variance_factor * self.dispersions[nodes]

    def draw_with_levels(
        self, n: int, rng: np.random.Generator, n_levels: Sequence[int]
    ) -> tuple[list[Array], VarianceComponents]:
        """Draw offsets from the mean, one draw to a row. There are no groups to draw."""
        offsets, dispersions = self.draw(n, rng)
        return [offsets.T], VarianceComponents(dispersions)

    def estimated_components(self) -> VarianceComponents:
        """Return the estimate of the dispersion, and that plus its standard error."""
        return of_estimated_noise(self.dispersions[0], self.dof)

    def with_imputations(self, posteriors: Sequence[Posterior], rubin: RubinsRules) -> Posterior:
        """Widen this imputation's posterior to the covariance of Rubin's rules."""
        if len(self.weights) == 1:  # a whole root can give each sum its own degrees of freedom
            whole = SharedBasis.single(self.root(classical=True), 1.0, self.dof)
            return whole.with_imputations(posteriors, rubin)
        further = rubin.further / math.sqrt(t_variance(self.dof))
        by_component = np.broadcast_to(further, (len(self.weights), *further.shape))
        roots = np.concatenate([self.roots, by_component], axis=2)
        return replace(self, roots=roots, dispersions=rubin.dispersions)
