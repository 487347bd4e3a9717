"""The questions that a predictive distribution answers, whichever model it comes from."""

from __future__ import annotations

from typing import Protocol

from linbayes.common.arrays import Vector
from linbayes.core.families.jet import Values


class Predictive(Protocol):
    """The predictive distribution of a new response Y at each of some rows.

    Every vector has an entry for each row. NaN stands for an answer that is undefined or unknown.
    """

    @property
    def mean(self) -> Vector:
        """The point prediction, which is the mean of Y unless a class says otherwise."""

    def std(self) -> Vector:
        """Return the standard deviation of Y."""

    def interval(self, level: float) -> tuple[Vector, Vector]:
        """Return the ends of the equal-tailed prediction interval for Y."""

    def mean_interval(self, level: float) -> tuple[Vector, Vector]:
        """Return the credible or confidence interval for the quantity that `mean` estimates."""

    def log_density(self, y: Vector) -> Vector:
        """Return the log density at y, or the log probability of a count or a censored value."""

    def quantile(self, probability: Values) -> Vector:
        """Return the quantiles at one probability, or at one for each row."""

    def cdf_and_sf(self, y: Vector) -> tuple[Vector, Vector]:
        """Return P(Y ≤ y) and P(Y > y), each to its own relative accuracy."""

    def partial_expectations(self, amount: Vector) -> tuple[Vector, Vector]:
        """Return E max(amount - Y, 0) and E max(Y - amount, 0)."""


class Lifetime(Predictive, Protocol):
    """The predictive distribution of a time T until an event.

    The further methods condition on T > since. A `since` of 0 sets no condition.
    """

    def survival_interval(self, time: float, since: Vector, level: float) -> tuple[Vector, Vector]:
        """Return the credible or confidence interval for P(T > time | T > since)."""

    def typical(self, since: Vector) -> tuple[Vector, Vector]:
        """Return the point prediction of T, which is a mean or a median, and the sd of T."""

    def typical_interval(self, since: Vector, level: float) -> tuple[Vector, Vector]:
        """Return the credible or confidence interval for that mean or median."""


class LifetimeWithMean(Lifetime, Protocol):
    """A `Lifetime` whose point prediction is its mean, so that its median is asked for apart."""

    def median_interval(self, since: Vector, level: float) -> tuple[Vector, Vector]:
        """Return the credible or confidence interval for the median of T."""
