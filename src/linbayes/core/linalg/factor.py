"""Triangular factors, and the decompositions that work on them."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from scipy.linalg import bandwidth, lapack, svd

from linbayes.core.linalg.arrays import Array, Matrix, Vector, column_norms

_GRADED = 1e3
_SMALL = 8  # up to this size, a call to LAPACK costs more than its work
_WIDEST_JACOBI = 600


def triangularise(*pieces: Array) -> Matrix:
    """The upper-triangular R with R.T @ R equal to the sum of piece.T @ piece."""
    stacked = np.vstack(pieces)
    n_rows, n_columns = stacked.shape
    if not stacked.size:
        return np.zeros((0, n_columns))
    packed, *_ = lapack.dgeqrt(min(32, n_rows, n_columns), stacked, overwrite_a=True)
    factor = np.triu(packed[:n_columns])
    factor *= np.copysign(1.0, factor.diagonal())[:, None]
    return factor


def is_triangular(matrix: Matrix) -> bool:
    return bool(bandwidth(matrix)[0] == 0) if matrix.size else True


def cholesky(matrix: Matrix) -> Matrix | None:
    """The upper factor, or None if the matrix is not positive definite."""
    if not matrix.size:
        return matrix
    factor, failed = lapack.dpotrf(matrix, clean=True)
    return None if failed else factor


def damped_cholesky(matrix: Matrix) -> Matrix:
    """The factor of a semidefinite matrix, its diagonal raised by as little as will serve."""
    factor, damping = cholesky(matrix), 1e-15
    while factor is None:
        damping *= 10
        if damping > 1:
            raise FloatingPointError("the curvature is not finite")
        diagonal = matrix.diagonal()
        factor = cholesky(matrix + np.diag(np.where(diagonal > 0, damping * diagonal, 1.0)))
    return factor


def damped_choleskys(matrices: Array) -> list[Matrix]:
    """`damped_cholesky` of each, which reads the lower triangle."""
    if len(matrices) > 1:  # NumPy's takes them together, and lets other threads run
        with suppress(np.linalg.LinAlgError):
            return list(np.linalg.cholesky(matrices).swapaxes(1, 2))
    return [damped_cholesky(each.T) for each in matrices]


def solve(factor: Matrix, right: Array, *, transposed: bool = False) -> Array:
    """R⁻¹ @ right, or R⁻ᵀ @ right."""
    if not right.size:
        return right
    solution: Array = lapack.dtrtrs(factor, right, trans=int(transposed))[0]
    return solution


def solve_each(factors: Sequence[Matrix], rights: Matrix, *, transposed: bool = False) -> Matrix:
    """`solve` for each factor and row. Many small ones go together, a coordinate at a time."""
    size = rights.shape[1]
    if len(factors) == 1:  # it then serves for every row
        return solve(factors[0], rights.T, transposed=transposed).T
    if size > _SMALL or len(factors) < 10 * size:
        pairs = zip(factors, rights, strict=True)
        return np.array([solve(*pair, transposed=transposed) for pair in pairs])
    stacked, found = np.array(factors), np.zeros_like(rights)
    stacked = stacked.swapaxes(1, 2) if transposed else stacked
    for at in range(size) if transposed else reversed(range(size)):
        known = np.einsum("ni,ni->n", stacked[:, at], found)
        found[:, at] = (rights[:, at] - known) / stacked[:, at, at]
    return found


def solve_gram(factor: Matrix, right: Array) -> Array:
    """(R.T @ R)⁻¹ @ right."""
    return solve(factor, solve(factor, right, transposed=True))


def invert(factor: Matrix) -> Matrix:
    if not factor.size:
        return factor
    inverse: Matrix = lapack.dtrtri(factor)[0]
    return inverse


def log_determinant(factor: Matrix) -> float:
    """log |R.T @ R|."""
    return 2 * float(np.log(np.abs(factor.diagonal())).sum())


def _thin_svd(matrix: Matrix) -> tuple[Matrix, Vector, Matrix]:
    try:
        return svd(matrix, full_matrices=False, check_finite=False)
    except np.linalg.LinAlgError:  # divide and conquer can fail where many values are equal
        return svd(matrix, full_matrices=False, check_finite=False, lapack_driver="gesvd")


def singular_decomposition(matrix: Matrix) -> tuple[Matrix, Vector, Matrix]:
    """Thin U, d and V with matrix = U diag(d) V.T, small values accurate in any column units."""
    n_rows, n_columns = matrix.shape
    if not matrix.size:
        return np.zeros((n_rows, 0)), np.zeros(0), np.zeros((n_columns, 0))
    if n_rows < n_columns:
        right, values, left = _thin_svd(matrix.T)
        return left.T, values, right
    norms = column_norms(matrix)
    graded = norms.any() and norms.max() > _GRADED * norms[norms > 0].min()
    if graded and n_columns <= _WIDEST_JACOBI:
        values, left, right, work, _, failed = lapack.dgejsv(matrix, joba=0, jobr=0, jobp=0)
        if not failed:
            return left, values * (work[0] / work[1]), right
    order = np.argsort(-norms)  # largest first, which keeps most of that accuracy
    left, values, right = _thin_svd(matrix[:, order])
    return left, values, right.T[np.argsort(order)]
