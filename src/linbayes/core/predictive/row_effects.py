"""A random effect for each row, for counts and amounts that vary more than their family allows.

A new row's mean is multiplied by one of a few factors, and the row is then drawn from a narrower
form of the family, the mixture's kernel. The factors' probabilities are the nonparametric
maximum-likelihood estimate (Laird, JASA, 1978), held to a mean of 1 so that the model's own mean
stands. A large count is often a sum of many small ones, and varies less for its size, so the
factors may near 1 as the mean grows.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from linbayes.common.arrays import Array, Vector, capped_exp
from linbayes.core.families.additive import additive_part
from linbayes.core.families.distributional import DistributionalFamily
from linbayes.core.families.family import Family
from linbayes.core.families.gamma import Gamma
from linbayes.core.families.jet import Values
from linbayes.core.families.joint import CompoundFamily
from linbayes.core.families.negbin import NegativeBinomial
from linbayes.core.families.poisson import Poisson
from linbayes.core.families.tweedie import Tweedie
from linbayes.core.families.univariate import OnePredictor
from linbayes.core.families.zeros import ExtraZeros
from linbayes.core.integration.several import RowGaussians, lower_roots
from linbayes.core.predictive.averaged import AveragedPredictive
from linbayes.core.predictive.distributional import JointPredictive
from linbayes.core.predictive.protocol import Predictive

_RULE_SIZE = 3  # quadrature nodes for each further predictor of the kernel


@dataclass(frozen=True)
class Kernel:
    """The distribution of some rows given their factors, which lacks only its dispersion."""

    family: CompoundFamily
    eta: Array  # the kernel's predictors, on the first axis, before any factor
    precisions: Values  # what each row divides the kernel's dispersion by

    @staticmethod
    def of(family: Family, eta: Array, precisions: Values) -> Kernel:
        """Return the kernel for a fitted family, which must be at its rows' dispersions.

        It is the family itself, with two exceptions. A Poisson has no dispersion, and becomes a
        negative binomial. A Tweedie, or a count with extra zeros, becomes a hurdle model.
        """
        if additive := additive_part(family):  # the factors move the log of the mean
            return Kernel.of(additive.base, additive.inner(eta[:1]), precisions)
        compound = (
            family
            if isinstance(family, CompoundFamily)
            else DistributionalFamily(cast(OnePredictor, family))
        )
        eta = eta[: compound.n_predictors]
        means, variances = compound.moments(eta)
        has_extra_zero_counts = compound.response.whole and isinstance(compound, ExtraZeros)
        if has_extra_zero_counts or isinstance(compound.base, Tweedie):
            return Kernel._with_hurdle(compound, eta, precisions, means, variances)
        if isinstance(compound, DistributionalFamily) and type(compound.base) is Poisson:
            compound = DistributionalFamily(NegativeBinomial())
        return Kernel(compound, eta, precisions)

    @staticmethod
    def _with_hurdle(
        family: CompoundFamily, eta: Array, precisions: Values, means: Array, variances: Array
    ) -> Kernel:
        """Return a hurdle kernel, whose probability of a zero the factors can't change.

        Above the hurdle, amounts are gamma with the mean and variance of Y given Y > 0. Counts are
        a truncated negative binomial, whose mean before truncation is E[Y | Y > 0] - 1.
        """
        log_zero = np.clip(family.log_density(0 * eta[0], eta, 0).value, -30.0, -1e-12)
        above_zero = -np.expm1(log_zero)
        base: OnePredictor
        if family.response.whole:
            base = NegativeBinomial()
            base_means = np.maximum(means / above_zero - 1, 1e-6)
        else:
            base = Gamma()
            base_means = np.maximum(means / above_zero, 1e-300)
            precisions = 1 / np.maximum((1 + variances / means**2) * above_zero - 1, 1e-12)
        predictors = np.array([np.log(base_means), log_zero - np.log(above_zero)])
        return Kernel(ExtraZeros(DistributionalFamily(base), hurdle=True), predictors, precisions)


def model_means(kernel: CompoundFamily, eta: Array) -> Array:
    """Return the fitted model's means, given the family and the predictors of its `Kernel`."""
    if kernel.response.whole and isinstance(kernel, ExtraZeros):
        return np.asarray((1 + capped_exp(eta[0])) * expit(-eta[1]))
    return kernel.mean(eta)


def _kernel_moments(
    family: Family, predictors: RowGaussians, dispersions: Vector, precisions: Values
) -> tuple[CompoundFamily, Array, Array]:
    """Carry the posterior of the model's predictors over to the kernel's and its log precision.

    Return the kernel's family, the means as (rows, variables), and each row's covariance. The log
    precision is last, and is held at its mean. This is the unscented transform, with two points for
    each predictor in each component.
    """
    n_predictors = predictors.means.shape[2]
    steps = np.sqrt(n_predictors) * lower_roots(predictors.covariances)
    points = predictors.means[..., None] + np.concatenate([steps, -steps], axis=3)
    family = family.at(dispersions[:, None, None] / precisions)
    kernel = Kernel.of(family, points.transpose(2, 0, 3, 1), precisions)
    # These have the shape (variables, components, points, rows).
    values = np.concatenate([kernel.eta, np.log(kernel.precisions) + 0 * kernel.eta[:1]])
    weights = predictors.weights / (2 * n_predictors)
    means = np.einsum("n,knpr->rk", weights, values)
    deviations = values - means.T[:, None, None]
    deviations[-1] = 0.0
    return kernel.family, means, np.einsum("n,jnpr,knpr->rjk", weights, deviations, deviations)


@dataclass(frozen=True)
class Narrowing:
    """The way in which a row's squared coefficient of variation falls as its mean μ grows.

    Above the mean exp(log_start), it is multiplied by (μ / exp(log_start)) ** -power.
    """

    power: float = 0.0
    log_start: float = 0.0

    def shares(self, eta: Array) -> Array:
        """Return that multiple, for rows with these log means."""
        return np.exp(-self.power * np.clip(eta - self.log_start, 0.0, 30.0))

    def moved(self, eta: Array, log_factors: NDArray[np.floating]) -> Array:
        """Return the log means after multiplying by the factors, which are first shrunk towards 1.

        A factor f becomes 1 + √share (f - 1), so their mean stays 1 and their variance falls.
        """
        shrinkage = np.sqrt(self.shares(eta))
        return eta + np.log(1 - shrinkage + shrinkage * np.exp(log_factors))


@dataclass(frozen=True)
class RowEffects:
    """The factors on a new row's mean, their probabilities, and the dispersion that is left."""

    log_factors: Vector
    chances: Vector
    dispersion: float  # of a row, given its factor
    narrowing: Narrowing

    def predictive(
        self,
        family: Family,
        predictors: RowGaussians,
        dispersions: Vector,
        precisions: Values,
        of_model: Predictive,
    ) -> Predictive:
        """Return the predictive distribution of some rows, with a component for each factor.

        `predictors` is their posterior, with one of `dispersions` for each of its components.
        `of_model` is their predictive distribution without the factors, whose mean is kept.
        """
        if additive := additive_part(family):
            first = predictors.means[..., :1], predictors.covariances[..., :1, 0]
            family, (logs, variances) = additive.base, additive.in_logs(*first)
            predictors = replace(predictors, means=logs, covariances=variances[..., None])
        kernel, row_means, row_covariances = _kernel_moments(
            family, predictors.without_far_scales(), dispersions, precisions
        )
        eta, log_precisions = row_means[:, 0], row_means[:, -1]
        means = np.repeat(row_means[None], len(self.chances), axis=0)
        covariances = np.repeat(row_covariances[None], len(self.chances), axis=0)
        means[..., 0] = self.narrowing.moved(eta, self.log_factors[:, None])
        means[..., -1] = np.log(self.dispersion * self.narrowing.shares(eta)) - log_precisions
        rule_sizes = (_RULE_SIZE,) * (kernel.n_predictors - 1) + (1,)
        mixed = JointPredictive(kernel, RowGaussians(self.chances, means, covariances), rule_sizes)
        return WithModelMean(mixed, of_model)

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
class WithModelMean:
    """A distribution `mixed` over the factors, with the model's own mean and interval for that."""

    mixed: Predictive
    of_model: Predictive

    @property
    def eta(self) -> Vector:
        return np.asarray(cast(AveragedPredictive | JointPredictive, self.of_model).eta)

    @property
    def mean(self) -> Vector:
        return np.asarray(self.of_model.mean)

    def mean_interval(self, level: float) -> tuple[Vector, Vector]:
        return self.of_model.mean_interval(level)

    def std(self) -> Vector:
        return self.mixed.std()

    def interval(self, level: float) -> tuple[Vector, Vector]:
        return self.mixed.interval(level)

    def log_density(self, y: Vector) -> Vector:
        return self.mixed.log_density(y)

    def quantile(self, probability: Values) -> Vector:
        return self.mixed.quantile(probability)

    def cdf_and_sf(self, y: Vector) -> tuple[Vector, Vector]:
        return self.mixed.cdf_and_sf(y)

    def partial_expectations(self, amount: Vector) -> tuple[Vector, Vector]:
        below = self.mixed.partial_expectations(amount)[0]
        return below, np.maximum(below + self.mean - amount, 0.0)
