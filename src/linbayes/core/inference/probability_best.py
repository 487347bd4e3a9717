"""This module finds each option's probability of being best, from joint draws of their means.

An option is a row of predictors. An offset is a draw of the coefficients less their posterior mean.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import astuple
from functools import partial

import numpy as np

from linbayes.common.arrays import Matrix, Vector, runs
from linbayes.core.decision.goals import Goal
from linbayes.core.fits.fit import Columns
from linbayes.core.inference.averages import MeanResponse, Totals, WeightedRows
from linbayes.core.inference.quantities import Quantity
from linbayes.core.inference.whitened_parameters import typical_components
from linbayes.core.integration.mixture import Mixture
from linbayes.core.integration.points import quantiles_over_points
from linbayes.core.posterior.components import VarianceComponents
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.summaries.blocks import Block

_CELLS = 2**24  # the budget of draws × work for each, which sets the number of draws
_BATCH_CELLS = 2**20  # the same for one batch of them
_FEWEST_DRAWS = 2048
_MOST_DRAWS = 2**20
_DRAWS_FOR_ENDS = 2**15  # the most that the ends of an interval are taken from
_TAIL = 1e-3  # the share of the draws that is winsorised


Moved = Callable[[Matrix, VarianceComponents], Matrix]
"""It gives a number for each option, at each column of offsets and these variance components."""


def offset_draws(
    mean: MeanResponse, n: int, rng: np.random.Generator
) -> tuple[Matrix, VarianceComponents]:
    """Draw n offsets, as columns, and the variance components that go with them.

    Below the coefficients come any further standard normals that the mean response rests on.
    """
    offsets, components = mean.predictor.draws(n, rng)
    return np.vstack([offsets, rng.standard_normal((mean.n_further, n))]), components


def eta_errors(predictor: Predictor, rows: Block) -> Iterator[Mixture]:
    """Yield the distribution of the first linear predictor about its mean, for runs of the rows."""
    n_predictors = len(predictor.eta(rows.piece(slice(1))))
    for run in runs(np.arange(len(rows)), min(256, 2**22 // len(predictor.mean))):
        selector = np.zeros((len(run), n_predictors, len(run)))
        selector[:, 0] = np.eye(len(run))
        piece = rows.piece(slice(run[0], run[-1] + 1))
        weights = predictor.gradient_of(piece, selector)
        yield predictor.for_sums(weights).error_distribution(weights)


def winsorised(mean: MeanResponse, means: Matrix, *, are_means: bool = True) -> Matrix:
    """Winsorise draws of the means, (options, draws), under a link whose mean can be infinite.

    The exponential of a heavy tail has no mean. So a draw whose largest mean passes the 99.9th
    percentile of those is scaled down to it, all options alike, which keeps their order. The draws
    are changed in place. Values that are made from means may have either sign.
    """
    if not mean.link.mean_can_diverge:
        return means
    floor = mean.link.inverse(np.array(-np.inf)) if are_means else 0.0
    tops = means.max(axis=0) - floor if are_means else np.abs(means).max(axis=0)
    limit = np.quantile(tops, 1 - _TAIL)
    far = np.flatnonzero(tops > limit)
    means[:, far] = (means[:, far] - floor) * (limit / tops[far]) + floor
    return means


def _drawn_means(
    mean: MeanResponse, moved: Moved, n_options: int, n: int, fixed: VarianceComponents | None
) -> tuple[Matrix, Vector]:
    """Return draws of the options' means, (options, n), and the average of the drawn offsets.

    The variance components that enter the means are `fixed`, or else drawn too.
    """
    rng = np.random.default_rng(0)
    n_coefficients = len(mean.predictor.mean)
    means = np.empty((n_options, n))
    offset_sum = np.zeros(n_coefficients + mean.n_further)
    for batch in runs(np.arange(n), max(_BATCH_CELLS // max(n_options, n_coefficients // 4), 16)):
        offsets, components = offset_draws(mean, len(batch), rng)
        if fixed is not None:
            components = fixed
        means[:, batch[0] : batch[-1] + 1] = moved(offsets, components)
        offset_sum += offsets.sum(axis=1)
    return means, offset_sum / n


def _quantiles(draws: Matrix, level: float) -> Matrix:
    tails = [(1 - level) / 2, (1 + level) / 2]
    by_option = runs(draws[:, :_DRAWS_FOR_ENDS], _BATCH_CELLS // _DRAWS_FOR_ENDS)
    return np.hstack([quantiles_over_points(run, tails, "linear") for run in by_option])


def _intervals(mean: MeanResponse, part: WeightedRows, means: Matrix, level: float) -> Matrix:
    """Return the lower and upper end for each option's mean: (2, options).

    If a mean depends on η alone, they are those of η through the inverse link. Otherwise they are
    quantiles of the draws `means` or, in a classical fit, come from the delta method.
    """
    if mean.follows_eta:
        errors = eta_errors(mean.predictor, part.rows)
        ends = np.hstack([eta.interval(level, np.zeros(len(eta.squares))) for eta in errors])
        return mean.link.inverse(mean.predictor.eta(part.rows)[0] + ends)
    if not mean.predictor.classical:
        return _quantiles(means, level)
    by_run = []
    for run in runs(np.arange(len(means)), 2**22 // len(mean.predictor.mean)):
        of_options = (astuple(mean.summed([part.take(option)])) for option in run[:, None])
        totals = Totals(*map(np.concatenate, zip(*of_options, strict=True)))
        table = Quantity.of(totals, mean, mean.link).table(mean.predictor, level)
        by_run.append([table["lower"], table["upper"]])
    return np.hstack(by_run)


def compare_options(
    mean: MeanResponse, part: WeightedRows, goal: Goal, cost: Vector, level: float
) -> Columns:
    """Return each option's mean with its interval, its chance of being best, and its regret.

    The options are the rows of `part`, and an option's value f is the goal's utility of its mean,
    less its cost. `p_best` is P(fᵢ is the largest), with ties shared equally, and `regret` is E[max
    f - fᵢ].
    """
    mean = mean.for_rows(part.rows)
    ends = partial(_intervals, mean, part, level=level)
    return _compared(mean, partial(mean.moved, part), mean.effort, ends, goal, cost, are_means=True)


def compare_values(
    mean: MeanResponse, moved: Moved, effort: int, goal: Goal, cost: Vector, level: float
) -> Columns:
    """Do the same for values that are made from means, at the `effort` of so many for an option."""
    ends = partial(_quantiles, level=level)
    return _compared(mean, moved, effort, ends, goal, cost, are_means=False)


def _compared(
    mean: MeanResponse,
    moved: Moved,
    effort: int,
    ends: Callable[[Matrix], Matrix],
    goal: Goal,
    cost: Vector,
    *,
    are_means: bool,
) -> Columns:
    """Compare the options by joint draws. `ends` turns those into their intervals."""
    predictor, is_linear = mean.predictor, mean.link.linear and are_means and not mean.is_sampled
    typical, drawn = typical_components(predictor), partial(_drawn_means, mean, moved, len(cost))
    work = len(cost) * effort + 2 * len(predictor.mean)
    n = int(np.clip(_CELLS // work, _FEWEST_DRAWS // min(mean.effort, 4), _MOST_DRAWS))
    # Where the variance components' own tail would make every mean infinite, the options are
    # compared at typical ones. Only the intervals and the estimates, as medians, then draw them.
    heavy = mean.typical is not None and mean.link.mean_can_diverge and not predictor.classical
    means, mean_offset = drawn(n, typical if heavy else None)
    full_draws = drawn(min(n, _DRAWS_FOR_ENDS), None)[0] if heavy else means
    lower, upper = ends(full_draws)
    central, at_mean_offset = moved(np.outer(mean_offset, [0.0, 1.0]), typical).T
    medians = np.array([np.median(draws) for draws in full_draws]) if heavy else None
    del full_draws  # as large as the draws, of which two copies are enough
    means = winsorised(mean, means, are_means=are_means)
    # The offsets don't average exactly 0, which would decide between options that nearly tie. So
    # their effect is taken out, as a control variate.
    sampling_error = (at_mean_offset - central) * (not mean.is_sampled)
    if predictor.classical or is_linear:
        estimate = central
    elif medians is not None:
        estimate = medians
    else:
        estimate = means.mean(axis=1) - sampling_error
    if mean.link.linear:
        means -= sampling_error[:, None]
    values = means  # they take the draws' place, as new memory costs more than the arithmetic
    for draws, of_option in zip(values, cost, strict=True):
        np.subtract(goal.value(draws), of_option, out=draws)
    top = values.max(axis=0)
    wins = values >= top - 1e-9 * np.median(top - values.min(axis=0)) - 1e-14 * np.abs(top)
    expected = values.mean(axis=1)
    if goal.target is None and not mean.link.linear:
        expected -= goal.sign * (sampling_error - sampling_error[expected.argmax()])
    return {
        "estimate": estimate,
        "lower": lower,
        "upper": upper,
        "p_best": np.minimum(np.einsum("on,n->o", wins, 1 / wins.sum(axis=0)) / n, 1.0),
        "regret": np.maximum(top.mean() - expected, 0.0),
    }
