"""The exact normal-inverse-gamma update, done on factors so that offsets don't cancel."""

from __future__ import annotations

import math

import numpy as np
from scipy.special import gammaln

from linbayes.core.fits.regression import RegressionFit
from linbayes.core.linalg.arrays import row_squares
from linbayes.core.linalg.factor import invert, log_determinant, solve, triangularise
from linbayes.core.linalg.span import find_span
from linbayes.core.posterior.shared_basis import SharedBasis
from linbayes.core.priors.stated import NormalInverseGamma, conjugate_from_root, conjugate_rows
from linbayes.core.solvers.problem import Problem
from linbayes.core.summaries.moments import check_square_fits
from linbayes.errors import InputError, listing


def fit_conjugate(
    problem: Problem, prior: NormalInverseGamma, sigma: float | None
) -> RegressionFit:
    layout, n = problem.layout, problem.n
    size, n_intercepts = len(layout.terms), int(layout.intercept)
    check_square_fits(size, "A NormalInverseGamma prior")
    prior_mean, prior_rows = conjugate_rows(prior, layout)
    proper = len(prior_rows) == size and (sigma is not None or min(prior.shape, prior.scale) > 0)

    # Unknowns: the value at the centre less the mean response, then the slopes.
    data = np.pad(
        np.hstack([problem.root, problem.targets]), ((n_intercepts, 0), (n_intercepts, 0))
    )
    gaps = np.tile(prior_mean[:, None], len(layout.outcomes))
    rows = prior_rows.copy()
    if n_intercepts:
        data[0, 0] = math.sqrt(problem.moments.weight)
        data[0, 1:] = data[0, 0] * problem.moments.mean_low
        rows[:, 1:] -= rows[:, :1] * problem.centre
        gaps[0] -= problem.moments.mean[layout.n_slopes :]
    stack = np.vstack([data, np.hstack([rows, prior_rows @ gaps])])
    stack = np.pad(stack, ((0, max(size - len(stack), 0)), (0, 0)))
    # Householder QR keeps light rows accurate only if heavy ones come first.
    full = triangularise(stack[np.argsort(-row_squares(stack[:, :size]))])
    factor = full[:size, :size]
    if len(prior_rows) < size and (loose := find_span(factor, np.zeros(size)).dependent).any():
        raise InputError(
            f"Neither the data nor the prior settles {listing(np.array(layout.terms)[loose])}. "
            "Give those terms a positive precision."
        )
    basis = np.pad(invert(factor), ((1 - n_intercepts, 0), (0, 0)))
    uncentred = factor.copy()
    if layout.intercept:
        uncentred[:, 1:] += factor[:, :1] * problem.centre
    shape = prior.shape + n / 2
    volume = math.nan
    if proper:
        volume = (log_determinant(triangularise(prior_rows)) - log_determinant(factor)) / 2

    responses = []
    for response in range(len(layout.outcomes)):
        centred = np.pad(solve(factor, full[:size, size + response]), (1 - n_intercepts, 0))
        centred[0] += problem.response_mean(response)
        misfit = float(np.sum(full[size:, size + response] ** 2))
        scale = prior.scale + misfit / 2
        evidence = volume + problem.log_jacobian - n / 2 * math.log(2 * math.pi)
        if sigma is not None:
            spread = SharedBasis.single(basis, sigma**2, math.inf)
            evidence -= n * math.log(sigma) + misfit / (2 * sigma**2)
        else:
            spread = SharedBasis.single(basis, scale / shape, 2 * shape)
            if proper:
                evidence += prior.shape * math.log(prior.scale) - shape * math.log(scale)
                evidence += gammaln(shape) - gammaln(prior.shape)
        mean = layout.raw(centred, problem.centre)[layout.reported]
        stats = {
            "sigma": spread.sigma,
            "r_squared": problem.r_squared(response, problem.rss(response, centred[1:])),
            "log_evidence": float(evidence),
        }
        posterior = conjugate_from_root(mean, uncentred, shape, scale)
        responses.append(problem.response(centred, stats, posterior=spread, conjugate=posterior))
    why = "The prior is improper (a zero precision, shape or scale), so it has no evidence."
    return problem.result(responses, [], no_evidence=None if proper else why)
