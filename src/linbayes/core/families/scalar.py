"""A family of one predictor and no closed forms. Each gives its density, and gets the rest."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from linbayes.core.families.averaged import AveragedLaw
from linbayes.core.families.family import Family, Law, Regression, RowTerms
from linbayes.core.integration.mixture import Mixture
from linbayes.core.integration.rules import hermite, moved_hermite, sinh_rule
from linbayes.core.linalg.arrays import Array, Indices, Matrix, Vector, log_softmax, runs

_GENTLE = 0.3  # η's variance over the likelihood's; below it, a few Hermite nodes are enough


@dataclass(frozen=True)
class OnePredictor(Family):
    """A likelihood. Arguments broadcast against each other and against the dispersion."""

    dispersion: Any = 1.0
    # The positive part of the second derivative, or "negative", "expected" or "irls".
    curvature: str = "observed"

    @abstractmethod
    def loss(self, y: Any, eta: Array) -> Array:
        """Half the deviance: minus the log density, less its least value."""

    @abstractmethod
    def derivatives(self, y: Any, eta: Array) -> tuple[Array, Array]:
        """The loss's first and second."""

    def third(self, y: Array, eta: Array) -> Array:
        """By differences, unless a family has it in closed form."""
        step = 1e-4 / np.sqrt(self.information(eta) + self.link.bending)
        up, down = (self.derivatives(y, eta + move)[1] for move in (step, -step))
        return (up - down) / (2 * step)

    @abstractmethod
    def information(self, eta: Array) -> Array:
        """The second derivative's expectation."""

    def irls(self, y: Array, eta: Array) -> tuple[Array, Array]:
        """The slope, and a positive curvature to step by from far away."""
        slope, second = self.derivatives(y, eta)
        return slope, second if self.log_concave else np.maximum(second, self.information(eta))

    def starting_eta(self, y: Vector) -> Vector:
        return self.link(y + 0.5 if self.response.whole else y)

    def at(self, dispersion: Any, curvature: str = "observed") -> Self:
        return replace(self, dispersion=dispersion, curvature=curvature)

    def with_precisions(self, precision: Any) -> Self:
        return self.at(self.dispersion / precision, self.curvature) if self.spread else self

    def of_rows(self, y: Any) -> tuple[OnePredictor, Any]:
        """Return the family of these responses and their values, apart from any precisions."""
        return self, y

    def moved(self, name: str, eta: Array) -> Self:
        """With the parameter of this name following a predictor. For all, "noise" is one."""
        return self.at(self.dispersion * np.exp(2 * np.clip(eta, -100.0, 100.0)))

    def link_variance(self, eta: Array) -> Any:
        return np.log1p(1 / self.information(np.maximum(eta, -300.0)))

    def terms(self, y: Vector, eta: Matrix, hessian: bool) -> RowTerms:
        derivatives = self.irls if self.curvature == "irls" else self.derivatives
        slope, second = derivatives(y, eta[0])
        if self.curvature == "expected":
            second = self.information(eta[0])
        elif self.curvature == "negative":
            second = -second
        curvatures = np.maximum(second, 0.0)[None] if hessian else None
        return self.loss(y, eta[0]), slope[None], curvatures

    def skew(self, y: Vector, eta: Matrix, covariances: Array) -> Matrix:
        return self.third(y, eta) * covariances[..., 0, 0]

    def log_likelihood(self, y: Vector, eta: Array) -> Matrix:
        return self.log_saturated(y) - self.loss(y, eta[0])

    def tilted(self, y: Vector, mean: Vector, variance: Vector, power: Vector | float) -> Matrix:
        """Of the density over its saturated value."""
        every = np.broadcast_arrays(y, mean, variance, power, self.dispersion)
        y, mean, variance, power, dispersion = (each.ravel() for each in every)
        family, found = self.at(dispersion), np.empty((3, len(y)))
        # A row far inside its censored range has no curvature, so that alone gives no scale.
        least = family.information(mean) if self.link.linear else self.link.bending
        variance = np.maximum(variance, 1e-12 / (family.irls(y, mean)[1] + least))
        centre, width = family._mode(y, mean, variance, power)
        gentle = (width**2 * (1 + _GENTLE) > variance) & (variance * self.link.bending < _GENTLE)
        for rule, n, chosen in ((moved_hermite, 9, gentle), (sinh_rule, 36, ~gentle)):
            for at in runs(np.flatnonzero(chosen), 2**16 // n):
                offsets, logs = rule(n, np.sqrt(variance[at]), centre[at], width[at])
                logs -= power[at] * self.at(dispersion[at]).loss(y[at], mean[at] + offsets)
                top = logs.max(axis=0)
                weights = np.exp(logs - top)
                weights /= (total := weights.sum(axis=0))
                shift = (weights * offsets).sum(axis=0)
                spread = (weights * (offsets - shift) ** 2).sum(axis=0)
                found[:, at] = top + np.log(total), shift, 1 - spread / variance[at]
        found[1:] /= variance
        return found.reshape(3, *every[0].shape)

    def _mode(self, y: Vector, mean: Vector, variance: Vector, power: Any) -> tuple[Vector, Vector]:
        """Of the likelihood times a Gaussian, as an offset from its mean; and the width there."""
        offset = np.zeros(len(y))
        for _ in range(80):
            slope, curvature = self.irls(y, mean + offset)
            square = variance / (1 + power * curvature * variance)
            step = -(power * slope + offset / variance) * square
            # A row that has arrived stays put, so that the others don't affect it.
            step[~(step**2 > 0.01 * square)] = 0.0
            if not step.any():
                break
            offset += step if self.link.linear else np.clip(step, -1.5, 1.5)
        return offset, np.sqrt(square)


@dataclass(frozen=True)
class Scalar(OnePredictor, Regression):
    """One that is the law of a new row too."""

    @abstractmethod
    def cdf(self, y: Array, eta: Array) -> Array:
        """For counts, y is whole and may be below zero."""

    @abstractmethod
    def survival(self, y: Array, eta: Array) -> Array:
        """One less `cdf`, with its own digits."""

    @abstractmethod
    def shortfall(self, amount: Array, eta: Array) -> Array:
        """The mean of max(amount - y, 0). For counts, the amount is whole."""

    @abstractmethod
    def variance(self, mean: Array, mean_square: Array) -> Array:
        """Of a response about its mean, on average, given that mean's first two moments."""

    @abstractmethod
    def simulated(self, eta: Array, rng: np.random.Generator) -> Array:
        """A response at each η, whose shape the dispersion broadcasts to."""

    def excess(self, y: Vector, mean: Vector) -> tuple[Vector, Vector]:
        """Two terms by row, whose sums have a rough dispersion as their ratio."""
        return (y - mean) ** 2 / self.at(1.0).variance(mean, mean**2), np.ones(len(y))

    def constants(self, has_low: bool, has_high: bool) -> tuple[str, ...]:
        """The further parameters that it has, given which ends of its range occur."""
        return ()

    def limit(self) -> tuple[Scalar, str] | None:
        """The family that it becomes with no dispersion, and what to say when it does."""
        return None

    def dispersion_warning(self, excess: float, square: float, total: float) -> str | None:
        """What to say of a fit at this dispersion, given the sums of `excess` and of the means."""
        return None

    def law(self, eta: Vector, spread: Mixture, dispersion: Array, *, plug_in: bool) -> Law:
        limit = None if dispersion.any() else self.limit()
        return AveragedLaw(limit[0] if limit else self.at(dispersion), eta, spread, plug_in)

    def rules(
        self, y: Vector, mean: Vector, variance: Vector, *, sharp: bool = False
    ) -> Iterator[tuple[Indices, Matrix, Matrix]]:
        """For averages over Gaussian η: some rows, offsets from their means, and log weights.

        All arguments are of one length. A `sharp` function is a density, which may lie far out.
        """
        sharpness = variance * np.maximum(self.information(mean), self.link.bending)
        tier, sd = np.digitize(sharpness, [1e-3, 0.02, _GENTLE]), np.sqrt(variance)
        tier[sharp & (sharpness > 1e-12)] = 3
        for number, n in enumerate((3, 5, 9, 56)):
            for at in runs(np.flatnonzero(tier == number), 2**16 // n):
                if number < 3:
                    nodes, weights = (each[:, None] for each in hermite(n))
                    yield at, nodes * sd[at], np.log(weights)
                    continue
                edge = np.maximum(y[at], 0.0) + 0.5 if self.response.whole else y[at]
                family = self.at(self.dispersion[at]) if np.ndim(self.dispersion) else self
                offsets, logs = sinh_rule(n, sd[at], *family._mode(edge, mean[at], variance[at], 1))
                yield at, offsets, log_softmax(logs, axis=0)

    def averaged(self, function: str, y: Vector, mean: Vector, variance: Vector) -> Vector:
        """`cdf`, `survival` or `shortfall`, over Gaussian η."""
        found = np.empty(len(y))
        for at, offsets, logs in self.rules(y, mean, variance):
            each = getattr(self.at(self.dispersion[at]), function)(y[at], mean[at] + offsets)
            found[at] = (np.exp(logs) * each).sum(axis=0)
        return found
