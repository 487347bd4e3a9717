"""This module sums, over rows, a function of several predictors: a mean, or each class's chance.

It also chooses the kind of `MeanResponse` that a fit needs.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import cast

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, Vector, capped_exp, runs
from linbayes.core.families.joint import CompoundFamily
from linbayes.core.families.links import LOG, LOGIT, Log, log_mean_factor
from linbayes.core.fits.fit import Fit, linear
from linbayes.core.fits.hazards import varying_of
from linbayes.core.inference.averages import (
    MeanResponse,
    RowFunction,
    Totals,
    WeightedRows,
    estimate_and_moves,
    shared_draws,
)
from linbayes.core.inference.few_draws import DrawnMeans
from linbayes.core.inference.lifetimes import Horizon, MeanLifetime
from linbayes.core.inference.varying_lifetimes import VaryingLifetime
from linbayes.core.integration.rules import normal_rule
from linbayes.core.integration.several import lower_roots
from linbayes.core.posterior.components import VarianceComponents
from linbayes.core.posterior.curves import CurvePredictor
from linbayes.core.posterior.predictor import Predictor

_WORK = 6e6  # the budget of rows × draws × effort, which sets the number of draws
_STEP = 1e-5  # of central differences in a predictor
_SMALL_MOVE = 1e-3  # of forward differences in the variance components, in standard errors


def _family_means(family: CompoundFamily, eta: Array) -> Array:
    """Return the family's mean, or each class's probability."""
    return np.asarray(family.means(eta))


def _unlogged_mean(shift: float, family: CompoundFamily, eta: Array) -> Array:
    """Return the lognormal mean of y, where the family describes log(y + shift)."""
    mean, variance = family.moments(eta)
    return capped_exp(mean + log_mean_factor(variance))[None] - shift


def _summed_survival(times: Vector, weights: Vector, family: CompoundFamily, eta: Array) -> Array:
    """Return Σ weight × P(T > time), over the times of a `Horizon`'s rule."""
    pairs = zip(times, weights, strict=True)
    terms = (weight * family.survival(time, eta) for time, weight in pairs)
    return np.asarray(reduce(operator.add, terms))[None]


def _with_groups(predictor: Predictor) -> Indices:
    """Return the indices of the predictors that have group effects."""
    return np.unique(np.concatenate([np.zeros(0, np.intp), *predictor.stacking.of_terms]))


@dataclass(frozen=True, kw_only=True)
class StackedMeans(DrawnMeans):
    """The mean of `function` in a latent model of several predictors.

    A population's groups are averaged out by quadrature, and derivatives are finite differences.
    """

    estimate: VarianceComponents  # or their posterior median
    row_effort: int

    @staticmethod
    def asked(
        predictor: Predictor,
        n_rows: int,
        horizon: Horizon,
        *,
        shift: float | None = None,
        population: bool = False,
    ) -> StackedMeans:
        """Return the mean for a question about so many rows. See `MeanResponse.of`."""
        function: RowFunction = _family_means
        link = predictor.family.link
        effort = predictor.n_predictors
        if population:
            effort *= len(normal_rule(len(_with_groups(predictor)))[1])
        if shift is not None:
            function, link = partial(_unlogged_mean, shift), Log(shift)
        elif horizon != Horizon():
            times, weights = horizon.rule()
            function = partial(_summed_survival, times, weights)
            link = LOGIT if horizon.time else LOG
            effort *= len(times)
        if predictor.classical:
            draws = None
            estimate, varied = estimate_and_moves(predictor)
        else:
            fewest = 256 if n_rows > 2000 else 1024
            wanted = np.clip(_WORK / (n_rows * effort), fewest, 16_384)
            draws, varied = shared_draws(predictor, wanted)
            estimate = varied.median()
        rests_on_variances = (population or shift is not None) and horizon == Horizon()
        return StackedMeans(
            predictor,
            link,
            logged=shift is not None,
            draws=draws,
            typical=estimate if rests_on_variances else None,
            varied=varied,
            function=function,
            estimate=estimate,
            row_effort=effort,
            n_rows=n_rows,
        )

    @property
    def grows_exponentially(self) -> bool:
        is_bounded = isinstance(self.function, partial) and self.function.func is _summed_survival
        return self.link.mean_can_diverge and not is_bounded

    @property
    def follows_eta(self) -> bool:
        return self.link.linear

    @property
    def effort(self) -> int:
        return self.row_effort

    def at_every_draw(self, parts: Sequence[WeightedRows]) -> Totals:
        """Return Σ weight × mean over all the parts' rows."""
        assert self.varied is not None
        run_length = max(2**17 // (self.predictor.n_predictors * max(len(self.varied), 8)), 1)
        by_run = (
            self._sum_rows(part.take(run))
            for part in parts
            for run in runs(np.arange(len(part.rows)), run_length)
        )
        return reduce(operator.add, by_run)

    def moved(self, part: WeightedRows, offsets: Matrix, components: VarianceComponents) -> Matrix:
        """Return each row's first mean at each column of offsets: shape (rows, columns)."""
        return self._averaged(part, self.predictor.eta_at(part.rows, offsets), components)[0]

    def _averaged(self, part: WeightedRows, eta: Array, components: VarianceComponents) -> Array:
        """Average `function` over the population's groups: shape (means, rows, columns).

        η has shape (predictors, rows, columns). There is one value of the components, or one for
        each column.
        """
        assert self.function is not None
        precision = np.reshape(self.predictor.precision(part.rows), (-1, 1))
        family = cast(CompoundFamily, self.predictor.family)
        family = family.at(components.dispersions).with_precisions(precision)
        if not part.population or self.link.linear:
            return self.function(family, eta)
        grouped = _with_groups(self.predictor)
        roots = np.moveaxis(lower_roots(self._group_covariances(part, components)), 2, 0)
        moved = eta.copy()
        average: Array | float = 0.0
        for point, weight in zip(*normal_rule(len(grouped)), strict=True):
            for number, root in zip(grouped, roots, strict=True):
                np.add(eta[number], root @ point, out=moved[number])
            average += weight * self.function(family, moved)
        return np.asarray(average)

    def _group_covariances(self, part: WeightedRows, components: VarianceComponents) -> Array:
        """Return the covariance that a population's groups give the G predictors that have any.

        The shape is (rows, values of the components, G, G), with one row if all rows are alike.
        """
        stacking, grouped = self.predictor.stacking, _with_groups(self.predictor)
        alike = all((z == z[:1]).all() for z in part.population)
        by_grouping = []
        for z, owners, covariance in zip(
            part.population, stacking.of_terms, components.groups, strict=True
        ):
            masked = stacking.tiled(z[:1] if alike else z)[:, None] * (owners == grouped[:, None])
            products = masked[:, :, None, :, None] * masked[:, None, :, None, :]
            by_grouping.append(np.tensordot(products, covariance, ([3, 4], [1, 2])))
        return np.moveaxis(reduce(operator.add, by_grouping), 3, 1)

    def _sum_rows(self, part: WeightedRows) -> Totals:
        """Sum the means of few enough rows to take at once."""
        assert self.varied is not None
        predictor, weight, estimate = self.predictor, part.weight, self.estimate
        eta = predictor.eta(part.rows)[:, :, None]
        means = self._averaged(part, eta, estimate)[:, :, 0]
        value = means @ weight
        in_eta = np.zeros((len(means), *eta.shape[:2]))
        if self.link.linear:  # the mean is then the first predictor
            in_eta[:, 0] = 1.0
        else:
            size = _STEP * self.link.unit
            for number, step in enumerate(size * np.eye(len(eta))[:, :, None, None]):
                up = self._averaged(part, eta + step, estimate)[:, :, 0]
                down = self._averaged(part, eta - step, estimate)[:, :, 0]
                in_eta[:, number] = (up - down) / (2 * size)
            in_eta[0, 0] = self.slopes_past_edge(part.rows, eta[0, :, 0], in_eta[0, 0])
        gradient = predictor.gradient_of(part.rows, in_eta * weight)
        if self.draws is not None:
            drawn_eta = eta + predictor.times(part.rows, self.draws)
            at_draws = weight @ self._averaged(part, drawn_eta, self.varied)
            return Totals.of_draws(value, gradient, self.draws, at_draws)
        if not len(self.varied):
            return Totals(value, gradient, np.zeros((len(value), 0)))
        near = estimate.towards(self.varied, _SMALL_MOVE)
        changes = self._averaged(part, np.repeat(eta, len(near), axis=2), near) - means[:, :, None]
        return Totals(value, gradient, weight @ changes / _SMALL_MOVE)


def mean_response(
    fit: Fit,
    predictor: Predictor,
    n_rows: Callable[[], int],
    horizon: Horizon | None = None,
    *,
    shift: float | None = None,
    population: bool = False,
    ratio: bool = False,
) -> MeanResponse:
    """Return the kind of mean response that suits the fit. See `MeanResponse.of`.

    For a time to an event, `horizon` says which function of the survival curve is the mean.
    """
    regression = linear(fit)
    horizon = horizon or Horizon()
    if isinstance(predictor, CurvePredictor) and (
        population or predictor.sample is not None or any(predictor.n_new)
    ):
        from linbayes.core.inference.curve_means import CurveMeans

        return CurveMeans.asked(predictor, n_rows, shift, population)
    if predictor.n_predictors > 1 and regression.scales is not None:
        return StackedMeans.asked(predictor, n_rows(), horizon, shift=shift, population=population)
    if predictor.family.of_times:
        kind = MeanLifetime if varying_of(regression) is None else VaryingLifetime
        return kind.asked(regression, predictor, horizon, n_rows(), population=population)
    return MeanResponse.of(predictor, n_rows, shift=shift, population=population, ratio=ratio)
