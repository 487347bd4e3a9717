"""The log of the gamma function as a jet, in forms that keep their digits at large arguments."""

from __future__ import annotations

import math

import numpy as np
from scipy.special import digamma, gammaln, zeta

from linbayes.common.arrays import Array
from linbayes.core.families.jet import Jet

# Stirling's series is the sum of B(2n) / (2n (2n - 1) x ** (2n - 1)), for Bernoulli's numbers B.
_STIRLING = {1: 1 / 12, 3: -1 / 360, 5: 1 / 1260, 7: -1 / 1680, 9: 1 / 1188, 11: -691 / 360360}
_SERIES_FROM = 10  # from here up, those terms give log Γ to 1e-15
_FEW = 150  # values, below which SciPy's slower functions cost less than the calls of a recurrence


def _stirling_series(inverse: Array, factors: list[float]) -> Array:
    """Sum Stirling's series at x = 1 / `inverse`, with a further factor on each term."""
    square, total = inverse * inverse, np.zeros_like(inverse)
    for coefficient, factor in zip(reversed(_STIRLING.values()), reversed(factors), strict=True):
        total = total * square + coefficient * factor
    return total * inverse


def polygammas(x: Array, count: int) -> list[Array]:
    """Return the first `count` derivatives of log Γ(x), of which there are up to three."""
    if count < 2:
        return [digamma(x)][:count]
    if x.size < _FEW:
        return [digamma(x), zeta(2, x), -2 * zeta(3, x)][:count]
    # Γ(x + 1) = x Γ(x) moves the argument up to where Stirling's series holds.
    squares, cubes = np.zeros_like(x), np.zeros_like(x)
    for shift in range(_SERIES_FROM):
        inverse = 1 / (x + shift)
        square = inverse * inverse
        squares += square
        if count > 2:
            cubes += square * inverse
    inverse = 1 / (x + _SERIES_FROM)
    series = _stirling_series(inverse, [n * (n + 1) for n in _STIRLING])
    derivatives = [digamma(x), squares + inverse * (1 + inverse * (0.5 + series))]
    if count > 2:
        series = _stirling_series(inverse, [n * (n + 1) * (n + 2) for n in _STIRLING])
        derivatives.append(-2 * cubes - inverse**2 * (1 + inverse * (1 + series)))
    return derivatives


def log_gamma(x: Jet) -> Jet:
    return x.chain(gammaln(x.value), *polygammas(x.value, x.order if x.derivatives else 0))


def stirling_remainder(log_x: Jet) -> Jet:
    """Return R(x) = log Γ(x) - (x - 1/2) log x + x - log(2π) / 2, given the jet of log x.

    R(x) is near 1 / (12 x). A density that is written with it has no large terms that cancel as
    its dispersion nears 0.
    """
    logs = np.clip(log_x.value, -600.0, 600.0)
    is_large = logs > math.log(_SERIES_FROM)
    inverse = np.exp(-np.maximum(logs, 0.0))
    logs = np.minimum(logs, math.log(_SERIES_FROM))
    x = np.exp(logs)
    # Each is x d/dx of the one before. They take Γ at x + 1, which is finite as x nears 0.
    derivatives = polygammas(x + 1, log_x.order)
    direct = [gammaln(x + 1) - (x + 0.5) * logs + x - math.log(math.tau) / 2]
    if log_x.order > 0:
        direct.append(x * (derivatives[0] - logs) - 0.5)
    if log_x.order > 1:
        direct.append(direct[1] + 0.5 - x + x**2 * derivatives[1])
    if log_x.order > 2:
        direct.append(direct[2] - x + x**2 * (2 * derivatives[1] + x * derivatives[2]))
    if is_large.any():
        for order, of_small in enumerate(direct):
            series = _stirling_series(inverse, [(-n) ** order for n in _STIRLING])
            direct[order] = np.where(is_large, series, of_small)
    return log_x.chain(*direct)
