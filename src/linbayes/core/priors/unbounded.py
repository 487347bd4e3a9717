"""This module narrows the default prior along directions in which a likelihood has no maximum.

Under a log link, rows of zeros and censored times bound η on one side only. The other rows are
called informative. A 0/1 column that is 1 in one row of a hundred has a slope of prior sd 25, and
if none of those rows is informative, half of that prior is left. No Gaussian describes it, and its
mean of exp(η) is astronomical. So along each direction that no informative row sees, the rows that
it moves get the prior of a category's level.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from linbayes.common.arrays import Mask, Matrix, Vector, dense, row_squares
from linbayes.core.priors.default import SLOPE_SD
from linbayes.core.priors.learned import DensePrior
from linbayes.core.summaries.blocks import Block, Source
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.level_sums import ColumnSummary
from linbayes.core.summaries.moments import Groups, Moments, merge_groups

_UNSEEN = 1e-6  # the sd of η over the informative rows, below which they don't see a direction
_MOST_COORDINATES = 1000  # a wider prior is left as it is, since the work is cubic in its width


def narrowed(
    prior: DensePrior, source: Source, moments: Moments, informative: Callable[[Block], Mask]
) -> DensePrior:
    """Return the plain terms' prior, with the sd of each unseen direction cut to size.

    One sd along such a direction then moves η by at most `SLOPE_SD`, in root mean square over the
    rows that it moves at all. `moments` are those of all the rows.
    """
    layout = source.layout
    slopes = prior.basis[1:]  # (slopes, coordinates)
    if not 0 < slopes.shape[1] <= _MOST_COORDINATES:
        return prior
    # Aliased directions move no row at all, and are left as they are.
    n_aliased = _null_space(_covariance_root(moments, layout) @ slopes).shape[1]
    # A few rows of each block usually see all the others, which saves a full pass.
    for most in (5 * len(slopes) + 100, None):
        (seen,) = source.fold(
            partial(_informative_moments, layout, informative, most), merge_groups
        )
        if seen is None:
            unseen = np.eye(slopes.shape[1])
        else:
            unseen = _null_space(_covariance_root(seen, layout) @ slopes)
        if unseen.shape[1] <= n_aliased:
            return prior
    centre = np.zeros(layout.n_plain)
    if layout.intercept:
        centre = (moments if seen is None else seen).mean[: layout.n_plain]
    scatter, counts = source.total(partial(_row_moments, centre, slopes @ unseen))
    squares, axes = np.linalg.eigh(scatter)
    squares, axes = squares[n_aliased:], axes[:, n_aliased:]
    whiten = axes / np.sqrt(squares)
    # Each generalised eigenvalue of the counts against the scatter is one over the mean square by
    # which its axis moves the rows that it moves.
    precisions, rotation = np.linalg.eigh(whiten.T @ counts @ whiten)
    factors = np.minimum(SLOPE_SD * np.sqrt(np.abs(precisions)), 1.0)
    change = (whiten @ rotation * (factors - 1)) @ (axes * np.sqrt(squares) @ rotation).T
    return replace(prior, basis=prior.basis + prior.basis @ unseen @ change @ unseen.T)


def _covariance_root(moments: Moments, layout: Layout) -> Matrix:
    """Return a root of the plain columns' covariance, taken about zero if there is no intercept."""
    return moments.root(centred=layout.intercept)[:, : layout.n_plain] / math.sqrt(moments.weight)


def _null_space(root: Matrix) -> Matrix:
    """Return an orthonormal basis of the directions that these rows don't see."""
    _, sds, axes = np.linalg.svd(root)
    return axes[(sds > _UNSEEN).sum() :].T


def _informative_moments(
    layout: Layout, informative: Callable[[Block], Mask], most: int | None, block: Block
) -> Groups:
    """Return the moments of a block's informative rows, or of the first `most`, as one group."""
    rows = np.flatnonzero(informative(block))[:most]
    return (ColumnSummary.of(layout, block.take(rows)).moments if len(rows) else None,)


def _row_moments(centre: Vector, slopes: Matrix, block: Block) -> tuple[Matrix, Matrix]:
    """Sum w u uᵀ and w u uᵀ / |u|², where u holds how far each direction moves a row's η.

    The second sum counts the rows that each direction moves, whatever the size of the move.
    """
    scatter, counts = np.zeros((2, slopes.shape[1], slopes.shape[1]))
    for rows in block.pieces():
        moves = (dense(rows.read())[:, : len(centre)] - centre) @ slopes
        scatter += rows.weighted(moves.T) @ moves
        counts += rows.weighted(moves.T / (row_squares(moves) + _UNSEEN**2)) @ moves
    return scatter, counts
