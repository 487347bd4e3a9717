"""Choosing ridge regression's alpha by exact leave-one-out error.

A row with residual e and leverage h has the residual e / (1 - h) when it is left out. The sum of
those squared is called PRESS. After one SVD, a pass over the rows gives it at many alphas at once.
"""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from linbayes.common.arrays import Vector, row_squares
from linbayes.core.fits.regression import PenaltyPath
from linbayes.core.inference.leave_one_out import removed_weight
from linbayes.core.methods.penalty import ChosenAlpha
from linbayes.core.solvers.limits import INFINITE_PENALTY, INTERIOR, NO_PENALTY
from linbayes.core.solvers.problem import LeastSquaresProblem
from linbayes.core.solvers.spectrum import Spectrum
from linbayes.core.summaries.blocks import Block, Source
from linbayes.core.summaries.fingerprints import Fingerprints, first_copies

_GRID = 24  # alphas in each pass that narrows the search
_ROUNDING = 1e-8  # of a leave-one-out error, where a weak penalty leaves leverages close to 1
_SMALL_CELLS = 2e6  # rows × rank; larger data gets fewer alphas and fewer passes


def choose_alpha(
    source: Source, problem: LeastSquaresProblem, spectrum: Spectrum, repeated: Fingerprints | None
) -> ChosenAlpha:
    """Find the alpha with the least leave-one-out error, summed over the responses.

    A grid in log alpha is narrowed around its best point, and a parabola gives the last digits.
    The `repeated` rows of a wide table are left out with all their copies.
    """
    eigenvalues = spectrum.values[spectrum.values > 0] ** 2
    if not len(eigenvalues):  # no column varies, so every penalty gives the same fit
        return ChosenAlpha(1.0, None, INTERIOR)
    # The weak end takes under 1e-6 of any direction's fit, and the strong end leaves about 1e-4.
    grid = np.linspace(math.log(eigenvalues.min()) - 14, math.log(eigenvalues.max()) + 9, 8 * _GRID)
    removes_whole_rows = problem.precisions or repeated is not None
    n = max(problem.n, problem.moments.n_rows)
    if repeated is not None:
        source = first_copies(source, repeated, repeated.weights).kept()
        n = len(repeated)
    dof = n - int(problem.layout.intercept)
    if dof <= 1:  # with a row left out, the others can show no slope
        return ChosenAlpha(math.exp(grid[-1]), None, INFINITE_PENALTY)

    centres = problem.centre, _response_means(problem)
    intercept_leverage = 1 / problem.moments.weight if problem.layout.intercept else 0.0
    press_of = partial(_press, *centres, spectrum, intercept_leverage, removes_whole_rows)

    def mean_errors(log_alphas: Vector) -> Vector:
        press: Vector = source.total(partial(press_of, np.exp(log_alphas)))[0]
        return np.where(np.isfinite(press), press, np.inf) / problem.moments.weight

    is_small = problem.moments.n_rows * len(eigenvalues) <= _SMALL_CELLS
    if not is_small:
        grid = _thinned_grid(grid, spectrum, dof)
    errors = mean_errors(grid)
    path = PenaltyPath(np.exp(grid), None, errors)
    if errors[-1] <= errors.min():
        return ChosenAlpha(math.exp(grid[-1]), path, INFINITE_PENALTY)
    if is_small and errors[0] <= errors.min() * (1 + _ROUNDING):
        return ChosenAlpha(math.exp(grid[0]), path, NO_PENALTY)
    weakest = grid[0]
    for _ in range(3 if is_small else 2):
        best = int(np.argmin(errors))
        low, high = grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)]
        if not is_small and high - low < 1.01:
            break
        grid = np.linspace(low, high, _GRID)
        errors = mean_errors(grid)
    limit = NO_PENALTY if grid[np.argmin(errors)] == weakest else INTERIOR
    return ChosenAlpha(_vertex(np.exp(grid), errors), path, limit)


def _response_means(problem: LeastSquaresProblem) -> Vector:
    return np.array([problem.response_mean(i) for i in range(problem.targets.shape[1])])


def _thinned_grid(grid: Vector, spectrum: Spectrum, dof: float) -> Vector:
    """Keep a few of these log alphas, and add five around the best by generalised cross-validation.

    That criterion is RSS / (dof - trace of the slopes' hat matrix)², and needs no rows.
    """
    alphas = np.exp(grid)
    shrunk_away = alphas[:, None] / (spectrum.values**2 + alphas[:, None])  # by alpha and direction
    rss = spectrum.rss.sum() + shrunk_away**2 @ row_squares(spectrum.projections)
    criterion = rss / (dof - (1 - shrunk_away).sum(axis=1)) ** 2
    nearby = np.clip(grid[np.argmin(criterion)] + np.linspace(-1.0, 1.0, 5), grid[0], grid[-1])
    return np.unique(np.concatenate([grid[::_GRID], grid[-1:], nearby]))


def _vertex(alphas: Vector, errors: Vector) -> float:
    """Return the minimum of the parabola through the best alpha and its neighbours, or the best."""
    best = int(np.argmin(errors))
    if 0 < best < len(alphas) - 1 and np.isfinite(errors[best - 1 : best + 2]).all():
        around = slice(best - 1, best + 2)
        quadratic, linear, _ = np.polyfit(
            alphas[around] / alphas[best] - 1, errors[around] - errors[best], 2
        )
        if quadratic > 0:
            return float(alphas[best] * (1 - linear / (2 * quadratic)))
    return float(alphas[best])


def _press(
    centre: Vector,
    response_means: Vector,
    spectrum: Spectrum,
    intercept_leverage: float,
    removes_whole_rows: bool,
    alphas: Vector,
    block: Block,
) -> tuple[Vector]:
    """Return a block's Σ w (e / (1 - h))² at each alpha, summed over the responses.

    For a row with coordinates z in the spectrum's basis, and singular values d, the leverage h is
    intercept_leverage + Σ z² / (d² + alpha), times the weight that is left out. That is the whole
    of the row's weight, or else one count of it.
    """
    inverses = (spectrum.values > 0) / (spectrum.values**2 + alphas[:, None])
    coefficients = [inverses * (spectrum.values * column) for column in spectrum.projections.T]
    press = np.zeros(len(alphas))
    for span, x in block.dense_tiles():
        weight = block.weight_of(span)
        z = ((x - centre) @ spectrum.basis).T
        # These arrays have shape (alphas, rows), and are changed in place to save memory.
        fitted = [of_response @ z for of_response in coefficients]
        one_less_leverage = inverses @ np.square(z, out=z)
        one_less_leverage += intercept_leverage
        one_less_leverage *= -np.transpose(removed_weight(weight, removes_whole_rows))
        one_less_leverage += 1.0
        for response, errors in enumerate(fitted):
            errors -= block.y[span, response] - response_means[response]
            with np.errstate(divide="ignore", invalid="ignore"):
                errors /= one_less_leverage
                press += row_squares(errors) if weight is None else errors**2 @ weight
    return (press,)
