"""Hashes of whole numbers and of rows, which are the same on every machine."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]

HASH_RANGE = 2**52  # so that a float, and so a model file, keeps a hash exactly


def mixed(bits: Hashes) -> Hashes:
    """Scramble the bits by the finaliser of SplitMix64, whose shifts and multipliers these are."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def column_salts(n_columns: int) -> Hashes:
    """Return a different odd multiplier for each column, so that a cell's place counts too."""
    return mixed(np.arange(1, n_columns + 1, dtype=np.uint64)) | np.uint64(1)


def salted(
    cells: NDArray[np.generic], salts: Hashes | np.uint64, out: Hashes | None = None
) -> Hashes:
    """Return what cells of 64 bits add to their row's sum, which `mixed` makes its hash.

    A product carries bits only upwards, and a round number has only high ones, so the bytes are
    read in reverse. A zero adds nothing, so that sparse and dense rows agree.
    """
    reversed_bytes = cells.view(np.dtype(np.uint64).newbyteorder())
    return np.asarray(np.multiply(reversed_bytes, salts, out=out))


def shortened(hashes: Hashes) -> Hashes:
    """Keep the top 52 of the 64 bits, which brings hashes below `HASH_RANGE`."""
    return hashes >> np.uint64(12)
