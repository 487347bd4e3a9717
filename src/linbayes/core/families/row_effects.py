"""The residuals' own distribution, for counts and amounts that vary more than their family allows.

A new row's mean is multiplied by one of a few factors, and the row is then drawn from a narrower
form of the family. The factors' chances are the nonparametric maximum-likelihood estimate (Laird,
JASA, 1978), held to a mean of 1 so that the model's own mean stands. A large count is often a sum
of many small ones, and varies less for its size, so the factors may near 1 as the mean grows.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from linbayes.core.families.family import Family, Law
from linbayes.core.families.gamma import Gamma
from linbayes.core.families.jet import Values
from linbayes.core.families.joint import Compound
from linbayes.core.families.joint_law import JointLaw
from linbayes.core.families.negbin import NegativeBinomial
from linbayes.core.families.poisson import Poisson
from linbayes.core.families.tweedie import Tweedie
from linbayes.core.families.varying import Varying
from linbayes.core.families.zeros import ExtraZeros
from linbayes.core.integration.several import RowGaussians, lower_roots
from linbayes.core.linalg.arrays import Array, Vector

_VALUES = 3  # that each further predictor takes in a predictive distribution


@dataclass(frozen=True)
class Kernel:
    """The distribution of some rows given their factors, which lacks only its dispersion."""

    family: Compound
    eta: Array  # by predictor, before any factor
    precisions: Values
    means: Array  # in the rows' own family

    @staticmethod
    def of(family: Any, eta: Array, precisions: Values) -> Kernel:
        """Take the family at its rows' dispersions, and give it one even if it is Poisson.

        Where zeros have a chance of their own, spreading the other rows must not change it. So it
        is kept as a hurdle, above which the rows have their own mean.
        """
        compound = family if isinstance(family, Compound) else Varying(family)
        eta, whole = eta[: compound.n_predictors], compound.response.whole
        means, variances = compound.moments(eta)
        if not (isinstance(compound.base, Tweedie) or (whole and isinstance(compound, ExtraZeros))):
            if isinstance(compound, Varying) and type(compound.base) is Poisson:
                compound = Varying(NegativeBinomial())
            return Kernel(compound, eta, precisions, means)
        log_zero = np.clip(compound.log_density(0 * eta[0], eta, 0).value, -30.0, -1e-12)
        above_zero = -np.expm1(log_zero)
        if not whole:
            precisions = 1 / np.maximum((1 + variances / means**2) * above_zero - 1, 1e-12)
        log_mean_above = np.log(np.maximum(means / above_zero - whole, 1e-6 * whole + 1e-300))
        hurdle = ExtraZeros(Varying(NegativeBinomial() if whole else Gamma()), hurdle=True)
        return Kernel(
            hurdle, np.array([log_mean_above, log_zero - np.log(above_zero)]), precisions, means
        )


def _through_kernel(
    family: Family, predictors: RowGaussians, dispersions: Vector, precisions: Values
) -> tuple[Compound, Array, Array]:
    """Return the kernel, and each row's mean and covariance of its predictors and log precision.

    This is the unscented transform: two points for each predictor, at each node.
    """
    size = predictors.means.shape[2]
    steps = np.sqrt(size) * lower_roots(predictors.covariances)
    points = predictors.means[..., None] + np.concatenate([steps, -steps], axis=3)
    family = family.at(dispersions[:, None, None] / precisions)
    kernel = Kernel.of(family, points.transpose(2, 0, 3, 1), precisions)
    values = np.concatenate([kernel.eta, np.log(kernel.precisions) + 0 * kernel.eta[:1]])
    weights = predictors.weights / (2 * size)
    means = np.einsum("n,knpr->rk", weights, values)
    gaps = values - means.T[:, None, None]
    gaps[-1] = 0.0
    return kernel.family, means, np.einsum("n,jnpr,knpr->rjk", weights, gaps, gaps)


@dataclass(frozen=True)
class Narrowing:
    """Above some mean, a row's squared coefficient of variation falls as a power of its mean."""

    power: float = 0.0
    log_start: float = 0.0

    def shares(self, eta: Array) -> Array:
        """Return the share of that square which rows of these log means keep."""
        return np.exp(-self.power * np.clip(eta - self.log_start, 0.0, 30.0))

    def moved(self, eta: Array, log_factors: NDArray[np.floating[Any]]) -> Array:
        """Multiply the means by the factors, drawn towards 1 in a way that keeps their average."""
        kept = np.sqrt(self.shares(eta))
        return eta + np.log(1 - kept + kept * np.exp(log_factors))


@dataclass(frozen=True)
class RowEffects:
    """The factors on a new row's mean, their probabilities, and the dispersion that is left."""

    log_factors: Vector
    chances: Vector
    dispersion: float  # of a row, given its factor
    narrowing: Narrowing

    def law(
        self,
        family: Family,
        predictors: RowGaussians,
        dispersions: Vector,
        precisions: Values,
        own: Law,
    ) -> Law:
        """Return the predictive distribution of some rows, with the mean of the model's `own`."""
        spread, count = predictors.without_far_scales(), len(self.chances)
        kernel, *moments = _through_kernel(family, spread, dispersions, precisions)
        means, covariances = (np.repeat(moment[None], count, axis=0) for moment in moments)
        eta = moments[0][:, 0]
        means[..., 0] = self.narrowing.moved(eta, self.log_factors[:, None])
        means[..., -1] = np.log(self.dispersion * self.narrowing.shares(eta)) - means[..., -1]
        values = (*[_VALUES] * (kernel.n_predictors - 1), 1)
        return AboutOwnMean(
            JointLaw(kernel, RowGaussians(self.chances, means, covariances), values), own
        )

    def simulated(
        self, family: Family, eta: Array, precisions: Values, rng: np.random.Generator
    ) -> Array:
        """Draw a response at each value of the predictors, which are on the first axis."""
        kernel = Kernel.of(family, eta, precisions)
        moved = kernel.eta.copy()
        log_factors = rng.choice(self.log_factors, eta.shape[1:], p=self.chances)
        moved[0] = self.narrowing.moved(kernel.eta[0], log_factors)
        dispersions = self.dispersion * self.narrowing.shares(kernel.eta[0]) / kernel.precisions
        return kernel.family.at(dispersions).simulated(moved, rng)


@dataclass(frozen=True)
class AboutOwnMean:
    """A predictive distribution that leaves the mean and its interval to the model's `own`."""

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

    def quantile(self, probability: Values) -> Vector:
        return self.law.quantile(probability)

    def cdf_and_sf(self, y: Vector) -> tuple[Vector, Vector]:
        return self.law.cdf_and_sf(y)

    def partial_expectations(self, amount: Vector) -> tuple[Vector, Vector]:
        below = self.law.partial_expectations(amount)[0]
        return below, np.maximum(below + self.mean - amount, 0.0)
