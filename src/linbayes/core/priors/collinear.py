"""Widening a prior along combinations of columns that nearly cancel.

Independent slopes on `before` and `after` pin the effect of their difference near zero, whatever
the rows say. Each function returns a matrix T, and a prior root W becomes W @ T.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy.linalg import block_diag

from linbayes.core.linalg.arrays import Indices, Matrix, Vector, column_norms
from linbayes.core.linalg.factor import singular_decomposition
from linbayes.core.priors.centring import Columns

_FLOOR = 0.16  # so that any direction can move η by (2.5 S)² times this, which is S²
_PLENTY = 50  # rows for each column. With fewer, the full floor predicts worse.
_LEAST_SD = 1e-7  # of a direction that is widened: cross-products lose any below the root of EPS


def variance_floor(n_informative: float, n_columns: int) -> float:
    """Return the least variance of η along any direction, as a share of one column's."""
    if n_informative <= n_columns or n_columns < 2:
        return 0.0
    return _FLOOR * min(1.0, n_informative / (_PLENTY * n_columns)) ** 2


def whitening(standardised: Columns) -> Matrix:
    """Give every direction of these columns a variance of 1. Aliased ones stay as they are."""
    sds, axes = _axes(standardised)
    return _stretching(axes, 1 / sds)


def flooring(standardised: Columns, floor: float) -> Matrix | None:
    """Multiply the variance along each eigenvector by max(1, floor / λ), or return None if by 1."""
    if not floor or _is_above(standardised.root, floor):
        return None
    sds, axes = _axes(standardised)
    low = (sds**2 < floor) & (sds > _LEAST_SD)
    return _stretching(axes[:, low], np.sqrt(floor) / sds[low]) if low.any() else None


def flooring_between(columns: Columns, blocks: Sequence[Indices], floor: float) -> Matrix | None:
    """Floor the directions along which blocks of columns cancel each other.

    Each block is whitened first, so nothing within one counts: a rare level keeps its prior.
    """
    order = np.concatenate(blocks)
    each = [_axes(columns.combined(block, np.eye(len(block)))) for block in blocks]
    whiten = block_diag(*(axes / sds for sds, axes in each))
    stretch = flooring(columns.combined(order, whiten), floor)
    if stretch is None:
        return None
    back = block_diag(*((axes * sds).T for sds, axes in each))
    whole = np.eye(len(columns.mean))
    whole[np.ix_(order, order)] += whiten @ (stretch - np.eye(len(stretch))) @ back
    return whole


def _is_above(root: Matrix, floor: float) -> bool:
    """Say whether every eigenvalue passes the floor, at far less cost than finding them."""
    try:
        np.linalg.cholesky(root.T @ root - floor * np.eye(root.shape[1]))
    except np.linalg.LinAlgError:
        return False
    return True


def _axes(columns: Columns) -> tuple[Vector, Matrix]:
    """Return the sds and the principal axes of the directions that are more than rounding."""
    _, sds, axes = singular_decomposition(columns.root)
    real = sds > column_norms(axes * columns.rounding[:, None]) + 1e-14 * sds.max(initial=0.0)
    return sds[real], axes[:, real]


def _stretching(axes: Matrix, factors: Vector) -> Matrix:
    return np.eye(len(axes)) + (axes * (factors - 1)) @ axes.T
