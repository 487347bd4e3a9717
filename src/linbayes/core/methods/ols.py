"""Ordinary and weighted least squares, with classical inference."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import fdtrc

from linbayes.common.notices import dependent_columns
from linbayes.core.fits.regression import RegressionFit, ResponseFit
from linbayes.core.methods.linear_method import LinearMethod
from linbayes.core.posterior.levels import LevelCovariance
from linbayes.core.posterior.shared_basis import SharedBasis
from linbayes.core.solvers.absorbed import Absorbed
from linbayes.core.solvers.problem import LeastSquaresProblem
from linbayes.core.solvers.refine import needs_refining, refine
from linbayes.core.summaries.blocks import Source
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.moments import MAX_COLUMNS

_LEAST_DOF = 1e-9  # fewer residual degrees of freedom are the rounding of fractional weights
_NO_EVIDENCE = "Least squares has no prior, so it has no evidence."


@dataclass(frozen=True)
class LeastSquares(LinearMethod):
    """The ols model. Where columns are aliased it gives the minimum-norm fit, and names them."""

    def rereads(self) -> bool:
        return True

    def centres_powers(self, layout: Layout) -> bool:
        return True

    def _with_aliases_named(self, fit: RegressionFit, source: Source) -> RegressionFit:
        """Look for aliased columns only where `fit` has not, which is beside a large category."""
        return fit if fit.levels is None else super()._with_aliases_named(fit, source)

    def fit(self, source: Source, previous: RegressionFit | None = None) -> RegressionFit:
        """Fit by absorbing a large category, by passes over wide sparse rows, or from a factor."""
        from linbayes.core.solvers.matrix_free import WideProblem, ridge_by_passes

        layout = source.layout
        n_responses = len(layout.outcomes)
        absorbed = self.absorbed(source, previous)
        if absorbed is not None and absorbed.is_regular():
            responses = [_fit_absorbed(absorbed, response) for response in range(n_responses)]
            return absorbed.result(responses, no_evidence=_NO_EVIDENCE, classical=True)
        if previous is None and source.sparse and layout.n_slopes > MAX_COLUMNS:
            return replace(ridge_by_passes(WideProblem.of(source), 0.0), classical=True)
        problem = self.summarised(source, previous, absorbed)
        span = problem.span
        rank = span.rank + int(layout.intercept)
        notices = []
        if span.directions is not None:
            notices.append(dependent_columns(np.array(layout.names)[span.dependent]))
        no_intervals = None
        if problem.n - rank < _LEAST_DOF:
            too_few = problem.too_few_rows(rank)
            notices.append(too_few)
            no_intervals = too_few.text
        # An update no longer has the earlier rows, so it can't refine.
        all_rows = source if previous is None else None
        return problem.result(
            [fit_least_squares(problem, response, all_rows) for response in range(n_responses)],
            notices,
            no_intervals=no_intervals,
            no_evidence=_NO_EVIDENCE,
            classical=True,
        )


def fit_least_squares(
    problem: LeastSquaresProblem, response: int, source: Source | None
) -> ResponseFit:
    """Fit one response, with the covariance σ̂² (ΦᵀWΦ)⁻¹, where σ̂² = RSS / (N - rank).

    Given the rows as `source`, it refines the solution if rounding may have cost digits. An RSS
    that rounding alone could explain is reported as exactly 0.
    """
    span = problem.span
    slopes = span.least_squares(problem.root, problem.targets[:, response])
    basis = problem.with_intercept(span.basis)
    fit = problem.response(problem.centred(response, slopes), {})
    rss = problem.rss(response, slopes)
    n_roundings = 100.0  # that our arithmetic may have left in the residuals
    is_varying = problem.targets[:, response].any()
    if source and is_varying and needs_refining(problem, fit.coefficients, slopes, basis, rss):
        centred, raw, rss = refine(source, problem, response, fit.centred, basis)
        fit = ResponseFit(centred, raw, {})
        n_roundings = 1.0
    if problem.fits_exactly(response, slopes, rss, n_roundings):
        rss = 0.0
    rank = basis.shape[1]
    dof = problem.n - rank
    if dof < _LEAST_DOF:
        return replace(fit, stats=_statistics(problem, response, rss, math.nan, rank))
    posterior = SharedBasis.single(basis, rss / dof, dof, problem.null_space)
    return replace(fit, stats=_statistics(problem, response, rss, dof, rank), posterior=posterior)


def _fit_absorbed(absorbed: Absorbed, response: int) -> ResponseFit:
    """Fit one response of a regression whose large category is absorbed."""
    estimate = absorbed.least_squares(response)
    dof = absorbed.dof
    rss = absorbed.within.rss(response, absorbed.slopes(response))
    stats = _statistics(absorbed.pooled, response, rss, dof, len(estimate.centred))
    sigma = stats["sigma"]
    posterior = LevelCovariance.single(
        sigma * estimate.root, sigma * estimate.level_sds, rss / dof, dof
    )
    return absorbed.response(estimate.centred, stats, posterior)


def _statistics(
    problem: LeastSquaresProblem, response: int, rss: float, dof: float, rank: int
) -> dict[str, float]:
    """Return the usual summary of a linear model, with NaN for whatever is undefined.

    `rank` counts the intercept, and `dof` is the residual degrees of freedom. The F test is that
    all the slopes are zero, and the likelihood is at its maximum, where σ² = RSS / N.
    """
    n = problem.n
    n_constants = 1 if problem.spans_constant else 0
    n_slopes = rank - n_constants
    r_squared = problem.r_squared(response, rss)
    log_likelihood = f_statistic = math.nan
    if rss > 0 and dof > 0:
        log_likelihood = problem.log_jacobian - n / 2 * (math.log(2 * math.pi * rss / n) + 1)
        if n_slopes:
            explained = max(problem.total_squares(response) - rss, 0.0)
            f_statistic = (explained / n_slopes) / (rss / dof)
    n_parameters = rank + 1  # the noise counts, as in R
    return {
        "sigma": math.sqrt(rss / dof),
        "ml_variance": rss / n,
        "rss": rss,
        "rank": rank,
        "df_residual": dof,
        "r_squared": r_squared,
        "adj_r_squared": 1 - (1 - r_squared) * (n - n_constants) / dof,
        "f_statistic": f_statistic,
        "f_p_value": float(fdtrc(n_slopes, dof, f_statistic)),
        "log_likelihood": log_likelihood,
        "aic": 2 * n_parameters - 2 * log_likelihood,
        "bic": math.log(n) * n_parameters - 2 * log_likelihood,
    }
