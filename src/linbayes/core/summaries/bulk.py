"""How much of the spread of some combinations of columns comes from a few far rows."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from linbayes.core.linalg.arrays import Mask, Matrix, Vector, affine, or_one
from linbayes.core.summaries.blocks import Block, Source

SKEWED = 5.0  # a column's sd over that of its bulk, from which far rows have set it

_REACH = 2.0  # sds from the mean, past which a row is far
_STILL_FALLING = 0.6  # of the last sd; cutting off a Gaussian's tails leaves 0.88
_MOST_CUTS = 8
_TIED = 1e-12  # of the range


def spread_over_bulk(source: Source, centre: Vector, slopes: Matrix) -> Vector:
    """Return, for each column of (x - centre) @ slopes, its sd over that of the bulk of the rows.

    Far rows are cut off for as long as that makes the sd fall fast. Rows at either extreme are
    no part of the bulk, so a flag or a column that is mostly zero has a ratio of about 1.
    """
    coefficients, size = np.pad(slopes, ((1, 0), (0, 0))), slopes.shape[1]
    everywhere = np.full(size, np.inf)
    mean, whole, least, most = _within(source, centre, coefficients, -everywhere, everywhere)
    margin = _TIED * (most - least)
    least, most, bulk = least + margin, most - margin, whole.copy()
    falling = np.flatnonzero(whole > margin)
    for _ in range(_MOST_CUTS):
        if not len(falling):
            break
        about_mean, reach = coefficients[:, falling], _REACH * bulk[falling]
        about_mean[0] = -mean[falling]
        low = np.maximum((least - mean)[falling], -reach)
        high = np.minimum((most - mean)[falling], reach)
        shift, sd, *_ = _within(source, centre, about_mean, low, high)
        if (sd < 1e-6 * np.abs(shift)).any():  # rounding has swamped it, so take it about its mean
            about_mean[0] -= shift
            sd = _within(source, centre, about_mean, low - shift, high - shift)[1]
        floor = _TIED * np.abs(shift) + margin[falling]
        fell = (sd < _STILL_FALLING * bulk[falling]) & (sd > floor)
        falling = falling[fell]
        mean[falling] += shift[fell]
        bulk[falling] = sd[fell]
    return np.maximum(whole / or_one(bulk), 1.0)


def most_skewed(source: Source, centre: Vector, slopes: Matrix, most: int) -> Mask:
    """Mark the columns of (x - centre) @ slopes whose sd far rows have set, up to so many."""
    ratios = spread_over_bulk(source, centre, slopes)
    next_greatest = np.sort(ratios)[::-1][most:].max(initial=SKEWED)
    return np.asarray(ratios > next_greatest * (1 + 1e-6))


def _within(
    source: Source, centre: Vector, coefficients: Matrix, low: Vector, high: Vector
) -> tuple[Vector, ...]:
    """Return the mean and sd of the values between these ends, and the extremes of them all."""
    work = partial(_sums_within, centre, coefficients, low, high)
    (weight, total, squares), least, most = source.fold(work, _merged)
    mean = total / or_one(weight)
    return mean, np.sqrt(np.maximum(squares / or_one(weight) - mean**2, 0.0)), least, most


def _sums_within(
    centre: Vector, coefficients: Matrix, low: Vector, high: Vector, block: Block
) -> tuple[Any, ...]:
    sums = np.zeros((3, len(low))), np.full(len(low), np.inf), np.full(len(low), -np.inf)
    for rows in block.pieces(width=len(low)):
        width = rows.x.shape[1]  # a baseline hazard's pieces have no columns in the rows
        values = affine(rows.read(), centre[:width], coefficients[: width + 1]).T
        inside = rows.weighted(((values > low[:, None]) & (values < high[:, None])).astype(float))
        moments = np.array([inside, inside * values, inside * values**2]).sum(axis=2)
        sums = _merged(sums, (moments, values.min(axis=1), values.max(axis=1)))
    return sums


def _merged(first: tuple[Any, ...], second: tuple[Any, ...]) -> tuple[Any, Any, Any]:
    return first[0] + second[0], np.minimum(first[1], second[1]), np.maximum(first[2], second[2])
