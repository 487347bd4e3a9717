"""Many roots at once. SciPy's is slow to import, and can't stop at a whole number."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from linbayes.core.linalg.arrays import Indices, Mask, Vector


def rising_root(
    miss: Callable[[Vector, Indices], Vector],
    start: Vector,
    settled: Callable[[Vector, Vector, Indices], Mask] | None = None,
) -> Vector:
    """The secant method within a bracket, for functions whose slope is of order 1.

    `miss` takes points and which functions they are for. `settled` may accept a wide bracket.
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
        before[open_], last[open_], at[open_] = here, value, here + step
        done = np.abs(step) <= 1e-9 * np.maximum(np.abs(here), 1.0)
        open_ = open_[~(done if settled is None else done | settled(lower, upper, open_))]
    return at
