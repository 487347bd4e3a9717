"""The residuals' own distribution, for counts and amounts that vary more than their family allows.

A new row's mean is multiplied by one of a few factors, and the row is then drawn from a narrower
form of the family. The factors' chances are the nonparametric maximum-likelihood estimate (Laird,
JASA, 1978), held to a mean of 1 so that the model's own mean stands.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from linbayes.core.families.family import Family, Law
from linbayes.core.families.joint import Compound, Wrapper
from linbayes.core.families.joint_law import JointLaw
from linbayes.core.families.negbin import NegativeBinomial
from linbayes.core.families.poisson import Poisson
from linbayes.core.families.varying import Varying
from linbayes.core.integration.several import RowGaussians
from linbayes.core.linalg.arrays import Array, Vector

_VALUES = 3  # that each further predictor takes in a law


def kernel_of(family: Any) -> Compound:
    """Return the family as a compound one, with a dispersion even if it is Poisson."""
    if isinstance(family, Wrapper):
        return replace(family, inner=kernel_of(family.inner))
    varying = family if isinstance(family, Varying) else Varying(family)
    if type(varying.family) is Poisson:
        return replace(varying, family=NegativeBinomial())
    return varying


@dataclass(frozen=True)
class RowEffects:
    log_factors: Vector
    chances: Vector
    dispersion: float  # of a row, given its factor

    def law(self, family: Family, predictors: RowGaussians, precisions: Any, own: Law) -> Law:
        """Return the law of rows with these predictors, whose mean is that of their `own` law."""
        kernel, single = kernel_of(family), predictors.without_far_scales().merged()
        size, count = kernel.n_predictors, len(self.chances)
        means = np.repeat(np.pad(single.means[..., :size], ((0, 0), (0, 0), (0, 1))), count, axis=0)
        means[..., 0] += self.log_factors[:, None]
        means[..., -1] = np.log(self.dispersion / precisions)
        covariances = np.pad(
            single.covariances[..., :size, :size], ((0, 0), (0, 0), (0, 1), (0, 1))
        )
        spread = RowGaussians(self.chances, means, np.repeat(covariances, count, axis=0))
        return AboutOwnMean(JointLaw(kernel, spread, (*[_VALUES] * (size - 1), 1)), own)

    def simulated(
        self, family: Family, eta: Array, precisions: Any, rng: np.random.Generator
    ) -> Array:
        """Draw a response at each value of the predictors, which are on the first axis."""
        moved = eta.copy()
        moved[0] += rng.choice(self.log_factors, eta.shape[1:], p=self.chances)
        return kernel_of(family).at(self.dispersion / precisions).simulated(moved, rng)


@dataclass(frozen=True)
class AboutOwnMean:
    """A law of new rows that leaves all that is said of their mean to the model's own."""

    law: Law
    own: Any

    @property
    def eta(self) -> Vector:
        return np.asarray(self.own.eta)

    @property
    def mean(self) -> Vector:
        return np.asarray(self.own.mean)

    def mean_interval(self, level: float) -> tuple[Vector, Vector]:
        lower, upper = self.own.mean_interval(level)
        return lower, upper

    def std(self) -> Vector:
        return self.law.std()

    def interval(self, level: float) -> tuple[Vector, Vector]:
        return self.law.interval(level)

    def log_density(self, y: Vector) -> Vector:
        return self.law.log_density(y)

    def quantile(self, probability: Any) -> Vector:
        return self.law.quantile(probability)

    def cdf_and_sf(self, y: Vector) -> tuple[Vector, Vector]:
        return self.law.cdf_and_sf(y)

    def partial_expectations(self, amount: Vector) -> tuple[Vector, Vector]:
        below = self.law.partial_expectations(amount)[0]
        return below, np.maximum(below + self.mean - amount, 0.0)
