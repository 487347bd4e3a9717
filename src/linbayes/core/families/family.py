"""`Family`, which is all that solvers know about a response, and the protocols around it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeAlias, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from linbayes.common.arrays import Array, Matrix, Rows, Vector, gram
from linbayes.core.families.jet import Jet, Values
from linbayes.core.families.links import Link
from linbayes.core.families.response import Response
from linbayes.errors import InputError

RowTerms = tuple[Vector, Matrix, Matrix | None]
"""By row: the loss, its gradient in the linear predictors and, if asked for, its curvatures."""

Responses: TypeAlias = NDArray[Any]
"""Numbers, codes of classes, or records of bounds or precisions. The family says which."""

LOG_DISPERSION = -1
"""The index of the log dispersion among a jet's variables. The predictors count from 0."""


@dataclass(frozen=True)
class Parameter:
    """The form in which users know a family's dispersion, such as σ where that is σ²."""

    name: str
    power: float  # the parameter is the dispersion to this power
    orthogonal: bool = False  # to the mean, so that classical errors may hold it fixed, as R's do

    def value(self, dispersion: Values) -> Array:
        """Return the parameter at this dispersion."""
        with np.errstate(divide="ignore"):
            return np.power(dispersion, self.power)

    def dispersion(self, value: float) -> float:
        """Return the dispersion at this value of the parameter."""
        return float(value ** (1 / self.power))


SIGMA = Parameter("sigma", 0.5, orthogonal=True)


@dataclass(frozen=True)
class EvidenceDerivatives:
    """What the exact gradient of Laplace's evidence needs from each row, for K predictors.

    All are derivatives of the whole log density ℓ, saturated part included, and not of the loss.
    With s the log dispersion, those in s are 0 in a family that has none.
    """

    log_density_in_dispersion: Array  # ∂ℓ/∂s: (rows,)
    gradient_in_dispersion: Array  # ∂²ℓ/∂η∂s: (rows, K)
    hessian_in_dispersion: Array  # ∂³ℓ/∂η∂η∂s: (rows, K, K)
    hessian_in_eta: Array  # ∂³ℓ/∂η∂η∂η: (rows, K, K, K)

    @staticmethod
    def of(log_density: Jet, n_predictors: int) -> EvidenceDerivatives:
        """Read the derivatives from a jet of the third order."""

        def tensor(rank: int, *others: int) -> Array:
            entries = np.empty((n_predictors,) * rank + log_density.value.shape)
            for predictors in product(range(n_predictors), repeat=rank):
                entries[predictors] = log_density.derivative(*predictors, *others)
            return np.moveaxis(entries, range(rank), range(-rank, 0))

        return EvidenceDerivatives(
            log_density_in_dispersion=tensor(0, LOG_DISPERSION),
            gradient_in_dispersion=tensor(1, LOG_DISPERSION),
            hessian_in_dispersion=tensor(2, LOG_DISPERSION),
            hessian_in_eta=tensor(3),
        )


class Family(ABC):
    """A likelihood. A row has a linear predictor η for each parameter that has a formula.

    η has shape (predictors, ..., rows), with the mean's first. The loss is minus the log density,
    plus `log_saturated`. A family sets the properties below as class attributes, except for `link`,
    which is a field.
    """

    def __post_init__(self) -> None:
        if self.link not in self.links:
            names = " or ".join(link.name for link in self.links)
            raise InputError(
                f"The {type(self).__name__} family can't take this {self.link.name} link. "
                f"Use its {names} link."
            )

    @property
    @abstractmethod
    def response(self) -> Response: ...

    @property
    @abstractmethod
    def link(self) -> Link:
        """The link of the mean."""

    @property
    @abstractmethod
    def links(self) -> tuple[Link, ...]:
        """The links for which the family's formulas hold."""

    @property
    def dispersion_parameter(self) -> Parameter | None:
        """The parameter that reports the dispersion, if the family has one."""
        return None

    @property
    def log_concave(self) -> bool:
        """Whether the log density is concave in η."""
        return True

    @property
    def of_times(self) -> bool:
        """Whether the response is a time until an event, which has a survival curve."""
        return False

    @property
    def flat_dispersion(self) -> bool:
        """Whether the prior on the log dispersion is flat in every model."""
        return False

    @property
    def dispersion_unit(self) -> float:
        """The natural size of the dispersion's root, where the link isn't linear."""
        return 1.0

    @property
    def costly_density(self) -> bool:
        """Whether the density is too slow to evaluate at thousands of draws."""
        return False

    @property
    def n_predictors(self) -> int:
        return 1

    @property
    def many_classes(self) -> bool:
        """Whether there are too many predictors for a row's Hessian in them to be cheap."""
        return False

    def at(self, dispersion: Any, curvature: str = "observed") -> Self:
        """Return the family with this dispersion, and this kind of curvature in its `terms`.

        The dispersion is a number or an array. A family that has none ignores it, even if None.
        """
        return self

    def in_units(self, unit: float) -> Self:
        """Return the family of a response of this typical size, if its link needs to know that."""
        return self

    def with_precisions(self, precision: Values) -> Self:
        """Return the family of rows with these precisions, which divide any dispersion it has."""
        return self

    def for_responses(self, y: Responses) -> Family:
        """Return the family that gives their likelihood, which differs where they are censored."""
        return self

    def mean_shift(self) -> Values:
        """Return link(mean) - η, which is not 0 where η stands for another typical value."""
        return 0.0

    def starting_eta(self, y: Responses) -> Array:
        """Return finite predictors that suit each response, from which a search can start."""
        return np.zeros(len(y))

    @abstractmethod
    def link_variance(self, eta: Array) -> Values:
        """Return the variance of a row about the mean's η, on that scale, as a number or by row."""

    def log_saturated(self, y: Responses) -> Array:
        """Return the log density plus the loss. It is free of η, and keeps the loss positive."""
        return np.zeros(len(y))

    @abstractmethod
    def terms(self, y: Responses, eta: Matrix, hessian: bool) -> RowTerms:
        """Return each row's loss, its gradient and its curvatures.

        The curvatures are the Hessian in a packed form, which `row_hessians` unpacks. By default
        they are its diagonal.
        """

    @abstractmethod
    def evidence_derivatives(self, y: Responses, eta: Array) -> EvidenceDerivatives:
        """Return the third derivatives of each row's log density, and those in the dispersion."""

    def log_likelihood(self, y: Responses, eta: Array) -> Matrix:
        """Return log densities by draw and row, for η of shape (predictors, draws, rows)."""
        return self.log_saturated(y) - self.terms(y, eta, False)[0]

    def row_hessians(self, curvatures: Array) -> Array:
        """Return each row's Hessian of the loss, with shape (..., rows, predictors, predictors)."""
        return np.moveaxis(curvatures, 0, -1)[..., None] * np.eye(len(curvatures))

    def hessian_entries(self, curvatures: Array) -> dict[tuple[int, int], Array]:
        """Return the rows' Hessians by entry, on and above the diagonal, less those always 0."""
        return {(k, k): curvature for k, curvature in enumerate(curvatures)}

    def grams(self, x: Rows, curvatures: Matrix, weight: Vector | None) -> Array:
        """Return the weighted Gram matrices of [1, x], where all predictors share those columns."""
        return gram(x, curvatures[0] if weight is None else curvatures[0] * weight)[None]

    def hessian(self, grams: Array) -> Matrix:
        """Assemble `grams` into the Hessian in [intercept, slopes] of each predictor in turn."""
        return grams[0]


class AroundBase(Family):
    """A family built around another, its `base`, whose response, link and dispersion it has."""

    if TYPE_CHECKING:  # A subclass may make it a field, which a real property would block.

        @property
        def base(self) -> Family: ...

    def __post_init__(self) -> None:
        """Check nothing, since the base has checked its link."""

    @property
    def response(self) -> Response:
        return self.base.response

    @property
    def link(self) -> Link:
        return self.base.link

    @property
    def dispersion_unit(self) -> float:
        return self.base.dispersion_unit

    @property
    def links(self) -> tuple[Link, ...]:
        return self.base.links

    @property
    def dispersion_parameter(self) -> Parameter | None:
        return self.base.dispersion_parameter

    @property
    def log_concave(self) -> bool:
        return self.base.log_concave

    @property
    def of_times(self) -> bool:
        return self.base.of_times

    @property
    def flat_dispersion(self) -> bool:
        return self.base.flat_dispersion

    @property
    def costly_density(self) -> bool:
        return self.base.costly_density


class Skewed(Protocol):
    """What the mean correction asks of a family."""

    def skew(self, y: Responses, eta: Matrix, covariances: Array) -> Matrix:
        """Return the derivative in each predictor of trace(the loss's Hessian @ covariance)."""


@runtime_checkable
class Averageable(Protocol):
    """What the mean correction asks of a family where its expansion overshoots."""

    def mean_terms(self, y: Responses, eta: Matrix, covariances: Array) -> tuple[Matrix, Matrix]:
        """Return the loss's gradient and curvatures, averaged over Gaussian η."""


@runtime_checkable
class Tiltable(Protocol):
    """What expectation propagation asks of a family of one predictor."""

    def tilted(self, y: Responses, mean: Vector, variance: Vector, power: Vector | float) -> Matrix:
        """Return three rows: log E density ** power, its derivative in the mean, minus its second.

        The expectation is over η ~ N(mean, variance).
        """
