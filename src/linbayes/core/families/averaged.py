"""The predictive distribution of a new row: its family's, averaged over η and the dispersion."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import expit, ndtri

from linbayes.core.families.jet import Values
from linbayes.core.integration.mixture import Mixture, Satterthwaite
from linbayes.core.integration.roots import least_whole, rising_root
from linbayes.core.integration.row_rules import FEW_COMPONENTS, RowRule, row_rules
from linbayes.core.integration.rules import chi_square
from linbayes.core.integration.several import FAR
from linbayes.core.integration.widening import widening
from linbayes.core.linalg.arrays import Indices, Matrix, Vector, log_sum_exp

if TYPE_CHECKING:
    from linbayes.core.families.scalar import Scalar


@dataclass(frozen=True)
class AveragedLaw:
    """The predictive distribution under a family of one predictor.

    Each row's η is `eta` plus the mixture `spread`, whose components each have a dispersion. A
    mixture with finite degrees of freedom is the error of a classical estimate. The dispersion is
    then an estimate too, and is averaged over its scaled inverse chi-square distribution.
    """

    family: Scalar  # with the dispersion of each component
    eta: Vector
    spread: Mixture
    plug_in: bool
    # The variance that new groups add to η. Even a plug-in mean is averaged over it.
    unseen: Values = field(default=0.0, kw_only=True)

    @cached_property
    def _moments(self) -> tuple[Matrix, Matrix]:
        """The first two moments of the mean response, each with shape (rows, components)."""
        squares, weights = self.spread.squares, self.spread.weights
        if self.family.link.mean_can_diverge:  # from scales that no row supports
            typical = np.exp(np.log(squares + 1e-300) @ weights)[:, None]
            squares = np.minimum(squares, typical + FAR)
        shift = self.family.mean_shift()
        return self.family.link.moments(self.eta[:, None] + self.spread.offsets + shift, squares)

    @cached_property
    def mean(self) -> Vector:
        if self.plug_in or self.family.link.linear:
            return self.family.link.mean(self.eta, self.unseen)
        return self._moments[0] @ self.spread.weights

    def std(self) -> Vector:
        weights = self.spread.weights
        if self.family.link.linear:
            zeros = np.zeros_like(self.spread.squares)
            return np.sqrt(self.spread.std() ** 2 + self.family.variance(zeros, zeros) @ weights)
        first, second = self._moments
        between = np.maximum(second @ weights - (first @ weights) ** 2, 0.0)
        return np.sqrt(between + self.family.variance(first, second) @ weights)

    def mean_interval(self, level: float) -> tuple[Vector, Vector]:
        lower, upper = self.spread.interval(level, self.eta)
        return self.family.link.inverse(lower), self.family.link.inverse(upper)

    @property
    def _noise_dof(self) -> float:
        """The dispersion's degrees of freedom. Those of η are the same, or each row's own."""
        if not np.ndim(self.spread.dof):
            return float(self.spread.dof)
        if not isinstance(self.spread, Satterthwaite) or self.family.of_times:
            return math.inf
        variance = float(self.spread.noise_changes @ self.spread.noise_changes)
        return max(2 / variance, 1.0) if variance else math.inf

    def _components(self, rows: Indices) -> tuple[Vector, Matrix, Matrix, Matrix]:
        """Return each component's weight, mean and variance of η, and dispersion, by row."""
        spread, dof, eta = self.spread.take(rows), self.spread.dof, self.eta[rows, None]
        dispersions = np.broadcast_to(self.family.dispersion, self.spread.squares.shape)[rows]
        spread, dispersions = spread.pooled(
            dispersions, self.family.at(dispersions).link_variance(eta)
        )
        if math.isfinite(noise_dof := self._noise_dof):
            shares, weights = chi_square(noise_dof)
            spread, dispersions = spread.repeated(weights), dispersions / shares
            spread = spread if np.ndim(dof) else replace(spread, squares=spread.squares / shares)
        if np.ndim(dof) and not self.family.of_times:  # the chances of a time are at the estimates
            spread = replace(spread, squares=spread.squares * widening(spread.dof)[:, None])
        return spread.weights, eta + spread.offsets, spread.squares, dispersions

    def log_density(self, y: Vector) -> Vector:
        weights, means, variances, dispersions = self._components(np.arange(len(y)))
        family: Any = self.family.at(dispersions).for_responses(y)
        by_component = family.tilted(y[:, None], means, variances, 1.0)[0] + family.log_saturated(
            y[:, None]
        )
        return log_sum_exp(by_component + np.log(weights))

    @cached_property
    def _rules(self) -> tuple[list[RowRule], Indices]:
        """The rules that serve a row's whole mixture at once, and each row's place in its rule."""
        spread, dispersions = self.spread, self.family.dispersion
        places = np.zeros(len(self.eta), np.intp)
        if not 1 < len(spread.weights) <= FEW_COMPONENTS or np.ndim(dispersions) != 1:
            return [], places
        variance = spread.std() ** 2
        family = self.family.at(float(spread.weights @ dispersions**-1) ** -1)
        information = family.information(self.eta + 2 * np.sqrt(variance))
        if not family.log_concave:  # such a density has a sharper peak than its information says
            information = 2 * information
        rules = row_rules(
            spread, dispersions, variance * np.maximum(information, family.link.bending)
        )
        for rule in rules:
            places[rule.rows] = np.arange(len(rule.rows))
        return rules, places

    @cached_property
    def _rule_of(self) -> Indices:
        """The index of each row's rule, or -1 where it has none."""
        numbers = np.full(len(self.eta), -1)
        for number, rule in enumerate(self._rules[0]):
            numbers[rule.rows] = number
        return numbers

    def _averaged(self, function: str, y: Vector, rows: Indices) -> Vector:
        """Average the family's method of this name, at y, over these rows' η and dispersion."""
        rules, places = self._rules
        averages = np.empty(len(rows))
        for number in np.unique(numbers := self._rule_of[rows]):
            chosen = np.flatnonzero(numbers == number)
            if number < 0:
                averages[chosen] = self._by_components(function, y[chosen], rows[chosen])
                continue
            rule, in_rule = rules[number], places[rows[chosen]]
            eta = self.eta[rows[chosen], None] + rule.offsets[in_rule]
            at_nodes = getattr(self.family.at(rule.dispersions[:, None]), function)
            values = at_nodes(y[chosen, None, None], eta[:, None])
            averages[chosen] = np.maximum((values * rule.weights[in_rule]).sum(axis=(1, 2)), 0.0)
        return averages

    def _by_components(self, function: str, y: Vector, rows: Indices) -> Vector:
        """Return `_averaged` by a rule for each component."""
        weights, *by_row = self._components(rows)
        means, variances, dispersions = (values.ravel() for values in by_row)
        averages = self.family.at(dispersions).averaged(
            function, np.repeat(y, len(weights)), means, variances
        )
        return averages.reshape(len(rows), len(weights)) @ weights

    def cdf_and_sf(self, y: Vector) -> tuple[Vector, Vector]:
        response, rows = self.family.response, np.arange(len(y))
        y = np.floor(y) if response.whole else y
        under = y < response.low if response.whole else y <= response.low
        outside = under | (y >= response.high)
        inside = np.where(outside, self.family.link.inverse(np.zeros(1)), y)
        below, above = (self._averaged(f, inside, rows) for f in ("cdf", "survival"))
        return np.where(outside, ~under, below), np.where(outside, under, above)

    def partial_expectations(self, amount: Vector) -> tuple[Vector, Vector]:
        below = self._averaged("shortfall", amount, np.arange(len(amount)))
        return below, np.maximum(below + replace(self, plug_in=False).mean - amount, 0.0)

    def interval(self, level: float) -> tuple[Vector, Vector]:
        return self.quantile((1 - level) / 2), self.quantile((1 + level) / 2)

    def quantile(self, probability: Values) -> Vector:
        """Return the least value with at least this probability at or below it.

        The search is on the link's scale, where the distribution is nearest to a Gaussian.
        """
        weights, target = self.spread.weights, np.broadcast_to(ndtri(probability), len(self.eta))
        dispersions = np.broadcast_to(self.family.dispersion, self.spread.squares.shape)
        family = self.family.at(dispersions @ weights)
        noise = family.dispersion if family.link.linear else family.link_variance(self.eta)
        centre = self.eta
        width = np.sqrt((self.spread.squares + self.spread.offsets**2) @ weights + noise)
        known = np.flatnonzero(np.isfinite(centre + width + target))
        centre, width, target = centre[known], width[known], target[known]

        def miss(y: Vector, active: Indices) -> Vector:
            below = self._averaged("cdf", y, known[active])
            return ndtri(np.clip(below, 1e-300, 1 - 1e-16)) - target[active]

        def value(z: Vector, active: Indices | slice) -> Vector:
            eta = centre[active] + width[active] * z
            return eta if family.link.linear else family.link.inverse(np.maximum(eta, -700.0))

        quantiles = np.full(len(self.eta), np.nan)
        if family.response.whole:
            # The search runs in log(y + 1/2), in which η's width shrinks for a small mean.
            log_width = np.maximum(width * expit(centre), np.where(centre < 0, 0.1, 0.0))
            start = np.logaddexp(centre, -math.log(2)) + log_width * target
            quantiles[known] = least_whole(miss, start, log_width)
        else:
            root = rising_root(lambda z, active: miss(value(z, active), active), target)
            quantiles[known] = value(root, slice(None))
        return quantiles
