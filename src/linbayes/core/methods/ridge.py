"""Ridge regression, read as the posterior under slopes ~ N(0, σ² / alpha)."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from linbayes.core.fits.regression import PenaltyPath, RegressionFit, ResponseFit
from linbayes.core.inference.leave_one_out import removed_weight
from linbayes.core.linalg.arrays import Vector, row_squares
from linbayes.core.linalg.factor import invert, solve, triangularise
from linbayes.core.methods.bayes_linear import mixture_spread
from linbayes.core.methods.method import LinearMethod, penalty_sentence
from linbayes.core.methods.ols import LeastSquares
from linbayes.core.posterior.shared_basis import SharedBasis
from linbayes.core.solvers.matrix_free import is_too_wide, ridge_by_passes
from linbayes.core.solvers.problem import Problem
from linbayes.core.solvers.spectrum import Spectrum, diagonalise
from linbayes.core.summaries.blocks import Block, Source
from linbayes.core.summaries.layout import Layout
from linbayes.errors import InputError

_GRID = 24
_ZOOM_CELLS = 2e6  # on data larger than this, one pass and an interpolation choose alpha


@dataclass(frozen=True)
class RidgePenalty(LinearMethod):
    alpha: float | str

    def rereads(self) -> bool:
        return self.alpha in ("loo", 0)

    def describe(self, fit: RegressionFit, layout: Layout) -> list[str]:
        how = ", chosen by exact leave-one-out" if self.alpha == "loo" else ""
        return [penalty_sentence(fit, how), *super().describe(fit, layout)]

    def path(self, fit: RegressionFit, layout: Layout) -> tuple[PenaltyPath, Vector]:
        """From where the penalty starts to matter to where it is all."""
        moments = fit.require_moments("has no path")
        spectrum = _spectrum(Problem(moments, layout))
        squares = spectrum.values[spectrum.values > 0] ** 2
        if not len(squares):
            raise InputError("This fit has no slopes, so it has no path.")
        alphas = np.geomspace(100 * squares.max(), squares.min() / 100, 100)
        slopes = spectrum.shrink(0, 1 / alphas)[0] @ spectrum.basis.T
        return PenaltyPath(alphas, slopes, None), moments.sd[: layout.n_slopes]

    def fit(self, source: Source, previous: RegressionFit | None = None) -> RegressionFit:
        choose = isinstance(self.alpha, str)
        if choose and previous is not None:
            raise InputError('alpha="loo" needs all the rows at once. Refit, or fix alpha.')
        if self.alpha == 0:
            fit = LeastSquares(self.name, self.weight_type).fit(source, previous)
            unpenalised = (replace(r, stats=r.stats | {"alpha": 0.0}) for r in fit.responses)
            return replace(fit, responses=tuple(unpenalised), classical=False)
        if not choose and previous is None and is_too_wide(source):
            return ridge_by_passes(source, float(self.alpha))
        problem = self.summarised(source, previous)
        alpha, path = _choose(source, problem) if choose else (float(self.alpha), None)
        wide = len(problem.root) < source.layout.n_slopes
        responses = (_dual if wide else _primal)(problem, alpha)
        too_few = None if problem.dimensions else problem.too_few_rows(1)
        return problem.result(
            [replace(response, path=path) for response in responses],
            [too_few] if too_few else [],
            no_intervals=too_few and too_few.text,
            no_evidence='Ridge reports no evidence. Use model="bayes-linear".',
        )


def _response(
    problem: Problem, response: int, alpha: float, slopes: Vector, spread: SharedBasis, used: float
) -> ResponseFit:
    stats = {
        "alpha": alpha,
        "sigma": spread.sigma,
        "r_squared": problem.r_squared(response, problem.rss(response, slopes)),
        "effective_df": used + problem.layout.intercept,
    }
    known = spread if problem.dimensions else None
    return problem.response(problem.centred(response, slopes), stats, posterior=known)


def _primal(problem: Problem, alpha: float) -> list[ResponseFit]:
    n_slopes, dof = problem.layout.n_slopes, problem.dimensions or math.nan
    data = np.hstack([problem.root, problem.targets])
    full = triangularise(data, math.sqrt(alpha) * np.eye(n_slopes, data.shape[1]))
    inverse = invert(full[:n_slopes, :n_slopes])
    basis = problem.with_intercept(inverse)
    used = n_slopes - alpha * float(row_squares(inverse).sum())
    responses = []
    for response, column in enumerate(full[:, n_slopes:].T):
        slopes = solve(full[:n_slopes, :n_slopes], column[:n_slopes])
        spread = SharedBasis.single(basis, float(np.sum(column[n_slopes:] ** 2)) / dof, dof)
        responses.append(_response(problem, response, alpha, slopes, spread, used))
    return responses


def _spectrum(problem: Problem) -> Spectrum:
    return diagonalise(problem.root, problem.targets, np.ones(problem.layout.n_slopes))


def _dual(problem: Problem, alpha: float) -> list[ResponseFit]:
    spectrum, dof = _spectrum(problem), problem.dimensions or math.nan
    ratio = np.array([1 / alpha])
    used = float(np.sum(spectrum.values**2 / (spectrum.values**2 + alpha)))
    responses = []
    for response in range(problem.targets.shape[1]):
        noise = (spectrum.rss[response] + spectrum.shrink(response, ratio)[2]) / dof
        z, spread = mixture_spread(problem, spectrum, response, ratio, np.ones(1), noise, dof)
        responses.append(_response(problem, response, alpha, spectrum.basis @ z, spread, used))
    return responses


def _choose(source: Source, problem: Problem) -> tuple[float, PenaltyPath | None]:
    """The alpha with the least leave-one-out error, summed over the responses."""
    spectrum = _spectrum(problem)
    squares = spectrum.values[spectrum.values > 0] ** 2
    if not len(squares) or problem.n <= 1 + problem.layout.intercept:
        return 1.0, None

    def errors_at(log_alphas: Vector) -> Vector:
        sums = partial(_press, problem.centre, _means(problem), spectrum, _lead(problem))
        press: Vector = source.total(partial(sums, problem.precisions, np.exp(log_alphas)))[0]
        return np.where(np.isfinite(press), press, np.inf) / problem.moments.weight

    grid = np.linspace(math.log(squares.min()) - 14, math.log(squares.max()) + 9, 8 * _GRID)
    small = problem.moments.n_rows * len(squares) <= _ZOOM_CELLS
    if not small:
        # Generalised cross-validation needs no rows, and tells where to look closely.
        near = grid[np.argmin(_generalised_error(problem, spectrum, np.exp(grid)))]
        grid = np.unique(np.append(grid[::_GRID], near + np.linspace(-1.0, 1.0, 5)))
    errors = errors_at(grid)
    path = PenaltyPath(np.exp(grid), None, errors)
    for _ in range(3 if small else 2):
        best = int(np.argmin(errors))
        low, high = grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)]
        if not small and high - low < 1.01:
            break
        grid = np.linspace(low, high, _GRID)
        errors = errors_at(grid)
    return _vertex(np.exp(grid), errors), path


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


def _generalised_error(problem: Problem, spectrum: Spectrum, alphas: Vector) -> Vector:
    lost = alphas[:, None] / (spectrum.values**2 + alphas[:, None])
    rss = spectrum.rss.sum() + lost**2 @ row_squares(spectrum.projections)
    error: Vector = rss / (problem.dimensions - (1 - lost).sum(axis=1)) ** 2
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
