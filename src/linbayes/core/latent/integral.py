"""The posterior integrated over the scales, and what is reported of those.

Many nodes find the scales' posterior. A few of them, reweighted, are then kept to answer with.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from linbayes.core.common.notices import Notice
from linbayes.core.integration.lattice import (
    KNOWN,
    Nodes,
    Proposal,
    weigh,
    weighed,
    weighted_quantiles,
)
from linbayes.core.integration.mode import Mode
from linbayes.core.integration.profiled import Profiled
from linbayes.core.integration.row_rules import FEW_COMPONENTS
from linbayes.core.integration.thinning import thinned
from linbayes.core.latent.problem import CELLS, Evaluated, ScaleProblem
from linbayes.core.latent.sites import in_bases, without_bases
from linbayes.core.latent.walks import modes_with_walks, with_path_sds
from linbayes.core.linalg.arrays import Indices, Matrix, Vector, log_softmax, log_sum_exp, runs
from linbayes.core.posterior.conditionals import Conditionals
from linbayes.core.posterior.factored import Factored
from linbayes.core.posterior.scales import Scales, scale_values
from linbayes.core.priors.paths import Dynamics, dynamics_of
from linbayes.core.summaries.layout import Layout
from linbayes.errors import listing

_SURVEY = 1021  # nodes, where they are cheap and the groups' scales want intervals of their own
_ALONG_PATH = 251  # and where they are not, but a path has the only scales
_MANY_SCALES, _FEW_EFFECTIVE = 5, 0.1
_LEAST_SHARE = 1e-3  # of the posterior, for a part of it to be kept
_KEPT_CELLS = 2**24  # of all the kept nodes' factors
_POOLED_CELLS = 8000  # and of the different informations that they may have

FITTED_EXACTLY = Notice(
    "data",
    "The response is fitted exactly, so its noise can't be estimated. The intervals mean nothing.",
)


@dataclass(frozen=True)
class Integrated:
    posterior: Factored
    nodes: Nodes  # those that it has
    scales: Scales
    log_evidence: float
    notices: list[Notice]
    converged: bool  # whether the coefficients did
    sample: Nodes  # many more of them


@dataclass(frozen=True)
class _Sample:
    """The weighted nodes around one mode of the posterior."""

    problem: ScaleProblem
    mode: Mode
    proposal: Proposal
    nodes: Nodes
    evaluated: Evaluated

    @property
    def converged(self) -> float:
        """The share of its weight at which the coefficients converged."""
        weights = self.nodes.weights
        return float(weights @ np.broadcast_to(self.evaluated.converged, len(weights)))

    def thinned(self, share: float) -> tuple[Nodes, Conditionals]:
        """Keep a few nodes, and fewer where the part has a small share of the posterior."""
        n_free, nodes = self.proposal.n_free, self.nodes
        wanted = max(round(min(8 + 5 * n_free, FEW_COMPONENTS) * math.sqrt(share)), n_free + 4)
        most = min(wanted, max(_KEPT_CELLS // self.problem.cells, n_free + 2))
        points = with_path_sds(self.problem, nodes.points)
        kept, weights = thinned(points, nodes.weights, self.problem.is_sd, most)
        few = Nodes(nodes.points[kept], weights, nodes.log_integral)
        return few, self.evaluated.conditionals(kept)


def _adapted(problem: ScaleProblem, mode: Mode) -> tuple[Proposal, Nodes, Evaluated]:
    """Adaptive importance sampling, on a lattice."""
    # A scale that is known this well widens no interval by more than 0.4%.
    known = KNOWN if problem.most_nodes >= 3 else 2 * KNOWN
    if problem.moves_coefficients:
        known = 1e-5
    elif problem.layout.noise and problem.learns_dispersion:
        known = 1e-5  # it is the noise's intercept, which needs an interval of its own
    proposal = Proposal.around(mode, problem.is_sd, known)
    if proposal.n_free >= _MANY_SCALES:
        proposal = Profiled.of(problem.log_density, mode, problem.is_sd)
    size, rounds = proposal.size(problem.most_nodes), 3 if proposal.n_free else 0
    while True:
        points, log_volumes = proposal.placed(size)
        found = problem.evaluate(points)
        nodes = weighed(points, found.log_density + log_volumes)
        if rounds and (better := proposal.adapted(nodes)):
            proposal, rounds = better, rounds - 1
        elif size < (last := _last_size(problem, proposal)):
            size, rounds = last, 0
            # Towards ρ = 1 a path's posterior has a long, bent tail, which sets the intercept's.
            if problem.layout.paths and proposal.n_free < 4:
                proposal = _stretched(proposal, 1.5)
        else:
            return _widened(problem, proposal, nodes, found, size)


def _widened(
    problem: ScaleProblem, proposal: Proposal, nodes: Nodes, found: Evaluated, size: int
) -> tuple[Proposal, Nodes, Evaluated]:
    """A path can pass for noise, which gives the posterior two arms. The mode may see one."""
    for _ in range(3 if size == _SURVEY and problem.layout.paths else 0):
        if nodes.effective > _FEW_EFFECTIVE * size:
            break
        wider = _stretched(proposal.adapted(nodes) or proposal, 1.3)
        points, log_volumes = wider.placed(size)
        again = problem.evaluate(points)
        if (tried := weighed(points, again.log_density + log_volumes)).effective <= nodes.effective:
            break
        proposal, nodes, found = wider, tried, again
    return proposal, nodes, found


def _stretched(proposal: Proposal, factor: float) -> Proposal:
    is_free = np.arange(len(proposal.centre)) < proposal.n_free
    return replace(proposal, axes=proposal.axes * np.where(is_free, factor, 1.0))


def _last_size(problem: ScaleProblem, proposal: Proposal) -> int:
    """Return how many nodes to place once the proposal is adapted, if more are worth having."""
    if _surveys(problem, proposal):
        return _SURVEY
    has_bent_tail = bool(problem.layout.paths) and proposal.n_free == 2
    return _ALONG_PATH if has_bent_tail and problem.most_nodes >= _ALONG_PATH else 0


def _surveys(problem: ScaleProblem, proposal: Proposal) -> bool:
    return problem.most_nodes > _SURVEY and proposal.n_free > 1 and bool(problem.layout.groups)


def sampled_scales(problem: ScaleProblem, proposal: Proposal) -> Nodes:
    size = _SURVEY if _surveys(problem, proposal) else proposal.size(problem.most_nodes)
    return weigh(problem.log_density, proposal, size)


def integrate_scales(problem: ScaleProblem, mode: Mode) -> Integrated:
    modes = [mode, *modes_with_walks(problem, mode)]
    samples = [_Sample(problem, each, *_adapted(problem, each)) for each in modes]
    masses = np.array([sample.nodes.log_integral for sample in samples])
    log_evidence = float(log_sum_exp(masses))
    samples = list(compress(samples, ~(masses < log_evidence + math.log(_LEAST_SHARE))))
    shares = np.exp(log_softmax(np.array([sample.nodes.log_integral for sample in samples])))

    def mixed(each: Sequence[Nodes]) -> Nodes:
        weights = [share * own.weights for share, own in zip(shares, each, strict=True)]
        return Nodes(np.vstack([own.points for own in each]), np.hstack(weights), log_evidence)

    kept, laws = zip(*map(_Sample.thinned, samples, shares), strict=True)
    few, fine = mixed(kept), mixed([sample.proposal.filled_in(sample.nodes) for sample in samples])
    conditionals = _joined(laws).pooled(few.weights, pools_of(problem, few.points))
    dispersions = problem.dispersions(few.points)
    posterior = Factored(problem.structure, few.weights, dispersions, conditionals)
    values, of_variance = reported_scales(problem, fine)
    edf = _edf(problem, conditionals, few.weights)
    scales = Scales.of_sample(values, fine.weights, edf, of_variance)
    converged = float(shares @ [sample.converged for sample in samples]) >= 0.99
    main = samples[shares.argmax()]
    notices = scale_notices(problem, main.mode, main.nodes, converged)
    return Integrated(posterior, few, scales, log_evidence, notices, converged, fine)


def _joined(parts: Sequence[Conditionals]) -> Conditionals:
    first = parts[0]
    if len(parts) == 1:
        return first
    whole = Conditionals.joined(parts)
    shared = all(part.information is first.information for part in parts)
    return replace(whole, information=first.information) if shared else whole


def pools_of(problem: ScaleProblem, points: Matrix) -> Indices:
    """The rows' sites change most with the spread of the groups, so like nodes are pooled by it."""
    prior = problem.prior
    counted = prior.is_sd & prior.of_groups if prior.of_groups.any() else prior.is_sd
    key = problem.theta(points)[:, counted].sum(axis=1) if counted.any() else points.sum(axis=1)
    count = min(max(_POOLED_CELLS // problem.cells, 1), len(points))
    return np.argsort(np.argsort(key)) * count // len(points)


def reported_scales(problem: ScaleProblem, nodes: Nodes) -> tuple[Matrix, dict[str, float]]:
    """The groups' scales and the dispersion at each node; each grouping's share of variance."""
    first, dispersions = problem.prior.predictors[0], problem.dispersions(nodes.points)
    if not first.groups:
        return dispersions[None], {}
    each = map(problem.group_roots, runs(nodes.points, CELLS // len(first.dense.precision)))
    roots = list(map(np.concatenate, zip(*each, strict=True)))
    between = [group.variance(root) for group, root in zip(first.groups, roots, strict=True)]
    typical = problem.family.starting_eta(first.column_summary.moments.mean[-1:])
    total = sum(between) + problem.family.at(dispersions / problem.typical_weight).link_variance(
        typical
    )
    shares = {
        group.name: float(weighted_quantiles(own / total, nodes.weights, 0.5))
        if group.mixing is not None or not group.labels or "" in group.labels
        else math.nan
        for group, own in zip(first.layout.groups, between, strict=True)
    }
    batches = runs(nodes.points, CELLS // len(first.dense.precision)) if first.layout.paths else ()
    parts = [dynamics_of(problem.roots(batch)) for batch in batches]
    dynamics = {
        at: Dynamics.joined([own[at] for own in parts]) for at in (parts[0] if parts else ())
    }
    return np.array([*scale_values(first.layout, roots, dynamics), dispersions]), shares


def _edf(problem: ScaleProblem, nodes: Conditionals, weights: Vector) -> dict[str, float]:
    if not any(each.layout.smooths for each in problem.prior.predictors):
        return {}
    if not isinstance(nodes.information, np.ndarray):
        information = in_bases(nodes.information, problem.structure, nodes.roots)
        nodes = replace(
            nodes, information=information, roots=without_bases(problem.structure, nodes.roots)
        )

    def of_run(run: Indices) -> dict[str, float]:
        factor = nodes.take(run).factor(problem.structure)
        shares = weights[run] @ np.nan_to_num(factor.learned_shares())
        by_name = by_smooth(problem.layout, shares, weights[run].sum())
        return {name: float(value) for name, value in by_name.items()}

    each = problem.in_threads(of_run, np.arange(len(weights)))
    return {name: sum(own[name] for own in each) for name in each[0]}


def by_smooth(layout: Layout, shares: Vector, line: float = 1.0) -> dict[str, float]:
    """The sum of each smooth's shares, and `line` for each term of its straight part."""
    found: dict[str, float] = {}
    start = len(shares) - sum(smooth.root.shape[1] for smooth in layout.smooths)
    for smooth in layout.smooths:
        stop = start + smooth.root.shape[1]
        own = float(shares[start:stop].sum()) + line * len(smooth.lines)
        found[smooth.name] = found.get(smooth.name, 0.0) + own  # over the classes
        start = stop
    return found


def scale_notices(
    problem: ScaleProblem, mode: Mode, nodes: Nodes | None = None, converged: bool = True
) -> list[Notice]:
    continuous = problem.learns_dispersion and not problem.family.response.whole
    if continuous and mode.point[0] < problem.exact:
        return [FITTED_EXACTLY]
    faults = [] if mode.converged else ["the search for the scales did not converge"]
    if not converged:
        faults.append("the coefficients did not converge")
    if nodes is not None and nodes.effective < min(0.1 * len(nodes.weights), 8):
        faults.append(f"only {nodes.effective:.1f} nodes count in the integral over the scales")
    text = (
        f"Don't rely on this fit: {listing(faults)}. The rows may be too few for it. Try a "
        "simpler formula or model."
    )
    return [Notice("convergence", text)] if faults else []
