"""The exact marginal likelihood of a Gaussian response, from cross-products alone."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from linbayes.core.common.notices import Notice
from linbayes.core.families.family import Family
from linbayes.core.families.gaussian import Gaussian
from linbayes.core.integration.lattice import Nodes, Proposal, weigh
from linbayes.core.integration.peak import Peak
from linbayes.core.linalg.arrays import Array, Matrix, Vector, is_sparse, runs
from linbayes.core.priors.learned import Roots
from linbayes.core.solvers.elimination import (
    Eliminated,
    Factor,
    eliminate,
    lead_root,
    squared_length,
)
from linbayes.core.solvers.integrated import AtNodes, ScaleProblem
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.cross import Arrangement, Cross, Effects, times
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.moments import Moments
from linbayes.core.summaries.outline import LevelSums
from linbayes.errors import InputError, counted


@dataclass(frozen=True)
class GaussianRows:
    """The rows as sums, with the prior's mean already taken from the response."""

    arrangement: Arrangement
    cross: Cross
    pull: Effects
    squares: float
    root: Matrix | None = None  # of [columns, response], which keeps the digits of a close fit

    @staticmethod
    def of_sums(sums: LevelSums, mean: Vector) -> GaussianRows:
        """`mean` is the prior's, for the response less its shift."""
        cross, width = sums.cross, sums.arrangement.width
        residual = np.pad(np.append(-mean, 1.0), (0, width - len(mean) - 1))
        kept, pull = np.delete(np.arange(width), len(mean)), cross.border[0] @ residual
        lead = times(cross.coupling, residual[None], transposed=True)
        coupling = cross.coupling[0][kept]
        return GaussianRows(
            replace(sums.arrangement, n_dense=len(mean)),
            Cross(
                cross.border[:, kept[:, None], kept],
                cross.lead,
                [coupling] if is_sparse(coupling) else np.ascontiguousarray(coupling)[None],
            ),
            Effects(pull[None, kept], lead.reshape(1, *sums.arrangement.lead_shape)),
            float(pull @ residual),
        )

    @staticmethod
    def of_moments(moments: Moments, layout: Layout, response: int, mean: Vector) -> GaussianRows:
        """Where there are no groups or smooths. The shift is the rows' mean."""
        root = np.pad(moments.factor, ((1, 0), (1, 0)))
        root[0] = math.sqrt(moments.weight) * np.append(1.0, moments.mean_low)
        x = root[:, : len(mean)]
        y = root[:, len(mean) + response] - x @ mean
        rows = Block(x, y)
        cross, pull = Cross.of(rows, 0, None), Effects.summed(rows, 0, y[None])
        arrangement = Arrangement.of(layout, False)
        return GaussianRows(arrangement, cross, pull, float(y @ y), np.column_stack([x, y]))

    @cached_property
    def _eliminated(self) -> Callable[[bytes], Eliminated]:
        """Finite differences move one scale at a time, and the lead's is the costly one."""
        size = self.arrangement.lead_shape[0]
        cross = self.cross
        return lru_cache(3)(
            lambda root: eliminate(cross, np.frombuffer(root).reshape(1, size, size))
        )

    def solve(self, roots: Roots) -> tuple[Factor, Effects, Vector]:
        """For roots over σ: the factor, the whitened pull and the penalised sum of squares."""
        root = lead_root(self.arrangement, roots)
        lead = self._eliminated(root.tobytes()) if len(root) == 1 else eliminate(self.cross, root)
        if self.root is None:
            factor = Factor.of(self.arrangement, roots, lead)
            whitened = factor.whitened(self.pull)
            misfit = self.squares - squared_length(whitened)
            return factor, whitened, np.maximum(misfit, 1e-15 * self.squares)
        n_rows, size = len(self.root), len(roots.precision)
        stacked = np.zeros((len(root), n_rows + size + 1, size + 1))
        stacked[:, :n_rows, :size] = self.root[:, :-1] @ roots.dense
        stacked[:, :n_rows, size] = self.root[:, -1]
        stacked[:, n_rows:-1, :size] = np.diag(roots.precision)
        upper: Any = np.linalg.qr(stacked, mode="r")
        factor = Factor(self.arrangement, roots, lead, list(upper[:, :size, :size]))
        return factor, Effects(upper[:, :size, size], root), upper[:, size, size] ** 2


@dataclass(kw_only=True)
class GaussianScales(ScaleProblem):
    """Here θ is relative to σ, so that a move in σ alone leaves the elimination as it is."""

    rows: GaussianRows
    size: float  # of the response, which is the unit of the learned scales' priors
    log_jacobian: float
    family: Family = field(default_factory=Gaussian)

    def _roots(self, points: Matrix) -> Roots:
        sigma = np.sqrt(self.dispersions(points))
        return self.prior.roots(self.theta(points), self.size / self.unit, 1 / sigma)

    def group_roots(self, points: Matrix) -> tuple[Array, ...]:
        sigma = np.sqrt(self.dispersions(points))[:, None, None]
        return tuple(root * sigma for root in self._roots(points).groups)

    def log_prior(self, points: Matrix) -> Vector:
        theta = self.theta(points) + (
            points[:, :1] * self.prior.is_sd if self.learns_dispersion else 0
        )
        return self.prior.log_density(theta) + self.log_dispersion_prior(points)

    def start(self) -> Vector:
        theta = math.log(0.6) * self.prior.is_sd
        if not self.learns_dispersion:
            return theta
        misfit = self.rows.solve(self._roots(np.append(0.0, theta)[None]))[2][0]
        return np.append(max(math.log(misfit / self.n / self.unit**2 + 1e-300) / 2, -10.0), theta)

    def solve(self, points: Matrix) -> AtNodes:
        factor, whitened, misfit = self.rows.solve(self._roots(points))
        variance = self.dispersions(points)
        fit = self.n * np.log(math.tau * variance) + misfit / variance + factor.log_determinant
        constant = self.log_jacobian + self.prior.n_flat * math.log(math.tau) / 2
        return AtNodes(factor, factor.point(whitened), np.sqrt(variance), constant - fit / 2)

    def doubts(self, peak: Peak, nodes: Nodes | None = None) -> list[Notice]:
        misfit = self.n * self.dispersions(peak.point[None])[0]
        if self.rows.root is None and self.learns_dispersion and misfit < 1e-12 * self.rows.squares:
            peak = replace(peak, point=np.full(1, -np.inf))  # below what cross-products resolve
        return super().doubts(peak, nodes)

    def survey(self, proposal: Proposal) -> Nodes | None:
        cheap = self.most_nodes > 1021 and proposal.n_free > 1 and self.prior.layout.groups
        return weigh(self.log_density, proposal, 1021) if cheap else None


@dataclass(kw_only=True)
class RestrictedScales(GaussianScales):
    """The restricted likelihood: plain terms are flat, and a scale may be 0."""

    proper_dispersion: bool = False
    orthant: Any = 0.0  # the signs of the sds, which count once though either sign fits alike

    def _roots(self, points: Matrix) -> Roots:
        return self.prior.free_roots(self.theta(points))

    @property
    def dof(self) -> float:
        return self.n - self.prior.n_flat

    def log_prior(self, points: Matrix) -> Vector:
        # Flat coordinates were not divided by σ here, and this makes up for it.
        inside = (self.theta(points) * self.orthant >= 0).all(axis=1)
        return np.where(inside, self.prior.n_flat * points[:, 0], -np.inf)

    def profile(self, theta: Matrix) -> Vector:
        """At the best σ."""
        parts = []
        for run in runs(theta, int(self.most_nodes)):
            factor, _, misfit = self.rows.solve(self.prior.free_roots(run))
            parts.append(
                factor.log_determinant + self.dof * (1 + np.log(math.tau * misfit / self.dof))
            )
        return self.log_jacobian - np.concatenate(parts) / 2

    def start(self) -> Vector:
        typical = 0.6 * self.size / self.unit
        return np.arcsinh(typical / self.prior.resolution) * self.prior.is_sd


def require_replicates(layout: Layout, n: float) -> None:
    for group in layout.groups:
        if n <= len(group.levels):
            raise InputError(
                f"{group.name} has {len(group.levels):,} levels in {counted(n, 'row')}. With one "
                "row "
                "for each level, the spread between them can't be told from the noise. Drop that "
                "group term, or use a coarser grouping."
            )
