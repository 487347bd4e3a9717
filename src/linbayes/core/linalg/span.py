"""The numerical rank of a design and the directions that it spans, whatever its units.

Throughout, `root` is any matrix for which rootᵀ root is the columns' scatter matrix, and `offset`
is each column's mean times the square root of the total weight. A column with a large offset has
lost digits to it, so its rounding error is larger than its norm alone would suggest.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from linbayes.common.arrays import EPS, Mask, Matrix, Vector, column_norms, or_one, row_squares
from linbayes.core.linalg.factor import invert, is_triangular, singular_decomposition, solve

OUTSIDE = 1e-10
"""The share of a vector's square that must lie outside a span to count as outside."""

_UNDERFLOW = 1e-150  # below this, squares lose their digits


def rounding_norms(root: Matrix, offset: Vector) -> Vector:
    """Return the norm of the rounding error that each column may hold.

    It allows 1,000 roundings of the centred column for our arithmetic, and 2 of its offset.
    """
    return EPS * (1000 * column_norms(root) + 2 * np.abs(offset)) + _UNDERFLOW


def varies(root: Matrix, offset: Vector) -> Mask:
    """Mark the columns that vary by more than rounding could explain."""
    return column_norms(root) > rounding_norms(root, offset)


@dataclass(frozen=True)
class Span:
    """The column space of a design, of which `root @ basis` is an orthonormal basis.

    So basis @ basis.T is a generalised inverse of the scatter matrix. A scaled column is one that
    has been divided by its `scale`.
    """

    basis: Matrix  # (columns, rank)
    scale: Vector  # each column's norm, or the size of its offset if it is constant
    directions: Matrix | None  # the scaled columns' right singular vectors; None at full rank
    condition: float  # the condition number of the scaled columns, to within a small factor

    @property
    def rank(self) -> int:
        return int(self.basis.shape[1])

    @property
    def dependent(self) -> Mask:
        """Mark the aliased columns: those that are constant, or part of a linear dependence."""
        if self.directions is None:
            return np.zeros(len(self.scale), dtype=bool)
        return 1 - row_squares(self.directions) > OUTSIDE

    def least_squares(self, root: Matrix, target: Matrix) -> Matrix:
        """Return the b that minimises |target - root @ b|, of least norm in scaled columns."""
        if self.directions is None and _is_square_factor(root):
            return solve(root[: self.rank], target[: self.rank])
        return self.basis @ ((root @ self.basis).T @ target)


def _is_square_factor(root: Matrix) -> bool:
    """Say whether the root is an upper-triangular square, with at most rows of zeros below."""
    return len(root) >= root.shape[1] and is_triangular(root)


def find_span(root: Matrix, offset: Vector) -> Span:
    """Find the directions in which the columns vary by more than rounding."""
    norms = column_norms(root)
    rounding = rounding_norms(root, offset)
    span = _span_by_inverse(root, norms, rounding)
    if span is None:
        return _span_by_svd(root, offset, norms, rounding)
    return span


def _span_by_inverse(root: Matrix, norms: Vector, rounding: Vector) -> Span | None:
    """Return the span of a triangular root that is plainly of full rank, and otherwise None.

    The root R counts as such where the Frobenius norm of diag(rounding) R⁻¹ is below 1.
    """
    if not (_is_square_factor(root) and (np.abs(root.diagonal()) > rounding).all()):
        return None
    inverse = invert(root[: root.shape[1]])
    with np.errstate(over="ignore", invalid="ignore"):
        lengths = np.sqrt(row_squares(inverse))
        if np.linalg.norm(lengths * rounding) < 1:
            return Span(inverse, norms, None, float((lengths * norms).max(initial=1.0)))
    return None


def _span_by_svd(root: Matrix, offset: Vector, norms: Vector, rounding: Vector) -> Span:
    """Keep the singular vectors of the scaled columns whose singular values exceed rounding."""
    n_columns = root.shape[1]
    is_varying = norms > rounding
    scale = np.where(is_varying, norms, or_one(np.abs(offset)))
    _, values, right = singular_decomposition(np.where(is_varying, root / scale, 0.0))
    right[~is_varying] = 0.0
    # Rounding in each column reaches a direction in proportion to the column's part in it.
    noise = column_norms(right * (rounding / scale)[:, None])
    is_spanned = values > np.maximum(noise, EPS * math.sqrt(n_columns) * values.max(initial=0.0))
    values, right = values[is_spanned], right[:, is_spanned]
    basis = right / values / scale[:, None]
    condition = 1 / float(values.min(initial=1.0))
    return Span(basis, scale, None if len(values) == n_columns else right, condition)
