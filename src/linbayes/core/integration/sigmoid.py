"""Averages of the logistic function over a Gaussian, accurate in both tails at any width."""

from __future__ import annotations

import math
from functools import cache

import numpy as np
from scipy.special import expit, log_expit, log_ndtr, ndtr

from linbayes.common.arrays import Array, Matrix, Vector, log_softmax, log_sum_exp
from linbayes.core.integration.rules import hermite

# A narrow Gaussian is integrated against the logistic function. For a wide one the roles swap:
# E σ(a) = P(t < a) for logistic t, so the Gaussian's distribution function is integrated over t.
_TIGHT, _NARROW = 0.25, 1.5
_FEW, _SOME, _MANY = hermite(7), hermite(16), hermite(32)
_ENOUGH = [(_TIGHT, 7), (0.5, 10), (0.9, 18), (_NARROW, 32)]  # nodes for 1e-9, up to each sd
_WIDEST = np.array([sd for sd, _ in _ENOUGH])
_T = np.arange(-46.0, 30.0, 0.7)
_LOG_T_WEIGHTS = log_softmax(log_expit(_T) + log_expit(-_T))
_VERY_WIDE = 6.0  # an sd past which the integrand in t is so smooth that a short rule serves
_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
# σ(a) ≈ Σ share Φ(a / sd), by least squares on [-16, 0] with the errors weighted by exp(-a / 2).
_PROBITS = [(0.265894, 1.121012), (0.520841, 1.705615), (0.19874, 2.510904), (0.014525, 3.59394)]


def log_mean_sigmoid(mean: Vector, variance: Vector, *, rough: bool = False) -> Matrix:
    """Return three rows: log E σ(a), its derivative in the mean, and minus its second.

    Here a ~ N(mean, variance). The error is about 1e-9, or 1e-6 if `rough`.
    """
    # σ(a) = exp(a) σ(-a) turns the far left tail into a value that is not small.
    far = mean < -variance / 2
    centre = np.where(far, -mean - variance, mean)
    sd = np.sqrt(variance)
    widest = sd.max(initial=0.0)
    exact_rule = _FEW if widest <= _TIGHT else _MANY
    result = _over_gaussian(centre, sd, *(_SOME if rough else exact_rule))
    if widest > _NARROW:
        wide = sd > _NARROW
        result[:, wide] = _over_logistic(centre[wide], sd[wide])
    result[0] += np.where(far, mean + variance / 2, 0.0)
    result[1] = np.where(far, 1 - result[1], result[1])
    return result


def log_mean_sigmoid_alone(mean: Vector, variance: Vector) -> Vector:
    """Return log E σ(a) alone, with no more nodes than each value needs."""
    far, sd = mean < -variance / 2, np.sqrt(variance)
    centre = np.where(far, -mean - variance, mean)
    logs = np.empty(len(mean))
    tiers = _WIDEST.searchsorted(sd)
    (present,) = np.bincount(tiers).nonzero()
    for tier in present:
        rows = slice(None) if len(present) == 1 else np.flatnonzero(tiers == tier)
        if tier == len(_WIDEST):
            logs[rows] = _over_logistic(centre[rows], sd[rows])[0]
            continue
        nodes, weights = hermite(_ENOUGH[tier][1])
        values = np.multiply.outer(-nodes, sd[rows])
        values -= centre[rows]
        np.exp(values, out=values)
        values += 1
        logs[rows] = np.log(weights @ np.reciprocal(values, out=values))
    return logs + np.where(far, mean + variance / 2, 0.0)


def _over_gaussian(mean: Vector, sd: Vector, nodes: Vector, weights: Vector) -> Matrix:
    """Return the rows of `log_mean_sigmoid` by a Gauss-Hermite rule, for a narrow Gaussian."""
    odds_against = np.exp(np.minimum(np.multiply.outer(-nodes, sd) - mean, 300.0))
    p = 1 / (1 + odds_against)
    slope = p * p * odds_against
    total, first = weights @ p, weights @ slope
    second = first - 2 * (weights @ (slope * p))
    first /= total
    return np.array([np.log(total), first, first * first - second / total])


def _over_logistic(mean: Vector, sd: Vector) -> Matrix:
    """Return the rows of `log_mean_sigmoid` as E Φ((mean - t) / sd), over logistic t."""
    result, is_smooth = np.empty((3, len(mean))), sd > _VERY_WIDE
    for rows, rule in (is_smooth, _logistic_rule()), (~is_smooth, (_T, _LOG_T_WEIGHTS)):
        if rows.any():
            result[:, rows] = _by_rule(mean[rows], sd[rows], *rule)
    return result


@cache
def _logistic_rule(count: int = 20) -> tuple[Vector, Vector]:
    """Return Gauss's nodes and log weights for the logistic density, by Golub and Welsch."""
    k = np.arange(1, count)
    nodes, vectors = np.linalg.eigh(np.diag(math.pi * k**2 / np.sqrt(4 * k**2 - 1), -1))
    return nodes, np.log(vectors[0] ** 2)


def _by_rule(mean: Vector, sd: Vector, nodes: Vector, log_weights: Vector) -> Matrix:
    u = (mean[:, None] - nodes) / sd[:, None]
    terms = log_weights + log_ndtr(u)
    top = terms.max(axis=1, keepdims=True)
    log_total = top + np.log(np.exp(terms - top).sum(axis=1, keepdims=True))
    density = np.exp((log_weights - _LOG_ROOT_TWO_PI) - u * u / 2 - log_total)
    first = density.sum(axis=1) / sd
    return np.array([log_total[:, 0], first, first * first + (density * u).sum(axis=1) / sd**2])


def log_mean_power(mean: Vector, variance: Vector, power: Vector) -> Matrix:
    """Return the rows of `log_mean_sigmoid` for σ(a) ** power, as a fractional weight needs."""
    sd = np.sqrt(np.maximum(variance, 1e-12))
    shift = power * variance * expit(-mean)
    ends = np.arcsinh([mean - 8 * sd, np.minimum(mean + shift, np.maximum(mean, 30)) + 8 * sd])
    # Nodes crowd near zero, where the function bends.
    grid = np.linspace(ends[0], ends[1], 200, axis=1)
    a = np.sinh(grid)
    log_weights = np.log(np.cosh(grid) * ((grid[:, 1] - grid[:, 0]) / sd)[:, None])
    log_weights -= ((a - mean[:, None]) / sd[:, None]) ** 2 / 2 + _LOG_ROOT_TWO_PI
    terms = log_weights + power[:, None] * log_expit(a)
    tilted, slope = np.exp(log_softmax(terms)), power[:, None] * expit(-a)
    first = (tilted * slope).sum(axis=1)
    second = (tilted * slope * (slope - expit(a))).sum(axis=1)
    return np.array([log_sum_exp(terms), first, first * first - second])


def rough_mean_sigmoid(mean: Array, variance: Array | float) -> Array:
    """Return E σ(a) to a relative 2e-4, from a mixture of probits. It is quick at any width."""
    tilt = mean + variance / 2
    centre = np.abs(tilt) - variance / 2  # σ(a) = exp(a) σ(-a) brings the far left tail near
    value = np.zeros_like(centre)
    for share, sd in _PROBITS:
        value += share * ndtr(centre / np.sqrt(variance + sd * sd))
    return value * np.exp(np.minimum(tilt, 0.0))


def rough_sigmoid_terms(mean: Vector, variance: Vector) -> tuple[Vector, Vector]:
    """Return `rough_mean_sigmoid` and its derivative in the mean."""
    tilt = mean + variance / 2
    far = tilt < 0
    centre = np.where(far, -mean - variance, mean)
    value, slope = np.zeros((2, *mean.shape))
    for share, sd in _PROBITS:
        inverse = 1 / np.sqrt(variance + sd * sd)
        u = centre * inverse
        value += share * ndtr(u)
        slope += share * inverse * np.exp(-u * u / 2 - _LOG_ROOT_TWO_PI)
    factor = np.exp(np.minimum(tilt, 0.0))
    return factor * value, factor * np.where(far, value - slope, slope)
