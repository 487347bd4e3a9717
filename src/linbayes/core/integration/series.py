"""Quantiles of a mixture of nearly equal Gaussians, from its expansion in Hermite polynomials."""

from __future__ import annotations

import numpy as np
from scipy.special import eval_hermitenorm, factorial

from linbayes.core.linalg.arrays import Mask, Matrix, Vector

_MOST_TERMS, _DEGREE = 30, 7
_ERROR = 1e-9  # in sds, of the last term; the next is several times smaller


def moved_quantiles(
    means: Matrix, excesses: Matrix, weights: Vector, normal: Vector
) -> tuple[Matrix, Mask]:
    """Where these quantiles of N(0, 1) move to in each row, and the rows in which that is exact.

    A row's components have these means, and variances of 1 + `excesses`. Together they have mean 0
    and variance 1.
    """
    hermite = eval_hermitenorm(np.arange(_MOST_TERMS + _DEGREE), normal[:, None])
    sizes = np.abs(hermite).max(axis=0)
    # The density is φ(z) Σ c[n] He[n](z), where c is the series of E exp(mean t + excess t² / 2).
    before, term = np.ones_like(means), np.copy(means)
    c = [np.ones(len(means)), np.zeros(len(means))]
    for n in range(2, _MOST_TERMS):
        before *= excesses
        before += means * term
        before *= 1 / n
        before, term = term, before
        c.append(term @ weights)
        if n % 2 == 0:
            left = (np.abs(c[-1]) + np.abs(c[-2])) * sizes[n - 2 : n].max()
            if n > 2 and left.max() < _ERROR:
                break
    # The distribution function less its target, over φ(z), as a polynomial in the move.
    orders = np.arange(_DEGREE + 1)
    table = np.pad(hermite, ((0, 0), (1, 0)))[:, orders[:, None] + np.arange(len(c))]
    taylor = (table * ((-1.0) ** orders / factorial(orders))[:, None]) @ np.array(c)
    move = -taylor[:, 0] / taylor[:, 1]
    for _ in range(2):
        value, slope = taylor[:, -1], 0.0
        for order in orders[-2::-1]:
            value, slope = value * move + taylor[:, order], slope * move + value
        move -= value / slope
    short = np.abs(move) * np.maximum(np.abs(normal), 2.0)[:, None] < 0.1
    return normal[:, None] + move, (left < _ERROR) & short.all(axis=0)
