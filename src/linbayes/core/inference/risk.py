"""This module finds the Bayes risk of Gaussian classes: the mean cost of the best possible rule.

For two classes the log odds is a quadratic form in a Gaussian, whose distribution gives the risk to
many digits. For more classes the risk is sampled.
"""

from __future__ import annotations

import math
import warnings
from dataclasses import replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, ndtri

from linbayes.common import checks
from linbayes.common.arrays import Matrix, Vector
from linbayes.core.decision.loss import least_risk
from linbayes.core.fits.densities import GaussianFit
from linbayes.core.inference.boundary import Canonical, canonical, quadratic_roots
from linbayes.core.integration.points import halton
from linbayes.core.summaries.blocks import Block
from linbayes.errors import ConvergenceWarning

_REPLICATES = 8  # independent randomisations of the points, whose scatter gives the error
_MOST_CELLS = 2**23  # points × columns in one of them: 64 MB


def bayes_risk(fit: GaussianFit, table: Matrix, tol: float) -> float:
    """Return the Bayes risk under a loss `table`, (classes, actions), were the fit the truth.

    Any tuned power and offsets are dropped, since true densities need none. Sampling goes on until
    its error is within `tol` times the range of the costs.
    """
    tol = checks.number("tol", tol, strict=True)
    fit = replace(fit, tuning=None)
    live = np.flatnonzero(fit.class_priors)
    if len(live) == 1:
        return float(table[live[0]].min())
    if len(live) == 2:
        return _two_classes(fit, int(live[0]), int(live[1]), table[live])
    return _by_sampling(fit, table, tol)


def _two_classes(fit: GaussianFit, a: int, b: int, table: Matrix) -> float:
    """Return the Bayes risk of the classes a and b, whose costs are the two rows of `table`.

    Each action is best on an interval of the log odds of a. The risk sums each class's mass in each
    interval, times its prior and that action's cost.
    """
    # Two actions tie where the odds of a are -(their gap in cost in b) / (their gap in a).
    gaps_in_a, gaps_in_b = table[:, :, None] - table[:, None, :]
    crossing = gaps_in_a * gaps_in_b < 0
    cuts = np.unique(np.log(-gaps_in_b[crossing] / gaps_in_a[crossing]))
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
    mass_a = np.diff([0.0, *(_form_cdf(in_a, cut) for cut in cuts), 1.0])
    mass_b = -np.diff([1.0, *(_form_cdf(in_b, -cut) for cut in cuts), 0.0])
    costs = np.array([mass_a @ table[0, actions], mass_b @ table[1, actions]])
    return float(fit.class_priors[[a, b]] @ costs)


def _form_cdf(form: Canonical, cut: float) -> float:
    """Return P(Σ squares z² + Σ linear z + constant < cut), for standard normal z.

    A linear form is Gaussian, and a form in one z has two roots. Any other is a generalised
    chi-squared variable, and is inverted numerically.
    """
    squares, linear, constant = form.squares, form.linear, form.constant - cut
    if not squares.any():
        return float(ndtr(-constant / np.linalg.norm(linear)))
    used = np.flatnonzero((squares != 0) | (linear != 0))
    if len(used) > 1:
        return _invert_characteristic(squares[used], linear[used], constant)
    roots = quadratic_roots(squares[used[0]], linear[used[0]], constant)
    if not len(roots):
        return float(squares[used[0]] < 0)
    # By symmetry the roots may be mirrored into the lower tail, where Φ keeps its digits.
    low, high = roots if roots.sum() < 0 else -roots[::-1]
    return float(ndtr(high) - ndtr(low) if squares[used[0]] > 0 else ndtr(low) + ndtr(-high))


def _invert_characteristic(squares: Vector, linear: Vector, constant: float) -> float:
    """Return P(Q < 0) for Q = Σ a z² + Σ b z + c, by Gil-Pelaez's inversion formula.

    The arguments are a, b and c. With φ the characteristic function of Q,

        P(Q < 0) = 1/2 - (1/π) ∫ Im φ(t) / t dt, over t > 0,
        log φ(t) = i t c - Σ [log(1 - 2 i t a) + t² b² / (1 - 2 i t a)] / 2.

    The integral is taken over panels that double in length. The integrand ends as a power of t
    times one oscillation, so fading it out smoothly over many periods leaves an error that is
    exponentially small.
    """
    sd = math.sqrt(2 * squares @ squares + linear @ linear)
    squares, linear, constant = squares / sd, linear / sd, constant / sd
    mean = constant + squares.sum()
    if abs(mean) > 40:
        return float(mean < 0)
    nodes, weights = np.polynomial.legendre.leggauss(24)

    def log_characteristic(t: Vector) -> NDArray[np.complex128]:
        denominator = 1 - 2j * t[:, None] * squares
        terms = -np.log(denominator) / 2 - (t[:, None] * linear) ** 2 / (2 * denominator)
        return np.asarray(1j * t * constant + terms.sum(axis=1))

    def panel(low: float, high: float, *, fade: bool) -> float:
        """Integrate from low to high, with one Gauss-Legendre rule for about two periods."""
        probe = np.linspace(low, high, 17)
        turns = np.abs(np.diff(log_characteristic(probe).imag)).sum() / (2 * math.pi)
        edges = np.linspace(low, high, int(min(turns, 1e5) / 2) + 4)
        total = 0.0
        for left, right in pairwise(edges):
            t = (left + right) / 2 + (right - left) / 2 * nodes
            values = np.exp(log_characteristic(t)).imag / t
            if fade:
                values *= ndtr(7 - 14 * (t - low) / (high - low))
            total += (right - left) / 2 * float(weights @ values)
        return total

    total = panel(0.0, 1.0, fade=False)
    low = 1.0
    previous = math.inf
    for _ in range(60):
        estimate = total + panel(low, 2 * low, fade=True)
        ends = log_characteristic(np.array([low, 2 * low]))
        oscillating = abs(np.diff(ends.imag)[0]) > 100
        if ends.real[0] < -25 or (oscillating and abs(estimate - previous) < 1e-10):
            break
        total += panel(low, 2 * low, fade=False)
        low *= 2
        previous = estimate
    return min(max(0.5 - estimate / math.pi, 0.0), 1.0)


def _by_sampling(fit: GaussianFit, table: Matrix, tol: float) -> float:
    """Estimate the Bayes risk by randomised quasi-Monte Carlo, with Halton points in each class.

    The points are quadrupled until three standard errors are within `tol` times the range of the
    costs, or else it warns.
    """
    canonical(fit, 0, 1, 0.0)  # refuses a Student-t predictive
    n_columns = fit.means.shape[1]
    n_points = 2**11
    while True:
        estimates = []
        for seed in range(_REPLICATES):
            z = ndtri(halton(n_points, n_columns, seed))
            class_risks = []
            for k, mean in enumerate(fit.means):
                proba = np.exp(fit.predict(Block.of(mean + z @ fit.factor(k))))
                class_risks.append(least_risk(proba, table)[1].mean())
            estimates.append(fit.class_priors @ class_risks)
        error = 3 * float(np.std(estimates, ddof=1)) / math.sqrt(_REPLICATES)
        if error <= tol * float(np.ptp(table)):
            break
        if 4 * n_points * n_columns > _MOST_CELLS:
            text = f"The Bayes risk is only known to within {error:.1e}. Ask for a larger tol."
            warnings.warn(text, ConvergenceWarning, stacklevel=3)
            break
        n_points *= 4
    return float(np.mean(estimates))
