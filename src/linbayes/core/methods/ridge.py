"""Ridge regression, which minimises RSS + alpha Σ (scale × slope)².

Each column's scale is 1, or its sd if the penalty is standardised. The intervals are those of the
posterior under scale × slope ~ N(0, σ² / alpha), with a flat intercept and p(σ²) ∝ 1 / σ².
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from linbayes.common.arrays import Vector, row_squares
from linbayes.core.fits.regression import PenaltyPath, RegressionFit, ResponseFit
from linbayes.core.linalg.factor import invert, solve, triangularise
from linbayes.core.methods.linear_posterior import mixture_posterior
from linbayes.core.methods.ols import LeastSquares
from linbayes.core.methods.penalty import (
    PenalisedRegression,
    alpha_sentences,
    column_scales,
    repeats_in_wide_table,
)
from linbayes.core.methods.ridge_path import choose_alpha
from linbayes.core.posterior.shared_basis import SharedBasis
from linbayes.core.solvers.limits import AT_LIMIT
from linbayes.core.solvers.matrix_free import WideProblem, is_too_wide, ridge_by_passes
from linbayes.core.solvers.problem import LeastSquaresProblem
from linbayes.core.solvers.spectrum import Spectrum, diagonalise
from linbayes.core.summaries.blocks import Source
from linbayes.core.summaries.fingerprints import Fingerprints, with_fingerprints
from linbayes.core.summaries.layout import Layout
from linbayes.errors import InputError


@dataclass(frozen=True)
class RidgePenalty(PenalisedRegression):
    """The ridge model, whose alpha is a number or else "loo", to choose it by leave-one-out."""

    @property
    def sandwiched(self) -> bool:
        """Whether it has sampling weights, under which its own errors would be too small."""
        return self.row_design.sampled

    def rereads(self) -> bool:
        return self.alpha in ("loo", 0)

    def describe(self, fit: RegressionFit, layout: Layout) -> list[str]:
        stats = [response.stats for response in fit.responses]
        how = "exact leave-one-out" if self.alpha == "loo" else ""
        penalty = alpha_sentences(stats, layout, self.standardized, chosen_by=how)
        return [*penalty, *super().describe(fit, layout)]

    def path(self, fit: RegressionFit, layout: Layout) -> tuple[PenaltyPath, Vector]:
        """Return the first response's slopes at 100 alphas, and each column's sd.

        The alphas run from one that leaves under 1% of the fit to one that takes under 1% of it.
        """
        problem = LeastSquaresProblem(fit.require_moments("has no path"), layout)
        spectrum = _spectrum(problem, self._scales(problem))
        eigenvalues = spectrum.values[spectrum.values > 0] ** 2
        if not len(eigenvalues):
            raise InputError("This fit has no slopes, so it has no path.")
        alphas = np.geomspace(100 * eigenvalues.max(), eigenvalues.min() / 100, 100)
        slopes = spectrum.shrink(0, 1 / alphas)[0] @ spectrum.basis.T
        return PenaltyPath(alphas, slopes, None), problem.moments.sd[: layout.n_slopes]

    def _scales(self, problem: LeastSquaresProblem | WideProblem) -> Vector:
        """Return each column's scale in the penalty."""
        if self.standardized:
            return column_scales(*problem.column_moments)
        return np.ones(len(problem.centre))

    def fit(self, source: Source, previous: RegressionFit | None = None) -> RegressionFit:
        """Fit by least squares if alpha is 0, by passes over wide sparse rows, or from a factor."""
        is_chosen = isinstance(self.alpha, str)
        if is_chosen and previous is not None:
            raise InputError('alpha="loo" needs all the rows at once. Refit, or fix alpha.')
        if self.alpha == 0:
            fit = LeastSquares(self.name, row_design=self.row_design).fit(source, previous)
            return replace(_with_statistics(fit, {self.alpha_name: 0.0}), classical=False)
        if not is_chosen and previous is None and is_too_wide(source):
            wide = WideProblem.of(source)
            alpha = float(self.alpha)
            fit = ridge_by_passes(wide, alpha * self._scales(wide) ** 2)
            return _with_statistics(fit, {self.alpha_name: alpha})
        return self._fit_from_moments(source, previous)

    def _fit_from_moments(self, source: Source, previous: RegressionFit | None) -> RegressionFit:
        """Summarise the rows, choose alpha if it was not given, and find the posterior."""
        layout = source.layout
        problem, new_rows = with_fingerprints(source, lambda rows: self.summarised(rows, previous))
        repeats = self.with_repeats(source, previous, new_rows, lambda: problem.moments)
        all_rows = repeats.fingerprints if repeats else None
        repeated = repeats_in_wide_table(all_rows, layout, not self.weights_repeat)
        scales = self._scales(problem)
        penalty_stats: dict[str, float]
        if isinstance(self.alpha, str):
            alpha, path, limit = choose_alpha(source, problem, _spectrum(problem, scales), repeated)
            penalty_stats = {self.alpha_name: alpha, AT_LIMIT: limit}
        else:
            alpha, path = float(self.alpha), None
            penalty_stats = {self.alpha_name: alpha}

        # The slopes rest on every row, but a repeat adds no degree of freedom to the noise.
        distinct = self.interpolated(repeats, layout) if repeated else None
        for_noise = problem if distinct is None else distinct
        dof = for_noise.dimensions
        solver = _solve_by_svd if len(problem.root) < layout.n_slopes else _solve_by_qr
        responses = solver(problem, alpha, scales, dof if dof > 0 else math.nan)
        responses = [replace(response, path=path) for response in responses]
        if distinct and repeated and dof > 0 and self.weights_repeat:
            responses = [_with_noise_of_one_copy(response, repeated) for response in responses]
        too_few = None if dof > 0 else for_noise.too_few_rows(1)
        fit = problem.result(
            responses,
            [too_few] if too_few else [],
            no_intervals=too_few.text if too_few else None,
            no_evidence='Ridge reports no evidence. Use model="bayes-linear".',
            repeats=repeats,
        )
        return _with_statistics(fit, penalty_stats)


def _with_statistics(fit: RegressionFit, stats: dict[str, float]) -> RegressionFit:
    """Put these statistics ahead of each response's own."""
    responses = (replace(response, stats=stats | response.stats) for response in fit.responses)
    return replace(fit, responses=tuple(responses))


def _with_noise_of_one_copy(response: ResponseFit, repeated: Fingerprints) -> ResponseFit:
    """Divide σ² by k if every row comes at least k times, as the misfit has its noise k times."""
    posterior = cast(SharedBasis, response.posterior)
    n_copies = max(float(repeated.weights.min()), 1.0)
    posterior = replace(posterior, dispersions=posterior.dispersions / n_copies)
    return replace(response, stats=response.stats | {"sigma": posterior.sigma}, posterior=posterior)


def _response_fit(
    problem: LeastSquaresProblem,
    response: int,
    slopes: Vector,
    posterior: SharedBasis,
    slope_dof: float,
) -> ResponseFit:
    """Return one response's result. `slope_dof` is the slopes' part of the hat matrix's trace."""
    stats = {
        "sigma": posterior.sigma,
        "r_squared": problem.r_squared(response, problem.rss(response, slopes)),
        "effective_df": slope_dof + int(problem.layout.intercept),
    }
    centred = problem.centred(response, slopes)
    has_intervals = not math.isnan(posterior.dof)
    return problem.response(centred, stats, posterior=posterior if has_intervals else None)


def _solve_by_qr(
    problem: LeastSquaresProblem, alpha: float, scales: Vector, dof: float
) -> list[ResponseFit]:
    """Fit each response as least squares with an extra row √alpha × scale for each slope.

    The noise variance is estimated as (RSS + penalty) / dof.
    """
    n_slopes = problem.layout.n_slopes
    data = np.hstack([problem.root, problem.targets])
    penalty_rows = math.sqrt(alpha) * scales[:, None] * np.eye(n_slopes, data.shape[1])
    augmented = triangularise(data, penalty_rows)
    factor = augmented[:n_slopes, :n_slopes]
    inverse = invert(factor)
    basis = problem.with_intercept(inverse)
    # With A = XᵀX + P for the penalty matrix P, the trace of A⁻¹XᵀX is p - trace(A⁻¹P).
    slope_dof = n_slopes - alpha * float(scales**2 @ row_squares(inverse))
    responses = []
    for response, column in enumerate(augmented[:, n_slopes:].T):
        slopes = solve(factor, column[:n_slopes])
        posterior = SharedBasis.single(basis, float(np.sum(column[n_slopes:] ** 2)) / dof, dof)
        responses.append(_response_fit(problem, response, slopes, posterior, slope_dof))
    return responses


def _spectrum(problem: LeastSquaresProblem, scales: Vector) -> Spectrum:
    """Diagonalise the problem and its penalty, so that a variance ratio of r is alpha = 1 / r."""
    return diagonalise(problem.root, problem.targets, 1 / scales)


def _solve_by_svd(
    problem: LeastSquaresProblem, alpha: float, scales: Vector, dof: float
) -> list[ResponseFit]:
    """Find the same fit as `_solve_by_qr` for fewer rows than columns, with no square matrix."""
    spectrum = _spectrum(problem, scales)
    ratio = np.array([1 / alpha])
    slope_dof = float(np.sum(spectrum.values**2 / (spectrum.values**2 + alpha)))
    responses = []
    for response in range(problem.targets.shape[1]):
        _, _, misfit, _ = spectrum.shrink(response, ratio)
        noise = (spectrum.rss[response] + misfit) / dof
        z, posterior = mixture_posterior(problem, spectrum, response, ratio, np.ones(1), noise, dof)
        responses.append(_response_fit(problem, response, spectrum.basis @ z, posterior, slope_dof))
    return responses
