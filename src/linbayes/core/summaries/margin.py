"""A margin is one column reduced to a few slots: the knots of a number, or a category's levels.

A function of the column is then a table with a value for each slot. The last slot is an empty cell.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from linbayes.common.arrays import Indices, Matrix, Vector

MOST_KNOTS = 65
MOST_LEVELS = 1000
_FEWEST_ROWS, _RARER = (
    2.5,
    20,
)  # a rare label has under these rows, and so many times fewer than most
_TIE = 1e-9  # a gap between two positions, or two shares, that only rounding makes


class Places(NamedTuple):
    """Where some rows lie among the slots: a share of the way from one slot to the next."""

    slots: Indices
    shares: Vector

    def values(self, table: Matrix) -> Matrix:
        """Interpolate functions that are tabulated as (functions, slots), to (functions, rows)."""
        values = table.take(self.slots, axis=1)
        if self.shares.any():
            steps = np.diff(table, axis=1, append=0.0).take(self.slots, axis=1)
            steps *= self.shares
            values += steps
        return values


@dataclass(frozen=True)
class Margin:
    """The slots of one column, and the share of the training rows in each.

    A number has its knots. A category has its labels, and then a slot for any other label. Its
    values are the numbers of their slots. NaN is an empty cell in either.
    """

    shares: tuple[float, ...]
    knots: tuple[float, ...] = ()
    positions: tuple[float, ...] = ()  # of the knots, from 0 to 1, on the scale that curves bend on
    labels: tuple[str, ...] = ()
    rare: tuple[int, ...] = ()  # the slots of labels with too few rows to tell from an outlier

    @staticmethod
    def of_numbers(values: Vector, weights: Vector) -> Margin:
        """Place knots at up to `MOST_KNOTS` of the values, evenly by their positions.

        A position is the mean of three scales: the rank among the rows, the rank among the distinct
        values, and the value itself with its tails drawn in. So a curve can bend where the rows
        crowd, between any two common values, and across a long thin tail.
        """
        present = ~np.isnan(values)
        distinct, codes = np.unique(values[present], return_inverse=True)
        if len(distinct) < 2:
            share = float(weights[present].sum() / weights.sum())
            return Margin((share, 1 - share), (float(distinct.sum()),), (0.0,))
        counts = np.bincount(codes, weights[present])
        gaps = distinct - np.average(distinct, weights=counts)
        drawn_in = np.arcsinh(gaps / (2 * np.average(np.abs(gaps), weights=counts)))
        scales = np.array([counts.cumsum() - counts / 2, np.arange(len(counts)), drawn_in])
        positions = ((scales - scales[:, :1]) / np.ptp(scales, axis=1, keepdims=True)).mean(axis=0)
        shares = np.append(counts, weights[~present].sum()) / weights.sum()
        return _with_knots(distinct, positions, shares, MOST_KNOTS)

    @staticmethod
    def of_labels(labels: Sequence[str], counts: Vector, n_empty: float) -> Margin:
        """Give a slot to each label that occurs, or to the `MOST_LEVELS` commonest of them."""
        commonest = np.argsort(-np.round(counts / (counts.max() or 1.0), 9), kind="stable")
        kept = np.sort(commonest[: max(min(MOST_LEVELS, np.count_nonzero(counts)), 1)])
        is_rare = counts[kept] < min(_FEWEST_ROWS, counts[kept].mean() / _RARER)
        totals = np.r_[counts[kept], np.delete(counts, kept).sum(), n_empty]
        return Margin(
            tuple((totals / totals.sum()).tolist()),
            labels=tuple(labels[k] for k in kept),
            rare=tuple(np.flatnonzero(is_rare).tolist()),
        )

    @property
    def n_values(self) -> int:
        """The number of its knots or labels."""
        return len(self.labels or self.knots)

    @property
    def has_holes(self) -> bool:
        return self.shares[-1] > 0

    @property
    def varies(self) -> bool:
        """Whether the training rows lie in more than one slot."""
        return sum(share > 0 for share in self.shares) > 1

    def coarse(self, n_knots: int) -> Margin:
        """Return the margin with about so many of its knots. A category stays as it is."""
        if len(self.knots) <= n_knots:
            return self
        knots, positions, shares = map(np.array, (self.knots, self.positions, self.shares))
        return _with_knots(knots, positions, shares, n_knots)

    def places(self, values: Vector, *, extends: bool = False) -> Places:
        """Find each value's slot. Beyond the knots it takes the end's, unless a line `extends`."""
        is_empty = np.isnan(values)
        if len(self.knots) < 2:
            slots = np.where(is_empty, len(self.shares) - 1, values if self.labels else 0)
            return Places(slots.astype(np.intp), np.zeros(len(values)))
        knots = np.array(self.knots)
        slots = np.searchsorted(knots[1:-1], values, "right")
        shares = (values - knots[slots]) / np.diff(knots)[slots]
        slots[is_empty], shares[is_empty] = len(knots), 0.0
        return Places(slots, shares if extends else shares.clip(0.0, 1.0))


def _with_knots(values: Vector, positions: Vector, shares: Vector, most: int) -> Margin:
    """Keep the values nearest to evenly spaced positions, and hand the others' shares to those."""
    kept = np.arange(len(values))
    if len(values) > most:
        # Both of two values that are equally near are kept, so that a change of sign changes none.
        targets = np.linspace(0, 1, most) + np.array([[-_TIE], [_TIE]])
        kept = np.unique(np.searchsorted((positions[1:] + positions[:-1]) / 2, targets))
    between = np.interp(values, values[kept], np.arange(len(kept)))
    below = np.minimum(between.astype(np.intp), len(kept) - 2)
    upwards = shares[:-1] * (between - below)
    totals = np.bincount(below, shares[:-1] - upwards, len(kept)) + np.bincount(below + 1, upwards)
    return Margin(
        (*totals.tolist(), float(shares[-1])),
        tuple(values[kept].tolist()),
        tuple(positions[kept].tolist()),
    )
