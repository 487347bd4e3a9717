"""This module measures how much of a column's sd comes from a few far rows.

The bulk of a column is what remains after iterated trimming about its mean (sigma clipping).
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np

from linbayes.common.arrays import Mask, Matrix, Vector, affine, or_one
from linbayes.core.summaries.blocks import Block, Source

SKEWED = 5.0  # past this ratio of a column's sd to its bulk's, far rows have set that sd

_CLIP_SDS = 2.0  # rows farther than this from the mean are cut off
# A cut stands if it leaves less than this share of the sd. Cutting a Gaussian at 2 sds leaves 0.88.
_STILL_FALLING = 0.6
_MOST_CUTS = 8  # each takes a pass over the rows
_TIED = 1e-12  # a gap below this share of a column's range is rounding


class _Sums(NamedTuple):
    """Sums over the values within some limits, and the extremes of all the values, by column."""

    powers: Matrix  # (3, columns): the weighted sums of 1, the value and its square
    least: Vector
    greatest: Vector

    def merge(self, other: _Sums) -> _Sums:
        least = np.minimum(self.least, other.least)
        return _Sums(self.powers + other.powers, least, np.maximum(self.greatest, other.greatest))

    def mean_and_sd(self) -> tuple[Vector, Vector]:
        weight, total, squares = self.powers
        mean = total / or_one(weight)
        return mean, np.sqrt(np.maximum(squares / or_one(weight) - mean**2, 0.0))


def spread_over_bulk(source: Source, centre: Vector, slopes: Matrix) -> Vector:
    """Return, for each column of (x - centre) @ slopes, its sd over that of the bulk of the rows.

    Far rows are cut off for as long as that makes the sd fall fast. Rows at either extreme are
    no part of the bulk, so a flag or a column that is mostly zero has a ratio of about 1.
    """
    coefficients = np.pad(slopes, ((1, 0), (0, 0)))  # with an intercept of 0
    no_limit = np.full(slopes.shape[1], np.inf)
    all_rows = _within(source, centre, coefficients, -no_limit, no_limit)
    mean, full_sd = all_rows.mean_and_sd()
    margin = _TIED * (all_rows.greatest - all_rows.least)
    least, greatest = all_rows.least + margin, all_rows.greatest - margin
    bulk_sd = full_sd.copy()
    falling = np.flatnonzero(full_sd > margin)  # the columns that are still being cut
    for _ in range(_MOST_CUTS):
        if not len(falling):
            break
        about_mean = coefficients[:, falling]
        about_mean[0] = -mean[falling]
        limit = _CLIP_SDS * bulk_sd[falling]
        low = np.maximum((least - mean)[falling], -limit)
        high = np.minimum((greatest - mean)[falling], limit)
        shift, sd = _within(source, centre, about_mean, low, high).mean_and_sd()
        if (sd < 1e-6 * np.abs(shift)).any():  # rounding has swamped it, so take it about its mean
            about_mean[0] -= shift
            _, sd = _within(source, centre, about_mean, low - shift, high - shift).mean_and_sd()
        rounding = _TIED * np.abs(shift) + margin[falling]
        fell = (sd < _STILL_FALLING * bulk_sd[falling]) & (sd > rounding)
        falling = falling[fell]
        mean[falling] += shift[fell]
        bulk_sd[falling] = sd[fell]
    return np.maximum(full_sd / or_one(bulk_sd), 1.0)


def most_skewed(source: Source, centre: Vector, slopes: Matrix, most: int) -> Mask:
    """Mark the columns of (x - centre) @ slopes whose sd far rows have set, or the `most` worst."""
    ratios = spread_over_bulk(source, centre, slopes)
    next_greatest = np.sort(ratios)[::-1][most:].max(initial=SKEWED)
    return np.asarray(ratios > next_greatest * (1 + 1e-6))


def _within(
    source: Source, centre: Vector, coefficients: Matrix, low: Vector, high: Vector
) -> _Sums:
    """Sum the values of [1, x - centre] @ coefficients that lie strictly between two limits."""
    return source.fold(partial(_block_sums, centre, coefficients, low, high), _Sums.merge)


def _block_sums(
    centre: Vector, coefficients: Matrix, low: Vector, high: Vector, block: Block
) -> _Sums:
    """Return one block's part of `_within`."""
    sums = _Sums(np.zeros((3, len(low))), np.full(len(low), np.inf), np.full(len(low), -np.inf))
    for rows in block.pieces(width=len(low)):
        width = rows.x.shape[1]  # a baseline hazard's pieces have no columns in the rows
        values = affine(rows.read(), centre[:width], coefficients[: width + 1]).T
        inside = rows.weighted(((values > low[:, None]) & (values < high[:, None])).astype(float))
        powers = np.array([inside, inside * values, inside * values**2]).sum(axis=2)
        sums = sums.merge(_Sums(powers, values.min(axis=1), values.max(axis=1)))
    return sums
