"""Telling a count from a score or a measurement that happens to be whole."""

from __future__ import annotations

import re

from linbayes.common.notices import Notice
from linbayes.core.families.family import Family
from linbayes.core.families.gaussian import Gaussian
from linbayes.core.fits.fit import Fit, of_numbers
from linbayes.formula.design import Design
from linbayes.model.data.complete_rows import Census

_MEASURED = re.compile(
    r"(?i)(?<![a-z])(score|rating|grade|mark|scale|index|rank|percent|pct|dist|distance|km|miles?|"
    r"length|height|weight|age|time|duration|minutes|hours|price|cost|income|wage|earnings)s?"
    r"(?![a-z])"
)
_LARGEST_COUNT = 10_000  # past which a whole number is more often a sum of money
_MEAN_IN_RANGE = 0.4  # a count leans to its lower end, and a score on a fixed scale need not


def looks_like_count(name: str, low: float, mean: float, high: float) -> bool:
    """Say whether whole numbers start at 0 or 1, trail off, and are not named as a measure."""
    if _MEASURED.search(name) or not (0 <= low <= 1 and 2 <= high <= _LARGEST_COUNT):
        return False
    return mean - low < _MEAN_IN_RANGE * (high - low)


def counts_below_zero(design: Design, family: Family, fit: Fit, census: Census) -> list[Notice]:
    """Warn of a Gaussian model of a count, if its intervals for the lowest rows go below zero."""
    if design.classes or family != Gaussian() or not census.holds_counts or census.lowest is None:
        return []
    name, rows = design.layout.outcomes[0], census.lowest.rows
    rows = rows.filter(design.nullable.complete(rows))
    extent = census.extents[name]
    if not len(rows) or fit.no_intervals or fit.precisions:
        return []
    if not looks_like_count(name, extent.low, extent.mean, extent.high):
        return []
    lower_ends = of_numbers(fit).predictives(design.encode(rows))[0].interval(0.95)[0]
    if not (lower_ends < 0).any():
        return []
    text = (
        f"{name} holds whole numbers from 0 up, and this model's 95% intervals for it go below "
        "zero. If it is a count, use poisson, negbin, bayes-poisson or bayes-negbin."
    )
    return [Notice("data", text)]
