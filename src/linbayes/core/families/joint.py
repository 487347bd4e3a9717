"""Families of several predictors. Each gives its log density as a `Jet`, and gets the rest."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any, Self, TypeGuard

import numpy as np

from linbayes.core.families.family import Family, RowTerms
from linbayes.core.families.jet import Jet
from linbayes.core.families.scalar import OnePredictor
from linbayes.core.linalg.arrays import Array

STEP = 0.01  # of differences, as a share of the distance over which a density bends


@dataclass(frozen=True)
class Joint(Family):
    """Its curvatures are the Hessian's diagonal and then the entries above it, by row."""

    curvature: str = field(default="observed", kw_only=True)

    log_concave = False

    @abstractmethod
    def log_density(self, y: Any, eta: Array, derivatives: bool) -> Jet:
        """Less `log_saturated`."""

    def reach(self, eta: Array) -> Any:
        """The distance in the first predictor over which it bends. In the others that is 1."""
        return 1.0

    def at(self, dispersion: Any, curvature: str = "observed") -> Self:
        return replace(self, curvature=curvature)

    @property
    def _pairs(self) -> list[tuple[int, int]]:
        each = range(self.n_predictors)
        return [*zip(each, each, strict=True), *combinations(each, 2)]

    def hessian_entries(self, curvatures: Array) -> dict[tuple[int, int], Array]:
        return dict(zip(self._pairs, curvatures, strict=True))

    def row_hessians(self, curvatures: Array) -> Array:
        hessians = np.empty((*curvatures.shape[1:], self.n_predictors, self.n_predictors))
        for (j, k), entry in self.hessian_entries(curvatures).items():
            hessians[..., j, k] = hessians[..., k, j] = entry
        return hessians

    def log_likelihood(self, y: Any, eta: Array) -> Array:
        return self.log_saturated(y) + self.log_density(y, eta, False).value

    def terms(self, y: Any, eta: Array, hessian: bool) -> RowTerms:
        found = self.log_density(y, eta, True)
        shape = found.value.shape
        gradient, curvatures = np.empty((len(eta), *shape)), np.empty((len(self._pairs), *shape))
        for at in range(len(eta)):
            gradient[at] = -found.first.get(at, 0.0)
        for at, pair in enumerate(self._pairs):
            curvatures[at] = -found.second.get(pair, 0.0)
        if self.curvature == "irls" and not self.log_concave:
            self.make_positive(eta, gradient, curvatures)
        return -found.value, gradient, curvatures

    def make_positive(self, eta: Array, gradient: Array, curvatures: Array) -> None:
        """To step by from far away: no row's own step is long, and its diagonal dominates."""
        size, least = len(eta), np.abs(gradient) / 2
        least[0] /= self.reach(eta)
        curvatures[:size] = np.maximum(np.abs(curvatures[:size]), least) + 1e-300
        sds, totals = np.sqrt(curvatures[:size]), np.zeros_like(gradient)
        for (j, k), entry in zip(self._pairs[size:], curvatures[size:], strict=True):
            totals[[j, k]] += np.abs(entry) / sds[j] / sds[k]
        curvatures[size:] /= np.maximum(totals.max(axis=0), 1.0)

    def skew(self, y: Any, eta: Array, covariances: Array) -> Array:
        found = np.empty_like(eta)
        for at in range(len(eta)):
            step, sides = STEP * (1.0 if at else self.reach(eta)), []
            for move in step, -step:
                moved = eta.copy()
                moved[at] += move
                entries = self.log_density(y, moved, True).second.items()
                sides.append(
                    sum(own * covariances[..., j, k] * (1 + (j < k)) for (j, k), own in entries)
                )
            found[at] = (sides[1] - sides[0]) / (2 * step)
        return found


@dataclass(frozen=True)
class Compound(Joint):
    """A law of numbers, built around a family of one predictor."""

    # For a posterior whose second predictor is the log of the spread: the size of that spread.
    noise_unit: float = field(default=0.0, kw_only=True)

    def __post_init__(self) -> None:
        for name in ("response", "link", "spread", "of_times", "flat_spread"):
            object.__setattr__(self, name, getattr(self.base, name))

    @property
    @abstractmethod
    def base(self) -> OnePredictor: ...

    @abstractmethod
    def scalar(self, eta: Array) -> Any:
        """The base, with each row's own parameters."""

    def with_precisions(self, precision: Any) -> Self:
        return self.at(self.base.with_precisions(precision).dispersion, self.curvature)

    def mean(self, eta: Array) -> Array:
        return self.moments(eta)[0]

    @abstractmethod
    def moments(self, eta: Array) -> tuple[Array, Array]:
        """A row's mean and its variance."""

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

    def link_variance(self, eta: Array) -> Any:
        return self.base.link_variance(np.ravel(eta)[:1])


@dataclass(frozen=True)
class Wrapper(Compound):
    """It adds predictors after those of another."""

    inner: Compound

    @property
    def base(self) -> OnePredictor:
        return self.inner.base

    def at(self, dispersion: Any, curvature: str = "observed") -> Self:
        return replace(self, inner=self.inner.at(dispersion), curvature=curvature)

    def scalar(self, eta: Array) -> Any:
        return self.inner.scalar(eta)


def has_noise(family: Family) -> TypeGuard[Compound]:
    """Say whether a family has a formula for its spread, to be fitted with the mean integrated."""
    return isinstance(family, Compound) and family.noise_unit > 0
