"""Telling a column that follows from the response, which no check should advise adding."""

from __future__ import annotations

import numpy as np

from linbayes.common.arrays import Indices, Vector
from linbayes.common.columns import Chunk
from linbayes.model.responses.kind import AnyKind

_SLIPS = 0.1  # the share allowed of the mistakes that guessing the commonest class would make


def _tells_classes(codes: Indices, classes: Indices, counts: Vector) -> bool:
    """Say whether the labels all but fix the class, by Goodman and Kruskal's λ."""
    size = int(classes.max()) + 1
    table = np.bincount(codes * size + classes, counts, size * (codes.max() + 1)).reshape(-1, size)
    mistakes_without = counts.sum() - table.sum(axis=0).max()
    mistakes_with = counts.sum() - table.max(axis=1).sum()
    return bool(mistakes_without >= 3 and mistakes_with <= _SLIPS * mistakes_without)


def _tells_ranges(codes: Indices, y: Vector) -> bool:
    """Say whether the levels are ranges of y that adjoin.

    Groups that merely lie far apart leave gaps.
    """
    order = np.argsort(y, kind="stable")
    starts = np.flatnonzero(np.diff(codes[order], prepend=-1))
    if not 1 < len(starts) == len(np.unique(codes)):
        return False
    lows, highs = y[order][starts], y[order][np.append(starts[1:], len(y)) - 1]
    gaps, widths = lows[1:] - highs[:-1], highs - lows
    steps = np.diff(np.unique(y))
    return bool(len(steps) and np.median(gaps) <= max(widths.mean() / 2, 1.01 * np.median(steps)))


def determines(response: AnyKind, rows: Chunk, codes: Indices, counts: Vector) -> bool:
    """Say whether some labels give the class, the event, the zeros or the range of the response."""
    if counts.sum() < 3 * len(np.unique(codes)):  # so few rows to a level agree by chance
        return False
    categories = response.categories(rows)
    if categories is not None and _tells_classes(codes, categories, counts):
        return True
    return response.is_ordered and _tells_ranges(codes, response.values(rows))
