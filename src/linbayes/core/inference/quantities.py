"""This module gives a mean, a difference or a ratio its standard error, interval and test.

They come from the delta method, or from posterior draws where the quantity has those. A normal
score is the standard normal quantile of a probability.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, ndtri

from linbayes.common import checks
from linbayes.common.arrays import Matrix, Vector, row_squares
from linbayes.core.families.edges import Edged
from linbayes.core.families.links import IDENTITY, LOG, Link
from linbayes.core.fits.fit import Columns
from linbayes.core.inference.averages import MeanResponse, Totals
from linbayes.core.integration.mixture import Mixture
from linbayes.core.posterior.classical import is_maximum_likelihood, satterthwaite_of
from linbayes.core.posterior.monotone import MonotoneMixture
from linbayes.core.posterior.predictor import Predictor
from linbayes.errors import InputError

_SCORES = np.linspace(-4, 4, 33)  # the normal scores at which exact quantiles are found
_Z = float(ndtri(0.975))
_EXPANSION_ERROR = 0.05  # in sds: about the most by which a draw of an average is off


@dataclass(frozen=True)
class Drawn:
    """Posterior draws of some quantities, with those of the coefficients that gave them."""

    coefficients: Matrix  # offsets from their mean, by column
    values: Matrix  # (quantities, draws)
    heavy_tailed: bool  # so that their mean and sd may be infinite
    is_sampled: bool = False  # the draws are the posterior itself, so no Gaussian can correct them


@dataclass(frozen=True)
class Quantity:
    """Some functions of the coefficients, linearised about their mean and perhaps drawn."""

    value: Vector  # at the posterior mean
    gradient: Matrix  # (quantities, coefficients)
    scale: Link = IDENTITY  # on which it has no bounds, and its interval is found
    drawn: Drawn | None = None
    changes: Matrix | None = None  # as each estimated variance moves by its standard error
    aligned: bool = False  # the last of those are the moves that the coefficients' errors include
    # It is an effect along a monotone curve, so at every draw it has one sign or is zero.
    one_signed: bool = False

    @staticmethod
    def of(totals: Totals, mean: MeanResponse, scale: Link = IDENTITY) -> Quantity:
        """Return the totals of a mean response as quantities, with intervals on this scale."""
        if (values := mean.drawn(totals)) is None:
            changes = mean.changes(totals.remainder)
            return Quantity(totals.value, totals.gradient, scale, None, changes, mean.aligned)
        return Quantity(totals.value, totals.gradient, scale, _drawn(mean, values))

    @staticmethod
    def ratio(top: Totals, bottom: Totals, mean: MeanResponse) -> Quantity:
        """Return top / bottom, with intervals on the log scale. Both must be clearly positive."""
        drawn_top, drawn_bottom = mean.drawn(top), mean.drawn(bottom)
        lowest = [
            np.quantile(draws, 1e-3, axis=1)
            for draws in (drawn_top, drawn_bottom)
            if draws is not None
        ]
        if np.min([top.value, bottom.value, *lowest]) <= 0:
            raise InputError(
                "A ratio needs means that are clearly above zero, and these are not. Ask for the "
                "difference."
            )
        value = top.value / bottom.value
        divisor = bottom.value[:, None]
        gradient = (top.gradient - value[:, None] * bottom.gradient) / divisor
        if drawn_top is None or drawn_bottom is None:
            changes = mean.changes((top.remainder - value[:, None] * bottom.remainder) / divisor)
            return Quantity(value, gradient, LOG, None, changes, mean.aligned)
        return Quantity(value, gradient, LOG, _drawn(mean, drawn_top / drawn_bottom))

    @property
    def _slope(self) -> Vector:
        """The derivative of each quantity in its own value on the unbounded scale."""
        centre = self.scale(self.value)
        centre = self.scale.held_inside(centre) if isinstance(self.scale, Edged) else centre
        return np.maximum(self.scale.derivatives(centre)[0], 1e-300)

    def error_distribution(self, predictor: Predictor) -> Mixture:
        """Return the distribution of each quantity's linear part, on the unbounded scale.

        It includes the error that estimated variances add. Under maximum likelihood that error is
        correlated with the coefficients', which adds twice their covariance.
        """
        dense, *groups = predictor.split(self.gradient)
        curved = self.changes is not None and bool(self.changes.any())
        predictor = predictor.for_sums(self.gradient, curved=curved)
        errors = predictor.error_distribution(self.gradient / self._slope[:, None])
        if self.changes is not None and self.changes.size:
            errors.squares[:] += row_squares(self.changes / self._slope[:, None])[:, None]
            if self.aligned and is_maximum_likelihood(predictor.posterior):
                moves = predictor.posterior.with_moves(dense, groups)
                changes = self.changes[:, self.changes.shape[1] - moves.shape[1] :]
                errors.squares[:, 0] += 2 * (moves * changes).sum(axis=1) / self._slope**2
        return errors

    def table(self, predictor: Predictor, level: float) -> Columns:
        """Tabulate the estimates, with their standard errors and intervals.

        No effect is 0 on the unbounded scale. A classical fit tests that, and a Bayesian one gives
        the probability of exceeding it.
        """
        level = checks.interval_level(level)
        scale = self.scale
        centre = scale(self.value)
        errors = self.error_distribution(predictor)
        gradient = self.gradient / self._slope[:, None]
        values = None
        if self.drawn is None:
            is_t = predictor.classical and len(errors.weights) == 1
            error = np.sqrt(errors.squares[:, 0]) if is_t else errors.std()
            estimate, error = self.value, error * self._slope
            lower, upper = errors.interval(level, centre)
            below, above = errors.cdf_and_sf(-centre)
        else:
            values = scale(self.drawn.values)
            if not self.drawn.is_sampled:
                values = values + _to_exact_quantiles(gradient @ self.drawn.coefficients, errors)
            values = np.sort(values)
            lower, upper = _quantiles(values, ndtri((1 + level) / 2) * np.array([-1, 1]))
            below = above = ndtr(-np.array([_score_of_zero(draws) for draws in values]))
            estimate, error = self._centre_and_error(predictor, values, self.drawn.heavy_tailed)
        if self.one_signed:
            signed = self._on_one_side(
                predictor, estimate, np.array([lower, upper]), errors, values
            )
            # The chance of a middle class may go either way.
            is_outer = np.isin(np.arange(len(centre)), [0, len(centre) - 1])
            estimate, lower, upper, above = np.where(
                is_outer, signed, (estimate, lower, upper, above)
            )
        table = {
            "estimate": np.where(predictor.undetermined(gradient), np.nan, estimate),
            "std_error": error,
            "lower": scale.inverse(lower),
            "upper": scale.inverse(upper),
        }
        if not predictor.classical:
            return table | {"p_positive": above}
        table["p_value"] = np.minimum(2 * np.minimum(below, above), 1.0)
        if np.isfinite(errors.dof).any() or satterthwaite_of(predictor.posterior) is not None:
            table["df"] = np.where(np.isnan(error), np.nan, errors.dof)
        return table

    def _on_one_side(
        self,
        predictor: Predictor,
        estimate: Vector,
        ends: Matrix,
        errors: Mixture,
        values: Matrix | None,
    ) -> tuple[Vector, Vector, Vector, Vector]:
        """Return the estimate, the ends and the chance to be positive, with no effect made exact.

        Where a drawn curve is flat, rounding and the expansions leave the effect a little either
        side of zero. That counts half towards the chance, as it favours neither sign.
        """
        posterior = predictor.posterior
        assert isinstance(posterior, MonotoneMixture)
        centre = self.scale(self.value)
        rounding = posterior.resolution(predictor.split(self.gradient)[0]) / self._slope
        slack = np.maximum(
            rounding, 0.0 if values is None else _EXPANSION_ERROR * values.std(axis=1)
        )
        sign = np.sign(centre) * (np.abs(centre) > rounding)
        lower, upper = np.where(sign * ends > slack, ends, 0.0)
        if values is None:
            away = errors.weights @ (sign * (centre + errors.offsets.T) > slack)
        else:
            away = (sign * values.T > slack).mean(axis=0)
        no_effect = self.scale.inverse(0 * centre)
        estimate = np.where(sign * (estimate - no_effect) > 0, estimate, no_effect)
        return estimate, lower, upper, np.clip((1 + sign * away) / 2, 0.0, 1.0)

    def _centre_and_error(
        self, predictor: Predictor, values: Matrix, heavy_tailed: bool
    ) -> tuple[Vector, Vector]:
        """Return the posterior mean and sd, from sorted draws on the unbounded scale.

        Where those may be infinite, they are the median and the sd that the 95% interval implies.
        """
        if heavy_tailed or (predictor.median_of_mean and predictor.family.link.mean_can_diverge):
            lower, median, upper = self.scale.inverse(_quantiles(values, np.array([-_Z, 0, _Z])))
            return median, (upper - lower) / (2 * _Z)
        if predictor.family.link.mean_can_diverge:
            # Far hyperparameters, which no row supports, would leave the sd to one draw.
            tail = 1e-3 if any(predictor.n_new) else 1e-4
            values = np.clip(values, *np.quantile(values, [tail, 1 - tail], 1, keepdims=True))
        values = self.scale.inverse(values)
        return values.mean(axis=1), values.std(axis=1)


def _drawn(mean: MeanResponse, values: Matrix) -> Drawn:
    """Return these draws of quantities, with what their mean response knows of them."""
    assert mean.draws is not None
    heavy_tailed = mean.typical is not None and mean.link.mean_can_diverge
    return Drawn(mean.draws, values, heavy_tailed, mean.is_sampled)


def _normal_scores(n: int) -> Vector:
    """Return the normal score of each of n sorted draws."""
    return ndtri((np.arange(n) + 0.5) / n)


def _quantiles(values: Matrix, wanted: Vector) -> Matrix:
    """Return quantiles of each row of sorted draws at normal scores: shape (scores, rows).

    Beyond the draws they go on in a straight line, whose slope is the draws' sd.
    """
    ranks = _normal_scores(values.shape[1])
    beyond = wanted - np.clip(wanted, ranks[0], ranks[-1])
    return np.array([np.interp(wanted, ranks, draws) + beyond * draws.std() for draws in values]).T


def _to_exact_quantiles(linear: Matrix, exact_errors: Mixture) -> Matrix:
    """Return what moves each draw of some linear functions to the exact quantile of its rank.

    Added to a quantity's draws, it takes the sampling error out of all but their nonlinear part.
    """
    count, n = linear.shape
    repeated = exact_errors.take(np.repeat(np.arange(count), len(_SCORES)))
    quantiles = repeated.quantile(np.tile(ndtr(_SCORES), count)).reshape(count, -1)
    ranks = _normal_scores(n)[linear.argsort().argsort()]
    exact = [
        np.interp(scores, _SCORES, known) for scores, known in zip(ranks, quantiles, strict=True)
    ]
    return np.array(exact) - linear


def _score_of_zero(values: Vector) -> float:
    """Return the normal score of 0 among sorted draws. Beyond them it goes on in a line."""
    if values[0] == values[-1]:
        return math.nan if values[0] == 0 else -math.copysign(math.inf, values[0])
    beyond = min(values[-1], 0.0) + max(values[0], 0.0)
    return float(np.interp(0.0, values, _normal_scores(len(values))) - beyond / values.std())
