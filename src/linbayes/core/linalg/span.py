"""Which directions the columns really span, judged without units."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from linbayes.core.linalg.arrays import EPS, Mask, Matrix, Vector, column_norms, or_one, row_squares
from linbayes.core.linalg.factor import invert, is_triangular, singular_decomposition, solve

OUTSIDE = 1e-10
"""The share of a vector's square that must lie outside a span to count as outside."""

_UNDERFLOW = 1e-150  # below this, squares lose their digits


def rounding_norms(root: Matrix, offset: Vector) -> Vector:
    """How much of each column's norm may be rounding: from our arithmetic, and from its offset.

    `offset` is the mean times the root of the total weight.
    """
    return EPS * (1000 * column_norms(root) + 2 * np.abs(offset)) + _UNDERFLOW


def varies(root: Matrix, offset: Vector) -> Mask:
    return column_norms(root) > rounding_norms(root, offset)


@dataclass(frozen=True)
class Span:
    """`root @ basis` has orthonormal columns, and spans all that `root` does."""

    basis: Matrix
    scale: Vector  # the column norms, or the size of the value where a column is constant
    directions: Matrix | None  # orthonormal, in scaled columns; None at full rank
    condition: float  # of the scaled columns, to within a small factor

    @property
    def rank(self) -> int:
        return int(self.basis.shape[1])

    @property
    def dependent(self) -> Mask:
        if self.directions is None:
            return np.zeros(len(self.scale), dtype=bool)
        return 1 - row_squares(self.directions) > OUTSIDE

    def least_squares(self, root: Matrix, target: Matrix) -> Matrix:
        """The solution that is shortest in scaled columns."""
        if self.directions is None and _is_square_factor(root):
            return solve(root[: self.rank], target[: self.rank])
        return self.basis @ ((root @ self.basis).T @ target)


def _is_square_factor(root: Matrix) -> bool:
    return len(root) >= root.shape[1] and is_triangular(root)


def find_span(root: Matrix, offset: Vector) -> Span:
    n_columns = root.shape[1]
    norms, rounding = column_norms(root), rounding_norms(root, offset)
    if _is_square_factor(root) and (np.abs(root.diagonal()) > rounding).all():
        inverse = invert(root[:n_columns])
        with np.errstate(over="ignore", invalid="ignore"):
            lengths = np.sqrt(row_squares(inverse))
            if np.linalg.norm(lengths * rounding) < 1:
                return Span(inverse, norms, None, float((lengths * norms).max(initial=1.0)))
    live = norms > rounding
    scale = np.where(live, norms, or_one(np.abs(offset)))
    _, values, right = singular_decomposition(np.where(live, root / scale, 0.0))
    right[~live] = 0.0
    # Rounding in each column reaches a direction in proportion to the column's part in it.
    noise = column_norms(right * (rounding / scale)[:, None])
    kept = values > np.maximum(noise, EPS * math.sqrt(n_columns) * values.max(initial=0.0))
    values, right = values[kept], right[:, kept]
    basis = right / values / scale[:, None]
    condition = 1 / float(values.min(initial=1.0))
    return Span(basis, scale, None if len(values) == n_columns else right, condition)
