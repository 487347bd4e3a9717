"""Triangular factors, and the decompositions that work on them.

A factor of a symmetric matrix A is always the upper-triangular R with RᵀR = A. The functions call
LAPACK directly, without SciPy's checks of their arguments.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from scipy.linalg import bandwidth, lapack, svd

from linbayes.common.arrays import Array, Matrix, Vector, column_norms

_GRADED = 1e3  # a ratio of column norms at which an ordinary SVD may lose three digits
_WIDEST_JACOBI = 600  # columns up to which the slower Jacobi SVD is used to keep those digits
_SMALL = 8  # up to this size, a call to LAPACK costs more than its work


def triangularise(*pieces: Array) -> Matrix:
    """Return the factor R with RᵀR = Σ pieceᵀ piece, by Householder QR of the stacked pieces.

    Its diagonal is not negative. Its shape is (min(rows, columns), columns).
    """
    stacked = np.vstack(pieces)
    n_rows, n_columns = stacked.shape
    if not stacked.size:
        return np.zeros((0, n_columns))
    packed, *_ = lapack.dgeqrt(min(32, n_rows, n_columns), stacked, overwrite_a=True)
    factor = np.triu(packed[:n_columns])
    factor *= np.copysign(1.0, factor.diagonal())[:, None]
    return factor


def is_triangular(matrix: Matrix) -> bool:
    """Say whether every entry below the diagonal is zero."""
    return bool(bandwidth(matrix)[0] == 0) if matrix.size else True


def cholesky(matrix: Matrix) -> Matrix | None:
    """Return the upper Cholesky factor, or None if the matrix is not positive definite."""
    if not matrix.size:
        return matrix
    factor, failed = lapack.dpotrf(matrix, clean=True)
    return None if failed else factor


def damped_cholesky(matrix: Matrix) -> Matrix:
    """Return the Cholesky factor of a semidefinite matrix, raising its diagonal if need be.

    The diagonal grows by the least share among 1e-14, 1e-13, ... that makes the matrix positive
    definite (Marquardt's damping). An entry that is not positive is raised by 1.
    """
    factor = cholesky(matrix)
    damping = 1e-15
    while factor is None:
        damping *= 10
        if damping > 1:
            raise FloatingPointError("the curvature is not finite")
        diagonal = matrix.diagonal()
        factor = cholesky(matrix + np.diag(np.where(diagonal > 0, damping * diagonal, 1.0)))
    return factor


def damped_choleskys(matrices: Array) -> list[Matrix]:
    """Return `damped_cholesky` of each matrix in a stack, reading only its lower triangle."""
    if len(matrices) > 1:  # NumPy's takes them together, and lets other threads run
        with suppress(np.linalg.LinAlgError):
            return list(np.linalg.cholesky(matrices).swapaxes(1, 2))
    return [damped_cholesky(matrix.T) for matrix in matrices]


def solve(factor: Matrix, right: Array, *, transposed: bool = False) -> Array:
    """Return R⁻¹ @ right for the factor R, or R⁻ᵀ @ right if `transposed`."""
    if not right.size:
        return right
    solution: Array = lapack.dtrtrs(factor, right, trans=int(transposed))[0]
    return solution


def solve_each(factors: Sequence[Matrix], rights: Matrix, *, transposed: bool = False) -> Matrix:
    """Solve one triangular system for each row of `rights`, with the factor in the same place."""
    size = rights.shape[1]
    if len(factors) == 1:  # it then serves for every row
        return solve(factors[0], rights.T, transposed=transposed).T
    if size > _SMALL or len(factors) < 10 * size:
        pairs = zip(factors, rights, strict=True)
        return np.array([solve(*pair, transposed=transposed) for pair in pairs])
    # Many small systems are solved together by substitution, one coordinate at a time.
    solutions = np.zeros_like(rights)
    stacked = np.array(factors)
    stacked = stacked.swapaxes(1, 2) if transposed else stacked
    for i in range(size) if transposed else reversed(range(size)):
        known = np.einsum("ni,ni->n", stacked[:, i], solutions)
        solutions[:, i] = (rights[:, i] - known) / stacked[:, i, i]
    return solutions


def solve_gram(factor: Matrix, right: Array) -> Array:
    """Return (RᵀR)⁻¹ @ right for the factor R."""
    return solve(factor, solve(factor, right, transposed=True))


def invert(factor: Matrix) -> Matrix:
    """Return R⁻¹. If RᵀR is a precision matrix, then R⁻¹R⁻ᵀ is the covariance."""
    if not factor.size:
        return factor
    inverse: Matrix = lapack.dtrtri(factor)[0]
    return inverse


def log_determinant(factor: Matrix) -> float:
    """Return log det(RᵀR), which is twice the log determinant of the factor R itself."""
    return 2 * float(np.log(np.abs(factor.diagonal())).sum())


def _thin_svd(matrix: Matrix) -> tuple[Matrix, Vector, Matrix]:
    """Return U, d and Vᵀ of the ordinary thin singular value decomposition."""
    try:
        return svd(matrix, full_matrices=False, check_finite=False)
    except np.linalg.LinAlgError:  # divide and conquer can fail where many values are equal
        return svd(matrix, full_matrices=False, check_finite=False, lapack_driver="gesvd")


def singular_decomposition(matrix: Matrix) -> tuple[Matrix, Vector, Matrix]:
    """Return U, d and V (not Vᵀ) of the thin singular value decomposition, U diag(d) Vᵀ.

    An ordinary SVD loses the small values where columns have very different units. Such a matrix
    gets LAPACK's preconditioned Jacobi method instead, if it is tall and not too large.
    """
    n_rows, n_columns = matrix.shape
    if not matrix.size:
        return np.zeros((n_rows, 0)), np.zeros(0), np.zeros((n_columns, 0))
    if n_rows < n_columns:
        right, values, left = _thin_svd(matrix.T)
        return left.T, values, right
    norms = column_norms(matrix)
    is_graded = norms.any() and norms.max() > _GRADED * norms[norms > 0].min()
    if is_graded and n_columns <= _WIDEST_JACOBI:
        values, left, right, work, _, failed = lapack.dgejsv(matrix, joba=0, jobr=0, jobp=0)
        if not failed:
            return left, values * (work[0] / work[1]), right
    order = np.argsort(-norms)  # largest first, which keeps most of that accuracy
    left, values, right = _thin_svd(matrix[:, order])
    return left, values, right.T[np.argsort(order)]
