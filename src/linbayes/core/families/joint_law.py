"""The law of a new row under a family of several predictors.

Its other predictors and its dispersion take a few values. Given those, η is Gaussian, and is
integrated as in a family of one predictor.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
from scipy.special import expit, ndtri

from linbayes.core.common import checks
from linbayes.core.families.joint import Compound
from linbayes.core.families.links import LOG, Link
from linbayes.core.integration.mixture import t_quantile
from linbayes.core.integration.points import normal_points
from linbayes.core.integration.roots import least_whole, rising_root
from linbayes.core.integration.rules import hermite
from linbayes.core.integration.several import RowGaussians
from linbayes.core.linalg.arrays import Array, Indices, Matrix, Vector, log_sum_exp, runs
from linbayes.core.summaries.bounds import are_bounds, midpoints

_POINTS, _STEP = 1024, 1e-5
Function = Callable[[Any, Array, Indices], Array]
"""Of a family and its predictors, for these rows, which are on the last axis."""


@dataclass(frozen=True)
class JointLaw:
    """Its Gaussians are of a row's predictors, and last of the log of the dispersion."""

    family: Compound
    spread: RowGaussians  # that a new row is averaged over
    counts: tuple[int, ...]  # of the values that each of those but η takes
    # In a classical fit: what its mean is averaged over, and the errors of the estimates.
    unseen: RowGaussians | None = None
    errors: RowGaussians | None = None
    dof: Any = math.inf  # of those errors, for all rows or by row

    @property
    def eta(self) -> Vector:
        return self.spread.merged().means[0, :, 0]

    def _at(self, values: Array) -> Compound:
        return self.family.at(np.exp(np.clip(values[-1], -600.0, 600.0)))

    def _conditional(self, spread: RowGaussians) -> tuple[Vector, Array, Matrix]:
        """Weights; the values, by predictor, component and row; and η's variance given the rest."""
        order = np.roll(np.arange(spread.means.shape[2]), -1)
        roots = spread.roots(order)
        rules = [hermite(n) for n in self.counts]
        points = np.array(list(product(*(nodes for nodes, _ in rules))))
        weights = np.prod(list(product(spread.weights, *(own for _, own in rules))), axis=1)
        values = spread.means[..., None] + roots[..., :-1] @ points.T
        values = values.transpose(2, 0, 3, 1).reshape(len(order), len(weights), -1)
        return weights, values, np.repeat(roots[:, :, 0, -1] ** 2, len(points), axis=0)

    @cached_property
    def _components(self) -> tuple[Vector, Array, Matrix]:
        return self._conditional(self.spread)

    def _averaged(self, function: Function, y: Any, rows: Indices, *, logs: bool = False) -> Vector:
        """The function changes fastest where the base would make y likeliest."""
        weights, values, variances = self._components
        values, variances = values[:, :, rows].reshape(len(values), -1), variances[:, rows].ravel()
        places, found = np.tile(np.arange(len(rows)), len(weights)), np.empty(len(variances))
        response, edge = self.family.response, (midpoints(y) if are_bounds(y) else y)[places]
        if not response.whole:
            inside = (response.low < edge) & (edge < response.high)
            edge = np.where(inside, edge, self.family.link.inverse(np.clip(values[0], -30, 30)))
        scalar = self._at(values).scalar(values)
        for at, offsets, own in scalar.rules(edge, values[0], variances, sharp=logs):
            eta = np.repeat(values[:, None, at], len(offsets), axis=1)
            eta[0] += offsets
            each = function(self._at(values[:, at]), eta[:-1], places[at])
            found[at] = log_sum_exp((each + own).T) if logs else (np.exp(own) * each).sum(axis=0)
        by_component = found.reshape(len(weights), -1)
        return log_sum_exp(by_component.T + np.log(weights)) if logs else weights @ by_component

    def _of(self, name: str, y: Vector, rows: Indices | None = None) -> Vector:
        rows = np.arange(len(y)) if rows is None else rows
        return self._averaged(lambda family, eta, at: getattr(family, name)(y[at], eta), y, rows)

    def _moments(self, spread: RowGaussians) -> tuple[Vector, Vector]:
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
    def _whole(self) -> tuple[Vector, Vector]:
        return self._moments(self.spread)

    @cached_property
    def mean(self) -> Vector:
        return self._whole[0] if self.unseen is None else self._moments(self.unseen)[0]

    def std(self) -> Vector:
        return self._whole[1]

    def _interval(self, function: Function, scale: Link, level: float) -> tuple[Vector, Vector]:
        """Of a function of the parameters: at fixed points or, if classical, by its slopes."""
        tail, size = (1 - checks.interval_level(level)) / 2, self.spread.means.shape[2]
        found = np.empty((2, self.spread.means.shape[1]))
        for rows in runs(np.arange(found.shape[1]), 2**17 // _POINTS):
            if self.errors is None:
                values = self.spread.at(normal_points(_POINTS, size), rows)
                each = function(self._at(values), values[:-1], rows)
                found[:, rows] = np.quantile(each, [tail, 1 - tail], axis=0, method="hazen")
                continue
            centre = self.errors.means[0, rows].T[:, None]
            moves = self.errors.at(np.vstack([np.eye(size), -np.eye(size)]), rows) - centre
            # Where an estimate is unbounded, even a small share of its error is a long way.
            step = _STEP / np.maximum(np.abs(moves).max(axis=0), 1.0)
            step = np.ones_like(step) if scale.linear else step
            values = centre + step * moves
            up, down = np.split(scale(function(self._at(values), values[:-1], rows)), 2)
            quantile = t_quantile(tail, self.dof[rows] if np.ndim(self.dof) else self.dof)
            half = quantile * np.linalg.norm((up - down) / (2 * step[:size]), axis=0)
            found[:, rows] = scale.inverse((up + down).mean(axis=0) / 2 + np.array([half, -half]))
        return found[0], found[1]

    def mean_interval(self, level: float) -> tuple[Vector, Vector]:
        return self._interval(lambda family, eta, _: family.mean(eta), self.family.link, level)

    def log_density(self, y: Any) -> Vector:
        def of(family: Compound, eta: Array, at: Indices) -> Array:
            return family.for_responses(y).log_likelihood(y[at], eta)

        return self._averaged(of, y, np.arange(len(y)), logs=True)

    def cdf_and_sf(self, y: Vector) -> tuple[Vector, Vector]:
        response = self.family.response
        y = np.floor(y) if response.whole else y
        under, over = y < response.low, y >= response.high
        inside = np.where(under | over | np.isinf(y), self.family.link.inverse(np.zeros(1)), y)
        below, above = (self._of(name, inside) for name in ("cdf", "survival"))
        under |= np.isneginf(y)
        return np.where(under | over, over, below), np.where(under | over, under, above)

    def partial_expectations(self, amount: Vector) -> tuple[Vector, Vector]:
        below = np.maximum(self._of("shortfall", amount), 0.0)
        return below, np.maximum(below + self._whole[0] - amount, 0.0)

    def interval(self, level: float) -> tuple[Vector, Vector]:
        return self.quantile((1 - level) / 2), self.quantile((1 + level) / 2)

    def quantile(self, probability: Any) -> Vector:
        """The least value with at least this probability at or below it."""
        link, response, whole = self.family.link, self.family.response, self.spread.merged()
        values, found = whole.means[0].T, np.full(whole.means.shape[1], np.nan)
        noise = self._at(values).scalar(values).link_variance(values[0])
        centre, width = values[0], np.sqrt(whole.covariances[0, :, 0, 0] + noise)
        probability = np.broadcast_to(probability, len(found))
        rows = np.flatnonzero(np.isfinite(centre + width + ndtri(probability)))
        for end, name in (response.low, "cdf"), (response.high, "survival"):
            if math.isfinite(end) and not response.whole:  # which may have mass
                mass = self._of(name, np.full(len(rows), end), rows)
                there = mass >= probability[rows] if name == "cdf" else mass > 1 - probability[rows]
                found[rows[there]], rows = end, rows[~there]
        centre, width, target = centre[rows], width[rows], ndtri(probability[rows])

        def miss(y: Vector, at: Indices) -> Vector:
            return ndtri(np.clip(self._of("cdf", y, rows[at]), 1e-300, 1 - 1e-16)) - target[at]

        def value(z: Vector, at: Indices | slice) -> Vector:
            eta = centre[at] + width[at] * z
            return eta if link.linear else link.inverse(np.maximum(eta, -700.0))

        if response.whole:
            run = np.maximum(width * expit(centre), 0.1)
            start = np.logaddexp(centre, -math.log(2)) + run * target
            found[rows] = least_whole(miss, start, run)
        else:
            found[rows] = value(
                rising_root(lambda z, at: miss(value(z, at), at), target), slice(None)
            )
        return found

    def survival_interval(self, time: float, since: Vector, level: float) -> tuple[Vector, Vector]:
        def hazard(family: Compound, eta: Array, rows: Indices) -> Array:
            later = family.survival(np.maximum(time, since[rows]), eta) + 1e-300
            return np.maximum(-np.log(later / _lasted(family, eta, since[rows])), 1e-300)

        upper, lower = np.exp(-np.array(self._interval(hazard, LOG, level)))
        return lower, upper

    def typical(self, since: Vector) -> tuple[Vector, Vector]:
        def above(power: int) -> Vector:
            def of(family: Compound, eta: Array, at: Indices) -> Array:
                return _moment_above(family, eta, since[at], power)

            return self._averaged(of, since, np.arange(len(since)))

        alive, first, second = map(above, range(3))
        with np.errstate(divide="ignore", invalid="ignore"):
            mean, sd = first / alive, np.sqrt(np.maximum(second * alive - first**2, 0.0)) / alive
        return np.where(since > 0, mean, self.mean), np.where(since > 0, sd, self.std())

    def typical_interval(self, since: Vector, level: float) -> tuple[Vector, Vector]:
        def mean(family: Compound, eta: Array, rows: Indices) -> Array:
            return _moment_above(family, eta, since[rows], 1) / _lasted(family, eta, since[rows])

        return self._interval(mean, LOG, level)


def _lasted(family: Compound, eta: Array, since: Vector) -> Array:
    return np.where(since > 0, family.survival(since, eta), 1.0) + 1e-300


def _moment_above(family: Compound, eta: Array, since: Vector, power: int) -> Array:
    """The mean of a time to this power where it passes `since`, and of 0 elsewhere."""
    if not power:
        return family.survival(since, eta)
    mean, variance = family.moments(eta)
    share = family.scalar(eta).share_above(power, since, eta[0])
    return np.asarray(share * (mean if power == 1 else variance + mean**2))
