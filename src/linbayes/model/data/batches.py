"""A record of the batches of rows that a model has seen, which holds none of their values."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np

from linbayes.common.arrays import Indices, Vector
from linbayes.common.columns import Categories, Chunk, Column
from linbayes.common.hashing import HASH_RANGE, Hashes, column_salts, mixed, salted, shortened

if TYPE_CHECKING:
    from linbayes.core.inference.drift import Drift

N_COUNTERS = 1024
N_MADE_UP = 128  # rows that pad a model's sketch, so that a guess can't be checked against it
_FEWEST_SUMMED = 3  # rows, below which a checksum could be undone by guessing
_MOST_BATCHES = 1000
_TILE_ROWS = 2**14  # so that the hashes stay in cache


def as_numbers(column: Column) -> Vector:
    """Return a column's numbers, or for each label a number that depends only on its text."""
    if not isinstance(column, Categories):
        return np.asarray(column, np.float64)
    labels = [zlib.crc32(label.encode(errors="replace")) + 1.0 for label in column.labels]
    return np.array([*labels, 0.0])[column.codes]


def row_hashes(chunk: Chunk, names: Sequence[str]) -> Hashes:
    """Hash each row's values in these columns."""
    columns = [as_numbers(chunk.columns[name]) for name in names]
    salts = column_salts(len(names))
    hashes = np.ones(len(chunk), np.uint64)
    buffer = np.empty(_TILE_ROWS, np.uint64)
    for start in range(0, len(chunk), _TILE_ROWS):
        rows = slice(start, start + _TILE_ROWS)
        tile = hashes[rows]
        for values, salt in zip(columns, salts, strict=True):
            tile += salted(values[rows], salt, buffer[: len(tile)])
        tile[:] = mixed(tile)
    return hashes


def sketch_of(hashes: Hashes) -> Indices:
    """Return the count sketch of some rows: each adds 1 or -1 to the counter that its hash picks.

    The dot product of two sketches estimates the number of pairs of equal rows between them.
    """
    picks = (hashes & np.uint64(2 * N_COUNTERS - 1)).view(np.int64)
    up, down = np.bincount(picks, minlength=2 * N_COUNTERS).reshape(2, -1)
    return np.asarray(up - down)


@dataclass(frozen=True)
class RowsDigest:
    """Sums over some rows' hashes, in which neither their order nor their blocks matter."""

    n_rows: int = 0
    checksum: int = 0
    sketch: Indices = field(default_factory=lambda: np.zeros(N_COUNTERS, np.intp))

    @staticmethod
    def of(chunk: Chunk) -> RowsDigest:
        hashes = row_hashes(chunk, sorted(chunk.columns))
        return RowsDigest(len(chunk), int(shortened(hashes).sum()) % HASH_RANGE, sketch_of(hashes))

    def merge(self, other: RowsDigest) -> RowsDigest:
        checksum = (self.checksum + other.checksum) % HASH_RANGE
        return RowsDigest(self.n_rows + other.n_rows, checksum, self.sketch + other.sketch)


def _made_up(first: RowsDigest) -> Indices:
    """Return a sketch of random rows, whose seed only the true rows can give."""
    seed = np.random.SeedSequence(np.abs(first.sketch).astype(np.uint32))
    return sketch_of(seed.generate_state(N_MADE_UP).astype(np.uint64))


@dataclass(frozen=True)
class Batches:
    """The size and the checksum of the first fit's rows, and then of each update's."""

    sizes: tuple[int, ...] = ()
    checksums: tuple[int, ...] = ()
    n_beyond: int = 0  # rows that updates have brought from beyond the range of a basis
    drift: Drift | None = None
    sketch: Indices | None = None  # of all the rows, and the made-up ones

    def __post_init__(self) -> None:
        if self.sketch is not None and self.sketch.shape != (N_COUNTERS,):
            raise ValueError(f"a sketch has {N_COUNTERS} counters")

    def runs_of(self, size: int) -> list[int]:
        """Return the checksum of each run of successive batches that has this many rows."""
        totals = {0: 0}  # the sum of the first checksums, by their number of rows
        runs = []
        n_rows = total = 0
        for count, checksum in zip(self.sizes, self.checksums, strict=True):
            n_rows += count
            total += checksum
            totals[n_rows] = total
            if n_rows - size in totals:
                runs.append((total - totals[n_rows - size]) % HASH_RANGE)
        return runs

    def outer_runs(self) -> set[tuple[int, int]]:
        """Return the size and checksum of each run that has the first batch or the latest."""
        return {
            (size, total % HASH_RANGE)
            for step in (1, -1)
            for size, total in zip(
                accumulate(self.sizes[::step]), accumulate(self.checksums[::step]), strict=True
            )
        }

    def added(self, rows: RowsDigest, n_beyond: int = 0, drift: Drift | None = None) -> Batches:
        """Add a batch. Past a limit, the oldest updates are recorded as one.

        `n_beyond` and `drift` are the totals so far, and replace the old ones.
        """
        sizes = [*self.sizes, rows.n_rows]
        checksums = [*self.checksums, rows.checksum if rows.n_rows >= _FEWEST_SUMMED else 0]
        if len(sizes) > _MOST_BATCHES:
            sizes[1:3] = [sum(sizes[1:3])]
            checksums[1:3] = [sum(checksums[1:3]) % HASH_RANGE]
        sketch = rows.sketch + (_made_up(rows) if self.sketch is None else self.sketch)
        return Batches(tuple(sizes), tuple(checksums), n_beyond, drift, sketch)
