"""This module puts a user's distribution of one number behind one interface.

It may be any of SciPy's kinds, another object with some of their methods, or a bare density
function.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from scipy.special import expit

from linbayes.common.arrays import Array, Vector
from linbayes.core.decision.loss import log_of
from linbayes.errors import InputError, quoted

UserDensity: TypeAlias = Any
"""What a user gives for a class may be of any type, and is asked which methods it has."""

# Even steps in probability, and even steps in log odds for the tails, out to 2e-9.
_PROBABILITIES = np.union1d(np.arange(1, 512) / 512, expit(np.linspace(-20, 20, 41)))
_STEPS_BETWEEN_QUANTILES = 8
_PANEL_ERROR = 1e-13  # a panel is halved for as long as that changes its mass by more
_MASS_ERROR = 1e-6  # by which a bare density's integral may differ from 1
_MOST_PANELS = 10**6


@dataclass(frozen=True)
class UserDistribution:
    """A distribution on the line, with points that are dense wherever its density has detail."""

    log_density: Callable[[Vector], Vector]
    cdf: Callable[[Vector], Vector]
    points: Vector  # in rising order
    support: tuple[float, float] = (-np.inf, np.inf)
    bulk: tuple[float, float] = (-np.inf, np.inf)  # it leaves out about 2e-9 on each side
    discrete: bool = False
    lattice: float | None = None  # its values are whole numbers plus this, unless they are listed


def _quantile_function(density: UserDensity) -> Callable[..., Vector] | None:
    """Return the quantile function, which SciPy calls ppf or, in its newer classes, icdf."""
    return getattr(density, "ppf", None) or getattr(density, "icdf", None)


def is_discrete(density: UserDensity) -> bool:
    """Say whether a distribution has a mass function, and not a density."""
    if not hasattr(density, "logpmf"):
        return False
    # SciPy's newer distributions have both methods, whichever kind they are.
    return not hasattr(density, "logpdf") or bool(density.pmf(density.median()) > 0)


def log_density_of(label: object, density: UserDensity) -> Callable[[Array], Array]:
    """Find the log density or log mass function of what was given for a class."""
    exact = density.logpmf if is_discrete(density) else getattr(density, "logpdf", None)
    plain: UserDensity = getattr(density, "pdf", density)
    if not callable(exact or plain):
        raise InputError(f"The density of class {quoted(label)} has no logpdf or pdf.")
    return exact or partial(_logged, plain)


def _logged(function: Callable[[Array], Array], x: Array) -> Array:
    return np.asarray(log_of(function(x)))


def distribution_of(label: object, density: UserDensity) -> UserDistribution:
    """Check what was given for the class `label`, and return it as a distribution on the line.

    A density that lacks a cdf or a quantile function is integrated numerically.
    """
    log_density = partial(_on_the_line, label, log_density_of(label, density))
    quantile = _quantile_function(density)
    if not (quantile and hasattr(density, "cdf")):
        if is_discrete(density):
            raise InputError(f"The mass function of class {quoted(label)} needs a cdf and a ppf.")
        return _integrated(label, log_density)
    low, high = density.support() if hasattr(density, "support") else (-np.inf, np.inf)
    if np.ndim(quantile(0.5)) or not np.isfinite(median := float(quantile(0.5))):
        raise InputError(f"The distribution of class {quoted(label)} has invalid parameters.")
    if not is_discrete(density):
        first, last = quantile(_PROBABILITIES[[0, -1]])
        # The cdf of a periodic density, such as von Mises's, rises by 1 with each period.
        if np.isfinite(last - first) and density.cdf(last + (last - first)) > 1.5:
            raise InputError(
                f"The density of class {quoted(label)} is periodic. Give a function that is zero "
                "outside one period, the same for every class."
            )
        points = _search_points(quantile, low, high)
        return UserDistribution(log_density, density.cdf, points, (low, high), (first, last))
    listed = getattr(getattr(density, "dist", density), "xk", None)  # of rv_discrete(values=...)
    if listed is not None:
        values = listed + (low - listed[0])  # shifted by any loc
        return UserDistribution(log_density, density.cdf, values, (low, high), discrete=True)
    # Every value near the median, then steps of 0.2%. Further out, log masses lose their digits.
    farthest = max(1e9, 1e3 * abs(median))
    steps = np.union1d(np.arange(4096), np.geomspace(4096, farthest, 6000).round())
    values = np.unique(np.clip(median + np.append(-steps, steps), low, high))
    return UserDistribution(
        log_density, density.cdf, values, (low, high), discrete=True, lattice=median % 1
    )


def _on_the_line(label: object, log_density: Callable[[Array], Array], x: Vector) -> Vector:
    """Evaluate a user's log density at any points, taking a NaN far from its mass as -inf."""
    problem = (
        f"The density of class {quoted(label)} must give one value for each of an array of "
        "numbers. In more dimensions there is no boundary, and a Bayes risk needs each class to "
        "have rvs, as SciPy's distributions do."
    )
    try:
        with np.errstate(all="ignore"):
            values = np.ravel(log_density(x)).astype(np.float64)
    except (IndexError, TypeError, ValueError) as error:
        raise InputError(problem) from error
    if values.shape != x.shape:
        raise InputError(problem)
    return np.where(np.isnan(values), -np.inf, values)


def _search_points(quantile: Callable[[Vector], Vector], low: float, high: float) -> Vector:
    """Lay points between the quantiles, far into each tail, and up to each end of the support."""
    quantiles = quantile(_PROBABILITIES)
    quantiles = np.unique(quantiles[np.isfinite(quantiles)])
    between = np.linspace(quantiles[:-1], quantiles[1:], _STEPS_BETWEEN_QUANTILES, endpoint=False)
    lower, median, upper = quantile(np.array([0.25, 0.5, 0.75]))
    steps = (upper - lower) * 2.0 ** np.arange(-50, 50, 1 / 8)
    around = [start + sign * steps for start in (median, low, high) for sign in (-1, 1)]
    points = np.concatenate([between.ravel(), *around, [low, high]])
    return np.unique(points[np.isfinite(points)])


def _simpson(log_density: Callable[[Vector], Vector], left: Vector, right: Vector) -> Vector:
    """Return the mass of each panel from `left` to `right`, by Simpson's rule."""
    nodes = np.concatenate([left, (left + right) / 2, right])
    with np.errstate(over="ignore"):
        heights = np.exp(log_density(nodes)).reshape(3, -1)
    heights[np.isinf(heights)] = 0.0  # a pole at one point holds no mass
    return np.asarray((right - left) * (np.array([1, 4, 1]) / 6 @ heights))


def _integrated(label: object, log_density: Callable[[Vector], Vector]) -> UserDistribution:
    """Tabulate the cdf of a bare density by adaptive Simpson panels, which must sum to 1."""
    sizes = 2.0 ** np.arange(-60, 60, 1 / 64)
    edges = np.concatenate([-sizes[::-1], [0.0], sizes])
    left, right = edges[:-1], edges[1:]
    for _ in range(60):
        middle = (left + right) / 2
        halves = _simpson(log_density, left, middle) + _simpson(log_density, middle, right)
        rough = np.abs(halves - _simpson(log_density, left, right)) > _PANEL_ERROR
        if not rough.any() or len(edges) > _MOST_PANELS:
            break
        left, middle, right = left[rough], middle[rough], right[rough]
        edges = np.append(edges, middle)
        left, right = np.append(left, middle), np.append(middle, right)
    edges = np.unique(edges)
    below = np.append(0.0, np.cumsum(_simpson(log_density, edges[:-1], edges[1:])))
    if not abs(below[-1] - 1) < _MASS_ERROR:
        raise InputError(
            f"The density of class {quoted(label)} integrates to {below[-1]:.6g}, and not 1. If it "
            "is narrow or discrete, give a distribution with cdf and ppf, as SciPy's have."
        )
    return UserDistribution(log_density, partial(_tabulated_cdf, log_density, edges, below), edges)


def _tabulated_cdf(
    log_density: Callable[[Vector], Vector], edges: Vector, below: Vector, x: Vector
) -> Vector:
    """Return the cdf at x, from the mass `below` each edge and Simpson's rule in the last panel."""
    x = np.clip(x, edges[0], edges[-1])
    panel = np.searchsorted(edges, x, side="right") - 1
    return np.asarray((below[panel] + _simpson(log_density, edges[panel], x)) / below[-1])
