"""Narrowing the default prior along the directions in which a likelihood has no maximum.

Under a log link, rows of zeros and censored times bound η on one side only. A 0/1 column that is 1
in one row of a hundred has a slope of sd 25, and if those rows are all of that kind, half of that
prior is left. No Gaussian describes it, and its mean of exp(η) is astronomical. So along each
direction that no informative row sees, the rows that it moves get the prior of a category's level.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from linbayes.core.linalg.arrays import Mask, Matrix, Vector, dense, row_squares
from linbayes.core.priors.default import SLOPE_SD
from linbayes.core.priors.learned import DensePrior
from linbayes.core.summaries.blocks import Block, Source
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.level_sums import ColumnSummary
from linbayes.core.summaries.moments import Groups, Moments, merge_groups

_UNSEEN = 1e-6  # the sd of η over the informative rows, below which they don't see a direction
_MOST_COORDINATES = 1000


def narrowed(
    prior: DensePrior, source: Source, moments: Moments, informative: Callable[[Block], Mask]
) -> DensePrior:
    """Return the plain terms' prior, in which no unseen direction moves its rows by over 2.5."""
    layout, slopes = source.layout, prior.basis[1:]
    if not 0 < slopes.shape[1] <= _MOST_COORDINATES:
        return prior
    n_idle = _null_space(_root(moments, layout) @ slopes).shape[1]  # directions that move no row
    # A few rows of each block usually see all the others, which saves a full pass.
    for most in (5 * len(slopes) + 100, None):
        (seen,) = source.fold(
            partial(_informative_moments, layout, informative, most), merge_groups
        )
        unseen = _null_space(_root(seen, layout) @ slopes) if seen else np.eye(slopes.shape[1])
        if unseen.shape[1] <= n_idle:
            return prior
    centre = (seen or moments).mean[: layout.n_plain] * layout.intercept
    scatter, counts = source.total(partial(_row_moments, centre, slopes @ unseen))
    squares, axes = (part[..., n_idle:] for part in np.linalg.eigh(scatter))
    whiten = axes / np.sqrt(squares)
    # Along each of these axes: one over the mean variance of the rows that it moves.
    precisions, turn = np.linalg.eigh(whiten.T @ counts @ whiten)
    factors = np.minimum(SLOPE_SD * np.sqrt(np.abs(precisions)), 1.0)
    change = (whiten @ turn * (factors - 1)) @ (axes * np.sqrt(squares) @ turn).T
    return replace(prior, basis=prior.basis + prior.basis @ unseen @ change @ unseen.T)


def _root(moments: Moments, layout: Layout) -> Matrix:
    return moments.root(centred=layout.intercept)[:, : layout.n_plain] / math.sqrt(moments.weight)


def _null_space(root: Matrix) -> Matrix:
    """Return an orthonormal basis of the directions that these rows don't see."""
    _, sds, axes = np.linalg.svd(root)
    return axes[(sds > _UNSEEN).sum() :].T


def _informative_moments(
    layout: Layout, informative: Callable[[Block], Mask], most: int | None, block: Block
) -> Groups:
    rows = np.flatnonzero(informative(block))[:most]
    return (ColumnSummary.of(layout, block.take(rows)).moments if len(rows) else None,)


def _row_moments(centre: Vector, slopes: Matrix, block: Block) -> tuple[Matrix, Matrix]:
    """Sum u uᵀ and u uᵀ / |u|², where u holds how far each direction moves a row's η."""
    scatter, counts = np.zeros((2, slopes.shape[1], slopes.shape[1]))
    for rows in block.pieces():
        moves = (dense(rows.read())[:, : len(centre)] - centre) @ slopes
        scatter += rows.weighted(moves.T) @ moves
        counts += rows.weighted(moves.T / (row_squares(moves) + _UNSEEN**2)) @ moves
    return scatter, counts
