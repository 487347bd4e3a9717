"""Many roots at once. SciPy's is slow to import, and can't stop at a whole number."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from linbayes.core.linalg.arrays import Indices, Vector

_LARGEST_LOG = 300.0


def rising_root(miss: Callable[[Vector, Indices], Vector], start: Vector) -> Vector:
    """The secant method within a bracket, for functions whose slope is of order 1.

    `miss` takes points and which functions they are for.
    """
    at, open_ = start.copy(), np.arange(len(start))
    low, high = np.full((2, len(at)), [[-np.inf], [np.inf]])
    before, last = np.full((2, len(at)), np.nan)
    for attempt in range(200):
        if not len(open_):
            break
        here, value = at[open_], miss(at[open_], open_)
        low[open_[value < 0]], high[open_[value >= 0]] = here[value < 0], here[value >= 0]
        lower, upper, reach = low[open_], high[open_], 2.0 ** (attempt + 1)
        with np.errstate(divide="ignore", invalid="ignore"):
            slope = (value - last[open_]) / (here - before[open_]) if attempt else 1.0
            step = np.clip(-value / slope, -reach, reach)
            inside = (
                (lower <= here + step) & (here + step <= upper) & (attempt < 12 or attempt % 2 > 0)
            )
            fallback = np.clip((lower + upper) / 2 - here, -reach, reach)
        step = np.where(inside, step, fallback)
        # A secant's error is about the product of its last two steps.
        error = np.abs(step) * np.where(inside, np.fmin(np.abs(here - before[open_]), 1.0), 1.0)
        before[open_], last[open_], at[open_] = here, value, here + step
        open_ = open_[~(error <= 1e-8 * np.maximum(np.abs(here), 1.0))]
    return at


def least_whole(miss: Callable[[Vector, Indices], Vector], start: Vector, run: Vector) -> Vector:
    """The least whole number, from zero up, at which each rising function is not negative.

    Steps are secants in log(y + 1). That is the scale of `start`, and of `run`, which is about
    how far the function takes to rise by 1. Only whole numbers are tried, so two may be enough.
    """
    aim, open_ = start.copy(), np.arange(len(start))
    low, high = np.full((2, len(aim)), [[-1.0], [np.inf]])
    before, last = np.full((2, len(aim)), np.nan)
    for attempt in range(400):
        if not len(open_):
            break
        y = np.ceil(np.expm1(np.minimum(aim[open_], _LARGEST_LOG)))
        y = np.clip(y, low[open_] + 1, high[open_] - 1)
        here, value = np.log1p(y), miss(y, open_)
        short = (value < 0) & (here < _LARGEST_LOG - 1)
        low[open_[short]], high[open_[~short]] = y[short], y[~short]
        lower, upper, reach = low[open_], high[open_], run[open_] * 2.0 ** (attempt + 2)
        with np.errstate(divide="ignore", invalid="ignore"):
            own = (here - before[open_]) / (value - last[open_]) if attempt else run[open_]
            middle = (np.log1p(lower) + np.log1p(upper)) / 2
            usable = (own > 0) & np.isfinite(own) & (attempt < 8 or attempt % 2 > 0)
            step = np.where(usable, -value * own, middle - here)
        before[open_], last[open_], aim[open_] = here, value, here + np.clip(step, -reach, reach)
        open_ = open_[lower < np.minimum(upper - 1, upper * (1 - 1e-12))]
    return high
