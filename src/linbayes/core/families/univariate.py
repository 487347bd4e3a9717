"""Families of one predictor. Each states its density, and inherits the integrals over η."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, Vector, log_softmax, runs
from linbayes.core.families.family import (
    EvidenceDerivatives,
    Family,
    Responses,
    RowTerms,
)
from linbayes.core.families.jet import Jet, Values
from linbayes.core.families.links import Link
from linbayes.core.integration.rules import hermite, moved_hermite, sinh_rule

ETA, POWER = 0, 1
"""The indices of a family's variables in its `log_density_jet`, beside `LOG_DISPERSION`."""

_GENTLE = 0.3  # η's variance over the likelihood's; below it, a few Hermite nodes are enough
_TIERS = np.array([1e-4, 1e-3, 0.02, _GENTLE])  # the same ratios, at which more nodes are needed
_NODES_BY_TIER = (2, 3, 5, 9, 56)
_NARROW = 0.01  # the same ratio, below which a density may do without the last of those rules
_TILTS = np.array([0.25, 1.0])  # changes in its log over one sd of η, at which it needs more nodes
_AT_ONCE = 2**16  # nodes times rows, so that the arrays stay in the processor's cache


@dataclass(frozen=True)
class OnePredictor(Family):
    """A likelihood of one predictor. Arguments broadcast against each other and the dispersion.

    `curvature` says what `terms` returns: the positive part of the loss's second derivative
    ("observed"), that of minus it ("negative"), the `information` ("expected"), or that of `irls`.
    """

    dispersion: Values = 1.0
    curvature: str = "observed"

    @abstractmethod
    def loss(self, y: Responses, eta: Array) -> Array:
        """Return half the deviance, which is minus the log density less its least value."""

    @abstractmethod
    def derivatives(self, y: Responses, eta: Array) -> tuple[Array, Array]:
        """Return the loss's first and second derivatives in η."""

    @abstractmethod
    def third(self, y: Responses, eta: Array) -> Array:
        """Return the loss's third derivative in η."""

    @abstractmethod
    def log_density_jet(self, y: Responses, eta: Array, order: int) -> Jet:
        """Return the whole log density, with its derivatives in η and the other parameters.

        Its variables are `ETA`, `LOG_DISPERSION` and, in a Tweedie, `POWER`. The order is 1 to 3.
        """

    @abstractmethod
    def information(self, eta: Array) -> Array:
        """Return the expectation of the loss's second derivative."""

    def loss_jet(self, y: Responses, eta: Array, order: int) -> Jet:
        """Return the loss, with its derivatives in η alone."""
        derivatives = [*self.derivatives(y, eta)] if order else []
        if order > 2:
            derivatives.append(self.third(y, eta))
        return Jet.variable(eta, ETA, order).chain(self.loss(y, eta), *derivatives)

    def evidence_derivatives(self, y: Responses, eta: Array) -> EvidenceDerivatives:
        return EvidenceDerivatives.of(self.log_density_jet(y, eta[0], 3), 1)

    def irls(self, y: Responses, eta: Array) -> tuple[Array, Array]:
        """Return the loss's gradient, and a positive curvature to step by from far away."""
        first, second = self.derivatives(y, eta)
        return first, second if self.log_concave else np.maximum(second, self.information(eta))

    def starting_eta(self, y: Responses) -> Vector:
        return self.link(y + 0.5 if self.response.whole else y)

    def at(self, dispersion: Values, curvature: str = "observed") -> Self:
        return replace(self, dispersion=dispersion, curvature=curvature)

    def with_precisions(self, precision: Values) -> Self:
        return (
            self.at(self.dispersion / precision, self.curvature)
            if self.dispersion_parameter
            else self
        )

    def moved(self, name: str, eta: Array) -> Self:
        """Return the family with the named parameter set by a predictor.

        Every family has "noise", whose predictor is half the log of a factor on the dispersion.
        """
        return self.at(self.dispersion * np.exp(2 * np.clip(eta, -100.0, 100.0)))

    def bending(self, eta: Array) -> Values:
        """Return the link's `bending`, or by row what stands for it where that depends on η."""
        return self.link.bending

    def wide_rule(
        self, n: int, sd: Vector, centre: Vector, width: Vector, *, mean: Vector
    ) -> tuple[Matrix, Matrix]:
        """Return the rule over a Gaussian η of this mean, where a few Hermite nodes won't do."""
        return sinh_rule(n, sd, centre, width)

    def link_variance(self, eta: Array) -> Values:
        return np.log1p(1 / self.information(np.maximum(eta, -300.0)))

    def terms(self, y: Responses, eta: Matrix, hessian: bool) -> RowTerms:
        """Return each row's loss, its gradient, and the kind of curvature named by `curvature`."""
        derivatives = self.irls if self.curvature == "irls" else self.derivatives
        first, second = derivatives(y, eta[0])
        if self.curvature == "expected":
            second = self.information(eta[0])
        elif self.curvature == "negative":
            second = -second
        curvatures = np.maximum(second, 0.0)[None] if hessian else None
        return self.loss(y, eta[0]), first[None], curvatures

    def skew(self, y: Responses, eta: Matrix, covariances: Array) -> Matrix:
        return self.third(y, eta) * covariances[..., 0, 0]

    def log_likelihood(self, y: Responses, eta: Array) -> Matrix:
        return self.log_saturated(y) - self.loss(y, eta[0])

    def tilted(self, y: Responses, mean: Vector, variance: Vector, power: Vector | float) -> Matrix:
        """Return the terms of `Tiltable` for exp(-loss), by quadrature about the tilted mode."""
        arguments = np.broadcast_arrays(y, mean, variance, power, self.dispersion)
        y, mean, variance, power, dispersion = (argument.ravel() for argument in arguments)
        family = self.at(dispersion)
        # A row far inside its censored range has no curvature, so that alone gives no scale.
        least = family.information(mean) if self.link.linear else self.link.bending
        variance = np.maximum(variance, 1e-12 / (family.irls(y, mean)[1] + least))
        centre, width = family._tilted_mode(y, mean, variance, power)
        gentle = (width**2 * (1 + _GENTLE) > variance) & (variance * self.bending(mean) < _GENTLE)
        terms = np.empty((3, len(y)))
        for n_nodes, chosen in ((9, gentle), (36, ~gentle)):
            for rows in runs(np.flatnonzero(chosen), _AT_ONCE // n_nodes):
                wide_rule = partial(self.wide_rule, mean=mean[rows])
                rule = moved_hermite if chosen is gentle else wide_rule
                offsets, logs = rule(n_nodes, np.sqrt(variance[rows]), centre[rows], width[rows])
                logs -= power[rows] * self.at(dispersion[rows]).loss(y[rows], mean[rows] + offsets)
                top = logs.max(axis=0)
                weights = np.exp(logs - top)
                weights /= (total := weights.sum(axis=0))
                shift = (weights * offsets).sum(axis=0)
                tilted_variance = (weights * (offsets - shift) ** 2).sum(axis=0)
                terms[:, rows] = top + np.log(total), shift, 1 - tilted_variance / variance[rows]
        terms[1:] /= variance
        return terms.reshape(3, *arguments[0].shape)

    def _tilted_mode(
        self, y: Responses, mean: Vector, variance: Vector, power: Values
    ) -> tuple[Vector, Vector]:
        """Return the mode of likelihood ** power × Gaussian, less the mean, and its width."""
        offset = np.zeros(len(y))
        for _ in range(80):
            gradient, curvature = self.irls(y, mean + offset)
            tilted_variance = variance / (1 + power * curvature * variance)
            step = -(power * gradient + offset / variance) * tilted_variance
            # A row that has arrived stays put, so that the others don't affect it.
            step[~(step**2 > 0.01 * tilted_variance)] = 0.0
            if not step.any():
                break
            offset += step if self.link.linear else np.clip(step, -1.5, 1.5)
        return offset, np.sqrt(tilted_variance)


@dataclass(frozen=True)
class UnivariateFamily(OnePredictor):
    """A likelihood of one predictor that is also the distribution of a new response, given η."""

    @abstractmethod
    def cdf(self, y: Array, eta: Array) -> Array:
        """Return P(Y ≤ y). For counts, y is whole and may be below zero."""

    @abstractmethod
    def survival(self, y: Array, eta: Array) -> Array:
        """Return P(Y > y), to its own relative accuracy."""

    @abstractmethod
    def shortfall(self, amount: Array, eta: Array) -> Array:
        """Return E max(amount - Y, 0). For counts, the amount is whole."""

    @abstractmethod
    def variance(self, mean: Array, mean_square: Array) -> Array:
        """Return E var(Y | μ), given E μ and E μ² for an uncertain mean μ."""

    @abstractmethod
    def simulated(self, eta: Array, rng: np.random.Generator) -> Array:
        """Draw a response at each η. The dispersion must broadcast to η's shape."""

    def excess(self, y: Vector, mean: Vector) -> tuple[Vector, Vector]:
        """Return two terms by row, such that the ratio of their sums estimates the dispersion."""
        return (y - mean) ** 2 / self.at(1.0).variance(mean, mean**2), np.ones(len(y))

    def with_link(self, name: str) -> UnivariateFamily:
        """Return the family under the link of this name, which its model's options have checked."""
        if links := [link for link in self.links if link.name == name]:
            return replace(self, link=links[0])  # type: ignore[call-arg]
        from linbayes.core.families.additive import Additive
        from linbayes.core.families.multiplicative import Multiplicative

        return (Multiplicative if self.link.linear else Additive)(base=self)

    def rough_scale(self, eta: Vector, variance: Vector) -> tuple[Link, Vector, Vector]:
        """Return a scale on which Y is roughly Gaussian, and its mean and sd there."""
        noise = self.dispersion if self.link.linear else self.link_variance(eta)
        return self.link, eta, np.sqrt(variance + noise)

    def constants(self, has_low: bool, has_high: bool) -> tuple[str, ...]:
        """Name the family's further parameters, given which ends of its range occur in the rows."""
        return ()

    def limit(self) -> tuple[UnivariateFamily, str] | None:
        """Return the family that this one becomes at a dispersion of 0, and a notice to say so."""
        return None

    def dispersion_warning(self, excess: float, square: float, total: float) -> str | None:
        """Warn if the rows deny the dispersion, given the sums of `excess` and of the means."""
        return None

    def _of_rows(self, rows: Indices) -> Self:
        """Return the family with these rows' dispersions, if each row has its own."""
        return self.at(np.take(self.dispersion, rows)) if np.ndim(self.dispersion) else self

    def rules(
        self, y: Vector, mean: Vector, variance: Vector, *, sharp: bool = False
    ) -> Iterator[tuple[Indices, Matrix, Matrix]]:
        """Yield quadrature rules over Gaussian η: some rows, offsets from their means, log weights.

        All arguments are of one length. A `sharp` function is a density, which may lie far out.
        """
        sharpness = variance * np.maximum(self.information(mean), self.bending(mean))
        tiers = _TIERS.searchsorted(sharpness, "right")
        sd = np.sqrt(variance)
        focus = np.maximum(y, 0.0) + 0.5 if self.response.whole else y
        if sharp:
            # Over a narrow η a density is nearly exp(tilt z), which a few nodes average to 1e-9.
            gradient, curvature = self.irls(focus, mean)
            is_narrow = np.maximum(sharpness, variance * curvature) < _NARROW
            by_tilt = np.where(is_narrow, 2 + _TILTS.searchsorted(np.abs(gradient) * sd), 4)
            tiers = np.where(sharpness > 1e-12, by_tilt, tiers)
        for tier in np.bincount(tiers).nonzero()[0]:
            n_nodes = _NODES_BY_TIER[tier]
            for rows in runs((tiers == tier).nonzero()[0], _AT_ONCE // n_nodes):
                if tier < 4:
                    nodes, weights = hermite(n_nodes)
                    yield rows, nodes[:, None] * sd[rows], np.log(weights[:, None])
                    continue
                family = self._of_rows(rows)
                centre, width = family._tilted_mode(focus[rows], mean[rows], variance[rows], 1.0)
                offsets, logs = self.wide_rule(n_nodes, sd[rows], centre, width, mean=mean[rows])
                yield rows, offsets, log_softmax(logs, axis=0)

    def averaged(self, function: str, y: Vector, mean: Vector, variance: Vector) -> Vector:
        """Average the method named "cdf", "survival" or "shortfall" over Gaussian η."""
        averages = np.empty(len(y))
        for rows, offsets, logs in self.rules(y, mean, variance):
            method = getattr(self._of_rows(rows), function)
            averages[rows] = (np.exp(logs) * method(y[rows], mean[rows] + offsets)).sum(axis=0)
        return averages
