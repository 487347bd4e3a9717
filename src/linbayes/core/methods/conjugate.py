"""Bayesian linear regression under the conjugate normal-inverse-gamma prior.

The prior is σ² ~ InvGamma(a₀, b₀) and β | σ² ~ N(μ₀, σ² Λ₀⁻¹). For a design Φ of N rows,

    Λ = ΦᵀΦ + Λ₀,    μ = Λ⁻¹(Φᵀy + Λ₀μ₀),    a = a₀ + N / 2,    b = b₀ + misfit / 2,

where misfit = |y - Φμ|² + (μ - μ₀)ᵀΛ₀(μ - μ₀). All of these come from one QR factorisation of the
centred data stacked on a root of Λ₀, so a large offset in y doesn't cancel.
"""

from __future__ import annotations

import math

import numpy as np
from scipy.special import gammaln

from linbayes.common.arrays import Matrix, Vector, row_squares
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.linalg.factor import invert, log_determinant, solve, triangularise
from linbayes.core.linalg.span import find_span
from linbayes.core.posterior.shared_basis import SharedBasis
from linbayes.core.priors.marginals import MarginalPriors
from linbayes.core.priors.stated import NormalInverseGamma, conjugate_from_root, conjugate_rows
from linbayes.core.solvers.problem import LeastSquaresProblem
from linbayes.core.summaries.moments import check_square_fits
from linbayes.errors import InputError, listing


def fit_conjugate(
    problem: LeastSquaresProblem, prior: NormalInverseGamma, sigma: float | None
) -> RegressionFit:
    """Return the exact posterior of each response. It is a t, or a Gaussian if `sigma` is given."""
    layout = problem.layout
    size = len(layout.terms)
    check_square_fits(size, "A NormalInverseGamma prior")
    prior_mean, prior_rows = conjugate_rows(prior, layout)
    has_full_rank = len(prior_rows) == size
    is_proper = has_full_rank and (sigma is not None or min(prior.shape, prior.scale) > 0)

    augmented = _augmented_factor(problem, prior_mean, prior_rows)
    factor = augmented[:size, :size]  # of Λ, in the centred coefficients
    if not has_full_rank and (unsettled := find_span(factor, np.zeros(size)).dependent).any():
        raise InputError(
            f"Neither the data nor the prior settles {listing(np.array(layout.terms)[unsettled])}. "
            "Give those terms a positive precision."
        )
    # A coefficient vector has a first place for the intercept, even where the model has none.
    padding = 0 if layout.intercept else 1
    basis = np.pad(invert(factor), ((padding, 0), (0, 0)))
    raw_factor = factor.copy()
    if layout.intercept:
        raw_factor[:, 1:] += factor[:, :1] * problem.centre
    shape = prior.shape + problem.n / 2
    log_det_ratio = math.nan
    if is_proper:
        log_det_ratio = log_determinant(triangularise(prior_rows)) - log_determinant(factor)

    responses = []
    for response in range(len(layout.outcomes)):
        centred = np.pad(solve(factor, augmented[:size, size + response]), (padding, 0))
        centred[0] += problem.response_mean(response)
        misfit = float(np.sum(augmented[size:, size + response] ** 2))
        scale = prior.scale + misfit / 2
        if sigma is None:
            posterior = SharedBasis.single(basis, scale / shape, 2 * shape)
        else:
            posterior = SharedBasis.single(basis, sigma**2, math.inf)
        log_evidence = math.nan
        if is_proper:
            log_evidence = _log_evidence(problem, prior, sigma, log_det_ratio, misfit)
        stats = {
            "sigma": posterior.sigma,
            "r_squared": problem.r_squared(response, problem.rss(response, centred[1:])),
            "log_evidence": log_evidence,
        }
        raw_mean = layout.raw(centred, problem.centre)[layout.reported]
        conjugate = conjugate_from_root(raw_mean, raw_factor, shape, scale)
        marginals = MarginalPriors.of_precision(layout, prior_mean, prior_rows, posterior.sigma)
        responses.append(
            problem.response(
                centred, stats, posterior=posterior, conjugate=conjugate, prior=marginals
            )
        )
    why = "The prior is improper (a zero precision, shape or scale), so it has no evidence."
    return problem.result(responses, [], no_evidence=None if is_proper else why)


def _augmented_factor(
    problem: LeastSquaresProblem, prior_mean: Vector, prior_rows: Matrix
) -> Matrix:
    """Return the triangular factor of the rows [Φ, y] stacked on the rows [P, P μ₀].

    P is `prior_rows`, with PᵀP = Λ₀. The unknowns are the value at the centre less the mean
    response, if there is an intercept, and then the slopes. Each response has a column after those.
    """
    layout = problem.layout
    size = len(layout.terms)
    data = np.hstack([problem.root, problem.targets])
    centred_rows = prior_rows.copy()
    centred_means = np.tile(prior_mean[:, None], len(layout.outcomes))
    if layout.intercept:
        # The means make one more row. Once centred, only what rounding took from them is left.
        data = np.pad(data, ((1, 0), (1, 0)))
        data[0, 0] = math.sqrt(problem.moments.weight)
        data[0, 1:] = data[0, 0] * problem.moments.mean_low
        centred_rows[:, 1:] -= centred_rows[:, :1] * problem.centre
        centred_means[0] -= problem.moments.mean[layout.n_slopes :]
    stack = np.vstack([data, np.hstack([centred_rows, prior_rows @ centred_means])])
    stack = np.pad(stack, ((0, max(size - len(stack), 0)), (0, 0)))
    # Householder QR keeps light rows accurate only if heavy ones come first.
    return triangularise(stack[np.argsort(-row_squares(stack[:, :size]))])


def _log_evidence(
    problem: LeastSquaresProblem,
    prior: NormalInverseGamma,
    sigma: float | None,
    log_det_ratio: float,
    misfit: float,
) -> float:
    """Return the log marginal likelihood under a proper prior, given log det Λ₀ - log det Λ.

    It is (log_det_ratio - N log 2π) / 2 + a₀ log b₀ - a log b + log Γ(a) - log Γ(a₀). If σ is
    known, the terms in a and b become -N log σ - misfit / 2σ².
    """
    n = problem.n
    log_evidence = log_det_ratio / 2 + problem.log_jacobian - n / 2 * math.log(2 * math.pi)
    if sigma is not None:
        return float(log_evidence - (n * math.log(sigma) + misfit / (2 * sigma**2)))
    shape, scale = prior.shape + n / 2, prior.scale + misfit / 2
    log_evidence += prior.shape * math.log(prior.scale) - shape * math.log(scale)
    log_evidence += gammaln(shape) - gammaln(prior.shape)
    return float(log_evidence)
