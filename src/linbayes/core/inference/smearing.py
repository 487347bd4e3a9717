"""This module gives means of y from a model of log(y + shift), by Duan's (1983) smearing.

The log of such a mean is η + K(σ), where K is the log of the mean of exp(σ × residual). An error in
the level of η moves the residuals the other way, so at the average row the whole has the error of a
plain mean of their exponentials. The coefficients are given that error by stretching their level.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Self, cast

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, Vector
from linbayes.core.families.joint import CompoundFamily
from linbayes.core.families.links import Log, log_mean_factor
from linbayes.core.inference.averages import MeanResponse, Totals, WeightedRows
from linbayes.core.inference.retransformation import Retransformation
from linbayes.core.posterior.components import VarianceComponents
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.predictive.residuals import ResidualDistribution
from linbayes.core.summaries.average import Average
from linbayes.core.summaries.blocks import Block


def noise_sds(predictor: Predictor, rows: Block, eta: Matrix) -> Vector:
    """Return the sd of each row's noise on the scale of the link, at the estimates."""
    family = predictor.family.with_precisions(predictor.precision(rows))
    if predictor.n_predictors > 1:
        family = cast(CompoundFamily, family).univariate(eta)
    return np.sqrt(family.link_variance(eta[0])) * np.ones(len(rows))


def at_average_row(predictor: Predictor, average: Average) -> Vector:
    """Return the weights on the flat coefficients that give the average row's first predictor."""
    weights = np.zeros((1, len(predictor.mean)))
    dense, *groups = predictor.split(weights)
    size = len(average.slopes)
    dense[0, : size + 1] = np.append(1.0, average.slopes - predictor.centre[:size])
    for grouping, (of_grouping, shares) in enumerate(zip(groups, average.groups, strict=True)):
        of_grouping[0, :, : shares.shape[1]] = shares
        if predictor.n_predictors > 1:
            of_grouping[0, predictor.stacking.of_terms[grouping] > 0] = 0.0
    return np.hstack([dense[0], *(of_grouping.ravel() for of_grouping in groups)])


@dataclass(frozen=True)
class Smearing:
    """The residuals that a mean is averaged over, and the stretch that gives it its error."""

    noise: ResidualDistribution  # the distribution of a standardised residual
    shift: float
    average: Average
    stretch: float  # the factor on the error of η at the average row

    @staticmethod
    def of(retransformation: Retransformation | None, average: Average | None) -> Smearing | None:
        """Return the smearing that a model's rows call for, if any."""
        if retransformation is None or average is None or retransformation.smeared_noise is None:
            return None
        stretch = math.sqrt(retransformation.smeared_variance / retransformation.level_variance)
        return Smearing(retransformation.smeared_noise, retransformation.shift, average, stretch)

    def level_moves(self, predictor: Predictor) -> Vector:
        """Return what the stretch adds to the intercept, for a unit offset in each coefficient."""
        return (self.stretch - 1) * at_average_row(predictor, self.average)

    def stretched(self, predictor: Predictor, offsets: Matrix) -> Matrix:
        """Return draws of the coefficients' offsets, by column, with their level stretched."""
        moved = offsets.copy()
        moved[0] += self.level_moves(predictor) @ offsets[: len(predictor.mean)]
        return moved

    def numbers(
        self, predictor: Predictor, stretched: Matrix, rows: Block, rng: np.random.Generator
    ) -> tuple[Matrix, Matrix]:
        """Return, by row and draw, the mean of y and a simulated value, at `stretched` offsets."""
        link = Log(self.shift)
        eta = predictor.eta_at(rows, stretched)[0]
        sd = noise_sds(predictor, rows, predictor.eta(rows))[:, None]
        drawn = eta + sd * self.noise.drawn(eta.shape, rng)
        return link.inverse(eta + self.noise.log_factor(sd)), link.inverse(drawn)

    def applied(self, gaussian: MeanResponse) -> SmearedMean:
        """Return a logged response's mean over the residuals, from that over Gaussian noise."""
        predictor = gaussian.predictor
        if predictor.n_predictors > 1:
            inner = replace(gaussian, function=partial(_smeared, self.noise, self.shift))
        else:
            typical, varied = (
                None if components is None else _at_estimate(predictor, components)
                for components in (gaussian.typical, gaussian.varied)
            )
            inner = replace(gaussian, typical=typical, varied=varied)
        if gaussian.draws is not None:
            inner = replace(inner, draws=self.stretched(predictor, gaussian.draws))
        shared = {field.name: getattr(gaussian, field.name) for field in fields(MeanResponse)}
        return SmearedMean(**shared, inner=inner, smearing=self)


def _smeared(
    noise: ResidualDistribution, shift: float, family: CompoundFamily, eta: Array
) -> Array:
    """Return the smeared mean of y, where the family gives each row's log its own variance."""
    mean, variance = family.moments(eta)
    return Log(shift).inverse(mean + noise.log_factor(np.sqrt(variance)))[None]


def _at_estimate(predictor: Predictor, components: VarianceComponents) -> VarianceComponents:
    """Hold σ² at its estimate, as the residuals have their own variance whatever it is."""
    from linbayes.core.inference.influence import typical_dispersion

    if predictor.n_predictors > 1:
        return components
    dispersions = np.full(len(components), typical_dispersion(predictor.family))
    return replace(components, dispersions=dispersions)


@dataclass(frozen=True, kw_only=True)
class SmearedMean(MeanResponse):
    """A logged response's mean over the residuals, which another `MeanResponse` works out."""

    inner: MeanResponse  # whose draws are stretched
    smearing: Smearing

    def _with_factor(self, part: WeightedRows) -> WeightedRows:
        """Return the rows with an offset that turns the Gaussian factor into the smeared one."""
        if self.predictor.n_predictors > 1:
            return part
        sd = noise_sds(self.predictor, part.rows, np.zeros((1, len(part.rows))))
        change = self.smearing.noise.log_factor(sd) - log_mean_factor(sd**2)
        return replace(part, rows=replace(part.rows, offset=part.rows.plus_offset(change)))

    def summed(self, parts: Sequence[WeightedRows]) -> Totals:
        """Return Σ weight × mean, with a gradient that includes the stretch of the level."""
        totals = self.inner.summed(list(map(self._with_factor, parts)))
        moves = totals.gradient[:, :1] * self.smearing.level_moves(self.predictor)
        return replace(totals, gradient=totals.gradient + moves)

    def with_draws(self, chosen: Indices) -> Self:
        return replace(super().with_draws(chosen), inner=self.inner.with_draws(chosen))

    @property
    def follows_eta(self) -> bool:
        return False

    @property
    def effort(self) -> int:
        return self.inner.effort

    def moved(self, part: WeightedRows, offsets: Matrix, components: VarianceComponents) -> Matrix:
        """Return each row's mean at each column of offsets, once those are stretched."""
        offsets = self.smearing.stretched(self.predictor, offsets)
        estimated = _at_estimate(self.predictor, components)
        return self.inner.moved(self._with_factor(part), offsets, estimated)
