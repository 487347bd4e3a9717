"""Sums over rows of a curve's mean, or of one of its parameters.

They serve where the tangent design would not: for a posterior that is a sample, and for a mean over
a population of groups, which is not the curve of a typical group.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import cast

import numpy as np

from linbayes.common.arrays import Array, Matrix, runs
from linbayes.core.families.curves.tangent import CurveBlock
from linbayes.core.families.links import Link, Log
from linbayes.core.inference.averages import (
    MeanResponse,
    Totals,
    WeightedRows,
    estimate_and_moves,
    shared_draws,
)
from linbayes.core.integration.rules import normal_rule
from linbayes.core.integration.several import lower_roots
from linbayes.core.posterior.components import VarianceComponents
from linbayes.core.posterior.curves import CurvePredictor, defined_eta
from linbayes.core.posterior.predictor import Predictor

_WORK = 2e7  # the budget of rows × draws × points of a population
_FEWEST_DRAWS = 512
_CELLS_AT_ONCE = 2**15  # rows times draws, so that they stay in the cache
_SMALL_MOVE = 1e-3  # of forward differences in the variance components, in standard errors
_POINTS_OF_POPULATION = 25  # about as many as its rule has


def _draws(predictor: CurvePredictor, wanted: float) -> tuple[Matrix, VarianceComponents]:
    """Return about so many draws for all rows to share. A sample gives its first."""
    count = int(max(wanted, _FEWEST_DRAWS))
    if predictor.sample is None:
        return shared_draws(predictor, min(count, 8192))
    chosen = np.arange(min(count, len(predictor.sample)))
    return predictor.sampled(chosen, np.random.default_rng(0))


@dataclass(frozen=True, kw_only=True)
class CurveMeans(MeanResponse):
    """The mean of the curve itself, with a population's groups averaged out by quadrature."""

    predictor: CurvePredictor
    estimate: VarianceComponents  # or their posterior median
    population: bool

    @staticmethod
    def asked(
        predictor: CurvePredictor, n_rows: Callable[[], int], shift: float | None, population: bool
    ) -> CurveMeans:
        """Return the mean for a question about so many rows. See `MeanResponse.of`."""
        draws = of_draw = None
        if predictor.classical:
            estimate, varied = estimate_and_moves(predictor)
        else:
            effort = _POINTS_OF_POPULATION if population else 1
            draws, components = _draws(predictor, _WORK / (max(n_rows(), 1) * effort))
            estimate, varied = components.median(), components
            if predictor.sample is None:
                varied, of_draw = components.distinct()
        return CurveMeans(
            predictor=predictor,
            link=predictor.family.link if shift is None else Log(shift),
            logged=shift is not None,
            draws=draws,
            varied=varied,
            of_draw=of_draw,
            estimate=estimate,
            population=population,
        )

    @property
    def is_sampled(self) -> bool:
        return self.predictor.sample is not None

    @property
    def follows_eta(self) -> bool:
        return False

    @property
    def effort(self) -> int:
        return 4 * (_POINTS_OF_POPULATION if self.population else 1)

    def moved(self, part: WeightedRows, offsets: Matrix, components: VarianceComponents) -> Matrix:
        theta, rest = self.predictor.curved(cast(CurveBlock, part.rows), offsets)
        return self._averaged(part, part.population, theta, rest, components)[0]

    def summed(self, parts: Sequence[WeightedRows]) -> Totals:
        assert self.varied is not None
        by_run = (
            self._sum_rows(part.take(run))
            for part in parts
            for run in runs(np.arange(len(part.rows)), _CELLS_AT_ONCE // max(len(self.varied), 8))
        )
        return reduce(operator.add, by_run)

    def _roots(
        self, rows: CurveBlock, population: Sequence[Matrix], components: VarianceComponents
    ) -> Array:
        """Return how a population's normals move parameters: (parameters, rows, values, any)."""
        size = len(rows.curve.parameters)
        covariances = np.zeros((len(rows), len(components), size, size))
        parts = zip(population, rows.curve.term_owners, components.groups, strict=False)
        for z, owners, covariance in parts:
            loadings = (z[:, None] * (owners == np.arange(size)[:, None]))[:, None]
            loadings = loadings[:1] if (z == z[:1]).all() else loadings
            covariances += loadings @ covariance @ loadings.swapaxes(2, 3)
        varying = np.flatnonzero(np.einsum("rvkk->k", covariances))
        alike = (covariances == covariances[:1]).all()
        roots = lower_roots(covariances[: 1 if alike else None])
        return np.moveaxis(roots[..., varying], 2, 0)

    def _averaged(
        self,
        part: WeightedRows,
        population: Sequence[Matrix],
        theta: Array,
        rest: Array,
        components: VarianceComponents,
        *,
        slopes: bool = False,
    ) -> tuple[Matrix, Array]:
        """Return the means by row and column and, with `slopes`, their derivatives in θ.

        θ and the `rest` of the predictors are as `CurvePredictor.curved` gives them.
        """
        rows, function = cast(CurveBlock, part.rows), cast(CurveBlock, part.rows).curve.function
        variance: Array | float = 0.0
        if self.logged:
            dispersions = self.predictor.dispersions(rows, rest, components)
            variance = self.predictor.family.at(dispersions).link_variance(dispersions)
        roots = self._roots(rows, population, components) if population else np.zeros((1, 1, 1, 0))
        means, derivatives = np.zeros((1, 1)), np.zeros((1, 1, 1))
        for point, weight in zip(*normal_rule(roots.shape[3]), strict=True):
            moved = theta + roots @ point
            eta = defined_eta(rows, moved) + rest[0]
            means = means + weight * self.link.mean(eta, variance)
            if slopes:
                of_eta = np.nan_to_num(function.tangent(moved, list(rows.inputs.T[:, :, None]))[1])
                derivatives = (
                    derivatives + weight * self.link.derivatives(eta, variance)[0] * of_eta
                )
        return means, derivatives

    def _sum_rows(self, part: WeightedRows) -> Totals:
        """Sum the means of few enough rows to take at once."""
        assert self.varied is not None
        predictor, rows, weight = self.predictor, cast(CurveBlock, part.rows), part.weight
        # As in `predict`, the estimate for a new group is the mean of all groups.
        pairs = zip(rows.own_z, rows.new_rows(), strict=True)
        population = [z * is_new[:, None] for z, is_new in pairs]
        population = [
            a + b for a, b in zip(population, part.population, strict=False)
        ] or population
        theta, rest = predictor.curved(rows, np.zeros((len(predictor.mean), 1)))
        means, slopes = self._averaged(part, population, theta, rest, self.estimate, slopes=True)
        value = weight @ means
        in_predictors = np.zeros((1, *rest.shape[:2]))
        in_predictors[0, 0] = weight
        if self.logged and len(rest) > 1:  # the mean has the factor exp(σ² / 2)
            noise = predictor.dispersions(rows, rest, self.estimate)
            in_predictors[0, 1] = weight * ((means + cast(Log, self.link).shift) * noise)[:, 0]
        gradient = predictor.gradient_of(rows.with_slopes(slopes[:, :, 0]), in_predictors)
        if self.draws is not None and (self.is_sampled or np.any(rows.new_rows())):
            components = self.varied if self.of_draw is None else self.varied.take(self.of_draw)
            at_draws = weight @ self.moved(part, self.draws, components)
            return Totals.of_draws(value, gradient, self.draws, at_draws[None])
        step = 1.0 if self.draws is not None else _SMALL_MOVE
        if not len(self.varied):
            return Totals(value, gradient, np.zeros((1, 0)))
        near = self.estimate.towards(self.varied, step)
        changes = weight @ (self._averaged(part, population, theta, rest, near)[0] - means) / step
        changes = np.broadcast_to(changes, len(near))
        return Totals(
            value, gradient, changes[None] if self.of_draw is None else changes[None, self.of_draw]
        )


@dataclass(frozen=True, kw_only=True)
class ParameterMeans(MeanResponse):
    """The mean of one of a curve's parameters, on its scale. A population has its typical group's.

    So the mean of an ED50 is geometric, and a ratio of two is the exponential of a contrast.
    """

    predictor: CurvePredictor
    number: int

    @staticmethod
    def asked(predictor: Predictor, number: int, scale: Link) -> ParameterMeans:
        assert isinstance(predictor, CurvePredictor)
        sample = predictor.sample
        draws = None if sample is None else _draws(predictor, len(sample))[0]
        return ParameterMeans(
            predictor=predictor, link=scale, logged=False, draws=draws, number=number
        )

    @property
    def is_sampled(self) -> bool:
        return self.draws is not None

    def summed(self, parts: Sequence[WeightedRows]) -> Totals:
        return reduce(operator.add, map(self._sum_rows, parts))

    def _sum_rows(self, part: WeightedRows) -> Totals:
        predictor, rows = self.predictor, cast(CurveBlock, part.rows)
        theta = rows.theta()
        own = rows.with_slopes(np.eye(len(theta))[:, [self.number]] + 0 * theta)
        in_predictors = np.eye(predictor.n_predictors, 1)[None] * part.weight
        n_draws = 0 if self.draws is None else self.draws.shape[1]
        value = theta[[self.number]] @ part.weight
        return Totals(value, predictor.gradient_of(own, in_predictors), np.zeros((1, n_draws)))

    def in_own_units(self, mean: Totals) -> tuple[Totals, float]:
        """Return a mean on the parameter's scale in its own units, and the estimate to report."""
        scale, drawn = self.link, self.drawn(mean)
        value, rate = scale.inverse(mean.value), scale.derivatives(mean.value)[0]
        gradient = rate[:, None] * mean.gradient
        if self.draws is None or drawn is None:
            return replace(mean, value=value, gradient=gradient), float(value[0])
        totals = Totals.of_draws(value, gradient, self.draws, scale.inverse(drawn))
        return totals, float(scale.inverse(drawn.mean()))
