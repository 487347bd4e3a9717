"""`Family`: all that solvers and predictions know about a response. Also what some families add."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, Self, runtime_checkable

import numpy as np

from linbayes.core.families.links import Link
from linbayes.core.families.response import Response
from linbayes.core.integration.mixture import Mixture
from linbayes.core.linalg.arrays import Array, Matrix, Rows, Vector, gram

RowTerms = tuple[Vector, Matrix, Matrix | None]
"""By row: the loss, its gradient in the linear predictors and, if asked, its curvatures."""


class Law(Protocol):
    """Of a new response, at each of some rows. What is undefined is NaN."""

    @property
    def mean(self) -> Vector: ...

    def std(self) -> Vector: ...

    def interval(self, level: float) -> tuple[Vector, Vector]: ...

    def mean_interval(self, level: float) -> tuple[Vector, Vector]: ...

    def log_density(self, y: Vector) -> Vector: ...

    def quantile(self, probability: Any) -> Vector:
        """At one probability, or one for each row."""

    def cdf_and_sf(self, y: Vector) -> tuple[Vector, Vector]:
        """The probabilities of at most y and of more, each with its own digits."""

    def partial_expectations(self, amount: Vector) -> tuple[Vector, Vector]:
        """The mean distances of a response below an amount and above it, each 0 on the far side."""


class Lifetime(Law, Protocol):
    """The law of a time. Each answer is for rows that have lasted until `since`, which may be 0."""

    def survival_interval(self, time: float, since: Vector, level: float) -> tuple[Vector, Vector]:
        """Of the chance to outlast that time."""

    def typical(self, since: Vector) -> tuple[Vector, Vector]:
        """What stands as its `mean`, and its sd."""

    def typical_interval(self, since: Vector, level: float) -> tuple[Vector, Vector]: ...


@dataclass(frozen=True)
class Parameter:
    """A family's spread, as users know it. The code works with its dispersion, a variance."""

    name: str
    power: float  # the parameter is the dispersion to this power
    orthogonal: bool = False  # to the mean, so that classical errors may hold it fixed, as R's do

    def value(self, dispersion: Any) -> Any:
        with np.errstate(divide="ignore"):
            return np.power(dispersion, self.power)

    def dispersion(self, value: float) -> float:
        return float(value ** (1 / self.power))


SIGMA = Parameter("sigma", 0.5, orthogonal=True)


class Family(ABC):
    """A row has a linear predictor η for each parameter that has a formula, the mean's first.

    η has shape (predictors, ..., rows). The loss is minus the log density, plus `log_saturated`.
    """

    response: ClassVar[Response]
    link: ClassVar[Link]  # of the mean
    spread: ClassVar[Parameter | None] = None  # where it has one, as a single value
    log_concave: ClassVar[bool] = True
    of_times: ClassVar[bool] = False  # its laws are `Lifetime`s
    flat_spread: ClassVar[bool] = False  # the prior on the log of its dispersion is
    learns_bases: ClassVar[bool] = True  # each `poly`, `gauss` or `sigmoid` has a learned scale

    @property
    def n_predictors(self) -> int:
        return 1

    def at(self, dispersion: Any, curvature: str = "observed") -> Self:
        """With a dispersion, which broadcasts against the rows."""
        return self

    def with_precisions(self, precision: Any) -> Self:
        """Return the family of rows with these precisions, which divide any dispersion it has."""
        return self

    def for_responses(self, y: Any) -> Family:
        """The family that gives their likelihood, which is another where they are censored."""
        return self

    def mean_shift(self) -> Any:
        """What η lacks of the link of the mean, where it stands for another typical value."""
        return 0.0

    def starting_eta(self, y: Any) -> Array:
        """Finite values that suit each response."""
        return np.zeros(len(y))

    @abstractmethod
    def link_variance(self, eta: Array) -> Any:
        """The scatter of a row about the mean's η, on that scale."""

    def log_saturated(self, y: Any) -> Any:
        """The log density plus the loss. It is free of η, and keeps the loss positive."""
        return np.zeros(len(y))

    @abstractmethod
    def terms(self, y: Any, eta: Matrix, hessian: bool) -> RowTerms:
        """Its curvatures are each predictor's second derivative, unless `row_hessians` differs."""

    def log_likelihood(self, y: Any, eta: Array) -> Matrix:
        """By draw and row, for η of shape (predictors, draws, rows)."""
        return self.log_saturated(y) - self.terms(y, eta, False)[0]

    def row_hessians(self, curvatures: Array) -> Array:
        """In each row's predictors, which are the last two axes."""
        return np.moveaxis(curvatures, 0, -1)[..., None] * np.eye(len(curvatures))

    def hessian_entries(self, curvatures: Array) -> dict[tuple[int, int], Array]:
        """The same by entry, on and above the diagonal. Those that are always 0 are left out."""
        return {(at, at): own for at, own in enumerate(curvatures)}

    def grams(self, x: Rows, curvatures: Matrix, weight: Vector | None) -> Array:
        """Where the predictors share their columns: the sums from which `hessian` is made."""
        return gram(x, curvatures[0] if weight is None else curvatures[0] * weight)[None]

    def hessian(self, grams: Array) -> Matrix:
        """In [intercept, slopes] of each predictor in turn."""
        return grams[0]

    @property
    def many_classes(self) -> bool:
        """Whether it has too many predictors for a row's Hessian in them to be cheap."""
        return False


class Regression(Family):
    """A family of numbers."""

    @abstractmethod
    def law(self, eta: Vector, spread: Mixture, dispersion: Array, *, plug_in: bool) -> Law:
        """Of a new row, given its η's mean and spread and each component's dispersion.

        With `plug_in`, its mean is that at η's mean, as in any classical fit.
        """


class Skewed(Protocol):
    """What the mean correction asks of a family."""

    def skew(self, y: Any, eta: Matrix, covariances: Array) -> Matrix:
        """The derivative in each predictor of trace(Hessian @ covariance)."""


@runtime_checkable
class Averageable(Protocol):
    """What the mean correction asks where its expansion overshoots."""

    def mean_terms(self, y: Any, eta: Matrix, covariances: Array) -> tuple[Matrix, Matrix]:
        """The gradient and the curvatures, averaged over Gaussian η."""


@runtime_checkable
class Tiltable(Protocol):
    """What expectation propagation asks of a family of one predictor."""

    def tilted(self, y: Any, mean: Vector, variance: Vector, power: Vector | float) -> Matrix:
        """Three rows: log E density ** power, its derivative in the mean, and minus its second."""
