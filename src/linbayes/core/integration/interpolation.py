"""Polynomial interpolation of smooth functions that are costly to evaluate.

Each interpolates at Chebyshev's points. For a function that is analytic in a strip about the real
axis, the error then falls geometrically with the degree.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.polynomial import chebyshev, polynomial

from linbayes.common.arrays import Array, Matrix, Vector, or_one

Functions = Callable[[Array], Array]
"""Several functions of the same points, which are stacked on a new first axis."""

_LOG_ERROR = math.log(1e-14)  # beside the function's size near the edge of its strip
_MOST_POINTS = 512


@cache
def _rule(count: int) -> tuple[Vector, Matrix]:
    """Return Chebyshev's points, and the matrix that takes values there to coefficients."""
    points = chebyshev.chebpts1(count)
    to_coefficients = chebyshev.chebvander(points, count - 1) * 2 / count
    to_coefficients[:, 0] /= 2
    return points, to_coefficients


def along_lines(functions: Functions, x: Matrix, strips: Vector) -> Array:
    """Return the functions at x, of shape (lines, points), from fewer points where that saves work.

    Each line may have functions of its own, which are analytic where |Im x| is under its strip.
    """
    low, high = x.min(axis=1, keepdims=True), x.max(axis=1, keepdims=True)
    centre, radius = (low + high) / 2, (high - low) / 2
    # Bernstein's ellipse, whose half-axes sum to exp(rate), just fits in the strip.
    rate = np.arcsinh(strips / (radius[:, 0] + 1e-300)).min()
    if not rate * min(0.7 * x.shape[1], _MOST_POINTS) > -_LOG_ERROR:
        return functions(x)
    count = 1 + math.ceil(-_LOG_ERROR / rate)
    points, to_coefficients = _rule(count)
    coefficients = functions(centre + radius * points) @ to_coefficients
    basis = chebyshev.chebvander((x - centre) / or_one(radius), count - 1)
    return (coefficients.swapaxes(0, 1) @ basis.swapaxes(1, 2)).swapaxes(0, 1)


@dataclass(frozen=True)
class Table:
    """Several functions as polynomials on even pieces of a range, and constant beyond it."""

    low: float
    width: float  # of a piece
    coefficients: Array  # (powers, functions, pieces), in a variable that runs from -1 to 1

    @staticmethod
    def of(functions: Functions, low: float, high: float, width: float, degree: int) -> Table:
        points = chebyshev.chebpts1(degree + 1)
        centres = np.arange(low + width / 2, high, width)
        values = functions(centres + points[:, None] * width / 2)
        to_coefficients = np.linalg.inv(polynomial.polyvander(points, degree))
        return Table(low, width, np.ascontiguousarray((to_coefficients @ values).swapaxes(0, 1)))

    def at(self, x: Array, count: int) -> Array:
        """Return the first `count` of the functions."""
        n_pieces = self.coefficients.shape[2]
        places = np.clip((x - self.low) / self.width, 0.0, n_pieces)
        pieces = np.fmin(places, n_pieces - 1).astype(np.intp)
        within = 2 * (places - pieces) - 1
        highest, *others = self.coefficients[::-1, :count]
        values = highest.take(pieces, axis=1)
        for coefficients in others:
            values *= within
            values += coefficients.take(pieces, axis=1)
        return np.asarray(values)
