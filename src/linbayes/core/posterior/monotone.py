"""The posterior of a model whose smooths may only rise, or only fall.

A rise is a linear function of the plain coefficients, such as the gap between two neighbouring
B-splines' coefficients. A curve is monotone if none of its rises d = C β is negative.

The posterior is a mixture with a component for each of many drawn values of d, in which all else is
Gaussian given those rises. No component's variance depends on where along the curve a row lies, so
every average over the mixture is monotone too. A Gaussian over the rises would not be: its variance
grows beyond the rows, and turns a probability back towards a half.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, cast

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, Vector, or_one, row_squares, runs
from linbayes.core.factors.coefficients import Coefficients, Places
from linbayes.core.factors.kept_levels import MOST_DRAWN_CELLS, KeptLevels
from linbayes.core.factors.owners import Owners
from linbayes.core.factors.protocol import Gaussians
from linbayes.core.factors.structure import Structure
from linbayes.core.integration.curve_mixture import CurveMixture
from linbayes.core.integration.mixture import Mixture
from linbayes.core.linalg.factor import triangularise
from linbayes.core.posterior.conditionals import StoredFactors
from linbayes.core.posterior.gaussian_mixture import GaussianMixture
from linbayes.core.priors.series import SeriesRoot
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.layout import Layout

_RESOLUTION = 1e-7  # in posterior sds of the predictor at the centre; less is only rounding
_POOL_EDGES = np.array([0.25, 0.7, 0.94])  # of the nodes' cumulative weight, from narrow to wide


@dataclass(frozen=True)
class Curves:
    """The `NodeGaussians` of a projected posterior, which has a node for each drawn curve."""

    free: GaussianMixture  # the posterior before any draw was moved
    rises: Matrix  # C: (rises, plain coefficients)
    n_tied: int  # the last rises, which the prior holds at zero
    moves: Matrix  # (curves, rises): each curve's rises, less their mean under `free`
    node_of: Indices  # the node of `free` that each curve was drawn at, in ascending order

    @property
    def untied(self) -> Matrix:
        return self.rises[: len(self.rises) - self.n_tied]

    @cached_property
    def given_rises(self) -> GaussianMixture:
        """The spread about any curve, at each node of `free`. Its means are zero."""
        free = self.free
        gaussians = free.gaussians.given_sums(self.untied)
        centred = gaussians.with_mean(free.nodes.mean.scaled(0 * free.weights))
        nodes = StoredFactors(centred, free.group_roots, free.nodes.series)
        return GaussianMixture(free.structure, free.weights, free.dispersions, nodes)

    @cached_property
    def mean(self) -> Coefficients:
        """Each curve's coefficients. Those that are not its own follow it by regression."""
        free, size = self.free, self.rises.shape[1]
        # Scaled so, a straight part in any units keeps its digits beside the B-splines.
        units = or_one(np.abs(self.rises).max(axis=0))
        steps = np.linalg.pinv(self.rises / units) / units[:, None]
        by_node = []
        for node, root in enumerate(free.plain_roots):
            gaps = self.moves[self.node_of == node] - self.rises @ free.offsets.plain(size)[node]
            loadings = self.untied @ root
            sds = or_one(np.sqrt(row_squares(loadings)))[:, None]
            normals = np.linalg.lstsq(loadings / sds, gaps.T[: len(sds)] / sds, rcond=1e-10)[0]
            plain = (root @ normals).T
            plain += (gaps - plain @ self.rises.T) @ steps.T
            moved = free.gaussians.along(node, normals, plain)
            by_node.append(moved + free.nodes.mean.take(np.array([node])))
        return Coefficients.joined(by_node)

    @cached_property
    def group_roots(self) -> tuple[Array, ...]:
        return tuple(root[self.node_of] for root in self.free.group_roots)

    @cached_property
    def series(self) -> dict[int, SeriesRoot]:
        return {number: root.take(self.node_of) for number, root in self.free.nodes.series.items()}

    def gaussians(self, structure: Structure) -> Gaussians:
        return cast(Gaussians, _ByCurve(self.mean, self.given_rises.gaussians, self.node_of))

    def with_mean(self, mean: Coefficients) -> Curves:
        raise TypeError("Curves that are moved need not be monotone. Move the free posterior.")


@dataclass(frozen=True)
class _ByCurve:
    """The part of `Gaussians` that questions about rows ask, where many curves share each root."""

    mean: Coefficients
    by_node: Gaussians
    node_of: Indices

    @property
    def n_nodes(self) -> int:
        return len(self.node_of)

    def _at_nodes(self, rows: Block) -> Block:
        """Keep the weights on a series' seen points once a node, as its curves share them."""
        firsts = np.unique(self.node_of, return_index=True)[1]
        between = (replace(near, weights=near.weights[:, firsts]) for near in rows.between)
        return replace(rows, between=tuple(between))

    def plain_root(self, places: Places) -> Array:
        return self.by_node.plain_root(places)[self.node_of]

    def loadings(self, rows: Block, columns: slice | Indices) -> tuple[Array, Matrix | float]:
        shared, unshared = self.by_node.loadings(self._at_nodes(rows), columns)
        return shared[self.node_of], np.broadcast_to(unshared, shared.shape[:2])[self.node_of]

    def variances(self, rows: Block) -> Matrix:
        return self.by_node.variances(self._at_nodes(rows))[self.node_of]

    def covariances(self, rows: Block, owners: Owners) -> Array:
        return self.by_node.covariances(self._at_nodes(rows), owners)[self.node_of]


@dataclass(frozen=True)
class MonotoneMixture(GaussianMixture):
    """A mixture with a component for each drawn curve. Widths are found once for each free node."""

    nodes: Curves

    @staticmethod
    def of(curves: Curves) -> MonotoneMixture:
        """Return the mixture in which each free node's weight is shared among its curves."""
        free, node_of = curves.free, curves.node_of
        weights = (free.weights / np.bincount(node_of))[node_of]
        return MonotoneMixture(free.structure, weights, free.dispersions[node_of], curves)

    @property
    def design_dof(self) -> float:
        return self.nodes.free.design_dof

    def of_levels(self, kept: KeptLevels) -> Self:
        curves = replace(self.nodes, free=self.nodes.free.of_levels(kept))
        return replace(self, structure=kept.structure, nodes=curves)

    @property
    def _given_rises(self) -> GaussianMixture:
        return self.nodes.given_rises.expecting(self.ahead)

    @cached_property
    def pools(self) -> Indices:
        """The pool of each curve, by the variance of a new group or else by the dispersion."""
        free = self.nodes.free
        of_groups = sum(row_squares(root).sum(axis=1) for root in free.group_roots)
        widths = np.asarray(of_groups) if free.group_roots else free.dispersions
        order = np.argsort(widths)
        middles = free.weights[order].cumsum() - free.weights[order] / 2
        pools = np.searchsorted(_POOL_EDGES, middles) * bool(np.ptp(widths))
        return np.unique(pools, return_inverse=True)[1][np.argsort(order)][self.nodes.node_of]

    def _mixture(self, offsets: Matrix, squares: Matrix) -> Mixture:
        return CurveMixture(self.weights, offsets, squares, self.design_dof, self.pools)

    def of_sums(self, dense: Matrix, groups: Sequence[Array]) -> Mixture:
        squares = self._given_rises.of_sums(dense, groups).squares[:, self.nodes.node_of]
        return self._mixture(self._offsets_of_sums(dense, groups), squares)

    def covariance_of_sums(self, dense: Matrix, groups: Sequence[Array]) -> Matrix:
        between = self._offsets_of_sums(dense, groups)
        within = self._given_rises.covariance_of_sums(dense, groups)
        return within + (between * self.weights) @ between.T

    def of_coefficients(self, layout: Layout, centre: Vector) -> Mixture:
        squares = self._given_rises.of_coefficients(layout, centre).squares[:, self.nodes.node_of]
        offsets = layout.raw(self.offsets.plain(self.structure.n_columns).T, centre)
        return self._mixture(offsets, squares)

    def root(self, *, classical: bool) -> Matrix:
        between = self.offsets.plain(self.structure.n_columns) * np.sqrt(self.weights)[:, None]
        return triangularise(self._given_rises.root(classical=classical).T, between).T

    def draw_all(self, n: int, rng: np.random.Generator) -> tuple[Coefficients, Indices]:
        """Draw every coefficient. The curves take turns, so that few draws repeat one."""
        shuffled = rng.permutation(len(self.weights))
        places = (rng.permutation(n) + rng.random()) / n
        curves = shuffled[np.searchsorted(self.weights[shuffled].cumsum()[:-1], places)]
        nodes, spread = self.nodes.node_of[curves], self.nodes.given_rises.gaussians
        most_at_once = MOST_DRAWN_CELLS // self.mean.flat.size
        batches = (
            (batch, spread.draws(node, len(batch), rng) + self.nodes.mean.take(curves[batch]))
            for node in np.unique(nodes)
            for batch in runs(np.flatnonzero(nodes == node), most_at_once)
        )
        return Coefficients.gathered(self.mean, n, batches), curves

    def resolution(self, dense: Matrix) -> Vector:
        """Return the size under which a weighted sum along the curves is only rounding."""
        units = np.abs(self.nodes.rises).max(axis=0)
        # A straight part's weight is in the units of x, and its rises turn that into knots.
        in_rises = np.abs(dense) @ (np.sign(units) / or_one(units))
        return _RESOLUTION * sd_at_centre(self.nodes.free) * in_rises


def sd_at_centre(free: GaussianMixture) -> float:
    """Return the predictor's sd at the centre, or with no intercept that of a last B-spline."""
    ends = np.array([0, free.structure.n_columns - 1])
    first, last = free.weights @ row_squares(free.gaussians.plain_root(ends))
    return math.sqrt(first or last)
