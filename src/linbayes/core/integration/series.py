"""Quantiles of a mixture of nearly equal Gaussians, from its Gram-Charlier series.

The series gives the density as φ(z) Σ cₙ Heₙ(z), where φ is the standard normal density and the
Heₙ are the probabilists' Hermite polynomials.
"""

from __future__ import annotations

from functools import cache, lru_cache

import numpy as np
from scipy.special import eval_hermitenorm, factorial

from linbayes.common.arrays import Array, Mask, Matrix, Vector

_MOST_TERMS = 30  # of the Gram-Charlier series
_DEGREE = 7  # of the Taylor polynomial that stands for the distribution function near a quantile
_ERROR = 1e-9  # in sds, of the series' last terms; the next are several times smaller
_FEW_CELLS = 100  # rows times components, up to which a loop over the terms is mostly overhead


def moved_quantiles(
    means: Matrix, excesses: Matrix, weights: Vector, normal: Vector
) -> tuple[Matrix, Mask]:
    """Return the quantiles of each row's mixture that match the quantiles `normal` of N(0, 1).

    A row's components have these means and the variances 1 + `excesses`, both of shape (rows,
    components). Together they must have mean 0 and variance 1. The result has shape (quantiles,
    rows), and comes with a mask of the rows in which it can be trusted.
    """
    sizes, table = _tables(tuple(normal.tolist()))
    series = _all_terms if means.size <= _FEW_CELLS else _gram_charlier
    coefficients, error = series(means, excesses, weights, sizes)
    moves = _roots_near_zero(table[:, :, : len(coefficients)] @ coefficients)
    is_short = np.abs(moves) * np.maximum(np.abs(normal), 2.0)[:, None] < 0.1
    return normal[:, None] + moves, (error < _ERROR) & is_short.all(axis=0)


@lru_cache(maxsize=16)
def _tables(normal: tuple[float, ...]) -> tuple[Vector, Array]:
    """Return the largest |Heₙ(z)| over these quantiles z, and what takes the cₙ to a polynomial.

    In the Taylor series of (Φ(z) - F(z + δ)) / φ(z), for the mixture's distribution function F,
    the coefficient of δᵏ is (-1)ᵏ Σ cₙ Heₙ₊ₖ₋₁(z) / k!, with He₋₁ taken as 0. The table has the
    shape (k, quantiles, n).
    """
    hermite = eval_hermitenorm(np.arange(_MOST_TERMS + _DEGREE), np.array(normal)[:, None])
    orders = np.arange(_DEGREE + 1)
    table = np.pad(hermite, ((0, 0), (1, 0)))[:, orders[:, None] + np.arange(_MOST_TERMS)]
    table *= ((-1.0) ** orders / factorial(orders))[:, None]
    return np.abs(hermite).max(axis=0), np.ascontiguousarray(table.swapaxes(0, 1))


def _gram_charlier(
    means: Matrix, excesses: Matrix, weights: Vector, hermite_sizes: Vector
) -> tuple[Matrix, Vector]:
    """Return the cₙ, with shape (terms, rows), and the size of each row's last two terms.

    A component's cₙ are the Taylor coefficients of exp(mean t + excess t² / 2). They obey
    n cₙ = mean cₙ₋₁ + excess cₙ₋₂, and the mixture's are their weighted average.
    """
    older, newer = np.ones_like(means), np.copy(means)
    coefficients = [np.ones(len(means)), np.zeros(len(means))]
    for n in range(2, _MOST_TERMS):
        # The new term overwrites the older one, which spares an allocation.
        older *= excesses
        older += means * newer
        older *= 1 / n
        older, newer = newer, older
        coefficients.append(newer @ weights)
        if n % 2 == 0 and n > 2:
            last_two = np.abs(coefficients[-1]) + np.abs(coefficients[-2])
            error = last_two * max(hermite_sizes[n - 2], hermite_sizes[n - 1])
            if error.max() < _ERROR:
                break
    return np.array(coefficients), error


@cache
def _term_table() -> Matrix:
    """Return what takes each meanʲ excessᵏ to cₙ, which is 1 / (j! k! 2ᵏ) where n = j + 2 k."""
    j, k = np.indices((_MOST_TERMS, _MOST_TERMS // 2)).reshape(2, -1)
    is_in_term = j + 2 * k == np.arange(_MOST_TERMS)[:, None]
    return np.asarray(is_in_term / (factorial(j) * factorial(k) * 2.0**k))


def _all_terms(
    means: Matrix, excesses: Matrix, weights: Vector, hermite_sizes: Vector
) -> tuple[Matrix, Vector]:
    """Return the same, with every term at once from the components' powers."""
    powers = np.empty((2, *means.shape, _MOST_TERMS))
    powers[0], powers[1] = means[..., None], excesses[..., None]
    powers[0, ..., 0], powers[1, ..., 0] = weights, 1.0
    of_means, of_excesses = np.multiply.accumulate(powers, axis=3)
    moments = of_means.swapaxes(1, 2) @ of_excesses[..., : _MOST_TERMS // 2]
    coefficients = _term_table() @ moments.reshape(len(means), -1).T
    return coefficients, hermite_sizes[_MOST_TERMS - 3 : _MOST_TERMS - 1] @ abs(coefficients[-2:])


def _roots_near_zero(taylor: Array) -> Matrix:
    """Return the roots that three steps of Newton's method reach from 0.

    The polynomials' coefficients are on the first axis, lowest first, and there are eight.
    """
    derivative = taylor[1:] * np.arange(1.0, len(taylor))[:, None, None]
    roots: Matrix = -taylor[0] / taylor[1]
    powers = np.ones_like(taylor)
    for _ in range(2):
        powers[1] = roots
        for known in 2, 4:  # each step doubles the powers that are known
            np.multiply(powers[:known], powers[known - 1] * roots, out=powers[known : 2 * known])
        value = np.einsum("kqr,kqr->qr", taylor, powers)
        roots -= value / np.einsum("kqr,kqr->qr", derivative, powers[:-1])
    return roots
