"""The posterior integrated over the hyperparameters, and what is reported of those.

Adaptive importance sampling on a lattice finds their posterior with many nodes. A few of the nodes,
reweighted, are then kept to answer with.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from linbayes.common.arrays import (
    Array,
    Indices,
    Matrix,
    Vector,
    dense,
    log_softmax,
    log_sum_exp,
    runs,
)
from linbayes.common.notices import Notice
from linbayes.core.integration.copula_proposal import CopulaProposal
from linbayes.core.integration.lattice import (
    KNOWN,
    Nodes,
    Proposal,
    weigh,
    weighed,
    weighted_quantiles,
)
from linbayes.core.integration.mode import Mode
from linbayes.core.integration.ridge import RidgeProposal
from linbayes.core.integration.row_rules import FEW_COMPONENTS
from linbayes.core.integration.thinning import thinned
from linbayes.core.latent.drafts import current_drafts, is_draft
from linbayes.core.latent.problem import CELLS, Evaluated, HyperparameterDensity, mimics_noise
from linbayes.core.latent.ridges import along_any_ridge
from linbayes.core.latent.sites import in_bases, without_bases
from linbayes.core.latent.walks import other_modes
from linbayes.core.posterior.conditionals import Conditionals
from linbayes.core.posterior.gaussian_mixture import GaussianMixture
from linbayes.core.posterior.hyperparameters import Hyperparameters, scale_values
from linbayes.core.priors.series import series_in
from linbayes.core.summaries.layout import Layout
from linbayes.errors import listing

# These two numbers of nodes are primes, as a lattice rule needs.
_SURVEY = 1021  # where nodes are cheap and the groups' hyperparameters want intervals of their own
_ALONG_SERIES = 251  # where they are not, but a series has the only two that are in doubt
_FEWEST_TO_STRETCH = 8  # nodes within the budget, with which a trend's may go past it to that many
_DRAFT_NODES = 21  # for each free axis, at most
_FEW_EFFECTIVE = 0.1  # a share of the nodes, below which their effective number is too small
_ALWAYS_FREE = 1e-5  # a standard error below which not even the dispersion gets nodes
_CLEARLY_HIGHER = 5.0  # in log density
_LEAST_SHARE = 1e-3  # of the posterior, for a part of it to be kept

FITTED_EXACTLY = Notice(
    "data",
    "The response is fitted exactly, so its noise can't be estimated. The intervals mean nothing.",
)


@dataclass(frozen=True)
class Integrated:
    """The result of integrating over the hyperparameters."""

    posterior: GaussianMixture
    nodes: Nodes  # those that the posterior keeps
    scales: Hyperparameters
    log_evidence: float
    notices: list[Notice]
    converged: bool  # whether the coefficients did
    sample: Nodes  # many more nodes, for the hyperparameters' own distribution
    higher: Vector | None = None  # a node on a peak that the search missed, too narrow for the rest


@dataclass(frozen=True)
class _Sample:
    """The weighted nodes around one mode of the posterior."""

    problem: HyperparameterDensity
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
        most = min(wanted, max(self.problem.strategy.most_kept_nodes, n_free + 2))
        coordinates = _in_own_units(self.problem, nodes.points)
        theta = self.problem.theta(coordinates)  # a view
        theta[:] = self.problem.prior.for_thinning(theta)
        kept, weights = thinned(coordinates, nodes.weights, self.problem.is_sd, most)
        few = Nodes(nodes.points[kept], weights, nodes.log_integral)
        return few, self.evaluated.conditionals(kept)


def _sampled(problem: HyperparameterDensity, mode: Mode, proposal: Proposal, size: int) -> _Sample:
    """Place so many nodes by a proposal, and weigh them by the posterior's density."""
    points, log_volumes = proposal.placed(size)
    evaluated = problem.evaluate(points)
    nodes = weighed(points, evaluated.log_density + log_volumes)
    return _Sample(problem, mode, proposal, nodes, evaluated)


def _first_proposal(problem: HyperparameterDensity, mode: Mode) -> Proposal:
    """Return the proposal that the curvature at the mode suggests, or the profiles around it."""
    if problem.strategy.takes_mode:
        return Proposal.around(mode, problem.is_sd, math.inf)
    # An sd that is known this well widens no interval by more than 0.4%.
    known = KNOWN if problem.most_nodes >= 3 else 2 * KNOWN
    # With a formula for the noise, σ is its intercept, which needs an interval of its own.
    if problem.moves_coefficients or (problem.layout.noise and problem.learns_dispersion):
        known = _ALWAYS_FREE
    if (ridge := along_any_ridge(problem, mode, known)) is not None:
        return ridge
    proposal = Proposal.around(mode, problem.is_sd, known)
    if proposal.n_free >= problem.strategy.copula_from:
        basis = dense(np.linalg.inv(_in_own_units(problem, np.eye(len(mode.point))).T))
        return CopulaProposal.of(problem.log_density_about_first, mode, problem.is_sd, basis)
    return proposal


def _in_own_units(problem: HyperparameterDensity, points: Matrix) -> Matrix:
    """Return a copy of some points in which, if there is a series, no sd is a ratio to σ.

    A series can take the noise's place. Then σ has a long tail towards 0, along which all those
    ratios grow and the forecasts hardly change.
    """
    coordinates = points.copy()
    if problem.layout.paths:
        problem.theta(coordinates)[:] = problem.log_scales(points)
    return coordinates


def _around(problem: HyperparameterDensity, mode: Mode, part: int) -> _Sample:
    """Sample around the mode of one part. A draft takes up the last one's adapted proposal."""
    proposal, drafts = _first_proposal(problem, mode), current_drafts()
    if drafts is None or isinstance(proposal, CopulaProposal | RidgeProposal):
        return _adapted(problem, mode, proposal)
    key = type(problem.criterion), part, len(mode.point), proposal.n_free
    if (last := drafts.proposals.get(key)) is not None:
        proposal = replace(last, centre=mode.point + last.centre)
    sample = _adapted(problem, mode, proposal)
    if sample.proposal is not proposal:
        drafts.proposals[key] = replace(sample.proposal, centre=sample.proposal.centre - mode.point)
    return sample


def _adapted(problem: HyperparameterDensity, mode: Mode, proposal: Proposal) -> _Sample:
    """Sample around a mode, refitting the proposal to the weighted nodes up to three times."""
    size = _first_size(problem, proposal)
    if isinstance(proposal, CopulaProposal):  # which is never adapted
        size = max(size, _last_size(problem, proposal))
    rounds_left = 3 if proposal.n_free else 0
    while True:
        sample = _sampled(problem, mode, proposal, size)
        if rounds_left and (better := proposal.adapted(sample.nodes)):
            proposal = better
            rounds_left -= 1
        elif size < (last_size := _last_size(problem, proposal)):
            size = last_size
            rounds_left = 0
            # Towards a long memory, a series' posterior has a long, curved tail, which sets the
            # intercept's.
            if problem.layout.paths and proposal.n_free < 4:
                proposal = _stretched(proposal, 1.5)
        elif size == _SURVEY and mimics_noise(problem.layout):
            return _widened(sample, size)
        else:
            return sample


def _widened(sample: _Sample, size: int) -> _Sample:
    """Try up to three wider proposals, while few nodes count and each does better than the last.

    A term that can pass for noise gives the posterior two arms, of which the mode may see only one.
    """
    for _ in range(3):
        if sample.nodes.effective > _FEW_EFFECTIVE * size:
            break
        proposal = _stretched(sample.proposal.adapted(sample.nodes) or sample.proposal, 1.3)
        wider = _sampled(sample.problem, sample.mode, proposal, size)
        if wider.nodes.effective <= sample.nodes.effective:
            break
        sample = wider
    return sample


def _stretched(proposal: Proposal, factor: float) -> Proposal:
    is_free = np.arange(len(proposal.centre)) < proposal.n_free
    return replace(proposal, axes=proposal.axes * np.where(is_free, factor, 1.0))


def _first_size(problem: HyperparameterDensity, proposal: Proposal) -> int:
    most = _DRAFT_NODES * proposal.n_free if is_draft() else math.inf
    return proposal.size(min(problem.most_nodes, most))


def _last_size(problem: HyperparameterDensity, proposal: Proposal) -> int:
    """Return how many nodes to place once the proposal is adapted, if more are worth having."""
    if is_draft():
        return 0
    if _surveys(problem, proposal):
        return _SURVEY
    if problem.layout.paths and isinstance(proposal, CopulaProposal):
        # The width of a far forecast comes from the tails of several sds, so it needs many nodes.
        if problem.most_nodes > _ALONG_SERIES:
            return _SURVEY
        return _ALONG_SERIES if problem.most_nodes >= _FEWEST_TO_STRETCH else 0
    has_curved_tail = bool(problem.layout.paths) and proposal.n_free == 2
    return _ALONG_SERIES if has_curved_tail and problem.most_nodes >= _ALONG_SERIES else 0


def _surveys(problem: HyperparameterDensity, proposal: Proposal) -> bool:
    """Say whether the groupings' hyperparameters need, and can afford, the largest lattice."""
    return problem.most_nodes > _SURVEY and proposal.n_free > 1 and bool(problem.layout.groups)


def sampled_scales(problem: HyperparameterDensity, proposal: Proposal) -> Nodes:
    """Return weighted nodes from one proposal, without adapting it."""
    surveys = _surveys(problem, proposal) and not is_draft()
    size = _SURVEY if surveys else _first_size(problem, proposal)
    return weigh(problem.log_density, proposal, size)


def integrate_scales(problem: HyperparameterDensity, mode: Mode) -> Integrated:
    """Integrate around this mode, and around any others that the terms' priors call for."""
    peaks = mode, *other_modes(problem, mode)
    samples = [_around(problem, peak, part) for part, peak in enumerate(peaks)]
    masses = np.array([sample.nodes.log_integral for sample in samples])
    log_evidence = float(log_sum_exp(masses))
    samples = list(compress(samples, ~(masses < log_evidence + math.log(_LEAST_SHARE))))
    shares = np.exp(log_softmax(np.array([sample.nodes.log_integral for sample in samples])))

    def mixed(by_mode: Sequence[Nodes]) -> Nodes:
        weights = [share * nodes.weights for share, nodes in zip(shares, by_mode, strict=True)]
        points = np.vstack([nodes.points for nodes in by_mode])
        return Nodes(points, np.hstack(weights), log_evidence)

    kept, by_mode = zip(*map(_Sample.thinned, samples, shares), strict=True)
    few = mixed(kept)
    fine = mixed([sample.proposal.filled_in(sample.nodes) for sample in samples])
    conditionals = _joined(by_mode).pooled(few.weights, pools_of(problem, few.points))
    dispersions = problem.dispersions(few.points)
    posterior = GaussianMixture(problem.structure, few.weights, dispersions, conditionals)
    values, of_variance = reported_scales(problem, fine)
    edf = mean_edf(problem, conditionals, few.weights)
    scales = Hyperparameters.of_sample(values, fine.weights, edf, of_variance)
    converged = float(shares @ [sample.converged for sample in samples]) >= 0.99
    main = samples[shares.argmax()]
    notices = scale_notices(problem, main.mode, main.nodes, converged)
    higher = None
    if _too_few_count(main.nodes):
        best = int(main.nodes.weights.argmax())
        (height,) = problem.log_density(main.mode.point[None])
        if main.evaluated.log_density[best] > height + _CLEARLY_HIGHER:
            higher = main.nodes.points[best]
    return Integrated(posterior, few, scales, log_evidence, notices, converged, fine, higher)


def _too_few_count(nodes: Nodes) -> bool:
    return nodes.effective < min(_FEW_EFFECTIVE * len(nodes.weights), 8) and not is_draft()


def _joined(parts: Sequence[Conditionals]) -> Conditionals:
    """Join the modes' nodes, and keep their information once if they all share it."""
    first = parts[0]
    if len(parts) == 1:
        return first
    whole = Conditionals.joined(parts)
    shared = all(part.information is first.information for part in parts)
    return replace(whole, information=first.information) if shared else whole


def pools_of(problem: HyperparameterDensity, points: Matrix) -> Indices:
    """Return the pool of each node, for nodes in one pool to share their information.

    The rows' sites change most with the groupings' sds, so the nodes are sorted by those.
    """
    prior = problem.prior
    counted = prior.is_sd & prior.of_groups if prior.of_groups.any() else prior.is_sd
    key = problem.theta(points)[:, counted].sum(axis=1) if counted.any() else points.sum(axis=1)
    count = min(problem.strategy.most_informations, len(points))
    return np.argsort(np.argsort(key)) * count // len(points)


def reported_scales(
    problem: HyperparameterDensity, nodes: Nodes
) -> tuple[Matrix, dict[str, float]]:
    """Return the reported hyperparameters, and each grouping's share of the variance.

    The first has a row for each hyperparameter and then the dispersion, and a column for each node.
    """
    first, dispersions = problem.prior.predictors[0], problem.dispersions(nodes.points)
    if not first.groups:
        return dispersions[None], {}
    roots_by_batch, values = [], []
    for batch in runs(nodes.points, CELLS // max(len(first.dense.precision), 1)):
        roots_by_batch.append(problem.group_roots(batch))
        series = series_in(problem.roots(batch)) if first.layout.paths else {}
        values.append(scale_values(first.layout, roots_by_batch[-1], series))
    roots = list(map(np.concatenate, zip(*roots_by_batch, strict=True)))
    return np.vstack([np.hstack(values), dispersions]), _variance_shares(problem, nodes, roots)


def _variance_shares(
    problem: HyperparameterDensity, nodes: Nodes, roots: list[Array]
) -> dict[str, float]:
    """Return each grouping's median share of the variance that the groupings and the noise give η.

    That is NaN for a grouping that only a further formula has.
    """
    first = problem.prior.predictors[0]
    variances = [group.variance(root) for group, root in zip(first.groups, roots, strict=True)]
    typical_eta = problem.family.starting_eta(first.column_summary.moments.mean[-1:])
    family = problem.family.at(problem.dispersions(nodes.points) / problem.typical_weight)
    total = sum(variances) + family.link_variance(typical_eta)
    shares = {}
    for group, variance in zip(first.layout.groups, variances, strict=True):
        if group.mixing is not None or "" in group.term_labels:
            shares[group.name] = float(weighted_quantiles(variance / total, nodes.weights, 0.5))
        else:
            shares[group.name] = math.nan
    return shares


def mean_edf(
    problem: HyperparameterDensity, nodes: Conditionals, weights: Vector
) -> dict[str, float]:
    """Return the posterior mean of each smooth's effective degrees of freedom."""
    if not any(predictor.layout.smooths for predictor in problem.prior.predictors):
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

    by_run = problem.in_threads(of_run, np.arange(len(weights)))
    return {name: sum(edf[name] for edf in by_run) for name in by_run[0]}


def by_smooth(layout: Layout, shares: Vector, line: float = 1.0) -> dict[str, float]:
    """Sum each smooth's shares, and add `line` for each term of its straight part."""
    totals: dict[str, float] = {}
    start = len(shares) - sum(smooth.root.shape[1] for smooth in layout.smooths)
    for smooth in layout.smooths:
        stop = start + smooth.root.shape[1]
        total = float(shares[start:stop].sum()) + line * len(smooth.lines)
        totals[smooth.name] = totals.get(smooth.name, 0.0) + total  # over the classes
        start = stop
    return totals


def scale_notices(
    problem: HyperparameterDensity, mode: Mode, nodes: Nodes | None = None, converged: bool = True
) -> list[Notice]:
    """Warn of an exact fit, or of a search or an integral that can't be trusted."""
    continuous = problem.learns_dispersion and not problem.family.response.whole
    if continuous and mode.point[0] < problem.exact:
        return [FITTED_EXACTLY]
    faults = [] if mode.converged else ["the search for the scales did not converge"]
    if not converged:
        faults.append("the coefficients did not converge")
    if nodes is not None and _too_few_count(nodes):
        faults.append(f"only {nodes.effective:.1f} nodes count in the integral over the scales")
    text = (
        f"Don't rely on this fit: {listing(faults)}. The rows may be too few for it. Try a "
        "simpler formula or model."
    )
    return [Notice("convergence", text)] if faults else []
