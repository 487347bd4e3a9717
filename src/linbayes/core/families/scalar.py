"""A family of one score and no closed forms. Each member gives its density, and gets the rest."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from linbayes.core.families.averaged import AveragedLaw
from linbayes.core.families.family import Family, Law, RowTerms
from linbayes.core.integration.mixture import Mixture
from linbayes.core.integration.rules import crowded, hermite, moved_hermite
from linbayes.core.linalg.arrays import Array, Mask, Matrix, Vector, log_softmax, runs
from linbayes.errors import InputError

_GENTLE = 0.3  # score variance over the likelihood's; below it, a few Hermite nodes are enough


@dataclass(frozen=True)
class Scalar(Family, ABC):
    """Arguments broadcast against each other and against the dispersion."""

    dispersion: Any = 1.0
    curvature: str = "observed"  # or "expected", or "steady" for steps from far away

    requirement: ClassVar[str] = ""  # what `invalid` asks of a response, in words

    @abstractmethod
    def loss(self, y: Array, score: Array) -> Array:
        """Half the deviance: minus the log density, less its least value."""

    @abstractmethod
    def derivatives(self, y: Array, score: Array) -> tuple[Array, Array]:
        """The loss's first and second."""

    @abstractmethod
    def third(self, y: Array, score: Array) -> Array: ...

    @abstractmethod
    def information(self, score: Array) -> Array:
        """The second derivative's expectation."""

    @abstractmethod
    def cdf(self, y: Array, score: Array) -> Array:
        """For counts, y is whole and may be below zero."""

    @abstractmethod
    def survival(self, y: Array, score: Array) -> Array:
        """One less `cdf`, with its own digits."""

    @abstractmethod
    def shortfall(self, amount: Array, score: Array) -> Array:
        """The mean of max(amount - y, 0). For counts, the amount is whole."""

    @abstractmethod
    def variance(self, mean: Array, mean_square: Array) -> Array:
        """Of a response about its mean, on average, given that mean's first two moments."""

    def invalid(self, y: Vector) -> Mask:
        return np.zeros(len(y), dtype=bool)

    def steady(self, y: Array, score: Array) -> tuple[Array, Array]:
        """The slope, and a positive curvature to step by."""
        return self.derivatives(y, score)

    def excess(self, y: Vector, mean: Vector) -> tuple[Vector, Vector]:
        """Two terms by row, whose sums have a rough dispersion as their ratio."""
        return (y / mean - 1) ** 2, np.ones(len(y))

    def limit(self) -> tuple[Scalar, str] | None:
        """The family that it becomes with no dispersion, and what to say when it does."""
        return None

    def doubt(self, excess: float, square: float, total: float) -> str | None:
        """What to say of a fit at this dispersion, given the sums of `excess` and of the means."""
        return None

    def guess(self, y: Vector) -> Vector:
        return np.log(y + 0.5 * self.counts) if self.log_link else y

    def at(self, dispersion: Any, curvature: str = "observed") -> Self:
        return replace(self, dispersion=dispersion, curvature=curvature)

    def require_valid(self, y: Vector, name: str, row: Callable[[int], str]) -> None:
        if (bad := self.invalid(y)).any():
            at = int(bad.argmax())
            raise InputError(f"{name} is {y[at]:.15g} in {row(at)}, but {self.requirement}")

    def link_variance(self, scores: Array) -> Any:
        return np.log1p(1 / self.information(np.maximum(scores, -300.0)))

    def terms(self, y: Vector, scores: Matrix, hessian: bool) -> RowTerms:
        slope, second = (self.steady if self.curvature == "steady" else self.derivatives)(
            y, scores[0]
        )
        second = self.information(scores[0]) if self.curvature == "expected" else second
        return (
            self.loss(y, scores[0]),
            slope[None],
            np.maximum(second, 0.0)[None] if hessian else None,
        )

    def skew(self, y: Vector, scores: Matrix, covariances: Array) -> Matrix:
        return self.third(y, scores) * covariances[..., 0, 0]

    def log_likelihood(self, y: Vector, scores: Array) -> Matrix:
        return self.log_peak(y[:, None]) - self.loss(y[:, None], scores[0])

    def law(self, score: Vector, spread: Mixture, dispersion: Array, *, plug_in: bool) -> Law:
        limit = None if dispersion.any() else self.limit()
        return AveragedLaw(limit[0] if limit else self.at(dispersion), score, spread, plug_in)

    def tilted(self, y: Vector, mean: Vector, variance: Vector, power: Vector | float) -> Matrix:
        """Of the density over its peak."""
        every = np.broadcast_arrays(y, mean, variance, power, self.dispersion)
        y, mean, variance, power, dispersion = (each.ravel() for each in every)
        family, found = self.at(dispersion), np.empty((3, len(y)))
        variance = np.maximum(variance, 1e-12 / (family.steady(y, mean)[1] + self.log_link))
        centre, width = family._mode(y, mean, variance, power)
        gentle = (width**2 * (1 + _GENTLE) > variance) & (variance * self.log_link < _GENTLE)
        for rule, n, chosen in ((moved_hermite, 9, gentle), (crowded, 36, ~gentle)):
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
            slope, curvature = self.steady(y, mean + offset)
            square = variance / (1 + power * curvature * variance)
            step = -(power * slope + offset / variance) * square
            # A row that has arrived stays put, so that the others don't affect it.
            step[~(step**2 > 0.01 * square)] = 0.0
            if not step.any():
                break
            offset += np.clip(step, -1.5, 1.5) if self.log_link else step
        return offset, np.sqrt(square)

    def averaged(self, function: str, y: Vector, mean: Vector, variance: Vector) -> Vector:
        """`cdf`, `survival` or `shortfall`, over Gaussian scores. All are of one length."""
        sharpness = variance * np.maximum(self.information(mean), self.log_link)
        tier, sd, found = (
            np.digitize(sharpness, [1e-3, 0.02, _GENTLE]),
            np.sqrt(variance),
            np.empty(len(y)),
        )
        for number, n in enumerate((3, 5, 9, 56)):
            for at in runs(np.flatnonzero(tier == number), 2**16 // n):
                family = self.at(self.dispersion[at])
                if number < 3:
                    nodes, weights = (each[:, None] for each in hermite(n))
                    offsets = nodes * sd[at]
                else:
                    edge = np.maximum(y[at], 0.0) + 0.5 if self.counts else y[at]
                    offsets, logs = crowded(
                        n, sd[at], *family._mode(edge, mean[at], variance[at], 1)
                    )
                    weights = np.exp(log_softmax(logs, axis=0))
                found[at] = (weights * getattr(family, function)(y[at], mean[at] + offsets)).sum(
                    axis=0
                )
        return found
