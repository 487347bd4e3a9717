"""The roots of many increasing functions at once, as each row's quantile needs.

SciPy's root finders are slow to import, and can't stop at a whole number.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from linbayes.common.arrays import Indices, Matrix, Vector, or_one

Functions = Callable[[Vector, Indices], Vector]
"""Given points and the numbers of some functions, it returns each one's value at its point."""

_LARGEST_LOG = 300.0  # of a whole number that is tried, which keeps its square finite
_PILOT, _MANY = 128, 2000  # the functions that are solved first, where there are so many in all
_NUDGE = 1e-3  # over which a slope is measured
_FEW = 8  # functions, up to which a call costs the same whatever the number of its points
_WINDOW = 5  # whole numbers that are then tried at once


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


def alike_roots(miss: Functions, start: Vector, traits: Matrix) -> Vector:
    """Find the same roots, for functions that change smoothly with their start and two traits.

    A few are solved first. A regression on those then gives each of the others its start and its
    slope, so that one or two evaluations finish it. `traits` has the shape (2, functions).
    """
    if len(start) < _MANY:
        return rising_root(miss, start)
    pilot = np.arange(_PILOT) * len(start) // _PILOT
    roots = rising_root(lambda x, active: miss(x, pilot[active]), start[pilot])
    slopes = np.clip(miss(roots + _NUDGE, pilot) / _NUDGE, 0.25, 4.0)
    found = np.array([roots - start[pilot], slopes])
    if not np.isfinite(found).all():
        return rising_root(miss, start)
    of_pilot = traits[:, pilot]
    a, b = (traits - of_pilot.mean(axis=1)[:, None]) / or_one(of_pilot.std(axis=1))[:, None]
    quadratic = np.array([np.ones(len(start)), a, b, a * a, a * b, b * b])
    design = np.vstack([quadratic, quadratic * start, start * start])
    fitted = np.linalg.lstsq(design[:, pilot].T, found.T, rcond=1e-9)[0].T @ design
    # A polynomial is wild far from its points, so it may go only a little past their range.
    least, most = found.min(axis=1), found.max(axis=1)
    moves = np.clip(fitted[0], 2 * least[0] - most[0], 2 * most[0] - least[0])
    slopes = np.clip(fitted[1], least[1], most[1])
    return rising_root(lambda x, active: miss(x, active) / slopes[active], start + moves)


def narrowed_brackets(miss: Functions, ends: Matrix, misses: Matrix) -> tuple[Matrix, Matrix]:
    """Narrow brackets, over each of which a function changes sign, to about nine digits.

    This is Chandrupatla's method: inverse quadratic interpolation where the last three points
    allow it, and else bisection, so a function may jump or be infinite. The ends, and the values
    at them, have the shape (functions, 2) both before and after.
    """
    ends, misses = ends.copy(), misses.copy()
    widths = np.abs(ends[:, 1] - ends[:, 0])
    active, share = np.arange(len(ends)), np.full(len(ends), 0.5)
    while len(active):
        (a, b), (fa, fb) = ends[active].T, misses[active].T
        x = a + share * (b - a)
        value = miss(x, active)
        stays = (value > 0) == (fa > 0)
        c, fc = np.where(stays, a, b), np.where(stays, fa, fb)
        a, fa, b, fb = x, value, np.where(stays, b, a), np.where(stays, fb, fa)
        ends[active], misses[active] = np.transpose([a, b]), np.transpose([fa, fb])
        size = np.maximum(np.abs(a), np.abs(b))
        scale = np.clip(size, 1e-6 * widths[active], widths[active])
        with np.errstate(all="ignore"):
            least = (1e-10 * scale + 2 * np.spacing(size)) / np.abs(b - a)
            along, rise = (a - b) / (c - b), (fa - fb) / (fc - fb)
            is_gentle = (rise**2 < along) & ((1 - rise) ** 2 < 1 - along)
            quadratic = fa / (fb - fa) * fc / (fb - fc)
            quadratic += (c - a) / (b - a) * fa / (fc - fa) * fb / (fc - fb)
        share = np.where(is_gentle & np.isfinite(quadratic), quadratic, 0.5)
        is_open = (least < 0.5) & (fa != 0) & ~np.isnan(fa)
        active, share = active[is_open], np.clip(share, least, 1 - least)[is_open]
    return ends, misses


def _within(steps: Vector, longest: Vector | float) -> Vector:
    """Shorten steps that are too long, with less overhead than `numpy.clip` has."""
    return np.minimum(np.maximum(steps, -longest), longest)


def _bracket_near(miss: Functions, guesses: Vector) -> tuple[Vector, Vector]:
    """Try the whole numbers around each guess, and return the two that bracket the crossing."""
    first = np.maximum(guesses - _WINDOW // 2 - 1, 0.0)
    y = np.add.outer(first, np.arange(_WINDOW)).ravel()
    n_below = (miss(y, np.arange(len(y)) // _WINDOW) < 0).reshape(-1, _WINDOW).sum(axis=1)
    crossing = first + n_below
    return np.where(n_below, crossing - 1, -1.0), np.where(n_below < _WINDOW, crossing, np.inf)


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
    if 0 < len(start) <= _FEW and (start + np.log(run + 1e-300) < 2.5).all():
        # The guess is then right to a few units, and one call can try all the numbers near it.
        low, high = _bracket_near(miss, np.ceil(np.expm1(np.minimum(start, 30.0))))
        if not len(active := np.flatnonzero(high - low > 1)):
            return high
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
