"""A regression's marginal density in its scales, and the posterior integrated over them."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from linbayes.core.common.notices import Notice
from linbayes.core.families.family import Family
from linbayes.core.integration.lattice import Nodes, Proposal, settle, weighted_quantiles
from linbayes.core.integration.peak import Peak, maximise
from linbayes.core.linalg.arrays import Array, Matrix, Vector, row_squares, runs
from linbayes.core.posterior.factored import Factored, Gaussians
from linbayes.core.posterior.scales import Scales, scale_values
from linbayes.core.priors.learned import LearnedPrior, log_half_t
from linbayes.core.solvers.elimination import Factor
from linbayes.core.summaries.cross import Arrangement, Effects
from linbayes.core.summaries.layout import Layout
from linbayes.errors import listing

_CELLS = 2**21  # of all the nodes together: what is worked on at once, and about what is kept


@dataclass(frozen=True)
class AtNodes:
    """The coefficients at some nodes, in the prior's coordinates."""

    factor: Factor
    point: Effects
    noise: Vector  # the sd in whose units the factor is
    log_likelihood: Vector  # with the coefficients integrated out
    settled: Any = True

    def gaussians(self) -> Gaussians:
        return self.factor.gaussians(self.point).widened(self.noise)


@dataclass(kw_only=True)
class ScaleProblem(ABC):
    """A point is the log of the dispersion's root over `unit`, if that is learned, and then θ."""

    prior: LearnedPrior
    arrangement: Arrangement
    family: Family
    n: float
    unit: float = 1.0
    learns_dispersion: bool = True
    proper_dispersion: bool = True  # half-t, where otherwise its log is flat
    last: list[AtNodes] = field(default_factory=list)  # from the latest call of `log_density`

    @abstractmethod
    def solve(self, points: Matrix) -> AtNodes: ...

    @abstractmethod
    def start(self) -> Vector: ...

    @abstractmethod
    def group_roots(self, points: Matrix) -> tuple[Array, ...]: ...

    def theta(self, points: Matrix) -> Matrix:
        return points[:, int(self.learns_dispersion) :]

    def dispersions(self, points: Matrix) -> Vector:
        logs = points[:, 0] if self.learns_dispersion else np.zeros(len(points))
        return (self.unit * np.exp(logs)) ** 2

    def log_prior(self, points: Matrix) -> Vector:
        return self.prior.log_density(self.theta(points)) + self.log_dispersion_prior(points)

    def log_dispersion_prior(self, points: Matrix) -> Any:
        if not self.learns_dispersion:
            return 0.0
        # Where the fit is exact the posterior has no peak, and this wall gives it one.
        wall = self.n * np.maximum(self.exact - points[:, 0], 0.0) ** 2
        # dσ²/σ² = 2 d log σ
        return (log_half_t(points[:, 0]) if self.proper_dispersion else math.log(2)) - wall

    @property
    def exact(self) -> float:
        """The first coordinate, below which the rows count as fitted exactly."""
        return -17.0

    @property
    def signs(self) -> Vector:
        return np.append(np.ones(int(self.learns_dispersion)), self.prior.is_sd)

    @property
    def most_nodes(self) -> float:
        return _CELLS / self.arrangement.cells

    def log_density(self, points: Matrix) -> Vector:
        self.last = []
        self.last = [self.solve(run) for run in runs(points, int(self.most_nodes))]
        return np.concatenate([run.log_likelihood for run in self.last]) + self.log_prior(points)

    def peak(self, start: Vector | None = None) -> Peak:
        spacing = min(max(1 / math.sqrt(self.n), 0.02), 0.2)
        start = self.start() if start is None else start
        return maximise(self.log_density, start, spacing, 0.02, spacing / 2)

    def survey(self, proposal: Proposal) -> Nodes | None:
        """Many more nodes for the scales' own intervals, where they are cheap."""
        return None

    def sample(self, nodes: Nodes) -> tuple[Matrix, dict[str, float]]:
        """The reported scales and dispersion at each node; each grouping's share of variance."""
        layout, outline = self.prior.layout, self.prior.outline
        each = (
            map(self.group_roots, runs(nodes.points, _CELLS // max(self.prior.dense.root.size, 1)))
            if layout.groups
            else ()
        )
        roots = list(map(np.concatenate, zip(*each, strict=True)))
        dispersions = self.dispersions(nodes.points)
        between = [
            row_squares(mean @ root) + row_squares(root) @ sd**2
            for (mean, sd), root in zip(outline.group_columns(layout), roots, strict=True)
        ]
        shares = {}
        for group, own in zip(layout.groups, between, strict=True):
            typical = self.family.guess(outline.moments.mean[-1:])
            total = sum(between) + self.family.at(dispersions).link_variance(typical)
            shares[group.name] = float(weighted_quantiles(own / total, nodes.weights, 0.5))
        return np.array([*scale_values(layout, roots), dispersions]), shares

    def edf(self, weights: Vector) -> dict[str, float]:
        """Of each smooth, at the latest nodes. Its straight part counts as one."""
        if not self.prior.layout.wiggles:
            return {}
        shares = np.vstack([run.factor.learned_shares() for run in self.last])
        return self.by_smooth(weights @ np.nan_to_num(shares))

    def by_smooth(self, shares: Vector) -> dict[str, float]:
        wiggles, found = self.prior.layout.wiggles, {}
        start = len(shares) - sum(wiggle.root.shape[1] for wiggle in wiggles)
        for wiggle in wiggles:
            stop = start + wiggle.root.shape[1]
            found[wiggle.name] = float(shares[start:stop].sum()) + bool(wiggle.line)
            start = stop
        return found

    def doubts(self, peak: Peak, nodes: Nodes | None = None) -> list[Notice]:
        if self.learns_dispersion and peak.point[0] < self.exact and not self.family.counts:
            text = "The response is fitted exactly, so its noise can't be estimated."
            return [Notice("data", f"{text} The intervals mean nothing.")]
        faults = ["the search for the scales did not converge"] * (not peak.converged)
        if nodes is not None:
            settled = (np.broadcast_to(run.settled, run.noise.shape) for run in self.last)
            if nodes.weights @ np.concatenate(list(settled)) < 0.99:
                faults.append("the coefficients did not converge")
            if nodes.effective < min(0.1 * len(nodes.weights), 8):
                faults.append(
                    f"only {nodes.effective:.1f} nodes count in the integral over the scales"
                )
        text = (
            f"Don't rely on this fit: {listing(faults)}. The rows may be too few for it. Try a "
            "simpler formula or model."
        )
        return [Notice("convergence", text)] * bool(faults)


@dataclass(frozen=True)
class Integrated:
    posterior: Factored
    nodes: Nodes
    scales: Scales
    log_evidence: float
    notices: list[Notice]


def integrate_scales(problem: ScaleProblem, peak: Peak) -> Integrated:
    proposal = Proposal.around(peak, problem.signs)
    proposal, nodes = settle(problem.log_density, proposal, proposal.size(problem.most_nodes))
    notices, edf = problem.doubts(peak, nodes), problem.edf(nodes.weights)
    kept = np.flatnonzero(nodes.weights > 1e-10)
    gaussians = Gaussians.joined([run.gaussians() for run in problem.last])
    posterior = Factored(
        problem.arrangement,
        nodes.weights[kept] / nodes.weights[kept].sum(),
        problem.dispersions(nodes.points[kept]),
        gaussians if len(kept) == len(nodes.weights) else gaussians.take(kept),
    )
    fine = proposal.filled_in(problem.survey(proposal) or nodes)
    values, shares = problem.sample(fine)
    medians = np.array([weighted_quantiles(each, fine.weights, 0.5) for each in values])
    scales = Scales(medians, values, fine.weights, edf, shares)
    return Integrated(posterior, nodes, scales, fine.log_integral, notices)


def can_interpolate(layout: Layout, n: float) -> bool:
    effects = sum(len(group.levels) * len(group.terms) for group in layout.groups)
    return len(layout.terms) + effects + sum(w.root.shape[1] for w in layout.wiggles) >= n
