"""Fixed quasi-Monte Carlo points. SciPy's live in scipy.stats, which is slow to import."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from itertools import count, islice
from typing import Literal

import numpy as np
from scipy.special import ndtri

from linbayes.common.arrays import Array, Matrix, Vector

_GOLDEN = (5**0.5 - 1) / 2


def golden_points(n: int, start: float = 0.0) -> Vector:
    """Return n steps of the golden ratio round the unit interval, any run of which is even."""
    return (start + np.arange(n) * _GOLDEN) % 1


def halton(n: int, dimensions: int, seed: int = 0) -> Matrix:
    """Return a scrambled Halton sequence in the unit cube, with shape (n, dimensions).

    Coordinate j of point i reverses the digits of i in the j-th prime base. The seed fixes a random
    permutation of each digit, and a jitter within the last one that keeps points off the faces.
    """
    rng = np.random.default_rng(seed)
    primes = (k for k in count(2) if all(k % j for j in range(2, int(k**0.5) + 1)))
    points = np.zeros((dimensions, n))
    for column, base in zip(points, islice(primes, dimensions), strict=True):
        quotient = np.arange(n)
        place_value = 1.0
        while place_value * n > 1:
            place_value /= base
            quotient, digit = np.divmod(quotient, base)
            column += place_value * rng.permutation(base)[digit]
        column += place_value * rng.uniform(0.01, 0.99, n)
    return points.T


@cache
def normal_points(n: int, dimensions: int) -> Matrix:
    """Return about n standard normal points, by row, whose first three moments are exact.

    The second half mirrors the first (antithetic pairs), and the whole is whitened. There are at
    least eight points for each dimension. The array is cached, so callers must not change it.
    """
    half = ndtri(halton(max(n // 2, 4 * dimensions), dimensions))
    points = np.vstack([half, -half])
    covariance_root = np.linalg.cholesky(points.T @ points / len(points))
    whitened: Matrix = np.linalg.solve(covariance_root, points.T).T
    return whitened


def quantiles_over_points(
    values: Array, probabilities: Sequence[float], rule: Literal["hazen", "linear"] = "hazen"
) -> Array:
    """Return NumPy's quantiles by that rule over the last axis, with the probabilities first.

    A whole sort is over twice as quick as the partition that `numpy.quantile` makes.
    """
    ordered, last = np.sort(np.ascontiguousarray(values)), values.shape[-1] - 1
    shares = np.asarray(probabilities)
    places = np.clip(shares * (last + 1) - 0.5 if rule == "hazen" else shares * last, 0, last)
    below = places.astype(np.intp)
    low, high = ordered[..., below], ordered[..., np.minimum(below + 1, last)]
    quantiles = low + (places - below) * (high - low)
    return np.moveaxis(np.where(np.isnan(ordered[..., -1:]), np.nan, quantiles), -1, 0)
