"""The inverse of each link, averaged over the Gaussian effect of a new group."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Mapping
from functools import cache

import numpy as np
from scipy.special import gammaln

from linbayes.common.arrays import Vector
from linbayes.core.families.cloglog import ERROR_WEIGHTS, ERRORS
from linbayes.core.families.edges import Edged
from linbayes.core.families.links import Link
from linbayes.export import tree
from linbayes.export.tree import Expression, call, shared, where
from linbayes.model.exporting.predictors import Gaussian

_HERMITE_NODES = 32
_STIRLING_FROM = 10


@cache
def _probit_mixture() -> tuple[Vector, Vector]:
    """Return the sds s and the weights w for which σ(x) = Σ w Φ(x / s), to within 1e-8.

    A logistic variable is a Gaussian one times twice a variable of Kolmogorov's distribution. This
    is the trapezoid rule in the log of that.
    """
    k, j = np.exp(np.arange(-1.3, 1.3, 0.17)), np.arange(1, 60)[:, None]
    weights = k**2 * ((-1.0) ** (j - 1) * j**2 * np.exp(-2 * (j * k) ** 2)).sum(axis=0)
    return 2 * k, weights / weights.sum()


def _if_new(
    eta: Gaussian,
    known: Callable[[Expression], Expression],
    new: Callable[[Expression, Expression], Expression],
) -> Expression:
    if eta.variance.equals(0):
        return known(eta.mean)
    mean, variance = map(shared, eta)
    return where(call(">", variance, 0), new(mean, variance), known(mean))


def _mean_logistic(mean: Expression, variance: Expression) -> Expression:
    return tree.total(
        weight * call("normal_cdf", mean / tree.sqrt(variance + sd**2))
        for sd, weight in zip(*_probit_mixture(), strict=True)
    )


def averaged(function: Callable[[Expression], Expression], eta: Gaussian) -> Expression:
    """Average any function of a predictor, by Gauss-Hermite quadrature."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(_HERMITE_NODES)

    def by_quadrature(mean: Expression, variance: Expression) -> Expression:
        sd, pairs = tree.sqrt(variance), zip(nodes, weights / weights.sum(), strict=True)
        return tree.total(weight * function(shared(mean + node * sd)) for node, weight in pairs)

    return _if_new(eta, lambda mean: function(shared(mean)), by_quadrature)


def _cloglog(eta: Expression) -> Expression:
    """Return 1 - exp(-exp(η)), by a series where that would cancel."""
    hazard = tree.exp(eta)
    series = tree.polynomial(hazard, [0, 1, -1 / 2, 1 / 6])
    return where(call("<", hazard, 1e-4), series, 1 - tree.exp(-hazard))


def _mean_cloglog(eta: Gaussian) -> Expression:
    """Average over η if it is narrow, and otherwise over the latent error."""
    if eta.variance.equals(0):
        return _cloglog(shared(eta.mean))
    mean, variance = map(shared, eta)
    sd, rule = tree.sqrt(variance), zip(ERRORS, ERROR_WEIGHTS, strict=True)
    of_wide = tree.total(weight * call("normal_cdf", (mean - error) / sd) for error, weight in rule)
    return where(call(">", variance, 1), of_wide, averaged(_cloglog, Gaussian(mean, variance)))


def _mean_above_zero(mean: Expression, variance: Expression) -> Expression:
    """Return E max(η, 0)."""
    sd = tree.sqrt(variance)
    z = shared(mean / sd)
    return mean * call("normal_cdf", z) + sd * tree.exp(z * z / -2) / math.sqrt(math.tau)


def _mean_within_one(mean: Expression, variance: Expression) -> Expression:
    both = _mean_above_zero(mean, variance) - _mean_above_zero(shared(mean - 1), variance)
    return tree.clip(both, 0, 1)


def _mean_capped_exp(mean: Expression, variance: Expression) -> Expression:
    """Return E min(exp(η), 1)."""
    sd = tree.sqrt(variance)
    below = tree.exp(mean + variance / 2) * call("normal_cdf", -(mean + variance) / sd)
    return below + call("normal_cdf", mean / sd)


MEANS: Mapping[str, Callable[[Gaussian], Expression]] = {
    "identity": lambda eta: eta.mean,
    "log": lambda eta: tree.exp(eta.mean + eta.variance / 2),
    "logit": lambda eta: _if_new(eta, tree.logistic, _mean_logistic),
    "probit": lambda eta: call("normal_cdf", eta.mean / tree.sqrt(1 + eta.variance)),
    "cloglog": _mean_cloglog,
}
"""The mean of each link's inverse, by the link's name."""


def mean_under(link: Link, eta: Gaussian) -> Expression:
    """Return the mean of a link's inverse, which stays at its end past any edge."""
    if not isinstance(link, Edged):
        return MEANS[link.name](eta)
    if link.name == "log":
        return _if_new(eta, lambda x: tree.exp(x, 0.0), _mean_capped_exp)
    if math.isfinite(link.edges[1]):
        return _if_new(eta, lambda x: tree.clip(x, 0, 1), _mean_within_one)
    return _if_new(eta, lambda x: tree.clip(x, 0, sys.float_info.max), _mean_above_zero)


def log_factorial(x: Expression) -> Expression:
    """Return log Γ(1 + x) for x from 0 up, by Stirling's series at a larger argument."""
    if x.is_constant:
        return tree.constant(gammaln(1 + x.value))
    x = shared(x)
    z = x + _STIRLING_FROM
    series = tree.polynomial(1 / (z * z), [1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188]) / z
    steps = (-tree.log(x + step) for step in range(1, _STIRLING_FROM))
    return tree.total([(z - 0.5) * tree.log(z) - z, math.log(math.tau) / 2, series, *steps])


def truncated_mean(dispersion: Expression, eta: Expression) -> Expression:
    """Return the mean of a count that is above 0. A dispersion of 0 makes it Poisson's.

    With q = -log P(0), that is μ / (1 - exp(-q)). Series take over where digits would cancel.
    """
    mean = tree.exp(eta)
    share = tree.constant(1)  # q / μ
    if not dispersion.equals(0):
        y = shared(dispersion * mean)
        series = tree.polynomial(y, [1, -1 / 2, 1 / 3])
        share = shared(where(call("<", y, 1e-4), series, tree.log(1 + y) / y))
    q = shared(mean * share)
    series = tree.polynomial(q, [1, 1 / 2, 1 / 12])
    return where(call("<", q, 1e-4), series, q / (1 - tree.exp(-q))) / share
