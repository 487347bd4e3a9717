"""How well predicted amounts rank and match the actual ones, in the terms that insurers use."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from linbayes.common.arrays import Vector, or_one
from linbayes.core.decision.ranking import Ranking, auc_within
from linbayes.core.families.additive import Additive
from linbayes.core.families.gamma import Gamma
from linbayes.core.families.poisson import Poisson
from linbayes.core.families.tweedie import Tweedie
from linbayes.core.families.univariate import UnivariateFamily

_BANDS = 10
_DIGITS = 10  # of a log rate, so that rows which differ only in exposure tie


def unit_deviances(family: UnivariateFamily | None, y: Vector, mean: Vector) -> Vector:
    """Return twice what each row's log density falls short of its best, at a dispersion of 1.

    A negative binomial keeps its θ. The deviance is NaN for a family that has none in its mean.
    """
    eta = np.log(np.maximum(mean, 1e-300))
    family = family.base if isinstance(family, Additive) else family
    if isinstance(family, Poisson):
        return 2 * family.loss(y, eta)
    if isinstance(family, Gamma):
        return 2 * family.at(1.0).loss(y, eta)
    if isinstance(family, Tweedie):
        return 2 * replace(family, typical=1.0).at(1.0).loss(y, eta)
    return np.full(len(y), np.nan)


class Lift(NamedTuple):
    """The rows' weight and deviance, and their totals at each predicted rate."""

    weight: float
    deviance: float
    ranking: Ranking  # whose weights are the exposure, the actual amount and the expected one

    @staticmethod
    def of(y: Vector, mean: Vector, deviances: Vector, weight: Vector, offset: Vector) -> Lift:
        """Summarise rows whose exposure is their weight times the exponential of their offset."""
        log_rates = np.round(np.log(np.maximum(mean, 1e-300)) - offset, _DIGITS)
        totals = weight * np.array([np.exp(offset), y, mean])
        ranking = Ranking(np.nan_to_num(log_rates), totals)
        return Lift(float(weight.sum()), float(weight @ deviances), ranking)

    def merge(self, other: Lift) -> Lift:
        deviance = self.deviance + other.deviance
        return Lift(self.weight + other.weight, deviance, self.ranking + other.ranking)

    def figures(self) -> dict[str, float]:
        """Return the mean deviance, and the actual total over the expected one."""
        _, actual, expected = self.ranking.weights.sum(axis=1).tolist()
        ratio = actual / expected if expected > 0 else math.nan
        return {"deviance": self.deviance / self.weight, "actual_to_expected": ratio}

    def bands(self) -> list[dict[str, float]]:
        """Tabulate up to ten bands of about equal exposure, from the lowest predicted rate up."""
        exposure = self.ranking.weights[0]
        middles = (exposure.cumsum() - exposure / 2) / exposure.sum()
        band_of_rate = np.floor(np.round(_BANDS * middles, 9))
        starts = np.flatnonzero(np.diff(band_of_rate, prepend=-1))
        totals = np.add.reduceat(self.ranking.weights, starts, axis=1)
        names = "exposure", "actual", "expected", "actual_to_expected"
        rows = np.vstack([totals, totals[1] / or_one(totals[2])]).T.tolist()
        return [dict(zip(names, row, strict=True)) for row in rows]


def gini(by_fit: Sequence[Lift]) -> float:
    """Return 1 less twice the area under the Lorenz curve of amounts against exposure.

    That is twice the chance, less 1, that a unit of amount is at a higher predicted rate than a
    unit of exposure. Only units that one fit predicted are compared.
    """
    rankings = [Ranking(lift.ranking.scores, lift.ranking.weights[:2]) for lift in by_fit]
    if not all(np.isfinite(lift.ranking.weights).all() for lift in by_fit):
        return math.nan
    return 2 * auc_within(rankings, np.ones(2))[0] - 1
