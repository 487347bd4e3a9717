"""The predictive distribution of a new row under a family of several predictors.

The further predictors and the dispersion are put on a small Gauss-Hermite grid. Given those, the
mean's predictor η is Gaussian, and is integrated as in a family of one predictor.

A row's variables are η, the further predictors and, last, the log dispersion.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import product
from typing import cast

import numpy as np
from scipy.special import ndtri

from linbayes.common import checks
from linbayes.common.arrays import (
    Array,
    Indices,
    Mask,
    Matrix,
    Vector,
    capped_exp,
    log_sum_exp,
    runs,
)
from linbayes.core.families.accelerated import Accelerated
from linbayes.core.families.edges import Edged
from linbayes.core.families.family import Responses
from linbayes.core.families.jet import Values
from linbayes.core.families.joint import CompoundFamily
from linbayes.core.families.links import IDENTITY, LOG, Link
from linbayes.core.integration.local_fits import by_local_fits
from linbayes.core.integration.mixture import t_quantile
from linbayes.core.integration.nearly_linear import nearly_linear_interval
from linbayes.core.integration.points import normal_points, quantiles_over_points
from linbayes.core.integration.rules import hermite
from linbayes.core.integration.several import FAR, RowGaussians
from linbayes.core.predictive.conditional_survival import conditional_mean_and_sd
from linbayes.core.predictive.quantiles import continuous_quantiles, count_quantiles, upper_tails
from linbayes.core.summaries.bounds import are_bounds, midpoints

_POINTS = 1024  # quasi-Monte Carlo points, for the quantiles of a function of the predictors
_ROWS_AT_ONCE = 128  # which bounds the memory that those points take
_CELLS_AT_ONCE = 2**13  # nodes times components times rows, which then stay in the cache
_STEP = 1e-5  # of the delta method's differences, as a share of a standard error
# Up to each variance of η, so many Gauss-Hermite nodes average exp(2 η) to 1e-11.
_NODES_FOR_MOMENTS = ((0.01, 5), (0.1, 9))
_SDS_FROM_EDGE = 8.0  # past which η has no mass at a link's corner
# Where no further variable has a larger sd than this, two nodes for each give a tail probability
# of at least `_CENTRAL` well enough to move its quantile by under 0.001 sd.
_WELL_KNOWN, _CENTRAL = 0.05, 5e-4
_QUANTILE_ERROR = 1e-4  # in sds, of one that is interpolated among many rows
_MOST_MISSED = 2e-5  # of a probability, by taking η for a Gaussian

Function = Callable[[CompoundFamily, Array, Indices], Array]
"""A function of a family, its predictors, and the rows that their last axis stands for."""


@cache
def _grid(sizes: tuple[int, ...]) -> tuple[Matrix, Vector]:
    """Return the points, by row, and the weights of a product of Gauss-Hermite rules."""
    nodes, weights = zip(*map(hermite, sizes), strict=True)
    return np.array(list(product(*nodes))), np.prod(list(product(*weights)), axis=1)


def _nodes_for_moments(link: Link, eta: Matrix, variances: Matrix) -> int:
    """Return how many Gauss-Hermite nodes these Gaussians of η need, for a mean and an sd."""
    widest = variances.max(initial=0.0)
    if isinstance(link, Edged):
        # No rule is exact across a corner, so a row near one gets the same rule in any company.
        is_near = link.depth(eta) < _SDS_FROM_EDGE * np.sqrt(variances)
        widest = math.inf if is_near.any() else widest / link.unit**2
    return next((count for most, count in _NODES_FOR_MOMENTS if widest <= most), 25)


@dataclass(frozen=True)
class JointPredictive:
    """A distributional family, averaged over the joint distribution of each row's variables.

    For a family of times it is a `Lifetime`.
    """

    family: CompoundFamily
    predictors: RowGaussians  # the variables that a new response is averaged over
    rule_sizes: tuple[int, ...]  # the number of quadrature nodes for each variable after η
    # A classical fit gives these three. Its mean is averaged only over the effects of new groups.
    of_new_groups: RowGaussians | None = None
    errors: RowGaussians | None = None  # the estimates, with their sampling covariance
    dof: Values = math.inf  # of those errors, for all rows or by row
    is_well_known: bool = False  # so that short cuts are worth trying

    @property
    def eta(self) -> Vector:
        """The mean of each row's first predictor."""
        return self.predictors.merged().means[0, :, 0]

    def _family_at(self, variables: Array) -> CompoundFamily:
        """Return the family at the log dispersion that is the last of these variables."""
        return self.family.at(np.exp(np.minimum(np.maximum(variables[-1], -600.0), 600.0)))

    def _on_grid(self, predictors: RowGaussians) -> tuple[Vector, Array, Matrix]:
        """Put all the variables but η on a Gauss-Hermite grid, whose points become components.

        Return the components' weights; the variables, with η at its conditional mean, in the shape
        (variables, components, rows); and η's conditional variance, as (components, rows).
        """
        n_variables = predictors.means.shape[2]
        roots = predictors.roots(np.array([*range(1, n_variables), 0]))  # η comes last
        points, point_weights = _grid(self.rule_sizes)
        weights = (predictors.weights[:, None] * point_weights).ravel()
        variables = predictors.means[..., None] + roots[..., :-1] @ points.T
        variables = variables.transpose(2, 0, 3, 1).reshape(n_variables, len(weights), -1)
        return weights, variables, np.repeat(roots[:, :, 0, -1] ** 2, len(points), axis=0)

    @cached_property
    def _components(self) -> tuple[Vector, Array, Matrix]:
        return self._on_grid(self.predictors)

    def _averaged(
        self, function: Function, y: Responses, rows: Indices, *, logs: bool = False
    ) -> Vector:
        """Average a function over these rows' variables, or with `logs` return log E exp(function).

        The nodes in η crowd where the base family makes y likeliest, since a function of y changes
        fastest there. The function is given positions in `rows`, which are also those in y.
        """
        weights, variables, variances = self._components
        # Each pair of a component and a row is integrated over η as a row of its own.
        variables = variables[:, :, rows].reshape(len(variables), -1)
        variances = variances[:, rows].ravel()
        positions = np.tile(np.arange(len(rows)), len(weights))

        response = self.family.response
        focus = (midpoints(y) if are_bounds(y) else y)[positions]
        if not response.whole:  # a y at an end of its range has no finite link
            is_inside = (response.low < focus) & (focus < response.high)
            at_centre = self.family.link.inverse(np.clip(variables[0], -30, 30))
            focus = np.where(is_inside, focus, at_centre)

        base = self._family_at(variables).univariate(variables)
        averages = np.empty(len(variances))
        for pairs, offsets, log_weights in base.rules(focus, variables[0], variances, sharp=logs):
            of_pairs = variables.take(pairs, axis=1)
            at_nodes = np.empty((len(variables) - 1, *offsets.shape))
            at_nodes[0], at_nodes[1:] = of_pairs[0] + offsets, of_pairs[1:-1, None]
            values = function(self._family_at(of_pairs), at_nodes, positions[pairs])
            if logs:
                averages[pairs] = log_sum_exp((values + log_weights).T)
            else:
                averages[pairs] = (np.exp(log_weights) * values).sum(axis=0)
        by_component = averages.reshape(len(weights), -1)
        return log_sum_exp(by_component.T + np.log(weights)) if logs else weights @ by_component

    def _averaged_method(self, name: str, y: Vector, rows: Indices | None = None) -> Vector:
        """Average the family's method of this name, at y, for some rows or for all.

        Rows take the `_small` grid where that is enough.
        """
        rows = np.arange(len(y)) if rows is None else rows

        def averaged(predictive: JointPredictive, chosen: Mask) -> Vector:
            of_chosen = y[chosen]

            def method(family: CompoundFamily, eta: Array, positions: Indices) -> Array:
                return getattr(family, name)(of_chosen[positions], eta)

            return predictive._averaged(method, of_chosen, rows[chosen])

        averages, is_done = np.empty(len(rows)), self._fits_small_grid[rows]
        if is_done.any():
            averages[is_done] = averaged(self._small, is_done)
            if name != "shortfall":
                tails = np.minimum(averages[is_done], 1 - averages[is_done])
                is_done[is_done] = (tails >= _CENTRAL) | (averages[is_done] == 0)
        if not is_done.all():
            averages[~is_done] = averaged(self, ~is_done)
        return averages

    @cached_property
    def _small(self) -> JointPredictive:
        """The distribution under one Gaussian, with two nodes for each variable after η."""
        sizes = tuple(min(size, 2) for size in self.rule_sizes)
        return replace(self, predictors=self.predictors.merged(), rule_sizes=sizes)

    @cached_property
    def _fits_small_grid(self) -> Mask:
        """The rows whose further variables are well known, and whose η is near enough Gaussian.

        By Edgeworth's series, a skewness and an excess kurtosis move a probability by up to 0.07
        and 0.023 times themselves. They are here in units of the family's own spread.
        """
        mixture, small = self.predictors, self._small
        if not self.is_well_known:
            return np.zeros(mixture.means.shape[1], dtype=bool)
        centre = small.predictors.means[0].T
        variances = np.einsum("rvv->vr", small.predictors.covariances[0])
        offsets, within = mixture.means[..., 0] - centre[0], mixture.covariances[..., 0, 0]
        third = np.abs(mixture.weights @ (offsets * (offsets**2 + 3 * within)))
        fourth = 3 * np.abs(mixture.weights @ (offsets**2 + within) ** 2 - variances[0] ** 2)
        fourth += 2 * (variances[0] - small._components[2][0]) ** 2  # which two nodes leave out
        base = self._family_at(centre).univariate(centre)
        information = np.maximum(base.information(centre[0]), base.link.bending)
        missed = 0.07 * third * information**1.5 + 0.023 * fourth * information**2
        return np.asarray((variances[1:].max(axis=0) <= _WELL_KNOWN**2) & (missed <= _MOST_MISSED))

    def _moments(self, predictors: RowGaussians) -> tuple[Vector, Vector]:
        """Return a new response's mean and sd. Sums are about the plug-in mean, to keep digits."""
        if (
            self.family.link.mean_can_diverge
            and predictors.covariances[..., 0, 0].max(initial=0) > FAR
        ):
            predictors = predictors.without_far_scales()
        is_own = predictors is self.predictors
        weights, variables, variances = self._components if is_own else self._on_grid(predictors)
        centre = self._plug_in_mean(self._small.predictors if is_own else predictors)
        first, second = np.zeros((2, len(centre)))
        family, sds = self._family_at(variables), np.sqrt(variances)
        n_nodes = _nodes_for_moments(self.family.link, variables[0], variances)
        nodes, node_weights = hermite(n_nodes)
        for run in runs(np.arange(n_nodes), _CELLS_AT_ONCE // max(variances.size, 1)):
            eta = variables[:-1, None].repeat(len(run), axis=1)
            eta[0] += nodes[run, None, None] * sds
            mean, variance = family.moments(eta)
            gaps = mean - centre
            first += node_weights[run] @ (weights @ gaps)
            second += node_weights[run] @ (weights @ (gaps * gaps + variance))
        return centre + first, np.sqrt(np.maximum(second - np.square(first), 0.0))

    def _plug_in_mean(self, predictors: RowGaussians) -> Vector:
        """Return the family's mean with each variable at its own mean."""
        variables = predictors.merged().means[0].T
        return self._family_at(variables).mean(variables[:-1])

    @cached_property
    def _mean_and_sd(self) -> tuple[Vector, Vector]:
        return self._moments(self.predictors)

    @cached_property
    def mean(self) -> Vector:
        if self.of_new_groups is None:
            return self._mean_and_sd[0]
        return self._moments(self.of_new_groups)[0]

    def std(self) -> Vector:
        return self._mean_and_sd[1]

    def _interval(self, function: Function, scale: Link, level: float) -> tuple[Vector, Vector]:
        """Return the credible or confidence interval for a function of the variables."""
        tail = (1 - checks.interval_level(level)) / 2
        every_row = np.arange(self.predictors.means.shape[1])
        if self.errors is not None:
            lower, upper = self._delta_method_ends(function, scale, tail, every_row, self.errors)
            return lower, upper

        def on_scale(variables: Array) -> Matrix:
            return scale(function(self._family_at(variables), variables[:-1], every_row))

        ends, is_trusted = np.empty((2, len(every_row))), np.zeros(len(every_row), dtype=bool)
        if self.is_well_known:
            ends, is_trusted = nearly_linear_interval(on_scale, self.predictors, tail)
            ends = scale.inverse(np.where(is_trusted, ends, 0.0))
        for rows in runs(np.flatnonzero(~is_trusted), _ROWS_AT_ONCE):
            ends[:, rows] = self._posterior_ends(function, tail, rows)
        return ends[0], ends[1]

    def _posterior_ends(self, function: Function, tail: float, rows: Indices) -> Matrix:
        """Return a function's two posterior quantiles, over fixed quasi-Monte Carlo points."""
        points = normal_points(_POINTS, self.predictors.means.shape[2])
        variables = self.predictors.at(points, rows)
        values = function(self._family_at(variables), variables[:-1], rows)
        return quantiles_over_points(values.T, [tail, 1 - tail])

    def _delta_method_ends(
        self, function: Function, scale: Link, tail: float, rows: Indices, errors: RowGaussians
    ) -> Matrix:
        """Return the ends of a Wald interval for scale(function), transformed back.

        The gradient is by central differences, along each column of the covariance's root.
        """
        n_variables = errors.means.shape[2]
        estimates = errors.means[0, rows].T[:, None]
        axes = np.eye(n_variables)
        moves = errors.at(np.vstack([axes, -axes]), rows) - estimates
        # Where an estimate is unbounded, even a small share of its error is a long way.
        step = _STEP / np.maximum(np.abs(moves).max(axis=0), 1.0)
        if scale.linear:
            step = np.ones_like(step)
        variables = estimates + step * moves
        up, down = np.split(scale(function(self._family_at(variables), variables[:-1], rows)), 2)
        standard_error = np.linalg.norm((up - down) / (2 * step[:n_variables]), axis=0)
        dof = np.asarray(self.dof)[rows] if np.ndim(self.dof) else self.dof
        half_width = -t_quantile(tail, dof) * standard_error
        return scale.inverse((up + down).mean(axis=0) / 2 + np.array([-half_width, half_width]))

    def mean_interval(self, level: float) -> tuple[Vector, Vector]:
        link = self.family.link
        if isinstance(link, Edged):  # past which the mean is flat, and η still has its interval
            lower, upper = self._interval(lambda _, eta, __: eta[0], IDENTITY, level)
            return link.inverse(lower), link.inverse(upper)
        return self._interval(lambda family, eta, _: family.mean(eta), link, level)

    def log_density(self, y: Responses) -> Vector:
        def log_likelihood(family: CompoundFamily, eta: Array, rows: Indices) -> Array:
            return family.for_responses(y).log_likelihood(y[rows], eta)

        return self._averaged(log_likelihood, y, np.arange(len(y)), logs=True)

    def cdf_and_sf(self, y: Vector) -> tuple[Vector, Vector]:
        """Return P(Y ≤ y) and P(Y > y), which are exactly 0 or 1 outside the response's range."""
        response = self.family.response
        if response.whole:
            y = np.floor(y)
        under = (y < response.low) | np.isneginf(y)
        over = y >= response.high
        outside = under | over
        # The family is given a harmless value in place of one outside its range.
        inside = np.where(outside, self.family.link.inverse(np.zeros(1)), y)
        below = self._averaged_method("cdf", inside)
        above = upper_tails(below, lambda far: self._averaged_method("survival", inside[far], far))
        return np.where(outside, over, below), np.where(outside, under, above)

    def partial_expectations(self, amount: Vector) -> tuple[Vector, Vector]:
        below = np.maximum(self._averaged_method("shortfall", amount), 0.0)
        return below, np.maximum(below + self._mean_and_sd[0] - amount, 0.0)

    def interval(self, level: float) -> tuple[Vector, Vector]:
        lower, upper = self._quantiles(np.array([[1 - level], [1 + level]]) / 2)
        return lower, upper

    def quantile(self, probability: Values) -> Vector:
        """Return the least value with at least this probability at or below it."""
        return self._quantiles(np.reshape(probability, (1, -1))).ravel()

    def _quantiles(self, probabilities: Matrix) -> Matrix:
        """Find several quantiles of each row in one search. The rows are on the last axis."""
        response, merged = self.family.response, self._small.predictors
        n_rows = merged.means.shape[1]
        rows = np.tile(np.arange(n_rows), len(probabilities))
        probability = (probabilities + np.zeros(n_rows)).ravel()
        variables = merged.means[0, rows].T
        centre = variables[0]
        noise = self._family_at(variables).univariate(variables).link_variance(centre)
        sd = np.sqrt(merged.covariances[0, rows, 0, 0] + noise)
        sought = np.flatnonzero(np.isfinite(centre + sd + ndtri(probability)))
        quantiles = np.full(len(centre), np.nan)

        def mass_at(end: float, method: str) -> Vector:
            masses = np.zeros(n_rows)
            if not response.whole and math.isfinite(end):
                distinct = np.flatnonzero(np.bincount(rows[sought]))
                masses[distinct] = self._averaged_method(
                    method, np.full(len(distinct), end), distinct
                )
            return masses[rows]

        # A continuous response may have a point mass at either end of its range.
        at_low, at_high = mass_at(response.low, "cdf"), mass_at(response.high, "survival")
        quantiles[(at_low >= probability) & (at_low > 0)] = response.low
        quantiles[(at_high >= 1 - probability) & (at_high > 0)] = response.high
        # The search is in the distribution between those, which is the one that is nearly Gaussian.
        between = np.maximum(1 - at_low - at_high, 1e-300)
        shares = np.minimum((probability - at_low) / between, 1 - 1e-16)
        sought = sought[np.isnan(quantiles[sought]) & ~np.isnan(shares[sought])]

        def search(some: Indices) -> Vector:
            def cdf(y: Vector, active: Indices) -> Vector:
                chosen = some[active]
                below = self._averaged_method("cdf", y, rows[chosen])
                return (below - at_low[chosen]) / between[chosen]

            starts = centre[some], sd[some], ndtri(shares[some])
            if response.whole:
                return count_quantiles(cdf, *starts, least_sd=0.1)
            return continuous_quantiles(cdf, self.family.link, *starts)

        if self.family.costly_density and probabilities.shape[1] == 1 and not response.whole:
            firsts = n_rows * np.arange(1, len(probabilities))
            for at in np.split(sought, np.searchsorted(sought, firsts)):
                quantiles[at] = self._from_few_rows(search, at, rows[at], sd[at])
        else:
            quantiles[sought] = search(sought)
        return quantiles.reshape(len(probabilities), n_rows)

    def _from_few_rows(
        self, search: Callable[[Indices], Vector], places: Indices, rows: Indices, sd: Vector
    ) -> Vector:
        """Return `search(places)`, a quantile of these rows, which is smooth in their moments."""
        link, merged = self.family.link, self._small.predictors
        if not len(rows):
            return np.zeros(0)

        def on_scale(some: Indices) -> Vector:
            with np.errstate(divide="ignore"):
                return link(search(places[some]))

        means, (j, k) = merged.means[0, rows], np.triu_indices(merged.means.shape[2])
        features = np.hstack([means[:, 1:], merged.covariances[0, rows][:, j, k]])
        return link.inverse(by_local_fits(on_scale, means[:, 0], features, _QUANTILE_ERROR * sd))

    def survival_interval(self, time: float, since: Vector, level: float) -> tuple[Vector, Vector]:
        """Return the interval for P(T > time | T > since), from that for -log P."""

        def cumulative_hazard(family: CompoundFamily, eta: Array, rows: Indices) -> Array:
            survival = family.survival(np.maximum(time, since[rows]), eta) + 1e-300
            return np.maximum(-np.log(survival / _survival(family, eta, since[rows])), 1e-300)

        upper, lower = np.exp(-np.array(self._interval(cumulative_hazard, LOG, level)))
        return lower, upper

    def typical(self, since: Vector) -> tuple[Vector, Vector]:
        """Return the mean and sd of T, given that T > since."""

        def moment(power: int) -> Vector:
            def integrand(family: CompoundFamily, eta: Array, rows: Indices) -> Array:
                return _moment_above(family, eta, since[rows], power)

            return self._averaged(integrand, since, np.arange(len(since)))

        mean, sd = conditional_mean_and_sd(moment(0), moment(1), moment(2))
        return np.where(since > 0, mean, self.mean), np.where(since > 0, sd, self.std())

    def typical_interval(self, since: Vector, level: float) -> tuple[Vector, Vector]:
        """Return the interval for E[T | T > since]."""

        def mean(family: CompoundFamily, eta: Array, rows: Indices) -> Array:
            return _moment_above(family, eta, since[rows], 1) / _survival(family, eta, since[rows])

        return self._interval(mean, LOG, level)

    def median_interval(self, since: Vector, level: float) -> tuple[Vector, Vector]:
        """Return the interval for the median of T, given that T > since."""

        def median(family: CompoundFamily, eta: Array, rows: Indices) -> Array:
            of_rows = cast(Accelerated, family.univariate(eta))
            return capped_exp(of_rows.log_median(since[rows], eta[0]))

        return self._interval(median, LOG, level)


def _survival(family: CompoundFamily, eta: Array, since: Vector) -> Array:
    """Return P(T > since), kept above 0."""
    return np.where(since > 0, family.survival(since, eta), 1.0) + 1e-300


def _moment_above(family: CompoundFamily, eta: Array, since: Vector, power: int) -> Array:
    """Return E[T ** power; T > since], for a power of 0, 1 or 2."""
    if not power:
        return family.survival(since, eta)
    mean, variance = family.moments(eta)
    share = cast(Accelerated, family.univariate(eta)).share_above(power, since, eta[0])
    return np.asarray(share * (mean if power == 1 else variance + mean**2))
