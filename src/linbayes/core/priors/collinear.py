"""This module widens a prior along combinations of columns that nearly cancel.

Independent slopes on `before` and `after` pin the effect of their difference near zero, whatever
the rows say. Along an eigenvector of the columns' correlation matrix with eigenvalue λ, such a
prior gives η a variance of only λ. A floor c multiplies that variance by max(1, c / λ). The result
is a square matrix T, and a prior root W becomes W @ T.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy.linalg import block_diag

from linbayes.common.arrays import Indices, Matrix, Vector, column_norms
from linbayes.core.linalg.factor import singular_decomposition
from linbayes.core.priors.centring import Columns

_FLOOR = 0.16  # so that any direction can move η by (2.5 S)² times this, which is S²
_PLENTY = 50  # rows for each column. With fewer, the full floor predicts worse.
_LEAST_SD = 1e-7  # of a direction that is widened: cross-products lose any below the root of EPS


def variance_floor(n_informative: float, n_columns: int) -> float:
    """Return the floor: the least variance of η along any direction, as a share of one column's.

    For N informative rows and p columns it is 0.16 min(1, N / 50p)². It is 0 if N ≤ p or p = 1.
    """
    if n_informative <= n_columns or n_columns < 2:
        return 0.0
    return _FLOOR * min(1.0, n_informative / (_PLENTY * n_columns)) ** 2


def whitening(standardised: Columns) -> Matrix:
    """Return the T that gives each direction a variance of 1. Aliased ones stay as they are."""
    sds, axes = _principal_axes(standardised)
    return _stretching(axes, 1 / sds)


def flooring(standardised: Columns, floor: float) -> Matrix | None:
    """Return the T that applies a floor to these columns, or None if it would change nothing."""
    if not floor or _is_above(standardised.root, floor):
        return None
    sds, axes = _principal_axes(standardised)
    low = (sds**2 < floor) & (sds > _LEAST_SD)
    return _stretching(axes[:, low], np.sqrt(floor) / sds[low]) if low.any() else None


def flooring_between(columns: Columns, blocks: Sequence[Indices], floor: float) -> Matrix | None:
    """Return the T that floors directions in which blocks of columns cancel each other, or None.

    Each block is whitened first, so nothing within one counts: a rare level keeps its prior. For
    two blocks, the small eigenvalues are then 1 less their canonical correlations.
    """
    order = np.concatenate(blocks)
    by_block = [_principal_axes(columns.combined(block, np.eye(len(block)))) for block in blocks]
    whiten = block_diag(*(axes / sds for sds, axes in by_block))
    stretch = flooring(columns.combined(order, whiten), floor)
    if stretch is None:
        return None
    unwhiten = block_diag(*((axes * sds).T for sds, axes in by_block))
    transform = np.eye(len(columns.mean))
    transform[np.ix_(order, order)] += whiten @ (stretch - np.eye(len(stretch))) @ unwhiten
    return transform


def _is_above(root: Matrix, floor: float) -> bool:
    """Say whether every eigenvalue of rootᵀroot passes the floor, without finding them."""
    try:
        np.linalg.cholesky(root.T @ root - floor * np.eye(root.shape[1]))
    except np.linalg.LinAlgError:
        return False
    return True


def _principal_axes(columns: Columns) -> tuple[Vector, Matrix]:
    """Return the sds and the principal axes of the directions that are more than rounding."""
    _, sds, axes = singular_decomposition(columns.root)
    real = sds > column_norms(axes * columns.rounding[:, None]) + 1e-14 * sds.max(initial=0.0)
    return sds[real], axes[:, real]


def _stretching(axes: Matrix, factors: Vector) -> Matrix:
    """Return the matrix that stretches each orthonormal axis by its factor, and nothing else."""
    return np.eye(len(axes)) + (axes * (factors - 1)) @ axes.T
