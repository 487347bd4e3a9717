"""The roots of many increasing functions at once, as each row's quantile needs.

SciPy's root finders are slow to import, and can't stop at a whole number.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from linbayes.common.arrays import Indices, Vector

Functions = Callable[[Vector, Indices], Vector]
"""Given points and the numbers of some functions, it returns each one's value at its point."""

_LARGEST_LOG = 300.0  # of a whole number that is tried, which keeps its square finite


def rising_root(miss: Functions, start: Vector) -> Vector:
    """Find where each increasing function crosses zero, to about 1e-8.

    This is the secant method, with bisection where a secant would leave the bracket. The first
    step assumes a slope of 1, so the functions should be scaled to have about that.
    """
    roots = start.copy()
    # These arrays hold only the functions that are still being solved.
    active, x = np.arange(len(start)), start
    low, high = np.full(len(start), -np.inf), np.full(len(start), np.inf)
    last_value, last_step = np.ones((2, len(start)))
    for attempt in range(200):
        if not len(active):
            break
        value = miss(x, active)
        low, high = np.where(value < 0, x, low), np.where(value >= 0, x, high)
        longest = 2.0 ** (attempt + 1)  # so a bracket that is open on one side grows by doubling
        allows_secant = attempt < 12 or attempt % 2 > 0  # a slow search bisects every other time
        with np.errstate(divide="ignore", invalid="ignore"):
            step = value * last_step / (last_value - value) if attempt else -value
            step = _within(step, longest)
            # A secant's error is about the product of its last two steps.
            error = np.abs(step) * np.fmin(np.abs(last_step), 1.0)
            moved = x + step
            takes_secant = (low <= moved) & (moved <= high)
            if not (allows_secant and takes_secant.all()):
                takes_secant &= allows_secant
                step = np.where(takes_secant, step, _within((low + high) / 2 - x, longest))
                error, moved = np.where(takes_secant, error, np.abs(step)), x + step
        is_solved = error <= 1e-8 * np.maximum(np.abs(x), 1.0)
        roots[active] = x = moved
        last_value, last_step = value, step
        if is_solved.any():
            left = np.flatnonzero(~is_solved)
            active, x, low, high = active[left], x[left], low[left], high[left]
            last_value, last_step = value[left], step[left]
    return roots


def _within(steps: Vector, longest: Vector | float) -> Vector:
    """Shorten steps that are too long, with less overhead than `numpy.clip` has."""
    return np.minimum(np.maximum(steps, -longest), longest)


def least_whole(miss: Functions, start: Vector, run: Vector) -> Vector:
    """Find the least whole number y, from 0 up, at which each increasing function is not negative.

    This is the secant method in x = log(y + 1), with bisection as a safeguard. `start` is a guess
    of x, and `run` is about how far x must move for the function to rise by 1. Only whole numbers
    are tried, so two evaluations may be enough.
    """
    next_x = start.copy()
    active = np.arange(len(start))  # the functions that are still being solved
    # The answer is above `low`, and at most `high`.
    low, high = np.full(len(start), -1.0), np.full(len(start), np.inf)
    last_x, last_value = np.full((2, len(start)), np.nan)
    for attempt in range(400):
        if not len(active):
            break
        y = np.ceil(np.expm1(np.minimum(next_x[active], _LARGEST_LOG)))
        y = np.minimum(np.maximum(y, low[active] + 1), high[active] - 1)
        x = np.log1p(y)
        value = miss(y, active)
        is_below = (value < 0) & (x < _LARGEST_LOG - 1)
        low[active[is_below]] = y[is_below]
        high[active[~is_below]] = y[~is_below]
        lower, upper = low[active], high[active]
        # Vast numbers can't be told from their neighbours, so twelve digits are enough.
        is_open = lower < np.minimum(upper - 1, upper * (1 - 1e-12))
        if not is_open.any():
            break
        longest = run[active] * 2.0 ** (attempt + 2)
        allows_secant = attempt < 8 or attempt % 2 > 0  # a slow search bisects every other time
        with np.errstate(divide="ignore", invalid="ignore"):
            if attempt:
                inverse_slope = (x - last_x[active]) / (value - last_value[active])
            else:
                inverse_slope = run[active]
            middle = (np.log1p(lower) + np.log1p(upper)) / 2
            takes_secant = (inverse_slope > 0) & np.isfinite(inverse_slope) & allows_secant
            step = np.where(takes_secant, -value * inverse_slope, middle - x)
        last_x[active], last_value[active] = x, value
        next_x[active] = x + _within(step, longest)
        active = active[is_open]
    return high
