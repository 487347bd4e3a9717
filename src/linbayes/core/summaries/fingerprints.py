"""Which rows are exact copies of each other, in a table whose terms could interpolate its rows.

There, a copy is the only thing that the terms don't explain, and it would show a noise of zero.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from linbayes.core.common.hashing import Hashes, column_salts, mixed, salted, shortened
from linbayes.core.linalg.arrays import Indices, Rows, Vector, is_sparse
from linbayes.core.summaries.blocks import Block, Source
from linbayes.core.summaries.layout import Layout

S = TypeVar("S")

_ROUNDED_BITS = np.uint64(12)  # a basis may round a row's last bits differently in another block
_FIRST_LOOK = 64  # rows past the limit, among which most tall tables show that they are tall


@dataclass(frozen=True)
class Fingerprints:
    """The distinct rows of a table, in the order of their `columns` hashes.

    Hashes are whole numbers of 52 bits, held as floats so that a model file keeps them exactly.
    """

    columns: Vector
    responses: Vector
    weights: Vector  # the total over each row's copies
    copies: Vector
    first_rows: Vector  # the number of each row's first copy

    def __len__(self) -> int:
        return len(self.columns)

    @property
    def n_rows(self) -> int:
        return int(self.copies.sum())

    def has_repeats(self, precisions: bool) -> bool:
        """Whether some row comes more than once. A count above 1 is a repeat as well."""
        return bool((self.copies if precisions else self.weights).max() > 1 + 1e-9)

    def counted_once(self, precisions: bool) -> Vector:
        """Return the weight that each distinct row has when its repeats are left out."""
        return self.weights / self.copies if precisions else np.minimum(self.weights, 1.0)

    def places(self, layout: Layout, rows: Block) -> Indices:
        """Find some of the table's own rows among the distinct ones."""
        return np.searchsorted(self.columns, _column_hashes(layout, rows))


def n_coefficients(layout: Layout) -> int:
    """Count the coefficients and effects, which bound the rows that a fit can interpolate."""
    effects = sum(group.n_levels * len(group.terms) for group in layout.groups)
    return len(layout.terms) + effects + sum(smooth.root.shape[1] for smooth in layout.smooths)


def fingerprints(source: Source) -> Fingerprints | None:
    """Fingerprint the rows. The result is None where the terms can't interpolate them."""
    return with_fingerprints(source, lambda watched: watched.total(lambda block: ()))[1]


def with_fingerprints(
    source: Source, summarise: Callable[[Source], S]
) -> tuple[S, Fingerprints | None]:
    """Summarise the rows, and fingerprint them in the same pass, so that a file is read once."""
    watched = _WatchedSource(source.parts, source.layout, source.sparse, source.none_left)
    return summarise(watched), watched.first_pass[0]


def merge_fingerprints(
    limit: int, earlier: Fingerprints | None, later: Fingerprints | None
) -> Fingerprints | None:
    """Join the fingerprints of two runs of rows. `limit` is the most distinct rows to keep."""
    if earlier is None or later is None:
        return None
    later = replace(later, first_rows=later.first_rows + earlier.n_rows)
    joined = map(np.append, vars(earlier).values(), vars(later).values())
    return _distinct(Fingerprints(*joined), limit)


def first_copies(source: Source, distinct: Fingerprints, weights: Vector) -> Source:
    """Keep one copy of each distinct row, with these weights. A weight of 0 drops the row."""
    order = np.argsort(distinct.first_rows)
    order = order[weights[order] > 0]
    numbers = distinct.first_rows[order].astype(np.intp)
    return source.numbered().map(partial(_numbered_rows, numbers, weights[order]))


def _numbered_rows(numbers: Indices, weights: Vector, block: Block) -> Block | None:
    start, stop = np.searchsorted(numbers, [block.first, block.first + len(block)])
    if start == stop:
        return None
    return replace(block.take(numbers[start:stop] - block.first), weight=weights[start:stop])


@dataclass(frozen=True)
class _WatchedSource(Source):
    """A source whose first fold also fingerprints the rows."""

    first_pass: list[Fingerprints | None] = field(default_factory=list)

    def fold(self, summarise: Callable[[Block], S], merge: Callable[[S, S], S]) -> S:
        if self.first_pass:
            return super().fold(summarise, merge)
        layout, limit = self.layout, n_coefficients(self.layout)
        summary, distinct = super().fold(
            lambda block: (summarise(block), _of_block(layout, limit, block)),
            lambda a, b: (merge(a[0], b[0]), merge_fingerprints(limit, a[1], b[1])),
        )
        self.first_pass.append(distinct)
        return summary


def _of_block(layout: Layout, limit: int, block: Block) -> Fingerprints | None:
    start = slice(0, 2 * limit + _FIRST_LOOK)
    if len(np.unique(block.y[start].reshape(min(start.stop, len(block)), -1)[:, 0])) > limit:
        return None
    if len(block) > start.stop and _of_block(layout, limit, block.piece(start)) is None:
        return None
    ones = np.ones(len(block))
    every_row = Fingerprints(
        _column_hashes(layout, block),
        _as_floats(_row_hashes(block.y.reshape(len(block), -1))),
        ones if block.weight is None else block.weight,
        ones,
        np.arange(len(block), dtype=np.float64),
    )
    return _distinct(every_row, limit)


def _distinct(rows: Fingerprints, limit: int) -> Fingerprints | None:
    columns, first, place = np.unique(rows.columns, return_index=True, return_inverse=True)
    # Two responses at the same columns are true replicates, which no terms can interpolate.
    if len(columns) > limit or (rows.responses != rows.responses[first][place]).any():
        return None
    weights, copies = (np.bincount(place, v).astype(float) for v in (rows.weights, rows.copies))
    return Fingerprints(columns, rows.responses[first], weights, copies, rows.first_rows[first])


def _column_hashes(layout: Layout, block: Block) -> Vector:
    hashes = np.concatenate([_row_hashes(block.read(span), True) for span in block.spans()])
    others: list[NDArray[Any]] = [] if block.offset is None else [block.offset[:, None]]
    for group, rows in zip(layout.groups, block.groups, strict=True):
        if group.timeline is None:
            others.append(rows.codes[:, None])
        else:  # an update renumbers a series' points
            others += [
                part[rows.codes, None] for part in (group.timeline.series, group.timeline.times)
            ]
        others.append(rows.z)
    if others:
        hashes = mixed(hashes) + _row_hashes(np.hstack(others))
    return _as_floats(hashes)


def _row_hashes(rows: Rows, rounded: bool = False) -> Hashes:
    """Hash each row, alike whether it is sparse or dense."""
    salts = column_salts(rows.shape[1])
    values: Any = rows.data if is_sparse(rows) else rows
    bits = np.add(values, 0.0, dtype=np.float64).view(np.uint64)  # adding 0 turns -0 into 0
    if rounded:
        bits += np.uint64(1) << (_ROUNDED_BITS - np.uint64(1))
        bits >>= _ROUNDED_BITS
    if not is_sparse(rows):
        return mixed(salted(bits, salts).sum(axis=1))
    running = np.cumsum(salted(bits, salts[rows.indices]))
    return mixed(np.diff(np.append(np.uint64(0), running)[rows.indptr]))


def _as_floats(hashes: Hashes) -> Vector:
    return shortened(hashes).astype(np.float64)
