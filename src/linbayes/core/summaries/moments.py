"""This module holds the mean and scatter of rows, which every linear and Gaussian model needs.

The scatter is Σ w (row - mean)(row - mean)ᵀ. It is kept as a root, since forming it would square
the condition number.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from linbayes.common.arrays import Indices, Matrix, Vector, column_norms, shifted
from linbayes.core.linalg import doubled
from linbayes.core.linalg.factor import is_triangular, triangularise
from linbayes.core.summaries.block_factor import augmented_tiles, block_factor, choose_shift
from linbayes.core.summaries.blocks import Block, Source
from linbayes.core.summaries.scatter import Mean
from linbayes.errors import InputError
from linbayes.parallel.parts import merge_all

MAX_COLUMNS = 10_000
"""No square factor or Hessian is built that is wider than this, which takes 800 MB."""


@dataclass(frozen=True)
class Moments(Mean[Vector]):
    """Weighted rows of [x, y], reduced to what least squares needs.

    `factor.T @ factor` is the scatter about the mean. The factor is upper triangular, except
    that with far fewer rows than columns any short root serves, and is left as it comes.
    """

    n_rows: int
    log_weights: float  # Σ log w, which the likelihood needs when weights are precisions
    factor: Matrix  # (any number of rows, slopes + responses)

    @property
    def sd(self) -> Vector:
        """Return each column's weighted sd, with the total weight as the divisor."""
        return column_norms(self.factor) / math.sqrt(self.weight)

    def merge(self, other: Moments) -> Moments:
        """Return the moments of both sets of rows."""
        weight, mean, mean_low, between = self.pool(other)
        n_rows = self.n_rows + other.n_rows
        _check_size(n_rows, len(mean))
        if is_wide(n_rows, len(mean)):
            factor = np.vstack([self.factor, other.factor, between])
        else:
            factor = triangularise(self.factor, other.factor, between)
        return Moments(weight, mean, mean_low, n_rows, self.log_weights + other.log_weights, factor)

    def root(self, *, centred: bool) -> Matrix:
        """Return a root of the scatter about the mean or, if not `centred`, about zero."""
        if centred:
            return self.factor
        return triangularise(math.sqrt(self.weight) * self.mean, self.factor)

    def triangular(self) -> Moments:
        """Return the same moments with a triangular factor, in which no single row shows."""
        if is_triangular(self.factor):
            return self
        return replace(self, factor=triangularise(self.factor))


def check_square_fits(n_columns: int, what: str) -> None:
    """Refuse a square matrix of so many columns if it is too large. `what` starts the message."""
    if n_columns > MAX_COLUMNS:
        raise InputError(
            f"{what} takes at most {MAX_COLUMNS:,} coefficients, and this model has "
            f"{n_columns:,}. Use ridge, lasso or penalised logistic regression."
        )


def is_wide(n_rows: int, n_columns: int) -> bool:
    """Say whether the rows are so much fewer than the columns that a square matrix is wasteful."""
    return n_columns > max(2 * n_rows, 500)


def _check_size(n_rows: int, n_columns: int) -> None:
    """Refuse rows whose factor would have more cells than about the largest square one."""
    if min(n_rows, n_columns) * n_columns > (MAX_COLUMNS + 100) ** 2:
        raise InputError(
            f"This model can't hold {n_columns:,} columns with so many rows: the limit is "
            f"{MAX_COLUMNS:,} columns, or {MAX_COLUMNS**2:,} cells if rows are fewer. For sparse "
            "data of any width, use ridge, lasso or penalised logistic regression."
        )


def block_moments(names: tuple[str, ...], block: Block) -> Moments:
    """Return the moments of a block's [x, y]. `names` are the columns' names, for messages."""
    weight = block.total_weight
    _check_size(len(block), block.x.shape[1])
    with np.errstate(invalid="ignore", over="ignore"):
        shift = choose_shift(block)
        if is_wide(len(block), len(shift)):
            offset, factor = _centred_rows(block, shift)
        elif (full := block_factor(block, shift)) is not None:
            # The first column is the constant, so the first row gives the mean less the shift.
            offset, factor = full[0, 1:] / full[0, 0], full[1:, 1:]
        else:
            offset, factor = np.full_like(shift, np.nan), np.zeros((0, len(shift)))
    if not np.isfinite(offset).all():
        block.reject_non_finite(names)
    log_weights = 0.0 if block.weight is None else float(np.log(block.weight).sum())
    mean, mean_low = doubled.add(shift, offset)
    return Moments(weight, mean, mean_low, len(block), log_weights, factor)


def _centred_rows(block: Block, shift: Vector) -> tuple[Vector, Matrix]:
    """Return the mean less the shift, and a root of the scatter that has N - 1 rows."""
    rows = next(augmented_tiles(block, shift, whole=True))
    root_weights = rows[:, 0]
    offset = (root_weights @ rows)[1:] / block.total_weight
    # One Householder reflection takes the mean out, and leaves the N - 1 rows of the scatter.
    norm = math.sqrt(block.total_weight)
    pivot = (rows[0, 1:] + norm * offset) / (root_weights[0] + norm)
    factor = rows[1:, 1:]
    for root, row in zip(root_weights[1:], factor, strict=True):
        row -= root * pivot
    return offset, factor


def summarise(source: Source, previous: Moments | None = None) -> Moments:
    """Return the moments of the source's rows, added to any earlier ones."""
    moments = source.fold(partial(block_moments, source.layout.names), Moments.merge)
    return moments if previous is None else previous.merge(moments)


def without_response(block: Block) -> Block:
    return replace(block, y=np.empty((len(block), 0)))


Groups = tuple[Moments | None, ...]
"""These are the moments of each class or fold, with None for one that has no rows."""


def merge_groups(left: Groups, right: Groups) -> Groups:
    """Merge two sets of moments, group by group."""
    return tuple(merge_all(Moments.merge, pair) for pair in zip(left, right, strict=True))


def summarise_groups(
    source: Source,
    n_groups: int,
    group_of: Callable[[Block], Indices],
    prepare: Callable[[Block, int], Block],
) -> Groups:
    """Return the moments of each class or fold, in one pass.

    `group_of` numbers a block's rows by group. `prepare` takes one group's rows and its number, and
    returns the block to summarise.
    """
    names = source.layout.names

    def by_group(block: Block) -> Groups:
        groups = group_of(block)
        members = (np.flatnonzero(groups == group) for group in range(n_groups))
        return tuple(
            block_moments(names, prepare(block.take(rows), group)) if len(rows) else None
            for group, rows in enumerate(members)
        )

    return source.fold(by_group, merge_groups)


@dataclass(frozen=True)
class _ColumnSquares(Mean[Vector]):
    """The columns' means, and the diagonal alone of their scatter."""

    squares: Vector

    def merge(self, other: _ColumnSquares) -> _ColumnSquares:
        weight, mean, mean_low, between = self.pool(other)
        squares = self.squares + other.squares + between * between
        return _ColumnSquares(weight, mean, mean_low, squares)


def column_moments(source: Source) -> tuple[Vector, Vector]:
    """Return each column's mean and sd, for a design that is too wide to factorise."""
    columns = source.fold(partial(_column_squares, source.layout.names), _ColumnSquares.merge)
    return columns.mean, np.sqrt(columns.squares / columns.weight)


def _column_squares(names: tuple[str, ...], block: Block) -> _ColumnSquares:
    """Return a block's column means and sums of squares, without making sparse columns dense."""
    with np.errstate(invalid="ignore", over="ignore"):
        shift = choose_shift(without_response(block))
        sums, squares = np.zeros((2, len(shift)))
        for piece in block.pieces():
            x = shifted(piece.x, shift)
            weight = np.ones(len(piece)) if piece.weight is None else piece.weight
            sums += weight @ x
            squares += weight @ (x * x)
    if not np.isfinite(squares).all():
        block.reject_non_finite(names)
    total = block.total_weight
    squares = np.maximum(squares - sums**2 / total, 0.0)
    mean, mean_low = doubled.add(shift, sums / total)
    return _ColumnSquares(total, mean, mean_low, squares)
