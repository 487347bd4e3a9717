"""Quantiles of a mixture of nearly equal Gaussians, from its Gram-Charlier series.

The series gives the density as φ(z) Σ cₙ Heₙ(z), where φ is the standard normal density and the
Heₙ are the probabilists' Hermite polynomials.
"""

from __future__ import annotations

import numpy as np
from scipy.special import eval_hermitenorm, factorial

from linbayes.common.arrays import Mask, Matrix, Vector

_MOST_TERMS = 30  # of the Gram-Charlier series
_DEGREE = 7  # of the Taylor polynomial that stands for the distribution function near a quantile
_ERROR = 1e-9  # in sds, of the series' last terms; the next are several times smaller


def moved_quantiles(
    means: Matrix, excesses: Matrix, weights: Vector, normal: Vector
) -> tuple[Matrix, Mask]:
    """Return the quantiles of each row's mixture that match the quantiles `normal` of N(0, 1).

    A row's components have these means and the variances 1 + `excesses`, both of shape (rows,
    components). Together they must have mean 0 and variance 1. The result has shape (quantiles,
    rows), and comes with a mask of the rows in which it can be trusted.
    """
    hermite = eval_hermitenorm(np.arange(_MOST_TERMS + _DEGREE), normal[:, None])
    coefficients, error = _gram_charlier(means, excesses, weights, np.abs(hermite).max(axis=0))
    moves = _moves_to_quantiles(coefficients, hermite)
    is_short = np.abs(moves) * np.maximum(np.abs(normal), 2.0)[:, None] < 0.1
    return normal[:, None] + moves, (error < _ERROR) & is_short.all(axis=0)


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
        if n % 2 == 0:
            last_two = np.abs(coefficients[-1]) + np.abs(coefficients[-2])
            error = last_two * hermite_sizes[n - 2 : n].max()
            if n > 2 and error.max() < _ERROR:
                break
    return np.array(coefficients), error


def _moves_to_quantiles(coefficients: Matrix, hermite: Matrix) -> Matrix:
    """Solve F(z + δ) = Φ(z) for δ, for each normal quantile z and each row's mixture F.

    `hermite` holds Heₙ(z) by quantile and n. In the Taylor series of (Φ(z) - F(z + δ)) / φ(z), the
    coefficient of δᵏ is (-1)ᵏ Σ cₙ Heₙ₊ₖ₋₁(z) / k!, with He₋₁ taken as 0. Three steps of Newton's
    method from δ = 0 find its root.
    """
    orders = np.arange(_DEGREE + 1)
    table = np.pad(hermite, ((0, 0), (1, 0)))[:, orders[:, None] + np.arange(len(coefficients))]
    taylor = (table * ((-1.0) ** orders / factorial(orders))[:, None]) @ coefficients
    moves: Matrix = -taylor[:, 0] / taylor[:, 1]
    for _ in range(2):
        # Horner's rule gives the polynomial and its derivative together.
        value, slope = taylor[:, -1], np.zeros(())
        for order in orders[-2::-1]:
            value, slope = value * moves + taylor[:, order], slope * moves + value
        moves -= value / slope
    return moves
