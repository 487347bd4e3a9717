"""Families of several predictors. Each gives its log density as a `Jet`, and inherits the rest."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Self, TypeGuard

import numpy as np

from linbayes.common.arrays import Array
from linbayes.core.families.family import (
    AroundBase,
    EvidenceDerivatives,
    Family,
    Responses,
    RowTerms,
)
from linbayes.core.families.jet import Jet, Values
from linbayes.core.families.univariate import OnePredictor, UnivariateFamily


@dataclass(frozen=True)
class JointFamily(Family):
    """A family whose predictors share a dense Hessian.

    A row's curvatures are that Hessian's diagonal, and then the entries above it, row by row.
    """

    curvature: str = field(default="observed", kw_only=True)

    log_concave = False

    @abstractmethod
    def log_density(
        self, y: Responses, eta: Array, order: int, *, in_dispersion: bool = False
    ) -> Jet:
        """Return the log density less `log_saturated`, with its derivatives in the predictors.

        With `in_dispersion`, `LOG_DISPERSION` is a variable too. Derivatives in it are those of
        the whole log density.
        """

    def bending_distance(self, eta: Array) -> Values:
        """Return the distance in the first predictor over which the density bends.

        In the other predictors that distance is 1.
        """
        return 1.0

    def at(self, dispersion: Values, curvature: str = "observed") -> Self:
        return replace(self, curvature=curvature)

    @property
    def _pairs(self) -> list[tuple[int, int]]:
        """The entry of the Hessian that each curvature is."""
        predictors = range(self.n_predictors)
        return [*zip(predictors, predictors, strict=True), *combinations(predictors, 2)]

    def hessian_entries(self, curvatures: Array) -> dict[tuple[int, int], Array]:
        return dict(zip(self._pairs, curvatures, strict=True))

    def row_hessians(self, curvatures: Array) -> Array:
        hessians = np.empty((*curvatures.shape[1:], self.n_predictors, self.n_predictors))
        for (j, k), entry in self.hessian_entries(curvatures).items():
            hessians[..., j, k] = hessians[..., k, j] = entry
        return hessians

    def log_likelihood(self, y: Responses, eta: Array) -> Array:
        return self.log_saturated(y) + self.log_density(y, eta, 0).value

    def terms(self, y: Responses, eta: Array, hessian: bool) -> RowTerms:
        """Read each row's loss, gradient and packed Hessian from the jet of its log density."""
        jet = self.log_density(y, eta, 2)
        gradient = np.empty((len(eta), *jet.value.shape))
        for k in range(len(eta)):
            gradient[k] = -jet.derivative(k)
        curvatures = np.empty((len(self._pairs), *jet.value.shape))
        for place, pair in enumerate(self._pairs):
            curvatures[place] = -jet.derivative(*pair)
        if self.curvature == "irls" and not self.log_concave:
            self.make_positive(eta, gradient, curvatures)
        return -jet.value, gradient, curvatures

    def make_positive(self, eta: Array, gradient: Array, curvatures: Array) -> None:
        """Change the curvatures in place into ones that are safe to step by from far away.

        No row's own Newton step is then long, and each Hessian is diagonally dominant.
        """
        size = len(eta)
        least = np.abs(gradient) / 2
        least[0] /= self.bending_distance(eta)
        curvatures[:size] = np.maximum(np.abs(curvatures[:size]), least) + 1e-300
        roots = np.sqrt(curvatures[:size])
        off_diagonal = np.zeros_like(gradient)
        for (j, k), entry in zip(self._pairs[size:], curvatures[size:], strict=True):
            off_diagonal[[j, k]] += np.abs(entry) / roots[j] / roots[k]
        curvatures[size:] /= np.maximum(off_diagonal.max(axis=0), 1.0)

    def skew(self, y: Responses, eta: Array, covariances: Array) -> Array:
        """Return -Σ ℓ[i, j, k] covariance[j, k] for each i, from the third derivatives of ℓ."""
        jet, skew = self.log_density(y, eta, 3), np.zeros_like(eta)
        for j, k in self._pairs:
            covariance = covariances[..., j, k] if j == k else 2 * covariances[..., j, k]
            for i in range(len(eta)):
                skew[i] -= jet.derivative(i, j, k) * covariance
        return skew

    def evidence_derivatives(self, y: Responses, eta: Array) -> EvidenceDerivatives:
        jet = self.log_density(y, eta, 3, in_dispersion=True)
        return EvidenceDerivatives.of(jet, self.n_predictors)


@dataclass(frozen=True)
class CompoundFamily(AroundBase, JointFamily):
    """A distribution of numbers with several predictors, built around a family of one."""

    # In a posterior whose second predictor is the log of the noise: the typical size of that noise.
    noise_unit: float = field(default=0.0, kw_only=True)

    log_concave = False

    @property
    @abstractmethod
    def base(self) -> OnePredictor: ...

    @abstractmethod
    def univariate(self, eta: Array) -> UnivariateFamily:
        """Return the base family with each row's own parameters.

        If it is censored or has precisions, it has only the methods of `OnePredictor`.
        """

    def with_precisions(self, precision: Values) -> Self:
        return self.at(self.base.with_precisions(precision).dispersion, self.curvature)

    def mean(self, eta: Array) -> Array:
        return self.moments(eta)[0]

    @abstractmethod
    def moments(self, eta: Array) -> tuple[Array, Array]:
        """Return each row's mean and variance."""

    @abstractmethod
    def cdf(self, y: Array, eta: Array) -> Array: ...

    @abstractmethod
    def survival(self, y: Array, eta: Array) -> Array: ...

    @abstractmethod
    def shortfall(self, amount: Array, eta: Array) -> Array: ...

    @abstractmethod
    def simulated(self, eta: Array, rng: np.random.Generator) -> Array: ...

    def means(self, eta: Array) -> Array:
        return self.mean(eta)[None]

    def link_variance(self, eta: Array) -> Values:
        return self.base.link_variance(np.ravel(eta)[:1])


@dataclass(frozen=True)
class Wrapper(CompoundFamily):
    """A family that adds predictors after those of an `inner` one."""

    inner: CompoundFamily

    @property
    def base(self) -> OnePredictor:
        return self.inner.base

    def at(self, dispersion: Values, curvature: str = "observed") -> Self:
        return replace(self, inner=self.inner.at(dispersion), curvature=curvature)

    def univariate(self, eta: Array) -> UnivariateFamily:
        return self.inner.univariate(eta)


def has_noise(family: Family) -> TypeGuard[CompoundFamily]:
    """Say whether a family has a formula for its noise, to be fitted with the mean integrated."""
    return isinstance(family, CompoundFamily) and family.noise_unit > 0
