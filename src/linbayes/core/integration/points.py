"""Fixed quasi-Monte Carlo points. SciPy's live in scipy.stats, which is slow to import."""

from __future__ import annotations

from functools import cache
from itertools import count, islice

import numpy as np
from scipy.special import ndtri

from linbayes.core.linalg.arrays import Matrix


def halton(n: int, dimensions: int, seed: int = 0) -> Matrix:
    """Points in the unit cube, their digits permuted at random by the seed."""
    rng = np.random.default_rng(seed)
    primes = (k for k in count(2) if all(k % j for j in range(2, int(k**0.5) + 1)))
    points = np.zeros((dimensions, n))
    for column, base in zip(points, islice(primes, dimensions), strict=True):
        rest, place = np.arange(n), 1.0
        while place * n > 1:
            place /= base
            rest, digit = np.divmod(rest, base)
            column += place * rng.permutation(base)[digit]
        column += place * rng.uniform(0.01, 0.99, n)
    return points.T


@cache
def normal_points(n: int, dimensions: int) -> Matrix:
    """Standard normal points whose first three moments are exact."""
    half = ndtri(halton(max(n // 2, 4 * dimensions), dimensions))
    points = np.vstack([half, -half])
    whitened: Matrix = np.linalg.solve(
        np.linalg.cholesky(points.T @ points / len(points)), points.T
    ).T
    return whitened
