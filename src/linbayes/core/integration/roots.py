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
    active = np.arange(len(start))  # the functions that are still being solved
    low, high = np.full(len(start), -np.inf), np.full(len(start), np.inf)
    last_x, last_value = np.full((2, len(start)), np.nan)
    for attempt in range(200):
        if not len(active):
            break
        x = roots[active]
        value = miss(roots[active], active)
        low[active[value < 0]] = x[value < 0]
        high[active[value >= 0]] = x[value >= 0]
        lower, upper = low[active], high[active]
        longest = 2.0 ** (attempt + 1)  # so a bracket that is open on one side grows by doubling
        allows_secant = attempt < 12 or attempt % 2 > 0  # a slow search bisects every other time
        with np.errstate(divide="ignore", invalid="ignore"):
            slope = (value - last_value[active]) / (x - last_x[active]) if attempt else 1.0
            secant = np.clip(-value / slope, -longest, longest)
            takes_secant = (lower <= x + secant) & (x + secant <= upper) & allows_secant
            bisection = np.clip((lower + upper) / 2 - x, -longest, longest)
        step = np.where(takes_secant, secant, bisection)
        # A secant's error is about the product of its last two steps.
        previous_step = np.fmin(np.abs(x - last_x[active]), 1.0)
        error = np.abs(step) * np.where(takes_secant, previous_step, 1.0)
        last_x[active], last_value[active] = x, value
        roots[active] = x + step
        active = active[~(error <= 1e-8 * np.maximum(np.abs(x), 1.0))]
    return roots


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
        y = np.clip(y, low[active] + 1, high[active] - 1)
        x = np.log1p(y)
        value = miss(y, active)
        is_below = (value < 0) & (x < _LARGEST_LOG - 1)
        low[active[is_below]] = y[is_below]
        high[active[~is_below]] = y[~is_below]
        lower, upper = low[active], high[active]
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
        next_x[active] = x + np.clip(step, -longest, longest)
        # Vast numbers can't be told from their neighbours, so twelve digits are enough.
        active = active[lower < np.minimum(upper - 1, upper * (1 - 1e-12))]
    return high
