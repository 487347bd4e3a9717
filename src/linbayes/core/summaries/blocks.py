"""This module holds blocks of rows, and the source that makes passes over them.

A fit never needs all of its rows at once. It summarises each block and merges the summaries, which
is called a fold. So arrays, files and Dask share one implementation.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from linbayes.common.arrays import Array, Indices, Mask, Matrix, Rows, Vector, dense, is_sparse
from linbayes.common.columns import Chunk
from linbayes.core.summaries.bounds import Bounds, less
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.precisions import packed
from linbayes.core.summaries.timeline import Neighbours, NewPoints
from linbayes.core.summaries.visits import VisitRows
from linbayes.errors import InputError
from linbayes.parallel.parts import LocalParts, Parts
from linbayes.parallel.threads import ordered_map, serial_blas, thread_count, threaded_pass

S = TypeVar("S")

Responses: TypeAlias = NDArray[Any]
"""An array of responses holds floats, class numbers or records, as `Block.y` says."""

Sums: TypeAlias = tuple[Any, ...]
"""A tuple of sums may hold anything that adds: numbers, arrays, lists or summaries."""

# A cell is one number of a matrix, which takes 8 bytes.
TILE_CELLS = 2**17  # 1 MB, so that a tile stays in cache between two products
_BLOCK_CELLS = 2**23  # 64 MB, the usual limit on a block that is cut from an array
_THREADED_CELLS = 2**19  # 4 MB, below which an array is one block and takes one thread
SERIAL_COLUMNS = 400  # below this, waking BLAS threads costs more than they save
# The same limit where each node of the hyperparameters can have a thread instead.
_SERIAL_WITH_SCALES = 1000


@dataclass(frozen=True)
class LevelRows:
    """The random-effect design of one grouping: row i adds z[i] @ effects[codes[i]] to η."""

    codes: Indices  # (rows,): each row's level. Numbers past the known levels count through `new`.
    z: Matrix  # (rows, terms): the columns that a level's effects multiply
    new: tuple[str, ...] | NewPoints = ()  # the labels, or a series' times, that the fit never saw

    def __getitem__(self, rows: slice | Indices | Mask) -> LevelRows:
        return LevelRows(self.codes[rows], self.z[rows], self.new)


@dataclass(frozen=True)
class Block:
    """Some rows of a model's design, with all that goes with them, to fit or to predict.

    Below, n is `len(block)`. An optional field is None or empty where the model has no such thing.
    """

    x: Rows
    """This is the design matrix without its intercept: (n, slopes), dense or CSR.

    If `rows` is set it holds other rows too, so `read` is the safe way to it.
    """
    y: Responses
    """The responses are (n, responses), or (n,) class numbers, or (n, 0) if they are unknown.

    `with_flat_response` makes them (n,) for a family: floats, or records with bounds or precisions.
    """
    weight: Vector | None = None
    """The (n,) weights are counts, or precisions if the method takes them so. None means all 1.

    Rows of weight 0 are dropped before a fit, except in the folds of `class_folds`.
    """
    rows: Indices | None = None
    """These (n,) indices pick the block's rows from `x`, which saves a copy. None means all."""
    x_low: Matrix | None = None
    """This is what rounding took from the layout's recoded powers: (n, those columns).

    Least squares adds it back when it refines its solution in doubled precision.
    """
    first: int = 0
    """This many rows come before the block, if its source is numbered or it is a `piece`."""
    origin: int | None = None
    """The first row of `x` has this index in the user's array. Only messages use it."""
    offset: Vector | None = None
    """This is the known part of each row's linear predictor: (n,).

    Rows that only a `Predictor` reads may have one for each of several predictors: (n, predictors).
    """
    groups: tuple[LevelRows, ...] = ()
    """The n rows have a random-effect design for each of `Layout.groups`."""
    further: tuple[Block, ...] = ()
    """The n rows have a block, with no response, for each of `Layout.formulas`, such as noise=."""
    bounds: Bounds | None = None
    """A censored response has (n,) records of low, high and entry. `y` holds their midpoints."""
    strata: Indices | None = None
    """These (n,) numbers give each row's stratum, which has a baseline hazard of its own."""
    incomplete: Chunk | None = None
    """If some lack a predictor, these are the n rows as read, and `x` holds likely values."""
    between: tuple[Neighbours, ...] = ()
    """Each series with new times has the seen times beside the n rows, and the weights on them.

    A posterior sets this when it arranges rows to predict.
    """
    precision: Vector | None = None
    """These (n,) values divide the rows' dispersions in a family's fit, where `weight` counts."""
    visits: VisitRows | None = None
    """With us(visit | id), these are the n rows' subjects and visits."""

    @staticmethod
    def of(x: Rows) -> Block:
        """Return a block of rows whose response is unknown."""
        return Block(x, np.empty((x.shape[0], 0)))

    def __len__(self) -> int:
        return len(self.y)

    @property
    def total_weight(self) -> float:
        return len(self) if self.weight is None else float(self.weight.sum())

    def weight_of(self, span: slice) -> Vector | None:
        return None if self.weight is None else self.weight[span]

    def take(self, chosen: Indices) -> Block:
        """Return the chosen rows. `x` is not copied: the result picks from it by `rows`."""
        return replace(
            self,
            y=self.y[chosen],
            weight=None if self.weight is None else self.weight[chosen],
            rows=chosen if self.rows is None else self.rows[chosen],
            x_low=None if self.x_low is None else self.x_low[chosen],
            offset=None if self.offset is None else self.offset[chosen],
            groups=tuple(group[chosen] for group in self.groups),
            further=tuple(block.take(chosen) for block in self.further),
            bounds=None if self.bounds is None else self.bounds[chosen],
            strata=None if self.strata is None else self.strata[chosen],
            incomplete=None if self.incomplete is None else self.incomplete.take(chosen),
            between=tuple(neighbours[chosen] for neighbours in self.between),
            precision=None if self.precision is None else self.precision[chosen],
            visits=None if self.visits is None else self.visits[chosen],
        )

    def read(self, span: slice = slice(None)) -> Rows:
        """Return the design matrix of a run of the block's rows, by default all of them."""
        if self.rows is not None:
            by_row = not is_sparse(self.x) and self.x.flags.c_contiguous
            # Unlike indexing, `take` lets other threads run, but it copies any other layout whole.
            return self.x.take(self.rows[span], axis=0) if by_row else self.x[self.rows[span]]
        return self.x if span.indices(len(self)) == (0, len(self), 1) else self.x[span]

    def piece(self, span: slice) -> Block:
        """Return a run of rows whose `x` holds no others. It has no `x_low` and no `origin`."""
        return Block(
            self.read(span),
            self.y[span],
            self.weight_of(span),
            first=self.first + (span.start or 0),
            offset=None if self.offset is None else self.offset[span],
            groups=tuple(group[span] for group in self.groups),
            further=tuple(block.piece(span) for block in self.further),
            bounds=None if self.bounds is None else self.bounds[span],
            strata=None if self.strata is None else self.strata[span],
            incomplete=None if self.incomplete is None else self.incomplete.take(span),
            between=tuple(neighbours[span] for neighbours in self.between),
            precision=None if self.precision is None else self.precision[span],
            visits=None if self.visits is None else self.visits[span],
        )

    @property
    def noise(self) -> Block | None:
        """Return the design of log σ for a Gaussian response, whose only further formula it is."""
        return self.further[0] if self.further else None

    @property
    def stratum(self) -> Indices:
        """Return each row's stratum, which is 0 if the model has none."""
        return np.zeros(len(self), np.intp) if self.strata is None else self.strata

    def weighted(self, values: Array) -> Array:
        """Multiply values by the rows' weights. The rows are on the last axis."""
        return values if self.weight is None else values * self.weight

    def plus_offset(self, eta: Array) -> Array:
        """Add the offset to a linear predictor. The rows are on the first axis."""
        return eta if self.offset is None else (eta.T + self.offset).T

    def spans(self, cells: int = TILE_CELLS, *, width: int = 0) -> list[slice]:
        """Cut the rows into runs of about so many cells, and of at least 64 rows but for the last.

        `width` is the cells that the caller needs for each row, if that is more than `x` has. A
        sparse block is one run unless it is given.
        """
        if not is_sparse(self.x):
            width = max(width, self.x.shape[1], 1)
        step = max(cells // width, 64) if width else max(len(self), 1)
        return [slice(start, min(start + step, len(self))) for start in range(0, len(self), step)]

    def pieces(self, cells: int = TILE_CELLS, *, width: int = 0) -> Iterator[Block]:
        """Yield a `piece` for each of the `spans`, or the block itself if it is one already."""
        spans = self.spans(cells, width=width)
        return iter([self]) if len(spans) == 1 and self.rows is None else map(self.piece, spans)

    def dense_tiles(self, cells: int = TILE_CELLS) -> Iterator[tuple[slice, Matrix]]:
        """Yield runs of rows, each with its design matrix as dense float64."""
        for span in self.spans(cells, width=self.x.shape[1]):
            yield span, dense(self.read(span))

    def reject_non_finite(self, names: tuple[str, ...]) -> None:
        """Raise an error that says where a value is not finite, once a summary has shown one."""
        for span, tile in self.dense_tiles():
            for row, column in np.argwhere(~np.isfinite(tile))[:1]:
                index = span.start + row if self.rows is None else self.rows[span][row]
                place = "" if self.origin is None else f" (row index {self.origin + index})"
                value = "a missing value, NaN" if np.isnan(tile[row, column]) else "an infinity"
                raise InputError(f"{names[column]} has {value}{place}. Drop or fill such rows.")
        if not np.isfinite(self.y).all():
            raise InputError("y has a missing (NaN) or infinite value. Drop such rows.")
        raise InputError("The values are too large: keep them below 1e150 by changing units.")


def _no_weight() -> InputError:
    return InputError("No rows are left: every weight is zero.")


@dataclass(frozen=True)
class Source:
    """A design matrix and its response as a sequence of blocks, in memory, in files or on Dask."""

    parts: Parts[Block]
    layout: Layout
    sparse: bool = False  # whether the blocks' `x` is CSR
    none_left: Callable[[], InputError] = _no_weight  # makes the error for a pass with no rows

    def fold(self, summarise: Callable[[Block], S], merge: Callable[[S, S], S]) -> S:
        """Summarise each block and merge the summaries in order, in one pass over the rows."""
        summary = self.parts.fold(summarise, merge)
        if summary is None:
            raise self.none_left()
        return summary

    def total(self, summarise: Callable[[Block], Sums]) -> Sums:
        """Add up each block's tuple of sums, in one pass over the rows."""
        return self.fold(summarise, add_each)

    def map(self, change: Callable[[Block], Block | None]) -> Source:
        """Change each block when it is read. A block for which `change` returns None is dropped."""
        return replace(self, parts=self.parts.map(change))

    def numbered(self) -> Source:
        """Return the same source with `Block.first` set."""
        return replace(self, parts=self.parts.numbered(len, _starting_at))

    def kept(self) -> Source:
        """Return a source whose blocks are made once, however many passes follow."""
        return replace(self, parts=self.parts.kept())

    def blas_threads(self, n_predictors: int = 1) -> AbstractContextManager[None]:
        """Return a context that holds BLAS to one thread, unless the dense matrices are wide.

        The effects of the largest grouping don't count towards their width.
        """
        sizes = sorted(group.n_levels * len(group.terms) for group in self.layout.groups)
        dense_columns = n_predictors * (self.layout.n_slopes + sum(sizes[:-1]))
        most = _SERIAL_WITH_SCALES if self.layout.has_scales else SERIAL_COLUMNS
        return serial_blas() if dense_columns < most else nullcontext()


def add_each(left: Sums, right: Sums) -> Sums:
    return tuple(a + b for a, b in zip(left, right, strict=True))


def _starting_at(block: Block, first: int) -> Block:
    return replace(block, first=first)


def weighted_sum(values: Array, weight: Vector | None) -> Any:
    """Sum over the rows, which are on the first axis: to a float for a vector, else to an array."""
    return values.sum(axis=0) if weight is None else weight @ values


def less_offset(block: Block) -> Block:
    """Take the offset from the response, which gives the same model under the identity link."""
    if block.offset is None:
        return block
    bounds = None if block.bounds is None else less(block.bounds, block.offset)
    return replace(block, y=block.y - block.offset[:, None], offset=None, bounds=bounds)


def with_flat_response(block: Block) -> Block:
    """Make `y` what a family takes: one value or one record of bounds a row, with any precision."""
    y = block.y.reshape(len(block)) if block.bounds is None else block.bounds
    return replace(block, y=packed(y, block.precision), precision=None)


def one_response(block: Block, response: int) -> Block:
    """Keep one response, as a vector. Class numbers and bounds are one already."""
    if block.bounds is not None:
        return with_flat_response(block)
    return block if block.y.ndim == 1 else replace(block, y=block.y[:, response])


def blank_row(layout: Layout) -> Block:
    """Return one row of zeros, in the first level of each grouping."""
    groups = (LevelRows(np.zeros(1, np.intp), np.zeros((1, len(g.terms)))) for g in layout.groups)
    further = tuple(map(blank_row, layout.formulas.values()))
    return replace(Block.of(np.zeros((1, layout.n_slopes))), groups=tuple(groups), further=further)


def weighted_block(block: Block) -> Block | None:
    """Return the block without its rows of zero weight, or None if that leaves nothing."""
    if block.weight is not None and not block.weight.all():
        block = block.take(np.flatnonzero(block.weight))
    return block if len(block) else None


def block_spans(x: Rows, width: int = 0) -> list[slice]:
    """Cut the rows into equal runs, the same number for each thread. A small matrix is one run.

    `width` is the cells that the caller needs for each row, if that is more than `x` has.
    """
    n_rows, n_columns = x.shape
    cells = max(4 * x.nnz if is_sparse(x) else n_rows * n_columns, n_rows * width)
    if cells < _THREADED_CELLS or (n_rows < 4 * n_columns and not is_sparse(x)):
        return [slice(0, n_rows)]
    threads = thread_count()
    count = threads * math.ceil(cells / (threads * max(_BLOCK_CELLS, 4 * n_columns**2)))
    edges = np.linspace(0, n_rows, min(count, n_rows) + 1).astype(int)
    return [slice(start, stop) for start, stop in pairwise(edges)]


def array_source(x: Rows, y: Responses, weight: Vector | None, layout: Layout) -> Source:
    """Return a source over arrays in memory, without their rows of zero weight."""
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
    with_rows = [block for block in map(weighted_block, blocks) if block is not None]
    return Source(LocalParts.of(with_rows), layout, is_sparse(x))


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
            [result for run in ordered_map(over, block_spans(rows.x, width)) for result in run]
        )
