"""Telling an estimator's training rows from new ones, without keeping them."""

from __future__ import annotations

import zlib
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from linbayes.common.arrays import Indices
from linbayes.estimators.inputs import Input

_KEPT_ROWS = 32


@dataclass(frozen=True)
class TrainingRows:
    """The number of rows in each class, and checksums of the first few rows."""

    counts: tuple[int, ...]
    checksums: frozenset[int]

    @staticmethod
    def of(X: Input, class_numbers: Indices) -> TrainingRows:
        """Count the rows of each class, and take checksums of the first rows of X."""
        if sparse.issparse(X):
            first = X.tocsr()[:_KEPT_ROWS]
        elif hasattr(X, "head"):
            first = X.head(_KEPT_ROWS)
        else:
            first = (X if hasattr(X, "__getitem__") else np.asarray(X))[:_KEPT_ROWS]
        return TrainingRows(tuple(np.bincount(class_numbers).tolist()), _checksums(first))

    def are(self, X: Input, class_numbers: Indices) -> bool:
        """Say whether these are the same rows, in any order."""
        same_counts = tuple(np.bincount(class_numbers).tolist()) == self.counts
        return same_counts and self.checksums <= _checksums(X)


def _checksums(X: Input) -> frozenset[int]:
    """Return a checksum of each row, whether X is sparse, numeric or holds text."""
    if sparse.issparse(X):
        lists = X.tolil()
        return frozenset(_checksum(row) for row in zip(lists.rows, lists.data, strict=True))
    cells = np.asarray(X, dtype=object if isinstance(X, list | tuple) else None)
    try:
        return frozenset(zlib.crc32(row.tobytes()) for row in cells.astype(np.float64))
    except (TypeError, ValueError):  # text, for a pipeline to encode
        return frozenset(map(_checksum, cells.tolist()))


def _checksum(row: object) -> int:
    return zlib.crc32(ascii(row).encode())
