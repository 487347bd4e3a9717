"""The predictive distribution of a new row under a family of several predictors.

Its other predictors and its dispersion take a few values. Given those, η is Gaussian, and is
integrated as in a family of one predictor.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
from scipy.special import expit, ndtri

from linbayes.core.common import checks
from linbayes.core.families.family import Responses
from linbayes.core.families.jet import Values
from linbayes.core.families.joint import Compound
from linbayes.core.families.links import LOG, Link
from linbayes.core.integration.mixture import t_quantile
from linbayes.core.integration.points import normal_points
from linbayes.core.integration.roots import least_whole, rising_root
from linbayes.core.integration.rules import hermite
from linbayes.core.integration.several import RowGaussians
from linbayes.core.linalg.arrays import Array, Indices, Matrix, Vector, log_sum_exp, runs
from linbayes.core.summaries.bounds import are_bounds, midpoints

_POINTS = 1024  # quasi-Monte Carlo points, for the quantiles of a function of the predictors
_STEP = 1e-5  # of the delta method's differences, as a share of a standard error
Function = Callable[[Compound, Array, Indices], Array]
"""A function of a family, its predictors, and the rows that their last axis stands for."""


@dataclass(frozen=True)
class JointLaw:
    """A family averaged over Gaussians of each row's predictors and, last, its log dispersion."""

    family: Compound
    spread: RowGaussians  # that a new row is averaged over
    counts: tuple[int, ...]  # of the values that each of those but η takes
    # In a classical fit: what its mean is averaged over, and the errors of the estimates.
    unseen: RowGaussians | None = None
    errors: RowGaussians | None = None
    dof: Values = math.inf  # of those errors, for all rows or by row

    @property
    def eta(self) -> Vector:
        return self.spread.merged().means[0, :, 0]

    def _at(self, values: Array) -> Compound:
        """Return the family at the log dispersion that is the last of these values."""
        return self.family.at(np.exp(np.clip(values[-1], -600.0, 600.0)))

    def _conditional(self, spread: RowGaussians) -> tuple[Vector, Array, Matrix]:
        """Replace all the variables but η by a Gauss-Hermite grid, whose points are components.

        Return their weights, their values with shape (variables, components, rows), and η's
        variance given the other variables, with shape (components, rows).
        """
        order = np.roll(np.arange(spread.means.shape[2]), -1)
        roots = spread.roots(order)
        rules = [hermite(n) for n in self.counts]
        points = np.array(list(product(*(nodes for nodes, _ in rules))))
        weights = np.prod(
            list(product(spread.weights, *(of_nodes for _, of_nodes in rules))), axis=1
        )
        values = spread.means[..., None] + roots[..., :-1] @ points.T
        values = values.transpose(2, 0, 3, 1).reshape(len(order), len(weights), -1)
        return weights, values, np.repeat(roots[:, :, 0, -1] ** 2, len(points), axis=0)

    @cached_property
    def _components(self) -> tuple[Vector, Array, Matrix]:
        return self._conditional(self.spread)

    def _averaged(
        self, function: Function, y: Responses, rows: Indices, *, logs: bool = False
    ) -> Vector:
        """Average a function over the predictors, or with `logs` return log E exp(function).

        The nodes in η crowd where the base family makes y likeliest, as it changes fastest there.
        """
        weights, values, variances = self._components
        values, variances = values[:, :, rows].reshape(len(values), -1), variances[:, rows].ravel()
        places = np.tile(np.arange(len(rows)), len(weights))
        averages = np.empty(len(variances))
        response = self.family.response
        edge = (midpoints(y) if are_bounds(y) else y)[places]
        if not response.whole:
            inside = (response.low < edge) & (edge < response.high)
            edge = np.where(inside, edge, self.family.link.inverse(np.clip(values[0], -30, 30)))
        scalar = self._at(values).scalar(values)
        for chosen, offsets, log_weights in scalar.rules(edge, values[0], variances, sharp=logs):
            eta = np.repeat(values[:, None, chosen], len(offsets), axis=1)
            eta[0] += offsets
            at_nodes = function(self._at(values[:, chosen]), eta[:-1], places[chosen])
            averages[chosen] = (
                log_sum_exp((at_nodes + log_weights).T)
                if logs
                else (np.exp(log_weights) * at_nodes).sum(axis=0)
            )
        by_component = averages.reshape(len(weights), -1)
        return log_sum_exp(by_component.T + np.log(weights)) if logs else weights @ by_component

    def _averaged_method(self, name: str, y: Vector, rows: Indices | None = None) -> Vector:
        """Average the family's method of this name, at y."""
        rows = np.arange(len(y)) if rows is None else rows
        return self._averaged(
            lambda family, eta, places: getattr(family, name)(y[places], eta), y, rows
        )

    def _moments(self, spread: RowGaussians) -> tuple[Vector, Vector]:
        """Return a new row's mean and sd. Sums are about the plug-in mean, to keep digits."""
        if self.family.link.mean_can_diverge:
            spread = spread.without_far_scales()
        weights, values, variances = self._conditional(spread)
        centre, first, second = self._plug_in(spread), 0.0, 0.0
        for node, weight in zip(*hermite(25), strict=True):
            eta = values[:-1].copy()
            eta[0] += node * np.sqrt(variances)
            mean, variance = self._at(values).moments(eta)
            first += weight * (weights @ (mean - centre))
            second += weight * (weights @ ((mean - centre) ** 2 + variance))
        return centre + first, np.sqrt(np.maximum(second - np.square(first), 0.0))

    def _plug_in(self, spread: RowGaussians) -> Vector:
        values = spread.merged().means[0].T
        return self._at(values).mean(values[:-1])

    @cached_property
    def _mean_and_sd(self) -> tuple[Vector, Vector]:
        return self._moments(self.spread)

    @cached_property
    def mean(self) -> Vector:
        return self._mean_and_sd[0] if self.unseen is None else self._moments(self.unseen)[0]

    def std(self) -> Vector:
        return self._mean_and_sd[1]

    def _interval(self, function: Function, scale: Link, level: float) -> tuple[Vector, Vector]:
        """Return the interval for a function of the predictors.

        A posterior gives its quantiles over fixed points. A classical fit uses the delta method,
        on the scale of the link `scale`.
        """
        tail = (1 - checks.interval_level(level)) / 2
        size = self.spread.means.shape[2]
        ends = np.empty((2, self.spread.means.shape[1]))
        for rows in runs(np.arange(ends.shape[1]), 2**17 // _POINTS):
            if self.errors is None:
                values = self.spread.at(normal_points(_POINTS, size), rows)
                at_points = function(self._at(values), values[:-1], rows)
                ends[:, rows] = np.quantile(at_points, [tail, 1 - tail], axis=0, method="hazen")
                continue
            centre = self.errors.means[0, rows].T[:, None]
            moves = self.errors.at(np.vstack([np.eye(size), -np.eye(size)]), rows) - centre
            # Where an estimate is unbounded, even a small share of its error is a long way.
            step = _STEP / np.maximum(np.abs(moves).max(axis=0), 1.0)
            step = np.ones_like(step) if scale.linear else step
            values = centre + step * moves
            up, down = np.split(scale(function(self._at(values), values[:-1], rows)), 2)
            quantile = t_quantile(
                tail, np.asarray(self.dof)[rows] if np.ndim(self.dof) else self.dof
            )
            half = quantile * np.linalg.norm((up - down) / (2 * step[:size]), axis=0)
            ends[:, rows] = scale.inverse((up + down).mean(axis=0) / 2 + np.array([half, -half]))
        return ends[0], ends[1]

    def mean_interval(self, level: float) -> tuple[Vector, Vector]:
        return self._interval(lambda family, eta, _: family.mean(eta), self.family.link, level)

    def log_density(self, y: Responses) -> Vector:
        def integrand(family: Compound, eta: Array, rows: Indices) -> Array:
            return family.for_responses(y).log_likelihood(y[rows], eta)

        return self._averaged(integrand, y, np.arange(len(y)), logs=True)

    def cdf_and_sf(self, y: Vector) -> tuple[Vector, Vector]:
        response = self.family.response
        y = np.floor(y) if response.whole else y
        under, over = y < response.low, y >= response.high
        inside = np.where(under | over | np.isinf(y), self.family.link.inverse(np.zeros(1)), y)
        below, above = (self._averaged_method(name, inside) for name in ("cdf", "survival"))
        under |= np.isneginf(y)
        return np.where(under | over, over, below), np.where(under | over, under, above)

    def partial_expectations(self, amount: Vector) -> tuple[Vector, Vector]:
        below = np.maximum(self._averaged_method("shortfall", amount), 0.0)
        return below, np.maximum(below + self._mean_and_sd[0] - amount, 0.0)

    def interval(self, level: float) -> tuple[Vector, Vector]:
        return self.quantile((1 - level) / 2), self.quantile((1 + level) / 2)

    def quantile(self, probability: Values) -> Vector:
        """Return the least value with at least this probability at or below it."""
        link, response, merged = self.family.link, self.family.response, self.spread.merged()
        values = merged.means[0].T
        quantiles = np.full(merged.means.shape[1], np.nan)
        noise = self._at(values).scalar(values).link_variance(values[0])
        centre, width = values[0], np.sqrt(merged.covariances[0, :, 0, 0] + noise)
        probability = np.broadcast_to(probability, len(quantiles))
        rows = np.flatnonzero(np.isfinite(centre + width + ndtri(probability)))
        for end, name in (response.low, "cdf"), (response.high, "survival"):
            if math.isfinite(end) and not response.whole:  # which may have mass
                mass = self._averaged_method(name, np.full(len(rows), end), rows)
                at_end = (
                    mass >= probability[rows] if name == "cdf" else mass > 1 - probability[rows]
                )
                quantiles[rows[at_end]], rows = end, rows[~at_end]
        centre, width, target = centre[rows], width[rows], ndtri(probability[rows])

        def miss(y: Vector, active: Indices) -> Vector:
            return (
                ndtri(np.clip(self._averaged_method("cdf", y, rows[active]), 1e-300, 1 - 1e-16))
                - target[active]
            )

        def value(z: Vector, active: Indices | slice) -> Vector:
            eta = centre[active] + width[active] * z
            return eta if link.linear else link.inverse(np.maximum(eta, -700.0))

        if response.whole:
            log_width = np.maximum(width * expit(centre), 0.1)
            start = np.logaddexp(centre, -math.log(2)) + log_width * target
            quantiles[rows] = least_whole(miss, start, log_width)
        else:
            quantiles[rows] = value(
                rising_root(lambda z, active: miss(value(z, active), active), target), slice(None)
            )
        return quantiles

    def survival_interval(self, time: float, since: Vector, level: float) -> tuple[Vector, Vector]:
        def hazard(family: Compound, eta: Array, rows: Indices) -> Array:
            later = family.survival(np.maximum(time, since[rows]), eta) + 1e-300
            return np.maximum(-np.log(later / _lasted(family, eta, since[rows])), 1e-300)

        upper, lower = np.exp(-np.array(self._interval(hazard, LOG, level)))
        return lower, upper

    def typical(self, since: Vector) -> tuple[Vector, Vector]:
        def above(power: int) -> Vector:
            def integrand(family: Compound, eta: Array, rows: Indices) -> Array:
                return _moment_above(family, eta, since[rows], power)

            return self._averaged(integrand, since, np.arange(len(since)))

        alive, first, second = map(above, range(3))
        with np.errstate(divide="ignore", invalid="ignore"):
            mean, sd = first / alive, np.sqrt(np.maximum(second * alive - first**2, 0.0)) / alive
        return np.where(since > 0, mean, self.mean), np.where(since > 0, sd, self.std())

    def typical_interval(self, since: Vector, level: float) -> tuple[Vector, Vector]:
        def mean(family: Compound, eta: Array, rows: Indices) -> Array:
            return _moment_above(family, eta, since[rows], 1) / _lasted(family, eta, since[rows])

        return self._interval(mean, LOG, level)


def _lasted(family: Compound, eta: Array, since: Vector) -> Array:
    """Return P(T > since), kept above 0."""
    return np.where(since > 0, family.survival(since, eta), 1.0) + 1e-300


def _moment_above(family: Compound, eta: Array, since: Vector, power: int) -> Array:
    """Return E[T ** power; T > since], for a power of 0, 1 or 2."""
    if not power:
        return family.survival(since, eta)
    mean, variance = family.moments(eta)
    share = family.scalar(eta).share_above(power, since, eta[0])
    return np.asarray(share * (mean if power == 1 else variance + mean**2))
