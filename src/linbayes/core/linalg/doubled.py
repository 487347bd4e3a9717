"""Sums and products with their rounding errors: about 32 digits, from float64 alone."""

from __future__ import annotations

from typing import Any

import numpy as np

from linbayes.core.linalg.arrays import Array, Matrix, Vector

_SPLITTER = 2.0**27 + 1


def add(a: Any, b: Any) -> tuple[Any, Any]:
    """The rounded sum, and exactly what rounding lost."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def _halves(a: Any) -> tuple[Any, Any]:
    spread = _SPLITTER * a
    high = spread - (spread - a)
    return high, a - high


def multiply(a: Any, b: Any) -> tuple[Any, Any]:
    """The rounded product, and exactly what rounding lost."""
    product = a * b
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    return product, ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low


def total(terms: Array) -> tuple[Any, Any]:
    """Sum along the first axis: a part that is exact, and a small remainder."""
    # Adding a large power of two rounds every term to one grid, on which sums are exact.
    bound = np.abs(terms).max(axis=0, initial=0.0) * (len(terms) + 2)
    grid = np.ldexp(1.0, np.frexp(bound)[1])
    coarse = (terms + grid) - grid
    return coarse.sum(axis=0), (terms - coarse).sum(axis=0)


def dot(matrix: Matrix, vector: Vector) -> tuple[Vector, Vector]:
    """`matrix.T @ vector`, as a rounded part and its remainder."""
    products, errors = multiply(matrix, vector[:, None])
    high, low = total(products)
    return add(high, low + errors.sum(axis=0))


def powers(high: Vector, low: Vector, degree: int) -> tuple[Matrix, Matrix]:
    """Powers 1 to `degree` of high + low, by column: their roundings, and the remainders."""
    highs, lows = [high], [low]
    for _ in range(degree - 1):
        product, error = multiply(highs[-1], high)
        product, error = add(product, error + highs[-1] * low + lows[-1] * high)
        highs.append(product)
        lows.append(error)
    return np.column_stack(highs), np.column_stack(lows)
