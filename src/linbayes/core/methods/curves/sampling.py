"""The posterior of a small curve, by adaptive importance sampling at fixed points.

Each round draws the outer coordinates of `CurveDensity` from a mixture of t distributions, and
fits the next round's mixture to the weighted points. The points are quasi-random, so one table
always gives one posterior.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple, cast

import numpy as np
from scipy.special import gammainccinv, ndtr

from linbayes.common.arrays import (
    Array,
    Matrix,
    Vector,
    log_softmax,
    log_sum_exp,
    row_squares,
    runs,
)
from linbayes.core.families.curves.named import NamedCurve
from linbayes.core.families.curves.tangent import CurveBlock, CurvePoint
from linbayes.core.fits.curves import CurveFit
from linbayes.core.integration.mixture import t_log_density
from linbayes.core.integration.mode import FromValues, maximise
from linbayes.core.integration.points import golden_points, normal_points
from linbayes.core.latent.sampled import skewed_mixture
from linbayes.core.methods.curves.density import CurveDensity, Points
from linbayes.core.methods.curves.priors import CurvePrior
from linbayes.core.methods.curves.rows import CurveRows, Working
from linbayes.core.posterior.components import VarianceComponents
from linbayes.core.posterior.curves import CurvePredictor, CurveSample
from linbayes.core.posterior.hyperparameters import Hyperparameters, scale_values
from linbayes.core.summaries.blocks import Block
from linbayes.errors import InputError

_N_DRAWS = 4096  # that a fit keeps
# With groups the points are spread over many more dimensions, and so less evenly.
_MORE_WITH_GROUPS = 2  # the factor on those draws, and on the effective points
_FEW_POINTS, _MANY_POINTS = 1024, 4096  # of a round that only adapts, and of one that counts
_MOST_ADAPTING, _MOST_COUNTING = 5, 8  # rounds
_GOOD_SHARE = 0.3  # of a round's points that are effective, at which adapting is over
_AMPLE, _ENOUGH = 3000, 200  # effective points
_DOF = 6.0  # of each component of the proposal
_WIDE_SHARE, _WIDE = 0.08, 2.0  # of a further component, and its width over that of them all
# The mean squared gap between the curve and its tangent over the posterior, in units of the noise.
# Below this, no estimate or end of an interval is off by over a twentieth of its sd.
_NEARLY_STRAIGHT = 1e-3
_MOST_COEFFICIENTS, _MOST_OUTER = 100, 30
_MOST_WORK = 2e5  # rows × (coefficients + 8)
_FEW_UNKNOWNS = 8  # so few that a failure shows a posterior which the tangent can't stand for
_CELLS_AT_ONCE = 2**15  # points × rows, which then stay in the cache


def _bend(
    working: Working, predictor: CurvePredictor, point: CurvePoint, offsets: Matrix, block: Block
) -> tuple[float, float]:
    """Sum the squared gaps between the curve and its tangent at some draws, and the residuals'."""
    gaps = squares = 0.0
    for piece in block.pieces(width=offsets.shape[1]):
        rows = cast(CurveBlock, piece)
        eta = predictor.eta(rows)[0]
        exact = rows.curve.function.eta(
            predictor.theta_at(rows, offsets), list(rows.inputs.T[..., None])
        )
        _, score, information = working.terms(rows, eta)
        with np.errstate(all="ignore"):
            misses = exact - eta[:, None] - predictor.times(rows, offsets)[0]
            gaps += float(information @ (misses**2).mean(axis=1))
            squares += float(score @ (score / np.maximum(information, 1e-300)))
    return gaps, squares


def _is_wanted(rows: CurveRows, fit: CurveFit, point: CurvePoint) -> bool:
    """Say whether a sample can be afforded, and would differ from the tangent's posterior."""
    layout, method = rows.layout, rows.method
    size = len(point.coefficients) + sum(effects.size for effects in point.effects)
    has_own_errors = method.sandwiched or fit.is_widened or fit.no_intervals
    has_rough_noise = layout.noise is not None and (
        layout.noise.has_scales or any((owners < 0).any() for owners in rows.curve.term_owners)
    )
    is_large = size > _MOST_COEFFICIENTS or rows.ranges.n_rows * (size + 8) > _MOST_WORK
    if has_own_errors or has_rough_noise or is_large:
        return False
    (predictor,) = fit.predictors()
    offsets = predictor.draws(32, np.random.default_rng(0))[0]
    gaps, squares = rows.tangent(point).total(
        partial(_bend, rows.working, predictor, point, offsets)
    )
    if rows.known_dispersion is None and squares < 1e-20 * rows.ranges.squares[0]:
        return False  # the fit is exact
    return not gaps < _NEARLY_STRAIGHT * (rows.known_dispersion or squares / rows.n)


@cache
def _standard_points(n: int, n_outer: int, n_inner: int, inner_dof: float) -> tuple[Matrix, Matrix]:
    """Return fixed points of two independent standard multivariate t distributions."""
    normals = normal_points(n, n_outer + n_inner + 2)
    # Each half of the points mirrors the other, and keeps doing so under the same scale.
    uniform = np.tile(ndtr(normals[: len(normals) // 2, [0, -1]]), (2, 1))
    outer = normals[:, 1 : 1 + n_outer] / np.sqrt(gammainccinv(_DOF / 2, uniform[:, :1]) * 2 / _DOF)
    inner = normals[:, 1 + n_outer : -1]
    if math.isfinite(inner_dof):
        inner = inner / np.sqrt(gammainccinv(inner_dof / 2, uniform[:, 1:]) * 2 / inner_dof)
    return outer, inner


@dataclass(frozen=True)
class _Proposal:
    """A mixture of multivariate t distributions over the outer coordinates."""

    shares: Vector
    means: Matrix
    roots: Array

    def placed(self, standard: Matrix) -> tuple[Matrix, Vector]:
        """Return where some standard points go, and the log of the mixture's density there."""
        half = len(standard) // 2
        of_point = np.tile(
            self.shares.cumsum()[:-1].searchsorted((np.arange(half) + 0.5) / half), 2
        )
        points = self.means[of_point] + np.einsum("nij,nj->ni", self.roots[of_point], standard)
        whitened = (points - self.means[:, None]) @ np.linalg.inv(self.roots).swapaxes(1, 2)
        logs = t_log_density(row_squares(whitened), _DOF, points.shape[1])
        logs += (np.log(self.shares) - np.linalg.slogdet(self.roots)[1])[:, None]
        top = logs.max(axis=0)
        return points, top + np.log(np.exp(logs - top).sum(axis=0))

    @staticmethod
    def fitted(points: Matrix, logs: Vector) -> _Proposal:
        """Fit a mixture to weighted points. Their weights are flattened while too few count."""
        size = points.shape[1]
        while _effective(weights := np.exp(log_softmax(logs))) < min(10 * size + 20, len(logs) / 8):
            logs = 0.7 * logs
            if np.ptp(logs[np.isfinite(logs)]) < 1e-3:
                break
        n_effective = _effective(weights)
        points, weights = points[weights > 1e-9], weights[weights > 1e-9]
        mean = weights @ points
        root = np.linalg.cholesky((points - mean).T * weights @ (points - mean))
        shares, steps, roots = np.ones(1), np.zeros((1, size)), np.eye(size)[None]
        if n_effective > 2 * size**2:
            shares, steps, roots = skewed_mixture(
                np.linalg.solve(root, (points - mean).T).T, weights
            )
        # A component that rests on few points leans on the covariance of them all.
        lean = (size / (size + n_effective * shares))[:, None, None]
        roots = np.linalg.cholesky((1 - lean) * roots @ roots.swapaxes(1, 2) + lean * np.eye(size))
        return _Proposal(
            np.append((1 - _WIDE_SHARE) * shares, _WIDE_SHARE),
            np.vstack([mean + steps @ root.T, mean]),
            np.concatenate([root @ roots, _WIDE * root[None]]),
        )


def _effective(weights: Vector) -> float:
    return float(1 / (weights @ weights))


class _Round(NamedTuple):
    """Points from one proposal, with the logs of their importance weights."""

    outer: Matrix
    coefficients: Matrix
    logs: Vector

    @property
    def n_effective(self) -> float:
        return _effective(np.exp(log_softmax(self.logs))) if np.isfinite(self.logs).any() else 0.0


def _evaluated(density: CurveDensity, outer: Matrix, inner: Matrix) -> Points:
    """Evaluate the density at runs of points that are short enough to stay in the cache."""
    cells = density.rows.ranges.n_rows + density.n_normals**2 // 8
    places = runs(np.arange(len(outer)), max(_CELLS_AT_ONCE // cells, 16))
    by_run = [density.at(outer[run], inner[run]) for run in places]
    return Points(*map(np.concatenate, zip(*by_run, strict=True)))


def _round(density: CurveDensity, proposal: _Proposal, n: int, number: int = 0) -> _Round:
    size = density.n_normals
    dof = math.inf if density.is_exact or not size else 8.0 + 2 * size
    # Rounds that shared their points would share their errors, so each turns the axes by one.
    fixed = _standard_points(n, proposal.means.shape[1], size, dof)
    standard, inner = (np.roll(points, number, axis=1) for points in fixed)
    outer, logs = proposal.placed(standard)
    points = _evaluated(density, outer, inner)
    logs += t_log_density(row_squares(inner), dof, size) if size else 0.0
    return _Round(outer, points.coefficients, points.log_density - logs)


def _first_proposal(density: CurveDensity) -> _Proposal:
    """Return the tangent's own posterior, with the hyperparameters about their mode.

    A named curve's prior has a share too. Rows that show no change fit many shapes alike, and most
    of those may lie far from the mode, with nothing in between.
    """
    fit, (of_noise, of_sigma, of_scales) = density.fit, density.places
    (predictor,) = fit.predictors()
    places = 1 + density.bent
    posterior = predictor.require_posterior()
    log_sigma = float(posterior.weights @ np.log(posterior.dispersions)) / 2
    if density.rows.layout.noise is not None:
        noise = fit.stacking.places[1]
        places, log_sigma = (
            np.append(places, np.arange(noise.start + 1, noise.stop)),
            predictor.mean[noise.start],
        )
    mean, covariance = np.zeros(of_scales.stop), np.eye(of_scales.stop)
    plain, hyper = slice(of_noise.stop), slice(of_sigma.start, None)
    root = posterior.root(classical=True)[places]
    mean[plain], covariance[plain, plain] = predictor.mean[places], root @ root.T
    mean[of_sigma] = log_sigma
    covariance[of_sigma, of_sigma] = 1 / (2 * max(density.rows.n - density.rows.curve.n_plain, 1.0))
    if density.learned is not None or density.rows.link != "identity":
        if density.learned is not None:
            mean[of_scales] = np.where(density.learned.is_sd, -1.0, 0.0)

        def laplace(points: Matrix) -> Vector:
            outer = np.hstack([np.tile(mean[plain], (len(points), 1)), points])
            return _evaluated(
                density, outer, np.zeros((len(points), density.n_normals))
            ).log_density

        mode = maximise(FromValues(laplace, 0.05), mean[hyper], 0.02, 0.02)
        values, axes = np.linalg.eigh(mode.curvature)
        mean[hyper], covariance[hyper, hyper] = mode.point, axes / np.maximum(values, 0.5) @ axes.T
    lower = np.linalg.cholesky(covariance)
    means, roots = np.array([mean, mean, mean]), np.array([lower, _WIDE * lower, _WIDE * lower])
    if isinstance(density.rows.curve.function, NamedCurve):
        (centre, root), bent = density.prior.moments(), slice(len(density.bent))
        means[2, bent], roots[2, :, bent] = centre[density.bent], 0.0
        roots[2, bent, bent] = np.linalg.cholesky(root[density.bent] @ root[density.bent].T)
    return _Proposal(np.array([0.6, 0.2, 0.2]), means, roots)


def _counting_rounds(density: CurveDensity, ample: int) -> list[_Round]:
    """Adapt a proposal, and then draw from it, still adapting, until enough points count."""
    proposal = _first_proposal(density)
    for _ in range(_MOST_ADAPTING):
        last = _round(density, proposal, _FEW_POINTS)
        if not last.n_effective:
            return []
        proposal = _Proposal.fitted(last.outer, last.logs)
        if last.n_effective > _GOOD_SHARE * _FEW_POINTS:
            break
    rounds = [_round(density, proposal, _MANY_POINTS)]
    while len(rounds) < _MOST_COUNTING and 0 < sum(r.n_effective for r in rounds) < ample:
        proposal = _Proposal.fitted(rounds[-1].outer, rounds[-1].logs)
        rounds.append(_round(density, proposal, _MANY_POINTS, len(rounds)))
    return rounds


def with_sample(
    rows: CurveRows, fit: CurveFit, point: CurvePoint, prior: CurvePrior
) -> CurveFit | None:
    """Return the fit with a sample of its exact posterior, or None if the tangent's is to serve.

    `point` is that of the fit's own estimates.
    """
    if not _is_wanted(rows, fit, point):
        return None
    density = CurveDensity(rows, fit, point, prior)
    if not 0 < density.places[2].stop <= _MOST_OUTER:
        return None
    effort = _MORE_WITH_GROUPS if rows.layout.groups else 1
    try:
        rounds = _counting_rounds(density, effort * _AMPLE)
    except np.linalg.LinAlgError:  # the points that count lie in too few dimensions
        rounds = []
    sizes = np.array([of_round.n_effective for of_round in rounds])
    if sizes.sum() < _ENOUGH:
        if density.places[2].stop + density.n_normals > _FEW_UNKNOWNS:
            return None
        raise InputError(
            "The rows leave this curve's posterior too irregular to compute. Fix a parameter that "
            "they don't show, or state a prior for it."
        )
    shares = sizes / sizes.sum()
    weights = np.concatenate(
        [s * np.exp(log_softmax(r.logs)) for s, r in zip(shares, rounds, strict=True)]
    )
    evidences = np.array([log_sum_exp(r.logs) - math.log(len(r.logs)) for r in rounds])
    outer, coefficients, _ = map(np.concatenate, zip(*rounds, strict=True))
    # Points are drawn in the order of the first coordinate, which then has no sampling error, and
    # are kept in an order in which any first few are spread evenly.
    order = np.argsort(outer[:, 0], kind="stable")
    n_draws = effort * _N_DRAWS
    ranks = (np.argsort(np.argsort(golden_points(n_draws, 0.5))) + 0.5) / n_draws
    chosen = order[weights[order].cumsum()[:-1].searchsorted(ranks)]
    return _with_draws(
        density, outer[chosen], coefficients[chosen], float(log_sum_exp(evidences + np.log(shares)))
    )


def _with_draws(
    density: CurveDensity, outer: Matrix, coefficients: Matrix, log_evidence: float
) -> CurveFit:
    """Return the fit with these draws of equal weight, and with the statistics that they give."""
    fit, layout, size = density.fit, density.rows.layout, len(density.point.coefficients)
    of_noise, of_sigma, of_scales = density.places
    dispersions, stats = density.dispersions(outer), {"log_evidence": log_evidence}
    parts = [coefficients[:, :size] @ fit.centre[:size, None], coefficients[:, :size]]
    if layout.noise is not None:  # whose intercept is log σ
        parts += [outer[:, of_sigma], outer[:, of_noise]]
        dispersions = np.ones(len(outer))
    elif (parameter := fit.family.dispersion_parameter) and parameter.name in fit.responses[
        0
    ].stats:
        stats[parameter.name] = float(parameter.value(np.median(dispersions) * fit.weight_unit))
    roots: list[Array] = []
    if density.learned is not None:
        prior = density.learned.roots(outer[:, of_scales], 1.0, np.ones(len(outer)))
        roots = [root.values for root in prior.groups]
    scales = fit.scales
    if scales is not None:
        values = np.array([*scale_values(layout, roots, {}), dispersions])
        scales = Hyperparameters.of_sample(
            values, np.full(len(outer), 1 / len(outer)), scales.edf, scales.shares
        )
    components = VarianceComponents(
        dispersions, tuple(root @ root.swapaxes(1, 2) for root in roots)
    )
    sample = CurveSample(np.hstack([*parts, coefficients[:, size:]]), components)
    notices = tuple(notice for notice in fit.notices if notice.kind != "convergence")
    return replace(fit, drawn=sample, scales=scales, notices=notices).with_statistics([stats])
