"""A uniform sample of rows, the same in any order or split, and a table that holds one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import TypeAlias, cast

import numpy as np

from linbayes.common.arrays import Indices, Mask, Vector
from linbayes.common.columns import Categories, Chunk, Column, Kind
from linbayes.common.hashing import Hashes, mixed
from linbayes.common.row_design import WORKING_WEIGHT
from linbayes.errors import InputError
from linbayes.io.tables import Table
from linbayes.model.data.batches import row_hashes
from linbayes.parallel.parts import LocalParts, Parts

_FIRST_BITS, _FURTHER_BITS = 18, 6  # of the hashes, by which the first and later passes count rows
_ROWS_PER_PREFIX = 16  # up to which the rows that share a marked row's prefix are all gathered

_FirstLook: TypeAlias = tuple[Indices, list[Chunk]]
"""The count of rows by the first bits of their hashes, and the rows themselves if they are few."""


def tickets(places: Indices, seed: int = 0) -> Hashes:
    """Return random whole numbers that depend only on the places and the seed (SplitMix64)."""
    x = (places.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    x += np.random.SeedSequence(seed).generate_state(1, np.uint64)
    return mixed(x)


def _joined(*parts: Column) -> Column:
    """Concatenate the parts of one column. Categories take the union of their labels."""
    labelled = [part for part in parts if isinstance(part, Categories)]
    if not labelled:
        return np.concatenate([np.asarray(part) for part in parts])
    labels = sorted({label for part in labelled for label in part.labels})
    places = {label: at for at, label in enumerate(labels)}
    codes = (
        np.array([*map(places.get, part.labels), -1], np.intp)[part.codes] for part in labelled
    )
    return Categories(np.concatenate(list(codes)), tuple(labels))


def concatenated(chunks: Sequence[Chunk]) -> Chunk:
    """Join chunks that have the same columns, keeping their rows' numbers."""
    columns = {name: _joined(*(c.columns[name] for c in chunks)) for name in chunks[0].columns}
    return Chunk(columns, np.concatenate([chunk.numbers for chunk in chunks]))


def _renumbered(chunk: Chunk, before: int) -> Chunk:
    return Chunk(chunk.columns, before + 1 + np.arange(len(chunk)))


def _hashes(chunk: Chunk) -> Hashes:
    """Hash the rows' values. Working weights are left out, as their last digits follow a sum."""
    columns: dict[str, Column] = {}
    for name, values in chunk.columns.items():
        if name == WORKING_WEIGHT:
            continue
        if isinstance(values, Categories):
            columns[name] = values
        else:  # every NaN gets the same bits, and so do both zeros
            columns[name] = np.where(values == values, values + 0.0, np.nan)
    return row_hashes(replace(chunk, columns=columns), list(columns))


@dataclass(frozen=True)
class _Marks:
    """The rows to sample, which are evenly spaced once all rows are in the order of their hashes.

    Each pass over the rows tells more of the leading bits of those rows' hashes.
    """

    n_bits: int
    prefixes: Hashes  # the distinct leading bits, sorted
    ranks: Indices  # of the marked rows, among all the rows that have those prefixes
    quotas: Indices  # how many marked rows have each prefix

    def find(self, hashes: Hashes) -> tuple[Indices, Mask]:
        """Return the place of each hash's prefix, and whether it is a marked one at all."""
        leading = hashes >> np.uint64(64 - self.n_bits)
        places = np.minimum(np.searchsorted(self.prefixes, leading), len(self.prefixes) - 1)
        return places, self.prefixes[places] == leading

    def counts(self, chunk: Chunk) -> Indices:
        """Count the rows by marked prefix and by the bits that follow it."""
        hashes = _hashes(chunk)
        places, marked = self.find(hashes)
        following = (hashes << np.uint64(self.n_bits)) >> np.uint64(64 - _FURTHER_BITS)
        bins = (places << _FURTHER_BITS) + following.astype(np.intp)
        return np.bincount(bins[marked], minlength=len(self.prefixes) << _FURTHER_BITS)

    def narrowed(self, counts: Indices, n_bits: int) -> _Marks:
        """Lengthen the prefixes by so many bits, given such counts."""
        ends = counts.cumsum()
        bins = np.searchsorted(ends, self.ranks, "right")
        marked, places, quotas = np.unique(bins, return_inverse=True, return_counts=True)
        old, following = np.divmod(marked, 2**n_bits)
        prefixes = (self.prefixes[old] << np.uint64(n_bits)) | following.astype(np.uint64)
        ranks = self.ranks - ends[bins] + counts[marked].cumsum()[places]
        return _Marks(self.n_bits + n_bits, prefixes, ranks, quotas)


@dataclass(frozen=True)
class _Candidates:
    """Rows in the order of their hashes. Of identical rows, a random few stand for all."""

    rows: Chunk
    hashes: Hashes
    copies: Indices  # that each stands for

    def at_most(self, quotas: Indices) -> _Candidates:
        """Keep no more copies of each row than its quota."""
        order = np.lexsort((tickets(self.rows.numbers), self.hashes))
        hashes = self.hashes[order]
        firsts = np.searchsorted(hashes, hashes)
        copies = np.bincount(firsts, self.copies[order], len(order)).astype(np.intp)
        kept = np.arange(len(order)) - firsts < quotas[order]
        return _Candidates(self.rows.take(order[kept]), hashes[kept], copies[kept])


def _marked_rows(parts: Parts[Chunk], marks: _Marks) -> Chunk:
    """Gather the marked rows in one more pass, and return them in the table's order."""

    def of_chunk(chunk: Chunk) -> _Candidates:
        hashes = _hashes(chunk)
        places, marked = marks.find(hashes)
        ones = np.ones(int(marked.sum()), np.intp)
        candidates = _Candidates(chunk.filter(marked), hashes[marked], ones)
        return candidates.at_most(marks.quotas[places[marked]])

    def merge(left: _Candidates, right: _Candidates) -> _Candidates:
        rows = concatenated([left.rows, right.rows])
        hashes = np.append(left.hashes, right.hashes)
        both = _Candidates(rows, hashes, np.append(left.copies, right.copies))
        return both.at_most(marks.quotas[marks.find(hashes)[0]])

    candidates = parts.fold(of_chunk, merge)
    assert candidates is not None
    firsts = np.searchsorted(candidates.hashes, candidates.hashes)
    hits = np.searchsorted(candidates.copies.cumsum(), marks.ranks, "right")
    rows = candidates.at_most(np.bincount(hits, minlength=len(firsts))[firsts]).rows
    return rows.take(np.argsort(rows.numbers))


def sample_rows(parts: Parts[Chunk], most: int) -> tuple[Chunk, int] | None:
    """Return at most so many rows, in order and numbered through all the parts, and their total.

    The rows' values alone decide which are taken, so their order and their source don't. A row
    that comes many times is taken in proportion.
    """

    def first_look(chunk: Chunk) -> _FirstLook:
        bins = (_hashes(chunk) >> np.uint64(64 - _FIRST_BITS)).astype(np.intp)
        return np.bincount(bins, minlength=2**_FIRST_BITS), [chunk] if len(chunk) <= most else []

    def merge(left: _FirstLook, right: _FirstLook) -> _FirstLook:
        counts = left[0] + right[0]
        return counts, left[1] + right[1] if counts.sum() <= most else []

    parts = parts.numbered(len, _renumbered)
    if (seen := parts.fold(first_look, merge)) is None:
        return None
    counts, chunks = seen
    n_rows = int(counts.sum())
    if n_rows <= most:
        return concatenated(chunks), n_rows
    ranks = (2 * np.arange(most) + 1) * n_rows // (2 * most)
    marks = _Marks(0, np.zeros(1, np.uint64), ranks, np.array([most])).narrowed(counts, _FIRST_BITS)
    while n_rows > _ROWS_PER_PREFIX << marks.n_bits:
        marks = marks.narrowed(cast(Indices, parts.fold(marks.counts, np.add)), _FURTHER_BITS)
    return _marked_rows(parts, marks), n_rows


def all_rows(parts: Parts[Chunk], most: int, purpose: str, *, may_be_empty: bool = False) -> Chunk:
    """Return all the rows in one chunk. If they are too many, the error names the `purpose`."""

    def merge(left: list[Chunk], right: list[Chunk]) -> list[Chunk]:
        if sum(map(len, left + right)) > most:
            raise InputError(f"{purpose} holds the rows in memory, and takes at most {most:,}.")
        return left + right

    chunks = parts.fold(lambda chunk: merge([chunk], []), merge)
    if not chunks or not (may_be_empty or any(map(len, chunks))):
        raise InputError("The data has no rows.")
    if len(chunks) == 1:
        return chunks[0]
    return _renumbered(concatenated(chunks), 0)


def in_own_order(rows: Chunk) -> Indices:
    """Return an order that the rows' values alone decide, so that draws find the same rows."""

    def key(values: Column) -> Vector | Indices:
        if not isinstance(values, Categories):
            return values
        ranks = np.argsort(np.argsort(np.array(values.labels, object)))
        return np.append(ranks, -1)[values.codes]

    keys = [key(values) for values in rows.columns.values()]
    return np.lexsort(keys[::-1]) if keys else np.arange(len(rows))


class SampledTable(Table):
    """Some of a table's rows, in the columns and kinds that later questions will ask for."""

    def __init__(self, table: Table, kinds: Mapping[str, Kind], most: int) -> None:
        sample = sample_rows(table.chunks(kinds), most)
        self.rows, self.n_read = sample or (Chunk({}, np.zeros(0, np.intp)), 0)
        self.source, self.reading, self.paths = table, table.reading, table.paths
        self.schema = replace(table.schema, kinds=dict(kinds))

    def with_rows(self, rows: Chunk) -> SampledTable:
        """Return another sample of the same table."""
        other = copy(self)
        other.rows = rows
        return other

    def chunks(self, kinds: Mapping[str, Kind], keep: Sequence[str] = ()) -> Parts[Chunk]:
        columns = {name: self.rows.columns[name] for name in kinds if len(self.rows)}
        return LocalParts.of([replace(self.rows, columns=columns)])


class NumberedTable(Table):
    """A whole table whose rows are numbered through all its parts, as those of a sample are."""

    def __init__(self, table: Table) -> None:
        self.source, self.reading, self.paths = table, table.reading, table.paths
        self.schema = table.schema

    def chunks(self, kinds: Mapping[str, Kind], keep: Sequence[str] = ()) -> Parts[Chunk]:
        return self.source.chunks(kinds, keep).numbered(len, _renumbered)
