"""The mergeable summary behind every linear and Gaussian model."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from linbayes.core.linalg import doubled
from linbayes.core.linalg.arrays import Indices, Matrix, Vector, column_norms, shifted
from linbayes.core.linalg.factor import is_triangular, triangularise
from linbayes.core.summaries.block_factor import augmented_tiles, block_factor, choose_shift
from linbayes.core.summaries.blocks import Block, Source
from linbayes.core.summaries.scatter import ColumnScatter, Mean
from linbayes.errors import InputError

MAX_COLUMNS = 10_000
"""The widest square factor or Hessian that is built: 800 MB."""


@dataclass(frozen=True)
class Moments(Mean):
    """Weighted rows of [x, y], reduced to what least squares needs.

    `factor.T @ factor` is the scatter about the mean. The factor is upper triangular, except
    that with far fewer rows than columns any short root serves, and is left as it comes.
    """

    n_rows: int
    log_weights: float  # their sum, which the likelihood needs when weights are precisions
    factor: Matrix

    @property
    def sd(self) -> Vector:
        return column_norms(self.factor) / math.sqrt(self.weight)

    def merge(self, other: Moments) -> Moments:
        weight, mean, mean_low, between = self.pool(other)
        n_rows = self.n_rows + other.n_rows
        _check_size(n_rows, len(mean))
        stack = np.vstack if is_wide(n_rows, len(mean)) else lambda rows: triangularise(*rows)
        factor = stack([self.factor, other.factor, between])
        return Moments(weight, mean, mean_low, n_rows, self.log_weights + other.log_weights, factor)

    def root(self, *, centred: bool) -> Matrix:
        """A root of the scatter about the mean, or about zero for a model with no intercept."""
        if centred:
            return self.factor
        return triangularise(math.sqrt(self.weight) * self.mean, self.factor)

    def triangular(self) -> Moments:
        """The same summary, with nothing left that resembles the rows."""
        if is_triangular(self.factor):
            return self
        return replace(self, factor=triangularise(self.factor))


def check_square_fits(n_columns: int, what: str) -> None:
    if n_columns > MAX_COLUMNS:
        raise InputError(
            f"{what} takes at most {MAX_COLUMNS:,} coefficients, and this model has "
            f"{n_columns:,}. Use ridge, lasso or penalised logistic regression."
        )


def is_wide(n_rows: int, n_columns: int) -> bool:
    return n_columns > max(2 * n_rows, 500)


def _check_size(n_rows: int, n_columns: int) -> None:
    if min(n_rows, n_columns) * n_columns > (MAX_COLUMNS + 100) ** 2:
        raise InputError(
            f"This model can't hold {n_columns:,} columns with so many rows: the limit is "
            f"{MAX_COLUMNS:,} columns, or {MAX_COLUMNS**2:,} cells if rows are fewer. For sparse "
            "data of any width, use ridge, lasso or penalised logistic regression."
        )


def block_moments(names: tuple[str, ...], block: Block) -> Moments:
    weight = block.total_weight
    _check_size(len(block), block.x.shape[1])
    with np.errstate(invalid="ignore", over="ignore"):
        shift = choose_shift(block)
        if is_wide(len(block), len(shift)):
            offset, factor = _centred_rows(block, shift)
        elif (full := block_factor(block, shift)) is not None:
            offset, factor = full[0, 1:] / full[0, 0], full[1:, 1:]
        else:
            offset, factor = np.full_like(shift, np.nan), np.zeros((0, len(shift)))
    if not np.isfinite(offset).all():
        block.reject_non_finite(names)
    log_weights = 0.0 if block.weight is None else float(np.log(block.weight).sum())
    return Moments(weight, *doubled.add(shift, offset), len(block), log_weights, factor)


def _centred_rows(block: Block, shift: Vector) -> tuple[Vector, Matrix]:
    rows = next(augmented_tiles(block, shift, whole=True))
    roots = rows[:, 0]
    offset = (roots @ rows)[1:] / block.total_weight
    # One reflection takes the mean out, and leaves the N - 1 rows of the scatter.
    norm = math.sqrt(block.total_weight)
    pivot = (rows[0, 1:] + norm * offset) / (roots[0] + norm)
    factor = rows[1:, 1:]
    for root, row in zip(roots[1:], factor, strict=True):
        row -= root * pivot
    return offset, factor


def summarise(source: Source, previous: Moments | None = None) -> Moments:
    moments = source.fold(partial(block_moments, source.layout.names), Moments.merge)
    return moments if previous is None else previous.merge(moments)


def without_response(block: Block) -> Block:
    return replace(block, y=np.empty((len(block), 0)))


Groups = tuple[Moments | None, ...]


def merge_groups(left: Groups, right: Groups) -> Groups:
    return tuple(a.merge(b) if a and b else a or b for a, b in zip(left, right, strict=True))


def summarise_groups(
    source: Source,
    n_groups: int,
    group_of: Callable[[Block], Indices],
    prepare: Callable[[Block, int], Block],
) -> Groups:
    """One summary for each class or fold, in one pass. None for a group with no rows."""
    names = source.layout.names

    def by_group(block: Block) -> Groups:
        groups = group_of(block)
        members = (np.flatnonzero(groups == group) for group in range(n_groups))
        return tuple(
            block_moments(names, prepare(block.take(rows), group)) if len(rows) else None
            for group, rows in enumerate(members)
        )

    return source.fold(by_group, merge_groups)


def column_moments(source: Source) -> tuple[Vector, Vector]:
    """Each column's mean and sd, for designs too wide to factorise."""
    found = source.fold(partial(_column_scatter, source.layout.names), ColumnScatter.merge)
    return found.mean, np.sqrt(found.squares / found.weight)


def _column_scatter(names: tuple[str, ...], block: Block) -> ColumnScatter:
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
    return ColumnScatter(total, *doubled.add(shift, sums / total), squares)
