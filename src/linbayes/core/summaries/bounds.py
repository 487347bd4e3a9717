"""This module holds censored responses, as an array with one record for each row."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from linbayes.common.arrays import Array, Indices, Mask, Vector

Bounds: TypeAlias = NDArray[Any]  # NumPy's types can't describe a record's fields
"""Bounds are (rows,) records with the float fields `low`, `high` and `entry`.

A response is above `low` and at most `high`, or equal to both if it is exact. An open side is
infinite. The row is in the data only because its response passed `entry` (left truncation), which
is -inf for a row that was watched from the start.
"""

ROUNDING = 2.0**-26
"""Times that differ by less than this share are tied. It is the tolerance of R's `coxph`."""

_RECORD = np.dtype([("low", np.float64), ("high", np.float64), ("entry", np.float64)])


def bounds_of(low: Vector, high: Vector | float, entry: Vector | float = -np.inf) -> Bounds:
    bounds = np.empty(len(low), _RECORD)
    bounds["low"], bounds["high"], bounds["entry"] = low, high, entry
    return bounds


def are_bounds(y: object) -> bool:
    return bool(getattr(y, "dtype", None) == _RECORD)


def is_exact(bounds: Bounds) -> Mask:
    """Mark the rows whose response is known exactly, which for a time means an event."""
    return np.equal(bounds["low"], bounds["high"])


def midpoints(bounds: Bounds) -> Array:
    """Return the middle of each row's bounds, or the finite end where the other is open."""
    low, high = bounds["low"], bounds["high"]
    return (np.where(np.isinf(low), high, low) + np.where(np.isinf(high), low, high)) / 2


def starts_of_ties(times: Vector) -> Indices:
    """Return where each run begins, among sorted times, of those that differ only by rounding."""
    return np.flatnonzero(np.diff(times, prepend=-np.inf) > ROUNDING * np.abs(times))


def with_ties(bounds: Bounds) -> Bounds:
    """Return the bounds with values that differ only by rounding set to the least of them."""
    values = np.array([bounds["low"], bounds["high"], bounds["entry"]])
    finite = np.isfinite(values)
    distinct = np.unique(values[finite])
    least = distinct[starts_of_ties(distinct)]
    if len(least) == len(distinct):
        return bounds
    values[finite] = least[np.searchsorted(least, values[finite], side="right") - 1]
    low, high, entry = values
    # A span that is shorter than the rounding still begins before it ends.
    return bounds_of(low, high, np.minimum(entry, np.nextafter(low, -np.inf)))


def less(bounds: Bounds, offset: Vector) -> Bounds:
    """Return the bounds of the response minus an offset."""
    return bounds_of(bounds["low"] - offset, bounds["high"] - offset, bounds["entry"] - offset)
