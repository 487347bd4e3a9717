"""This module finds exact copies of rows, in a table whose terms could interpolate its rows.

In such a table a copy is the only replication, and it would show a noise of exactly zero. So the
fit counts copies once. The search is given up, with a result of None, as soon as the distinct rows
outnumber the coefficients or two rows differ in their responses alone.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

import numpy as np

from linbayes.common.arrays import Indices, Matrix, Rows, Vector, is_sparse
from linbayes.common.hashing import Hashes, column_salts, mixed, salted, shortened
from linbayes.core.summaries.blocks import Block, Source
from linbayes.core.summaries.layout import Layout

S = TypeVar("S")

_ROUNDED_BITS = np.uint64(12)  # a basis may round a row's last bits differently in another block
_FIRST_LOOK = 64  # rows past the limit, among which most tall tables show that they are tall


@dataclass(frozen=True)
class Fingerprints:
    """The distinct rows of a table, in the order of their `columns` hashes.

    Hashes are whole numbers of 52 bits, held as floats so that a model file keeps them exactly.
    A hash of one number could be undone, so a response is hashed with its row's columns.
    """

    columns: Vector  # the hash of each row's predictors, offset and levels
    responses: Vector  # the hash of its responses
    weights: Vector  # the total over its copies
    copies: Vector  # how many times it comes
    first_rows: Vector  # the number of each row's first copy

    @staticmethod
    def in_any_order(
        columns: Vector, responses: Vector, weights: Vector, copies: Vector
    ) -> Fingerprints:
        """Rebuild a saved fit's fingerprints, for which the order of the rows no longer matters."""
        return Fingerprints(columns, responses, weights, copies, copies.cumsum() - copies)

    def __len__(self) -> int:
        return len(self.columns)

    @property
    def n_rows(self) -> int:
        return int(self.copies.sum())

    def has_repeats(self, precisions: bool) -> bool:
        """Say whether some row comes more than once. A weight above 1 does, if it is a count."""
        return bool((self.copies if precisions else self.weights).max() > 1 + 1e-9)

    def counted_once(self, precisions: bool) -> Vector:
        """Return each distinct row's weight without repeats: its mean precision, or at most 1."""
        return self.weights / self.copies if precisions else np.minimum(self.weights, 1.0)

    def places(self, layout: Layout, rows: Block) -> Indices:
        """Return the places among the distinct rows of some of the table's own rows."""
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
    """Join the fingerprints of two runs of rows. Past `limit` distinct rows, return None."""
    if earlier is None or later is None:
        return None
    joined = Fingerprints(
        np.append(earlier.columns, later.columns),
        np.append(earlier.responses, later.responses),
        np.append(earlier.weights, later.weights),
        np.append(earlier.copies, later.copies),
        np.append(earlier.first_rows, later.first_rows + earlier.n_rows),
    )
    return _distinct(joined, limit)


def first_copies(source: Source, distinct: Fingerprints, weights: Vector) -> Source:
    """Keep one copy of each distinct row, with these weights. A weight of 0 drops the row."""
    order = np.argsort(distinct.first_rows)
    order = order[weights[order] > 0]
    numbers = distinct.first_rows[order].astype(np.intp)
    return source.numbered().map(partial(_numbered_rows, numbers, weights[order]))


def _numbered_rows(numbers: Indices, weights: Vector, block: Block) -> Block | None:
    """Keep a block's rows that have these sorted numbers in the table, with these weights."""
    start, stop = np.searchsorted(numbers, [block.first, block.first + len(block)])
    if start == stop:
        return None
    return replace(block.take(numbers[start:stop] - block.first), weight=weights[start:stop])


@dataclass(frozen=True)
class _WatchedSource(Source):
    """A source whose first fold also fingerprints the rows.

    The caller's function makes that fold and returns only its own summary. So the fingerprints are
    put in the list `first_pass`, which `with_fingerprints` alone reads.
    """

    first_pass: list[Fingerprints | None] = field(default_factory=list)

    def fold(self, summarise: Callable[[Block], S], merge: Callable[[S, S], S]) -> S:
        """Fold as any source does, and the first time fingerprint the blocks as well."""
        if self.first_pass:
            return super().fold(summarise, merge)
        layout = self.layout
        limit = n_coefficients(layout)
        summary, distinct = super().fold(
            lambda block: (summarise(block), _of_block(layout, limit, block)),
            lambda a, b: (merge(a[0], b[0]), merge_fingerprints(limit, a[1], b[1])),
        )
        self.first_pass.append(distinct)
        return summary


def _of_block(layout: Layout, limit: int, block: Block) -> Fingerprints | None:
    """Fingerprint a block, or return None. Its first rows are tried first, which is cheap."""
    head = slice(0, 2 * limit + _FIRST_LOOK)
    if len(np.unique(block.y[head].reshape(min(head.stop, len(block)), -1)[:, 0])) > limit:
        return None
    if len(block) > head.stop and _of_block(layout, limit, block.piece(head)) is None:
        return None
    ones = np.ones(len(block))
    every_row = Fingerprints(
        _column_hashes(layout, block),
        _response_hashes(layout, block),
        ones if block.weight is None else block.weight,
        ones,
        np.arange(len(block), dtype=np.float64),
    )
    return _distinct(every_row, limit)


def _distinct(rows: Fingerprints, limit: int) -> Fingerprints | None:
    """Merge the entries whose columns agree, or return None if the rows can't be interpolated."""
    columns, first, place = np.unique(rows.columns, return_index=True, return_inverse=True)
    # Two responses at the same columns are true replicates, which no terms can interpolate.
    if len(columns) > limit or (rows.responses != rows.responses[first][place]).any():
        return None
    weights, copies = (np.bincount(place, v).astype(float) for v in (rows.weights, rows.copies))
    return Fingerprints(columns, rows.responses[first], weights, copies, rows.first_rows[first])


def _response_hashes(layout: Layout, block: Block) -> Vector:
    """Hash the responses under a key: a second hash of the columns, which is kept nowhere."""
    key = _column_hashes(layout, block, seed=1).view(np.uint64)
    return _as_floats(mixed(mixed(key) + _row_hashes(block.y.reshape(len(block), -1))))


def _column_hashes(layout: Layout, block: Block, seed: int = 0) -> Vector:
    """Hash all that sets each row's linear predictor: its columns, offset and levels."""
    hashes = np.concatenate(
        [_row_hashes(block.read(span), rounded=True, seed=seed) for span in block.spans()]
    )
    others: list[Matrix | Indices] = [] if block.offset is None else [block.offset[:, None]]
    for group, rows in zip(layout.groups, block.groups, strict=True):
        if group.timeline is None:
            others.append(rows.codes[:, None])
        else:  # an update renumbers a series' points
            others.append(group.timeline.series[rows.codes, None])
            others.append(group.timeline.times[rows.codes, None])
        others.append(rows.z)
    if others:
        hashes = mixed(hashes) + _row_hashes(np.hstack(others), seed=seed)
    return _as_floats(hashes)


def _row_hashes(rows: Rows, *, rounded: bool = False, seed: int = 0) -> Hashes:
    """Hash each row, alike whether it is sparse or dense. Another seed gives another hash.

    With `rounded`, the last bits of each value are rounded away first.
    """
    salts = column_salts(rows.shape[1])
    if seed:
        salts = mixed(salts + np.uint64(seed)) | np.uint64(1)
    values = rows.data if is_sparse(rows) else rows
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
