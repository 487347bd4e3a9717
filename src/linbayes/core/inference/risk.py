"""The Bayes risk of Gaussian classes: what the best possible rule would cost on average."""

from __future__ import annotations

import math
import warnings
from dataclasses import replace
from itertools import pairwise

import numpy as np
from scipy.special import ndtr, ndtri

from linbayes.core.common import checks
from linbayes.core.decision.loss import least_risk
from linbayes.core.fits.densities import GaussianFit
from linbayes.core.inference.boundary import Canonical, canonical, quadratic_roots
from linbayes.core.integration.points import halton
from linbayes.core.linalg.arrays import Matrix, Vector
from linbayes.core.summaries.blocks import Block
from linbayes.errors import ConvergenceWarning

_REPLICATES = 8
_MOST_CELLS = 2**23


def bayes_risk(fit: GaussianFit, table: Matrix, tol: float) -> float:
    """Return the least risk among the fitted Gaussians themselves, which need no power."""
    tol, fit = checks.number("tol", tol, strict=True), replace(fit, tuning=None)
    live = np.flatnonzero(fit.class_priors)
    if len(live) == 1:
        return float(table[live[0]].min())
    if len(live) == 2:
        return _two_classes(fit, int(live[0]), int(live[1]), table[live])
    return _by_sampling(fit, table, tol)


def _two_classes(fit: GaussianFit, a: int, b: int, table: Matrix) -> float:
    """Each action is best on an interval of the log odds, whose law is known in each class."""
    first, second = table[:, :, None] - table[:, None, :]
    crossing = first * second < 0
    cuts = np.unique(np.log(-second[crossing] / first[crossing]))
    if not len(cuts):
        return float((fit.class_priors[[a, b]] @ table).min())
    inside = np.concatenate([cuts[:1] - 1, (cuts[1:] + cuts[:-1]) / 2, cuts[-1:] + 1])
    actions = least_risk(1 / (1 + np.exp(np.outer(inside, [-1, 1]))), table)[0]
    changes = np.flatnonzero(np.diff(actions))
    cuts, actions = cuts[changes], actions[np.append(changes, -1)]
    log_odds = math.log(fit.class_priors[a] / fit.class_priors[b])
    in_a, in_b = canonical(fit, a, b, log_odds), canonical(fit, b, a, -log_odds)
    if not (in_a.squares.any() or in_a.linear.any()):
        return float((fit.class_priors[[a, b]] @ table).min())
    mass_a = np.diff([0.0, *(_below(in_a, cut) for cut in cuts), 1.0])
    mass_b = -np.diff([1.0, *(_below(in_b, -cut) for cut in cuts), 0.0])
    costs = np.array([mass_a @ table[0, actions], mass_b @ table[1, actions]])
    return float(fit.class_priors[[a, b]] @ costs)


def _below(form: Canonical, cut: float) -> float:
    """P(form < cut), for standard normal z."""
    squares, linear, constant = form.squares, form.linear, form.constant - cut
    if not squares.any():
        return float(ndtr(-constant / np.linalg.norm(linear)))
    used = np.flatnonzero((squares != 0) | (linear != 0))
    if len(used) > 1:
        return _invert_characteristic(squares[used], linear[used], constant)
    roots = quadratic_roots(squares[used[0]], linear[used[0]], constant)
    if not len(roots):
        return float(squares[used[0]] < 0)
    low, high = roots if roots.sum() < 0 else -roots[::-1]
    return float(ndtr(high) - ndtr(low) if squares[used[0]] > 0 else ndtr(low) + ndtr(-high))


def _invert_characteristic(squares: Vector, linear: Vector, constant: float) -> float:
    """Gil-Pelaez's inversion, by Gauss-Legendre panels, with a smooth cut-off for the slow tail.

    The integrand ends as a power of t times one oscillation, so fading it out over many periods
    leaves an error that is exponentially small.
    """
    sd = math.sqrt(2 * squares @ squares + linear @ linear)
    squares, linear, constant = squares / sd, linear / sd, constant / sd
    mean = constant + squares.sum()
    if abs(mean) > 40:
        return float(mean < 0)
    nodes, weights = np.polynomial.legendre.leggauss(24)

    def log_characteristic(t: Vector) -> np.ndarray:
        bend = 1 - 2j * t[:, None] * squares
        terms = -np.log(bend) / 2 - (t[:, None] * linear) ** 2 / (2 * bend)
        return np.asarray(1j * t * constant + terms.sum(axis=1))

    def panel(low: float, high: float, fade: bool) -> float:
        probe = np.linspace(low, high, 17)
        turns = np.abs(np.diff(log_characteristic(probe).imag)).sum() / (2 * math.pi)
        edges = np.linspace(low, high, int(min(turns, 1e5) / 2) + 4)
        total = 0.0
        for left, right in pairwise(edges):
            t = (left + right) / 2 + (right - left) / 2 * nodes
            values = np.exp(log_characteristic(t)).imag / t
            values *= ndtr(7 - 14 * (t - low) / (high - low)) if fade else 1.0
            total += (right - left) / 2 * float(weights @ values)
        return total

    total, low, last = panel(0.0, 1.0, False), 1.0, math.inf
    for _ in range(60):
        estimate = total + panel(low, 2 * low, True)
        ends = log_characteristic(np.array([low, 2 * low]))
        oscillating = abs(np.diff(ends.imag)[0]) > 100
        if ends.real[0] < -25 or (oscillating and abs(estimate - last) < 1e-10):
            break
        total, low, last = total + panel(low, 2 * low, False), 2 * low, estimate
    return min(max(0.5 - estimate / math.pi, 0.0), 1.0)


def _by_sampling(fit: GaussianFit, table: Matrix, tol: float) -> float:
    """The mean least risk over randomised Halton points, until three errors are below tol."""
    size, n, scale = fit.means.shape[1], 2**11, float(np.ptp(table))
    canonical(fit, 0, 1, 0.0)  # refuses a Student-t predictive
    while True:
        estimates = []
        for seed in range(_REPLICATES):
            z = ndtri(halton(n, size, seed))
            risks = [
                least_risk(np.exp(fit.predict(Block.of(mean + z @ fit.factor(at)))), table)[
                    1
                ].mean()
                for at, mean in enumerate(fit.means)
            ]
            estimates.append(fit.class_priors @ risks)
        error = 3 * float(np.std(estimates, ddof=1)) / math.sqrt(_REPLICATES)
        if error <= tol * scale:
            break
        if 4 * n * size > _MOST_CELLS:
            text = f"The Bayes risk is only known to within {error:.1e}. Ask for a larger tol."
            warnings.warn(text, ConvergenceWarning, stacklevel=3)
            break
        n *= 4
    return float(np.mean(estimates))
