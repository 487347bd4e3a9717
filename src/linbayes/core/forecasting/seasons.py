"""This module proposes a series' structure: the seasons to try, and whether it is of counts.

The calendar says which seasons dates may have, and the rows may show others. The evidence then
decides whether each is there.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from linbayes.common.arrays import Mask, Vector
from linbayes.core.forecasting.outliers import gross_rows
from linbayes.core.forecasting.schedule import WEEK, YEAR, Schedule
from linbayes.core.forecasting.structure import SeriesStructure
from linbayes.core.priors.season import Season

CALENDAR = {"day": 1.0, "week": WEEK, "year": YEAR}  # in days
LEAST_CYCLES = 1.5  # that the rows must span, or a season can't be told from the trend

_LONGEST_SOUGHT, _LONGEST_BESIDE_DATES = 400, 62  # steps
# The normal score that a period found in the rows must reach, beside a calendar and without one.
_SURE, _LIKELY = 5.0, 3.5
_SMALL_COUNT = 10  # above this median, the root of a count is as good as Gaussian
_SOME_ZEROS, MANY_ZEROS = 0.05, 0.25  # as shares of the rows
_VAST_COUNT = 1e6  # which no series of small counts has
_USUAL_YEARS = (4, 12, 52)  # periods of plain numbers that are taken for a year


def calendar_periods(schedule: Schedule) -> dict[str, float]:
    """Return the length in steps of each cycle of the calendar that the step is fine enough for."""
    periods = {name: schedule.steps_in(days) for name, days in CALENDAR.items()}
    return {name: steps for name, steps in periods.items() if schedule.dated and steps >= 2}


def _harmonics(period: float, name: str, schedule: Schedule, *, counts: bool) -> int:
    """Return how many harmonics a season gets. Small counts can show little of a long one."""
    most = 12
    if name == "week":  # one that has days within it must bend them apart
        most = 13 if counts else 27
    elif name == "year" and schedule.days < 1:
        most = 4
    elif period > 24:
        most = 5 if counts else 10 if period > 100 else 20
    return min(most, math.floor(period / 2))


def _found_periods(
    steps: Vector, y: Vector, known: list[float], least_score: float
) -> Iterator[int]:
    """Yield up to two whole periods by which the changes from one step to the next repeat.

    The score is that of an analysis of variance by place in the cycle, made normal by Wilson and
    Hilferty's cube root. A multiple of a true period explains no more, and pays for its places.
    """
    follows = np.diff(steps) == 1
    places, changes = steps[1:][follows].astype(np.intp), np.diff(y)[follows]
    if len(changes) < 8:
        return
    changes = np.clip(changes, *np.quantile(changes, [0.02, 0.98]))
    changes, exact = changes - changes.mean(), 1e-18 * np.sum(np.diff(y) ** 2)

    def less_means(period: int) -> Vector:
        place = places % period
        return changes - (np.bincount(place, changes) / np.maximum(np.bincount(place), 1))[place]

    for period in known:
        if period % 1 == 0 and 3 * period <= len(changes):
            changes = less_means(int(period))
    periods = np.arange(2, min(len(changes) // 2, _LONGEST_SOUGHT) + 1)
    for _ in range(2):
        if changes @ changes <= exact:
            return
        left = np.array([np.sum(less_means(period) ** 2) for period in periods.tolist()])
        ratios = np.maximum(changes @ changes / np.maximum(left, 1e-12 * changes @ changes), 1.0)
        gains = (len(changes) - periods / 2 - 1) * np.log(ratios)
        spread = 2 / (9 * (periods - 1))
        scores = (np.cbrt(gains / periods) - 1 + spread) / np.sqrt(spread)
        if scores.max() < least_score:
            return
        best = int(periods[np.where(scores < least_score, -np.inf, gains - 3 * periods).argmax()])
        if all(abs(best / period - 1) > 0.02 for period in known):
            yield best
        changes, least_score = less_means(best), _SURE


def are_counts(y: Vector) -> bool:
    return bool(y.min() >= 0 and not (y % 1).any())


def _is_intermittent(y: Vector) -> bool:
    """Say whether it is often 0, and otherwise an amount that is no small count.

    One run of zeros that is not long is left to be judged as a strike.
    """
    is_zero = y == 0
    if is_zero.all():
        return False
    n_runs = np.count_nonzero(np.diff(is_zero, prepend=False) & is_zero)
    is_often = is_zero.mean() >= (_SOME_ZEROS if n_runs > 3 else MANY_ZEROS)
    sizes = y[~is_zero]
    # Poisson counts that are 0 half of the time have a mean of 1.4 when they are not.
    is_lumpy = np.median(sizes) >= _SMALL_COUNT / 2 or (is_zero.mean() > 0.5 and sizes.mean() >= 2)
    is_yes_or_no = sizes.max() == 1 and len(sizes) * y.mean() > 5  # or some would be 2
    return bool(is_often and (is_lumpy or is_yes_or_no or not are_counts(y)))


def _are_small_counts(y: Vector) -> bool:
    """Say whether they are small or often 0, and scatter at least half as much as Poisson's."""
    if y.max() > _VAST_COUNT or (np.median(y) >= _SMALL_COUNT and np.mean(y == 0) < MANY_ZEROS):
        return False
    return bool(np.mean(np.diff(y) ** 2) >= y.mean() or np.mean(y == 0) > 0.5)


def closed_places(schedule: Schedule, steps: Vector, y: Vector) -> tuple[int, tuple[int, ...]]:
    """Return a cycle, and the places in it at which the response is always 0, as on a Sunday.

    Zeros must be rare at the other places, or these could be chance.
    """
    for period in reversed(calendar_periods(schedule).values()):
        if period % 1 or not schedule.on_grid or 3 * period > steps[-1] + 1 or y.min() < 0:
            continue
        places = (steps % period).astype(np.intp)
        seen = np.bincount(places)
        is_closed: Mask = (np.bincount(places, y) == 0) & (seen >= 3)
        others = y[~is_closed[places]]
        if is_closed.any() and len(others) > 2 and np.mean(others == 0) < 0.1:
            return int(period), tuple(np.flatnonzero(is_closed).tolist())
    return 1, ()


def structure_of(schedule: Schedule, steps: Vector, y: Vector) -> SeriesStructure:
    """Return the structure to try for a response at these positions."""
    usual, span = y[~gross_rows(y)], steps[-1] - steps[0] + 1
    intermittent = y.min() == 0 and _is_intermittent(usual)
    counts = intermittent or (are_counts(y) and _are_small_counts(usual))
    named, found = calendar_periods(schedule), list[int]()
    if schedule.on_grid and (not schedule.dated or schedule.days == 1):
        least_score = _SURE if schedule.dated else _LIKELY
        roots = np.sqrt(y) if y.min() >= 0 else y
        found += _found_periods(steps, roots, list(named.values()), least_score)
    if schedule.dated:
        found = [period for period in found if period <= _LONGEST_BESIDE_DATES]
        year = schedule.steps_in(YEAR)
    else:  # a power of 2, so that series of about one length share their filter
        guess = 2.0 ** round(math.log2(max(span / 16, 1.0)))
        year = next((float(period) for period in found if period in _USUAL_YEARS), guess)
    names = {period: name for name, period in named.items() if span >= LEAST_CYCLES * period}
    seasons = tuple(
        Season(period, _harmonics(period, names.get(period, ""), schedule, counts=counts), year)
        for period in sorted([*names, *found])
    )
    if intermittent:
        return SeriesStructure(year, seasons, "occurrences")
    return SeriesStructure(year, seasons, "counts" if counts else "amounts")
