"""Double-double arithmetic, which gets about 32 digits from float64 alone.

A number is held as a pair (high, low), where high is a float close to it and low is the remainder.
"""

from __future__ import annotations

from typing import TypeVar

import numpy as np

from linbayes.common.arrays import Array, Matrix, Vector

Value = TypeVar("Value", float, Array)

_SPLITTER = 2.0**27 + 1  # Veltkamp's constant for a significand of 53 bits


def add(a: Value, b: Value | float) -> tuple[Value, Value]:
    """Return the rounded sum, and exactly what rounding lost. This is Knuth's two-sum."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def _halves(a: Array) -> tuple[Array, Array]:
    """Split floats into two parts of at most 26 bits, whose products are therefore exact."""
    scaled = _SPLITTER * a
    high = scaled - (scaled - a)
    return high, a - high


def multiply(a: Array, b: Array) -> tuple[Array, Array]:
    """Return the rounded product, and exactly what rounding lost. This is Dekker's product."""
    product = a * b
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    return product, ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low


def total(terms: Array) -> tuple[Array, Array]:
    """Sum along the first axis, and return a part with no rounding error and a small remainder."""
    # Adding a large power of two rounds every term to one grid, on which sums are exact.
    bound = np.abs(terms).max(axis=0, initial=0.0) * (len(terms) + 2)
    grid = np.ldexp(1.0, np.frexp(bound)[1])
    coarse = (terms + grid) - grid
    return coarse.sum(axis=0), (terms - coarse).sum(axis=0)


def dot(matrix: Matrix, vector: Vector) -> tuple[Vector, Vector]:
    """Return `matrix.T @ vector` as a pair (high, low)."""
    products, errors = multiply(matrix, vector[:, None])
    high, low = total(products)
    return add(high, low + errors.sum(axis=0))


def powers(high: Vector, low: Vector, degree: int) -> tuple[Matrix, Matrix]:
    """Return the powers 1 to `degree` of high + low, as a pair of matrices (values, degree)."""
    highs, lows = [high], [low]
    for _ in range(degree - 1):
        product, error = multiply(highs[-1], high)
        product, error = add(product, error + highs[-1] * low + lows[-1] * high)
        highs.append(product)
        lows.append(error)
    return np.column_stack(highs), np.column_stack(lows)
