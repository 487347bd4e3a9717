"""Blocks of rows, and the source that folds over them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from linbayes.core.common.columns import Chunk
from linbayes.core.linalg.arrays import Array, Indices, Matrix, Rows, Vector, dense, is_sparse
from linbayes.core.summaries.bounds import Bounds, less
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.precisions import packed
from linbayes.core.summaries.timeline import Neighbours, NewPoints
from linbayes.engine.parts import LocalParts, Parts
from linbayes.engine.threads import ordered_map, serial_blas, thread_count, threaded_pass
from linbayes.errors import InputError

S = TypeVar("S")

TILE_CELLS = 2**17  # 1 MB, so that a tile stays in cache between two products
_BLOCK_CELLS = 2**23
_THREADED_CELLS = 2**19
_SERIAL_WITH_SCALES = 1000  # where the nodes of the scales can have a thread each instead
SERIAL_COLUMNS = 400  # below this, waking BLAS threads costs more than they save


@dataclass(frozen=True)
class LevelRows:
    """Each row's level in one grouping, and the columns that the level's effects multiply."""

    codes: Indices  # those past the known levels stand for `new`
    z: Matrix
    new: tuple[str, ...] | NewPoints = ()

    def __getitem__(self, rows: Any) -> LevelRows:
        return LevelRows(self.codes[rows], self.z[rows], self.new)


@dataclass(frozen=True)
class Block:
    """Rows to fit, all of positive weight, or to predict. `x` is read a tile at a time."""

    x: Rows
    y: NDArray[Any]  # responses by column, or one class number a row
    weight: Vector | None = None
    rows: Indices | None = None  # the rows of x that y and weight describe, if not all
    x_low: Matrix | None = None  # what rounding took from the layout's recoded columns
    first: int = 0  # the number of rows before this block, where the source is numbered
    origin: int | None = None  # where x starts in the caller's array, for messages
    offset: Vector | None = None
    groups: tuple[LevelRows, ...] = ()
    further: tuple[Block, ...] = ()  # the same rows in the design of each further formula
    bounds: Bounds | None = None  # of a censored response, whose midpoints `y` then holds
    strata: Indices | None = None
    incomplete: Chunk | None = None  # the rows as they were read, if `x` only stands in for some
    between: tuple[Neighbours, ...] = ()  # of arranged rows, for each path that has new times
    precision: Vector | None = None  # in a family's fit, where `weight` always counts the rows

    @staticmethod
    def of(x: Rows) -> Block:
        """Rows whose response is unknown."""
        return Block(x, np.empty((x.shape[0], 0)))

    def __len__(self) -> int:
        return len(self.y)

    @property
    def total_weight(self) -> float:
        return len(self) if self.weight is None else float(self.weight.sum())

    def weight_of(self, span: slice) -> Vector | None:
        return None if self.weight is None else self.weight[span]

    def take(self, chosen: Indices) -> Block:
        return replace(
            self,
            y=self.y[chosen],
            weight=None if self.weight is None else self.weight[chosen],
            rows=chosen if self.rows is None else self.rows[chosen],
            x_low=None if self.x_low is None else self.x_low[chosen],
            offset=None if self.offset is None else self.offset[chosen],
            groups=tuple(group[chosen] for group in self.groups),
            further=tuple(own.take(chosen) for own in self.further),
            bounds=None if self.bounds is None else self.bounds[chosen],
            strata=None if self.strata is None else self.strata[chosen],
            incomplete=self.incomplete and self.incomplete.take(chosen),
            between=tuple(own[chosen] for own in self.between),
            precision=None if self.precision is None else self.precision[chosen],
        )

    def read(self, span: slice = slice(None)) -> Rows:
        if self.rows is not None:
            by_row = not is_sparse(self.x) and self.x.flags.c_contiguous
            # Unlike indexing, `take` lets other threads run, but it copies any other layout whole.
            return self.x.take(self.rows[span], axis=0) if by_row else self.x[self.rows[span]]
        return self.x if span.indices(len(self)) == (0, len(self), 1) else self.x[span]

    def piece(self, span: slice) -> Block:
        """A run of rows, whose `x` holds those rows and no others."""
        return Block(
            self.read(span),
            self.y[span],
            self.weight_of(span),
            first=self.first + (span.start or 0),
            offset=None if self.offset is None else self.offset[span],
            groups=tuple(group[span] for group in self.groups),
            further=tuple(own.piece(span) for own in self.further),
            bounds=None if self.bounds is None else self.bounds[span],
            strata=None if self.strata is None else self.strata[span],
            incomplete=self.incomplete and self.incomplete.take(span),
            between=tuple(own[span] for own in self.between),
            precision=None if self.precision is None else self.precision[span],
        )

    @property
    def noise(self) -> Block | None:
        """Of a Gaussian response, whose only further formula is that of log σ."""
        return self.further[0] if self.further else None

    @property
    def stratum(self) -> Indices:
        return np.zeros(len(self), np.intp) if self.strata is None else self.strata

    def weighted(self, values: Array) -> Array:
        """For values with the rows on their last axis."""
        return values if self.weight is None else values * self.weight

    def plus_offset(self, eta: Array) -> Array:
        """For η with the rows on their first axis."""
        return eta if self.offset is None else (eta.T + self.offset).T

    def spans(self, cells: int = TILE_CELLS, *, width: int = 0) -> list[slice]:
        """Runs of rows. Sparse ones come whole unless the caller makes them `width` wide."""
        if not is_sparse(self.x):
            width = max(width, self.x.shape[1], 1)
        step = max(cells // width, 64) if width else max(len(self), 1)
        return [slice(start, min(start + step, len(self))) for start in range(0, len(self), step)]

    def pieces(self, cells: int = TILE_CELLS, *, width: int = 0) -> Iterator[Block]:
        spans = self.spans(cells, width=width)
        return iter([self]) if len(spans) == 1 and self.rows is None else map(self.piece, spans)

    def dense_tiles(self, cells: int = TILE_CELLS) -> Iterator[tuple[slice, Matrix]]:
        for span in self.spans(cells, width=self.x.shape[1]):
            yield span, dense(self.read(span))

    def reject_non_finite(self, names: tuple[str, ...]) -> None:
        """Say where the fault is, once a summary has shown that there is one."""
        for span, tile in self.dense_tiles():
            for row, column in np.argwhere(~np.isfinite(tile))[:1]:
                at = span.start + row if self.rows is None else self.rows[span][row]
                place = "" if self.origin is None else f" (row index {self.origin + at})"
                value = "a missing value, NaN" if np.isnan(tile[row, column]) else "an infinity"
                raise InputError(f"{names[column]} has {value}{place}. Drop or fill such rows.")
        if not np.isfinite(self.y).all():
            raise InputError("y has a missing (NaN) or infinite value. Drop such rows.")
        raise InputError("The values are too large: keep them below 1e150 by changing units.")


def _no_weight() -> InputError:
    return InputError("No rows are left: every weight is zero.")


@dataclass(frozen=True)
class Source:
    """A design matrix and its response, wherever the rows are."""

    parts: Parts[Block]
    layout: Layout
    sparse: bool = False
    none_left: Callable[[], InputError] = _no_weight

    def fold(self, summarise: Callable[[Block], S], merge: Callable[[S, S], S]) -> S:
        summary = self.parts.fold(summarise, merge)
        if summary is None:
            raise self.none_left()
        return summary

    def total(self, summarise: Callable[[Block], tuple[Any, ...]]) -> tuple[Any, ...]:
        """A fold whose summaries add."""
        return self.fold(summarise, add_each)

    def map(self, change: Callable[[Block], Block | None]) -> Source:
        return replace(self, parts=self.parts.map(change))

    def numbered(self) -> Source:
        return replace(self, parts=self.parts.numbered(len, _starting_at))

    def kept(self) -> Source:
        return replace(self, parts=self.parts.kept())

    def blas_threads(self, n_predictors: int = 1) -> AbstractContextManager[None]:
        sizes = sorted(group.n_levels * len(group.terms) for group in self.layout.groups)
        dense_columns = n_predictors * (self.layout.n_slopes + sum(sizes[:-1]))
        most = _SERIAL_WITH_SCALES if self.layout.has_scales else SERIAL_COLUMNS
        return serial_blas() if dense_columns < most else nullcontext()


def add_each(left: tuple[Any, ...], right: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(a + b for a, b in zip(left, right, strict=True))


def _starting_at(block: Block, first: int) -> Block:
    return replace(block, first=first)


def weighted_sum(values: Array, weight: Vector | None) -> Any:
    return values.sum(axis=0) if weight is None else weight @ values


def less_offset(block: Block) -> Block:
    """Under the identity link, an offset can simply be taken from the response."""
    if block.offset is None:
        return block
    bounds = None if block.bounds is None else less(block.bounds, block.offset)
    return replace(block, y=block.y - block.offset[:, None], offset=None, bounds=bounds)


def with_flat_response(block: Block) -> Block:
    """One response as a vector, which is how families take it."""
    y = block.y.reshape(len(block)) if block.bounds is None else block.bounds
    return replace(block, y=packed(y, block.precision), precision=None)


def one_response(block: Block, at: int) -> Block:
    """As a vector. Classes are one already."""
    if block.bounds is not None:
        return with_flat_response(block)
    return block if block.y.ndim == 1 else replace(block, y=block.y[:, at])


def blank_row(layout: Layout) -> Block:
    """One row of zeros, in the first level of each grouping."""
    groups = (LevelRows(np.zeros(1, np.intp), np.zeros((1, len(g.terms)))) for g in layout.groups)
    further = tuple(map(blank_row, layout.formulas.values()))
    return replace(Block.of(np.zeros((1, layout.n_slopes))), groups=tuple(groups), further=further)


def weighted_block(block: Block) -> Block | None:
    """The block without its rows of zero weight, or None if that leaves nothing."""
    if block.weight is not None and not block.weight.all():
        block = block.take(np.flatnonzero(block.weight))
    return block if len(block) else None


def block_spans(x: Rows, width: int = 0) -> list[slice]:
    """Equal runs of rows, the same number for each thread. Small inputs get one."""
    n_rows, n_columns = x.shape
    cells = max(4 * x.nnz if is_sparse(x) else n_rows * n_columns, n_rows * width)
    if cells < _THREADED_CELLS or (n_rows < 4 * n_columns and not is_sparse(x)):
        return [slice(0, n_rows)]
    threads = thread_count()
    count = threads * math.ceil(cells / (threads * max(_BLOCK_CELLS, 4 * n_columns**2)))
    edges = np.linspace(0, n_rows, min(count, n_rows) + 1).astype(int)
    return [slice(start, stop) for start, stop in pairwise(edges)]


def array_source(x: Rows, y: NDArray[Any], weight: Vector | None, layout: Layout) -> Source:
    spans = block_spans(x)
    blocks = (
        Block(
            x[span] if len(spans) > 1 else x,
            y[span],
            None if weight is None else weight[span],
            origin=span.start,
        )
        for span in spans
    )
    kept = [block for block in map(weighted_block, blocks) if block is not None]
    return Source(LocalParts.of(kept), layout, is_sparse(x))


def map_rows(
    work: Callable[[Block], Array], rows: Block, *, width: int = 0, cells: int = TILE_CELLS
) -> Array:
    """Apply `work` to pieces of the rows, in threads, and stack what it returns."""
    if len(rows) <= 64:
        return work(rows)

    def over(span: slice) -> list[Array]:
        return [work(piece) for piece in rows.piece(span).pieces(cells, width=width)]

    with threaded_pass():
        return np.concatenate(
            [p for run in ordered_map(over, block_spans(rows.x, width)) for p in run]
        )
