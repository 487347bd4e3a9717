"""The predictive distribution of a new row: its family's, averaged over η and the dispersion."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np
from scipy.special import ndtri

from linbayes.common.arrays import Indices, Matrix, Vector, log_sum_exp
from linbayes.core.families.jet import Values
from linbayes.core.families.univariate import OnePredictor, UnivariateFamily
from linbayes.core.integration.mixture import Mixture, Satterthwaite
from linbayes.core.integration.row_rules import FEW_COMPONENTS, RowRule, row_rules
from linbayes.core.integration.rules import chi_square
from linbayes.core.integration.several import FAR
from linbayes.core.integration.widening import widening
from linbayes.core.predictive.quantiles import continuous_quantiles, count_quantiles, upper_tails

_NO_RULE = -1


class _Components(NamedTuple):
    """A mixture in which η is Gaussian and the dispersion known. Matrices are rows × components."""

    weights: Vector
    means: Matrix
    variances: Matrix
    dispersions: Matrix


@dataclass(frozen=True)
class AveragedPredictive:
    """The predictive distribution under a family of one predictor, by quadrature.

    Each row's η is `eta` plus `eta_mixture`, whose components each have a dispersion. A mixture
    with finite degrees of freedom is the error of a classical estimate. The dispersion is then an
    estimate too, and is averaged over its scaled inverse chi-square distribution.
    """

    family: UnivariateFamily  # with the dispersion of each component
    eta: Vector
    eta_mixture: Mixture
    plug_in: bool  # whether `mean` leaves out the error of `eta`
    # The variance that the effects of new groups add to η. Even a plug-in mean is averaged over it.
    new_group_variance: Values = field(default=0.0, kw_only=True)

    @cached_property
    def _moments(self) -> tuple[Matrix, Matrix]:
        """E μ and E μ² for the mean response μ, each with shape (rows, components)."""
        mixture, link = self.eta_mixture, self.family.link
        variances = mixture.squares
        if link.mean_can_diverge:  # a vast variance would dominate, however slight its weight
            geometric_mean = np.exp(np.log(variances + 1e-300) @ mixture.weights)[:, None]
            variances = np.minimum(variances, geometric_mean + FAR)
        means = self.eta[:, None] + mixture.offsets + self.family.mean_shift()
        return link.moments(means, variances)

    @cached_property
    def mean(self) -> Vector:
        if self.plug_in or self.family.link.linear:
            return self.family.link.mean(self.eta, self.new_group_variance)
        return self._moments[0] @ self.eta_mixture.weights

    def std(self) -> Vector:
        """Return the sd by the law of total variance, var(Y) = var(μ) + E var(Y | μ)."""
        mixture, weights = self.eta_mixture, self.eta_mixture.weights
        if self.family.link.linear:  # the noise is then free of μ
            zeros = np.zeros_like(mixture.squares)
            return np.sqrt(mixture.std() ** 2 + self.family.variance(zeros, zeros) @ weights)
        first, second = self._moments
        mean_variance = np.maximum(second @ weights - (first @ weights) ** 2, 0.0)
        return np.sqrt(mean_variance + self.family.variance(first, second) @ weights)

    def mean_interval(self, level: float) -> tuple[Vector, Vector]:
        lower, upper = self.eta_mixture.interval(level, self.eta)
        return self.family.link.inverse(lower), self.family.link.inverse(upper)

    @property
    def _dispersion_dof(self) -> float:
        """The degrees of freedom of the dispersion's estimate, or infinity to take it as known.

        They are η's if all rows share those. Otherwise they are Satterthwaite's, 2 / var(log σ²).
        """
        mixture = self.eta_mixture
        if not np.ndim(mixture.dof):
            return float(mixture.dof)
        if not isinstance(mixture, Satterthwaite) or self.family.of_times:
            return math.inf
        variance = float(mixture.noise_changes @ mixture.noise_changes)
        return max(2 / variance, 1.0) if variance else math.inf

    @cached_property
    def _components(self) -> _Components:
        """Each row's mixture, restated as a few Gaussian components.

        Components of like width are pooled. A t is a Gaussian whose variance is divided by
        χ² / dof, so it is split at a few values of that, which divide the dispersion too. Where
        each row has degrees of freedom of its own, its variance is widened instead.
        """
        eta = self.eta[:, None]
        has_dof_by_row = bool(np.ndim(self.eta_mixture.dof))
        dispersions = np.broadcast_to(self.family.dispersion, self.eta_mixture.squares.shape)
        noise = self.family.at(dispersions).link_variance(eta)
        mixture, dispersions = self.eta_mixture.pooled(dispersions, noise)
        if math.isfinite(dof := self._dispersion_dof):
            divisors, weights = chi_square(dof)
            mixture = mixture.repeated(weights)
            dispersions = dispersions / divisors
            if not has_dof_by_row:
                mixture = replace(mixture, squares=mixture.squares / divisors)
        variances = mixture.squares
        if has_dof_by_row and not self.family.of_times:  # survival is given at the estimates
            variances = variances * widening(mixture.dof)[:, None]
        return _Components(mixture.weights, eta + mixture.offsets, variances, dispersions)

    def log_density(self, y: Vector) -> Vector:
        weights, means, variances, dispersions = self._components
        family = cast(OnePredictor, self.family.at(dispersions).for_responses(y))
        log_mean_likelihoods = family.tilted(y[:, None], means, variances, 1.0)[0]
        by_component = log_mean_likelihoods + family.log_saturated(y[:, None])
        return log_sum_exp(by_component + np.log(weights))

    @cached_property
    def _factored_dispersions(self) -> tuple[Vector, Vector] | None:
        """A factor for each row and one for each component, if the dispersions are their products.

        They are where rows differ only by their precisions.
        """
        dispersions = np.asarray(self.family.dispersion)
        if dispersions.ndim == 1:
            return np.ones(len(self.eta)), dispersions
        if dispersions.shape != self.eta_mixture.squares.shape or not dispersions.size:
            return None
        by_row = dispersions @ self.eta_mixture.weights
        if not (np.isfinite(by_row) & (by_row > 0)).all():
            return None
        relative = dispersions / by_row[:, None]
        return (by_row, relative[0]) if np.allclose(relative, relative[0], 1e-10, 0) else None

    @cached_property
    def _rules(self) -> tuple[list[RowRule], Indices]:
        """Quadrature rules that serve a row's whole mixture, and each row's place in its rule.

        They cost less than a rule for each component. A row has none if the family's functions
        change too sharply over the range of its η.
        """
        mixture, places = self.eta_mixture, np.zeros(len(self.eta), np.intp)
        if not 1 < len(mixture.weights) <= FEW_COMPONENTS or not self._factored_dispersions:
            return [], places
        by_row, dispersions = self._factored_dispersions
        variance = mixture.std() ** 2
        harmonic_mean = float(mixture.weights @ dispersions**-1) ** -1
        family = self.family.at(harmonic_mean * by_row)
        information = family.information(self.eta + 2 * np.sqrt(variance))
        if not family.log_concave:  # such a density has a sharper peak than its information says
            information = 2 * information
        sharpness = variance * np.maximum(information, family.bending(self.eta))
        rules = row_rules(mixture, dispersions, sharpness)
        for rule in rules:
            places[rule.rows] = np.arange(len(rule.rows))
        return rules, places

    @cached_property
    def _rule_numbers(self) -> Indices:
        """The index of each row's rule among `_rules`, or `_NO_RULE`."""
        numbers = np.full(len(self.eta), _NO_RULE)
        for number, rule in enumerate(self._rules[0]):
            numbers[rule.rows] = number
        return numbers

    def _averaged(self, method: str, y: Vector, rows: Indices) -> Vector:
        """Average the family's method of this name, at y, over these rows' η and dispersion."""
        rules, places = self._rules
        if not rules:
            return self._averaged_by_component(method, y, rows)
        numbers = self._rule_numbers[rows]
        averages = np.empty(len(rows))
        if (has_none := numbers == _NO_RULE).any():
            averages[has_none] = self._averaged_by_component(method, y[has_none], rows[has_none])
        by_row = cast(tuple[Vector, Vector], self._factored_dispersions)[0]
        for number, rule in enumerate(rules):
            if not len(chosen := np.flatnonzero(numbers == number)):
                continue
            ruled = rows[chosen]
            in_rule = places[ruled]
            eta = self.eta[ruled, None] + rule.offsets[in_rule]
            dispersions = rule.dispersions[:, None]
            if np.ndim(self.family.dispersion) > 1:
                dispersions = by_row[ruled, None, None] * dispersions
            function = getattr(self.family.at(dispersions), method)
            values = function(y[chosen, None, None], eta[:, None])  # (rows, dispersions, nodes)
            averages[chosen] = np.maximum((values * rule.weights[in_rule]).sum(axis=(1, 2)), 0.0)
        return averages

    def _averaged_by_component(self, method: str, y: Vector, rows: Indices) -> Vector:
        """Return the same average, with a quadrature rule for each row and component."""
        weights, *by_row = self._components
        means, variances, dispersions = (values[rows].ravel() for values in by_row)
        averages = self.family.at(dispersions).averaged(
            method, np.repeat(y, len(weights)), means, variances
        )
        return averages.reshape(len(rows), len(weights)) @ weights

    def cdf_and_sf(self, y: Vector) -> tuple[Vector, Vector]:
        """Return P(Y ≤ y) and P(Y > y), which are exactly 0 or 1 outside the response's range."""
        response, rows = self.family.response, np.arange(len(y))
        if response.whole:
            y = np.floor(y)
        under = y < response.low if response.whole else y <= response.low
        outside = under | (y >= response.high)
        # The family is given a harmless value in place of one outside its range.
        inside = np.where(outside, self.family.link.inverse(np.zeros(1)), y)
        below = self._averaged("cdf", inside, rows)
        above = upper_tails(below, lambda far: self._averaged("survival", inside[far], far))
        return np.where(outside, ~under, below), np.where(outside, under, above)

    def partial_expectations(self, amount: Vector) -> tuple[Vector, Vector]:
        below = self._averaged("shortfall", amount, np.arange(len(amount)))
        return below, np.maximum(below + replace(self, plug_in=False).mean - amount, 0.0)

    def interval(self, level: float) -> tuple[Vector, Vector]:
        lower, upper = self._quantiles(np.array([[1 - level], [1 + level]]) / 2)
        return lower, upper

    def quantile(self, probability: Values) -> Vector:
        """Return the least value with at least this probability at or below it."""
        return self._quantiles(np.reshape(probability, (1, -1))).ravel()

    def _quantiles(self, probabilities: Matrix) -> Matrix:
        """Find several quantiles of each row in one search. The rows are on the last axis."""
        mixture = self.eta_mixture
        dispersions = np.broadcast_to(self.family.dispersion, mixture.squares.shape)
        family = self.family.at(dispersions @ mixture.weights)
        variance = (mixture.squares + mixture.offsets**2) @ mixture.weights
        scale, centre, sd = family.rough_scale(self.eta, variance)
        z = ndtri(probabilities) + np.zeros(len(self.eta))
        is_known = np.isfinite(self.eta + sd + z)
        rows = np.nonzero(is_known)[1]
        centre, sd, z = centre[rows], sd[rows], z[is_known]

        def cdf(y: Vector, active: Indices) -> Vector:
            return self._averaged("cdf", y, rows[active])

        quantiles = np.full(is_known.shape, np.nan)
        if family.response.whole:
            least_sd = np.where(centre < 0, 0.1, 0.0)
            quantiles[is_known] = count_quantiles(cdf, centre, sd, z, least_sd)
        else:
            quantiles[is_known] = continuous_quantiles(cdf, scale, centre, sd, z)
        return quantiles
