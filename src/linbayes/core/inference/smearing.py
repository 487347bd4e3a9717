"""Means of y from a model of log(y + shift), over the residuals' own distribution (Duan, 1983).

The log of such a mean is η + K(σ), where K is the log of the mean of exp(σ × residual). An error in
the level of η moves the residuals the other way, so at the average row the whole has the error of a
plain mean of their exponentials. The coefficients are given that error by stretching their level.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import numpy as np

from linbayes.core.families.links import Log, log_mean_factor
from linbayes.core.families.residual_law import ResidualLaw
from linbayes.core.inference.averages import MeanResponse, Part, Totals
from linbayes.core.inference.own_means import OwnMeans
from linbayes.core.linalg.arrays import Array, Matrix, Vector
from linbayes.core.posterior.components import VarianceComponents
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.summaries.average import Average
from linbayes.core.summaries.blocks import Block


def noise_sds(predictor: Predictor, rows: Block, eta: Matrix) -> Vector:
    """Return the sd of each row's noise on the scale of the link, at the estimates."""
    family: Any = predictor.family.with_precisions(predictor.precision(rows))
    family = family.scalar(eta) if predictor.n_predictors > 1 else family
    return np.sqrt(family.link_variance(eta[0])) * np.ones(len(rows))


def at_average_row(predictor: Predictor, average: Average) -> Vector:
    """Return the weights on the flat coefficients that give the average row's first predictor."""
    weights = np.zeros((1, len(predictor.mean)))
    (dense, *groups), size = predictor.split(weights), len(average.slopes)
    dense[0, : size + 1] = np.append(1.0, average.slopes - predictor.centre[:size])
    for at, (own, shares) in enumerate(zip(groups, average.groups, strict=True)):
        own[0, :, : shares.shape[1]] = shares
        if predictor.n_predictors > 1:
            own[0, predictor.stacking.of_terms[at] > 0] = 0.0
    return np.hstack([dense[0], *(own.ravel() for own in groups)])


@dataclass(frozen=True)
class Smearing:
    noise: ResidualLaw
    shift: float
    average: Average
    stretch: float  # of the error of η at the average row

    @staticmethod
    def of(own_means: OwnMeans | None, average: Average | None) -> Smearing | None:
        """Return the smearing that a model's rows call for, if any."""
        if own_means is None or average is None or own_means.smeared_noise is None:
            return None
        stretch = math.sqrt(own_means.smeared_variance / own_means.level_variance)
        return Smearing(own_means.smeared_noise, own_means.shift, average, stretch)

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
        """Return, by row and draw, the mean of y and a value of it."""
        eta, link = predictor.eta_at(rows, stretched)[0], Log(self.shift)
        sd = noise_sds(predictor, rows, predictor.eta(rows))[:, None]
        drawn = eta + sd * self.noise.drawn(eta.shape, rng)
        return link.inverse(eta + self.noise.log_factor(sd)), link.inverse(drawn)

    def applied(self, gaussian: MeanResponse) -> SmearedMean:
        """Return a logged response's mean over the residuals, from that over Gaussian noise."""
        predictor, inner = gaussian.predictor, gaussian
        if predictor.n_predictors > 1:
            inner = replace(gaussian, function=partial(_smeared, self.noise, self.shift))
        else:
            typical, others = (_at_estimate(predictor, c) for c in (inner.typical, inner.others))
            inner = replace(gaussian, typical=typical, others=others)
        if gaussian.draws is not None:
            inner = replace(inner, draws=self.stretched(predictor, gaussian.draws))
        shared = {part.name: getattr(gaussian, part.name) for part in fields(MeanResponse)}
        return SmearedMean(**shared, inner=inner, smearing=self)


def _smeared(noise: ResidualLaw, shift: float, family: Any, eta: Array) -> Array:
    mean, variance = family.moments(eta)
    return Log(shift).inverse(mean + noise.log_factor(np.sqrt(variance)))[None]


def _at_estimate(predictor: Predictor, components: Any) -> Any:
    """Hold σ² at its estimate, as the residuals have their own spread whatever it is."""
    if components is None or predictor.n_predictors > 1:
        return components
    family: Any = predictor.family
    return replace(components, dispersions=np.full(len(components), family.dispersion))


@dataclass(frozen=True, kw_only=True)
class SmearedMean(MeanResponse):
    inner: MeanResponse  # whose draws are stretched
    smearing: Smearing

    def _with_factor(self, part: Part) -> Part:
        """Return the rows with an offset that turns the Gaussian factor into the smeared one."""
        if self.predictor.n_predictors > 1:
            return part
        sd = noise_sds(self.predictor, part.rows, np.zeros((1, len(part.rows))))
        change = self.smearing.noise.log_factor(sd) - log_mean_factor(sd**2)
        return replace(part, rows=replace(part.rows, offset=part.rows.plus_offset(change)))

    def summed(self, parts: Sequence[Part]) -> Totals:
        totals = self.inner.summed(list(map(self._with_factor, parts)))
        moves = totals.gradient[:, :1] * self.smearing.level_moves(self.predictor)
        return replace(totals, gradient=totals.gradient + moves)

    @property
    def follows_eta(self) -> bool:
        return False

    @property
    def effort(self) -> int:
        return self.inner.effort

    def moved(self, part: Part, offsets: Matrix, components: VarianceComponents) -> Matrix:
        offsets = self.smearing.stretched(self.predictor, offsets)
        held = _at_estimate(self.predictor, components)
        return self.inner.moved(self._with_factor(part), offsets, held)
