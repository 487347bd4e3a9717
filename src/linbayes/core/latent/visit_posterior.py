"""The posterior of a model of repeated visits, integrated over their covariance.

That has up to 78 entries, too many for a few nodes to stand for. So importance sampling weighs a
few thousand, in coordinates in which the proposal is all but exact under dropout. The coefficients
are Gaussian at each, and are summarised by a small mixture with the same mean and covariance.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln, multigammaln, ndtr, stdtrit

from linbayes.common.arrays import Array, Indices, Matrix, Vector, or_one, row_squares, runs
from linbayes.common.notices import Notice
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.dense import plain_gaussians
from linbayes.core.factors.protocol import Factor
from linbayes.core.integration.lattice import Nodes, weighed
from linbayes.core.integration.mixture import t_log_density
from linbayes.core.integration.mode import FromGradients, Mode, maximise
from linbayes.core.integration.points import normal_points
from linbayes.core.integration.rules import hermite
from linbayes.core.latent.drafts import is_draft
from linbayes.core.latent.few_subjects import WishartMixture
from linbayes.core.latent.gaussian_evidence import GaussianEvidence
from linbayes.core.latent.integral import Integrated, by_smooth, reported_scales, scale_notices
from linbayes.core.latent.problem import CELLS, chained, differenced
from linbayes.core.latent.rough_modes import rougher_by
from linbayes.core.latent.unstructured import Bartlett, VisitModel
from linbayes.core.posterior.conditionals import StoredFactors
from linbayes.core.posterior.gaussian_mixture import GaussianMixture
from linbayes.core.posterior.hyperparameters import Hyperparameters
from linbayes.core.priors.roots import Roots

LOG_SD_SPREAD = 2.0  # the prior sd of the log of a visit's sd, about the mean of those logs
_FEWEST_NODES, _MOST_NODES = 256, 2048
_WORK = 4e9  # multiplications that one round of nodes may take
_TAILS = 4.0  # the proposal's degrees of freedom, along the scales of groups and smooths
_ROUNDS, _ENOUGH = 3, 0.5  # the most proposals, and the effective share that ends them
_WANTED = 0.25  # the effective share below which the proposal for few subjects is tried
_MORE, _WIDER = 4, 0.85  # its last try has so many times the nodes, as if of so many subjects
_SHORTFALL = 0.3  # in a log integral, which is more than its sampling error
_FEWEST_EFFECTIVE = 100  # below which the end of an sd's interval may be off by over a tenth of it
_WIDEST_SD = 2.5  # of a proposal's axis, however flat the posterior is at its mode
# The cumulative weights at which the nodes are cut into components, from small scales to large.
_EDGES = np.array([0.1, 0.3, 0.55, 0.75, 0.88, 0.95, 0.985])


def _log_prior(coordinates: Bartlett, points: Matrix) -> Vector:
    """Return the log prior density of some points of a covariance.

    The mean log sd is flat, as log σ is in other models. The correlations are those of an inverse
    Wishart on one more degree of freedom than there are visits, so each is uniform (Barnard,
    McCulloch and Meng, 2000). Unlike LKJ's, that prior doesn't resist their all being high.
    """
    count, roots = len(coordinates.order), coordinates.roots(points)
    log_sds = np.log(row_squares(roots)) / 2
    spread = log_sds - log_sds.mean(axis=1, keepdims=True)
    of_sds = math.log(2 / math.sqrt(count)) - row_squares(spread) / (2 * LOG_SD_SPREAD**2)
    of_sds -= (count - 1) * math.log(math.tau * LOG_SD_SPREAD**2) / 2
    # As a density of Σ⁻¹, that of the correlations has only powers of the diagonal left.
    half = (count + 1) / 2
    inverse_diagonal = (np.linalg.inv(roots) ** 2).sum(axis=1)
    of_correlations = count * gammaln(half) - multigammaln(half, count)
    of_correlations -= half * np.log(inverse_diagonal).sum(axis=1)
    jacobian = points[:, :count] @ np.arange(2, count + 2)
    jacobian += (count + 1) * np.linalg.slogdet(coordinates.origin)[1]
    return np.asarray(of_sds + of_correlations + jacobian)


class _Solved(NamedTuple):
    """The exact fit at some points, by node."""

    log_likelihood: Vector
    precisions: Array
    factor: Factor
    u: Coefficients


@dataclass(frozen=True)
class _Density:
    """The posterior density of points that hold Bartlett's coordinates, and then the prior's θ."""

    problem: GaussianEvidence
    model: VisitModel
    coordinates: Bartlett

    def covariances(self, points: Matrix) -> Array:
        return self.coordinates.covariances(points[:, : self.coordinates.size])

    def roots(self, points: Matrix) -> Roots:
        theta = points[:, self.coordinates.size :]
        return self.problem.prior.roots(theta, 1.0, np.ones(len(points)))

    def log_prior(self, points: Matrix) -> Vector:
        own, theta = np.split(points, [self.coordinates.size], axis=1)
        return _log_prior(self.coordinates, own) + self.problem.prior.log_density(theta)

    def batches(self, points: Matrix) -> list[Matrix]:
        stand_ins = self.model.sums.stand_ins
        cells = 2 * stand_ins[:, :, 0].size * sum(stand_ins.shape[1:]) + 4 * stand_ins.shape[2] ** 2
        return list(runs(points, CELLS // cells))

    def solved(self, points: Matrix) -> _Solved:
        problem = self.problem
        precisions, log_determinants = self.model.sums.precisions(self.covariances(points))
        sites = self.model.sites(precisions)
        factor = sites.cross.factor(problem.structure, self.roots(points))
        step = factor.solve(sites.natural)
        deviance = log_determinants + factor.log_determinant - step.squared_length
        deviance += (problem.n - problem.prior.n_flat) * math.log(math.tau) - 2 * sites.constant
        return _Solved(problem.log_jacobian - deviance / 2, precisions, factor, step.move)

    def log_density(self, points: Matrix) -> Vector:
        likelihoods = [self.solved(batch).log_likelihood for batch in self.batches(points)]
        return np.concatenate(likelihoods) + self.log_prior(points)

    def _tilted_prior(self, points: Matrix) -> Vector:
        """Return the log prior density of the cube roots that `_placed` takes as Gaussian."""
        return self.log_prior(points) - 2 / 3 * points[:, : len(self.coordinates.order)].sum(axis=1)

    def slopes(self, points: Matrix) -> tuple[Vector, Matrix]:
        """Return the log density under that tilted prior, and its gradient."""
        values, gradients = [], []
        for batch in self.batches(points):
            value, precisions, factor, u = self.solved(batch)
            gradient = chained(self.roots, batch, factor.evidence_gradients(u))
            in_covariance = self.model.gradients(precisions, factor.gaussians(u))
            gradient += np.einsum(
                "nkij,nij->nk", differenced(self.covariances, batch), in_covariance
            )
            values.append(value + self._tilted_prior(batch))
            gradients.append(gradient + differenced(self._tilted_prior, batch))
        return np.concatenate(values), np.vstack(gradients)

    def climbed(self, theta: Vector) -> tuple[_Density, Mode]:
        """Climb from the origin and this θ. Return the mode, and the density with that origin."""

        def slopes(points: Matrix) -> tuple[Vector, Matrix]:
            self.model.require_regular(self.covariances(points[:1])[0])
            return self.slopes(points)

        size = self.coordinates.size
        mode = maximise(FromGradients(slopes, False), np.pad(theta, (size, 0)), 1e-6, 1e-4)
        (covariance,) = self.covariances(mode.point[None])
        moved = replace(self, coordinates=Bartlett.about(covariance, self.coordinates.order))
        start = np.pad(mode.point[size:], (size, 0))
        mode = maximise(FromGradients(moved.slopes, True), start, 1e-6, 1e-4)
        self.model.require_peak(mode, size, covariance)
        return moved, mode

    def at_mode(self) -> tuple[_Density, Mode]:
        """Find the mode, or the higher of two where a smooth has a rougher one."""
        prior = self.problem.prior
        density, mode = self.climbed(np.where(prior.is_sd, math.log(0.4), 0.0))
        if not self.model.layout.smooths:
            return density, mode
        _, _, factor, u = density.solved(mode.point[None])
        if not (moves := rougher_by(prior, factor, u.flat[0], None)).any():
            return density, mode
        rough = density.climbed(mode.point[self.coordinates.size :] + moves)
        return max((density, mode), rough, key=lambda at: at[0].log_density(at[1].point[None])[0])

    def n_nodes(self) -> int:
        n_stand_ins, count, width = self.model.sums.stand_ins.shape
        work = n_stand_ins * count * width * (width + 4 * count) + width**3
        work += (
            40 * len(self.model.sums.counts) * count**3
        )  # small inverses are far from peak speed
        most = _FEWEST_NODES if is_draft() else _MOST_NODES
        return max(min(2 ** int(math.log2(_WORK / work + 1)), most), _FEWEST_NODES)

    def with_sigma(self, points: Matrix) -> Matrix:
        """Return the points of the problem with one σ, which is the root of the mean variance."""
        variances = self.model.mean_variances(self.covariances(points))
        log_sigmas = np.log(variances / self.problem.unit**2)[:, None] / 2
        theta = points[:, self.coordinates.size :]
        return np.hstack([log_sigmas, theta - log_sigmas * self.problem.prior.is_sd])


def _placed(density: _Density, centre: Vector, root: Matrix, z: Matrix, log_q: Vector) -> Nodes:
    """Weigh the points centre + root @ z, where z has the log density `log_q`.

    The squares of A's diagonal are about chi-square, so it is their cube roots that are taken to be
    Gaussian (Wilson and Hilferty).
    """
    count = len(density.coordinates.order)
    points = centre + z @ root.T
    cube_roots = 1 + 2 / 3 * points[:, :count]
    is_far = (cube_roots < 0.05).any(axis=1) | (np.abs(points - centre) > 11).any(axis=1)
    points[:, :count] = 1.5 * np.log(np.maximum(cube_roots, 0.05))
    points[is_far] = centre
    log_volumes = np.linalg.slogdet(root)[1] - log_q - math.log(len(z))
    log_volumes -= 2 / 3 * points[:, :count].sum(axis=1)
    return weighed(points, np.where(is_far, -np.inf, density.log_density(points) + log_volumes))


def _sampled(density: _Density, mode: Mode) -> Nodes:
    """Sample about the mode, and move and stretch each axis to suit the weighted nodes."""
    size = density.coordinates.size
    curvatures, axes = np.linalg.eigh(mode.curvature)
    covariance = axes / np.maximum(curvatures, _WIDEST_SD**-2) @ axes.T
    # The scales come last, and their own axes alone move them.
    root = np.linalg.cholesky(covariance[::-1, ::-1])[::-1, ::-1]
    z = normal_points(density.n_nodes(), len(root))[:, ::-1].copy()
    z[:, size:] = stdtrit(_TAILS, ndtr(z[:, size:]))
    log_q = t_log_density(z[:, :size] ** 2, math.inf).sum(axis=1)
    log_q += t_log_density(z[:, size:] ** 2, _TAILS).sum(axis=1)
    centre = mode.point
    best = _placed(density, centre, root, z, log_q)
    for _ in range(_ROUNDS - 1):
        if best.effective >= _ENOUGH * len(z):
            break
        # Few effective nodes say little of so many axes.
        trust = best.effective / (best.effective + len(root))
        mean = best.weights @ z
        variances = best.weights @ (z - mean) ** 2
        centre, root = centre + root @ (trust * mean), root * variances ** (trust / 2)
        nodes = _placed(density, centre, root, z, log_q)
        if nodes.effective <= best.effective:
            break
        best = nodes
    return best


def _of_few_subjects(density: _Density, mode: Mode, n: int, share: float) -> Nodes:
    """Sample the covariance from a mixture of Wisharts, and any scales apart from it."""
    size, count = density.coordinates.size, len(density.coordinates.order)
    z = normal_points(n, len(mode.point) + count)
    mixture = WishartMixture.of(density.coordinates, mode.curvature, 2 / 3).widened(share)
    own, log_q = mixture.drawn(z[:, : size + count])
    curvatures, axes = np.linalg.eigh(mode.curvature[size:, size:])
    sds, t = (
        np.maximum(curvatures, _WIDEST_SD**-2) ** -0.5,
        stdtrit(_TAILS, ndtr(z[:, size + count :])),
    )
    log_q += t_log_density(t**2, _TAILS).sum(axis=1) - np.log(sds).sum() + math.log(len(z))
    points = np.hstack([own, mode.point[size:] + t * sds @ axes.T])
    is_far = (np.abs(points - mode.point) > 11).any(axis=1)
    points[is_far] = mode.point
    return weighed(points, np.where(is_far, -np.inf, density.log_density(points) - log_q))


def _best_sample(density: _Density, mode: Mode) -> Nodes:
    """Sample about the mode or, if few of those nodes count, as suits few subjects."""
    near, n = _sampled(density, mode), density.n_nodes()
    if near.effective >= _WANTED * n or is_draft():
        return near
    wide = _of_few_subjects(density, mode, n, 1.0)
    if wide.effective < _WANTED * n:
        wide = _of_few_subjects(density, mode, _MORE * n, _WIDER)
    # Nodes that miss part of the posterior may weigh evenly, but their integral falls short.
    misses_part = near.log_integral < wide.log_integral - _SHORTFALL
    return wide if misses_part or wide.effective > near.effective else near


def _sampling_notices(model: VisitModel, nodes: Nodes) -> list[Notice]:
    """Warn if so few nodes count that the intervals show their sampling error."""
    if nodes.effective >= _FEWEST_EFFECTIVE or is_draft():
        return []
    text = (
        f"The intervals of the sds and correlations in {model.visits.name} are rough, as only "
        f"{nodes.effective:.0f} draws of the covariance count. The subjects are few for so many "
        "visits. Join or leave out some visits, or use reml."
    )
    return [Notice("convergence", text)]


class _Component(NamedTuple):
    """The moments of the coefficients over some weighted nodes."""

    weight: float
    mean: Vector
    root: Matrix
    group_roots: list[Matrix]
    unevenness: float  # how a visit's variance varies between the nodes, over its mean squared
    learned_shares: Vector

    @staticmethod
    def of(density: _Density, points: Matrix, weights: Vector) -> _Component:
        structure, total = density.problem.structure, float(weights.sum())
        weights = weights / total
        within, by_batch = np.zeros((structure.width, structure.width)), []
        for batch in density.batches(np.column_stack([weights, points])):
            _, _, factor, u = density.solved(batch[:, 1:])
            gaussians = factor.gaussians(u)
            roots = gaussians.plain_root(structure.width)
            weighted = np.hstack(list(roots * np.sqrt(batch[:, 0, None, None])))
            within += weighted @ weighted.T
            by_batch.append((gaussians.mean.flat, factor.learned_shares()))
        means, shares = map(np.vstack, zip(*by_batch, strict=True))
        gaps = means - weights @ means
        covariance = within + (gaps.T * weights) @ gaps
        variances = np.einsum("nii->ni", density.covariances(points))
        relative = variances / (weights @ variances) - 1
        of_groups = (root.values for root in density.roots(points).groups)
        return _Component(
            total,
            weights @ means,
            _root(covariance),
            [_root(np.einsum("n,nij,nkj->ik", weights, root, root)) for root in of_groups],
            float((weights @ relative**2).mean()),
            weights @ np.nan_to_num(shares),
        )


def _root(covariance: Matrix) -> Matrix:
    """Return a root that follows the units of a covariance, which may be singular."""
    sds = or_one(np.sqrt(covariance.diagonal()))
    values, axes = np.linalg.eigh(covariance / np.outer(sds, sds))
    return np.asarray(sds[:, None] * (axes * np.sqrt(np.maximum(values, 0.0))) @ axes.T)


def _pools(density: _Density, nodes: Nodes) -> list[Indices]:
    """Divide the nodes that count by the size of the groups' sds, or else of the smooths'."""
    prior, counted = density.problem.prior, np.flatnonzero(nodes.weights > 1e-9)
    chosen = prior.is_sd & prior.of_groups if prior.of_groups.any() else prior.is_sd
    if not chosen.any():
        return [counted]
    sizes = nodes.points[counted, density.coordinates.size :][:, chosen].sum(axis=1)
    order = counted[np.argsort(sizes)]
    pools = np.split(order, np.searchsorted(nodes.weights[order].cumsum(), _EDGES))
    return [pool for pool in pools if len(pool)]


def _mixture(density: _Density, components: list[_Component]) -> GaussianMixture:
    """Split each component into a few of different widths, which give it the tails of a t.

    The dispersions are those factors on the variance, and their mean is 1.
    """
    shares = np.array([component.weight for component in components])
    shares /= shares.sum()
    z, of_widths = hermite(5 if len(components) == 1 else 3)
    factors = np.exp(z * math.sqrt(math.log1p(shares @ [c.unevenness for c in components])))
    factors /= of_widths @ factors
    repeated = partial(np.repeat, repeats=len(z), axis=0)
    dispersions = np.tile(factors, len(components))
    roots = repeated([c.root for c in components]) * np.sqrt(dispersions)[:, None, None]
    gaussians = plain_gaussians(repeated([c.mean for c in components]), roots)
    group_roots = tuple(map(repeated, zip(*(c.group_roots for c in components), strict=True)))
    return GaussianMixture(
        density.problem.structure,
        np.outer(shares, of_widths).ravel(),
        dispersions,
        StoredFactors(gaussians, group_roots),
    )


def integrate_visits(problem: GaussianEvidence, model: VisitModel) -> tuple[Integrated, Array]:
    """Integrate over the covariance and the scales. Return a root of that at each node too.

    `problem` is the same model with independent rows, whose prior and units it takes.
    """
    density, mode = _Density(problem, model, model.coordinates()).at_mode()
    nodes = _best_sample(density, mode)
    components = [
        _Component.of(density, nodes.points[pool], nodes.weights[pool])
        for pool in _pools(density, nodes)
    ]
    sample = replace(nodes, points=density.with_sigma(nodes.points))
    values, of_variance = reported_scales(problem, sample)
    learned = sum(component.weight * component.learned_shares for component in components)
    edf = by_smooth(model.layout, np.asarray(learned))
    peak = replace(mode, point=density.with_sigma(mode.point[None])[0])
    integrated = Integrated(
        posterior=_mixture(density, components),
        nodes=sample,
        scales=Hyperparameters.of_sample(values, nodes.weights, edf, of_variance),
        log_evidence=nodes.log_integral,
        notices=scale_notices(problem, peak, nodes) or _sampling_notices(model, nodes),
        converged=True,
        sample=sample,
    )
    return integrated, density.coordinates.roots(nodes.points[:, : density.coordinates.size])
