"""This module finds the triangular factor R of a block, by Cholesky where safe and else by QR.

R satisfies RᵀR = AᵀA for the augmented matrix A = sqrt(w) [1, x - shift, y - shift], which is
(rows, 1 + slopes + responses). Cholesky of AᵀA is the faster, but it squares the condition number,
so columns that nearly depend on others are finished by QR.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from scipy.linalg import lapack

from linbayes.common.arrays import (
    Indices,
    Matrix,
    Rows,
    Vector,
    column_norms,
    dense,
    is_sparse,
    or_one,
    scale_rows,
    shifted,
)
from linbayes.core.linalg.factor import cholesky, solve, triangularise
from linbayes.core.summaries.blocks import TILE_CELLS, Block

# A column is safe if the safe columns before it leave this share of its sum of squares.
_SAFE_PIVOT = 1e-5
_QR_IS_CHEAP = 2e6  # rows × columns², below which the whole block goes by QR


def choose_shift(block: Block) -> Vector:
    """Return a point near the mean of [x, y], from a few dozen evenly spaced rows.

    A constant column gets its exact value, so that it is shifted to exact zeros.
    """
    sampled = slice(0, len(block), max(len(block) // 32, 1))
    samples = (dense(block.read(sampled)), block.y[sampled])
    shift = np.concatenate([rows[0] + (rows - rows[0]).mean(axis=0) for rows in samples])
    if is_sparse(block.x):
        # A column that is mostly zeros is already near its mean, and stays sparse if unshifted.
        n_nonzero = np.bincount(block.read().indices, minlength=block.x.shape[1])
        shift[np.flatnonzero(2 * n_nonzero <= len(block))] = 0.0
    return shift


def augmented_tiles(block: Block, shift: Vector, *, whole: bool = False) -> Iterator[Rows]:
    """Yield A in runs of rows or, with `whole`, as one dense matrix.

    Dense tiles share a buffer, so each is valid only until the next.
    """
    n_slopes = block.x.shape[1]
    root_weights = None if block.weight is None else np.sqrt(block.weight)
    if is_sparse(block.x) and not whole:
        from scipy.sparse import hstack

        x = shifted(block.read(), shift[:n_slopes])
        pieces = [np.ones((len(block), 1)), x, block.y - shift[n_slopes:]]
        yield scale_rows(hstack([type(x)(piece) for piece in pieces], format="csr"), root_weights)
        return
    width = 1 + len(shift)
    cells = len(block) * width if whole else max(TILE_CELLS, 2 * width**2)
    buffer = None
    for span in block.spans(cells, width=width):
        x = block.read(span)
        x = dense(x) if is_sparse(x) else x
        if buffer is None:
            by_column = x.strides[0] < x.strides[1]
            buffer = np.ones((len(x), width), order="F" if by_column else "C")
        tile = buffer[: len(x)]
        np.subtract(x, shift[:n_slopes], out=tile[:, 1 : 1 + n_slopes], dtype=np.float64)
        np.subtract(block.y[span], shift[n_slopes:], out=tile[:, 1 + n_slopes :])
        if root_weights is not None:
            tile[:, 0] = 1.0
            tile *= root_weights[span, None]
        yield tile


def block_factor(block: Block, shift: Vector) -> Matrix | None:
    """Return the upper-triangular R with RᵀR = AᵀA, or None if A is not finite."""
    width = 1 + len(shift)
    small = len(block) * width**2 < _QR_IS_CHEAP
    if small or (len(block) < 2 * width and not is_sparse(block.x)):
        factor = triangularise(next(augmented_tiles(block, shift, whole=True)))
        return factor if np.isfinite(column_norms(factor)).all() else None
    gram = np.zeros((width, width))
    for tile in augmented_tiles(block, shift):
        gram += dense(tile.T @ tile)
    if not np.isfinite(gram).all():
        return None
    norms = np.sqrt(gram.diagonal())
    scale = or_one(norms)
    gram /= scale
    gram /= scale[:, None]
    # Pivoted Cholesky stops at the first unsafe column, so `rank` counts the safe ones.
    pivoted, order, rank, _ = lapack.dpstrf(gram, tol=_SAFE_PIVOT)
    if rank == np.count_nonzero(norms):
        empty = np.flatnonzero(norms == 0)
        gram[empty, empty] = 1.0
        unpivoted = cholesky(gram)
        if unpivoted is not None:
            return unpivoted * norms
    order = order - 1  # LAPACK counts from 1
    upper = np.triu(pivoted[:rank]) * norms[order]
    return _finish_by_qr(block, shift, upper, order)


def _finish_by_qr(block: Block, shift: Vector, upper: Matrix, order: Indices) -> Matrix:
    """Regress the unsafe columns on the safe ones, and factorise their residuals by QR.

    `upper` is (safe columns, all columns): the first rows of the factor, with its columns in
    `order`. The regression is corrected, in place, by up to two steps of iterative refinement.
    """
    rank, width = upper.shape
    leading, coupling = upper[:, :rank], upper[:, rank:]
    # Columns of zeros, such as levels that this block lacks, have nothing left to find.
    live = np.flatnonzero(coupling.any(axis=0))
    to_residual = np.zeros((width, len(live)))
    to_residual[order[rank + live], np.arange(len(live))] = 1.0
    for _ in range(2):
        to_residual[order[:rank]] = -solve(leading, coupling[:, live])
        cross_products = np.zeros_like(to_residual)
        residual_factor = np.zeros((0, len(live)))
        for tile in _thin_tiles(block, shift, len(live)):
            residual = tile @ to_residual
            cross_products += tile.T @ residual
            residual_factor = triangularise(residual_factor, residual)
        correction = solve(leading, cross_products[order[:rank]], transposed=True)
        coupling[:, live] += correction
        if (column_norms(correction) <= 1e-7 * column_norms(residual_factor)).all():
            break
    factor = np.zeros((rank + len(residual_factor), width))
    factor[:rank, order] = upper
    factor[rank:, order[rank + live]] = residual_factor
    return triangularise(factor)


def _thin_tiles(block: Block, shift: Vector, width: int) -> Iterator[Rows]:
    """Yield tiles of A whose product with `width` columns is small, even where A is sparse."""
    step = max(TILE_CELLS // max(width, 1), 4 * width)
    for tile in augmented_tiles(block, shift):
        yield from (tile[start : start + step] for start in range(0, tile.shape[0], step))
