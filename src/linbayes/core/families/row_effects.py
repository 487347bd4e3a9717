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
from linbayes.core.families.gamma import Gamma
from linbayes.core.families.joint import Compound, Wrapper
from linbayes.core.families.joint_law import JointLaw
from linbayes.core.families.negbin import NegativeBinomial
from linbayes.core.families.poisson import Poisson
from linbayes.core.families.tweedie import Tweedie
from linbayes.core.families.varying import Varying
from linbayes.core.families.zeros import ExtraZeros
from linbayes.core.integration.several import RowGaussians
from linbayes.core.linalg.arrays import Array, Vector, capped_exp

_VALUES = 3  # that each further predictor takes in a law


@dataclass(frozen=True)
class Kernel:
    """The law of some rows given their factors, which lacks only its dispersion."""

    family: Compound
    eta: Array  # by predictor, before any factor
    precisions: Any

    @staticmethod
    def of(family: Any, eta: Array, precisions: Any) -> Kernel:
        """Take the rows' own family, with a dispersion even if it is Poisson.

        A Tweedie's amounts can't spread without changing its zeros. So its chance of a zero is
        kept as a hurdle, and its amounts are gamma with their own mean and variance.
        """
        compound = _with_dispersion(family)
        if not isinstance(compound.base, Tweedie):
            return Kernel(compound, eta[: compound.n_predictors], precisions)
        own = compound.at(compound.base.dispersion / precisions).scalar(eta)
        mean, log_zero = capped_exp(eta[0]), np.clip(-own.loss(0 * eta[0], eta[0]), -30.0, -1e-12)
        log_some = np.log(-np.expm1(log_zero))
        relative_variance = (1 + own.variance(mean, mean**2) / mean**2) * np.exp(log_some) - 1
        hurdle = ExtraZeros(Varying(Gamma()), hurdle=True)
        predictors = np.array([eta[0] - log_some, log_zero - log_some])
        return Kernel(hurdle, predictors, 1 / np.maximum(relative_variance, 1e-12))


def _with_dispersion(family: Any) -> Compound:
    if isinstance(family, Wrapper):
        return replace(family, inner=_with_dispersion(family.inner))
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
        single = predictors.without_far_scales().merged()
        kernel = Kernel.of(family, single.means[0].T, precisions)
        size, count = len(kernel.eta), len(self.chances)
        log_dispersions = np.log(self.dispersion / kernel.precisions) + 0 * kernel.eta[0]
        means = np.repeat(np.vstack([kernel.eta, log_dispersions]).T[None], count, axis=0)
        means[..., 0] += self.log_factors[:, None]
        kept = 1 if isinstance(_with_dispersion(family).base, Tweedie) else size
        covariances = np.zeros((count, len(log_dispersions), size + 1, size + 1))
        covariances[..., :kept, :kept] = single.covariances[..., :kept, :kept]
        values = (*[_VALUES if kept > 1 else 1] * (size - 1), 1)
        law = JointLaw(kernel.family, RowGaussians(self.chances, means, covariances), values)
        return AboutOwnMean(law, own)

    def simulated(
        self, family: Family, eta: Array, precisions: Any, rng: np.random.Generator
    ) -> Array:
        """Draw a response at each value of the predictors, which are on the first axis."""
        kernel = Kernel.of(family, eta, precisions)
        moved = kernel.eta.copy()
        moved[0] += rng.choice(self.log_factors, eta.shape[1:], p=self.chances)
        return kernel.family.at(self.dispersion / kernel.precisions).simulated(moved, rng)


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
