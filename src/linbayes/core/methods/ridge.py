"""Ridge regression, read as the posterior under slopes ~ N(0, σ² / alpha)."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import numpy as np

from linbayes.core.fits.regression import PenaltyPath, RegressionFit, ResponseFit
from linbayes.core.inference.leave_one_out import removed_weight
from linbayes.core.linalg.arrays import Vector, row_squares
from linbayes.core.linalg.factor import invert, solve, triangularise
from linbayes.core.methods.bayes_linear import mixture_spread
from linbayes.core.methods.ols import LeastSquares
from linbayes.core.methods.penalty import (
    PenalisedRegression,
    alpha_sentences,
    column_scales,
    repeats_in_wide_table,
)
from linbayes.core.posterior.shared_basis import SharedBasis
from linbayes.core.solvers.limits import AT_LIMIT, INFINITE_PENALTY, INTERIOR, NO_PENALTY
from linbayes.core.solvers.matrix_free import WideProblem, is_too_wide, ridge_by_passes
from linbayes.core.solvers.problem import Problem
from linbayes.core.solvers.spectrum import Spectrum, diagonalise
from linbayes.core.summaries.blocks import Block, Source
from linbayes.core.summaries.fingerprints import Fingerprints, first_copies, with_fingerprints
from linbayes.core.summaries.layout import Layout
from linbayes.errors import InputError

_GRID = 24
_ROUNDING = 1e-8  # of a leave-one-out error, where a weak penalty leaves leverages close to 1
_ZOOM_CELLS = 2e6  # on data larger than this, one pass and an interpolation choose alpha


@dataclass(frozen=True)
class RidgePenalty(PenalisedRegression):
    def rereads(self) -> bool:
        return self.alpha in ("loo", 0)

    def describe(self, fit: RegressionFit, layout: Layout) -> list[str]:
        stats = [response.stats for response in fit.responses]
        how = "exact leave-one-out" if self.alpha == "loo" else ""
        penalty = alpha_sentences(stats, layout, self.standardized, chosen_by=how)
        return [*penalty, *super().describe(fit, layout)]

    def path(self, fit: RegressionFit, layout: Layout) -> tuple[PenaltyPath, Vector]:
        """From where the penalty starts to matter to where it is all."""
        problem = Problem(fit.require_moments("has no path"), layout)
        spectrum = _spectrum(problem, self._scales(problem))
        squares = spectrum.values[spectrum.values > 0] ** 2
        if not len(squares):
            raise InputError("This fit has no slopes, so it has no path.")
        alphas = np.geomspace(100 * squares.max(), squares.min() / 100, 100)
        slopes = spectrum.shrink(0, 1 / alphas)[0] @ spectrum.basis.T
        return PenaltyPath(alphas, slopes, None), problem.moments.sd[: layout.n_slopes]

    def _scales(self, problem: Problem | WideProblem) -> Vector:
        """Return the scales in the penalty, alpha Σ (scale × slope)²."""
        if self.standardized:
            return column_scales(*problem.column_moments)
        return np.ones(len(problem.centre))

    def fit(self, source: Source, previous: RegressionFit | None = None) -> RegressionFit:
        layout, choose = source.layout, isinstance(self.alpha, str)
        if choose and previous is not None:
            raise InputError('alpha="loo" needs all the rows at once. Refit, or fix alpha.')
        if self.alpha == 0:
            fit = LeastSquares(self.name, row_design=self.row_design).fit(source, previous)
            return replace(self._with_penalty(fit, {self.alpha_name: 0.0}), classical=False)
        if not choose and previous is None and is_too_wide(source):
            wide, alpha = WideProblem.of(source), float(self.alpha)
            fit = ridge_by_passes(wide, alpha * self._scales(wide) ** 2)
            return self._with_penalty(fit, {self.alpha_name: alpha})
        problem, new = with_fingerprints(source, lambda rows: self.summarised(rows, previous))
        repeats = self.with_repeats(source, previous, new, lambda: problem.moments)
        seen = repeats.fingerprints if repeats else None
        repeated = repeats_in_wide_table(seen, layout, self.precisions)
        scales, path, penalty = self._scales(problem), None, {}
        if choose:
            alpha, path, penalty[AT_LIMIT] = _choose(source, problem, scales, repeated)
        else:
            alpha = float(self.alpha)
        solver = _dual if len(problem.root) < layout.n_slopes else _primal
        # The slopes rest on every row, but a repeat adds no degree of freedom to the noise.
        distinct = self.interpolated(repeats, layout) if repeated else None
        dof = (distinct or problem).dimensions
        responses = [replace(r, path=path) for r in solver(problem, alpha, scales, dof or math.nan)]
        if distinct and repeated and dof and not self.precisions:
            responses = [_of_one_copy(response, repeated) for response in responses]
        too_few = None if dof else (distinct or problem).too_few_rows(1)
        fit = problem.result(
            responses,
            [too_few] if too_few else [],
            no_intervals=too_few and too_few.text,
            no_evidence='Ridge reports no evidence. Use model="bayes-linear".',
            repeats=repeats,
        )
        return self._with_penalty(fit, {self.alpha_name: alpha, **penalty})

    def _with_penalty(self, fit: RegressionFit, stats: dict[str, float]) -> RegressionFit:
        responses = (replace(response, stats=stats | response.stats) for response in fit.responses)
        return replace(fit, responses=tuple(responses))


def _of_one_copy(response: ResponseFit, repeated: Fingerprints) -> ResponseFit:
    """Where every row comes k times, the misfit holds each one's noise k times over."""
    posterior = cast(SharedBasis, response.posterior)
    times = max(float(repeated.weights.min()), 1.0)
    posterior = replace(posterior, dispersions=posterior.dispersions / times)
    return replace(response, stats=response.stats | {"sigma": posterior.sigma}, posterior=posterior)


def _response(
    problem: Problem, response: int, slopes: Vector, spread: SharedBasis, used: float
) -> ResponseFit:
    stats = {
        "sigma": spread.sigma,
        "r_squared": problem.r_squared(response, problem.rss(response, slopes)),
        "effective_df": used + problem.layout.intercept,
    }
    known = None if math.isnan(spread.dof) else spread
    return problem.response(problem.centred(response, slopes), stats, posterior=known)


def _primal(problem: Problem, alpha: float, scales: Vector, dof: float) -> list[ResponseFit]:
    n_slopes = problem.layout.n_slopes
    data = np.hstack([problem.root, problem.targets])
    penalty_rows = math.sqrt(alpha) * scales[:, None] * np.eye(n_slopes, data.shape[1])
    full = triangularise(data, penalty_rows)
    inverse = invert(full[:n_slopes, :n_slopes])
    basis = problem.with_intercept(inverse)
    used = n_slopes - alpha * float(scales**2 @ row_squares(inverse))
    responses = []
    for response, column in enumerate(full[:, n_slopes:].T):
        slopes = solve(full[:n_slopes, :n_slopes], column[:n_slopes])
        spread = SharedBasis.single(basis, float(np.sum(column[n_slopes:] ** 2)) / dof, dof)
        responses.append(_response(problem, response, slopes, spread, used))
    return responses


def _spectrum(problem: Problem, scales: Vector) -> Spectrum:
    return diagonalise(problem.root, problem.targets, 1 / scales)


def _dual(problem: Problem, alpha: float, scales: Vector, dof: float) -> list[ResponseFit]:
    spectrum, ratio = _spectrum(problem, scales), np.array([1 / alpha])
    used = float(np.sum(spectrum.values**2 / (spectrum.values**2 + alpha)))
    responses = []
    for response in range(problem.targets.shape[1]):
        noise = (spectrum.rss[response] + spectrum.shrink(response, ratio)[2]) / dof
        z, spread = mixture_spread(problem, spectrum, response, ratio, np.ones(1), noise, dof)
        responses.append(_response(problem, response, spectrum.basis @ z, spread, used))
    return responses


def _choose(
    source: Source, problem: Problem, scales: Vector, repeated: Fingerprints | None
) -> tuple[float, PenaltyPath | None, float]:
    """Find the alpha with the least leave-one-out error, summed over the responses.

    Also return the errors along the way, and whether that alpha is at a limit. The `repeated`
    rows of a wide table are left out with all their copies.
    """
    spectrum = _spectrum(problem, scales)
    squares = spectrum.values[spectrum.values > 0] ** 2
    if not len(squares):  # no column varies, so every penalty gives the same fit
        return 1.0, None, INTERIOR
    # The ends leave all but 1e-6 of every direction's fit, and 1e-4 of any.
    grid = np.linspace(math.log(squares.min()) - 14, math.log(squares.max()) + 9, 8 * _GRID)
    whole_rows, n = problem.precisions, max(problem.n, problem.moments.n_rows)
    if repeated is not None:
        source = first_copies(source, repeated, repeated.weights).kept()
        whole_rows, n = True, len(repeated)
    if n <= 1 + problem.layout.intercept:  # the one row that is left can show no slope
        return math.exp(grid[-1]), None, INFINITE_PENALTY

    def errors_at(log_alphas: Vector) -> Vector:
        sums = partial(_press, problem.centre, _means(problem), spectrum, _lead(problem))
        press: Vector = source.total(partial(sums, whole_rows, np.exp(log_alphas)))[0]
        return np.where(np.isfinite(press), press, np.inf) / problem.moments.weight

    small = problem.moments.n_rows * len(squares) <= _ZOOM_CELLS
    if not small:
        # Generalised cross-validation needs no rows, and tells where to look closely.
        dimensions = n - problem.layout.intercept
        near = grid[np.argmin(_generalised_error(dimensions, spectrum, np.exp(grid)))]
        close = np.clip(near + np.linspace(-1.0, 1.0, 5), grid[0], grid[-1])
        grid = np.unique(np.concatenate([grid[::_GRID], grid[-1:], close]))
    errors = errors_at(grid)
    path = PenaltyPath(np.exp(grid), None, errors)
    if errors[-1] <= errors.min():
        return math.exp(grid[-1]), path, INFINITE_PENALTY
    if small and errors[0] <= errors.min() * (1 + _ROUNDING):
        return math.exp(grid[0]), path, NO_PENALTY
    weakest = grid[0]
    for _ in range(3 if small else 2):
        best = int(np.argmin(errors))
        low, high = grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)]
        if not small and high - low < 1.01:
            break
        grid = np.linspace(low, high, _GRID)
        errors = errors_at(grid)
    limit = NO_PENALTY if grid[np.argmin(errors)] == weakest else INTERIOR
    return _vertex(np.exp(grid), errors), path, limit


def _vertex(alphas: Vector, errors: Vector) -> float:
    """The foot of the parabola through the best point and its neighbours."""
    best = int(np.argmin(errors))
    if 0 < best < len(alphas) - 1 and np.isfinite(errors[best - 1 : best + 2]).all():
        around = slice(best - 1, best + 2)
        bend, slope, _ = np.polyfit(
            alphas[around] / alphas[best] - 1, errors[around] - errors[best], 2
        )
        if bend > 0:
            return float(alphas[best] * (1 - slope / (2 * bend)))
    return float(alphas[best])


def _means(problem: Problem) -> Vector:
    return np.array([problem.response_mean(at) for at in range(problem.targets.shape[1])])


def _lead(problem: Problem) -> float:
    """The leverage that the intercept gives every row."""
    return problem.layout.intercept / problem.moments.weight


def _generalised_error(dimensions: float, spectrum: Spectrum, alphas: Vector) -> Vector:
    lost = alphas[:, None] / (spectrum.values**2 + alphas[:, None])
    rss = spectrum.rss.sum() + lost**2 @ row_squares(spectrum.projections)
    error: Vector = rss / (dimensions - (1 - lost).sum(axis=1)) ** 2
    return error


def _press(
    centre: Vector,
    means: Vector,
    spectrum: Spectrum,
    intercept_leverage: float,
    precisions: bool,
    alphas: Vector,
    block: Block,
) -> tuple[Vector]:
    inverse = (spectrum.values > 0) / (spectrum.values**2 + alphas[:, None])
    paths = [inverse * (spectrum.values * projection) for projection in spectrum.projections.T]
    press = np.zeros(len(alphas))
    for span, x in block.dense_tiles():
        weight = block.weight_of(span)
        z = ((x - centre) @ spectrum.basis).T
        fits = [path @ z for path in paths]
        slack = inverse @ np.square(z, out=z)
        slack += intercept_leverage
        slack *= -np.transpose(removed_weight(weight, precisions))
        slack += 1.0
        for at, errors in enumerate(fits):
            errors -= block.y[span, at] - means[at]
            with np.errstate(divide="ignore", invalid="ignore"):
                errors /= slack
                press += row_squares(errors) if weight is None else errors**2 @ weight
    return (press,)
