"""The log of the gamma function as a jet, in forms that keep their digits at large arguments."""

from __future__ import annotations

import math
from functools import cache

import numpy as np
from scipy.special import digamma, gammaln, zeta

from linbayes.common.arrays import Array
from linbayes.core.families.jet import Jet
from linbayes.core.integration.interpolation import Table

# Stirling's series is the sum of B(2n) / (2n (2n - 1) x ** (2n - 1)), for Bernoulli's numbers B.
_STIRLING = {1: 1 / 12, 3: -1 / 360, 5: 1 / 1260, 7: -1 / 1680, 9: 1 / 1188, 11: -691 / 360360}
_SERIES_FROM = 10  # from here up, those terms give log Γ to 1e-15
_FEW_VALUES = 64  # up to which SciPy is quicker than the table
_WIDEST_LOG = 40.0  # beyond it, the remainder is 0 on one side and a line on the other


def _stirling_series(inverse: Array, factors: list[float]) -> Array:
    """Sum Stirling's series at x = 1 / `inverse`, with a further factor on each term."""
    square, total = inverse * inverse, np.zeros_like(inverse)
    for coefficient, factor in zip(reversed(_STIRLING.values()), reversed(factors), strict=True):
        total = total * square + coefficient * factor
    return total * inverse


def _remainders(logs: Array) -> Array:
    """Return Stirling's remainder and its first three derivatives in log x, at these logs."""
    is_large = logs > math.log(_SERIES_FROM)
    inverse = np.exp(-np.maximum(logs, 0.0))
    series = [_stirling_series(inverse, [(-n) ** order for n in _STIRLING]) for order in range(4)]
    logs = np.minimum(logs, math.log(_SERIES_FROM))
    x = np.exp(logs)
    # Each is x d/dx of the one before. They take Γ at x + 1, which is finite as x nears 0.
    derivatives = digamma(x + 1), zeta(2, x + 1), -2 * zeta(3, x + 1)
    value = gammaln(x + 1) - (x + 0.5) * logs + x - math.log(math.tau) / 2
    first = x * (derivatives[0] - logs) - 0.5
    second = first + 0.5 - x + x**2 * derivatives[1]
    third = second - x + x**2 * (2 * derivatives[1] + x * derivatives[2])
    return np.where(is_large, series, [value, first, second, third])


@cache
def _table() -> Table:
    """Tabulate `_remainders`, in pieces so short that it keeps all of their digits."""
    return Table.of(_remainders, -_WIDEST_LOG, _WIDEST_LOG, width=1 / 32, degree=5)


def stirling_remainder(log_x: Jet) -> Jet:
    """Return R(x) = log Γ(x) - (x - 1/2) log x + x - log(2π) / 2, given the jet of log x.

    R(x) is near 1 / (12 x). A density that is written with it has no large terms that cancel as
    its dispersion nears 0.
    """
    value, *derivatives = _table().at(log_x.value, 1 + log_x.order)
    return log_x.chain(value - np.minimum(log_x.value + _WIDEST_LOG, 0.0) / 2, *derivatives)


def polygammas(x: Array, count: int) -> list[Array]:
    """Return the first `count` derivatives of log Γ(x), up to three, sooner than SciPy does."""
    if np.size(x) <= _FEW_VALUES:
        return [digamma(x), *(sign * zeta(n, x) for n, sign in ((2, 1), (3, -2))[: count - 1])]
    logs = np.log(x)
    _, first, *others = _table().at(logs, 1 + count)
    derivatives = [logs + (first - 0.5) / x]
    if count > 1:
        derivatives.append((others[0] - first + 0.5 + x) / x**2)
    if count > 2:
        derivatives.append((others[1] - 3 * others[0] + 2 * first - 1 - x) / (x * x * x))
    return derivatives
