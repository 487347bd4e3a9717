"""This module tells rows that are copies of one another from rows that agree by chance.

A row that was copied, or given a whole weight for its importance, is still one piece of evidence.
In a table of few values, as of counts by sex and class, equal rows are separate ones. Such a table
also has rows that agree in their inputs alone, and others that agree in their response alone.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from linbayes.common.arrays import Indices, Vector

_FEWEST_DISTINCT = 50  # rows. Fewer may be all the cases of a rule that has no noise.
_SELDOM = 0.1  # a share of the weight


def _numbered(columns: Iterable[Vector | Indices], n_rows: int) -> Indices:
    """Number the distinct rows of some columns."""
    numbers = np.zeros(n_rows, np.intp)
    for column in columns:
        codes = np.unique(column, return_inverse=True)[1]
        numbers = np.unique(numbers * n_rows + codes, return_inverse=True)[1]
        if numbers.max() == n_rows - 1:
            break
    return numbers


def _seldom_shared(own: Indices, other: Indices, weights: Vector) -> bool:
    """Say whether distinct rows seldom have the same `own` part.

    Those with the commonest `other` part aren't counted, since they may be nearly all the rows.
    """
    is_counted = other != np.bincount(other, weights).argmax()
    is_shared = np.bincount(own)[own] > 1
    return bool(weights @ (is_counted & is_shared) < _SELDOM * (weights @ is_counted))


def evidence_of(
    inputs: Iterable[Vector | Indices], y: Vector, counts: Vector, n_levels: int
) -> Vector:
    """Return how many independent rows each row stands for. Copies share a count of 1.

    `n_levels` is the most that a category has. One with a level for most distinct rows may name
    the things that recur, and new rows will then be of those too.
    """
    of_inputs, of_y = _numbered(inputs, len(y)), _numbered([y], len(y))
    _, firsts, rows = np.unique(of_inputs * len(y) + of_y, return_index=True, return_inverse=True)
    totals = np.bincount(rows, counts).astype(np.float64)
    of_inputs, of_y = of_inputs[firsts], of_y[firsts]
    if len(totals) < max(_FEWEST_DISTINCT, 2 * n_levels):
        return counts
    if _seldom_shared(of_inputs, of_y, totals) or _seldom_shared(of_y, of_inputs, totals):
        return np.asarray(counts / np.maximum(totals, 1.0)[rows])
    return counts
