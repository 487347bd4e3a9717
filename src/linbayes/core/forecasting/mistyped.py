"""This module finds the typing errors that are not in the response: in a time, or a regressor."""

from __future__ import annotations

import numpy as np

from linbayes.common.arrays import Mask, Matrix, Vector
from linbayes.core.forecasting.schedule import Schedule
from linbayes.core.summaries.months import first_days, months_of

_LEAST_ROWS = 8
_ROWS_FOR_EACH = 50  # for each further value that may be mistyped
_FAR_TIME = 4.0  # times the longest gap among the other rows
_FAR_VALUE = 1.5  # times the range of the other values
_NEIGHBOURS = 15  # rows on each side
_DISAGREES = 2.0  # standard errors


def _fills_gap(time: float, others: Vector) -> bool:
    """Say whether a date would, in another year, be one that the other rows lack."""
    month, months = months_of(np.array([time])), months_of(others[[0, -1]])
    same = np.arange(months[0] + (month[0] - months[0]) % 12, months[1] + 1, 12)
    moved = first_days(same) + (time - first_days(month))
    schedule = Schedule.of(others, dated=True)
    steps, seen = schedule.positions(moved), schedule.positions(others)
    is_lacking = ~np.isin(steps, seen) & ~np.isin(steps % schedule.cycle, schedule.skipped)
    return bool((is_lacking & (steps % 1 == 0) & (steps > 0) & (steps < seen[-1])).any())


def stray_times(times: Vector, *, dated: bool) -> Vector:
    """Return the few of some distinct, rising times that lie far before or after all the others.

    The gap must be longer than the others' whole span, or else the date must be missing among them.
    """
    most = 2 + len(times) // (4 * _ROWS_FOR_EACH)
    if len(times) < _LEAST_ROWS:
        return times[:0]
    gaps = np.diff(times)
    places = np.flatnonzero(gaps > _FAR_TIME * gaps[most:-most].max())
    start = 1 + places[places < most].max(initial=-1)
    stop = 1 + places[places >= most].min(initial=len(gaps))
    others, outside = times[start:stop], np.append(times[:start], times[stop:])
    is_stray = np.maximum(others[0] - outside, outside - others[-1]) > np.ptp(others)
    if dated:
        is_stray |= np.array([_fills_gap(time, others) for time in outside], bool)
    return outside[is_stray]


def _far_values(values: Vector) -> Mask:
    """Mark the few values at either end that a wide gap parts from all the others."""
    most, ordered = 2 + len(values) // _ROWS_FOR_EACH, np.sort(values)
    width = ordered[-most - 1] - ordered[most]
    places = np.flatnonzero(np.diff(ordered) > _FAR_VALUE * width) if width else np.zeros(0, int)
    least = ordered[1 + places[places < most].max(initial=-1)]
    return (values < least) | (
        values > ordered[places[places >= most].min(initial=len(values) - 1)]
    )


def mistyped_values(x: Matrix, y: Vector) -> Mask:
    """Mark the regressors' values that are far out, and that the response took no notice of.

    Such a row's response is like those near it, and unlike what the other rows' slopes would give.
    Those slopes are fitted to the changes from row to row, which have no trend.
    """
    if len(y) < _LEAST_ROWS:
        return np.zeros(x.shape, bool)
    is_far = np.array([_far_values(column) for column in x.T]).T
    y, is_usual = np.sqrt(y) if y.min() >= 0 else y, ~is_far.any(axis=1)
    if is_usual.all() or is_usual.sum() < x.shape[1] + _LEAST_ROWS // 2:
        return np.zeros(x.shape, bool)
    spreads = x[is_usual].std(axis=0)
    x = x / np.where(spreads > 0, spreads, 1.0)
    changes, moves = np.diff(x[is_usual], axis=0), np.diff(y[is_usual])
    inverse = np.linalg.pinv(changes.T @ changes, hermitian=True)
    slopes = inverse @ changes.T @ moves
    variance = np.sum((moves - changes @ slopes) ** 2) / (len(moves) - len(slopes))
    usual = np.flatnonzero(is_usual)
    for row in np.flatnonzero(~is_usual):
        place = int(usual.searchsorted(row))
        near = usual[max(place - _NEIGHBOURS, 0) : place + _NEIGHBOURS]
        gap = x[row] - x[near].mean(axis=0)
        miss = y[row] - y[near].mean() - gap @ slopes
        disagrees = miss**2 > _DISAGREES**2 * variance * (1 + gap @ inverse @ gap)
        is_ordinary = (
            abs(y[row] - np.clip(y[row], y[near].min(), y[near].max())) <= np.ptp(y[near]) / 4
        )
        is_far[row] &= disagrees and is_ordinary
    return is_far
