"""Ordinary and weighted least squares, with classical inference."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import fdtrc

from linbayes.core.common.notices import dependent_columns
from linbayes.core.fits.regression import RegressionFit, ResponseFit
from linbayes.core.methods.method import LinearMethod
from linbayes.core.posterior.levels import LevelSpread
from linbayes.core.posterior.shared_basis import SharedBasis
from linbayes.core.solvers.absorbed import Absorbed
from linbayes.core.solvers.matrix_free import WideProblem, ridge_by_passes
from linbayes.core.solvers.problem import Problem
from linbayes.core.solvers.refine import needs_refining, refine
from linbayes.core.summaries.blocks import Source
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.moments import MAX_COLUMNS

_NO_EVIDENCE = "Least squares has no prior, so it has no evidence."


@dataclass(frozen=True)
class LeastSquares(LinearMethod):
    def rereads(self) -> bool:
        return True

    def centres_powers(self, layout: Layout) -> bool:
        return True

    def fit(self, source: Source, previous: RegressionFit | None = None) -> RegressionFit:
        if (absorbed := self.absorbed(source, previous)) and absorbed.is_regular():
            each = [_fit_absorbed(absorbed, at) for at in range(len(source.layout.outcomes))]
            return absorbed.result(each, no_evidence=_NO_EVIDENCE, classical=True)
        if previous is None and source.sparse and source.layout.n_slopes > MAX_COLUMNS:
            return replace(ridge_by_passes(WideProblem.of(source), 0.0), classical=True)
        problem = self.summarised(source, previous, absorbed)
        span, layout = problem.span, source.layout
        rank = span.rank + layout.intercept
        notices = []
        if span.directions is not None:
            notices.append(dependent_columns(np.array(layout.names)[span.dependent]))
        too_few = problem.too_few_rows(rank) if problem.n - rank < 1e-9 else None
        responses = [
            # An update no longer has the earlier rows, so it can't refine.
            fit_least_squares(problem, response, source if previous is None else None)
            for response in range(len(layout.outcomes))
        ]
        return problem.result(
            responses,
            [*notices, too_few] if too_few else notices,
            no_intervals=too_few and too_few.text,
            no_evidence=_NO_EVIDENCE,
            classical=True,
        )


def fit_least_squares(problem: Problem, response: int, source: Source | None) -> ResponseFit:
    span = problem.span
    slopes = span.least_squares(problem.root, problem.targets[:, response])
    basis = problem.with_intercept(span.basis)
    fit = problem.response(problem.centred(response, slopes), {})
    rss, slack = problem.rss(response, slopes), 100.0
    varying = problem.targets[:, response].any()
    if source and varying and needs_refining(problem, fit.coefficients, slopes, basis, rss):
        centred, raw, rss = refine(source, problem, response, fit.centred, basis)
        fit, slack = ResponseFit(centred, raw, {}), 1.0
    if problem.fits_exactly(response, slopes, rss, slack):
        rss = 0.0
    dof = problem.n - (rank := basis.shape[1])
    if dof < 1e-9:
        return replace(fit, stats=_statistics(problem, response, rss, math.nan, rank))
    spread = SharedBasis.single(basis, rss / dof, dof, problem.null_space)
    return replace(fit, stats=_statistics(problem, response, rss, dof, rank), posterior=spread)


def _fit_absorbed(absorbed: Absorbed, response: int) -> ResponseFit:
    found, dof = absorbed.least_squares(response), absorbed.dof
    rss = absorbed.within.rss(response, absorbed.slopes(response))
    stats = _statistics(absorbed.pooled, response, rss, dof, len(found.centred))
    sd = stats["sigma"]
    spread = LevelSpread.single(sd * found.root, sd * found.own, rss / dof, dof)
    return absorbed.response(found.centred, stats, spread)


def _statistics(
    problem: Problem, response: int, rss: float, dof: float, rank: int
) -> dict[str, float]:
    n = problem.n
    n_slopes = rank - problem.spans_constant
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
        "adj_r_squared": 1 - (1 - r_squared) * (n - problem.spans_constant) / dof,
        "f_statistic": f_statistic,
        "f_p_value": float(fdtrc(n_slopes, dof, f_statistic)),
        "log_likelihood": log_likelihood,
        "aic": 2 * n_parameters - 2 * log_likelihood,
        "bic": math.log(n) * n_parameters - 2 * log_likelihood,
    }
