"""A record of the batches of rows that a model has seen, which holds none of their values."""

from __future__ import annotations

import zlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from linbayes.core.common.columns import Categories, Chunk
from linbayes.core.inference.drift import Drift

HASH_RANGE = 2**52  # so that a model file keeps a hash exactly
_MOST_BATCHES = 1000
_TILE_ROWS = 2**14  # so that the hashes stay in cache
_MULTIPLIER, _HALF = np.uint64(0x9E3779B97F4A7C15), np.uint64(32)


def row_hashes(chunk: Chunk, names: list[str]) -> NDArray[np.uint64]:
    """Hash each row's values in these columns."""
    hashes = np.ones(len(chunk), np.uint64)
    for name in names:
        column = chunk.columns[name]
        if isinstance(column, Categories):
            labels = [zlib.crc32(label.encode(errors="replace")) for label in column.labels]
            hashes += np.array([*labels, 0], np.uint64)[column.codes]
        else:
            hashes += np.asarray(column, np.float64).view(np.uint64)
        hashes ^= hashes >> _HALF
        hashes *= _MULTIPLIER
    hashes ^= hashes >> _HALF
    return hashes * _MULTIPLIER


def checksum_of(chunk: Chunk) -> int:
    """Add up the rows' hashes, so that neither their order nor their blocks matter."""
    names = sorted(chunk.columns)
    tiles = (row_hashes(tile, names) >> np.uint64(12) for tile in chunk.pieces(_TILE_ROWS))
    return sum(int(hashes.sum()) for hashes in tiles) % HASH_RANGE


@dataclass(frozen=True)
class Batches:
    """The first fit's rows, and then each update's."""

    sizes: tuple[int, ...] = ()
    checksums: tuple[int, ...] = ()
    n_beyond: int = 0  # rows that updates have brought from beyond the range of a basis
    drift: Drift | None = None

    def runs_of(self, size: int) -> list[int]:
        """Return the checksum of each run of successive batches that has this many rows."""
        totals, runs = {0: 0}, []
        n_rows = total = 0
        for count, checksum in zip(self.sizes, self.checksums, strict=True):
            n_rows, total = n_rows + count, total + checksum
            totals[n_rows] = total
            if n_rows - size in totals:
                runs.append((total - totals[n_rows - size]) % HASH_RANGE)
        return runs

    def added(self, size: int, checksum: int, n_beyond: int, drift: Drift | None) -> Batches:
        """Add a batch. Past a limit, the oldest updates are recorded as one."""
        sizes, checksums = [*self.sizes, size], [*self.checksums, checksum]
        if len(sizes) > _MOST_BATCHES:
            sizes[1:3], checksums[1:3] = [sum(sizes[1:3])], [sum(checksums[1:3]) % HASH_RANGE]
        return Batches(tuple(sizes), tuple(checksums), n_beyond, drift)
