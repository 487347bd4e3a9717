"""The search for quantiles of a distribution that is roughly Gaussian on the scale of a link."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from scipy.special import expit, ndtri

from linbayes.common.arrays import Indices, Vector
from linbayes.core.families.jet import Values
from linbayes.core.families.links import Link
from linbayes.core.integration.roots import alike_roots, least_whole

Cdf = Callable[[Vector, Indices], Vector]
"""P(Y ≤ y), from values of y and the rows that they are for."""

_LEAST_COMPLEMENT = 0.01  # a probability that is taken as 1 less another loses at most two digits


def upper_tails(below: Vector, survival: Callable[[Indices], Vector]) -> Vector:
    """Return P(Y > y), from P(Y ≤ y) or, in rows where that would lose digits, from `survival`."""
    above = 1 - below
    if len(far := np.flatnonzero(above < _LEAST_COMPLEMENT)):
        above[far] = survival(far)
    return above


def _normal_scores(cdf: Cdf, y: Vector, rows: Indices) -> Vector:
    """Return Φ⁻¹(P(Y ≤ y)), kept finite. It is nearly straight in link(y), as a secant needs."""
    return np.asarray(ndtri(np.minimum(np.maximum(cdf(y, rows), 1e-300), 1 - 1e-16)))


def continuous_quantiles(cdf: Cdf, link: Link, centre: Vector, sd: Vector, z: Vector) -> Vector:
    """Return each row's quantile at the probability Φ(z).

    `centre` and `sd` are a rough mean and sd of link(Y). They only start and scale the search.
    """

    def response_at(standardised: Vector, rows: Indices | slice) -> Vector:
        eta = centre[rows] + sd[rows] * standardised
        return eta if link.linear else link.inverse(np.maximum(eta, -700.0))

    def miss(standardised: Vector, rows: Indices) -> Vector:
        return _normal_scores(cdf, response_at(standardised, rows), rows) - z[rows]

    return response_at(alike_roots(miss, z, np.array([centre, sd])), slice(None))


def count_quantiles(cdf: Cdf, centre: Vector, sd: Vector, z: Vector, least_sd: Values) -> Vector:
    """Return each row's least count with a probability of at least Φ(z) at or below it.

    `centre` and `sd` are rough ones on the log scale. The search runs in about log(y + 1), where a
    small mean μ shrinks that sd by μ / (1 + μ), though not below `least_sd`.
    """

    def miss(y: Vector, rows: Indices) -> Vector:
        return _normal_scores(cdf, y, rows) - z[rows]

    shrunk_sd = np.maximum(sd * expit(centre), least_sd)
    start = np.logaddexp(centre, -math.log(2)) + shrunk_sd * z
    return least_whole(miss, start, shrunk_sd)
