"""The posterior of a linear regression in which one variance is integrated on a grid.

That variance is σ² under a fixed prior, and the slopes' own under the shrinking one. A `Spectrum`
diagonalises the prior and the rows together, so each value of it costs only a sum over the slopes.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import gammaln

from linbayes.common.arrays import Array, Matrix, Vector
from linbayes.core.fits.regression import ResponseFit
from linbayes.core.integration.grid import integrate
from linbayes.core.methods.ols import fit_least_squares
from linbayes.core.methods.outstanding import with_outstanding_apart
from linbayes.core.posterior.shared_basis import SharedBasis
from linbayes.core.priors.default import SLOPE_SD, as_matrix, with_stated
from linbayes.core.priors.marginals import MarginalPriors
from linbayes.core.priors.stated import Prior
from linbayes.core.solvers.problem import LeastSquaresProblem
from linbayes.core.solvers.spectrum import Spectrum, diagonalise
from linbayes.errors import InputError

_LOG_TAUS = -60.0, 80.0  # the range that is searched, which rounding and an exact fit can reach


@dataclass(frozen=True)
class _FixedPrior:
    """The prior in which the coefficients are mean + root @ z, for a standard normal z.

    A flat intercept is left out. Any other comes first, as the value at the centre less the mean
    response.
    """

    mean: Vector
    root: Matrix
    flat_intercept: bool
    marginals: MarginalPriors  # of the raw coefficients


def fit_shrinking(
    problem: LeastSquaresProblem, unit_root: Array, sigma: float | None, *, by_default: bool
) -> list[ResponseFit]:
    """Fit each response with standardised slopes ~ N(0, τ²σ²), where τ is half-Cauchy.

    Where this prior was chosen `by_default`, a slope that stands out gets a wider one.
    """
    # Precisions have units of their own, so σ here is that of a row of average weight.
    root = unit_root * math.sqrt(problem.n / problem.moments.weight)
    shared = diagonalise(problem.root, problem.targets, root)
    fits = []
    for response in range(problem.targets.shape[1]):
        if sigma is None and _is_improper(problem, response, shared, response):
            fits.append(_least_squares_limit(problem, response))
            continue
        spectrum = shared
        if by_default:
            spectrum = with_outstanding_apart(problem, root, shared, response, sigma)
        fits.append(_integrate_tau(problem, response, spectrum, sigma))
    return fits


def _integrate_tau(
    problem: LeastSquaresProblem, response: int, spectrum: Spectrum, sigma: float | None
) -> ResponseFit:
    """Integrate over log τ. Given τ the posterior is Student's t, or Gaussian if σ is known."""
    dof = problem.dimensions
    rss = spectrum.rss[response]
    # What doesn't depend on τ stays out of the integrand, where heavy weights would swamp the rest.
    if sigma is None:
        constant = gammaln(dof / 2) - dof / 2 * math.log(math.pi * (rss or 1.0))
    else:
        constant = _log_gaussian(rss, sigma**2, dof)

    def log_density(log_tau: Vector) -> Vector:
        _, _, excess, log_determinant = spectrum.shrink(response, np.exp(2 * log_tau))
        if sigma is None:
            log_likelihood = -dof / 2 * (np.log1p(excess / rss) if rss else np.log(excess))
        else:
            log_likelihood = -excess / (2 * sigma**2)
        log_prior = log_tau - np.logaddexp(0, 2 * log_tau) + math.log(2 / math.pi)
        return np.asarray(log_likelihood - log_determinant / 2 + log_prior)

    log_tau, weights, evidence = integrate(log_density, *_LOG_TAUS)
    ratios = np.exp(2 * log_tau)
    misfit = rss + spectrum.shrink(response, ratios)[2]
    noise = misfit / dof if sigma is None else np.full_like(misfit, sigma**2)
    z, posterior = mixture_posterior(
        problem, spectrum, response, ratios, weights, noise, dof if sigma is None else math.inf
    )
    slopes = spectrum.basis @ z
    evidence += constant + _evidence_constant(problem, flat_intercept=True)
    stats = _statistics(problem, response, slopes, posterior, evidence)
    unit = np.exp(weights @ np.log(ratios * noise) / 2)  # the geometric mean of τσ
    root = spectrum.basis if spectrum.scale is None else spectrum.scale
    prior = MarginalPriors.of_slopes(problem.layout, problem.centre, unit * root)
    centred = problem.centred(response, slopes)
    return problem.response(centred, stats, posterior=posterior, prior=prior)


def fit_fixed(
    problem: LeastSquaresProblem,
    response: int,
    stated: Prior | None,
    unit_root: Array,
    sigma: float | None,
) -> ResponseFit:
    """Fit under the weak prior or a stated one. Neither scales with σ, so σ is integrated."""
    prior = _fixed_prior(problem, response, stated, unit_root, sigma)
    flat_intercept = prior.flat_intercept
    design, target = problem.root, problem.targets[:, response]
    if not flat_intercept:  # it is then one more column, and the rows' mean is one more row
        design, target = np.pad(design, ((1, 0), (1, 0))), np.append(0.0, target)
        design[0, 0] = math.sqrt(problem.moments.weight)
    spectrum = diagonalise(design, (target - design @ prior.mean)[:, None], prior.root)
    dimensions = problem.dimensions if flat_intercept else problem.n
    if sigma is not None:
        _, _, excess, log_determinant = spectrum.shrink(0, np.array([sigma**-2]))
        noise, weights = np.array([sigma**2]), np.ones(1)
        evidence = _log_gaussian(spectrum.rss[0] + excess[0], sigma**2, dimensions)
        evidence -= log_determinant[0] / 2
    elif least_rss := _least_rss(problem, response, stated, spectrum):
        noise, weights, evidence = _integrate_sigma(spectrum, dimensions, least_rss)
    else:
        return _least_squares_limit(problem, response)
    z, posterior = mixture_posterior(problem, spectrum, 0, 1 / noise, weights, noise, math.inf)
    coefficients = prior.mean + spectrum.basis @ z
    slopes = coefficients if flat_intercept else coefficients[1:]
    level = 0.0 if flat_intercept else coefficients[0]
    evidence += _evidence_constant(problem, flat_intercept=flat_intercept)
    stats = _statistics(problem, response, slopes, posterior, evidence)
    centred = problem.centred(response, slopes, level)
    return problem.response(centred, stats, posterior=posterior, prior=prior.marginals)


def _fixed_prior(
    problem: LeastSquaresProblem,
    response: int,
    stated: Prior | None,
    unit_root: Array,
    sigma: float | None,
) -> _FixedPrior:
    """Return the weak prior of one response, with any stated terms in their places."""
    layout = problem.layout
    if stated is None:
        # With no intercept the slopes must carry the response's level, so its size sets the scale.
        norm = float(np.linalg.norm(problem.targets[:, response]))
        size = norm / math.sqrt(problem.moments.weight) or sigma or 0.0
        root = SLOPE_SD * size * unit_root
        marginals = MarginalPriors.of_slopes(layout, problem.centre, root)
        return _FixedPrior(np.zeros(layout.n_slopes), root, True, marginals)
    size = problem.moments.sd[layout.n_slopes + response] or sigma or 0.0
    default = np.pad(SLOPE_SD * size * as_matrix(unit_root), ((1, 0), (0, 0)))
    mean, root, flat_intercept = with_stated(stated, layout, problem.centre, default)
    flat = np.eye(len(mean), 1) if flat_intercept and layout.intercept else None
    marginals = MarginalPriors.of(layout, problem.centre, mean, root, flat)
    if flat_intercept:
        return _FixedPrior(mean[1:], root[1:], True, marginals)
    level = mean[0] - problem.response_mean(response)
    return _FixedPrior(np.append(level, mean[1:]), root, False, marginals)


def _least_rss(
    problem: LeastSquaresProblem, response: int, stated: Prior | None, spectrum: Spectrum
) -> float:
    """Return the least sum of squares of any fit, or 0 if σ's posterior is improper."""
    if stated is None:
        return 0.0 if _is_improper(problem, response, spectrum, 0) else float(spectrum.rss[0])
    if problem.dimensions <= problem.span.rank:
        raise InputError(
            "With a Prior, the noise needs more rows than coefficients, and there are "
            f"{problem.n:g} for {len(problem.layout.terms)}. Give sigma, or use "
            "the default prior or a NormalInverseGamma."
        )
    return fit_least_squares(problem, response, None).stats["rss"]


def _integrate_sigma(
    spectrum: Spectrum, dimensions: float, least_rss: float
) -> tuple[Vector, Vector, float]:
    """Return nodes for σ², their weights and the log evidence, under p(σ²) ∝ 1 / σ²."""
    rss = max(float(spectrum.rss[0]), least_rss)
    typical = rss / dimensions

    def log_density(log_sigma: Vector) -> Vector:
        # σ is taken over its typical value, so that heavy weights leave no large terms to cancel.
        step = 2 * log_sigma
        variance = typical * np.exp(step)
        _, _, excess, log_determinant = spectrum.shrink(0, 1 / variance)
        return -(dimensions * (step + np.expm1(-step)) + excess / variance + log_determinant) / 2

    at_prior_mean = math.log((rss + np.sum(spectrum.projections**2)) / typical) / 2
    nodes, weights, evidence = integrate(log_density, -5, at_prior_mean + 40)
    evidence += _log_gaussian(rss, typical, dimensions) + math.log(2)  # dσ²/σ² = 2 d log σ
    return typical * np.exp(2 * nodes), weights, evidence


def mixture_posterior(
    problem: LeastSquaresProblem,
    spectrum: Spectrum,
    response: int,
    ratios: Vector,
    weights: Vector,
    noise: Vector,
    dof: float,
) -> tuple[Vector, SharedBasis]:
    """Return the posterior mean in the spectrum's basis, and the mixture about that mean.

    Each node has a ratio of the prior's variance to σ², a weight and a σ². A basis over the slopes
    alone gains an intercept.
    """
    means, variances, _, _ = spectrum.shrink(response, ratios)
    mean = weights @ means
    offsets = means - mean
    basis = spectrum.basis
    if len(basis) == problem.layout.n_slopes:
        basis = problem.with_intercept(basis)
        padding = ((0, 0), (int(problem.layout.intercept), 0))
        offsets = np.pad(offsets, padding)
        variances = np.pad(variances, padding, constant_values=1.0)
    null_space = spectrum.null_space(ratios * noise)
    return mean, SharedBasis(
        basis, weights, offsets, variances * noise[:, None], noise, dof, null_space
    )


def _log_gaussian(misfit: float, variance: float, dimensions: float) -> float:
    """Return the log density of so many Gaussian residuals, whose squares add up to `misfit`."""
    return -0.5 * (dimensions * math.log(2 * math.pi * variance) + misfit / variance)


def _evidence_constant(problem: LeastSquaresProblem, *, flat_intercept: bool) -> float:
    """Return what the rows' precisions, and a flat intercept's integral, add to the evidence."""
    if flat_intercept and problem.layout.intercept:
        return problem.log_jacobian - math.log(problem.moments.weight) / 2
    return problem.log_jacobian


def _statistics(
    problem: LeastSquaresProblem,
    response: int,
    slopes: Vector,
    posterior: SharedBasis,
    evidence: float,
) -> dict[str, float]:
    r_squared = problem.r_squared(response, problem.rss(response, slopes))
    return {"sigma": posterior.sigma, "r_squared": r_squared, "log_evidence": evidence}


def _is_improper(
    problem: LeastSquaresProblem, response: int, spectrum: Spectrum, column: int
) -> bool:
    """Say whether σ's posterior piles up at 0. The response is this `column` of the spectrum."""
    if not problem.dimensions or not problem.targets[:, response].any():
        return True
    seen = spectrum.values > 0
    slopes = spectrum.basis[:, seen] @ (spectrum.projections[seen, column] / spectrum.values[seen])
    is_exact = problem.fits_exactly(response, slopes, spectrum.rss[column], 100.0)
    return bool(is_exact and seen.sum() < problem.dimensions)


def _least_squares_limit(problem: LeastSquaresProblem, response: int) -> ResponseFit:
    """Return the limit of an improper posterior, whose σ is 0 or undefined."""
    fit = fit_least_squares(problem, response, None)
    stats = {"sigma": 0.0, "r_squared": fit.stats["r_squared"], "log_evidence": math.nan}
    if not problem.dimensions:
        return replace(fit, stats=stats | {"sigma": math.nan})
    point_mass = SharedBasis.single(np.zeros((len(fit.centred), 0)), 0.0, math.inf)
    return replace(fit, stats=stats, posterior=point_mass)
