"""This module finds the boundaries and the Bayes risk of classes whose densities are known.

On a line, the points where the best action changes are found by bisection, and the risk is a sum of
differences of cdfs between them. No tail is cut off. In more dimensions the risk is sampled.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from linbayes.common.arrays import Mask, Matrix, Vector, finite_array, log_sum_exp
from linbayes.core.decision.loss import least_risk, log_of
from linbayes.core.inference.boundary import Boundary
from linbayes.core.inference.user_distributions import UserDistribution
from linbayes.errors import ConvergenceWarning, InputError

_TIE = 1e-12  # between log risks, relative to their size
_UNDERFLOW = -700.0  # below about this log density, one that is computed as log(pdf) reads as -inf
_FARTHEST = -1e6  # the log density at which the search ends: 1,400 sds of a Gaussian
_MOST_HALVINGS = 120
_MOST_ADDED_POINTS = 200_000
# Some of SciPy's log densities lose their digits far in a tail, where they cross without end. More
# splits in one round, or more roots, than these are taken to be such noise.
_MOST_SPLITS_IN_TAILS = 50
_MOST_ROOTS_IN_A_TAIL = 2
_BATCH_CELLS = 2**18  # numbers in one batch of a class's draws
_MOST_DRAWS = 2**25


class Sampler(Protocol):
    """A distribution that draws rows as SciPy's do."""

    def rvs(self, *, size: int, random_state: np.random.Generator) -> Matrix: ...


def _check_comparable(distributions: Sequence[UserDistribution]) -> None:
    """Refuse classes whose densities are not with respect to one measure."""
    if len({distribution.discrete for distribution in distributions}) > 1:
        raise InputError(
            "Some classes are discrete and some continuous, and a mass can't be compared with a "
            "density. Give all of one kind."
        )
    if len({distribution.lattice for distribution in distributions} - {None}) > 1:
        raise InputError("Discrete classes must share their values: shift them by whole numbers.")


def _best_actions(
    distributions: Sequence[UserDistribution], log_regrets: Matrix, x: Vector
) -> tuple[Mask, Vector]:
    """Mark the actions that are best at each point, to rounding: (points, actions).

    The second result is the lead of the best over the next, in log expected regret. `log_regrets`
    is (classes, actions), with the priors in it. Where no density can be computed, all tie.
    """
    log_densities = np.column_stack([distribution.log_density(x) for distribution in distributions])
    inside = np.column_stack(
        [
            (distribution.support[0] < x) & (x < distribution.support[1])
            for distribution in distributions
        ]
    )
    top = log_densities.max(axis=1)
    underflowed = (inside & np.isneginf(log_densities)).any(axis=1) & (top < _UNDERFLOW)
    unknown = underflowed | (top < _FARTHEST) | np.isposinf(top)
    log_densities[unknown] = 0.0
    log_risks = np.column_stack([log_sum_exp(log_densities + column) for column in log_regrets.T])
    log_risks = np.maximum(log_risks, -1e300)
    gaps = log_risks - log_risks.min(axis=1, keepdims=True)
    best = (gaps <= _TIE * (1 + np.abs(log_densities.max(axis=1, keepdims=True)))) | unknown[
        :, None
    ]
    return best, np.partition(gaps, 1, axis=1)[:, 1]


def _bulk(distributions: Sequence[UserDistribution]) -> tuple[float, float]:
    """Return an interval outside which no class has mass to speak of."""
    return min(distribution.bulk[0] for distribution in distributions), max(
        distribution.bulk[1] for distribution in distributions
    )


def _locate_changes(
    distributions: Sequence[UserDistribution], stakes: Matrix
) -> tuple[Vector, Mask]:
    """Return rising points and the best actions at each, with every change tightly bracketed.

    It starts from the distributions' own points, and bisects each interval in which the best action
    changes or might. `stakes` is (classes, actions): each cost times the prior of its class.
    """
    _check_comparable(distributions)
    judge = partial(
        _best_actions, distributions, log_of(stakes - stakes.min(axis=1, keepdims=True))
    )
    lattice = next(
        (
            distribution.lattice
            for distribution in distributions
            if distribution.lattice is not None
        ),
        None,
    )
    x = np.unique(np.concatenate([distribution.points for distribution in distributions]))
    best, lead = judge(x)
    low, high = _bulk(distributions)
    most_points = len(x) + _MOST_ADDED_POINTS
    for _ in range(_MOST_HALVINGS):
        changes = (best[1:] != best[:-1]).any(axis=1)
        # Where the lead dips towards zero, two crossings may hide between neighbours.
        rise = np.maximum(lead[:-2], lead[2:]) - lead[1:-1]
        dips = (lead[1:-1] < np.minimum(lead[:-2], lead[2:])) & (lead[1:-1] < rise)
        dips &= best[1:-1].sum(axis=1) == 1
        split = changes
        if len(x) > 1:
            split = changes | np.append(dips, False) | np.append(False, dips)
        in_tails = (x[1:] < low) | (x[:-1] > high)
        if (split & in_tails).sum() > _MOST_SPLITS_IN_TAILS:  # rounding noise, which has no end
            split &= ~in_tails
        middle = (x[:-1][split] + x[1:][split]) / 2
        if lattice is not None:
            middle = np.append(np.floor(middle - lattice), np.ceil(middle - lattice)) + lattice
        middle = np.setdiff1d(middle, x)
        if (
            not len(middle)
            or len(x) > most_points
            or (distributions[0].discrete and lattice is None)
        ):
            break
        places = np.searchsorted(x, middle)
        new_best, new_lead = judge(middle)
        x, lead = np.insert(x, places, middle), np.insert(lead, places, new_lead)
        best = np.insert(best, places, new_best, axis=0)
    return x, best


def risk_on_a_line(
    distributions: Sequence[UserDistribution], priors: Vector, table: Matrix
) -> float:
    """Return the Bayes risk for one column: Σ over intervals of minᵢ Σₖ P(k) L[k, i] Pₖ(interval).

    The intervals are those in which the best action stays the same. `table` is the loss L.
    """
    stakes = priors[:, None] * table
    if table.shape[1] == 1:
        return float(stakes.sum())
    x, best = _locate_changes(distributions, stakes)
    cuts = x[:-1][(best[1:] != best[:-1]).any(axis=1)]
    with np.errstate(all="ignore"):
        below = [distribution.cdf(cuts) if len(cuts) else cuts for distribution in distributions]
    masses = np.diff(below, prepend=0.0, append=1.0)
    return float((np.maximum(masses, 0.0).T @ stakes).min(axis=1).sum())


def _thresholds(distributions: Sequence[UserDistribution], stakes: Matrix) -> tuple[Vector, bool]:
    """Find where the best action changes, and say whether any action is ever best alone.

    Across a stretch where actions tie, or where no class has mass, the threshold is its middle.
    """
    x, best = _locate_changes(distributions, stakes)
    untied = best.sum(axis=1) == 1
    x = x[untied]
    changes = np.flatnonzero(np.diff(best[untied].argmax(axis=1)))
    roots = (x[changes] + x[changes + 1]) / 2
    # Many crossings where no class has mass to speak of are a formula's rounding noise.
    low, high = _bulk(distributions)
    is_noise = np.zeros(len(roots), dtype=bool)
    for in_tail in (roots < low, roots > high):
        if in_tail.sum() > _MOST_ROOTS_IN_A_TAIL:
            is_noise |= in_tail
    return roots[~is_noise], bool(untied.any())


def boundary_on_a_line(
    pair: tuple[Hashable, Hashable], distributions: Sequence[UserDistribution], stakes: Vector
) -> Boundary:
    """Find where two classes tie, given what it costs to miss each, times its prior."""
    if not stakes.all():
        raise InputError("A class with a prior of 0 never wins, so it has no boundary.")
    roots, decided = _thresholds(distributions, stakes[:, None] * (1 - np.eye(2)))
    kinds = ("empty" if decided else "everywhere", "point", "two points", "several points")
    log_odds = math.log(stakes[0] / stakes[1])
    shift = f" {'-' if log_odds < 0 else '+'} {abs(log_odds):.6g}" if log_odds else ""
    return Boundary(
        classes=pair,
        kind=kinds[min(len(roots), 3)],
        equation=f"log p(x | {pair[0]}) - log p(x | {pair[1]}){shift} = 0",
        quadratic=None,
        linear=None,
        constant=None,
        w=None,
        x0=None,
        roots=roots,
        _left_side=partial(
            _log_ratio, distributions[0].log_density, distributions[1].log_density, log_odds
        ),
    )


def _log_ratio(
    first: Callable[[Vector], Vector],
    second: Callable[[Vector], Vector],
    log_odds: float,
    x: ArrayLike,
) -> Vector:
    """Give the log odds of the first class, which are NaN where neither class has mass."""
    points = finite_array("x", x).ravel()
    with np.errstate(invalid="ignore"):
        return first(points) - second(points) + log_odds


def risk_by_sampling(
    densities: Sequence[Sampler],
    proba: Callable[[Matrix], Matrix],
    priors: Vector,
    table: Matrix,
    n_columns: int,
    tol: float,
) -> float:
    """Estimate the Bayes risk by Monte Carlo, from the least risk at draws from each class.

    `proba` gives the class probabilities of rows. Batches are added until three standard errors are
    within `tol` times the range of the costs, or else it warns.
    """
    rng, live = np.random.default_rng(0), np.flatnonzero(priors).tolist()
    batch = max(_BATCH_CELLS // max(n_columns, *table.shape), 1000)
    means, variances = [], []  # of each batch's estimate
    while True:
        draws = (densities[k].rvs(size=batch, random_state=rng) for k in live)
        risks = np.array([least_risk(proba(rows), table)[1] for rows in draws])
        means.append(priors[live] @ risks.mean(axis=1))
        variances.append(priors[live] ** 2 @ risks.var(axis=1) / batch)
        error = 3 * math.sqrt(np.mean(variances) / len(means))
        if error <= tol * np.ptp(table) or not np.ptp(table):
            break
        if len(means) * risks.size >= _MOST_DRAWS:
            text = f"The Bayes risk is only known to within {error:.1e}. Ask for a larger tol."
            warnings.warn(text, ConvergenceWarning, stacklevel=3)
            break
    return float(np.mean(means))
