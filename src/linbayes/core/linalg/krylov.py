"""Conjugate gradients for K X = B, and the functions of K that the same steps give.

The steps' lengths define the tridiagonal matrix T of Lanczos's method, which is K in the basis of
the residuals (Saad, Iterative Methods for Sparse Linear Systems, 2003, section 6.7.3). So
bᵀf(K)b ≈ |b|² f(T)₁₁, and f(K)b is that basis times |b| f(T)e₁. Each column of B has its own T.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy.linalg import eigh_tridiagonal

from linbayes.common.arrays import Matrix, Vector, or_one

MOST_STEPS = 3000


class NotConverged(ArithmeticError):
    """Conjugate gradients ran out of steps."""


def column_products(left: Matrix, right: Matrix) -> Vector:
    """Return the inner product of each column of one matrix with the same column of another."""
    return np.asarray(np.einsum("ij,ij->j", left, right))


@dataclass(frozen=True)
class Krylov:
    """The result of conjugate gradients, for each column of B."""

    solution: Matrix
    residual: Matrix  # B - K @ solution
    lengths: Matrix  # (steps, columns), and 0 once a column has stopped
    squares: Matrix  # (steps + 1, columns): of the residuals, which start as B
    residuals: list[Matrix]  # before each step, if they were kept

    def _spectra(self) -> Iterator[tuple[int, Vector, Matrix]]:
        """Yield the number of each column that took a step, and its T's eigenvalues and vectors."""
        for column, count in enumerate(np.count_nonzero(self.lengths, axis=0)):
            if count:
                lengths, squares = self.lengths[:count, column], self.squares[:count, column]
                ratios = squares[1:] / squares[:-1]
                diagonal = 1 / lengths + np.append(0.0, ratios / lengths[:-1])
                values, axes = eigh_tridiagonal(diagonal, -np.sqrt(ratios) / lengths[:-1])
                yield column, values, axes

    def quadratic_forms(self, function: Callable[[Vector], Vector]) -> Vector:
        """Return bᵀf(K)b for each column b."""
        forms = np.zeros(self.squares.shape[1])
        for column, values, axes in self._spectra():
            forms[column] = self.squares[0, column] * axes[0] ** 2 @ function(values)
        return forms

    def applied(self, function: Callable[[Vector], Vector]) -> Matrix:
        """Return f(K)B, which needs the residuals to have been kept."""
        weights = np.zeros_like(self.lengths)
        for column, values, axes in self._spectra():
            sizes = np.sqrt(self.squares[0, column] / self.squares[: len(values), column])
            weights[: len(values), column] = axes @ (function(values) * axes[0]) * sizes
        terms = (
            residual * weight for residual, weight in zip(self.residuals, weights, strict=True)
        )
        return sum(terms, np.zeros_like(self.solution))


def conjugate_gradients(
    times: Callable[[Matrix], Matrix],
    right: Matrix,
    tolerance: float,
    *,
    keeps_residuals: bool = False,
) -> Krylov:
    """Solve K X = `right`, until each column's residual is `tolerance` times its first length.

    `times` multiplies by K. A column also stops where K is not positive along its next step, as a
    likelihood that is not log-concave may make it.
    """
    solution, residual, direction = np.zeros_like(right), right, right
    squares = [column_products(right, right)]
    lengths: list[Vector] = []
    residuals: list[Matrix] = []
    is_moving = np.isfinite(squares[0]) & (squares[0] > 0)
    while is_moving.any():
        if len(lengths) == MOST_STEPS:
            raise NotConverged
        if keeps_residuals:
            residuals.append(residual)
        moved = times(direction)
        curvatures = column_products(direction, moved)
        is_moving &= curvatures > 0
        lengths.append(np.where(is_moving, squares[-1] / or_one(curvatures), 0.0))
        solution += lengths[-1] * direction
        residual = residual - lengths[-1] * moved
        squares.append(column_products(residual, residual))
        is_moving &= squares[-1] > tolerance**2 * squares[0]
        direction = (
            residual + np.where(is_moving, squares[-1] / or_one(squares[-2]), 0.0) * direction
        )
    by_step = np.reshape(lengths, (len(lengths), right.shape[1]))
    return Krylov(solution, residual, by_step, np.array(squares), residuals)
