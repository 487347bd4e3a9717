"""Keeping a slope that stands out from the rest out of the scale that they share.

One scale for a real effect and many null ones pulls the real one far towards zero.
"""

from __future__ import annotations

import math

import numpy as np

from linbayes.common.arrays import Array, log_sum_exp
from linbayes.core.priors.default import SLOPE_SD
from linbayes.core.solvers.problem import LeastSquaresProblem
from linbayes.core.solvers.spectrum import Spectrum, diagonalise

_LOG_TAUS = np.arange(-7.0, 5.0, 0.2)  # a coarse grid for the shared scale, enough to compare by
_LOG_ODDS = 1.0  # against there being one more slope that stands out
_MOST_APART = 10  # each costs a decomposition
_ROWS_FOR_EACH = 5  # that is set apart


def with_outstanding_apart(
    problem: LeastSquaresProblem,
    root: Array,
    spectrum: Spectrum,
    response: int,
    sigma: float | None,
) -> Spectrum:
    """Return the spectrum of the prior `root`, widened where a slope stands out, one at a time."""
    widths = np.ones(root.shape[-1])
    for _ in range(min(_MOST_APART, int(problem.dimensions / _ROWS_FOR_EACH))):
        if (best := _most_outstanding(problem, spectrum, response, sigma)) is None:
            break
        coordinate, width = best
        widths[coordinate] *= width
        spectrum = diagonalise(problem.root, problem.targets, root * widths)
    return spectrum


def _most_outstanding(
    problem: LeastSquaresProblem, spectrum: Spectrum, response: int, sigma: float | None
) -> tuple[int, float] | None:
    """Return the coordinate that gains most from the weak prior, and the factor that gives it one.

    With K = I + τ²DD' for the design D, more variance v for a column d adds log(1 + vq) to log |K|
    and takes vs² / (1 + vq) from the misfit, where s = d'K⁻¹y and q = d'K⁻¹d (Tipping and Faul).
    Arrays are (values of τ, coordinates).
    """
    ratios = np.exp(2 * _LOG_TAUS)
    dof = problem.dimensions
    values = spectrum.values
    total = problem.total_squares(response)
    if not total or not values.any():
        return None
    means, variances, excess, log_determinant = spectrum.shrink(response, ratios)
    scores = (means / ratios[:, None]) @ spectrum.axes.T
    information = (variances / ratios[:, None] * values**2) @ spectrum.axes.T**2
    misfit = (spectrum.rss[response] + excess)[:, None]
    # The weak prior's sd is 2.5 sd(y), and here its unit is σ.
    added = SLOPE_SD**2 * total / (misfit if sigma is None else dof * sigma**2)
    explained = added * scores**2 / (1 + added * information)

    def log_likelihood(squares: Array) -> Array:
        return -dof / 2 * np.log(squares) if sigma is None else -squares / (2 * sigma**2)

    common = (_LOG_TAUS - np.log1p(ratios) - log_determinant / 2)[:, None]
    shared = log_sum_exp((common + log_likelihood(misfit)).T)[0]
    apart = common + log_likelihood(np.maximum(misfit - explained, 1e-12 * misfit))
    apart -= np.log1p(added * information) / 2
    evidences = log_sum_exp(apart.T)
    best = int(evidences.argmax())
    if evidences[best] - shared < math.log(len(evidences)) + _LOG_ODDS:
        return None
    weights = np.exp(apart[:, best] - evidences[best])
    return best, math.exp(weights @ np.log1p(np.ravel(added) / ratios) / 2)
