"""Sums over the number of gamma amounts in a Tweedie response (Dunn and Smyth, 2005).

That number j is Poisson with the mean m, and each amount has the shape α.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from scipy.special import gammaln

from linbayes.common.arrays import Array, Indices, Matrix, Vector, runs
from linbayes.core.families.jet import Jet, Values, partials
from linbayes.core.families.log_gamma import stirling_remainder
from linbayes.core.integration.interpolation import along_lines

Tail = Callable[[Array, Array], Array]
"""A regularised incomplete gamma function, of a shape and a point."""

# Terms are summed to so many sds from their peak, and at so many steps in an sd. That leaves an
# error of 1e-13. Derivatives magnify it, and so are summed further and more finely.
_REACH, _STEPS_IN_SD = 7.5, 1.25
_NEGLIGIBLE = 30.0  # a fall in the log of a term
_FOR_DERIVATIVES = 1.2
# Past this mean the saddlepoint is right to 1e-10, and the series' derivatives lose their digits.
_MANY_AMOUNTS = 2e5
_MOST_AMOUNTS = 1e14  # past which neighbouring terms can't be told apart
_LOG_MEAN, _LOG_SHAPE = 0, 1  # the variables of the series' jet


def _terms(
    mean: Vector, narrowest: Vector, widest: Values
) -> Iterator[tuple[Indices, Matrix, Vector]]:
    """Yield some rows, the numbers of amounts j that matter in each, and their step.

    The j have shape (terms, rows). The terms' features have variances between these shares of the
    Poisson's own. Far from j = 1 the terms are smooth, so only every so many of them is needed.
    """
    peak = np.nan_to_num(np.minimum(mean, _MOST_AMOUNTS))
    reach = _REACH * np.sqrt(peak * widest) + 8 * widest + 2
    is_clear = peak - 1 - np.log(peak + 1e-300) > _NEGLIGIBLE * widest  # of the first term
    step = np.where(
        is_clear & (peak > 1), np.fmax(np.sqrt(peak * narrowest) / _STEPS_IN_SD, 1.0), 1.0
    )
    first = np.maximum(np.floor(peak - reach), 1.0)
    counts = 8 * np.ceil((peak + reach - first) / step / 8).astype(np.intp)
    if len(counts) * counts.max(initial=0) < 2**13:  # spare terms then cost less than more calls
        counts[:] = counts.max(initial=0)
    for count in np.unique(counts):
        for rows in runs(np.flatnonzero(counts == count), 2**15 // count):
            yield rows, first[rows] + step[rows] * np.arange(count)[:, None], step[rows]


def _stacked(jet: Jet) -> Array:
    keys = partials((_LOG_MEAN, _LOG_SHAPE), jet.order)
    return np.array(np.broadcast_arrays(jet.value, *(jet.derivative(*key) for key in keys)))


def _summed(log_mean: Jet, log_shape: Jet, j: Matrix, step: Vector) -> Jet:
    """Return `log_saturated_density` from these terms of its series.

    With Stirling's remainder R and D = j log(j / m) - j + m, the log of a term is
    log(√α / 2π) - (1 + α) D - R(j) - R(αj), in which nothing large cancels.
    """
    mean, log_j = np.exp(log_mean.value), np.log(j)
    excess = j - mean
    deviance = log_mean.chain(j * np.log1p(excess / mean) - excess, -excess, mean, mean)
    term = (-log_shape.exp() - 1.0) * deviance - stirling_remainder(log_shape + log_j)
    term -= stirling_remainder(Jet(log_j))
    top = term.value.max(axis=0)
    total = (term - top).exp().mapped(partial(np.sum, axis=0))
    return total.log() + log_shape * 0.5 + (top + np.log(step / math.tau))


def _by_saddlepoint(log_mean: Jet, log_shape: Jet) -> Jet:
    """Return `log_saturated_density` by Laplace's method on that series, to order 1 / m."""
    log_sum = log_shape.softplus()  # of 1 + α
    correction = (log_sum - log_shape - log_mean).exp() * 2.0 + (-log_sum - log_mean).exp()
    return (log_mean + log_shape - log_sum - math.log(math.tau)) * 0.5 - correction * (1 / 24)


def _saturated_series(order: int, log_shape: Array, log_mean: Array) -> Array:
    """Return `log_saturated_density` and then its `partials`, on a new first axis."""
    size = np.broadcast_shapes(log_mean.shape, log_shape.shape)
    logs, log_shapes = (np.broadcast_to(part, size).ravel() for part in (log_mean, log_shape))
    logs = np.maximum(logs, -690.0)

    def variables(rows: Indices) -> tuple[Jet, Jet]:
        return (
            Jet.variable(logs[rows], _LOG_MEAN, order),
            Jet.variable(log_shapes[rows], _LOG_SHAPE, order),
        )

    sums = np.empty((1 + len(partials((_LOG_MEAN, _LOG_SHAPE), order)), len(logs)))
    is_many = logs > math.log(_MANY_AMOUNTS)
    few, many = np.flatnonzero(~is_many), np.flatnonzero(is_many)
    if len(many):
        sums[:, many] = _stacked(_by_saddlepoint(*variables(many)))
    shares = 1 / (1 + np.exp(log_shapes[few]))
    margin = _FOR_DERIVATIVES**2 if order else 1.0
    for some, j, step in _terms(np.exp(logs[few]), shares / margin, shares * margin):
        sums[:, few[some]] = _stacked(_summed(*variables(few[some]), j, step))
    return sums.reshape(len(sums), *size)


def log_saturated_density(log_mean: Jet, log_shape: Jet) -> Jet:
    """Return log(y × the density at y) in a row whose mean is y, from the jets of log m and log α.

    The series is a Wright function of m ** (1 + α), whose zeros are all negative. So its log is
    analytic where |Im log m| < π / (1 + α), and rows that share a shape can be interpolated.
    """
    order, shapes = log_mean.order, np.asarray(log_shape.value)
    size = np.broadcast_shapes(log_mean.value.shape, shapes.shape)
    logs = np.broadcast_to(log_mean.value, size)
    if not logs.size or (shapes.ndim and shapes.shape[-1] > 1):
        sums = _saturated_series(order, shapes, logs)
    else:
        by_line = np.broadcast_to(shapes, (*size[:-1], 1)) if shapes.size > 1 else shapes
        by_line = by_line.reshape(-1, 1)
        series = partial(_saturated_series, order, by_line)
        strips = math.pi / (1 + np.exp(by_line[:, 0]))
        sums = along_lines(series, logs.reshape(len(by_line), -1), strips)
    value, *derivatives = sums.reshape(len(sums), *size)
    keys = partials((_LOG_MEAN, _LOG_SHAPE), order)
    return Jet(value, dict(zip(keys, derivatives, strict=True)), order).of(log_mean, log_shape)


def over_amounts(tail: Tail, point: Array, mean: Array, shape: Values, moment: int = 0) -> Array:
    """Sum tail(αj, point) over the number of amounts j ≥ 1, weighted by its probability.

    With a `moment` of 1, the gamma's shape is one more and the weight has a factor j.
    """
    arguments = np.broadcast_arrays(point, mean, shape)
    points, means, shapes = (argument.ravel() for argument in arguments)
    sums = -np.expm1(-means) if not moment else means.copy()
    sums *= tail(np.ones(()), np.zeros(()))
    above_zero = np.flatnonzero(points != 0)
    for some, j, step in _terms(means[above_zero], 1 / (1 + shapes[above_zero]), 1.0):
        rows = above_zero[some]
        chances = np.exp(j * np.log(means[rows]) - means[rows] - gammaln(j + 1 - moment))
        sums[rows] = step * (chances * tail(shapes[rows] * j + moment, points[rows])).sum(axis=0)
    return sums.reshape(arguments[0].shape)
